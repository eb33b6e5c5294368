"""Lowers the parts of a plan that are built only when a call first needs them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import building
from logicc.compiler.lower.banks import Row
from logicc.compiler.lower.layout import Ref
from logicc.compiler.lower.reductions import Reductions
from logicc.compiler.runtime import kernels
from logicc.compiler.runtime.blocks import Branching, Fallback, Op
from logicc.compiler.runtime.signature import Mode

Turn = tuple[float, ...]  # sorts the branches by when they end: each after those inside it, and those made before it


class Branches(Reductions):
    def __init__(self, mode: Mode, table: Any) -> None:
        super().__init__(mode)
        self.nodes = table
        self.path: Turn = ()  # of the branch that is being built
        self.turns: dict[Op, Turn] = {}  # the last branch that each step waits for

    def later(self, build: Callable[..., Op], control: Callable[[Any], Any], *inputs: Op) -> Op:
        """A step that runs what `build` makes. That may reuse any value that does not itself wait for this step."""
        path = (*self.path, -Op().number)

        def resumed(*arguments: Any) -> Op:
            with building(self.nodes):
                hidden = {node: value for node, value in self.values.items() if self.turn(value) >= self.turns[step]}
                for node in hidden:
                    del self.values[node]
                outer, self.path = self.path, path
                try:
                    return build(*arguments)
                finally:
                    self.seal()
                    self.path = outer
                    self.values.update(hidden)

        step = self.emit(control(resumed), *inputs)
        self.turns[step] = (*path, math.inf)
        return step

    def turn(self, value: Ref | Row) -> Turn:
        stack = [first := (value.bank if isinstance(value, Row) else value).op]
        while stack:
            op = stack.pop()
            if op not in self.turns:
                needs = (*op.inputs, *getattr(op.function, "bodies", ()))
                if unknown := [used for used in needs if used not in self.turns]:
                    stack += [op, *unknown]
                else:
                    self.turns[op] = max([self.turns[used] for used in needs], default=())
        return self.turns[first]

    def rescued(self, nodes: Sequence[t.Rescue], operands: Sequence[Ref]) -> Ref:
        order, test = operands[0].axes, nodes[0].test

        def slow() -> Op:
            return self.filled(self.column([node.slow() for node in nodes]), order)

        return Ref(self.later(slow, lambda build: Fallback(test, build), *[ref.op for ref in operands]), order)

    def choose_all(self, nodes: Sequence[t.Choose]) -> None:
        """Choices on one key are one, so that their branches share their work."""
        key, orders = nodes[0].key, [t.in_order(node.axes)[::-1] for node in nodes]
        for looked_at in key.children:  # a mask, which the branch is about to use
            if isinstance(looked_at, t.Closed):
                self.value(looked_at.body).op.kept = True

        def branch(choice: Any) -> Op:
            self.ensure(results := [node.branch(choice) for node in nodes])
            ops = [self.filled(self.value(result), order) for result, order in zip(results, orders)]
            return self.emit(kernels.together, *ops) if len(ops) > 1 else ops[0]

        ahead = (True, False) if self.mode.traced else ()
        chosen = self.later(branch, lambda build: Branching(build, ahead), self.value(key).op)
        for position, (node, order) in enumerate(zip(nodes, orders)):
            self.values[node] = Ref(self.emit(operator.getitem, chosen, position) if len(nodes) > 1 else chosen, order)
