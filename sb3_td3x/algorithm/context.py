"""What a rule has to work with: the networks, its settings, random draws and the log."""

import functools
import inspect
from annotationlib import Format, get_annotations
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_td3x.engines import Engine, Network
from sb3_td3x.observations.parts import Columns

type Observations = Any  # A tensor, or a dict of them.


class Options(NamedTuple):
    """The model's settings that decide which terms a loss has."""

    target_rule: str = "clipped_double_q"
    prioritized_replay: str | None = None
    pools_critics: bool = False
    penalizes_saturation: bool = False
    limits_saturation: bool = False
    smooths_actions: bool = False
    # What the actor is tied to. Offline it is the logged actions, by TD3+BC's loss or within a radius.
    anchor: Literal["td3_bc", "log", "target", None] = None
    holds_actor: bool = False  # Only the critics learn.
    forecast_columns: tuple[Columns, ...] = ()  # The values of an observation whose change the critics forecast.


class Numbers[Number](NamedTuple):
    """The model's settings that are numbers in a loss. A rule gets them as tensors, so a recording sees each change."""

    gamma: Number
    tau: Number
    actor_tau: Number  # Far smaller than tau while the actor's target is its anchor.
    target_policy_noise: Number
    target_noise_clip: Number
    pessimism: Number
    saturation_penalty: Number
    saturation_limit: Number
    action_smoothness: Number
    bc_alpha: Number
    trust_radius: Number


@dataclass
class Context:
    """What an update and its rule share."""

    engine: Engine
    rng: np.random.Generator
    options: Options
    numbers: Numbers[Tensor]
    actor_index: int = 0
    successors: Observations = None  # One step after the batch's observations, where n-step returns look further.
    results: dict[str, Tensor] = field(default_factory=dict)  # Scalars for the log, and arrays for the learner.


class BaseRule:
    """A rule without its losses.

    Annotate a class attribute, as in ``weight: float = 0.1``, to make it a setting, which the model's ``rule_kwargs``
    can change. Where its default is a float it may also be a schedule, and the rule sees it as a tensor.
    """

    #: Whether the losses read only the batch, the networks, the settings and the rule's own draws, and do the same
    #: each time. The compiled engine then records them once, and replays them. Subclasses do not inherit the claim.
    replayable: ClassVar[bool] = False

    def __init__(self, context: Context) -> None:
        self._context = context

    def setup(self) -> None:
        """Called once, before the first update, when the networks and the settings are there."""

    @property
    def actors(self) -> list[Network]:
        """The actor, and with ``target_rule="double_q"`` the second one."""
        return [actor for actor, _ in self._context.engine.pairs[:-1]]

    @property
    def actor_index(self) -> int:
        """Which of ``actors`` is ``actor``. ``actor_loss`` is called for each."""
        return self._context.actor_index

    @property
    def actor(self) -> Network:
        """``actor(observations)`` gives actions in [-1, 1]."""
        return self._context.engine.pairs[self.actor_index][0]

    @property
    def actor_target(self) -> Network:
        return self._context.engine.pairs[self.actor_index][1]

    @property
    def critic(self) -> Network:
        """``critic(observations, actions)`` gives a tensor for each critic, and ``critic.q1_forward`` the first's."""
        return self._context.engine.pairs[-1][0]

    @property
    def critic_target(self) -> Network:
        return self._context.engine.pairs[-1][1]

    @property
    def settings(self) -> Numbers[Tensor]:
        """The model's ``gamma``, ``tau``, ``target_policy_noise`` and so on, as tensors."""
        return self._context.numbers

    @property
    def options(self) -> Options:
        return self._context.options

    def randn_like(self, like: Tensor) -> Tensor:
        """Standard normal values from the model's own generator, which is seeded and saved with it."""
        return self._context.engine.draw(self._context.rng, "standard_normal", like.shape)

    def rand_like(self, like: Tensor) -> Tensor:
        """Values in [0, 1) from the same generator."""
        return self._context.engine.draw(self._context.rng, "random", like.shape)

    def log(self, name: str, value: Tensor | float) -> None:
        """Log the mean of ``value``, over its elements and over a run of updates, as ``train/<name>``."""
        mean = torch.as_tensor(value).detach().float()
        self._context.results.setdefault(f"train/{name}", mean.mean() if mean.ndim else mean.clone())

    def report(
        self, *, values: Tensor | None = None, errors: Tensor | None = None, actions: Tensor | None = None
    ) -> None:
        """Show the model what a loss saw. The stock losses do, so only one that replaces them needs to.

        :param values: the critics', of shape (batch, critics), for ``train/q_mean`` and ``train/q_gap``
        :param errors: of the same shape, for the priorities of ``prioritized_replay="lap"``
        :param actions: the actor's own, for ``train/saturated_actions``
        """
        for name, tensor in {"values": values, "errors": errors, "actions": actions}.items():
            if tensor is not None:
                self._context.results.setdefault(name, tensor.detach())

    def state_dict(self) -> dict[str, Any]:
        """Whatever the rule carries from one update to the next, as numbers, strings and tensors. It is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of ``state_dict``. It is called after ``setup``."""


@functools.cache
def _setting_names(rule: type[BaseRule]) -> tuple[str, ...]:
    annotations = (get_annotations(base, format=Format.STRING) for base in reversed(rule.__mro__))
    names = dict.fromkeys(name for found in annotations for name, kind in found.items() if "ClassVar" not in kind)
    return tuple(name for name in names if name != "replayable" and not name.startswith("_") and hasattr(rule, name))


def own_settings(rule: type[BaseRule], given: dict[str, Any]) -> dict[str, Any]:
    """A rule's settings: the given ones, and the defaults of the others."""
    names = _setting_names(rule)  # type: ignore[arg-type]
    for name in given:
        if name not in names:
            raise ValueError(
                f"rule_kwargs has {name!r}, and the settings of {rule.__name__} are {list(names)}. "
                f"A setting is a class attribute with an annotation and a default, such as `{name}: float = 0.1`."
            )
    return {name: given[name] if name in given else inspect.getattr_static(rule, name) for name in names}
