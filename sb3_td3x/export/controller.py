"""The whole way from the env's observations to the env's actions, as one torch module."""

import copy
from dataclasses import replace
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from sb3_td3x.networks import action_extent
from sb3_td3x.observations.normalizer import NormalizedExtractor, Normalizer
from sb3_td3x.observations.parts import from_parts, parts, space_parts
from sb3_td3x.observations.preprocessing import Preprocessing, Scaling
from sb3_td3x.observations.window import LONE_KEY, Window

TRAINING_ONLY = ("actor_target", "critic", "critic_target", "second_actor", "second_actor_target")


def _constant(values: Any, dtype: Any = np.float32) -> nn.Buffer:
    return nn.Buffer(torch.from_numpy(np.array(values, dtype)))


class Scale(nn.Module):
    """A ``Scaling`` in float32. The mean comes in two pieces, or its rounding would show where the spread is small."""

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        self.key, self.limit = scaling.key, float(scaling.limit)
        self.mean, self.deviation = _constant(scaling.mean), _constant(scaling.deviation)
        self.remainder = _constant(scaling.mean - self.mean.numpy())

    @override
    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean - self.remainder) / self.deviation).clamp(-self.limit, self.limit)


def _for_keys(preprocessing: Preprocessing, keys: Any) -> Preprocessing:
    normalizers = [
        replace(one, observations={key: moments for key, moments in one.observations.items() if key in keys})
        for one in preprocessing.normalizers
    ]
    return Preprocessing([key for key in preprocessing.channels_last if key in keys], normalizers)


class Controller(nn.Module):
    """Takes a batch of float32 observations, less what only critics see. Actions are float64 if their space is.

    With a history, it also takes the state, and returns the next one after the actions.
    """

    def __init__(self, policy: Any, preprocessing: Preprocessing) -> None:
        super().__init__()
        left_out = [policy.actor.optimizer, *(getattr(policy, name) for name in TRAINING_ONLY if hasattr(policy, name))]
        self.policy = copy.deepcopy(policy, dict.fromkeys(map(id, left_out))).cpu().requires_grad_(False)
        self.window: Window | None = getattr(policy, "window", None)
        self.length = self.window.length if self.window else 1
        unseen = getattr(policy, "critic_only_keys", ())
        self.observed = {key: part for key, part in space_parts(policy.observation_space).items() if key not in unseen}
        self.preprocessing = _for_keys(preprocessing, self.observed)
        self.scales: Any = nn.ModuleList(map(Scale, self.preprocessing.scalings()))
        dtype, extent = np.promote_types(policy.action_space.dtype, np.float32), action_extent(policy.action_space)
        self.low, self.high, self.centre, self.radius = (_constant(values, dtype) for values in extent)
        self.eval()

    def actor_key(self, key: str | None) -> str | None:
        """The part of the actor's input that begins with ``length`` values of this part of the observation."""
        return LONE_KEY if key is None and self.window and not self.window.is_flat else key

    def actor_normalizer(self) -> Normalizer | None:
        extractor = self.policy.actor.features_extractor
        return extractor.normalizer if isinstance(extractor, NormalizedExtractor) else None

    @override
    def forward(self, observation: Any, state: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        seen = dict(parts(observation))
        for key in self.preprocessing.channels_last:
            seen[key] = seen[key].movedim(-1, 1)
        for scale in self.scales:
            seen[scale.key] = scale(seen[scale.key])
        newest = from_parts(seen)
        scaled = self.policy._predict(self.window.view(state, newest) if self.window else newest, deterministic=True)
        actions = (self.centre + self.radius * scaled.reshape(-1, *self.low.shape)).maximum(self.low).minimum(self.high)
        return (actions, self.window.remember(state, newest, scaled)) if self.window else actions
