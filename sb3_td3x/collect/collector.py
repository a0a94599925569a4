"""A model's dealings with its env: where it stands in it, each step, and what is stored of that step."""

import copy
import warnings
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.vec_env import VecEnv

from sb3_td3x.collect.exploration import noise_for_envs
from sb3_td3x.collect.position import Position, attributes
from sb3_td3x.collect.stream import Stream, ended_envs
from sb3_td3x.observations.gymnasium_vector import NO_STEP, GymnasiumVecEnv
from sb3_td3x.observations.normalizer import Normalizer
from sb3_td3x.observations.parts import each
from sb3_td3x.observations.wrappers import Outcome
from sb3_td3x.progress import Progress
from sb3_td3x.records import as_plain, from_plain
from sb3_td3x.replay.store import Store
from sb3_td3x.settings import Settings
from sb3_td3x.task import Task


@dataclass
class Visit:
    """The time that one call of ``learn()`` spends in one env."""

    stream: Stream
    first_attributes: dict[str, int] | None = None  # The env's, before this run reset it.
    is_settled: bool = False  # False while the env may have moved on from the last observations.


class Collector:
    def __init__(
        self, settings: Settings, task: Task, progress: Progress, store: Store, rng: np.random.Generator
    ) -> None:
        self._settings, self._task, self._progress, self._store, self._rng = settings, task, progress, store, rng
        self.last_obs: Any = None  # As the policy sees them. Setting None asks for new episodes.
        self.last_original_obs: Any = None  # As the buffer holds them.
        self.last_episode_starts: np.ndarray | None = None
        self.recent: np.ndarray | None = None  # With a history, the window's state.
        self._intended: np.ndarray | None = None  # In the midst of a step.
        self._visit: Visit | None = None
        self._left_at: Position | None = None  # Between visits.

    def position(self) -> Position | None:
        """None if there is no place from which the episodes could go on."""
        visit = self._visit
        if self.last_obs is None or (visit and (not visit.is_settled or visit.stream.was_used_elsewhere())):
            return None
        return self._left_at if visit is None else Position.of(visit.stream, visit.first_attributes)

    def is_in(self, env: VecEnv) -> bool:
        return self._visit is not None and self._visit.stream.env is env

    def enter(self, env: VecEnv, carry_on: bool, from_checkpoint: bool) -> None:
        """Carry on with the episodes in progress if the env is where they were left, and otherwise begin new ones.

        :param from_checkpoint: whether the env may be brought to that place, and a failure must be reported
        """
        position, had_begun = self.position() if carry_on else None, self.last_obs is not None
        self._visit = visit = Visit(Stream(env))
        self._settings.action_noise = noise_for_envs(self._settings.action_noise, env.num_envs)
        failure = (
            "it was saved in the middle of a step"
            if position is None
            else position.reach(visit.stream, from_checkpoint)
        )
        if position is not None and failure is None:
            visit.first_attributes = None if position.shows_state else position.attributes
            visit.stream.note_usage()
            visit.is_settled = True
            if from_checkpoint and (difference := position.difference(visit.stream.base)):
                warnings.warn(f"The resumed run may differ from an unbroken one: {difference}.", stacklevel=2)
            return
        if from_checkpoint and carry_on and had_begun:
            warnings.warn(f"The resumed run is not exact, and begins new episodes: {failure}.", stacklevel=2)
        if from_checkpoint and self._progress.num_timesteps + self._store.count():
            self.seed_afresh(env)
        self._begin_episodes(visit)

    def seed_afresh(self, env: VecEnv) -> None:
        """With the run's first seed, the env would repeat the start states that the run has met already."""
        env.seed(int(copy.deepcopy(self._rng).integers(2**31)))

    def leave(self) -> None:
        self._left_at, self._visit = self.position(), None

    def _begin_episodes(self, visit: Visit) -> None:
        stream, visit.is_settled, self._intended = visit.stream, False, None
        self._store.mark_break()
        visit.first_attributes = attributes(stream.base)
        self.last_obs = stream.reset(self._progress.num_timesteps)
        self.last_original_obs = stream.stored_observations(self.last_obs)
        self.last_episode_starts = np.ones(stream.env.num_envs, bool)
        self.recent = None if self._task.window is None else self._task.window.blank(stream.env.num_envs)
        if self._settings.action_noise is not None:
            self._settings.action_noise.reset()
        visit.is_settled = True

    def catch_up(self) -> None:
        """Begin new episodes if a callback has stepped or reset the env."""
        visit = self._visit
        assert visit is not None
        if not visit.is_settled or self.last_obs is None or visit.stream.was_used_elsewhere():
            self._begin_episodes(visit)

    def inputs(self) -> Any:
        """What the networks see at present."""
        window = self._task.window
        return self.last_obs if window is None else window.view(self.recent, self.last_obs)

    def remember_instead(self, intended: np.ndarray) -> None:
        """Keep this step's noise from the actor's history, though not from the buffer.

        The clone of a controller with integral action builds on its last action, and would sum the noise.
        """
        self._intended = np.array(intended)

    def step(self, actions: np.ndarray) -> Outcome:
        visit, timestep = self._visit, self._progress.num_timesteps + len(actions)
        assert visit is not None
        visit.is_settled = False
        outcome = visit.stream.step(actions, timestep)
        self._progress.num_timesteps = timestep
        return outcome

    def store(self, buffer: ReplayBuffer, actions: np.ndarray, outcome: Outcome, normalizer: Normalizer | None) -> None:
        assert self._visit is not None
        stream, (seen, rewards, dones, infos) = self._visit.stream, outcome
        remembered, self._intended = actions if self._intended is None else self._intended, None
        observations = stream.stored_observations(seen)
        next_observations, rewards = stream.stored_outcome(observations, rewards, dones, infos)
        step = [self.last_original_obs, next_observations, actions, rewards, dones, infos]
        if type(stream.base) is GymnasiumVecEnv and any(NO_STEP in info for info in infos):
            step = self._without_resets(*step)
        self._store.add(buffer, step, normalizer)
        if self.last_obs is None:  # A callback's set_env() clears it, to ask for a reset.
            return
        if (window := self._task.window) is not None:
            self.recent = window.remember(self.recent, self.last_obs, np.asarray(remembered, np.float32))
            for env in ended_envs(step[4]):  # These dones include the envs that were only resetting.
                self.recent[env] = 0
        self.last_obs, self.last_original_obs = seen, observations

    def _without_resets(self, *step: Any) -> list[Any]:
        """A buffer needs a transition from every env. One that was resetting repeats another's, as an episode alone."""
        *fields, dones, infos = step
        resetting = np.array([NO_STEP in info for info in infos])
        sources = np.arange(len(infos))
        sources[resetting] = self._rng.choice(sources[~resetting], resetting.sum())
        cut = resetting & ~dones[sources]
        infos = [
            infos[env] | {"TimeLimit.truncated": True} if cut[at] else infos[env] for at, env in enumerate(sources)
        ]
        return [*(each(lambda part: part[sources], field) for field in fields), dones | resetting, infos]

    def finish_step(self, dones: np.ndarray, action_noise: ActionNoise | None) -> int:
        """Gives the number of episodes that have ended."""
        assert self._visit is not None
        ended = ended_envs(dones)
        if ended and action_noise is not None:
            action_noise.reset(ended) if isinstance(action_noise, VectorizedActionNoise) else action_noise.reset()
        self._visit.is_settled = True
        return len(ended)

    def state_dict(self) -> dict[str, Any]:
        last = {name: vars(self)[name] for name in ("last_obs", "last_original_obs", "last_episode_starts")}
        return last | {"recent": self.recent, "position": as_plain(self.position())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last_obs, self.last_original_obs = state.get("last_obs"), state.get("last_original_obs")
        self.last_episode_starts = state.get("last_episode_starts")
        self.recent = from_plain(np.ndarray, state.get("recent"))
        self._left_at, self._visit = from_plain(Position, state.get("position")), None

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_left_at": self.position(), "_visit": None}
