"""The information loss spreads predictions evenly over the classes. This keeps it off uneven targets."""

import torch
from torch import Tensor

from fdds.console import say
from fdds.data import Split, at_most
from fdds.engine.inference import batches_of
from fdds.engine.step import Step

SAMPLE = 2000
MOST_MOVED = 0.3
"""However unsure a model is, its errors seldom skew an even target by more than this share."""
ABSENT = 0.05
"""A class that is predicted less than this part of an even share is taken to be missing."""


def may_be_even(probabilities: Tensor, confidence: float) -> bool:
    """Whether the classes could be equally frequent without overruling a confident prediction."""
    count, classes = probabilities.shape
    best, labels = probabilities.max(1)
    shares = torch.bincount(labels, minlength=classes) / count
    must_move = (shares - 1 / classes).abs().sum() / 2
    may_move = (best <= confidence).float().mean().clamp(max=MOST_MOVED)
    return bool(must_move <= may_move and shares.min() >= ABSENT / classes)


@torch.no_grad()
def guard_information(step: Step, target: Split) -> None:
    """Give the information loss weight zero if the model, as it is now, finds the target's classes uneven."""
    config, objective = step.config, step.objective
    model = objective.networks.model.eval()
    batches = batches_of(config, at_most(target, SAMPLE))
    logits = [model(batch.images.to(step.machine.device)) for batch in batches]
    model.train(bool(step.stage.model_lr))
    if not may_be_even(torch.cat(logits).softmax(1), config.confidence):
        say("The target's classes look uneven, so the information loss is off.")
        objective.factors[objective.places["information"]] = 0
