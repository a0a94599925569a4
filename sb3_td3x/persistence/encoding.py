"""Values as JSON, with their arrays set aside. What has no plain form becomes a pickle, which needs ``trust``."""

import copyreg
import enum
import math
import os
import sys
from collections import OrderedDict, deque
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium import spaces

from sb3_td3x.persistence import classes
from sb3_td3x.persistence.classes import Place
from sb3_td3x.persistence.schedules import AsSchedule, Code, TabulatedSchedule
from sb3_td3x.replay.buffer import Padded

type Node = Any  # JSON, in which an object with the key "$" stands for a value that JSON lacks.
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
PLAIN = frozenset((type(None), bool, int, str))
SEQUENCES: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset", deque: "deque"}
# Each is saved as the arguments of its constructor, which are these of its attributes.
SPACES: dict[type, tuple[str, ...]] = {
    spaces.Box: ("low", "high", "dtype"),
    spaces.Discrete: ("n", "start", "dtype"),
    spaces.MultiDiscrete: ("nvec", "start", "dtype"),
    spaces.MultiBinary: ("n",),
    spaces.Dict: ("spaces",),
}
BITS = {1: torch.uint8, 2: torch.int16}  # Carry the dtypes that NumPy lacks, such as bfloat16.


class Encoder:
    """``arrays`` and ``pickles`` collect the members to write, by name."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.pickles: dict[str, bytes] = {}
        self.filled_rows: int | None = None  # Set for a buffer, whose arrays are cut there if the rest is zeros.
        self._met: dict[object, tuple[object, Node]] = {}  # Holding the values keeps their ids from being reused.

    def field(self, name: str, value: object) -> Node:
        try:
            if classes.EXPECTED.get(name) is classes.SCHEDULES and callable(value):
                return self._schedule(value)
            return self.encode(value, Place().under(name))
        except RecursionError:  # It contains itself.
            return self._pickled(value)

    def encode(self, value: Any, place: Place) -> Node:
        kind, within = type(value), Place(None, place.home)
        if kind in PLAIN or (kind is float and math.isfinite(value)):
            return value
        if kind is dict and all(type(key) is str and key != "$" for key in value):
            return {key: self.encode(item, place.under(key)) for key, item in value.items()}
        if kind is list:
            return [self.encode(item, within) for item in value]
        if kind in (dict, OrderedDict):
            items = [[self.encode(key, within), self.encode(item, place.under(key))] for key, item in value.items()]
            metadata = {"metadata": self.encode(value._metadata, within)} if hasattr(value, "_metadata") else {}
            return {"$": kind.__name__, "items": items} | metadata
        if kind in SEQUENCES:
            limit = {"maxlen": value.maxlen} if kind is deque else {}
            return {"$": SEQUENCES[kind], "items": self.encode(list(value), within)} | limit
        if kind in SPACES:
            arguments = {name: getattr(value, name) for name in SPACES[kind]}
            drawn = self.encode(vars(value).get("_np_random"), within)
            return {
                "$": "space",
                "kind": kind.__name__,
                "arguments": self.encode(arguments, within),
                "generator": drawn,
            }
        return self._numeric(value, within) or self._other(value, place)

    def _numeric(self, value: Any, place: Place) -> Node:
        match value:
            case np.generic() | np.ndarray() if value.dtype.kind in "biufcSUmM" and not np.ma.isMaskedArray(value):
                return self._array(value)
            case np.ndarray() if value.dtype == object:
                return {"$": "objects", "shape": value.shape, "items": self.encode(value.ravel().tolist(), place)}
            case float() if type(value) is float:
                return {"$": "float", "value": repr(value)}
            case Padded(filled, rows):
                return self._member(filled) | {"rows": rows}
            case bytes() | bytearray():
                return {"$": "bytes", "array": self._member(np.frombuffer(bytes(value), np.uint8))}
            case torch.Tensor() if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
                return self._tensor(value)
            case np.dtype() if value.kind != "V":
                return {"$": "dtype", "name": value.str}
            case torch.dtype() | torch.device():
                return {"$": f"torch.{type(value).__name__}", "name": str(value).removeprefix("torch.")}
            case np.random.Generator():
                return {"$": "generator", "state": self.encode(value.bit_generator.state, place)}
        return None

    def _other(self, value: Any, place: Place) -> Node:
        match value:
            case type():
                return self._class(value)
            case enum.Enum() if value.name in type(value).__members__:
                return {"$": "enum", "class": self._class(type(value)), "name": value.name}
            case PurePath():
                return {"$": "path", "name": os.fspath(value)}
            case TabulatedSchedule():
                return self._schedule(value)
            case AsSchedule(function):
                return self._schedule(function)
        return self._object(value, place)

    def _object(self, value: Any, place: Place) -> Node:
        kind = type(value)
        if place.allows(kind, classes.OBJECT_BASES):
            make, arguments, *rest = value.__reduce_ex__(5)
            state = rest.pop(0) if rest else None
            is_plain = make is copyreg.__newobj__ and arguments == (kind,) and not any(rest)  # type: ignore[attr-defined]
            takes_state = hasattr(kind, "__setstate__") or isinstance(state, dict | None)
            if is_plain and takes_state and not classes.shadows_a_method(kind, state):
                return {"$": "object", "class": self._class(kind), "state": self.encode(state, place.inside(kind))}
        return self._pickled(value)

    def _member(self, array: np.ndarray) -> Node:
        self.arrays[member := f"arrays/{len(self.arrays)}.npy"] = array
        return {"$": "array", "member": member}

    def _array(self, value: np.ndarray | np.generic) -> Node:
        if isinstance(value, np.generic):
            plain = self.encode(value.item(), Place()) if value.dtype.kind in "biuf" and value.itemsize <= 8 else None
            held = self._member(np.asarray(value)) if plain is None else plain
            return {"$": "scalar", "dtype": value.dtype.str, "value": held}
        if id(value) not in self._met:
            rows = self.filled_rows
            is_cut = rows is not None and value.ndim > 1 and len(value) > rows and value.dtype.kind in "biuf"
            cut = Padded(value[:rows], len(value)) if is_cut and not value[rows:].any() else None
            self._met[id(value)] = value, self._member(value) if cut is None else self._numeric(cut, Place())
        return self._met[id(value)][1]

    def _tensor(self, tensor: torch.Tensor) -> Node:
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())  # Networks share some.
        if key not in self._met:
            dtype, values = tensor.dtype, tensor.detach()
            values = values.view(BITS[dtype.itemsize]) if dtype.is_floating_point and dtype.itemsize in BITS else values
            node = {"$": "tensor", "dtype": str(dtype).removeprefix("torch.")}
            self._met[key] = tensor, node | {"array": self._member(values.numpy(force=True))}
        return self._met[key][1]

    def _class(self, kind: type) -> Node:
        if id(kind) not in self._met:
            node = {"$": "class", "name": classes.name_of(kind)}
            if node["name"].startswith("__main__:") or classes.in_module(node["name"]) is not kind:
                node["mark"] = classes.mark_of(kind)
                with suppress(Exception):  # No other program can import it. But its name may do, if this fails.
                    node["code"] = self._pickled(kind)
            self._met[id(kind)] = kind, node
        return self._met[id(kind)][1]

    def _code(self, code: Code, what: str) -> Node:
        self.pickles[member := f"pickles/{len(self.pickles)}.pkl"] = code.pickled
        return {"$": "pickle", "member": member, "python": code.python, "type": what}

    def _pickled(self, value: object) -> Node:
        return self._code(Code(cloudpickle.dumps(value), PYTHON), type(value).__name__)

    def _schedule(self, schedule: Any) -> Node:
        if type(schedule) in classes.SCHEDULES[:2]:
            return self._other(schedule, Place(classes.SCHEDULES))
        if not isinstance(schedule, TabulatedSchedule):
            code = None
            with suppress(Exception):  # If it holds an open file or a lock, it is saved as a table alone.
                code = Code(cloudpickle.dumps(schedule), PYTHON)
            try:
                schedule = TabulatedSchedule.of(schedule, code)
            except Exception:  # If it is not defined everywhere, it is saved as code alone.
                return self._pickled(schedule)
        table = {"points": self._member(schedule.points), "values": self._member(schedule.values)}
        own = {} if schedule.code is None else {"code": self._code(schedule.code, "schedule")}
        return {"$": "schedule", **table, "exact": schedule.is_exact, **own}
