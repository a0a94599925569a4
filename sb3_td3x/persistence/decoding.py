"""The inverse of ``encoding``. Without ``trust``, it runs nothing from the file."""

import io
import pickle
import pickletools
import pkgutil
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, override

import numpy as np
import torch

from sb3_td3x.persistence import classes
from sb3_td3x.persistence.archive import Archive
from sb3_td3x.persistence.classes import Place, UntrustedError
from sb3_td3x.persistence.encoding import PYTHON, SPACES, Node
from sb3_td3x.persistence.schedules import Code, TabulatedSchedule
from sb3_td3x.records import generator_from

SPACE_KINDS = {kind.__name__: kind for kind in SPACES}
SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
BYTECODE = {"_make_function", "_make_skel_func", "_fill_function", "_builtin_type"}  # How cloudpickle carries it.


class UnrunnableError(Exception):
    """Even trust cannot restore this value here. The message says what the value is."""


@contextmanager
def _importing(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError, AttributeError:
        raise UnrunnableError(f"made with {name}, which cannot be imported here") from None


class _Unpickler(pickle.Unpickler):
    @override
    def find_class(self, module: str, name: str) -> Any:
        with _importing(f"{module}:{name}"):
            return super().find_class(classes.MOVED.get(module, module), name)


def unpickle(file: IO[bytes], python: str | None, persistent_load: Callable[[Any], Any] | None = None) -> Any:
    """For a file that the user trusts.

    Bytecode from another Python unpickles without complaint, and crashes the process when it is called. It is looked
    for first, because stopping midway would leave half-made classes about.
    """
    start = file.tell()
    if python != PYTHON:
        names = (name.rpartition(" ")[2] for _, name, _ in pickletools.genops(file) if isinstance(name, str))
        if not BYTECODE.isdisjoint(names):
            raise UnrunnableError(f"code from Python {python or 'of unknown version'}, which this one cannot run")
    file.seek(start)
    unpickler = _Unpickler(file)
    if persistent_load is not None:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign]
    return unpickler.load()


def _torch_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is no dtype of torch")
    return dtype


class Decoder:
    """:param given: classes that the caller has passed again"""

    def __init__(self, archive: Archive | None, trust: bool, given: Sequence[type]) -> None:
        self._archive: Any = archive
        self.trust, self._given = trust, given
        self._met: dict[tuple[int, Place], tuple[Node, Any]] = {}  # A pickle may refer to one value many times.

    def field(self, name: str, node: Node) -> Any:
        return self.decode(node, Place().under(name))

    def decode(self, node: Node, place: Place) -> Any:
        if type(node) not in (list, dict):
            return node
        if not node:
            return type(node)()
        if (key := (id(node), place)) not in self._met:
            self._met[key] = node, self._decode(node, place)
        return self._met[key][1]

    def _decode(self, node: Node, place: Place) -> Any:
        within = Place(None, place.home)
        if type(node) is list:
            return [self.decode(item, within) for item in node]
        match node.get("$"):
            case None:
                return {key: self.decode(item, place.under(key)) for key, item in node.items()}
            case "dict" | "OrderedDict":
                return self._mapping(node, within)
            case "tuple" | "set" | "frozenset" as kind:
                return SEQUENCES[kind](self.decode(list(node["items"]), within))
            case "deque":
                return deque(self.decode(list(node["items"]), within), node["maxlen"])
            case "space":
                return self._space(node, within)
            case "class":
                return self._class(node, place, classes.CLASS_BASES)
            case "enum":
                return self._class(node["class"], within, classes.CLASS_BASES).__members__[node["name"]]
            case "object":
                return self._object(node, place)
            case "schedule":
                return self._schedule(node, within)
            case "pickle":
                return self._unpickled(node)
            case "path":
                return Path(node["name"])
        return self._numeric(node, within)

    def _numeric(self, node: Node, place: Place) -> Any:
        match node["$"]:
            case "float":
                return float(node["value"])
            case "array":
                return self._archive.array(node["member"], node.get("rows"))
            case "scalar":
                held = self.decode(node["value"], place)
                return held[()] if isinstance(held, np.ndarray) else _number_dtype(node["dtype"]).type(held)
            case "objects":
                items = self.decode(list(node["items"]), place)
                return np.fromiter(items, object, len(items)).reshape(node["shape"])
            case "bytes":
                return self.decode(node["array"], place).tobytes()
            case "tensor":
                return torch.from_numpy(self.decode(node["array"], place)).view(_torch_dtype(node["dtype"]))
            case "dtype":
                return np.dtype(str(node["name"]))
            case "torch.dtype":
                return _torch_dtype(node["name"])
            case "torch.device":
                return torch.device(node["name"])
            case "generator":
                return generator_from(self.decode(node["state"], place))
        raise ValueError(f"{node['$']!r:.60} is no kind of value")

    def _mapping(self, node: Node, place: Place) -> Any:
        mapping: Any = {} if node["$"] == "dict" else OrderedDict()
        for key_node, item in node["items"]:
            key = self.decode(key_node, place)
            mapping[key] = self.decode(item, place.under(key))
        if "metadata" in node:  # The versions of the modules in a state dict.
            mapping._metadata = self.decode(node["metadata"], place)
        return mapping

    def _space(self, node: Node, place: Place) -> Any:
        kind, arguments = SPACE_KINDS[node["kind"]], self.decode(node["arguments"], place)
        arguments = {name: value for name, value in arguments.items() if name in SPACES[kind]}
        if "spaces" in arguments:  # Given a plain dict, Gymnasium would sort its keys.
            arguments["spaces"] = list(arguments["spaces"].items())
        space = kind(**arguments)
        if (generator := self.decode(node.get("generator"), place)) is not None:
            space._np_random = generator
        return space

    def _class(self, node: Node, place: Place, bases: tuple[type, ...]) -> Any:
        try:
            return classes.find(node["name"], node.get("mark"), place, bases, self._given)
        except UntrustedError:
            if not self.trust or node.get("by_value"):
                raise
        if "code" in node:
            return self._unpickled(node["code"])
        with _importing(node["name"]):
            return pkgutil.resolve_name(node["name"])

    def _object(self, node: Node, place: Place) -> Any:
        kind = self._class(node["class"], place, classes.OBJECT_BASES)
        state = self.decode(node["state"], place.inside(kind))
        if classes.shadows_a_method(kind, state) and not self.trust:
            raise UntrustedError(f"a {kind.__name__} with one of its methods replaced")
        value = kind.__new__(kind)
        if hasattr(kind, "__setstate__") and state is not None:
            value.__setstate__(state)
        elif state is not None:
            vars(value).update(state)
        return value

    def _schedule(self, node: Node, place: Place) -> Any:
        code = node.get("code")
        if self.trust and code is not None:
            with suppress(UnrunnableError):
                return self._unpickled(code)
        kept = None if code is None else Code(self._archive.read(code["member"]), str(code["python"]))
        points, values = (self.decode(node[name], place) for name in ("points", "values"))
        return TabulatedSchedule(points, values, bool(node["exact"]), kept)

    def _unpickled(self, node: Node) -> Any:
        if not self.trust:
            raise UntrustedError(f"a pickled {node['type']!s:.60}, and unpickling runs code")
        return unpickle(io.BytesIO(self._archive.read(node["member"])), node["python"])


def _number_dtype(name: str) -> np.dtype:
    if (dtype := np.dtype(str(name))).kind not in "biuf":
        raise ValueError(f"{name!r} is no dtype of numbers")
    return dtype
