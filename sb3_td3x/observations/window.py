"""What the networks see when ``history`` is above 1: the last few observations, and the actions between them."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim

from sb3_td3x.observations.normalizer import is_vector
from sb3_td3x.observations.parts import Columns, parts, space_parts

type Array = Any  # NumPy's or torch's, so that an exported file does just what ``predict`` does.

ACTIONS_KEY = "past_actions"
LONE_KEY = "observations"  # For an observation that is neither a vector nor a Dict.


def _stacked(space: Any, length: int) -> spaces.Space:
    """The space of several values, end to end along their first axis."""

    def repeated(values: Any) -> np.ndarray:
        return np.concatenate([np.atleast_1d(values)] * length)

    if isinstance(space, spaces.Box):
        return spaces.Box(repeated(space.low), repeated(space.high), dtype=space.dtype.type)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary([*repeated(np.zeros(space.shape)).shape])
    return spaces.MultiDiscrete(repeated(space.n if isinstance(space, spaces.Discrete) else space.nvec))


def _library(array: Array) -> Any:
    return torch if isinstance(array, torch.Tensor) else np


class Window:
    """``length`` observations, oldest first, and the ``length - 1`` actions between them, scaled to [-1, 1].

    For a vector, they make one longer vector. Otherwise each part is stacked along its first axis, and the actions are
    a part of their own. Before an episode's start, the first observation is repeated and the actions are 0.

    A *state* is a float32 array of shape (envs, ``state_size``): a 1 once the episode has begun, and then all of the
    next window but its newest observation. So a row of zeros begins an episode.

    :param unstacked: the keys of which only the newest value is seen. A state does not hold them.
    """

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Box, length: int, unstacked: Collection[str] = ()
    ) -> None:
        given = space_parts(observation_space)
        if ACTIONS_KEY in given:
            raise ValueError(f"With history, the key {ACTIONS_KEY!r} is the model's. Rename it in the observation.")
        self.length, self.n_actions = length, get_action_dim(action_space)
        self.observed = {key: part for key, part in given.items() if key not in unstacked}
        self._unstacked = [key for key in given if key in unstacked]
        stacked = {key: _stacked(part, length) for key, part in self.observed.items()}
        self._shapes: dict[Any, Any] = {key: part.shape for key, part in stacked.items()}
        self.is_flat = is_vector(observation_space) and len(self._shapes[None]) == 1

        self.places, size = {}, 1  # Where a state holds each part.
        for key, part in self.observed.items():
            self.places[key] = slice(size, size := size + (length - 1) * math.prod(part.shape))
        self._actions = slice(size, size + (length - 1) * self.n_actions)
        self.state_size = self._actions.stop

        n_past = (length - 1) * self.n_actions
        self.space: spaces.Space
        if self.is_flat:
            dtype = np.promote_types(given[None].dtype, np.float32).type
            self.space = spaces.Box(-np.inf, np.inf, (self._shapes[None][0] + n_past,), dtype)
        else:
            named = [(LONE_KEY if key is None else key, stacked.get(key, part)) for key, part in given.items()]
            self.space = spaces.Dict([*named, (ACTIONS_KEY, spaces.Box(-1, 1, (n_past,)))])

    def join(self, frames: Any, actions: Array) -> Any:
        """The networks' input, from observations of shape (rows, length, ...) and the actions between them."""
        frames, actions = parts(frames), actions.reshape(-1, (self.length - 1) * self.n_actions)
        stacked = {key: frames[key].reshape(-1, *shape) for key, shape in self._shapes.items()}
        if self.is_flat:
            return _library(actions).concatenate([stacked[None], actions], axis=1)
        newest = {key: frames[key][:, -1] for key in self._unstacked if key in frames}
        named = {LONE_KEY if key is None else key: part for key, part in stacked.items()}
        return named | newest | {ACTIONS_KEY: actions}

    def newest(self, key: str | None, size: int) -> Columns:
        """Where the networks' input has the newest observation's part, which has that many values."""
        start = (self.length - 1) * size if key in self.observed else 0
        return LONE_KEY if key is None and not self.is_flat else key, slice(start, start + size)

    def blank(self, rows: int) -> np.ndarray:
        """The state of envs whose episodes are about to begin."""
        return np.zeros((rows, self.state_size), np.float32)

    def _frames(self, state: Array, observations: Any) -> dict[Any, Array]:
        library, given, frames = _library(state), parts(observations), {}
        may_begin = library is torch or 0 in state[:, 0].tolist()  # A control loop is spared the padding.
        for key, place in self.places.items():
            newest = given[key].reshape(-1, (place.stop - place.start) // (self.length - 1))
            newest = newest.float() if library is torch else newest.astype(np.float32, copy=False)
            past = state[:, place]
            if may_begin:
                past = library.where(state[:, :1] > 0, past, library.concatenate([newest] * (self.length - 1), axis=1))
            frames[key] = library.concatenate([past, newest], axis=1)
        return frames

    def view(self, state: Array, observations: Any) -> Any:
        """The networks' input, given a batch of the newest observations."""
        newest = {key: observations[key][:, None] for key in self._unstacked if key in observations}
        return self.join(self._frames(state, observations) | newest, state[:, self._actions])

    def remember(self, state: Array, observations: Any, actions: Array) -> Array:
        """The state after taking ``actions``, scaled to [-1, 1], on seeing ``observations``."""
        library, frames = _library(state), self._frames(state, observations).values()
        kept = [part[:, part.shape[1] // self.length :] for part in frames]
        kept += [state[:, self._actions.start + self.n_actions :], actions.reshape(-1, self.n_actions)]
        return library.concatenate([library.ones_like(state[:, :1]), *kept], axis=1)
