"""Passes over one MLP. Each kernel does one of the ``parts`` parts of its pass.

A part is some of the batch's rows (to evaluate and to push gradients back), or some of each layer's units (to change
weights). No sum is ever split between parts.
"""

from typing import Any

import numpy as np

from sb3_td3x.engines.compiled.kernels import elementwise, layer_norm
from sb3_td3x.engines.compiled.kernels.memory import FLOAT, Matrix, helper, pasted, portion, transposed, unpack, window
from sb3_td3x.engines.compiled.kernels.product import HEIGHT, NO_FLOOR, ONTO_OUT, multiply
from sb3_td3x.engines.compiled.kernels.records import (
    ELU,
    LAYER,
    LINEAR,
    MATRICES,
    RELU,
    TANH,
    layer_at,
    matrices_at,
    parameter_at,
    row_stride,
)

LAYER_BYTES, MATRICES_BYTES = LAYER.itemsize, MATRICES.itemsize
FEW_ROWS = 4  # Up to here, copying the weights into tiles costs more than it saves.
UNIT_GROUP = 16  # Units are dealt in whole cache lines.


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
def _norm_records(layer: Any, values: Any, begin: int, end: int) -> tuple[Matrix, Matrix]:
    return _rows(values.standardized, layer.n_out, begin, end), _rows(values.gains, 1, begin, end)


@helper
def _address(parameter: int, of_target: int) -> int:
    return parameter_at(parameter).target if of_target else parameter_at(parameter).value


@pasted
def forward(arguments: int, part: int, parts: int) -> None:
    """``outputs = activation(inputs @ weight.T + bias)``, layer after layer. A LayerNorm precedes the activation."""
    layers, depth, rows, activations, of_target = unpack(arguments, 5)
    first, last = portion(rows, 1, part, parts)
    for begin in range(first, last, HEIGHT):
        end = min(begin + HEIGHT, last)
        for index in range(depth):
            layer, values = layer_at(layers + index * LAYER_BYTES), matrices_at(activations + index * MATRICES_BYTES)
            inputs, outputs = (
                _rows(values.inputs, layer.n_in, begin, end),
                _rows(values.outputs, layer.n_out, begin, end),
            )
            weight, bias = _contiguous(_address(layer.weight, of_target), layer), _address(layer.bias, of_target)
            relu_floor = np.float32(0) if layer.activation == RELU else NO_FLOOR
            floor = NO_FLOOR if values.standardized else relu_floor
            if rows <= FEW_ROWS or layer.n_out == 1:
                elementwise.multiply_in_place(outputs, inputs, weight, bias, floor)
            else:
                multiply(outputs, inputs, transposed(weight), bias, floor, layer.sparse_inputs != 0)
            if values.standardized:
                standardized, gains = _norm_records(layer, values, begin, end)
                layer_norm.standardize(outputs, standardized, gains, np.float32(layer.epsilon), relu_floor)
            if layer.activation in (TANH, ELU):
                elementwise.apply_curve(outputs, layer.activation)


@pasted
def backward(arguments: int, part: int, parts: int) -> None:
    """``gradient *= slope`` and ``gradient below = gradient @ weight``, from the last layer down.

    Of the network's inputs, only the last ``wanted`` get a gradient.
    """
    layers, depth, rows, activations, gradients, wanted, of_target = unpack(arguments, 7)
    first, last = portion(rows, 1, part, parts)
    for begin in range(first, last, HEIGHT):
        end = min(begin + HEIGHT, last)
        for index in range(depth - 1, -1, -1):
            layer, values = layer_at(layers + index * LAYER_BYTES), matrices_at(activations + index * MATRICES_BYTES)
            slopes = matrices_at(gradients + index * MATRICES_BYTES)
            gradient = _rows(slopes.outputs, layer.n_out, begin, end)
            if layer.activation != LINEAR:
                elementwise.apply_slope(gradient, _rows(values.outputs, layer.n_out, begin, end), layer.activation)
            if values.standardized:
                standardized, gains = _norm_records(layer, values, begin, end)
                layer_norm.carry_back(gradient, standardized, gains)
            columns = layer.n_in if index else wanted
            if columns:
                weight = _contiguous(_address(layer.weight, of_target), layer)
                weight = window(weight, 0, layer.n_in - columns, layer.n_out, columns)
                out = _rows(slopes.inputs, columns, begin, end)
                multiply(out, gradient, weight, np.int64(0), NO_FLOOR, layer.sparse_gradient != 0)


@pasted
def step(arguments: int, part: int, parts: int) -> None:
    """``weight.grad = gradient.T @ inputs`` and the bias's gradient, or ``+=`` if ``adds``. Adam if ``is_last``."""
    layers, depth, rows, activations, gradients, adds, is_last = unpack(arguments, 7)
    for index in range(depth):
        layer = layer_at(layers + index * LAYER_BYTES)
        weight, bias = parameter_at(layer.weight), parameter_at(layer.bias)
        begin, end = portion(layer.n_out, UNIT_GROUP, part, parts)
        if begin == end:
            continue
        gradient = _rows(matrices_at(gradients + index * MATRICES_BYTES).outputs, layer.n_out, 0, rows)
        gradient = window(gradient, 0, begin, rows, end - begin)
        inputs = _rows(matrices_at(activations + index * MATRICES_BYTES).inputs, layer.n_in, 0, rows)
        result = window(_contiguous(weight.gradient, layer), begin, 0, end - begin, layer.n_in)
        out = _rows(layer.detour, layer.n_in, begin, end) if layer.detour else result
        if layer.detour and adds:
            elementwise.copy_rows(out, result)
        multiply(out, transposed(gradient), inputs, ONTO_OUT if adds else 0, NO_FLOOR, layer.sparse_gradient != 0)
        if layer.detour:
            elementwise.copy_rows(result, out)
        elementwise.sum_rows(bias.gradient + begin * FLOAT, gradient, adds)
        if is_last:
            elementwise.adam(weight, begin * layer.n_in, end * layer.n_in)
            elementwise.adam(bias, begin, end)


@pasted
def move_layers(arguments: int, part: int, parts: int) -> None:
    """Polyak averaging, with each part on the units that it has in ``step``, which are still in its core's cache."""
    layers, depth, tau = unpack(arguments, 3)
    for index in range(depth):
        layer = layer_at(layers + index * LAYER_BYTES)
        begin, end = portion(layer.n_out, UNIT_GROUP, part, parts)
        elementwise.polyak(parameter_at(layer.weight), begin * layer.n_in, end * layer.n_in, tau)
        elementwise.polyak(parameter_at(layer.bias), begin, end, tau)
