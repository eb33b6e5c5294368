"""A join as one pass over its cases, each of which goes into the bin that its key names.

`sum(y[v] for e where key[e] == u)` would look at every edge for each u. With `key[e]` in the place of u, its body
depends on the edge alone, and one pass fills a table for all u. Nothing is sorted, so new edges cost nothing extra.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, substitute, walk
from logicc.compiler.graph.tensors import Axis, Const, const
from logicc.compiler.ir import build as b
from logicc.compiler.ir.build import Guard
from logicc.compiler.ir.nodes import (
    VALUES,
    Axes,
    Bins,
    Check,
    Fold,
    Load,
    Match,
    Op,
    Own,
    Ranking,
    Reduce,
    Table,
    nodes_under,
    rewritten,
)
from logicc.compiler.runtime import lookup

_MOST_ROUNDS = 8  # of a ranking, each of which takes two passes on a GPU and in torch
_FEW_KEYS = 64  # for which looking at every case is no worse than a join


def reads_own_rows(node: Node) -> bool:
    return any(isinstance(axis, Own) for axis in node.axes)


def for_each_case(value: Node, axis: Axis, positions: Mapping[Node, Node]) -> Node:
    """`value` at new `positions`. What does not change along `axis` is still computed only once, into a table."""
    outer = [own for own in positions if isinstance(own, Axis) and own is not axis]

    def moved(node: Node, visit: Callable[[Node], Node]) -> Node | None:
        if isinstance(node, t.Offset):
            return b.add(visit(node.base), node.start) if node.base in positions else None
        if isinstance(node, Load) and isinstance(node.source, Table) and not node.source.axes:
            return None
        dims = tuple([own for own in outer if own in node.axes])
        if isinstance(node, VALUES) and dims and axis not in node.axes and not reads_own_rows(node):
            return b.load(b.table(dims, [node], 1), map(visit, dims))
        if isinstance(node, Load) and not isinstance(node.source, Table | Axis):
            return node.changed(indices=tuple([_checked(node, dim, visit) for dim in range(len(node.indices))]))
        return None

    return substitute(value, positions, moved)


def _checked(load: Load, dim: int, visit: Callable[[Node], Node]) -> Node:
    """An axis as an index must be inside, which nothing would check once it is read from a table."""
    old, new = load.indices[dim], visit(load.indices[dim])
    if new is old or not isinstance(old, Axis | t.Offset):
        return new
    size = t.Size(lookup.dimension, (load.source, const(dim)), load.site)
    return Check(b.both(b.at_most(0, new), b.less(new, size)), new, new, lookup.outside, (size,), load.site)


class Join(NamedTuple):
    """The cases whose `key` is the position along `group`."""

    match: Match
    key: Node
    group: Axis

    @property
    def position(self) -> Node:
        """The group of a case. It is inside its axis even where the key matches none."""
        return b.select(self.has_group, b.apply(Op.INT, self.key), 0)

    @property
    def has_group(self) -> Node:
        whole = b.apply(Op.INT, self.key)
        return b.both(b.equal(whole, self.key), b.both(b.at_most(0, whole), b.less(whole, self.group.size)))

    def spans(self, node: Node) -> bool:
        """Whether a node has a value for each pair of a case and a group."""
        return self.group in node.axes and self.key.axes <= node.axes

    def is_like(self, other: Join) -> bool:
        """Whether both put the same cases into the same groups, if by other keys, as the two ends of edges do."""
        return self.group is other.group and self.key.axes == other.key.axes

    def moved(self, value: Node, known: Iterable[Node] = ()) -> Node:
        """The same value in each case's own group. The `known` tests hold there."""
        positions = {self.group: self.position, self.match: self.has_group, **dict.fromkeys(known, const(True))}
        return for_each_case(value, max(self.key.axes, key=lambda axis: axis.role), positions)


def _joins(nodes: Iterable[Node]) -> list[Join]:
    matches = [node for node in dict.fromkeys(nodes) if isinstance(node, Match)]
    return [Join(own, own.key, own.position) for own in matches if isinstance(own.position, Axis)]


def is_keyed(guard: Guard) -> bool:
    return bool(_joins(b.conjuncts(guard)))


def switches_of(guard: Guard) -> list[Node]:
    """The tests that keep all cases or none. Bins under one are taken to be needed seldom."""
    return [test for test in b.conjuncts(guard) if not test.axes and isinstance(test, Reduce)]


def _guard_of(node: Reduce | Ranking) -> Guard:
    return b.narrowed(node.guard, node.body) if isinstance(node, Reduce) and node.fold is Fold.ANY else node.guard


def join_of(node: Node) -> Join | None:
    """The one join that a reduction or a ranking walks the cases or the groups of, if one pass can do that."""
    if not isinstance(node, Reduce | Ranking) or reads_own_rows(node):
        return None
    over = frozenset(node.over)
    joins = [join for join in _joins(b.conjuncts(_guard_of(node))) if join.match.axes & over]
    if len(joins) != 1:
        return None
    (join,) = joins
    if len(join.key.axes & over) > 1 or join.group in join.key.axes:
        return None
    if isinstance(node, Ranking):
        return join if join.group in node.dims and node.count <= _MOST_ROUNDS else None
    return join if node.fold is not Fold.FIRST_MAX else None


def fits_bins(roots: Iterable[Node]) -> bool:
    """Whether nothing is left that looks at every pair of a case and a group, as a recurrence over the cases would."""
    nodes = list(walk(roots))
    for match in [node for node in nodes if isinstance(node, Match) and not isinstance(node.position, Axis)]:
        count = t.case_count(match.position.axes)
        if not isinstance(count, Const) or count.value > _FEW_KEYS:
            return False
    joins = _joins(nodes)
    for node in nodes if joins else ():
        own = join_of(node)
        for join in joins:
            if join.spans(node):
                if own and own.group not in node.over:  # type: ignore[attr-defined]
                    return False
            elif any(map(join.spans, node.children)) and not (own and own.is_like(join)):
                return False
    return True


class Binning:
    """Rewrites each reduction over a join. `table` gives the value of some bins along an axis."""

    def __init__(self, table: Callable[[Bins, Axis], Node]) -> None:
        self.table = table
        self.counted: set[tuple[Axes, Guard]] = set()  # the cases that some sum counts
        self.has_cases: dict[Node, set[Node]] = {}  # the tests that a group has any case, each with the cases' guard

    def rewritten(self, roots: tuple[Node | None, ...]) -> tuple[Node | None, ...]:
        sums = [node for node in nodes_under(filter(None, roots)) if isinstance(node, Reduce) and node.fold is Fold.SUM]
        self.counted = {(node.over, node.guard) for node in sums if b.is_number(node.body, 1)}

        def rewrite(node: Node) -> Node:
            return self.reduced(node, join) if isinstance(node, Reduce) and (join := join_of(node)) else node

        return rewritten(roots, rewrite)

    def moved(self, join: Join, guard: Guard, value: Node) -> tuple[Node, Node]:
        """The guard and a value, for each case. A case that is kept need not ask whether its group has any."""
        tests = b.conjuncts(guard)
        known = [test for test, own in self.has_cases.items() if own.issubset(tests)]
        return join.moved(b.all_of([join.match, *tests]) or join.match, known), join.moved(value, known)

    def reduced(self, node: Reduce, join: Join) -> Node:
        is_any = node.fold is Fold.ANY
        guard, body = self.moved(join, _guard_of(node), const(True) if is_any else node.body)
        if join.group in node.over:  # each case is in one group
            return b.reduce(node.fold, [axis for axis in node.over if axis is not join.group] or [b.one()], guard, body)
        (axis,) = join.key.axes.intersection(node.over)
        if inner := frozenset(node.over) - {axis}:
            tests = b.conjuncts(guard)
            own = b.all_of(test for test in tests if test.axes & inner)
            body = b.reduce(node.fold, [other for other in node.over if other in inner], own, body)
            guard = b.all_of(test for test in tests if not test.axes & inner) or guard
        if not is_any:
            return self.table(Bins(node.fold, join.group.size, axis, guard, join.position, body), join.group)
        # A maximum is quicker, unless the cases are counted anyway.
        fold = Fold.SUM if (node.over, node.guard) in self.counted else Fold.MAX
        count = Bins(fold, join.group.size, axis, guard, join.position, b.select(body, 1.0, 0.0))
        result = b.less(0, self.table(count, join.group))
        if not inner:
            self.has_cases[result] = set(b.conjuncts(_guard_of(node))) - {const(True)}
        return result


def as_table(bins: Bins, group: Axis) -> Node:
    """For a kernel. A table of all the bins of other axes keeps those loops outside the group's."""
    dims, total = (*t.in_order(bins.axes), group), b.load(bins, [group])
    return b.load(b.table(dims, [total], 1), dims) if bins.axes else total
