"""Puts a back end's operators in place of the connectives, with negation pushed to the leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from logicc.compiler import kernels
from logicc.compiler import tensors as t
from logicc.compiler.formulas import Atom, Classes, Comparison, Connective, Known, Quantifier, quantifier
from logicc.compiler.nodes import Node, Site, axes_of, grouped, remembered
from logicc.compiler.rewrites import solved
from logicc.compiler.tensors import Axis, Const, const
from logicc.tnorms import operators as ops
from logicc.tnorms.operators import Aggregate, Operator, Operators, Residuum


class Literal(Node):
    atom: Atom
    positive: bool


class Crisp(Node):
    """A resolved formula that is evaluated classically."""

    formula: Node


class Logarithm(Node):
    """A truth value whose logarithm is given: a float comparison, or an exact probability."""

    log: Node
    guarded: bool  # its terms must be kept clear of the cases that a guard leaves out


class Complement(Node):
    operand: Node


class Gate(Node):
    operator: Operator
    operands: tuple[Node, ...]
    weights: tuple[float, ...] | None
    p: Node | None


class Quant(Node):
    operator: Operator
    over: tuple[Axis, ...]
    guards: tuple[Node, ...]
    body: Node
    p: Node | None
    scale: Node | None
    site: Site

    def free_axes(self) -> frozenset[Any]:
        return axes_of(self.children) - frozenset(self.over)


class Ratio(Node):
    """min(1, conclusion / premise); if lenient, 1 - premise where the conclusion is 0."""

    premise: Node
    conclusion: Node
    lenient: bool


class Applied(Node):
    """A function of truth values about which nothing is known."""

    function: Callable[..., Any]
    operands: tuple[Node, ...]


class Either(Node):
    """`then` in the cases where the resolved formula `test` holds, and `otherwise` in the rest."""

    test: Node
    then: Node
    otherwise: Node
    assumed: bool  # `then` may be taken on trust, since computing it raises a doubt if the test fails


def gate(operator: Operator, operands: Iterable[Node]) -> Node:
    operands = tuple(operands)
    if operator.beyond:
        threshold, few, many = operator.beyond
        operator = few if len(operands) <= threshold else many
    if operator.associative:
        nested = [
            o.operands if isinstance(o, Gate) and o.operator is operator and not o.weights else (o,) for o in operands
        ]
        if sum(map(len, nested)) <= len(operands) + 64:  # more would copy shared operands over and over
            operands = tuple([operand for group in nested for operand in group])
        if len(operands) == 1:
            return operands[0]
    return Gate(operator, operands, None, None)


def quant(operator: Operator, over: Any, guards: Any, body: Node, p: Any, scale: Any, site: Site) -> Node:
    """A quantifier, merged with its like and pushed inward wherever that is exact."""
    plain = not guards and scale is None
    if plain and isinstance(body, Quant) and (body.operator, body.p, body.scale) == (operator, p, None):
        # A guard that ignores the outer axes gathers better by itself. Nested means merge only if unguarded.
        guard_allows = not body.guards or operator.associative and axes_of(body.guards) & set(over)
        if guard_allows and (operator.associative or p):
            return quant(operator, (*over, *body.over), body.guards, body.body, p, None, site)
    if isinstance(body, Gate) and operator.associative and body.operator.associative and not body.weights:
        if body.operator is operator and len(parts := grouped(body.operands, lambda node: node.axes)) > 1:
            members = [gate(operator, group) for group in parts.values()]
            return gate(operator, [quant(operator, over, guards, m, p, scale, site) for m in members])
        # min over x of (a or b(x)) is a or (min over x of b(x)), for any monotone `or`; and dually.
        if operator in (ops.MIN, ops.MAX) and body.operator.conjunctive != operator.conjunctive and plain:
            for axis in over:
                inside = [operand for operand in body.operands if axis in operand.axes]
                if 0 < len(inside) < len(body.operands):
                    inner = quant(operator, (axis,), (), gate(body.operator, inside), p, None, site)
                    body = gate(body.operator, [*[o for o in body.operands if axis not in o.axes], inner])
                    rest = tuple([other for other in over if other is not axis])
                    return quant(operator, rest, (), body, p, None, site) if rest else body
    return Quant(operator, tuple(over), tuple(guards), body, p, scale, site)


class Negation:
    """1 - x, in a form that keeps its precision."""

    def __init__(self) -> None:
        self.memo: dict[Any, Any] = {}

    @remembered
    def negate(self, node: Node) -> Node:
        match node:
            case Literal(atom, positive):
                return Literal(atom, not positive)
            case Crisp(formula):
                return Crisp(Connective("not", (formula,), None))
            case Complement(operand):
                return operand
            case Either(test, then, otherwise, assumed):
                return Either(test, self.negate(then), self.negate(otherwise), assumed)
            case Gate(operator, operands, weights, p) if operator.dual:
                return Gate(operator.dual, tuple([self.negate(operand) for operand in operands]), weights, p)
            case Quant(operator, over, guards, body, p, scale, site) if operator.dual:
                return Quant(operator.dual, over, guards, self.negate(body), p, scale, site)
        return Complement(node)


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
        parts = node.operands if isinstance(node, Connective) else (node.body,) if isinstance(node, Quantifier) else ()
        found = tuple(dict.fromkeys(comparison for part in parts for comparison in self.graded(part)))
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
            floats = t.whole(kernels.any_float, t.Context("device"), *[t.as_select(s).source for s in terms])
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
            both = [self.implies(parts[0], parts[1], learnable), self.implies(parts[1], parts[0], learnable)]
            return gate(operators.conjunction, both)
        assert node.k is not None
        return self.counted(kind, node.k, lambda op: Gate(op, tuple(parts), None, None), len(parts))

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
            sign = node.sign if positive else kernels.OPPOSITE[node.sign]
            if sign == "!=":
                return Crisp(Comparison(sign, *node.fields[1:]))
            closeness = kernels.closeness(sign, positive or sign == "==", self.scale)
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


def power_of(aggregate: Aggregate) -> Node | None:
    if aggregate.power is not None:
        return t.Size(getattr, (const(aggregate.power), const("p")), None)
    return const(1) if getattr(aggregate.operator.truth, "weighs", False) else None


def over_cases(
    aggregate: Aggregate, over: Any, guards: Any, body: Node, site: Site, p: Any = None, scale: Any = None
) -> Node:
    """A quantifier whose operator may depend on how many cases there are."""
    operator, count = aggregate.operator, t.case_count(over)

    def by_count(least: int, enough: Node, too_few: Node) -> Node:
        if isinstance(count, Const) and (not guards or count.value < least):
            return enough if count.value >= least else too_few
        if not guards:
            return Either(Comparison(">=", count, const(least), False, None), enough, too_few, False)
        return Either(quantifier("at_least", over, guards, Known(True), site, least), enough, too_few, False)

    if operator.beyond:
        few, many = (quant(op, over, guards, body, None, scale, site) for op in operator.beyond[1:])
        return by_count(operator.beyond[0] + 1, many, few)
    node = quant(operator, over, guards, body, p or power_of(aggregate), scale, site)
    return node if operator.empty is None else by_count(operator.needs, node, Crisp(Known(operator.empty)))
