"""The formats that hold a traced module: ONNX, and ``torch.export``'s own."""

import io
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from sb3_td3x import extras
from sb3_td3x.observations.parts import each, parts

type Inputs = tuple[Any, ...]  # A batch of observations, and with a history their states.
type Function = Callable[[Inputs], Sequence[np.ndarray]]


class File(NamedTuple):
    contents: bytes
    run: Function  # Gives the actions, and with a history the next states.
    interface: list[str]  # What to pass it, in words.


def as_function(module: nn.Module) -> Function:
    def run(inputs: Inputs) -> list[np.ndarray]:
        outputs = module(*(each(torch.from_numpy, one) for one in inputs))
        return [one.numpy() for one in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run


def _arrays(inputs: Inputs) -> list[Any]:
    return [array for one in inputs for array in parts(one).values()]


def _unused(name: str, taken: Collection[str], prefix: str) -> str:
    while name in taken:
        name = prefix + name
    return name


def _input_names(example: Inputs) -> list[str]:
    names = ["observation" if key is None else str(key) for key in parts(example[0])]
    return names + [_unused("state", names, "policy_") for _ in example[1:]]


def _interface(example: Inputs) -> list[str]:
    return [
        f"Input {name}: float32, {' x '.join(map(str, ('batch', *array.shape[1:])))}"
        for name, array in zip(_input_names(example), _arrays(example), strict=True)
    ]


def _any_batch(example: Inputs) -> Inputs:
    batch = torch.export.Dim("batch")
    return tuple(each(lambda _: {0: batch}, one) for one in example)


def _trace(module: nn.Module, example: Inputs) -> torch.export.ExportedProgram:
    program = torch.export.export(module, example, dynamic_shapes=_any_batch(example))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It would carry this machine's paths into the file.
    return program


def pt2(module: nn.Module, example: Inputs) -> File:
    file = io.BytesIO()
    torch.export.save(_trace(module, example), file)
    opened = torch.export.load(io.BytesIO(file.getvalue())).module()
    return File(file.getvalue(), as_function(opened), _interface(example))


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Torch's exporter remarks on torchvision's absence, on its own deprecated class, and on a shared batch axis."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    logger.disabled, was_disabled = True, logger.disabled
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            warnings.filterwarnings("ignore", "# The axis name", UserWarning)
            yield
    finally:
        logger.disabled = was_disabled


def onnx(module: nn.Module, example: Inputs) -> File:
    reference, _, passes = (
        extras.require(name, "onnx") for name in ("onnx.reference", "onnxscript", "onnx_ir.passes.common")
    )
    from sb3_td3x.export import opsets

    inputs = _input_names(example)
    outputs = [_unused(name, inputs, "next_") for name in ("action", inputs[-1])[: len(example)]]
    options: dict[str, Any] = {"input_names": inputs, "output_names": outputs, "dynamic_shapes": _any_batch(example)}
    with _quiet_exporter():
        program: Any = torch.onnx.export(
            _trace(module, example), opset_version=opsets.EXPORTED, verbose=False, **options
        )
    graph = passes.NameFixPass()(program.model).model.graph  # A key such as "linear" is also a name inside the graph.
    values = (*graph.inputs, *graph.initializers.values(), *(one for node in graph.all_nodes() for one in node.outputs))
    for item in (graph, *graph.all_nodes(), *values):
        item.metadata_props.clear()  # Notes for debugging the exporter, with more of those paths.
    model = opsets.oldest(program.model_proto)
    session, versions = reference.ReferenceEvaluator(model), (model.opset_import[0].version, model.ir_version)
    return File(
        model.SerializeToString(),
        lambda batch: session.run(None, dict(zip(inputs, _arrays(batch), strict=True))),
        [*_interface(example), "It needs opset {} and IR version {}.".format(*versions)],
    )
