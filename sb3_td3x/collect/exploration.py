"""How actions are chosen while training: uniformly during the warm-up, and then around the policy's action."""

import math
from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise

from sb3_td3x.progress import Progress
from sb3_td3x.records import from_plain
from sb3_td3x.settings import Settings, scheduled

LOW, HIGH = np.array(-1, np.float32), np.array(1, np.float32)  # NumPy takes arrays sooner than numbers.
BOLD_LENGTH, CAUTIOUS_LENGTH = 0.4, 0.15  # Of the whole vector of noise, so that a lone action gets a hard push.
CYCLE, LULL = 1110, 370  # In one env's steps. They fall on other parts of each episode of the usual lengths.
QUIET = 1 / 8  # The share of the noise that is left in a lull.


def _with_noise(actions: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """``clip(actions + noise, -1, 1)``, as float32."""
    return np.minimum(np.maximum(actions + noise, LOW), HIGH).astype(np.float32, copy=False)


def noise_for_envs(noise: ActionNoise | None, n_envs: int) -> ActionNoise | None:
    """``noise`` with a state for each env, whatever number of envs it served before."""
    if isinstance(noise, VectorizedActionNoise):
        if noise.n_envs == n_envs:
            return noise
        noise = noise.base_noise
    return VectorizedActionNoise(noise, n_envs) if noise is not None and n_envs > 1 else noise


class Age(Protocol):
    """How far learning has come."""

    def progress_remaining(self) -> float: ...

    def caution(self) -> float: ...


class Explorer:
    """All its actions are scaled to [-1, 1]."""

    def __init__(self, settings: Settings, progress: Progress, age: Age, rng: np.random.Generator) -> None:
        self._settings, self._progress, self._age, self._rng = settings, progress, age, rng
        self.last_noise: np.ndarray | None = None  # Before it was scaled.

    def at_random(self, shape: tuple[int, ...], action_noise: ActionNoise | None) -> np.ndarray:
        actions = self._rng.uniform(-1, 1, shape).astype(np.float32)
        return actions if action_noise is None else self.around(actions, action_noise)

    def around(self, actions: np.ndarray, action_noise: ActionNoise | None) -> np.ndarray:
        noisy = _with_noise(actions, self._own_noise(actions.shape) if action_noise is None else action_noise())
        if math.isnan(noisy.item(noisy.argmax())):  # NaN counts as the greatest.
            step = self._progress.num_timesteps
            raise ValueError(f"The action at step {step} is NaN: the actor has diverged, or the noise has.")
        return noisy

    def _deviation(self, shape: tuple[int, ...]) -> float | np.ndarray:
        if (setting := self._settings.exploration_noise) != "auto":
            return scheduled("exploration_noise", setting, self._age.progress_remaining())
        caution = self._age.caution()
        deviation = (BOLD_LENGTH + caution * (CAUTIOUS_LENGTH - BOLD_LENGTH)) / math.sqrt(math.prod(shape[1:]))
        if caution:
            return deviation
        # Noise that never falls has lulls, or the critics would never see the plant at rest. The envs take turns.
        phases = (self._progress.num_timesteps + CYCLE * np.arange(shape[0])) // shape[0] % CYCLE
        shares = np.where(phases < CYCLE - LULL, np.float32(1), np.float32(QUIET))
        return deviation * shares.reshape(-1, *[1] * len(shape[1:]))

    def _own_noise(self, shape: tuple[int, ...]) -> np.ndarray:
        """Gaussian, in which each value has the set correlation with its own last one."""
        settings, last = self._settings, self.last_noise
        deviation = self._deviation(shape)
        noise = self._rng.standard_normal(shape, np.float32)
        if (correlation := settings.exploration_correlation) and last is not None and last.shape == shape:
            noise = correlation * last + math.sqrt(1 - correlation**2) * noise
        self.last_noise = noise
        return deviation * noise

    def state_dict(self) -> dict[str, Any]:
        return {"last_noise": self.last_noise}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last_noise = from_plain(np.ndarray, state.get("last_noise"))
