"""Writes a controller as one C header. It reads the modules, so it must know what each of them does."""

import math
import textwrap
import zlib
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_td3x.export import c_text
from sb3_td3x.export.c_text import FORMULAS, number, quoted
from sb3_td3x.export.controller import Controller
from sb3_td3x.export.formats import File, as_function
from sb3_td3x.observations.normalizer import LIMIT, NormalizedExtractor, is_vector
from sb3_td3x.observations.parts import LARGEST, space_parts
from sb3_td3x.observations.window import ACTIONS_KEY

KNOWN_PACKAGES = ("sb3_td3x", "stable_baselines3", "torch")
IDLE_LAYERS = (nn.Identity, nn.Dropout, nn.Flatten)  # On a batch of vectors, and outside training.


def _refusal(reason: str) -> ValueError:
    return ValueError(f"This policy cannot be written as C: {reason}. Export it as .onnx or .pt2.")


def _require_known_code(controller: Controller) -> None:
    """Trying a few observations would miss code that seldom acts, such as a limit for safety."""
    policy, actor = controller.policy, controller.policy.actor
    methods = [(policy, "_predict"), (actor, "extract_features"), *((one, "forward") for one in actor.modules())]
    for module, name in methods:
        if str(getattr(getattr(module, name), "__module__", None)).partition(".")[0] not in KNOWN_PACKAGES:
            raise _refusal(f"{type(module).__name__}.{name} is code of your own")
        if module._forward_hooks or module._forward_pre_hooks:
            raise _refusal(f"its {type(module).__name__} has a forward hook")


def _feature_keys(controller: Controller) -> list[str | None]:
    """The parts of the actor's input, in the order in which its extractor joins them."""
    if any(map(is_image_space, controller.observed.values())):
        raise _refusal("it observes an image")
    extractor = controller.policy.actor.features_extractor
    extractor = extractor.extractor if type(extractor) is NormalizedExtractor else extractor
    for module in extractor.modules():
        if type(module) not in (FlattenExtractor, CombinedExtractor, nn.ModuleDict, nn.Flatten):
            raise _refusal(f"its features come from a {type(module).__name__}, and a header only flattens them")
    return list(getattr(extractor, "extractors", [None]))


def _layers(network: nn.Module) -> Iterator[nn.Module]:
    if type(network) is nn.Sequential:
        for layer in network:
            yield from _layers(layer)
    elif type(network) is nn.Linear or type(network) in FORMULAS:
        yield network
    elif type(network) not in IDLE_LAYERS:
        known = ", ".join(sorted(kind.__name__ for kind in (nn.Linear, *FORMULAS, *IDLE_LAYERS)))
        raise _refusal(f"its actor has a {type(network).__name__}, and a header can hold only {known}")


def _inward(bound: np.ndarray, other: np.ndarray) -> np.ndarray:
    """A bound in float32, such that an action at it is still inside a space of float64."""
    near, far = bound.astype(np.float32), other.astype(np.float32)
    return np.where((near - bound) * np.sign(other - bound) < 0, np.nextafter(near, far), near)


class _Source:
    """The statements of ``act``, as they are added, with the tables and routines that they need."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.tables: dict[str, np.ndarray] = {}
        self.routines = {"clip", "finite", "copy"}
        self.sizes = {"even": 1, "odd": 1}

    def table(self, name: str, values: Any) -> str:
        self.tables[full := "${name}_nn_" + name] = np.asarray(values)
        return full

    def numbered(self, **tables: Any) -> list[str]:
        """Tables for the next statement."""
        return [self.table(f"{name}{len(self.statements)}", values) for name, values in tables.items()]

    def call(self, routine: str, *arguments: object) -> None:
        self.routines.add(routine)
        self.statements.append(f"${{name}}_nn_{routine}({', '.join(map(str, arguments))});")

    def buffer(self, turn: int, size: int) -> str:
        name = ("even", "odd")[turn % 2]
        self.sizes[name] = max(self.sizes[name], size)
        return f"state->{name}"


def _observe(source: _Source, controller: Controller) -> dict[str | None, int]:
    """Put the observation in the window. Gives the place there of each part of the actor's input."""
    places, start = {}, 0
    for key, space in controller.observed.items():
        size, place = math.prod(space.shape), start * controller.length
        source.call("copy", newest := source.buffer(1, size), f"observation + {start}", size)
        for scale in (scale for scale in controller.scales if scale.key == key):
            tables = source.numbered(mean=scale.mean, remainder=scale.remainder, deviation=scale.deviation)
            source.call("scale", newest, size, *tables, number(min(scale.limit, LARGEST)))
        source.call("push", f"state->window + {place}", controller.length, newest, size, "state->started")
        places[controller.actor_key(key)], start = place, start + size
    return {ACTIONS_KEY: start * controller.length} | places


def _extract(source: _Source, controller: Controller, places: dict[str | None, int]) -> int:
    """Make the features from the window. Gives their number."""
    inputs, normalizer, width = space_parts(controller.policy.actor.observation_space), controller.actor_normalizer(), 0
    for key in _feature_keys(controller):
        space, place = inputs[key], places[key]
        if not is_vector(space):
            for index, codes in enumerate([space.n] if isinstance(space, spaces.Discrete) else space.nvec):
                source.call("one_hot", f"state->even + {width}", codes, f"state->window[{place + index}]")
                width += int(codes)
            continue
        size = math.prod(space.shape)
        arguments = f"state->even + {width}", f"state->window + {place}", size
        if normalizer is None:
            source.call("copy", *arguments)
        else:
            rows = normalizer.slices[key]
            tables = source.numbered(mean=normalizer.mean[rows], scale=normalizer.scale[rows])
            source.call("normalize", *arguments, *tables, number(LIMIT))
        width += size
    return width


def _decide(source: _Source, controller: Controller, width: int) -> None:
    """Run the actor's layers on the features, and keep the result as the last action."""
    turn, values = 0, source.buffer(0, width)
    for layer in _layers(controller.policy.actor.mu):
        if isinstance(layer, nn.Linear):
            turn, bias = turn + 1, np.zeros(layer.out_features) if layer.bias is None else layer.bias
            outputs, tables = source.buffer(turn, layer.out_features), source.numbered(weight=layer.weight, bias=bias)
            source.call("linear", outputs, layer.out_features, values, width, *tables)
            values, width = outputs, layer.out_features
        else:
            formula = FORMULAS[type(layer)](layer)
            source.statements.append(c_text.ACTIVATION.format(size=width, values=values, formula=formula))
    source.statements.append(f"is_sound = ${{name}}_nn_finite({values}, {width});")
    source.statements.append(f"if (is_sound) ${{name}}_nn_copy(state->last, {values}, {width});")


def _layout(controller: Controller) -> Iterator[str]:
    start = 0
    for key, space in controller.observed.items():
        first, start = start, start + math.prod(space.shape)
        shape = f", flattened from {space.shape} in row-major order" if len(space.shape) > 1 else ""
        yield f"observation[{first}] to [{start - 1}]: {'the observation' if key is None else quoted(key)}{shape}"


def header(controller: Controller, file_name: str) -> File:
    """A compiler is not at hand, so what can be run is the controller that the header was read from."""
    _feature_keys(controller)
    _require_known_code(controller)
    source, n_actions, length = _Source(), controller.low.numel(), controller.length
    n_observed = sum(math.prod(space.shape) for space in controller.observed.values())
    _decide(source, controller, _extract(source, controller, _observe(source, controller)))
    if length > 1:
        source.call("push", f"state->window + {length * n_observed}", length - 1, "state->last", n_actions, 1)
    low, high = controller.low.numpy(), controller.high.numpy()
    if max(abs(low).max(), abs(high).max()) > LARGEST:
        raise _refusal("the bounds of its actions are too wide for a float")
    extent = {"low": _inward(low, high), "high": _inward(high, low), "centre": controller.centre}
    for name, values in (extent | {"radius": controller.radius}).items():
        source.table(name, values)

    name, layout = c_text.identifier(Path(file_name).stem), list(_layout(controller))
    code = {
        "tables": "".join(c_text.table(*pair) for pair in source.tables.items()),
        "routines": "\n".join(text for routine, text in c_text.ROUTINES.items() if routine in source.routines),
        "body": textwrap.indent("\n".join(source.statements), " " * 8),
    }
    code = {part: Template(text).substitute(name=name) for part, text in code.items()}
    text = Template(c_text.FRAME).substitute(
        code | {f"n_{buffer}": size for buffer, size in source.sizes.items()},
        file=quoted(file_name),
        layout="\n".join(f" *     {line}" for line in layout),
        name=name,
        NAME=name.upper(),
        # Two policies whose names are spelt alike then clash, where the second would be skipped in silence.
        digest=f"{zlib.crc32(''.join(code.values()).encode()):08X}",
        n_observed=n_observed,
        n_actions=n_actions,
        length=length,
        n_window=length * n_observed + (length - 1) * n_actions,
    )
    call = f"Call {name}_reset(&state), then {name}_act(&state, observation, action), on a {name}_state."
    return File(text.encode("ascii"), as_function(controller), [call, *layout])
