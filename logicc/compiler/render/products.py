"""Takes the large sums of products out of a region, as matrix products. Kernels do the work before and after those.

The choice is made for each shape of call, since a small sum is quicker as loops in the region's one kernel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import AxisSet, Node, axes_of, substitute
from logicc.compiler.graph.tensors import Axis, const
from logicc.compiler.ir import build as b
from logicc.compiler.ir.build import Guard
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
)
from logicc.compiler.normal.joins import mean_matches
from logicc.compiler.render.torch.shortcuts import at_once
from logicc.compiler.runtime import contraction
from logicc.compiler.schedule.facts import size_in
from logicc.compiler.semantics.cases import projected

_WORK_PER_ENTRY = 8  # multiplications, from which a product repays the writing and reading of its three tensors
Roots = tuple[Node | None, ...]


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

    def kept(self, axes: AxisSet) -> Guard:
        """Where a case that counts has these positions. Anything else may be NaN, which a 0 would not keep out."""
        return projected(b.all_of([*self.masks, *self.tests]), axes)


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

    def is_read_sparsely(self, guards: Iterable[Node]) -> bool:
        """Whether a mask over pairs picks among the results. Loops skip what it leaves out, which may be nearly all."""
        loads = [node for node in nodes_under(guards) if isinstance(node, Load) and node.axes.isdisjoint(self.summed)]
        return any(load.axes & (self.left - self.right) and load.axes & (self.right - self.left) for load in loads)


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


def _usual_operands(for_kernels: bool) -> Callable[[Node], Iterable[Node]]:
    def operands(node: Node) -> Iterable[Node]:
        if isinstance(node, Stepwise):
            return [node.recurrence if for_kernels else node.at_once]
        return node.children[::2] if b.is_op(node, Op.RARELY) else operands_of(node)

    return operands


def _stands_alone(total: Reduce) -> bool:
    """Whether its factors could be tensors of their own, which no recurrence fills and no join pads."""
    if any(isinstance(axis, Own) or mean_matches(axis) for axis in (*total.axes, *total.over)):
        return False
    return not any(isinstance(node, Piece) and node.recurrent for node in nodes_under(at_once((total,))))


def possible_products(roots: Roots, for_kernels: bool) -> list[Product]:
    """Among the sums that every call takes."""
    nodes = nodes_under(filter(None, roots), _usual_operands(for_kernels))
    loops = [node for node in nodes if type(node) is Reduce]
    ways = [
        way for loop in loops if loop.fold is Fold.SUM and len(loop.axes) + len(loop.over) > 2 for way in _ways(loop)
    ]
    if not ways or any(isinstance(node, Match) for node in nodes):
        return []
    guards = {loop: loop.guard for loop in loops if loop.guard}
    return [
        way
        for way in ways
        if _stands_alone(way.total)
        and not way.is_read_sparsely(guard for loop, guard in guards.items() if loop is not way.total)
    ]


def _has_floats(total: Reduce, values: dict[Node, Any]) -> bool:
    """Sums of integers stay loops, which keep all their digits."""
    nodes = nodes_under([total], lambda node: [node.recurrence] if isinstance(node, Stepwise) else carriers(node))
    tensors = [values[node] for node in nodes if isinstance(values.get(node), Tensor)]
    return any(b.is_op(node, Op.REAL) for node in nodes) or any(tensor.is_floating_point() for tensor in tensors)


def worth_taking(ways: Sequence[Product], values: dict[Node, Any], least_work: int, budget: int) -> list[Product]:
    """At these sizes, the way to take each sum that needs the least memory, if it gains anything."""

    def cases(axes: AxisSet) -> int:
        return math.prod([size_in(values, axis.size) for axis in axes])

    def entries(way: Product) -> list[int]:
        return [cases(axes) for axes in (way.left, way.right, way.result)]

    if any(type(cases(way.left | way.right)) is not int for way in ways):  # a tracer's sizes are not to be compared
        return []
    room = max([budget, *[value.numel() for value in values.values() if isinstance(value, Tensor)]])
    best: dict[Node, Product] = {}
    for way in sorted(ways, key=lambda way: sum(entries(way))):
        gains = cases(way.left | way.right) > least_work + _WORK_PER_ENTRY * sum(entries(way))
        if gains and max(entries(way)) <= room and _has_floats(way.total, values):
            best.setdefault(way.total, way)
    return list(best.values())


def _as_laid_out(axes: AxisSet, reader: Node, values: dict[Node, Any]) -> list[Axis]:
    """In the order in which they lie in the tensors that are read, so that kernels need not transpose."""
    loads = [node for node in nodes_under([reader]) if isinstance(node, Load) and node.source in values]
    strides: dict[Axis | None, int] = {}
    for load in sorted(loads, key=lambda load: values[load.source].numel()):  # so that the largest decides
        strides.update(zip(map(b.walked_axis, load.indices), values[load.source].stride()))
    return sorted(t.in_order(axes), key=lambda axis: (axis.role != t.BATCH, -strides.get(axis, 1)))


def _as_tensor(value: Node, axes: AxisSet, values: dict[Node, Any]) -> tuple[Node, Sequence[Node]]:
    """With the axes of its dimensions. A tensor that is read whole needs no copy."""
    if type(value) is Load and value.source in values and len(value.indices) == len(axes):
        shape = [size_in(values, index.size) if isinstance(index, Axis) else None for index in value.indices]
        if shape == [*values[value.source].shape]:
            return value.source, value.indices
    order = _as_laid_out(axes, value, values)
    dims = t.canonical(order)  # so that X[i] and X[j] are one tensor
    return Region(dims, substitute(value, dict(zip(order, dims)))), order


def _product_of(factors: Sequence[Node]) -> Node:
    return b.pairwise(b.mul, factors or [const(1.0)])


def _keeps_every_position(masks: Sequence[Node], values: dict[Node, Any]) -> bool:
    """`i != j` does, so its sides need no masked copies."""
    sides = [side for mask in masks for side in mask.children]
    is_one_test = len(set(masks)) == 1 and b.is_op(masks[0], Op.NE) and sides[0] is not sides[1]
    return is_one_test and all(isinstance(side, Axis) and size_in(values, side.size) > 1 for side in sides)


def _taken(way: Product, values: dict[Node, Any]) -> Node:
    factors, tensors, numbers = way.factors, [], t.in_order(way.left | way.right)
    if not factors.tests and _keeps_every_position(factors.masks, values):
        factors = factors._replace(masks=[])
    inside = [factor for factor in factors.values if factor.axes & way.summed]
    on_left = [factor for factor in inside if factor.axes <= way.left]
    for axes, own in ((way.left, on_left), (way.right, [factor for factor in inside if factor not in on_left])):
        tensors.append(_as_tensor(b.select(factors.kept(axes), _product_of(own), 0.0), axes, values))
    (left, first), (right, second), dims = *tensors, _as_laid_out(way.result, way.total, values)
    subscripts = tuple([tuple(map(numbers.index, axes)) for axes in (first, second, dims)])
    result = b.load(t.whole(contraction.summed, subscripts, left, right), dims)
    rest = [result, *[factor for factor in factors.values if factor not in inside]]
    over = [axis for axis in way.total.over if axis not in way.summed]
    guard = b.all_of(test for test in factors.tests if test.axes.isdisjoint(way.summed))
    body = _product_of([b.masked(factors.kept(axes_of([factor])), factor, 1.0) for factor in rest[1:]] + rest[:1])
    total = b.reduce(Fold.SUM, over, guard, body) if over else b.select(guard, body, 0.0)
    return b.masked(
        b.all_of(mask for mask in factors.masks if mask not in factors.tests and mask.axes <= total.axes), total, 1.0
    )


def with_products(roots: Roots, ways: Sequence[Product], values: dict[Node, Any]) -> Roots:
    """What is left may have further ones, which its own runner finds."""
    taken: dict[Node, Node] = {way.total: _taken(way, values) for way in ways}
    return rewritten_in_pairs(roots, lambda old, new: taken.get(old, new))
