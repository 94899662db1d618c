"""One training step of any stage: augment, forward, backward, update."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fdds.config import Config
from fdds.data import Batch, augment
from fdds.engine.machine import Machine
from fdds.engine.networks import Networks
from fdds.engine.objective import ExtraLosses, Inputs, Objective
from fdds.engine.optimizer import build_optimizer, rate_factor
from fdds.engine.stages import Stage
from fdds.errors import UserError
from fdds.models.perceptual import Perceptual

RELIGHT = 0.3


def seed_for(*parts: int | str) -> int:
    """A seed that depends on all of `parts` and on nothing else."""
    entropy = [int.from_bytes(part.encode()) if isinstance(part, str) else part for part in parts]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def _floats(*modules: nn.Module) -> list[Tensor]:
    return [t for module in modules for t in module.state_dict().values() if t.is_floating_point()]


class Step:
    """Call it with a step's number and batches. It never waits for the device."""

    def __init__(
        self,
        config: Config,
        stage: Stage,
        machine: Machine,
        networks: Networks,
        perceptual: Perceptual | None = None,
        extra: ExtraLosses | None = None,
    ) -> None:
        self.config, self.stage, self.machine = config, stage, machine
        networks.train()
        networks.model.train(bool(stage.model_lr))
        if not stage.model_lr:
            networks.model.requires_grad_(False)
        self.objective = Objective(config, stage, networks, perceptual, extra or {})
        self.optimizer = build_optimizer(config, stage, networks, machine.device)
        self.scaler = torch.amp.GradScaler(machine.device.type, enabled=machine.dtype == torch.float16)
        self.forward: Any = self.objective
        if machine.compile:
            # With eager's random numbers, dropout is the same fused and unfused.
            options: Any = {"fallback_random": True, "triton.cudagraphs": machine.cuda_graphs}
            self.forward = torch.compile(self.objective, dynamic=False, options=options)
        teacher = self.objective.teacher
        self.averages = _floats(teacher) if teacher else []
        self.averaged = _floats(networks.shifter, networks.model)[: len(self.averages)]
        # Skipping an overflowed step saves the weights, but BatchNorm has updated its statistics by then.
        at_risk = networks.model.batch_norms() if self.scaler.is_enabled() and stage.model_lr else ()
        self.statistics: list[Any] = [t for layer in at_risk for t in (layer.running_mean, layer.running_var)]

    def __call__(self, number: int, source: Batch | None, target: Batch | None) -> dict[str, Tensor]:
        """Train on one pair of batches. The losses returned are valid until the next call."""
        device = self.machine.device
        # Seeding each step leaves no random state to save.
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        generator.manual_seed(seed_for(self.config.seed, self.stage.name, number))
        factor = rate_factor(self.config.schedule, number, self.stage.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor

        images, labels = source or (None, None)
        inputs = self.prepare(images, labels, target.images if target else None)
        statistics = torch.cat(self.statistics) if self.statistics else None
        if self.machine.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.profiler.record_function("fdds: forward"), self.machine.autocast():
            total, found = self.forward(inputs)
        with torch.profiler.record_function("fdds: backward"):
            self.scaler.scale(total).backward()
        with torch.profiler.record_function("fdds: update"):
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.objective.zero_grad()
            if statistics is not None:
                self._keep_finite(statistics)
            if self.averages:
                torch._foreach_lerp_(self.averages, self.averaged, 1 - self.config.teacher_decay)
        return found

    def _keep_finite(self, before: Tensor) -> None:
        after = torch.cat(self.statistics)
        kept = torch.where(after.isfinite().all(), after, before).split([t.numel() for t in self.statistics])
        torch._foreach_copy_(self.statistics, kept)

    @torch.profiler.record_function("fdds: augment")
    def prepare(self, images: Tensor | None, labels: Tensor | None, target: Tensor | None) -> Inputs:
        segments = self.config.kind == "segmentation"
        pairs, restyled = self.objective.pairs, None
        if self.config.restyler == "histogram" and "restyled" in self.stage.weights:
            assert images is not None and target is not None
            restyled = augment.match_histograms(images[:pairs], target[:pairs])
        if images is not None and not segments:
            if self.stage.name == "adapt":
                count = max(pairs, round(len(images) * self.config.source_share))
                images, labels = images[:count], None if labels is None else labels[:count]
            # The images that get translated stay as they are: they show the source's style.
            kept = pairs if self.objective.translates else 0
            if kept < len(images):
                images = torch.cat([images[:kept], self._distorted(images[kept:], self.config.zoom)])
        if target is None or not self.stage.uses({"pseudo", "information"}):
            return Inputs(images, labels, target, restyled=restyled)
        pasted = None
        if not segments:
            augmented = self._distorted(target)
        elif images is not None and labels is not None:
            pasted = augment.class_mask(labels)
            augmented = torch.where(pasted[:, None], images, target)
        else:
            augmented = target
        return Inputs(images, labels, target, augment.relight(augmented, RELIGHT), pasted, restyled)

    def _distorted(self, images: Tensor, zoom: float = 1.0) -> Tensor:
        strength = self.config.distort
        images = augment.warp(augment.restroke(images, strength), self.config.affine, strength, zoom)
        return augment.invert(images) if self.config.invert else images

    def state(self) -> dict[str, Any]:
        """All that the step has learned or counted, beside the networks themselves."""
        teacher = self.objective.teacher
        return {
            "teacher": teacher.state_dict() if teacher else {},
            "factors": self.objective.factors,
            "extra_losses": list(self.objective.extra),
            "optimizer": {str(index): kept for index, kept in self.optimizer.state_dict()["state"].items()},
            "counts": [group.get("step") for group in self.optimizer.param_groups],  # Where apex keeps them.
            "scaler": self.scaler.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state["extra_losses"] != list(self.objective.extra):
            raise UserError(
                f"The run was started with the extra_losses {state['extra_losses']}. Pass the same."
            )
        if self.objective.teacher:
            self.objective.teacher.load_state_dict(state["teacher"])
        self.objective.factors.copy_(state["factors"])
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for index, kept in state["optimizer"].items():
            # Fused optimisers walk a parameter and its moments as flat memory, so the layouts must agree.
            parameter = parameters[int(index)]
            self.optimizer.state[parameter] = {
                name: value.to(parameter.device)
                if name == "step"
                else torch.empty_like(parameter).copy_(value)
                for name, value in kept.items()
            }
        for group, count in zip(self.optimizer.param_groups, state["counts"], strict=True):
            if count is not None:
                group["step"] = count
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def close(self) -> None:
        """Take the hooks off the model, and free the compiled graphs and their memory pools."""
        for hook in self.objective.hooks:
            hook.remove()
        if self.machine.compile:
            torch.compiler.reset()
