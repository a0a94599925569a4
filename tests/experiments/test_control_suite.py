import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from examples.control_suite import Control, suite

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def test_it_is_a_seeded_gymnasium_env():
    check_env(Control("finger-turn_hard"), skip_render_check=True)


def test_an_episode_is_the_suites_own_with_each_action_twice():
    env, original = Control("cartpole-balance"), suite.load("cartpole", "balance")
    env.reset(seed=0)
    original.task.random.seed(np.random.default_rng(0).integers(2**32))
    original.reset()
    actions = np.random.default_rng(1).uniform(-1, 1, (500, 1))
    _, rewards, terminations, truncations, _ = zip(*map(env.step, actions, strict=True), strict=True)
    assert sum(rewards) == pytest.approx(sum(original.step(action).reward for action in actions.repeat(2, axis=0)))
    assert (any(terminations), np.flatnonzero(truncations).tolist()) == (False, [499])
