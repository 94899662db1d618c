"""The stages of a run. All use the same step; they differ in their losses and in what learns."""

from dataclasses import dataclass
from typing import Literal

from fdds.config import TRANSLATION, Config
from fdds.data import View

PERCEPTUAL = frozenset({"content", "style"})
NEED_SOURCE_LABELS = frozenset({"task", "restyled"})
NEED_SOURCE = TRANSLATION | NEED_SOURCE_LABELS | {"identity", "pixel_gan", "output_gan"}


@dataclass(frozen=True)
class Stage:
    name: Literal["source", "restyle", "adapt"]
    steps: int
    batch_size: int
    crop: tuple[int, ...]
    weights: dict[str, float]
    model_lr: float
    """Zero where the model is frozen."""
    translates: bool = False
    """Whether E, S and G run."""

    def uses(self, losses: frozenset[str] | set[str]) -> bool:
        return not losses.isdisjoint(self.weights)


def stages_of(config: Config) -> list[Stage]:
    weights = config.loss_weights
    restyling = {name: weight for name, weight in weights.items() if name in TRANSLATION | NEED_SOURCE_LABELS}
    source_steps = 0 if config.brought or config.from_run else config.source_steps
    tuned_lr = config.model_lr if config.mode == "tuned" else 0.0
    translating = TRANSLATION - {"restyled"} if config.restyler == "histogram" else TRANSLATION
    translates = not translating.isdisjoint(weights)
    return [
        Stage(
            "source",
            source_steps,
            config.source_batch_size,
            config.source_crop,
            {"task": 1.0},
            config.source_lr,
        ),
        Stage(
            "restyle",
            config.restyle_steps,
            config.batch_size,
            config.crop,
            restyling,
            config.model_lr,
            translates,
        ),
        Stage("adapt", config.steps, config.batch_size, config.crop, weights, tuned_lr, translates),
    ]


def view_of(config: Config, crop: tuple[int, ...] = (), flip: bool = False, colour: float = 0.0) -> View:
    """How files become the model's input; with the defaults, as they do at inference."""
    return View(config.channels, config.input_size, crop, flip, colour, config.white)
