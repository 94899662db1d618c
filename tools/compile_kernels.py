"""Compile the GPU kernels for every supported card, with no GPU, and check what the compilers made.

Fails on a spill, on more shared memory than the card has, and on a half-precision Gram kernel with no
tensor-core instructions. The Triton kernels are found by running the real launch code on tensors with no
storage, for the back end that fdds would choose on that card.
"""

import argparse
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it on import, and then compiles nothing.

import setuptools  # noqa: E402
import torch  # noqa: E402
import triton  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

from fdds.ops import backends  # noqa: E402

SHARED_KB = {75: 64, 80: 163, 86: 99, 90: 227}  # the most that one block can have, by compute capability

# What the digit step, the road step and the start-up check pass to each op.
SHAPES = {
    "attention": [(144, 16, 32, 32), (144, 32, 16, 16), (144, 64, 8, 8), (2, 8, 572, 572), (2, 16, 286, 286),
                  (2, 32, 143, 143), (2, 24, 19, 23)],
    "separate": [(32, 64, 16, 16), (2, 64, 286, 286), (2, 24, 19, 23)],
    "gram": [(32, 64, 32, 32), (32, 128, 16, 16), (32, 256, 8, 8), (32, 512, 4, 4),
             (32, 64, 8, 8), (32, 128, 4, 4), (2, 64, 572, 572), (2, 128, 286, 286), (2, 256, 143, 143),
             (2, 512, 71, 71), (2, 72, 19, 23)],
}  # fmt: skip


@dataclass(frozen=True)
class Kernel:
    name: str
    case: str  # the first call that needed this variant
    capability: int
    registers: int
    spilled: int  # bytes a thread, arrays that did not fit in registers included
    shared: int
    needs_tensor_cores: bool
    tensor_instructions: int

    def faults(self) -> list[str]:
        checks = {
            "SPILLS": self.spilled > 0,
            "TOO MUCH SHARED MEMORY": self.shared > SHARED_KB[self.capability] * 1024,
            "NO TENSOR-CORE INSTRUCTIONS": self.needs_tensor_cores and not self.tensor_instructions,
        }
        return [fault for fault, found in checks.items() if found]


def output_of(*command: str | Path) -> str:
    # cuobjdump calls nvdisasm. Triton ships both, and a small CUDA toolkit has neither.
    path = os.pathsep.join([str(Path(triton.knobs.nvidia.nvdisasm.path).parent), os.environ["PATH"]])
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr}")
    return done.stdout


def dump(binary: Path, capability: int, what: str) -> str:
    return output_of(triton.knobs.nvidia.cuobjdump.path, binary, "-arch", f"sm_{capability}", what)


def resources(binary: Path, capability: int) -> dict[str, tuple[int, int, int]]:
    """Each kernel's registers, stack bytes and static shared memory."""
    pattern = r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)"
    found = re.findall(pattern, dump(binary, capability, "-res-usage"))
    if not found:
        raise RuntimeError(f"{binary.name} has no kernel for sm_{capability}")
    return {name: (int(registers), int(stack), int(shared)) for name, registers, stack, shared in found}


def compile_launches(run: Callable[[], object], capability: int) -> list[Any]:
    """Call `run`. Each Triton kernel that it launches is compiled for `capability` instead."""
    compiled, launch = [], triton.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, **settings: Any) -> None:
        compiled.append(launch(kernel, *arguments, **settings | {"warmup": True}))

    card = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps compiled kernels by device.
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        patch.object(triton.runtime.driver, "_active", card),
        patch.object(triton.JITFunction, "run", compile_only),
    ):
        run()
    return compiled


def call_passes(op: str, x: torch.Tensor) -> None:
    passes = backends.load(op, "triton")
    images, channels = x.shape[:2]

    def floats(*shape: int) -> torch.Tensor:
        return x.new_empty(shape, dtype=torch.float32)

    if op == "gram":
        passes.gram_difference(x, x)
    elif op == "separate":
        passes.split(x, x, floats(2, channels))
        for gradients in [(x, x, x), (x, x, None)]:  # Translated images are not swapped again.
            passes.split_backward(*gradients, x, floats(2, channels))
    else:
        pooled, channel_map, spatial = passes.pool(x), floats(images, channels), floats(1, 2, 7, 7)
        spatial_map = passes.gate(x, channel_map, spatial)[1]
        carry = passes.gate_backward(x, x, channel_map, spatial_map, spatial)[2]
        passes.input_gradient(x, x, channel_map, spatial_map, carry, pooled, floats(images, 2, channels))


def chosen_backend(op: str, capability: int, dtype: torch.dtype) -> str:
    backends.choose.cache_clear()
    with (
        patch("torch.cuda.get_device_capability", return_value=divmod(capability, 10)),
        patch.object(backends, "verified", lambda _, name, *__: backends.Choice(name)),
    ):
        return backends.choose(op, torch.device("cuda", 0), dtype).name


def triton_kernels(op: str, capability: int, everything: bool) -> list[Kernel]:
    # The step's own come first. Turing has no bfloat16.
    dtypes = [torch.bfloat16] * (capability >= 80) + [torch.float16, torch.float32]
    formats = [torch.channels_last, torch.contiguous_format]
    if not everything:
        dtypes, formats = dtypes[:1], formats[:1]
    kernels: dict[str, Kernel] = {}
    for dtype, memory_format, shape in product(dtypes, formats, SHAPES[op]):
        if chosen_backend(op, capability, dtype) != "triton":
            continue
        x = torch.empty(shape, dtype=dtype, device="meta", memory_format=memory_format)
        case = f"{'x'.join(map(str, shape))} {dtype} {memory_format}".replace("torch.", "")
        for compiled in compile_launches(partial(call_passes, op, x), capability):
            cubin = Path(compiled.metadata_group[f"{compiled.name}.cubin"])
            registers, stack, shared = resources(cubin, capability)[compiled.name]
            # Counted in the PTX, since disassembling takes as long as compiling.
            products = len(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async)", compiled.asm["ptx"]))
            usage = registers, stack, shared + compiled.metadata.shared
            needed = op == "gram" and dtype != torch.float32
            kernels.setdefault(
                compiled.hash, Kernel(compiled.name, case, capability, *usage, needed, products)
            )
    return list(kernels.values())


def library_kernels(library: Path, capability: int) -> Iterator[Kernel]:
    sections = dump(library, capability, "-sass").split("Function : ")[1:]
    products = {section.split(maxsplit=1)[0]: section.count("HMMA") for section in sections}
    for symbol, usage in resources(library, capability).items():
        name = output_of("c++filt", "--no-params", symbol).strip().rpartition("::")[2]
        yield Kernel(name, "csrc/cuda", capability, *usage, "gram" in name, products[symbol])


def cuda_kernels(capabilities: Sequence[int]) -> list[Kernel]:
    """Build setup.py's CUDA library, and none of its others, in a folder of its own."""
    with chdir(ROOT), tempfile.TemporaryDirectory() as folder:
        with patch("setuptools.setup") as setup:
            runpy.run_path("setup.py")
        settings = setup.call_args.kwargs
        libraries = [library for library in settings["ext_modules"] if library.name == "fdds._cuda"]
        if not libraries:
            print("setup.py finds no nvcc, so csrc/cuda is NOT compiled.", flush=True)
            return []
        libraries[0].optional = False
        arguments = ["--quiet", "build_ext", "--build-lib", folder, "--build-temp", folder]
        setuptools.setup(**settings | {"ext_modules": libraries, "script_args": arguments})
        (built,) = Path(folder).rglob("*.so")
        return [kernel for card in capabilities for kernel in library_kernels(built, card)]


def report(kernels: Sequence[Kernel]) -> int:
    """Print a line for each kernel. Returns the exit status."""
    print(f"{'card':6}{'registers':>10}{'spilled':>8}{'shared':>8}{'MMA':>6}  {'kernel':26}first needed by")
    for k in kernels:
        usage = f"{k.registers:10}{k.spilled:8}{k.shared:8}{k.tensor_instructions or '':6}"
        print(f"sm_{k.capability} {usage}  {k.name:25} {k.case}  {', '.join(k.faults())}".rstrip())
    failed = sum(bool(kernel.faults()) for kernel in kernels)
    print(f"{len(kernels)} kernels compiled with Triton {triton.__version__}, {failed} failed. None was run.")
    return int(failed > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", type=int, nargs="+", choices=list(SHARED_KB), default=list(SHARED_KB),
                        help="compute capabilities (default: all)")  # fmt: skip
    parser.add_argument("--all", action="store_true",
                        help="every dtype and memory format, not only those of the fused step")  # fmt: skip
    options = parser.parse_args()

    with ProcessPoolExecutor(
        min(len(os.sched_getaffinity(0)), 8), multiprocessing.get_context("fork")
    ) as pool:
        jobs = [pool.submit(cuda_kernels, options.cards)]
        jobs += [
            pool.submit(triton_kernels, op, card, options.all) for op in SHAPES for card in options.cards
        ]
        return report([kernel for job in jobs for kernel in job.result()])


if __name__ == "__main__":
    sys.exit(main())
