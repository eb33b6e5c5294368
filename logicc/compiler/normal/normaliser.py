"""Puts a back end's operators in place of the connectives, with negation pushed to the leaves."""

from __future__ import annotations

from collections.abc import Callable

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.formulas import Atom, Classes, Comparison, Connective, Known, Quantifier, subformulas
from logicc.compiler.graph.nodes import Node, remembered
from logicc.compiler.graph.normal_forms import (
    Agreement,
    Applied,
    Crisp,
    Either,
    Gate,
    Literal,
    Logarithm,
    Negation,
    Ratio,
    is_table,
)
from logicc.compiler.graph.reindexing import solved
from logicc.compiler.graph.tensors import Axis, const
from logicc.compiler.normal.laws import gate, over_cases
from logicc.compiler.runtime import algebra
from logicc.compiler.runtime.site import Site
from logicc.tnorms import operators as ops
from logicc.tnorms.operators import Aggregate, Operator, Operators, Residuum


class Normaliser(Negation):
    def __init__(self, operators: Operators, scale: float) -> None:
        super().__init__()
        self.operators, self.scale = operators, scale
        self.notes: dict[str, None] = {}  # the rewrites made, for `explain`

    @remembered
    def graded(self, node: Node) -> tuple[Comparison, ...]:
        """The comparisons in a formula that may be on floats; only one, if that one surely is."""
        if isinstance(node, Comparison):
            return () if node.graded is False else (node,)
        found = tuple(dict.fromkeys(comparison for part in subformulas(node) for comparison in self.graded(part)))
        return next(((comparison,) for comparison in found if comparison.graded), found)

    @remembered
    def normal(self, node: Node, positive: bool = True, learnable: bool = True) -> Node:
        """`learnable` is false inside a negation, a premise, or an operand of iff or xor."""
        flips = isinstance(node, Comparison) or getattr(node, "kind", "") in _TWO_SIDED or not positive
        if flips and not isinstance(node, Classes) and (comparisons := self.graded(node)):
            classical = self.around_floats(node, positive, learnable)
            if comparisons[0].graded:
                return classical
            on_integers = self.signed(node, positive, learnable)
            if on_integers is classical:
                return classical
            terms = [side for comparison in comparisons for side in (comparison.left, comparison.right)]
            floats = t.whole(algebra.any_float, t.Context("device"), *[t.as_select(s).source for s in terms])
            assumed = node is comparisons[0] or all(c.sign not in ("==", "!=") for c in comparisons)
            return Either(Comparison("==", floats, const(1), False, None), classical, on_integers, assumed)
        return self.signed(node, positive, learnable)

    def closed(self, node: Node, axes: tuple[Axis, ...]) -> Node:
        return over_cases(self.operators.forall, axes, (), node, Site.NOWHERE) if axes else node

    def signed(self, node: Node, positive: bool, learnable: bool) -> Node:
        return self.plain(node, learnable) if positive else self.negated(self.plain(node, False))

    def negated(self, node: Node) -> Node:
        negation = self.operators.negation
        return self.negate(node) if negation is None else Applied(negation, (node,))

    def plain(self, node: Node, learnable: bool) -> Node:
        if isinstance(node, Atom):
            return Literal(node, True)
        if isinstance(node, Quantifier):
            return self.quantified(node, node.kind, self.normal(node.body, True, learnable and node.kind in _MONOTONE))
        if not isinstance(node, Connective):
            return Crisp(node)
        kind, operands, operators = node.kind, node.operands, self.operators
        if kind == "not":
            return self.normal(operands[0], False, False)
        if kind == "within":
            return Gate(ops.PRODUCT, (Crisp(operands[0]), self.normal(operands[1], True, learnable)), None, None)
        if kind == "implies":
            return self.implies(
                self.normal(operands[0], True, False), self.normal(operands[1], True, learnable), learnable
            )
        learnable_operands = learnable and kind in _MONOTONE
        parts = [self.normal(operand, True, learnable_operands) for operand in operands]
        if kind in ("and", "or"):
            if len(parts) == 1:
                return parts[0]
            return gate(operators.conjunction if kind == "and" else operators.disjunction, parts)
        if kind == "xor":
            return self.differ(*parts, *[self.negated(part) for part in parts])
        if kind == "iff" and operators.equivalence:
            return Applied(operators.equivalence, tuple(parts))
        if kind == "iff":
            return self.agree(parts[0], parts[1], learnable)
        assert node.k is not None
        return self.counted(kind, node.k, lambda op: Gate(op, tuple(parts), None, None), len(parts))

    def agree(self, a: Node, b: Node, learnable: bool) -> Node:
        conjunction, implication = self.operators.conjunction, self.operators.implication
        general = gate(conjunction, [self.implies(a, b, learnable), self.implies(b, a, learnable)])
        # With an identity, and implications that are `~a | b` on 0 and 1, a label leaves just the other side.
        is_material = getattr(implication, "associative", False) or getattr(implication, "lenient", False)
        if conjunction.associative and is_material and is_table(a) != is_table(b):
            return Agreement(*((a, b) if is_table(a) else (b, a)), general, self.negate(general))
        return general

    def differ(self, a: Node, b: Node, not_a: Node, not_b: Node) -> Node:
        conjunction = self.operators.conjunction
        return gate(self.operators.disjunction, [gate(conjunction, [a, not_b]), gate(conjunction, [not_a, b])])

    def implies(self, a: Node, b: Node, learnable: bool) -> Node:
        implication = self.operators.implication
        if isinstance(implication, Residuum):
            if not (_is_crisp(a) or implication.lenient and (not learnable or _is_crisp(b))):
                return Ratio(a, b, implication.lenient)
            implication = ops.PROBABILISTIC_OR
        if isinstance(implication, Operator):
            return gate(implication, [self.negate(a), b])
        return Applied(implication, (a, b))

    def around_floats(self, node: Node, positive: bool, learnable: bool) -> Node:
        """Only and, or and not; a negation reaches each comparison and turns it into its opposite."""
        if isinstance(node, Comparison):
            sign = node.sign if positive else algebra.OPPOSITE[node.sign]
            if sign == "!=":
                return Crisp(Comparison(sign, *node.fields[1:]))
            closeness = algebra.closeness(sign, positive or sign == "==", self.scale)
            return Logarithm(t.calc(closeness, node.left, node.right, t.Context("checks"), site=node.site), True)
        learnable = learnable and positive
        if isinstance(node, Quantifier) and node.k is None:
            kind = {"forall": "exists", "exists": "forall"}[node.kind]
            return self.quantified(node, kind, self.normal(node.body, False, False))
        if not isinstance(node, Connective) or node.k is not None:
            return self.signed(node, positive, learnable)
        kind, operands = node.kind, node.operands
        both, some = self.operators.conjunction, self.operators.disjunction
        if kind == "not":
            return self.normal(operands[0], True, False)
        if kind == "within":
            return gate(ops.PROBABILISTIC_OR, [self.negate(Crisp(operands[0])), self.normal(operands[1], False, False)])
        if kind in ("and", "or"):
            return gate(some if kind == "and" else both, [self.normal(o, False, False) for o in operands])
        if kind == "implies":
            parts = [self.normal(operands[0], not positive, False), self.normal(operands[1], positive, learnable)]
            return gate(some if positive else both, parts)
        a, b, not_a, not_b = (self.normal(operand, sign, False) for sign in (True, False) for operand in operands)
        if (kind == "xor") == positive:
            return self.differ(a, b, not_a, not_b)
        return gate(both, [gate(some, [not_a, b]), gate(some, [not_b, a])])

    def counted(self, kind: str, k: int, apply: Callable[[Operator], Node], most: int | None) -> Node:
        def at_least(k: int) -> Node:
            if k <= 0 or most is not None and k > most:
                return Crisp(Known(k <= 0))
            return apply(self.operators.count(k, False))  # type: ignore[arg-type]

        if kind != "exactly":
            return at_least(k) if kind == "at_least" else self.negated(at_least(k + 1))
        if k < 0 or most is not None and k > most:
            if self.operators.count(1, True):
                return Crisp(Known(False))
        elif most != 0 and (exact := self.operators.count(k, True)):
            return apply(exact)
        return gate(self.operators.conjunction, [at_least(k), self.negated(at_least(k + 1))])

    def quantified(self, node: Quantifier, kind: str, body: Node) -> Node:
        over, guards, body = solved(node.over, node.guards, body)
        if over != node.over:
            self.notes["an equation is solved for a variable, whose axis goes"] = None
        if node.k is not None:
            return self.counted(kind, node.k, lambda op: over_cases(Aggregate(op), over, guards, body, node.site), None)
        aggregate: Aggregate = getattr(self.operators, f"listed_{kind}" if node.listed else kind)
        if node.p is not None and aggregate.power is None:
            aggregate = Aggregate(ops.MEAN_ERROR if kind == "forall" else ops.MEAN_POWER)
        return over_cases(aggregate, over, guards, body, node.site, node.p, node.scale)


_MONOTONE = ("and", "or", "forall", "exists", "at_least")
_TWO_SIDED = ("implies", "iff", "xor")


def _is_crisp(node: Node) -> bool:
    return isinstance(node, Crisp) or isinstance(node, Literal) and node.atom.reading == "crisp"
