"""One run of a study: train, evaluate at intervals, and keep a checkpoint on this machine's disk."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, override

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv

from sb3_td3x import TD3X
from sb3_td3x.callbacks.value_bias import measure_values
from sb3_td3x.experiments.study.plan import Run
from sb3_td3x.settings import SCHEDULED

type Point = dict[str, float]  # "step", "return", "seconds" and, where values are measured, "estimated" and "true".
EVALUATION_SEEDS = 2**31  # Added to the run's seed, and so never a training seed.


def checkpoint_path(run: Run, folder: Path) -> Path:
    return folder / f"{run.digest()}.zip"


def _evaluate(run: Run, model: Any, env: VecEnv) -> Point:
    env.seed(EVALUATION_SEEDS + run.seed)
    returns, _ = evaluate_policy(model, env, run.eval_episodes)
    values = measure_values(model, env, run.value_episodes)._asdict() if run.value_episodes else {}
    return {"return": float(returns), **values}  # type: ignore[arg-type]


class _Recorder(BaseCallback):
    """Evaluates between rollouts. A call of ``learn`` for each evaluation would start the schedules afresh."""

    model: Any

    def __init__(self, run: Run, path: Path, save_seconds: float, report: Callable[[int], None]) -> None:
        super().__init__()
        self.run, self.path, self.save_seconds, self.report = run, path, save_seconds, report
        self.steps = [*range(0, run.steps, run.eval_every), run.steps]

    @override
    def _on_training_start(self) -> None:
        self.points: list[Point] = vars(self.model).setdefault("study_points", [])  # So it is in the checkpoint.
        # Without a seed this would draw one from NumPy's global generator, which SB3's buffers sample with.
        self.env = self.model._wrap_env(make_vec_env(self.run.env.make, seed=0))
        self.resumed_at = self.saved_at = time.monotonic()

    def _is_over(self) -> bool:
        if (race := self.run.race) and self.points:
            last = self.points[-1]
            if last["return"] >= race.goal or last["seconds"] >= race.seconds:
                return True
        return len(self.points) == len(self.steps)

    @override
    def _on_rollout_start(self) -> None:
        while not self._is_over() and (step := self.steps[len(self.points)]) <= self.model.num_timesteps:
            seconds = time.monotonic() - self.resumed_at + (self.points[-1]["seconds"] if self.points else 0)
            self.points.append({"step": step, "seconds": seconds, **_evaluate(self.run, self.model, self.env)})
            if isinstance(self.model, TD3X) and time.monotonic() - self.saved_at >= self.save_seconds:
                self.model.save_checkpoint(self.path)
                self.saved_at = time.monotonic()
            self.report(step)
            self.resumed_at = time.monotonic()

    @override
    def _on_step(self) -> bool:
        return not self._is_over()

    @override
    def _on_training_end(self) -> None:
        self._on_rollout_start()
        self.env.close()


def _resume(run: Run, path: Path) -> TD3X:
    arguments = run.arguments()  # A saved class is found only once its module has been imported.
    schedules = {name: arguments[name] for name in SCHEDULED if callable(arguments.get(name))}  # As code, not as saved.
    return TD3X.load_checkpoint(path, run.env.make(), arguments["device"], **schedules)


def execute(run: Run, folder: Path, save_seconds: float, report: Callable[[int], None]) -> list[Point]:
    """The run's evaluations, from step 0 on.

    :param save_seconds: a checkpoint follows the first evaluation after this much time
    :param report: told each step that has been evaluated
    """
    torch.set_num_threads(1)
    path = checkpoint_path(run, folder)
    model: Any = _resume(run, path) if path.exists() else run.build()
    recorder = _Recorder(run, path, save_seconds, report)
    model.learn(run.steps - model.num_timesteps, recorder, reset_num_timesteps=False)
    model.env.close()
    return recorder.points
