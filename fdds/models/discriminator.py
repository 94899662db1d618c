"""The discriminators of Eq. 4 and 13."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm


class Verdict(NamedTuple):
    """Logits that say "real". Gradients of the first two reach only the discriminator."""

    real: Tensor
    fake: Tensor
    fooled: Tensor
    """The same values as `fake`; their gradient reaches only what made the fakes."""


class Discriminator(nn.Module):
    """A PatchGAN with spectral norm. With `patches` off it judges each position alone."""

    def __init__(self, channels: int, patches: bool = True) -> None:
        super().__init__()
        self.stride, self.padding = (2, 1) if patches else (1, 0)
        widths = (channels, 32, 64, 128, 1)
        self.layers = nn.ModuleList(
            spectral_norm(nn.Conv2d(inputs, outputs, 3 if patches else 1))
            for inputs, outputs in pairwise(widths)
        )

    def forward(self, real: Tensor, fake: Tensor) -> Verdict:
        """Judge for both sides of the game, so that one backward pass of the summed losses serves both."""
        weights: list[Any] = [(layer.weight, layer.bias) for layer in self.layers]
        judged = self._judge(torch.cat([real, fake]).detach(), weights)
        fooled = self._judge(fake, [(weight.detach(), bias.detach()) for weight, bias in weights])
        return Verdict(judged[: len(real)], judged[len(real) :], fooled)

    def _judge(self, x: Tensor, weights: list[Any]) -> Tensor:
        x = x * 2 - 1
        for weight, bias in weights[:-1]:
            # In place, backward reads the sign from the result, and no mask is stored.
            x = F.leaky_relu_(F.conv2d(x, weight, bias, self.stride, self.padding), 0.2)
        weight, bias = weights[-1]
        return F.conv2d(x, weight, bias, 1, self.padding).float()
