"""Many values of one shape as rows of one tensor, so that rules of one shape run as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node
from logicc.compiler.graph.tensors import Axis, const
from logicc.compiler.lower.layout import Axes, Layout, Ref, packed
from logicc.compiler.runtime.matrices import (
    incidence,
    sums_are_dense,
    sums_by_index,
    sums_by_matrix,
    taken,
)
from logicc.compiler.runtime.signature import Mode

_MEMBERS = ("members",)  # not a string, which a variable's name could equal


class Row(NamedTuple):
    """A value that is one row of a bank: a tensor that has a member axis."""

    bank: Ref
    position: int


def members(count: int) -> Axis:
    return Axis(const(count), _MEMBERS, t.MEMBERS)


def is_members(axis: Axis) -> bool:
    return axis.tag == _MEMBERS


def member_axis(bank: Ref) -> Axis:
    return next(axis for axis in bank.axes if is_members(axis))


def member_count(bank: Ref) -> int:
    return member_axis(bank).size.fields[0]


def with_members(axes: Axes, count: int) -> Axes:
    return tuple([members(count) if is_members(axis) else axis for axis in axes])


def stacked(dim: int, *tensors: Tensor) -> Tensor:
    return torch.stack(tensors, dim)


def joined(dim: int, *tensors: Tensor) -> Tensor:
    return torch.cat(tensors, dim)


class Banks(Layout):
    def __init__(self, mode: Mode) -> None:
        super().__init__(mode)
        self.values: dict[Node, Ref | Row] = {}

    def ensure(self, nodes: Sequence[Node]) -> None:
        raise NotImplementedError

    def value(self, node: Node) -> Ref:
        if node not in self.values:
            self.ensure([node])
        found = self.values[node]
        if isinstance(found, Ref):
            return found
        bank, dim = found.bank, found.bank.axes.index(member_axis(found.bank))
        return Ref(self.emit(torch.select, bank.op, dim, found.position), (*bank.axes[:dim], *bank.axes[dim + 1 :]))

    def deposit(self, nodes: Sequence[Node], bank: Ref, positions: Sequence[int] | None = None) -> None:
        has_members = any(is_members(axis) for axis in bank.axes)
        for node, position in zip(nodes, positions or range(len(nodes))):
            self.values[node] = Row(bank, position) if has_members else bank

    def pooled(self, nodes: Sequence[Node]) -> tuple[Ref, list[int]]:
        """One bank that holds all the nodes, which have the same axes; and the row of each."""
        self.ensure(nodes)
        found = [self.values[node] for node in nodes]
        banks = sorted(dict.fromkeys(row.bank for row in found if isinstance(row, Row)), key=lambda b: -b.op.number)
        singles = list(dict.fromkeys(ref for ref in found if isinstance(ref, Ref)))
        order = banks[0].axes if banks else (members(0), *self.order_for(singles))
        dim = [is_members(axis) for axis in order].index(True)
        rest = (*order[:dim], *order[dim + 1 :])
        starts: dict[Ref, int] = {}
        parts, total = [], 0
        for bank in banks:
            parts.append(self.filled(bank, with_members(order, member_count(bank))))
            starts[bank], total = total, total + member_count(bank)
        if singles:
            parts.append(self.emit(stacked, dim, *[self.filled(ref, rest) for ref in singles]))
            starts.update({ref: total + i for i, ref in enumerate(singles)})
        pool = parts[0] if len(parts) == 1 else self.emit(joined, dim, *parts)
        rows = [starts[row.bank] + row.position if isinstance(row, Row) else starts[row] for row in found]
        return Ref(pool, with_members(order, total + len(singles))), rows

    def leading(self, bank: Ref) -> Ref:
        """The bank with its rows first in memory, where gathering them is fastest."""
        axis = member_axis(bank)
        order = (axis, *[other for other in bank.axes if other is not axis])
        return bank if order == bank.axes else Ref(self.emit(packed, self.aligned(bank, order)), order)

    def rows(self, nodes: Sequence[Node], any_order: bool = False) -> Ref:
        """The nodes as a bank of their own."""
        pool, rows = self.pooled(nodes)
        if any_order:
            rows.sort()
        if rows == list(range(member_count(pool))):
            return pool
        pool = self.leading(pool)
        if rows == list(range(rows[0], rows[0] + len(rows))):
            return Ref(self.emit(torch.narrow, pool.op, 0, rows[0], len(rows)), with_members(pool.axes, len(rows)))
        return Ref(self.emit(taken, pool.op, self.table(rows)), with_members(pool.axes, len(rows)))

    def column(self, nodes: Sequence[Node]) -> Ref:
        """The same operand of several nodes: a bank, or one value if they all share it."""
        return self.value(nodes[0]) if all(node is nodes[0] for node in nodes) else self.rows(nodes)

    def sums(self, groups: Sequence[Sequence[Node]], weights: Sequence[float] | None = None) -> Ref:
        """A bank with the sum of each group, whatever their lengths."""
        pool, rows = self.pooled([node for group in groups for node in group])
        targets = [i for i, group in enumerate(groups) for _ in group]
        if weights or sums_are_dense(len(groups), member_count(pool), len(rows)):
            last = is_members(pool.axes[-1]) and len(pool.axes) > 1
            pool = pool if last else self.leading(pool)
            entries = [targets, rows, list(weights or [1.0] * len(rows))]
            matrix = self.made(incidence, entries, [len(groups), member_count(pool)])
            op = self.emit(sums_by_matrix, pool.op, matrix, last)
        else:
            pool = self.leading(pool)
            op = self.emit(sums_by_index, pool.op, self.table(rows), self.table(targets), len(groups))
        return Ref(op, with_members(pool.axes, len(groups)))
