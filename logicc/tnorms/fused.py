"""Operations whose backward pass in torch is slow on large CPU tensors, each with a shorter one.

torch's own make Boolean masks, which cost five times what a product of floats does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from logicc.tnorms.execution import can_peek, least

Dims = tuple[int, ...]
_LARGE = 2**13  # entries, from which the passes saved outweigh a node written in Python


class _Fused(torch.autograd.Function):
    """`pull` gives the inputs' gradients, by operations that can be differentiated in turn."""

    @staticmethod
    def forward(context: Any, function: Callable[..., Tensor], pull: Callable[..., Any], *inputs: Tensor) -> Tensor:
        context.pull = pull
        context.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(context: Any, arriving: Tensor) -> tuple[Any, ...]:
        return None, None, *context.pull(arriving, *context.saved_tensors)


def is_large(first: Tensor, second: Tensor, times: int = 1) -> bool:
    """Whether the two broadcast to many entries, and may be handled in ways that no tracer could follow."""
    if torch.compiler.is_compiling():  # even a look at a size would fix it in the graph
        return False
    size = first.numel()
    if first is not second and first.shape != second.shape:
        size = math.prod(map(max, zip_longest(first.shape[::-1], second.shape[::-1], fillvalue=1)))
    return type(size) is int and size >= times * _LARGE and can_peek(first) and type(second) is Tensor


def _run(function: Callable[..., Tensor], pull: Callable[..., Any], *inputs: Tensor, times: int = 1) -> Tensor:
    first, last = inputs[0], inputs[-1]
    pays = (first.requires_grad or last.requires_grad) and is_large(first, last, times)
    if pays and all(unpack_dual(part).tangent is None for part in inputs):
        return _Fused.apply(function, pull, *inputs)
    return function(*inputs)


def _either(a: Tensor, b: Tensor) -> Tensor:
    return torch.lerp(a, a.new_ones(()), b) if a.dtype == b.dtype else a + (1 - a) * b


def _pull_either(arriving: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor | None, Tensor | None]:
    return (1 - b) * arriving if a.requires_grad else None, (1 - a) * arriving if b.requires_grad else None


def either(a: Tensor, b: Tensor) -> Tensor:
    """a + b - ab."""
    return _run(_either, _pull_either, a, b, times=4)


def _pull_maximum(arriving: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    to_a = (a.detach() - b.detach()).sign_().add_(1).mul_(0.5) * arriving
    return to_a, arriving - to_a


def maximum(a: Tensor, b: Tensor) -> Tensor:
    return _run(torch.maximum, _pull_maximum, a, b)


def minimum(a: Tensor, b: Tensor) -> Tensor:
    return _run(torch.minimum, lambda arriving, a, b: _pull_maximum(arriving, b, a), a, b)


def _extreme(find: Callable[..., Tensor], values: Tensor, dims: Dims) -> Tensor:
    def pull(arriving: Tensor, values: Tensor) -> tuple[Tensor]:
        plain = values.detach()
        winners = torch.eq(plain, find(plain, dims, True), out=torch.empty_like(plain))
        ties = winners.sum(dims, keepdim=True)
        return (winners * (arriving.reshape(ties.shape) / ties),)

    return _run(lambda values: find(values, dims), pull, values)


def amax(values: Tensor, dims: Dims) -> Tensor:
    return _extreme(torch.amax, values, dims)


def amin(values: Tensor, dims: Dims) -> Tensor:
    return _extreme(torch.amin, values, dims)


def product(values: Tensor) -> Tensor:
    """Along the first axis."""
    if values.requires_grad and is_large(values, values) and least(values) > 1e-18:
        return _run(
            lambda values: values.prod(0), lambda arriving, values: (arriving * values.prod(0) / values,), values
        )
    return values.prod(0)


def sum_of_squares(values: Tensor, dims: Dims) -> Tensor:
    def pull(arriving: Tensor, values: Tensor) -> tuple[Tensor]:
        return (values * (2 * arriving).reshape([1 if dim in dims else n for dim, n in enumerate(values.shape)]),)

    return _run(lambda values: values.square().sum(dims), pull, values)


def overwritten(values: Tensor, mask: Tensor, filler: float) -> Tensor:
    """`values` where `mask` holds, and `filler` elsewhere."""
    if values.is_floating_point() and is_large(values, mask, 4) and math.isfinite(values.data.sum().item()):
        kept = mask.view(torch.uint8).to(values.dtype)
        return values * kept + (1 - kept) * filler if filler else values * kept
    return torch.where(mask, values, filler)
