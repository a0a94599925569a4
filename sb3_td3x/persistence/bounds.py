"""Holds the networks that a file's settings describe to the tensors in that file."""

from collections.abc import Mapping
from typing import Any, override

import torch
from torch.overrides import TorchFunctionMode


class SizeLimit(TorchFunctionMode):
    """Stops settings from a file from building networks that are far larger than the file's own weights."""

    MAKERS = (torch.empty, torch.zeros, torch.ones)

    def __init__(self, parameters: Mapping[str, Mapping[str, object]]) -> None:
        super().__init__()
        tensors = [item for state in parameters.values() for item in state.values() if isinstance(item, torch.Tensor)]
        # An extractor may build more than it keeps.
        self._values, self._tensors = 4 * sum(map(torch.numel, tensors)) + 2**26, 4 * len(tensors) + 5000

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.MAKERS:
            self._values -= func(*args, **(kwargs or {}) | {"device": "meta"}).numel()
            self._tensors -= 1
            if min(self._values, self._tensors) < 0:
                raise RuntimeError("the settings describe networks far larger than the saved ones")
        return func(*args, **kwargs or {})


def require_fitting_state(optimizer: torch.optim.Optimizer) -> None:
    """Torch loads a state of any shape or layout, and its fused optimisers would then write past its end."""
    for parameter, state in optimizer.state.items() if "fused" in optimizer.defaults else ():
        for name, values in state.items():
            if isinstance(values, torch.Tensor) and name != "step":
                if values.shape != parameter.shape:
                    raise ValueError(f"the optimiser's {name} does not have the shape of its parameter")
                state[name] = torch.empty_like(parameter).copy_(values)
