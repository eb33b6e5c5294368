"""How a call is being run: whether values may be read, and in what precision matrices are multiplied."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def can_peek(tensor: Tensor) -> bool:
    """Whether reading a value costs nothing: no device to wait for, and no tracer watching."""
    return tensor.is_cpu and not is_traced() and type(tensor) is Tensor


def least(tensor: Tensor) -> float:
    return (tensor.data.min() if tensor.dim() else tensor).item() if tensor.numel() else math.inf


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def without_autocast(function: Callable[..., Tensor], first: Any, *rest: Any) -> Tensor:
    """Call a matrix product in full precision."""
    device = "cpu" if rest[0].is_cpu else rest[0].device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return function(first, *rest)
    return function(first, *rest)
