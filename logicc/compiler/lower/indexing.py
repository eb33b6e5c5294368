"""Lowers indexing: views where the indices are axes, and one gather for all the rest."""

from __future__ import annotations

from collections.abc import Sequence

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, axes_of
from logicc.compiler.graph.tensors import Axis, Const, Select, const, gathers
from logicc.compiler.lower.banks import Banks, members
from logicc.compiler.lower.layout import Ref, permuted
from logicc.compiler.runtime import lookup
from logicc.compiler.runtime.site import Site

LEAST_BATCH = 3
_WASTED_ROWS = 4  # a source serves as a bank, without a gather, while it has at most this many rows per use


def view_axis(index: Node) -> Axis | None:
    base = index.base if isinstance(index, t.Offset) else index
    return base if isinstance(base, Axis) else None


class Indexing(Banks):
    def selected(self, node: Select) -> Ref:
        first, last = node.indices[:-1], node.indices[-1] if node.indices else None
        if last and last.fixed and last.axes and not view_axis(last) and not last.axes & axes_of(first):
            rows = t.select(node.source, first, node.site)
            if not all(index.fixed for index in first):  # whole rows and then columns beat single entries
                axes = t.in_order(rows.axes)
                node = Select(t.Closed(axes, rows), (*axes, last), node.site)
        op, site = self.value(node.source).op, node.site or Site.NOWHERE
        if len(node.indices) > 1 and isinstance(node.source, t.Table | t.Output) and gathers(node.indices):
            op = self.emit(lookup.with_rank, op, len(node.indices), site)
        dims = list(range(len(node.indices)))
        for dim, index in reversed(list(enumerate(node.indices))):  # first, so that what follows is smaller
            if isinstance(index, Const):
                op = self.emit(lookup.entry, op, dim, index.value, site)
                dims.remove(dim)
        views: dict[int, Axis] = {}
        for place, dim in enumerate(dims):
            axis = view_axis(index := node.indices[dim])
            if axis is not None and axis not in views.values():
                views[dim] = axis
                if index is not axis or axis.size is not t.size_of(node.source, dim):
                    start = index.start if isinstance(index, t.Offset) else const(0)
                    op = self.emit(lookup.window, op, place, self.value(start).op, self.value(axis.size).op, site)
        kept, gathered = tuple(views.values()), [dim for dim in dims if dim not in views]
        if not gathered:
            return Ref(op, kept)
        indices = [self.value(node.indices[dim]) for dim in gathered]
        extra = tuple([axis for axis in self.order_for(indices) if axis not in kept])
        shared = any(axis in kept for index in indices for axis in index.axes)
        if len(gathered) == 1 and not extra and len(indices[0].axes) == len(kept):
            return Ref(self.emit(lookup.pick, op, dims.index(gathered[0]), self.aligned(indices[0], kept)), kept)
        order = tuple([dims.index(dim) for dim in (*gathered, *views)])
        if order != tuple(range(len(order))):
            op = (
                self.moved(op, order) if extra and not shared and len(gathered) == 1 else self.emit(permuted, op, order)
            )
        aligned = [self.aligned(index, extra + kept if shared else extra, explicit=True) for index in indices]
        return Ref(self.emit(lookup.gather, op, len(extra), len(kept), shared, *aligned), extra + kept)

    def select_all(self, nodes: Sequence[Select]) -> None:
        """Selections that differ only in literal indices become one, along a member axis, if that pays."""
        first = nodes[0]
        site = first.site or Site.NOWHERE
        columns = {
            dim: [node.indices[dim].fields[0] for node in nodes]
            for dim, index in enumerate(first.indices)
            if any(node.indices[dim] is not index for node in nodes)
        }
        source, indices = first.source, list(first.indices)
        for dim, column in columns.items():
            limit = t.size_of(source, dim)
            if not isinstance(limit, Const) or not 0 <= min(column) <= max(column) < limit.value:
                blamed = nodes[column.index(max(column))].site or site
                source = t.Same(lookup.spanning, (source, *map(const, (dim, min(column), max(column)))), blamed)
        dim, column = next(iter(columns.items()))
        rows = getattr(t.size_of(source, dim), "value", max(column) + 1)
        if len(columns) == 1 and rows <= _WASTED_ROWS * len(nodes):
            indices[dim] = members(rows)
            self.deposit(nodes, self.selected(Select(source, tuple(indices), site)), column)
            return
        if len(nodes) < LEAST_BATCH:
            return
        for dim, column in columns.items():
            indices[dim] = t.select(t.table(column), [members(len(nodes))])
        self.deposit(nodes, self.selected(Select(source, tuple(indices), site)))
