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
NARROW = {
    "net_arch": {"pi": [128, 128], "qf": [160, 160, 160]},
    "activation_fn": nn.ELU,
    "normalize_observations": True,
    "critic_forecasts": True,
}
STRONG = {
    "learning_rate": LinearSchedule(start=1e-3, end=5e-5, end_fraction=1.0),
    "schedule_half_life": 50_000,
    "cooldown": 0.2,
    "learning_starts": 5000,
    "train_freq": 8,
    "gradient_steps": -1,
    "batch_size": 128,
    "tau": 0.03,
    "horizon_growth": 2.0,
    "n_steps": 2,
    "pessimism": "auto",
    "target_policy_noise": 0.1,
    "target_noise_clip": 0.25,
    "exploration_noise": "auto",
    "exploration_correlation": 0.35,
    "prioritized_replay": "pal",
    "recency_bias": LinearSchedule(start=0.0, end=2.5, end_fraction=1.0),
    "normalize_rewards": True,
    "saturation_penalty": 1e-3,
    "policy_kwargs": NARROW | {"critic_layer_norm": "first", "critic_gain": 2.0},
}
FROM_LOGS = STRONG | {  # It names every setting of ``strong``, so a model that it takes over keeps none by accident.
    "learning_rate": LinearSchedule(start=1.5e-3, end=5e-5, end_fraction=1.0),
    "critic_learning_rate": LinearSchedule(start=7e-4, end=1e-4, end_fraction=1.0),
    "schedule_half_life": None,
    "cooldown": 0.0,
    "learning_starts": 1000,
    "train_freq": 1,
    "tau": 0.01,
    "gamma": 0.98,
    "horizon_growth": 1.0,
    "n_steps": 3,
    "pessimism": 1.0,
    "exploration_noise": LinearSchedule(start=0.06, end=0.12, end_fraction=0.25),
    "exploration_correlation": 0.5,
    "target_policy_noise": 0.06,
    "target_noise_clip": 0.15,
    "recency_bias": 2.0,
    "saturation_penalty": 0.0,
    "trust_radius": 0.05,
    "policy_kwargs": NARROW,  # All that this names is as in ``strong``, so ``load`` takes it for a model of either.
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
