"""File names, and a write that is whole or not at all."""

import errno
import glob
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

if sys.platform != "win32":
    import fcntl

type PathOrFile = str | os.PathLike[str] | IO[bytes] | Any
LONGEST_STEM = 50  # Characters of a file's name that its draft repeats. With four bytes each, the draft's still fits.
JUST_MADE = 1.0  # Seconds in which an empty draft may be about to be locked.
UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)  # What some mounts answer to fsync.


def _is_device(file: Path) -> bool:
    """A pipe counts as one."""
    return file.exists() and not file.is_file() and not file.is_dir()


def to_write(path: str | os.PathLike[str], suffix: str, exactly: bool = False) -> Path:
    """As in SB3, a name without a suffix is given one, unless it is meant ``exactly``. So is the name of a folder."""
    file = Path(path)
    if not (file.suffix or exactly or _is_device(file)):
        file = Path(f"{file}{suffix}")
    return to_write(f"{file}{suffix}", suffix) if file.is_dir() else file


def to_read(path: str | os.PathLike[str], suffix: str) -> Path:
    """The file that saving to ``path`` wrote."""
    return next(
        (file for file in (Path(path), to_write(path, suffix), Path(f"{path}{suffix}")) if file.is_file()), Path(path)
    )


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def _lock(file: IO[bytes], wait: bool) -> None:
    """Hold the file until it is closed, or its process dies. On Windows, having it open does as much."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _remove_orphans(target: Path) -> None:
    """Delete the drafts of killed processes. Locks tell which they are, since containers reuse process ids."""
    for draft in target.parent.glob(f".{glob.escape(target.name[:LONGEST_STEM])}*.draft"):
        with suppress(OSError):
            with draft.open("r+b") as file:
                _lock(file, wait=False)
                is_begun = draft.stat().st_size > 0 or time.time() - draft.stat().st_mtime > JUST_MADE
            if is_begun:
                draft.unlink()


def _new_draft(target: Path) -> tuple[Path, IO[bytes]]:
    if target.exists() and not os.access(target, os.W_OK):  # Renaming would get around its owner's protection.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_orphans(target)
    name = f".{target.name[:LONGEST_STEM]}.{uuid.uuid4().hex[:12]}.draft"
    try:
        file = (draft := target.with_name(name)).open("x+b")
    except PermissionError:  # The file may be writable though its folder is not.
        if not target.exists():
            raise
        file = (draft := Path(tempfile.gettempdir(), name)).open("x+b")
    with suppress(OSError):  # Where there are no locks, no draft is ever taken for an orphan.
        _lock(file, wait=True)
    return draft, file


def _take_place(draft: Path, target: Path) -> None:
    with suppress(OSError):  # Some mounts have no modes.
        shutil.copymode(target, draft)
    try:
        draft.replace(target)
    except OSError as error:
        # A file that is mounted on its own, or that is open on Windows, can only be written over.
        if not (target.is_file() and error.errno in (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM)):
            raise
        with draft.open("rb") as source, target.open("r+b") as file:
            shutil.copyfileobj(source, file)
            file.truncate()
            _sync(file.fileno())
    with suppress(OSError):  # The new name is on disk only once its folder is. Windows cannot open a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def require_writable(target: Path) -> None:
    """Raise the OSError that beginning a save would."""
    if not _is_device(target):
        draft, file = _new_draft(target.resolve())
        file.close()
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: PathOrFile, suffix: str, exactly: bool = False) -> Iterator[IO[bytes]]:
    """Open a draft that takes the place of ``path`` once it is safely on disk. An open file is passed through."""
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    target = to_write(path, suffix, exactly)
    if _is_device(target):  # It must not be replaced.
        with target.open("wb") as device:
            yield device
        return
    draft, file = _new_draft(target := target.resolve())
    try:
        with file:
            yield file
            file.flush()
            _sync(file.fileno())
            if sys.platform == "win32":  # It cannot rename an open file. Elsewhere, the lock lasts to the end.
                file.close()
            _take_place(draft, target)
    finally:
        draft.unlink(missing_ok=True)
