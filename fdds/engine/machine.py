"""How a run executes on this machine: device, precision, compiler and kernels."""

import os
import resource
import shutil
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from fdds.config import Config
from fdds.console import say, warn
from fdds.errors import UserError
from fdds.ops.backends import choose

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Machine:
    device: torch.device
    dtype: torch.dtype = torch.float32
    kernels: bool = False
    compile: bool = False
    cuda_graphs: bool = False

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def describe(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        precision = next(key for key, dtype in DTYPES.items() if dtype == self.dtype)
        mode = "CUDA graphs" if self.cuda_graphs else "compiled" if self.compile else "eager"
        return f"{name}, {torch.get_num_threads()} threads, {precision}, {mode}"

    def peak_memory_mb(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.device) // 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (
            2**20 if sys.platform == "darwin" else 2**10
        )


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise UserError(f"--device is auto, cpu, cuda or cuda:N, not '{name}'.")
    if int(number or 0) >= torch.cuda.device_count():
        raise UserError(
            f"--device {name}: torch {torch.__version__} sees {torch.cuda.device_count()} CUDA devices. "
            "Check the driver with nvidia-smi, or pass --device cpu."
        )
    return torch.device("cuda", int(number or 0))


def cudnn_settings(tf32: bool = False) -> AbstractContextManager[None]:
    """Timed choice of convolutions. Without TF32, fp32 means the same on every card and on a CPU."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=tf32)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """The lowest precision that the hardware computes natively."""
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        return (
            torch.bfloat16
            if capability >= (8, 0)
            else torch.float16
            if capability >= (7, 0)
            else torch.float32
        )
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def machine_for(config: Config) -> Machine:
    device = pick_device(config.device)
    dtype = DTYPES.get(config.precision) or (fastest_dtype(device) if config.fused else torch.float32)
    if device.type == "cuda" and dtype == torch.bfloat16 and fastest_dtype(device) != dtype:
        raise UserError("--precision bf16 needs an Ampere card or newer. Use fp16 on this one.")
    compiled = config.fused if config.compile is None else config.compile
    compiler = os.environ.get(
        "CXX", "clang++" if sys.platform == "darwin" else "g++"
    )  # As torch looks it up.
    if compiled and not shutil.which(compiler):
        raise UserError(
            f"torch.compile needs a C++ compiler, and '{compiler}' is not installed. "
            "Install it (apt install g++), or pass --no-compile."
        )
    graphs = compiled and config.cuda_graphs and device.type == "cuda"
    return Machine(device, dtype, config.fused, compiled, graphs)


def announce_backends(machine: Machine, used: dict[str, bool]) -> dict[str, str]:
    """Print and return the back end of each op, and say why where it is not the one that was asked for."""
    names = {}
    for op, is_used in used.items():
        names[op] = "reference" if is_used else "unused"
        if is_used and machine.kernels:
            choice = choose(op, machine.device, machine.dtype)
            names[op] = choice.name
            if choice.reason:
                warn(f"{op} runs on {choice.name}: {choice.reason}")
    say("Back ends: " + ", ".join(f"{op} {name}" for op, name in names.items()))
    return names
