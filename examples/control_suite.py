"""DeepMind Control's tasks as Gymnasium envs, as SimbaV2 (Lee et al., 2025) runs them: each action lasts two steps."""

from typing import Any, override

import gymnasium as gym
import numpy as np
from dm_control import suite
from dm_control.rl.control import flatten_observation

REPEATS = 2


class Control(gym.Env):
    """:param name: a domain and a task, such as "walker-run". An episode is 500 actions, and earns up to 1,000."""

    def __init__(self, name: str) -> None:
        self._env = suite.load(*name.split("-"))
        actions = self._env.action_spec()
        self.action_space = gym.spaces.Box(np.float32(actions.minimum), np.float32(actions.maximum), actions.shape)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    @staticmethod
    def _flat(step: Any) -> np.ndarray:
        return flatten_observation(step.observation)["observations"].astype(np.float32)

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._env.task.random.seed(self.np_random.integers(2**32))
        return self._flat(self._env.reset()), {}

    @override
    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        steps = [self._env.step(action) for _ in range(REPEATS)]
        return self._flat(steps[-1]), float(sum(step.reward for step in steps)), False, steps[-1].last(), {}
