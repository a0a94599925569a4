"""Runs of updates: when they may begin, their learning rates and batches, and what they count and log."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, override

import numpy as np
import torch
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import update_learning_rate

from sb3_td3x.algorithm import losses, metrics, update
from sb3_td3x.algorithm.reward_scale import RewardScale
from sb3_td3x.engines.selection import TrainingBinding
from sb3_td3x.policies import Actor, Networks
from sb3_td3x.progress import Log, Progress
from sb3_td3x.records import as_plain, from_plain
from sb3_td3x.replay.batch import Batch
from sb3_td3x.replay.store import Store
from sb3_td3x.settings import Settings, Size, checked, scheduled

FIXED_RULE = "target_rule cannot be changed to or from 'double_q', which has a second actor."


def has_second_actor(networks: Networks) -> bool:
    return vars(networks.policy).get("two_actors", False)


class Learner:
    def __init__(
        self, settings: Settings, progress: Progress, log: Log, store: Store, rng: np.random.Generator
    ) -> None:
        self._settings, self._progress, self._log, self._store, self._rng = settings, progress, log, store, rng
        self.n_updates = 0
        self.reward_scale = RewardScale()
        self.bc_alpha: float | None = None  # Set during offline learning.
        self._binding: TrainingBinding | None = None
        self._latest: update.Report | None = None  # From the last update of the actor.

    # The warm-up

    def _is_trained(self, actor: Actor) -> bool:
        # set_parameters() brings the optimisers' state without the count of updates.
        return self.n_updates > 0 or bool(actor.optimizer.state)

    def _experience(self) -> int:
        """The transitions that count towards ``learning_starts``."""
        is_full, stored = self._store.buffer.full, self._store.count()
        return max(stored, self._progress.num_timesteps) if is_full else stored

    def is_warming_up(self, actor: Actor, learning_starts: int) -> bool:
        return not self._is_trained(actor) and self._experience() < learning_starts

    def is_ready(self, actor: Actor) -> bool:
        if self._is_trained(actor):  # It needs no warm-up, but updates on a nearly empty buffer would ruin it.
            enough = self._store.buffer.full or self._experience() >= self._settings.learning_starts
        else:
            enough = self._experience() > self._settings.learning_starts
        return enough and self._store.can_sample()

    # Updates

    def bind(self, networks: Networks) -> TrainingBinding:
        """The engine for these networks, as they are now."""
        policy, choice, earlier = networks.policy, self._settings.engine, self._binding
        if has_second_actor(networks) != (self._settings.target_rule == "double_q"):
            raise ValueError(FIXED_RULE)
        pairs: list[Any] = [(networks.actor, networks.actor_target), (networks.critic, networks.critic_target)]
        if has_second_actor(networks):
            pairs.insert(1, (policy.second_actor, policy.second_actor_target))
        if earlier is not None and earlier.fits(choice, policy, pairs):
            return earlier
        self._binding = binding = TrainingBinding(choice, policy, pairs)
        if self._settings.verbose >= 1 and (earlier is None or earlier.reason != binding.reason):
            print(f"Using the {binding.name} engine: {binding.reason}")
        return binding

    @contextmanager
    def cloning(self, bc_alpha: float) -> Iterator[None]:
        """Give the actor's loss its cloning term. This is state, so that a subclass's ``train`` needs no argument."""
        self.bc_alpha = checked("bc_alpha", Size, bc_alpha)
        try:
            yield
        finally:
            self.bc_alpha = None

    def set_rates(
        self, optimizers: Sequence[torch.optim.Optimizer], critics: torch.optim.Optimizer, schedule: Schedule
    ) -> None:
        progress, own = self._progress.current_progress_remaining, self._settings.critic_learning_rate
        rate = critic_rate = scheduled("learning_rate", schedule, progress)
        self._log.logger.record("train/learning_rate", rate)
        if own is not None:
            critic_rate = scheduled("critic_learning_rate", own, progress)
            self._log.logger.record("train/critic_learning_rate", critic_rate)
        for optimizer in optimizers:
            update_learning_rate(optimizer, critic_rate if optimizer is critics else rate)

    def train(self, binding: TrainingBinding, networks: Networks, gradient_steps: int, batch_size: int) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        if binding.name == "autograd":  # The compiled engine's modules behave the same in either mode.
            networks.policy.set_training_mode(True)
        settings, logger = self._settings, self._log.logger
        rule_settings = update.Settings(
            tau=settings.tau,
            policy_delay=settings.policy_delay,
            target_policy_noise=settings.target_policy_noise,
            target_noise_clip=settings.target_noise_clip,
            target_rule=settings.target_rule,
            prioritized_replay=settings.prioritized_replay,
            saturation_penalty=settings.saturation_penalty,
            bc_alpha=self.bc_alpha,
            forecast_keys=vars(networks.policy).get("forecast_keys", ()),  # A policy of the user's own may have none.
        )
        critic_losses, actor_losses = [], []
        # Divergence gets one clear error below, and no warnings on the way.
        with binding.updating() as engine, np.errstate(all="ignore"):
            rule = update.Update(engine, rule_settings, self._rng)
            for _ in range(gradient_steps):
                report = self._update_once(rule, batch_size)
                critic_losses.append(report.critic_loss)
                if report.actor_loss is not None:
                    actor_losses.append(report.actor_loss)
                    self._latest = report
            logger.record("train/n_updates", self.n_updates, exclude="tensorboard")
            metrics.record_loss(logger, "critic", critic_losses, self.n_updates)
            metrics.record_loss(logger, "actor", actor_losses, self.n_updates)

    def _update_once(self, rule: update.Update, batch_size: int) -> update.Report:
        recency_bias = self._settings.recency_bias if self.bc_alpha is None else 0  # Offline, no step is the fresher.
        *fields, indices = self._store.next_batch(batch_size, self._rng, recency_bias)
        batch = Batch._make([*(one if type(one) is float else rule.engine.asarray(one) for one in fields), indices])
        if self._settings.normalize_rewards:
            batch = batch._replace(rewards=self.reward_scale.count_and_apply(batch.rewards, self._store.n_steps()))
        report = rule.step(batch, self.n_updates + 1)
        self.n_updates += 1
        if self._settings.prioritized_replay == "lap":
            errors = report.errors if isinstance(report.errors, np.ndarray) else report.errors.numpy(force=True)
            self._store.buffer.prioritize(indices, losses.priorities(np, errors))
        return report

    def record_diagnostics(self) -> None:
        if self._latest is not None:
            metrics.record_diagnostics(self._log.logger, self._latest)

    # State

    def state_dict(self) -> dict[str, Any]:
        return {"n_updates": self.n_updates, "reward_scale": as_plain(self.reward_scale)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.n_updates = int(state.get("n_updates", 0))
        self.reward_scale = from_plain(RewardScale, state.get("reward_scale")) or RewardScale()

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_binding": None, "_latest": None, "bc_alpha": None}
