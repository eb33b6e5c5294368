"""Minima and maxima of sigmoids are taken on the logits, which come in the same order. One sigmoid is then enough."""

from __future__ import annotations

from functools import partial

from logicc.compiler.graph.nodes import Node, remembered
from logicc.compiler.graph.normal_forms import Gate, Literal, Quant, parts_of
from logicc.compiler.ir import build as b
from logicc.compiler.ir.build import Guard
from logicc.compiler.ir.nodes import Fold, Op
from logicc.compiler.runtime.logarithms import LOG_ZERO
from logicc.compiler.semantics import scans
from logicc.compiler.semantics.atoms import LOGIT
from logicc.compiler.semantics.connectives import Connectives, is_crisp
from logicc.tnorms.operators import Basic, Meaning

_EXTREMES: dict[Meaning, tuple[Fold, Op]] = {Basic.MIN: (Fold.MIN, Op.MIN), Basic.MAX: (Fold.MAX, Op.MAX)}


class Extremes:
    def __init__(self, connectives: Connectives) -> None:
        self.connectives, self.views = connectives, connectives.views
        self.memo: dict[object, object] = {}

    @remembered
    def is_of_logits(self, node: Node) -> bool:
        if not isinstance(node, Gate | Quant) or node.operator.meaning not in _EXTREMES:
            return False
        graded = [part for part in parts_of(node) if not is_crisp(part)]
        return bool(graded) and all([_is_a_sigmoid(part) or self.is_of_logits(part) for part in graded])  # noqa: C419

    @remembered
    def logit(self, node: Node, mask: Guard) -> Node:
        if is_crisp(node):
            return b.select(self.views.crisp(node, mask), -LOG_ZERO, LOG_ZERO)
        if isinstance(node, Literal):
            return self.views.atoms.graded(node.atom, node.positive, LOGIT, mask).mantissa
        assert isinstance(node, Gate | Quant)
        fold, op = _EXTREMES[node.operator.meaning]
        found = [scans.reduced(fold, cases, self.logit) for cases in self.connectives.cases_of(node, mask)]
        return b.pairwise(partial(b.apply, op), found)


def _is_a_sigmoid(node: Node) -> bool:
    return isinstance(node, Literal) and node.atom.reading == "sigmoid"
