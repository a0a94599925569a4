"""The cache is only a cache. A small function stands in for the kernels, which take far longer to compile."""

import errno
import importlib.util
import os
import sys
from pathlib import Path

import numba
import pytest

from sb3_td3x.engines.compiled.kernels.cache import SealedCache, compile_entry


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Compiles or loads the function, checks it, and says whether it came from the cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "double.py").write_text("def double(x):\n    return 2 * x\n")
    found, load_overload = [], SealedCache.load_overload
    monkeypatch.setattr(SealedCache, "load_overload", lambda *given: found.append(load_overload(*given)) or found[-1])

    def load():
        spec = importlib.util.spec_from_file_location("double", tmp_path / "double.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "double", module)
        spec.loader.exec_module(module)
        assert compile_entry(module.double, "int64(int64)")[0](21) == 42
        return found[-1] is not None

    return load


def flip_middle(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc", "sha256"])
@pytest.mark.parametrize("damage", [flip_middle, lambda data: data[:20], lambda _: b""])
def test_damaged_cache_costs_one_compile(load, tmp_path, suffix, damage):
    assert [load(), load()] == [False, True]
    [path] = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [load(), load()] == [False, True]


@pytest.mark.parametrize(("owner", "name"), [(os, "replace"), (Path, "write_bytes")])
def test_full_disk_costs_a_compile(load, monkeypatch, owner, name):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(owner, name, refuse)
    assert [load(), load()] == [False, False]
