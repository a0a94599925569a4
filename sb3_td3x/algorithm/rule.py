"""TD3's losses: Algorithm 1 of Fujimoto, van Hoof and Meger (2018), in plain torch. ``update`` applies them in turn."""

import torch
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor

from sb3_td3x.algorithm import losses
from sb3_td3x.algorithm.context import BaseRule, Observations
from sb3_td3x.engines.inner import actions_and_sums, values_and_forecasts


class Rule(BaseRule):
    """What TD3 descends. To change the algorithm, override any of the first three methods, and pass ``rule=``.

    ``batch`` has the fields of SB3's ``ReplayBufferSamples``. Its actions are scaled to [-1, 1], a time limit is not
    among its ``dones``, and its ``discounts`` are gamma ** n.
    """

    replayable = True

    def td_target(self, batch: ReplayBufferSamples) -> Tensor:
        """``y = r + gamma * V(s')``, of shape (batch, 1). It is called without gradients."""
        assert batch.discounts is not None
        next_values = getattr(self, self.options.target_rule)(batch.next_observations)
        return batch.rewards + batch.discounts * (1 - batch.dones) * next_values

    def critic_loss(self, batch: ReplayBufferSamples, targets: Tensor) -> Tensor:
        """``mean((Q_i(s, a) - y) ** 2)``, summed over the critics. Prioritised replay has losses of its own."""
        if self.options.forecast_columns:
            values, forecasts = values_and_forecasts(self.critic, batch.observations, batch.actions)
            changes = losses.changes(batch.observations, batch.next_observations, self.options.forecast_columns)
            return self.value_loss(values, targets) + losses.forecast(forecasts, changes)
        return self.value_loss(torch.cat(self.critic(batch.observations, batch.actions), dim=1), targets)

    def actor_loss(self, batch: ReplayBufferSamples) -> Tensor:
        """The deterministic policy gradient: ``-mean(Q_1(s, pi(s)))``."""
        actions, penalty = self.actions_and_penalty(batch)
        self.report(actions=actions)
        if self.options.anchor is not None:
            return self.anchored_loss(batch, actions, penalty)
        return penalty - self.action_values(batch, actions).mean()

    # The parts of those three

    def clipped_double_q(self, observations: Observations) -> Tensor:
        """Section 4.2: ``min_i Q'_i(s', a')``, at the target actor's action. With one critic, it is DDPG's."""
        return self.least_value(observations, self.smooth(self.actor_target(observations)))

    def least_value(self, observations: Observations, actions: Tensor) -> Tensor:
        values = torch.cat(self.critic_target(observations, actions), dim=1)
        least = values.amin(dim=1, keepdim=True)
        if self.options.pools_critics:  # Not in the paper.
            return torch.lerp(values.mean(dim=1, keepdim=True), least, self.settings.pessimism)
        return least

    def smooth(self, actions: Tensor) -> Tensor:
        """Target policy smoothing (section 5.3): ``clip(a + clip(N(0, sigma), -c, c), -1, 1)``."""
        sigma, c = self.settings.target_policy_noise, self.settings.target_noise_clip
        return (actions + (sigma * self.randn_like(actions)).clamp(-c, c)).clamp(-1, 1)

    def value_loss(self, values: Tensor, targets: Tensor) -> Tensor:
        """The loss on the critics' values, of shape (batch, critics)."""
        errors = values - targets
        self.report(values=values, errors=errors)
        return losses.ON_ERRORS[self.options.prioritized_replay](errors)

    def action_values(self, batch: ReplayBufferSamples, actions: Tensor) -> Tensor:
        """What the actor climbs: ``Q_1(s, a)``. DQ-AC's second actor climbs the second critic."""
        if self.options.pools_critics:  # Not in the paper.
            return torch.cat(self.critic(batch.observations, actions), dim=1).mean(dim=1, keepdim=True)
        if self.actor_index == 0:
            return self.critic.q1_forward(batch.observations, actions)
        return self.critic(batch.observations, actions)[self.actor_index]

    # The two targets that the paper tries first, and finds wanting (section 4.2)

    def double_dqn(self, observations: Observations) -> Tensor:
        """DDQN-AC: ``Q'(s', a')``, at the current actor's action."""
        return self.least_value(observations, self.smooth(self.actor(observations)))

    def double_q(self, observations: Observations) -> Tensor:
        """DQ-AC: for critic i, the other target critic's value of actor i's action. The shape is (batch, 2)."""
        first, second = (self.critic_target(observations, self.smooth(actor(observations))) for actor in self.actors)
        return torch.cat([first[1], second[0]], dim=1)

    # Not in the paper

    def actions_and_penalty(self, batch: ReplayBufferSamples) -> tuple[Tensor, Tensor | int]:
        """The actor's own actions, and what it pays for saturating its tanh and for chatter."""
        options, settings, terms = self.options, self.settings, []
        if options.penalizes_saturation or options.limits_saturation:
            actions, sums = actions_and_sums(self.actor, batch.observations)
        else:
            actions = self.actor(batch.observations)
        if options.penalizes_saturation:
            terms.append(settings.saturation_penalty * sums.square().mean())
        if options.limits_saturation:
            terms.append(losses.overshoot(sums, settings.saturation_limit))
        if options.smooths_actions:
            successors = self._context.successors
            changes = self.actor(batch.next_observations if successors is None else successors) - actions
            self.log("action_change", changes.abs())
            terms.append(settings.action_smoothness * changes.square().mean())
        return actions, sum(terms[1:], terms[0]) if terms else 0

    def anchored_loss(self, batch: ReplayBufferSamples, actions: Tensor, penalty: Tensor | int) -> Tensor:
        """Climb the values, but stay near actions that the critics can judge: the log's, or the target actor's."""
        if self.options.anchor == "target":
            with torch.no_grad():
                anchors, radius = self.actor_target(batch.observations), self.settings.trust_radius
        else:
            anchors, radius = batch.actions, losses.explored_radius(actions, batch.actions)
            self.log("explored_radius", radius)
        if self.options.anchor == "td3_bc":
            values = self.action_values(batch, actions)
            return losses.with_cloning(values, actions, anchors, self.settings.bc_alpha) + penalty
        probes = actions.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(self.action_values(batch, probes).sum(), probes)
        return losses.within_radius(actions, anchors, slopes, radius, penalty)
