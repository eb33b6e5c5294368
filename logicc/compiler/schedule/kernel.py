"""The passes from a region to the steps of one kernel, in their order."""

from __future__ import annotations

from enum import Enum, auto

from logicc.compiler.graph.nodes import Node
from logicc.compiler.graph.tensors import const
from logicc.compiler.ir import bins
from logicc.compiler.ir import build as b
from logicc.compiler.ir.fields import without_unread_fields
from logicc.compiler.ir.gradient import Gradient, carriers, with_cases_shared
from logicc.compiler.ir.nodes import (
    Apply,
    Arriving,
    Axes,
    Loop,
    Match,
    Offer,
    Ranking,
    Reduce,
    Region,
    Store,
    nodes_under,
)
from logicc.compiler.schedule import nests, tables
from logicc.compiler.schedule.blocks import Step, ordered
from logicc.compiler.schedule.facts import Facts
from logicc.compiler.schedule.guards import without_rival_guards
from logicc.compiler.schedule.unread import without_unread_tables

RESULT, FACTOR = range(2)  # the fields of a kernel's result


class Job(Enum):
    VALUE = auto()
    BOTH = auto()  # a scalar, its gradient up to a factor, and that factor
    GRADIENT = auto()  # given the gradient of the result


def scheduled(region: Region, job: Job, facts: Facts, by_strides: bool = False) -> list[Step]:
    """`by_strides` puts the loop with the shortest steps through memory innermost, even if tables grow by it."""
    loops = (*region.dims, *region.over) if isinstance(region, Ranking) else region.dims
    parts = nests.specialised((region.body, region.guard if isinstance(region, Ranking) else None), facts)
    indices: tuple[Node, ...] = region.dims
    if any(isinstance(node, Match) for node in nodes_under(filter(None, parts))):
        binning = bins.Binning(bins.as_table)
        parts = nests.without_tables_for_rare_bins(binning.rewritten(nests.merged_sums(parts)))
        if join := bins.join_of(region):  # each case is offered to the ranking of its own group
            assert parts[0] is not None
            parts = binning.moved(join, parts[1], parts[0])[::-1]
            indices = tuple([join.position if axis is join.group else axis for axis in region.dims])
            loops = tuple([axis for axis in loops if axis is not join.group])
    parts = nests.with_branches(nests.laid_out_as_read(nests.without_idle_tables(parts, facts), facts))
    parts = without_unread_fields(parts)
    parts = without_rival_guards(nests.nested(nests.merged_sums(parts), facts, by_strides))
    sharing = tables.Sharing(keeps_reductions=job is not Job.VALUE, by_strides=by_strides)
    body, guard = [part and sharing.shared(part, loops) for part in parts]
    assert body is not None
    gradient = Gradient([tensor for tensor, form in facts.forms.items() if form.trained])
    if isinstance(region, Ranking):
        effects = _offers(loops, guard, Offer(indices, body, b.case_number(region.over)), len(region.over))
    elif job is Job.GRADIENT:
        effects = tuple(gradient.effects(region.dims, body, b.load(Arriving(), region.dims)))
    else:
        effects = tables.loops_over(region.dims, [Store(None, region.dims, RESULT, body)])
    if job is Job.BOTH:
        core = _core(body, gradient)
        factor = gradient.slope_of(body, core)
        if any(isinstance(node, Reduce) for node in nodes_under([factor])):
            effects += (Store(None, (), FACTOR, factor), *gradient.effects((), core, const(1.0)))
        else:
            effects += tuple(gradient.effects((), core, b.real(factor)))
    steps = ordered(tables.with_buffers(with_cases_shared(effects)))
    return without_unread_tables(steps) if job is Job.GRADIENT else steps


def _core(result: Node, gradient: Gradient) -> Node:
    """The one sum, say, through which all of a scalar's gradient passes.

    A mean or a root of that sum then only scales the gradient, which need not wait for the sum to be known.
    """
    core, frontier = result, {result}
    while frontier:
        node = max(frontier, key=lambda node: node.serial)
        core = node if len(frontier) == 1 else core
        if not isinstance(node, Apply):
            break
        frontier = frontier - {node} | {carrier for carrier in carriers(node) if gradient.is_active(carrier)}
    return core


def _offers(loops: Axes, guard: Node | None, effect: Node, ranked: int) -> tuple[Node, ...]:
    """The last loops walk the cases that are `ranked`."""
    dims, over = loops[:-ranked], loops[-ranked:]
    for axis, own in reversed(list(zip(over, nests.guards_by_loop(over, guard)))):
        effect = Loop(axis, own, (effect,), 0)
    return tables.loops_over(dims, [effect])
