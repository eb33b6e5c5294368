"""Resolved formulas as Boolean tensors: for guards, reports, evidence and `return_boolean`."""

from __future__ import annotations

import operator

import torch

from logicc.compiler import activations, kernels
from logicc.compiler import tensors as t
from logicc.compiler.cases import Cases, Job
from logicc.compiler.formulas import Atom, Classes, Comparison, Connective, Known, Quantifier
from logicc.compiler.leaves import Mask
from logicc.compiler.nodes import Node, remembered
from logicc.compiler.rewrites import solved
from logicc.tnorms.operators import ALL, ANY, SUM

_BINARY = {"implies": torch.le, "iff": torch.eq, "xor": torch.ne}
_COUNTS = {"exactly": operator.eq, "at_least": operator.ge, "at_most": operator.le}


class Classical(Cases):
    @remembered
    def holds(self, node: Node, mask: Mask) -> Node:
        match node:
            case Known(value):
                return t.as_tensor(value)
            case Atom(_, _, reading):
                return self.read(node, () if reading == "crisp" else (activations.READINGS[reading].holds,), mask)
            case Comparison(sign, left, right, _, site):
                if isinstance(left, t.Const) and isinstance(right, t.Const):
                    return self.holds(Known(kernels.SIGNS[sign](left.value, right.value)), None)
                return t.calc(kernels.comparison(sign), self.masked(left, mask), self.masked(right, mask), site=site)
            case Classes():
                return self.holds(Connective("and", self.top_classes(node), None), mask)
            case Quantifier(kind, over, guards, body):
                job = Job(SUM, *solved(over, guards, body), ("counts",), mask, node.site)
                if node.k is not None:
                    return t.each(_COUNTS[kind], self.reduced(job), node.k)
                reducer = ALL if kind == "forall" else ANY
                return self.reduced(Job(reducer, job.over, job.guards, job.body, ("holds",), mask, node.site))
        assert isinstance(node, Connective)
        if node.k is not None:
            counts = [self.counts(operand, mask) for operand in node.operands or [Known(False)]]
            return t.each(_COUNTS[node.kind], t.fold(SUM, counts), node.k)
        parts = [self.holds(operand, mask) for operand in node.operands]
        if node.kind == "not":
            return t.each(torch.logical_not, *parts)
        if node.kind in _BINARY:
            return t.each(_BINARY[node.kind], *parts)
        return t.fold(ANY if node.kind == "or" else ALL, parts)

    def counts(self, node: Node, mask: Mask) -> Node:
        return t.each(torch.Tensor.long, self.holds(node, mask))
