"""Terms in the IR. A term that is a vector is read one component at a time, along an axis of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.aggregates import Aggregated, Degree, OverEntries, TruthOf
from logicc.compiler.graph.formulas import Holds
from logicc.compiler.graph.nodes import Node, remembered
from logicc.compiler.graph.tensors import Axis, Const, const
from logicc.compiler.ir import build as b
from logicc.compiler.ir.build import Guard
from logicc.compiler.ir.nodes import VALUES, Axes, Check, Fold, Op, Region
from logicc.compiler.runtime import algebra, components, joins, lookup
from logicc.compiler.runtime.site import Site
from logicc.compiler.semantics.rolling import Column

_SIGNS = {
    "+": Op.ADD,
    "-": Op.SUB,
    "*": Op.MUL,
    "/": Op.DIV,
    "//": Op.FLOOR_DIV,
    "%": Op.MOD,
    "**": Op.POW,
    "min": Op.MIN,
    "max": Op.MAX,
}
_ARITHMETIC = {algebra.arithmetic(sign): op for sign, op in _SIGNS.items()}


class Components(NamedTuple):
    """How the tensors in some terms are read: along `axis` if any of them has dimensions of its own."""

    axis: Axis | None
    sources: tuple[tuple[Node, Node], ...] = ()  # each read that has, with its tensor flattened

    @property
    def over(self) -> Axes:
        return (self.axis,) if self.axis else ()


def _rank_of(source: Node) -> int | None:
    return len(source.dims) if isinstance(source, Region) else t.rank_of(source)


def _as_read(term: Node) -> tuple[Node, tuple[Node, ...]]:
    return (term.source, term.indices) if isinstance(term, t.Select) else (term, ())


def _parts(terms: Iterable[Node], of_one_shape: bool) -> list[Node]:
    """The arithmetic in some terms, and what it starts from. Indices and guards are no part of that."""
    found = dict.fromkeys(terms)
    waiting = list(found)
    for node in waiting:
        is_arithmetic = type(node) is t.Calc and node.function not in _TO_ONE_NUMBER
        if isinstance(node, Aggregated):
            operands: Sequence[Node] = [node.body]
        else:
            operands = node.children if is_arithmetic or isinstance(node, OverEntries) and not of_one_shape else ()
        waiting += [operand for operand in dict.fromkeys(operands) if operand not in found]
        found.update(dict.fromkeys(operands))
    return waiting


def reads_in(terms: Iterable[Node], of_one_shape: bool = True) -> list[Node]:
    """The tensors that arithmetic starts from."""
    computed = (t.Calc, Const, t.Size, Axis, t.Offset, Column, Aggregated, *OF_FORMULAS, *VALUES)
    return [node for node in _parts(terms, of_one_shape) if not isinstance(node, computed)]


def _has_components(read: Node) -> bool:
    source, indices = _as_read(read)
    return _rank_of(source) != len(indices)


def components_of(terms: Sequence[Node], site: Site | None) -> Components:
    reads = [read for read in reads_in(terms) if _has_components(read)]
    shapes = list(dict.fromkeys((source, const(len(indices))) for source, indices in map(_as_read, reads)))
    if not shapes:
        return Components(None)
    count = t.Size(components.count, tuple([part for shape in shapes for part in shape]), site or Site.NOWHERE)
    sources = []
    for read in reads:
        source, indices = _as_read(read)
        if len(shapes) > 1 or _rank_of(source) != len(indices) + 1:
            source = t.whole(components.flattened, source, len(indices), count if len(shapes) > 1 else None)
        sources.append((read, source))
    return Components(Axis(count, COMPONENT, t.SHORT), tuple(sources))


OF_FORMULAS = (Holds, TruthOf, Degree)  # the terms that are made of a formula
COMPONENT = "component"  # the tag of such an axis
_TO_ONE_NUMBER = (algebra.common_value, lookup.lenient_index)


def checked(
    holds: Node, value: Node, mask: Guard, describe: Callable[..., str], site: Site | None, *details: Node
) -> Node:
    """An error unless `holds`, in the cases that the guards keep."""
    holds = holds if mask is None else b.either(holds, b.invert(mask))
    return value if b.is_number(holds, True) else Check(holds, value, value, describe, details, site or Site.NOWHERE)


def has_floats(terms: Sequence[Node]) -> Node:
    """Whether arithmetic on these terms is on floats, which for a function's output only the call tells."""
    for node in _parts(terms, False):
        is_float = isinstance(node, Const) and node.kind is float or isinstance(node, Column) and node.is_float
        is_mean = isinstance(node, Aggregated | OverEntries) and node.kind == "mean"
        if (
            is_float
            or is_mean
            or isinstance(node, Degree)
            or getattr(node, "function", None) is algebra.arithmetic("/")
        ):
            return const(True)
    return t.flag(components.any_float, *[_as_read(read)[0] for read in reads_in(terms, False)])


def rounding_in(terms: Sequence[Node]) -> Node:
    return t.size(components.rounding, t.Context("dtype"), *[_as_read(read)[0] for read in reads_in(terms, False)])


class Terms:
    def __init__(self, others: Callable[[Node, Guard, Components, bool], Node]) -> None:
        self.others = others  # gives the value of an aggregate, or of a term that is made of a formula
        self.memo: dict[object, object] = {}

    def index(self, term: Node, source: Node, dim: int, mask: Guard) -> Node:
        """A clamped index needs no clamp here, since a load that is outside is harmless."""
        if isinstance(term, t.Clamped):
            inner = self.single(term.operands[0], mask, term.site)
            if isinstance(inner, Axis) and inner.size is t.size_of(source, dim, term.site):
                return inner
            return b.apply(Op.ADD, *inner.children) if isinstance(inner, t.Offset) else _unpromised(inner)
        if isinstance(term, Column):
            ends = const(min(term.listed.values)), const(max(term.listed.values))
            fits = t.Size(lookup.zero_if_inside, (*ends, t.size_of(source, dim, term.site)), term.site or Site.NOWHERE)
            return b.add(self.single(term, mask), fits)
        return self.single(term, mask)

    def read(self, source: Node, indices: Sequence[Node], mask: Guard, site: Site | None, *last: Node) -> Node:
        found = [self.index(index, source, dim, mask) for dim, index in enumerate(indices)]
        return b.load(source, (*found, *last), site=site)

    def single(self, term: Node, mask: Guard, site: Site | None = None) -> Node:
        """A term that must be one number."""
        sources = [
            (read, t.whole(components.as_index, _as_read(read)[0], len(_as_read(read)[1]), site=site or Site.NOWHERE))
            for read in reads_in([term])
            if _has_components(read)
        ]
        return self.value(term, mask, Components(None, tuple(sources)), False)

    def in_full(self, term: Node, mask: Guard, region: Callable[[Axes, Node], Node]) -> Node:
        """The same term with its own dimensions, read from a tensor that a region computes."""
        parts = components_of([term], getattr(term, "site", None))
        value = self.value(term, mask, parts, True)
        axes = t.in_order(value.axes - frozenset(parts.over))
        whole = region((*axes, *parts.over), value)
        if parts.axis:
            whole = t.whole(components.unflattened, whole, t.Size(components.shape, *parts.axis.size.fields[1:]))
        return t.select(whole, axes)

    @remembered
    def value(self, term: Node, mask: Guard, parts: Components, is_trained: bool) -> Node:
        """If it `is_trained`, it reads 1 in the cases that are left out, so that no NaN reaches a gradient."""
        if isinstance(term, Const):
            if term.kind is int and abs(term.value) >= 2**63:
                raise Site.NOWHERE.error("This number does not fit in 64 bits. Split it into digits.")
            return term
        if isinstance(term, (t.Size, Axis, t.Offset, *VALUES)):
            return term
        if isinstance(term, Column):
            return b.load(t.table(term.listed.values), [term.axis])
        if isinstance(term, (Aggregated, OverEntries, *OF_FORMULAS)):
            return self.others(term, mask, parts, is_trained)
        if isinstance(term, t.Calc):
            return self.calculated(term, mask, parts, is_trained)
        source, indices = _as_read(term)
        flat = dict(parts.sources).get(term)
        found = self.read(flat or source, indices, mask, getattr(term, "site", None), *parts.over * (flat is not None))
        return b.masked(mask, found, 1) if is_trained and not term.fixed else found

    def calculated(self, term: t.Calc, mask: Guard, parts: Components, is_trained: bool) -> Node:
        first, site = term.operands[0], term.site
        if isinstance(term, t.Checked):
            return self.checked_index(term, mask)
        if isinstance(term, t.Clamped):
            last = b.sub(term.operands[1], 1)
            return b.apply(Op.MAX, b.apply(Op.MIN, self.single(first, mask), last), 0)
        if term.function is joins.shortcut:
            return b.select(first, self.single(term.operands[1], mask), self.single(term.operands[2], mask))
        if term.function is lookup.lenient_index:
            return b.apply(Op.INT, self.single(first, mask, site))
        if term.function is algebra.common_value:
            own = components_of([first], site)
            value = self.value(first, mask, own, False)
            low, high = (b.reduce(fold, own.over, None, value) for fold in (Fold.MIN, Fold.MAX))
            return b.select(b.equal(low, high), low, -1) if own.axis else value
        operands = [self.value(operand, mask, parts, is_trained) for operand in term.operands]
        if term.function is algebra.absolute:
            return b.apply(Op.ABS, *operands)
        if term.function is algebra.absolute_with_slope:
            return b.select(b.less(operands[0], 0), b.sub(0, *operands), b.Apply(Op.ADD, (*operands, const(0))))
        op, (left, right) = _ARITHMETIC[term.function], operands
        if op is Op.POW and isinstance(right, Const) and right.kind is int and 0 < right.value <= 8:
            return b.pairwise(lambda x, y: b.apply(Op.MUL, x, y), [left] * right.value)
        if op is Op.POW and is_trained:
            left = b.select(mask, left, 1)
        if op is Op.DIV and not (isinstance(right, Const) and right.value):
            # A zero divisor passes no gradient, so that `z != 0 -> y / z <= 1` does not give NaN.
            is_zero = b.equal(right, 0)
            return b.select(is_zero, b.detach(b.apply(op, left, right)), b.apply(op, left, b.select(is_zero, 1, right)))
        if op in (Op.FLOOR_DIV, Op.MOD):
            is_fine = b.either(b.apply(Op.NE, right, 0), has_floats(term.operands))
            right = b.select(is_fine, checked(is_fine, right, mask, algebra.zero_divisor, site), 1)
        return b.apply(op, left, right)

    def checked_index(self, term: t.Checked, mask: Guard) -> Node:
        index, limit = self.single(term.operands[0], mask, term.site), term.operands[1]
        if not (b.walked_axis(index) and index.fixed):
            whole = b.equal(b.apply(Op.INT, index), index)
            index = b.apply(Op.INT, checked(whole, index, mask, lookup.not_whole, term.site))
        if limit is const(None):
            return index
        return checked(b.both(b.at_most(0, index), b.less(index, limit)), index, mask, lookup.outside, term.site, limit)


def _unpromised(index: Node) -> Node:
    """A bare constant or axis as an index would have to be inside."""
    return b.Apply(Op.ADD, (index, const(0))) if isinstance(index, Const | Axis) else index
