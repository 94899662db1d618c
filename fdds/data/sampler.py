"""Every random choice in a training batch. Both loaders carry these out and draw nothing themselves."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fdds.data.pixels import LUMA
from fdds.data.split import Split
from fdds.data.types import Size, View


class Draw(NamedTuple):
    """The choices for one image."""

    item: int
    place: np.ndarray
    """Three numbers in [0, 1) that place the crop."""
    wanted: int
    """A class that the crop must show, or -1."""


class Plan(NamedTuple):
    """The choices for one batch."""

    items: np.ndarray
    places: np.ndarray
    wanted: np.ndarray
    flips: np.ndarray
    colours: np.ndarray
    """(N, C, C + 1): an affine map of each image's colours."""

    def draws(self) -> list[Draw]:
        return list(map(Draw, self.items.tolist(), self.places, self.wanted.tolist()))


class Sampler:
    """Plans batch number `i` from the seed and `i` alone, so that a run resumes at any batch."""

    def __init__(self, split: Split, view: View, batch_size: int, seed: int, rare_classes: float) -> None:
        self.view, self.batch_size, self.count = view, batch_size, len(split)
        # Under one seed, a source and a target that show the same scenes must not arrive in pairs.
        self.seed = (2 * seed + split.labelled) % 2**64
        height, width = view.crop or view.resized(*split.typical_size)
        self.shape: Size = height, width
        self.channels = min(view.channels, split.channels)
        """Grey images are widened to colour last, on the device."""
        self.holders: dict[int, np.ndarray] = {}
        if rare_classes > 0 and split.masked:
            self._favour_rare_classes(split.item_counts(), rare_classes)

    def plan(self, number: int) -> Plan:
        rng = np.random.default_rng((self.seed, 0, number))
        uniform = rng.random((self.batch_size, 7))
        if self.holders:
            wanted = rng.choice(list(self.holders), self.batch_size, p=self.chances)
            items = np.array([rng.choice(self.holders[c]) for c in wanted.tolist()])
        else:
            wanted, items = np.full(self.batch_size, -1), self._next_in_epoch(number)
        flips = (uniform[:, 3] < 0.5) & self.view.flip
        return Plan(items, uniform[:, :3], wanted, flips, self._colours(uniform[:, 4:]))

    def window(self, draw: Draw, size: Size, mask: np.ndarray | None) -> tuple[slice, slice]:
        """The crop's rows and columns in an image of `size`."""
        slack = np.maximum(np.subtract(size, self.shape), 0)
        corner = (draw.place[:2] * (slack + 1)).astype(int)
        if mask is not None and draw.wanted >= 0 and (spots := np.flatnonzero(mask == draw.wanted)).size:
            spot = divmod(spots[int(draw.place[2] * spots.size)], size[1])
            corner = np.clip(spot - (draw.place[:2] * self.shape).astype(int), 0, slack)
        (top, left), (bottom, right) = corner.tolist(), np.minimum(corner + self.shape, size).tolist()
        return slice(top, bottom), slice(left, right)

    def _next_in_epoch(self, number: int) -> np.ndarray:
        epochs, places = np.divmod(number * self.batch_size + np.arange(self.batch_size), self.count)
        spanned = range(epochs[0], epochs[-1] + 1)
        return np.concatenate([_shuffled(self.seed, e, self.count)[places[epochs == e]] for e in spanned])

    def _colours(self, uniform: np.ndarray) -> np.ndarray:
        """Saturation about the luma, then contrast about mid-grey, then brightness."""
        factors = np.maximum(1 + self.view.colour * (2 * uniform - 1), 0)
        brightness, contrast, saturation = factors.T[:, :, None, None]
        identity = np.eye(self.channels)
        grey = LUMA / 65536 if self.channels == 3 else identity
        colours = np.empty((self.batch_size, self.channels, self.channels + 1), np.float32)
        colours[..., :-1] = brightness * contrast * (saturation * identity + (1 - saturation) * grey)
        colours[..., -1:] = brightness * (1 - contrast) / 2
        return colours

    def _favour_rare_classes(self, counts: np.ndarray, temperature: float) -> None:
        """DAFormer's rule: a class with a share f of the pixels is drawn in proportion to exp(-f / T)."""
        totals = counts.sum(0)
        self.holders = {int(c): np.flatnonzero(counts[:, c]) for c in np.flatnonzero(totals)}
        shares = totals[totals > 0] / totals.sum()
        weights = np.exp((shares.min(initial=1) - shares) / temperature)
        self.chances = weights / weights.sum()


@lru_cache(maxsize=8)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng((seed, 1, epoch)).permutation(count)
