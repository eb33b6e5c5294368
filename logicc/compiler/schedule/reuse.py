"""Lets a short loop hand its costly values to the later loops over the same cases, such as its own backward pass."""

from __future__ import annotations

from collections.abc import Sequence

from logicc.compiler.graph.nodes import Node, substitute
from logicc.compiler.graph.tensors import TILE, Axis
from logicc.compiler.ir import build as b
from logicc.compiler.ir.nodes import Apply, Check, Fold, Load, Op
from logicc.compiler.schedule.blocks import Nest, Step, read_in
from logicc.compiler.schedule.facts import Facts
from logicc.compiler.schedule.lanes import cycles_in_lanes

_MOST_VECTORS = 256  # of one value, which then stay in the first cache
_WORTH_SAVING = 8.0  # cycles


def with_values_reused(steps: Sequence[Step], facts: Facts, lanes: Axis | None = None) -> None:
    """After the lanes are chosen. `lanes` is the axis of those around these steps."""
    for nest in steps:
        if isinstance(nest, Nest) and not nest.for_each_lane:
            own = nest.axis if nest.in_lanes else lanes
            loops = [step for step in nest.body if isinstance(step, Nest) and _is_short(step, own, facts)]
            for position, loop in enumerate(loops):
                _recall(loop, [other for other in loops[:position] if _covers(other, loop)], own or loop.axis, facts)
            with_values_reused(nest.body, facts, own)


def _is_short(loop: Nest, lanes: Axis | None, facts: Facts) -> bool:
    if loop.order or loop.for_each_lane or loop.axis.role == TILE or not (lanes or loop.in_lanes):
        return False
    return facts.number(loop.axis.size) <= _MOST_VECTORS * (facts.lanes if loop.in_lanes else 1)


def _covers(first: Nest, later: Nest) -> bool:
    """Whether the first loop comes to each case of the later one. One that looks for any case may stop early."""
    may_stop = all(node.fold is Fold.ANY for node in first.reductions) and bool(first.reductions)
    is_alike = first.axis is later.axis or first.axis.size is later.axis.size and _sums_exponentials(first)
    return is_alike and first.guard in (None, later.guard) and not may_stop


def _sums_exponentials(loop: Nest) -> bool:
    """As a softmax does, along an axis of its own. Comparing all loops of one length would take too long."""
    return any(b.is_op(node.body, Op.EXP) for node in loop.reductions)


def _as_in(loop: Nest, earlier: Nest) -> dict[Node, Node]:
    """The values of an earlier loop, each by the node that stands for it in this one, whose axis may be another."""
    own = tuple([step for step in earlier.body if isinstance(step, Apply | Load | Check)])
    return dict(zip(own if earlier.axis is loop.axis else substitute(own, {earlier.axis: loop.axis}), own))


def _recall(loop: Nest, earlier: Sequence[Nest], lanes: Axis, facts: Facts) -> None:
    sources = {step: (nest, own) for nest in earlier for step, own in _as_in(loop, nest).items()}
    cycles: dict[Node, float] = {}  # to work out each value that an earlier loop has
    for step in loop.body:
        if not isinstance(step, Nest) and step in sources:
            below = max([cycles.get(child, 0) for child in step.children], default=0)
            cycles[step] = below + cycles_in_lanes(step, lanes, facts)
    needed, body = set(read_in(loop.reductions)), list[Step]()
    for step in reversed(loop.body):
        if not isinstance(step, Nest) and step in cycles:
            if step not in needed:
                continue
            # A function of a negated logit reads the logit itself.
            if cycles[step] >= _WORTH_SAVING and lanes in step.axes and not b.is_op(step, Op.NEG):
                nest, own = loop.recalled[step] = sources[step]
                nest.saved[own] = None
                continue
        body.append(step)
        needed.update(read_in([step]))
    loop.body = body[::-1]
