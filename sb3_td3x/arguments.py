"""The constructor's arguments: their signature, made from the settings, and the checks that involve several of them."""

import functools
import inspect
import warnings
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Concatenate

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from pydantic import Field, InstanceOf
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise, VectorizedActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, TrainFrequencyUnit

from sb3_td3x.algorithm.context import own_settings
from sb3_td3x.policies import TD3XPolicy
from sb3_td3x.settings import SCHEDULED, Count, Flag, FlagOrFirst, Positive, Settings, checked, scheduled
from sb3_td3x.task import Task

type AnyEnv = GymEnv | VectorEnv | str
Widths = Annotated[list[Count], Field(strict=True, description="a list of positive widths")]
POLICY_KINDS: dict[str, Any] = {"n_critics": Count, "normalize_observations": Flag, "critic_forecasts": Flag}
POLICY_KINDS |= {"critic_layer_norm": FlagOrFirst, "critic_gain": Positive}


@dataclass
class _Subject:
    policy: str | type[BasePolicy] = field(doc='"MlpPolicy", "CnnPolicy", "MultiInputPolicy" or a policy class')
    env: AnyEnv | None = field(
        doc="an env, a vector env of SB3 or Gymnasium, or an id. Its actions must be a finite floating-point Box."
    )


@dataclass
class Arguments(Settings, _Subject):
    """The policy and the env, then the settings, and then these."""

    device: torch.device | str = field(default="auto", doc='a torch device, or "auto" for CUDA where there is one')
    _init_setup_model: bool = True


def describe_arguments() -> str:
    return "".join(f":param {one.name}: {one.doc}\n" for one in fields(Arguments) if one.doc)


def spelt_out[**P, R](
    record: Callable[P, R],
) -> Callable[[Callable[[Any, R], None]], Callable[Concatenate[Any, P], None]]:
    """Give ``method(self, record)`` the signature of the record's own constructor."""

    def decorate(method: Callable[[Any, R], None]) -> Callable[Concatenate[Any, P], None]:
        @functools.wraps(method, assigned=("__module__", "__name__", "__qualname__"))
        def with_fields(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> None:
            method(self, record(*args, **kwargs))

        signature = inspect.signature(vars(record)["__init__"])
        plain = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
        vars(with_fields)["__signature__"] = signature.replace(parameters=plain)
        return with_fields

    return decorate


def signature_of(taker: Callable[..., object]) -> inspect.Signature:
    """A user's annotations may name what is imported only under ``TYPE_CHECKING``, so they are not evaluated."""
    return inspect.signature(taker, annotation_format=Format.FORWARDREF)


def _check_keywords(name: str, keywords: dict[str, Any], taker: Callable[..., object]) -> None:
    try:
        signature_of(taker).bind_partial(**keywords)
    except TypeError as error:
        raise ValueError(f"{name} does not suit {taker.__name__}: {error}") from None


def _check_buffer(settings: Settings) -> None:
    def the_default_buffer(handle_timeout_termination: bool) -> None:
        """The model decides the rest."""

    kind = settings.replay_buffer_class
    _check_keywords("replay_buffer_kwargs", settings.replay_buffer_kwargs or {}, kind or the_default_buffer)
    if settings.prioritized_replay == "lap" and kind is not None:
        raise ValueError(f"prioritized_replay='lap' needs the default buffer, not {kind.__name__}. Use 'pal'.")
    if settings.background_updates and kind is not None and issubclass(kind, HerReplayBuffer):
        raise ValueError("background_updates cannot use HerReplayBuffer, which would call the env from another thread.")
    if settings.history > 1 and kind is not None:
        raise ValueError(f"history={settings.history} needs the default buffer, not {kind.__name__}.")
    for name, default in (("n_steps", 1), ("recency_bias", 0)):
        if (value := getattr(settings, name)) != default and kind is not None:
            message = f"{name}={value} is ignored: it applies to the default buffer, not {kind.__name__}."
            warnings.warn(message, stacklevel=2)


def _check_policy(settings: Settings, policy_class: type) -> None:
    keywords = settings.policy_kwargs or {}
    _check_keywords("policy_kwargs", keywords, policy_class)
    if issubclass(policy_class, TD3XPolicy):  # Another class may read these arguments in its own way.
        for name in keywords.keys() & POLICY_KINDS:
            checked(name, POLICY_KINDS[name], keywords[name])
        layers: Any = keywords.get("net_arch") or []
        for key in ("pi", "qf") if isinstance(layers, dict) else ():
            checked(f"net_arch[{key!r}]", Widths, layers.get(key))
        checked(
            "net_arch", Annotated[Widths | InstanceOf[dict], Field(description="a list of positive widths")], layers
        )
    if "history" in keywords and issubclass(policy_class, TD3XPolicy):
        raise ValueError("history is an argument of the model itself. Take it out of policy_kwargs.")
    if settings.history > 1:
        if not issubclass(policy_class, TD3XPolicy):
            raise ValueError(f"history={settings.history} needs a TD3XPolicy, not {policy_class.__name__}.")
        _check_keywords(f"history={settings.history}", {"history": settings.history}, policy_class)
    if settings.target_rule == "double_q":
        _check_keywords("target_rule='double_q'", {"two_actors": True}, policy_class)
        if (n_critics := keywords.get("n_critics", 2)) != 2:
            raise ValueError(f"target_rule='double_q' needs n_critics=2, got {n_critics}")


def _check_actions(space: spaces.Box, noise: object) -> None:
    if not np.issubdtype(space.dtype, np.floating):
        raise ValueError(f"TD3X needs a floating-point Box action space, got dtype {space.dtype} in {space}")
    noise = noise.base_noise if isinstance(noise, VectorizedActionNoise) else noise
    if isinstance(noise, NormalActionNoise | OrnsteinUhlenbeckActionNoise):
        for shape in (np.shape(noise._mu), np.shape(noise._sigma)):
            if any(size not in (1, wanted) for size, wanted in zip(shape[::-1], space.shape[::-1], strict=False)):
                raise ValueError(f"action_noise has shape {shape}, but actions have shape {space.shape}")


def check_together(settings: Settings, task: Task, policy_class: type) -> None:
    """Raise a ValueError that names the first setting that does not suit the others, the env or the policy."""
    _check_actions(task.action_space, settings.action_noise)
    for name in SCHEDULED:
        if callable(schedule := getattr(settings, name)):
            scheduled(name, schedule, 1.0)
    if settings.train_freq[1] is TrainFrequencyUnit.EPISODE and task.n_envs > 1 and task.env is not None:
        raise ValueError(f"train_freq can count episodes with one env only, got {task.n_envs} envs. Count steps.")
    own_settings(settings.rule, settings.rule_kwargs or {})
    _check_policy(settings, policy_class)
    _check_buffer(settings)
