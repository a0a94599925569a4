"""What SB3's wrappers do to observations and rewards before the policy sees them, as plain data."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage

from sb3_td3x.observations.parts import from_parts, parts
from sb3_td3x.observations.wrappers import TRANSPARENT, RewardNormalizer, replay_normalizer

# A subclass of VecNormalize that replaces one of these may do anything.
NORMALIZING_METHODS = ("reset", "step", "step_wait", "normalize_obs", "_normalize_obs", "normalize_reward")


@dataclass
class Moments:
    """The contents of a ``RunningMeanStd``, be it SB3's or Gymnasium's."""

    mean: np.ndarray
    var: np.ndarray
    count: float

    @classmethod
    def of(cls, running: Any) -> Self:
        return cls(np.array(running.mean), np.array(running.var), float(running.count))

    def copy_to[T](self, running: T) -> T:
        vars(running).update(mean=self.mean.copy()[()], var=self.var.copy()[()], count=self.count)
        return running


class Scaling(NamedTuple):
    """``clip((x - mean) / deviation, -limit, limit)``, on the part of an observation that has this key."""

    key: Hashable
    mean: np.ndarray
    deviation: np.ndarray
    limit: float


def _running_observations(wrapper: VecNormalize) -> dict[Hashable, RunningMeanStd]:
    return parts(wrapper.obs_rms) if wrapper.norm_obs else {}


def _is_blank(wrapper: VecNormalize) -> bool:
    """Whether it has been reset at most, and has not been given statistics by hand."""
    own = _running_observations(wrapper).values()
    return wrapper.ret_rms.count < 1 and not any(
        one.count < 1 and (np.any(one.mean) or np.any(one.var != 1)) for one in own
    )


@dataclass
class Normalization:
    """One ``VecNormalize``."""

    observations: dict[Hashable, Moments]
    clip_obs: float
    epsilon: float
    returns: Moments | None = None  # A model of format 1 has none.
    norm_reward: bool = False
    clip_reward: float = 0.0

    @classmethod
    def of(cls, wrapper: Any) -> Self:
        observations = {key: Moments.of(running) for key, running in _running_observations(wrapper).items()}
        rewards = Moments.of(wrapper.ret_rms), bool(wrapper.norm_reward), float(wrapper.clip_reward)
        return cls(observations, float(wrapper.clip_obs), float(wrapper.epsilon), *rewards)

    def fits(self, wrapper: VecNormalize) -> bool:
        shapes = {key: running.mean.shape for key, running in _running_observations(wrapper).items()}
        return shapes == {key: moments.mean.shape for key, moments in self.observations.items()}

    def copy_to(self, wrapper: VecNormalize) -> VecNormalize:
        for key, moments in self.observations.items():
            moments.copy_to(parts(wrapper.obs_rms)[key])
        if self.returns is not None:
            self.returns.copy_to(wrapper.ret_rms)
        return wrapper

    def as_wrapper(self) -> VecNormalize:
        """One around no env, which can only normalise."""
        wrapper, keys = object.__new__(VecNormalize), list(self.observations)
        vars(wrapper).update(vars(self), venv=None, class_attributes={}, norm_obs=bool(keys), norm_obs_keys=keys)
        wrapper.obs_rms, wrapper.ret_rms = from_parts({key: RunningMeanStd() for key in keys}), RunningMeanStd()
        return self.copy_to(wrapper)


@dataclass
class Preprocessing:
    channels_last: list[Hashable] = field(default_factory=list)  # The images whose channels are moved to the front.
    normalizers: list[Normalization] = field(default_factory=list)  # From the outside in.
    obstacle: str | None = None  # A wrapper that changes normalised observations in a way not described here.
    left_to_replay: Literal["nothing", "rewards", "all", "unknown"] = "nothing"  # What is stored unnormalised.
    gymnasium: dict[str, list[Moments | np.ndarray]] = field(default_factory=dict)  # See ``gymnasium_statistics``.
    learnt: bool = False  # Whether the policy has trained on this.

    def scalings(self) -> list[Scaling]:
        """In the order in which they apply."""
        return [
            Scaling(key, moments.mean, np.sqrt(moments.var + one.epsilon), one.clip_obs)
            for one in reversed(self.normalizers)
            for key, moments in one.observations.items()
        ]

    def apply(self, observations: Any) -> Any:
        """From a batch of the env's observations to the policy's."""
        result = dict(parts(observations))
        for key in self.channels_last:
            result[key] = np.moveaxis(result[key], -1, 1)
        for one in self.scalings():
            result[one.key] = np.clip((result[one.key] - one.mean) / one.deviation, -one.limit, one.limit)
        return from_parts(result)

    def give_to(self, wrappers: Sequence[VecNormalize], overwrite: bool) -> None:
        pairs = list(zip(self.normalizers, wrappers, strict=False))
        if len(self.normalizers) == len(wrappers) and all(saved.fits(wrapper) for saved, wrapper in pairs):
            for saved, wrapper in pairs:
                if overwrite or _is_blank(wrapper):
                    saved.copy_to(wrapper)
        elif overwrite:
            before, now = [bool(one.observations) for one in self.normalizers], [one.norm_obs for one in wrappers]
            raise ValueError(
                f"The checkpoint's env had {len(before)} VecNormalize wrappers with norm_obs={before}, "
                f"and this env has {len(now)} with {now}, or they see other observations. Wrap it as before."
            )


def _is_stock(wrapper: VecNormalize) -> bool:
    methods = (vars(wrapper).get(name) or getattr(type(wrapper), name) for name in NORMALIZING_METHODS)
    return list(methods) == [getattr(VecNormalize, name) for name in NORMALIZING_METHODS]


def describe(chain: list[VecEnv]) -> Preprocessing:
    """Read an env's layers, listed from the outside in. One of another kind counts as the env, with all inside it."""
    found, other, sampler = Preprocessing(), None, replay_normalizer(chain[0])
    if sampler is not None:
        found.left_to_replay = "rewards" if isinstance(sampler, RewardNormalizer) else "all"
    for layer in chain:
        if isinstance(layer, VecNormalize):
            found.normalizers.append(Normalization.of(layer))
            if not _is_stock(layer):
                other, found.left_to_replay = other or type(layer).__name__, "unknown"
            found.obstacle = other if layer.norm_obs else found.obstacle
        elif type(layer) is VecTransposeImage and not layer.skip and other is None:
            found.channels_last = vars(layer).get("image_space_keys", [None])
        elif type(layer) not in TRANSPARENT:
            other = other or type(layer).__name__
    return found
