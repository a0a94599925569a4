"""SB3's off-policy loop, with the same hooks and the same ``callback.locals``."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, Concatenate, override

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv
from tqdm.auto import trange

from sb3_td3x.background import Background
from sb3_td3x.contract.attributes import AttributeContract
from sb3_td3x.policies import normalizer_of
from sb3_td3x.progress import share_remaining
from sb3_td3x.settings import CountOrZero, checked


def _close_progress_bars(callback: BaseCallback) -> None:
    if isinstance(callback, ProgressBarCallback) and "pbar" in vars(callback):
        callback.pbar.close()
    for inner in callback.callbacks if isinstance(callback, CallbackList) else ():
        _close_progress_bars(inner)


def _without_foreign_record(info: dict[str, Any]) -> dict[str, Any]:
    is_record = isinstance(info["episode"], Mapping) and info["episode"].keys() >= {"r", "l"}
    return info if is_record else info | {"episode": None}


def between_updates[M: AttributeContract, **P, R](
    method: Callable[Concatenate[M, P], R],
) -> Callable[Concatenate[M, P], R]:
    """For a method that uses the networks or the buffer, and that a callback may call during background updates."""

    @wraps(method)
    def paused(model: M, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with model._state.still():
            return method(model, *args, **kwargs)

    return paused


class HookContract(AttributeContract):
    @contextmanager
    def _learning(self) -> Iterator[None]:
        """Leaves nothing open, however the call ends."""
        state, outer = self._state, self._state.cleanups
        with ExitStack() as state.cleanups:
            state.cleanups.callback(setattr, state, "cleanups", outer)
            state.cleanups.callback(state.log.close)
            state.cleanups.callback(state.collector.leave)
            yield

    def on_learning_exit(self, cleanup: Callable[[], object]) -> None:
        """Have something called when the present ``learn()`` or ``learn_offline()`` ends, even by an exception."""
        if self._state.cleanups is not None:
            self._state.cleanups.callback(cleanup)

    def _learn_online(
        self,
        total_timesteps: int,
        callback: MaybeCallback,
        log_interval: int | None,
        tb_log_name: str,
        reset_num_timesteps: bool,
        progress_bar: bool,
    ) -> None:
        state, settings = self._state, self._state.settings
        with self._learning(), ExitStack() as beside:
            if settings.background_updates:  # What is slow is done before the plant is reset.
                beside.enter_context(state.acting.on_copy(self.policy))
                state.learner.load_engine(self._networks())
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            callback.on_training_start(locals(), globals())
            background = beside.enter_context(self._updating_beside()) if settings.background_updates else None
            while state.progress.num_timesteps < total_timesteps:
                rollout = self.collect_rollouts(
                    self.env,  # type: ignore[arg-type]
                    callback=callback,
                    train_freq=settings.train_freq,
                    replay_buffer=state.store.buffer,
                    action_noise=settings.action_noise,
                    learning_starts=settings.learning_starts,
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    break
                gradient_steps = max(settings.gradient_steps, -settings.gradient_steps * rollout.episode_timesteps)
                is_due = gradient_steps > 0 and state.learner.is_ready(self.actor)
                if background is not None:
                    background.ask(gradient_steps if is_due else 0)
                elif is_due:
                    self.train(gradient_steps=gradient_steps, batch_size=settings.batch_size)
            beside.close()
            if log_interval and not self._episode_num and state.log.written_at < self.num_timesteps:
                with state.log.keeping_values():  # No episode has ended, so nothing else will write these.
                    self.dump_logs()
            callback.on_training_end()

    @contextmanager
    def _updating_beside(self) -> Iterator[Background]:
        state = self._state

        def update() -> None:
            self.train(gradient_steps=1, batch_size=self.batch_size)

        background = Background(update, lambda: self.policy, state.acting, state.store, state.log)
        try:
            state.acting.publish(self.policy)
            state.background = background
            with background.running():
                yield background
        finally:
            state.background = None

    def _learn_offline(
        self,
        updates: int,
        callback: MaybeCallback,
        log_interval: int | None,
        tb_log_name: str,
        reset_num_timesteps: bool,
        progress_bar: bool,
    ) -> None:
        """Each update counts as a timestep."""
        self._state.store.require_samples()
        updates = checked("gradient_steps", CountOrZero, updates)
        with self._learning(), trange(updates, unit="update", disable=not progress_bar) as bar:
            self._state.start(updates, reset_num_timesteps, tb_log_name)
            self._state.restore_generators(carry_on=not reset_num_timesteps)
            callback, total_timesteps = self._init_callback(callback), self._total_timesteps
            callback.on_training_start({"self": self, "total_timesteps": total_timesteps}, globals())
            for _ in bar:
                callback.on_rollout_start()
                self.num_timesteps += 1
                self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                self.train(gradient_steps=1, batch_size=self.batch_size)
                goes_on = callback.on_step()
                if log_interval and self.num_timesteps % log_interval == 0:
                    self.dump_logs()
                if not goes_on:
                    break
                callback.on_rollout_end()
            callback.on_training_end()

    @override
    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        callback = super()._init_callback(callback, progress_bar)
        self.on_learning_exit(partial(_close_progress_bars, callback))
        return callback

    @override
    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "TD3",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        # SB3's own version would reset the noise, and the env without noting how, so this replaces it whole.
        assert self.env is not None, "The model has no env: pass one to load() or set_env()."
        self._state.start(total_timesteps, reset_num_timesteps, tb_log_name)
        self._state.enter(self.env, self.policy, carry_on=not reset_num_timesteps)
        return self._total_timesteps, self._init_callback(callback, progress_bar)

    @override
    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Take the steps between two rounds of training. Callbacks read this method's variables, by SB3's names."""
        collector, num_collected_steps, num_collected_episodes = self._state.collector, 0, 0
        continue_training = True
        callback.on_rollout_start()
        while should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            if not collector.is_in(env):  # A callback has changed it.
                with self._state.still():
                    self._state.enter(env, self.policy, carry_on=True)
            collector.catch_up()
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = collector.step(actions)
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

    @override
    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the env, and the same scaled to [-1, 1] for the buffer."""
        state = self._state
        if state.learner.is_warming_up(self.actor, learning_starts):
            scaled = state.explorer.at_random((n_envs, *state.task.action_space.shape), action_noise)
        else:
            intended = self._scaled_prediction()
            scaled = state.explorer.around(intended, action_noise)
            if state.task.window is not None and state.learner.trust_radius() is not None:
                state.collector.remember_instead(intended)
        if state.background is not None:
            state.background.beat.note_action()
        return self.policy.unscale_action(scaled), scaled

    def _scaled_prediction(self) -> np.ndarray:
        collector = self._state.collector
        if self._has_stock_predict():
            scaled = self._state.acting.scaled(self.policy, collector.inputs())
            if scaled is not None:
                return scaled
        state = () if collector.recent is None else [(collector.recent,)]
        return self.policy.scale_action(self.predict(collector.last_obs, *state, deterministic=False)[0])  # type: ignore[misc]

    @abstractmethod
    def _has_stock_predict(self) -> bool:
        """If not, the model acts through the user's ``predict``, as in SB3."""

    @override
    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        # In a trust region the statistics stand still, since they are part of the anchor.
        normalizer = normalizer_of(self.policy) if self._state.learner.trust_radius() is None else None
        self._state.collector.store(replay_buffer, buffer_action, (new_obs, reward, dones, infos), normalizer)

    @override
    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        """SB3 takes any ``info["episode"]`` for a Monitor's record, and its log fails on an env's own counter."""
        super()._update_info_buffer([_without_foreign_record(one) if "episode" in one else one for one in infos], dones)

    def _finish_step(self, dones: np.ndarray, action_noise: ActionNoise | None, log_interval: int | None) -> int:
        """Gives the number of episodes that have ended."""
        state, progress = self._state, self._state.progress
        ended = state.collector.finish_step(dones, action_noise)
        self._update_current_progress_remaining(progress.num_timesteps, progress.total_timesteps)
        self._on_step()
        for _ in range(ended):
            progress.episode_num += 1
            if log_interval and progress.episode_num % log_interval == 0:
                self.dump_logs()
        if log_interval and state.log.is_overdue(progress.num_timesteps, log_interval, len(dones)):
            self.dump_logs()
        return ended

    @override
    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: float) -> None:
        self._state.progress.current_progress_remaining = share_remaining(num_timesteps, total_timesteps)

    @override
    def _update_learning_rate(self, optimizers: list[torch.optim.Optimizer] | torch.optim.Optimizer) -> None:
        optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
        self._state.learner.set_rates(optimizers, self.critic.optimizer, self.lr_schedule)

    @override
    def dump_logs(self) -> None:
        self._state.learner.record_diagnostics()
        self._state.log.written_at = self.num_timesteps
        super().dump_logs()
