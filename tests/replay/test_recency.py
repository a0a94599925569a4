import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer

from tests.support import Ledger, same_weights, small, vector

DRAWS = 40_000


@given(n_envs=st.integers(1, 3), steps=st.integers(1, 20), bias=st.floats(0.1, 4))
def test_chance_of_a_row_falls_with_its_age_in_a_ring_that_may_have_wrapped(n_envs, steps, bias):
    envs = vector(*(Ledger(name, length=99) for name in range(n_envs)))
    buffer = small(envs, buffer_size=8 * n_envs, learning_starts=99).learn(steps * n_envs).replay_buffer
    names, _, times = buffer.gather(buffer.draw(DRAWS, np.random.default_rng(0), bias)).observations.T.astype(int)
    chances = np.diff(np.linspace(0, 1, min(steps, 8) + 1) ** (1 / (1 + bias)))
    for name in range(n_envs):
        ages = steps - 1 - times[names == name]
        np.testing.assert_allclose(np.bincount(ages) / DRAWS, chances / n_envs, atol=0.01)


def test_priorities_multiply_those_chances():
    buffer = small(Ledger()).learn(4).replay_buffer
    buffer.prioritize(np.arange(4), np.array([8.0, 4, 2, 1]))
    expected = np.diff(np.sqrt([0, 1, 2, 3, 4]))[::-1] * [8, 4, 2, 1]
    found = np.bincount(buffer.draw_by_priority(DRAWS, np.random.default_rng(0), 1)) / DRAWS
    np.testing.assert_allclose(found, expected / expected.sum(), atol=0.01)


@pytest.mark.parametrize("kind", [None, "lap"])
def test_bias_applies_online_and_not_to_a_log(kind):
    even, biased = (small(recency_bias=bias, prioritized_replay=kind).learn(10).learn_offline(5) for bias in (0, 2))
    assert same_weights(even, biased)
    assert not same_weights(*(model.learn(5, reset_num_timesteps=False) for model in (even, biased)))


def test_other_buffers_say_that_they_ignore_it():
    with pytest.warns(UserWarning, match="recency_bias=2.* is ignored"):
        small(recency_bias=2, replay_buffer_class=ReplayBuffer)
