"""Times each op, forward and backward: fused, beside the eager and the compiled reference.

python benchmarks/ops.py [--device cuda] [--quick] [--out FILE.json]
"""

import argparse
import math
import random
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from rich.table import Table
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))  # As a script, it has only its own folder on the path.

from benchmarks.common import Work, interleaved, peak_bytes, write_result
from fdds import ops
from fdds.cli import keep_freed_memory
from fdds.console import say, track
from fdds.ops import backends
from fdds.ops.selfcheck import example

OPS: dict[str, Callable[..., Any]] = {
    "attention": ops.attention,
    "gram": ops.gram_loss,
    "separate": ops.separate,
}

# How often forward and backward together must read or write a tensor of the input's size.
TENSORS_MOVED = {"attention": 8, "gram": 4, "separate": 11}


class Case(NamedTuple):
    op: str
    group: str
    shape: tuple[int, ...]


STEP_CASES = [
    *(Case("attention", "digits", (144, 16 << i, 32 >> i, 32 >> i)) for i in range(3)),
    *(Case("attention", "roads", (2, 8 << i, 572 >> i, 572 >> i)) for i in range(3)),
    Case("separate", "digits", (32, 64, 16, 16)),
    Case("separate", "digits", (256, 64, 16, 16)),
    Case("separate", "roads", (2, 64, 286, 286)),
    *(Case("gram", "digits", (32, 64 << i, 32 >> i, 32 >> i)) for i in range(4)),
    *(Case("gram", "roads", (2, 64 << i, 572 >> i, 572 >> i)) for i in range(4)),
    Case("gram", "resnet", (32, 64, 16, 16)),
    Case("gram", "resnet", (32, 256, 2, 2)),
]
QUICK_CASES = [STEP_CASES[1], STEP_CASES[6], STEP_CASES[10]]


def untuned_cases(seed: int, per_op: int) -> list[Case]:
    """Random shapes of half a million to four million elements."""
    generator = random.Random(seed)

    def shape() -> tuple[int, ...]:
        while True:
            size = (
                2 * generator.randint(1, 16),
                generator.randint(3, 200),
                *generator.choices(range(5, 200), k=2),
            )
            if 500_000 <= math.prod(size) <= 4_000_000:
                return size

    return [Case(op, "untuned", shape()) for op in OPS for _ in range(per_op)]


def low_precision_gram_loss(x: Tensor, reference: Tensor) -> Tensor:
    """The loss with 16-bit Gram matrices, as usually written: a faster peer, but it overflows float16."""
    ours, theirs = (
        (rows @ rows.mT).float() / rows[0].numel() for rows in (x.flatten(2), reference.flatten(2))
    )
    return F.mse_loss(ours, theirs)


def forward_backward(function: Callable[..., Any], inputs: list[Tensor]) -> Work:
    """One call of `function` as the step makes it, and its backward pass."""
    x, leaves = inputs[0], [tensor for tensor in inputs if tensor.requires_grad]

    def forward() -> tuple[Tensor, ...]:
        with torch.autocast(x.device.type, x.dtype, enabled=x.dtype != torch.float32):
            outputs = function(*inputs)
        return (outputs,) if isinstance(outputs, Tensor) else outputs

    grads = [torch.randn_like(out) for out in forward()]
    return lambda: torch.autograd.grad(forward(), leaves, grads)


def graphed(work: Work, device: torch.device) -> Work:
    """On a GPU, `work` as a CUDA graph, as in the step: small shapes would otherwise time Python alone."""
    if device.type != "cuda":
        return work
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        work()
    return graph.replay


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of a large product, as a matrix product or as a convolution, whichever is faster."""
    size = 4096 if device.type == "cuda" else 1024
    a = torch.randn(size, size, device=device, dtype=dtype)
    image = a.view(1, 32, size // 32, size).permute(0, 3, 1, 2)
    rivals = {"matmul": lambda: a @ a, "conv": lambda: F.conv2d(image, a[:, :, None, None])}
    return 2 * size**3 / min(interleaved(rivals, device).values())


def flops(case: Case) -> int:
    """Those in matrix products: for the Gram loss, two triangles forward and one square backward."""
    n, c, h, w = case.shape
    return 4 * n * h * w * c * min(c, 2 * h * w) if case.op == "gram" else 0


def measure(
    case: Case, device: torch.device, dtype: torch.dtype, layout: str, rate: float, rounds: int
) -> dict[str, Any]:
    torch.compiler.reset()
    inputs = example(case.op, case.shape, device, dtype, getattr(torch, layout))
    reference = partial(OPS[case.op], fused=False)
    compiled = partial(torch.compile, fullgraph=True, dynamic=False)
    functions = {"fused": OPS[case.op], "eager": reference, "compiled": compiled(reference)}
    if case.op == "gram" and dtype != torch.float32:
        functions["compiled_16_bit"] = compiled(low_precision_gram_loss)
    rivals = {name: forward_backward(function, inputs) for name, function in functions.items()}

    timed = {**rivals, "copy": inputs[0].detach().clone}
    times = interleaved({name: graphed(work, device) for name, work in timed.items()}, device, rounds)
    limit = max(times.pop("copy") / 2 * TENSORS_MOVED[case.op], flops(case) / rate)
    return {
        **case._asdict(),
        "backend": backends.choose(case.op, device, dtype).name,
        "seconds": times,
        "peak_bytes": {name: peak_bytes(work, device) for name, work in rivals.items()},
        "speedup": {name: time / times["fused"] for name, time in times.items() if name != "fused"},
        "limit_seconds": limit,
        "share_of_limit": limit / times["fused"],
    }


def geometric_means(rows: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Each op's speed-ups over each group of shapes."""
    groups: dict[str, list[dict[str, float]]] = {}
    for row in rows:
        groups.setdefault(f"{row['op']}/{row['group']}", []).append(row["speedup"])
    return {
        name: {rival: statistics.geometric_mean(speedup[rival] for speedup in group) for rival in group[0]}
        for name, group in groups.items()
    }


def table(rows: list[dict[str, Any]]) -> Table:
    headers = "op", "shape", "fused ms", "x eager", "x compiled", "x 16-bit", "of limit", "MB", "compiled MB"
    result = Table(*headers, box=None, pad_edge=False, collapse_padding=True)
    for row in rows:
        speedup, peak = row["speedup"], row["peak_bytes"]
        result.add_row(
            row["op"],
            "x".join(map(str, row["shape"])),
            f"{row['seconds']['fused'] * 1e3:.3g}",
            *(
                f"{speedup[name]:.2f}" if name in speedup else ""
                for name in ("eager", "compiled", "compiled_16_bit")
            ),
            f"{row['share_of_limit']:.0%}",
            *(f"{peak[name] / 1e6:.1f}" for name in ("fused", "compiled")),
        )
    return result


def step_dtype(device: torch.device) -> str:
    return (
        "float16"
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        else "bfloat16"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="default: the fused step's"
    )
    parser.add_argument("--layout", choices=["channels_last", "contiguous_format"], default="channels_last")
    parser.add_argument("--op", choices=OPS, nargs="+", default=list(OPS))
    parser.add_argument("--seed", type=int, default=0, help="draws the untuned shapes")
    parser.add_argument("--quick", action="store_true", help="one small shape per op")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    args = parser.parse_args()

    device, dtype_name = args.device, args.dtype or step_dtype(args.device)
    dtype = getattr(torch, dtype_name)
    keep_freed_memory()  # As `fdds train` does, and for every rival.
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream(device))  # The default stream cannot be captured.
    cases = QUICK_CASES if args.quick else STEP_CASES + untuned_cases(args.seed, per_op=2)
    cases = [case for case in cases if case.op in args.op]
    rate = matrix_rate(device, dtype)
    rounds = 3 if args.quick else 5
    rows = [
        measure(case, device, dtype, args.layout, rate, rounds) for case in track(cases, "ops", len(cases))
    ]

    means = geometric_means(rows)
    say(table(rows))
    for name, speedup in means.items():
        say(f"{name}: " + ", ".join(f"{value:.2f}x {rival}" for rival, value in speedup.items()))
    if args.out:
        settings = {
            "dtype": dtype_name,
            "layout": args.layout,
            "seed": args.seed,
            "matrix_flops_per_second": rate,
        }
        write_result(args.out, device, {**settings, "rows": rows, "geometric_means": means})


if __name__ == "__main__":
    main()
