"""The general engine: any module, optimiser and device, trained through torch's autograd."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sb3_td3x.engines import Observations
from sb3_td3x.engines.ownership import no_sharing
from sb3_td3x.engines.watch import GLOBAL_HOOKS, OPTIMIZER_HOOKS
from sb3_td3x.observations.parts import each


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
    return is_default and all(item.is_cpu and item.dtype == torch.float32 and item.is_contiguous() for item in tensors)


def _is_torchs_own(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step runs none of the user's code."""
    has_hooks = any(GLOBAL_HOOKS) or any(getattr(optimizer, name, None) for name in OPTIMIZER_HOOKS)
    return type(optimizer).__module__.startswith("torch.optim.") and "step" not in vars(optimizer) and not has_hooks


class _Network:
    def __init__(self, module: Any, target: Any, moved_elsewhere: frozenset[Tensor] = frozenset()) -> None:
        self.module, self.target = module, target
        pairs = zip(module.parameters(), target.parameters(), strict=True)
        self.pairs = [(source, twin) for source, twin in pairs if twin not in moved_elsewhere]
        self.has_buffers = any(True for _ in module.buffers())
        self.fused_groups = module.optimizer.param_groups if _can_fuse(module.optimizer) else []
        self.guard = no_sharing if _is_torchs_own(module.optimizer) else nullcontext()
        self.output = torch.empty(0)
        self.side_output = torch.empty(0)  # The actor's sums, or the critics' forecasts.

    def _descend(self, gradient: Tensor, side_gradient: Tensor | None) -> None:
        gradients = [one.to(self.output.dtype) for one in (gradient, side_gradient) if one is not None]
        self.module.optimizer.zero_grad()
        if self.output.requires_grad:  # It does not if the whole network is frozen.
            torch.autograd.backward([self.output, self.side_output][: len(gradients)], gradients)
        try:  # The setting is not left on: it would be saved, and outlast the edits that make it unsafe.
            for group in self.fused_groups:
                group["fused"] = True
            with self.guard:
                self.module.optimizer.step()
        finally:
            for group in self.fused_groups:
                group["fused"] = None

    @torch.no_grad()
    def move_target(self, tau: float) -> None:
        with no_sharing:
            for source, twin in self.pairs:
                twin.lerp_(source, tau)
            if self.has_buffers:  # Statistics such as BatchNorm's are averages already.
                for source, twin in zip(self.module.buffers(), self.target.buffers(), strict=True):
                    twin.copy_(source)


class AutogradActor(_Network):
    def evaluate(self, observations: Observations) -> Tensor:
        self.output = self.module(observations)
        return self.output.detach()

    def evaluate_with_sums(self, observations: Observations) -> tuple[Tensor, Tensor]:
        layers = [layer for layer in self.module.modules() if isinstance(layer, nn.Linear)]
        if not layers:
            raise ValueError("The actor has no Linear layer, and so no sums before its tanh.")
        with layers[-1].register_forward_hook(lambda _layer, _inputs, sums: setattr(self, "side_output", sums)):
            return self.evaluate(observations), self.side_output.detach()

    def descend(self, gradient: Tensor, sum_gradient: Tensor | None = None) -> None:
        self._descend(gradient, sum_gradient)

    @torch.no_grad()
    def evaluate_target(self, observations: Observations) -> Tensor:
        return self.target(observations)


class AutogradCritics(_Network):
    """Each evaluation calls the module once: a call for each critic would repeat CNNs and BatchNorm updates."""

    def evaluate(self, observations: Observations, actions: Tensor) -> Tensor:
        self.output = torch.cat(self.module(observations, actions), dim=1).T
        return self.output.detach()

    def evaluate_with_forecasts(self, observations: Observations, actions: Tensor) -> tuple[Tensor, Tensor]:
        outputs: list[Tensor] = []
        with ExitStack() as hooks:
            for network in self.module.q_networks:
                hooks.enter_context(network.register_forward_hook(lambda _net, _inputs, out: outputs.append(out)))
            values = self.evaluate(observations, actions)
        self.side_output = torch.stack(outputs)[..., 1:]
        return values, self.side_output.detach()

    @torch.no_grad()
    def evaluate_target(self, observations: Observations, actions: Tensor) -> Tensor:
        return torch.cat(self.target(observations, actions), dim=1).T

    def descend(self, gradient: Tensor, forecast_gradient: Tensor | None = None) -> None:
        self._descend(gradient, forecast_gradient)

    def evaluate_one(self, index: int, observations: Observations, actions: Tensor) -> Tensor:
        self.actions = actions.detach().requires_grad_()
        if index == 0:
            self.output = self.module.q1_forward(observations, self.actions).flatten()
        else:
            self.output = self.module(observations, self.actions)[index].flatten()
        return self.output.detach()

    def action_gradient(self, gradient: Tensor) -> Tensor:
        return torch.autograd.grad(self.output, self.actions, gradient)[0]


class AutogradEngine:
    """Binds (module, target) pairs. Each module carries its optimiser as ``module.optimizer``."""

    xp = torch

    def __init__(self, actors: Sequence[tuple[Any, Any]], critics: tuple[Any, Any]) -> None:
        self.actors = [AutogradActor(*pair) for pair in actors]
        shared = frozenset(twin for actor in self.actors for _, twin in actor.pairs)  # A shared extractor moves once.
        self.critics = AutogradCritics(*critics, moved_elsewhere=shared)
        self.device = next(self.critics.module.parameters()).device

    def asarray(self, values: Any) -> Any:
        return each(lambda part: torch.as_tensor(part, device=self.device), values)

    def prepare(self) -> None:
        """Nothing to do: torch looks at the modules afresh in every call."""
