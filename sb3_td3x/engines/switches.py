"""The global switches of torch and numba: those that engines set aside, and those that only autograd can honour."""

import os
import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.overrides import has_torch_function_unary

_UNCHANGED = nullcontext()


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
    if (precision := torch.backends.mkldnn.matmul.fp32_precision) not in ("none", "ieee"):  # type: ignore[attr-defined]
        return f"torch's float32 matmul precision is lowered to {precision}"
    return "numba's JIT is disabled" if _is_jit_off() else None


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
