"""How the Triton kernels walk over (N, C, H, W): in tiles of a run of one image's pixels by all channels.

Grids have one dimension, the only one that takes more than 65,535 programs, and offsets are 64-bit. Launch
settings follow from the shape alone: timing candidates would wait for the device and could change the bits.
Loops with a run-time bound use `while`, since Triton 3.6's interpreter cannot run such a `range`.
"""

# Triton reads a kernel's annotations as its own types, so its tensors have none.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS = (
    512  # of a reduction: enough to fill a large card, and few enough that their parts are cheap to add
)


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **settings: Any) -> None:
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(first):
        kernel[(programs,)](first, *arguments, enable_fp_fusion=True, **settings)


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


class Tiling:
    """Tiles of about `elements` over the first `images` of tensors shaped like `x`."""

    def __init__(self, x: Tensor, images: int, elements: int) -> None:
        channels, pixels = x.shape[1], x.shape[2] * x.shape[3]
        columns = triton.next_power_of_2(channels)
        rows = max(elements // columns, 1)
        self.images = images
        self.tiles = triton.cdiv(pixels, rows)
        # A reduction gives each image this many programs, which all take nearly as many tiles.
        self.splits = triton.cdiv(self.tiles, triton.cdiv(self.tiles, max(PROGRAMS // images, 1)))
        self._settings = {
            "pixels": pixels,
            "CHANNELS": channels,
            "CHANNELS_LAST": not x.is_contiguous(),
            "ROWS": rows,
            "COLUMNS": columns,
            "num_warps": min(4 * rows * columns // elements, 16),
        }

    def map(self, kernel: Any, *arguments: Any) -> None:
        """One program for each tile."""
        launch(kernel, self.images * self.tiles, *arguments, splits=self.tiles, **self._settings)

    def reduce(self, kernel: Any, *arguments: Any) -> None:
        """`splits` programs for each image; each takes every `splits`-th tile."""
        launch(kernel, self.images * self.splits, *arguments, splits=self.splits, **self._settings)


@triton.jit
def first_tile(splits, ROWS: tl.constexpr):
    """This program's image, and the pixel at which its first tile starts."""
    program = tl.program_id(0)
    return (program // splits).to(tl.int64), (program % splits).to(tl.int64) * ROWS


@triton.jit
def locate(image, pixel, channel, pixels, CHANNELS: tl.constexpr, CHANNELS_LAST: tl.constexpr):
    """The offsets of a column of pixels by a row of channels, and which of them lie in the tensor."""
    if CHANNELS_LAST:
        offsets = (image * pixels + pixel) * CHANNELS + channel
    else:
        offsets = (image * CHANNELS + channel) * pixels + pixel
    return offsets, (pixel < pixels) & (channel < CHANNELS)


@triton.jit
def load(pointers, inside):
    """In float32, and zero outside."""
    return tl.load(pointers, inside, other=0.0).to(tl.float32)


@triton.jit
def load_row(table, row, channel, CHANNELS: tl.constexpr):
    return load(table + row * CHANNELS + channel, channel < CHANNELS)


@triton.jit
def store_row(table, row, channel, values, CHANNELS: tl.constexpr):
    tl.store(table + row * CHANNELS + channel, values, channel < CHANNELS)
