"""A callback that keeps a checkpoint up to date."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_td3x.settings import whole_number


class ResumeCallback(BaseCallback):
    """Rewrites one checkpoint periodically, at the end of ``learn()``, and on SIGTERM, which then takes its course.

    It saves between rollouts, when the last step has been stored and learnt from, so that resuming is exact.

    :param path: the file to write
    :param save_freq: the number of timesteps between saves, counted over all envs
    :param verbose: 1 to print a line for each save
    """

    model: Any

    def __init__(self, path: str | os.PathLike[str], save_freq: int, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.path, self.save_freq = path, whole_number("save_freq", save_freq, 1)
        self._saved_at = 0
        self._terminated = False
        self._earlier_handler: Any = None

    def _on_training_start(self) -> None:
        self._saved_at = self.model.num_timesteps
        is_main = threading.current_thread() is threading.main_thread()  # Only it can handle signals.
        if is_main and signal.getsignal(signal.SIGTERM) != self._on_sigterm:
            self._process = os.getpid()
            self._earlier_handler = signal.signal(signal.SIGTERM, self._on_sigterm) or signal.SIG_DFL

    def _on_sigterm(self, _number: int, _frame: FrameType | None) -> None:
        self._terminated = True
        # No save will come if an exception has ended learn(), or if this is a forked child.
        if not self.model._is_learning() or os.getpid() != self._process:
            self._release_sigterm()

    def _release_sigterm(self) -> None:
        if self._earlier_handler is not None:
            signal.signal(signal.SIGTERM, self._earlier_handler)
        self._earlier_handler, terminated, self._terminated = None, self._terminated, False
        if terminated:
            signal.raise_signal(signal.SIGTERM)

    def _save(self) -> None:
        self.model.save_checkpoint(self.path)
        self._saved_at = self.model.num_timesteps
        if self.verbose:
            print(f"Saved the checkpoint at step {self._saved_at} to {self.path}")

    def _on_rollout_start(self) -> None:
        if self._terminated:
            self._save()
            self._release_sigterm()
            self._on_training_start()  # The earlier handler let the process live.
        elif self.model.num_timesteps // self.save_freq > self._saved_at // self.save_freq:
            self._save()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self._save()
        self._release_sigterm()
