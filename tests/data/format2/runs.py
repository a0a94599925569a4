"""The runs whose files are in this folder."""

from functools import partial
from operator import add, mul

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize
from torch import nn

from sb3_td3x import Rule
from tests.data.format1.runs import as_dict, bits, pendulums


class Gentle(Rule):
    weight: float = 0.0

    def actor_loss(self, batch):
        return super().actor_loss(batch) + self.weight * self.actor(batch.observations).square().mean()


OPTIONS = {
    "learning_rate": LinearSchedule(1e-3, 1e-4, 1.0),
    "n_steps": 3,
    "prioritized_replay": "lap",
    "recency_bias": 2.0,
    "normalize_rewards": True,
    "exploration_correlation": 0.5,
    "optimize_memory_usage": True,
    "buffer_size": 20,
    "policy_kwargs": {"activation_fn": nn.ELU, "normalize_observations": True, "critic_forecasts": True},
}
RUNS = {
    "options": (pendulums, OPTIONS),
    "history": (
        lambda: VecNormalize(pendulums(2, as_dict)),
        {
            "history": 3,
            "action_smoothness": 0.5,
            "trust_radius": 0.05,
            "policy_kwargs": {"critic_only_keys": ["speed"]},
        },
    ),
    "stacked": (
        lambda: VecMonitor(VecFrameStack(VecNormalize(pendulums(2)), 2)),
        {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))},
    ),
    "her": (bits, {"replay_buffer_class": HerReplayBuffer}),
    "rule": (
        pendulums,
        {"rule": Gentle, "rule_kwargs": {"weight": partial(add, 1)}, "learning_rate": partial(mul, 1e-3)},
    ),
}
