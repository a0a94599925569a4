"""A zip and its arrays. Every member that is read is held to its CRC-32, and a damaged file is called what it is."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.lib import format as npy

from sb3_td3x.memory import memory_limit

INDEX = "data"  # The JSON member. Tools such as the Hugging Face Hub's look for SB3's name.
ZIP_START, ZIP_END, END_SIZE = b"PK\x03\x04", b"PK\x05\x06", 22
MOST_EXPANSION, SMALL = 100, 2**26  # A compressed zip may unpack to this many times its size, or this many bytes.
PIECE = 2**20  # Bytes at a time, so that no array is held twice.


class FileError(ValueError):
    """Its message names the file, and needs nothing added."""


def write_array(archive: zipfile.ZipFile, member: str, array: np.ndarray) -> None:
    array = np.asarray(array, order="C")
    with archive.open(member, "w", force_zip64=array.nbytes > 2**30) as file:
        npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
        file.write(array.reshape(-1).view(np.uint8))


def _why_unreadable(file: IO[bytes], is_other_zip: bool) -> str:
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - END_SIZE, 0))
    tail = file.read()
    file.seek(0)
    if not ZIP_START.startswith(file.read(len(ZIP_START))):
        return "is corrupt, or no saved model or buffer"
    has_end = len(tail) == END_SIZE and sum(a != b for a, b in zip(tail, ZIP_END, strict=False)) <= 1
    return (
        "is corrupt: its table of contents is damaged"
        if has_end and not is_other_zip
        else "is truncated: its end is missing"
    )


class Archive:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name, self._limit, self._arrays = name, memory_limit(), dict[str, np.ndarray]()
        try:
            self._zip = zipfile.ZipFile(file)
        except Exception:
            raise FileError(f"{name} {_why_unreadable(file, is_other_zip=False)}.") from None
        self.members = set(self._zip.namelist())
        if INDEX not in self.members:
            if any(member.header_offset for member in self._zip.filelist[:1]):  # A cut can end in a zip inside ours.
                raise FileError(f"{name} {_why_unreadable(file, is_other_zip=True)}.")
            raise FileError(f"{name} is corrupt, or no saved model or buffer: it has no member {INDEX!r}.")
        unpacked = sum(member.file_size for member in self._zip.filelist)
        if unpacked > max(MOST_EXPANSION * file.seek(0, io.SEEK_END), SMALL):
            raise FileError(
                f"{name} is corrupt, or compressed too far: it would unpack to over {MOST_EXPANSION} times its size. "
                "If you trust it, zip it again without compression."
            )

    def require_memory(self, size: int) -> None:
        if size > self._limit:
            raise FileError(
                f"{self.name} is corrupt, or too large: it needs {size / 1e9:,.1f} GB, "
                f"and this machine or container has {self._limit / 1e9:,.1f} GB of memory."
            )

    @contextmanager
    def _opened(self, member: str) -> Iterator[IO[bytes]]:
        try:
            self.require_memory(self._zip.getinfo(member).file_size)
            with self._zip.open(member) as file:
                yield file
        except FileError:
            raise
        except Exception as error:  # Zipfile and its decompressors raise a dozen kinds.
            raise FileError(f"{self.name} is corrupt: {member!r:.60} is damaged or missing ({error}).") from error

    def read(self, member: str) -> bytes:
        with self._opened(member) as file:
            return file.read()

    def array(self, member: str, rows: int | None = None) -> np.ndarray:
        """:param rows: the length of the result. What the file does not fill is zeros, which take no memory."""
        if member not in self._arrays:
            with self._opened(member) as file:
                self._arrays[member] = self._read_array(file, self._zip.getinfo(member).file_size, rows)
        return self._arrays[member]

    def _read_array(self, file: IO[bytes], size: int, rows: int | None) -> np.ndarray:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        size -= file.tell()
        if dtype.hasobject or size != math.prod(shape) * dtype.itemsize or (rows is not None and rows < shape[0]):
            raise ValueError("its header does not describe its contents")
        whole = shape if rows is None else (rows, *shape[1:])
        self.require_memory(math.prod(whole) * dtype.itemsize)
        array = np.zeros(whole, dtype)
        filled = np.empty(shape, dtype, "F") if is_fortran else array
        memory = filled.reshape(-1, order="A").view(np.uint8)
        for start in range(0, size, PIECE):
            memory[start : min(start + PIECE, size)] = np.frombuffer(file.read(PIECE), np.uint8)
        if is_fortran:
            array[: shape[0]] = filled
        return array
