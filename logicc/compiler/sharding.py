"""Rows that are split across ranks. Axes stay global; each rank works on its own window of one of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from logicc.compiler import collectives
from logicc.compiler import tensors as t
from logicc.compiler.formulas import Atom
from logicc.compiler.nodes import Node, substitute, walk
from logicc.compiler.tensors import Axis, Gathered, Total


def _own(axis: Axis) -> tuple[Axis, Node]:
    """This rank's part of a sharded axis, and the global position along it."""
    counts = axis.size.children[0]
    local = Axis(t.size(collectives.own_length, counts), axis.tag, axis.rank)
    return local, t.offset(local, t.size(collectives.own_start, counts))


def _on_own_rows(parts: Any, axis: Axis) -> tuple[Axis, Any]:
    """Restrict an axis to this rank's rows, which are then read without being gathered."""
    local, position = _own(axis)

    def ungathered(node: Node, visit: Callable[[Any], Any]) -> Node | None:
        if not (isinstance(node, Atom | t.Select) and isinstance(node.source, Gathered)):
            return None
        own, dim = node.source.operands[0], node.source.dim
        if len(node.indices) <= dim or node.indices[dim] is not axis or t.size_of(node.source, dim) is not axis.size:
            return None
        indices = (*visit(node.indices[:dim]), local, *visit(node.indices[dim + 1 :]))
        return node.rebuilt((own, indices, *node.fields[2:]))

    return local, substitute(parts, {axis: position}, ungathered)


def local_calls(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """Run each model on this rank's rows alone. Its table is gathered only if a rule reads other ranks' rows."""
    done: dict[Node, Node] = {}
    for node in sorted(walk(roots), key=lambda node: node.serial):
        if isinstance(node, t.Output) and any(isinstance(axis.size, Total) for axis in node.call.dims):
            call = node.call
            dim, axis = next((dim, axis) for dim, axis in enumerate(call.dims) if isinstance(axis.size, Total))
            local, leaves = _on_own_rows(substitute(call.leaves, done), axis)
            own = t.Call(call.model, (*call.dims[:dim], local, *call.dims[dim + 1 :]), call.layout, leaves)
            done[node] = t.gathered(t.Output(own, *node.fields[1:]), axis.size.children[0], dim)
    return substitute(roots, done)


def distributed(cases: Any, job: Any) -> Node | None:
    """An outermost reduction over sharded rows: each rank reduces its own, and the parts are merged."""
    axis = next((axis for axis in job.over if isinstance(axis.size, Total)), None)
    if axis is None or job.axes or job.mask is not None or not job.reducer.regroups:
        return None
    local, (guards, body) = _on_own_rows((job.guards, job.body), axis)
    own = replace(job, over=tuple([local if other is axis else other for other in job.over]), guards=guards, body=body)
    # Ranks may tile differently, so whatever they exchange is exchanged first, in one order.
    needed = [
        node for node in walk(cases.variant(tiles=False, shares=False).partials(own, ())) if isinstance(node, Gathered)
    ]
    counts = t.Once(collectives.one_each, (), None)
    parts = [t.after(needed, part) for part in cases.variant(shares=False).partials(own, ())]
    cases.facts.notes["each rank reduces its own rows"] = None
    return cases.merged(job, [t.gathered(part, counts, 0) for part in parts], ())


def own_rows(result: Node, axes: Sequence[Axis]) -> Node:
    """This rank's rows of a result that has some for every row."""
    if not axes or not isinstance(axes[0].size, Total):
        return result
    local, position = _own(axes[0])
    return t.Closed((local,), t.select(result, [position]))
