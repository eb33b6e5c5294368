"""Counting operators: how true it is that k of the operands hold."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from logicc.tnorms.execution import can_peek, least
from logicc.tnorms.numerics import LOG_ZERO, Dims, capped, leading, not_below_zero
from logicc.tnorms.operators import OfSum, Operator, Reducer, duals

_FEW, _LARGEST_LOG = 16, 600


@dataclass(frozen=True)
class _Chance:
    """The chance that the number of independent successes is among `counts`; `cap` means that or more."""

    cap: int
    counts: tuple[range, ...]
    in_logs: bool

    def add(self, values: Tensor, dim: int) -> Tensor:
        return values.logsumexp(dim) if self.in_logs else values.sum(dim)

    def __call__(self, truths: Tensor, dims: Dims, mask: Tensor | None, falsities: Tensor) -> Tensor:
        zero, one = (LOG_ZERO, 0.0) if self.in_logs else (0.0, 1.0)
        if mask is not None:
            truths, falsities = torch.where(mask, truths, zero), torch.where(mask, falsities, one)
        if self.in_logs and self.cap <= _FEW and can_peek(truths) and truths.numel():
            found = self.by_odds(leading(truths, dims), leading(falsities, dims))
            if found is not None:
                return found
        cases = torch.stack([leading(falsities, dims), leading(truths, dims)])
        shape = cases.shape[2:]
        parts = cases.reshape(2, cases.shape[1], shape.numel())  # (count, part, rest)
        # Halving the parts costs O(nk) like the usual recurrence, in log n steps.
        while parts.shape[1] != 1:
            if parts.shape[1] % 2 or not parts.shape[1]:
                nothing = parts.new_full((len(parts), 1, parts.shape[2]), zero)
                nothing[0] = one
                parts = torch.cat([parts, nothing], 1)
            if parts.shape[1] > 1:
                first, second = parts.chunk(2, 1)
                parts = self.convolve(first, second, zero)
        wanted = [parts[counts.start : counts.stop, 0] for counts in self.counts]
        total = self.add(pad(torch.cat(wanted), (0, 0, 0, 1), value=zero), 0).reshape(shape)
        return capped(total.clamp(min=LOG_ZERO), 0) if self.in_logs else capped(total)

    def by_odds(self, log_truths: Tensor, log_falsities: Tensor) -> Tensor | None:
        """k running sums of products of the odds, if float64 can hold those products."""
        log_truths, log_falsities = log_truths.movedim(0, -1), log_falsities.movedim(0, -1)
        log_odds = (log_truths - log_falsities).double().contiguous()
        if self.cap * (log_odds.max().item() + math.log(log_odds.shape[-1])) > _LARGEST_LOG:
            return None
        odds, wanted = log_odds.exp(), [count for counts in self.counts for count in counts if count <= self.cap]
        ways = [odds]  # ways[j][i]: those in which case i + j is success number j + 1
        for earlier in range(1, max(wanted)):
            ways.append(odds[..., earlier:] * ways[-1][..., :-1].cumsum(-1))
        parts: list[Any] = [ways[count - 1].sum(-1) if count else 1 for count in wanted if count < self.cap]
        scale: Any = log_falsities.sum(-1, dtype=torch.float64)
        if self.cap in wanted:
            none_yet = log_falsities.cumsum(-1, dtype=torch.float64)[..., self.cap - 1 :].exp()
            parts, scale = [*[part * scale.exp() for part in parts], (ways[-1] * none_yet).sum(-1)], 0
        elif wanted == [0]:
            return scale.to(log_truths.dtype)
        total: Any = sum(parts[1:], parts[0])
        return capped((total.log() + scale).to(log_truths.dtype), 0) if least(total) > 1e-30 else None

    def convolve(self, a: Tensor, b: Tensor, zero: float) -> Tensor:
        size = len(a)
        terms = a[:, None] + b if self.in_logs else a[:, None] * b
        # Rows padded by `size` and read back one shorter put the terms of one total in one column.
        rows = pad(terms, (0, 0, 0, 0, 0, size), value=zero).flatten(0, 1)[: size * (2 * size - 1)]
        totals = self.add(rows.unflatten(0, (size, 2 * size - 1)), 0)
        if len(totals) <= self.cap + 1:
            return totals
        return torch.cat([totals[: self.cap], self.add(totals[self.cap :], 0)[None]])


@cache
def chance(k: int, exactly: bool) -> Operator:
    def operator(*counts: range) -> Operator:
        truth, log = (
            Reducer("count", _Chance(k + exactly, counts, in_logs), 0, regroups=False, masks=True)
            for in_logs in (False, True)
        )
        return Operator("chance of a count", truth, log, both_sides=True)

    # The dual is applied to the complements, so it reads the two sides the other way round.
    holds = operator(range(k, k + 1))
    fails = operator(range(k), range(k + 1, k + 2))
    fails.truth, fails.log = _swapped(fails.truth), _swapped(fails.log)
    return duals(holds, fails)[0]


def _swapped(reducer: object) -> Reducer:
    assert isinstance(reducer, Reducer)

    def over(falsities: Tensor, dims: Dims, mask: Tensor | None, truths: Tensor) -> Tensor:
        return reducer.over(truths, dims, mask, falsities)

    return Reducer("count", over, 0, regroups=False, masks=True)


@cache
def kth_largest(k: int, exactly: bool) -> Operator | None:
    def over(values: Tensor, dims: Dims) -> Tensor:
        values = leading(values, dims)
        return values.topk(k, 0).values[-1] if k <= len(values) else values.sum(0) * 0

    return None if exactly else Operator("k-th largest", Reducer("k-th largest", over, 0, regroups=False))


def _within_bounds(excess: Tensor) -> Tensor:
    """With a gradient at both ends: `at_most` learns at 1, as `at_least` does at 0."""
    return torch.where(excess > 1, 1, not_below_zero(excess))


@cache
def bounded_count(k: int, exactly: bool) -> Operator | None:
    return None if exactly else Operator("bounded count", OfSum(_within_bounds, level=k - 1))
