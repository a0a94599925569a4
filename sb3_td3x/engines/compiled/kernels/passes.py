"""Passes over a table of equally shaped networks, cut into shares that threads can take.

A share is whole networks where they divide evenly, and otherwise a part of the batch's rows (to evaluate and to push
gradients back) or of each layer's units (to change weights). No sum is ever split between shares.
"""

import math
from typing import Any

import numpy as np

from sb3_td3x.engines.compiled.kernels import elementwise, layer_norm
from sb3_td3x.engines.compiled.kernels.memory import FLOAT, Matrix, floats, helper, kernel, pasted, transposed, window
from sb3_td3x.engines.compiled.kernels.product import HEIGHT, NO_FLOOR, multiply
from sb3_td3x.engines.compiled.kernels.records import ELU, LAYER, LINEAR, RELU, TANH, Pass, layer_at, row_stride

LAYER_BYTES = LAYER.itemsize
FEW_ROWS = 4  # Up to here, copying the weights into tiles costs more than it saves.
UNIT_GROUP = 16  # Units are dealt in whole cache lines.


@helper
def _layer(task: Any, network: int, index: int) -> Any:
    return layer_at(task.layers + (network * task.depth + index) * LAYER_BYTES)


@helper
def _rows(address: int, columns: int, begin: int, end: int) -> Matrix:
    """Rows ``begin`` to ``end`` of a padded matrix."""
    stride = row_stride(columns)
    return Matrix(address + begin * stride, end - begin, columns, stride, FLOAT)


@helper
def _contiguous(address: int, layer: Any) -> Matrix:
    """A matrix laid out as torch lays out the layer's weight."""
    return Matrix(address, layer.n_out, layer.n_in, layer.n_in * FLOAT, FLOAT)


@helper
def _norm_records(layer: Any, begin: int, end: int) -> tuple[Matrix, Matrix]:
    return _rows(layer.standardized, layer.n_out, begin, end), _rows(layer.gains, 1, begin, end)


@pasted
def _forward(task: Any, network: int, begin: int, end: int, target: bool) -> None:
    """``outputs = activation(inputs @ weight.T + bias)``, layer after layer. A LayerNorm precedes the activation."""
    for index in range(task.depth):
        layer = _layer(task, network, index)
        inputs, outputs = _rows(layer.inputs, layer.n_in, begin, end), _rows(layer.outputs, layer.n_out, begin, end)
        weight = _contiguous(layer.weight.target if target else layer.weight.value, layer)
        bias = layer.bias.target if target else layer.bias.value
        relu_floor = np.float32(0) if layer.activation == RELU else NO_FLOOR
        floor = NO_FLOOR if layer.standardized else relu_floor
        if task.rows <= FEW_ROWS or layer.n_out == 1:
            elementwise.multiply_in_place(outputs, inputs, weight, bias, floor)
        else:
            multiply(outputs, inputs, transposed(weight), bias, floor, layer.sparse_inputs != 0)
        if layer.standardized:
            standardized, gains = _norm_records(layer, begin, end)
            layer_norm.standardize(outputs, standardized, gains, np.float32(layer.epsilon), relu_floor)
        if layer.sums:
            elementwise.copy_rows(_rows(layer.sums, layer.n_out, begin, end), outputs)
        if layer.activation in (TANH, ELU):
            elementwise.apply_curve(outputs, layer.activation)


@pasted
def _backward(task: Any, network: int, begin: int, end: int, to_actions: bool) -> None:
    """``output_gradient *= slope`` and ``input_gradient = output_gradient @ weight``, from the last layer down."""
    for index in range(task.depth - 1, -1, -1):
        layer = _layer(task, network, index)
        gradient = _rows(layer.output_gradient, layer.n_out, begin, end)
        if layer.activation != LINEAR:
            elementwise.apply_slope(gradient, _rows(layer.outputs, layer.n_out, begin, end), layer.activation)
        if layer.sum_gradient:
            elementwise.add_rows(gradient, _rows(layer.sum_gradient, layer.n_out, begin, end))
        if layer.standardized:
            standardized, gains = _norm_records(layer, begin, end)
            layer_norm.carry_back(gradient, standardized, gains)
        if index > 0 or to_actions:
            columns = layer.n_in if index > 0 else task.n_actions
            weight = window(_contiguous(layer.weight.value, layer), 0, layer.n_in - columns, layer.n_out, columns)
            out = _rows(layer.input_gradient, columns, begin, end)
            multiply(out, gradient, weight, np.int64(0), NO_FLOOR, layer.sparse_gradient != 0)


@pasted
def _step(task: Any, layer: Any, begin: int, end: int) -> None:
    """For a range of units: ``weight.grad = output_gradient.T @ inputs``, the bias's gradient, and Adam's step."""
    gradient = window(_rows(layer.output_gradient, layer.n_out, 0, task.rows), 0, begin, task.rows, end - begin)
    inputs = _rows(layer.inputs, layer.n_in, 0, task.rows)
    result = window(_contiguous(layer.weight.gradient, layer), begin, 0, end - begin, layer.n_in)
    out = _rows(layer.padded_gradient, layer.n_in, begin, end) if layer.padded_gradient else result
    multiply(out, transposed(gradient), inputs, np.int64(0), NO_FLOOR, layer.sparse_gradient != 0)
    if layer.padded_gradient:
        elementwise.copy_rows(result, out)
    elementwise.adam(layer.weight, begin * layer.n_in, end * layer.n_in, task)
    elementwise.sum_rows(layer.bias.gradient + begin * FLOAT, gradient)
    elementwise.adam(layer.bias, begin, end, task)


@helper
def normalize_inputs(task: Any) -> None:
    layer = _layer(task, 0, 0)
    features = window(_rows(layer.inputs, layer.n_in, 0, task.rows), 0, 0, task.rows, layer.n_in - task.n_actions)
    elementwise.normalize(features, task.shift, task.scale, np.float32(task.limit))


@helper
def count_step(task: Any) -> None:
    """Advance Adam's step counters. This precedes the shares of a STEP, which all read them."""
    for network in range(task.networks):
        for index in range(task.depth):
            layer = _layer(task, network, index)
            floats(layer.weight.step)[0] += 1
            floats(layer.bias.step)[0] += 1


@kernel
def run_share(kind: int, task: Any, share: int, shares: int) -> None:
    """Do one of the ``shares`` shares of a pass."""
    parts = shares // math.gcd(shares, task.networks)
    jobs = task.networks * parts // shares
    for job in range(share * jobs, (share + 1) * jobs):
        network, part = divmod(job, parts)
        if kind < Pass.STEP:
            last = task.rows * (part + 1) // parts
            for begin in range(task.rows * part // parts, last, HEIGHT):
                if kind < Pass.BACKWARD:
                    _forward(task, network, begin, min(begin + HEIGHT, last), kind == Pass.FORWARD_TARGET)
                else:
                    _backward(task, network, begin, min(begin + HEIGHT, last), kind == Pass.BACKWARD_TO_ACTIONS)
            continue
        for index in range(task.depth):
            layer = _layer(task, network, index)
            groups = -(-layer.n_out // UNIT_GROUP)
            begin = groups * part // parts * UNIT_GROUP
            end = min(groups * (part + 1) // parts * UNIT_GROUP, layer.n_out)
            if begin < end and kind == Pass.STEP:
                _step(task, layer, begin, end)
            elif begin < end:
                elementwise.polyak(layer.weight, begin * layer.n_in, end * layer.n_in, task.tau)
                elementwise.polyak(layer.bias, begin, end, task.tau)
