"""The tensors behind `violations`: one pass finds the violated cases, and a second reads those alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.formulas import TEXT
from logicc.compiler.graph.nodes import Node, substitute
from logicc.compiler.ir import build as b
from logicc.compiler.ir.nodes import Region
from logicc.compiler.planner import Goal
from logicc.compiler.render.torch.joins import whole_join
from logicc.compiler.runtime import kernels
from logicc.compiler.runtime.logarithms import LOG_ZERO
from logicc.compiler.semantics.meanings import Meanings
from logicc.compiler.semantics.rolling import Rolled
from logicc.losses.cases_report import Key, described

_OWN_COLUMNS = ("rule", "row", "truth")


class Found(NamedTuple):
    """The violated cases of some rules of one shape, rule by rule."""

    rules: tuple[int, ...]  # their positions
    members: Tensor  # which of them each case is of
    logs: Tensor  # of the truths, which tell cases apart even where the truths underflow
    terms: tuple[Tensor, ...]  # the row, and the variables


def _found(rules: tuple[int, ...], cases: Tensor, logs: Tensor, *terms: Tensor) -> Found:
    return Found(rules, cases[0].cpu(), logs.detach().cpu(), tuple([term.detach().cpu() for term in terms]))


def _of_one_shape(meanings: Meanings, loop: Rolled) -> Node:
    rule: Any = loop.formula
    cases = meanings.walker.quantified(rule.over, rule.guards, rule.case, None, rule.site)
    case: Any = cases.body
    axes, guard = (loop.axis, *cases.over), cases.guard or t.const(True)
    fails = b.both(guard, b.invert(meanings.holds(case.formula, cases.mask)))
    positions: dict[Node, Node] = {axis: axis for axis in axes}
    while entries := whole_join(axes, guard):  # the cases that match, with no padding between them
        axes = (*[axis for axis in axes if axis not in entries.positions], entries.axis)
        guard, fails = entries.moved(guard), entries.moved(fails)
        positions = {axis: entries.moved(position) for axis, position in positions.items()}
    places = t.whole(kernels.kept_cases, Region(axes, fails))
    each = t.Axis(t.size_of(places, 1), "violated", t.LONG)
    at_each = {axis: b.load(places, (dim, each)) for dim, axis in enumerate(axes)}
    case = substitute(case, dict(zip(positions, substitute(tuple(positions.values()), at_each))))
    log = Region((each,), b.real(meanings.graded.log(case.truth, None)))
    return t.whole(_found, tuple(loop.positions), places, log, *[t.Closed((each,), term) for term in case.terms])


def violated_cases(goal: Goal, meanings: Meanings) -> Node:
    """For each rule, whether it has rows and the keys of its terms; and a `Found` for each shape."""
    rules, keys = zip(*[described(goal, meanings, rule) for rule in goal.rules])
    rules = tuple([rule.changed(case=rule.case.changed(premise=t.const(True), values=())) for rule in rules])
    loops = meanings.walker.rolling.rolled(rules, always=True)[0]
    found = t.whole(kernels.together, *[_of_one_shape(meanings, loop) for loop in loops])
    return t.whole(kernels.together, tuple([rule.batch is not None for rule in goal.rules]), keys, found)


def as_columns(
    names: Sequence[str],
    has_rows: Sequence[bool],
    keys: Sequence[Sequence[Key]],
    groups: Sequence[Found],
    strings: list[str],
) -> dict[str, list[Any]]:
    """Worst first. Equally bad cases go by rule, and then by row."""
    parts: dict[int, tuple[Tensor, ...]] = {}
    for group in groups:
        sizes = torch.bincount(group.members, minlength=len(group.rules)).tolist()
        parts.update(zip(group.rules, zip(*[column.split(sizes) for column in (group.logs, *group.terms)])))
    variables = [key[1] for own in keys for key in own if key[0] == "variable"]
    columns: dict[str, list[Any]] = {_heading(name): [] for name in variables}
    rules, rows = list[str](), list[Any]()
    for position, name in enumerate(names):
        logs, own_rows, *terms = parts[position]
        rules += [name] * len(logs)
        rows += own_rows.tolist() if has_rows[position] else [None] * len(logs)
        for (_, variable, labels), term in zip(keys[position][1:], terms):
            labels, values = strings if labels == TEXT else labels, term.tolist()
            columns[_heading(variable)] += [labels[int(value)] for value in values] if labels else values
        for column in columns.values():
            column += [None] * (len(rules) - len(column))
    logs = torch.cat([parts[position][0].double() for position in range(len(names))])
    order = logs.nan_to_num(LOG_ZERO).clamp(min=LOG_ZERO / 2).sort(stable=True).indices
    places = order.tolist()
    ordered = {
        heading: [column[place] for place in places]
        for heading, column in {"rule": rules, "row": rows, **columns}.items()
    }
    return {"rule": ordered.pop("rule"), "row": ordered.pop("row"), "truth": logs[order].exp().tolist(), **ordered}


def _heading(variable: str) -> str:
    return f"{variable}_" if variable in _OWN_COLUMNS else variable
