"""Every setting, declared once: its type and range, its default and its meaning. Pydantic checks each assignment."""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Annotated, Any, Literal, override

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, SkipValidation, TypeAdapter, ValidationError
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule

from sb3_td3x.algorithm.rule import Rule


def own_copy(value: Any) -> Any:
    """``value`` with its dicts and lists copied, since SB3 edits the ones that it is given."""
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    return [own_copy(item) for item in value] if type(value) is list else value


def _no_text_or_flag(value: object) -> object:
    """Pydantic would read "8" and True as numbers."""
    return None if isinstance(value, str | bytes | bool | np.bool_) else value


def _as_frequency(value: object) -> TrainFreq:
    pair = value if isinstance(value, tuple | list) else (value, "step")
    return TrainFreq(*checked("train_freq", tuple[Count, TrainFrequencyUnit], pair))


def _as_noise(value: Any) -> object:
    if value is not None and not (callable(value) and hasattr(value, "reset")):
        raise ValueError
    return value


def _must_be(description: str, **limits: Any) -> Any:
    return Field(description=description, **limits)


_Numeric = BeforeValidator(_no_text_or_flag)
Count = Annotated[int, _must_be("a whole number of at least 1", ge=1), _Numeric]  # 1e6 will do for a million.
Span = Annotated[int, _must_be("a whole number from 1 to 10,000", ge=1, le=10_000), _Numeric]  # Of steps.
CountOrZero = Annotated[int, _must_be("a whole number of at least 0", ge=0), _Numeric]
Whole = Annotated[int, _must_be("a whole number"), _Numeric]
Size = Annotated[float, _must_be("a finite number of at least 0", ge=0, allow_inf_nan=False), _Numeric]
Positive = Annotated[float, _must_be("a finite number above 0", gt=0, allow_inf_nan=False), _Numeric]
Limit = Annotated[float, _must_be("a number of at least 0", ge=0), _Numeric]
Share = Annotated[float, _must_be("a number in [0, 1]", ge=0, le=1), _Numeric]
Flag = Annotated[
    bool, BeforeValidator(lambda value: None if isinstance(value, str) else value), _must_be("False or True")
]
Scheduled = Annotated[Size | Schedule, _must_be("a finite number of at least 0, or a schedule")]
ScheduledOrAuto = Annotated[
    Scheduled | Literal["auto"], _must_be('a finite number of at least 0, a schedule or "auto"')
]
ShareOrAuto = Annotated[Share | Literal["auto"], _must_be('a number in [0, 1], or "auto"')]
FlagOrFirst = Annotated[Flag | Literal["first"], _must_be('False, True or "first"')]
ScheduledOrNone = Annotated[Scheduled | None, _must_be("a finite number of at least 0, a schedule or None")]
Seed = Annotated[Annotated[CountOrZero, Field(lt=2**32)] | None, _must_be("a whole number in [0, 2**32), or None")]
Keywords = Annotated[dict[str, Any] | None, AfterValidator(lambda given: own_copy(given or {})), _must_be("a dict")]
Frequency = Annotated[Any, AfterValidator(_as_frequency), _must_be("a count, (count, 'step') or (count, 'episode')")]
Noise = Annotated[
    SkipValidation[ActionNoise | None],
    AfterValidator(_as_noise),
    _must_be("an ActionNoise or None (a number belongs in exploration_noise)"),
]


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config={"arbitrary_types_allowed": True})


def checked(name: str, kind: Any, value: object) -> Any:
    """``value`` as one of the kinds above, or a ValueError that names it."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        notes = [note.description for note in getattr(kind, "__metadata__", ()) if getattr(note, "description", None)]
        allowed = notes[-1] if notes else error.errors()[0]["msg"].removeprefix("Input should be ")
        raise ValueError(f"{name} must be {allowed}, got {value!r}") from None


def scheduled(name: str, setting: float | Callable[[float], float], progress_remaining: float) -> float:
    """The present value of a setting that is a number or a schedule."""
    value = float(setting(progress_remaining)) if callable(setting) else setting
    if not 0 <= value < math.inf:
        checked(f"{name} at progress_remaining={progress_remaining:g}", Size, value)
    return value


@dataclass
class Settings:
    """The first ones are SB3's, in its order and with its defaults."""

    learning_rate: Scheduled = field(default=1e-3, doc="the optimisers' rate, or a schedule")
    buffer_size: Count = field(default=1_000_000, doc="the number of transitions to keep, over all envs")
    learning_starts: CountOrZero = field(
        default=100, doc="the number of transitions to collect before updating, at random if the model is untrained"
    )
    batch_size: Count = field(default=256, doc="the number of transitions in an update")
    tau: Share = field(default=0.005, doc="how far each target moves towards its network, from 0 to 1")
    gamma: Share = field(default=0.99, doc="the discount")
    train_freq: Frequency = field(
        default=1, doc='train after this many steps, or after ``(count, "step")`` or ``(count, "episode")``'
    )
    gradient_steps: Whole = field(
        default=1, doc="the number of updates each time, or -k for k updates per transition collected"
    )
    action_noise: Noise = field(default=None, doc="one of SB3's noise objects, used in place of ``exploration_noise``")
    replay_buffer_class: Annotated[type | None, _must_be("a class or None")] = field(
        default=None, doc="a class to use in place of the default buffer, such as ``HerReplayBuffer``"
    )
    replay_buffer_kwargs: Keywords = field(default=None, doc="further arguments for the buffer")
    optimize_memory_usage: Flag = field(
        default=False, doc="store each observation once, which halves the buffer and slows it a little"
    )
    n_steps: Span = field(default=1, doc="the number of rewards to sum before the target's value takes over")
    policy_delay: Count = field(
        default=2, doc="the number of critic updates for each update of the actor and the targets"
    )
    target_policy_noise: Size = field(default=0.2, doc="the standard deviation of the noise on the target's action")
    target_noise_clip: Limit = field(default=0.5, doc="the limit of that noise")
    stats_window_size: Count = field(default=100, doc="the number of episodes in the logged means")
    tensorboard_log: SkipValidation[str | os.PathLike[str] | None] = field(
        default=None, doc="a folder for TensorBoard's logs"
    )
    policy_kwargs: Keywords = field(default=None, doc="the arguments of ``TD3XPolicy``, such as ``net_arch``")
    verbose: int = field(default=0, doc="0 for silence, and 1 for logs and the choice of engine")
    seed: Seed = field(default=None, doc="seeds the model, the env and the global generators")
    _: KW_ONLY
    rule: Annotated[type[Rule], _must_be("a subclass of sb3_td3x.Rule")] = field(
        default=Rule, doc="the losses to descend: a subclass of ``Rule``"
    )
    rule_kwargs: Keywords = field(default=None, doc="values or schedules for that class's own settings")
    exploration_noise: ScheduledOrAuto = field(
        default=0.1,
        doc="the standard deviation of Gaussian noise on the action scaled to [-1, 1], or a schedule. "
        '"auto" is 0.4 over the root of the number of actions. It falls if episodes terminate, or else has lulls.',
    )
    critic_learning_rate: ScheduledOrNone = field(default=None, doc="a separate rate or schedule for the critics")
    engine: Literal["auto", "compiled", "autograd"] = field(
        default="auto", doc='"compiled", "autograd", or "auto" for the compiled engine wherever it can serve'
    )
    target_rule: Literal["clipped_double_q", "double_dqn", "double_q"] = field(
        default="clipped_double_q",
        doc='TD3\'s "clipped_double_q", or one of the paper\'s baselines: "double_dqn" or "double_q"',
    )
    pessimism: ShareOrAuto = field(
        default=1.0,
        doc="where the target lies between the critics' mean, at 0, and TD3's minimum, at 1. "
        'Below 1, the actor climbs their mean. "auto" is 0.2, and rises towards 1 if episodes terminate.',
    )
    horizon_growth: Annotated[float, _must_be("a finite number of at least 1", ge=1, allow_inf_nan=False), _Numeric] = (
        field(default=1.0, doc="how many times longer the horizon ``1 / (1 - gamma)`` grows if episodes terminate")
    )
    schedule_half_life: Annotated[Count | None, _must_be("a whole number of at least 1, or None")] = field(
        default=None,
        doc="the number of updates after which schedules are halfway, whatever the calls of ``learn``. "
        "With None, they run their course in each call.",
    )
    cooldown: Share = field(
        default=0.0, doc="the last share of a long call of ``learn``, over which the learning rates fall to a tenth"
    )
    prioritized_replay: Literal["lap", "pal", None] = field(
        default=None, doc='"lap" to replay large errors more often, or "pal" to weight them more instead'
    )
    normalize_rewards: Flag = field(
        default=False, doc="whether the critics learn from rewards divided by their running size"
    )
    saturation_penalty: Size = field(
        default=0.0, doc="the weight, in the actor's loss, of the mean square of its outputs before tanh"
    )
    saturation_limit: Limit = field(
        default=4.0, doc="the size beyond which those outputs are pushed back, so that no actor sticks. inf for none."
    )
    exploration_correlation: Share = field(
        default=0.0, doc="how much of ``exploration_noise`` carries over to the next step, from 0 to 1"
    )
    recency_bias: Scheduled = field(
        default=0.0, doc="how strongly replay favours new transitions, or a schedule. At 0 it is uniform."
    )
    history: Span = field(
        default=1, doc="how many of the last observations the networks see, with the actions between them"
    )
    action_smoothness: Size = field(
        default=0.0, doc="the weight, in the actor's loss, of the mean square of its change from one step to the next"
    )
    trust_radius: Annotated[Limit | None, _must_be("a number of at least 0, or None")] = field(
        default=None,
        doc="how far online learning lets the scaled action stray from a slowly moving anchor. "
        "inf for no limit. None for none either, except after ``learn_offline``, when the log decides.",
    )
    background_updates: Flag = field(
        default=False, doc="whether ``learn`` updates on another thread, so that a real-time env never waits"
    )

    @override
    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, checked(name, KINDS[name], value) if name in KINDS else value)

    def state_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in KINDS}
        return values | {"train_freq": [self.train_freq[0], self.train_freq[1].value]}


KINDS = {setting.name: setting.type for setting in fields(Settings)}
SCHEDULED = tuple(name for name, kind in KINDS.items() if kind in (Scheduled, ScheduledOrNone, ScheduledOrAuto))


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
