"""``predict`` with a history, in the terms of SB3's recurrent policies: the caller carries the state."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.preprocessing import maybe_transpose

from sb3_td3x.observations.parts import from_parts, parts
from sb3_td3x.observations.window import Window

FORGETFUL_CALLS = 20  # This many in a row with no state are a control loop that drops it.


class Recurrence:
    def __init__(self, window: Window) -> None:
        self._window, self._calls_without_state = window, 0

    def step(
        self, act: Callable[[Any], np.ndarray], observation: Any, state: Any, episode_start: Any
    ) -> tuple[np.ndarray, tuple[np.ndarray]]:
        """The scaled action for one observation or a batch, and the next state.

        :param act: gives the scaled actions for a batch of windows
        """
        observations, batch = self._as_batch(observation)
        recent = self._recent(state, episode_start, batch[0] if batch else 1)
        scaled = act(self._window.view(recent, observations))
        return scaled if batch else scaled[0], (self._window.remember(recent, observations, scaled),)

    def _as_batch(self, observation: Any) -> tuple[Any, tuple[int, ...]]:
        """Also gives the shape of the batch, which is () for one observation."""
        given, arrays, batch = parts(observation), {}, None
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("predict() got the (observation, info) of env.reset(). Pass the observation alone.")
        for key, space in self._window.observed.items():
            name = "The observation" + ("" if key is None else f"'s {key!r}")
            if key not in given:
                raise ValueError(f"{name} is missing." if key is not None else f"{name} must be an array, not a dict.")
            array = maybe_transpose(np.asarray(given[key]), space)
            if batch is None:
                batch = () if array.shape == space.shape else array.shape[:1]
            if array.shape != batch + space.shape:
                raise ValueError(
                    f"{name} has shape {array.shape}. It must be {space.shape}, or a batch of those: "
                    "the newest observation alone, since the state holds the earlier ones."
                )
            arrays[key] = array if batch else array[None]
        return from_parts(arrays), batch or ()

    def _recent(self, state: Any, episode_start: Any, rows: int) -> np.ndarray:
        is_forgetful = state is None and episode_start is None
        self._calls_without_state = self._calls_without_state + 1 if is_forgetful else 0
        if self._calls_without_state == FORGETFUL_CALLS:
            warnings.warn(
                f"This policy has history={self._window.length}, and each predict() without a state begins an episode. "
                "Write `action, state = model.predict(observation, state)`, or pass episode_start=True if you mean it.",
                stacklevel=5,
            )
        if state is None:
            return self._window.blank(rows)
        recent = np.asarray(state[0], np.float32)
        if recent.shape != (rows, self._window.state_size):
            raise ValueError(
                f"state must be what the last predict() returned for {rows} envs, or None: a tuple with one array of "
                f"shape {(rows, self._window.state_size)}. Its first item has shape {recent.shape}."
            )
        if episode_start is None:
            return recent
        if np.size(episode_start) not in (1, rows):
            raise ValueError(f"episode_start must have a flag for each of {rows} envs, got {np.size(episode_start)}")
        return np.where(np.reshape(episode_start, (-1, 1)), np.float32(0), recent)
