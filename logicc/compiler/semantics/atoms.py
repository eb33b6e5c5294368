"""An atom's truth, falsity and their logarithms, from logits or probabilities.

Where many atoms read one tensor, its activation goes into a table. Where a guard leaves cases out, those read a
harmless truth, and NaN in them is kept from every gradient.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.formulas import CATEGORICAL, LOGITS, Atom
from logicc.compiler.graph.nodes import Node, axes_of, remembered, walk
from logicc.compiler.graph.tensors import Axis, Const, const
from logicc.compiler.ir import build as b
from logicc.compiler.ir.build import Guard
from logicc.compiler.ir.nodes import Check, Fold, Match, Op, Prepared
from logicc.compiler.runtime import lookup, selects, softmax, truths
from logicc.compiler.runtime.logarithms import LOG_ZERO
from logicc.compiler.semantics import scaled
from logicc.compiler.semantics.cases import projected
from logicc.compiler.semantics.scaled import Scaled
from logicc.compiler.semantics.terms import Terms

PLAIN, WIDE, LOG = "plain", "wide", "log"  # the forms in which an atom can be asked for
LOGIT = "logit"  # and one that only a sigmoid has
_REUSE = 1.5  # reads for each entry, from which a table pays
_FEW_READS = 12  # up to this many literal indices, each is better read by itself
_TIED, _FAINT = 1e12, 1e-30

Indices = tuple[Node, ...]


@dataclass
class _Reads:
    """How the formulas of a plan read one tensor."""

    indices: set[Indices] = field(default_factory=set)
    literals: Counter[int] = field(default_factory=Counter)  # how many have a literal index, by dimension
    widths: Counter[int] = field(default_factory=Counter)

    def is_dense(self, dim: int) -> bool:
        return self.literals[dim] > _FEW_READS and self.literals[dim] >= _REUSE * self.widths[dim]


@dataclass(frozen=True)
class _Softmax:
    """Of one row. The greatest logits and the others are summed apart, so that 1 - p stays precise as p nears 1."""

    inverse: Node  # 1 over the sum of exp(logit - top)
    rest: Node  # that sum without the greatest, or `_TIED` if that ties with another
    log_faint: Node  # the logarithm of `rest`, where that is under `_FAINT`
    top: Node


def _finite(logit: Node) -> Node:
    """Infinite logits, as masks leave them, become certainties that arithmetic can take."""
    return b.not_above(b.not_below(logit, LOG_ZERO), -LOG_ZERO)


def _gap(logit: Node, top: Node, is_nan: Node) -> Node:
    """A softmax's sum and its shares take the exponential of the same node, which a kernel can then save."""
    return b.select(is_nan, 0.0, b.sub(b.not_above(logit, -LOG_ZERO), top))


def _slides(axes: Iterable[Axis]) -> bool:
    """Whether an index with these axes comes to each position many times, as `t + d` does."""
    return sum(axis.role != t.BATCH for axis in axes) > 1


def _nan_where(x: Scaled, is_nan: Node) -> Scaled:
    return replace(x, mantissa=b.select(is_nan, math.nan, x.mantissa))


def _in_form(log: Node, form: str) -> Scaled:
    return scaled.plain(log) if form == LOG else scaled.exp(log, form == WIDE)


def _from_plain(x: Scaled, form: str) -> Scaled:
    return scaled.plain(scaled.log(x)) if form == LOG else scaled.in_form(x, form == WIDE)


def sigmoid(logit: Node, form: str) -> Scaled:
    if form == LOGIT:
        return scaled.plain(_finite(logit))
    if form == LOG:
        return scaled.plain(b.apply(Op.LOG_SIGMOID, logit))
    if form == PLAIN:
        return scaled.plain(b.apply(Op.SIGMOID, logit))
    return Scaled(b.apply(Op.SIGMOID_MANTISSA, logit), b.apply(Op.SIGMOID_EXPONENT, logit), 1.5)


def _from_whole_softmax(atom: Atom, places: Indices, positive: bool, form: str, is_guarded: bool) -> Scaled:
    """For torch, which takes the softmax of all rows in one operation."""
    steps: tuple[Callable[[Tensor], Tensor], ...]
    steps = (softmax.finite, softmax.untrained_where_nan) if is_guarded else (softmax.finite,)
    steps += (softmax.shares if form == PLAIN else softmax.log_shares,)
    own = Prepared(atom.source, places, 0, 0.5, atom.site, steps)
    if positive:
        return scaled.plain(own) if form == PLAIN else _in_form(own, form)
    rest = own.changed(
        indices=(*places[:-1], const(0)), functions=(*steps, softmax.rest if form == PLAIN else softmax.log_rest)
    )
    if form == PLAIN:
        return scaled.plain(b.select(b.at_most(softmax.LEADING, own), rest, b.sub(1.0, own)))
    leading = math.log(softmax.LEADING)
    usual = b.apply(Op.LOG, b.sub(1.0, b.apply(Op.EXP, b.not_above(own, leading))))
    return _in_form(b.select(b.at_most(leading, own), rest, usual), form)


def _harmless(x: Scaled, mask: Guard, form: str) -> Scaled:
    exponent = x.exponent and b.select(mask, x.exponent, 0.0)
    return replace(x, mantissa=b.masked(mask, x.mantissa, -1.0 if form == LOG else 0.5), exponent=exponent)


class Atoms:
    def __init__(self, terms: Terms, formulas: Iterable[Node]) -> None:
        self.terms = terms
        self.memo: dict[object, object] = {}
        self.formulas = list(formulas)

    @cached_property
    def reads(self) -> dict[Node, _Reads]:
        found, formulas = dict[Node, _Reads](), self.formulas
        for atom in [*formulas, *[child for node in walk(formulas, _holds_atoms) for child in node.children]]:
            if isinstance(atom, Atom):
                reads = found.get(atom.source) or found.setdefault(atom.source, _Reads())
                reads.indices.add(atom.indices)
                for dim, index in enumerate(atom.indices):
                    if isinstance(index, Const):
                        reads.literals[dim] += 1
                        reads.widths[dim] = max(reads.widths[dim], index.value + 1)
        return found

    @remembered
    def is_read_twice(self, source: Node, dim: int, literals: tuple[tuple[int, Node], ...]) -> bool:
        """Whether the atoms that have these literal indices walk this dimension in several ways."""
        reads = self.reads.get(source, _Reads()).indices
        alike = [
            own for own in reads if dim < len(own) and all(own[d] is index or own[d].axes for d, index in literals)
        ]
        moving = {own[dim] for own in alike if not isinstance(own[dim], Const)}
        computed = [index for index in moving if not any(isinstance(part, t.Read) for part in walk([index]))]
        return len(moving) > 1 or any(_slides(index.axes) for index in computed)

    def tabulated(self, atom: Atom, mask: Guard) -> tuple[dict[int, Axis], Indices]:
        """The dimensions along which a table of the activation saves work, and the atom's indices."""
        source, reads = atom.source, self.reads.get(atom.source, _Reads())
        literals = tuple([(dim, index) for dim, index in enumerate(atom.indices) if isinstance(index, Const)])
        dims: dict[int, Axis] = {}
        for dim, index in enumerate(atom.indices):
            is_literal = isinstance(index, Const) or any(axis.role == t.MEMBERS for axis in index.axes)
            # A softmax walks its classes anyway, so their table pays even if data says where the reads start.
            is_class = atom.reading == "softmax" and dim == len(atom.indices) - 1
            is_reread = (
                is_class
                and _slides(index.axes - axes_of(atom.indices[:-1]))
                or self.is_read_twice(source, dim, literals)
            )
            if reads.is_dense(dim) or not is_literal and is_reread:
                rank = t.MEMBERS if reads.is_dense(dim) else t.LONG
                dims[dim] = Axis(t.size_of(source, dim, atom.site), ("entries", dim, source.serial), rank)
        return dims, tuple([self.terms.index(index, source, dim, mask) for dim, index in enumerate(atom.indices)])

    def raw(self, atom: Atom, places: Indices) -> Node:
        return b.load(atom.source, places, site=atom.site)

    @remembered
    def class_axis(self, source: Node, dim: int) -> Axis:
        return b.new_axis(t.size_of(source, dim), "classes")

    def softmax(self, atom: Atom, row: Indices, is_guarded: bool) -> list[Node]:
        """The fields of `_Softmax`, those with a gradient first."""
        classes = self.class_axis(atom.source, len(row))
        logit = b.real(self.raw(atom, (*row, classes)))

        def over_classes(fold: Fold, body: Node) -> Node:
            return b.reduce(fold, (classes,), None, body)

        top = _finite(over_classes(Fold.MAX, b.detach(logit)))
        is_nan = b.is_nan(top) if is_guarded else const(False)
        gap = _gap(logit, top, is_nan)
        share, is_top = b.apply(Op.EXP, gap), b.at_most(0, gap)
        total, others = over_classes(Fold.SUM, share), over_classes(Fold.SUM, b.select(is_top, 0.0, share))
        # Where the others underflow, they are summed again beside the greatest of them.
        lower = b.select(is_top, 2 * LOG_ZERO, b.not_below(gap, 2 * LOG_ZERO))
        second = b.not_below(over_classes(Fold.MAX, b.detach(lower)), 2 * LOG_ZERO)
        again = over_classes(Fold.SUM, b.apply(Op.EXP, b.sub(lower, second)))
        precise = b.add(b.apply(Op.LOG, b.not_below(again, 0.5)), second)
        return [
            b.div(1.0, b.not_below(total, 0.5)),
            b.select(b.less(b.sub(total, others), 1.5), others, _TIED),
            b.select(b.less(others, _FAINT), precise, 0.0, Op.RARELY),
            top,
        ]

    def from_softmax(
        self, atom: Atom, logit: Node, row: _Softmax, positive: bool, form: str, is_guarded: bool
    ) -> Scaled:
        is_nan = b.is_nan(row.top) if is_guarded else const(False)
        gap = b.select(is_nan, 0.0, b.sub(_finite(logit), row.top))
        share = b.mul(b.apply(Op.EXP, _gap(logit, row.top, is_nan)), row.inverse)
        is_alone = b.both(b.equal(gap, 0), b.less(row.rest, _TIED / 2))
        falsity = b.select(is_alone, b.mul(row.rest, row.inverse), b.sub(1.0, share))
        if form == PLAIN:
            result = scaled.plain(share if positive else falsity)
        elif positive:
            result = _in_form(b.add(gap, b.apply(Op.LOG, row.inverse)), form)
        else:
            is_faint = b.both(is_alone, b.less(row.rest, _FAINT))
            factor, log = b.select(is_faint, row.inverse, falsity), b.select(is_faint, row.log_faint, 0.0)
            if form == LOG:
                result = scaled.plain(b.add(b.apply(Op.LOG, factor), log))
            else:
                result = scaled.times(scaled.normalised(Scaled(factor, const(0.0), math.inf)), scaled.exp(log))
        return _nan_where(result, is_nan)

    def checked(self, atom: Atom, is_valid: Node, value: Node, shown: Node, mask: Guard) -> Node:
        holds = is_valid if mask is None else b.either(is_valid, b.invert(mask))
        return Check(holds, value, shown, truths.not_a_truth, (const(truths.name_at(atom.site)),), atom.site)

    def activated(self, atom: Atom, places: Indices, positive: bool, form: str, is_guarded: bool) -> Scaled:
        """Under a guard, what is not a truth or a logit gives NaN that reaches no gradient."""
        raw = b.real(self.raw(atom, places))
        if atom.reading == "softmax":
            row = self.row(atom, places[:-1], is_guarded)
            stepwise = self.from_softmax(atom, raw, row, positive, form, is_guarded)
            return scaled.stepwise(stepwise, _from_whole_softmax(atom, places, positive, form, is_guarded))
        if atom.reading not in LOGITS:
            is_valid = _is_a_truth(atom, raw)
            value = b.select(is_valid, raw if is_guarded else self.checked(atom, is_valid, raw, raw, None), 0.5)
            # Rounding may take a truth just past 0 or 1. It is put back, and keeps its gradient.
            fixed = b.detach(value)
            value = b.sub(value, b.sub(fixed, b.not_above(b.not_below(fixed, 0.0), 1.0)))
            result = _from_plain(scaled.plain(value if positive else b.sub(1.0, value)), form)
            return _nan_where(result, b.invert(is_valid)) if is_guarded else result
        is_nan = b.is_nan(raw) if is_guarded else const(False)
        logit = b.select(is_nan, 0.0, raw)
        if atom.reading == "sigmoid":
            result = _nan_where(sigmoid(logit if positive else b.neg(logit), form), is_nan)
            if not is_guarded:
                return result
            logit = Prepared(atom.source, places, 0, 0.5, atom.site, (selects.untrained_nan,))
            return scaled.stepwise(result, sigmoid(logit if positive else b.neg(logit), form))
        log = b.not_below(logit, LOG_ZERO)
        return _nan_where(_in_form(log, form) if positive else _from_plain(scaled.one_minus_exp(log), form), is_nan)

    @remembered
    def graded(self, atom: Atom, positive: bool, form: str, mask: Guard) -> Scaled:
        """With `LOG` or `LOGIT`, the mantissa is that number."""
        dims, places = self.tabulated(atom, mask)
        entry = tuple([dims.get(dim, place) for dim, place in enumerate(places)])
        result = self.activated(atom, entry, positive, form, mask is not None)
        if dims:
            table = b.table(tuple(dims.values()), scaled.fields_of(result), 1)
            result = scaled.loaded(table, tuple([places[dim] for dim in dims]), result, atom.site)
        if atom.reading not in LOGITS and mask is not None:
            is_valid = _is_a_truth(atom, b.real(self.raw(atom, places)))
            result = replace(
                result, mantissa=self.checked(atom, is_valid, result.mantissa, self.raw(atom, places), mask)
            )
        harmless = _harmless(result, mask, form)
        if mask is None or mask.axes <= result.mantissa.axes or Match in map(type, b.conjuncts(mask)):
            return harmless
        # In torch the select would make a copy for each case. What any kept case reads can do no more harm.
        return scaled.stepwise(harmless, _harmless(result, projected(mask, result.mantissa.axes), form))

    def row(self, atom: Atom, row: Indices, is_guarded: bool) -> _Softmax:
        """Along the dimensions where atoms differ, the sums go into a table, so that each is taken once."""
        source = atom.source
        dims = {
            dim: Axis(t.size_of(source, dim, atom.site), ("rows", dim, source.serial), t.LONG)
            for dim, place in enumerate(row)
            if self.reads.get(source, _Reads()).is_dense(dim) or self.is_read_twice(source, dim, ())
        }
        fields = self.softmax(atom, tuple([dims.get(dim, place) for dim, place in enumerate(row)]), is_guarded)
        if dims:
            table, at = b.table(tuple(dims.values()), fields, len(fields) - 1), [row[dim] for dim in dims]
            fields = [b.load(table, at, i, 0.5, atom.site) for i in range(len(fields))]
        inverse, rest, log_faint, top = fields
        return _Softmax(inverse, rest, log_faint, b.detach(top) if dims else top)

    def raw_at(self, atom: Atom, mask: Guard) -> Node:
        return self.terms.read(atom.source, atom.indices, mask, atom.site)

    @remembered
    def holds(self, atom: Atom, mask: Guard) -> Node:
        """Classically: above ½, or the arg max of a softmax."""
        value = self.raw_at(atom, mask)
        if atom.reading in CATEGORICAL:
            last = len(atom.indices) - 1
            index = self.terms.index(atom.indices[last], atom.source, last, mask)
            holds = b.equal(self.terms.single(top_class(atom), mask), index)
            if isinstance(index, Const | Axis | t.Offset):
                size = t.size_of(atom.source, last, atom.site)
                holds = Check(b.less(index, size), holds, index, lookup.outside, (size,), atom.site)
        elif atom.reading == "crisp":
            holds = b.differs(value, False)
        else:
            holds = b.less({"sigmoid": 0.0, "exp": -scaled.LN_2}.get(atom.reading, 0.5), value)
        if atom.reading in LOGITS:
            return holds
        is_valid = _is_a_truth(atom, value)
        if atom.reading == "crisp":  # for Booleans, the first of these spares the comparisons
            is_valid = b.either(
                t.flag(truths.are_booleans, atom.source), b.either(b.equal(value, 0), b.equal(value, 1))
            )
        return self.checked(atom, is_valid, holds, value, mask)


def top_class(atom: Atom) -> Node:
    """As a term."""
    tops = t.Table(t.Same(truths.top_class, (atom.source,), None), len(atom.indices) - 1, None, None, None)
    return t.select(tops, atom.indices[:-1], atom.site)


def _is_a_truth(atom: Atom, value: Node) -> Node:
    slack = t.Size(truths.rounding_of, (atom.source,), None)
    return b.both(b.at_most(b.neg(slack), value), b.at_most(value, b.add(1.0, slack)))


def _holds_atoms(node: Node) -> bool:
    return not isinstance(node, t.Read | t.Whole | Axis | t.Calc)
