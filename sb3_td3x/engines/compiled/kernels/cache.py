"""Compiles the kernels' entry point, through a cache whose every failure costs a compile and nothing more."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, override

import numba
from llvmlite.binding import get_host_cpu_name
from numba.core.caching import FunctionCache

from sb3_td3x.engines.compiled.kernels.vectors import FEATURES, LANES


class SealedCache(FunctionCache):
    """Numba's cache with a checksum beside it. Numba alone would run damaged machine code."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.seal = Path(self.cache_path, f"{function.__qualname__}.sha256")

    def _checksum(self) -> bytes:
        files = sorted(self.seal.parent.glob(f"*{self.seal.stem}*.nb[ic]"))
        return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()

    @override
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(OSError):
            if self.seal.read_bytes() == self._checksum():
                # The public method first loads all of numba's compiler, and SciPy, which machine code does not need.
                return self._load_overload(sig, target_context)
        return None

    @override
    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            self.flush()  # Saving reads the index, which may be the damaged part.
            super().save_overload(sig, data)
            self.seal.write_bytes(self._checksum())


def compile_entry(function: Callable[..., Any], signature: str) -> tuple[Callable[..., Any], int]:
    """``function`` as machine code that runs without the GIL, and the address at which C can call it."""
    # Numba notices edits to the function's own file only. It names its files after the function, so the name covers
    # the other sources, and keeps apart the files of machines that share a folder.
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    machine = (sys.version, numba.__version__, vars(numba.config)["CPU_NAME"] or get_host_cpu_name(), FEATURES, LANES)
    function.__qualname__ = "enter_" + hashlib.sha256(repr((sources, machine)).encode()).hexdigest()[:16]
    entry: Any = numba.njit(nogil=True, error_model="numpy", _nrt=False)(function)  # type: ignore[call-overload]
    with suppress(RuntimeError, OSError):  # Neither the package's folder nor the user's cache may be writable.
        entry._cache = SealedCache(function)
    compiled, [result] = entry.compile(signature), entry.overloads.values()
    return compiled, result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)
