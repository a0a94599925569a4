import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import nn

from sb3_td3x import Rule
from tests.algorithm.support import first_gradients
from tests.support import (
    NETWORKS,
    Ledger,
    Spaces,
    assert_train_alike,
    observation_spaces,
    same_weights,
    set_layer,
    small,
    twins,
    weights,
)

widths = st.lists(st.integers(1, 150), max_size=3)
problems = st.fixed_dictionaries(
    {
        "observations": observation_spaces,
        "n_actions": st.integers(1, 19),
        "size": st.integers(1, 140),
        "policy_kwargs": st.fixed_dictionaries(
            {
                "net_arch": st.fixed_dictionaries({"pi": widths, "qf": widths}),
                "activation_fn": st.sampled_from([nn.ReLU, nn.Tanh, nn.ELU]),
                "n_critics": st.integers(1, 3),
            }
        ),
    }
)


def make_twins(engine, observations, n_actions, size, **settings):
    return twins(Spaces(observations, spaces.Box(-1, 1, (n_actions,))), size, engine, **settings)


@given(problem=problems)
def test_gradients_match_sb3(engine, problem):
    ours, theirs = make_twins(engine, **problem, policy_delay=1, learning_rate=0.0)
    for model in (ours, theirs):
        model.train(1, problem["size"])
    for name in ("actor", "critic"):
        # After one step, Adam's first average is a tenth of the gradient.
        found, expected = (
            [net.optimizer.state[parameter]["exp_avg"] for parameter in net.parameters()]
            for net in (getattr(ours, name), getattr(theirs, name))
        )
        scale = max(gradient.abs().max() for gradient in expected)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=float(1e-5 * scale))
    for key in ("train/critic_loss", "train/actor_loss"):
        assert ours.logger.name_to_value[key] == pytest.approx(theirs.logger.name_to_value[key], rel=1e-4, abs=1e-6)


@given(problem=problems, delay=st.integers(1, 3))
def test_all_four_networks_follow_sb3(engine, problem, delay):
    ours, theirs = make_twins(engine, **problem, policy_delay=delay, tau=0.1, gamma=0.9)
    assert_train_alike(ours, theirs, updates=6, size=problem["size"])
    assert ours.engine_name == engine


def linear_model(engine, env=None, **settings):
    """Target actor: 0.6. Target critics: 10 + 4a and 13 - 4a + the step count."""
    model = small(env or Ledger(), engine=engine, policy_kwargs={"net_arch": []}, **settings)
    set_layer(model.actor_target.mu, [0.0, 0, 0], float(np.arctanh(0.6)))
    set_layer(model.critic_target.qf0, [0.0, 0, 0, 4], 10.0)
    set_layer(model.critic_target.qf1, [0.0, 0, 1, -4], 13.0)
    return model


def test_target_is_the_minimum_at_the_smoothed_action(engine):
    found = []

    class Given(Rule):
        def randn_like(self, like):
            return torch.tensor([[1.0], [-9], [9], [0]])

        def critic_loss(self, batch, targets):
            found.append(targets)
            return super().critic_loss(batch, targets)

    model, zeros = linear_model(engine, rule=Given, gamma=0.5), torch.zeros(4, 3)
    dones, rewards = torch.tensor([[0.0, 0, 0, 1], [1, 2, 3, 4]])[:, :, None]
    model.replay_buffer.sample = lambda *_, **__: ReplayBufferSamples(zeros, zeros[:, :1], zeros, dones, rewards)
    model.train(1, 4)
    # Actions: 0.6 + 0.2; 0.6 - 0.5, the noise clipped; 1, the action clipped. Values: min(13.2, 9.8), min(10.4, 12.6),
    # min(14, 9). The last row has terminated.
    np.testing.assert_allclose(found[0][:, 0], [1 + 4.9, 2 + 5.2, 3 + 4.5, 4], rtol=1e-6)


@pytest.mark.parametrize(("terminates", "target"), [(False, 1.125 + 0.5 * 11.6), (True, 1.125)])
def test_time_limit_is_bootstrapped_and_termination_is_not(engine, terminates, target):
    env = Ledger(length=1, terminates=terminates)
    model = linear_model(engine, env, gamma=0.5, target_policy_noise=0).learn(1)
    for network in model.critic.q_networks:
        set_layer(network, [0.0, 0, 0, 0], 0.0)
    model.train(1, 4)
    # The final observation has step count 1, so its value is min(12.4, 11.6). The reset one's would be 10.6.
    assert model.logger.name_to_value["train/critic_loss"] == pytest.approx(2 * target**2)


def test_actor_and_targets_wait_for_the_delay(engine):
    model = linear_model(engine, policy_delay=3, tau=0.25, learning_rate=0.01).learn(5)
    moved = []
    for _ in range(6):
        before = {name: weights(getattr(model, name)) for name in NETWORKS}
        model.train(1, 4)
        moved.append([name for name in NETWORKS if not torch.equal(weights(getattr(model, name)), before[name])])
    assert moved == [["critic"], ["critic"], list(NETWORKS)] * 2
    for name in ("actor", "critic"):
        expected = 0.75 * before[f"{name}_target"] + 0.25 * weights(getattr(model, name))
        torch.testing.assert_close(weights(getattr(model, f"{name}_target")), expected)


class Normed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 5)
        self.layers = nn.Sequential(nn.Linear(3, 5, bias=False), nn.BatchNorm1d(5), nn.ELU())

    def forward(self, observations):
        return self.layers(observations)


def test_batch_norm_extractor_follows_sb3():
    ours, theirs = twins(Ledger(), policy_kwargs={"features_extractor_class": Normed})
    assert_train_alike(ours, theirs, updates=4)
    for key, expected in theirs.policy.state_dict().items():
        if "running" in key:
            torch.testing.assert_close(ours.policy.state_dict()[key], expected)


def test_shared_extractor_is_trained_by_the_actor_and_its_target_moves_once():
    shared = {"features_extractor_class": Normed, "share_features_extractor": True}
    model = small(Ledger(), policy_kwargs=shared, tau=0.25).learn(10)
    extractor, target = model.critic.features_extractor, model.critic_target.features_extractor
    start = weights(extractor)
    model.train(1, 8)
    assert torch.equal(weights(extractor), start)
    model.train(1, 8)
    assert not torch.equal(weights(extractor), start)
    torch.testing.assert_close(weights(target) - start, 0.25 * (weights(extractor) - start), rtol=1e-2, atol=1e-7)


@given(n_actions=st.integers(1, 19), size=st.integers(1, 70), net_arch=widths)
def test_saturation_penalty_reaches_the_weights_past_a_saturated_tanh(engine, n_actions, size, net_arch):
    settings = {"policy_delay": 1, "learning_rate": 0.0, "policy_kwargs": {"net_arch": net_arch}}
    ours, theirs = make_twins(engine, spaces.Box(-5, 5, (4,)), n_actions, size, **settings)
    for model in (ours, theirs):
        model.actor.mu[-2].bias.data[0] = 30
    ours.saturation_penalty, ours.saturation_limit = 0.3, math.inf
    ours.train(1, size)
    observations = theirs.replay_buffer.sample(size).observations
    sums = theirs.actor.mu[:-1](observations)
    loss = 0.3 * sums.square().mean() - theirs.critic.q1_forward(observations, sums.tanh()).mean()
    expected = torch.autograd.grad(loss, list(theirs.actor.parameters()))
    torch.testing.assert_close(first_gradients(ours.actor), list(expected), rtol=1e-4, atol=1e-5)
    assert ours.logger.name_to_value["train/actor_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert ours.engine_name == engine


def test_saturation_limit_changes_nothing_until_it_is_passed(engine):
    assert same_weights(*(small(engine=engine, saturation_limit=limit).learn(40) for limit in (4, math.inf)))


@pytest.mark.parametrize(("settings", "recovers"), [({}, True), ({"saturation_limit": math.inf}, False)])
def test_saturated_actor_comes_back_by_default(engine, settings, recovers):
    model = small(engine=engine, learning_rate=0.05, **settings).learn(10)
    model.actor.mu[-2].bias.data.fill_(15)
    model.train(60, 8)
    assert (model.actor.mu[:-1](model.replay_buffer.sample(9).observations).max() < 5) == recovers


def test_saturation_limit_leaves_an_actor_without_tanh_alone():
    models = [small(saturation_limit=limit) for limit in (0, math.inf)]
    for model in models:
        model.actor.mu[-1] = nn.Softsign()
    assert same_weights(*(model.learn(20) for model in models))


@pytest.mark.parametrize("n_steps", [1, 2])
def test_smoothness_prices_the_change_over_one_step(engine, n_steps):
    """On a Ledger, the step count rises by one in each step, and this actor's sums by 0.01."""
    options = {"n_steps": n_steps, "policy_delay": 1, "learning_rate": 0.0}
    model = linear_model(engine, action_smoothness=1e4, **options).learn(10)
    set_layer(model.actor.mu, [0.0, 0, 0.01], 0.0)
    set_layer(model.critic.qf0, [0.0, 0, 0, 0], 0.0)
    model.train(1, 16)
    assert model.logger.name_to_value["train/action_change"] == pytest.approx(0.01, rel=3e-3)
    assert model.logger.name_to_value["train/actor_loss"] == pytest.approx(1, rel=6e-3)
    assert first_gradients(model.actor)[0][0, 2] == pytest.approx(200, rel=2e-2)
    assert engine == "autograd" or model.engine_reason.endswith("is replayed")
