"""Learning from a log, and then online, without straying from what the critics can judge."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from sb3_td3x import TD3X, preset
from sb3_td3x.algorithm import trust
from tests.support import same_weights, small, weights

POINTS = np.float32(np.linspace(-1, 1, 41))[:, None]


class Aim(gym.Env):
    """Episodes of one step, in which the best action is 0.8."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32(self.np_random.uniform(-1, 1, 1)), {}

    def step(self, action):
        return np.zeros(1, np.float32), -abs(float(action[0]) - 0.8), True, False, {}


def cloned(noise, updates=1500, **settings):
    """After learning from a log of the controller ``0.2 * observation``."""
    rng = np.random.default_rng(0)
    seen = rng.uniform(-1, 1, (300, 1))
    actions, ends = (0.2 * seen + rng.normal(0, noise, seen.shape)).clip(-1, 1), np.ones(300, bool)
    settings = {"buffer_size": 5000, "batch_size": 64, "learning_rate": 0.01} | settings
    model = small(Aim(), policy_kwargs={"normalize_observations": True, "activation_fn": nn.ELU}, **settings)
    model.add_transitions(seen, actions, -abs(actions[:, 0] - 0.8), 0 * seen, ends, ~ends)
    return model.learn_offline(updates)


def departure(model):
    return model.predict(POINTS)[0] - 0.2 * POINTS


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(trust, "HELD_UPDATES", 20)


def test_log_without_exploration_is_cloned():
    assert abs(departure(cloned(noise=0))).max() < 0.02


def test_noisy_log_is_improved_on_as_far_as_it_explores():
    assert 0.1 < departure(cloned(noise=0.3)).mean() < 0.3


def test_online_the_actor_is_held_and_then_keeps_near_a_slow_anchor(monkeypatch):
    monkeypatch.setattr(trust, "HELD_UPDATES", 300)
    model = cloned(noise=0)
    clone = model.predict(POINTS)[0]
    np.testing.assert_array_equal(model.learn(300).predict(POINTS)[0], clone)
    moved = model.learn(1000).predict(POINTS)[0] - clone
    assert moved.mean() == pytest.approx(0.05 * (1 + 1000 / trust.ANCHOR_UPDATES), abs=0.02)
    assert model.engine_reason.endswith("is replayed")
    model.trust_radius = math.inf
    assert (model.learn(300).predict(POINTS)[0] - clone).mean() > 0.3


@pytest.mark.usefixtures("brief")
def test_engines_agree():
    models = [cloned(0.3, 20, engine=engine, learning_rate=1e-3).learn(40) for engine in ("compiled", "autograd")]
    torch.testing.assert_close(*(weights(model.policy) for model in models), rtol=0, atol=3e-4)


@pytest.mark.usefixtures("brief")
@pytest.mark.parametrize("steps", [10, 30])
def test_resuming_keeps_the_region(steps, tmp_path):
    model = cloned(0.3, 20).learn(steps)
    model.save_checkpoint(tmp_path / "run")
    resumed = TD3X.load_checkpoint(tmp_path / "run", Aim()).learn(20, reset_num_timesteps=False)
    assert same_weights(resumed, model.learn(20, reset_num_timesteps=False))


@pytest.mark.usefixtures("brief")
@pytest.mark.parametrize("name", ["strong", "from_logs"])
def test_policy_from_a_simulator_is_held_while_the_critics_meet_the_plant(name, tmp_path):
    brief = {"learning_starts": 10, "batch_size": 8, "buffer_size": 99}
    simulated = TD3X("MlpPolicy", Aim(), history=2, seed=0, **preset(name) | brief).learn(40)
    simulated.save(tmp_path / "model")
    model = TD3X.load(tmp_path / "model", Aim(), **preset("from_logs") | brief).learn(28)
    assert not torch.equal(weights(model.critic), weights(simulated.critic))
    np.testing.assert_array_equal(model.predict(POINTS)[0], simulated.predict(POINTS)[0])
    assert not torch.equal(weights(model.learn(9).actor), weights(simulated.actor))


@pytest.mark.parametrize("radius", [0.05, None])
def test_in_a_region_the_actors_history_has_no_noise_but_the_buffer_has(radius):
    model = small(history=2, trust_radius=radius, exploration_noise=0.3, learning_starts=0, gradient_steps=0).learn(30)
    buffer, state, intended = model.replay_buffer, None, []
    for observation in buffer.observations[:30]:
        action, state = model.predict(observation, state)
        intended.append(model.policy.scale_action(action))
    remembered, taken = model._state.collector.recent[0, -1], buffer.actions[29].item()
    assert abs(taken - intended[-1].item()) > 0.01
    assert remembered == pytest.approx(taken if radius is None else intended[-1].item(), abs=1e-6)
