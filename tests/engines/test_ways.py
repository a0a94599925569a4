"""Autograd, the kernels call by call, and a replay make the same updates, whatever the rule and the extractor."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_td3x import Rule
from sb3_td3x.engines.inner import actions_and_sums
from tests.support import Spaces, feed, same_weights, small

ROWS = 12


def trust_region(rule, batch):
    actions = rule.actor(batch.observations)
    held = actions.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(rule.critic.q1_forward(batch.observations, held).sum(), held)
    pull = (actions * slopes / slopes.square().mean().sqrt().clamp(min=1e-3)).mean()
    return (actions - rule.actor_target(batch.observations)).square().mean() - 0.1 * pull


def gradient_penalty(rule, batch):
    actions = batch.actions.clone().requires_grad_()
    (slopes,) = torch.autograd.grad(rule.critic(batch.observations, actions)[0].sum(), actions, create_graph=True)
    return slopes.square().mean()


def conservative(rule, batch):
    tried = [rule.critic(batch.observations, 2 * rule.rand_like(batch.actions) - 1)[-1] for _ in range(3)]
    return torch.stack(tried).logsumexp(0).mean()


def branch(rule, batch):
    return rule.actor(batch.observations).mean() * (1 if batch.rewards.mean() > 0 else -1)


def values(rule, batch):
    return torch.cat(rule.critic(batch.observations, rule.actor(batch.observations)), dim=1)


REPLAYABLE = {  # Terms that either loss may have.
    "smooth": lambda rule, b: (rule.actor(b.next_observations) - rule.actor(b.observations)).square().mean(),
    "saturation": lambda rule, b: (
        torch.relu(actions_and_sums(rule.actor, b.observations)[1].abs() - 0.1).square().mean()
    ),
    "trust region": trust_region,
    "conservative": conservative,
    "all critics": lambda rule, b: -values(rule, b).amin(1).mean(),
    "cross-entropy": lambda rule, b: -(values(rule, b).log_softmax(1)[:, 0] * b.rewards[:, 0].sigmoid()).mean(),
    "choice": lambda rule, b: torch.where(b.rewards > 0, values(rule, b), 0).mean(),
    "through a target": lambda rule, b: rule.critic_target(b.observations, rule.actor(b.observations))[0].mean(),
    "some rows": lambda rule, b: rule.critic.q1_forward(b.observations[:5], rule.actor(b.observations[2:7])).mean(),
    "weights": lambda rule, _: rule.actor.mu[0].weight.square().sum() + rule.critic.qf0[0].bias.square().sum(),
}
CALLED = {  # With the reason.
    "branch": (branch, "reads a tensor's value"),
    "median": (lambda rule, b: values(rule, b).median(), "lack"),
    "torch's noise": (lambda rule, b: (values(rule, b) * torch.rand(ROWS, 1)).mean(), "generator"),
    "second derivative": (gradient_penalty, "lack"),
}
TERMS = REPLAYABLE | {name: term for name, (term, _) in CALLED.items()}


def make_rule(critic_terms, actor_terms, claims):
    class Generated(Rule):
        replayable = claims
        weight: float = 0.3

        def td_target(self, batch):
            outputs = self.critic_target(
                batch.next_observations, self.smooth(self.actor_target(batch.next_observations))
            )
            return batch.rewards + batch.discounts * (1 - batch.dones) * torch.stack(outputs).amin(0)

        def critic_loss(self, batch, targets):
            errors = sum((one - targets).square().mean() for one in self.critic(batch.observations, batch.actions))
            return errors + sum(self.weight * TERMS[name](self, batch) for name in critic_terms)

        def actor_loss(self, batch):
            self.log("terms", terms := sum(self.weight * TERMS[name](self, batch) for name in actor_terms))
            return super().actor_loss(batch) + terms

    return Generated


def widen(model, outputs):
    for network in (*model.critic.q_networks, *model.critic_target.q_networks):
        network[-1] = nn.Linear(network[-1].in_features, outputs)
    model.critic.optimizer = torch.optim.Adam(model.critic.parameters(), eps=0.01)


def trained(rule, engine="auto", outputs=1, space=None, updates=6, **policy_kwargs):
    """With a large eps, Adam does not magnify the rounding in small gradients."""
    env = Spaces(space or spaces.Box(-1, 1, (4,)))
    policy_kwargs |= {"optimizer_kwargs": {"eps": 0.01}}
    model = small(env, rule=rule, engine=engine, learning_rate=0.01, tau=0.2, policy_kwargs=policy_kwargs)
    widen(model, outputs)
    feed(model, ROWS)
    for _ in range(2):
        model.train(updates // 2, ROWS)
    return model


def assert_alike(model, reference):
    torch.testing.assert_close(model.policy.state_dict(), reference.policy.state_dict(), rtol=1e-4, atol=2e-5)
    assert model.logger.name_to_value == pytest.approx(reference.logger.name_to_value, rel=1e-3, abs=1e-5)


def three_ways(critic_terms, actor_terms, **options):
    """The model whose rule claims to be replayable, once it has been held to the other two."""
    reference = trained(make_rule(critic_terms, actor_terms, True), "autograd", **options)
    called, claimed = (trained(make_rule(critic_terms, actor_terms, claims), **options) for claims in (False, True))
    assert "replayable = True" in called.engine_reason
    for model in (called, claimed):
        assert model.engine_name == "compiled"
        assert_alike(model, reference)
    return claimed


terms = st.lists(st.sampled_from([*REPLAYABLE, *TERMS]), max_size=3)


@settings(max_examples=40)
@given(
    critic_terms=terms,
    actor_terms=terms,
    outputs=st.sampled_from([1, 1, 3, 25]),
    n_critics=st.integers(1, 3),
    net_arch=st.lists(st.integers(3, 40), min_size=1, max_size=3),
    activation_fn=st.sampled_from([nn.ReLU, nn.Tanh, nn.ELU]),
    critic_layer_norm=st.sampled_from([False, True, "first"]),
)
def test_three_ways_agree_on_generated_rules(memory, critic_terms, actor_terms, **options):
    reason = three_ways(critic_terms, actor_terms, **options).engine_reason
    assert reason.endswith("is replayed") == CALLED.keys().isdisjoint(critic_terms + actor_terms), reason


@pytest.mark.parametrize("name", TERMS)
def test_term_is_replayed_or_the_reason_is_given(name):
    assert (CALLED[name][1] if name in CALLED else "is replayed") in three_ways([name], [name]).engine_reason


def test_replay_runs_none_of_the_rules_python_and_a_subclass_does_not_inherit_the_claim():
    calls = []

    class Counting(Rule):
        replayable = True

        def td_target(self, batch):
            calls.append(type(self).__name__)
            return super().td_target(batch)

    for rule in (Counting, type("Child", (Counting,), {})):
        trained(rule, updates=10)
    assert calls == ["Counting"] * 2 + ["Child"] * 10  # It is recorded with the actor's step, and without.


def test_replay_sees_edits_to_settings_and_to_tensors_that_it_reads():
    def run(engine):
        scale = torch.tensor(1.0)

        class Scaled(make_rule([], ["smooth"], True)):
            replayable = True

            def td_target(self, batch):
                return scale * super().td_target(batch)

        model = trained(Scaled, engine)
        model.rule_kwargs = {"weight": 5.0}
        for edit in (lambda: scale.mul_(3), scale.share_memory_, scale.neg_, lambda: scale.set_(torch.tensor(9.0))):
            edit()
            model.train(2, ROWS)
        return model

    assert_alike(model := run("auto"), run("autograd"))
    assert "is replayed" in model.engine_reason


def test_rules_own_error_is_raised():
    class Faulty(Rule):
        replayable = True

        def actor_loss(self, batch):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        trained(Faulty)


class Extractor(BaseFeaturesExtractor):
    """It has state, draws and a parameter that is used only at times, which no recording could hold."""

    def __init__(self, space, in_place=False, width=6):
        super().__init__(space, 6)
        self.layers = nn.Sequential(nn.Linear(4, width, bias=False), nn.BatchNorm1d(width), nn.ELU(), nn.Dropout(0.2))
        self.rare, self.calls, self.in_place = nn.Parameter(torch.ones(width)), 0, in_place

    def forward(self, observations):
        self.calls += 1
        if isinstance(observations, dict):
            observations = torch.cat([observations["a"].flatten(1), observations["b"]], dim=1)
        if self.in_place:
            observations[:, 0] *= 0.9
        features = self.layers(observations.clone())
        return features * self.rare if self.calls % 3 == 0 else features


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"share_features_extractor": True},
        {"normalize_observations": True},
        {"features_extractor_kwargs": {"in_place": True}},
        {"space": spaces.Dict(a=spaces.Box(-1, 1, (1, 3)), b=spaces.Box(-1, 1, (1,)))},
    ],
)
@pytest.mark.parametrize("terms", [[], ["smooth", "all critics"]])
def test_replay_calls_an_extractor_as_torch_would(memory, terms, options):
    model = three_ways(terms, terms, features_extractor_class=Extractor, **options)
    assert "Extractor" in model.engine_reason
    assert "is replayed" in model.engine_reason
    probe = model.observation_space.sample()
    np.testing.assert_allclose(model.predict(probe)[0], model.policy.predict(probe)[0], atol=1e-6, strict=True)


def extractors_weights(rule, batch):
    return rule.actor(batch.observations).mean() + rule.actor.features_extractor.rare.square().sum()


def extractors_gradient(rule, batch):
    weight = rule.actor.features_extractor.layers[0].weight
    (slopes,) = torch.autograd.grad(rule.actor(batch.observations).sum(), weight)
    return rule.actor(batch.observations).mean() * slopes.abs().mean()


def saliency(rule, batch):
    seen = batch.observations.clone().requires_grad_()
    return rule.actor(batch.observations).mean() * torch.autograd.grad(rule.actor(seen)[0].sum(), seen)[0].abs().sum()


@pytest.mark.parametrize("term", [extractors_weights, extractors_gradient, saliency])
def test_rule_that_reaches_into_an_extractor_runs_call_by_call(monkeypatch, term):
    monkeypatch.setitem(TERMS, "term", term)
    reason = three_ways([], ["term"], features_extractor_class=Extractor).engine_reason
    assert "extractor" in reason.split("call by call")[1]


def test_extractor_with_the_wrong_width_is_an_error():
    with pytest.raises(RuntimeError, match="features_dim"):
        trained(Rule, features_extractor_class=Extractor, features_extractor_kwargs={"width": 1})


@pytest.mark.parametrize("claims", [True, False])
def test_rule_gives_the_same_bits_on_any_number_of_threads(memory, claims):
    rule = make_rule(["conservative"], ["smooth", "trust region"], claims)
    alone = trained(rule, net_arch=[40, 35])
    torch.set_num_threads(3)
    assert same_weights(trained(rule, net_arch=[40, 35]), alone)
