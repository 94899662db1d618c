"""A whole training step as one CUDA graph, so that the host launches once where it launched thousands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

REHEARSALS = 2
"""Ordinary calls before the recording, in which kernels are compiled and chosen and moments are allocated."""


class Replay:
    """Calls `function`, which takes tensors of fixed shapes, or None, and never waits for the device.

    After the recording its Python no longer runs, so all that varies must be in tensors. Random numbers still
    follow the device generator's seed. The tensors returned are overwritten by the next call.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function, self.stream = function, torch.cuda.Stream(device)
        self.graph, self.calls = torch.cuda.CUDAGraph(), 0
        self.inputs: list[Tensor | None] = []
        self.outputs: Any = None

    @property
    def records_next(self) -> bool:
        return self.calls == REHEARSALS

    def __call__(self, *inputs: Tensor | None) -> Any:
        if self.calls < REHEARSALS:
            # On the recording's stream, since autograd ties each weight's gradient to one.
            self.stream.wait_stream(current := torch.cuda.current_stream(self.stream.device))
            with torch.cuda.stream(self.stream):
                self.outputs = self.function(*inputs)
            current.wait_stream(self.stream)
        else:
            if self.records_next:
                self.inputs = [None if tensor is None else tensor.clone() for tensor in inputs]
                # The loaders' threads go on using the device meanwhile.
                with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                    self.outputs = self.function(*self.inputs)
            for kept, tensor in zip(self.inputs, inputs, strict=True):
                if kept is not None and tensor is not None:
                    kept.copy_(tensor)
            self.graph.replay()
        self.calls += 1
        return self.outputs
