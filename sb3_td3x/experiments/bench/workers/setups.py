"""The model of a case: the same task, layers, batch, learning rate and noise for every library."""

import importlib
from typing import Any, override

import gymnasium as gym
import numpy as np
from stable_baselines3 import TD3, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from .timing import WARM_UP

ALGORITHMS = {"TD3X": ("sb3_td3x", "TD3X"), "SB3": ("stable_baselines3", "TD3"), "SBX": ("sbx", "TD3")}


class SmoothTD3(TD3):
    """SB3's own ``train``, with the extra term of ``rules.Smooth``. Its actor's loss is ``-q1_forward(...).mean()``."""

    @override
    def _setup_model(self) -> None:
        super()._setup_model()
        assert self.replay_buffer is not None
        sample, q1_forward = self.replay_buffer.sample, self.critic.q1_forward

        def sample_and_keep(*arguments: Any, **options: Any) -> ReplayBufferSamples:
            self.batch = sample(*arguments, **options)
            return self.batch

        def value_less_penalty(observations: Tensor, actions: Tensor) -> Tensor:
            change = self.actor(observations) - self.actor(self.batch.next_observations)
            return q1_forward(observations, actions) - 0.1 * change.square().mean()

        vars(self.replay_buffer)["sample"], vars(self.critic)["q1_forward"] = sample_and_keep, value_less_penalty


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space, features_dim=64)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 64), nn.LayerNorm(64), nn.ELU())

    @override
    def forward(self, observations: Tensor) -> Tensor:
        return self.layers(observations)


def _as_dict(env: gym.Env) -> gym.Env:
    def split(observation: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(("positions", "velocities"), np.array_split(observation, 2), strict=True))

    halves = split(env.observation_space.sample())
    boxes = {key: gym.spaces.Box(-np.inf, np.inf, half.shape, np.float64) for key, half in halves.items()}
    return gym.wrappers.TransformObservation(env, split, gym.spaces.Dict(dict(boxes)))


def arguments(library: str, task: str, layers: list[int], batch: int, variant: str) -> dict[str, Any]:
    policy_kwargs: dict[str, Any] = {"net_arch": layers}
    settings: dict[str, Any] = {"policy": "MlpPolicy", "policy_kwargs": policy_kwargs, "batch_size": batch}
    env: Any = None
    match variant:
        case "Tanh":
            policy_kwargs["activation_fn"] = importlib.import_module("jax.numpy").tanh if library == "SBX" else nn.Tanh
        case "8 envs" | "64 envs":
            env, settings["gradient_steps"] = make_vec_env(task, int(variant.split()[0])), -1
        case "normalize_observations" if library == "TD3X":
            policy_kwargs[variant] = True
        case "lap" | "pal" if library == "TD3X":  # SB3 has nothing like them, and samples uniformly.
            settings["prioritized_replay"] = variant
        case "strong" if library == "TD3X":
            settings |= importlib.import_module("sb3_td3x").preset(variant)
        case "Smooth, replayed" | "Smooth, call by call" if library == "TD3X":
            from .rules import Smooth, SmoothCallByCall

            settings["rule"] = Smooth if variant.endswith("replayed") else SmoothCallByCall
        case "VecNormalize" | "normalize_observations":
            env = VecNormalize(make_vec_env(task))
        case "n_steps=3":
            settings["n_steps"] = 3
        case "Dict":
            env, settings["policy"] = _as_dict(gym.make(task)), "MultiInputPolicy"
        case "HER":
            env = BitFlippingEnv(n_bits=15, continuous=True)
            settings |= {"policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer}
        case "CnnPolicy":
            env = FakeImageEnv(screen_height=64, screen_width=64, n_channels=3, discrete=False)
            settings |= {"policy": "CnnPolicy", "buffer_size": 10_000}
        case "custom extractor":
            policy_kwargs["features_extractor_class"] = Extractor
    env = gym.make(task) if env is None else env
    if library != "TD3X":  # This is TD3X's default noise.
        settings["action_noise"] = NormalActionNoise(
            np.zeros(env.action_space.shape), np.full(env.action_space.shape, 0.1)
        )
    return {"env": env, "learning_rate": 1e-3, "seed": 0} | settings | {"learning_starts": WARM_UP}


def algorithm(library: str, variant: str) -> Any:
    module, name = ALGORITHMS[library]
    is_changed = library == "SB3" and variant.startswith("Smooth")
    return SmoothTD3 if is_changed else getattr(importlib.import_module(module), name)
