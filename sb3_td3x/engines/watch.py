"""Notices, in microseconds, any edit to modules or optimisers that could outdate what an engine knows of them.

Values are not watched, because engines keep no copy of them. Structure is: which objects there are, where their memory
lies, and what is hooked to them. Walking the modules would cost more than a small update, so the containers are listed
once and then only looked into.
"""

import gc
from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.optim import optimizer as torch_optimizer

MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
GLOBAL_HOOKS = (
    *(getattr(torch_module, f"_global{name}") for name in MODULE_HOOKS),
    torch_optimizer._global_optimizer_pre_hooks,
    torch_optimizer._global_optimizer_post_hooks,
)
_hooks = attrgetter(*TENSOR_HOOKS)
# It compares the tensors' layouts in one call, and also fails if torch's modes have changed. It has no public name.
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return type(tensor), tensor.shape, tensor.is_contiguous(), tensor.dtype, tensor.device, tensor.requires_grad


class Watch:
    """Remembers the structure of some modules and optimisers.

    :param modules: watched with all that they contain
    :param optimizers: watched with their state and parameters
    :param attributes: names of plain attributes to watch on each module
    """

    def __init__(
        self, modules: Sequence[nn.Module], optimizers: Sequence[torch.optim.Optimizer], attributes: Sequence[str]
    ) -> None:
        parts = [*dict.fromkeys(part for module in modules for part in module.modules())]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        states = [state for optimizer in optimizers for state in optimizer.state.values()]
        weights = [item for part in parts for item in (*part.parameters(False), *part.buffers(False))]
        self._trained = [parameter for group in groups for parameter in group["params"]]
        carried = [item for state in states for item in state.values() if torch.is_tensor(item)]
        self.tensors = [*dict.fromkeys(weights + carried)]
        self._laid_out = [*dict.fromkeys(self.tensors + self._trained)]
        self._namespaces = [vars(item) for item in (*parts, *optimizers)]  # They grow when a method is replaced.

        entries = [(vars(part), name) for part in parts for name in attributes if name in vars(part)]
        entries += [(vars(optimizer), name) for optimizer in optimizers for name in ("state", "param_groups")]
        entries += [(group, name) for group in groups for name in ("params", "amsgrad", "maximize")]
        self._owners, self._keys = [owner for owner, _ in entries], [key for _, key in entries]

        containers = [*GLOBAL_HOOKS, *states, *(owner.get(key) for owner, key in entries)]
        containers += [getattr(part, name) for part in parts for name in ("_parameters", *MODULE_HOOKS)]
        containers += [part._modules for part in parts if part._modules or isinstance(part, nn.Sequential)]
        containers += [part._buffers for part in parts if part._buffers]
        containers += [getattr(optimizer, name, None) for optimizer in optimizers for name in OPTIMIZER_HOOKS]
        containers += [getattr(parameter, name) for parameter in self._trained for name in TENSOR_HOOKS]
        containers = [container for container in containers if isinstance(container, dict | list)]
        self._empty = [container for container in containers if not container]
        self._filled = [container for container in containers if container]
        self._seen_objects, self._seen_facts = self._objects(), self._facts()
        self._guards = _TensorGuards(*self._laid_out, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._layouts = [*map(_layout, self._laid_out)]
        self._addresses = [*map(Tensor.data_ptr, self.tensors)]

    def _objects(self) -> list[Any]:
        """The collector lists what the containers hold far sooner than a loop could."""
        return [*gc.get_referents(*self._filled), *map(dict.get, self._owners, self._keys, strict=False)]

    def _facts(self) -> list[Any]:
        return [*map(_hooks, self._trained), *map(len, self._namespaces)]

    def same_structure(self) -> bool:
        """Whether all is as it was, except perhaps for where the tensors' memory lies."""
        objects = self._objects()
        return (
            len(objects) == len(self._seen_objects)
            and all(map(is_, objects, self._seen_objects, strict=False))
            and not any(self._empty)
            and self._facts() == self._seen_facts
            and (self._guards.check(*self._laid_out) or [*map(_layout, self._laid_out)] == self._layouts)
        )

    def unchanged(self) -> bool:
        return self.same_structure() and [*map(Tensor.data_ptr, self.tensors)] == self._addresses
