"""All the networks of a run, built from its config."""

import torch
from torch import nn

from fdds.config import Config
from fdds.models.discriminator import Discriminator
from fdds.models.shifter import Shifter
from fdds.models.task_model import TaskModel
from fdds.models.translator import Translator


def build_shifter(config: Config, kernels: bool = False) -> Shifter:
    return Shifter(
        config.channels, config.shifter_widths, attention=config.attention, fused=kernels, span=config.span
    )


def build_translator(config: Config, kernels: bool = False) -> Translator:
    return Translator(
        config.channels,
        nonlinear=config.nonlinear,
        domain_scale=config.domain_scale,
        coupled=config.coupled,
        fused=kernels,
    )


def placed[M: nn.Module](module: M, device: torch.device) -> M:
    """`module` on `device`, with its convolutions in channels_last."""
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


class Networks(nn.Module):
    """Everything that can learn. The perceptual network never does, so it stays out of checkpoints."""

    def __init__(self, config: Config, model: TaskModel, kernels: bool) -> None:
        super().__init__()
        self.model = model
        self.shifter = build_shifter(config, kernels)
        self.translator = build_translator(config, kernels)
        self.source_critic = Discriminator(config.channels)
        self.target_critic = Discriminator(config.channels)
        self.output_critic = Discriminator(len(config.classes), patches=config.kind == "segmentation")
