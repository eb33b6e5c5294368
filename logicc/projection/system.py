"""All the constraints of a call, in the form that the solver takes, and the projection of a matrix of values."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from logicc.compiler.tracing import untraced
from logicc.projection.bounds import Bounds, Precision, tightest
from logicc.projection.forms import side_by_side
from logicc.projection.layout import Layout, Stack
from logicc.projection.rules import BELOW, EQUAL, Constraints
from logicc.projection.solver.nearest import Nearest, Task
from logicc.projection.solver.search import SOLVED

_KEPT_LAYOUTS = 16


class Layouts:
    """Keeps the latest layouts, since the pattern of a call's constraints seldom changes with their numbers."""

    def __init__(self) -> None:
        self.kept: list[Layout] = []

    def get(self, constraint: Tensor, variable: Tensor, constraints: int, variables: int, may_pack: bool) -> Layout:
        for layout in self.kept:
            if layout.fits(constraint, variable, constraints, variables, may_pack):
                return layout
        with untraced():
            layout = Layout(constraint.clone(), variable.clone(), constraints, variables, may_pack)
        self.kept = [layout, *self.kept[: _KEPT_LAYOUTS - 1]]
        return layout


class _Part(NamedTuple):
    """A stack's share of a system. The solver's inputs have a row for each group, in one row of the batch or all."""

    task: Task
    variables: Tensor
    coefficients: Tensor
    lower: Tensor
    upper: Tensor
    slack: Tensor


def _by_group(values: Tensor, numbers: Tensor) -> Tensor:
    return values.index_select(1, numbers.flatten()).view(-1, numbers.shape[1])


def _as_one_row(constraints: Constraints, rows: int, variables: int) -> Constraints:
    """Where rows have different patterns, the batch becomes one problem, which falls apart into groups again."""
    kind, data_bytes, limit, kept, constraint, variable, coefficient = constraints
    row = torch.arange(rows)[:, None]
    limit, kept, variable, coefficient = (
        matrix.expand(rows, -1).reshape(1, -1) for matrix in (limit, kept, variable + row * variables, coefficient)
    )
    constraint = (constraint + row * len(kind)).flatten()
    return Constraints(kind.repeat(rows), data_bytes.repeat(rows), limit, kept, constraint, variable, coefficient)


def _shared_variables(constraints: Constraints) -> Tensor | None:
    """The variable of each entry, if it is the same in all the rows where the entry counts."""
    variable = constraints.variable
    if len(variable) == 1:
        return variable
    is_unused = ~constraints.kept[:, constraints.constraint]
    if not constraints.coefficient.requires_grad:
        is_unused = is_unused | (constraints.coefficient == 0)
    shared = variable.masked_fill(is_unused, 0).amax(0, keepdim=True)
    return shared if ((variable == shared) | is_unused).all() else None


class _Sums(NamedTuple):
    """For each constraint."""

    gaps: Tensor  # from its limit
    addends: Tensor  # their summed sizes
    coefficients: Tensor  # likewise


class System:
    """It is put together on the CPU, and ends up on the device."""

    def __init__(
        self, stated: Constraints, rows: int, precision: Precision, layouts: Layouts, device: torch.device
    ) -> None:
        self.stated, self.precision, self.layouts, self.device = stated, precision, layouts, device
        self.has_strict, self.variables = bool((stated.kind == BELOW).any()), sum(precision.widths)
        shared = _shared_variables(stated)
        self.is_one_row, copies = shared is None, rows if shared is None else 1
        own = _as_one_row(stated, rows, self.variables) if shared is None else stated._replace(variable=shared)
        count = copies * self.variables
        layout, coefficient = self._laid_out(own, count)
        is_equal = own.kind == EQUAL
        limit = own.limit.masked_fill(is_equal & (own.limit == math.inf), math.nan)
        lower, upper = limit.where(own.kept & is_equal, -math.inf), limit.where(own.kept, math.inf)
        single, bounds = layout.constraint[layout.bounds], Bounds.none(count)
        if len(single):
            sides = coefficient[:, layout.bounds], lower[:, single], upper[:, single]
            bounds = tightest(layout.variable[layout.bounds], *sides, own.data_bytes[single], count, precision)
        self.is_possible = ~bounds.is_impossible.view(-1, self.variables).any(1)
        if len(layout.without_variables):
            is_met = (lower <= 0) & (upper >= 0) & ((upper > 0) | (own.kind != BELOW))
            is_met = torch.ones_like(is_met).index_copy(
                1, layout.without_variables, is_met[:, layout.without_variables]
            )
            self.is_possible = self.is_possible & is_met.view(-1, len(stated.kind)).all(1)
        self.is_possible = self.is_possible.to(device)
        self.is_lone = None if layout.is_lone is None else layout.is_lone.to(device)
        self.bounds = Bounds(*[tensor.to(device) for tensor in bounds]) if len(single) else None
        tables = [coefficient, coefficient.new_ones(1, 1)], [lower, bounds.floor], [upper, bounds.ceiling]
        coefficient, lower, upper = map(side_by_side, tables)
        self.parts = [self._part(stack, len(own.kind), coefficient, lower, upper) for stack in layout.stacks]

    def _laid_out(self, own: Constraints, variables: int) -> tuple[Layout, Tensor]:
        """The layout, and the coefficients of its entries. One that is 0 ties nothing, unless it is being learnt."""
        is_learnt = own.coefficient.requires_grad
        used = (own.kept.any(0)[own.constraint] if is_learnt else (own.coefficient != 0).any(0)).nonzero()[:, 0]
        sizes = len(own.kind), variables, not self.is_one_row
        layout = self.layouts.get(own.constraint[used], own.variable[0, used], *sizes)
        merged = own.coefficient.new_zeros(len(own.coefficient), len(layout.variable))
        return layout, merged.index_add(1, layout.merged, own.coefficient[:, used])

    def _part(self, stack: Stack, constraints: int, coefficient: Tensor, lower: Tensor, upper: Tensor) -> _Part:
        pattern, variables = stack.pattern, stack.variables
        slack = self.precision.of_constraints(
            pattern.constraint, variables[:, pattern.variable], pattern.sizes["constraints"]
        )
        tables = _by_group(coefficient, stack.entries), *[_by_group(t, stack.constraints) for t in (lower, upper)]
        tensors = [t.to(self.device) for t in (variables, *tables, slack * (stack.constraints < constraints))]
        return _Part(Task(pattern, float(self.precision.slack(variables).min())), *tensors)

    def projected(self, values: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        """The nearest values, and for each row whether they obey. Both inputs are matrices of float64."""
        nearest, is_feasible = self._with_ties(values, weights)
        return self._with_margins(values, weights, nearest, is_feasible) if self.has_strict else (nearest, is_feasible)

    def _with_ties(self, values: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        """Takes < as <=."""
        rows, is_feasible = len(values), self.is_possible.expand(len(values))
        if self.is_one_row:
            values, weights = (
                values.reshape(1, -1),
                None if weights is None else weights.expand(rows, -1).reshape(1, -1),
            )
        nearest = values
        for task, variables, *constraints in self.parts:
            own = values.new_ones(1, variables.shape[1]) if weights is None else _by_group(weights, variables)
            point, _, status = Nearest.apply(task, _by_group(values, variables), own, *constraints)
            nearest = nearest.index_copy(1, variables.flatten(), point.view(len(values), -1))
            if self.is_one_row:
                failures = status.new_zeros(rows).index_add(0, variables[:, 0] // self.variables, status[:, 0])
                is_feasible = is_feasible & (failures == SOLVED)
            else:
                is_feasible = is_feasible & (status.view(rows, -1) == SOLVED).all(1)
        if self.bounds is not None:
            nearest = self._clipped(nearest, self.bounds)
        if self.bounds is not None and self.is_lone is not None:  # the solver looks at the others
            is_lost = values.isnan() & (self.bounds.floor.isfinite() | self.bounds.ceiling.isfinite())
            is_feasible = is_feasible & ~is_lost.reshape(rows, -1).any(1)
        return nearest.reshape(rows, -1), is_feasible

    def _clipped(self, values: Tensor, bounds: Bounds) -> Tensor:
        """Projects the variables that have only bounds. The solver has met those of the others to within rounding."""
        if self.is_lone is not None:
            low, high = bounds.floor.where(self.is_lone, -math.inf), bounds.ceiling.where(self.is_lone, math.inf)
            # Unlike clamp, this passes the gradient to the bound where the two are equal.
            values = low.where((values < low) | (low == high), high.where(values > high, values))
        if self.parts:  # in place, which is no step for the gradient
            values.detach().clamp_min_(bounds.floor.detach()).clamp_max_(bounds.ceiling.detach())
        return values

    def _sums(self, values: Tensor) -> _Sums:
        _, _, limit, _, constraint, variable, coefficient = self.stated
        coefficient, values = coefficient.detach(), values.detach().cpu()
        addends = (coefficient * values.gather(1, variable.expand(len(values), -1))).where(coefficient != 0, 0)
        parts = addends, addends.abs(), coefficient.abs()
        total, *sizes = [p.new_zeros(len(p), limit.shape[1]).index_add(1, constraint, p) for p in parts]
        return _Sums(limit.detach() - total, *sizes)

    def _with_margins(
        self, values: Tensor, weights: Tensor | None, nearest: Tensor, is_feasible: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A strict comparison needs a margin that rounding cannot undo, and the first solution shows its size."""
        stated = self.stated
        slack = self.precision.of_constraints(stated.constraint, stated.variable, len(stated.kind))
        is_strict = stated.kept & (stated.kind == BELOW)
        gap, sizes, lengths = self._sums(nearest)
        is_exact = torch.bincount(stated.constraint, minlength=len(stated.kind)) + (stated.limit != 0) <= 2
        is_clear = ((gap > (sizes * slack / 2).masked_fill(is_exact, 0)) | ~is_strict).all(1)
        obeys = is_clear & (nearest.isclose(values, 0, 0, equal_nan=True).all(1) & is_feasible).cpu()
        if obeys.all():
            return nearest, is_feasible
        margin = (2 * slack * (sizes + lengths)).where(is_strict & ~obeys[:, None], 0)
        tightened = stated._replace(limit=stated.limit - margin.nan_to_num(0, 0, 0))
        system = System(tightened, len(values), self.precision, self.layouts, self.device)
        nearest, is_feasible = system._with_ties(values, weights)
        return nearest, is_feasible & ((self._sums(nearest).gaps > 0) | ~is_strict).all(1).to(self.device)
