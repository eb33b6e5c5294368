"""A normal form's truth, and the logarithm of that, in IR."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.formulas import LOGITS
from logicc.compiler.graph.nodes import Node, remembered, substitute
from logicc.compiler.graph.normal_forms import (
    Agreement,
    Applied,
    Complement,
    Crisp,
    Distance,
    Either,
    Gate,
    Literal,
    Logarithm,
    Negation,
    Quant,
    Ratio,
    Sides,
    Unless,
    parts_of,
)
from logicc.compiler.ir import build as b
from logicc.compiler.ir.build import Guard
from logicc.compiler.ir.nodes import Fold, Foreign, Op, Piece, Stepwise, Table
from logicc.compiler.runtime import gradients
from logicc.compiler.runtime.logarithms import LOG_ZERO
from logicc.compiler.semantics import chances, kinks, scaled
from logicc.compiler.semantics.atoms import LOG, PLAIN, WIDE, sigmoid
from logicc.compiler.semantics.classical import COMPARE, Classical
from logicc.compiler.semantics.connectives import Connectives, is_crisp
from logicc.compiler.semantics.extremes import Extremes
from logicc.compiler.semantics.in_logs import InLogs
from logicc.compiler.semantics.rolling import Network, Pick
from logicc.compiler.semantics.scaled import Scaled
from logicc.compiler.semantics.terms import components_of, has_floats
from logicc.tnorms.operators import NEAREST, PRODUCT, AllLossesBut, Basic, LeastLosses, Unit

_LEAST_PLAIN = 2.0**-60  # from here up, no underflow on the way can have cost a truth or its gradient any precision
_SHORT_FORMULA = 24  # literals
_NEED_NO_SUBTRACTION = (Basic.PRODUCT, Basic.EITHER, Basic.SUM, Basic.MIN, Basic.MAX)


class _Widely(Node):
    """A formula that is computed with exponents all the way."""

    formula: Gate | Quant


def _widely(node: Node) -> Node:
    return _Widely(node) if isinstance(node, Gate | Quant) else node


class Graded(Negation):
    def __init__(self, classical: Classical, is_sharded: bool) -> None:
        super().__init__()
        self.classical, self.atoms, self.terms = classical, classical.atoms, classical.terms
        self.connectives = Connectives(self, classical.walker)
        self.extremes = Extremes(self.connectives)
        self.in_logs = InLogs(self, self.connectives, is_sharded)
        self.rows: dict[Node, Scaled] = {}  # the bounds of each network's rows so far

    def truth(self, node: Node, mask: Guard) -> Node:
        return self.number(node, False, mask).mantissa

    def falsity(self, node: Node, mask: Guard) -> Node:
        return self.truth(self.negate(node), mask)

    def crisp(self, node: Node, mask: Guard) -> Node:
        if isinstance(node, Crisp):
            return self.classical.holds(node.formula, mask)
        assert isinstance(node, Literal)
        holds = self.atoms.holds(node.atom, mask)
        return holds if node.positive else b.invert(holds)

    def either(self, node: Either, view: Callable[[Node, Guard], Scaled], mask: Guard) -> Scaled:
        test = self.classical.holds(node.test, mask)
        if isinstance(node.otherwise, Crisp):  # the first branch may then read padding where the test fails
            narrowed = mask and b.narrowed(mask, test)
            return scaled.chosen(test, view(node.then, narrowed), view(node.otherwise, mask))
        usual = view(node.then, mask)
        return scaled.chosen(b.invert(test), view(node.otherwise, mask), usual, Op.RARELY)

    def by_test(self, node: Either, view: Callable[[Node, Guard], Node], mask: Guard) -> Node:
        return self.either(node, lambda *branch: scaled.plain(view(*branch)), mask).mantissa

    @remembered
    def number(self, node: Node, is_wide: bool, mask: Guard) -> Scaled:
        """The truth. If it `is_wide` it has an exponent, and so keeps its relative precision at any size."""
        if is_crisp(node):
            return scaled.known(self.crisp(node, mask), is_wide)
        match node:
            case Literal(atom, positive):
                return self.atoms.graded(atom, positive, WIDE if is_wide else PLAIN, mask)
            case Pick(Network() as source, (row,)):
                table, like = self.network(source, is_wide, mask)
                return scaled.in_form(scaled.loaded(table, (self.terms.single(row, None),), like), is_wide)
            case Pick(own, (row,)):
                like = self.rows[own]
                return scaled.in_form(scaled.loaded(own, (self.terms.single(row, None),), like), is_wide)
            case Sides(holds):
                return self.number(holds, is_wide, mask)
            case Either():
                return self.either(node, lambda part, own: self.number(part, is_wide, own), mask)
            case Agreement():
                return self.agreement(node, lambda part: self.number(part, is_wide, mask), mask)
            case Ratio():
                return scaled.in_form(self.ratio(node, mask), is_wide)
            case Complement(operand):
                return scaled.in_form(self.complement(operand, is_wide, mask), is_wide)
            case Applied(function, operands):
                truths = tuple([b.real(self.truth(operand, mask)) for operand in operands])
                return scaled.in_form(scaled.plain(Foreign(function, truths, (), None, False)), is_wide)
            case Unless(costly, excuse):  # a probability of exactly 0 learns from the plain disjunction
                at_zero = scaled.either(*[self.number(part, is_wide, mask) for part in (excuse, costly)])
                is_zero = scaled.is_log_zero(self.log(costly, mask))
                return scaled.chosen(is_zero, at_zero, scaled.exp(self.log(node, mask), is_wide), Op.RARELY)
            case _Widely(Gate() as gate):
                gate = gate.changed(operands=tuple(map(_widely, gate.operands)))
                return scaled.widened(self.connectives.number(gate, True, mask))
            case _Widely(Quant() as total):
                return scaled.widened(self.connectives.number(total.changed(body=_widely(total.body)), True, mask))
            case Gate() | Quant() if self.extremes.is_of_logits(node):
                return sigmoid(self.extremes.logit(node, mask), WIDE if is_wide else PLAIN)
            case Gate() | Quant() if is_wide and self.is_short(node):
                plain, wide = self.truth(node, mask), self.number(_Widely(node), True, mask)
                is_tiny = b.less(plain, _LEAST_PLAIN)
                mantissa = b.select(is_tiny, wide.mantissa, plain, Op.RARELY)
                exponent = b.select(is_tiny, wide.shift, 0.0, Op.RARELY)
                return scaled.stepwise(Scaled(mantissa, exponent, -math.log2(_LEAST_PLAIN), wide.may_vanish), wide)
            case Gate() | Quant():
                return scaled.in_form(self.connectives.number(node, is_wide, mask), is_wide)
        return scaled.exp(self.log(node, mask), is_wide)

    @remembered
    def literal_count(self, node: Node) -> float:
        """Infinite unless plain arithmetic keeps the formula's relative precision, down to where it underflows."""
        if isinstance(node, Either) or isinstance(node, Gate) and node.operator.meaning in _NEED_NO_SUBTRACTION:
            return sum([self.literal_count(part) for part in parts_of(node)])
        if isinstance(node, Quant) and node.operator.meaning is Basic.SUM and node.scale is None:
            return self.literal_count(node.body)  # what underflows in a sum that is not tiny counts for nothing
        return 1 if isinstance(node, Literal | Crisp) else math.inf

    def is_short(self, node: Node) -> bool:
        """Then kernels try plain arithmetic first, and use exponents only in the vectors where that is too small."""
        return self.literal_count(node) <= _SHORT_FORMULA

    def plain_first(self, node: Node, floors: bool, mask: Guard) -> Node:
        """The logarithm of a short formula, or of a ratio of two."""
        sides = parts_of(node) if isinstance(node, Ratio) else (node,)
        wide = list(map(_widely, sides))
        precise = self.number(node.rebuilt((*wide, node.lenient)) if isinstance(node, Ratio) else wide[0], True, mask)
        precise_log = (scaled.floored_log if floors else scaled.log)(precise)
        *premise, truth = [self.truth(side, mask) for side in sides]
        is_tiny = b.less(truth, _LEAST_PLAIN)
        truth = b.select(is_tiny, 1.0, truth)
        log = b.apply(Op.LOG, truth)
        if premise:
            excess = b.div(premise[0], truth)
            log = b.neg(b.apply(Op.LOG, b.select(b.at_most(excess, 1.0), 1.0, excess)))
        return Stepwise(b.select(is_tiny, precise_log, log, Op.RARELY), precise_log)

    def tries_plain(self, node: Node) -> bool:
        return isinstance(node, Gate | Quant | Ratio) and all(
            map(self.is_short, parts_of(node) if isinstance(node, Ratio) else [node])
        )

    @remembered
    def network(self, node: Network, is_wide: bool, mask: Guard) -> tuple[Table, Scaled]:
        if not is_wide and any(isinstance(formula, Ratio) for _, formula in node.pieces):
            return self.network(node, True, mask)
        pieces, like, own = [], scaled.known(True, is_wide), node.own and b.own_rows()
        for axis, formula in node.pieces:
            if own and node.own:
                self.rows[own], formula = like, substitute(formula, {node.own: own})
            rows = scaled.bounded(scaled.in_form(self.number(formula, is_wide, mask), is_wide))
            like = replace(like, stray=max(like.stray, rows.stray), may_vanish=like.may_vanish or rows.may_vanish)
            pieces.append(Piece((axis,), scaled.fields_of(rows), False))
        return Table(tuple(pieces), 1, own), like

    def agreement(self, node: Agreement, view: Callable[[Node], Scaled], mask: Guard) -> Scaled:
        """Where the label is 0 or 1 and is not being trained, only the other side is left."""

        def labelled(test: Node) -> Scaled:
            x, y = view(node.other), view(self.negate(node.other))
            if not (isinstance(node.other, Literal) and node.other.atom.reading == "sigmoid"):
                return scaled.chosen(test, x, y)
            return replace(
                x,
                mantissa=b.merged(test, x.mantissa, y.mantissa),
                exponent=x.exponent and b.merged(test, x.shift, y.shift),
            )

        if is_crisp(node.label):
            return labelled(self.crisp(node.label, mask))
        if not isinstance(node.label, Literal) or node.label.atom.reading != "probability":
            return view(node.general)
        atom, general = node.label.atom, view(node.general)
        label = self.atoms.raw_at(atom, mask)  # anything but 0 and 1 takes the general form, which checks it
        is_true, is_false = (b.equal(label, value) for value in ((1, 0) if node.label.positive else (0, 1)))
        is_soft = b.either(b.invert(b.either(is_true, is_false)), t.flag(gradients.has_gradient, atom.source))
        return scaled.stepwise(scaled.chosen(b.narrowed(mask, is_soft), general, labelled(is_true), Op.RARELY), general)

    def ratio(self, node: Ratio, mask: Guard) -> Scaled:
        premise, conclusion = (self.number(side, True, mask) for side in parts_of(node))
        result = scaled.ratio(premise, conclusion)
        if not node.lenient:
            return result
        return scaled.chosen(scaled.is_zero(conclusion), self.at_zero(node, mask), result, Op.RARELY)

    def at_zero(self, node: Ratio, mask: Guard) -> Scaled:
        """An implication whose conclusion is 0. Probabilities are no more precise than plain arithmetic on them."""
        factors = node.premise.operands if isinstance(node.premise, Gate) else (node.premise,)
        is_plain = self.has_logs_at_hand(node) and not any(map(self.has_log, factors))
        if not node.lenient:
            return scaled.ratio(*[self.number(side, True, mask) for side in parts_of(node)])
        premise, conclusion = (self.number(side, not is_plain, mask) for side in parts_of(node))
        material = self.number(self.negate(node.premise), not is_plain, mask)
        if is_plain or conclusion.may_vanish:
            return scaled.plus(material, scaled.times(premise, conclusion))
        return material

    def complement(self, node: Node, is_wide: bool, mask: Guard) -> Scaled:
        if isinstance(node, Ratio) and is_wide and not node.lenient:
            # 1 - b / a = (1 - b)(1 - q) with q = b(1 - a) / a(1 - b), which holds up as a and b near 1.
            a, not_a, c, not_c = (
                self.number(x, True, mask) for side in parts_of(node) for x in (side, self.negate(side))
            )
            share = scaled.ratio(scaled.times(a, not_c), scaled.times(not_a, c))
            return scaled.times(not_c, scaled.complement(share))
        if self.has_log(node) and not isinstance(node, Ratio):
            return scaled.one_minus_exp(self.log(node, mask))
        return scaled.complement(self.number(node, False, mask))

    @remembered
    def has_log(self, node: Node) -> bool:
        """Whether its logarithm comes naturally, and loses nothing: no probability in it can be exactly 0."""
        if isinstance(node, Literal):
            return node.atom.reading in (*LOGITS, "crisp")
        if chances.is_one_of_logits(node):
            return True
        if isinstance(node, Gate | Quant):
            meaning = node.operator.meaning
            if isinstance(meaning, Unit | LeastLosses | AllLossesBut):
                return not isinstance(meaning, Unit) or meaning.alpha is not None
            if meaning not in (Basic.PRODUCT, Basic.MIN, Basic.MAX, NEAREST.meaning):
                return False
        elif not isinstance(node, Either | Sides | Ratio | Unless):
            return isinstance(node, Crisp | Logarithm)
        parts = parts_of(node)[: 1 if isinstance(node, Unless) else None]
        return all([self.has_log(part) for part in parts])  # noqa: C419  (no C frames)

    @remembered
    def log(self, node: Node, mask: Guard) -> Node:
        """`LOG_ZERO` or less for a truth of 0, with no gradient."""
        if is_crisp(node):
            return b.select(self.crisp(node, mask), 0.0, LOG_ZERO)
        match node:
            case Literal(atom, positive):
                return self.atoms.graded(atom, positive, LOG, mask).mantissa
            case Logarithm(Distance() as distance, scale):
                return self.closeness(distance, scale, mask)
            case Logarithm(log):
                return b.select(mask, self.terms.single(log, mask), -1.0)
            case Sides(holds):
                return self.log(holds, mask)
            case Either():
                return self.by_test(node, self.log, mask)
            case Agreement(_, Literal() as other) if self.has_log(other):
                return self.agreement(node, lambda part: scaled.plain(self.log(part, mask)), mask).mantissa
            case Unless(costly, excuse):
                log = self.log(costly, mask)
                is_zero = scaled.is_log_zero(log)
                scaled_log = b.mul(self.falsity(excuse, mask), b.select(is_zero, 0.0, log))
                return b.select(is_zero, self.log(excuse, mask), scaled_log, Op.RARELY)
            case Ratio() if self.has_logs_at_hand(node):
                return self.in_logs.beside(self.log_ratio(node, False, mask), node, False, mask)
            case Gate() | Quant() if self.extremes.is_of_logits(node):
                return sigmoid(self.extremes.logit(node, mask), LOG).mantissa
            case Gate() | Quant() if found := self.connectives.log(node, mask):
                return found
        is_short = self.tries_plain(node)
        log = self.plain_first(node, False, mask) if is_short else scaled.log(self.number(node, True, mask))
        return self.in_logs.beside(log, node, False, mask)

    def has_logs_at_hand(self, node: Ratio) -> bool:
        """Whether both sides are products of literals, whose logarithms serve many cases."""
        sides = [
            side.operands if isinstance(side, Gate) and side.operator is PRODUCT else (side,) for side in parts_of(node)
        ]
        return all(isinstance(factor, Literal | Crisp) for factors in sides for factor in factors)

    def log_ratio(self, node: Ratio, floors: bool, mask: Guard) -> Node:
        premise, conclusion = (self.log(side, mask) for side in parts_of(node))
        if node.lenient and self.has_log(node):
            general = self.log(self.negate(node.premise), mask)
            general = scaled.floored(general) if floors else general
        else:
            general = (scaled.floored_log if floors else scaled.log)(self.at_zero(node, mask))
        return b.select(
            scaled.is_log_zero(conclusion), general, b.not_above(b.sub(conclusion, premise), 0.0), Op.RARELY
        )

    def closeness(self, node: Distance, scale: float, mask: Guard) -> Node:
        """Minus the distance from holding: in every component, or in the nearest one. Integers compare crisply."""
        sides = node.left, node.right
        parts = components_of(sides, node.site)
        is_lower = {"<": (True, False), ">": (False, True), "=": (None, None)}[node.sign[0]]
        left, right = (self.terms.value(kinks.leavable(*side), mask, parts, True) for side in zip(sides, is_lower))
        gap = b.real(b.sub(left, right) if node.sign[0] == "<" else b.sub(right, left))
        if node.sign == "==":
            distance = b.apply(Op.ABS, gap)
        else:  # a strict comparison fails at a tie, so it has its gradient there
            distance = b.select((b.less if len(node.sign) == 1 else b.at_most)(gap, 0), 0.0, gap)
        crisp = b.select(COMPARE[node.sign](left, right), 0.0, LOG_ZERO)
        log = b.select(has_floats(sides), b.mul(distance, -1 / scale), crisp)
        if parts.axis is None:
            return log
        return b.reduce(Fold.SUM, parts.over, None, log) if node.every else kinks.first_greatest(parts.axis, log)
