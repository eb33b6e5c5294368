"""Prepares resolved formulas for grounding: what is a variable, what is evidence, and what is structure."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.formulas import CATEGORICAL, Atom, Classes, Comparison, Connective, Quantifier, subformulas
from logicc.compiler.graph.nodes import Node, remembered, walk
from logicc.compiler.graph.reindexing import is_made_of_numbers
from logicc.compiler.graph.tensors import Axis, Const, Unbound, const
from logicc.compiler.ir import build as b
from logicc.compiler.ir.build import Guard
from logicc.compiler.ir.nodes import Op, Region
from logicc.compiler.runtime import lookup
from logicc.compiler.runtime.site import Site
from logicc.compiler.semantics.meanings import Meanings
from logicc.exact.cases import COUNTS, ENDLESS, Case, Cases, Grounder, connected
from logicc.exact.ground import FALSE, TRUE
from logicc.exact.masks import MaskedTables, places
from logicc.exact.steps import (
    BEGUN,
    FURTHEST,
    REMAINS,
    Bound,
    Form,
    NoChain,
    Timeline,
    is_mask_length,
    unwrapped_form,
)
from logicc.exact.variables import CODES, LENGTH, Family


def _refuse_floats(term: Any, site: Site) -> Any:
    if term is True or getattr(term, "is_floating_point", bool)():
        raise site.error(
            'Decoding and mode="semantic" give no probability to a comparison of floats. Move it into a `where` guard, '
            'or pass integers. For a loss, use mode="tnorm"; to make numbers obey, use `project`.'
        )
    return 0


class Expansion:
    """Each method gives a function that grounds its formula for one case.

    `of_classes` may give a better one for a formula over softmax terms.
    """

    def __init__(
        self,
        meanings: Meanings,
        row: Axis | None,
        masked: MaskedTables,
        timeline: Timeline,
        of_classes: Callable[[Expansion, Classes, Guard], Grounder | None],
    ) -> None:
        self.meanings, self.row, self.masked, self.timeline, self.of_classes = (
            meanings,
            row,
            masked,
            timeline,
            of_classes,
        )
        self.places: dict[Family, Node] = {}  # for each family that atoms read
        self.memo: dict[Any, Any] = {}
        self.families: dict[Any, Family] = {}
        self.sizes: dict[Node, None] = {}
        self.lengths: dict[Node, None] = {}  # of the tables along a chain
        self.tables: dict[Node, None] = {}  # of structure: fixed ones, and data that the formula's form depends on
        self.checks: list[Node] = []
        self.data_guards: set[Node] = set()

    def size(self, node: Node) -> Node:
        if not isinstance(node, Const):
            self.sizes[node] = None
        return node

    def table(self, node: Node, own: Sequence[Axis] = ()) -> Callable[[Case], Any]:
        """The value of a structural term or test; or with axes of its `own`, a tensor of them."""
        axes = t.in_order(node.axes.difference(own))
        table, varies = t.Closed((*axes, *own), node), bool(node.axes & self.timeline.axes)
        self.tables[table] = None

        def find(case: Case) -> Any:
            if varies and case.steps:
                raise NoChain
            if table not in case.memo:
                case.memo[table] = case.value(table) if own else case.value(table).tolist()
            value = case.memo[table]
            for axis in axes:
                value = value[case.at[axis]]
            return value

        return find

    def lookup(self, node: Node, mask: Guard = None) -> Callable[[Case], Any]:
        if isinstance(node, Const):
            return lambda case: node.fields[0]
        if isinstance(node, Axis | t.Offset) and not node.axes & self.timeline.axes:
            base, start = (node, const(0)) if isinstance(node, Axis) else (node.base, self.size(node.start))
            return lambda case: case.at[base] + case.value(start)
        if isinstance(node, t.Size):
            self.size(node)
            return lambda case: case.value(node)
        if isinstance(node, t.Checked):  # grounding checks the range, in the cases that it comes to
            node = t.checked(node.operands[0], None, node.site or Site.NOWHERE)
        return self.table(self.number(node, mask))

    def number(self, term: Node, mask: Guard) -> Node:
        """A term in the IR, with no axes but its own: it is under those guards that need no others."""
        return self.meanings.terms.single(term, b.all_of([g for g in b.conjuncts(mask) if g.axes <= term.axes]))

    def summed(self, form: Form) -> Callable[[Case], int]:
        parts = [(self.lookup(term), factor) for term, factor in form.items()]
        return lambda case: sum([factor * find(case) for find, factor in parts])

    def family_of(self, tensor: Node, axes: Sequence[Axis], reading: str, tag: object = None) -> Family:
        """A family that is no predicate. `axes` are the first of its tensor, and the batch is the first of those."""
        if (tensor, reading, tag) not in self.families:
            slot = next((slot for slot, axis in enumerate(self.positions(axes)) if axis in self.timeline.axes), None)
            family = Family(len(self.families), tensor, reading, 0 if self.row in axes else None, slot)
            self.families[tensor, reading, tag] = family
        return self.families[tensor, reading, tag]

    def ordered(self, axes: frozenset[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(t.in_order(axes), key=lambda axis: axis is not self.row))

    def positions(self, axes: Sequence[Axis]) -> list[Axis]:
        return [axis for axis in axes if axis is not self.row]

    def variable_in(self, family: Family, axes: Sequence[Axis]) -> Callable[..., int]:
        """The variable that stands for a value of the data, given how many values it has and any further indices."""
        positions = self.positions(axes)
        return lambda case, size, *own: case.ground.variable(
            (family.number, (*[case.at[axis] for axis in positions], *own)), size, True
        )

    def evidence(self, node: Node, reading: str = CODES) -> Callable[..., int]:
        axes = self.ordered(node.axes)
        tensor = Region(axes, b.apply(Op.INT, node)) if reading == CODES else t.Closed(axes, node)
        return self.variable_in(self.family_of(tensor, axes, reading), axes)

    @remembered
    def condition(self, node: Node, mask: Guard) -> Grounder:
        """A relation with no batch axis is structure: one diagram for every possible graph would be huge."""
        if node.axes & self.timeline.axes and self.timeline.is_positional(node):
            bound = self.timeline.bound(node) if isinstance(node, Comparison) else None
            return self.bounded(bound) if bound else self.parts(node, mask)
        holds = self.meanings.holds(node, mask)
        if self.row not in holds.axes and (holds.fixed or len(holds.axes) > 1):
            find = self.table(holds)
            return lambda case: TRUE if find(case) else FALSE
        variable = self.evidence(holds)
        return lambda case: case.ground.add("in", variable(case, 2), 2)

    def bounded(self, bound: Bound) -> Grounder:
        offset, limit = self.summed(bound.offset), bound.limit
        length = self.evidence(self.number(limit, None), LENGTH) if limit and is_mask_length(limit) else None
        if limit and not length:
            self.size(limit)

        def is_below(case: Case, place: int) -> int:
            ground = case.ground
            if length:
                return ground.add("in", length(case, 2, place), 2)
            if not case.steps:
                return int(place < (case.value(limit) if limit else 0))
            key = (REMAINS, (place - case.beyond_length(limit),)) if limit else (BEGUN, (-place,))
            return ground.add("in", ground.variable(key, 2, True), 2 if limit else 1)

        def ground(case: Case) -> int:
            place, negation = case.at[bound.axis] + offset(case), case.ground.negation
            if bound.sign in ("==", "!="):
                result = case.ground.junction("and", [is_below(case, place - 1), negation(is_below(case, place))])
            else:
                result = is_below(case, place - (bound.sign in ("<=", ">")))
            return negation(result) if bound.sign in (">", ">=", "!=") else result

        return ground

    @remembered
    def is_certain(self, node: Node) -> bool:
        if isinstance(node, Atom):
            return node.reading == "crisp"
        if isinstance(node, Comparison) and node.graded is not False:
            if node.graded:
                _refuse_floats(True, node.site or Site.NOWHERE)
            sides = [t.as_select(side).source for side in (node.left, node.right)]
            self.checks += [t.whole(_refuse_floats, side, site=node.site) for side in sides]
        if isinstance(node, Quantifier) and (node.p or node.scale):
            raise node.site.error(
                'Decoding and mode="semantic" are exact, so a quantifier takes no p and no sample. Remove it.'
            )
        return all([self.is_certain(part) for part in subformulas(node)])  # noqa: C419  (every part is checked)

    @remembered
    def formula(self, node: Node, mask: Guard) -> Grounder:
        if self.is_certain(node) and not (isinstance(node, Connective) and node.kind == "not"):
            return self.condition(node, mask)
        return self.atom(node, mask) if isinstance(node, Atom) else self.parts(node, mask)

    def parts(self, node: Node, mask: Guard) -> Grounder:
        if isinstance(node, Quantifier):
            return isinstance(node, Classes) and self.of_classes(self, node, mask) or self.quantifier(node, mask)
        assert isinstance(node, Connective)
        parts, kind, k = [self.formula(operand, mask) for operand in node.operands], node.kind, node.k
        axes, done = t.in_order(node.axes - {self.row}) if node.axes else (), object()

        def ground(case: Case) -> int:
            key = (done, *[case.at[axis] for axis in axes])  # operands may be shared, many times over
            if key not in case.memo:
                case.memo[key] = connected(case.ground, kind, [part(case) for part in parts], k)
            return case.memo[key]

        return ground

    def cases(self, node: Quantifier, mask: Guard, read: Callable[[Node, Guard], Callable[[Case], Any]]) -> Cases:
        guards = []
        for guard in node.guards:
            guards.append(self.condition(guard, mask))
            holds = self.meanings.holds(guard, mask)
            if not (guard.fixed or self.timeline.is_positional(guard)):
                self.data_guards.update(b.conjuncts(holds))
            mask = b.narrowed(mask, holds)
        body, sizes = read(node.body, mask), [self.size(axis.size) for axis in node.over]
        steps = [axis for axis in node.over if axis in self.timeline.axes]
        exists = [self.bounded(Bound(axis, {}, ">=", None)) for axis in steps]
        exists += [self.bounded(Bound(axis, {}, "<", axis.size)) for axis in steps if not _walks_mask(node, axis)]

        def walked(case: Case) -> list[tuple[int, Any]]:
            chain, tests = case.steps if steps else None, guards
            if chain:
                if chain.axis or len(steps) > 1 or case.beyond_length(steps[0].size) > 0:
                    raise NoChain
                chain.axis, tests = steps[0], [*exists, *guards]
            ranges = [range(1 if chain and a is chain.axis else case.value(size)) for a, size in zip(node.over, sizes)]
            case.lacks_data = case.lacks_data or not node.listed and not all(ranges)
            case.count(math.prod(map(len, ranges)))
            found, outer = [], dict(case.at)
            for positions in itertools.product(*ranges):
                case.at.update(zip(node.over, positions))
                kept = case.ground.junction("and", [test(case) for test in tests]) if tests else TRUE
                if kept != FALSE:
                    found.append((kept, body(case)))
            case.at = outer
            if chain:
                chain.axis = None
            return found

        return walked

    def quantifier(self, node: Quantifier, mask: Guard) -> Grounder:
        cases, repeats = self.cases(node, mask, self.formula), not self.timeline.axes.isdisjoint(node.over)
        within = "implies" if node.kind == "forall" else "and"

        def ground(case: Case) -> int:
            parts = [
                connected(case.ground, within, [*pair], None) if pair[0] != TRUE else pair[1] for pair in cases(case)
            ]
            if not (repeats and case.steps):
                return connected(case.ground, node.kind, parts, node.k)
            if node.kind == "forall":
                return case.counted([case.ground.negation(part) for part in parts], 0, 0)
            return case.counted(parts, *((1, ENDLESS) if node.k is None else COUNTS[node.kind](node.k)))

        return ground

    def family(self, atom: Atom, source: Node, indices: Sequence[Node]) -> Family:
        batch_dim = next((dim for dim, index in enumerate(indices) if index is self.row), None)
        label = atom.label if batch_dim is not None else atom.label[:1]
        family = self.families.get((source, batch_dim, label))
        if family is None:
            dim, classes = self.timeline.dims.get(source), getattr(source, "classes", None)
            slot = None if dim is None or dim == batch_dim else dim - (batch_dim is not None and batch_dim < dim)
            family = Family(len(self.families), source, atom.reading, batch_dim, slot, label, classes, atom.site)
            self.families[source, batch_dim, label] = family
            if dim is not None and slot is not None:
                self.lengths[self.size(t.size_of(source, dim, atom.site))] = None
            self.places[family] = places(batch_dim, self.masked.of(atom, source), self.masked.counted(atom, source))
        family.guarded = family.guarded or atom.guarded
        is_unbound = isinstance(getattr(source, "tensor", None), Unbound)
        if is_unbound and atom.reading == "probability" and len(atom.axes) > 2:
            self.sizes[t.size_of(source, 1)] = None  # it may turn out to be crisp structure
        return family

    def is_structure(self, index: Node) -> bool:
        """Data that is the same in all rows is, if it differs by case: a parent for each class, say."""
        if index.fixed or self.row in index.axes or not index.axes:
            return index.fixed and self.row not in index.axes
        return not is_made_of_numbers(index) or any(node in self.meanings.usage.domains for node in walk([index]))

    def step_index(self, index: Node, mask: Guard) -> Callable[[Case], int]:
        """An index along a chain. In one step's case it is relative to that step, which is at 0."""
        form = unwrapped_form(index, True)
        axes = [axis for axis in index.axes & self.timeline.axes if form.pop(axis, 0) == 1]
        is_plain = all(term.fixed and not term.axes & self.timeline.axes for term in form)
        offset = self.summed(form) if is_plain and axes else None
        anywhere = self.lookup(index, mask)

        def find(case: Case) -> int:
            if not case.steps:
                return case.at[axes[0]] + offset(case) if offset and not isinstance(index, t.Calc) else anywhere(case)
            if offset is None or axes != [case.steps.axis] or abs(found := offset(case)) > FURTHEST:
                raise NoChain
            if not isinstance(index, t.Clamped) and not 0 <= found <= -case.beyond_length(axes[0].size):
                raise NoChain
            return found

        return find

    @remembered
    def variables(self, atom: Atom, mask: Guard, source: Node, skipped: int) -> Callable[[Case], list[tuple[int, int]]]:
        """The variables that an atom may speak of, each with the condition under which it does."""
        indices = atom.indices[skipped:]
        if isinstance(source, t.Stack):  # one call for each listed value
            parts = [self.variables(atom, mask, part, skipped + 1) for part in source.parts]
            which = self.lookup(indices[0])
            return lambda case: parts[which(case)](case)
        family = self.family(atom, source, indices)
        values = self.size(t.size_of(source, len(indices) - 1, atom.site)) if family.is_categorical else const(2)
        positions = self.masked.indices(atom, source, indices)[: len(indices) - family.is_categorical]
        options = [
            self.options(index, mask, t.size_of(source, dim, atom.site), dim == self.timeline.dims.get(source), False)
            for dim, index in enumerate(positions)
            if dim != family.batch_dim
        ]

        def find(case: Case) -> list[tuple[int, int]]:
            ground, size, found = case.ground, case.value(values), []
            for choices in itertools.product(*[option(case) for option in options]):
                variable = ground.variable((family.number, tuple([index for index, _ in choices])), size)
                found.append((variable, ground.junction("and", [condition for _, condition in choices])))
            return found

        return find

    def atom(self, atom: Atom, mask: Guard) -> Grounder:
        dim = self.timeline.dims.get(atom.source)
        if dim is not None and not atom.axes & self.timeline.axes and atom.indices[dim].fixed:
            return self.at_one_step(atom, mask, dim)
        return self.plain_atom(atom, mask)

    def plain_atom(self, atom: Atom, mask: Guard) -> Grounder:
        variables, is_categorical = self.variables(atom, mask, atom.source, 0), atom.reading in CATEGORICAL
        limit = t.size_of(atom.source, len(atom.indices) - 1, atom.site) if is_categorical else const(2)
        classes = self.options(atom.indices[-1] if is_categorical else const(1), mask, limit, False, True)

        def ground(case: Case) -> int:
            ground, formulas = case.ground, []
            for (variable, is_read), (value, is_meant) in itertools.product(variables(case), classes(case)):
                lookup.check_index(value, ground.sizes[variable], atom.site)
                holds = ground.among(variable, 1 << value)
                is_sure = is_read == TRUE and is_meant == TRUE
                formulas.append(holds if is_sure else ground.junction("and", [is_read, is_meant, holds]))
            return formulas[0] if len(formulas) == 1 else ground.junction("or", formulas)

        return ground

    def at_one_step(self, atom: Atom, mask: Guard, dim: int) -> Grounder:
        """To a chain, `A(3)` is `exists t where t == 3: A(t)`."""
        index, axis = atom.indices[dim], t.in_order(self.timeline.axes)[0]
        plain, place = self.plain_atom(atom, mask), self.lookup(index)
        step = t.clamped(axis, t.size_of(atom.source, dim, atom.site))
        here = self.plain_atom(atom.changed(indices=(*atom.indices[:dim], step, *atom.indices[dim + 1 :])), mask)
        is_here = self.bounded(Bound(axis, {index: -1}, "==", None))

        def ground(case: Case) -> int:
            if not case.steps:
                return plain(case)
            if case.steps.axis or not 0 <= place(case) < case.steps.length:
                raise NoChain
            case.steps.least_length = max(case.steps.least_length, place(case) + 1)
            case.steps.axis, case.at[axis] = axis, 0
            event = case.ground.junction("and", [is_here(case), here(case)])
            case.steps.axis = None
            return case.counted([event], 1, ENDLESS)

        return ground

    def options(
        self, index: Node, mask: Guard, limit: Node, is_step: bool, is_class: bool
    ) -> Callable[[Case], list[tuple[int, int]]]:
        """The values that an index can have, each with the condition under which it does."""
        # As evidence, the k of `A(t + k)` would let every step reach every other.
        is_offset = not is_class and bool(index.axes) and self.row not in index.axes and is_made_of_numbers(index)
        if is_offset or self.is_structure(index):
            find = self.step_index(index, mask) if is_step else self.lookup(index, mask)
            if is_step or not isinstance(index, t.Checked) or self.data_guards.isdisjoint(b.conjuncts(mask)):
                return lambda case: [(find(case), TRUE)]
            checked, end = self.meanings.terms.single(index, mask), self.size(limit)
            self.checks.append(t.Closed(t.in_order(checked.axes), checked))  # only a call tells which cases are kept
            return lambda case: [(own, TRUE) for own in [find(case)] if 0 <= own < case.value(end)]
        variable, size = self.evidence(self.meanings.terms.single(index, mask)), self.size(limit)

        def each(case: Case) -> list[tuple[int, int]]:
            if is_step and case.steps:
                raise NoChain
            own = variable(case, case.value(size))
            return [(value, case.ground.among(own, 1 << value)) for value in range(case.value(size))]

        return each


def _walks_mask(node: Quantifier, axis: Axis) -> bool:
    """Then its guard already keeps the variable below the number of steps."""
    return any(
        isinstance(g, Comparison) and g.fields[:2] == ("<", axis) and is_mask_length(g.right) for g in node.guards
    )
