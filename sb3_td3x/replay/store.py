"""A model's replay buffer, whether that is the default one, HER's or the user's own."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, override

import numpy as np
import psutil
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.vec_env import VecNormalize

from sb3_td3x.errands import Errands
from sb3_td3x.memory import memory_limit
from sb3_td3x.observations.normalizer import Normalizer
from sb3_td3x.observations.parts import each, parts
from sb3_td3x.observations.statistics import Statistics
from sb3_td3x.replay import history
from sb3_td3x.replay.batch import Batch
from sb3_td3x.replay.buffer import DEFAULT_CLASSES, Buffer, flat, stored_dtypes
from sb3_td3x.settings import Settings
from sb3_td3x.task import Task

_DEFAULT_CLASSES = frozenset(DEFAULT_CLASSES.values())
_STOCK_CLASSES = frozenset((*history.TRANSFERABLE, HerReplayBuffer))  # They sample only what was added.
PRIMING_ROWS = 2**16  # Normalised at a time, so that the buffer is not copied whole.


class Store:
    """Makes the buffer when it is first needed, so that a model loaded for prediction has none."""

    def __init__(self, settings: Settings, task: Task, statistics: Statistics) -> None:
        self._settings, self._task, self._statistics = settings, task, statistics
        self.existing: Any = None
        self._errands: Errands | None = None
        self._count_with_errands = 0

    @property
    def buffer(self) -> Any:
        """None if it would need an env, and the model has none."""
        if self.existing is None:
            self.existing = self._new_buffer()
            self.follow_settings()
        return self.existing

    @buffer.setter
    def buffer(self, buffer: ReplayBuffer | None) -> None:
        self.existing = buffer

    def _new_buffer(self, least_size: int = 0) -> Any:
        settings, task = self._settings, self._task
        kind, options = settings.replay_buffer_class, dict(settings.replay_buffer_kwargs or {})
        size = max(settings.buffer_size, least_size)
        keep_float64 = kind is not None or self._statistics.sample_normalizer is not None
        if kind is None:
            kind = DEFAULT_CLASSES[isinstance(task.observation_space, spaces.Dict), settings.n_steps > 1]
            options |= {"n_steps": settings.n_steps, "gamma": settings.gamma, "keep_float64": keep_float64}
        elif issubclass(kind, HerReplayBuffer):
            if task.env is None:
                return None
            options["env"] = task.env
        self._check_memory(size, keep_float64)
        options |= {"device": task.device, "n_envs": task.n_envs}
        options["optimize_memory_usage"] = settings.optimize_memory_usage
        return kind(size, task.observation_space, task.action_space, **options)

    def _check_memory(self, size: int, keep_float64: bool) -> None:
        space = self._task.observation_space
        dtypes = stored_dtypes(space, keep_float64)
        sizes = each(lambda shape, dtype: math.prod(shape) * dtype.itemsize, get_obs_shape(space), dtypes)
        copies = 1 if self._settings.optimize_memory_usage else 2
        needed = size * (copies * sum(parts(sizes).values()) + 4 * get_action_dim(self._task.action_space) + 13)
        message, free = f"buffer_size={size:,} needs {needed / 1e9:,.1f} GB", psutil.virtual_memory().available
        if needed > (limit := memory_limit()):
            raise ValueError(
                f"{message}, and this machine or container has {limit / 1e9:,.1f} GB of memory. "
                "Lower buffer_size, or halve the need with optimize_memory_usage=True."
            )
        if needed > free and self._settings.replay_buffer_class is None:  # SB3's classes give their own warning.
            warnings.warn(f"{message} when full, and only {free / 1e9:,.1f} GB is free now.", stacklevel=2)

    def adopt(self, saved: object) -> None:
        """Take a loaded buffer, made to fit the model."""
        task = self._task
        if not isinstance(saved, ReplayBuffer):
            raise ValueError(f"The file holds a {type(saved).__name__}, not a replay buffer.")
        history.check_shapes(saved, get_obs_shape(task.observation_space), get_action_dim(task.action_space))
        if self._settings.replay_buffer_class is None and type(saved) in history.TRANSFERABLE:
            saved = history.moved(saved, self._new_buffer, task.n_envs)
        if saved.n_envs != task.n_envs:
            raise ValueError(
                f"The saved {type(saved).__name__} was filled by {saved.n_envs} envs, and the model has {task.n_envs}. "
                "Only the default buffer can be regrouped: load the model with as many envs as before."
            )
        saved.device, self.existing = task.device, saved
        self.follow_env()
        self.follow_settings()

    def follow_env(self) -> None:
        """HER asks the env for its rewards."""
        if isinstance(self.existing, HerReplayBuffer):
            self.existing.env = self._task.env

    def follow_settings(self, gamma: float | None = None) -> None:
        """:param gamma: the learner's discount, which may have grown past the setting"""
        if type(self.existing) in _DEFAULT_CLASSES and self._settings.replay_buffer_class is None:
            self.existing.gamma = self._settings.gamma if gamma is None else gamma
            self.existing.n_steps = self._settings.n_steps
            self.existing.window = self._task.window
        elif self._task.window is not None and self.existing is not None:
            raise ValueError(f"A history needs the default buffer, not {type(self.existing).__name__}.")

    # What it holds

    def count(self) -> int:
        """The number of transitions, with those that are yet to be stored."""
        if self._errands is not None:
            return self._count_with_errands
        return 0 if self.existing is None else self.existing.size() * self.existing.n_envs

    def can_sample(self) -> bool:
        """HER samples from finished episodes only."""
        buffer = self.buffer
        if type(buffer) not in _DEFAULT_CLASSES and isinstance(buffer, HerReplayBuffer):
            return bool(buffer.ep_length[buffer._current_ep_start - 1].any() or buffer.ep_length[: buffer.size()].any())
        return self.count() > 0

    def required(self) -> Any:
        buffer = self.buffer
        if buffer is None or (getattr(buffer, "env", ...) is None and isinstance(buffer, HerReplayBuffer)):
            raise ValueError("HerReplayBuffer asks the env for rewards: first pass one to load() or set_env().")
        return buffer

    def require_samples(self) -> None:
        buffer = self.required()
        if not buffer.size() and "sample" not in vars(buffer) and type(buffer) in _STOCK_CLASSES:
            raise ValueError(
                "The replay buffer is empty: first call learn(), add_transitions() or load_replay_buffer()."
            )

    def require_room(self, rows: int) -> None:
        buffer = self.required()
        if rows > (capacity := buffer.buffer_size * buffer.n_envs):
            raise ValueError(f"The data has {rows:,} rows, and the buffer holds {capacity:,}. Raise buffer_size.")

    # Storing

    def prepare(self, normalizer: Normalizer | None) -> None:
        """Get ready to store transitions."""
        if isinstance(self.buffer, Buffer) and isinstance(self._statistics.sample_normalizer, VecNormalize):
            self.buffer.keep_float64()
        self.follow_settings()
        self.prime(normalizer)

    def prime(self, normalizer: Normalizer | None) -> None:
        """Show a normaliser that has seen nothing yet what was loaded or put into the buffer."""
        if normalizer is not None and normalizer.is_blank():
            self._show_range(normalizer, 0, self.count())

    def _show_range(self, normalizer: Normalizer, start: int, stop: int) -> None:
        buffer, wrapper = self.buffer, self._statistics.sample_normalizer
        for first in range(start, stop, PRIMING_ROWS):
            indices = np.arange(first, min(first + PRIMING_ROWS, stop)) % (buffer.buffer_size * buffer.n_envs)
            if self._task.window is None:
                self.show(normalizer, each(lambda part, at=indices: flat(part)[at], buffer.observations))
            else:
                normalizer.update(buffer.inputs_at(indices, wrapper))

    def show(self, normalizer: Normalizer, newest: Any) -> None:
        """Count the observations that were stored last into the policy's normaliser, as the networks will see them."""
        if self._task.window is None:
            normalizer.update(BaseBuffer._normalize_obs(newest, self._statistics.sample_normalizer))  # type: ignore[arg-type]
        else:
            end = self.buffer.pos * self.buffer.n_envs
            self._show_range(normalizer, end - len(next(iter(parts(newest).values()))), end)

    @contextmanager
    def deferring(self, errands: Errands | None) -> Iterator[None]:
        """Leave new steps and breaks for the thread that samples to store. With None, store them at once."""
        earlier = self._errands
        try:
            self._count_with_errands, self._errands = self.count(), errands
            yield
        finally:
            self._count_with_errands, self._errands = self.count(), earlier

    def add(self, buffer: ReplayBuffer, step: Sequence[Any], normalizer: Normalizer | None) -> None:
        """:param step: the arguments of ``buffer.add``"""
        if self._errands is None:
            self._add(buffer, step, normalizer)
        else:  # Callbacks and wrappers may write over what they have seen.
            *arrays, infos = step
            self._count_with_errands += len(infos)
            self._errands.leave(
                self._add, buffer, [*(each(np.array, one) for one in arrays), [*map(dict, infos)]], normalizer
            )

    def _add(self, buffer: ReplayBuffer, step: Sequence[Any], normalizer: Normalizer | None) -> None:
        buffer.add(*step)
        if normalizer is not None:
            self.show(normalizer, step[0])

    def mark_break(self) -> None:
        """Record that the next transitions will not follow on from the newest ones."""
        self._mark_break() if self._errands is None else self._errands.leave(self._mark_break)

    def _mark_break(self) -> None:
        buffer = self.buffer
        if isinstance(buffer, Buffer):
            buffer.unbroken = False
        elif isinstance(buffer, HerReplayBuffer):
            with warnings.catch_warnings():  # HER advises against this for runs that do carry on.
                warnings.filterwarnings("ignore", "The last trajectory")
                buffer.truncate_last_trajectory()
        elif getattr(buffer, "handle_timeout_termination", False) and buffer.size():
            running = buffer.dones[buffer.pos - 1] == 0
            buffer.timeouts[buffer.pos - 1, running] = buffer.dones[buffer.pos - 1, running] = 1

    def extend(self, steps: dict[str, Any]) -> None:
        """Store a history, with a break on either side. A buffer of another class is given one step at a time."""
        buffer = self.buffer
        if type(buffer) in _DEFAULT_CLASSES:
            history.extend(buffer, steps)
            return
        if buffer.optimize_memory_usage:
            name = type(buffer).__name__
            raise ValueError(f"With optimize_memory_usage, {name} would store false steps at each break.")
        self.mark_break()
        breaks = ~steps["continues"] & ~steps["dones"] & buffer.handle_timeout_termination
        dones, timeouts = steps["dones"] | breaks, steps["timeouts"] | breaks
        fields = [steps[name] for name in ("observations", "next_observations", "actions", "rewards")]
        for row in range(len(dones)):
            infos = [{"TimeLimit.truncated": timeout} for timeout in timeouts[row].tolist()]
            buffer.add(*(each(itemgetter(row), field) for field in fields), dones[row], infos)
        self.mark_break()

    # Sampling

    def n_steps(self) -> int:
        """The most rewards that a sampled return sums."""
        return getattr(self.buffer, "n_steps", 1)

    def next_batch(
        self, size: int, rng: np.random.Generator, gamma: float, recency_bias: float, with_successors: bool
    ) -> Batch:
        """The default buffer gives NumPy's arrays, and another class gives tensors."""
        buffer, normalizer, settings = self.buffer, self._statistics.sample_normalizer, self._settings
        if type(buffer) in _DEFAULT_CLASSES and "sample" not in vars(buffer):
            self.follow_settings(gamma)
            draw = buffer.draw_by_priority if settings.prioritized_replay == "lap" else buffer.draw
            return buffer.gather(draw(size, rng, recency_bias), normalizer, with_successors)
        if settings.prioritized_replay == "lap":
            raise ValueError(f"prioritized_replay='lap' cannot draw through {type(buffer).__name__}.sample. Use 'pal'.")
        samples = buffer.sample(size, env=normalizer)
        discounts = getattr(samples, "discounts", None)
        return Batch(
            observations=samples.observations,
            actions=samples.actions,
            next_observations=samples.next_observations,
            rewards=samples.rewards.reshape(-1),
            terminated=samples.dones.reshape(-1),
            discounts=gamma if discounts is None else discounts.reshape(-1),
        )

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_errands": None}
