"""The file formats. Each turns a module into a file's contents, and opens them again as a function on NumPy arrays."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from sb3_td3x import extras
from sb3_td3x.observations.parts import each, parts

type Function = Callable[[Any], np.ndarray]


def _any_batch(example: Any) -> tuple[Any]:
    batch = torch.export.Dim("batch")
    return (each(lambda _: {0: batch}, example),)


def _trace(module: nn.Module, example: Any) -> torch.export.ExportedProgram:
    program = torch.export.export(module, (example,), dynamic_shapes=_any_batch(example))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It would carry this machine's paths into the file.
    return program


def pt2(module: nn.Module, example: Any) -> tuple[bytes, Function]:
    file = io.BytesIO()
    torch.export.save(_trace(module, example), file)
    opened = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda observations: opened(each(torch.from_numpy, observations)).numpy()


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


def onnx(module: nn.Module, example: Any) -> tuple[bytes, Function]:
    reference, _, passes = (
        extras.require(name, "onnx") for name in ("onnx.reference", "onnxscript", "onnx_ir.passes.common")
    )
    inputs, output = ["observation" if key is None else str(key) for key in parts(example)], "action"
    while output in inputs:
        output = f"next_{output}"
    options: dict[str, Any] = {"input_names": inputs, "output_names": [output], "dynamic_shapes": _any_batch(example)}
    with _quiet_exporter():
        program: Any = torch.onnx.export(_trace(module, example), dynamo=True, verbose=False, **options)
    graph = passes.NameFixPass()(program.model).model.graph  # A key such as "linear" is also a name inside the graph.
    for item in (graph, *graph.all_nodes()):
        item.metadata_props.clear()  # Notes for debugging the exporter, with more of those paths.
    contents = program.model_proto.SerializeToString()
    session = reference.ReferenceEvaluator(contents)
    return contents, lambda batch: session.run(None, dict(zip(inputs, parts(batch).values(), strict=True)))[0]


FORMATS = {".onnx": onnx, ".pt2": pt2}
