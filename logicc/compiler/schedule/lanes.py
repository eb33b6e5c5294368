"""Chooses the loop of each nest whose cases run side by side, by a rough count of cycles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from logicc.compiler.graph.nodes import Node
from logicc.compiler.graph.tensors import BATCH, TILE, Axis
from logicc.compiler.ir import build as b
from logicc.compiler.ir.nodes import Apply, Buffer, Check, Effect, Filled, Fold, Load, Offer, Op, Reduce, Slopes, Store
from logicc.compiler.normal.joins import mean_matches
from logicc.compiler.schedule.blocks import Nest, Step, nodes_in
from logicc.compiler.schedule.facts import Facts
from logicc.compiler.schedule.nests import unmarked

_CYCLES = {
    **dict.fromkeys((Op.EXP, Op.LOG, Op.LOG_OF_TRUTH, Op.SIGMOID, Op.EXP2_MANTISSA, Op.SIGMOID_MANTISSA), 8.0),
    Op.LOG_SIGMOID: 16.0, Op.DIV: 3.0, Op.POWER: 2.0,
}  # fmt: skip
_OPERATION, _ACCESS, _TURNED, _GATHER, _ACROSS_LANES, _LOOP = 0.5, 1.0, 6.0, 30.0, 10.0, 4.0
_UNEVEN, _RARE, _APART, _WORTH_A_SWAP = 3.0, 0.001, 1.05, 0.6
_SPARE_CYCLES, _SPARE_SHARE = 100_000, 1.25  # by which a small first call may be slower, for the sake of larger ones
_WIDEST_TURNED = 2**18  # columns, since each thread holds a vector of rows
Rows = tuple[Node, tuple[Node, ...]]  # a tensor, and all its indices but the last


def memory_of(node: Load | Store) -> Node | None:
    """The tensor or buffer that a load or store touches. None is the result."""
    memory = node.source if isinstance(node, Load) else node.target
    while isinstance(memory, Slopes | Filled):
        memory = memory.children[0]
    return memory


def slopes_loop(node: Load | Store) -> int | None:
    """None unless the node touches the gradient of a table."""
    memory = node.source if isinstance(node, Load) else node.target
    return memory.loop if isinstance(memory, Slopes) else None


def fields_used(buffer: Buffer, steps: Sequence[Step]) -> list[tuple[int, int | None]]:
    """Each with its `slopes_loop`."""
    uses = [node for node in nodes_in(steps) if isinstance(node, Load | Store) and memory_of(node) is buffer]
    return list(dict.fromkeys([(node.field, slopes_loop(node)) for node in uses]))


def follows(index: Node, axis: Axis) -> bool:
    """Whether an index differs in each case of the axis, and depends on no other."""
    return b.walked_axis(index) is axis and len(index.axes) == 1


def cycles_of(node: Apply) -> float:
    return _CYCLES.get(node.op, _OPERATION)


def can_turn(node: Load | Store, lanes: Axis, facts: Facts) -> bool:
    """Whether the lanes are on rows of a tensor, so that a block of those rows could be transposed ahead."""
    tensor, indices = memory_of(node), node.indices
    if tensor is None or tensor not in facts.forms or len(indices) < 2 or facts.forms[tensor].unit != len(indices) - 1:
        return False
    others = (*indices[:-2], indices[-1])
    return (
        facts.forms[tensor].dtype == facts.real
        and b.walked_axis(indices[-2]) is lanes
        and not any(lanes in index.axes for index in others)
        and facts.values[tensor].shape[-1] <= _WIDEST_TURNED
    )


def _cycles(node: Node, lanes: Axis | None, facts: Facts, turned: Container[Rows] = ()) -> float:
    if not isinstance(node, Load | Store):
        return cycles_of(node) if isinstance(node, Apply) else 0
    memory = memory_of(node)
    moving = [dim for dim, index in enumerate(node.indices) if lanes in index.axes]
    if lanes is None or not moving:
        is_own = lanes is None or memory is not None and lanes in memory.axes
        return _ACCESS if is_own or isinstance(node, Load) else _ACROSS_LANES
    unit = facts.forms[memory].unit if memory and memory in facts.forms else len(node.indices) - 1
    if moving == [unit] and b.walked_axis(node.indices[moving[0]]) is lanes:
        return _ACCESS
    return _TURNED if rows_of(node) in turned else _GATHER * facts.lanes / 16


def cycles_in_lanes(node: Node, lanes: Axis, facts: Facts) -> float:
    """Rows that could be turned are taken to be."""
    return _ACCESS if isinstance(node, Load) and can_turn(node, lanes, facts) else _cycles(node, lanes, facts)


def _steps(axis: Axis, facts: Facts) -> float:
    return _RARE if axis.role == TILE else facts.length(axis)


def _idling(axis: Axis, lanes: Axis) -> float:
    """The lists of a join differ in length, so most lanes would wait for the longest, unless all walk the same list."""
    return _UNEVEN if lanes.role != BATCH and mean_matches(axis) else 1


def _within(steps: Sequence[Step], lanes: Axis, facts: Facts, turned: Container[Rows]) -> float:
    return sum(
        _LOOP + _steps(step.axis, facts) * _idling(step.axis, lanes) * (1 + _within(step.steps, lanes, facts, turned))
        if isinstance(step, Nest)
        else _cycles(step, lanes, facts, turned)
        for step in steps
    )


def _leave_lanes(steps: Sequence[Step]) -> None:
    for step in steps:
        if isinstance(step, Nest):
            step.in_lanes = step.for_each_lane = False
            _leave_lanes(step.steps)


def _can_run_for_each_lane(inner: Step, outer: Nest) -> bool:
    """The buffers that are set aside in the outer loop have a vector in each entry."""
    if not (isinstance(inner, Nest) and inner.in_lanes):
        return False
    used = {memory_of(node) for node in nodes_in(inner.steps) if isinstance(node, Load | Store)}
    return not any(isinstance(step, Buffer) and step in used for step in outer.steps)


def _cheapest(nest: Nest, facts: Facts) -> float:
    """Marks this loop and those in it, and gives the cycles that it then takes. Two plain loops may swap places."""
    cost = _marked(nest, facts)
    inner = [step for step in nest.steps if isinstance(step, Nest | Apply | Load | Check | Effect | Buffer)]
    if len(inner) != 1 or not isinstance(inner[0], Nest) or not _are_plain(nest, inner[0]):
        return cost
    nest.axis, inner[0].axis = inner[0].axis, nest.axis
    if (swapped := _marked(nest, facts)) < _WORTH_A_SWAP * cost:
        return swapped
    nest.axis, inner[0].axis = inner[0].axis, nest.axis
    return _marked(nest, facts)


def _are_plain(outer: Nest, inner: Nest) -> bool:
    """Whether they only fill a table or empty its slopes, entry by entry, so that any order will do."""
    is_innermost = not any(isinstance(step, Nest | Buffer | Offer) for step in inner.steps)
    return is_innermost and not any(nest.guard or nest.order or nest.reductions for nest in (outer, inner))


def _marked(nest: Nest, facts: Facts) -> float:
    nest.in_lanes = nest.for_each_lane = False
    alone = [_cheapest(step, facts) if isinstance(step, Nest) else _cycles(step, None, facts) for step in nest.steps]
    cost = _steps(nest.axis, facts) * (1 + sum(alone))
    if nest.order or b.is_number(nest.axis.size, 1):
        return _LOOP + cost
    # Long inner loops may keep their own lanes, and leave the outer ones to the work between them.
    rows, turned = min(facts.lanes, facts.length(nest.axis)), _worth_turning(nest, facts)
    within = [_within([step], nest.axis, facts, turned) for step in nest.steps]
    kept = {step: _APART * own * rows for step, own in zip(nest.steps, alone) if _can_run_for_each_lane(step, nest)}
    apart = sum(kept.get(step, cycles) for step, cycles in zip(nest.steps, within))
    kept = kept if apart < sum(within) else {}
    side_by_side = facts.steps_in_vectors(nest.axis) * (1 + min(apart, sum(within))) * _idling(nest.axis, nest.axis)
    side_by_side += _ACROSS_LANES * len(nest.reductions)
    if side_by_side < cost:
        nest.in_lanes = True
        _leave_lanes([step for step in nest.steps if step not in kept])
        for inner in nest.steps:
            if isinstance(inner, Nest):
                inner.for_each_lane = inner in kept
    return _LOOP + min(cost, side_by_side)


def _mark(steps: Sequence[Step], facts: Facts) -> float:
    return sum(_cheapest(step, facts) if isinstance(step, Nest) else _cycles(step, None, facts) for step in steps)


def _as_marked(steps: Sequence[Step], facts: Facts) -> float:
    """The cycles that the steps take, with the marks that they have."""
    total = 0.0
    for step in steps:
        if not isinstance(step, Nest):
            total += _cycles(step, None, facts)
        elif step.in_lanes:
            within = _within(step.steps, step.axis, facts, _worth_turning(step, facts))
            total += _LOOP + facts.steps_in_vectors(step.axis) * (1 + within)
        else:
            total += _LOOP + _steps(step.axis, facts) * (1 + _as_marked(step.steps, facts))
    return total


def choose_lanes(steps: Sequence[Step], facts: Facts) -> None:
    """Marks the loops. No later size compiles anything, so a first call that is tiny is taken for a trial run."""
    best, planned = _mark(steps, facts), facts

    def plan_for(larger: Facts) -> Facts:
        _mark(steps, larger)
        if _as_marked(steps, facts) <= _SPARE_CYCLES + _SPARE_SHARE * best:
            return larger
        _mark(steps, planned)
        return planned

    more_rows = replace(facts, least_rows=4 * facts.lanes)
    if any(facts.length(nest.axis) < more_rows.length(nest.axis) for nest in _nests_in(steps)):
        planned = plan_for(more_rows)
    # Other short axes, such as classes, mostly stay short. They are taken to grow only if they would get no lanes.
    longer = replace(planned, least_length=facts.lanes)
    if any(planned.length(axis) < longer.length(axis) for axis in _without_lanes(steps)):
        plan_for(longer)


def _without_lanes(steps: Sequence[Step]) -> Iterator[Axis]:
    """The axes of the innermost loops that could have had lanes, and have none around them either."""
    for nest in steps:
        if isinstance(nest, Nest) and not nest.in_lanes and nest.axis.role != TILE:
            is_innermost = not any(isinstance(step, Nest) and step.axis.role != TILE for step in nest.steps)
            if is_innermost and not (nest.order or mean_matches(nest.axis)):
                yield nest.axis
            yield from _without_lanes(nest.steps)


def _nests_in(steps: Sequence[Step]) -> list[Nest]:
    return [nest for step in steps if isinstance(step, Nest) for nest in (step, *_nests_in(step.steps))]


def rows_of(node: Load | Store) -> tuple[Node | None, tuple[Node, ...]]:
    return memory_of(node), tuple(map(unmarked, node.indices[:-1]))


def rows_to_turn(nest: Nest, known: frozenset[Axis], facts: Facts) -> list[Rows]:
    """`known` are the axes of the loop and of those around it."""
    return [rows for rows in _worth_turning(nest, facts) if all(index.axes <= known for index in rows[1])]


def _worth_turning(nest: Nest, facts: Facts) -> list[Rows]:
    """The rows that a loop in lanes reads so much of that transposing them beats gathering their entries."""
    accesses: dict[Rows, float] = {}

    def count(steps: Sequence[Step], times: float) -> None:
        for step in steps:
            if isinstance(step, Nest):
                count([] if step.for_each_lane else step.steps, times * _steps(step.axis, facts))
            elif isinstance(step, Load) and can_turn(step, nest.axis, facts):
                rows = step.source, rows_of(step)[1]
                accesses[rows] = accesses.get(rows, 0) + times

    count(nest.body, 1)
    return [
        (tensor, indices)
        for (tensor, indices), times in accesses.items()
        if times * _GATHER > _TURNED * max(facts.values[tensor].shape[-1], facts.lanes / 2)
    ]


def sums_left_in_lanes(steps: Sequence[Step]) -> set[Node]:
    """The sums that are only added up by the loop around them. Their lanes are then added once, at the very end."""
    uses, made = Counter[Node](), Counter[Node]()
    found: list[tuple[Nest, Reduce]] = []  # inner ones first

    def visit(steps: Sequence[Step], is_in_lanes: bool) -> None:
        for step in steps:
            if isinstance(step, Nest):
                visit(step.steps, is_in_lanes or step.in_lanes)
                made.update(step.reductions)
                uses.update([child for node in step.reductions for child in node.children])
                found.extend([(step, node) for node in step.reductions if node.fold is Fold.SUM and not is_in_lanes])
            else:
                uses.update(step.children if isinstance(step, Apply | Load | Check | Effect) else ())

    visit(steps, False)
    added_up = {
        node.body for nest, node in found if not nest.in_lanes and made[node] == 1 and nest.axis in node.body.axes
    }
    left: set[Node] = set()
    for nest, node in found:
        is_inner = all(nest is not step for step in steps)  # threads join the outermost ones
        if is_inner and (nest.in_lanes or node.body in left) and node in added_up and uses[node] == made[node] == 1:
            left.add(node)
    return left
