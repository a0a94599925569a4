"""The checkpoint file: a model's zip, with the rest of the run in a folder of its own.

``checkpoint/format.json``  ``{"format": 1}``
``checkpoint/run.pkl``      normalisation statistics and the global generators
``checkpoint/buffer.pkl``   the buffer object without its arrays
``checkpoint/arrays/*.npy`` the filled part of each of those arrays
"""

import json
import os
import pickle
import random
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_td3x.persistence.files import check_format, replacing, to_read
from sb3_td3x.replay.buffer import lengthened
from sb3_td3x.rollout.wrappers import normalizers

FORMAT = 1
ZIP_START = b"PK\x03\x04"
STATISTICS = ("obs_rms", "ret_rms")


class Contents(NamedTuple):
    path: Path
    buffer: Any
    normalizers: list[VecNormalize]  # Without their envs.
    sample_normalizer: Any  # Lets train() work before there is an env.
    generators: dict[str, Any]


def global_generators() -> dict[str, Any]:
    """Their states. SB3's noise classes and buffers draw from these, and so does dropout."""
    return {"random": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state().numpy()}


def restore_global_generators(states: dict[str, Any]) -> None:
    random.setstate(states["random"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(torch.from_numpy(states["torch"]))


class _BufferWriter(cloudpickle.Pickler):
    """Pickles a buffer of any class, but sets its arrays aside."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.arrays: dict[int, tuple[str, np.ndarray]] = {}

    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        if type(value) is not np.ndarray or value.ndim < 2 or value.dtype.hasobject:
            return None
        name, _ = self.arrays.setdefault(id(value), (f"checkpoint/arrays/{len(self.arrays)}.npy", value))
        return name, len(value)


class _BufferReader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile) -> None:
        super().__init__(file)
        self.archive = archive
        self.arrays: dict[str, np.ndarray] = {}

    def persistent_load(self, reference: tuple[str, int]) -> np.ndarray:
        name, rows = reference
        if name not in self.arrays:
            with self.archive.open(name) as file:
                self.arrays[name] = lengthened(np.lib.format.read_array(file), rows)
        return self.arrays[name]


def write(model: Any, path: str | os.PathLike[str]) -> None:
    run = {  # A model that came from a checkpoint may not have handed these on yet.
        "normalizers": model._saved_normalizers or normalizers(model.env),
        "sample_normalizer": model._vec_normalize_env,
        "generators": model._saved_generators or global_generators(),
    }
    buffer = model.replay_buffer
    with replacing(path, ".zip") as file:
        model.save(file)
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr("checkpoint/format.json", json.dumps({"format": FORMAT}))
            archive.writestr("checkpoint/run.pkl", cloudpickle.dumps(run))
            with archive.open("checkpoint/buffer.pkl", "w", force_zip64=True) as member:
                writer = _BufferWriter(member)
                writer.dump(buffer)
            for name, array in writer.arrays.values():
                with archive.open(name, "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array if array[buffer.size() :].any() else array[: buffer.size()])


def _open(path: Path) -> zipfile.ZipFile:
    """The archive, once every byte of it has been checked."""
    with path.open("rb") as file:
        start = file.read(len(ZIP_START))
    if not zipfile.is_zipfile(path):
        fault = "is truncated: its end is missing" if ZIP_START.startswith(start) else "is corrupt, or no checkpoint"
        raise ValueError(f"{path} {fault}.")
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} is corrupt: {error}") from error
    if damaged is not None:
        raise ValueError(f"{path} is corrupt: {damaged} is damaged.")
    return zipfile.ZipFile(path)


def read(name: str | os.PathLike[str]) -> Contents:
    path = to_read(name, ".zip")
    with _open(path) as archive:
        if "checkpoint/format.json" not in archive.namelist():
            raise ValueError(f"{path} is no checkpoint. Open a file from save() with load().")
        check_format(str(path), json.loads(archive.read("checkpoint/format.json"))["format"], FORMAT)
        with archive.open("checkpoint/buffer.pkl") as member:
            buffer = _BufferReader(member, archive).load()
        contents = Contents(path, buffer, **pickle.loads(archive.read("checkpoint/run.pkl")))
    for normalizer in contents.normalizers:  # Without these, SB3 cannot pickle it again.
        vars(normalizer).update(class_attributes={}, returns=None)
    return contents


def restore_statistics(saved: list[VecNormalize], env: VecEnv) -> None:
    found = normalizers(env)
    before, now = ([wrapper.norm_obs for wrapper in wrappers] for wrappers in (saved, found))
    if before != now:
        raise ValueError(
            f"The checkpoint's env had {len(before)} VecNormalize wrappers with norm_obs={before}, "
            f"and this env has {len(now)} with {now}. Wrap it as before."
        )
    for source, wrapper in zip(saved, found, strict=True):
        vars(wrapper).update({name: vars(source)[name] for name in STATISTICS if name in vars(source)})
