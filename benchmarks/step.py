"""Time the whole training step as a ladder, each rung adding one thing to the one before.

The rungs take turns in one process. Every rung runs the same step function in channels_last with a fused
optimiser, so the eager one already shares each forward pass between the losses.
"""

import argparse
import multiprocessing
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.common import interleaved, peak_bytes, seconds, write_result
from benchmarks.workload import WORKLOADS, Workload, config_of, workload_of
from fdds.cli import keep_freed_memory
from fdds.config import Config
from fdds.engine.inference import Predictor
from fdds.engine.machine import Machine, cudnn_settings, fastest_dtype, pick_device

# Small enough for a check on two cores; a GPU takes the real sizes even with --quick.
QUICK_ON_CPU = {
    "digits": {"batch_size": 8, "source_batch_size": 8},
    "roads": {"crop": (64, 64), "source_crop": (32, 32)},
}
TF32 = "eager TF32"
"""PyTorch's own default for convolutions on the cards that have it. `--no-fused` is plain fp32."""


def ladder(device: torch.device, quick: bool) -> dict[str, Machine]:
    rungs = {"eager fp32": Machine(device)}
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        rungs[TF32] = Machine(device)
    rungs["mixed precision"] = mixed = Machine(device, fastest_dtype(device))
    if quick and device.type == "cpu":
        return rungs | {"kernels, not compiled": replace(mixed, kernels=True)}
    if not quick:
        rungs["compile"] = replace(mixed, compile=True)
        rungs["kernels"] = replace(mixed, compile=True, kernels=True)
    if device.type == "cuda":
        rungs["CUDA graphs"] = replace(mixed, compile=True, kernels=True, cuda_graphs=True)
    return rungs


def take_step(rung: str, work: Workload) -> None:
    with cudnn_settings(tf32=rung == TF32):
        work()


def first_step(config: Config, machine: Machine, stage: str) -> None:
    take_step("", workload_of(config, machine, stage))


def warm_start_seconds(config: Config, machine: Machine, stage: str) -> float:
    """From starting a new Python to the end of its first step, with the caches that this process filled."""
    process = multiprocessing.get_context("spawn").Process(target=first_step, args=(config, machine, stage))
    started = time.perf_counter()
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit("The warm start failed.")
    return time.perf_counter() - started


def measure(
    name: str, stage: str, arguments: argparse.Namespace, device: torch.device
) -> list[dict[str, Any]]:
    small = QUICK_ON_CPU[name] if arguments.quick and device.type == "cpu" else {}
    config = config_of(name, arguments.recipe, **small)
    rungs = {
        rung: workload_of(config, machine, stage) for rung, machine in ladder(device, arguments.quick).items()
    }
    steps = {rung: partial(take_step, rung, work) for rung, work in rungs.items()}
    first = {rung: seconds(step, device) for rung, step in steps.items()}
    warm_up = 3 if device.type == "cuda" else 0
    times = interleaved(steps, device, rounds=arguments.rounds, turn=0.5, warm_up=warm_up)
    predictor = Predictor(
        config, (networks := rungs["eager fp32"].step.objective.networks).model, networks.shifter
    )
    rows = []
    for rung, work in rungs.items():
        # A replayed graph allocates nothing: its memory is that of the rung before, held in a pool.
        peak = None if work.step.machine.cuda_graphs else peak_bytes(steps[rung], device) / 2**20
        rows.append(
            {"workload": name, "stage": stage, "rung": rung, "seconds": times[rung], "peak_mb": peak}
            | {"speed_up": times["eager fp32"] / times[rung], "first_step_seconds": first[rung]}
        )
    images = rungs["eager fp32"].source.images
    scoring = interleaved({"scoring": lambda: predictor.eval()(images)}, device, rounds=1)["scoring"]
    rows[0]["scoring_images_per_second"] = len(images) / scoring
    if not arguments.quick:
        rows[-1]["warm_start_seconds"] = warm_start_seconds(config, work.step.machine, stage)
    for work in rungs.values():
        work.step.close()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--recipe", choices=("default", "paper"), default="paper")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--stages", nargs="+", choices=("source", "adapt"), default=["adapt"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="fewer rungs, and on a CPU small sizes")
    parser.add_argument("--out", type=Path, help="JSON file for the results")
    arguments = parser.parse_args()
    device = pick_device(arguments.device)
    torch.backends.cudnn.allow_tf32 = False
    keep_freed_memory()
    rows = []
    for name in arguments.workloads:
        for stage in arguments.stages:
            for row in measure(name, stage, arguments, device):
                rows.append(row)
                memory = "" if row["peak_mb"] is None else f"{row['peak_mb']:.0f} MB"
                print(
                    f"{name:7}{stage:7}{row['rung']:23}{row['seconds'] * 1e3:9.1f} ms{row['speed_up']:6.2f}x"
                    f"{memory:>9}   first step {row['first_step_seconds']:.0f} s",
                    flush=True,
                )
    if arguments.out:
        write_result(
            arguments.out, device, {"recipe": arguments.recipe, "quick": arguments.quick, "rows": rows}
        )


if __name__ == "__main__":
    main()
