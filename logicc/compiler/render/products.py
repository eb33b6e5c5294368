"""Takes the large sums of products out of a region, as matrix products. Kernels do the work before and after those.

A guard becomes a factor of 0 or 1, which does not keep NaN or infinity out of a sum. So wherever a result is not
finite, the last kernel takes the sum in loops after all.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import AxisSet, Node, substitute
from logicc.compiler.graph.tensors import Axis, const
from logicc.compiler.ir import build as b
from logicc.compiler.ir.gradient import carriers
from logicc.compiler.ir.nodes import (
    Fold,
    Load,
    Masked,
    Match,
    Op,
    Own,
    Piece,
    Reduce,
    Region,
    Stepwise,
    nodes_under,
    operands_of,
    rewritten_in_pairs,
    with_parts,
)
from logicc.compiler.normal.joins import mean_matches
from logicc.compiler.render.torch.shortcuts import at_once
from logicc.compiler.runtime import contraction
from logicc.compiler.schedule.facts import size_in

_WORK_PER_ENTRY = 8  # multiplications, from which a product repays the writing and reading of its three tensors
Values = dict[Node, Any]  # a call's tensors and sizes


class _Factors(NamedTuple):
    """A case is the product of the `values` where the `tests` hold, or else 0. None counts outside the `masks`."""

    values: list[Node]
    tests: list[Node]
    masks: list[Node]

    def take(self, node: Node) -> None:
        if isinstance(node, Stepwise) and isinstance(node.recurrence, Masked):
            self.take(node.recurrence)
        elif b.is_op(node, Op.MUL):
            for factor in node.children:
                self.take(factor)
        elif isinstance(node, Masked) or b.is_op(node, Op.SELECT) and b.is_number(node.children[2], 0):
            test, value, _ = node.children
            (self.masks if isinstance(node, Masked) else self.tests).extend(b.conjuncts(test))
            self.take(value)
        elif b.is_op(node, Op.SELECT) and b.is_number(node.children[1], 0):
            test, zero, value = node.children
            self.take(b.select(b.invert(test), value, zero))
        else:
            self.values.append(node)


class Product(NamedTuple):
    """One way to take a sum. Two sides have all the factors that read the `summed` axes, and each lacks some axis."""

    total: Reduce
    factors: _Factors
    left: AxisSet
    right: AxisSet
    summed: AxisSet

    @property
    def result(self) -> AxisSet:
        return (self.left | self.right) - self.summed

    def shared_out(self, factors: Sequence[Node]) -> tuple[list[Node], list[Node], list[Node]]:
        """Those of the left side, of the right side, and of neither."""
        inside = [factor for factor in factors if factor.axes & self.summed]
        left = [factor for factor in inside if factor.axes <= self.left]
        return left, [own for own in inside if own not in left], [own for own in factors if own not in inside]

    def is_read_sparsely(self, guards: Iterable[Node]) -> bool:
        """Whether a mask over pairs picks among the results. Loops skip what it leaves out, which may be nearly all."""
        loads = [node for node in nodes_under(guards) if isinstance(node, Load) and node.axes.isdisjoint(self.summed)]
        return any(load.axes & (self.left - self.right) and load.axes & (self.right - self.left) for load in loads)

    def has_floats(self, values: Values) -> bool:
        """Sums of integers stay loops, which keep all their digits."""
        left, right, _ = self.shared_out(self.factors.values)
        nodes = nodes_under(left + right, lambda own: [own.recurrence] if isinstance(own, Stepwise) else carriers(own))
        tensors = [values[node] for node in nodes if isinstance(values.get(node), Tensor)]
        return any(b.is_op(node, Op.REAL) for node in nodes) or any(tensor.is_floating_point() for tensor in tensors)


def _ways(total: Reduce) -> Iterator[Product]:
    factors = _Factors([], b.conjuncts(total.guard), [])
    factors.take(total.body)
    shapes = list(dict.fromkeys([factor.axes for factor in (*factors.values, *factors.tests)]))
    for axis in total.over:
        users = [axes for axes in shapes if axis in axes]
        every, elsewhere = frozenset().union(*users), frozenset().union(*[axes for axes in shapes if axis not in axes])
        for first, second in itertools.combinations(t.in_order(every - {axis}), 2):
            left = frozenset().union(*[axes for axes in users if second not in axes])
            right = frozenset().union(*[axes for axes in users if second in axes])
            if first not in right:
                yield Product(total, factors, left, right, (left & right & frozenset(total.over)) - elsewhere)


def _usual_operands(node: Node) -> Iterable[Node]:
    if isinstance(node, Stepwise):
        return [node.recurrence]
    return node.children[::2] if b.is_op(node, Op.RARELY) else operands_of(node)


def _stands_alone(total: Reduce) -> bool:
    """Whether its factors could be tensors of their own, which no recurrence fills and no join pads."""
    if any(isinstance(axis, Own) or mean_matches(axis) for axis in (*total.axes, *total.over)):
        return False
    return not any(isinstance(node, Piece) and node.recurrent for node in nodes_under(at_once((total,))))


def possible_products(region: Region) -> list[Product]:
    """Among the sums that a kernel takes in every call."""
    nodes = nodes_under(region.children, _usual_operands)
    loops = [node for node in nodes if type(node) is Reduce]
    sums = [loop for loop in loops if loop.fold is Fold.SUM and len(loop.axes) + len(loop.over) > 2]
    ways = [way for total in sums for way in _ways(total)]
    if not ways or any(isinstance(node, Match) for node in nodes):
        return []
    guards = {loop: loop.guard for loop in loops if loop.guard}
    return [
        way
        for way in ways
        if _stands_alone(way.total)
        and not way.is_read_sparsely(guard for loop, guard in guards.items() if loop is not way.total)
    ]


def worth_taking(ways: Sequence[Product], values: Values, least_work: int, budget: int) -> list[Product]:
    """At these sizes, the way to take each sum that needs the least memory, if it gains anything."""

    def cases(axes: AxisSet) -> int:
        return math.prod([size_in(values, axis.size) for axis in axes])

    def entries(way: Product) -> list[int]:
        return [cases(axes) for axes in (way.left, way.right, way.result)]

    room = max([budget, *[value.numel() for value in values.values() if isinstance(value, Tensor)]])
    best: dict[Node, Product] = {}
    for way in sorted(ways, key=lambda way: sum(entries(way))):
        gains = cases(way.left | way.right) > least_work + _WORK_PER_ENTRY * sum(entries(way))
        if gains and max(entries(way)) <= room and way.has_floats(values):
            best.setdefault(way.total, way)
    return list(best.values())


def _as_laid_out(axes: AxisSet, reader: Node, values: Values) -> list[Axis]:
    """In the order in which they lie in the tensors that are read, so that kernels need not transpose."""
    loads = [node for node in nodes_under([reader]) if isinstance(node, Load) and node.source in values]
    strides: dict[Axis | None, int] = {}
    for load in sorted(loads, key=lambda load: values[load.source].numel()):  # so that the largest decides
        strides.update(zip(map(b.walked_axis, load.indices), values[load.source].stride()))
    return sorted(t.in_order(axes), key=lambda axis: (axis.role != t.BATCH, -strides.get(axis, 1)))


def _as_tensor(value: Node, axes: AxisSet, values: Values) -> tuple[Node, Sequence[Node]]:
    """With the axes of its dimensions. A tensor that is read whole needs no copy."""
    if type(value) is Load and value.source in values and len(value.indices) == len(axes):
        shape = [size_in(values, index.size) if isinstance(index, Axis) else None for index in value.indices]
        if shape == [*values[value.source].shape]:
            return value.source, value.indices
    order = _as_laid_out(axes, value, values)
    dims = t.canonical(order)  # so that P(i) and P(j) are one tensor
    return Region(dims, substitute(value, dict(zip(order, dims)))), order


def _is_finite(value: Node) -> Node:
    return b.less(b.apply(Op.ABS, value), math.inf)


def _multiplied(factors: Sequence[Node]) -> Node:
    """NaN unless it is finite. Then no factor gets a gradient, which would be 0 times another."""
    if len(factors) < 2:
        return factors[0] if factors else const(1.0)
    is_finite = _is_finite(b.pairwise(b.mul, factors))
    return b.select(is_finite, b.pairwise(b.mul, [b.select(is_finite, own, 0) for own in factors]), math.nan)


def _taken(way: Product, values: Values) -> Node:
    total, numbers = way.total, t.in_order(way.left | way.right)
    (*sides, others), (*tests, other_tests) = way.shared_out(way.factors.values), way.shared_out(way.factors.tests)
    (left, first), (right, second) = (
        _as_tensor(b.select(b.all_of(own), _multiplied(side), 0.0), axes, values)
        for side, own, axes in zip(sides, tests, (way.left, way.right))
    )
    dims = _as_laid_out(way.result, total, values)
    subscripts = tuple([tuple(map(numbers.index, axes)) for axes in (first, second, dims)])
    body = _multiplied([b.load(t.whole(contraction.summed_where_finite, subscripts, left, right), dims), *others])
    over, guard = [axis for axis in total.over if axis not in way.summed], b.all_of(other_tests)
    usual = b.reduce(Fold.SUM, over, guard, body) if over else b.select(guard, body, 0.0)
    # Padding may be NaN. Outside the masks that lie around the sum, any harmless number will do.
    around = b.all_of(mask for mask in way.factors.masks if mask not in way.factors.tests and mask.axes <= total.axes)
    usual = b.select(around, usual, 1.0)
    return Stepwise(b.select(b.invert(_is_finite(usual)), total, usual, Op.RARELY), total)


def with_products(region: Region, ways: Sequence[Product], values: Values) -> Region:
    taken: dict[Node, Node] = {way.total: _taken(way, values) for way in ways}
    return with_parts(region, lambda parts: rewritten_in_pairs(parts, lambda old, new: taken.get(old, new)))
