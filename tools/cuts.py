"""Uneven and tiny targets, cut from the digit sets and written as class folders."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from PIL import Image

from fdds.data.digits import MNIST, USPS
from fdds.data.types import Part

SETS = {digits.name: digits for digits in (MNIST, USPS)}
PARTS: tuple[Part, ...] = ("train", "test")
MOST = 10_000
"""Images of a part that are drawn from, so that the folders stay small."""


class Cut(NamedTuple):
    shares: tuple[float, ...] = (1,) * 10
    """Of each digit's images, in both parts: a target is scored on the mix that it has."""
    training_images: int | None = None


CUTS = {
    "uneven": Cut((1, 0.05, 0.1, 1, 0.1, 0.05, 0.1, 0.1, 0.05, 0.1)),
    "lacking": Cut((0, 1, 0, 1, 1, 0, 0, 1, 1, 0)),
    "both": Cut((0, 0.1, 1, 0, 0.1, 0.3, 0, 0, 0.05, 0.1)),
    "fifty": Cut(training_images=50),
}


def write_cut(name: str, data: Path, root: Path) -> Path:
    """Write the cut `name`, such as USPS-uneven, as `root/name/{train,test}/<digit>/`, unless it is there."""
    set_name, cut_name = name.split("-")
    folder, cut = root / name, CUTS[cut_name]
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"{name}.lock"):
        if folder.exists():
            return folder
        partial = folder.with_suffix(".partial")
        for part in PARTS:
            split, random = SETS[set_name].read(data / set_name, part, True), np.random.RandomState(0)
            assert split.labels is not None
            drawn = random.permutation(len(split))[:MOST]
            kept = drawn[random.rand(len(drawn)) < np.array(cut.shares)[split.labels[drawn]]]
            for index in kept[: cut.training_images if part == "train" else None]:
                file = partial / part / str(split.labels[index]) / f"{index:05}.png"
                file.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(split.pixels[index, ..., 0]).save(file)
        return partial.rename(folder)
