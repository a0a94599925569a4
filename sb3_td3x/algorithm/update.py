"""TD3's update rule: Algorithm 1 of Fujimoto, van Hoof and Meger (2018).

Each loss is stated with its derivative with respect to the network's output, and the engine carries that back to the
weights. Only operations that NumPy and torch share appear here, so the same lines run on both engines.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from sb3_td3x.algorithm import losses
from sb3_td3x.engines import Array, Engine, Observations
from sb3_td3x.replay.batch import Batch


class Settings(NamedTuple):
    """What the rule needs of the model's settings."""

    tau: float
    policy_delay: int
    target_policy_noise: float
    target_noise_clip: float
    target_rule: str = "clipped_double_q"  # One of TARGET_RULES.
    prioritized_replay: str | None = None  # One of losses.PRIORITIZED_LOSSES.
    saturation_penalty: float = 0.0
    bc_alpha: float | None = None  # Set for offline learning.
    forecast_keys: tuple[str | None, ...] = ()  # The parts of an observation whose change the critics forecast.


class Report(NamedTuple):
    """What one update saw. The actor's fields are None where its step is delayed."""

    critic_loss: Array
    values: Array  # Of the replayed actions, with shape (critics, batch).
    errors: Array  # The values less their targets.
    actor_loss: Array | None = None
    actions: Array | None = None  # The actor's own.


TARGET_RULES = ("clipped_double_q", "double_dqn", "double_q")  # Each is a method of Update.


def squared_error(xp: ModuleType, errors: Array) -> tuple[Array, Array]:
    """The paper's critic loss, ``mean(error ** 2)``, summed over the critics, and its derivative."""
    size = errors.shape[1]
    return (errors * errors).sum() / size, errors * (2 / size)


class Update:
    """The rule, applied to the networks of one engine."""

    def __init__(self, engine: Engine, settings: Settings, rng: np.random.Generator) -> None:
        self.engine, self.settings, self.rng = engine, settings, rng
        self.xp, self.actors, self.critics = engine.xp, engine.actors, engine.critics
        self.next_value = getattr(self, settings.target_rule)
        self.critic_loss = losses.PRIORITIZED_LOSSES.get(settings.prioritized_replay or "", squared_error)

    def step(self, batch: Batch, count: int) -> Report:
        """Make update number ``count``, counting from 1."""
        fit = self.fit_critics(batch, self.td_target(batch))
        if count % self.settings.policy_delay != 0:  # Delayed policy updates (section 5.2).
            return Report(*fit)
        results = [self.improve_actor(index, batch) for index in range(len(self.actors))]
        self.move_targets()
        return Report(*fit, *results[0])

    def td_target(self, batch: Batch) -> Array:
        """``y = r + gamma * V(s')``, where the target rule estimates V."""
        return batch.rewards + batch.discounts * (1 - batch.terminated) * self.next_value(batch.next_observations)

    def clipped_double_q(self, observations: Observations) -> Array:
        """TD3's rule (section 4.2): ``min_i Q'_i(s', a')``, with the target actor's action. With one critic, DDPG's."""
        actions = self.smooth(self.actors[0].evaluate_target(observations))
        return self.xp.amin(self.critics.evaluate_target(observations, actions), 0)

    def smooth(self, actions: Array) -> Array:
        """Target policy smoothing (section 5.3): ``clip(a + clip(N(0, sigma), -c, c), -1, 1)``."""
        sigma, c = self.settings.target_policy_noise, self.settings.target_noise_clip
        noise = sigma * self.engine.asarray(self.rng.standard_normal(actions.shape, np.float32))
        return (actions + noise.clip(-c, c)).clip(-1, 1)

    def fit_critics(self, batch: Batch, targets: Array) -> tuple[Array, Array, Array]:
        """Each critic descends its loss on ``Q_i(s, a) - y``. Returns the losses' sum, the values and the errors."""
        forecast_loss, forecast_gradient = 0, None
        if keys := self.settings.forecast_keys:  # Not in the paper: a second task for the same hidden layers.
            values, forecasts = self.critics.evaluate_with_forecasts(batch.observations, batch.actions)
            changes = losses.changes(self.xp, batch.observations, batch.next_observations, keys)
            forecast_loss, forecast_gradient = losses.forecast(forecasts - changes)
        else:
            values = self.critics.evaluate(batch.observations, batch.actions)
        errors = values - targets
        loss, gradient = self.critic_loss(self.xp, errors)
        self.critics.descend(gradient, forecast_gradient)
        return loss + forecast_loss, values, errors

    def improve_actor(self, index: int, batch: Batch) -> tuple[Array, Array]:
        """Actor i descends its loss, and perhaps a penalty on saturating tanh. Returns their sum, and the actions."""
        actor, penalty, sum_gradient = self.actors[index], 0, None
        if self.settings.saturation_penalty:
            actions, sums = actor.evaluate_with_sums(batch.observations)
            penalty, sum_gradient = losses.mean_square(sums, self.settings.saturation_penalty)
        else:
            actions = actor.evaluate(batch.observations)
        loss, gradient = self.actor_loss(index, batch, actions)
        actor.descend(gradient, sum_gradient)
        return loss + penalty, actions

    def actor_loss(self, index: int, batch: Batch, actions: Array) -> tuple[Array, Array]:
        """The policy gradient: ``-mean(Q_i(s, a))``, and its derivative with respect to the actions."""
        values = self.critics.evaluate_one(index, batch.observations, actions)
        loss = -values.sum() / len(values)
        gradient = self.critics.action_gradient(self.xp.full_like(values, -1 / len(values)))
        if self.settings.bc_alpha is None:
            return loss, gradient
        # TD3+BC (Fujimoto and Gu, 2021): also stay near the logged actions.
        weight = self.settings.bc_alpha / abs(values).mean().clip(losses.TINY, None)
        cloning_loss, cloning_gradient = losses.mean_square(actions - batch.actions)
        return weight * loss + cloning_loss, weight * gradient + cloning_gradient

    def move_targets(self) -> None:
        """``target = tau * network + (1 - tau) * target``, for every network."""
        self.critics.move_target(self.settings.tau)
        for actor in self.actors:
            actor.move_target(self.settings.tau)

    # The two rules that the paper tries first, and finds wanting (section 4.2).

    def double_dqn(self, observations: Observations) -> Array:
        """DDQN-AC: ``Q'(s', a')``, with the current actor's action."""
        actions = self.smooth(self.actors[0].evaluate(observations))
        return self.xp.amin(self.critics.evaluate_target(observations, actions), 0)

    def double_q(self, observations: Observations) -> Array:
        """DQ-AC: for critic i, the other target critic's value of actor i's action. The shape is (2, batch)."""
        values = [
            self.critics.evaluate_target(observations, self.smooth(one.evaluate(observations))) for one in self.actors
        ]
        return self.xp.stack([values[0][1], values[1][0]])
