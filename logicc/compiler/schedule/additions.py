"""How a kernel adds to the tensors' gradients: where threads could meet, and where an addition may just be a store."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from logicc.compiler.graph.nodes import Node, grouped
from logicc.compiler.graph.tensors import TILE, Axis, Offset
from logicc.compiler.ir import build as b
from logicc.compiler.ir.nodes import AddTo, Apply, Op
from logicc.compiler.schedule.blocks import Nest, Step, nodes_in
from logicc.compiler.schedule.facts import Facts
from logicc.compiler.schedule.lanes import Rows, follows, rows_of, rows_to_turn
from logicc.compiler.schedule.nests import unmarked


def contended(steps: Sequence[Step]) -> set[Node]:
    """The tensors whose gradient two threads could add to at one place. Each thread gets a copy of those."""
    found: set[Node | None] = set()
    for step in steps:
        owned: dict[Node | None, set[tuple[int, Node]]] = {}
        lanes = _axes_in_lanes([step])
        for node in nodes_in([step]):
            if isinstance(node, AddTo):
                # Rows that are turned are added back whole, so no thread owns a column of them.
                may_turn = len(node.indices) > 1 and b.walked_axis(node.indices[-2]) in lanes
                indices = map(unmarked, node.indices[:-1] if may_turn else node.indices)
                own = {(d, i) for d, i in enumerate(indices) if isinstance(step, Nest) and follows(i, step.axis)}
                owned[node.target] = owned.get(node.target, own) & own
        found.update(target for target, dims in owned.items() if not dims)
    return {target for target in found if target is not None}


def _axes_in_lanes(steps: Sequence[Step]) -> set[Axis]:
    nests = [step for step in steps if isinstance(step, Nest)]
    return {axis for nest in nests for axis in ([nest.axis] if nest.in_lanes else _axes_in_lanes(nest.steps))}


class Addition(NamedTuple):
    """One `AddTo`, or the adding back of turned rows, which has no last index."""

    source: AddTo | Rows
    tensor: Node
    indices: tuple[Node, ...]
    around: tuple[Nest, ...]

    def covers(self, facts: Facts) -> bool:
        """For a first addition, whether it reaches every entry, so that none needs clearing."""
        lengths = [facts.number(index.size) if isinstance(index, Axis) else 1 for index in self.indices]
        is_whole = all(length == size for length, size in zip(lengths, facts.values[self.tensor].shape))
        is_plain = len({index for index in self.indices if type(index) is Axis}) == len(self.indices)
        return is_whole and is_plain and all(nest.guard is None for nest in self.around)


def _additions(
    steps: Sequence[Step], around: tuple[Nest, ...], turned: Sequence[Rows], facts: Facts
) -> Iterator[Addition]:
    """In the order in which the kernel makes them."""
    for step in steps:
        if isinstance(step, AddTo) and step.target and step.target in facts.forms and rows_of(step) not in turned:
            yield Addition(step, step.target, step.indices, around)
        elif isinstance(step, Nest):
            inside = (*around, step)
            own = rows_to_turn(step, frozenset([nest.axis for nest in inside]), facts) if step.in_lanes else []
            yield from _additions(step.steps, inside, own if step.in_lanes or step.for_each_lane else turned, facts)
            yield from [Addition(rows, *rows, inside) for rows in own if adds_to(step, rows)]


def adds_to(nest: Nest, rows: Rows) -> bool:
    return any(isinstance(node, AddTo) and rows_of(node) == rows for node in nodes_in(nest.body))


def _stays_ahead(first: Addition, others: Sequence[Addition]) -> bool:
    """Whether it comes to each entry once at most, and before any of the others."""
    for nest in first.around:
        dims = [dim for dim, i in enumerate(first.indices) if isinstance(i, Axis | Offset) and follows(i, nest.axis)]
        if not dims:
            return False
        for other in others:
            indices = [*map(unmarked, other.indices), None]
            if any(own is nest for own in other.around) and indices[dims[0]] is not first.indices[dims[0]]:
                return False
    return all(other.source != first.source for other in others)


def first_additions(steps: Sequence[Step], facts: Facts) -> dict[Node, Addition]:
    """By tensor, the addition that always finds a 0, if there is one. A read would wait for the row before."""
    by_tensor = grouped(_additions(steps, (), (), facts), lambda addition: addition.tensor)
    return {tensor: first for tensor, (first, *others) in by_tensor.items() if _stays_ahead(first, others)}


def turned_tensors(steps: Sequence[Step], facts: Facts) -> set[Node]:
    """Those whose gradients get whole blocks of rows added."""
    return {own.tensor for own in _additions(steps, (), (), facts) if not isinstance(own.source, AddTo)}


def with_single_entries_last(steps: list[Step], facts: Facts) -> None:
    """Nothing in a kernel reads a tensor's gradient, so a loop over whole rows may come first."""
    loops = [step for step in steps if isinstance(step, Nest) and step.axis.role != TILE]
    if loops:
        steps.sort(key=lambda step: isinstance(step, AddTo) and step.target in facts.forms)
    for loop in loops:
        with_single_entries_last(loop.body, facts)


def with_additions_merged(steps: list[Step], facts: Facts) -> None:
    """One addition for each entry of a tensor's gradient in a loop's body. A second would wait for the first."""
    own = [step for step in steps if isinstance(step, AddTo) and step.target in facts.forms]
    for *earlier, last in grouped(own, lambda step: (step.target, step.indices)).values():
        sums = [last.value]
        for step in earlier:
            steps.remove(step)
            sums.append(Apply(Op.ADD, (sums[-1], step.value)))
        place = steps.index(last)
        steps[place : place + 1] = [*sums[1:], last.changed(value=sums[-1])]
    for nest in steps:
        if isinstance(nest, Nest):
            with_additions_merged(nest.body, facts)
