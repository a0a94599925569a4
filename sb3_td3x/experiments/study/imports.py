"""The user's own code in a study: finding it by import path, and taking it to the workers."""

import importlib
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
PATH = re.compile(f"{_DOTTED}:{_DOTTED}")  # So "cuda:0" is none.


def find(path: str) -> Any:
    """What ``module:Name`` names."""
    if not PATH.fullmatch(path):
        raise ValueError(f"{path!r} is no import path. Write it as module:Name")
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # The user's module may raise anything.
        raise ValueError(f"cannot import {path}: {type(error).__name__}: {error}") from error


def resolved(value: Any) -> Any:
    """A copy of ``value`` in which each import path has become what it names."""
    if isinstance(value, dict):
        return {key: resolved(item) for key, item in value.items()}
    if isinstance(value, list):
        return [resolved(item) for item in value]
    return find(value) if isinstance(value, str) and PATH.fullmatch(value) else value


def folders_of(file: Path) -> list[Path]:
    """Where the modules of a study are looked for first, in order."""
    return [file.resolve().parent, Path.cwd()]


def look_in(folders: list[Path]) -> None:
    sys.path[:] = dict.fromkeys([*map(str, folders), *sys.path])
    importlib.invalidate_caches()


class OwnCode(NamedTuple):
    folders: list[Path]
    sources: dict[str, bytes]  # By path within its folder. They stand in on a worker that lacks the folders.

    @classmethod
    def imported_from(cls, folders: list[Path]) -> OwnCode:
        sources = {}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "sb3_td3x" or not (file := getattr(module, "__dict__", {}).get("__file__")):
                continue
            stem = name.replace(".", "/")
            for relative in (f"{stem}.py", f"{stem}/__init__.py"):
                if any(folder / relative == Path(file) for folder in folders):
                    sources[relative] = Path(file).read_bytes()
        return cls(folders, sources)

    @contextmanager
    def importable(self) -> Iterator[None]:
        with TemporaryDirectory() as copy:
            for relative, source in self.sources.items():
                Path(copy, relative).parent.mkdir(parents=True, exist_ok=True)
                Path(copy, relative).write_bytes(source)
            look_in([*self.folders, Path(copy)])
            yield
