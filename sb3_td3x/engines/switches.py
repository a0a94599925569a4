"""The global switches of torch and numba: those that engines set aside, and those that only autograd can honour."""

import os
import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import has_torch_function_unary

_UNCHANGED = nullcontext()
# Torch has no public names for these.
_in_func_transform = torch._C._are_functorch_transforms_active
_is_batched = torch._C._functorch.is_legacy_batchedtensor
_read_precision = torch._C._get_fp32_precision_getter


def _is_jit_off() -> bool:
    config: Any = sys.modules.get("numba.core.config")  # Importing numba is slow, and may never be needed.
    if hasattr(config, "DISABLE_JIT"):
        return bool(config.DISABLE_JIT)
    setting = os.environ.get("NUMBA_DISABLE_JIT", "0").strip()
    return setting.isdigit() and int(setting) != 0


def objection() -> str | None:
    """Why the kernels must not run at present, if there is a reason."""
    if torch.is_anomaly_enabled():
        return "torch's anomaly detection is on"
    if (precision := _read_precision("mkldnn", "matmul")) not in ("none", "ieee"):
        return f"torch's float32 matmul precision is lowered to {precision}"
    return "numba's JIT is disabled" if _is_jit_off() else None


def is_transformed(*tensors: Tensor) -> bool:
    """Whether operations on these tensors mean more than they say: in ``vmap``, forward-mode AD or autocast."""
    if _in_func_transform() or torch.is_autocast_enabled("cpu"):
        return True
    return any(type(one) is not Tensor or _is_batched(one) or unpack_dual(one).tangent is not None for one in tensors)


def plain_torch(device: torch.device, *, gradients: bool) -> AbstractContextManager[object]:
    """A context without the caller's autocast and default device, and with ``gradients`` even under ``no_grad``."""
    casts = device.type != "meta" and torch.is_autocast_enabled(device.type)
    has_modes = has_torch_function_unary(None)  # A default device is such a mode.
    lacks_gradients = gradients and (torch.is_inference_mode_enabled() or not torch.is_grad_enabled())
    if not (casts or has_modes or lacks_gradients):
        return _UNCHANGED
    stack = ExitStack()
    if lacks_gradients:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
    if casts:
        stack.enter_context(torch.autocast(device.type, enabled=False))
    if has_modes:
        stack.enter_context(torch.device("cpu"))
    return stack
