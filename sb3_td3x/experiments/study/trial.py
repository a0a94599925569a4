"""One run of a study: train, evaluate at intervals, and keep a checkpoint on this machine's disk."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv

from sb3_td3x import TD3X
from sb3_td3x.experiments.study.plan import Run
from sb3_td3x.value_bias import measure_values

Point = dict[str, float]  # "step", "return", "seconds" and, where values are measured, "estimated" and "true".
EVALUATION_SEEDS = 2**31  # Added to the run's seed, and so never a training seed.
_building = threading.Lock()  # First weights come from torch's global generator, which a worker's threads share.


def checkpoint_path(run: Run, folder: Path) -> Path:
    return folder / f"{run.digest()}.zip"


def _evaluate(run: Run, model: TD3X, env: VecEnv) -> Point:
    env.seed(EVALUATION_SEEDS + run.seed)
    returns, _ = evaluate_policy(model, env, run.eval_episodes)
    values = measure_values(model, env, run.value_episodes)._asdict() if run.value_episodes else {}
    return {"return": float(returns), **values}  # type: ignore[arg-type]


def execute(run: Run, folder: Path, save_seconds: float, report: Callable[[int], None]) -> list[Point]:
    """The run's evaluations, from step 0 on.

    :param save_seconds: a checkpoint follows the first evaluation after this much time
    :param report: told each step that has been evaluated
    """
    torch.set_num_threads(1)
    path, device = checkpoint_path(run, folder), run.settings.get("device", "cpu")
    with _building:
        model: Any = TD3X.load_checkpoint(path, run.task, device) if path.exists() else run.build()
    points: list[Point] = vars(model).setdefault("study_points", [])  # As an attribute, it is in the checkpoint.
    env, saved = model._wrap_env(make_vec_env(run.task)), time.monotonic()
    for step in [*range(0, run.steps, run.eval_every), run.steps][len(points) :]:
        start = time.monotonic()
        model.learn(step - model.num_timesteps, reset_num_timesteps=False)
        seconds = time.monotonic() - start + (points[-1]["seconds"] if points else 0)
        points.append({"step": step, "seconds": seconds, **_evaluate(run, model, env)})
        if time.monotonic() - saved >= save_seconds:
            model.save_checkpoint(path)
            saved = time.monotonic()
        report(step)
    env.close()
    model.env.close()
    return points
