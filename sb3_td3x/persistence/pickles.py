"""Reads a pickle without calling anything that it names, and restates it in the terms of ``encoding``.

Every global in the pickle becomes a stub that only writes down what is done to it. ``as_node`` then knows the few calls
that NumPy, the standard library and Gymnasium make, and leaves the judging of classes to the decoder.
"""

import pickle
from collections.abc import Callable
from typing import IO, Any, ClassVar, Self, override

import numpy as np

from sb3_td3x.persistence.classes import UntrustedError
from sb3_td3x.persistence.decoding import SPACE_KINDS
from sb3_td3x.persistence.encoding import SPACES, Node
from sb3_td3x.replay.buffer import lengthened


class Stub:
    """A subclass stands for a global, and an instance for the result of calling it."""

    name: ClassVar[str]
    by_value: ClassVar[bool] = False  # Whether the pickle holds the class's own code.
    arguments: tuple[Any, ...]
    state: Any
    items: list[Any]
    was_called: bool  # If not, it was only allocated, as plain objects are.

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        stub = super().__new__(cls)
        vars(stub).update(arguments=arguments, state=None, items=[], was_called=False)
        return stub

    def __init__(self, *_: Any, **__: Any) -> None:
        self.was_called = True

    def __call__(self, *arguments: Any) -> Stub:
        return _global(type(self).name)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: list[Any]) -> None:
        self.items += items

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))


def _global(name: str, by_value: bool = False) -> type[Stub]:
    return type("Stub", (Stub,), {"name": name, "by_value": by_value})


class _Reader(pickle.Unpickler):
    @override
    def find_class(self, module: str, name: str) -> Any:
        def class_by_value(_metaclass: Any, class_name: str, _bases: Any, namespace: dict[str, Any], *_: Any) -> Any:
            return _global(f"{namespace.get('__module__', '__main__')}:{class_name}", by_value=True)

        if name == "_make_skeleton_class":
            return class_by_value
        return _global(f"{module.replace('numpy.core.', 'numpy._core.')}:{name}")


def read(file: IO[bytes], persistent_load: Callable[[Any], Any] | None = None) -> Any:
    reader = _Reader(file)
    if persistent_load is not None:
        reader.persistent_load = persistent_load  # type: ignore[method-assign]
    return reader.load()


def name_of(value: object) -> str | None:
    """That of the global which a stub stands for, or which made it."""
    kind = value if isinstance(value, type) else type(value)
    return str(kind.name) if issubclass(kind, Stub) else None


def _dtype(stub: Stub) -> np.dtype:
    dtype = np.dtype(str(stub.arguments[0]))
    if name_of(stub) != "numpy:dtype" or dtype.kind == "V":
        raise UntrustedError("an array of records")
    return dtype.newbyteorder(">") if stub.state and stub.state[1] == ">" else dtype


def _array(contents: Any, dtype: Stub, shape: Any, order: Any = "C", axes: Any = None) -> np.ndarray:
    values = np.frombuffer(contents if isinstance(contents, bytearray) else bytearray(contents), _dtype(dtype))
    return values.reshape(shape).transpose(axes) if order == "K" else values.reshape(shape, order=order)


class Translator:
    def __init__(self) -> None:
        self._met: dict[int, tuple[object, Node]] = {}

    def as_node(self, value: Any) -> Node:
        """Arrays, which are harmless, stand in the result as they are."""
        if type(value) not in (list, dict, tuple, set, frozenset) and name_of(value) is None:
            if callable(value):
                raise UntrustedError("code")
            return value
        if id(value) not in self._met:
            self._met[id(value)] = value, self._as_node(value)
        return self._met[id(value)][1]

    def _pairs(self, kind: str, items: Any) -> Node:
        return {"$": kind, "items": [[self.as_node(key), self.as_node(item)] for key, item in items]}

    def _as_node(self, value: Any) -> Node:
        match value:
            case list():
                return [self.as_node(item) for item in value]
            case dict():
                return self._pairs("dict", value.items()) if value else {}
            case tuple() | set() | frozenset():
                return {"$": type(value).__name__, "items": self._as_node(list(value))}
            case Stub():
                return self._instance(value)
        return {"$": "class", "name": str(value.name), "by_value": value.by_value}

    def _instance(self, value: Stub) -> Node:
        name = str(name_of(value))
        module, _, short_name = name.partition(":")
        if module.partition(".spaces.")[0] in ("gym", "gymnasium") and short_name in SPACE_KINDS:
            return self._space(short_name, value.state)
        if value.was_called or value.arguments or value.items:
            return self._call(name, value)
        if module == "sb3_td3x.replay.buffer":
            _lengthen(value.state)
        if name == "rl_zoo3.utils:SimpleLinearSchedule":  # That module may not be imported.
            state = {"start": float(value.state["initial_value"]), "end": 0.0, "end_fraction": 1.0}
            return {"$": "object", "class": {"name": "stable_baselines3.common.utils:LinearSchedule"}, "state": state}
        return {"$": "object", "class": self._as_node(type(value)), "state": self.as_node(value.state)}

    def _space(self, kind: str, state: dict[str, Any]) -> Node:
        arguments = {name: self.as_node(state[name]) for name in SPACES[SPACE_KINDS[kind]] if name in state}
        drawn = state.get("_np_random")
        is_generator = name_of(drawn) == "numpy.random._pickle:__generator_ctor"
        return {
            "$": "space",
            "kind": kind,
            "arguments": arguments,
            "generator": self.as_node(drawn) if is_generator else None,
        }

    def _call(self, name: str, stub: Stub) -> Node:
        arguments = stub.arguments
        match name:
            case "numpy:dtype":
                return _dtype(stub)
            case "numpy._core.numeric:_frombuffer":
                return _array(*arguments)
            case "numpy._core.multiarray:scalar":
                return _array(arguments[1], arguments[0], ())[()]
            case "numpy._core.multiarray:_reconstruct":
                _, shape, dtype, is_fortran, contents = stub.state
                if _dtype(dtype).hasobject:
                    return {"$": "objects", "shape": shape, "items": self.as_node(contents)}
                return _array(contents, dtype, shape, "F" if is_fortran else "C")
            case "numpy.random._pickle:__generator_ctor":  # NumPy 1 keeps the state here, and 2 in the argument.
                return {"$": "generator", "state": self.as_node(stub.state or arguments[0].state[0])}
            case "collections:OrderedDict":
                return self._pairs("OrderedDict", stub.items)
            case "collections:deque":
                return {"$": "deque", "items": self.as_node(stub.items), "maxlen": (*arguments, None, None)[1]}
            case "torch:device":
                return {"$": "torch.device", "name": ":".join(map(str, arguments))}
            case "builtins:getattr" if isinstance(arguments[0], type):
                return {"$": "enum", "class": self.as_node(arguments[0]), "name": arguments[1]}
            case "stable_baselines3.common.type_aliases:TrainFreq":
                return self.as_node(list(arguments))
            case "stable_baselines3.common.type_aliases:TrainFrequencyUnit":
                return str(arguments[0])
            case "stable_baselines3.her.goal_selection_strategy:GoalSelectionStrategy":
                member = ("FUTURE", "FINAL", "EPISODE")[arguments[0]]
                return {"$": "enum", "class": self._as_node(type(stub)), "name": member}
            case _ if name.startswith("pathlib") and name.endswith("Path"):
                return {"$": "path", "name": "/".join(arguments).replace("//", "/")}
        raise UntrustedError("a pickled function" if name.startswith("cloudpickle") else f"a pickle that calls {name}")


def _lengthen(state: dict[str, Any]) -> None:
    """The default buffer was pickled with its filled rows. Lengthen each array in turn, and free its bytes."""
    nested = [one for name in ("observations", "next_observations") if isinstance(one := state.get(name), dict)]
    for arrays in (state, *nested):
        for key, stub in arrays.items():
            if name_of(stub) == "numpy._core.numeric:_frombuffer" and stub.arguments[2][0] < state["buffer_size"]:
                arrays[key] = lengthened(_array(*stub.arguments), state["buffer_size"])
                if isinstance(stub.arguments[0], bytearray):
                    stub.arguments[0].clear()
