"""Names what an env gets wrong, before it can reach the buffer or any running statistics."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, override

import numpy as np
from gymnasium import spaces

from sb3_td3x.observations.parts import LARGEST, fits_float32, from_parts, space_parts, whole_range, without_ones

FEW = 64  # Up to this many values, Python checks them sooner than NumPy starts up.
NUMBERS = frozenset((float, np.float64, np.float32, int))
SEQUENCES, MAPPINGS = (tuple, list), (dict, Mapping)
FLOATS = frozenset(map(np.dtype, (np.float16, np.float32, np.float64)))
FLAGS = frozenset((bool, np.bool_))


class EnvError(ValueError):
    """Whoever catches it knows the step, and perhaps the env, and adds them."""

    def __init__(self, found: str, field: str, rule: str, env: int | None = None) -> None:
        super().__init__(found, field, rule, env)
        self.env = env

    @override
    def __str__(self) -> str:
        return "The env returned {} as its {}. {}.".format(*self.args)

    def at(self, timestep: int) -> ValueError:
        found, field, rule, _ = self.args
        subject = "The env" if self.env is None else f"Env {self.env}"
        return ValueError(
            f"{subject} returned {found} as its {field} at step {timestep}, which was not stored. {rule}."
        )


def _shown(value: object) -> str:
    shape = getattr(value, "shape", ())
    return f"an array of shape {tuple(shape)}" if shape else f"{value!r:.60}"


def as_array(value: object, field: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError, TypeError, RuntimeError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise EnvError(_shown(value), field, "It must be made of real numbers")
    return array


def _as_single(value: object, field: str) -> Any:
    if (array := as_array(value, field)).size != 1:
        raise EnvError(_shown(value), field, "It must be a single value")
    return array.item()


def as_flag(value: Any, field: str) -> bool:
    if type(value) not in FLAGS and (value := _as_single(value, field)) not in (0, 1):
        raise EnvError(_shown(value), field, "It must be True or False")
    return bool(value)


def as_step(result: Any) -> tuple[Any, ...]:
    """The result of an env's ``step``, with a reward that is a number and flags that are truth values."""
    if not isinstance(result, SEQUENCES) or len(result) != 5:
        found = f"{len(result)} values" if isinstance(result, SEQUENCES) else _shown(result)
        raise EnvError(found, "step", "It must be (observation, reward, terminated, truncated, info)")
    observation, reward, terminated, truncated, info = result
    if type(reward) in NUMBERS and type(terminated) in FLAGS and type(truncated) in FLAGS and type(info) is dict:
        return tuple(result)
    if not isinstance(info, Mapping):
        raise EnvError(_shown(info), "info", "It must be a dict")
    flags = as_flag(terminated, "terminated flag"), as_flag(truncated, "truncated flag")
    return observation, float(_as_single(reward, "reward")), *flags, info


def as_reset(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, SEQUENCES) and len(result) == 2 and isinstance(result[1], Mapping | None)):
        raise EnvError(_shown(result), "reset", "It must be (observation, info)")
    return result[0], result[1]


def as_infos(infos: Any) -> list[dict[str, Any]]:
    """Copies of a vector env's, which it may write over if a callback steps it again."""
    if isinstance(infos, Mapping) or not np.iterable(infos) or not all(isinstance(one, MAPPINGS) for one in infos):
        raise EnvError(_shown(infos), "infos", "They must be a list with a dict for each env")
    return list(map(dict, infos))


def require_finite(values: np.ndarray, field: str, key: Hashable = None, first_env: int = 0) -> None:
    """:param values: with a row for each env"""
    if values.dtype.kind != "f" or (values.size <= FEW and math.hypot(*values.ravel().tolist()) <= LARGEST):
        return
    if not (fits := fits_float32(values)).all():
        env, *index = np.argwhere(~fits)[0].tolist()
        name = _named(field, key) + (f" at index {index}" if index else "")
        raise EnvError(str(values[env, *index]), name, "That is not a finite float32", first_env + env)


def _named(field: str, key: Hashable) -> str:
    return field if key is None else f"{field} {key!r}"


def _plain_dtypes(space: spaces.Space, is_wrapped: bool) -> frozenset[np.dtype]:
    dtype = np.dtype(space.dtype)
    own = {dtype} if isinstance(space, spaces.Box) else set()
    return (FLOATS if is_wrapped or dtype.kind == "f" else frozenset()) | own


class Observations:
    """Holds observations to their space. Values may lie outside a Box's bounds, as those of many envs do."""

    def __init__(self, space: spaces.Space, is_wrapped: bool = False) -> None:
        """:param is_wrapped: whether a wrapper may have made floats of whole numbers, as VecNormalize does"""
        self._spaces = space_parts(space)
        self._layout = [(key, part.shape, part.dtype) for key, part in self._spaces.items()]
        self._is_dict = isinstance(space, spaces.Dict)
        # The dtypes of which any value fits.
        self._plain = {key: _plain_dtypes(part, is_wrapped) for key, part in self._spaces.items()}

    def empty(self, count: int) -> Any:
        if not self._is_dict:
            _, shape, dtype = self._layout[0]
            return np.empty((count, *shape), dtype)
        return {key: np.empty((count, *shape), dtype) for key, shape, dtype in self._layout}

    def _parts(self, observation: Any, field: str) -> Any:
        if not self._is_dict:
            return {None: observation}
        if not isinstance(observation, MAPPINGS) or not observation.keys() >= self._spaces.keys():
            found = f"the keys {list(observation)}" if isinstance(observation, Mapping) else _shown(observation)
            raise EnvError(found, field, f"It must be a dict with the keys {list(self._spaces)}")
        return observation

    def _fitted(self, value: Any, key: Hashable, shape: tuple[int, ...], field: str) -> np.ndarray:
        space, name = self._spaces[key], _named(field, key)
        array = as_array(value, name)
        if without_ones(array.shape) != without_ones(shape):
            raise EnvError(_shown(array), name, f"It must have the shape {shape}")
        array = array.reshape(shape)
        if not self._plain[key] >= FLOATS:
            with np.errstate(invalid="ignore"):
                good = array.astype(space.dtype) == array
            if not isinstance(space, spaces.Box):  # A network would index with these.
                low, high = whole_range(space)
                good &= (low <= array) & (array <= high)
            if not good.all():
                raise EnvError(str(array[~good].flat[0]), name, f"It must be a whole number that fits {space}")
        return array

    def put(self, batch: Any, index: int, observation: Any, field: str = "observation") -> None:
        """``batch[index] = observation``, for one env's."""
        given = self._parts(observation, field)
        for key, shape, _ in self._layout:
            value = given[key]
            if not (type(value) is np.ndarray and value.shape == shape and value.dtype in self._plain[key]):
                value = self._fitted(value, key, shape, field)
            (batch if key is None else batch[key])[index] = value

    def copied(self, observations: Any, count: int, field: str = "observation", first_env: int = 0) -> Any:
        """A checked copy of a batch, in the dtype that it came in."""
        given, copies = self._parts(observations, field), {}
        for key, shape, _ in self._layout:
            value = given[key]
            if not (type(value) is np.ndarray and value.shape == (count, *shape) and value.dtype in self._plain[key]):
                value = self._fitted(value, key, (count, *shape), field)
            copies[key] = value = value.copy()
            require_finite(value, field, key, first_env)
        return from_parts(copies)

    def require_finite(self, batch: Any, field: str = "observation", first_env: int = 0) -> None:
        for key, _, _ in self._layout:
            require_finite(batch if key is None else batch[key], field, key, first_env)
