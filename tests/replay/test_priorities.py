import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer

from tests.support import Ledger, assert_train_alike, set_layer, small, vector


def shares(buffer, draws=40_000):
    indices = buffer.draw_by_priority(draws, np.random.default_rng(0))
    assert len(indices) == draws
    return np.bincount(indices, minlength=buffer.size() * buffer.n_envs) / draws


@given(priorities=st.lists(st.floats(1, 30), min_size=5, max_size=5))
def test_draws_follow_the_priorities_and_new_rows_have_the_highest(priorities):
    buffer = small(vector(Ledger(0), Ledger(1))).learn(6).replay_buffer
    buffer.prioritize(np.arange(5), np.array(priorities))
    expected = np.array([*priorities, max(priorities)])
    np.testing.assert_allclose(shares(buffer), expected / expected.sum(), atol=0.01)


def test_overwritten_row_loses_its_old_priority():
    model = small(Ledger(), buffer_size=3).learn(3)
    model.replay_buffer.prioritize(np.arange(3), np.array([1.0, 2, 4]))
    np.testing.assert_allclose(shares(model.learn(1).replay_buffer), [0.4, 0.2, 0.4], atol=0.01)


def test_update_sets_the_priorities_from_its_errors(engine):
    settings = {"prioritized_replay": "lap", "gamma": 0, "learning_rate": 0, "policy_kwargs": {"net_arch": []}}
    model = small(Ledger(), engine=engine, **settings).learn(3)
    set_layer(model.critic.qf0, [0.0, 0, 0, 0], 2.0)
    set_layer(model.critic.qf1, [0.0, 0, -14.5, 0], 0.125)
    model.train(1, 64)
    # The rewards are 1.125, 2.125 and 3.125, so the second critic's errors are the larger: 1, 16.5 and 32.
    assert model.replay_buffer.priorities[:3, 0].tolist() == pytest.approx([1, 16.5**0.4, 4])


@pytest.mark.parametrize("kind", ["lap", "pal"])
def test_both_engines_train_alike(kind):
    models = [small(prioritized_replay=kind, engine=name).learn(10) for name in ("compiled", "autograd")]
    assert_train_alike(*models, updates=4)


@pytest.mark.parametrize("n_envs", [1, 2])
def test_priorities_stay_with_their_transitions_in_a_loaded_buffer(n_envs):
    old, new, file = small(Ledger(), buffer_size=4).learn(6), small(vector(*map(Ledger, range(n_envs)))), io.BytesIO()
    old.replay_buffer.prioritize(np.arange(4), old.replay_buffer.rewards.ravel() + 1)
    old.save_replay_buffer(file)
    new.load_replay_buffer(io.BytesIO(file.getvalue()))
    expected = new.replay_buffer.rewards.ravel()[:4] + 1
    np.testing.assert_allclose(shares(new.replay_buffer), expected / expected.sum(), atol=0.01)


def test_divergence_is_reported_and_does_not_hang_the_draws():
    model = small(prioritized_replay="lap").learn(12)
    model.critic.qf0[0].bias.data.fill_(np.nan)
    with pytest.raises(ValueError, match="diverged"):
        model.train(50, 64)


def test_other_buffers_are_pointed_to_pal():
    with pytest.raises(ValueError, match="'pal'"):
        small(prioritized_replay="lap", replay_buffer_class=ReplayBuffer)
    assert small(prioritized_replay="pal", replay_buffer_class=ReplayBuffer).learn(12)._n_updates == 2
