"""Measures overestimation: the critic's values against the returns that the policy really earns."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, override

import numpy as np
import torch
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization, unwrap_vec_normalize

from sb3_td3x.contract.hooks import between_updates
from sb3_td3x.observations.parts import each
from sb3_td3x.settings import Count, checked
from sb3_td3x.td3x import TD3X

TAIL = 1e-3  # Rewards are summed until the discount has fallen to this.
LONGEST_HORIZON = 100_000
UNLIMITED_STATES = 1000  # How many of an episode's states count, where there is no time limit.
LIMIT = "_max_episode_steps"  # Of Gymnasium's TimeLimit.


class Values(NamedTuple):
    estimated: float
    true: float


class _Rollout(NamedTuple):
    estimates: np.ndarray
    returns: np.ndarray
    cut_short: bool


@contextmanager
def _time_limit_raised(env: VecEnv, extra: int) -> Iterator[int]:
    """Let episodes run ``extra`` steps longer. Gives the usual limit."""
    if not env.has_attr(LIMIT):
        yield UNLIMITED_STATES
        return
    limit = env.get_attr(LIMIT)[0]
    env.env_method("set_wrapper_attr", LIMIT, limit + extra + 1)
    try:
        yield limit
    finally:
        env.env_method("set_wrapper_attr", LIMIT, limit)


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    """The env may draw from them, as the run's own noise and buffer may."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


@between_updates
@torch.no_grad()
def _estimates(model: TD3X, observations: list[Any]) -> np.ndarray:
    """``Q_1(s, actor(s))``, given the networks' own inputs."""
    model.policy.set_training_mode(False)
    tensors, _ = model.critic.obs_to_tensor(each(lambda *parts: np.concatenate(parts), *observations))
    return model.critic.q1_forward(tensors, model.actor(tensors)).cpu().numpy().ravel()


def _roll_out(model: TD3X, env: VecEnv, n_states: int, horizon: int) -> _Rollout:
    normalizer, wrapper = model._vec_normalize_env, unwrap_vec_normalize(env)
    observation: Any
    observation, observations, rewards, cut_short = env.reset(), [], [], False
    window = model.policy.window if model.history > 1 else None
    state: Any = None if window is None else (window.blank(1),)
    for step in range(n_states + horizon):
        if step < n_states:
            observations.append(each(np.array, observation if window is None else window.view(state[0], observation)))
        action, state = model.predict(observation, state, deterministic=True)
        observation, reward, done, infos = env.step(action)
        if normalizer is not None and wrapper is not None:  # The critic has learnt in these units.
            reward = normalizer.normalize_reward(wrapper.get_original_reward())
        rewards.append(float(reward[0]))
        if done[0]:
            cut_short = infos[0].get("TimeLimit.truncated", False)
            break
    rewards = [reward / model.reward_scale for reward in rewards]
    for step in reversed(range(len(rewards) - 1)):
        rewards[step] += model.discount * rewards[step + 1]
    return _Rollout(_estimates(model, observations), np.array(rewards), cut_short)


def measure_values(model: TD3X, env: VecEnv, n_episodes: int) -> Values:
    """The means of ``Q_1(s, actor(s))`` and of the discounted return, over the states of noise-free episodes.

    The critic values a future without time limits, so a return that stopped at one would be too small. Episodes run on
    past the limit until the rest no longer matters, and only the states before the limit count.
    """
    if model.discount > TAIL ** (1 / LONGEST_HORIZON):
        raise ValueError(
            f"True values cannot be measured with gamma={model.discount}: returns take too long to settle."
        )
    horizon = math.ceil(math.log(TAIL, model.discount)) if model.discount else 1
    if model.env is not None and model.get_vec_normalize_env() is not None:
        sync_envs_normalization(model.env, env)
    with _time_limit_raised(env, horizon) as n_states, _global_generators_kept():
        rollouts = [_roll_out(model, env, n_states, horizon) for _ in range(n_episodes)]
    # If the env cuts episodes itself, all of them lose the same late steps: keeping those that end well would bias it.
    n_states = min([n_states, *(len(rollout.returns) - horizon + 1 for rollout in rollouts if rollout.cut_short)])
    if n_states < 1:
        raise ValueError(
            f"The env truncates its own episodes after {n_states + horizon - 1} steps, and a return at "
            f"gamma={model.discount} needs {horizon}. Give it a longer limit, or leave that to Gymnasium's TimeLimit."
        )
    estimated = np.concatenate([rollout.estimates[:n_states] for rollout in rollouts])
    true = np.concatenate([rollout.returns[:n_states] for rollout in rollouts])
    return Values(float(estimated.mean()), float(true.mean()))


class ValueBiasCallback(BaseCallback):
    """Logs ``value/estimated``, ``value/true`` and ``value/bias``, and keeps them in ``history`` by timestep.

    :param env: a single env of its own, wrapped as the training env is
    :param eval_freq: the number of timesteps between measurements, counted over all training envs
    :param n_episodes: the number of episodes in each
    """

    model: TD3X

    def __init__(self, env: GymEnv | str, eval_freq: int = 10_000, n_episodes: int = 5) -> None:
        super().__init__()
        self.env: Any = maybe_make_env(env, verbose=0)
        self.eval_freq = checked("eval_freq", Count, eval_freq)
        self.n_episodes = checked("n_episodes", Count, n_episodes)
        self.history: dict[int, Values] = {}

    @override
    def _init_callback(self) -> None:
        self.env = self.model._wrap_env(self.env)
        if self.env.num_envs != 1:
            raise ValueError(f"ValueBiasCallback's env must be a single env, got {self.env.num_envs}")

    @override
    def _on_step(self) -> bool:
        if self.num_timesteps % self.eval_freq < self.model.n_envs:
            values = self.history[self.num_timesteps] = measure_values(self.model, self.env, self.n_episodes)
            self.logger.record("value/estimated", values.estimated)
            self.logger.record("value/true", values.true)
            self.logger.record("value/bias", values.estimated - values.true)
            self.logger.dump(self.num_timesteps)
        return True
