"""The tensors behind a report: counts over each rule's cases, and the values in its worst ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from logicc.compiler import kernels
from logicc.compiler import tensors as t
from logicc.compiler.cases import Job
from logicc.compiler.formulas import Classes, Connective, Known, Quantifier, Shown
from logicc.compiler.nodes import Node, Site
from logicc.compiler.planner import Goal
from logicc.compiler.resolve import Resolved
from logicc.compiler.rewrites import on_cases
from logicc.compiler.spaces import Spaces
from logicc.logic.tree import Expr
from logicc.tnorms.operators import SUM, Reducer

WORST = 5
_MOST_ATOMS = 12
_POSITION_BITS, _TRUTH_BITS = 40, 22


class _Case(Node):
    formula: Node
    truth: Node
    position: Node


def _badness(holds: Tensor, truth: Tensor, position: Tensor) -> Tensor:
    """One integer that sorts by violation, then falsity, and still tells which case it is."""
    falsity = ((1 - truth.nan_to_num(0).clamp(0, 1)) * (2**_TRUTH_BITS - 1)).long()
    return (((~holds).long() << _TRUTH_BITS | falsity) + 1 << _POSITION_BITS) - 1 - position


def _view_badness(spaces: Spaces, case: _Case, mask: Any) -> Node:
    return t.each(_badness, spaces.holds(case.formula, mask), spaces.truth(case.truth, mask), case.position)


def _largest(keys: Tensor, dims: Any, mask: Tensor | None) -> Tensor:
    keys = (keys if mask is None else torch.where(mask, keys, -1)).flatten()
    return torch.cat([keys, keys.new_full((WORST,), -1)]).topk(WORST).values


_LARGEST = Reducer("worst cases", _largest, -1, masks=True)


def _positions(keys: Tensor, *sizes: int) -> Tensor:
    flat = 2**_POSITION_BITS - 1 - keys[keys >= 0] % 2**_POSITION_BITS
    return torch.stack(torch.unravel_index(flat, [max(size, 1) for size in sizes]))


def _leaves(expr: Expr, node: Node) -> Iterator[tuple[Expr, Node]]:
    """The atoms, comparisons and inner quantifiers of a body, as written and as resolved."""
    if isinstance(node, Connective) and node.kind == expr.kind:
        for child, operand in zip(expr.children, node.operands):
            yield from _leaves(child, operand)
    elif not isinstance(node, Known):
        yield expr, node


def _rule(goal: Goal, spaces: Spaces, rule: Resolved) -> Node:
    expr: Any = rule.stated.formula
    node, over = rule.node, (*filter(None, [rule.batch]), *rule.free.values())
    shown: list[Any] = [Shown(name, axis, None) for name, axis in rule.free.items()]
    guards: tuple[Node, ...] = ()
    while expr.kind == "forall" and isinstance(node, Quantifier):
        over, guards, shown = (*over, *node.over), guards + node.guards, [*shown, *node.shown]
        expr, node = expr.body, node.body
    # Exact probability belongs to a whole row, so the cases of a forall are scored by the product.
    is_exact = goal.operators.exact is not None and node is rule.node and not rule.free
    truth = goal.operators.exact(goal, spaces, [rule], False) if is_exact else goal.normaliser.normal(node)  # type: ignore[misc]
    over = over or (t.Axis(t.const(1), "once", t.SHORT),)
    position: Node = over[0]
    for axis in over[1:]:
        position = t.calc(kernels.arithmetic("+"), t.calc(kernels.arithmetic("*"), position, axis.size), axis)
    job = Job(SUM, over, guards, Known(True), ("counts",), None, Site(rule.stated.formula, expr))
    premise = node.operands[0] if isinstance(node, Connective) and node.kind == "implies" else Known(True)
    totals = [spaces.reduced(replace(job, body=body)) for body in (Known(True), Connective("not", (node,), None), premise)]
    totals.append(spaces.reduced(replace(job, body=truth, views=("truth",))))
    keys = spaces.reduced(replace(job, reducer=_LARGEST, body=_Case(node, truth, position), views=(_view_badness,)))

    values: list[tuple[Any, Node]] = [(("row",), over[0]), (("truth",), truth), (("holds",), node)]
    values += [(("variable", variable.name, variable.labels), variable.term) for variable in shown]
    for leaf, resolved in list(dict(_leaves(expr, node)).items())[:_MOST_ATOMS]:
        if isinstance(resolved, Classes):
            for atom in resolved.atoms[:_MOST_ATOMS]:
                values.append((("class", str(atom.site.expr), atom.label[0]), spaces.top_class(atom)))
        else:
            values.append((("atom", str(leaf)), goal.normaliser.normal(resolved)))
    cases = t.whole(_positions, keys, *[axis.size for axis in over])
    axes, at_worst = on_cases(over, cases, t.size_of(cases, 1), tuple([value for _, value in values]), lambda call: False)
    views = {"truth": spaces.truth, "atom": spaces.truth, "holds": spaces.holds}
    columns = [t.Closed(axes, views.get(key[0], spaces.masked)(value, None)) for (key, _), value in zip(values, at_worst)]
    rows = rule.batch.size if rule.batch else None
    return t.whole(kernels.together, rows, t.whole(kernels.together, *totals), tuple([key for key, _ in values]), *columns)


def report(goal: Goal, spaces: Spaces) -> Node:
    return t.whole(kernels.together, *[_rule(goal, spaces, rule) for rule in goal.rules])
