"""Gymnasium's vector envs, taken as they are."""

import sys
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_td3x import TD3X
from tests.collect.envs import OneArray
from tests.support import At, Ledger, assert_same_rows, returns, small, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
modes = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
in_processes = partial(AsyncVectorEnv, context="spawn" if sys.platform == "win32" else "fork")
KINDS = {
    "sync": SyncVectorEnv,
    "sync, wrapped": lambda *given, **options: gym.vector.VectorWrapper(SyncVectorEnv(*given, **options, copy=False)),
    "async": in_processes,
    "async, wrapped": lambda *given, **options: gym.vector.VectorWrapper(in_processes(*given, **options, copy=False)),
}


def ledgers(kind, mode, env_class=Ledger, **options):
    makers = [partial(env_class, name, length=3 + name, terminates=name == 1, **options) for name in range(3)]
    return closing(KINDS[kind](makers, autoreset_mode=mode))


def served(envs, n_steps=1, gamma=0.99):
    return [row for steps in envs.unwrapped.get_attr("served") for row in returns(steps, gamma, n_steps)]


@modes
@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_step_is_stored_and_no_reset(kind, mode, as_dict):
    loses_finals = kind.startswith("async") and mode is AutoresetMode.SAME_STEP
    with ledgers(kind, mode, Ledger if loses_finals else OneArray, as_dict=as_dict) as envs:
        model = small(envs).learn(30)
        envs.reset()
        model.learn(45, At(42, lambda _: bool(envs.reset())), reset_num_timesteps=False)
        assert_same_rows(stored(model), served(envs))
    assert model._n_updates > 0
    assert {record["l"] for record in model.ep_info_buffer} == {3, 4, 5}


@modes
@pytest.mark.parametrize("compact", [False, True])
def test_n_step_returns_hold_no_reset(mode, compact):
    with ledgers("sync, wrapped", mode) as envs:
        found = stored(small(envs, n_steps=3, gamma=0.5, optimize_memory_usage=compact).learn(90))
        found, single, whole = (
            {tuple(row.round(4)) for row in rows} for rows in (found, served(envs, 1, 0.5), served(envs, 3, 0.5))
        )
    assert whole <= found <= whole | single  # An env that is resetting repeats one step of another's.


def test_final_observation_that_gymnasium_has_lost_gives_a_warning():
    with ledgers("async", AutoresetMode.SAME_STEP, OneArray) as envs, pytest.warns(match="reuses its observation"):
        small(envs).learn(9)


@modes
def test_evaluation_gives_whole_episodes(mode):
    with ledgers("sync, wrapped", mode) as envs:
        model = small(envs)
        assert sorted(evaluate_policy(model, model.get_env(), 6, return_episode_rewards=True)[1]) == [3, 3, 4, 4, 5, 5]


@modes
def test_her_relabels_within_episodes(mode):
    with ledgers("sync, wrapped", mode, as_dict=True) as envs:
        batch = small(envs, replay_buffer_class=HerReplayBuffer).learn(60).replay_buffer.sample(300)
    seen = batch.observations
    assert (seen["observation"][:, :2] == seen["desired_goal"][:, :2]).all()
    assert (batch.next_observations["observation"][:, 2] == seen["observation"][:, 2] + 1).all()


def test_wrappers_are_not_bypassed_and_their_statistics_are_logged():
    with ledgers("sync", AutoresetMode.NEXT_STEP) as envs:
        wrapped = wrappers.TransformReward(wrappers.RecordEpisodeStatistics(envs), lambda rewards: 0 * rewards)
        model = small(wrapped).learn(30, log_interval=1)
    assert not model.replay_buffer.rewards.any()
    assert model.ep_info_buffer[0]["r"] == 6 + 3 / 8


def test_batched_simulator_with_no_envs_inside_trains():
    envs = gym.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")

    class Continuous(gym.vector.VectorActionWrapper):
        single_action_space = gym.spaces.Box(-1, 1, (1,))

        def actions(self, actions):
            return (actions[:, 0] > 0).astype(int)

    model = small(Continuous(envs)).learn(300)
    rows = np.array(stored(model))
    assert rows[:, -2].any()
    np.testing.assert_allclose(rows[:, 6], rows[:, 0] + 0.02 * rows[:, 1], atol=1e-6)  # The cart's position.


def test_load_and_set_env_take_one(tmp_path):
    small(Ledger()).learn(12).save(tmp_path / "model")
    with ledgers("sync", AutoresetMode.NEXT_STEP) as first, ledgers("sync, wrapped", AutoresetMode.SAME_STEP) as second:
        model = TD3X.load(tmp_path / "model", env=first).learn(12)
        second.unwrapped.set_attr("name", [7, 8, 9])
        model.set_env(second)
        assert_same_rows(stored(model.learn(12)), served(first) + served(second))
