"""SB3's off-policy loop, with the same hooks and the same ``callback.locals``, made to store what really happened."""

import math
import time
from collections import deque
from typing import Any, Self

import numpy as np
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, Schedule, TrainFreq
from stable_baselines3.common.utils import configure_logger, should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_td3x import exploration
from sb3_td3x.observations.normalizer import Normalizer
from sb3_td3x.replay import access
from sb3_td3x.replay.buffer import Buffer
from sb3_td3x.rollout.bookmark import Bookmark, Journal, Tripwire
from sb3_td3x.rollout.stream import Stream, ended_envs
from sb3_td3x.rollout.wrappers import replay_normalizer
from sb3_td3x.settings import scheduled


class RolloutAlgorithm(OffPolicyAlgorithm):
    """The half of TD3X that meets the env: warm-up, exploration, storing, and when to train."""

    exploration_noise: float | Schedule
    exploration_correlation: float
    _noise: Any = None  # The last step's, before it was scaled.
    _vec_normalize_env: Any  # What normalises samples, which SB3 takes to be the VecNormalize.
    _last_obs: Any
    _rng: np.random.Generator
    _stream: Stream | None = None  # Set while learning.
    _journal: Journal | None = None
    _bookmark: Bookmark | None = None  # Where the env was left.
    _may_replay = False  # Whether a new env may be brought to the bookmark.
    _in_step = False  # Whether the env may have moved on from ``_last_obs``.

    @property
    def replay_buffer(self) -> Any:
        """Made when first needed, so that a model loaded for prediction has none."""
        if vars(self).get("replay_buffer") is None:
            self.replay_buffer = access.make_buffer(self)
        return vars(self)["replay_buffer"]

    @replay_buffer.setter
    def replay_buffer(self, buffer: Any) -> None:
        vars(self)["replay_buffer"] = buffer

    @property
    def _normalizer(self) -> Normalizer | None:
        """The policy's own. Asking a module for an attribute that it lacks would be slow."""
        normalizer = self.policy._modules.get("normalizer")
        return normalizer if isinstance(normalizer, Normalizer) else None

    def _prepare_buffer(self) -> None:
        """Get ready to store transitions."""
        if isinstance(self.replay_buffer, Buffer) and isinstance(self._vec_normalize_env, VecNormalize):
            self.replay_buffer.keep_float64()
        self._prime_normalizer()

    def _prime_normalizer(self) -> None:
        """Show a normaliser that has seen nothing yet what was loaded or put into the buffer."""
        if self._normalizer is not None and self._normalizer.is_blank() and self.replay_buffer.size():
            self._show_normalizer(access.stored_observations(self.replay_buffer))

    def _show_normalizer(self, stored: Any) -> None:
        """Count observations in, given as the buffer holds them."""
        if self._normalizer is not None:
            self._normalizer.update(BaseBuffer._normalize_obs(stored, self._vec_normalize_env))

    def _is_trained(self) -> bool:
        # set_parameters() brings the optimisers' state without the count of updates.
        return self._n_updates > 0 or bool(self.actor.optimizer.state)  # type: ignore[union-attr]

    def _experience(self) -> int:
        """The transitions that count towards ``learning_starts``."""
        buffer = self.replay_buffer
        stored = buffer.size() * self.n_envs
        return max(stored, self.num_timesteps) if buffer.full else stored

    def _is_ready_to_train(self) -> bool:
        if self._is_trained():  # It needs no warm-up, but updates on a nearly empty buffer would ruin it.
            enough = self.replay_buffer.full or self._experience() >= self.learning_starts
        else:
            enough = self._experience() > self.learning_starts
        return enough and access.can_sample(self.replay_buffer)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "TD3",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Collect experience and train on it.

        :param total_timesteps: how many env steps to take, over all envs
        :param callback: called at every step
        :param log_interval: the number of episodes between logs
        :param tb_log_name: the run's name in TensorBoard
        :param reset_num_timesteps: False to carry on with the count, the schedules and the episodes of the last call
        :param progress_bar: whether to show one
        """
        try:
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            assert self.env is not None
            callback.on_training_start(locals(), globals())
            while self.num_timesteps < total_timesteps:
                rollout = self.collect_rollouts(
                    self.env,
                    callback=callback,
                    train_freq=self.train_freq,  # type: ignore[arg-type]
                    replay_buffer=self.replay_buffer,
                    action_noise=self.action_noise,
                    learning_starts=self.learning_starts,
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    break
                gradient_steps = rollout.episode_timesteps if self.gradient_steps < 0 else self.gradient_steps
                if gradient_steps > 0 and self._is_ready_to_train():
                    self.train(gradient_steps=gradient_steps, batch_size=self.batch_size)
            callback.on_training_end()
        finally:
            self._bookmark, self._stream = self._present_bookmark(), None
        return self

    def _present_bookmark(self) -> Bookmark | None:
        if self._in_step or self._last_obs is None:
            return None
        if self._stream is None or self._journal is None:
            return self._bookmark
        if self._tripwire.tripped():
            return None
        return Bookmark(self._stream.env, self._journal, self._stream.base_observations)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "TD3",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        assert self.env is not None, "The model has no env: pass one to load() or set_env()."
        # SB3's own version would reset the noise, and the env without noting how, so this replaces it whole.
        self._start_counting(total_timesteps, reset_num_timesteps, tb_log_name)
        self._enter_env(self.env, carry_on=not reset_num_timesteps)
        return self._total_timesteps, self._init_callback(callback, progress_bar)

    def _start_counting(self, steps: int, reset_num_timesteps: bool, tb_log_name: str) -> None:
        """Set up the counters, the schedules and the log for a run of that many more steps."""
        if reset_num_timesteps:
            self.num_timesteps = self._episode_num = 0
        if reset_num_timesteps or self.ep_info_buffer is None:
            self.ep_info_buffer, self.ep_success_buffer = deque(), deque()
        self.ep_info_buffer = deque(self.ep_info_buffer, self._stats_window_size)
        self.ep_success_buffer = deque(self.ep_success_buffer or (), self._stats_window_size)
        self.start_time, self._num_timesteps_at_start = time.time_ns(), self.num_timesteps
        self._total_timesteps = self.num_timesteps + steps
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)

    def _enter_env(self, env: VecEnv, carry_on: bool) -> None:
        """Carry on with the episodes in progress if the env is where they were left, and otherwise begin new ones."""
        bookmark = self._present_bookmark() if carry_on else None
        self._in_step = True
        self._stream, self._tripwire = Stream(env), Tripwire(env)
        self._vec_normalize_env = self._stream.normalizer
        self.action_noise = exploration.noise_for_envs(self.action_noise, env.num_envs)
        self._prepare_buffer()
        if bookmark is not None and bookmark.resume(env, self._may_replay):
            self._journal, self._stream.base_observations = bookmark.journal, bookmark.observations
        else:
            self._begin_episodes(self._stream)
        self._tripwire.arm()
        self._in_step = self._may_replay = False

    def _begin_episodes(self, stream: Stream) -> None:
        self._in_step = True
        access.mark_break(self.replay_buffer)
        self._journal = Journal(stream.env)
        self._last_obs = stream.reset(self.num_timesteps)
        self._last_original_obs = stream.stored_observations(self._last_obs)
        self._last_episode_starts = np.ones(self.n_envs, bool)
        self._journal.begin(self._tripwire.base, list(range(self.n_envs)), stream.base_observations)
        if self.action_noise is not None:
            self.action_noise.reset()

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: Any,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Take the steps between two rounds of training. Callbacks read this method's variables, by SB3's names."""
        num_collected_steps = num_collected_episodes = 0
        continue_training = True
        callback.on_rollout_start()
        while should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            self._catch_up(env)
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = self._step_env(actions)
            num_collected_steps += 1
            try:
                callback.update_locals(locals())
                continue_training = bool(callback.on_step())  # It may edit the step, so storing comes after.
            finally:
                self._update_info_buffer(infos, dones)
                self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
                num_collected_episodes += self._finish_step(dones, action_noise, log_interval)
            if not continue_training:
                break
        else:
            callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _catch_up(self, env: VecEnv) -> None:
        """Begin new episodes if a callback has changed the env or run episodes in it."""
        if self._stream is None or env is not self._stream.env:
            self._enter_env(env, carry_on=True)
        elif self._in_step or self._last_obs is None or self._tripwire.tripped():
            self._begin_episodes(self._stream)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the env, and the same scaled to [-1, 1] for the buffer."""
        if not self._is_trained() and self._experience() < learning_starts:
            scaled = exploration.warm_up_actions(self._rng, (n_envs, *self.action_space.shape))  # type: ignore[misc]
        else:
            scaled = self._scaled_prediction(self._last_obs)
            if action_noise is None:
                deviation = scheduled("exploration_noise", self.exploration_noise, self._current_progress_remaining)
                self._noise = exploration.next_noise(self._rng, scaled.shape, self._noise, self.exploration_correlation)
                scaled = exploration.add_noise(scaled, deviation * self._noise)
        if action_noise is not None:
            scaled = exploration.add_noise(scaled, action_noise())
        if math.isnan(np.add.reduce(scaled, None)):
            raise ValueError(
                f"The action at step {self.num_timesteps} is NaN: the actor has diverged, or the noise has."
            )
        return self.policy.unscale_action(scaled), scaled

    def _scaled_prediction(self, observations: Any) -> np.ndarray:
        return self.policy.scale_action(self.predict(observations, deterministic=False)[0])

    def _step_env(self, actions: np.ndarray) -> Any:
        assert self._stream is not None and self._journal is not None
        self._in_step = True
        self._journal.record(actions)
        result = self._stream.step(actions, self.num_timesteps + self.n_envs)
        self.num_timesteps += self.n_envs
        if ended := ended_envs(result[2]):
            self._journal.begin(self._tripwire.base, ended, self._stream.base_observations)
        self._tripwire.arm()
        return result

    def _store_transition(
        self,
        replay_buffer: Any,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        assert self._stream is not None
        observations = self._stream.stored_observations(new_obs)
        next_observations, reward = self._stream.stored_outcome(observations, reward, dones, infos)
        replay_buffer.add(self._last_original_obs, next_observations, buffer_action, reward, dones, infos)
        self._show_normalizer(self._last_original_obs)
        if self._last_obs is not None:  # A callback's set_env() clears it, to ask for a reset.
            self._last_obs, self._last_original_obs = new_obs, observations

    def _finish_step(self, dones: np.ndarray, action_noise: ActionNoise | None, log_interval: int | None) -> int:
        """Update the counters, the noise and the log. Returns the number of episodes that ended."""
        self._in_step = False
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._on_step()
        ended = ended_envs(dones)
        for env in ended:
            self._episode_num += 1
            if isinstance(action_noise, VectorizedActionNoise):
                action_noise.reset([env])
            elif action_noise is not None:
                action_noise.reset()
            if log_interval and self._episode_num % log_interval == 0:
                self.dump_logs()
        return len(ended)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can run past the total, where a linear schedule would turn negative.
        self._current_progress_remaining = max(0.0, 1 - num_timesteps / total_timesteps) if total_timesteps else 1.0

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Train on another env, which has the same spaces and the same number of envs."""
        super().set_env(env, force_reset)
        assert self.env is not None
        self._vec_normalize_env = replay_normalizer(self.env)
        access.attach_env(vars(self).get("replay_buffer"), self.env)

    def get_vec_normalize_env(self) -> VecNormalize | None:
        return None if self.env is None else unwrap_vec_normalize(self.env)
