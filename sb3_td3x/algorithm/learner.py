"""Runs of updates: when they may begin, their learning rates and batches, and what they count and log."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, override

import numpy as np
import torch
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import update_learning_rate

from sb3_td3x.algorithm import metrics, trust
from sb3_td3x.algorithm.context import Numbers, Options
from sb3_td3x.algorithm.reward_scale import RewardScale
from sb3_td3x.algorithm.trust import TrustRegion
from sb3_td3x.algorithm.update import Results, Update, claims_replay
from sb3_td3x.engines import Engine, Pair
from sb3_td3x.engines.selection import TrainingBinding
from sb3_td3x.networks import Actor, ends_in_tanh
from sb3_td3x.observations.normalizer import vector_shapes
from sb3_td3x.policies import Networks
from sb3_td3x.progress import Log, Progress
from sb3_td3x.records import as_plain, from_plain
from sb3_td3x.replay.batch import Batch
from sb3_td3x.replay.store import Store
from sb3_td3x.settings import Settings, Size, checked, scheduled

BOLD_PESSIMISM = 0.2  # Where "auto" starts.
FIXED_RULE = "target_rule cannot be changed to or from 'double_q', which has a second actor."


def has_second_actor(networks: Networks) -> bool:
    return vars(networks.policy).get("two_actors", False)


def _pairs(networks: Networks) -> list[Pair]:
    """The actors and last the critics, each with its target."""
    policy = networks.policy
    second = [(policy.second_actor, policy.second_actor_target)] if has_second_actor(networks) else []
    return [(networks.actor, networks.actor_target), *second, (networks.critic, networks.critic_target)]


class Learner:
    def __init__(
        self, settings: Settings, progress: Progress, log: Log, store: Store, rng: np.random.Generator
    ) -> None:
        self._settings, self._progress, self._log, self._store, self._rng = settings, progress, log, store, rng
        self.n_updates = 0
        self._has_seen_termination = False  # In a replayed transition.
        self.reward_scale = RewardScale()
        self.trust_region = TrustRegion()
        self._is_offline = False
        self._bc_alpha: float | None = None  # Offline, if TD3+BC was asked for.
        self._has_tanh = False  # Whether the bound actor ends in Linear and Tanh.
        self._binding: TrainingBinding | None = None
        self._update: Update | None = None
        self._rule_state: dict[str, Any] = {}  # From a file, until there is an update to take it.
        self._latest: Results = {}  # From the last update of the actor.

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
        pairs = _pairs(networks)
        if earlier is not None and earlier.fits(choice, policy, pairs):
            return earlier
        self._binding = binding = TrainingBinding(choice, policy, pairs)
        self._has_tanh = all(ends_in_tanh(actor) for actor, _ in pairs[:-1])
        if self._settings.verbose >= 1 and (earlier is None or earlier.reason != binding.reason):
            print(f"Using the {binding.name} engine: {self.reason(binding)}")
        return binding

    def load_engine(self, networks: Networks) -> None:
        """Do now what would make the first update slow."""
        self.bind(networks).updating()

    def reason(self, binding: TrainingBinding) -> str:
        """Whether a rule can be recorded shows at its first update."""
        if binding.name != "compiled":
            return binding.reason
        rule = self._settings.rule
        unclaimed = None if claims_replay(rule) else "its class does not say `replayable = True`"
        obstacle = unclaimed or binding.obstacle()
        way = f"runs call by call, since {obstacle}" if obstacle else "is replayed"
        return f"{binding.reason}; {rule.__name__} {way}"

    @contextmanager
    def offline(self, bc_alpha: float | None) -> Iterator[None]:
        """Tie the actor to the logged actions. This is state, so that a subclass's ``train`` needs no argument."""
        self._bc_alpha = None if bc_alpha is None else checked("bc_alpha", Size, bc_alpha)
        try:
            self._is_offline = True
            yield
        finally:
            self._is_offline, self._bc_alpha = False, None

    def trust_radius(self) -> float | None:
        """That of the online trust region, if there is one."""
        return None if self._is_offline else self.trust_region.radius(self._settings.trust_radius)

    def progress_remaining(self) -> float:
        """The argument of every schedule."""
        if (half_life := self._settings.schedule_half_life) is None:
            return self._progress.current_progress_remaining
        return half_life / (half_life + self.n_updates)

    def caution(self) -> float:
        """What "auto" settings and the horizon follow, from 0 to 1. It grows with age if episodes terminate."""
        return 1 - self.progress_remaining() if self._has_seen_termination else 0.0

    def discount(self) -> float:
        """``gamma``, with the horizon as far as it has grown."""
        gamma, growth = self._settings.gamma, 1 + self.caution() * (self._settings.horizon_growth - 1)
        return gamma + (1 - gamma) * (1 - 1 / growth)

    def _pessimism(self) -> float:
        setting = self._settings.pessimism
        return BOLD_PESSIMISM + self.caution() * (1 - BOLD_PESSIMISM) if setting == "auto" else setting

    def set_rates(
        self, optimizers: Sequence[torch.optim.Optimizer], critics: torch.optim.Optimizer, schedule: Schedule
    ) -> None:
        progress, own = self.progress_remaining(), self._settings.critic_learning_rate
        cooling = 1.0 if self._is_offline else self._progress.cooling(self._settings.cooldown)
        rate = critic_rate = cooling * scheduled("learning_rate", schedule, progress)
        self._log.logger.record("train/learning_rate", rate)
        if own is not None:
            critic_rate = cooling * scheduled("critic_learning_rate", own, progress)
            self._log.logger.record("train/critic_learning_rate", critic_rate)
        if self._is_offline and self._bc_alpha is None:
            left = self._progress.current_progress_remaining  # A clone must settle by the end of this call.
            self._log.logger.record("train/actor_learning_rate", rate := trust.offline_rate(rate, left))
        elif (radius := self.trust_radius()) is not None:
            self._log.logger.record("train/actor_learning_rate", rate := trust.online_rate(rate, radius))
        for optimizer in optimizers:
            update_learning_rate(optimizer, critic_rate if optimizer is critics else rate)

    def train(self, binding: TrainingBinding, networks: Networks, gradient_steps: int, batch_size: int) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        means, gamma, progress = metrics.Means(), self.discount(), self.progress_remaining()
        # Offline, no step is the fresher.
        bias = 0 if self._is_offline else scheduled("recency_bias", self._settings.recency_bias, progress)
        with binding.updating() as engine:
            self._prepare(binding, engine, networks, gamma, progress)
            for _ in range(gradient_steps):
                batch = self._next_batch(batch_size, gamma, bias)
                self.note(batch, self.apply(batch), means)
        means.record(self._log.logger, self.n_updates)

    def _prepare(
        self, binding: TrainingBinding, engine: Engine, networks: Networks, gamma: float, progress: float
    ) -> None:
        """Hand the present settings to the rule."""
        settings, pessimism = self._settings, self._pessimism()
        if binding.runs_modules:  # The kernels' layers behave the same in either mode.
            networks.policy.set_training_mode(True)
        if self._update is None or self._update.kind is not settings.rule:
            keys = [*vector_shapes(networks.critic.observation_space)]
            self._update, self._rule_state = Update(settings.rule, self._rng, keys, self._rule_state), {}
        radius = self.trust_radius()
        if radius is not None and not self.trust_region.updates:
            for actor, anchor in _pairs(networks)[:-1]:
                anchor.load_state_dict(actor.state_dict())
        offline_anchor: Any = "log" if self._bc_alpha is None else "td3_bc"
        options = Options(
            target_rule=settings.target_rule,
            prioritized_replay=settings.prioritized_replay,
            pools_critics=pessimism < 1 and settings.target_rule != "double_q",
            penalizes_saturation=settings.saturation_penalty > 0,
            limits_saturation=settings.saturation_limit < math.inf and self._has_tanh,
            smooths_actions=settings.action_smoothness > 0,
            anchor=offline_anchor if self._is_offline else None if radius is None else "target",
            holds_actor=radius is not None and self.trust_region.holds_actor(),
            forecast_columns=vars(networks.policy).get("forecast_columns", ()),  # A user's policy may have none.
        )
        numbers = Numbers(
            gamma=gamma,
            tau=settings.tau,
            actor_tau=settings.tau if radius is None else min(settings.policy_delay / trust.ANCHOR_UPDATES, 1),
            target_policy_noise=settings.target_policy_noise,
            target_noise_clip=settings.target_noise_clip,
            pessimism=pessimism,
            saturation_penalty=settings.saturation_penalty,
            saturation_limit=settings.saturation_limit,
            action_smoothness=settings.action_smoothness,
            bc_alpha=self._bc_alpha or 0.0,
            trust_radius=radius or 0.0,
        )
        self._update.prepare(engine, options, numbers, settings.rule_kwargs or {}, progress)

    def _next_batch(self, size: int, gamma: float, recency_bias: float) -> Batch:
        with_successors = self._settings.action_smoothness > 0
        batch = self._store.next_batch(size, self._rng, gamma, recency_bias, with_successors)
        self._has_seen_termination = self._has_seen_termination or bool(batch.terminated.any())
        if self._settings.normalize_rewards:
            rewards = self.reward_scale.count_and_apply(batch.rewards, batch.terminated, self._store.n_steps())
            return batch._replace(rewards=rewards)
        return batch

    def apply(self, batch: Batch) -> Results:
        """Make one update."""
        assert self._update is not None
        results = self._update(batch, with_actor=(self.n_updates + 1) % self._settings.policy_delay == 0)
        self.n_updates += 1
        if self._is_offline:
            explored = results.get("train/explored_radius", self.trust_region.explored or 0)
            self.trust_region = TrustRegion(float(explored))
        elif self.trust_radius() is not None:
            self.trust_region.updates += 1
        return results

    def note(self, batch: Batch, results: Results, means: metrics.Means) -> None:
        means.add(results)
        if "train/actor_loss" in results:
            self._latest = results
        if "priorities" in results:
            self._store.buffer.prioritize(batch.indices, metrics.as_numpy(results["priorities"]))

    def record_diagnostics(self) -> None:
        metrics.record_diagnostics(self._log.logger, self._latest)

    # State

    def state_dict(self) -> dict[str, Any]:
        records = {"reward_scale": as_plain(self.reward_scale), "trust_region": as_plain(self.trust_region)}
        counts = {"n_updates": self.n_updates, "has_seen_termination": self._has_seen_termination}
        return records | counts | {"rule_state": self._of_rule()}

    def _of_rule(self) -> dict[str, Any]:
        if self._update is None:
            return self._rule_state
        return self._update.state_dict() if self._update.kind is self._settings.rule else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.n_updates = int(state.get("n_updates", 0))
        self._has_seen_termination = bool(state.get("has_seen_termination"))
        self.reward_scale = from_plain(RewardScale, state.get("reward_scale")) or RewardScale()
        self.trust_region = from_plain(TrustRegion, state.get("trust_region")) or TrustRegion()
        self._update, self._rule_state = None, dict(state.get("rule_state") or {})

    @override
    def __getstate__(self) -> dict[str, Any]:
        rebuilt: dict[str, Any] = {"_binding": None, "_update": None, "_latest": {}, "_is_offline": False}
        return vars(self) | rebuilt | {"_rule_state": self._of_rule()}
