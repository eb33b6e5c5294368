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
from logicc.compiler.lower.banks import bank_of, member_axis, stacked, with_members
from logicc.compiler.lower.indexing import Indexing
from logicc.compiler.lower.layout import Axes, Ref
from logicc.compiler.runtime import lookup
from logicc.compiler.runtime.matrices import sums_are_dense
from logicc.tnorms.execution import without_autocast
from logicc.tnorms.operators import SUM, Reducer

_MOST_PAIRS = 3  # up to this many operands, a chain of binary operations beats stacking them
_LONGEST_CHAIN = 8  # the same, where many folds share each operation


def dot(equation: str | None, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != b.dtype:
        a, b = a.double(), b.double()
    return without_autocast(torch.einsum, equation, a, b) if equation else without_autocast(torch.mm, a, b)


def is_plain_sum(node: Fold) -> bool:
    return node.reducer is SUM and not node.weights and all(o.axes == node.axes for o in node.operands)


def is_short(node: Fold) -> bool:
    """Whether a fold may run as a chain of pairs, beside others of different lengths."""
    plain = node.reducer.pair is not None and not node.weights and len(node.operands) <= _LONGEST_CHAIN
    return plain and all(operand.axes == node.axes for operand in node.operands)


def is_double_sum(node: t.Reduce) -> bool:
    """A sum over cases of a sum over many operands, which is one operation."""
    body = node.bodies[0]
    if node.reducer is not SUM or node.mask is not None or not isinstance(body, Fold):
        return False
    return len(body.operands) >= _MOST_PAIRS and is_plain_sum(body)


class Reductions(Indexing):
    def reduce(self, reducer: Reducer, over: Axes, mask: Ref | None, bodies: Sequence[Ref], more: Any) -> Ref:
        order = self.order_for([*bodies, *([mask] if mask else [])], over)
        dims = tuple([order.index(axis) for axis in over])
        masked = mask and self.aligned(mask, order, repack=True)
        parameters = [self.value(parameter).op for parameter in more]
        if reducer is SUM and mask is None:
            total = self.filled(bodies[0], order)
            if total.function is lookup.pick and len(order) == len(dims) == total.inputs[1].value == 1:
                op = self.emit(torch.neg, self.emit(lookup.minus_sum_of_picks, total.inputs[0], total.inputs[2]))
            else:
                op = self.emit(torch.sum, total) if len(dims) == len(order) else self.emit(torch.sum, total, dims)
        else:
            op = self.emit(reducer, dims, masked, *[self.filled(body, order) for body in bodies], *parameters)
        return Ref(op, tuple([axis for axis in order if axis not in over]))

    def reduce_all(self, nodes: Sequence[t.Reduce]) -> Ref:
        first = nodes[0]
        if len(nodes) == 1 and is_double_sum(first):
            return self.double_sum(first.bodies[0].children, first.over)
        bodies = [self.column([node.bodies[side] for node in nodes]) for side in range(len(first.bodies))]
        mask = self.value(first.mask) if first.mask else None
        return self.reduce(first.reducer, first.over, mask, bodies, first.parameters)

    def double_sum(self, operands: Sequence[Node], over: Axes) -> Ref:
        """Each bank is summed where it lies."""
        found = dict(zip(operands, self.found(operands)))
        totals = []
        for bank, nodes in grouped(operands, lambda node: bank_of(found[node])).items():
            if not bank and len(nodes) <= _MOST_PAIRS:
                totals.append(self.reduce(SUM, over, None, [self.paired(SUM, [found[node] for node in nodes])], ()))
            else:
                rows = self.rows(nodes, any_order=True)
                totals.append(self.reduce(SUM, (*over, member_axis(rows)), None, [rows], ()))
        return self.paired(SUM, totals)

    def dotted(self, node: t.Dot) -> Ref:
        a, b = map(self.value, node.operands)
        result = tuple([axis for axis in dict.fromkeys(a.axes + b.axes) if axis not in node.over])
        if (
            len(node.over) == 1
            and len(a.axes) == len(b.axes) == len(result) == 2
            and node.over[0] in set(a.axes) & set(b.axes)
        ):
            left, right = self.aligned(a, (result[0], *node.over)), self.aligned(b, (*node.over, result[1]))
            return Ref(self.emit(dot, None, left, right), result)  # einsum would add a dozen views
        letters = dict(zip(dict.fromkeys(a.axes + b.axes), string.ascii_letters))
        spelled = ["".join([letters[axis] for axis in axes]) for axes in (a.axes, b.axes, result)]
        return Ref(self.emit(dot, "{},{}->{}".format(*spelled), a.op, b.op), result)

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

    def runs_in_pairs(self, nodes: Sequence[Fold]) -> bool:
        if not all(map(is_short, nodes)):
            return False
        if nodes[0].reducer is not SUM:
            return True
        operands = [operand for node in nodes for operand in node.operands]
        is_dense = sums_are_dense(3 * len(nodes), len(set(operands)), len(operands))  # pairs cost a third of a scatter
        return not is_dense or len(nodes) < _LONGEST_CHAIN and len(operands) == 2 * len(nodes)

    def pair_all(self, nodes: Sequence[Fold]) -> None:
        """The longest first: each round takes one more operand of the folds that have one left."""
        nodes = sorted(nodes, key=lambda node: -len(node.operands))
        reducer, done = nodes[0].reducer, 1
        kind = reducer is SUM, isinstance(reducer.identity, bool)  # counts, truths and masks do not mix
        total = self.rows_from_pool([node.operands[0] for node in nodes], kind)
        while nodes:
            total = self.paired(reducer, [total, self.rows_from_pool([node.operands[done] for node in nodes], kind)])
            total.op.note, done = total.op.note or (nodes[0], total.axes), done + 1
            left = sum(len(node.operands) > done for node in nodes)
            if 0 < left < len(nodes):
                self.deposit(nodes[left:], self.part_of(total, range(left, len(nodes))))
                total = self.part_of(total, range(left))
            elif not left:
                self.deposit(nodes, total)
            nodes = nodes[:left]

    def fold_all(self, nodes: Sequence[Fold]) -> Ref:
        """Folds of one reducer, whose operands have the same axes position by position."""
        first = nodes[0]
        if len(nodes) > 1 and is_plain_sum(first):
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
