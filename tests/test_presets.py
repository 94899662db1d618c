import numpy as np
import pytest

from fdds.data import Domains
from fdds.data.split import ArraySplit
from fdds.tasks import resolve


def bars(length, side, ground=0):
    pixels = np.full((4, side, side, 1), ground, np.uint8)
    pixels[:, :length, 5:7] = 255 - ground
    return ArraySplit("bars", pixels, np.arange(4) % 2, 2)


@pytest.mark.parametrize(
    ("target", "zoom"),
    [(bars(16, 16), 2.0), (bars(12, 16, 255), 1.5), (bars(17, 32), 1.0), (bars(2, 32), 1.0)],
)
def test_source_figures_are_enlarged_to_the_size_of_the_targets_and_never_shrunk(target, zoom):
    domains = Domains("classification", ("a", "b"), bars(16, 32), None, target, {})
    assert resolve({}, domains).zoom == zoom
    assert resolve({"recipe": "paper"}, domains).zoom == 1
