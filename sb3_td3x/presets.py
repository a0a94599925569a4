"""Named sets of constructor arguments: the TD3 paper's methods, one that learns sooner, and one for real plants."""

import math
from typing import Any

from stable_baselines3.common.utils import LinearSchedule
from torch import nn

from sb3_td3x.settings import own_copy

LAYERS = {"net_arch": [400, 300]}
PAPER = {
    "learning_rate": 1e-3,
    "buffer_size": 1_000_000,
    "learning_starts": 10_000,
    "batch_size": 100,
    "tau": 0.005,
    "gamma": 0.99,
    "policy_delay": 2,
    "target_policy_noise": 0.2,
    "target_noise_clip": 0.5,
    "exploration_noise": 0.1,
    "saturation_limit": math.inf,
    "policy_kwargs": LAYERS,
}
NO_DELAY = {"policy_delay": 1}
NO_SMOOTHING = {"target_policy_noise": 0.0}
ONE_CRITIC = {"policy_kwargs": LAYERS | {"n_critics": 1}}
STRONG = {
    "learning_rate": LinearSchedule(start=1e-3, end=1e-4, end_fraction=1.0),
    "batch_size": 128,
    "tau": 0.01,
    "gamma": 0.995,
    "n_steps": 3,
    "target_policy_noise": 0.1,
    "target_noise_clip": 0.25,
    "exploration_noise": LinearSchedule(start=0.2, end=0.05, end_fraction=1.0),
    "prioritized_replay": "pal",
    "recency_bias": 2.0,
    "normalize_rewards": True,
    "saturation_penalty": 1e-3,
    "policy_kwargs": {
        "net_arch": {"pi": [128, 128], "qf": [160, 160, 160]},
        "activation_fn": nn.ELU,
        "normalize_observations": True,
        "critic_forecasts": True,
    },
}
FROM_LOGS = STRONG | {  # The same networks, so that it can take over a policy that ``strong`` trained in a simulator.
    "learning_rate": LinearSchedule(start=1.5e-3, end=5e-5, end_fraction=1.0),
    "critic_learning_rate": LinearSchedule(start=7e-4, end=1e-4, end_fraction=1.0),
    "learning_starts": 1000,
    "gamma": 0.98,
    "exploration_noise": LinearSchedule(start=0.06, end=0.12, end_fraction=0.25),
    "exploration_correlation": 0.5,
    "target_policy_noise": 0.06,
    "target_noise_clip": 0.15,
    "saturation_penalty": 0.0,
    "trust_radius": 0.05,
}

CHANGES: dict[str, dict[str, Any]] = {
    "paper": {},
    "ddpg": {**NO_DELAY, **NO_SMOOTHING, **ONE_CRITIC},
    "no_delay": NO_DELAY,
    "no_smoothing": NO_SMOOTHING,
    "no_clipped_double_q": ONE_CRITIC,
    "ddqn_ac": {**ONE_CRITIC, "target_rule": "double_dqn"},
    "dq_ac": {"target_rule": "double_q"},
    "strong": STRONG,
    "from_logs": FROM_LOGS,
}


def preset(name: str) -> dict[str, Any]:
    """A new dict of arguments, for ``TD3X("MlpPolicy", env, **preset("paper"))``."""
    if name not in CHANGES:
        raise ValueError(f"preset must be one of {tuple(CHANGES)}, got {name!r}")
    return own_copy(PAPER | CHANGES[name])
