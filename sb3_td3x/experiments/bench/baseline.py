"""Finds the earlier commit of this package that the benchmark times beside the present code."""

import io
import subprocess
import tarfile
from pathlib import Path
from typing import NamedTuple


class Baseline(NamedTuple):
    name: str
    folder: Path  # It holds ``sb3_td3x``.


def _git(*arguments: str, folder: Path | None = None) -> bytes:
    return subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True).stdout


def _commit(ref: str, folder: Path | None = None) -> str:
    return (
        _git("rev-parse", "--verify", "--short", "--end-of-options", f"{ref}^{{commit}}", folder=folder)
        .decode()
        .strip()
    )


def find(given: str, scratch: Path) -> Baseline:
    """:param given: the folder of a checkout, or a ref of the repository that this runs in"""
    try:
        if (folder := Path(given).resolve()).joinpath("sb3_td3x").is_dir():
            return Baseline(_commit("HEAD", folder) if (folder / ".git").exists() else folder.name, folder)
        commit = _commit(given)
        with tarfile.open(fileobj=io.BytesIO(_git("archive", commit, "sb3_td3x"))) as archive:
            archive.extractall(scratch / commit, filter="data")
    except subprocess.CalledProcessError, FileNotFoundError:
        raise SystemExit(f"--baseline must be a checkout of sb3-td3x or a git ref of it, got {given!r}") from None
    return Baseline(commit, scratch / commit)
