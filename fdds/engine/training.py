"""A whole run, from its settings to a finished run folder."""

import json
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fdds.config import Config, flag
from fdds.console import say
from fdds.data import Domains, at_most, choose_loader
from fdds.engine.brought import check_source_score, plan
from fdds.engine.continuation import continued, inherited
from fdds.engine.finish import finish
from fdds.engine.folder import RunFolder
from fdds.engine.guide import fit_guide
from fdds.engine.inference import Predictor, batches_of, decide
from fdds.engine.loop import Position, run_stage
from fdds.engine.machine import Machine, announce_backends, cudnn_settings, machine_for
from fdds.engine.networks import Networks, placed
from fdds.engine.objective import ExtraLosses
from fdds.engine.optimizer import adam_class
from fdds.engine.saved import SavedRun, holds, load_into
from fdds.engine.scoring import print_scores
from fdds.engine.sides import Datasets, domains_of
from fdds.engine.stages import PERCEPTUAL, Stage, stages_of
from fdds.engine.step import Step, seed_for
from fdds.engine.storage import load_state, save_tensors, write_text
from fdds.errors import UserError
from fdds.models.brought import BroughtModel
from fdds.models.loading import Model, load_network
from fdds.models.perceptual import Perceptual
from fdds.models.task_model import build_model
from fdds.models.weights import read_weights
from fdds.tasks import resolve


def train(
    settings: Mapping[str, Any],
    out: Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    extra_losses: ExtraLosses | None = None,
    model: Model | None = None,
    datasets: Datasets | None = None,
) -> dict[str, Any]:
    """Run all stages with the checked `settings`, write the run folder, and return its metrics.

    `model` and `datasets` are the Python objects, if any, that stand in for a brought model and its folders.
    """
    started, folder = time.monotonic(), RunFolder(out)
    with folder.locked(), ExitStack() as stack:
        resuming = resume and folder.config.exists()
        if resuming:
            settings = continued(folder, settings)
            if folder.metrics.exists():
                say(f"The run in {out} is finished.")
                metrics = folder.read_metrics()
                print_scores(metrics)
                return metrics
        elif folder.files() and not overwrite:
            raise UserError(
                f"{out} already holds a run. Pass --resume to go on with it, --overwrite, or another --out."
            )
        elif "from_run" in settings:
            settings = inherited(folder, settings)
        given = Config(**settings)
        machine = machine_for(given)
        adam_class(given, machine.device)
        on_gpu = machine.device.type == "cuda"
        stack.enter_context(torch.random.fork_rng(devices=[machine.device.index] if on_gpu else []))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if on_gpu:
            stack.enter_context(torch.cuda.device(machine.device))
            stack.enter_context(cudnn_settings())
        network = None
        if given.brought:
            network = _brought_network(given, model, machine.device)
            if resuming and folder.model_before.exists() and not holds(network, folder.model_before):
                raise UserError(f"The run in {out} was started with other weights. Pass the same model.")
            config, domains = plan(
                network, settings, datasets or Datasets(), bool(extra_losses), machine.device
            )
        else:
            domains = domains_of(given)
            config = resolve(settings, domains, bool(extra_losses))
        say(domains.describe())
        try:
            return _run(config, machine, domains, folder, resuming, extra_losses or {}, started, network)
        except torch.OutOfMemoryError as error:
            trained = not config.brought and folder.source_model(config).exists()
            keep = f" --from {out} with another --out keeps the source training."
            raise UserError(
                f"Out of memory on {machine.device}. Lower --batch-size ({config.batch_size}), "
                f"--source-batch-size ({config.source_batch_size}), --crop, --source-crop or --tile, "
                f"or pass --no-cuda-graphs.{keep if trained else ''}"
            ) from error


def _run(
    config: Config,
    machine: Machine,
    domains: Domains,
    folder: RunFolder,
    resuming: bool,
    extra_losses: ExtraLosses,
    started: float,
    network: nn.Module | None,
) -> dict[str, Any]:
    checkpoint = load_state(folder.checkpoint) if resuming and folder.checkpoint.exists() else None
    stages = stages_of(config)
    active = [stage for stage in stages if stage.steps]
    networks = placed(_build_networks(config, machine, checkpoint, network), machine.device)
    networks.model.settle_layout()
    for name in ("statistics_weight", "guide_weight"):
        if getattr(config, name) and not any(networks.model.batch_norms()):
            raise UserError(f"{flag(name)} needs a model with BatchNorm modules, and this one has none.")
    perceptual = None
    if any(stage.uses(PERCEPTUAL) for stage in active):
        perceptual = placed(Perceptual(config.perceptual, config.perceptual_weights), machine.device)
    translates = any(stage.translates for stage in active)
    say(f"Model: {config.model}, {config.mode}, {config.recipe} recipe. Running on: {machine.describe()}")
    backends = announce_backends(
        machine,
        {
            "attention": config.attention and config.steps > 0,
            "gram": any(stage.uses({"style"}) for stage in active),
            "separate": translates,
        },
    )
    backends["loader"] = choose_loader(config.loader, machine.device, domains.target)
    _rehearse_scoring(config, networks, domains, machine.device)
    if config.brought and not resuming:
        check_source_score(config, networks.model, domains, machine.device)

    # Nothing is removed or written until the run is known to be able to start.
    if not resuming:
        folder.clear()
    write_text(folder.config, config.to_toml())
    position = Position(**checkpoint["position"]) if checkpoint else Position()
    earlier_seconds = position.seconds
    names: list[str] = [stage.name for stage in stages]
    for stage in stages[names.index(position.stage) :]:
        if stage.name != position.stage:
            position = replace(position, stage=stage.name, step=0, step_seconds=None)
        if position.step < stage.steps:
            extra = extra_losses if stage.name == "adapt" else {}
            with closing(Step(config, stage, machine, networks, perceptual, extra)) as step:
                if checkpoint and position.step:
                    step.restore(checkpoint["step"])
                checkpoint = None
                if guide := step.objective.guide:
                    step.objective.guide_margin = fit_guide(config, guide, domains.target, machine.device)
                run_stage(step, domains, folder, position)
            del step
        _save_results(config, stage, networks, folder, translates)
    del networks, perceptual, checkpoint

    facts = {"backends": backends, "hardware": machine.describe(), "step_seconds": position.step_seconds}
    metrics = finish(SavedRun(folder.path, machine.device, network), domains, facts) | {
        "total_seconds": earlier_seconds + time.monotonic() - started,
        "peak_memory_mb": machine.peak_memory_mb(),
    }
    write_text(folder.metrics, json.dumps(metrics, indent=2) + "\n")
    print_scores(metrics)
    say(f"Wrote {folder.path} in {metrics['total_seconds']:.0f} s.")
    return metrics


def _brought_network(config: Config, model: Model | None, device: torch.device) -> nn.Module:
    torch.default_generator.manual_seed(seed_for(config.seed, "model"))
    weights = read_weights(config.weights) if config.weights else None
    network = load_network(config.model if model is None else model, weights, device).float().to(device)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        network.requires_grad_()  # A model in service is often locked whole, and could then not be tuned.
    return network


def _build_networks(
    config: Config, machine: Machine, checkpoint: dict[str, Any] | None, network: nn.Module | None
) -> Networks:
    torch.default_generator.manual_seed(seed_for(config.seed, "model"))
    fresh = not (checkpoint or config.from_run)
    model = build_model(config, pretrained=fresh) if network is None else BroughtModel(network, config)
    if config.from_run and not checkpoint:
        donor = RunFolder(config.from_run)
        load_into(model.network, donor.source_model(donor.read_config()))
    torch.default_generator.manual_seed(seed_for(config.seed, "networks"))
    networks = Networks(config, model, machine.kernels)
    if checkpoint:
        networks.load_state_dict(checkpoint["networks"])
    return networks


def _rehearse_scoring(config: Config, networks: Networks, domains: Domains, device: torch.device) -> None:
    """Predict one full-size frame now, so that scoring cannot be what fails hours later."""
    with closing(batches_of(config, at_most(domains.target, 1))) as batches:
        batch = next(batches)
    try:
        decide(Predictor(config, networks.model, networks.shifter)(batch.images.to(device)), batch.sizes[0])
    except (RuntimeError, AssertionError, ValueError) as error:
        if not config.brought or isinstance(error, torch.OutOfMemoryError):
            raise
        raise UserError(
            f"The model fails on a target image of {tuple(batch.images.shape[1:])}: {error}\n"
            "Check --input-size, --tile and --pad-to."
        ) from error


def _save_results(
    config: Config, stage: Stage, networks: Networks, folder: RunFolder, translates: bool
) -> None:
    model = networks.model.network.state_dict()
    if stage.name == "source":
        save_tensors(folder.source_model(config), model)
    elif stage.name == "restyle" and stage.steps:
        save_tensors(folder.model_before, model)
    elif stage.name == "adapt":
        save_tensors(folder.shifter, networks.shifter.state_dict())
        if translates:
            save_tensors(folder.translator, networks.translator.state_dict())
        save_tensors(folder.model_after, model)
