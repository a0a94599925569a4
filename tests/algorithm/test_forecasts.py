"""The critics' second task: forecasting how the observation will change."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.logger import Logger
from torch.nn import functional

from sb3_td3x import TD3X
from sb3_td3x.algorithm import losses
from sb3_td3x.observations.parts import parts
from tests.support import Ledger, Spaces, feed, observation_spaces, same_weights, small

FORECASTS = {"critic_forecasts": True}


def flat(observations):
    return torch.cat([part.flatten(1) for part in parts(observations).values()], 1)


@given(
    space=observation_spaces,
    size=st.integers(1, 70),
    net_arch=st.lists(st.integers(1, 40), max_size=2),
    gain=st.sampled_from([1, 3]),
)
def test_gradient_is_that_of_the_values_loss_plus_the_forecasts(engine, space, size, net_arch, gain):
    options = {"gamma": 0, "learning_rate": 0, "policy_delay": 1, "engine": engine}
    model = small(Spaces(space), policy_kwargs=FORECASTS | {"net_arch": net_arch, "critic_gain": gain}, **options)
    model.set_logger(Logger(None, []))
    feed(model, size)
    batch = model.replay_buffer.sample(size)
    changes = flat(batch.next_observations) - flat(batch.observations)
    changes /= changes.square().mean(0).sqrt()
    loss = 0
    for network in model.critic.q_networks:
        outputs = network(torch.cat([flat(batch.observations), batch.actions], 1))
        loss += functional.mse_loss(gain * outputs[:, :1], batch.rewards)
        loss += losses.FORECAST_WEIGHT * changes.shape[1] ** 0.5 * functional.huber_loss(outputs[:, 1:], changes)
    expected = torch.autograd.grad(loss, list(model.critic.parameters()))
    value = (
        gain * model.critic.qf0(torch.cat([flat(batch.observations), model.actor(batch.observations)], 1))[:, 0].mean()
    )
    expected += torch.autograd.grad(-value, list(model.actor.parameters()))

    feed(model, size)  # The same batch again.
    model.train(1, size)
    found = [
        10 * net.optimizer.state[one]["exp_avg"] for net in (model.critic, model.actor) for one in net.parameters()
    ]
    torch.testing.assert_close(found, list(expected), rtol=1e-4, atol=1e-5)
    assert model.logger.name_to_value["train/critic_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_changes_worked_by_hand():
    """Bytes that fall do not wrap around, and a value that stands still is no division by zero."""
    before, after = (torch.tensor(rows, dtype=torch.uint8) for rows in ([[9, 5], [9, 5]], [[8, 5], [16, 5]]))
    np.testing.assert_allclose(losses.changes(before, after, [(None, slice(0, 2))]), [[-0.2, 0], [1.4, 0]], rtol=1e-6)


def test_critics_learn_that_only_the_clock_moves(engine):
    model = small(Ledger(), engine=engine, learning_rate=0.01, policy_kwargs=FORECASTS).learn(300)
    outputs = model.critic.qf1(torch.tensor([[0.0, 30, 2, 0]]))
    assert outputs[0, 1:].tolist() == pytest.approx([0, 0, 1], abs=0.3)


@pytest.mark.parametrize("as_dict", [False, True])
def test_only_the_newest_observation_of_a_window_is_forecast(as_dict):
    model = small(Ledger(as_dict=as_dict), history=3, policy_kwargs=FORECASTS).learn(14)
    batch = model.replay_buffer.sample(9)  # At an episode's start, the older observations stand still.
    changes = losses.changes(batch.observations, batch.next_observations, model.policy.forecast_columns)
    assert changes.tolist() == [[0, 0, 1] * (3 if as_dict else 1)] * 9
    assert model.critic.qf0[-1].out_features == 1 + changes.shape[1]
    assert model.engine_reason.endswith("is replayed")


def test_images_and_discrete_parts_are_not_forecast():
    image, choice = spaces.Box(0, 255, (1, 36, 36), np.uint8), spaces.Discrete(4)
    mixed = spaces.Dict({"camera": image, "gear": choice, "joints": spaces.Box(-1, 1, (2, 3))})
    assert small(Spaces(mixed), policy_kwargs=FORECASTS).learn(12).critic.qf0[-1].out_features == 1 + 6
    assert same_weights(*(small(Spaces(choice), policy_kwargs=options).learn(14) for options in (FORECASTS, {})))


def test_saved_critics_give_one_value_each(tmp_path):
    model = small(policy_kwargs=FORECASTS | {"critic_gain": 3}).learn(14)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    inputs = torch.ones(5, 3), torch.ones(5, 1)
    assert [values.shape for values in model.critic(*inputs)] == [(5, 1), (5, 1)]
    for loaded in (TD3X.load(tmp_path / "model"), type(model.policy).load(tmp_path / "policy")):
        torch.testing.assert_close(loaded.critic(*inputs), model.critic(*inputs))
