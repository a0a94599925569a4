"""Learning from the buffer alone, with SB3's callbacks and logs. Each update counts as a timestep."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from tqdm.auto import trange

from sb3_td3x.preprocessing import require_unscaled
from sb3_td3x.replay import access
from sb3_td3x.settings import number, whole_number


@contextmanager
def cloning(model: Any, bc_alpha: float) -> Iterator[None]:
    """Give the actor's loss its cloning term. This is model state, so that a subclass's ``train`` needs no argument."""
    model._bc_alpha = number("bc_alpha", bc_alpha)
    try:
        yield
    finally:
        del model._bc_alpha


def start(model: Any, gradient_steps: int, reset_num_timesteps: bool, tb_log_name: str) -> None:
    access.require_samples(model.replay_buffer)
    if model._vec_normalize_env is None:
        require_unscaled(model)
    model._start_counting(whole_number("gradient_steps", gradient_steps, 0), reset_num_timesteps, tb_log_name)
    model._restore_generators(carry_on=not reset_num_timesteps)


def run(model: Any, callback: BaseCallback, log_interval: int | None, progress_bar: bool) -> None:
    total_timesteps = model._total_timesteps
    callback.on_training_start({"self": model, "total_timesteps": total_timesteps}, globals())
    with trange(total_timesteps - model.num_timesteps, unit="update", disable=not progress_bar) as updates:
        for _ in updates:
            callback.on_rollout_start()
            model.num_timesteps += 1
            model._update_current_progress_remaining(model.num_timesteps, total_timesteps)
            model.train(gradient_steps=1, batch_size=model.batch_size)
            goes_on = callback.on_step()
            if log_interval and model.num_timesteps % log_interval == 0:
                model.dump_logs()
            if not goes_on:
                break
            callback.on_rollout_end()
    callback.on_training_end()
