"""The cases that a quantifier walks, and the operands of a connective in the same shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from logicc.budgets import limits
from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.formulas import Comparison, Usage
from logicc.compiler.graph.nodes import Node, Visit, axes_of, remembered, substitute
from logicc.compiler.graph.reindexing import difference, on_cases, private_calls
from logicc.compiler.graph.tensors import Axis, const
from logicc.compiler.ir import build as b
from logicc.compiler.ir.build import Guard
from logicc.compiler.ir.nodes import Axes, Fold, Match, Op, Region
from logicc.compiler.normal.joins import mean_matches
from logicc.compiler.runtime.counts import Ceiling
from logicc.compiler.runtime.execution import exceeds
from logicc.compiler.runtime.kernels import kept_cases
from logicc.compiler.runtime.site import Site
from logicc.compiler.semantics.rolling import Rolling, Weighted
from logicc.errors import LimitError


class Run(NamedTuple):
    """Cases that reach from one end of their axis to a place that differs, as under `where u > t`."""

    from_end: bool
    length: Node  # how many positions that is
    guard: Guard  # the other guards
    mask: Guard  # the cases that any run reads
    outer: Guard  # the runs that are read


class Walk(NamedTuple):
    """With no axes, this is a single operand."""

    over: Axes
    guard: Guard
    mask: Guard  # the cases that the enclosing guards keep as well
    body: Node
    weight: Node | None = None
    run: Run | None = None


def refuse_too_many(count: int, site: Site) -> None:
    if exceeds(count, limits.cases):
        raise site.error(
            f"This has {count:,} cases, past the limit of {limits.cases:,} (logicc.limits.cases). Estimate it with "
            'forall[sample=n] or exists[sample=n]; for arithmetic on many classes, use mode="semantic".',
            LimitError,
        )


def projected(mask: Guard, axes: frozenset[Axis]) -> Guard:
    """Where any case that has these positions is kept. A formula then depends on no axis but its own."""
    own = [test for test in b.conjuncts(mask) if test.axes <= axes]
    others = b.all_of(test for test in b.conjuncts(mask) if not test.axes <= axes)
    if others is None:
        return mask
    return b.narrowed(b.all_of(own), b.reduce(Fold.ANY, t.in_order(others.axes - axes), None, others))


def unravelled(case: Node, axes: Axes) -> dict[Axis, Node]:
    """Each axis's own position, from a case's number in row-major order."""
    positions = {}
    for axis in axes[:0:-1]:
        size = b.apply(Op.MAX, axis.size, 1)
        positions[axis], case = b.apply(Op.MOD, case, size), b.apply(Op.FLOOR_DIV, case, size)
    return {**positions, axes[0]: case}


def _case_count(axes: frozenset[Axis]) -> Node:
    """A join's axis counts as long as it is on average."""
    return t.size(_rounded_product, *[mean_matches(axis) or axis.size for axis in t.in_order(axes)])


def _rounded_product(*sizes: float) -> int:
    return round(math.prod(sizes))


def _fewer(cases: Tensor) -> int:
    return cases.shape[1]


def _without_row_mask(count: Node, node: Node, visit: Visit) -> Node | None:
    """A call on the kept cases has no rows to overwrite."""
    if not (isinstance(node, t.Call) and [axis.size for axis in node.dims] == [count]):
        return None
    guarded = node.packing.guarded
    if not (guarded and guarded.has_rows):
        return None
    packing = node.packing._replace(guarded=guarded._replace(has_rows=False))
    return t.Call(node.model, node.dims, packing, visit(node.leaves[1:]))


class Walker:
    ceiling: Ceiling | None = None  # where kernels run the plan

    def __init__(self, holds: Callable[[Node, Guard], Node], usage: Usage, may_gather: bool) -> None:
        self.holds, self.usage, self.may_gather = holds, usage, may_gather
        self.rolling = Rolling()
        self.memo: dict[object, object] = {}
        self.limits: dict[Node, None] = {}  # to run before anything else
        self.notes: dict[str, None] = {}

    def operands(self, operands: Sequence[Node], weights: Sequence[Node | float] | None, mask: Guard) -> list[Walk]:
        """Those of one shape become one loop."""
        if weights:
            operands = [Weighted(const(weight), operand) for weight, operand in zip(weights, operands)]
        loops, left = self.rolling.rolled(operands)
        if loops:
            self.notes["formulas of one shape run as one loop, along the axis `members`"] = None
        found: list[tuple[Axes, Node]] = [((), operands[position]) for position in left]
        return [
            Walk(over, None, mask, *((body.operand, body.weight) if isinstance(body, Weighted) else (body, None)))
            for over, body in [*found, *[((loop.axis,), loop.formula) for loop in loops]]
        ]

    def kept(self, guards: Sequence[Node], mask: Guard) -> tuple[Guard, Guard]:
        """Each guard is read only where the earlier ones hold."""
        keep = None
        for guard in guards:
            holds = self.holds(guard, mask)
            keep, mask = b.narrowed(keep, holds), b.narrowed(mask, holds)
        return keep, mask

    @remembered
    def quantified(
        self, over: Axes, guards: tuple[Node, ...], body: Node, outer: Guard, site: Site, gathers: bool = True
    ) -> Walk:
        axes = axes_of((body, *guards))
        outer = projected(outer, axes - frozenset(over))
        keep, mask = self.kept(guards, outer)
        run = self.run(over, guards, body, outer)
        if run is None and len(axes | frozenset(over)) > 1:
            # A case of a join has one group.
            walked = (axes | frozenset(over)) - {test.position for test in b.conjuncts(mask) if type(test) is Match}
            self.limits[t.whole(refuse_too_many, _case_count(walked), site=site)] = None
        is_over_pairs = keep is not None and len(keep.axes) > 1 and keep.axes <= set(over)
        if keep and is_over_pairs and self.may_gather and gathers and (calls := private_calls((body,), self.usage)):
            return self.gathered(over, keep, body, outer, calls)
        return Walk(over, keep, mask, body, None, run)

    def gathered(self, over: Axes, keep: Node, body: Node, outer: Guard, calls: set[Node]) -> Walk:
        """A model over pairs runs on the kept pairs alone."""
        self.notes["a guard gathers the cases that it keeps"] = None
        axes = tuple([axis for axis in over if axis in keep.axes])
        cases = t.whole(kept_cases, Region(axes, keep))
        count = t.size(_fewer, cases)
        walked, body = on_cases(axes, cases, count, body, calls.__contains__)
        others = [axis for axis in over if axis not in axes]
        body = substitute(body, {count: count}, partial(_without_row_mask, count))
        return Walk((*walked, *others), None, outer, body)

    def run(self, over: Axes, guards: tuple[Node, ...], body: Node, outer: Guard) -> Run | None:
        for position, guard in enumerate(guards if len(over) == 1 else ()):
            others = (*guards[:position], *guards[position + 1 :])
            found = _bound(guard, over[0])
            if found is None:
                continue
            (from_end, count), axis = found, over[0]
            if count.axes <= axes_of((body, *others)) or axis not in body.axes:
                continue
            ends = t.in_order(count.axes - axes_of((body, *others)))
            own = b.sub(b.sub(axis.size, 1), axis) if from_end else axis
            is_read = b.less(own, b.reduce(Fold.MAX, ends, outer, count))
            return Run(from_end, count, *self.kept(others, is_read), outer)
        return None


def _bound(guard: Node, axis: Axis) -> tuple[bool, Node] | None:
    """For a guard that compares the axis with other positions: whether it keeps the last cases, and how many."""
    if not isinstance(guard, Comparison) or guard.sign not in ("<", "<=", ">", ">="):
        return None
    form = difference(guard)
    factor = form.pop(axis, 0)
    if factor not in (1, -1) or not all(type(n) is int and abs(n) < 2**31 for n in form.values()):
        return None
    if not all(isinstance(term, Axis) or term is const(1) for term in form):
        return None
    edge: Node = const(0)
    for term, coefficient in form.items():
        edge = b.add(edge, b.mul(term, -coefficient * factor))
    from_end, is_strict = (guard.sign[0] == ">") == (factor == 1), len(guard.sign) == 1
    count = b.sub(b.sub(axis.size, edge), int(is_strict)) if from_end else b.add(edge, int(not is_strict))
    return from_end, b.apply(Op.MIN, b.apply(Op.MAX, count, 0), axis.size)
