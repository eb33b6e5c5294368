"""Nodes that stand for formulas in one back end's operators, with negation at the leaves."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from logicc.compiler.graph.formulas import Atom, Comparison, Connective
from logicc.compiler.graph.nodes import AxisSet, Node, axes_of, remembered
from logicc.compiler.graph.tensors import Axis, Table
from logicc.compiler.runtime.site import Site
from logicc.tnorms.operators import Operator


class Tolerant(Comparison):
    """A graded comparison that classical evaluation decides in the rule's favour where only rounding is at issue."""


class Distance(Node):
    """A graded comparison, which no negation stands over. Its loss is how far it is from holding."""

    sign: str
    left: Node
    right: Node
    every: bool  # in every component of a vector, or else in one
    site: Site | None


class Literal(Node):
    atom: Atom
    positive: bool


class Crisp(Node):
    """A resolved formula that is evaluated classically."""

    formula: Node


class Logarithm(Node):
    """A truth value whose logarithm is given: a float comparison, or an exact probability."""

    log: Node  # a `Distance`, or a term
    scale: float  # that a distance is divided by


class Complement(Node):
    operand: Node


class Gate(Node):
    operator: Operator
    operands: tuple[Node, ...]
    weights: tuple[Node | float, ...] | None
    p: Node | None


class Quant(Node):
    operator: Operator
    over: tuple[Axis, ...]
    guards: tuple[Node, ...]
    body: Node
    p: Node | None
    scale: Node | None
    site: Site

    def free_axes(self) -> AxisSet:
        return axes_of(self.children) - frozenset(self.over)


class Ratio(Node):
    """min(1, conclusion / premise); if lenient, 1 - premise where the conclusion is 0."""

    premise: Node
    conclusion: Node
    lenient: bool


class Applied(Node):
    """A function of truth values about which nothing is known."""

    function: Callable[..., Tensor]
    operands: tuple[Node, ...]


class Either(Node):
    """`then` in the cases where the resolved formula `test` holds, and `otherwise` in the rest.

    An `otherwise` that is not crisp is a fallback, which few calls need.
    """

    test: Node
    then: Node
    otherwise: Node


class Unless(Node):
    """The loss of `costly` times the falsity of `excuse`. Where `costly` is exactly false, it is `excuse`."""

    costly: Node
    excuse: Node


class Sides(Node):
    """The truth of `holds`, whose negation is `fails`."""

    holds: Node
    fails: Node


class Agreement(Node):
    """An equivalence, which is `other` or its negation wherever `label` is 1 or 0."""

    label: Node
    other: Node
    general: Node  # for any truth of `label`
    opposite: Node  # the negation of that


class Negation:
    """1 - x, in a form that keeps its precision."""

    def __init__(self) -> None:
        self.memo: dict[object, object] = {}

    @remembered
    def negate(self, node: Node) -> Node:
        match node:
            case Literal(atom, positive):
                return Literal(atom, not positive)
            case Crisp(formula):
                return Crisp(Connective("not", (formula,), None))
            case Complement(operand):
                return operand
            case Agreement(label, other, general, opposite):
                return Agreement(label, self.negate(other), opposite, general)
            case Either(test, then, otherwise):
                return Either(test, self.negate(then), self.negate(otherwise))
            case Sides(holds, fails):
                return Sides(fails, holds)
            case Gate(operator, operands, weights, p) if operator.dual:
                return Gate(operator.dual, tuple([self.negate(operand) for operand in operands]), weights, p)
            case Quant(operator, over, guards, body, p, scale, site) if operator.dual:
                return Quant(operator.dual, over, guards, self.negate(body), p, scale, site)
        return Complement(node)


def parts_of(node: Node) -> tuple[Node, ...]:
    """The operands of a node in normal form."""
    match node:
        case Gate(_, operands) | Applied(_, operands):
            return operands
        case Quant(_, _, _, operand) | Complement(operand) | Agreement(_, _, operand) | Sides(operand):
            return (operand,)
        case Ratio(a, b) | Either(_, a, b) | Unless(a, b):
            return a, b
    return ()


def is_table(node: Node) -> bool:
    """Whether a node reads truths that were bound as a tensor. Those are most often labels."""
    return (
        isinstance(node, Literal)
        and isinstance(node.atom.source, Table)
        and node.atom.reading in ("probability", "crisp")
    )
