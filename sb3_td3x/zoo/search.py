"""The space that ``python -m rl_zoo3.train --algo td3x -optimize`` searches."""

from typing import Any

import optuna
from rl_zoo3.hyperparams_opt import sample_her_params

LAYERS = {"64x64": [64, 64], "256x256": [256, 256], "400x300": [400, 300]}


def sample(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    """Constructor arguments for one trial."""
    trial.suggest_float("horizon", 20, 1000, log=True)
    trial.suggest_float("learning_rate", 5e-5, 3e-3, log=True)
    trial.suggest_float("critic_learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_float("tau", 0.002, 0.05, log=True)
    trial.suggest_float("exploration_noise", 0.05, 0.5, log=True)
    trial.suggest_float("target_policy_noise", 0.0, 0.4)
    trial.suggest_int("policy_delay", 1, 3)
    trial.suggest_categorical("batch_size", [64, 128, 256, 512])
    trial.suggest_categorical("layers", list(LAYERS))
    if not additional_args["using_her_replay_buffer"]:
        trial.suggest_categorical("n_steps", [1, 3, 5])
        return convert(trial.params)
    her = sample_her_params(trial, {}, additional_args["her_kwargs"])
    return convert(trial.params) | her


def convert(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """Constructor arguments from the values that Optuna has stored for a trial."""
    settings = dict(sampled_params)
    settings["gamma"] = 1 - 1 / settings.pop("horizon")
    settings["policy_kwargs"] = {"net_arch": LAYERS[settings.pop("layers")]}
    if her := {key: settings.pop(key) for key in ("n_sampled_goal", "goal_selection_strategy") if key in settings}:
        settings["replay_buffer_kwargs"] = her
    return settings
