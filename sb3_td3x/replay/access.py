"""What the model does with its replay buffer, whether that is the default one, HER's or the user's own."""

import math
import warnings
from operator import itemgetter
from typing import Any

import numpy as np
import psutil
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape

from sb3_td3x.algorithm import losses
from sb3_td3x.engines import Array, Engine
from sb3_td3x.observations.parts import each, parts
from sb3_td3x.replay import transfer
from sb3_td3x.replay.batch import Batch
from sb3_td3x.replay.buffer import DEFAULT_CLASSES, Buffer, flat, stored_dtypes

_DEFAULT_CLASSES = frozenset(DEFAULT_CLASSES.values())
_STOCK_CLASSES = frozenset((*transfer.TRANSFERABLE, HerReplayBuffer))  # They sample only what was added.


def _check_memory(model: Any, size: int, keep_float64: bool) -> None:
    space = model.observation_space
    sizes = each(
        lambda shape, dtype: math.prod(shape) * dtype.itemsize, get_obs_shape(space), stored_dtypes(space, keep_float64)
    )
    copies = 1 if model.optimize_memory_usage else 2
    needed = size * (copies * sum(parts(sizes).values()) + 4 * get_action_dim(model.action_space) + 13)
    memory = psutil.virtual_memory()
    message = f"buffer_size={size:,} needs {needed / 1e9:,.1f} GB"
    if needed > memory.total:
        raise ValueError(
            f"{message}, and this machine has {memory.total / 1e9:,.1f} GB of memory. "
            "Lower buffer_size, or halve the need with optimize_memory_usage=True."
        )
    if needed > memory.available and model.replay_buffer_class is None:  # SB3's classes give their own warning.
        warnings.warn(f"{message} when full, and only {memory.available / 1e9:,.1f} GB is free now.", stacklevel=2)


def make_buffer(model: Any, least_size: int = 0) -> Any:
    """An empty buffer with the model's settings. None if it would need an env, and the model has none."""
    kind, options = model.replay_buffer_class, dict(model.replay_buffer_kwargs)
    size, keep_float64 = max(model.buffer_size, least_size), kind is not None or model._vec_normalize_env is not None
    if kind is None:
        kind = DEFAULT_CLASSES[isinstance(model.observation_space, spaces.Dict), model.n_steps > 1]
        options |= {"n_steps": model.n_steps, "gamma": model.gamma, "keep_float64": keep_float64}
    elif issubclass(kind, HerReplayBuffer):
        if model.env is None:
            return None
        options["env"] = model.env
    _check_memory(model, size, keep_float64)
    options |= {"device": model.device, "n_envs": model.n_envs, "optimize_memory_usage": model.optimize_memory_usage}
    return kind(size, model.observation_space, model.action_space, **options)


def adopt(model: Any, saved: Any) -> Any:
    """A loaded buffer, made to fit the model."""
    if not isinstance(saved, ReplayBuffer):
        raise ValueError(f"The file holds a {type(saved).__name__}, not a replay buffer.")
    transfer.check_shapes(saved, get_obs_shape(model.observation_space), get_action_dim(model.action_space))
    if model.replay_buffer_class is None and type(saved) in transfer.TRANSFERABLE:
        saved = transfer.moved(saved, lambda least_size: make_buffer(model, least_size), model.n_envs)
    if saved.n_envs != model.n_envs:
        raise ValueError(
            f"The saved {type(saved).__name__} was filled by {saved.n_envs} envs, and the model has {model.n_envs}. "
            "Only the default buffer can be regrouped: load the model with as many envs as before."
        )
    saved.device = model.device
    attach_env(saved, model.env)
    return saved


def attach_env(buffer: Any, env: Any) -> None:
    """HER asks the env for its rewards."""
    if isinstance(buffer, HerReplayBuffer):
        buffer.env = env


def mark_break(buffer: Any) -> None:
    """Record that the next transitions will not follow on from the newest ones."""
    if isinstance(buffer, Buffer):
        buffer.unbroken = False
    elif isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():  # HER advises against this for runs that do carry on.
            warnings.filterwarnings("ignore", "The last trajectory")
            buffer.truncate_last_trajectory()
    elif getattr(buffer, "handle_timeout_termination", False) and buffer.size():
        running = buffer.dones[buffer.pos - 1] == 0
        buffer.timeouts[buffer.pos - 1, running] = buffer.dones[buffer.pos - 1, running] = 1


def can_sample(buffer: Any) -> bool:
    """HER samples from finished episodes only."""
    if isinstance(buffer, HerReplayBuffer):
        return bool(buffer.ep_length[buffer._current_ep_start - 1].any() or buffer.ep_length[: buffer.size()].any())
    return buffer.size() > 0


def _is_default(buffer: Any) -> bool:
    return type(buffer) in _DEFAULT_CLASSES and "sample" not in vars(buffer)


def require_buffer(buffer: Any) -> None:
    if buffer is None or (isinstance(buffer, HerReplayBuffer) and buffer.env is None):
        raise ValueError("HerReplayBuffer asks the env for rewards: first pass one to load() or set_env().")


def require_samples(buffer: Any) -> None:
    require_buffer(buffer)
    if "sample" not in vars(buffer) and type(buffer) in _STOCK_CLASSES and not buffer.size():
        raise ValueError("The replay buffer is empty: first call learn(), add_transitions() or load_replay_buffer().")


def extend(buffer: Any, history: dict[str, Any]) -> None:
    """Store a history, with a break on either side. A buffer of another class is given one step at a time."""
    if type(buffer) in _DEFAULT_CLASSES:
        transfer.extend(buffer, history)
        return
    if buffer.optimize_memory_usage:
        raise ValueError(f"With optimize_memory_usage, {type(buffer).__name__} would store false steps at each break.")
    mark_break(buffer)
    breaks = ~history["continues"] & ~history["dones"] & buffer.handle_timeout_termination
    dones, timeouts = history["dones"] | breaks, history["timeouts"] | breaks
    fields = [history[name] for name in ("observations", "next_observations", "actions", "rewards")]
    for row in range(len(dones)):
        infos = [{"TimeLimit.truncated": timeout} for timeout in timeouts[row].tolist()]
        buffer.add(*(each(itemgetter(row), field) for field in fields), dones[row], infos)
    mark_break(buffer)


def next_batch(model: Any, engine: Engine, batch_size: int, rng: np.random.Generator) -> Batch:
    """Sample the model's buffer, in the engine's arrays."""
    buffer, normalizer = model.replay_buffer, model._vec_normalize_env
    if _is_default(buffer):
        if model.replay_buffer_class is None:
            buffer.gamma, buffer.n_steps = model.gamma, model.n_steps
        draw = buffer.draw_by_priority if model.prioritized_replay == "lap" else buffer.draw
        recency_bias = model.recency_bias if model._bc_alpha is None else 0  # Offline, no step is fresher than another.
        batch = buffer.gather(draw(batch_size, rng, recency_bias), normalizer)
        return batch if engine.xp is np else Batch._make([*map(engine.asarray, batch[:-1]), batch.indices])
    if model.prioritized_replay == "lap":
        raise ValueError(f"prioritized_replay='lap' cannot draw through {type(buffer).__name__}.sample. Use 'pal'.")
    samples = buffer.sample(batch_size, env=normalizer)
    discounts = getattr(samples, "discounts", None)
    return Batch(
        observations=engine.asarray(samples.observations),
        actions=engine.asarray(samples.actions),
        next_observations=engine.asarray(samples.next_observations),
        rewards=engine.asarray(samples.rewards).reshape(-1),
        terminated=engine.asarray(samples.dones).reshape(-1),
        discounts=model.gamma if discounts is None else engine.asarray(discounts).reshape(-1),
    )


def reprioritize(buffer: Buffer, batch: Batch, errors: Array) -> None:
    """Give a batch's transitions the priorities of their latest TD errors."""
    errors = errors if isinstance(errors, np.ndarray) else errors.numpy(force=True)
    buffer.prioritize(batch.indices, losses.priorities(np, errors))  # type: ignore[arg-type]


def stored_observations(buffer: Any) -> Any:
    """The filled part of the observations, with one leading axis."""
    return each(lambda part: flat(part[: buffer.size()]), buffer.observations)
