"""Takes the padding out of a region's joins.

A join's axis is as long as its longest list. A kernel ends each loop early, but torch would hold every list at that
length. So one axis, along the entries of all the lists, takes the place of the join's and of those that pick a list.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, Rewriter, remembered, substitute
from logicc.compiler.graph.tensors import Axis, const
from logicc.compiler.ir import build as b
from logicc.compiler.ir.build import Guard
from logicc.compiler.ir.nodes import (
    OWN_NODES,
    VALUES,
    Axes,
    Check,
    Fold,
    Foreign,
    Load,
    Op,
    Own,
    Part,
    Piece,
    Plain,
    Ranking,
    Reduce,
    Region,
    Stepwise,
    Table,
    nodes_under,
)
from logicc.compiler.normal.joins import mean_matches
from logicc.compiler.render.torch.operations import folded
from logicc.compiler.runtime import lists, lookup
from logicc.compiler.runtime.rankings import best_apart
from logicc.compiler.runtime.site import Site
from logicc.compiler.schedule.nests import guards_by_loop

_WASTE, _SHORT_LIST = 32, 64  # a kernel is that many times faster for each case than torch


class Entries(NamedTuple):
    """The entries of all the lists of a join, along one `axis`."""

    axis: Axis
    lengths: Region
    positions: dict[Axis, Node]  # along the axes that pick a list, and last along the join's own

    def moved(self, value: Node) -> Node:
        """The same value, for each entry."""
        *outer, step = self.positions

        def at_entry(node: Node, visit: Callable[[Any], Any]) -> Node | None:
            if isinstance(node, t.Offset):
                return b.add(visit(node.base), node.start)
            if isinstance(node, VALUES) and step not in node.axes and not _reads_own_rows(node):  # once for each list
                dims = tuple([axis for axis in outer if axis in node.axes])
                return b.load(b.table(dims, [node], 1), visit(dims))
            if isinstance(node, Load) and not isinstance(node.source, Table | Axis):
                return node.changed(
                    indices=tuple([self.checked_index(node, dim, visit) for dim in range(len(node.indices))])
                )
            return None

        return substitute(value, self.positions, at_entry)

    def checked_index(self, load: Load, dim: int, visit: Callable[[Node], Node]) -> Node:
        """An axis as an index must be inside, which nothing would check once it is read from a table."""
        old, new = load.indices[dim], visit(load.indices[dim])
        if new is old or not isinstance(old, Axis | t.Offset):
            return new
        size = t.Size(lookup.dimension, (load.source, const(dim)), load.site)
        return Check(b.both(b.at_most(0, new), b.less(new, size)), new, new, lookup.outside, (size,), load.site)


def _reads_own_rows(node: Node) -> bool:
    return any(isinstance(axis, Own) for axis in node.axes)


def _length(step: Axis, guard: Guard) -> Node | None:
    """For the axis of a join, the length of each list."""
    for test in b.conjuncts(guard) if mean_matches(step) else ():
        if b.is_op(test, Op.LT) and test.children[0] is step and step not in test.children[1].axes:
            return test.children[1] if test.children[1].axes else None
    return None


def _entries(step: Axis, length: Node) -> Entries:
    outer = t.in_order(length.axes)
    lengths = Plain(outer, length)
    table = t.whole(lists.positions, lengths)
    axis = b.new_axis(t.Size(lookup.dimension, (table, const(1)), Site.NOWHERE), "entry", t.LONG)
    return Entries(axis, lengths, {own: b.load(table, (row, axis)) for row, own in enumerate((*outer, step))})


def whole_join(over: Axes, guard: Guard) -> Entries | None:
    """The first join among these axes whose lists are picked by the others alone."""
    for step in over:
        if (length := _length(step, guard)) and length.axes <= set(over):
            return _entries(step, length)
    return None


@cache
def _folding(fold: Fold) -> Callable[[Tensor | None, Tensor], Tensor]:
    return partial(folded, fold, (0,))


class _Unpadding(Rewriter):
    """From the outside in, since the lists of an inner join may be picked by the entries of an outer one."""

    @remembered
    def node(self, node: Node) -> Node:
        found = None
        if not isinstance(node, OWN_NODES):
            return node
        if isinstance(node, Stepwise):
            return self.rewritten(node.at_once)
        if isinstance(node, Reduce) and not _reads_own_rows(node):
            found = self.reduced(node)
        elif isinstance(node, Foreign | Part) and not _reads_own_rows(node):
            call, position = (node.whole, node.position) if isinstance(node, Part) else (node, 0)
            if len(call.over) == 1 and _length(call.over[0], call.guard):
                found = _result(*self.by_list(call.function, call.over[0], call.guard, call.operands), position)
        return found or super().node(node)

    def reduced(self, node: Reduce) -> Node | None:
        guard = node.body if node.fold is Fold.ANY and node.guard is None else node.guard
        steps = [axis for axis in node.over if _length(axis, guard)]
        if not steps:
            return None
        if entries := whole_join(node.over, guard):
            over, free = (
                (*[axis for axis in node.over if axis not in entries.positions], entries.axis),
                t.in_order(node.axes),
            )
            flat = Reduce(node.fold, over, guard and entries.moved(guard), entries.moved(node.body))
            result = b.load(Plain(free, flat), free)  # only a region of its own can know the number of entries
        elif len(node.over) == 1:
            result = _result(*self.by_list(_folding(node.fold), steps[0], guard, (node.body,)), 0)
        else:
            order, result = [*[axis for axis in node.over if axis not in steps], *steps], node.body
            for axis, own in reversed(list(zip(order, guards_by_loop(order, guard)))):
                result = Reduce(node.fold, (axis,), own, result)
            return self.node(result)
        return b.differs(result, False) if node.fold is Fold.ANY else result

    @remembered
    def by_list(
        self, function: Callable[..., object], step: Axis, guard: Guard, operands: tuple[Node, ...]
    ) -> tuple[Node, Axes]:
        """The function's results as whole tensors, and their axes."""
        length = _length(step, guard)
        assert length is not None and guard is not None
        entries = _entries(step, length)
        rest = b.all_of(test for test in b.conjuncts(guard) if test is not b.less(step, length))
        others = t.in_order(frozenset().union(guard.axes, *[part.axes for part in operands]) - set(entries.positions))
        tensors = [part and Plain((entries.axis, *others), entries.moved(part)) for part in (rest, *operands)]
        return t.whole(lists.by_list, function, entries.lengths, *tensors), (*entries.lengths.dims, *others)


def _result(results: Node, axes: Axes, position: int) -> Node:
    return b.load(t.whole(operator.getitem, results, position), axes)


def unpadded(region: Region) -> Region:
    """The regions that this makes for the entries are unpadded in their turn, by their own runners."""
    if isinstance(region, Ranking) and len(region.over) == 1 and _length(region.over[0], region.guard):
        ranks = Foreign(partial(best_apart, region.count), (region.body,), region.over, region.guard, False)
        place = b.new_axis(region.count, "place")
        region = Region((*region.dims, place), b.at_place(place, [Part(ranks, i) for i in range(region.count)]))
    walked = [axis for node in nodes_under(region.children) if isinstance(node, Reduce | Foreign) for axis in node.over]
    return region.changed(body=_Unpadding().rewritten(region.body)) if any(map(mean_matches, walked)) else region


def pads_too_much(nodes: Sequence[Node], number: Callable[[Node], float]) -> bool:
    """A recurrence cannot end early. So beside one long list, even a kernel would spend its time on padding."""
    steps = [node.dims[0] for node in nodes if isinstance(node, Piece) and node.recurrent]
    means = [(axis, mean) for axis in steps if (mean := mean_matches(axis))]
    return any(number(axis.size) > _WASTE * number(mean) + _SHORT_LIST for axis, mean in means)
