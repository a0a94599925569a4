"""How far a run has come, and its log."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, override

from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat, configure
from stable_baselines3.common.utils import configure_logger

from sb3_td3x.errands import Errands
from sb3_td3x.settings import Settings

LONG_EPISODE = 1000  # For the log, this many steps of an env count as an episode, even if none ends.
SHORTEST_COOLED = 10_000  # Steps. A shorter call is likely one of many, and would end before it had settled.
COOLEST = 0.1  # The share of the learning rates that is left at the end of a cooldown.


@dataclass
class Progress:
    """The counters, under SB3's names."""

    num_timesteps: int = 0
    total_timesteps: float = 0  # People write 1e6, and even math.inf.
    num_timesteps_at_start: int = 0
    span: float = 0  # The steps of the call that set the total. A call that resumes it leaves this as it is.
    start_time: float = 0.0
    episode_num: int = 0
    current_progress_remaining: float = 1.0
    ep_info_buffer: deque[Any] | None = None
    ep_success_buffer: deque[Any] | None = None

    def start(self, steps: int, reset: bool, window: int) -> None:
        """Begin a call that takes that many more steps."""
        if reset:
            self.num_timesteps = self.episode_num = 0
            self.ep_info_buffer = self.ep_success_buffer = None
        self.ep_info_buffer = deque(self.ep_info_buffer or (), window)
        self.ep_success_buffer = deque(self.ep_success_buffer or (), window)
        self.start_time, self.num_timesteps_at_start = time.time_ns(), self.num_timesteps
        if reset or self.num_timesteps + steps != self.total_timesteps:
            self.total_timesteps, self.span = self.num_timesteps + steps, steps
        self.current_progress_remaining = share_remaining(self.num_timesteps, self.total_timesteps)

    def cooling(self, cooldown: float) -> float:
        """The factor on the learning rates. It falls in the last ``cooldown`` of a call, so that the policy settles."""
        left, stretch = max(0, self.total_timesteps - self.num_timesteps), cooldown * self.span
        return COOLEST + (1 - COOLEST) * left / stretch if self.span >= SHORTEST_COOLED and left < stretch else 1.0


def share_remaining(steps: int, total: float) -> float:
    """The last rollout can run past the total, where a linear schedule would turn negative."""
    return max(0.0, 1 - steps / total) if total else 1.0


class Log:
    """SB3's logger, and when it is next due to be written."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._logger: Logger | None = None
        self.is_custom = False
        self.written_at = 0  # A timestep.
        self._deferred: tuple[threading.Thread, Logger] | None = None

    @property
    def logger(self) -> Logger:
        if self._deferred is not None and threading.current_thread() is self._deferred[0]:
            return self._deferred[1]
        if self._logger is None:  # SB3 makes it in learn(), but train() may come first.
            self._logger = configure_logger(self._settings.verbose)
        return self._logger

    @logger.setter
    def logger(self, logger: Logger) -> None:
        self._logger = logger

    def open(self, name: str, reset: bool, timestep: int) -> None:
        if reset or self._logger is None:
            self.written_at = timestep
        if self.is_custom:
            return
        verbose, folder = self._settings.verbose, self._settings.tensorboard_log
        if folder is None and self._logger is not None:  # SB3 would leave a new empty folder behind at each call.
            self._logger = configure(self._logger.dir, ["stdout"] if verbose else [])
        else:
            self._logger = configure_logger(verbose, folder, name, reset)  # type: ignore[arg-type]

    def close(self) -> None:
        """End TensorBoard's thread and close its file. It opens another if more is logged."""
        for output in () if self.is_custom else self.logger.output_formats:
            if isinstance(output, TensorBoardOutputFormat):
                output.writer.close()

    @contextmanager
    def keeping_values(self) -> Iterator[None]:
        """Writing the log clears its values, which programs read after a short run."""
        logger = self.logger
        tables: list[dict[str, Any]] = [logger.name_to_value, logger.name_to_excluded]
        kept = [dict(table) for table in tables]
        yield
        for table, values in zip(tables, kept, strict=True):
            table.update(values)

    @contextmanager
    def deferring(self, errands: Errands, thread: threading.Thread) -> Iterator[None]:
        """SB3's logger serves one thread. What this other one records is left for that one."""
        stand_in, logger = Logger(None, []), self.logger
        for name in ("record", "record_mean", "dump", "log"):
            setattr(stand_in, name, partial(errands.leave, getattr(logger, name)))
        try:
            self._deferred = thread, stand_in
            yield
        finally:
            self._deferred = None

    def is_overdue(self, timestep: int, log_interval: int, n_envs: int) -> bool:
        return timestep - self.written_at > log_interval * LONG_EPISODE * n_envs

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_logger": None, "is_custom": False, "_deferred": None}
