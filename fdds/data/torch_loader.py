"""Training batches made with NumPy and torch."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fdds.data.dataset import DatasetSplit
from fdds.data.parallel import map_ahead
from fdds.data.pixels import as_images
from fdds.data.reader import Reader
from fdds.data.sampler import Plan, Sampler
from fdds.data.types import IGNORE, Batch, View

MAX_RESIDENT_BYTES = 512 * 2**20

Crops = tuple[Plan, np.ndarray, np.ndarray | None]
"""A batch's plan, and its pixels and labels after cropping and flipping."""


def torch_batches(
    reader: Reader, sampler: Sampler, start: int, device: torch.device, workers: int | None
) -> Generator[Batch, None, None]:
    view = sampler.view
    if isinstance(reader.split, DatasetSplit):
        yield from _dataset_batches(reader, sampler, start, device, workers or 0)
    elif _fits_on_device(reader, sampler):
        yield from _resident_batches(reader, sampler, start, device)
    elif device.type == "cpu":
        yield from map_ahead(
            lambda n: _finish_on_host(_crops(reader, sampler, n), view), count(start), workers
        )
    else:
        with closing(map_ahead(partial(_crops, reader, sampler), count(start), workers)) as crops:
            for plan, pixels, labels in crops:
                on_device = None if labels is None else _upload(labels, device).long()
                yield Batch(_finish_on_device(_upload(pixels, device), plan, view), on_device)


def _crops(reader: Reader, sampler: Sampler, number: int) -> Crops:
    plan = sampler.plan(number)
    images, labels = [], []
    for draw, flip in zip(plan.draws(), plan.flips, strict=True):
        pixels, label = reader.crop(draw, sampler)
        images.append(_pad_and_flip(pixels, sampler, flip, 0))
        if label is not None:
            labels.append(_pad_and_flip(label, sampler, flip, IGNORE) if label.ndim else label)
    return plan, np.stack(images), np.stack(labels) if labels else None


def _pad_and_flip(window: np.ndarray, sampler: Sampler, flip: bool, fill: int) -> np.ndarray:
    if window.shape[:2] != sampler.shape:
        padded = np.full(sampler.shape + window.shape[2:], fill, window.dtype)
        padded[: window.shape[0], : window.shape[1]] = window
        window = padded
    if not flip or window.ndim == 2:
        return window[:, ::-1] if flip else window
    # Channel by channel: NumPy is several times slower when its innermost loop is three bytes long.
    return np.stack([window[:, ::-1, c] for c in range(window.shape[2])], -1)


def _fits_on_device(reader: Reader, sampler: Sampler) -> bool:
    split = reader.split
    size = len(split) * np.prod(sampler.shape) * reader.channels * (4 if split.peak else 1)
    if split.masked or size > MAX_RESIDENT_BYTES:
        return False
    return all(sampler.view.resized(*own) == sampler.shape for own in set(map(tuple, split.sizes.tolist())))


def _resident_batches(reader: Reader, sampler: Sampler, start: int, device: torch.device) -> Iterator[Batch]:
    """The whole split stays on the device, and a batch is one gather."""
    pixels = torch.from_numpy(np.require(reader.whole(), requirements=("C", "W"))).to(device)
    labels = None if reader.split.labels is None else torch.from_numpy(reader.split.labels).to(device)
    for plan in map(sampler.plan, count(start)):
        items = _upload(plan.items, device)
        chosen = pixels.index_select(0, items)
        if sampler.view.flip:
            chosen = torch.where(_upload(plan.flips, device)[:, None, None, None], chosen.flip(2), chosen)
        images = _finish_on_device(chosen, plan, sampler.view)
        yield Batch(images, None if labels is None else labels.index_select(0, items))


class _SeededBatches(Dataset[Batch]):
    """Batch number `i` of a user's Dataset, whose own torch transforms are seeded by `i` too."""

    def __init__(self, reader: Reader, sampler: Sampler) -> None:
        self.reader, self.sampler = reader, sampler

    def __getitem__(self, number: int) -> Batch:
        with torch.random.fork_rng(devices=[]):
            seed = np.random.SeedSequence((self.sampler.seed, 2, number)).generate_state(1)[0]
            torch.default_generator.manual_seed(int(seed))
            return _finish_on_host(_crops(self.reader, self.sampler, number), self.sampler.view, clamp=False)


def _dataset_batches(
    reader: Reader, sampler: Sampler, start: int, device: torch.device, workers: int
) -> Iterator[Batch]:
    """A user's Dataset is written for torch's DataLoader, and need not be safe in threads."""
    for images, labels in DataLoader(
        _SeededBatches(reader, sampler),
        batch_size=None,
        sampler=count(start),
        num_workers=workers,
        # Any other start pickles the Dataset, which fails for one made in a notebook or a function.
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),  # or starting would draw from the global one
    ):
        yield Batch(_upload(images, device), None if labels is None else _upload(labels, device))


def _finish_on_host(crops: Crops, view: View, clamp: bool = True) -> Batch:
    """The twin of `_finish_on_device` for worker threads, where torch would start a thread pool in each."""
    plan, pixels, labels = crops
    images = pixels.astype(np.float32)
    if pixels.dtype == np.uint8:
        images /= 255
    if view.colour:
        for image, colours in zip(images, plan.colours, strict=True):
            rows = (image @ colours[:, :-1].T.copy()).reshape(len(image), -1)
            rows += np.tile(colours[:, -1], image.shape[1])
            rows.clip(*((0, 1) if clamp else (-np.inf, np.inf)), out=image.reshape(rows.shape))
    images = images.repeat(view.channels, -1) if images.shape[-1] < view.channels else images
    labelled = None if labels is None else torch.from_numpy(labels.astype(np.int64))
    return Batch(torch.from_numpy(images).permute(0, 3, 1, 2), labelled)


def _finish_on_device(pixels: Tensor, plan: Plan, view: View) -> Tensor:
    """Scale to [0, 1], jitter the colours, and widen grey."""
    if view.colour:
        colours = _upload(plan.colours, pixels.device)
        flat = as_images(pixels, pixels.shape[-1]).permute(0, 2, 3, 1).flatten(1, 2)
        # With `out`, a caller's autocast leaves this in fp32.
        flat = torch.baddbmm(colours[:, None, :, -1], flat, colours[..., :-1].mT, out=torch.empty_like(flat))
        pixels = flat.clamp_(0, 1).view(pixels.shape)
    return as_images(pixels, view.channels)


def _upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """From pinned memory, the host does not wait for the GPU."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
