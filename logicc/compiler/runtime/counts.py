"""The chance of a count in torch. Halving the cases costs O(nk) like the recurrence, in log n steps."""

from __future__ import annotations

import torch
from torch import Tensor

from logicc.budgets import limits
from logicc.compiler.runtime import execution
from logicc.compiler.runtime.checks import Checks
from logicc.compiler.runtime.execution import is_mapped_over, is_traced
from logicc.compiler.runtime.logarithms import LOG_ZERO
from logicc.compiler.runtime.site import Site
from logicc.compiler.tracing import PlanOutdated
from logicc.torch_internals import is_transformed

Scaled = tuple[Tensor, Tensor]  # mantissas and exponents
_NOTHING = 2 * LOG_ZERO  # the exponent of a 0 that has no gradient
_USUAL_COUNT = 32  # a greater k may stand for "no limit", and so must wait for the number of cases


def _summed(mantissas: Tensor, exponents: Tensor) -> Scaled:
    """Along the first dimension. A mantissa of 0 keeps its gradient, and its exponent says nothing of its size."""
    top = torch.where(mantissas == 0, _NOTHING, exponents).amax(0)
    top = torch.where(top < _NOTHING / 20, 0, top)
    total = (mantissas * (exponents - top).clamp(max=60).exp2()).sum(0)
    shift = torch.where(total == 0, 1, total.detach()).log2().round().clamp(min=-126)
    return total * (-shift).exp2(), top + shift


def _by_total(terms: Tensor, filler: float) -> Tensor:
    """Rows that are padded, and read back one shorter, put the terms of one total in one column."""
    size = terms.shape[0]
    rows = torch.cat([terms, terms.new_full((size, size, *terms.shape[2:]), filler)], 1).flatten(0, 1)
    return rows[: size * (2 * size - 1)].unflatten(0, (size, 2 * size - 1))


def _joined(mantissas: Tensor, exponents: Tensor, highest: int) -> Scaled:
    """Each part of the first half with one of the second. The dimensions are count, part and the rest."""
    (a, c), (x, y) = mantissas.chunk(2, 1), exponents.chunk(2, 1)
    mantissas, exponents = _summed(_by_total(a[:, None] * c, 0), _by_total(x[:, None] + y, _NOTHING))
    if mantissas.shape[0] <= highest + 1:
        return mantissas, exponents
    more = _summed(mantissas[highest:], exponents[highest:])
    return torch.cat([mantissas[:highest], more[0][None]]), torch.cat([exponents[:highest], more[1][None]])


def chance_by_halves(highest: int, k: int, negated: bool, guard: Tensor | None, *sides: Tensor) -> Scaled:
    """`sides` are the mantissa and exponent of each case's truth, and then of its falsity."""
    if guard is not None:  # a case that is left out fails for sure
        sides = tuple([torch.where(guard, side, other) for side, other in zip(sides, (1.0, _NOTHING, 1.0, 0.0))])
    cases, shape = sides[0].shape[0], sides[0].shape[1:]
    mantissas, exponents = (torch.stack([sides[i + 2], sides[i]]).reshape(2, cases, shape.numel()) for i in (0, 1))
    while mantissas.shape[1] != 1:
        if mantissas.shape[1] % 2 or not mantissas.shape[1]:  # one more part, whose count is 0
            none = exponents.new_full((exponents.shape[0], 1, exponents.shape[2]), _NOTHING)
            none[0] = 0
            mantissas = torch.cat([mantissas, mantissas.new_ones(none.shape)], 1)
            exponents = torch.cat([exponents, none], 1)
        if mantissas.shape[1] > 1:
            mantissas, exponents = _joined(mantissas, exponents, highest)
    is_wanted = (torch.arange(exponents.shape[0], device=exponents.device) == k) != negated
    mantissa, exponent = _summed(mantissas[:, 0], torch.where(is_wanted[:, None], exponents[:, 0], _NOTHING))
    return mantissa.reshape(shape), torch.where(mantissa == 0, 0, exponent).reshape(shape)


class Ceiling:
    """The greatest k that the plans of some rules allow for, where k is a term. It rises as calls need."""

    value = 4
    is_mapped_over = False  # vmap has hidden some k
    needs_products = False  # some p-mean has had too many cases for loops

    def for_plan(self, is_traced: bool, is_transformed: bool) -> int:
        is_hidden = self.is_mapped_over if is_transformed else is_traced
        return max(self.value, limits.traced_count) if is_hidden else self.value

    def rise(self, needed: int) -> None:
        self.value = max(self.value, 1 << (needed - 1).bit_length())
        raise PlanOutdated


def _too_high(count: int, top: int) -> str:
    return f"The count {count} is above {top}, the most that a traced call allows for. Raise limits.traced_count."


def _as_integers(counts: Tensor) -> Tensor:
    return counts.detach().nan_to_num(0).long() if counts.is_floating_point() else counts.long()


def greatest_count(counts: Tensor, top: int, ceiling: Ceiling) -> Tensor | int:
    """For cases that a model's result counts. A new plan must come before it runs, or it would run twice."""
    if not counts.numel() or counts.is_meta or execution.is_capturing(counts):
        return counts
    if top < (greatest := int(_as_integers(counts).max())) <= _USUAL_COUNT:
        ceiling.rise(greatest)
    return greatest  # so that `under_ceiling` need not wait again


def under_ceiling(counts: Tensor | int, cases: int, top: int, ceiling: Ceiling, checks: Checks, site: Site) -> None:
    """Any k above the number of cases acts as the one just above it."""
    if top > cases:
        return
    if isinstance(counts, int):
        if counts > top:
            ceiling.rise(min(counts, cases + 1))
        return
    counts = _as_integers(counts)
    is_hidden = torch.compiler.is_compiling() or counts.is_meta or is_traced() and is_mapped_over(counts)
    if is_hidden and is_transformed() and not (ceiling.is_mapped_over or torch.compiler.is_compiling()):
        ceiling.is_mapped_over = True
        raise PlanOutdated

    def raise_if_too_low() -> None:
        if counts.numel() and (needed := min(int(counts.max()), cases + 1)) > top:
            ceiling.rise(needed)

    if is_hidden:
        checks.require(counts <= top, counts, _too_high, (top,), site)
    elif checks.may_assume(counts) and not is_traced():
        checks.assume([counts > top], raise_if_too_low)
    else:
        raise_if_too_low()
