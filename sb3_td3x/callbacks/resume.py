"""A callback that keeps a checkpoint up to date."""

import os
import signal
import sys
import threading
import warnings
from types import FrameType
from typing import Any, override

from stable_baselines3.common.callbacks import BaseCallback

from sb3_td3x.persistence.files import require_writable, to_write
from sb3_td3x.persistence.writing import DivergedError
from sb3_td3x.settings import Count, checked
from sb3_td3x.td3x import TD3X


class ResumeCallback(BaseCallback):
    """Rewrites one checkpoint periodically, at the end of ``learn()``, and on SIGTERM, which then takes its course.

    It saves between rollouts, when the last step has been stored and learnt from, so that resuming is exact. A model
    that has diverged leaves the last checkpoint as it is.

    :param path: the file to write
    :param save_freq: the number of timesteps between saves, counted over all envs
    :param verbose: 1 to print a line for each save
    """

    model: TD3X

    def __init__(self, path: str | os.PathLike[str], save_freq: int, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.path, self.save_freq = path, checked("save_freq", Count, save_freq)
        self._saved_at = 0
        self._terminated = False
        self._earlier_handler: Any = None

    @override
    def _on_training_start(self) -> None:
        require_writable(to_write(self.path, ".zip", exactly=True))  # The first save may be hours away.
        self._saved_at = self.model.num_timesteps
        self._catch_sigterm()
        self.model.on_learning_exit(self._leave)

    def _catch_sigterm(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()  # Only it can handle signals.
        if is_main and self._earlier_handler is None:
            self._process = os.getpid()
            self._earlier_handler = signal.signal(signal.SIGTERM, self._on_sigterm) or signal.SIG_DFL

    def _on_sigterm(self, _number: int, _frame: FrameType | None) -> None:
        self._terminated = True
        if os.getpid() != self._process:  # No save will come in a forked child.
            self._release_sigterm()

    def _release_sigterm(self) -> None:
        if self._earlier_handler is not None:
            signal.signal(signal.SIGTERM, self._earlier_handler)
        self._earlier_handler, terminated, self._terminated = None, self._terminated, False
        if terminated:
            signal.raise_signal(signal.SIGTERM)

    def _leave(self) -> None:
        """A scheduler signals the envs' processes too, perhaps first. Then ``learn()`` ends in an error from a pipe."""
        errors = sys.exception(), getattr(sys.exception(), "__cause__", None)
        try:
            if self._terminated or any(isinstance(error, EOFError | ConnectionError) for error in errors):
                self._save()
        finally:
            self._release_sigterm()

    def _save(self) -> None:
        try:
            self.model.save_checkpoint(self.path)
        except DivergedError as error:  # Training reports that itself, and rl-zoo3 saves while it does.
            warnings.warn(str(error), stacklevel=2)
        else:
            if self.verbose:
                print(f"Saved the checkpoint at step {self.model.num_timesteps} to {self.path}")
        self._saved_at = self.model.num_timesteps

    @override
    def _on_rollout_start(self) -> None:
        if self._terminated:
            self._leave()
            self._catch_sigterm()  # The earlier handler let the process live.
        elif self.model.num_timesteps // self.save_freq > self._saved_at // self.save_freq:
            self._save()

    @override
    def _on_step(self) -> bool:
        return True

    @override
    def _on_training_end(self) -> None:
        self._save()
        self._release_sigterm()
