"""Rewrites a region into nests of loops with one axis each, in the order that suits the tensors' strides."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, Visit, grouped, remembered, substitute, walk
from logicc.compiler.graph.tensors import Axis, const
from logicc.compiler.ir import build as b
from logicc.compiler.ir.bins import switches_of
from logicc.compiler.ir.deciding import decided
from logicc.compiler.ir.nodes import (
    VALUES,
    Apply,
    Bins,
    Check,
    Fold,
    Load,
    Op,
    Reduce,
    Stepwise,
    Table,
    nodes_under,
    rewritten,
)
from logicc.compiler.normal.joins import mean_matches
from logicc.compiler.schedule.facts import Facts

_FEW_READS = 2  # entries for each read, from which a table costs more than it saves
_HOLDS_A_TABLE = 100  # outweighs any stride, so that a table is made once for each case of its free axes


def specialised(roots: tuple[Node | None, ...], facts: Facts) -> tuple[Node | None, ...]:
    """Takes the forms that are meant for kernels, and drops the loops over a single component."""

    def rewrite(node: Node) -> Node:
        if isinstance(node, Stepwise):
            return node.recurrence
        if isinstance(node, Reduce) and node.guard is None and facts.settled.issuperset(node.over):
            return substitute(node.body, dict.fromkeys(node.over, const(0)))
        return node

    return rewritten(decided(roots, facts.settled), rewrite)


def with_branches(roots: tuple[Node | None, ...]) -> tuple[Node | None, ...]:
    """A rare choice becomes a guarded loop of one step. What it reads names that step, which keeps its work inside."""
    branches: dict[Node, _Branch] = {}

    def rewrite(node: Node) -> Node:
        if not b.is_op(node, Op.RARELY):
            return node
        test, then, otherwise = node.children
        branch = branches.get(test) or branches.setdefault(test, _Branch(test))
        branch.leave_outside(otherwise)
        return b.select(test, b.reduce(Fold.SUM, (branch.step,), test, branch.inside(then)), otherwise)

    return rewritten(roots, rewrite)


def _has_a_step(index: Node) -> bool:
    return b.is_op(index, Op.ADD) and getattr(index.children[1], "role", None) == t.TILE


def unmarked(index: Node) -> Node:
    """An index without the steps of the branches that it is in, which are 0."""
    return unmarked(index.children[0]) if _has_a_step(index) else index


class _Branch:
    def __init__(self, test: Node) -> None:
        self.step = b.new_axis(1, "rarely", t.TILE)
        self.outside: set[Node] = set()  # computed in any case
        self.memo: dict[object, object] = {}
        self.leave_outside(test)

    def leave_outside(self, node: Node) -> None:
        self.outside.update(walk([node], lambda part: isinstance(part, VALUES) and part not in self.outside))

    @remembered
    def inside(self, node: Node) -> Node:
        if not isinstance(node, VALUES):
            return node
        if node in self.outside or isinstance(node, Load) and not node.indices:
            return Apply(Op.WITHIN, (node, self.step))
        if isinstance(node, Load):
            first = node.indices[0]
            if _has_a_step(first):  # it is in an inner branch, and may have been read outside this one
                before = self.inside(node.changed(indices=(first.children[0], *node.indices[1:])))
                return Apply(Op.WITHIN, (before, first.children[1]))
            if isinstance(node.source, Table) and _is_elementwise(node.source):
                return self.inside(_inlined(node))  # the table may then not be needed at all
            return node.changed(indices=(b.add(node.indices[0], self.step), *node.indices[1:]))
        if isinstance(node, Apply):
            return Apply(node.op, tuple([self.inside(operand) for operand in node.operands]))
        return node.rebuilt([self.inside(field) if isinstance(field, Node) else field for field in node.fields])


def without_idle_tables(roots: tuple[Node | None, ...], facts: Facts) -> tuple[Node | None, ...]:
    """A table saves nothing if it is only walked through, and in one way, or if few of its entries are read."""

    def cases(axes: Iterable[Axis]) -> int:
        return math.prod(map(facts.length, axes))

    loads = [n for n in nodes_under(filter(None, roots)) if isinstance(n, Load) and isinstance(n.source, Table)]
    idle: set[Node] = set()
    for table, own in grouped(loads, lambda load: load.source).items():
        assert isinstance(table, Table)
        first, *others = ways = {load.indices: load.axes - table.axes for load in own}
        is_walked = not others and all(isinstance(index, Axis | t.Offset) for index in first)
        is_sparse = _FEW_READS * sum(map(cases, ways.values())) < cases(table.pieces[0].dims)
        if (is_walked or is_sparse) and table.trained and _is_elementwise(table):
            idle.update(own)
    return rewritten(roots, lambda node: _inlined(node) if node in idle else node)


def without_tables_for_rare_bins(roots: tuple[Node | None, ...]) -> tuple[Node | None, ...]:
    """They compute each case anew, so that the usual call neither fills a table for them nor adds up its gradient."""

    def anew(node: Node) -> Node:
        is_cheap = isinstance(node, Load) and isinstance(node.source, Table) and _is_elementwise(node.source)
        return _inlined(node) if is_cheap else node

    def rewrite(node: Node) -> Node:
        if not (isinstance(node, Bins) and switches_of(node.guard)):
            return node
        own = sorted(walk([node.body], lambda part: isinstance(part, Apply | Check)), key=lambda part: part.serial)
        return node.changed(body=rewritten((node.body,), anew, own)[0])

    return rewritten(roots, rewrite)


def laid_out_as_read(roots: tuple[Node | None, ...], facts: Facts) -> tuple[Node | None, ...]:
    """A table of a tensor's entries ends in the dimension that is contiguous in the tensor, as an image's rows are."""

    @cache
    def contiguous_dim(table: Table) -> int | None:
        dims = table.pieces[0].dims
        if not _is_elementwise(table) or any(axis.role == t.MEMBERS for axis in dims):
            return None
        for load in walk(table.pieces[0].bodies, lambda node: isinstance(node, Apply | Check)):
            if isinstance(load, Load) and load.source in facts.forms and load.axes.issuperset(dims):
                unit = facts.forms[load.source].unit
                return None if unit is None or load.indices[unit] not in dims else dims.index(load.indices[unit])
        return None

    def rewrite(node: Node) -> Node:
        if not isinstance(node, Load) or not isinstance(node.source, Table):
            return node
        if (dim := contiguous_dim(node.source)) is None:
            return node
        (piece,) = node.source.pieces
        dims, indices = ((*own[:dim], *own[dim + 1 :], own[dim]) for own in (piece.dims, node.indices))
        return node.changed(source=node.source.changed(pieces=(piece.changed(dims=dims),)), indices=indices)

    return rewritten(roots, rewrite)


def _inlined(load: Any) -> Node:
    (piece,) = load.source.pieces

    def shifted(node: Node, visit: Visit) -> Node | None:
        is_computed = isinstance(node, t.Offset) and not isinstance(visit(node.base), Axis | t.Offset)
        return b.add(*map(visit, node.children)) if is_computed else None

    return substitute(piece.bodies[load.field], dict(zip(piece.dims, load.indices)), shifted)


def _is_elementwise(table: Table) -> bool:
    nodes = list(walk(table.pieces[0].bodies, lambda node: isinstance(node, Apply | Check)))
    return (
        table.own is None
        and len(table.pieces) == 1
        and not any(isinstance(node, Reduce) and node.over[0].role != t.TILE for node in nodes)
        and not any(isinstance(node, Load) and isinstance(node.source, Bins) for node in nodes)
    )


def merged_sums(roots: tuple[Node | None, ...]) -> tuple[Node | None, ...]:
    """A sum of sums is one, whose loops can then take any order. A weight between them moves inside."""

    def rewrite(node: Node) -> Node:
        if not (isinstance(node, Reduce) and node.fold is Fold.SUM):
            return node
        weight, inner = const(1), node.body
        if b.is_op(inner, Op.MUL):
            weight, inner = sorted(inner.children, key=lambda factor: isinstance(factor, Reduce))
        if not (isinstance(inner, Reduce) and inner.fold is Fold.SUM and inner.axes.issuperset(node.over)):
            return node
        if any(isinstance(part, Reduce) for part in nodes_under([weight])) or inner.over[0].role == t.TILE:
            return node
        return b.reduce(
            Fold.SUM, (*node.over, *inner.over), b.narrowed(node.guard, inner.guard), b.mul(weight, inner.body)
        )

    return rewritten(roots, rewrite)


def _outermost_first(over: Sequence[Axis], parts: Sequence[Node], facts: Facts, by_strides: bool) -> list[Axis]:
    """The axis that takes the longest steps through memory goes outside, and a join's inside, where it ends early."""
    steps: dict[Axis, list[float]] = {axis: [] for axis in over}
    bonus = dict.fromkeys(over, 0)
    for node in nodes_under(parts):
        if isinstance(node, Table) and not by_strides:
            bonus.update({axis: _HOLDS_A_TABLE for axis in over if axis in node.axes})
        elif isinstance(node, Load):
            for index, stride in zip(node.indices, _strides(node.source, facts)):
                if (axis := b.walked_axis(index)) in steps:
                    steps[axis].append(math.log2(max(stride, 1)))
    # A short loop is cheapest outside, where it does not break up the long ones.
    means = {axis: sum(found) / max(len(found), 1) + 0.5 / facts.length(axis) for axis, found in steps.items()}
    return sorted(over, key=lambda axis: (mean_matches(axis) is not None, -bonus[axis] - means[axis]))


def _strides(source: Node, facts: Facts) -> Sequence[int]:
    if not isinstance(source, Table):
        return facts.values[source].stride() if source in facts.forms else ()
    lengths = [facts.length(axis) for axis in source.pieces[0].dims]
    return [math.prod(lengths[dim + 1 :]) for dim in range(len(lengths))]


def guards_by_loop(order: Sequence[Axis], guard: Node | None) -> list[Node | None]:
    """Each part of a guard belongs to the first loop at which it can be tested."""
    tests: list[list[Node]] = [[] for _ in order]
    for test in b.conjuncts(guard):
        tests[max([depth for depth, axis in enumerate(order) if axis in test.axes], default=0)].append(test)
    return [b.all_of(found) for found in tests]


def nested(roots: tuple[Node | None, ...], facts: Facts, by_strides: bool) -> tuple[Node | None, ...]:
    def rewrite(node: Node) -> Node:
        if not isinstance(node, Reduce) or len(node.over) == 1:
            return node
        order, result = _outermost_first(node.over, node.children, facts, by_strides), node.body
        for axis, guard in reversed(list(zip(order, guards_by_loop(order, node.guard)))):
            result = Reduce(node.fold, (axis,), guard, result)
        return result

    return rewritten(roots, rewrite)
