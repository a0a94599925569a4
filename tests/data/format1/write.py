"""Wrote this folder, with commit 9257462 under Python 3.11. It is kept as a record, and must not be run again."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import TD3, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_td3x import TD3X
from tests.data.format1.runs import RUNS, STEPS, facts


class Mine(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, features_dim=4)
        self.layer = torch.nn.Linear(3, 4)

    def forward(self, observations):
        return self.layer(observations).tanh()


class MyBuffer(ReplayBuffer):
    def sample(self, batch_size, env=None):
        return super().sample(batch_size, env)


def linear_schedule(start):
    def rate(left):
        return start * left

    return rate


FROM_MAIN = {
    "lambda": {"learning_rate": lambda left: 1e-3 * left + 1e-4},
    "closure": {"learning_rate": linear_schedule(1e-3), "exploration_noise": linear_schedule(0.3)},
    "extractor": {"policy_kwargs": {"net_arch": [6], "features_extractor_class": Mine}},
    "own_buffer": {"replay_buffer_class": MyBuffer},
    "sb3_lambda": {"learning_rate": lambda left: 1e-3 * left + 1e-4},
    "her": {"replay_buffer_class": HerReplayBuffer},
}

if __name__ == "__main__":
    assert sys.version_info[:2] == (3, 11)
    for name, (make_env, settings) in RUNS.items():
        folder, algorithm = Path(name), TD3 if name.startswith("sb3") else TD3X
        env = make_env()
        policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
        common = {"policy": policy, "buffer_size": 50, "learning_starts": 14, "batch_size": 8, "seed": 0}
        settings = {"policy_kwargs": {"net_arch": [6]}} | settings | FROM_MAIN.get(name, {})
        model = algorithm(env=env, device="cpu", **common | settings).learn(STEPS)
        model.save_replay_buffer(folder / "buffer.pkl")
        if name != "cnn":  # Its weights are large, and load() opens its checkpoint.
            model.save(folder / "model.zip")
        if algorithm is TD3X:
            model.save_checkpoint(folder / "checkpoint.zip")
        expected = facts(model)
        model.learn(6, reset_num_timesteps=False)
        np.savez_compressed(folder / "expected.npz", **expected, later=facts(model)["actions"])
