"""The space that ``python -m rl_zoo3.train --algo td3x -optimize`` searches.

rl-zoo3 prints the best trial as Optuna holds it. So each name here is a key of a settings file and of ``-params``,
and each value is one that a shell, ``eval`` and YAML all let through.
"""

import ast
from typing import Any

import optuna

STRATEGIES = ["final", "episode", "future"]
# Keys that change one item of a dict argument, and keep its other items.
HOMES = {
    "net_arch": "policy_kwargs",
    "n_sampled_goal": "replay_buffer_kwargs",
    "goal_selection_strategy": "replay_buffer_kwargs",
}


def suggest(trial: optuna.Trial, her: bool) -> dict[str, Any]:
    """The trial's settings. Asking again gives the same ones."""
    trial.suggest_categorical("gamma", [0.95, 0.97, 0.98, 0.99, 0.995, 0.998, 0.999])
    trial.suggest_float("learning_rate", 5e-5, 3e-3, log=True)
    trial.suggest_float("critic_learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_float("tau", 0.002, 0.05, log=True)
    trial.suggest_float("exploration_noise", 0.05, 0.5, log=True)
    trial.suggest_float("target_policy_noise", 0.0, 0.4)
    trial.suggest_int("policy_delay", 1, 3)
    trial.suggest_categorical("batch_size", [64, 128, 256, 512])
    trial.suggest_categorical("net_arch", ["64,64", "256,256", "400,300"])
    if her:
        trial.suggest_int("n_sampled_goal", 1, 5)
        trial.suggest_categorical("goal_selection_strategy", STRATEGIES)
    else:
        trial.suggest_categorical("n_steps", [1, 3, 5])
    return trial.params


def sample(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    """The zoo's sampler. It cannot see the entry, so it gives only the settings that are whole arguments."""
    settings = suggest(trial, additional_args["using_her_replay_buffer"])
    return {name: value for name, value in settings.items() if name not in HOMES}


def convert(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """The settings of a stored trial."""
    settings = dict(sampled_params)
    if "horizon" in settings:  # From version 0.1, whose trials ran without the entry's policy_kwargs.
        settings["gamma"] = 1 - 1 / settings.pop("horizon")
        settings["policy_kwargs"] = {"net_arch": [int(width) for width in settings.pop("layers").split("x")]}
    return settings


def _layers(written: Any) -> Any:
    try:
        layers = ast.literal_eval(written) if isinstance(written, str) else written
    except ValueError, SyntaxError:
        raise ValueError(f"net_arch must be widths such as 256,256, got {written!r}") from None
    return list(layers) if isinstance(layers, tuple) else layers


def as_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """``settings`` with each key of ``HOMES`` moved into its argument."""
    arguments = dict(settings)
    for name, home in HOMES.items():
        if name in arguments:
            value = arguments.pop(name)
            arguments[home] = (arguments.get(home) or {}) | {name: _layers(value) if name == "net_arch" else value}
    return arguments
