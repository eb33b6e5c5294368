"""Lowers folds over operands and reductions over axes, for one node or for a batch of like ones."""

from __future__ import annotations

import string
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, grouped
from logicc.compiler.graph.tensors import Axis, Fold, const
from logicc.compiler.lower.banks import member_axis, stacked, with_members
from logicc.compiler.lower.indexing import Indexing
from logicc.compiler.lower.layout import Axes, Ref
from logicc.tnorms.execution import without_autocast
from logicc.tnorms.operators import SUM, Reducer

_MOST_PAIRS = 3  # up to this many operands, a chain of binary operations beats stacking them


def dot(equation: str, a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.promote_types(a.dtype, b.dtype)
    return without_autocast(torch.einsum, equation, a.to(dtype), b.to(dtype))


def is_plain_sum(node: Fold) -> bool:
    return node.reducer is SUM and not node.weights and all(o.axes == node.axes for o in node.operands)


def is_double_sum(node: t.Reduce) -> bool:
    """A sum over cases of a sum over many operands, which is one operation."""
    body = node.bodies[0]
    if node.reducer is not SUM or node.mask is not None or not isinstance(body, Fold):
        return False
    return len(body.operands) > _MOST_PAIRS and is_plain_sum(body)


class Reductions(Indexing):
    def reduce(self, reducer: Reducer, over: Axes, mask: Ref | None, bodies: Sequence[Ref], more: Any) -> Ref:
        order = self.order_for([*bodies, *([mask] if mask else [])], over)
        dims = tuple([order.index(axis) for axis in over])
        masked = mask and self.aligned(mask, order, repack=True)
        parameters = [self.value(parameter).op for parameter in more]
        if reducer is SUM and mask is None:
            total = self.filled(bodies[0], order)
            op = self.emit(torch.sum, total) if len(dims) == len(order) else self.emit(torch.sum, total, dims)
        else:
            op = self.emit(reducer, dims, masked, *[self.filled(body, order) for body in bodies], *parameters)
        return Ref(op, tuple([axis for axis in order if axis not in over]))

    def reduce_all(self, nodes: Sequence[t.Reduce]) -> Ref:
        first = nodes[0]
        if len(nodes) == 1 and is_double_sum(first):
            bank = self.rows(first.bodies[0].children, any_order=True)
            return self.reduce(SUM, (*first.over, member_axis(bank)), None, [bank], ())
        bodies = [self.column([node.bodies[side] for node in nodes]) for side in range(len(first.bodies))]
        mask = self.value(first.mask) if first.mask else None
        return self.reduce(first.reducer, first.over, mask, bodies, first.parameters)

    def dotted(self, node: t.Dot) -> Ref:
        a, b = map(self.value, node.operands)
        result = tuple([axis for axis in dict.fromkeys(a.axes + b.axes) if axis not in node.over])
        letters = dict(zip(dict.fromkeys(a.axes + b.axes), string.ascii_letters))
        left, right, out = ("".join([letters[axis] for axis in axes]) for axes in (a.axes, b.axes, result))
        return Ref(self.emit(dot, f"{left},{right}->{out}", a.op, b.op), result)

    def paired(self, reducer: Reducer, refs: Sequence[Ref]) -> Ref:
        assert reducer.pair is not None
        pair = reducer.pair
        return reduce(lambda a, b: self.elementwise(pair, [a, b]), sorted(refs, key=lambda ref: len(ref.axes)))

    def folded(self, node: Fold) -> Ref:
        reducer = node.reducer
        if node.weights and reducer is SUM:
            parts = []
            for group in grouped(zip(node.operands, node.weights), lambda pair: pair[0].axes).values():
                operands, weights = zip(*group)
                if len(set(weights)) == 1:
                    total = t.fold(SUM, operands)
                    parts.append(self.value(total if weights[0] == 1 else t.each(torch.mul, total, weights[0])))
                else:
                    bank = self.sums([operands], weights)
                    parts.append(self.reduce(SUM, (member_axis(bank),), None, [bank], ()))
            return self.paired(SUM, parts)
        groups = grouped(node.operands, lambda operand: operand.axes)
        if reducer.pair and len(node.operands) <= _MOST_PAIRS:
            return self.paired(reducer, [self.value(operand) for operand in node.operands])
        if reducer.pair and len(groups) > 1:
            return self.paired(reducer, [self.value(t.fold(reducer, group)) for group in groups.values()])
        return self.fold_all([node])

    def fold_all(self, nodes: Sequence[Fold]) -> Ref:
        """Folds of one reducer, whose operands have the same axes position by position."""
        first = nodes[0]
        few_pairs = len(nodes) < 8 and all(len(node.operands) == 2 for node in nodes)
        if len(nodes) > 1 and is_plain_sum(first) and not few_pairs:
            return self.sums([node.operands for node in nodes])
        if len(nodes) > 1 and first.reducer.pair and len(first.operands) <= _MOST_PAIRS - bool(first.reducer.locate):
            return self.paired(first.reducer, [self.column(column) for column in zip(*[n.operands for n in nodes])])
        count = len(first.operands) // first.sides
        axis = Axis(const(count), ("operands",), t.MEMBERS)
        sides = [self.side(nodes, side * count, axis) for side in range(first.sides)]
        weights = Ref(self.table([float(w) for w in first.weights]), (axis,)) if first.weights else None
        return self.reduce(first.reducer, (axis,), weights, sides, first.parameters)

    def side(self, nodes: Sequence[Fold], start: int, axis: Axis) -> Ref:
        """The operands from `start` on, along `axis`; with several nodes, along a member axis too."""
        count, first = axis.size.fields[0], nodes[0]
        columns: list[Sequence[Node]] = [[node.operands[i] for node in nodes] for i in range(start, start + count)]
        if any(column[0].axes != columns[0][0].axes for column in columns):
            refs = [self.column(column) for column in columns]
            order = self.order_for(refs)
            return Ref(self.emit(stacked, 0, *[self.filled(ref, order) for ref in refs]), (axis, *order))
        any_order = len(nodes) == 1 and first.reducer.pair is not None
        bank = self.rows([operand for column in columns for operand in column], any_order)
        dim = bank.axes.index(member_axis(bank))
        if len(nodes) == 1:
            return Ref(bank.op, (*bank.axes[:dim], axis, *bank.axes[dim + 1 :]))
        axes = with_members(bank.axes, len(nodes))
        return Ref(self.emit(torch.unflatten, bank.op, dim, (count, len(nodes))), (*axes[:dim], axis, *axes[dim:]))
