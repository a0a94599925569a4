"""Learning from the buffer alone, with SB3's callbacks and logs. Each update counts as a timestep."""

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from tqdm.auto import trange


def run(model: Any, gradient_steps: int, callback: BaseCallback, log_interval: int | None, progress_bar: bool) -> None:
    """Callbacks find this function's variables in ``callback.locals``, with the model as ``self``."""
    total_timesteps = model._total_timesteps
    callback.on_training_start(locals() | {"self": model}, globals())
    with trange(gradient_steps, unit="update", disable=not progress_bar) as updates:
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
