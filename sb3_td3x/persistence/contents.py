"""What a file holds, whatever its format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

type Kind = Literal["model", "checkpoint", "buffer"]
type Fields = dict[str, Callable[[], Any]]  # Each is read when it is called, so that one can be passed over.


@dataclass
class Contents:
    kind: Kind
    fields: Fields  # Under the names of format 2.
    attributes: Fields = field(default_factory=dict)  # Those that a user has set on the model.
    transitions: int = 0
    system_info: str = ""
