"""Batched augmentation on the training device. Random draws come from torch's global generator."""

from collections.abc import Callable
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from fdds.data import IGNORE


def _uniform(images: Tensor, count: int) -> Tensor:
    """`count` rows of one draw from [−1, 1) per image."""
    return torch.rand(count, len(images), device=images.device) * 2 - 1


def warp(images: Tensor, strength: float, bend: float = 0.0, enlarge: float = 1.0) -> Tensor:
    """A random affine map of each image, smoothly bent. It never mirrors, nor turns a 6 into a 9.

    A random half of the images is first enlarged by the factor `enlarge`.
    """
    if not (strength or bend) and enlarge == 1:
        return images
    turn, shear, zoom, stretch, right, down = _uniform(images, 6) * strength
    cos, sin = (0.2 * turn).cos(), (0.2 * turn).sin()
    wide, tall = (0.25 * zoom + 0.15 * stretch).exp(), (0.25 * zoom - 0.15 * stretch).exp()
    rows = [wide * cos, wide * (0.2 * shear - sin), 0.12 * right, tall * sin, tall * cos, 0.12 * down]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
    if bend:
        knots = torch.randn(len(images), 2, 4, 4, device=images.device) * (0.07 * bend)
        grid += F.interpolate(knots, images.shape[2:], mode="bilinear", align_corners=True).movedim(1, 3)
    if enlarge != 1:
        grid = torch.where(_uniform(images, 1).view(-1, 1, 1, 1) > 0, grid / enlarge, grid)
    if not bend:
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    # What gets bent is a figure on a ground. Repeating the edge would give a tail to strokes that touch it.
    edges = torch.cat([images[:, :, 0], images[:, :, -1], images[..., 0], images[..., -1]], 2)
    ground = edges.sort(2).values[:, :, edges.shape[2] // 2, None, None]
    return F.grid_sample(images - ground, grid, align_corners=False) + ground


def restroke(images: Tensor, strength: float) -> Tensor:
    """Each image's light parts grown or shrunk by up to a pixel, then blurred or sharpened."""
    if not strength:
        return images
    grow, blur = (_uniform(images, 2) * (0.8 * strength)).view(2, -1, 1, 1, 1)
    images = images.lerp(grow.sign() * _around(grow.sign() * images, 3, torch.maximum), grow.abs())
    return images.lerp(_around(images, 5, torch.add) / 25, blur)


def _around(images: Tensor, side: int, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`join` over each pixel's square, an axis at a time. torch's pooling is slow on few channels."""
    padded = F.pad(images, [side // 2] * 4, mode="replicate")
    for axis in (2, 3):
        padded = reduce(join, (padded.narrow(axis, start, images.shape[axis]) for start in range(side)))
    return padded


def invert(images: Tensor) -> Tensor:
    """The negative of a random half of the images."""
    return torch.where(_uniform(images, 1).view(-1, 1, 1, 1) > 0, 1 - images, images)


def relight(images: Tensor, strength: float) -> Tensor:
    """Random gain and contrast for each image."""
    gain, contrast = (_uniform(images, 2) * strength).exp().view(2, -1, 1, 1, 1)
    mean = images.mean((1, 2, 3), keepdim=True)
    return ((images - mean) * contrast + mean) * gain


def class_mask(labels: Tensor) -> Tensor:
    """The pixels of a random half of each image's classes (ClassMix), as (N, H, W) booleans."""
    chosen = torch.rand(len(labels), IGNORE + 1, device=labels.device) < 0.5
    return chosen.gather(1, labels.flatten(1)).view_as(labels) & (labels != IGNORE)


def match_histograms(images: Tensor, references: Tensor) -> Tensor:
    """Each channel of each image with the values of its reference's, in its own order. Ties stay ties."""
    values = images.flatten(2).contiguous()
    ranked = values.sort(2).values
    ranks = (torch.searchsorted(ranked, values) + torch.searchsorted(ranked, values, right=True)) // 2
    matched = references.flatten(2).sort(2).values.gather(2, ranks)
    return matched.view(images.shape).contiguous(memory_format=torch.channels_last)
