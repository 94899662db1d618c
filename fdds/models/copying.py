"""Copies of networks, which may be a user's and hold anything."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _Detaching(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def copy_of[M: nn.Module](module: M) -> M:
    """A deep copy, also of a module that keeps an activation or a computed weight, which torch refuses."""
    with _Detaching():
        return copy.deepcopy(module)
