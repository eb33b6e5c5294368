"""The nodes of the IR. Each stands for one number in each case of its free axes.

An `Axis` is the position along itself, a `Const` is a Python number, and a `Size` is a number that the host works out
from shapes. A whole tensor, such as a binding or a model's output, enters through a `Load`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum, auto
from typing import Any, TypeVar

from torch import Tensor

from logicc.compiler.graph.nodes import NO_AXES, AxisSet, Node, axes_of
from logicc.compiler.graph.tensors import Axis
from logicc.compiler.runtime.site import Site

Axes = tuple[Axis, ...]
Roots = TypeVar("Roots", bound=tuple[Node | None, ...])  # of a rewrite, such as a body and its guard


class Op(StrEnum):
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    FLOOR_DIV = auto()  # as in Python; the divisor of two integers is not 0
    MOD = auto()
    POW = auto()  # of any two numbers, as in Python
    NEG = auto()
    ABS = auto()
    MIN = auto()  # operands that tie share the gradient
    MAX = auto()
    EXP = auto()  # of a number that is 0 or less
    LOG = auto()  # of a positive number
    LOG_OF_TRUTH = auto()  # the same down to the least float, where its gradient is capped so as not to overflow
    POWER = auto()  # of a positive number, to an exponent that is the same in all cases
    SIGMOID = auto()
    LOG_SIGMOID = auto()
    ROUND = auto()
    EXPONENT = auto()  # an integer within 1 of log2 x, and at least -126 in float32
    TWO_TO = auto()  # 2^n for a whole n, and 0 where that underflows
    EXP2_MANTISSA = auto()  # 2^(x - round x)
    SIGMOID_EXPONENT = auto()  # round(min(x, 0) log2 e), and finite
    SIGMOID_MANTISSA = auto()  # sigmoid x, over 2 to that
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    AND = auto()
    OR = auto()
    NOT = auto()
    SELECT = auto()
    RARELY = auto()  # a select whose first choice is worth skipping where no case needs it
    REAL = auto()  # as a float of the precision that the region computes in
    INT = auto()
    DETACH = auto()
    WITHIN = auto()  # the first operand, as seen in the loop over the second. Only passes for kernels make it


COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
LOGICAL = frozenset({Op.AND, Op.OR, Op.NOT})


class Fold(StrEnum):
    """How a reduction combines its cases."""

    SUM = auto()
    PRODUCT = auto()
    EITHER = auto()  # a + b - ab
    MAX = auto()  # minus infinity over no cases; cases that tie share the gradient
    MIN = auto()
    FIRST_MAX = auto()  # the first case of those that tie takes the gradient; for kernels only
    ANY = auto()


class Apply(Node):
    op: Op
    operands: tuple[Node, ...]


class Match(Apply):
    """The equation of a join: a case's key, and the position that it must equal. `ir/bins.py` takes it out."""

    @property
    def key(self) -> Node:
        return self.operands[0]

    @property
    def position(self) -> Node:
        return self.operands[1]


class Masked(Apply):
    """A select whose second choice is only harmless: nothing depends on the cases in which its test fails."""


class Load(Node):
    """An entry of a tensor, or of one field of a `Table`.

    An index that is a constant, an axis or an `Offset` must stay inside, or it is an error at `site`. Where any other
    index is outside, the load gives a harmless number, such as `filler`, on which nothing may depend.
    """

    source: Node
    indices: tuple[Node, ...]
    field: int
    filler: float
    site: Site


class Prepared(Load):
    """An entry of what some torch functions, each after the other, make of a whole tensor. Only for `at_once`."""

    functions: tuple[Callable[[Tensor], Tensor], ...]


class Reduce(Node):
    """`body` over the cases of `over` in which `guard` holds."""

    fold: Fold
    over: Axes
    guard: Node | None
    body: Node

    def free_axes(self) -> AxisSet:
        return axes_of(self.children) - frozenset(self.over)


class Piece(Node):
    """Some rows of a table, with a body for each field. In a `recurrent` piece, a row may read the rows before it."""

    dims: Axes
    bodies: tuple[Node, ...]
    recurrent: bool

    def free_axes(self) -> AxisSet:
        return axes_of(self.bodies) - frozenset(self.dims)


class Own(Axis):
    """What a table's pieces load from, to read its earlier rows. It stands for the table's free axes too."""


class Table(Node):
    """Values that are computed once, and read many times. There is one such table for each case of its free axes.

    Its pieces follow each other along the first dimension. They read earlier rows by loading from `own`.
    """

    pieces: tuple[Piece, ...]
    trained: int  # the fields from here on have no gradient
    own: Axis | None

    def free_axes(self) -> AxisSet:
        return axes_of(self.pieces) - {self.own}


class Check(Node):
    """`value`, but an error unless `holds`. `describe` words it, given `shown` in a case that fails, and `details`."""

    holds: Node
    value: Node
    shown: Node
    describe: Callable[..., str]
    details: tuple[Node, ...]
    site: Site


class Foreign(Node):
    """A torch function, such as a user's connective. A region that has one runs through the torch renderer.

    It gets the operands broadcast to one shape. With `over`, those axes come first, as one, and the first argument is
    the guard in that shape, or None.
    """

    function: Callable[..., Any]
    operands: tuple[Node, ...]
    over: Axes
    guard: Node | None
    regroups: bool  # it may be applied to some cases at a time, and then to the results

    def free_axes(self) -> AxisSet:
        return axes_of(self.children) - frozenset(self.over)


class Stacking(Foreign):
    """The function takes one tensor, with the operands along its first dimension."""


class Part(Node):
    """One of the results of a `Foreign` function that has several."""

    whole: Foreign
    position: int


class Stepwise(Node):
    """One value in two forms. Kernels take the recurrence, which does less work; torch takes the one with few steps."""

    recurrence: Node
    at_once: Node


class Region(Node):
    """A whole tensor that the IR computes, and the unit of rendering."""

    dims: Axes
    body: Node

    def free_axes(self) -> AxisSet:
        return NO_AXES


class Plain(Region):
    """A region that torch always renders, since it is too small or too rare to be worth compiling."""


class Ranking(Region):
    """For each case of `dims`, the `count` cases of `over` with the greatest body, along a further dimension.

    A case is given by its number, in row-major order. Ties go to the earliest, and -1 follows where there are too few.
    """

    over: Axes
    guard: Node | None
    count: int


class Inner(Node):
    """A node that a renderer's own pass adds."""


# What follows is made by the passes for kernels.


class Bins(Node):
    """A table of `size` entries. Each case of `axis` that `guard` keeps folds its `body` into the entry at `index`."""

    fold: Fold
    size: Node
    axis: Axis
    guard: Node
    index: Node
    body: Node

    def free_axes(self) -> AxisSet:
        return axes_of(self.children) - {self.axis}


class Cases(Table):
    """The cases of a maximum or minimum, kept for its backward pass. Those that `guard` leaves out are never filled."""

    guard: Node | None

    def free_axes(self) -> AxisSet:
        return axes_of(self.children) - frozenset(self.pieces[0].dims)


class Ties(Reduce):
    """The total `weight` of the cases that reach the maximum or minimum."""

    weight: Node


class Buffer(Node):
    """The memory of a table. There is one for each case of the axes `within`."""

    shape: tuple[Node, ...]
    within: Axes
    name: int


class Totals(Buffer):
    """The memory of `Bins`, which starts at the fold's identity. Its entries have 64 bits."""

    fold: Fold


class Filled(Node):
    """A buffer, to be loaded from once `after` have written to it."""

    buffer: Buffer
    after: tuple[Node, ...]


class Effect(Node):
    """A statement. It runs once for each case of the loops that list it."""


class Store(Effect):
    """Writes a region's result, or a field of a buffer."""

    target: Node | None
    indices: tuple[Node, ...]
    field: int
    value: Node


class AddTo(Store):
    """Adds to the gradient of a tensor, or of a table's field."""


class FoldInto(Store):
    """Folds a value into an entry of `Totals`."""

    fold: Fold


class Offer(Effect):
    """Enters a case in the ranking at `indices`."""

    indices: tuple[Node, ...]
    key: Node
    case: Node


class Loop(Effect):
    axis: Axis
    guard: Node | None
    effects: tuple[Node, ...]
    order: int  # 0 if the cases are independent; else 1 to walk them up, or -1 down

    def free_axes(self) -> AxisSet:
        return axes_of(self.children) - {self.axis}


class Slopes(Node):
    """The gradient of a table, to be loaded from once `after` have added to it. Each backward loop has its own."""

    table: Node
    after: tuple[Node, ...]
    loop: int


class Arriving(Node):
    """The gradient of a region's result, as a tensor to load from."""


VALUES = (Apply, Load, Reduce, Check, Foreign, Part, Stepwise)
OWN_NODES = (*VALUES, Piece, Table, Bins, Effect, Slopes, Filled, Inner)


def operands_of(node: Node) -> Iterable[Node]:
    """The children that belong to the same region. Whole tensors and sizes are leaves."""
    return node.children if isinstance(node, OWN_NODES) else ()


def nodes_under(roots: Iterable[Node], operands: Callable[[Node], Iterable[Node]] = operands_of) -> list[Node]:
    """The nodes of a region, each after its operands."""
    found = dict.fromkeys(roots)
    waiting = list(found)
    for node in waiting:
        for child in operands(node):
            if child not in found:
                found[child] = None
                waiting.append(child)
    return sorted(found, key=lambda node: node.serial)


def rewritten(roots: Roots, rewrite: Callable[[Any], Node], among: Sequence[Node] = ()) -> Roots:
    """`roots`, with `rewrite` applied to each node from the leaves up, or only to the nodes `among`, in order."""
    done: dict[Node, Node] = {}

    def replaced(value: Any) -> Any:
        if type(value) is tuple:
            return tuple([replaced(part) for part in value])
        return done.get(value, value) if isinstance(value, Node) else value

    for node in among or nodes_under(root for root in roots if root is not None):
        has_changed = any(child in done for child in operands_of(node))
        result = rewrite(node.rebuilt(replaced(node.fields)) if has_changed else node)
        if result is not node:
            done[node] = result
    return replaced(roots)


def rewritten_in_pairs(roots: Roots, rewrite: Callable[[Node, Any], Node]) -> Roots:
    """As `rewritten`, but `rewrite` gets each node as it was, and then as it is with its new operands."""
    nodes = nodes_under(root for root in roots if root is not None)
    originals = iter(nodes)
    return rewritten(roots, lambda node: rewrite(next(originals), node), nodes)


def with_parts(region: Region, rewrite: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> Region:
    """With its body rewritten, and a ranking's guard."""
    names = ("body", "guard") if isinstance(region, Ranking) else ("body",)
    return region.changed(**dict(zip(names, rewrite(tuple([getattr(region, name) for name in names])))))
