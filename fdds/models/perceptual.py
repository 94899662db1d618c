"""The pretrained perceptual network P (Eq. 15, 16)."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fdds.models.layers import Normalise
from fdds.models.weights import timm_model

# Positions in VGG-16's `features`: relu1_1 to relu4_1 give style, and relu4_1 content too.
VGG_TAPS = (1, 6, 11, 18)


class Perception(NamedTuple):
    style: list[Tensor]
    content: Tensor


def _halved(x: Tensor) -> Tensor:
    """2x2 max pooling. Compiled, `max_pool2d`'s gradient is a scatter, and `amax`'s joins the ReLU's pass."""
    if not torch.compiler.is_compiling():
        return F.max_pool2d(x, 2)
    n, c, h, w = x.shape
    x = x.permute(0, 2, 3, 1).narrow(1, 0, h // 2 * 2).narrow(2, 0, w // 2 * 2)
    return x.reshape(n, h // 2, 2, w // 2, 2, c).amax((2, 4)).permute(0, 3, 1, 2)


class Perceptual(nn.Module):
    """A frozen timm network, cut after the last layer used.

    `random` (a ResNet-18) and `vgg16.random` have fixed random weights, for checks that need no network.
    """

    def __init__(self, name: str, file: Path | None = None) -> None:
        super().__init__()
        architecture, _, tag = (
            ("resnet18.random" if name == "random" else name).removeprefix("timm/").partition(".")
        )
        self.is_vgg = architecture == "vgg16"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            network: Any = timm_model(
                architecture if tag == "random" else name,
                tag != "random",
                file,
                "--perceptual-weights",
                features_only=True,
                out_indices=(0, 1, 2, 3) if self.is_vgg else (0, 1, 2),
            )
        self.normalise = Normalise(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
        self.network = (
            nn.Sequential(*list(network.children())[: VGG_TAPS[-1] + 1]) if self.is_vgg else network
        )
        self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Perception:
        x = self.normalise(images).contiguous(memory_format=torch.channels_last)
        if not self.is_vgg:
            features = self.network(x)
            return Perception(features, features[-1])
        features = []
        for position, layer in enumerate(self.network):
            x = _halved(x) if isinstance(layer, nn.MaxPool2d) else layer(x)
            if position in VGG_TAPS:
                features.append(x)
        return Perception(features, x)
