"""Values from inside the networks, which their modules do not return. Hooks fetch them from any torch module."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sb3_td3x.engines import Network


def actions_and_sums(actor: Network, observations: Any) -> tuple[Tensor, Tensor]:
    """The actions, and the last linear layer's sums, from which tanh made them."""
    if not isinstance(actor, nn.Module):
        return actor.actions_and_sums(observations)
    layers = [layer for layer in actor.modules() if isinstance(layer, nn.Linear)]
    if not layers:
        raise ValueError("The actor has no Linear layer, and so no sums before its tanh.")
    sums: list[Tensor] = []
    with layers[-1].register_forward_hook(lambda _layer, _inputs, outputs: sums.append(outputs)):
        return actor(observations), sums[-1]


def all_outputs(critics: Network, observations: Any, actions: Tensor) -> list[Tensor]:
    """Every Q-network's whole output: its values, and then its forecasts."""
    if not isinstance(critics, nn.Module):
        return critics.all_outputs(observations, actions)
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for network in critics.q_networks:  # type: ignore[union-attr]
            hooks.enter_context(network.register_forward_hook(lambda _net, _inputs, out: outputs.append(out)))
        critics(observations, actions)
    return outputs


def values_and_forecasts(critics: Network, observations: Any, actions: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The values, of shape (batch, critics), and each critic's forecast of how the observation will change."""
    outputs = all_outputs(critics, observations, actions)
    values = torch.cat([critics.values_of(one) for one in outputs], dim=1)
    return values, [one[:, -critics.n_forecasts :] for one in outputs]
