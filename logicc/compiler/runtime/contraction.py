"""Matrix products, and the other steps of a p-mean that is computed by them."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from logicc.budgets import limits
from logicc.compiler.runtime.counts import Ceiling
from logicc.compiler.runtime.execution import exceeds, precisely
from logicc.compiler.runtime.site import Site
from logicc.compiler.tracing import PlanOutdated
from logicc.errors import LimitError
from logicc.torch_internals import AutogradContext

# A sum of p-th powers underflows only where the p-mean is under 1e-7, if p is at most:
_FLOAT32_POWER, _FLOAT64_POWER = 4, 40
_LEAST_SUM = 1e-307  # under this, the root's gradient would overflow
# Cases, at which loops take as long as the further steps of a product. For a GPU's seven more launches, an estimate.
_FEW_ON_A_CPU, _FEW_ON_A_GPU = 2**19, 2**24
Subscripts = tuple[tuple[int, ...], ...]  # the axes of each operand, and then of the result


def is_high(p: float) -> bool:
    return p > _FLOAT32_POWER


def is_precise(p: float) -> bool:
    return p <= _FLOAT64_POWER


def length_unless_precise(length: int, p: float) -> int:
    return 0 if is_precise(p) else length


def refuse_too_many(count: int, site: Site) -> None:
    if exceeds(count, limits.contraction_cases):
        raise site.error(
            f"This has {count:,} cases, past the limit of {limits.contraction_cases:,} for a matrix product "
            "(logicc.limits.contraction_cases). Estimate it with forall[sample=n] or exists[sample=n].",
            LimitError,
        )


def few_cases(on_host: bool) -> int:
    return _FEW_ON_A_CPU if on_host else _FEW_ON_A_GPU


def while_few(count: int, on_host: bool, ceiling: Ceiling) -> None:
    """For a plan that has loops in the place of a matrix product."""
    if count > few_cases(on_host) or not limits.kernels or torch.are_deterministic_algorithms_enabled():
        ceiling.needs_products = True
        raise PlanOutdated


def power_in_place(p: float) -> float:
    return 1.0 if is_high(p) else p


def powered(truth: Tensor, p: float) -> Tensor:
    """What `power_in_place` has left to do."""
    return truth.double() ** p if is_high(p) else truth


def _product(subscripts: Subscripts, a: Tensor, c: Tensor) -> Tensor:
    first, second, result = subscripts
    if len(first) == len(second) == len(result) == 2 and set(first) ^ set(second) == set(result):
        if result[0] not in first:
            a, c, first, second = c, a, second, first
        # Unlike einsum, this gives each gradient its operand's strides, so that nothing has to be copied.
        return (a if first[0] == result[0] else a.t()) @ (c if second[1] == result[1] else c.t())
    if first == second:  # einsum would make this a batch of products of single rows
        return torch.einsum(a * c, first, result)
    return torch.einsum(a, first, c, second, result)


def summed(subscripts: Subscripts, *operands: Tensor) -> Tensor:
    if len(operands) == 1:
        return torch.einsum(operands[0], *subscripts)
    a, c = operands
    if a.dtype != c.dtype or a.dtype not in (torch.float32, torch.float64):
        dtype = torch.promote_types(torch.promote_types(a.dtype, c.dtype), torch.float32)
        a, c = a.to(dtype), c.to(dtype)
    return precisely(partial(_product, subscripts), a, c)


class _WhereFinite(torch.autograd.Function):
    """Only the finite results get a gradient. The others get 0, which times NaN or infinity must stay 0."""

    @staticmethod
    def forward(context: AutogradContext, subscripts: Subscripts, a: Tensor, c: Tensor) -> Tensor:
        context.subscripts = subscripts
        context.save_for_backward(a, c)
        return summed(subscripts, a, c)

    @staticmethod
    def backward(context: AutogradContext, arriving: Tensor) -> tuple[Tensor | None, ...]:
        (first, second, result), (a, c) = context.subscripts, context.saved_tensors
        passes = zip(context.needs_input_grad[1:], ((result, second, first), (result, first, second)), (c, a))
        return None, *[
            summed(subscripts, arriving, other.nan_to_num(0, 0, 0)) if is_trained else None
            for is_trained, subscripts, other in passes
        ]


summed_where_finite = _WhereFinite.apply


def share(used: int, count: int) -> float:
    return 1 / used if count else 0.0


def in_precision(sums: Tensor, p: float, dtype: torch.dtype) -> Tensor:
    """Sums of high powers fit only in float64, and their roots fit in any float."""
    if not is_high(p):
        return sums
    is_positive = sums > _LEAST_SUM
    return torch.where(is_positive, torch.where(is_positive, sums, 1) ** (1 / p), sums).to(dtype)
