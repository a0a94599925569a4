import io
import pickle

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from stable_baselines3 import TD3, HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_td3x import TD3X
from tests.support import Ledger, Spaces, assert_same_rows, returns, small, stored, vector


def buffer_file(model):
    file = io.BytesIO()
    model.save_replay_buffer(file)
    return io.BytesIO(file.getvalue())


def test_n_step_return_worked_by_hand():
    model = small(Ledger(length=4, terminates=True), n_steps=3, gamma=0.5).learn(5)
    # The rewards are 1.125, 2.125, 3.125 and 4.125, and then 1.25 in the next episode.
    assert [(row[4], *row[7:]) for row in stored(model)] == [
        (1.125 + 2.125 / 2 + 3.125 / 4, 3, 0, 0.125),
        (2.125 + 3.125 / 2 + 4.125 / 4, 4, 1, 0.125),
        (3.125 + 4.125 / 2, 4, 1, 0.25),
        (4.125, 4, 1, 0.5),
        (1.25, 1, 0, 0.5),
    ]


@pytest.mark.parametrize(
    ("as_dict", "n_steps", "kind"),
    [(False, 1, ReplayBuffer), (True, 1, DictReplayBuffer), (False, 3, NStepReplayBuffer)],
)
def test_sample_gives_sb3s_fields_uniformly(as_dict, n_steps, kind):
    ours, theirs = (
        small(vector(*(Ledger(name, as_dict=as_dict) for name in range(2))), algo=algo, n_steps=n_steps).learn(10)
        for algo in (TD3X, TD3)
    )
    assert isinstance(ours.replay_buffer, kind)
    found, expected = ours.replay_buffer.sample(5000), theirs.replay_buffer.sample(5000)
    assert type(found) is type(expected)
    for mine, other in zip(found, expected, strict=True):
        mine, other = (mine["observation"], other["observation"]) if isinstance(other, dict) else (mine, other)
        assert (mine is None and other is None) or (mine.shape, mine.dtype) == (other.shape, other.dtype)
    counts = np.unique(found.actions, return_counts=True)[1]
    assert len(counts) == 10
    assert counts.min() > 400


def test_changed_gamma_and_horizon_reach_the_buffer():
    env = Ledger()
    model = small(env, n_steps=3).learn(12)
    model.gamma, model.n_steps = 0.5, 2
    model.train(1)
    assert_same_rows(stored(model), returns(env.served, 0.5, 2))


def test_time_limits_can_be_treated_as_terminations():
    model = small(Ledger(), replay_buffer_kwargs={"handle_timeout_termination": False}).learn(5)
    assert [row[-2] for row in stored(model)] == [0, 0, 0, 0, 1]


def test_float64_is_kept_only_for_those_who_read_it():
    def precise():
        return Spaces(spaces.Box(1e9, 1e9 + 1, (2,), np.float64))

    model = small(precise()).learn(3)
    assert model.replay_buffer.observations.dtype == np.float32
    model.set_env(VecNormalize(vector(precise())))
    observations = model.learn(3).replay_buffer.observations[:6, 0, 0]
    assert (observations > 1e9).tolist() == [False] * 3 + [True] * 3
    her = small(Ledger(as_dict=True, dtype=np.float64), replay_buffer_class=HerReplayBuffer)
    assert her.replay_buffer.observations["achieved_goal"].dtype == np.float64


def test_memory_saving_buffer_keeps_extra_observations_only_at_episode_ends():
    buffer = small(Ledger(length=10), optimize_memory_usage=True, buffer_size=40).learn(205).replay_buffer
    assert len(buffer.finals) == 4 + 1
    assert not hasattr(buffer, "next_observations")


@pytest.mark.parametrize("n", [1, 2])
def test_refused_step_leaves_the_buffer_unchanged(n):
    model = small(vector(*map(Ledger, range(n))), buffer_size=4).learn(6)
    before, good = stored(model), [np.ones((n, 3)), np.ones((n, 3)), np.ones((n, 1)), np.ones(n), np.ones(n), [{}] * n]
    for index in range(len(good)):
        with pytest.raises(ValueError):
            model.replay_buffer.add(*good[:index], np.ones(5), *good[index + 1 :])
    np.testing.assert_array_equal(stored(model), before)


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize(("as_dict", "size"), [(False, 400), (True, 400), (False, 16)])
def test_sb3s_pickle_opens_with_its_hidden_breaks(as_dict, size, n_envs):
    envs = [Ledger(name, length=50, as_dict=as_dict) for name in range(2)]
    theirs = small(vector(*envs), algo=TD3, buffer_size=size).learn(12).learn(10)
    ours = small(vector(*(Ledger(as_dict=as_dict) for _ in range(n_envs))), n_steps=3, buffer_size=10)
    ours.load_replay_buffer(buffer_file(theirs))
    assert_same_rows(stored(ours), [row for env in envs for row in returns(env.served[-size // 2 :], n_steps=3)])


def test_sb3s_memory_saving_pickle_opens_without_its_overwritten_row():
    env, options = Ledger(length=50), {"replay_buffer_kwargs": {"handle_timeout_termination": False}}
    theirs = small(env, algo=TD3, buffer_size=8, optimize_memory_usage=True, **options).learn(13)
    ours = small(Ledger())
    ours.load_replay_buffer(buffer_file(theirs))
    assert_same_rows(stored(ours), returns(env.served[-7:]))


def test_unfit_files_are_refused_and_the_buffer_is_kept():
    model = small(Ledger()).learn(5)
    with pytest.raises(ValueError, match=r"shape \(7,\)"):
        model.load_replay_buffer(buffer_file(small(Spaces(spaces.Box(0, 1, (7,))))))
    with pytest.raises(ValueError, match="list, not a replay buffer"):
        model.load_replay_buffer(io.BytesIO(pickle.dumps([])))
    with pytest.raises(ValueError, match="filled by 2 envs"):
        small(Ledger(), replay_buffer_class=ReplayBuffer).load_replay_buffer(
            buffer_file(small(vector(Ledger(), Ledger())))
        )
    assert len(stored(model)) == 5


def test_buffer_too_large_for_memory_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"buffer_size=1,000,000,000,000 needs 41,000\.0 GB"):
        small(buffer_size=10**12)


def test_buffer_larger_than_free_memory_gives_a_warning(monkeypatch):
    memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.warns(UserWarning, match="free now"):
        small()


@pytest.mark.parametrize("her", [False, True])
def test_loading_for_prediction_makes_no_buffer(tmp_path, her):
    env = Ledger(as_dict=True)
    small(env, replay_buffer_class=HerReplayBuffer if her else None).learn(12).save(tmp_path / "model")
    model = TD3X.load(tmp_path / "model", buffer_size=10**12)
    assert model.predict(env.look())[0].shape == (1,)
    assert model._state.store.existing is None
