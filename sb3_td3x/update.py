"""TD3's update rule: Algorithm 1 of Fujimoto, van Hoof and Meger (2018).

Each loss is stated with its derivative with respect to the network's output, and the engine carries that back to the
weights. Only operations that NumPy and torch share appear here, so the same lines run on both engines.
"""

from typing import NamedTuple

import numpy as np

from sb3_td3x.engines import Array, Engine, Observations


class Batch(NamedTuple):
    """Replayed transitions. Actions are scaled to [-1, 1]; the last three fields have shape (batch,)."""

    observations: Observations
    actions: Array
    next_observations: Observations
    rewards: Array  # Summed over n steps, with n-step returns.
    terminated: Array  # 1 where the episode truly ended. A time limit is no termination.
    discounts: Array  # gamma ** n, or one number for all rows.


class Settings(NamedTuple):
    tau: float
    policy_delay: int
    target_policy_noise: float
    target_noise_clip: float


class Losses(NamedTuple):
    critic: Array
    actor: Array | None  # None where the actor's step is delayed.


class Update:
    """The rule, applied to the networks of one engine."""

    def __init__(self, engine: Engine, settings: Settings, rng: np.random.Generator) -> None:
        self.engine, self.settings, self.rng = engine, settings, rng
        self.xp, self.actor, self.critics = engine.xp, engine.actors[0], engine.critics

    def step(self, batch: Batch, count: int) -> Losses:
        """Make update number ``count``, counting from 1."""
        critic_loss = self.fit_critics(batch, self.td_target(batch))
        if count % self.settings.policy_delay != 0:  # Delayed policy updates (section 5.2).
            return Losses(critic_loss, None)
        actor_loss = self.improve_actor(batch.observations)
        self.move_targets()
        return Losses(critic_loss, actor_loss)

    def smooth(self, actions: Array) -> Array:
        """Target policy smoothing (section 5.3): ``clip(a + clip(N(0, sigma), -c, c), -1, 1)``."""
        sigma, c = self.settings.target_policy_noise, self.settings.target_noise_clip
        noise = sigma * self.engine.asarray(self.rng.standard_normal(actions.shape, np.float32))
        return (actions + noise.clip(-c, c)).clip(-1, 1)

    def td_target(self, batch: Batch) -> Array:
        """Clipped double Q-learning (section 4.2): ``y = r + gamma * min_i Q'_i(s', a')``."""
        next_actions = self.smooth(self.actor.evaluate_target(batch.next_observations))
        next_values = self.critics.evaluate_target(batch.next_observations, next_actions)
        return batch.rewards + batch.discounts * (1 - batch.terminated) * self.xp.amin(next_values, 0)

    def fit_critics(self, batch: Batch, targets: Array) -> Array:
        """Each critic descends ``mean((Q_i(s, a) - y) ** 2)``. Returns the sum of these losses."""
        errors = self.critics.evaluate(batch.observations, batch.actions) - targets
        size = errors.shape[1]
        self.critics.descend(errors * (2 / size))
        return (errors * errors).sum() / size

    def improve_actor(self, observations: Observations) -> Array:
        """The deterministic policy gradient: the actor descends ``-mean(Q_1(s, actor(s)))``. Returns that loss."""
        values = self.critics.evaluate_one(0, observations, self.actor.evaluate(observations))
        self.actor.descend(self.critics.action_gradient(self.xp.full_like(values, -1 / len(values))))
        return -values.sum() / len(values)

    def move_targets(self) -> None:
        """``target = tau * network + (1 - tau) * target``, for every network."""
        self.critics.move_target(self.settings.tau)
        self.actor.move_target(self.settings.tau)
