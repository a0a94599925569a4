"""Records the episodes in progress, and plays them again in a new env.

Gymnasium has no way to save an env. But an episode of a simulator is fixed by the state of ``np_random`` before its
reset and by its actions. Each observation is checked before the next action is sent, so an env that goes another way,
such as a real machine, is never driven blind.
"""

import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.utils import seeding
from stable_baselines3.common.vec_env import VecEnv

from sb3_td3x.collect.checks import Observations
from sb3_td3x.observations import gymnasium_statistics
from sb3_td3x.observations.preprocessing import Moments
from sb3_td3x.records import generator_from

LONGEST_REPLAY = 10_000  # Steps. A longer episode is forgotten, so that memory stays flat.
FLOAT64 = np.dtype(np.float64)


def checksum(batch: Any, index: int) -> int:
    """That of one env's observation, as the networks would see it."""
    total = 0
    for part in batch.values() if type(batch) is dict else (batch,):
        total = zlib.crc32(part[index].astype(np.float32) if part.dtype == FLOAT64 else part[index], total)
    return total


@dataclass
class Episode:
    generator: dict[str, Any] | None = None  # The env's, before the reset. None if the episode cannot be replayed.
    moments: Moments | None = None  # Of Gymnasium's NormalizeObservation, at the same time.
    actions: bytes | bytearray = field(default_factory=bytearray)  # End to end, in the dtype of their space.
    checksums: list[int] = field(default_factory=list)  # Of the first observation, and of each one since.

    def record(self, action: bytes, observed: int) -> None:
        if len(self.checksums) > LONGEST_REPLAY:
            self.generator, self.actions, self.checksums = None, b"", []
        elif self.generator is not None:
            self.actions += action
            self.checksums.append(observed)


def before_reset(base: VecEnv, envs: list[int], seeds: list[int | None], is_normalized: bool) -> list[Episode]:
    """The episodes that some envs are about to begin."""
    episodes = [Episode() for _ in envs]
    for episode, own, seed in zip(episodes, base.get_attr("np_random", envs), seeds, strict=True):
        generator = own if seed is None else seeding.np_random(seed)[0]
        episode.generator = dict(generator.bit_generator.state) if isinstance(generator, np.random.Generator) else None
    for episode, running in zip(episodes, base.get_attr("obs_rms", envs) if is_normalized else (), strict=False):
        episode.moments = Moments.of(running)
    return episodes


def replay(base: VecEnv, index: int, episode: Episode) -> str | None:
    """Play an episode again in one env. Gives None, or why that failed."""
    if episode.generator is None:
        return f"the episode was not recorded, as its env is of another kind or it passed {LONGEST_REPLAY:,} steps"
    observations, space = Observations(base.observation_space), base.action_space
    seen, actions = observations.empty(1), np.frombuffer(bytes(episode.actions), space.dtype)
    base.set_attr("np_random", generator_from(episode.generator), index)
    if episode.moments is not None and gymnasium_statistics.has(base, "obs_rms"):
        gymnasium_statistics.write_one(base, "obs_rms", index, episode.moments)
    for step, expected in enumerate(episode.checksums):
        if step == 0:
            observation, ends = base.env_method("reset", indices=index)[0][0], []
        else:
            action = actions.reshape(-1, *space.shape or ())[step - 1].copy()
            observation, _, *ends, _ = base.env_method("step", action, indices=index)[0]
        observations.put(seen, 0, observation)
        if any(ends) or checksum(seen, 0) != expected:
            return f"env {index} did not repeat its episode, from step {step} of it"
    return None
