"""Finds the gradients whose entries are each added to so often that float32 would lose the later amounts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from logicc.compiler.graph.nodes import Node
from logicc.compiler.graph.tensors import Axis
from logicc.compiler.ir.nodes import AddTo, Buffer
from logicc.compiler.runtime.lookup import CROWD
from logicc.compiler.schedule.additions import turned_tensors
from logicc.compiler.schedule.blocks import Nest, Step
from logicc.compiler.schedule.facts import Facts
from logicc.compiler.schedule.lanes import follows, memory_of


class Gathering(NamedTuple):
    """An addition to a gradient that may reach one entry in many cases of these `axes`."""

    memory: Node
    axes: tuple[Axis, ...]

    def is_crowded(self, facts: Facts) -> bool:
        memory = self.memory
        shape = map(facts.number, memory.shape) if isinstance(memory, Buffer) else facts.values[memory].shape
        return math.prod(map(facts.length, self.axes)) >= CROWD * max(math.prod(shape), 1)


def gatherings(steps: Sequence[Step], facts: Facts) -> list[Gathering]:
    """Rows that are turned are added back in their own type, once for a whole block of cases."""
    found: dict[Gathering, None] = {}

    def visit(steps: Sequence[Step], around: tuple[Axis, ...]) -> None:
        for step in steps:
            if isinstance(step, Nest):
                visit(step.steps, (*around, step.axis))
            elif isinstance(step, AddTo) and (memory := memory_of(step)) is not None:
                axes = tuple([axis for axis in around if axis not in memory.axes])
                if not all(any(follows(index, axis) for index in step.indices) for axis in axes):
                    found[Gathering(memory, axes)] = None

    visit(steps, ())
    turned = turned_tensors(steps, facts)
    return [gathering for gathering in found if gathering.memory not in turned]
