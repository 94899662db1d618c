"""What is particular to the C++ kernels: instruction sets, bands and slices, threads."""

from functools import partial

import pytest
import torch

from fdds.ops import cpu
from fdds.ops.selfcheck import RUN, example, results
from tests.ops.accuracy import DTYPES, FORMATS, assert_back_end_matches

# Large enough to be cut into several tasks, with a ragged end to each.
SPLIT = {"attention": (2, 11, 99, 21), "gram": (2, 70, 67, 63), "separate": (2, 3, 190, 181)}


@pytest.mark.parametrize("level", cpu.usable_levels())
@pytest.mark.parametrize("op", RUN)
@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_instruction_set_matches(monkeypatch, level, op, dtype, memory_format):
    monkeypatch.setattr(cpu, "kernels", cpu.library(level))
    for shape in SPLIT[op], (2, 3, 5, 7):
        assert_back_end_matches(op, "cpp", example(op, shape, "cpu", dtype, memory_format))


@pytest.mark.parametrize("op", RUN)
def test_results_have_the_same_bits_on_any_number_of_threads(op):
    inputs, before = example(op, SPLIT[op], "cpu", torch.bfloat16), torch.get_num_threads()
    runs = []
    try:
        for threads in 1, 3, 3:
            torch.set_num_threads(threads)
            runs.append(results(partial(RUN[op], "cpp"), inputs))
    finally:
        torch.set_num_threads(before)
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


def test_kernels_refuse_tensors_that_they_would_read_out_of_bounds():
    x = torch.ones(2, 4, 6, 6)
    with pytest.raises(RuntimeError, match="dense"):
        cpu.pool(x[:1].expand(2, -1, -1, -1))
    with pytest.raises(RuntimeError, match="8 elements"):
        cpu.gate(x, torch.ones(2, 3), torch.ones(1, 2, 7, 7))
    with pytest.raises(RuntimeError, match="one shape"):
        cpu.split(x[:, :, :3].contiguous(), x, torch.ones(2, 4))


@pytest.mark.parametrize("shape", [(2, 64, 132, 128), (2, 3, 601, 599)], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_separation_matches_where_its_results_bypass_the_caches(shape, dtype, memory_format):
    assert_back_end_matches("separate", "cpp", example("separate", shape, "cpu", dtype, memory_format))
