"""Turns a resolved rule into a function that gives its linear constraints, or refuses it with the reason."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from logicc.compiler.graph.formulas import Atom, Classes, Comparison, Connective, Known, Quantifier
from logicc.compiler.graph.nodes import Node, walk
from logicc.compiler.graph.tensors import Axis, Output, Stack
from logicc.compiler.resolve.resolver import Resolved
from logicc.compiler.runtime.algebra import OPPOSITE
from logicc.compiler.runtime.site import Site
from logicc.logic.connectives import FALLS, direction
from logicc.projection import forms
from logicc.projection.data import Datum, Grid
from logicc.projection.forms import Form, NotLinear
from logicc.projection.planned import Guards
from logicc.projection.terms import Terms

AT_MOST, BELOW, EQUAL = range(3)
_CHOICE = "It leaves a choice between alternatives, so it is not a conjunction of linear comparisons."
_NOT_CRISP = "A condition must be crisp, and this one is a probability. Pass Booleans, or use `where`."


class Constraints(NamedTuple):
    """Each says that a sum of entries is at most, below or equal to its limit, in the rows where it is kept.

    The matrices have a row for each row of the batch, or one for all.
    """

    kind: Tensor
    data_bytes: Tensor  # of the widest tensor of floats that it reads beside the projected values, or 0
    limit: Tensor
    kept: Tensor
    constraint: Tensor  # of each entry
    variable: Tensor
    coefficient: Tensor


Reader = Callable[[Grid], list[Constraints]]


def joined(parts: Sequence[Constraints]) -> Constraints:
    if len(parts) == 1:
        return parts[0]
    kinds, data_bytes, limits, kept, constraints, variables, coefficients = zip(*parts)
    starts = torch.tensor([0, *map(len, kinds[:-1])]).cumsum(0)
    constraint = torch.cat(constraints) + starts.repeat_interleave(torch.tensor([*map(len, constraints)]))
    limit, is_kept, variable, coefficient = map(forms.side_by_side, (limits, kept, variables, coefficients))
    return Constraints(torch.cat(kinds), torch.cat(data_bytes), limit, is_kept, constraint, variable, coefficient)


def _constraints(form: Form, kind: int, grid: Grid, data_bytes: int = 0) -> Constraints:
    """A term compared with 0."""
    form = form if grid.kept is None else form.only_where(grid.kept)
    coefficient = form.coefficient if form.kept.all() else form.coefficient.where(form.kept[:, form.piece], 0)
    kinds = torch.full((len(form.place),), kind)
    return Constraints(
        kinds, torch.full_like(kinds, data_bytes), 0 - form.constant, form.kept, form.piece, form.variable, coefficient
    )


def _never(grid: Grid) -> list[Constraints]:
    return [_constraints(forms.of_data(torch.ones(1, 1), grid.count), AT_MOST, grid)]


def none_at_all() -> Constraints:
    return _never(Grid({}, (), 0, {}))[0]


def _stated(formula: Node, is_true: bool) -> Node:
    return formula if is_true else Connective("not", (formula,), None)


class _Demand(NamedTuple):
    formula: Node
    is_true: bool


def _signed_parts(node: Connective, is_true: bool) -> tuple[bool, list[_Demand]]:
    """Whether all the parts must hold or only one, and each part with the truth value that it must have."""
    if node.kind in ("iff", "xor"):
        a, b = node.operands
        b = _stated(b, is_true == (node.kind == "iff"))
        return True, [_Demand(Connective("implies", pair, None), True) for pair in ((a, b), (b, a))]
    turned = [direction(node.kind, i) == FALLS for i in range(len(node.operands))]
    needs_all = node.kind == "not" or (node.kind in ("and", "within")) == is_true
    return needs_all, [_Demand(operand, is_true != is_turned) for operand, is_turned in zip(node.operands, turned)]


class RuleReader:
    def __init__(self, terms: Terms, rule: Resolved) -> None:
        self.terms, self.data, self.rule = terms, terms.data, rule
        self.site = Site(rule.stated.formula, rule.stated.formula)
        self.flags: list[tuple[Datum, Site]] = []  # tables of floats that are conditions, and so must hold 0 or 1

    @contextmanager
    def refusing(self, site: Site | None) -> Iterator[None]:
        try:
            yield
        except NotLinear as reason:
            # Equal nodes are shared, so a node's site may lie in another rule.
            site = site if site and site.rule is self.site.rule else self.site
            raise site.error(f"Cannot project on the rule {self.rule.stated.name}. {reason}") from None

    def read(self, conjunct: Node) -> Reader:
        rule = self.rule
        with self.refusing(None):
            free = tuple(rule.free.values())
            reader = self.under(free, rule.rows, (), lambda own: self.formula(conjunct, True, own))

        def checked(grid: Grid) -> list[Constraints]:
            for table, site in self.flags:
                values = table(grid).double()
                if ((values > 0) & (values < 1)).any():
                    with self.refusing(site):
                        raise NotLinear(_NOT_CRISP)
            return reader(grid)

        return checked

    def under(self, over: tuple[Axis, ...], own: Guards, guards: Guards, body: Callable[[Guards], Reader]) -> Reader:
        if not over and not own:
            return body(guards)
        self.terms.refuse_as_guards(own)
        narrowing, inner = self.data.cases(over, own, guards, self.site), body(guards + own)

        def run(outer: Grid) -> list[Constraints]:
            grid, _ = narrowing(outer)
            return inner(grid) if grid.count else []

        return run

    def formula(self, node: Node, is_true: bool, guards: Guards) -> Reader:
        if not self.terms.reads(node):
            return self.under((), (self.condition(node, not is_true),), guards, lambda own: _never)
        with self.refusing(getattr(node, "site", None)):
            if isinstance(node, Comparison):
                return self.comparison(node, is_true, guards)
            if isinstance(node, Atom | Classes):
                raise NotLinear("It reads a projected value as a truth value. Compare it with a number.")
            assert isinstance(node, Connective | Quantifier)
            if node.k is not None:
                raise NotLinear(_CHOICE)
            if isinstance(node, Quantifier):
                if (node.kind == "forall") != is_true or node.scale is not None:
                    raise NotLinear(_CHOICE if node.scale is None else "A sample of its cases guarantees nothing.")
                return self.under(node.over, node.guards, guards, lambda own: self.formula(node.body, is_true, own))
            needs_all, parts = _signed_parts(node, is_true)
            return self.all_of(node, parts, guards) if needs_all else self.one_of(parts, guards)

    def condition(self, node: Node, is_true: bool) -> Node:
        for part in walk([node], _is_unguarded):
            if isinstance(part, Atom) and part.reading != "crisp":
                if part.reading != "probability" or isinstance(part.source, Output | Stack):
                    raise NotLinear(_NOT_CRISP)
                self.flags.append((self.data.whole(part.source), part.site))
        return _stated(node, is_true)

    def all_of(self, node: Connective, parts: list[_Demand], guards: Guards) -> Reader:
        readers = [self.formula(*part, guards) for part in parts[: 1 if node.kind == "within" else None]]
        if node.kind == "within":  # its second part may be read only where the first holds
            readers.append(self.under((), node.operands[:1], guards, lambda own: self.formula(*parts[1], own)))
        return lambda grid: [found for reader in readers for found in reader(grid)]

    def one_of(self, parts: list[_Demand], guards: Guards) -> Reader:
        """Data must decide it: a part is required where none of the others can hold."""
        on_data = tuple([self.condition(node, not is_true) for node, is_true in parts if not self.terms.reads(node)])
        choices = [part for part in parts if self.terms.reads(part.formula)]
        if len(choices) == 1:
            return self.under((), on_data, guards, lambda own: self.formula(*choices[0], own))
        needs = [self.needs(*choice) for choice in choices]
        if sum(need is Known(True) for need in needs) > 1:
            raise NotLinear(_CHOICE)

        def refuse(grid: Grid) -> list[Constraints]:
            with self.refusing(None):
                raise NotLinear(f"In some rows the data rules out too little. {_CHOICE}")

        readers = [self.under((), (*on_data, Connective("at_least", tuple(needs), 2)), guards, lambda own: refuse)]
        readers.append(self.under((), (*on_data, Connective("at_most", tuple(needs), 0)), guards, lambda own: _never))
        for need, choice in zip(needs, choices):
            readers.append(self.under((), (*on_data, need), guards, lambda own: self.formula(*choice, own)))  # noqa: B023
        return lambda grid: [found for reader in readers for found in reader(grid)]

    def needs(self, node: Node, is_true: bool) -> Node:
        """A condition on data without which a formula cannot hold."""
        if not self.terms.reads(node):
            return self.condition(node, is_true)
        if isinstance(node, Connective) and node.k is None:
            needs_all, parts = _signed_parts(node, is_true)
            found = [self.needs(*part) for part in parts]
            conditions = tuple([need for need in found if need is not Known(True)])
            if conditions and (needs_all or len(conditions) == len(found)):
                return Connective("and" if needs_all else "or", conditions, None)
        return Known(True)

    def comparison(self, node: Comparison, is_true: bool, guards: Guards) -> Reader:
        sign = node.sign if is_true else OPPOSITE[node.sign]
        if sign == "!=":
            raise NotLinear(f"!= means < or >. {_CHOICE}")
        less, more = (node.right, node.left) if sign in (">", ">=") else (node.left, node.right)
        with self.data.noting() as used:
            sides = self.terms.term(less, guards), self.terms.term(more, guards)
        places = list(used.values())
        kind = EQUAL if sign == "==" else BELOW if sign in "<>" else AT_MOST
        needs_all = is_true != (node.sign == "!=")  # of the components of vectors

        def run(grid: Grid) -> list[Constraints]:
            with self.refusing(node.site):
                gap = forms.added([sides[0](grid), sides[1](grid).negated()])
                if gap.curvature == forms.MINIMUM or gap.curvature == forms.MAXIMUM and kind == EQUAL:
                    raise NotLinear(forms.ALTERNATIVES)
                if not needs_all and gap.width != 1:
                    raise NotLinear(f"A comparison of vectors is false if any one component is. {_CHOICE}")
            tensors = [value for place in places if isinstance(value := grid.values[place], Tensor) and value.dim()]
            return [_constraints(gap, kind, grid, max([0, *[t.itemsize for t in tensors if t.is_floating_point()]]))]

        return run


def _is_unguarded(node: Node) -> bool:
    return isinstance(node, Connective | Quantifier)
