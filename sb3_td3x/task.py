"""What a model is made for."""

from dataclasses import dataclass, field

import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_td3x.observations.window import Window


@dataclass
class Task:
    """The spaces come from the env or, where there is none, from the model's file."""

    observation_space: spaces.Space = field(init=False)
    action_space: spaces.Box = field(init=False)
    n_envs: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    env: VecEnv | None = None
    window: Window | None = None  # The policy's, if it has a history.
