"""Atoms and terms as tensors, kept clear of the cases that a guard leaves out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.formulas import CATEGORICAL, LOGITS, Atom, Classes, Connective, Quantifier, Usage
from logicc.compiler.graph.nodes import Node, remembered, walk
from logicc.compiler.graph.normal_forms import Negation
from logicc.compiler.graph.tensors import gathers
from logicc.compiler.runtime import activations, left_out
from logicc.compiler.runtime.left_out import Doubt
from logicc.tnorms.operators import ALL, ANY

Mask = Node | None  # the cases that the enclosing guards keep
_MANY_ATOMS = 3


@dataclass
class Facts:
    """What holds for a whole plan."""

    usage: Usage
    traced: bool
    atoms: Counter[Node] = field(default_factory=Counter)  # how many read each source
    peaks: set[Any] = field(default_factory=set)  # the axes of the largest tensors, each with a weight
    variants: dict[Any, Any] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)  # the rewrites made, for `explain`

    checks: list[Node] = field(default_factory=list)  # to run, though nothing reads them
    doubts: dict[Node, Doubt] = field(default_factory=dict)  # about each source that is assumed to hold no NaN
    is_guarded: bool = False  # some guard reads data
    widths: Counter[Node] = field(default_factory=Counter)  # of each source's last axis, at least
    has_many_rows: bool = False  # so passes over memory cost more than the number of operations
    clausal: bool = False  # nearly every disjunction is one of literals

    def survey(self, formulas: Iterable[Node]) -> None:
        flat = []
        for node in walk(formulas):
            if isinstance(node, Atom):
                self.atoms[node.source] += 1
                last = getattr(node.indices[-1], "value", 0) if node.indices else 0
                self.widths[node.source] = max(self.widths[node.source], getattr(node.source, "classes", 0) or last)
            elif isinstance(node, Quantifier) and not isinstance(node, Classes):
                self.is_guarded = self.is_guarded or not all(guard.fixed for guard in node.guards)
            elif isinstance(node, Connective) and node.kind in ("or", "implies"):
                flat.append(all(isinstance(o.children[0] if _is_negation(o) else o, Atom) for o in node.operands))
        self.clausal = sum(flat) >= 0.8 * len(flat)

    def padded(self) -> frozenset[Node]:
        return frozenset([source for source, doubt in list(self.doubts.items()) if doubt.raised])

    def is_sparse(self, source: Node) -> bool:
        """Whether so little of a source is read that an activation is better applied after indexing."""
        return self.atoms[source] < max(_MANY_ATOMS, self.widths[source] // _MANY_ATOMS)


def _is_negation(formula: Node) -> bool:
    return isinstance(formula, Connective) and formula.kind == "not"


def both(mask: Mask, other: Node) -> Node:
    return other if mask is None else t.fold(ALL, (mask, other))


class Leaves(Negation):
    def __init__(
        self,
        facts: Facts,
        peeks: bool,
        tiles: bool,
        shares: bool,
        rough: bool = False,
        floors: bool = True,
        padded: frozenset[Node] = frozenset(),
    ) -> None:
        super().__init__()
        self.facts = facts
        self.peeks = peeks  # values may be read, to take a fast path where it is right
        self.tiles = tiles  # some quantifier may be past the memory budget
        self.shares = shares  # outermost quantifiers are split across ranks
        self.rough = rough  # the result is needed to absolute precision only, so a falsity may be 1 - truth
        self.floors = floors  # a truth of 0 costs `LOG_FLOOR` here, and not further out
        self.padded = padded  # the sources that have held NaN under a guard, and are likely to again
        facts.variants[peeks, tiles, shares, rough, floors, padded] = self

    def variant(self, **changes: Any) -> Self:
        key = tuple(
            [
                changes.get(name, getattr(self, name))
                for name in ("peeks", "tiles", "shares", "rough", "floors", "padded")
            ]
        )
        return self.facts.variants.get(key) or type(self)(self.facts, *key)

    def trusts(self, source: Node) -> bool:
        return self.peeks and source not in self.padded

    def assumed(self, assume: Callable[..., Any], source: Node) -> Node:
        """Cheaper than overwriting the cases that are left out, which is needed only if they hold NaN."""
        doubt = self.facts.doubts.setdefault(source, Doubt())
        return t.Same(assume, (source, t.Context("checks"), t.const(doubt)), None)

    def prepared(self, atom: Atom, values: Node) -> Node:
        """Whole values, checked and in a type to compute with."""
        if atom.reading in LOGITS:
            if not isinstance(atom.source, t.Output):
                values = t.Same(activations.as_logits, (values, t.Context("dtype")), None)
            return values if self.peeks else t.Same(activations.finite, (values,), None)
        check = activations.checked_flags if atom.reading == "crisp" else activations.checked_truths
        return t.Same(check, (values, t.Context("checks")), atom.site)

    @remembered
    def read(self, atom: Atom, steps: tuple[Callable[..., Any], ...], mask: Mask) -> Node:
        """An atom's values after `steps`, applied before or after indexing: whichever is right and cheaper."""
        source, indices = atom.source, tuple([self.masked(index, mask) for index in atom.indices])
        categorical = atom.reading in CATEGORICAL
        cut = len(indices) - categorical
        if atom.guarded and atom.reading != "crisp" and self.trusts(source) and not gathers(indices[:cut]):
            assume = left_out.assumed_finite if atom.reading in LOGITS else left_out.assumed_truths
            source = self.assumed(assume, source)
        elif atom.guarded or gathers(indices[:cut]) > 1:
            rows = t.select(source, indices[:cut], atom.site)
            rows = self.kept(rows, mask, 0) if atom.guarded else rows
            axes = t.in_order(rows.axes)[::-1]
            source, indices = t.close(rows, axes), (*axes, *indices[cut:])
        source = self.prepared(atom, source)
        if not categorical and self.facts.is_sparse(atom.source) and any(not i.axes for i in indices):
            values = t.select(source, indices, atom.site)
            for step in steps:
                values = t.each(step, values)
            return values
        for step in steps:
            source = t.Same(step, (source,), None)
        return t.select(source, indices, atom.site)

    def kept(self, term: Node, mask: Mask, filler: int) -> Node:
        """The term, overwritten wherever no kept case reads it."""
        if mask is None:
            return term
        if others := t.in_order(mask.axes - term.axes):
            mask = t.Reduce(ANY, others, None, (mask,), ())
        return t.calc(left_out.kept, mask, term, filler)

    @remembered
    def masked(self, term: Node, mask: Mask, trained: bool = False) -> Node:
        """A term that neither raises nor, if it is `trained`, spreads NaN from cases that are left out."""
        if mask is None:
            return term
        if isinstance(term, t.Checked):
            index = self.kept(self.masked(term.operands[0], mask), mask, 0)
            return t.Checked(term.function, (index, *term.operands[1:]), term.site)
        if isinstance(term, t.Calc):
            operands = [self.masked(operand, mask, trained) for operand in term.operands]
            sign = term.function.__name__
            if sign in ("/", "//", "%") and not isinstance(operands[1], t.Const) or sign == "**":
                operands = [o if isinstance(o, t.Const) else self.kept(o, mask, 1) for o in operands]
            return type(term)(term.function, tuple(operands), term.site)
        if isinstance(term, t.Select):
            term = t.Select(term.source, tuple([self.masked(index, mask) for index in term.indices]), term.site)
            if trained and self.trusts(term.source) and not term.fixed and not gathers(term.indices):
                return t.Select(self.assumed(left_out.assumed_finite, term.source), term.indices, term.site)
        return self.kept(term, mask, 1) if trained and not term.fixed else term
