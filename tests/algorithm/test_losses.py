"""Each loss against values worked out by hand, or against what its paper says of it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sb3_td3x.algorithm import losses

ERRORS = torch.tensor([[0.5, 0], [-32, 2]])


def test_losses_worked_by_hand():
    assert losses.squared_error(ERRORS) == (0.25 + 1024 + 4) / 2
    assert losses.lap(ERRORS) == (0.125 + 31.5 + 1.5) / 2
    assert losses.pal(ERRORS).item() == pytest.approx(0.125 / 5 + (31.5 + 1.5) * 4 / 5)
    assert losses.priorities(torch.tensor([[0.2, 0], [-32, 5], [1e9, 0]])).tolist() == pytest.approx([1, 4, 100])


def test_pal_has_the_gradient_of_lap_under_its_own_draws():
    errors = ERRORS.clone().requires_grad_()
    drawn = errors[[0, 1, 1, 1, 1]]  # The priorities are 1 and 4.
    torch.testing.assert_close(*(torch.autograd.grad(loss, errors) for loss in (losses.pal(errors), losses.lap(drawn))))


@given(seed=st.integers(0, 99), n_actions=st.integers(1, 4), unit=st.sampled_from([1e-6, 1, 1e6]))
def test_anchored_loss_is_least_one_radius_uphill_in_any_units(seed, n_actions, unit):
    anchors, slopes = torch.from_numpy(np.random.default_rng(seed).normal(size=(2, 7, n_actions)))
    best = (anchors + 0.05 * slopes / slopes.square().mean().sqrt()).requires_grad_()
    (gradient,) = torch.autograd.grad(losses.within_radius(best, anchors, unit * slopes, torch.tensor(0.05), 0), best)
    assert gradient.abs().max() < 1e-8


def test_penalty_keeps_its_weight_beside_the_values_within_a_radius():
    """This penalty cancels the value ``sum(slopes * actions)`` exactly, so the actions stay at their anchors."""
    slopes, actions = torch.tensor([[3.0, -1], [2, 5]]), torch.ones(2, 2, requires_grad=True)
    loss = losses.within_radius(actions, torch.ones(2, 2), slopes, torch.tensor(0.1), (slopes * actions).sum(1).mean())
    assert torch.autograd.grad(loss, actions)[0].abs().max() < 1e-7


def test_radius_follows_each_actions_noise_and_ignores_rare_misses():
    noise = torch.from_numpy(np.random.default_rng(0).normal(size=(4000, 3))) * torch.tensor([0.01, 0.3, 0])
    noise[::20, 2] = 2
    assert losses.explored_radius(torch.zeros(4000, 3), noise).tolist() == pytest.approx([0, 0.165, 0], abs=0.01)
