"""Writes a model, a checkpoint or a buffer, unless that would replace good data with worse."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from sb3_td3x.persistence import format2
from sb3_td3x.persistence.contents import Contents, Kind
from sb3_td3x.persistence.files import PathOrFile, replacing, to_write
from sb3_td3x.persistence.reading import opened

SUFFIXES = {"model": ".zip", "checkpoint": ".zip", "buffer": ".pkl"}


class DivergedError(ValueError):
    """Nothing was written."""


def _present(file: Path) -> Contents | None:
    if file.is_file():
        with suppress(ValueError, OSError), opened(file, "") as found:
            return found.contents
    return None


def checkpoint_at(path: PathOrFile) -> Path | None:
    """The checkpoint that a model saved to this path would replace or, for want of a suffix, be hidden by."""
    files = dict.fromkeys((Path(path), to_write(path, ".zip"))) if isinstance(path, str | os.PathLike) else ()
    return next((file for file in files if (found := _present(file)) and found.kind == "checkpoint"), None)


def _learnt_values(policy: torch.nn.Module, parameters: dict[str, Any]) -> Iterator[torch.Tensor]:
    yield from (parameter.detach().float().square() for parameter in policy.parameters())  # A layer squares about so.
    states = (state for saved in parameters.values() for state in saved.get("state", {}).values())
    yield from (item for state in states for item in state.values() if isinstance(item, torch.Tensor))


def has_diverged(policy: torch.nn.Module, parameters: dict[str, Any]) -> bool:
    """:param parameters: state dicts, among which are the optimisers'"""
    if any(statistic.isnan().any() for statistic in policy.buffers()):  # A mask may rightly be infinite.
        return True
    return not all(values.isfinite().all() for values in _learnt_values(policy, parameters))


def _require_no_loss(target: Path, kind: Kind, buffer: Any, loaded_from: Path | None) -> None:
    if (kind == "checkpoint" and loaded_from is None) or (present := _present(target)) is None:
        return
    held = 0 if buffer is None else buffer.size() * buffer.n_envs
    if loaded_from is not None and held < present.transitions and (not held or loaded_from == target.resolve()):
        raise ValueError(
            f"{target} holds a replay buffer that this model was loaded without, so it was left as it was. "
            "Use another name, or start from load_checkpoint() or load_replay_buffer()."
        )
    if kind == "buffer" and present.kind != "buffer":
        raise ValueError(f"{target} holds a {present.kind}, so it was left as it was. Give the buffer another name.")


def write(
    path: PathOrFile,
    kind: Kind,
    fields: dict[str, Any],
    attributes: dict[str, Any],
    policy: torch.nn.Module | None,
    loaded_from: Path | None,
) -> None:
    """
    :param policy: the one whose weights are among the fields
    :param loaded_from: the file that the model came from, if it came without a buffer and has been given none
    """
    suffix, exactly = SUFFIXES[kind], kind == "checkpoint"  # A script asks whether its checkpoint's own path exists.
    target = to_write(path, suffix, exactly) if isinstance(path, str | os.PathLike) else None
    if target is not None and target.is_file():
        if policy is not None and has_diverged(policy, fields["parameters"]):
            raise DivergedError(f"The model has diverged, so {target} was left as it was. Save it under another name.")
        if kind != "model":
            _require_no_loss(target, kind, fields["replay_buffer"], loaded_from)
    with replacing(path, suffix, exactly) as file:
        format2.write(file, kind, fields, attributes)
