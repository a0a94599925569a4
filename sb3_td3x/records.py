"""Typed records to and from the plain dicts of which files are made."""

import dataclasses
import functools
from typing import Any

import numpy as np
from pydantic import TypeAdapter


def as_plain(record: Any) -> dict[str, Any] | None:
    return None if record is None else dataclasses.asdict(record)


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind | None, config={"arbitrary_types_allowed": True})


def from_plain[T](kind: type[T], plain: object) -> T | None:
    """The inverse of ``as_plain``. A value of the wrong type is a ValueError."""
    return _adapter(kind).validate_python(plain)  # type: ignore[arg-type]


def generator_from(state: dict[str, Any]) -> np.random.Generator:
    """One whose ``bit_generator.state`` is the given one."""
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    generator = np.random.Generator(kinds[state["bit_generator"]]())
    generator.bit_generator.state = state
    return generator
