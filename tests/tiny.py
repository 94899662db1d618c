"""Tiny data sets and settings, so that a whole run takes a second or two."""

import numpy as np
import torch
from PIL import Image

from fdds.config import checked
from fdds.engine.machine import Machine
from fdds.engine.training import train

CPU = Machine(torch.device("cpu"))
CLASSES = ("across", "down")
QUICK = {
    "device": "cpu",
    "fused": False,
    "perceptual": "random",
    "input_size": (16, 16),
    "shifter_widths": (4, 8, 8, 8),
    "source_steps": 6,
    "steps": 6,
    "source_batch_size": 8,
    "batch_size": 4,
    "translation_batch_size": 2,
    "restyled_weight": 0.25,  # Switches translation on, so that the runs use every network.
}


def write_bars(folder, *, seed, dim=False, count=12):
    """Class folders of one bright bar each. The dim domain has a grey ground and less contrast."""
    random = np.random.default_rng(seed)
    for name in CLASSES:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = random.integers(0, 30, (16, 16)) + (90 if dim else 0)
            start = random.integers(3, 11)
            pixels[start : start + 3] += 100 if dim else 220
            pixels = pixels if name == "across" else pixels.T
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{name}{index:02}.png")
    return folder


def write_domains(root):
    return {
        "source": write_bars(root / "source", seed=0),
        "target": write_bars(root / "target", seed=1, dim=True),
        "target_val": write_bars(root / "target_val", seed=2, dim=True),
    }


def run(out, domains, *, resume=False, overwrite=False, **settings):
    return train(checked(QUICK | domains | settings), out, resume=resume, overwrite=overwrite)


def flags(settings):
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
    return words
