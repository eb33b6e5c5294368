"""`.value` of grounded expressions: the same pipeline, with plans kept by the form of the expression."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from logicc.api import RealLogicCompiler
from logicc.compiler import results
from logicc.compiler.definition import Backend, Definition
from logicc.compiler.planner import Member, Planner
from logicc.compiler.signature import Inputs
from logicc.errors import LogicError
from logicc.grounding.abstraction import Abstraction
from logicc.grounding.constant import rows_of
from logicc.grounding.models import Function
from logicc.logic import Expr, Rule
from logicc.logic.quantifiers import free_leaves
from logicc.logic.tree import Held, services, unflatten

_KEPT_FORMS = 256
_BACKEND = RealLogicCompiler()._backend(Backend(RealLogicCompiler()))
_forms: dict[Any, tuple[Definition, Planner]] = {}  # holds no tensor and no model


class _Evaluation:
    def __init__(self, member: Member) -> None:
        self.member = member

    def _members(self) -> list[Member]:
        return [self.member]


def value(expr: Expr) -> Tensor:
    if isinstance(expr, Held):
        return expr.meaning if expr.name is None else rows_of(expr.name, expr.meaning)
    abstraction = Abstraction(lift_powers=True)
    rows, models, data = abstraction.rows(expr), abstraction.models, abstraction.data
    callables: dict[Any, int] = {}
    kinds = [(m.form(), callables.setdefault(m.identity(), len(callables))) for m in models.values()]
    form = (rows, *kinds)
    known = _forms.get(form)
    if known is None:
        known = _define(unflatten(list(rows)), abstraction), Planner()
        if len(_forms) >= _KEPT_FORMS:
            _forms.clear()
        _forms[form] = known
    definition, planner = known
    inputs = Inputs(models.values())
    part = ((results.term_value if definition.as_term else results.truths,), 0, definition.signature(inputs, data, {}))
    return planner.run(_Evaluation((definition, models)), (inputs.mode(), None, part), inputs)


def _define(expr: Expr, abstraction: Abstraction) -> Definition:
    if not expr.is_formula and not expr.is_term:
        raise LogicError(f"`{expr}` is neither a formula nor a term, so it has no value.")
    head = abstraction.models.get(expr.children[0].label) if expr.kind == "apply" else None
    as_term = not expr.is_formula or isinstance(head, Function)
    models, data, constants = abstraction.models, abstraction.data, frozenset(abstraction.constants)
    for leaf in free_leaves(expr):
        if leaf.name not in data:
            raise LogicError(
                f"{leaf} has no tensor, so `{expr}` has no value. Use Variable({leaf.name!r}, tensor), or compile_logic."
            )
    return Definition([Rule("value", expr)], False, _BACKEND, models, data, {}, constants, as_term=as_term)


def free_vars(expr: Expr) -> list[str]:
    return [leaf.name or "" for leaf in free_leaves(expr) if isinstance(leaf, Held) or not expr.grounded]


def describe(expr: Expr) -> str:
    """Shown without gradients; an expression that is only partly grounded is shown as text."""
    try:
        with torch.no_grad():
            return f"{expr}: value={expr.value}, free_vars={expr.free_vars}, shape={tuple(expr.shape())}"
    except LogicError:
        return str(expr)


services.update(value=value, free_vars=free_vars, describe=describe)
