"""The arithmetic of each operator's meaning, over a connective's operands and a quantifier's cases alike."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, remembered, substitute, walk
from logicc.compiler.graph.normal_forms import Crisp, Gate, Literal, Quant
from logicc.compiler.graph.tensors import const
from logicc.compiler.ir import bins
from logicc.compiler.ir import build as b
from logicc.compiler.ir.build import Guard
from logicc.compiler.ir.nodes import Fold, Foreign, Op, Stacking
from logicc.compiler.normal.joins import Matching
from logicc.compiler.normal.keys import Keyed
from logicc.compiler.runtime import contraction, plug_ins
from logicc.compiler.runtime.logarithms import LOG_ZERO
from logicc.compiler.semantics import chances, means, networks, ranked, scaled, scans
from logicc.compiler.semantics.atoms import LOG, PLAIN, WIDE, Atoms, sigmoid
from logicc.compiler.semantics.cases import Walk, Walker, projected
from logicc.compiler.semantics.rolling import Network, Pick
from logicc.compiler.semantics.scaled import Scaled
from logicc.tnorms.operators import (
    NEAREST,
    AllLossesBut,
    Basic,
    BoundedCount,
    Chance,
    KthLargest,
    LeastLosses,
    Meaning,
    OnBest,
    PluggedIn,
    Unit,
)

Joined = Gate | Quant
View = Callable[[Node, Guard], Node]
_FOLDS = {Basic.PRODUCT: Fold.PRODUCT, Basic.EITHER: Fold.EITHER, Basic.MIN: Fold.MIN, Basic.MAX: Fold.MAX}
_WRITTEN_OUT = 16  # operands times counts, up to which a count needs no loop


class Views(Protocol):
    """What is needed of the operands."""

    atoms: Atoms

    def number(self, node: Node, is_wide: bool, mask: Guard) -> Scaled: ...
    def truth(self, node: Node, mask: Guard) -> Node: ...
    def falsity(self, node: Node, mask: Guard) -> Node: ...
    def log(self, node: Node, mask: Guard) -> Node: ...
    def crisp(self, node: Node, mask: Guard) -> Node: ...
    def has_log(self, node: Node) -> bool: ...
    def negate(self, node: Node) -> Node: ...


def is_crisp(node: Node) -> bool:
    return isinstance(node, Crisp) or isinstance(node, Literal) and node.atom.reading == "crisp"


class Settled(NamedTuple):
    is_decided: Node  # by the crisp operands alone
    rest: Node  # the `and` or `or` of the other operands


class Connectives:
    def __init__(self, views: Views, walker: Walker) -> None:
        self.views, self.walker = views, walker
        self.means = means.Means(self.cases_of, self.weight_of)
        self.memo: dict[object, object] = {}

    @remembered
    def cases_of(self, node: Joined, mask: Guard) -> list[Walk]:
        if isinstance(node, Gate):
            return self.walker.operands(node.operands, node.weights, mask)
        return [self.walker.quantified(node.over, node.guards, node.body, mask, node.site)]

    def as_one(self, node: Joined, mask: Guard) -> Walk:
        """For a meaning that needs all the cases along one axis."""
        if isinstance(node, Quant):
            return self.cases_of(node, mask)[0]
        axis, body = networks.as_cases(node.operands, self.walker.rolling)
        return Walk((axis,), None, mask, body)

    def weight_of(self, cases: Walk) -> Node:
        return const(1) if cases.weight is None else self.views.atoms.terms.single(cases.weight, None)

    def sum_of(self, parts: list[Walk], view: View) -> Node:
        def weighted(cases: Walk) -> Node:
            return scans.reduced(Fold.SUM, cases, lambda *case: b.mul(self.weight_of(cases), view(*case)))

        return b.pairwise(b.add, [weighted(cases) for cases in parts] or [const(0.0)])

    def total(self, node: Joined, view: View, mask: Guard) -> Node:
        """Each sampled case stands for several."""
        return b.mul(self.sum_of(self.cases_of(node, mask), view), getattr(node, "scale", None) or 1)

    def folded(self, fold: Fold, parts: list[Walk], is_wide: bool) -> Scaled:
        found = [scans.folded(fold, cases, lambda body, own: self.views.number(body, is_wide, own)) for cases in parts]
        return b.pairwise(scaled.PAIRS[fold], found or [scaled.identity(fold, is_wide)])

    def settled(self, node: Joined, mask: Guard) -> Settled | None:
        """None unless it is an `and` or `or` with both crisp and graded operands."""
        if not isinstance(node, Gate) or node.weights or node.operator.meaning not in (Basic.PRODUCT, Basic.EITHER):
            return None
        crisp = [operand for operand in node.operands if is_crisp(operand)]
        rest = tuple([operand for operand in node.operands if not is_crisp(operand)])
        if not crisp or not rest or len(crisp) > _WRITTEN_OUT:
            return None
        sign = b.invert if node.operator.meaning is Basic.PRODUCT else lambda holds: holds
        decides = b.pairwise(b.either, [sign(self.views.crisp(operand, mask)) for operand in crisp])
        return Settled(decides, rest[0] if len(rest) == 1 else node.changed(operands=rest))

    def number(self, node: Joined, is_wide: bool, mask: Guard) -> Scaled:
        """In whichever form comes first."""
        views, meaning = self.views, node.operator.meaning
        if settled := self.settled(node, mask):
            decided = scaled.known(meaning is Basic.EITHER, is_wide)
            return scaled.chosen(settled.is_decided, decided, views.number(settled.rest, is_wide, mask))
        is_sampled = isinstance(node, Quant) and node.scale is not None
        if isinstance(meaning, LeastLosses | AllLossesBut) or meaning is Basic.PRODUCT and is_sampled:
            return scaled.exp(views.log(node, mask), is_wide)
        match meaning:
            case Chance() if chances.is_one_of_logits(node):
                return scaled.exp(views.log(node, mask), is_wide)
            case Basic.PRODUCT if isinstance(node, Quant) and is_wide and views.has_log(node):
                return scaled.exp(views.log(node, mask))
            case Basic.EITHER if is_sampled:
                return self.sampled_either(node, mask)
            case Basic.EITHER if isinstance(node, Quant) and is_wide and self.is_join_of_logits(node):
                return self.either_in_one_pass(node, mask)
            case Basic.PRODUCT | Basic.EITHER | Basic.MIN | Basic.MAX:
                return self.folded(_FOLDS[meaning], self.cases_of(node, mask), is_wide)
            case Basic.SUM:
                return scaled.capped(self.sum_of_truths(node, is_wide, mask))
            case Basic.BOUNDED_SUM:
                return scaled.at_most_one(self.sum_of_truths(node, is_wide, mask))
            case Basic.BOUNDED_DIFFERENCE:
                return scaled.plain(b.not_below(b.sub(1.0, self.total(node, views.falsity, mask)), 0.0))
            case Basic.OPPOSITE:
                return scaled.complement(views.number(views.negate(node), False, mask))
            case Basic.MEAN_OR_TRUE:
                mean, weight = self.means.mean(node, views.truth, mask)
                return scaled.plain(b.select(b.less(0, weight), mean, 1.0))
            case Basic.POWER_MEAN:
                return self.power_mean(node, is_wide, mask)
            case Unit():
                return self.unit(node, meaning, WIDE if is_wide else PLAIN, mask)
            case BoundedCount(k):  # with a gradient at both ends: `at_most` learns at 1, as `at_least` does at 0
                excess = b.sub(self.total(node, views.truth, mask), float(k - 1))
                return scaled.plain(b.select(b.less(1.0, excess), 1.0, b.not_below(excess, 0.0)))
            case PluggedIn():
                return scaled.plain(self.plugged_in(node, meaning, mask))
            case Chance() if isinstance(node, Gate) and len(node.operands) * chances.highest(meaning) <= _WRITTEN_OUT:
                sides = [self.sides(meaning, operand, is_wide, mask) for operand in node.operands]
                return scaled.capped(chances.of_operands(meaning, sides))
        return self.of_cases(meaning, self.as_one(node, mask), is_wide)

    def of_cases(self, meaning: Meaning, cases: Walk, is_wide: bool) -> Scaled:
        match meaning:
            case Chance():
                return scaled.capped(
                    chances.of_cases(meaning, cases, *self.sides(meaning, cases.body, is_wide, cases.mask))
                )
            case KthLargest(k):
                return self.kth_largest(cases, k, is_wide)
            case OnBest(inner):
                return self.of_cases(inner.meaning, self.best(meaning, cases), is_wide)
        assert isinstance(meaning, Basic)
        return self.folded(_FOLDS[meaning], [cases], is_wide)

    def best(self, meaning: OnBest, cases: Walk) -> Walk:
        if not ranked.are_few(cases):
            return ranked.chosen(cases, *self.ranking(cases, meaning.count, meaning.truest))
        is_best = ranked.among_few(cases, self.key(cases.body, meaning.truest, cases.mask), meaning.count)
        return cases._replace(guard=b.narrowed(cases.guard, is_best), run=None)

    def log(self, node: Joined, mask: Guard) -> Node | None:
        """None if that is just the logarithm of the truth."""
        views, meaning = self.views, node.operator.meaning
        match meaning:
            case Basic.PRODUCT:
                return self.total(node, views.log, mask)
            case Basic.EITHER if settled := self.settled(node, mask):
                return b.select(settled.is_decided, 0.0, views.log(settled.rest, mask))
            case Basic.MIN | Basic.MAX if views.has_log(node):
                found = [scans.reduced(_FOLDS[meaning], cases, views.log) for cases in self.cases_of(node, mask)]
                extreme = b.pairwise(partial(b.apply, Op.MIN if meaning is Basic.MIN else Op.MAX), found)
                return (
                    b.not_below(extreme, LOG_ZERO)
                    if meaning is Basic.MAX
                    else b.select(b.less(1.0, extreme), 0.0, extreme)
                )
            case NEAREST.meaning if views.has_log(node):
                cases = self.as_one(node, mask)
                best = ranked.chosen(cases, *self.ranking(cases, 1, True))
                return b.not_below(scans.reduced(Fold.MAX, best, views.log), LOG_ZERO)
            case Chance() if chances.is_one_of_logits(node):
                cases = self.as_one(node, mask)
                return chances.log_of_exactly_one(cases, b.real(self.key(cases.body, True, cases.mask)))
            case Unit(alpha=alpha) if alpha is not None:
                return self.unit(node, meaning, LOG, mask).mantissa
            case LeastLosses(1) if isinstance(node, Gate) and len(node.operands) <= _WRITTEN_OUT:
                logs = [views.log(operand, mask) for operand in node.operands]
                return b.pairwise(lambda x, y: b.select(b.either(b.less(x, y), b.is_nan(y)), y, x), logs)
            case LeastLosses(k):
                cases = self.as_one(node, mask)
                best = ranked.chosen(cases, *self.ranking(cases, k, True))
                return b.reduce(
                    Fold.SUM, best.over, None, b.select(best.guard, views.log(best.body, best.mask), LOG_ZERO)
                )
            case AllLossesBut(k):
                cases = self.as_one(node, mask)
                if k:  # by the losses themselves, since the falsities of two large ones both round to 1
                    cases = ranked.without(cases, self.loss, *self.ranking_by(self.loss, cases, k))
                return self.sum_of([cases], views.log)
        return None

    def loss(self, node: Node, mask: Guard) -> Node:
        """As a key for the cases that are let off. NaN comes last, so that it stays among the others, and shows."""
        loss = b.neg(self.views.log(node, mask))
        return b.select(b.is_nan(loss), -math.inf, loss)

    def kth_largest(self, cases: Walk, k: int, is_wide: bool) -> Scaled:
        place, case = self.ranking(cases, k, True)
        first, last = (ranked.chosen(cases, place, substitute(case, {place: const(at)})) for at in (0, k - 1))
        found = self.views.number(last.body, is_wide, last.mask)
        has_nan = b.is_nan(self.key(first.body, True, first.mask))  # which a ranking puts first
        found = replace(found, mantissa=b.select(has_nan, math.nan, found.mantissa))
        return scaled.chosen(last.guard, found, scaled.known(False, is_wide))

    def sum_of_truths(self, node: Joined, is_wide: bool, mask: Guard) -> Scaled:
        total = self.folded(Fold.SUM, self.cases_of(node, mask), is_wide)
        scale = getattr(node, "scale", None)
        return total if scale is None else replace(total, mantissa=b.mul(total.mantissa, scale), stray=math.inf)

    def is_join_of_logits(self, node: Quant) -> bool:
        is_join = any(isinstance(guard, Keyed | Matching) for guard in node.guards)
        return is_join and self.views.has_log(self.views.negate(node.body))

    def either_in_one_pass(self, node: Quant, mask: Guard) -> Scaled:
        """1 - exp(Σ log falsity), since each pass over a join is costly. Only an underflow takes more."""
        (cases,) = self.cases_of(node, mask)
        # An empty list is common, and its 0 is exact. A trace from each case tells it from an underflow.
        log = self.sum_of([cases], lambda body, own: b.sub(self.views.log(self.views.negate(body), own), 1e-37))
        axes, (log,) = t.in_order(log.axes), chances.ahead(cases, [log], 1)
        is_tiny = b.both(b.less(-1e-20, log), b.less(log, 0))
        if axes and bins.is_keyed(cases.guard):  # bins are filled for all groups or none
            cases = cases._replace(guard=b.narrowed(cases.guard, b.reduce(Fold.ANY, axes, None, is_tiny)))
        usual = scaled.one_minus_exp(b.select(is_tiny, -1.0, log))
        return scaled.chosen(is_tiny, self.folded(Fold.SUM, [cases], True), usual, Op.RARELY)

    def sampled_either(self, node: Joined, mask: Guard) -> Scaled:
        """1 - (1 - v)^n, which for a tiny v is n v."""
        log = self.total(node, lambda body, own: self.views.log(self.views.negate(body), own), mask)
        return scaled.chosen(b.less(-1e-5, log), self.sum_of_truths(node, True, mask), scaled.one_minus_exp(log))

    def unit(self, node: Joined, unit: Unit, form: str, mask: Guard) -> Scaled:
        total = self.total(node, self.views.falsity if unit.of_falsities else self.views.truth, mask)
        margin = b.sub(total, unit.level) if unit.above else b.sub(unit.level, total)
        if unit.alpha is not None:
            return sigmoid(b.mul(margin, unit.alpha), form)
        fires = (b.at_most if unit.at_level else b.less)(0, margin)
        return scaled.plain(b.add(b.select(fires, 1.0, 0.0), b.mul(margin, 0.0)))  # so that backward() works

    def sides(self, count: Chance, node: Node, is_wide: bool, mask: Guard) -> tuple[Scaled, Scaled]:
        """The chances of a success and of a failure."""
        own, other = (self.views.number(side, is_wide, mask) for side in (node, self.opposite(node)))
        return (other, own) if count.negated else (own, other)

    def opposite(self, node: Node) -> Node:
        """Operands in a table are negated before they go in, which keeps their precision."""
        if isinstance(node, Pick) and isinstance(node.source, Network) and node.source.own is None:
            pieces = tuple([(axis, self.views.negate(formula)) for axis, formula in node.source.pieces])
            return node.changed(source=Network(pieces, None))
        return self.views.negate(node)

    def key(self, body: Node, truest: bool, mask: Guard) -> Node:
        """What cases are ranked by."""
        if isinstance(body, Literal) and body.atom.reading == "sigmoid":
            logit = self.views.atoms.raw_at(body.atom, mask)
            return logit if body.positive == truest else b.neg(logit)
        if self.views.has_log(body) and not isinstance(body, Literal) and not truest:
            return b.neg(self.views.log(body, mask))
        return self.views.log(body if truest else self.opposite(body), mask)

    def ranking(self, cases: Walk, count: int, truest: bool) -> tuple[t.Axis, Node]:
        return self.ranking_by(lambda body, mask: self.key(body, truest, mask), cases, count)

    def ranking_by(self, key: View, cases: Walk, count: int) -> tuple[t.Axis, Node]:
        in_runs = cases.run and key(cases.body, cases.run.mask)
        return ranked.places(cases, (key(cases.body, cases.mask), in_runs), count)

    def plugged_in(self, node: Joined, meaning: PluggedIn, mask: Guard) -> Node:
        if isinstance(node, Gate) and len(node.operands) <= _WRITTEN_OUT:
            truths = tuple([b.real(self.views.truth(operand, mask)) for operand in node.operands])
            return Stacking(meaning.function, truths, (), None, False)
        cases = self.as_one(node, mask)
        truth = b.real(self.views.truth(cases.body, cases.mask))
        return Foreign(self.over_cases(meaning), (truth,), cases.over, cases.guard, meaning.is_lawful)

    @remembered
    def over_cases(self, meaning: PluggedIn) -> Callable[..., object]:
        """One function for each meaning, so that equal calls are one node."""
        function = plug_ins.on_padded if meaning.is_lawful else plug_ins.on_kept
        return partial(function, meaning.function, meaning.identity)

    def power_mean(self, node: Joined, is_wide: bool, mask: Guard) -> Scaled:
        views = self.views
        if isinstance(node, Quant) and (factors := means.factors_of(node)) and not self.loops_serve(node):
            return scaled.plain(self.contracted(node, factors, mask))
        if not is_wide:
            return scaled.plain(self.means.power_mean(node, views.truth, mask))
        # The mean of truths that are scaled up alike, so that the largest is near 1.
        top = self.means.largest(node, lambda body, own: scaled.level_of(views.number(body, True, own)), mask)
        top = b.select(b.less(top, scaled.NO_TRUTH / 20), 0.0, top)
        mean = self.means.power_mean(node, lambda body, own: scaled.at(views.number(body, True, own), top), mask)
        return scaled.times(scaled.widened(scaled.plain(mean)), Scaled(const(1.0), top))

    def loops_serve(self, node: Quant) -> bool:
        """In a kernel they do until a call has many cases. That must show before any model has run."""
        ceiling, count = self.walker.ceiling, t.case_count(node.axes.union(node.over))
        if not ceiling or ceiling.needs_products or any(isinstance(own, t.Call) for own in walk([count])):
            return False
        check = t.whole(contraction.while_few, count, t.Context("reads_freely"), ceiling)
        self.walker.limits = {check: None, **self.walker.limits}
        return True

    def contracted(self, node: Quant, factors: tuple[Node, ...], mask: Guard) -> Node:
        """A power that is too high for that takes the loops, which have no cases otherwise."""
        assert node.p is not None
        self.walker.notes["a p-mean of a product is a matrix product"] = None
        self.walker.limits[t.whole(contraction.refuse_too_many, t.case_count(node.over), site=node.site)] = None
        first, is_precise = node.over[0], t.flag(contraction.is_precise, node.p)
        short = t.Axis(t.size(contraction.length_unless_precise, first.size, node.p), first.tag, first.role)
        product = means.contracted(node, [self.views.truth(f, projected(mask, f.axes)) for f in factors])
        if b.is_number(is_precise, True):
            return product
        looped = node.changed(over=(short, *node.over[1:]), body=substitute(node.body, {first: short}))
        return b.select(is_precise, product, self.means.power_mean(looped, self.views.truth, mask))
