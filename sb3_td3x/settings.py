"""Checks of a model's settings, run at construction and at load."""

import inspect
import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule

from sb3_td3x.algorithm.losses import PRIORITIZED_LOSSES
from sb3_td3x.algorithm.update import TARGET_RULES
from sb3_td3x.engines.selection import ENGINES
from sb3_td3x.policies import TD3XPolicy

LEAST_COUNTS = {
    "buffer_size": 1,
    "learning_starts": 0,
    "batch_size": 1,
    "gradient_steps": -1,
    "n_steps": 1,
    "policy_delay": 1,
}
LARGEST_NUMBERS = {  # None allows any finite one.
    "tau": 1,
    "gamma": 1,
    "target_policy_noise": None,
    "target_noise_clip": math.inf,
    "saturation_penalty": None,
    "exploration_correlation": 1,
    "recency_bias": None,
}
CHOICES = {
    "engine": ENGINES,
    "target_rule": TARGET_RULES,
    "prioritized_replay": (None, *PRIORITIZED_LOSSES),
    "optimize_memory_usage": (False, True),
    "normalize_rewards": (False, True),
}
SCHEDULED = ("learning_rate", "critic_learning_rate", "exploration_noise")


def own_copy(value: Any) -> Any:
    """``value`` with its dicts and lists copied, since SB3 edits the ones that it is given."""
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    return [own_copy(item) for item in value] if type(value) is list else value


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def whole_number(name: str, value: Any, least: int) -> int:
    """``value`` as an int. People write 1e6 for a million, so a whole float will do."""
    if not (_is_number(value) and least <= value < math.inf and value == int(value)):
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def number(name: str, value: Any, most: float | None = None) -> float:
    """``value`` as a float from 0 to ``most``, or as any finite one from 0 up."""
    if not (_is_number(value) and (0 <= value < math.inf if most is None else 0 <= value <= most)):
        allowed = "a finite number of at least 0" if most is None else f"a number in [0, {most}]"
        raise ValueError(f"{name} must be {allowed}, got {value!r}")
    return float(value)


def scheduled(name: str, setting: float | Callable[[float], float], progress_remaining: float) -> float:
    """The present value of a setting that is a number or a schedule."""
    value = float(setting(progress_remaining)) if callable(setting) else setting
    if not 0 <= value < math.inf:
        number(f"{name} at progress_remaining={progress_remaining:g}", value)
    return value


def written_schedules(settings: dict[str, Any]) -> dict[str, LinearSchedule]:
    """The schedules that a YAML file gives as ``{start: 1e-3, end: 1e-4}``, perhaps with an ``end_fraction``."""
    schedules = {}
    for name in SCHEDULED:
        if isinstance(ends := settings.get(name), dict):
            try:
                schedules[name] = LinearSchedule(**{"end_fraction": 1.0} | {key: float(ends[key]) for key in ends})
            except TypeError, ValueError:
                raise ValueError(f"{name} needs numbers for start and end, and takes only end_fraction too") from None
            if not schedules[name].end_fraction > 0:
                raise ValueError(f"{name} needs an end_fraction above 0")
            scheduled(name, schedules[name], 0)  # A bad end would otherwise show only late in the run.
    return schedules


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def _train_freq(value: Any) -> TrainFreq:
    count, *unit = value if isinstance(value, tuple | list) and value else (value, "step")
    if unit not in [[name] for known in TrainFrequencyUnit for name in (known, known.value)]:
        raise ValueError(f"train_freq must be a count, (count, 'step') or (count, 'episode'), got {value!r}")
    return TrainFreq(whole_number("train_freq", count, 1), TrainFrequencyUnit(unit[0]))


def _check_arguments(name: str, arguments: Any, taker: Any) -> None:
    if not isinstance(arguments, dict):
        raise ValueError(f"{name} must be a dict, got {arguments!r}")
    try:
        inspect.signature(taker).bind_partial(**arguments)
    except TypeError as error:
        raise ValueError(f"{name} does not suit {taker.__name__}: {error}") from None


def _check_buffer(model: Any) -> None:
    def the_default_buffer(handle_timeout_termination: bool) -> None:
        """The model decides the rest."""

    kind = model.replay_buffer_class
    if kind is not None and not isinstance(kind, type):
        raise ValueError(f"replay_buffer_class must be a class, got {kind!r}")
    _check_arguments("replay_buffer_kwargs", model.replay_buffer_kwargs, kind or the_default_buffer)
    if model.prioritized_replay == "lap" and kind is not None:
        raise ValueError(f"prioritized_replay='lap' needs the default buffer, not {kind.__name__}. Use 'pal'.")
    for name, default in (("n_steps", 1), ("recency_bias", 0)):
        if (value := getattr(model, name)) != default and kind is not None:
            message = f"{name}={value} is ignored: it applies to the default buffer, not {kind.__name__}."
            warnings.warn(message, stacklevel=5)


def _check_policy_kwargs(kwargs: dict[str, Any], policy_class: type) -> None:
    _check_arguments("policy_kwargs", kwargs, policy_class)
    if not issubclass(policy_class, TD3XPolicy):  # It may read these arguments in its own way.
        return
    whole_number("n_critics", kwargs.get("n_critics", 2), 1)
    for name in ("normalize_observations", "critic_layer_norm", "critic_forecasts"):
        _check_choice(name, kwargs.get(name, False), (False, True))
    net_arch = kwargs.get("net_arch") or []
    for widths in (net_arch.get("pi"), net_arch.get("qf")) if isinstance(net_arch, dict) else (net_arch,):
        if not isinstance(widths, list) or not all(isinstance(n, numbers.Integral) and int(n) > 0 for n in widths):
            raise ValueError(f"net_arch must be a list of positive widths, or one under 'pi' and 'qf', got {net_arch}")


def _check_action_noise(noise: Any, space: spaces.Box) -> None:
    if noise is not None and not (callable(noise) and hasattr(noise, "reset")):
        raise ValueError(f"action_noise must be an ActionNoise, got {noise!r}. A number belongs in exploration_noise.")
    noise = noise.base_noise if isinstance(noise, VectorizedActionNoise) else noise
    if isinstance(noise, NormalActionNoise | OrnsteinUhlenbeckActionNoise):
        for shape in (np.shape(noise._mu), np.shape(noise._sigma)):
            if any(size not in (1, wanted) for size, wanted in zip(shape[::-1], space.shape[::-1], strict=False)):
                raise ValueError(f"action_noise has shape {shape}, but actions have shape {space.shape}")


def check_settings(model: Any) -> None:
    """Raise a ValueError that names the first bad setting, and give the good ones their plain types."""
    space = model.action_space
    if not np.issubdtype(space.dtype, np.floating):
        raise ValueError(f"TD3X needs a floating-point Box action space, got dtype {space.dtype} in {space}")
    for name, least in LEAST_COUNTS.items():
        setattr(model, name, whole_number(name, getattr(model, name), least))
    model._stats_window_size = whole_number("stats_window_size", model._stats_window_size, 1)
    if model.seed is not None:
        model.seed = int(number("seed", whole_number("seed", model.seed, 0), most=2**32 - 1))
    for name, most in LARGEST_NUMBERS.items():
        setattr(model, name, number(name, getattr(model, name), most))
    for name in SCHEDULED:
        value = getattr(model, name)
        if callable(value):
            scheduled(name, value, 1.0)
        elif value is not None or name != "critic_learning_rate":
            setattr(model, name, number(name, value))
    model.train_freq = _train_freq(model.train_freq)
    if model.train_freq.unit is TrainFrequencyUnit.EPISODE and model.n_envs > 1 and model.env is not None:
        raise ValueError(f"train_freq can count episodes with one env only, got {model.n_envs} envs. Count steps.")
    for name, choices in CHOICES.items():
        _check_choice(name, getattr(model, name), choices)
    _check_policy_kwargs(model.policy_kwargs, model.policy_class)
    if model.target_rule == "double_q":
        _check_arguments("target_rule='double_q'", {"two_actors": True}, model.policy_class)
        if (n_critics := model.policy_kwargs.get("n_critics", 2)) != 2:
            raise ValueError(f"target_rule='double_q' needs n_critics=2, got {n_critics}")
    _check_action_noise(model.action_noise, space)
    _check_buffer(model)
