"""Arithmetic on truth values and their logarithms that stays right at 0 and 1.

Truths keep their *relative* precision, down to `TINY`. Below that, only their logarithms are trusted.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from logicc.tnorms import fused
from logicc.tnorms.execution import can_peek, is_traced, least
from logicc.tnorms.fused import Dims

LOG_ZERO = -1e20  # finite, so that differences and gradients never become NaN
LOG_FLOOR = -100.0  # what a truth of exactly 0 counts as in a loss, as in BCELoss
TINY = 1e-18  # the gradient of b / a divides by its square, which float32 must hold
_LINEAR_BELOW = -40.0  # a disjunction of truths under exp(-40) is their sum, to full precision


def leading(values: Tensor, dims: Dims) -> Tensor:
    """`values` with `dims` merged into a first axis."""
    if dims == (0,):
        return values
    if not dims:
        return values[None]
    return values.movedim(dims, tuple(range(len(dims)))).flatten(0, len(dims) - 1)


def complement(truth: Tensor) -> Tensor:
    return torch.rsub(truth, 1)


def capped(result: Tensor, top: float = 1) -> Tensor:
    """A new sum without what rounding added past a truth of 1, whose complement would have no logarithm."""
    if can_peek(result):
        result.data.clamp_max_(top)
        return result
    return result - (result.detach() - top).relu()


def not_below_zero(values: Tensor) -> Tensor:
    """With a gradient at 0 itself, which `clamp` has only before torch 2.14."""
    return torch.threshold(values, -1e-30, 0)


def at_most_one(values: Tensor) -> Tensor:
    """For values of 0 or more. There is no gradient at 1, where nothing is left to learn."""
    return torch.nn.functional.hardtanh(values)


def safe_log(truth: Tensor) -> Tensor:
    """`LOG_ZERO` at 0. Just above 0 the value is exact, but the gradient 1 / truth is capped, or it would overflow."""
    floor, plain = torch.finfo(truth.dtype).tiny ** 0.8, truth.detach()
    small = plain.log().clamp(min=LOG_ZERO) + (truth - plain) * torch.where(plain > 0, 1 / floor, plain + 1)
    return torch.where(truth > floor, truth.clamp(min=floor).log(), small)


def is_log_zero(log: Tensor) -> Tensor:
    return log < LOG_ZERO / 2


def floored(log: Tensor) -> Tensor:
    return torch.where(is_log_zero(log), LOG_FLOOR, log)


def best_log(truth: Tensor, log: Tensor, floor: float) -> Tensor:
    """Only `truth` has the right gradient at probabilities of 0 and 1; only `log` survives underflow."""
    small = torch.where(is_log_zero(log), floor + truth, log)
    return torch.where(truth > TINY, truth.clamp(min=TINY).log(), small)


def log_complement(log: Tensor) -> Tensor:
    return safe_log(-torch.expm1(log))


def product(values: Tensor, dims: Dims) -> Tensor:
    values = leading(values, dims)
    if values.is_cpu or is_traced():
        return fused.product(values)
    while len(values) > 1:  # the backward pass of prod waits for the device to count zeros
        half = len(values) // 2
        values = torch.cat([values[:half] * values[half : 2 * half], values[2 * half :]])
    return values[0]


def any_of(values: Tensor, dims: Dims) -> Tensor:
    """1 - Π(1 - v). The product has the right gradient at 1, and logarithms the right value near 0."""
    none = product(1 - values, dims)
    if can_peek(none) and none.numel():
        cases = values.numel() / none.numel()
        if least(truth := 1 - none) > cases / (cases + 300):  # rounding each 1 - v then costs under 1e-5 of it
            return truth
    value = torch.log1p(-values.detach()).sum(dims).expm1()
    return (none.detach() - none) - value


def in_logs(disjunction: Callable[[Tensor, Dims], Tensor]) -> Callable[[Tensor, Dims], Tensor]:
    """A disjunction on logarithms: tiny truths are scaled up first, which their sum allows."""

    def over(logs: Tensor, dims: Dims) -> Tensor:
        top = logs.detach().amax(dims, keepdim=True)
        level = top.clamp(min=_LINEAR_BELOW)
        return disjunction((logs - top + level).exp(), dims).log() + (top - level).squeeze(dims)

    return over


def _total_weight(weights: Tensor, shape: Any, dims: Dims) -> Tensor:
    """`weights.expand(shape).sum(dims)`, without adding up the copies."""
    weights = weights[(None,) * (len(shape) - weights.dim())]
    copies = math.prod([shape[dim] for dim in dims if weights.shape[dim] == 1])
    return weights.sum(dims) if copies == 1 else weights.sum(dims) * copies


def mean_of_powers(values: Tensor, dims: Dims, weights: Tensor | None, p: float) -> Tensor:
    """mean(v^p), which is 0 over no cases. The weights may be a mask."""
    if values.numel() == 0:
        return values.sum(dims)
    if weights is None:
        if p == 2 and fused.is_large(values, values):
            return fused.sum_of_squares(values, dims) / math.prod([values.shape[dim] for dim in dims])
        return (values if p == 1 else values**p).mean(dims)
    count = _total_weight(weights, values.shape, dims)
    if weights.dtype != torch.bool:
        return capped((torch.where(weights > 0, values, 0) ** p * weights).sum(dims) / count.clamp(min=TINY))
    values = fused.overwritten(values, weights, 0)
    total = fused.sum_of_squares(values, dims) if p == 2 else (values if p == 1 else values**p).sum(dims)
    return total / count.clamp(min=1)


def power_mean(values: Tensor, dims: Dims, weights: Tensor | None, p: float) -> Tensor:
    """mean(v^p)^(1/p)."""
    if p == 1 or values.numel() == 0:
        return mean_of_powers(values, dims, weights, p)
    if weights is None and p == 2 and can_peek(values) and not fused.is_large(values, values):
        norm = torch.linalg.vector_norm(values, 2, dims)  # fewer operations; over many entries, slower and less precise
        if least(norm) > 1e-9:
            return capped(norm / math.sqrt(math.prod([values.shape[dim] for dim in dims])))
    if can_peek(values) and least(mean := mean_of_powers(values, dims, weights, p)) > TINY:
        return root(mean, p)
    if weights is not None:
        values = torch.where(weights if weights.dtype == torch.bool else weights > 0, values, 0)
    top = values.detach().amax(dims, keepdim=True)
    zero = (top < TINY).to(values.dtype)  # shifted to 1, where the root has a gradient
    scale = top + zero
    scaled = root(mean_of_powers((values + zero) / scale, dims, weights, p).clamp(min=TINY), p)
    return torch.where(zero.squeeze(dims) > 0, scaled - scaled.detach(), scaled) * scale.squeeze(dims)


def root(mean: Tensor, p: float) -> Tensor:
    return mean.sqrt() if p == 2 else mean if p == 1 else mean ** (1 / p)


def log_power_mean(logs: Tensor, dims: Dims, weights: Tensor | None, p: float) -> Tensor:
    weights = (logs.new_ones(()) if weights is None else weights.to(logs.dtype)).expand_as(logs)
    total = torch.logsumexp(torch.where(weights > 0, logs * p + safe_log(weights), LOG_ZERO * p), dims)
    return capped(((total - weights.sum(dims).clamp(min=TINY).log()) / p).clamp(min=LOG_ZERO), 0)


def ratio(a: Tensor, b: Tensor) -> Tensor:
    """The product's residuum, where a or b is not tiny."""
    return torch.nn.functional.hardtanh(b / torch.threshold(a, TINY, TINY), -1.0, 1.0)


def log_ratio(log_a: Tensor, log_b: Tensor) -> Tensor:
    return torch.nn.functional.hardtanh(log_b - log_a, -math.inf, 0.0)


def loss_of_ratio(a: Tensor, b: Tensor) -> Tensor:
    """-log min(1, b / a), where b is not tiny."""
    return torch.threshold(a / b, 1, 1).log()


def loss_of_log_ratio(log_a: Tensor, log_b: Tensor) -> Tensor:
    return (log_a - log_b).relu()


def best_ratio(a: Tensor, b: Tensor, log_b: Tensor, log_result: Tensor) -> Tensor:
    trusted = (a > TINY) & ((b > TINY) | is_log_zero(log_b))
    return torch.where(trusted, ratio(a, b), log_result.exp())


def log_excess(log_a: Tensor, log_not_a: Tensor, log_b: Tensor, log_not_b: Tensor) -> Tensor:
    """log(1 - min(1, b / a)), from a - b = a(1 - b) - (1 - a)b, which also holds up near 1."""
    gap = (log_not_a + log_b) - (log_a + log_not_b)
    return torch.where(is_log_zero(log_a), LOG_ZERO, log_not_b + log_complement(gap.clamp(max=0)))


def log_ratio_from_zero(log_a: Tensor, log_b: Tensor) -> Tensor:
    return torch.where(is_log_zero(log_a), 0, log_ratio(log_a, log_b))


def where_log_zero(log: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(is_log_zero(log), then, otherwise)
