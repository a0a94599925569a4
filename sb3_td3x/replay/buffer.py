"""The default replay buffer: SB3's arrays, plus a record of which transitions follow on from each other."""

from operator import itemgetter
from typing import Any, NamedTuple, override

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from sb3_td3x.observations.parts import each, from_parts, parts, space_parts
from sb3_td3x.observations.window import Window
from sb3_td3x.replay.batch import Batch

# Files name the classes below. Moving one needs an entry in ``persistence.classes.MOVED``.
ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts", "continues", "priorities")


def flat(array: np.ndarray) -> np.ndarray:
    """A view in which the transition at (row, env) has the index ``row * n_envs + env``."""
    return array.reshape(-1, *array.shape[2:])


def same_rows(first: Any, second: Any, axes: int) -> np.ndarray:
    """Where two sets of observations are equal, over their leading ``axes``."""
    equal = each(lambda a, b: (a == b).all(axis=tuple(range(axes, a.ndim))), first, second)
    return np.logical_and.reduce(list(parts(equal).values()))


def lengthened(array: np.ndarray, rows: int, dtype: Any = None) -> np.ndarray:
    """``array`` followed by zeros, which take no memory until they are written."""
    if len(array) == rows and dtype in (None, array.dtype):
        return array
    longer = np.zeros((rows, *array.shape[1:]), dtype or array.dtype)
    longer[: len(array)] = array
    return longer


class Padded(NamedTuple):
    """The filled part of an array, and its whole length. A file holds no more, and is read straight into place."""

    filled: np.ndarray
    rows: int


def stored_dtypes(space: spaces.Space, keep_float64: bool) -> Any:
    def dtype(part: Any) -> Any:
        return np.dtype(np.float32) if part.dtype == np.float64 and not keep_float64 else part.dtype

    return each(dtype, from_parts(space_parts(space)))


class Buffer(ReplayBuffer):
    """A ring of transitions, in arrays of shape (rows, n_envs, ...). The first arguments are SB3's.

    ``continues[row, env]`` says that the next row starts from this row's next observation, with no break in between.
    N-step returns follow these links forwards, and windows backwards. Both stop at the ends of episodes. With
    ``optimize_memory_usage`` there is no array of next observations: only those that the next row does not repeat are
    kept, in ``finals``.

    :param n_steps: the most rewards that a sampled return sums
    :param gamma: their discount
    :param keep_float64: whether float64 observations stay so. Networks read float32, but a normaliser reads them first.
    """

    observations: Any
    next_observations: Any
    priorities: np.ndarray  # Made by the first ``prioritize``. A 0 stands for ``top_priority``, which new rows have.
    top_priority = 0.0  # The highest that has been given.
    window: Window | None = None  # The model's, if it has a history. Samples then hold windows for observations.

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
        keep_float64: bool = False,
    ) -> None:
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.optimize_memory_usage, self.handle_timeout_termination = optimize_memory_usage, handle_timeout_termination
        self.n_steps, self.gamma = n_steps, gamma
        grid = (self.buffer_size, n_envs)
        dtypes = stored_dtypes(observation_space, keep_float64)
        self.observations = each(lambda shape, dtype: np.zeros(grid + shape, dtype), self.obs_shape, dtypes)
        if not optimize_memory_usage:
            self.next_observations = each(lambda part: np.zeros(part.shape, part.dtype), self.observations)
        self.actions = np.zeros((*grid, self.action_dim), np.float32)
        self.rewards, self.dones, self.timeouts = (np.zeros(grid, np.float32) for _ in range(3))
        self.continues = np.zeros(grid, bool)
        self.reset()

    @override
    def reset(self) -> None:
        super().reset()
        self.finals: dict[int, Any] = {}  # By flat index.
        self.unbroken = False  # Whether the next row may continue the newest.

    def arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ARRAYS if hasattr(self, name)}

    def resize(self, rows: int) -> None:
        """Give the arrays room for that many rows, one at a time, so that the buffer is never held twice."""

        def resized(part: np.ndarray) -> np.ndarray:
            return part if len(part) == rows else lengthened(part[: self.size()], rows)

        for name in list(self.arrays()):
            setattr(self, name, each(resized, getattr(self, name)))
        self.buffer_size = rows

    def keep_float64(self) -> None:
        """From now on, store observations in the dtype of their space."""

        def widened(array: np.ndarray, dtype: Any) -> np.ndarray:
            return array if array.dtype == dtype else lengthened(array[: self.size()], len(array), dtype)

        dtypes = stored_dtypes(self.observation_space, keep_float64=True)
        names = self.arrays().keys() & {"observations", "next_observations"}
        vars(self).update({name: each(widened, getattr(self, name), dtypes) for name in names})

    @override
    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[dict]
    ) -> None:
        """Store one step of every env. It is stored whole or not at all, even on Ctrl-C."""
        if not _are_rows(self.observations, obs, next_obs):
            obs, next_obs = each(_as_row, self.observations, obs), each(_as_row, self.observations, next_obs)
        if not getattr(reward, "shape", None) == getattr(done, "shape", None) == (self.n_envs,):
            reward, done = _as_row(self.rewards, reward), _as_row(self.dones, done)
        if len(infos) != self.n_envs:
            raise ValueError(f"infos must have a dict for each of the {self.n_envs} envs, got {len(infos)}")
        action = action.reshape(self.actions.shape[1:])
        step = (self.pos, self.unbroken, obs, next_obs, action, reward, done, infos)
        try:
            self._write(*step)
        except KeyboardInterrupt:  # Writing twice does no harm, and half a row would be a false transition.
            self._write(*step)
            raise

    def _write(self, row: int, unbroken: bool, *step: Any) -> None:
        obs, next_obs, action, reward, done, infos = step
        _put(self.observations, row, obs)
        if self.optimize_memory_usage:
            self._keep_finals(row, unbroken, next_obs)
        else:
            self.continues[row - 1] = unbroken and _same_envs(self.next_observations, row - 1, self.observations, row)
            _put(self.next_observations, row, next_obs)
        self.continues[row] = False
        if self.top_priority:
            self.priorities[row] = 0
        self.actions[row], self.rewards[row], self.dones[row] = action, reward, done
        for env, info in enumerate(infos):
            self.timeouts[row, env] = bool(self.handle_timeout_termination and info.get("TimeLimit.truncated"))
        self.full = self.full or row + 1 == self.buffer_size
        self.pos, self.unbroken = (row + 1) % self.buffer_size, True

    def _keep_finals(self, row: int, unbroken: bool, next_obs: Any) -> None:
        """Keep a row's next observations, and drop those of the row before where this one repeats them."""
        previous = (row - 1) % self.buffer_size
        for env in range(self.n_envs):
            index, first = previous * self.n_envs + env, each(itemgetter((row, env)), self.observations)
            if unbroken and index in self.finals and same_rows(self.finals[index], first, 0):
                self.continues[previous, env] = True
                del self.finals[index]
            final = each(lambda like, part, env=env: part[env].astype(like.dtype), self.observations, next_obs)
            self.finals[row * self.n_envs + env] = final

    def next_observations_at(self, indices: np.ndarray) -> Any:
        """The next observations of the transitions at some flat indices."""
        if not self.optimize_memory_usage:
            return _take(self.next_observations, indices)
        found = _take(self.observations, (indices + self.n_envs) % self.continues.size)
        for place in np.flatnonzero(~self.continues.take(indices)):
            for key, part in parts(self.finals[indices[place]]).items():
                parts(found)[key][place] = part
        return found

    def draw(self, count: int, rng: Any, recency_bias: float = 0) -> np.ndarray:
        """Flat indices, drawn uniformly, or so that a row's age over the oldest's is ``uniform ** (1 + bias)``."""
        if not self.size():
            raise ValueError("An empty replay buffer cannot be sampled.")
        if not recency_bias:
            return (rng.random(count) * (self.size() * self.n_envs)).astype(np.intp)
        ages = (rng.random(count) ** (1 + recency_bias) * self.size()).astype(np.intp)
        envs = (rng.random(count) * self.n_envs).astype(np.intp)
        return (self.pos - 1 - ages) % self.buffer_size * self.n_envs + envs

    def draw_by_priority(self, count: int, rng: Any, recency_bias: float = 0) -> np.ndarray:
        """Flat indices, drawn in proportion to their priorities times their chances in ``draw``.

        Priorities are at least 1 and seldom above 10, so rejecting uniform draws is cheaper than keeping a sum tree.
        """
        if not self.top_priority:
            return self.draw(count, rng, recency_bias)
        candidates = self.draw(round(count * self.top_priority), rng, recency_bias)  # About enough, if all are 1.
        priorities = self.priorities.take(candidates)
        is_rejected = (priorities > 0) & (priorities <= rng.random(len(candidates)) * self.top_priority)
        kept = candidates[~is_rejected]
        missing = count - len(kept)
        return np.append(kept, self.draw_by_priority(missing, rng, recency_bias)) if missing > 0 else kept[:count]

    def prioritize(self, indices: np.ndarray, priorities: np.ndarray) -> None:
        """Give priorities of 1 or more to the transitions at some flat indices."""
        if not self.top_priority:
            self.priorities = np.zeros(self.rewards.shape, np.float32)
        self.priorities.put(indices, priorities)
        self.top_priority = max(1.0, self.top_priority, float(priorities.max()))

    def inputs_at(self, indices: np.ndarray, normalizer: Any = None, after: bool = False) -> Any:
        """What the networks see before the transitions at some flat indices, or ``after`` them."""
        if self.window is None:
            found = self.next_observations_at(indices) if after else _take(self.observations, indices)
            return self._normalize_obs(found, normalizer)
        length, total = self.window.length, self.continues.size
        earlier = (indices[:, None] - np.arange(length - after) * self.n_envs) % total  # Newest first, as all below.
        is_own = self.continues.take(earlier) > self.dones.take(earlier)
        is_own[:, 0] = True
        is_own = np.logical_and.accumulate(is_own, axis=1)
        rows = ((indices[:, None] - (is_own.cumsum(axis=1) - 1) * self.n_envs) % total)[:, ::-1]
        frames, actions = _take(self.observations, rows), _take(self.actions, rows) * is_own[:, ::-1, None]
        if after:
            newest = self.next_observations_at(indices)
            frames = each(lambda past, last: np.concatenate([past, last[:, None]], axis=1), frames, newest)
        return self.window.join(self._normalize_obs(frames, normalizer), actions[:, : length - 1])

    def gather(self, first: np.ndarray, normalizer: Any = None, with_successors: bool = False) -> Batch:
        """The n-step transitions that start at some flat indices."""
        last, discounts = first, self.gamma
        rewards = self._normalize_reward(self.rewards.take(first), normalizer)
        for _ in range(self.n_steps - 1):
            goes_on = self.continues.take(last) > self.dones.take(last)
            last = (last + goes_on * self.n_envs) % self.continues.size
            rewards += goes_on * self._normalize_reward(self.rewards.take(last), normalizer) * discounts
            discounts = discounts * np.where(goes_on, np.float32(self.gamma), np.float32(1))  # type: ignore[assignment]
        return Batch(
            observations=self.inputs_at(first, normalizer),
            actions=_take(self.actions, first),
            next_observations=self.inputs_at(last, normalizer, after=True),
            rewards=rewards,
            terminated=self.dones.take(last) * (1 - self.timeouts.take(last)),
            discounts=discounts,
            indices=first,
            successors=self.inputs_at(first, normalizer, after=True) if with_successors and self.n_steps > 1 else None,
        )

    @override
    def sample(self, batch_size: int, env: Any = None) -> Any:
        """SB3's interface: tensors, drawn with NumPy's global generator so that looking disturbs no run."""
        return self._as_samples(self.gather(self.draw(batch_size, np.random), env))

    @override
    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        envs = np.random.randint(self.n_envs, size=len(batch_inds))
        return self._as_samples(self.gather(np.asarray(batch_inds) % self.buffer_size * self.n_envs + envs, env))

    def _as_samples(self, batch: Batch) -> Any:
        columns = (batch.terminated, batch.rewards, batch.discounts)[: 2 if self.n_steps == 1 else 3]
        fields = (*batch[:3], *(column[:, None] for column in columns))
        kind = DictReplayBufferSamples if isinstance(batch.observations, dict) else ReplayBufferSamples
        return kind(*(each(self._to_tensor, field) for field in fields))

    def _to_tensor(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "cpu":
            return tensor
        return (tensor.float() if array.dtype == np.float64 else tensor).to(self.device)  # Some devices lack float64.

    @override
    def __getstate__(self) -> dict[str, Any]:
        def filled(part: np.ndarray) -> Padded:
            return Padded(part[: self.size()], len(part))

        finals = each(lambda _, *rows: np.array(rows), self.observations, *self.finals.values())
        arrays = {name: each(filled, array) for name, array in self.arrays().items()}
        own = {name: value for name, value in vars(self).items() if name != "window"}
        return own | arrays | {"finals": (np.array(list(self.finals), np.int64), finals)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        indices, finals = state["finals"]
        self.finals = {
            int(index): each(lambda part, at=at: part[at].copy(), finals) for at, index in enumerate(indices)
        }
        for name, array in self.arrays().items():
            setattr(self, name, each(lambda part: lengthened(*part) if isinstance(part, Padded) else part, array))
        if vars(self).pop("format", None) == 1:  # Its arrays may be only the filled rows.
            self.resize(self.buffer_size)
        self._require_consistent()

    def _require_consistent(self) -> None:
        grid, arrays = (self.buffer_size, self.n_envs), self.arrays()
        absent = {"priorities": not self.top_priority, "next_observations": self.optimize_memory_usage}
        tails = {"observations": self.obs_shape, "next_observations": self.obs_shape, "actions": (self.action_dim,)}
        for name in (name for name in ARRAYS if not absent.get(name)):
            found = {key: part.shape for key, part in parts(arrays.get(name, {})).items()}
            if found != {key: grid + tail for key, tail in parts(tails.get(name, ())).items()}:
                raise ValueError(f"the buffer's {name} do not fit its size")
        unlinked = np.flatnonzero(~self.continues[: self.size()]).tolist() if self.optimize_memory_usage else []
        if not (isinstance(self.pos, int) and 0 <= self.pos < self.buffer_size and self.finals.keys() >= {*unlinked}):
            raise ValueError("the buffer's position does not fit its contents")


def _put(arrays: Any, row: int, values: Any) -> None:
    if isinstance(arrays, dict):
        for key, array in arrays.items():
            array[row] = values[key]
    else:
        arrays[row] = values


def _same_envs(first: Any, first_row: int, second: Any, second_row: int) -> Any:
    """For which envs two rows of observations are equal."""
    for key, array in parts(first).items():
        if array[first_row].tobytes() != (second if key is None else second[key])[second_row].tobytes():
            break
    else:
        return True
    return same_rows(each(itemgetter(first_row), first), each(itemgetter(second_row), second), 1)


def _are_rows(arrays: Any, first: Any, second: Any) -> bool:
    if isinstance(arrays, dict):
        return all(_are_rows(array, first[key], second[key]) for key, array in arrays.items())
    return isinstance(first, np.ndarray) and first.shape == second.shape == arrays.shape[1:]


def _as_row(array: np.ndarray, value: Any) -> np.ndarray:
    return np.asarray(value, array.dtype).reshape(array.shape[1:])


def _take(arrays: Any, indices: np.ndarray) -> Any:
    return (
        each(lambda array: _take(array, indices), arrays) if isinstance(arrays, dict) else flat(arrays).take(indices, 0)
    )


# Pipelines tell the kinds of buffer apart with isinstance, so each of SB3's kinds has its counterpart.


class DictBuffer(Buffer, DictReplayBuffer):
    """The default buffer for Dict observations."""


class NStepBuffer(Buffer, NStepReplayBuffer):
    """The default buffer when ``n_steps > 1``."""


class DictNStepBuffer(DictBuffer, NStepBuffer):
    """The default buffer for Dict observations when ``n_steps > 1``."""


DEFAULT_CLASSES = {  # By (Dict observations, n_steps > 1).
    (False, False): Buffer,
    (True, False): DictBuffer,
    (False, True): NStepBuffer,
    (True, True): DictNStepBuffer,
}
