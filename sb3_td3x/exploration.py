"""How actions are chosen while training: uniformly during the warm-up, and then around the policy's action."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise


def warm_up_actions(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.uniform(-1, 1, shape).astype(np.float32)


def next_noise(rng: np.random.Generator, shape: tuple[int, ...], last: np.ndarray | None, correlation: float) -> Any:
    """Standard normal noise, in which each value has that correlation with its own last one."""
    fresh = rng.standard_normal(shape, np.float32)
    if not correlation or last is None or last.shape != shape:
        return fresh
    return correlation * last + math.sqrt(1 - correlation**2) * fresh


def add_noise(actions: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """``clip(actions + noise, -1, 1)``, as float32."""
    return np.minimum(np.maximum(actions + noise, -1), 1).astype(np.float32, copy=False)


def noise_for_envs(noise: Any, n_envs: int) -> ActionNoise | None:
    """``noise`` with a state for each env, whatever number of envs it served before."""
    if isinstance(noise, VectorizedActionNoise):
        if noise.n_envs == n_envs:
            return noise
        noise = noise.base_noise
    return VectorizedActionNoise(noise, n_envs) if noise is not None and n_envs > 1 else noise
