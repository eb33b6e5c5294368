"""The tensors behind a report: counts over each rule's cases, and the values in its worst ones."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.formulas import Classes, Connective, Holds, Inside, Known
from logicc.compiler.graph.nodes import Node
from logicc.compiler.graph.tensors import Axis, const
from logicc.compiler.ir import build as b
from logicc.compiler.ir.nodes import Fold
from logicc.compiler.planner import Goal
from logicc.compiler.resolve.resolver import Resolved
from logicc.compiler.results import rule_truths
from logicc.compiler.runtime import kernels
from logicc.compiler.runtime.site import Site
from logicc.compiler.semantics import ranked
from logicc.compiler.semantics.atoms import top_class
from logicc.compiler.semantics.cases import Walk
from logicc.compiler.semantics.meanings import Meanings
from logicc.compiler.semantics.quantities import Truth
from logicc.compiler.semantics.rolling import Rolled
from logicc.logic.tree import Expr
from logicc.losses.violations import cases_of

WORST = 5
PAST_THE_END = -1.0  # in place of the truth of an atom that a case does not have
_MOST_ATOMS = 12


class Variable(NamedTuple):
    name: str
    labels: tuple[object, ...] | None  # of its values, or `TEXT`


class Layout(NamedTuple):
    """What a case of one rule shows."""

    variables: tuple[Variable, ...]
    atoms: tuple[str, ...]
    softmaxes: tuple[tuple[str, str], ...]  # the atoms that show a class and not a truth, each with its predicate


class Figures(NamedTuple):
    """Of one rule. The lists have an entry for each of its worst cases."""

    cases: int
    violations: int
    covered: int
    total_truth: float
    values: list[list[float]]  # the truth, whether the rule holds, and then the atoms
    rows: list[int]
    variables: list[list[float]]  # such a list for each variable


class Findings(NamedTuple):
    """Each has an entry for each rule."""

    formulas: tuple[str, ...]
    layouts: tuple[Layout, ...]
    rows: tuple[int | None, ...]
    figures: list[Figures]


class _Shown(Node):
    """An atom's truth, which a case has only where `is_inside` holds."""

    truth: Node
    is_inside: Node


class Case(Node):
    formula: Node
    truth: Node
    premise: Node
    terms: tuple[Node, ...]  # the row, and the variables
    values: tuple[Node, ...]


class RuleNode(Node):
    over: tuple[Axis, ...]
    guards: tuple[Node, ...]
    case: Case
    site: Site


def _leaves(expr: Expr, node: Node) -> Iterator[tuple[Expr, Node]]:
    """The atoms, comparisons and inner quantifiers of a body, as written and as resolved."""
    if isinstance(node, Connective) and node.kind == expr.kind:
        for child, operand in zip(expr.children, node.operands):
            yield from _leaves(child, operand)
    elif not isinstance(node, Known):
        yield expr, node


def _is_inside(leaf: Node) -> Node:
    while isinstance(leaf, Connective) and leaf.kind == "not":
        leaf = leaf.operands[0]
    is_bounded = isinstance(leaf, Connective) and leaf.kind == "within" and isinstance(leaf.operands[0], Inside)
    return leaf.children[0] if is_bounded else Known(True)


def described(goal: Goal, meanings: Meanings, rule: Resolved) -> tuple[RuleNode, Layout]:
    cases, node, shown, expr = cases_of(rule)
    # Exact probability belongs to a whole row, so the cases of a forall are scored by the product.
    is_exact = goal.operators.exact and node is rule.node and not rule.free
    truth = rule_truths(goal, meanings, [rule], False)[0] if is_exact else goal.normaliser.normal(node)
    variables = {Variable(variable.name, variable.labels): variable.term for variable in shown}
    atoms: dict[str, Node] = {}
    softmaxes: dict[str, str] = {}
    for leaf, resolved in list(dict(_leaves(expr, node)).items())[:_MOST_ATOMS]:
        if isinstance(resolved, Classes):
            for atom in resolved.atoms[:_MOST_ATOMS]:
                atoms[str(atom.site.expr)], softmaxes[str(atom.site.expr)] = top_class(atom), atom.label[0]
        else:
            atoms[str(leaf)] = _Shown(goal.normaliser.normal(resolved), _is_inside(resolved))
    premise = node.operands[0] if isinstance(node, Connective) and node.kind == "implies" else Known(True)
    case = Case(
        node, truth, premise, (cases.over[0], *variables.values()), (Truth(truth), Holds(node), *atoms.values())
    )
    layout = Layout(tuple(variables), tuple(atoms), tuple(softmaxes.items()))
    return RuleNode(cases.over, cases.guards, case, Site(rule.stated.formula, expr)), layout


def walked(meanings: Meanings, loop: Rolled) -> tuple[Walk, Case]:
    """The cases of some rules of one shape, and what each is."""
    rule = loop.formula
    assert isinstance(rule, RuleNode)
    cases = meanings.walker.quantified(rule.over, rule.guards, rule.case, None, rule.site)._replace(run=None)
    assert isinstance(cases.body, Case)
    return cases, cases.body


def _figures(meanings: Meanings, loop: Rolled) -> list[Node]:
    """For rules of one shape: their counts, summed truths, worst cases, and each value in those."""
    cases, case = walked(meanings, loop)
    fails, truth = b.invert(meanings.holds(case.formula, cases.mask)), meanings.graded.truth(case.truth, cases.mask)
    flags = const(True), fails, meanings.holds(case.premise, cases.mask)
    counts = [b.reduce(Fold.SUM, cases.over, cases.guard, b.select(flag, 1, 0)) for flag in flags]
    figure = b.new_axis(len(counts), "figure")
    badness = b.sub(b.select(fails, 3.0, 1.0), b.select(b.is_nan(truth), 0.0, truth))
    place, number = ranked.places(cases, (badness, None), WORST)
    worst = ranked.chosen(cases, place, number)
    assert isinstance(worst.body, Case)

    def value(node: Node) -> Node:
        if not isinstance(node, _Shown):
            return meanings.value(node, worst.mask)
        return b.select(
            meanings.holds(node.is_inside, worst.mask), meanings.graded.truth(node.truth, worst.mask), PAST_THE_END
        )

    column = b.new_axis(len(worst.body.values), "column")
    values = b.at_place(column, [b.real(value(node)) for node in worst.body.values])
    return [
        meanings.region((loop.axis, figure), b.at_place(figure, counts)),
        meanings.region((loop.axis,), b.real(b.reduce(Fold.SUM, cases.over, cases.guard, truth))),
        meanings.region((loop.axis, place, column), values),
        *[t.Closed((loop.axis, place), term) for term in (number, *worst.body.terms)],
    ]


def _by_rule(*tensors: Tensor) -> list[Figures]:
    found = []
    for counts, truth, values, numbers, rows, *variables in zip(*[tensor.tolist() for tensor in tensors]):
        cases, violations, covered = counts
        values = values[: numbers.index(-1)] if numbers[-1] < 0 else values
        found.append(Figures(cases, violations, covered, truth, values, rows, variables))
    return found


def _in_order(positions: tuple[int, ...], *groups: list[Figures]) -> list[Figures]:
    figures = dict(zip(positions, [rule for group in groups for rule in group]))
    return [figures[position] for position in range(len(positions))]


def report(goal: Goal, meanings: Meanings) -> Node:
    """The node that gives the `Findings`."""
    rules, layouts = zip(*[described(goal, meanings, rule) for rule in goal.rules])
    loops = meanings.walker.rolling.rolled(rules, always=True)[0]
    positions = tuple([position for loop in loops for position in loop.positions])
    figures = t.whole(_in_order, positions, *[t.whole(_by_rule, *_figures(meanings, loop)) for loop in loops])
    formulas = tuple([str(rule.stated.formula) for rule in goal.rules])
    rows = t.size(kernels.together, *[rule.batch.size if rule.batch else None for rule in goal.rules])
    return t.whole(Findings, formulas, layouts, rows, figures)
