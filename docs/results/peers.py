"""Builds the race's TD3, whose noise is an object that a study file cannot write."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import TD3
from stable_baselines3.common.noise import NormalActionNoise


def td3_with_noise(env: gym.Env[Any, Any], noise_std: float, **settings: Any) -> TD3:
    zeros = np.zeros_like(env.action_space.sample())
    return TD3(env=env, action_noise=NormalActionNoise(zeros, zeros + noise_std), **settings)
