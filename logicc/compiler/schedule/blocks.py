"""Orders a kernel's nodes: each goes in the outermost loop that it can, and loops over the same cases are fused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from logicc.compiler.graph.nodes import NO_AXES, Node, grouped
from logicc.compiler.graph.tensors import Axis, Offset
from logicc.compiler.ir.nodes import AddTo, Buffer, Effect, Filled, Loop, Reduce, Slopes, Ties, operands_of


@dataclass(eq=False)
class Nest:
    """One loop, which computes `reductions`. The steps of `test` give its guard, and those of `body` follow."""

    axis: Axis
    guard: Node | None
    order: int
    reductions: list[Reduce]
    additions: frozenset[Node]  # those to gradients that it runs for
    test: list[Step] = field(default_factory=list)
    body: list[Step] = field(default_factory=list)
    in_lanes: bool = False  # its cases run side by side, in one vector
    for_each_lane: bool = False  # it runs once for each lane of the loop around it, and has lanes of its own
    saved: dict[Node, None] = field(default_factory=dict)  # values of its body that later loops read
    recalled: dict[Node, tuple[Nest, Node]] = field(default_factory=dict)  # those that it reads, and who saved them

    @property
    def steps(self) -> list[Step]:
        return self.test + self.body


Step = Node | Nest


def nodes_in(steps: Sequence[Step]) -> Iterator[Node]:
    for step in steps:
        if isinstance(step, Nest):
            yield from nodes_in(step.steps)
        else:
            yield step


def read_in(steps: Sequence[Step]) -> Iterator[Node]:
    """The operands of some steps, and of everything in their loops."""
    for step in steps:
        if isinstance(step, Nest):
            yield from [step.guard] if step.guard else []
            yield from read_in([*step.steps, *step.reductions])
        else:
            yield from [child.base if isinstance(child, Offset) else child for child in step.children]


def _loop_key(node: Node) -> tuple[Axis, Node | None, int]:
    if isinstance(node, Loop):
        return node.axis, node.guard, node.order
    assert isinstance(node, Reduce)
    return node.over[0], node.guard, 0


def _needs(loop: Node) -> tuple[Node, ...]:
    if isinstance(loop, Loop):
        return loop.effects
    assert isinstance(loop, Reduce)
    return (loop.body, loop.weight) if isinstance(loop, Ties) else (loop.body,)


def ordered(roots: Sequence[Node]) -> list[Step]:
    return _adding_once(_ordered(roots, NO_AXES, frozenset())[0], (), {})


def _additions(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if isinstance(node, Loop):
            yield from _additions(node.effects)
        elif isinstance(node, AddTo):
            yield node


def _buffers(steps: Sequence[Step], depth: int) -> dict[Node, int]:
    return {step: depth for step in steps if isinstance(step, Buffer)}


def _adding_once(steps: list[Step], around: tuple[Nest, ...], depths: dict[Node, int]) -> list[Step]:
    """A sum that needs an inner table's gradient may run that backward pass again, in a loop of its own.

    There it may add only to the buffers inside that loop. `depths` has the number of loops around each buffer.
    """
    depths = depths | _buffers(steps, len(around))

    def is_due(step: AddTo) -> bool:
        table = step.target.table if isinstance(step.target, Slopes) else None
        return all(
            step in nest.additions for nest in around[depths[table.buffer] if isinstance(table, Filled) else 0 :]
        )

    for nest in steps:
        if isinstance(nest, Nest):
            nest.body = _adding_once(nest.body, (*around, nest), depths | _buffers(nest.test, len(around) + 1))
    return [step for step in steps if not isinstance(step, AddTo) or is_due(step)]


def _ordered(
    roots: Sequence[Node], inside: frozenset[Axis], known: frozenset[Node]
) -> tuple[list[Step], frozenset[Node]]:
    """The steps that compute `roots` within the loops over `inside`, and the nodes that are `known` after them."""
    reached = dict.fromkeys(root for root in roots if root not in known)
    waiting = list(reached)
    for node in waiting:
        fresh = [child for child in dict.fromkeys(operands_of(node)) if child not in reached and child not in known]
        reached.update(dict.fromkeys(fresh))
        waiting += fresh
    # An effect stays in the loop that lists it, even if it reads nothing of that loop's.
    listed = {effect for node in reached if isinstance(node, Loop) for effect in node.effects}
    here = {node for node in reached if node.axes <= inside and not (isinstance(node, Effect) and node in listed)}

    # A node's stage is the number of loops of this level that must end, one after another, before it can start.
    starts: dict[Node, int] = {}
    ends: dict[Node, int] = {}
    for node in sorted(reached, key=lambda node: node.serial):
        starts[node] = max([ends.get(child, 0) for child in operands_of(node)], default=0)
        ends[node] = starts[node] + (node in here and isinstance(node, Loop | Reduce))

    steps: list[Step] = []
    done = set(known)
    for _, nodes in sorted(grouped([node for node in starts if node in here], starts.__getitem__).items()):
        plain = [node for node in nodes if not isinstance(node, Loop | Reduce)]
        steps += plain
        done.update(plain)
        loops = [node for node in nodes if isinstance(node, Loop | Reduce)]
        before = frozenset(done)
        for (axis, guard, order), members in grouped(loops, _loop_key).items():
            reductions = [member for member in members if isinstance(member, Reduce)]
            nest = Nest(axis, guard, order, reductions, frozenset(_additions(members)))
            nest.test, tested = _ordered([guard] if guard else [], inside | {axis}, before)
            nest.body, _ = _ordered([need for member in members for need in _needs(member)], inside | {axis}, tested)
            steps.append(nest)
        done.update(loops)
    return steps, frozenset(done)
