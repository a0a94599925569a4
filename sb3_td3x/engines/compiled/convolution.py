"""Runs the layers of SB3's CNN on the kernels, while its modules, with any hooks, are called as usual."""

import functools
import math
import operator
from typing import Any, override

import numpy as np
import torch
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from torch import Tensor, nn
from torch.autograd.function import Function
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sb3_td3x.engines.compiled.kernels.memory import FLOAT
from sb3_td3x.engines.compiled.kernels.patches import CHUNK, GROUP, LONG, SHORT
from sb3_td3x.engines.compiled.kernels.records import CONVOLUTION, Op, row_stride
from sb3_td3x.engines.compiled.kernels.team import MOST_THREADS
from sb3_td3x.engines.compiled.program import Instruction, Program
from sb3_td3x.engines.ownership import CHANGED, no_sharing, require_memory
from sb3_td3x.engines.switches import is_transformed
from sb3_td3x.observations.normalizer import NormalizedExtractor

type Sizes = tuple[int, ...]

MOST_PLANS = 32


def is_stock_cnn(extractor: nn.Module) -> bool:
    """The kernels leave the channels last in memory, which other code, such as ``view``, may not expect."""
    if type(extractor) is NormalizedExtractor:
        return is_stock_cnn(extractor.extractor)
    kinds = {type(module) for module in extractor.modules()}
    return NatureCNN in kinds and all(
        kind in (NatureCNN, CombinedExtractor) or kind.__module__.startswith("torch.nn.") for kind in kinds
    )


class KernelLayers(TorchFunctionMode):
    """Takes over the calls of ``conv2d`` and ``linear`` that the kernels can serve. It is for one thread at a time."""

    def __init__(self) -> None:
        super().__init__()
        self._plan = functools.lru_cache(MOST_PLANS)(_plan)

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_convolution = func is functional.conv2d and args[4:] == ((0, 0), (1, 1), 1)
        if (is_convolution or (func is functional.linear and len(args) == 3)) and all(map(_is_plain, args[:3])):
            (images, weight, bias), stride = args[:3], args[3] if is_convolution else ()
            plan = self._plan(images.shape, weight.shape, bias.shape, stride, images.is_contiguous())
            if plan is not None and not is_transformed(images):
                return _Layer.apply(images, weight, bias, plan)
        return func(*args, **(kwargs or {}))


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == torch.float32 and tensor.is_cpu


def _plan(images: Sizes, weight: Sizes, bias: Sizes, stride: Sizes, is_contiguous: bool) -> Plan | None:
    """A linear layer is a convolution with no axes to slide along, and so no ``stride``."""
    if not (len(images) == len(weight) == 2 + len(stride) and min(*images, *weight, *stride) > 0):
        return None
    if bias != weight[:1] or images[1] != weight[1] or any(map(operator.lt, images, (0, *weight[1:]), strict=True)):
        return None
    channels_last = bool(stride) and not (is_contiguous and weight[-1] % SHORT == 0)
    run = weight[-1] * (weight[1] if channels_last else 1)  # The values of a patch that lie together.
    if weight[0] % GROUP or math.prod(weight[1:]) % GROUP or run % SHORT:
        return None
    return Plan(images, weight, stride, channels_last, SHORT if run % LONG else LONG)


class Plan:
    """The programs for one layer on one shape of images."""

    def __init__(self, images: Sizes, weight: Sizes, stride: Sizes, channels_last: bool, piece: int) -> None:
        self.image_shape, self.weight_shape, self.stride, n_in = images, weight, stride, math.prod(weight[1:])
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.output_layout = torch.channels_last if stride else torch.contiguous_format
        sizes = [(size - least) // step + 1 for size, least, step in zip(images[2:], weight[2:], stride, strict=True)]
        self.output_shape = (images[0], weight[0], *sizes)
        steps = FLOAT * np.array(torch.empty(images, device="meta", memory_format=self.layout).stride())
        self._offsets = np.sort(np.tensordot(steps[1:], np.indices(weight[1:]), 1), axis=None)[::piece].copy()
        corners = (steps[0], *(steps[2:] * stride if stride else (0, 0)))
        has_zeros = channels_last or not stride  # The values have then come through a ReLU.
        fields = (images[0], *(sizes or (1, 1)), n_in, weight[0], *corners, self._offsets.ctypes.data, piece, has_zeros)
        self._record = np.array([(0,) * 5 + fields], CONVOLUTION)
        self._addresses, self._scratch = (
            self._record.view(np.int64)[:5],
            MOST_THREADS * CHUNK * row_stride(n_in) // FLOAT,
        )
        arguments, work = (self._record.ctypes.data,), math.prod(self.output_shape) * n_in
        self._programs = {
            op: Program([Instruction(op, arguments, work)]) for op in (Op.CONVOLVE, Op.SPREAD, Op.CORRELATE)
        }

    def run(self, op: Op, images: Tensor, weight: Tensor, bias: Tensor, outputs: Tensor) -> None:
        """The first two tensors have the ``layout``. No other thread may be able to change any of them."""
        scratch = outputs.new_empty(self._scratch)
        with no_sharing:
            self._addresses[:] = [*map(Tensor.data_ptr, (images, weight, bias, outputs, scratch))]
            self._programs[op].run(beside_torch=True)

    def arranged(self, tensor: Tensor, shape: Sizes) -> Tensor:
        """The same values in the ``layout``, in a tensor that no other thread can change."""
        require_memory(tensor := tensor.detach())
        if tensor.shape != shape or not _is_plain(tensor):
            raise RuntimeError(CHANGED)
        return tensor.contiguous(memory_format=self.layout) if len(shape) > 1 else tensor.contiguous()


class _Layer(Function):
    @staticmethod
    @override
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor, plan: Plan) -> Tensor:
        ctx.save_for_backward(images, weight)
        ctx.plan, ctx.units = plan, plan.arranged(weight, plan.weight_shape)
        outputs = torch.empty(plan.output_shape, dtype=torch.float32, device="cpu", memory_format=plan.output_layout)
        pixels, bias = plan.arranged(images, plan.image_shape), plan.arranged(bias, plan.weight_shape[:1])
        plan.run(Op.CONVOLVE, pixels, ctx.units, bias, outputs)
        return outputs

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (images, weight), (gradient,), plan, wanted = ctx.saved_tensors, gradients, ctx.plan, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled() or is_transformed(gradient):  # Torch's own can be differentiated again.
            if not plan.stride:
                return gradient @ weight, gradient.T @ images, gradient.sum(0), None
            settings = (weight.shape[:1], plan.stride, (0, 0), (1, 1), False, (0, 0), 1, wanted)
            return *torch.ops.aten.convolution_backward(gradient, images, weight, *settings), None
        pixels, gradient = (
            plan.arranged(images, plan.image_shape),
            gradient.contiguous(memory_format=plan.output_layout),
        )
        of_images, of_weight, of_bias = None, torch.empty_like(ctx.units), gradient.new_empty(plan.weight_shape[0])
        plan.run(Op.CORRELATE, pixels, of_weight, of_bias, gradient)
        if wanted[0]:
            plan.run(Op.SPREAD, of_images := torch.zeros_like(pixels), ctx.units, of_bias, gradient)
        return of_images, of_weight, of_bias, None
