"""The forward pass and the losses of one step (Eq. 2 to 16), written to compile as one graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fdds import losses
from fdds.config import Config
from fdds.engine.networks import Networks
from fdds.engine.stages import PERCEPTUAL, Stage
from fdds.models.copying import copy_of
from fdds.models.perceptual import Perceptual
from fdds.models.translator import Translation, swap_domains


class Inputs(NamedTuple):
    """One step's images, as pixels in [0, 1]. What the stage's losses do not need is None."""

    source: Tensor | None = None
    labels: Tensor | None = None
    target: Tensor | None = None
    augmented: Tensor | None = None
    """The target under strong augmentation, on which the teacher's labels must still hold."""
    pasted: Tensor | None = None
    """The pixels of `augmented` that were taken from `source`."""
    restyled: Tensor | None = None
    """Source images with the target's histograms, which stand in for the generator's."""


@dataclass(frozen=True)
class StepTensors:
    """What an extra loss is given. Images are pixels in [0, 1]; a tensor that the run lacks is None."""

    source: Tensor | None
    labels: Tensor | None
    target: Tensor
    shifted_source: Tensor | None
    shifted_target: Tensor
    source_logits: Tensor | None
    target_logits: Tensor
    translation: Translation | None


ExtraLosses = Mapping[str, Callable[[StepTensors], Tensor]]


def together(network: Callable[[Tensor], Tensor], batches: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """Run `network` once on all the batches that are there, and hand each its part of the result."""
    present = {name: batch for name, batch in batches.items() if batch is not None}
    if not present:
        return {}
    joined = torch.cat(list(present.values())).contiguous(memory_format=torch.channels_last)
    return dict(zip(present, network(joined).split([len(batch) for batch in present.values()]), strict=True))


class Objective(nn.Module):
    """Eq. 11 and the discriminators' losses as one sum, whose gradient is right for every network.

    A loss that is absent from the stage's weights is not computed, nor is anything that only it needs.
    """

    factors: Tensor

    def __init__(
        self,
        config: Config,
        stage: Stage,
        networks: Networks,
        perceptual: Perceptual | None,
        extra: ExtraLosses,
    ) -> None:
        super().__init__()
        self.networks, self.perceptual, self.extra = networks, perceptual, dict(extra)
        self.weights, self.confidence = stage.weights, config.confidence
        self.hinge = config.kind == "segmentation"
        self.shifts = stage.name == "adapt"
        self.translates, self.perceives = stage.translates, stage.uses(PERCEPTUAL)
        self.pairs = min(config.translation_batch_size, stage.batch_size)
        self.scores_source = stage.uses({"task", "output_gan"}) or bool(extra)
        self.scores_target = stage.uses({"statistics", "guide", "output_gan"}) or bool(extra)
        self.teacher: nn.Module | None = None
        if "pseudo" in self.weights:
            # A frozen model is its own average, so only the shifter is copied.
            learners = [networks.shifter, networks.model] if stage.model_lr else [networks.shifter]
            self.teacher = copy_of(nn.Sequential(*learners)).requires_grad_(False).eval()
        self.teacher_has_model = bool(stage.model_lr)
        # A copy of the model, which is given the target's BatchNorm statistics before the first step.
        self.guide = copy_of(networks.model) if "guide" in self.weights else None
        self.guide_margin = 0
        # Weights in a tensor are not part of the compiled code, so trying others does not compile again.
        self.places = {name: place for place, name in enumerate([*self.weights, *extra, "discriminators"])}
        factors = [self.weights.get(name, 1.0) for name in self.places]
        self.register_buffer("factors", torch.tensor(factors, device=networks.translator.omega.device))
        self.normalised: list[tuple[Any, Tensor]] = []
        layers = networks.model.batch_norms() if "statistics" in self.weights else ()
        self.hooks = [layer.register_forward_pre_hook(self._note_activations) for layer in layers]

    def _note_activations(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.normalised.append((layer, inputs[0]))

    def forward(self, inputs: Inputs) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum, and each loss before its weight."""
        networks, on, pairs = self.networks, self.weights, self.pairs
        source, labels, target = inputs.source, inputs.labels, inputs.target
        found: dict[str, Tensor] = {}

        # Eq. 5. Unless a loss reads them all, only the target images that get translated are shifted.
        whole = self.scores_target or "pixel_gan" in on
        some_target = target if whole or target is None else target[:pairs] if self.translates else None
        plain = {"target": some_target, "source": source, "augmented": inputs.augmented}
        shifted = (
            together(networks.shifter, plain)
            if self.shifts
            else {k: v for k, v in plain.items() if v is not None}
        )
        if "identity" in on:
            assert source is not None
            found["identity"] = losses.l1(shifted["source"], source)  # Eq. 3

        translation, restyled = None, inputs.restyled
        if self.translates:
            assert source is not None and target is not None
            images = torch.cat([source[:pairs], target[:pairs]])
            shifted_images = torch.cat([shifted["source"][:pairs], shifted["target"][:pairs]])
            translation = networks.translator(
                images, shifted_images if self.shifts else None, "reconstruction" in on
            )
            found |= self._translation_losses(images, translation)
            if "restyled" in on and restyled is None:
                # Detached, or G could learn to paint the label into the image.
                restyled = translation.translated[:pairs].detach().clamp(0, 1)
        if restyled is not None and self.shifts:
            restyled = networks.shifter(restyled)

        pseudo = self._pseudo_labels(inputs) if "pseudo" in on else None
        self.normalised.clear()
        logits = together(
            networks.model,
            {
                "target": shifted["target"] if self.scores_target else None,
                "source": shifted.get("source") if self.scores_source else None,
                "augmented": shifted.get("augmented"),
                "restyled": restyled,
            },
        )
        if labels is not None and "task" in on:
            found["task"] = losses.cross_entropy(logits["source"], labels)  # Eq. 2
        if labels is not None and "restyled" in on:
            found["restyled"] = losses.cross_entropy(logits["restyled"], labels[:pairs])
        if pseudo is not None:
            found["pseudo"] = losses.cross_entropy(logits["augmented"], *pseudo)
        if "information" in on:
            found["information"] = losses.information(logits["augmented"])
        if self.guide is not None:
            assert target is not None
            found["guide"] = losses.divergence(logits["target"], self._guidance(target, logits["target"]))
        if "statistics" in on:
            count = len(shifted["target"])
            distances = [
                losses.statistics(x[:count], bn.running_mean, bn.running_var) for bn, x in self.normalised
            ]
            found["statistics"] = torch.stack(distances).mean()
            self.normalised.clear()

        found |= self._adversarial_losses(inputs, shifted, logits, translation)
        for name, loss in self.extra.items():
            assert target is not None
            named = (shifted.get("source"), shifted["target"], logits.get("source"), logits["target"])
            found[name] = loss(StepTensors(source, labels, target, *named, translation)).float()
        found = {name: found[name] for name in self.places if name in found}
        return torch.stack(
            [loss * self.factors[self.places[name]] for name, loss in found.items()]
        ).sum(), found

    def _translation_losses(self, images: Tensor, translation: Translation) -> dict[str, Tensor]:
        found = {}
        if translation.reconstructed is not None:
            found["reconstruction"] = losses.l1(translation.reconstructed, images)  # Eq. 12
        if "consistency" in self.weights:
            again = self.networks.translator.separate_translated(translation.translated)
            found["consistency"] = losses.consistency(translation, *again)  # Eq. 14
        if self.perceives:  # Eq. 15, 16
            assert self.perceptual is not None
            with torch.no_grad():
                # In the order of the styles wanted, so that only the one content layer is swapped back.
                real = self.perceptual(swap_domains(images))
            made = self.perceptual(translation.translated)
            if "content" in self.weights:
                found["content"] = losses.content(made.content, swap_domains(real.content))
            if "style" in self.weights:
                found["style"] = losses.style(made.style, real.style, self.networks.translator.fused)
        return found

    def _adversarial_losses(
        self,
        inputs: Inputs,
        shifted: dict[str, Tensor],
        logits: dict[str, Tensor],
        translation: Translation | None,
    ) -> dict[str, Tensor]:
        networks, on, pairs = self.networks, self.weights, self.pairs
        found, verdicts, as_source = {}, [], {}
        if translation is not None and "gan" in on:  # Eq. 13
            assert inputs.target is not None
            as_target, as_source["gan"] = translation.translated.chunk(2)
            verdicts.append(networks.target_critic(inputs.target[:pairs], as_target))
            found["gan"] = losses.fooling(verdicts[-1].fooled, self.hinge)
        if "pixel_gan" in on:  # Eq. 4
            as_source["pixel_gan"] = shifted["target"]
        if as_source:
            assert inputs.source is not None
            verdicts.append(
                networks.source_critic(inputs.source[:pairs], torch.cat(list(as_source.values())))
            )
            parts = verdicts[-1].fooled.split([len(fake) for fake in as_source.values()])
            for name, fooled in zip(as_source, parts, strict=True):
                found[name] = found.get(name, 0) + losses.fooling(fooled, self.hinge)
        if "output_gan" in on:  # Eq. 2
            real, fake = (logits[domain].float().softmax(1) for domain in ("source", "target"))
            if real.dim() == 2:
                real, fake = real[..., None, None], fake[..., None, None]
            verdicts.append(networks.output_critic(real, fake))
            found["output_gan"] = losses.fooling(verdicts[-1].fooled, self.hinge)
        if verdicts:
            found["discriminators"] = torch.stack(
                [losses.discriminator(v, self.hinge) for v in verdicts]
            ).sum()
        return found

    @torch.no_grad()
    def _guidance(self, target: Tensor, like: Tensor) -> Tensor:
        """The guide's logits, from a frame that is wider by `guide_margin` on each side."""
        assert self.guide is not None
        if not self.guide_margin:
            return self.guide(target)
        wider = F.pad(target, [self.guide_margin] * 4, mode="replicate")
        logits = self.guide(wider.contiguous(memory_format=torch.channels_last))
        top, left = (round(self.guide_margin * logits.shape[axis] / wider.shape[axis]) for axis in (2, 3))
        return logits.narrow(2, top, like.shape[2]).narrow(3, left, like.shape[3])

    @torch.no_grad()
    def _pseudo_labels(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        assert self.teacher is not None and inputs.target is not None
        logits = self.teacher(inputs.target)
        if not self.teacher_has_model:
            logits = self.networks.model(logits)
        labels, weights = losses.pseudo_labels(logits, inputs.target.shape[2:], self.confidence)
        if inputs.pasted is None or inputs.labels is None:
            return labels, weights
        return torch.where(inputs.pasted, inputs.labels, labels), torch.where(inputs.pasted, 1.0, weights)
