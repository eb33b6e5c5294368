"""Finds alternatives that require different classes of a softmax, and writes their truth and falsity as sums.

They are false if the classes of one are chosen but the rest of it fails, or if the classes of none are chosen.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.formulas import (
    CATEGORICAL,
    Atom,
    Classes,
    Comparison,
    Connective,
    Known,
    Quantifier,
    quantifier,
)
from logicc.compiler.graph.nodes import Node, axes_of, grouped, substitute
from logicc.compiler.graph.reindexing import difference, linear_form, solved
from logicc.compiler.graph.tensors import Axis, Const, const
from logicc.compiler.normal.rewriting import (
    conjunction,
    connective,
    disjunction,
    flattened,
    kind_of,
    negation,
    parts,
)
from logicc.compiler.runtime import kernels
from logicc.compiler.runtime.site import Site

Rewrite = Callable[[Node], Node]
Axes = tuple[Axis, ...]


class Sum(NamedTuple):
    truth: Node
    falsity: Callable[[], Node]
    test: Node | None  # where it depends on the data whether the alternatives exclude each other


class Requirement(NamedTuple):
    """A formula that says only which classes one softmax may take."""

    formula: Node
    softmax: Atom  # read along an axis of its own, which is its last index
    allows: Node  # crisp: whether the class along that axis meets the requirement
    only: Node | None  # the class, if there is just one
    provided: tuple[Node, ...] = ()  # crisp: where one of these fails, the formula is true for any class

    @property
    def axis(self) -> Axis:
        return _class_axis(self.softmax)


def _class_axis(softmax: Atom) -> Axis:
    axis = softmax.indices[-1]
    assert isinstance(axis, Axis)
    return axis


def _softmax_of(atom: Atom) -> Atom:
    """The same node for all atoms that differ only in their class."""
    row = atom.indices[:-1]
    identity = t.Select(atom.source, row, None).serial
    axis = Axis(t.size_of(atom.source, len(row), atom.site), ("class", atom.label, identity), t.SHORT)
    return atom.changed(indices=(*row, axis))


def _unchecked(index: Node) -> Node:
    return _unchecked(index.operands[0]) if isinstance(index, t.Checked | t.Clamped) else index


def _sum(terms: Sequence[Node]) -> Node:
    return terms[0] if len(terms) == 1 else connective("sum", *terms)


def _sum_over(axes: Axes, guards: tuple[Node, ...], body: Node, site: Site) -> Node:
    return quantifier("sum", axes, guards, body, site) if axes else body


def _some(axes: Axes, guards: Iterable[Node], site: Site) -> Node:
    return quantifier("exists", axes, tuple(guards), Known(True), site)


def _crisp(formula: Node) -> Node:
    return connective("crisp", formula)


def requirement_of(node: Node) -> Requirement | None:
    if isinstance(node, Atom) and node.reading in CATEGORICAL:
        softmax, index = _softmax_of(node), node.indices[-1]
        return Requirement(
            node, softmax, Comparison("==", _class_axis(softmax), index, False, node.site), _unchecked(index)
        )
    if isinstance(node, Classes) and node.body.children == list(node.atoms) and len(node.over) == 1:
        softmax = _softmax_of(node.atoms[0])
        allows = substitute(conjunction(node.guards), {node.over[0]: _class_axis(softmax)})
        return Requirement(node, softmax, allows, _equated(node.guards[-1], node.over[0]))
    if kind_of(node) == "within" and (inner := requirement_of(parts(node)[1])):
        return inner._replace(formula=node, allows=conjunction([parts(node)[0], inner.allows]))
    match node:  # an atom that is true where its index is past the end
        case Connective("not", (Connective("within", (condition, Connective("not", (atom,)))),)):
            inner = requirement_of(atom)
            return inner and inner._replace(formula=node, provided=(*inner.provided, condition))
    if kind_of(node) == "or":
        found = [each for operand in parts(node) if (each := requirement_of(operand))]
        if len(found) == len(parts(node)) and _are_different_literals(found):
            allows = disjunction([each.allows for each in found])
            return Requirement(node, found[0].softmax, allows, None, _provided(found))
    if kind_of(node) == "exists" and isinstance(node, Quantifier) and node.p is None and node.scale is None:
        inner = requirement_of(node.body)
        if inner and len(node.over) == 1 and node.over[0] not in inner.softmax.axes and _vary([inner], node.over[0]):
            allows = _some(node.over, (*node.guards, inner.allows), node.site)
            provided = [quantifier("forall", node.over, node.guards, each, node.site) for each in inner.provided]
            return Requirement(node, inner.softmax, allows, None, tuple(provided))
    return None


def _provided(requirements: Iterable[Requirement]) -> tuple[Node, ...]:
    return tuple(dict.fromkeys(condition for each in requirements for condition in each.provided))


def _equated(guard: Node, axis: Axis) -> Node | None:
    if isinstance(guard, Comparison) and guard.sign == "==" and guard.graded is False:
        for side, other in ((guard.left, guard.right), (guard.right, guard.left)):
            if side is axis and axis not in other.axes:
                return _unchecked(other)
    return None


def _are_different_literals(requirements: Sequence[Requirement]) -> bool:
    classes = {each.only.value for each in requirements if isinstance(each.only, Const)}
    return len(classes) == len(requirements) and len({each.softmax for each in requirements}) == 1


def _requirements(conjuncts: Iterable[Node]) -> dict[Atom, Requirement]:
    """For each softmax, the first conjunct that speaks of it alone."""
    found: dict[Atom, Requirement] = {}
    for conjunct in conjuncts:
        if requirement := requirement_of(conjunct):
            found.setdefault(requirement.softmax, requirement)
    return found


def _without(conjuncts: Sequence[Node], requirements: Iterable[Requirement]) -> list[Node]:
    rest = list(conjuncts)
    for requirement in requirements:
        rest.remove(requirement.formula)
    return rest


# The operands of `|`


def groups(operands: Sequence[Node]) -> list[list[Node]]:
    """The operands, with those that are linked by a softmax together."""
    leaders = list(range(len(operands)))

    def leader(position: int) -> int:
        while leaders[position] != position:
            position = leaders[position]
        return position

    first_user: dict[Atom, int] = {}
    for position, operand in enumerate(operands):
        for softmax in _requirements(flattened(operand, "and")):
            leaders[leader(position)] = leader(first_user.setdefault(softmax, position))
    return [[operands[i] for i in group] for group in grouped(range(len(operands)), leader).values()]


def of_operands(operands: Sequence[Node], rewrite: Rewrite) -> Sum | None:
    conjuncts = [flattened(operand, "and") for operand in operands]
    required = [_requirements(each) for each in conjuncts]
    users = Counter(softmax for each in required for softmax in each)
    required = [{softmax: each[softmax] for softmax in each if users[softmax] > 1} for each in required]
    everywhere = [softmax for softmax, count in users.items() if count == len(operands)]
    tests = list(_provided(requirement for each in required for requirement in each.values()))
    if not any(_are_different_literals([each[softmax] for each in required]) for softmax in everywhere):
        for a, b in itertools.combinations(required, 2):
            ways = [_differ(a[softmax], b[softmax]) for softmax in a if softmax in b]
            if all(way is Known(False) for way in ways):
                return None
            if Known(True) not in ways:
                tests.append(disjunction(ways))

    def falsity() -> Node:
        terms = [_none_chosen([_Choice(each, ()) for each in required])]
        for own, each in zip(conjuncts, required):
            if rest := _without(own, each.values()):
                chosen = [rewrite(requirement.formula) for requirement in each.values()]
                terms.append(conjunction([*chosen, negation(conjunction(map(rewrite, rest)))]))
        return _sum(terms)

    return Sum(_sum([rewrite(operand) for operand in operands]), falsity, conjunction(tests) if tests else None)


def _differ(a: Requirement, b: Requirement) -> Node:
    """Whether no class meets both."""
    if a.only is not None and b.only is not None:
        gap = difference(Comparison("==", a.only, b.only, False, None))
        if gap.keys() <= {const(1)}:
            return Known(bool(gap))
    return negation(_some((a.axis,), (a.allows, b.allows), a.softmax.site))


class _Choice(NamedTuple):
    """An alternative's requirements, while the softmaxes are given their classes one by one."""

    undecided: dict[Atom, Requirement]
    conditions: tuple[Node, ...]

    def decided(self, softmax: Atom, *conditions: Node) -> _Choice:
        undecided = {other: each for other, each in self.undecided.items() if other is not softmax}
        return _Choice(undecided, (*self.conditions, *conditions))


def _none_chosen(choices: list[_Choice]) -> Node:
    """The chance that no alternative has all of its requirements met."""
    users = Counter(softmax for choice in choices for softmax in choice.undecided)
    if not users:
        return _crisp(negation(disjunction([conjunction(choice.conditions) for choice in choices])))
    softmax = users.most_common(1)[0][0]
    others = [choice for choice in choices if softmax not in choice.undecided]
    asking = [choice for choice in choices if softmax in choice.undecided]
    own = [(choice, choice.undecided[softmax]) for choice in asking]
    axes = (_class_axis(softmax),)
    if not all(isinstance(each.formula, Atom) and isinstance(each.formula.indices[-1], Const) for _, each in own):
        rest = _none_chosen([*others, *[choice.decided(softmax, each.allows) for choice, each in own]])
        return _sum_over(axes, (), conjunction([softmax, rest]), softmax.site)
    # Literal classes are taken one at a time, which spares a sum over all combinations of classes.
    named = _crisp(negation(disjunction(dict.fromkeys(each.allows for _, each in own))))
    terms = [conjunction([_sum_over(axes, (), conjunction([softmax, named]), softmax.site), _none_chosen(others)])]
    for atom, group in grouped(asking, lambda choice: choice.undecided[softmax].formula).items():
        left = [choice.decided(softmax) for choice in group]
        if all(choice.undecided or choice.conditions for choice in left):
            terms.append(conjunction([atom, _none_chosen([*others, *left])]))
    return _sum(terms)


# The cases of `exists`


def of_cases(node: Quantifier, rewrite: Rewrite) -> Sum | None:
    if node.scale is not None:
        return None
    return _by_variable(node, node.over, flattened(node.body, "and"), rewrite)


def _by_variable(node: Quantifier, over: Axes, conjuncts: list[Node], rewrite: Rewrite) -> Sum | None:
    """One sum for each variable of `over` that picks a class, and one for any others together."""
    if not over:
        body = conjunction(map(rewrite, conjuncts))
        return Sum(body, lambda: negation(body), None)
    site, found = node.site, _requirements(conjuncts).values()
    required = [each for each in found if each.allows.axes & {*over} and not each.softmax.axes & {*over}]
    axes, required, is_sure = _separating(over, required)
    if node.guards:
        may_be_exclusive = bool(required) or over != node.over
    else:
        is_listed = all(_listed_values(each.only, over[0]) for each in required)  # then `is_sure` has the answer
        may_be_exclusive = not is_listed and {*over} <= axes_of(each.allows for each in required)
    if not is_sure and not may_be_exclusive:
        return None
    later = tuple([axis for axis in over if axis not in axes])
    inner = _by_variable(node, later, _without(conjuncts, required), rewrite)
    if inner is None:
        return None
    guards = (_some(later, node.guards, site),) if later and node.guards else node.guards
    chosen = [rewrite(each.formula) for each in required]
    classes, allowed = tuple([each.axis for each in required]), conjunction([each.allows for each in required])
    tests = [quantifier("forall", axes, guards, test, site) for test in (*_provided(required), inner.test) if test]
    if not is_sure:
        once = quantifier("at_most", axes, guards, allowed, site, 1)
        tests.append(quantifier("forall", classes, (), once, site) if classes else once)

    def falsity() -> Node:
        failed = _sum_over(axes, guards, conjunction([*chosen, inner.falsity()]), site)
        if not guards and any(isinstance(r.formula, Atom) and _covers(axes, r.formula) for r in required):
            return failed
        unmet = _crisp(negation(_some(axes, (*guards, *flattened(allowed, "and")), site)))
        unchosen = conjunction([*[each.softmax for each in required], unmet])
        if not guards or not classes:
            return _sum([failed, _sum_over(classes, (), unchosen, site)])
        has_cases = _some(axes, guards, site)  # a softmax that no kept case reads may hold anything
        return _sum([failed, _sum_over(classes, (has_cases,), unchosen, site), _crisp(negation(has_cases))])

    truth = _sum_over(axes, guards, conjunction([*chosen, inner.truth]), site)
    return Sum(truth, falsity, conjunction(tests) if tests else None)


def _covers(axes: Axes, atom: Atom) -> bool:
    return atom.indices[-1:] == axes and axes[0].size is _class_axis(_softmax_of(atom)).size


def _separating(over: Axes, required: list[Requirement]) -> tuple[Axes, list[Requirement], bool]:
    """The axes to sum over next, the requirements that tell their cases apart, and whether they surely do."""
    for axis in over:
        own = [each for each in required if each.allows.axes & {*over} == {axis}]
        for candidates in (*[[each] for each in own], own):
            if _vary(candidates, axis):
                return (axis,), candidates, True
    return over, required, False


def _vary(requirements: Sequence[Requirement], axis: Axis) -> bool:
    """Whether it is known ahead that no two positions along the axis require the same classes."""
    terms = [each.only for each in requirements if each.only is not None]
    if any([part for part in linear_form(term) if axis in part.axes] == [axis] for term in terms):
        return True
    columns = [column for term in terms if (column := _listed_values(term, axis))]
    return bool(columns) and len(set(zip(*columns))) == len(columns[0])


def _listed_values(term: Node | None, axis: Axis) -> tuple[object, ...]:
    match term:
        case t.Select(t.Whole(kernels.make_table, (Const(listed), *_)), indices) if indices == (axis,):
            return listed.values
    return ()


# Softmax terms


def of_classes(node: Classes) -> Sum:
    """The chance that the softmax terms take classes for which the formula holds."""
    over, atoms, guards = list(node.over), list(node.atoms), list(node.guards)
    rest = list(parts(node.body)[len(atoms) :])
    for guard in node.guards:
        if not (isinstance(guard, Comparison) and guard.sign in ("==", "!=")):
            continue
        # An equation leaves one class of one term, so that term needs no sum.
        left, in_range, moved = solved(node.over, (guard.changed(sign="=="),), node.atoms)
        position = next((i for i, axis in enumerate(node.over) if axis not in left), None)
        if position is None:
            continue
        if not any(over[position] in n.axes for n in (*atoms, *guards, *rest) if n not in (atoms[position], guard)):
            equal = connective("within", conjunction(in_range), moved[position])
            rest.append(equal if guard.sign == "==" else negation(equal))
            guards.remove(guard)
            del over[position], atoms[position]
            break
    holds = connective("within", conjunction(guards), conjunction(rest)) if guards else conjunction(rest)

    def chance(formula: Node) -> Node:
        return _sum_over(tuple(over), (), conjunction([*atoms, formula]), node.site)

    return Sum(chance(holds), lambda: chance(negation(holds)), None)
