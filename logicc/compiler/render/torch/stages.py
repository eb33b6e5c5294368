"""Splits a region at the calls of a user's own operators. Those run in torch, and kernels do the work around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, walk
from logicc.compiler.ir import build as b
from logicc.compiler.ir.nodes import (
    Apply,
    Axes,
    Check,
    Foreign,
    Load,
    Op,
    Piece,
    Plain,
    Reduce,
    Region,
    Stacking,
    Table,
    nodes_under,
    rewritten,
)
from logicc.compiler.render.torch.gathers import on_stack
from logicc.compiler.runtime.blocks import Block

_FEW_CALLS = 6  # past this many, a kernel for each takes too long to compile
_FEW_OPERANDS = 4  # a kernel works out each of them for every place in the stack


class Stages(NamedTuple):
    """The calls of a group share their work. Each may load from the groups before it, and so may the `rest`."""

    groups: list[list[Plain]]
    rest: Region


# The block takes the `Checks`, and then the values of those nodes.
Render = Callable[[Region | Stages, Sequence[Node]], Block]


def _is_arithmetic(node: Node) -> bool:
    return isinstance(node, Apply | Reduce | Check)


def _calls_in(root: Node) -> list[Foreign]:
    return [node for node in nodes_under([root]) if isinstance(node, Foreign)]


def _bare(operand: Node) -> Node:
    return operand.children[0] if b.is_op(operand, Op.REAL) else operand


def _by_kernel(dims: Axes, value: Node) -> Node:
    return b.load(Region(dims, value), dims)


def _at_place(place: t.Axis, operands: Sequence[Node]) -> Node:
    """Rows of one table of subformulas differ only in their index, so each place reads just its own."""
    rows = [_bare(operand) for operand in operands]
    loads = [row for row in rows if isinstance(row, Load) and isinstance(row.source, Table) and row.source.own]
    if len(loads) < len(rows) or len({(load.source, load.field) for load in loads}) > 1:
        return b.at_place(place, operands)
    return b.real(loads[0].changed(indices=(b.at_place(place, [load.indices[0] for load in loads]),)))


def staged(region: Region) -> Stages | None:
    """None unless a kernel can go on from the results of some calls."""
    outside = sorted(walk([region.body], _is_arithmetic), key=lambda node: node.serial)
    if type(region) is not Region or not any(isinstance(node, Foreign) for node in outside):
        return None
    nodes = sorted(walk([region.body], lambda n: _is_arithmetic(n) or isinstance(n, Foreign)), key=lambda n: n.serial)
    calls = _calls_in(region.body)
    one_by_one = len(calls) <= _FEW_CALLS and set(calls) <= set(nodes)
    # The axes that calls reduce come first, so that each call's result lies as the next one wants it.
    reduced = [axis for call in calls for axis in call.over]
    tensors: list[Plain] = []

    def loaded(node: Node) -> Node:
        if not isinstance(node, Foreign):
            return node
        dims = tuple(dict.fromkeys([axis for axis in (*reduced, *t.in_order(node.axes)) if axis in node.axes]))
        if one_by_one:
            call = _fed_by_kernel(node, dims, tensors)
        else:
            (call,) = rewritten((node,), _with_leaves_by_kernel)
        tensors.append(Plain(dims, call))
        return b.load(tensors[-1], dims)

    rest = Region(region.dims, *rewritten((region.body,), loaded, nodes if one_by_one else outside))
    return Stages([[tensor] for tensor in tensors] if one_by_one else [tensors], rest)


def _fed_by_kernel(call: Foreign, dims: Axes, results: Sequence[Node]) -> Foreign:
    """One kernel writes the tensor that the function takes, unless earlier calls have given all of that."""
    if all(getattr(_bare(operand), "source", None) in results for operand in call.operands):
        return call
    if isinstance(call, Stacking) and len(call.operands) <= _FEW_OPERANDS:
        place = t.Axis(t.const(len(call.operands)), "operand", t.SHORT)
        return on_stack(call, _by_kernel((place, *dims), _at_place(place, call.operands)), place)
    if not call.over:
        return call
    (cases,) = call.operands
    return call.changed(operands=(_by_kernel(tuple([a for a in (*call.over, *dims) if a in cases.axes]), cases),))


def _with_leaves_by_kernel(node: Node) -> Node:
    """One kernel writes the first rows of a table of subformulas, up to those that need a call."""
    if not (isinstance(node, Table) and node.own and len(node.pieces[0].bodies) == 1):
        return node
    leaves = tuple(takewhile(lambda piece: node.own not in piece.axes and not _calls_in(piece), node.pieces))
    if not leaves:
        return node
    first = Table(leaves, 1, None)
    rows = t.Axis(b.piece_starts(first)[-1], ("leaves", first.serial), t.MEMBERS)
    body = b.real(_by_kernel((rows, *t.in_order(first.axes)), b.load(first, (rows,))))
    return node.changed(pieces=(Piece((rows,), (body,), False), *node.pieces[len(leaves) :]))
