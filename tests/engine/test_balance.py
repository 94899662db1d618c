import pytest
import torch

from fdds.engine.balance import may_be_even


@pytest.mark.parametrize(
    ("counts", "unsure", "expected"),
    [
        ((50, 50), 0, True),
        ((91, 9), 10, False),
        ((70, 30), 25, True),
        ((70, 30), 15, False),
        ((50, 50, 0), 20, False),
        ((75, 25), 100, True),
        ((85, 15), 100, False),
        ((10,) * 9 + (0,), 90, False),
    ],
)
def test_classes_may_be_even_only_if_the_unsure_predictions_could_make_them_so(counts, unsure, expected):
    logits = 10 * torch.eye(len(counts)).repeat_interleave(torch.tensor(counts), 0)
    logits[:unsure] *= 0.01
    assert may_be_even(logits.softmax(1), 0.9) is expected
