"""What all saved files share: a default suffix, a format number, and a write that is whole or not at all."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil


def _with_default_suffix(path: str | os.PathLike[str], suffix: str) -> Path:
    """As in SB3, a name without a suffix is given one."""
    return Path(path) if Path(path).suffix else Path(f"{path}{suffix}")


def to_read(path: Any, suffix: str) -> Any:
    """The file that saving to ``path`` wrote, though a folder may have that name. An open file is passed through."""
    if not isinstance(path, str | os.PathLike):
        return path
    return next((file for file in (Path(path), Path(f"{path}{suffix}")) if file.is_file()), Path(path))


def check_format(subject: str, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(f"{subject} has the newer format {version}, and this is {newest}. Upgrade sb3-td3x.")


@contextmanager
def replacing(path: Any, suffix: str) -> Iterator[Any]:
    """Open a draft that takes the place of ``path`` once it is safely on disk. An open file is passed through."""
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    target = _with_default_suffix(path, suffix).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}.{uuid.uuid4().hex[:8]}.draft")
    _remove_orphans(target)
    try:
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _remove_orphans(target: Path) -> None:
    """Delete the drafts of killed processes, which would otherwise fill the disk over many restarts."""
    for draft in target.parent.glob(f".{glob.escape(target.name)}.*.draft"):
        writer = draft.name.split(".")[-3]
        if writer.isdigit() and not psutil.pid_exists(int(writer)):
            draft.unlink(missing_ok=True)
