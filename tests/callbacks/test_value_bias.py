import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_td3x import ValueBiasCallback
from sb3_td3x.callbacks.value_bias import measure_values
from tests.support import Ledger, same_weights, set_layer, small, vector


class Steady(Ledger):
    """Pays 2 at every step, so with gamma = 0.9 every state of an endless episode is worth 20."""

    def reward(self):
        return 2.0


def measure(make_env, gamma=0.9, make_test_env=None):
    """The critic says 25 + the step count."""
    model = small(make_env(), gamma=gamma, policy_kwargs={"net_arch": []}, gradient_steps=0)
    set_layer(model.critic.qf0, [0.0, 0, 1, 0], 25.0)
    callback = ValueBiasCallback((make_test_env or make_env)(), eval_freq=6, n_episodes=2)
    model.learn(12, callback)
    assert list(callback.history) == [6, 12]
    return model, callback.history[12]


def test_time_limit_does_not_shrink_the_true_value():
    _, values = measure(lambda: gym.wrappers.TimeLimit(Steady(length=10**9), 5))
    assert values == (27, pytest.approx(20, rel=1e-3))


def test_termination_ends_the_return():
    _, values = measure(lambda: Steady(length=2, terminates=True))
    assert values == (25.5, pytest.approx((3.8 + 2) / 2))


def test_env_that_truncates_itself_counts_only_states_with_a_whole_future():
    _, values = measure(lambda: Steady(length=70))  # 66 steps bring the discount to a thousandth.
    assert values == (27, pytest.approx(20, rel=1e-3))
    with pytest.raises(ValueError, match="after 30 steps"):
        measure(lambda: Steady(length=30))
    with pytest.raises(ValueError, match="gamma=1"):
        measure(Steady, gamma=1)


def test_true_value_is_in_the_critics_units():
    def normalized(**options):
        return VecNormalize(vector(gym.wrappers.TimeLimit(Steady(length=10**9), 5)), **options)

    model, values = measure(normalized, make_test_env=lambda: normalized(training=False, norm_reward=False))
    assert values.true == pytest.approx(20 / np.sqrt(model.env.ret_rms.var), rel=1e-3)


def test_true_value_follows_normalised_rewards():
    model = small(Steady(), gamma=0.9, normalize_rewards=True).learn(12)
    env = vector(gym.wrappers.TimeLimit(Steady(length=10**9), 5))
    assert measure_values(model, env, n_episodes=1).true == pytest.approx(10, rel=1e-3)


def test_true_value_follows_a_horizon_that_has_grown():
    """At the end of ``learn`` it is 10 steps in place of 2."""
    model = small(Steady(length=2, terminates=True), gamma=0.5, horizon_growth=5).learn(12)
    assert measure_values(model, vector(Steady(length=2, terminates=True)), 1).true == pytest.approx((3.8 + 2) / 2)


def test_measuring_does_not_change_the_run():
    """The envs, the noise and the buffer all draw from global generators, and the statistics are still moving."""

    def make_env():
        def shaken(reward):
            return reward + np.random.random() + random.random() + torch.rand(1).item()

        return VecNormalize(vector(gym.wrappers.TransformReward(gym.make("Pendulum-v1", max_episode_steps=9), shaken)))

    def run(callback):
        noise = NormalActionNoise(np.zeros(1), np.ones(1))
        return small(make_env(), gamma=0.5, action_noise=noise, replay_buffer_class=ReplayBuffer).learn(30, callback)

    callback = ValueBiasCallback(make_env(), 10, 1)
    measured, alone = run(callback), run(None)
    assert list(callback.history) == [10, 20, 30]
    assert same_weights(measured, alone)
    np.testing.assert_array_equal(measured.replay_buffer.rewards, alone.replay_buffer.rewards)
    np.testing.assert_array_equal(measured.env.obs_rms.var, alone.env.obs_rms.var)


def test_diagnostics_describe_the_batch(engine):
    model = small(Ledger(), policy_kwargs={"net_arch": []}, learning_rate=0.0, engine=engine)
    set_layer(model.actor.mu, [0.0, 0, 0], 5.0)
    set_layer(model.critic.qf0, [0.0, 0, 0, 0], 3.0)
    set_layer(model.critic.qf1, [0.0, 0, 0, 0], 7.0)
    model.learn(12).logger.dump = lambda step: None
    model.dump_logs()
    assert [model.logger.name_to_value[f"train/{key}"] for key in ("q_mean", "q_gap", "saturated_actions")] == [5, 4, 1]
