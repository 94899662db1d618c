"""Estimate `gta2city`'s peak memory and step time on an RTX 2080, with no GPU.

The step runs on fake tensors under fp16 autocast. The memory leaves out cuDNN's workspace and the CUDA
context. The time is a roofline: each op takes the longer of its arithmetic and its memory traffic at the
card's peak rates, eagerly, so fusion lowers the traffic and real kernels miss the peaks.
"""

import argparse
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.workload import config_of, workload_of
from fdds.engine.inference import Predictor, decide
from fdds.engine.machine import Machine
from fdds.engine.stages import stages_of

# NVIDIA's figures for the RTX 2080: tensor cores with fp32 sums, plain fp32, and memory.
FLOPS = {torch.float16: 40.3e12, torch.float32: 10.1e12}
BYTES_PER_SECOND = 448e9
LIMIT_GB = 6.0
FRAME = (1024, 2048)

aten = torch.ops.aten
# torch has no formula for the CPU's fused attention. Its products of tokens x tokens x width:
ATTENTION_PRODUCTS = {
    aten._scaled_dot_product_flash_attention_for_cpu: 2,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: 5,
}


@dataclass
class Estimate:
    peak_gb: float = 0.0
    tflop: float = 0.0
    traffic_gb: float = 0.0
    seconds: float = 0.0


class Meter(TorchDispatchMode):
    """Counts live bytes, FLOPs and memory traffic."""

    def __init__(self) -> None:
        super().__init__()
        self.estimate, self.live_bytes = Estimate(), 0
        self.live: set[int] = set()

    def track(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self.live:
            self.live.add(id(storage))
            self.live_bytes += storage.nbytes()
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())
            self.estimate.peak_gb = max(self.estimate.peak_gb, self.live_bytes / 1e9)

    def _free(self, key: int, size: int) -> None:
        self.live.discard(key)
        self.live_bytes -= size

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs, outputs = (
            [t for t in tree_leaves(part) if isinstance(t, torch.Tensor)] for part in (args, result)
        )
        for tensor in inputs + outputs:
            self.track(tensor)
        if outputs and not op.is_view:
            flops = 0
            if op.overloadpacket in flop_registry:
                flops = flop_registry[op.overloadpacket](*args, **(kwargs or {}), out_val=result)
            elif op.overloadpacket in ATTENTION_PRODUCTS:
                flops = 2 * ATTENTION_PRODUCTS[op.overloadpacket] * inputs[0].numel() * inputs[0].shape[-2]
            traffic = sum(
                min(t.numel() * t.element_size(), t.untyped_storage().nbytes()) for t in inputs + outputs
            )
            arithmetic = flops / FLOPS[inputs[0].dtype] if flops else 0
            self.estimate.tflop += flops / 1e12
            self.estimate.traffic_gb += traffic / 1e9
            self.estimate.seconds += max(arithmetic, traffic / BYTES_PER_SECOND)
        return result


def _measured(work: Callable[[], object], resident: list[torch.Tensor]) -> Estimate:
    with FakeTensorMode(allow_non_fake_inputs=True), Meter() as meter:
        for tensor in resident:
            meter.track(tensor)
        work()
    return meter.estimate


def estimate_stage(recipe: str, stage: str) -> Estimate:
    """Forward and backward of one step, beside the weights, the teacher and Adam's two moments."""
    workload = workload_of(
        config_of("roads", recipe), Machine(torch.device("cpu"), torch.float16, True), stage
    )
    step = workload.step

    def work() -> None:
        with step.machine.autocast():
            target = workload.target.images if workload.target else None
            total, _ = step.objective(step.prepare(*workload.source, target))
        torch.autograd.grad(total, learning, allow_unused=True)

    learning = [parameter for group in step.optimizer.param_groups for parameter in group["params"]]
    moments = [torch.empty_like(parameter) for parameter in learning * 2]
    return _measured(work, [*step.objective.state_dict().values(), *moments])


def estimate_scoring(recipe: str) -> Estimate:
    """One 2048x1024 frame in fp32, beside the three models that are scored."""
    config = config_of("roads", recipe)
    networks = workload_of(config, Machine(torch.device("cpu")), "source").step.objective.networks
    short = config.input_size[0]
    images = torch.empty(1, 3, *(config.input_size if len(config.input_size) == 2 else (short, 2 * short)))
    predictor = Predictor(config, networks.model, networks.shifter)
    controls = [torch.empty_like(parameter) for parameter in [*networks.model.parameters()] * 3]
    return _measured(lambda: decide(predictor(images), FRAME), controls)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(
        "| Recipe | Part | Peak memory, GB | TFLOP | Traffic, GB | Roofline, s |\n|---|---|---|---|---|---|"
    )
    peak = 0.0
    for recipe in ("paper", "default"):
        stages = [stage.name for stage in stages_of(config_of("roads", recipe)) if stage.steps]
        rows = {f"{name} step": estimate_stage(recipe, name) for name in stages}
        for part, found in (rows | {"scoring a frame": estimate_scoring(recipe)}).items():
            peak = max(peak, found.peak_gb)
            figures = (
                f"{found.peak_gb:.2f} | {found.tflop:.2f} | {found.traffic_gb:.0f} | {found.seconds:.2f}"
            )
            print(f"| {recipe} | {part} | {figures} |")
    if peak >= LIMIT_GB:
        raise SystemExit(f"The estimated peak of {peak:.2f} GB is over the limit of {LIMIT_GB} GB.")


if __name__ == "__main__":
    main()
