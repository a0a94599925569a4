import copy
import pickle

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_td3x import TD3X
from sb3_td3x.observations.parts import each
from tests.support import Ledger, Spaces, as_log, assert_same_rows, logged, returns, same_weights, small, stored, vector

NORMALIZED = {"policy_kwargs": {"normalize_observations": True}}


@given(
    counts=st.lists(st.integers(0, 14), min_size=1, max_size=3),
    n_envs=st.integers(1, 3),
    n_steps=st.integers(1, 4),
    terminates=st.booleans(),
    as_dict=st.booleans(),
    saves_memory=st.booleans(),
)
def test_logs_give_the_returns_that_were_served(counts, n_envs, n_steps, terminates, as_dict, saves_memory):
    """The logs stop in mid-episode, and no flag says so."""
    envs = [Ledger(name, terminates=terminates, as_dict=as_dict) for name in range(len(counts))]
    steps = [step for env, count in zip(envs, counts, strict=True) for step in logged(env, count + 1)]
    fleet = vector(*(Ledger(as_dict=as_dict) for _ in range(n_envs)))
    model = small(fleet, n_steps=n_steps, optimize_memory_usage=saves_memory)
    model.add_transitions(*as_log(steps))
    # Each env's column is a piece of the log, and a few repeats fill the last one.
    rows = -(-len(steps) // n_envs)
    columns = [(steps * 3)[env * rows : (env + 1) * rows] for env in range(n_envs)]
    expected = [row for rows in zip(*(returns(one, n_steps=n_steps) for one in columns), strict=True) for row in rows]
    np.testing.assert_allclose(stored(model), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("saves_memory", [False, True])
@given(before=st.integers(0, 25), added=st.integers(1, 12), after=st.integers(0, 5))
def test_ring_keeps_the_newest_of_collected_and_added_steps(saves_memory, before, added, after):
    env, log = Ledger(0), logged(Ledger(1), added)
    model = small(env, buffer_size=12, n_steps=3, optimize_memory_usage=saves_memory, learning_starts=99).learn(before)
    model.add_transitions(*as_log(log))
    model.learn(after, reset_num_timesteps=False)
    pieces = (env.served[:before], log, env.served[before:])
    assert_same_rows(stored(model), [row for piece in pieces for row in returns(piece, n_steps=3)][-12:])
    assert len(model.replay_buffer.finals) <= 12


def test_log_of_several_envs_is_read_env_by_env():
    envs, model = [Ledger(name) for name in range(3)], small(Ledger(), n_steps=3)
    logs = [as_log(logged(env, 7)) for env in envs]
    model.add_transitions(*(np.stack(columns, axis=1) for columns in zip(*logs, strict=True)))
    assert_same_rows(stored(model), [row for env in envs for row in returns(env.served, n_steps=3)])


def test_actions_are_scaled_and_a_termination_outranks_a_time_limit():
    model = small(Ledger(action_space=spaces.Box(np.float32([-0.7, 10]), np.float32([0.7, 30]))))
    zeros = np.zeros((3, 3))
    model.add_transitions(zeros, [[-0.7, 15], [0.35, 30], [0.7, 20]], [0, 0, 0], zeros, [1, 0, 1], [0, 1, 1])
    batch = model.replay_buffer.gather(np.arange(3))
    np.testing.assert_allclose(batch.actions, [[-1, -0.5], [0.5, 1], [1, 0]], rtol=1e-6)
    assert batch.terminated.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "written",
    [
        np.ndarray.tolist,
        np.squeeze,
        torch.tensor,
        pd.DataFrame,
        np.asfortranarray,
        lambda array: array.astype(object),
        lambda array: array.astype(">f8"),
        lambda array: array[:, None],
    ],
)
def test_arrays_as_people_hold_them_give_the_same_buffer(written):
    log, clean, loose = as_log(logged(Ledger(), 9)), small(Ledger(), n_steps=2), small(Ledger(), n_steps=2)
    clean.add_transitions(*log)
    loose.add_transitions(*map(written, log))
    np.testing.assert_array_equal(stored(loose), stored(clean))


def spoiled(value, *place):
    def spoil(array):
        array = array.astype(object if value is None or isinstance(value, str) else float)
        array[place] = value
        return array

    return spoil


FAULTS = [
    (0, spoiled(np.nan, 4, 2), r"^observations must be finite.*nan in row 4, index \[2\]"),
    (0, spoiled(None, 4, 2), r"^observations must be finite.*row 4"),
    (0, spoiled("n/a", 4, 2), r"^observations must be an array of numbers.*n/a"),
    (0, np.transpose, r"^observations must have the shape \(9, 3\).*got \(3, 9\)"),
    (0, lambda array: [*array[1:], [1.0]], r"^observations must be an array of numbers"),
    (0, lambda array: {"state": array}, r"^observations must be an array of numbers"),
    (1, spoiled(1.01, 7, 0), r"^actions must be finite and inside Box\(-1.0, 1.0.*1.01 in row 7"),
    (1, spoiled(np.nan, 0, 0), r"^actions .* nan in row 0"),
    (1, lambda array: array[1:], r"^actions must have the shape \(9, 1\)"),
    (2, spoiled(-np.inf, 8), r"^rewards must be finite.*-inf in row 8$"),
    (2, lambda array: array * 1j, r"^rewards must be an array of numbers"),
    (2, lambda array: 1.0, r"^rewards must have the shape"),
    (2, lambda array: np.resize(array, 401), r"401 rows, and the buffer holds 400"),
    (3, spoiled(1e39, 3, 1), r"^next_observations must be finite in float32.*row 3"),
    (4, spoiled(0.5, 2), r"^terminations must be True or False, got 0.5 in row 2"),
    (5, spoiled(np.nan, 2), r"^truncations .* row 2"),
    (5, lambda array: array.astype(str), r"^truncations must be an array of numbers"),
]


@pytest.mark.parametrize(("field", "spoil", "message"), FAULTS)
def test_fault_is_named_and_nothing_changes(field, spoil, message):
    def state():
        wrapper = model.get_vec_normalize_env()
        return pickle.dumps((stored(model), wrapper.obs_rms, wrapper.ret_rms, model.policy.normalizer.sums.numpy()))

    model, log = small(VecNormalize(vector(Ledger())), **NORMALIZED).learn(3), as_log(logged(Ledger(1), 9))
    log[field], before = spoil(log[field]), state()
    with pytest.raises(ValueError, match=message):
        model.add_transitions(*log)
    assert state() == before


def test_fault_names_the_key_and_the_env():
    model, logs = small(Ledger(as_dict=True)), [as_log(logged(Ledger(name, as_dict=True), 4)) for name in range(2)]
    log = [each(lambda *arrays: np.stack(arrays, axis=1), *columns) for columns in zip(*logs, strict=True)]
    log[3]["desired_goal"][2, 1, 0] = np.inf
    with pytest.raises(ValueError, match=r"next_observations\['desired_goal'\].*row 2, env 1, index \[0\]"):
        model.add_transitions(*log)
    del log[0]["observation"]
    with pytest.raises(ValueError, match=r"keys \['achieved_goal', 'desired_goal', 'observation'\]"):
        model.add_transitions(*log)


WHOLE_SPACES = [
    spaces.Box(0, 255, (36, 40, 3), np.uint8),
    spaces.Discrete(4),
    spaces.MultiDiscrete([2, 5]),
    spaces.MultiBinary(3),
]


@pytest.mark.parametrize("space", WHOLE_SPACES, ids=str)
def test_images_and_discrete_values_are_stored_as_learn_stores_them(space):
    collector, model = (small(Spaces(copy.deepcopy(space))) for _ in range(2))
    observations = np.array([(twin := Spaces(copy.deepcopy(space))).reset()[0], *(twin.step(0)[0] for _ in range(5))])
    rest = (np.zeros((5, 2)), np.ones(5), observations[1:], np.zeros(5), np.zeros(5))
    model.add_transitions(observations[:-1], *rest)
    np.testing.assert_array_equal(model.replay_buffer.observations, collector.learn(5).replay_buffer.observations)
    for bad in (observations[:-1] / 255, observations[:-1] - 256.0):
        with pytest.raises(ValueError, match="observations must be whole numbers"):
            model.add_transitions(bad, *rest)


@pytest.mark.parametrize("as_dict", [False, True])
def test_vec_normalize_learns_what_stepping_would_teach_it(as_dict):
    env = Ledger(as_dict=as_dict, dtype=np.float64)
    stepped = small(VecNormalize(vector(env))).learn(33).env
    model = small(VecNormalize(vector(Ledger(as_dict=as_dict, dtype=np.float64))))
    model.add_transitions(*as_log(env.served))
    assert_same_rows(stored(model), returns(env.served))
    assert (model.env.ret_rms.mean, model.env.ret_rms.var) == pytest.approx((stepped.ret_rms.mean, stepped.ret_rms.var))
    seen = np.array([step[0]["observation"] if as_dict else step[0] for step in env.served])
    found = model.env.obs_rms["observation"] if as_dict else model.env.obs_rms
    np.testing.assert_allclose([found.mean, found.var], [seen.mean(0), seen.var(0)], atol=1e-3)


def test_frozen_vec_normalize_stays_frozen():
    model = small(VecNormalize(vector(Ledger()), training=False))
    model.add_transitions(*as_log(logged(Ledger(), 9)))
    assert model.env.obs_rms.count == model.env.ret_rms.count < 1


def test_wrappers_that_raw_data_cannot_pass_are_refused(tmp_path):
    log, stacked = as_log(logged(Ledger(), 9)), small(VecFrameStack(VecNormalize(vector(Ledger())), 1))
    with pytest.raises(ValueError, match="put it outermost"):
        stacked.add_transitions(*log)
    stacked.learn(12).save(tmp_path / "stacked")
    small(VecNormalize(vector(Ledger()))).learn(12).save(tmp_path / "model")
    for model in (TD3X.load(tmp_path / "stacked"), TD3X.load(tmp_path / "model", env=Ledger())):
        with pytest.raises(ValueError, match="trained under VecNormalize"):
            model.add_transitions(*log)


def test_model_without_an_env_normalises_a_log_as_it_remembers(tmp_path):
    env = VecNormalize(vector(Ledger()))
    small(env).learn(12).save(tmp_path / "model")
    env.training = False
    models = []
    for given_env in (env, None):
        models.append(TD3X.load(tmp_path / "model", env=given_env))
        models[-1].add_transitions(*as_log(logged(Ledger(1), 9)))
        models[-1].learn_offline(4)
    assert same_weights(*models)


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode)[:2], ids=lambda mode: mode.name)
@pytest.mark.parametrize("as_dict", [False, True])
def test_log_of_a_gymnasium_vector_env_gives_only_the_steps_that_were_served(mode, as_dict):
    envs = [Ledger(name, length=2 + name, terminates=name == 1, as_dict=as_dict) for name in range(3)]
    fleet, rows = gym.vector.SyncVectorEnv([lambda env=env: env for env in envs], autoreset_mode=mode), []
    observations = fleet.reset(seed=0)[0]
    for actions in np.random.default_rng(0).uniform(-1, 1, (11, 3, 1)).astype(np.float32):
        following, rewards, terminations, truncations, infos = fleet.step(actions)
        after = copy.deepcopy(following)
        for env in np.flatnonzero(infos.get("_final_obs", [])):
            each(lambda part, final, env=env: part.__setitem__(env, final), after, infos["final_obs"][env])
        rows.append((observations, actions, rewards, after, terminations, truncations))
        observations = following
    model = small(Ledger(as_dict=as_dict), n_steps=3)
    model.add_transitions(*(each(lambda *arrays: np.array(arrays), *column) for column in zip(*rows, strict=True)))
    assert len(stored(model)) == sum(len(env.served) for env in envs)
    assert_same_rows(stored(model), [row for env in envs for row in returns(env.served, n_steps=3)])


def test_action_a_rounding_error_outside_its_bounds_is_stored_as_the_bound():
    model, zeros = small(Ledger(action_space=spaces.Box(0, 2 / 3, (1,)))), np.zeros((2, 3))
    model.add_transitions(zeros, [0.667, -1e-5], [1, 1], zeros, [0, 0], [0, 0])
    assert model.replay_buffer.actions[:2].ravel().tolist() == [1, -1]


def test_policys_normaliser_counts_each_row_once():
    model, log = small(vector(Ledger(), Ledger()), **NORMALIZED), as_log(logged(Ledger(), 9))
    model.add_transitions(*log)
    model.train(1)
    np.testing.assert_allclose(model.policy.normalizer.mean, log[0].mean(0), rtol=1e-6)


@pytest.mark.parametrize(("rows", "updates"), [(7, 2), (10, 5)])
def test_rows_count_towards_the_warm_up(rows, updates):
    model = small(Ledger(), learning_starts=10)
    model.add_transitions(*as_log(logged(Ledger(1), rows)))
    assert model.learn(5)._n_updates == updates


@pytest.mark.parametrize("kind", [ReplayBuffer, NStepReplayBuffer, HerReplayBuffer])
def test_buffers_of_other_classes_are_told_of_breaks(kind):
    as_dict = kind is HerReplayBuffer
    model = small(Ledger(as_dict=as_dict), replay_buffer_class=kind).learn(2)
    steps = logged(Ledger(1, as_dict=as_dict), 3) + logged(Ledger(2, terminates=True, as_dict=as_dict), 7)
    model.add_transitions(*as_log(steps))
    assert np.flatnonzero(model.replay_buffer.dones).tolist() == [1, 4, 9, 11]
    assert np.flatnonzero(model.replay_buffer.timeouts).tolist() == [1, 4, 11]
    assert model.learn_offline(2)._n_updates == 2


def test_spaces_alone_will_do_for_an_env():
    class Plant(gym.Env):
        observation_space, action_space = Ledger().observation_space, Ledger().action_space

    model = small(Plant())
    model.add_transitions(*as_log(logged(Ledger(), 9)))
    assert model.learn_offline(4)._n_updates == 4
