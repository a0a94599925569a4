"""Format 1, which is SB3's own: a zip of JSON with pickles inside it and ``torch.save`` files, or a pickled buffer.

A checkpoint adds ``checkpoint/``: ``run.pkl`` with normalisers and generators, and ``buffer.pkl`` with its ``arrays/``.
All old names are known here and nowhere else.
"""

import base64
import functools
import io
import math
import pickle
import re
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch

from sb3_td3x.collect.episodes import Episode, checksum
from sb3_td3x.collect.position import MonitorState, Position
from sb3_td3x.observations.parts import each, parts
from sb3_td3x.observations.preprocessing import Moments, Normalization, Preprocessing
from sb3_td3x.persistence import classes, pickles
from sb3_td3x.persistence.archive import Archive, FileError
from sb3_td3x.persistence.classes import UntrustedError
from sb3_td3x.persistence.contents import Contents, Fields
from sb3_td3x.persistence.decoding import Decoder, unpickle
from sb3_td3x.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_td3x.records import as_plain
from sb3_td3x.replay.history import SB3_CLASSES
from sb3_td3x.settings import KINDS

# Their names in format 2 have no leading underscore.
KEPT = {*KINDS, "policy_class", "observation_space", "action_space", "n_envs", "num_timesteps", "start_time"}
KEPT |= {"ep_info_buffer", "ep_success_buffer", "_stats_window_size", "_total_timesteps", "_num_timesteps_at_start"}
KEPT |= {"_episode_num", "_current_progress_remaining", "_n_updates", "_last_obs", "_last_original_obs"}
KEPT |= {"_last_episode_starts"}
RENAMED = {name: name.lstrip("_") for name in KEPT} | {"_noise": "last_noise"}
DROPPED = re.compile(
    r"lr_schedule|use_sde.*|sde_sample_freq|(actor|critic)_batch_norm_stats.*|_episode_storage"
    r"|_(format|two_actors|in_step|rng|reward_scale|preprocessing|bookmark)"
)
NO_PREPROCESSING: dict[str, Any] = {"channels_last": [], "obstacle": None, "has_statistics": False, "scalings": []}
SB3_MODULE = "stable_baselines3.td3.policies"
SB3_POLICIES = {"TD3Policy": MlpPolicy, "CnnPolicy": CnnPolicy, "MultiInputPolicy": MultiInputPolicy}


def _restored(
    name: str, open_pickle: Callable[[], IO[bytes]], decoder: Decoder, python: str | None, arrays: Any = None
) -> Any:
    try:
        return decoder.field(name, pickles.Translator().as_node(pickles.read(open_pickle(), arrays)))
    except UntrustedError, RecursionError:
        if not decoder.trust:
            raise
    return unpickle(open_pickle(), python, arrays)


def _data(value: Any) -> Any:
    """Part of a pickle that is only numbers, arrays and containers."""
    return Decoder(None, trust=False, given=()).field("", pickles.Translator().as_node(value))


def _normalization(wrapper: pickles.Stub) -> Normalization:
    def running(stub: pickles.Stub) -> SimpleNamespace:
        return SimpleNamespace(**_data(stub.state))

    state = wrapper.state
    plain = {name: _data(state[name]) for name in ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "epsilon")}
    observations = each(running, state["obs_rms"]) if plain["norm_obs"] else None
    return Normalization.of(SimpleNamespace(**plain, obs_rms=observations, ret_rms=running(state["ret_rms"])))


def read_vec_normalize(file: IO[bytes], name: str) -> Preprocessing:
    """The statistics in a file from ``VecNormalize.save``."""
    try:
        wrapper = pickles.read(file)
        if not str(pickles.name_of(wrapper)).endswith(".vec_normalize:VecNormalize"):
            raise TypeError(f"it holds a {pickles.name_of(wrapper) or type(wrapper).__name__}")
        return Preprocessing(normalizers=[_normalization(wrapper)])
    except Exception as error:
        raise FileError(f"{name} is no pickle of SB3's VecNormalize: {error}") from error


def read_buffer(file: IO[bytes], name: str, decoder: Decoder) -> Contents:
    start = file.tell()

    def from_the_start() -> IO[bytes]:
        file.seek(start)
        return file

    def buffer() -> Any:
        try:
            return _restored("replay_buffer", from_the_start, decoder, python=None)
        except (pickle.UnpicklingError, EOFError) as error:
            is_cut = isinstance(error, EOFError) or "truncated" in str(error)
            raise FileError(
                f"{name} is {'truncated: its end is missing' if is_cut else f'corrupt: {error}'}."
            ) from None

    return Contents("buffer", {"replay_buffer": buffer}, transitions=1)


class _Zip:
    def __init__(self, archive: Archive, index: dict[str, Any], decoder: Decoder) -> None:
        self.archive, self.index, self.decoder = archive, index, decoder
        self.is_checkpoint = any(member.startswith("checkpoint/") for member in archive.members)
        self.system_info = archive.read("system_info.txt").decode() if "system_info.txt" in archive.members else ""
        self.python = next(iter(re.findall(r"Python: (\d+\.\d+)", self.system_info)), None)

    def _pickled(self, key: str) -> bytes | None:
        item = self.index.get(key)
        return base64.b64decode(item[":serialized:"]) if isinstance(item, dict) and ":serialized:" in item else None

    def value(self, key: str) -> Any:
        if (pickled := self._pickled(key)) is None:
            return self.index.get(key)
        return _restored(key, partial(io.BytesIO, pickled), self.decoder, self.python)

    def stub(self, key: str) -> Any:
        return None if (pickled := self._pickled(key)) is None else pickles.read(io.BytesIO(pickled))

    def tensors(self, member: str) -> Any:
        file = io.BytesIO(self.archive.read(member))
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise UntrustedError(f"more than tensors, in {member}") from None

    def parameters(self) -> dict[str, Any]:
        members = sorted(
            member for member in self.archive.members - {"pytorch_variables.pth"} if member.endswith(".pth")
        )
        return {member.removesuffix(".pth"): self.tensors(member) for member in members}

    # SB3's stock policies and buffers become ours. A user's own classes stay.

    def policy_class(self) -> Any:
        module, _, name = str(pickles.name_of(self.stub("policy_class"))).partition(":")
        if module.startswith(("stable_baselines3.", "sb3_contrib.")) and module != SB3_MODULE:
            raise FileError(f"{self.archive.name} holds a model of another algorithm: its policy comes from {module}.")
        return SB3_POLICIES[name] if module == SB3_MODULE else self.value("policy_class")

    def buffer_settings(self) -> Fields:
        stock = {classes.name_of(kind) for kind in SB3_CLASSES}
        if "_format" in self.index or pickles.name_of(self.stub("replay_buffer_class")) not in stock:
            return {}
        options = dict(self.value("replay_buffer_kwargs") or {})  # SB3 copies n_steps and gamma into it.
        n_steps, _ = options.pop("n_steps", self.index.get("n_steps", 1)), options.pop("gamma", None)
        return {
            "replay_buffer_class": lambda: None,
            "replay_buffer_kwargs": lambda: options,
            "n_steps": lambda: n_steps,
        }

    # What was pickled as our own classes

    @functools.cached_property
    def run(self) -> dict[str, Any]:
        return pickles.read(io.BytesIO(self.archive.read("checkpoint/run.pkl")))

    @functools.cached_property
    def buffer(self) -> Any:
        pickled = partial(io.BytesIO, self.archive.read("checkpoint/buffer.pkl"))
        return _restored("replay_buffer", pickled, self.decoder, self.python, lambda place: self.archive.array(*place))

    def preprocessing(self) -> Any:
        if (stub := self.stub("_preprocessing")) is None and not self.is_checkpoint:
            return None
        state, count = stub.state if stub else NO_PREPROCESSING, float(self.index.get("num_timesteps", 0))
        found = Preprocessing(_data(state["channels_last"]), obstacle=state["obstacle"])
        found.learnt = bool(self.index.get("_n_updates") or state["has_statistics"])
        for scaling in (_data(one.state) for one in state["scalings"]):
            if not found.normalizers or scaling["key"] in found.normalizers[0].observations:
                found.normalizers.insert(0, Normalization({}, scaling["limit"], epsilon=0.0))
            found.normalizers[0].observations[scaling["key"]] = Moments(
                scaling["mean"], scaling["deviation"] ** 2, count
            )
            found.left_to_replay = "unknown"
        if self.is_checkpoint and self.run["normalizers"]:
            found.normalizers, sampler = (
                list(map(_normalization, self.run["normalizers"])),
                self.run["sample_normalizer"],
            )
            is_for_rewards = str(pickles.name_of(sampler)).endswith(":RewardNormalizer")
            found.left_to_replay = "nothing" if sampler is None else "rewards" if is_for_rewards else "all"
        return as_plain(found)

    def position(self) -> Any:
        if not self.is_checkpoint or (stub := self.stub("_bookmark")) is None:
            return None
        state, journal = stub.state, stub.state["journal"].state
        actions, latest = _data(journal["actions"].items), _data(state["observations"])
        episodes = [
            self._episode(env, one.arguments, actions, journal["steps"], latest)
            for env, one in enumerate(journal["episodes"])
        ]
        monitors = [
            MonitorState(one["rewards"], len(one["rewards"]), one["needs_reset"]) for one in state["monitor_states"]
        ]
        return as_plain(
            Position(episodes, state["kinds"], list(map(_wrapper_state, state["wrapper_states"])), monitors)
        )

    def _episode(self, env: int, saved: tuple[Any, ...], actions: list[np.ndarray], steps: int, latest: Any) -> Episode:
        """Format 1 kept no checksums. They come from the buffer, if that holds the episode as the env showed it."""
        generator, _, first, began = saved
        try:
            buffer, length = self.buffer, steps - began
        except Exception:  # The caller may be passing another in its place.
            return Episode()
        if generator is None or length > min(len(actions), buffer.size()):
            return Episode()
        rows = np.arange(buffer.pos - length, buffer.pos) % buffer.buffer_size
        seen = each(lambda part: part[rows, env], buffer.observations)
        sums = [
            *(checksum({key: parts(seen)[key] for key in parts(latest)}, at) for at in range(length)),
            checksum(latest, env),
        ]
        if sums[0] != checksum(each(lambda part: np.array([part]), _data(first)), 0):
            return Episode()
        sent = b"".join(action[env].tobytes() for action in actions[len(actions) - length :])
        return Episode(_data(generator), None, sent, sums)


def _wrapper_state(state: dict[str, Any]) -> list[Any]:
    if "stacked_obs" not in state:
        return _data(list(state.values()))
    stack = state["stacked_obs"]
    return [_data(one.state["stacked_obs"]) for one in stack.state.get("sub_stacked_observations", {0: stack}).values()]


def read(archive: Archive, index: dict[str, Any], decoder: Decoder) -> Contents:
    if "policy_class" not in index:
        raise FileError(f"{archive.name} is corrupt, or no saved model: it names no policy.")
    file = _Zip(archive, index, decoder)
    fields: Fields = {RENAMED[key]: partial(file.value, key) for key in index.keys() & RENAMED}
    fields |= {"policy_class": file.policy_class, "parameters": file.parameters} | file.buffer_settings()
    fields["saturation_limit"] = lambda: math.inf  # These runs had none, and go on as they began.
    if "pytorch_variables.pth" in archive.members:
        fields["variables"] = lambda: file.tensors("pytorch_variables.pth") or {}
    if "_format" in index:
        fields |= {"generator": partial(file.value, "_rng"), "preprocessing": file.preprocessing}
    if "_reward_scale" in index:
        fields["reward_scale"] = lambda: _data(file.stub("_reward_scale").state)
    if file.is_checkpoint:
        fields |= {"replay_buffer": lambda: file.buffer, "global_generators": lambda: _data(file.run["generators"])}
        fields |= {"position": file.position}
    others = [key for key in index if key not in RENAMED and not DROPPED.fullmatch(key)]
    attributes: Fields = {key: partial(file.value, key) for key in others}
    transitions = max(int(index.get("num_timesteps", 0)), 1) if file.is_checkpoint else 0
    return Contents("checkpoint" if file.is_checkpoint else "model", fields, attributes, transitions, file.system_info)
