"""The start of a run on a brought model: its defaults, its losses and its checks."""

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import nn

from fdds.config import Config, Settings, flag
from fdds.console import say, warn
from fdds.data import IGNORE, Domains, at_most
from fdds.engine.describe import describe, named_classes
from fdds.engine.inference import TILE_OVERLAP, Predictor, batches_of, decide, pixels_of
from fdds.engine.metrics import confusion
from fdds.engine.sides import Datasets, brought_domains, input_form
from fdds.engine.stages import NEED_SOURCE, NEED_SOURCE_LABELS
from fdds.errors import UserError
from fdds.models.program import Program
from fdds.models.task_model import TaskModel
from fdds.tasks import PHOTOS, SMALL_IMAGE, TASKS, resolve

BY_KIND: dict[str, Settings] = {
    "classification": {"model_lr": 1e-4},
    "segmentation": {"model_lr": 3e-5, "shifter_lr": 1e-3, "batch_size": 4, "colour": 0.0},
}
# A few crops differ from the source's statistics by their content alone, and a shifter that matches those
# wipes out cars and paints defects. So a segmenter follows a copy that has the target's statistics instead.
FROM_BATCH_NORM: dict[str, Settings] = {
    "classification": {"statistics_weight": 1.0},
    "segmentation": {"guide_weight": 1.0, "pseudo_weight": 0.0},
}
CROP = 256
WHOLE_FRAME_PIXELS = 2_200_000
"""A Full HD or Cityscapes frame is segmented in one piece, as its user would."""
CHECKED_PIXELS, CHECKED_IMAGES = 2**21, 500
ABOVE_CHANCE = 0.1
"""The share of the way from chance to a perfect score that a trained model has to have come."""


def plan(
    network: nn.Module,
    settings: Mapping[str, Any],
    datasets: Datasets,
    extra_losses: bool,
    device: torch.device,
) -> tuple[Config, Domains]:
    """The complete config and the data of a run on `network`, which must be on `device`."""
    from_items = input_form(datasets, settings)
    item_size = from_items.pop("input_size", ())
    facts, classes = describe(network, from_items | dict(settings), device, item_size)
    facts["classes"] = named_classes(settings.get("classes", ()), classes)
    domains = brought_domains(Config(**facts), classes, datasets)
    has_statistics = any(TaskModel(network).batch_norms())
    facts.setdefault("mode", "frozen")
    preset = _preset(Config(**facts), domains, has_statistics, settings)
    if isinstance(network, Program) and network.least == network.most:
        warn(f"The .pt2 model takes {network.most} images at a time. A free batch size is faster.")
        preset["batch_size"] = min(preset.get("batch_size", 16), 16)
    config = _without_missing_losses(resolve(preset | facts, domains, extra_losses), domains)
    _check(config, network)
    domains.white = config.white
    asked_for = any(settings.get(f"{name}_weight") for name in ("pseudo", "information"))
    uses_statistics = config.statistics_weight or config.guide_weight or config.mode == "tuned"
    anchored = domains.source is not None or (has_statistics and uses_statistics)
    if config.steps and not extra_losses and not (config.loss_weights and (anchored or asked_for)):
        raise UserError(
            "Nothing says what the source looked like: there are no source images, and no BatchNorm "
            "statistics to match. Pass --source DIR; unlabelled images will do. To train on the model's own "
            "guesses alone, which can make it worse, pass --pseudo-weight 1."
        )
    return config, domains


def _preset(given: Config, domains: Domains, has_statistics: bool, settings: Mapping[str, Any]) -> Settings:
    """What a brought model changes in the presets of `fdds.tasks`. The user's settings come last."""
    size = pixels_of(given, domains.target)
    # A model that knows 16-bit files has had them divided by 65535, however few of their bits are used.
    knows_8_bits = domains.source is not None and not domains.source.peak
    white = settings.get("white", domains.white if knows_8_bits else given.white)
    span = min(1.0, domains.white / white) if domains.target.peak and not knows_8_bits else 1.0
    preset: Settings = {"white": white, "span": span}
    if domains.kind == "segmentation":
        unit = math.lcm(32, *given.pad_to)
        crop = tuple(max(min(CROP, side) // unit * unit, min(unit, side), 16) for side in size)
        preset |= {"crop": crop, "tile": _tile(size, unit)}
    if given.recipe == "paper":
        return preset
    if domains.kind == "classification" and max(size) <= SMALL_IMAGE:
        preset |= {name: getattr(Config(), name) for name in PHOTOS}
    preset |= BY_KIND[domains.kind] | {"identity_weight": Config().identity_weight / span}
    if has_statistics and given.mode == "frozen":
        preset |= FROM_BATCH_NORM[domains.kind]
    preset |= TASKS.get((given.task, given.recipe), {})
    return preset | {"model": given.model}


def _tile(size: tuple[int, int], unit: int) -> tuple[int, ...]:
    """The tile of the coarsest grid over a frame of `size` whose tiles fit in memory."""
    for across in count(1):
        sides = (max(side / (1 + (1 - TILE_OVERLAP) * (across - 1)), 1024) for side in size)
        tile = tuple(math.ceil(side / unit) * unit for side in sides)
        if math.prod(tile) <= WHOLE_FRAME_PIXELS or max(tile) < 1024 + unit:
            break
    return tile


def _without_missing_losses(config: Config, domains: Domains) -> Config:
    if domains.source is not None and domains.source.labelled:
        return config
    lack, needy = ("labels", NEED_SOURCE_LABELS) if domains.source is not None else ("images", NEED_SOURCE)
    off: dict[str, Any] = {f"{name}_weight": 0.0 for name in config.loss_weights if name in needy}
    if off:
        names = ", ".join(name.removesuffix("_weight") for name in off)
        say(f"There are no source {lack}, so these losses are off: {names}.")
    return replace(config, **off)


def _check(config: Config, network: nn.Module) -> None:
    if config.mode == "tuned" and isinstance(network, Program):
        raise UserError(
            "A .pt2 model can only be frozen. To tune it, pass --model module:factory --weights FILE."
        )
    if config.model == "dtn" and not config.standardise:
        raise UserError(
            "--no-standardise is for a DTN that the run trains. Bring yours as --model module:factory."
        )
    for name in ("restyle_steps", "from_run", "backbone_weights"):
        if getattr(config, name):
            raise UserError(
                f"{flag(name)} is for a model that the run trains, and yours is trained. Leave it out."
            )


def check_source_score(config: Config, model: TaskModel, domains: Domains, device: torch.device) -> None:
    """Stop if the model is near chance on a sample of the source: it is not being fed as it was trained."""
    labelled = [
        split for split in (domains.source, domains.source_val) if split is not None and split.labelled
    ]
    if not (labelled and config.check_source):
        return
    split, classes, predictor = labelled[0], len(config.classes), Predictor(config, model)
    wanted = min(CHECKED_IMAGES, max(CHECKED_PIXELS // math.prod(pixels_of(config, split)), 1))
    matrix = torch.zeros(classes, classes, dtype=torch.long, device=device)
    with closing(batches_of(config, at_most(split, wanted))) as batches:
        for images, labels, *_ in batches:
            assert labels is not None
            known = labels if labels.dim() == 1 else labels[labels != IGNORE]
            if ((known < 0) | (known >= classes)).any():
                raise UserError(
                    f"The source has the label {int(known.max())}, and the model {classes} classes."
                )
            matrix += confusion(
                decide(predictor(images.to(device)), labels.shape[1:]), labels.to(device), classes
            )
    # The mean over classes, since a model that always says "background" gets nearly every pixel right.
    recalls = (matrix.diag() / matrix.sum(1))[matrix.sum(1) > 0]
    recall, chance = float(recalls.mean()), 1 / max(len(recalls), 1)
    if len(recalls) > 1 and recall < chance + ABOVE_CHANCE * (1 - chance):
        raise UserError(
            f"The model is near chance on the source: it finds {recall:.0%} of the average class, and "
            f"guessing finds {chance:.0%}. Check --weights, --mean, --std, --input-size, --white (for 16-bit "
            "files) and the order of --classes. To go on regardless, pass --no-check-source."
        )
