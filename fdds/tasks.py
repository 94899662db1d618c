"""Presets: the settings that follow from the task, the recipe and the data. The user's own come last."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fdds.config import TRANSLATION, Config, Settings, flag
from fdds.console import warn
from fdds.data import Domains, Split, View, at_most
from fdds.errors import UserError

SMALL_IMAGE = 48
"""Up to this longer side DTN classifies, since a pretrained backbone would see too little."""
PATCH = 14
NO_GENERATOR: Settings = {f"{name}_weight": 0.0 for name in sorted(TRANSLATION - {"restyled"})}
NO_TRANSLATION: Settings = NO_GENERATOR | {"restyled_weight": 0.0}

SMALL: Settings = {
    "distort": 1.0,
    "dropout": False,  # Beside the distortions, it only slows learning.
    "source_batch_size": 64,
    "source_share": 0.5,
    "source_lr": 4e-3,
    "model_lr": 2e-3,
    "information_weight": 1.0,  # Under a weaker one, two classes can merge.
}
SMALL_FROZEN: Settings = {"steps": 2500, "shifter_lr": 3e-3, "identity_weight": 0.1}

PHOTOS: Settings = {
    "model": "resnet18.tv_in1k",
    "source_steps": 500,
    "steps": 400,
    "source_batch_size": 32,
    "batch_size": 16,
    "translation_batch_size": 2,
    "affine": 0.5,
    "source_lr": 1e-3,
    "model_lr": 5e-4,
    "backbone_lr_scale": 0.1,
    "shifter_lr": 5e-4,
    "shifter_widths": (8, 16, 32, 48),
}

SEGMENTATION: Settings = {
    "model": "vit_small_patch14_dinov2.lvd142m",
    "input_size": (),
    "source_steps": 400,
    "steps": 300,
    "source_batch_size": 4,
    "batch_size": 2,
    "translation_batch_size": 1,
    "colour": 0.2,
    "source_lr": 1e-3,
    "model_lr": 3e-4,
    "backbone_lr_scale": 0.03,
    "shifter_lr": 5e-4,
    "shifter_widths": (8, 16, 32, 48),
    "teacher_decay": 0.99,
    "restyled_weight": 0.5,
    "reconstruction_weight": 10.0,
    "information_weight": 0.0,
}

# What the paper states (4.1.2, 4.2.2), and nothing that it lacks. docs/method.md gives the rest.
PAPER: Settings = {
    "mode": "frozen",
    "perceptual": "vgg16.tv_in1k",
    "schedule": "constant",
    "coupled": True,
    "affine": 0.0,
    "colour": 0.0,
    "invert": False,
    "rare_classes": 0.0,
    "restyled_weight": 1.0,
    "gan_weight": 0.5,
    "pixel_gan_weight": 0.01,
    "output_gan_weight": 0.01,
    "pseudo_weight": 0.0,
    "information_weight": 0.0,
    "statistics_weight": 0.0,
}
PAPER_BY_KIND: dict[str, Settings] = {
    "classification": {
        "source_batch_size": 128,
        "batch_size": 128,
        "translation_batch_size": 128,
        "source_lr": 1e-4,
        "model_lr": 1e-4,
        "shifter_lr": 1e-5,
        # Far heavier, and translation copies its input; far lighter, and the GAN smudges the borders.
        "content_weight": 0.5,
        "style_weight": 1000.0,
    },
    "segmentation": {
        "model": "drn26",
        "source_optimizer": "sgd",
        "source_batch_size": 8,
        "batch_size": 1,
        "source_lr": 1e-3,
        "model_lr": 1e-5,
        "shifter_lr": 1e-5,
    },
}
PAPER_EPOCHS = 200

TASKS: dict[tuple[str | None, str], Settings] = {
    ("demo", "default"): {"source_steps": 500, "steps": 700},
    ("demo-roads", "default"): {
        "model": "resnet18.tv_in1k",
        "backbone_lr_scale": 0.3,
        "source_steps": 300,
        "steps": 300,
        "flip": True,
    },
    ("gta2city", "default"): {
        "input_size": (644,),
        "source_crop": (504, 504),
        "crop": (504, 504),
        "tile": (644, 644),
        "flip": True,
        "source_steps": 10_000,
        "steps": 20_000,
        "teacher_decay": 0.999,
    },
    ("gta2city", "paper"): {
        "input_size": (1024, 1024),
        "source_crop": (400, 400),
        "crop": (572, 572),
        "tile": (1024, 1024),
        "source_steps": 30_000,
        "steps": 59_500,
    },
}


def _light_on_dark(split: Split) -> float:
    """The share of images whose figure is lighter than their ground, which puts the mean above the median."""
    sample = at_most(split, 200)
    greys = (sample.read(index).pixels.mean(2) for index in range(len(sample)))
    return float(np.mean([grey.mean() > np.median(grey) for grey in greys]))


def _figure_size(split: Split) -> float:
    """The median share of an image's height or width, whichever is more, that its figure spans."""
    sample, spans = at_most(split, 200), []
    for index in range(len(sample)):
        grey = sample.read(index).pixels.mean(2)
        ink = np.abs(grey - np.median(grey))
        figure = ink >= ink.max() / 2
        spans.append(
            max((np.ptp(at) + 1) / side for at, side in zip(figure.nonzero(), grey.shape, strict=True))
        )
    return float(np.median(spans))


def _zoom(source: Split, target: Split) -> float:
    """What enlarges the source's figures to the target's size, where the warps would seldom do so.

    They are never shrunk: clutter passes for a large figure, and shrinking it costs accuracy in both domains.
    """
    ratio = min(_figure_size(target) / _figure_size(source), 2.0)
    return round(ratio, 2) if ratio > 1.15 else 1.0


def _from_data(domains: Domains, given: Config) -> Settings:
    """What suits these images, by rules that are the same for the built-in tasks and for a user's folders."""
    # Colour that the target lacks is no use to the model, so the target decides.
    found: Settings = {"channels": domains.target_channels, "white": domains.white}
    height, width = domains.image_size
    if domains.kind == "segmentation":
        crop = tuple(min(16, max(side // PATCH, 2)) * PATCH for side in (height, width))
        return found | SEGMENTATION | {"source_crop": crop, "crop": crop, "tile": (518, 518)}
    if given.model == "dtn" and max(height, width) <= SMALL_IMAGE:
        # Where the domains differ in it, light on dark or dark on light is a look and not a class.
        gap = abs(_light_on_dark(domains.source) - _light_on_dark(domains.target)) if domains.source else 0
        if given.recipe == "default" and not given.brought:
            found |= SMALL | (SMALL_FROZEN if given.mode == "frozen" else {})
            found["zoom"] = _zoom(domains.source, domains.target) if domains.source else 1.0
        return found | {"invert": gap > 0.3}
    scale = min(1.0, 224 / max(height, width))
    return (
        found
        | PHOTOS
        | {"input_size": tuple(max(32, round(side * scale / 16) * 16) for side in (height, width))}
    )


def _translates(given: Config, domains: Domains, settings: Mapping[str, Any]) -> bool:
    """Translation is for segmenters that the run trains. Elsewhere, its settings ask for it."""
    if any(map(settings.get, NO_TRANSLATION)) or given.restyler == "histogram" or given.recipe == "paper":
        return True
    if given.task == "demo" or (domains.kind == "segmentation" and (given.task or not given.brought)):
        return True
    shaped = given.restyle_steps > 0 or given.coupled or not (given.nonlinear and given.domain_scale)
    return shaped and not given.brought


def resolve(settings: Mapping[str, Any], domains: Domains, extra_losses: bool = False) -> Config:
    """The complete config of a run on `domains`. `extra_losses` says that the caller adds some of its own."""
    given = Config(**settings)
    preset = _from_data(domains, given)
    if not _translates(given, domains, settings):
        preset |= NO_TRANSLATION
    if given.recipe == "paper":
        preset |= PAPER | PAPER_BY_KIND[domains.kind]
        if domains.kind == "classification" and domains.source is not None:
            preset["source_steps"] = preset["steps"] = PAPER_EPOCHS * -(-len(domains.source) // 128)
    preset |= TASKS.get((given.task, given.recipe), {})
    if given.restyler == "histogram":
        preset |= NO_GENERATOR
    if given.recipe == "paper" and not given.brought:
        preset["restyle_steps"] = -(-settings.get("steps", preset["steps"]) // 4)
    found: Settings = {"kind": domains.kind, "classes": domains.classes}
    config = Config(**preset | dict(settings) | found)
    _check(config, extra_losses)
    _check_data(config, domains)
    return config


def _check(config: Config, extra_losses: bool) -> None:
    if unknown := [name for name in config.eval_classes if name not in config.classes]:
        raise UserError(
            f"--eval-classes: there is no class '{unknown[0]}'. The classes: {', '.join(config.classes)}."
        )
    for name in ("statistics_weight", "guide_weight"):
        if getattr(config, name) and config.mode == "tuned":
            raise UserError(f"{flag(name)} relies on a frozen model's BatchNorm. Add --mode frozen.")
    if config.steps and not (config.loss_weights or extra_losses):
        raise UserError("Every loss has weight zero, so there is nothing to train.")
    learns = any(getattr(config, name) for name in NO_GENERATOR)
    if config.restyled_weight and config.restyler == "generator" and not learns:
        warn(
            "--restyled-weight trains on the images of a generator that learns nothing: "
            f"{', '.join(map(flag, NO_GENERATOR))} are all zero. Raise them, or take them out of --config."
        )
    if config.restyle_steps and not (config.task_weight or config.restyled_weight):
        raise UserError("--restyle-steps trains the model, so it needs --task-weight or --restyled-weight.")
    if config.model == "dtn" and (config.crop or config.source_crop):
        raise UserError("--model dtn takes whole images. Leave out --crop and --source-crop.")
    for name in ("source_batch_size", "batch_size"):
        if config.kind == "classification" and getattr(config, name) < 2:
            raise UserError(
                f"{flag(name)} must be at least 2 for a classifier, whose BatchNorm needs a batch."
            )


def _check_data(config: Config, domains: Domains) -> None:
    if not config.brought and not (domains.source is not None and domains.source.labelled):
        raise UserError(
            "A model that fdds trains needs labelled source images, also with --from. Pass --source DIR, "
            "or bring a trained model with --model and --weights."
        )
    view = View(config.channels, config.input_size)
    sizes = {
        view.resized(*side.typical_size) for side in (domains.source, domains.target) if side is not None
    }
    if len(sizes) > 1 and not config.crop:
        raise UserError(
            "Source and target images are batched together, but differ in size. "
            "Pass --input-size H W or --crop H W."
        )
