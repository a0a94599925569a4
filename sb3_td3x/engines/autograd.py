"""The general engine: any module, optimiser and device, trained through torch's autograd."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_td3x.engines import Distribution, Pair, Procedure, Values
from sb3_td3x.engines.ownership import no_sharing
from sb3_td3x.engines.watch import GLOBAL_HOOKS, OPTIMIZER_HOOKS


def _can_fuse(optimizer: torch.optim.Optimizer) -> bool:
    """Whether torch's fused Adam, several times faster on the CPU, would do the same as the default."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    groups = optimizer.param_groups
    tensors = [parameter for group in groups for parameter in group["params"]]
    tensors += [item for state in optimizer.state.values() for item in state.values()]
    is_default = all(
        group["fused"] is None and group["foreach"] is None and not group["differentiable"] for group in groups
    )
    is_plain = all(item.is_cpu and item.dtype == torch.float32 and item.is_contiguous() for item in tensors)
    fits = all(  # The fused kernel does not look at shapes, and would write past the end of a smaller tensor.
        item.shape == (() if name == "step" else parameter.shape)
        for parameter, state in optimizer.state.items()
        for name, item in state.items()
    )
    return is_default and is_plain and fits


def _is_torchs_own(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step runs none of the user's code."""
    has_hooks = any(GLOBAL_HOOKS) or any(getattr(optimizer, name, None) for name in OPTIMIZER_HOOKS)
    return type(optimizer).__module__.startswith("torch.optim.") and "step" not in vars(optimizer) and not has_hooks


class _Trainer:
    """One module, with the optimiser that it carries as ``module.optimizer``."""

    def __init__(self, module: Any) -> None:
        self.optimizer = optimizer = module.optimizer
        trained = (parameter for group in optimizer.param_groups for parameter in group["params"])
        self.parameters = [*dict.fromkeys((*module.parameters(), *trained))]
        self.fused_groups = optimizer.param_groups if _can_fuse(optimizer) else []
        self.guard = no_sharing if _is_torchs_own(optimizer) else nullcontext()

    def descend(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        inputs = [parameter for parameter in self.parameters if parameter.requires_grad]
        if inputs and loss.requires_grad:  # Naming the inputs spares the gradients of the other networks' weights.
            loss.backward(inputs=inputs)
        try:  # The setting is not left on: it would be saved, and outlast the edits that make it unsafe.
            for group in self.fused_groups:
                group["fused"] = True
            with self.guard:
                self.optimizer.step()
        finally:
            for group in self.fused_groups:
                group["fused"] = None


@torch.no_grad()
def copy_buffers(pairs: Sequence[Pair]) -> None:
    """Statistics such as BatchNorm's are averages already, so a target takes them as they are."""
    for module, target in pairs:
        for source, twin in zip(module.buffers(), target.buffers(), strict=True):
            if twin is not source:
                with no_sharing:
                    twin.copy_(source)


def draw(rng: np.random.Generator, distribution: Distribution, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(getattr(rng, distribution)(tuple(shape), np.float32))


class AutogradEngine:
    """A procedure calls the modules themselves."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self.pairs, self._trainers = pairs, [_Trainer(module) for module, _ in pairs]
        self.device = self._trainers[-1].parameters[0].device
        self._sources = {  # By the twin, so that a shared extractor moves once, with its first pair.
            twin: (source, index)
            for index, (module, target) in reversed([*enumerate(pairs)])
            for source, twin in zip(module.parameters(), target.parameters(), strict=True)
        }
        self._with_buffers = [pair for pair in pairs if [*pair[0].buffers()]]

    def prepare(self) -> None:
        """Nothing to do: torch looks at the modules afresh in every call."""

    def descend(self, index: int, loss: Tensor) -> None:
        self._trainers[index].descend(loss)

    def move_targets(self, taus: Sequence[Tensor]) -> None:
        with torch.no_grad(), no_sharing:
            for twin, (source, index) in self._sources.items():
                twin.lerp_(source, taus[index])
        copy_buffers(self._with_buffers)

    def draw(self, rng: np.random.Generator, distribution: Distribution, shape: Sequence[int]) -> Tensor:
        return draw(rng, distribution, shape).to(self.device)

    def replay(self, procedure: Procedure, inputs: Sequence[Values]) -> None:
        """Only the kernels can replay."""

    def finish(self) -> None:
        """Nothing to do: torch knows of its own writes."""
