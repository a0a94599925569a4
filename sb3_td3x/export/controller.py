"""The whole way from the env's observations to the env's actions, as one torch module."""

import copy
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from sb3_td3x.networks import action_extent
from sb3_td3x.observations.parts import from_parts, parts
from sb3_td3x.observations.preprocessing import Preprocessing, Scaling

TRAINING_ONLY = ("actor_target", "critic", "critic_target", "second_actor", "second_actor_target")


def _constant(values: Any, dtype: Any = np.float32) -> nn.Buffer:
    return nn.Buffer(torch.from_numpy(np.array(values, dtype)))


class _Scale(nn.Module):
    """A ``Scaling`` in float32. The mean comes in two pieces, or its rounding would show where the spread is small."""

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        self.key, self.limit = scaling.key, float(scaling.limit)
        self.mean, self.deviation = _constant(scaling.mean), _constant(scaling.deviation)
        self.remainder = _constant(scaling.mean - self.mean.numpy())

    @override
    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean - self.remainder) / self.deviation).clamp(-self.limit, self.limit)


class Controller(nn.Module):
    """Takes a batch of float32 observations. Actions are float32, or float64 if their space is."""

    def __init__(self, policy: Any, preprocessing: Preprocessing) -> None:
        super().__init__()
        left_out = [policy.actor.optimizer, *(getattr(policy, name) for name in TRAINING_ONLY if hasattr(policy, name))]
        self.policy = copy.deepcopy(policy, dict.fromkeys(map(id, left_out))).cpu().requires_grad_(False)
        self.channels_last = preprocessing.channels_last
        self.scales: Any = nn.ModuleList(map(_Scale, preprocessing.scalings()))
        dtype, extent = np.promote_types(policy.action_space.dtype, np.float32), action_extent(policy.action_space)
        self.low, self.high, self.centre, self.radius = (_constant(values, dtype) for values in extent)
        self.eval()

    @override
    def forward(self, observation: Any) -> Tensor:
        seen = dict(parts(observation))
        for key in self.channels_last:
            seen[key] = seen[key].movedim(-1, 1)
        for scale in self.scales:
            seen[scale.key] = scale(seen[scale.key])
        scaled = self.policy._predict(from_parts(seen), deterministic=True).reshape(-1, *self.low.shape)
        return (self.centre + self.radius * scaled).maximum(self.low).minimum(self.high)
