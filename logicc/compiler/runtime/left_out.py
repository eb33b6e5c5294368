"""Keeps the cases that a guard leaves out from reaching a value or a gradient."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from logicc.compiler.runtime.algebra import (
    widened,
)
from logicc.compiler.runtime.checks import Checks
from logicc.grounding.models import Model
from logicc.tnorms.execution import can_peek


def assumed_finite(values: Tensor, checks: Checks) -> Tensor:
    if values.is_floating_point() and not math.isfinite(widened(values.data).sum().item()):
        checks.doubtful = True
    return values


def assumed_truths(values: Tensor, checks: Checks) -> Tensor:
    if values.numel() == 0:
        return values
    low, high = values.data.aminmax()
    if low.item() >= 0 and high.item() <= 1:
        return values
    checks.doubtful = True
    return torch.full_like(values, 0.5)


def kept(n: int, mask: Tensor, term: Any, filler: int) -> Tensor:
    """The term with the cases that are left out overwritten, so that nothing there can spread."""
    if isinstance(term, Tensor):
        mask = mask.reshape((*mask.shape, *(1,) * (term.dim() - n)))
        return torch.where(mask, term, bool(filler) if term.dtype == torch.bool else filler)
    return torch.where(mask, term, filler)


def kept_cases(mask: Tensor) -> Tensor:
    """One row of positions for each axis of the mask."""
    return mask.nonzero().t().contiguous()


class _UnlessUnused(torch.autograd.Function):
    """Passes on no gradient in place of one that is all 0, which a NaN further back would turn into NaN."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor | None:
        return grad if grad.any() else None


def run_guarded(model: Model, *inputs: Any) -> Any:
    """NaN in a case that a guard leaves out would still reach the weights' gradients, as 0 times NaN.

    So if there is any, the model runs again on inputs that avoid it, and the NaN is put back after.
    """
    result = model.run(*inputs)
    if not (isinstance(result, Tensor) and result.requires_grad and result.dim() and can_peek(result)):
        return result
    if not math.isnan(result.data.sum().item()):
        return result
    missing = result.isnan()
    by_row = missing.reshape(len(result), -1)
    bad = by_row.any(1)
    if not bad.any():
        return result
    if not by_row[bad].all():  # the rest of such a row may be kept, as in a padded sequence
        filled = model.run(*tree_map_only(Tensor, lambda part: part.masked_fill(part.isnan(), 0), inputs))
        if filled.isfinite().all() and torch.equal(filled[~missing], result[~missing]):
            return torch.where(missing, result.detach(), filled)
    if bad.all():
        return _UnlessUnused.apply(result)
    rows = torch.where(bad, (~bad).nonzero()[0], torch.arange(len(bad)))
    clean = model.run(*tree_map_only(Tensor, lambda part: part[rows], inputs))
    return torch.where(bad.view(-1, *(1,) * (result.dim() - 1)), _UnlessUnused.apply(result), clean)
