"""Restates an ONNX model in the oldest opset that can express it, since a runtime refuses any newer than itself.

Torch writes nothing below opset 18, and ONNX's own converter cannot take ``Split``, ``Slice`` or ``Clip`` far down.
"""

from contextlib import suppress
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

EXPORTED = 18
OLDEST = 9  # It came with IR version 4, the first in which weights need not be listed as inputs.
OLDEST_IN_FLOAT64 = 13  # Older opsets allow that type too, but ONNX Runtime lacks some of their kernels for it.

# Since OLDEST, these have gained only types, negative axes, and what the two tables below undo.
STEADY = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Max", "Min", "Greater", "Less", "Equal", "Where", "Cast"),
    *("Gemm", "MatMul", "Conv", "Clip", "Relu", "LeakyRelu", "Elu", "Selu", "Tanh", "Sigmoid", "Softplus", "Erf"),
    *("Identity", "Reshape", "Transpose", "Concat", "Slice", "Split", "Unsqueeze", "Expand", "Shape"),
}
# The opset in which attributes became inputs, and their names in order.
ONCE_ATTRIBUTES = {
    "Clip": (11, ("min", "max")),
    "Slice": (10, ("starts", "ends", "axes", "steps")),
    "Split": (13, ("split",)),
    "Unsqueeze": (13, ("axes",)),
}
# Attributes that may be left out, and the test of that. Any other that is too new fails the checker.
REDUNDANT = {
    ("Reshape", "allowzero"): lambda node, _: _constant(node.inputs[1]).all(),
    ("Shape", "start"): lambda _, value: value == 0,
    ("Slice", "steps"): lambda _, value: set(value) == {1},
    ("Split", "num_outputs"): lambda node, _: len({str(output.shape) for output in node.outputs}) == 1,
}


class _TooOldError(Exception):
    pass


def _constant(value: Any) -> Any:
    if (tensor := ir.convenience.get_const_tensor(value)) is None:
        raise _TooOldError
    return tensor.numpy()


def _from_the_front(node: Any, axis: int) -> int:
    if axis >= 0:
        return axis
    if node.outputs[0].shape is None:
        raise _TooOldError
    return axis + len(node.outputs[0].shape)


def _restate(node: Any, opset: int) -> None:
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    since, names = ONCE_ATTRIBUTES.get(node.op_type, (0, ()))
    if opset < since:
        given = zip(names, node.inputs[1:], strict=False)
        attributes |= {name: _constant(value).tolist() for name, value in given if value is not None}
        node.resize_inputs(1)
    if "axis" in attributes:
        attributes["axis"] = _from_the_front(node, attributes["axis"])
    if "axes" in attributes:
        attributes["axes"] = [_from_the_front(node, axis) for axis in attributes["axes"]]
    node.attributes.clear()
    for name, value in attributes.items():
        if (node.op_type, name) not in REDUNDANT or not REDUNDANT[node.op_type, name](node, value):
            node.attributes.add(ir.convenience.convert_attribute(name, value))


def _least_opset(node: Any) -> int:
    if node.op_type not in STEADY:
        return onnx.defs.get_schema(node.op_type, EXPORTED).since_version
    is_double = any(value is not None and value.dtype == ir.DataType.DOUBLE for value in node.inputs)
    return OLDEST_IN_FLOAT64 if is_double else OLDEST


def _in_opset(exported: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    model = ir.from_proto(exported)
    for node in model.graph.all_nodes():
        if node.op_type in STEADY and onnx.defs.get_schema(node.op_type, EXPORTED).since_version > opset:
            _restate(node, opset)
    result = ir.to_proto(RemoveUnusedNodesPass()(model).model)
    result.opset_import[0].version = opset
    result.ir_version = onnx.helper.find_min_ir_version_for(result.opset_import)
    onnx.checker.check_model(result, full_check=True)
    return result


def oldest(exported: onnx.ModelProto) -> onnx.ModelProto:
    """:param exported: a model of the opset ``EXPORTED``"""
    if len(exported.opset_import) > 1 or exported.functions:  # It has operators that are not ONNX's own.
        return exported
    least = max([OLDEST, *map(_least_opset, ir.from_proto(exported).graph.all_nodes())])
    for opset in range(least, EXPORTED + 1):
        with suppress(_TooOldError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            return _in_opset(exported, opset)
    return exported
