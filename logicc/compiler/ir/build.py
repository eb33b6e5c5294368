"""Makes IR nodes, and folds what is known already. Python numbers may stand for constants."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node
from logicc.compiler.graph.tensors import Axis, Const, const
from logicc.compiler.ir.nodes import (
    Apply,
    Axes,
    Bins,
    Check,
    Fold,
    Load,
    Masked,
    Op,
    Own,
    Piece,
    Reduce,
    Stepwise,
    Table,
    nodes_under,
    operands_of,
)
from logicc.compiler.runtime.site import Site

_Joined = TypeVar("_Joined")
Value = Node | float
Guard = Node | None  # None keeps every case

_ON_NUMBERS: dict[Op, Callable[..., object]] = {
    Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul, Op.NEG: operator.neg, Op.ABS: abs, Op.MIN: min,
    Op.MAX: max, Op.LT: operator.lt, Op.LE: operator.le, Op.EQ: operator.eq, Op.NE: operator.ne,
    Op.NOT: operator.not_, Op.REAL: float, Op.DETACH: lambda x: x, Op.TWO_TO: lambda n: 2.0 ** min(n, 100),
}  # fmt: skip


def is_number(node: Value | None, number: float) -> bool:
    return isinstance(node, Const) and node.value == number


def is_op(node: Value | None, op: Op) -> bool:
    return isinstance(node, Apply) and node.op is op


def apply(op: Op, *operands: Value) -> Node:
    nodes = tuple([const(operand) for operand in operands])
    if op in _ON_NUMBERS and all(isinstance(node, Const) for node in nodes):
        return const(_ON_NUMBERS[op](*[t.value_of(node) for node in nodes]))
    if op in (Op.NEG, Op.NOT) and is_op(nodes[0], op):
        return nodes[0].children[0]
    return const(True) if _is_within_its_axis(op, nodes) else Apply(op, nodes)


def _is_within_its_axis(op: Op, nodes: tuple[Node, ...]) -> bool:
    """Whether this tests only that a position is on its own axis, as a solved equation's range may."""
    if op is Op.LE:
        return is_number(nodes[0], 0) and type(nodes[1]) is Axis
    return op is Op.LT and type(nodes[0]) is Axis and nodes[0].size is nodes[1]


def add(a: Value, b: Value) -> Node:
    a, b = const(a), const(b)
    if is_number(a, 0) or is_number(b, 0):
        return b if is_number(a, 0) else a
    return apply(Op.SUB, a, b.children[0]) if is_op(b, Op.NEG) else apply(Op.ADD, a, b)


def sub(a: Value, b: Value) -> Node:
    a, b = const(a), const(b)
    return a if is_number(b, 0) else neg(b) if is_number(a, 0) else apply(Op.SUB, a, b)


def mul(a: Value, b: Value) -> Node:
    a, b = const(a), const(b)
    for factor, other in ((a, b), (b, a)):
        if is_number(factor, 1) or is_number(factor, -1):
            return other if is_number(factor, 1) else neg(other)
    return apply(Op.MUL, a, b)


def div(a: Value, b: Value) -> Node:
    return const(a) if is_number(const(b), 1) else apply(Op.DIV, a, b)


def neg(a: Value) -> Node:
    return apply(Op.NEG, a)


def real(a: Value) -> Node:
    return apply(Op.REAL, a)


def detach(a: Value) -> Node:
    return apply(Op.DETACH, a)


def less(a: Value, b: Value) -> Node:
    return apply(Op.LT, a, b)


def at_most(a: Value, b: Value) -> Node:
    return apply(Op.LE, a, b)


def equal(a: Value, b: Value) -> Node:
    return apply(Op.EQ, a, b)


def differs(a: Value, b: Value) -> Node:
    return apply(Op.NE, a, b)


def is_nan(a: Value) -> Node:
    return apply(Op.NE, a, a)


def invert(a: Value) -> Node:
    return apply(Op.NOT, a)


def both(a: Value, b: Value) -> Node:
    a, b = const(a), const(b)
    if isinstance(a, Const) or isinstance(b, Const):
        known, other = (a, b) if isinstance(a, Const) else (b, a)
        return other if t.value_of(known) else known
    return a if a is b else Apply(Op.AND, (a, b))


def either(a: Value, b: Value) -> Node:
    a, b = const(a), const(b)
    if isinstance(a, Const) or isinstance(b, Const):
        known, other = (a, b) if isinstance(a, Const) else (b, a)
        return known if t.value_of(known) else other
    return a if a is b else Apply(Op.OR, (a, b))


def narrowed(guard: Guard, test: Guard) -> Guard:
    return test if guard is None else guard if test is None else both(guard, test)


def conjuncts(guard: Guard) -> list[Node]:
    if guard is None:
        return []
    return [part for side in guard.children for part in conjuncts(side)] if is_op(guard, Op.AND) else [guard]


def all_of(tests: Iterable[Node]) -> Guard:
    guard: Guard = None
    for test in dict.fromkeys(tests):
        guard = narrowed(guard, test)
    return guard


def select(test: Value | None, then: Value, otherwise: Value, op: Op = Op.SELECT) -> Node:
    test, then, otherwise = const(True if test is None else test), const(then), const(otherwise)
    if isinstance(test, Const) or then is otherwise:
        return otherwise if is_number(test, False) else then
    return Apply(op, (test, then, otherwise))


def masked(mask: Guard, value: Node, harmless: float) -> Node:
    found = select(mask, value, harmless)
    return Masked(*found.fields) if found is not value and isinstance(found, Apply) else found


def merged(test: Node, then: Node, otherwise: Node) -> Node:
    """A select that is pushed down through the operations that both choices share, which then run once."""
    done: dict[tuple[Node, Node], Node] = {}

    def merge(x: Node, y: Node) -> Node:
        if isinstance(x, Stepwise) and isinstance(y, Stepwise):
            return Stepwise(*map(merge, x.children, y.children))
        if (x, y) not in done:
            if x is not y and isinstance(x, Apply) and isinstance(y, Apply) and x.op is y.op:
                done[x, y] = Apply(x.op, tuple(map(merge, x.operands, y.operands)))
            else:
                done[x, y] = select(test, x, y)
        return done[x, y]

    return merge(then, otherwise)


def not_above(value: Value, top: float) -> Node:
    """There is no gradient at `top` itself. NaN stays NaN."""
    return select(at_most(top, value), top, value)


def not_below(value: Value, bottom: Value) -> Node:
    """There is a gradient at `bottom` itself. NaN stays NaN."""
    return select(less(value, bottom), bottom, value)


def with_slope_of(value: Value, other: Node) -> Node:
    """`value`, with the gradient of `other`."""
    return add(detach(value), sub(other, detach(other)))


def pairwise(join: Callable[[_Joined, _Joined], _Joined], values: Sequence[_Joined]) -> _Joined:
    """Joins neighbours, then their results, so that many operands make no long chain."""
    while len(values) > 1:
        values = [join(*values[i : i + 2]) if i + 1 < len(values) else values[i] for i in range(0, len(values), 2)]
    return values[0]


def reduce(fold: Fold, over: Iterable[Axis], guard: Guard, body: Value) -> Node:
    if fold in (Fold.MAX, Fold.MIN) and isinstance(body, Reduce) and body.fold is fold:  # so that all ties share alike
        over, guard, body = (*over, *body.over), narrowed(guard, body.guard), body.body
    return Reduce(fold, tuple(over), None if is_number(guard, True) else guard, const(body))


def has_inner_loops(value: Node, axes: Axes) -> bool:
    """Whether each case along the axes takes loops of its own. Two loops over the same sum may round it in two ways."""

    def differs(node: Node) -> bool:
        return not node.axes.isdisjoint(axes)

    def is_usual(loop: Reduce | Bins) -> bool:
        return loop.fold is not Fold.ANY and (isinstance(loop, Bins) or loop.over[0].role != t.TILE)

    nodes = nodes_under([value], lambda node: filter(differs, operands_of(node)))
    return any(isinstance(node, Reduce | Bins) and differs(node) and is_usual(node) for node in nodes)


def computed_once(value: Node, axes: Axes, trained: int) -> Node:
    """For a value that is to be compared with its own maximum."""
    return load(table(axes, [value], trained), axes) if has_inner_loops(value, axes) else value


def count(over: Axes, guard: Guard) -> Node:
    """The number of kept cases, as a float."""
    walked = [axis for axis in over if guard is not None and axis in guard.axes]
    others = real(t.case_count(axis for axis in over if axis not in walked))
    if not walked:
        return select(guard, others, 0.0)
    return mul(reduce(Fold.SUM, walked, guard, 1.0), others)


def case_number(axes: Axes) -> Node:
    """In row-major order."""
    number: Node = axes[0]
    for axis in axes[1:]:
        number = add(mul(number, axis.size), axis)
    return number


def at_place(place: Axis, values: Sequence[Node]) -> Node:
    """A few values along an axis."""
    chosen = values[0]
    for position, value in enumerate(values[1:], 1):
        chosen = select(equal(place, position), value, chosen)
    return chosen


def load(source: Node, indices: Iterable[Value], field: int = 0, filler: float = 0.5, site: Site | None = None) -> Node:
    return Load(source, tuple([const(index) for index in indices]), field, filler, site or Site.NOWHERE)


def table(dims: Axes, bodies: Sequence[Value], trained: int) -> Table:
    return Table((Piece(dims, tuple([const(body) for body in bodies]), False),), trained, None)


def new_axis(size: Value, name: str, role: int = t.SHORT) -> Axis:
    """An axis that is no other's equal."""
    return Axis(const(size), (name, object()), role)


def own_rows() -> Own:
    return Own(const(1), ("so far", object()), t.SHORT)


def one() -> Axis:
    """The axis of a piece with a single row."""
    return Axis(const(1), "one", t.MEMBERS)


def piece_starts(table: Table) -> list[Node]:
    """The first row of each piece, and then the number of rows."""
    starts = [const(0)]
    for piece in table.pieces:
        size = piece.dims[0].size
        starts.append(size if starts[-1] is const(0) else t.size(operator.add, starts[-1], size))
    return starts


def table_shape(table: Table) -> tuple[Node, ...]:
    return (piece_starts(table)[-1], *[axis.size for axis in table.pieces[0].dims[1:]])


def walked_axis(index: Node) -> Axis | None:
    """The axis that an index follows step for step, if it is one plus or minus something that stays the same."""
    if isinstance(index, Check):
        return walked_axis(index.value)
    if isinstance(index, Axis | t.Offset):
        return index if isinstance(index, Axis) else index.base
    if is_op(index, Op.ADD) or is_op(index, Op.SUB):
        first, second = index.children
        axis = walked_axis(first) or (walked_axis(second) if is_op(index, Op.ADD) else None)
        return axis if (axis in first.axes) != (axis in second.axes) else None
    return None
