"""Keeps the cases that a guard leaves out from reaching a value or a gradient."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from logicc.compiler.runtime.algebra import (
    widened,
)
from logicc.compiler.runtime.checks import Checks


class Doubt:
    """Outlasts a call, so that later calls do not make the same false assumption first."""

    raised = False


def assumed_finite(values: Tensor, checks: Checks, doubt: Doubt) -> Tensor:
    if values.is_floating_point() and not math.isfinite(widened(values.data).sum().item()):
        checks.doubtful = doubt.raised = True
    return values


def assumed_truths(values: Tensor, checks: Checks, doubt: Doubt) -> Tensor:
    if values.numel() == 0:
        return values
    low, high = values.data.aminmax()
    if low.item() >= 0 and high.item() <= 1:
        return values
    checks.doubtful = doubt.raised = True
    return torch.full_like(values, 0.5)


def kept(n: int, mask: Tensor, term: Any, filler: int) -> Tensor:
    """The term with the cases that are left out overwritten, so that nothing there can spread."""
    if isinstance(term, Tensor):
        mask = mask.reshape((*mask.shape, *(1,) * (term.dim() - n)))
        if term.dtype == torch.bool:
            return term | ~mask if filler else term & mask
    return torch.where(mask, term, filler)


def kept_cases(mask: Tensor) -> Tensor:
    """One row of positions for each axis of the mask."""
    return mask.nonzero().t().contiguous()
