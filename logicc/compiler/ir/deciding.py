"""Puts the answers in place of a region's flags, and drops the work that those rule out."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from logicc.compiler.graph.nodes import Node
from logicc.compiler.graph.tensors import Flag, const
from logicc.compiler.ir import build as b
from logicc.compiler.ir.nodes import Apply, Check, Fold, Op, Reduce, rewritten

_BUILDERS: dict[Op, Callable[..., Node]] = {Op.SELECT: b.select, Op.AND: b.both, Op.OR: b.either, Op.NOT: b.invert}


def decided(roots: tuple[Node | None, ...], holding: Collection[Node]) -> tuple[Node | None, ...]:
    """The flags that are not `holding` are false."""

    def rewrite(node: Node) -> Node:
        match node:
            case Flag():
                return const(node in holding)
            case Apply(Op.RARELY, (test, then, otherwise)):
                return b.select(test, then, otherwise, Op.RARELY)
            case Apply(op, operands) if op in _BUILDERS:
                return _BUILDERS[op](*operands)
            case Check(holds, value) if b.is_number(holds, True):
                return value
            case Reduce(Fold.MAX, _, guard) if b.is_number(guard, False):
                return const(-math.inf)
            case Reduce(Fold.EITHER, over, guard, body) if guard and b.is_number(body, 1):
                return b.select(b.reduce(Fold.ANY, over, None, guard), 1.0, 0.0)  # which can stop at the first case
            case Reduce(_, _, guard) if b.is_number(guard, True):
                return node.changed(guard=None)
        return node

    return rewritten(roots, rewrite)
