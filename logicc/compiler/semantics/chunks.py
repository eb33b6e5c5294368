"""A long count for a GPU: short runs of its cases are counted side by side, and then their counts are added up.

The steps that must follow each other are far fewer, and the backward pass keeps a row only for each run.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, substitute
from logicc.compiler.graph.tensors import Axis
from logicc.compiler.ir import build as b
from logicc.compiler.ir.nodes import Fold, Load, Op, Piece, Region, Table, nodes_under, rewritten
from logicc.compiler.schedule import nests
from logicc.compiler.schedule.facts import Facts
from logicc.compiler.semantics import scaled
from logicc.compiler.semantics.chances import Tally

_CHUNK = 16  # cases. The tables of a block's chunks then fit in its shared memory
_LONG = 4 * _CHUNK


def _chunks(cases: int) -> int:
    return -(-cases // _CHUNK)


def in_chunks(region: Region, facts: Facts) -> Region:
    def is_long(node: Node) -> bool:
        return isinstance(node, Tally) and facts.length(node.pieces[1].dims[0]) >= _LONG

    if not any(map(is_long, nodes_under([region.body]))):
        return region
    joined = cache(_joined)

    def rewrite(node: Node) -> Node:
        if not (isinstance(node, Load) and isinstance(node.source, Tally) and is_long(node.source)):
            return node
        table = joined(node.source)
        last = node.changed(source=table, indices=(table.pieces[1].dims[0].size, *node.indices[1:]))
        return b.select(_never(node.source), 0.0, last)

    parts = nests.without_idle_tables(nests.specialised((region.body,), facts), facts)
    return region.changed(body=rewritten(parts, rewrite)[0])


def _never(tally: Tally) -> Node:
    """False. It walks the cases as the tally did, which makes the host check that they are inside their tensors."""
    step = tally.pieces[1].dims[0]
    loads = [node for node in nodes_under(tally.pieces[1].bodies) if isinstance(node, Load)]
    tests = []
    for load in loads:
        if load.source is not tally.own and any(b.walked_axis(index) is step for index in load.indices):
            inner = [axis for axis in t.in_order(load.axes) if axis is not step and axis not in tally.axes]
            tests.append(b.reduce(Fold.ANY, (step, *inner), b.less(step, 0), b.is_nan(load)))
    return b.pairwise(b.either, tests or [t.const(False)])


def _of_chunk(tally: Tally, chunk: Axis, count: Axis) -> Table:
    """The tally of one chunk's cases. Past the last case, a row repeats the one before it."""
    (first, rest), own, place = tally.pieces, b.own_rows(), b.new_axis(_CHUNK, "step")
    step, j = rest.dims
    case = b.add(b.mul(chunk, _CHUNK), place)
    inside = b.apply(Op.MIN, case, b.sub(step.size, 1))

    def from_own_rows(node: Node) -> Node:
        is_own = isinstance(node, Load) and node.source is tally.own
        return node.changed(source=own, indices=(place, node.children[2])) if is_own else node

    def shifted(node: Node, _: object) -> Node | None:
        return b.add(inside, node.start) if isinstance(node, t.Offset) and node.base is step else None

    bodies = substitute(rewritten(rest.bodies, from_own_rows), {step: inside, j: count}, shifted)
    start = Piece((b.one(), count), substitute(first.bodies, {j: count}), False)
    kept = [b.select(b.less(case, step.size), body, b.load(own, (place, count), i)) for i, body in enumerate(bodies)]
    return Table((start, Piece((place, count), tuple(kept), True)), 1, own)


def _joined(tally: Tally) -> Table:
    """Row i has the chance of each count among i chunks."""
    first, (step, j) = tally.pieces[0], tally.pieces[1].dims
    chunk, own = b.new_axis(t.size(_chunks, step.size), "chunk"), b.own_rows()
    inner, listed, added, beyond = (b.new_axis(t.size(min, j.size, _CHUNK + 1), "count") for _ in range(4))
    like = replace(scaled.known(True, len(first.bodies) > 1), stray=1, may_vanish=tally.may_vanish)
    last = scaled.loaded(_of_chunk(tally, chunk, inner), (_CHUNK, listed), like)
    chunks, turn = b.table((chunk, listed), scaled.fields_of(last), 1), b.new_axis(chunk.size, "chunk")
    # The highest count stands for itself or more, so it is also reached from the counts `beyond` the exact one.
    before = b.add(b.sub(j, added), beyond)
    ways = b.select(b.equal(j, b.sub(j.size, 1)), b.add(added, 1), 1)
    # From the end, since a table that is merely walked through would be computed where it is read, one row at a time.
    other = scaled.loaded(chunks, (b.sub(b.sub(chunk.size, 1), turn), added), like)
    product = scaled.times(scaled.loaded(own, (turn, before), like), other)
    total = scaled.reduced(Fold.SUM, (added, beyond), b.both(b.at_most(added, j), b.less(beyond, ways)), product)
    return Table((first, Piece((turn, j), scaled.fields_of(total), True)), 1, own)
