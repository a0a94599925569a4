"""The runs whose files are in this folder, and the facts that were noted of each before it was saved."""

import hashlib

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize

STEPS = 30


def pendulums(count=1, wrapper=None):
    return make_vec_env("Pendulum-v1", count, env_kwargs={"max_episode_steps": 13}, wrapper_class=wrapper)


def as_dict(env):
    space = gym.spaces.Dict(angle=gym.spaces.Box(-1, 1, (2,)), speed=gym.spaces.Box(-8, 8, (1,)))
    return gym.wrappers.TransformObservation(env, lambda seen: {"angle": seen[:2], "speed": seen[2:]}, space)


def as_image(env):
    space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)
    return gym.wrappers.TransformObservation(env, lambda seen: np.resize(np.uint8(15 * seen + 128), space.shape), space)


def bits():
    return make_vec_env(BitFlippingEnv, env_kwargs={"n_bits": 4, "continuous": True})


STRONG = {  # The preset of version 0.1, with small layers.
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
        "net_arch": {"pi": [6], "qf": [5, 5]},
        "activation_fn": torch.nn.ELU,
        "normalize_observations": True,
        "critic_forecasts": True,
    },
}
CNN = {"net_arch": [6], "share_features_extractor": True, "features_extractor_kwargs": {"features_dim": 4}}

RUNS = {  # write.py adds the settings that had to come from __main__.
    "plain": (pendulums, {}),
    "strong": (pendulums, STRONG),
    "dict": (lambda: VecNormalize(pendulums(2, as_dict)), {"n_steps": 2}),
    "cnn": (lambda: pendulums(1, as_image), {"policy": "CnnPolicy", "policy_kwargs": CNN}),
    "her": (bits, {}),
    "double_q": (pendulums, {"target_rule": "double_q", "critic_learning_rate": 2e-3}),
    "lap": (pendulums, {"prioritized_replay": "lap", "optimize_memory_usage": True, "buffer_size": 20}),
    "stacked": (
        lambda: VecMonitor(VecFrameStack(VecNormalize(pendulums(2)), 2)),
        {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))},
    ),
    "lambda": (pendulums, {}),
    "closure": (pendulums, {}),
    "extractor": (pendulums, {}),
    "own_buffer": (pendulums, {}),
    "sb3": (pendulums, {"n_steps": 3, "action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))}),
    "sb3_lambda": (pendulums, {}),
}


def _digest(tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def facts(model):
    """What a model and its buffer hold, read through SB3's interface."""
    parameters, buffer = model.get_parameters(), model.replay_buffer
    states = [state for name in sorted(parameters) for state in parameters[name].get("state", {}).values()]
    found = {
        "weights": _digest(parameters["policy"].values()),
        "adam": _digest(state[key] for state in states for key in ("step", "exp_avg", "exp_avg_sq")),
        "counts": [model.num_timesteps, model._n_updates, model._episode_num, buffer.pos, buffer.size()],
        "settings": [model.gamma, model.tau, model.n_steps, model.batch_size, model.lr_schedule(0.5)],
        "returns": [episode["r"] for episode in model.ep_info_buffer],
    }
    for name in ("observations", "actions", "rewards", "dones", "timeouts"):
        arrays = getattr(buffer, name)
        for key, array in arrays.items() if isinstance(arrays, dict) else [("", arrays)]:
            found[f"stored {name} {key}"] = array[: buffer.size()].copy()
    first = buffer.observations
    first = {key: array[:5, 0] for key, array in first.items()} if isinstance(first, dict) else first[:5, 0]
    with torch.no_grad():
        found["actions"] = model.predict(first, deterministic=True)[0]
    if (wrapper := model.get_vec_normalize_env()) is not None:
        running = wrapper.obs_rms.values() if isinstance(wrapper.obs_rms, dict) else [wrapper.obs_rms]
        found["statistics"] = np.hstack([np.hstack([one.mean, one.var]) for one in (*running, wrapper.ret_rms)])
    return found
