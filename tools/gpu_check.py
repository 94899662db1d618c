"""Check fdds on this machine's GPU, and write one results file.

Builds the kernels, tests every back end, runs the kernels under compute-sanitizer, trains a short task fused
and unfused, and runs the benchmarks. Each part is a process with a time limit, so that one failure hides no
other. It needs a checkout and fdds's dependencies, with pytest; no installation and no network.
"""

import argparse
import asyncio
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]

# Limits in seconds. With 16 cores the checks all run side by side, and the whole takes at most this sum.
BUILD, CHECK, OP_BENCHMARK, STEP_BENCHMARK = 110, 200, 70, 150
CPU_PATIENCE = 6  # The same work takes about this much longer with no GPU.
LOG_TAIL = 4000  # characters kept of a part that did not pass


class Failed(Exception):
    """A part ended normally, but its results are wrong."""


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str | Path]
    seconds: float
    read: Callable[[], Any] = lambda: None  # its results, once it has ended well; may raise Failed
    skip: str | None = None  # why it cannot run here
    environment: dict[str, str] = field(default_factory=dict)


async def run(part: Part, folder: Path, limit: float) -> dict[str, Any]:
    if part.skip:
        return {"status": "skipped", "reason": part.skip}
    log, start = folder / f"{part.name}.log", time.monotonic()
    try:
        if status := await execute(part, log, limit):
            raise Failed(f"exit status {status}")
        outcome = {"status": "passed", "results": part.read()}
    except TimeoutError:
        outcome = {"status": "timed out", "reason": f"over {limit:.0f} s; --patience raises the limits"}
    except Exception as error:  # A missing program or unreadable results must not end the other parts.
        outcome = {"status": "failed", "reason": f"{type(error).__name__}: {error}"}
    if outcome["status"] != "passed":
        outcome["log"] = log.read_text(errors="replace")[-LOG_TAIL:]
    return outcome | {"seconds": round(time.monotonic() - start, 1)}


async def execute(part: Part, log: Path, limit: float) -> int:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        process = await asyncio.create_subprocess_exec(
            *part.command,
            cwd=ROOT,
            env=environment | part.environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return await asyncio.wait_for(process.wait(), limit)
    finally:  # Its compilers and loaders go with it, on Ctrl-C too.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


def read_json(file: Path) -> Any:
    return json.loads(file.read_text())


def count_tests(report: Path) -> dict[str, int]:
    (suite,) = ElementTree.parse(report).iter("testsuite")
    total, skipped = int(suite.attrib["tests"]), int(suite.attrib["skipped"])
    if total == skipped:
        raise Failed("every test was skipped")
    return {"passed": total - skipped, "skipped": skipped}


def read_run(run: Path, fused: bool) -> dict[str, Any]:
    metrics = read_json(run / "metrics.json")
    if fused and "reference" in metrics["backends"].values():
        raise Failed(f"an op fell back to its reference: {metrics['backends']}")
    if not metrics["adapted"]["source"] >= 50:  # Chance is 10.
        raise Failed(f"the model did not learn: {metrics['adapted']}")
    return metrics


def plan(device: str, folder: Path) -> list[list[Part]]:
    """Stages, in order. The parts of one stage may run side by side; a benchmark has the machine alone."""
    python, on_gpu = sys.executable, device == "cuda"
    no_gpu = None if on_gpu else "needs a GPU"

    def absent(module: str, name: str) -> str | None:
        with suppress(ModuleNotFoundError):
            if find_spec(module):
                return None
        return f"{name} is not installed"

    def script(name: str, seconds: float, *command: str | Path, **settings: Any) -> Part:
        out = folder / f"{name}.json"
        command = (*command, "--device", device, "--out", out)
        return Part(name, command, seconds, lambda: read_json(out), **settings)

    def probe(name: str, seconds: float = CHECK, skip: str | None = None) -> Part:
        return script(name, seconds, python, __file__, "--probe", name, skip=skip)

    def sanitize(tool: str, *options: str) -> Part:
        program = shutil.which("compute-sanitizer") or shutil.which(
            "compute-sanitizer", path="/usr/local/cuda/bin"
        )
        return script(
            tool, CHECK, program or "", "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no",
            *options, python, __file__, "--probe", "ragged",
            skip=no_gpu or (None if program else "compute-sanitizer is not installed"),
            # Inside the blocks that torch caches, a stray access would be a legal one.
            environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        )  # fmt: skip

    def tests(name: str, *selection: str, skip: str | None = None) -> Part:
        report = folder / f"{name}.xml"
        command = [
            python,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            f"--junitxml={report}",
        ]
        command += ["-m", "gpu" if on_gpu else "not gpu", *selection]
        return Part(name, command, CHECK, lambda: count_tests(report), skip)

    def train(name: str, *options: str, skip: str | None = None) -> Part:
        command = [python, "-m", "fdds.train", "--task", "demo", "--device", device, "--perceptual", "random"]
        command += ["--source-steps", "150", "--steps", "20", "--out", str(folder / name), *options]
        return Part(name, command, CHECK, lambda: read_run(folder / name, "--fused" in options), skip)

    no_apex = no_gpu or absent("amp_C", "NVIDIA's apex, with its CUDA extensions,")
    ours = ["--kernel-name", "kns=gram_difference"]
    checks = [  # The longest first.
        train("train-fused", "--fused"),
        train("train-fused-fp16", "--fused", "--precision", "fp16", skip=no_gpu),
        *(
            tests(f"tests-{op}", "tests/ops", "tests/kernels", "-k", op)
            for op in ("attention", "gram", "separate")
        ),
        tests(
            "tests-other", "tests/ops", "tests/kernels", "-k", "not attention and not gram and not separate"
        ),
        train("train-apex", "--no-fused", "--optimizer", "apex", skip=no_apex),
        train("train-unfused", "--no-fused"),
        sanitize("memcheck"),
        sanitize("racecheck", *ours),
        sanitize("synccheck", *ours),
        probe("backends"),
        tests("dali", "tests/data/test_dali.py", skip=absent("nvidia.dali", "DALI")),
        probe("apex", skip=no_apex),
    ]
    return [
        [probe("machine", BUILD), Part("build", [python, "setup.py", "build_ext", "--inplace"], BUILD)],
        checks,
        [script("benchmark-ops", OP_BENCHMARK, python, "benchmarks/ops.py", "--quick")],
        [script("benchmark-step", STEP_BENCHMARK, python, "benchmarks/step.py", "--quick")],
    ]


async def run_all(
    stages: Sequence[Sequence[Part]], folder: Path, out: Path, patience: float, jobs: int
) -> bool:
    """Whether no part failed. `out` is rewritten after each part, so that a killed run leaves what it had."""
    parts: dict[str, Any] = {part.name: {"status": "not run"} for stage in stages for part in stage}
    slots, start = asyncio.Semaphore(jobs), time.monotonic()

    def save() -> bool:
        passed = all(outcome["status"] in ("passed", "skipped") for outcome in parts.values())
        text = json.dumps(
            {"passed": passed, "seconds": round(time.monotonic() - start), "parts": parts}, indent=1
        )
        out.write_text(text + "\n")
        return passed

    async def record(part: Part, spare: float) -> None:
        async with slots:
            parts[part.name] = outcome = await run(part, folder, part.seconds * patience + spare)
        save()
        seconds = f"{outcome['seconds']:.0f} s" if "seconds" in outcome else ""
        print(
            f"{part.name:18}{outcome['status']:10}{seconds:>7}  {outcome.get('reason', '')}".rstrip(),
            flush=True,
        )

    save()
    due = start
    for stage in stages:
        spare = max(due - time.monotonic(), 0)  # What earlier stages did not use, later ones may.
        await asyncio.gather(*(record(part, spare) for part in stage))
        due += max((part.seconds for part in stage), default=0) * patience
    return save()


# Each probe has its own process. Only they import torch, so that a broken driver cannot end the run.


def probe_machine(device: str) -> dict[str, Any]:
    import torch
    import triton

    def output_of(*command: str) -> str | None:
        done = subprocess.run(command, capture_output=True, text=True) if shutil.which(command[0]) else None
        return done.stdout.strip() if done and not done.returncode else None

    found: dict[str, Any] = {
        "device": device,
        "commit": output_of("git", "describe", "--always", "--dirty"),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "nvcc": (output_of("nvcc", "--version") or "").rpartition("\n")[2] or None,
        "cores": len(os.sched_getaffinity(0)),
    }
    if device == "cuda":
        card = torch.cuda.get_device_properties()
        found |= {
            "card": card.name,
            "capability": f"{card.major}.{card.minor}",
            "memory_mb": card.total_memory >> 20,
            "driver": output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        }
    return found


def probe_backends(device: str) -> dict[str, str]:
    """The back ends that a run would choose, each after its start-up check."""
    import torch

    from fdds.ops import backends, selfcheck

    dtypes = list(backends.KERNEL_DTYPES)
    if device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        dtypes.remove(torch.bfloat16)
    choices = {
        f"{op} {dtype}": backends.choose(op, torch.device(device), dtype)
        for op in selfcheck.RUN
        for dtype in dtypes
    }
    if reasons := {case: choice.reason for case, choice in choices.items() if choice.name == "reference"}:
        raise Failed(reasons)
    return {case: choice.name for case, choice in choices.items()}


def probe_ragged(device: str) -> list[str]:
    """Every GPU kernel at sizes that end inside a tile, for the sanitizer to watch."""
    import torch

    from fdds.ops.selfcheck import RUN, example, results

    cases = [(op, "triton", (2, 24, 19, 23)) for op in RUN] + [("gram", "triton", (2, 72, 23, 37))]
    cases += [
        ("gram", "cuda", shape) for shape in [(1, 1, 1, 1), (2, 72, 23, 37), (1, 131, 25, 21), (3, 64, 4, 4)]
    ]
    for op, backend, shape in cases:
        results(partial(RUN[op], backend), example(op, shape, device, torch.float16))
    torch.cuda.synchronize()
    return [f"{op} {backend} {shape}" for op, backend, shape in cases]


def probe_apex(device: str) -> dict[str, float]:
    """apex's FusedAdam must follow torch's, given the same gradients."""
    import torch
    from apex.optimizers import FusedAdam

    def trained(adam: Callable[..., Any]) -> torch.Tensor:
        torch.manual_seed(0)
        weight = (
            torch.randn(33, 17, 3, 3, device=device).to(memory_format=torch.channels_last).requires_grad_()
        )
        optimizer = adam([weight], lr=1e-2, betas=(0.5, 0.999))
        for _ in range(20):
            weight.grad = torch.randn_like(weight)
            optimizer.step()
        return weight.detach()

    difference = float((trained(FusedAdam) - trained(partial(torch.optim.Adam, fused=True))).abs().max())
    if not difference < 1e-4:
        raise Failed(f"after 20 steps the weights differ by {difference:.2g}")
    return {"largest_difference": difference}


PROBES = {"machine": probe_machine, "backends": probe_backends, "ragged": probe_ragged, "apex": probe_apex}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="CUDA_VISIBLE_DEVICES picks among cards")
    add("--out", type=Path, default=Path("gpu_check.json"), help="the results file (default: %(default)s)")
    add("--only", nargs="+", metavar="PART", help="run these parts alone")
    add(
        "--patience",
        type=float,
        help=f"multiplies the time limits (default: 1, or {CPU_PATIENCE} on the CPU)",
    )
    add("--jobs", type=int, help="parts at a time (default: one a core); fewer need less GPU memory")
    add("--probe", choices=PROBES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if (options.jobs or 0) < 0 or (options.patience or 0) < 0:
        parser.error("--jobs and --patience must be positive")
    if options.probe:
        options.out.write_text(json.dumps(PROBES[options.probe](options.device)))
        return 0

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running parts end too.
    with tempfile.TemporaryDirectory(prefix="fdds-check-") as name:
        stages = plan(options.device, Path(name))
        names = [part.name for stage in stages for part in stage]
        if unknown := set(options.only or ()) - set(names):
            parser.error(f"--only takes {', '.join(names)}; not {', '.join(sorted(unknown))}")
        stages = [[part for part in stage if part.name in (options.only or names)] for stage in stages]
        try:
            options.out.parent.mkdir(parents=True, exist_ok=True)
            options.out.open("a").close()
        except OSError as error:
            parser.error(f"--out {options.out} cannot be written: {error.strerror}")
        patience = options.patience or (CPU_PATIENCE if options.device == "cpu" else 1)
        jobs = options.jobs or len(os.sched_getaffinity(0))
        passed = asyncio.run(run_all(stages, Path(name), options.out, patience, jobs))
    print(f"{'No part failed' if passed else 'SOME PARTS FAILED'}. The results are in {options.out}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
