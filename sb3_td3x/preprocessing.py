"""What SB3's wrappers do to observations before the policy sees them, as plain data that is saved with the model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage

from sb3_td3x.observations.parts import from_parts, parts
from sb3_td3x.rollout.wrappers import TRANSPARENT, layers


@dataclass
class Scaling:
    """``clip((x - mean) / deviation, -limit, limit)``, on the part of an observation that has this key."""

    key: str | None
    mean: np.ndarray
    deviation: np.ndarray
    limit: float


@dataclass
class Preprocessing:
    channels_last: list[str | None] = field(default_factory=list)  # The images whose channels are moved to the front.
    scalings: list[Scaling] = field(default_factory=list)  # Then these, in order.
    has_statistics: bool = False  # False while a VecNormalize has seen no observation.
    obstacle: str | None = None  # A wrapper that changes observations after a VecNormalize, in a way not described.

    def apply(self, observations: Any) -> Any:
        """From a batch of the env's observations to the policy's."""
        result = dict(parts(observations))
        for key in self.channels_last:
            result[key] = np.moveaxis(result[key], -1, 1)
        for one in self.scalings:
            result[one.key] = np.clip((result[one.key] - one.mean) / one.deviation, -one.limit, one.limit)
        return from_parts(result)


def describe(wrappers: list[Any]) -> Preprocessing:
    """Read some wrappers, listed from the outside in. One of another kind counts as the env, with all inside it."""
    found, other = Preprocessing(), None
    for wrapper in wrappers:
        if isinstance(wrapper, VecNormalize) and wrapper.norm_obs:
            statistics = parts(wrapper.obs_rms)
            found.scalings[:0] = [
                Scaling(key, np.array(running.mean), np.sqrt(running.var + wrapper.epsilon), wrapper.clip_obs)
                for key, running in statistics.items()
            ]
            found.has_statistics |= any(running.count >= 1 for running in statistics.values())
            found.obstacle = other
        elif type(wrapper) is VecTransposeImage and not wrapper.skip and other is None:
            found.channels_last = vars(wrapper).get("image_space_keys", [None])
        elif type(wrapper) not in TRANSPARENT and not isinstance(wrapper, VecNormalize):
            other = other or type(wrapper).__name__
    return found


def present(model: Any) -> Preprocessing | None:
    """That of the model's env, unless it lacks the statistics that the policy was trained with. None if unknown."""
    recorded, live = model._preprocessing, None if model.env is None else describe(layers(model.env))
    return recorded if live is None or (recorded and recorded.has_statistics and not live.has_statistics) else live


def require_unscaled(model: Any) -> None:
    """For a model that is about to learn from raw data, with no VecNormalize."""
    if model._preprocessing is not None and model._preprocessing.has_statistics:
        raise ValueError("The model was trained under VecNormalize. First give it an env with that wrapper.")
