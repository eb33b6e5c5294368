"""Many values of one shape as rows of one tensor, so that rules of one shape run as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logicc.compiler import tensors as t
from logicc.compiler.layout import Axes, Layout, Ref, packed
from logicc.compiler.nodes import Node
from logicc.compiler.signature import Mode
from logicc.compiler.tensors import Axis, const
from logicc.tnorms.numerics import without_autocast

# A matrix product beats a gather while it has at most this many entries for each one that is not zero.
_DENSE_RATIO = 64
_MOST_DENSE = 2**21


class Row(NamedTuple):
    """A value that is one row of a bank: a tensor that has a member axis."""

    bank: Ref
    position: int


def members(count: int) -> Axis:
    return Axis(const(count), "members", t.MEMBERS)


def member_axis(bank: Ref) -> Axis:
    return next(axis for axis in bank.axes if axis.tag == "members")


def size_of(bank: Ref) -> int:
    return member_axis(bank).size.fields[0]


def with_members(axes: Axes, count: int) -> Axes:
    return tuple([members(count) if axis.tag == "members" else axis for axis in axes])


def stacked(dim: int, *tensors: Tensor) -> Tensor:
    return torch.stack(tensors, dim)


def joined(dim: int, *tensors: Tensor) -> Tensor:
    return torch.cat(tensors, dim)


def taken(bank: Tensor, rows: Tensor) -> Tensor:
    return bank.index_select(0, rows.to(bank.device))


def incidence(entries: Any, shape: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    rows, columns, weights = (
        torch.tensor(part, dtype=kind) for part, kind in zip(entries, (torch.long, torch.long, dtype))
    )
    return torch.zeros(shape, dtype=dtype).index_put((rows, columns), weights, accumulate=True).to(device)


def sums_by_matrix(bank: Tensor, matrix: Tensor, last: bool) -> Tensor:
    if not bank.is_floating_point():
        return sums_by_matrix(bank.to(matrix), matrix, last).to(bank.dtype)
    if matrix.dtype != bank.dtype or matrix.device != bank.device:
        matrix = matrix.to(bank)
    if last:
        return without_autocast(torch.nn.functional.linear, bank, matrix)
    if bank.dim() <= 2:
        return without_autocast(torch.matmul, matrix, bank)
    return without_autocast(torch.matmul, matrix, bank.flatten(1)).unflatten(1, bank.shape[1:])


def sums_by_index(bank: Tensor, rows: Tensor, targets: Tensor, count: int) -> Tensor:
    parts = taken(bank, rows)
    return parts.new_zeros((count, *parts.shape[1:])).index_add(0, targets.to(bank.device), parts)


def sums_are_dense(sums: int, rows: int, entries: int) -> bool:
    return sums * rows <= min(_DENSE_RATIO * entries, _MOST_DENSE)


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
        has_members = any(axis.tag == "members" for axis in bank.axes)
        for node, position in zip(nodes, positions or range(len(nodes))):
            self.values[node] = Row(bank, position) if has_members else bank

    def pooled(self, nodes: Sequence[Node]) -> tuple[Ref, list[int]]:
        """One bank that holds all the nodes, which have the same axes; and the row of each."""
        self.ensure(nodes)
        found = [self.values[node] for node in nodes]
        banks = sorted(dict.fromkeys(row.bank for row in found if isinstance(row, Row)), key=lambda b: -b.op.number)
        singles = list(dict.fromkeys(ref for ref in found if isinstance(ref, Ref)))
        order = banks[0].axes if banks else (members(0), *self.order_for(singles))
        dim = [axis.tag for axis in order].index("members")
        rest = (*order[:dim], *order[dim + 1 :])
        starts: dict[Ref, int] = {}
        parts, total = [], 0
        for bank in banks:
            parts.append(self.filled(bank, with_members(order, size_of(bank))))
            starts[bank], total = total, total + size_of(bank)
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
        if rows == list(range(size_of(pool))):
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
        if weights or sums_are_dense(len(groups), size_of(pool), len(rows)):
            last = pool.axes[-1].tag == "members" and len(pool.axes) > 1
            pool = pool if last else self.leading(pool)
            entries = [targets, rows, list(weights or [1.0] * len(rows))]
            matrix = self.made(incidence, entries, [len(groups), size_of(pool)])
            op = self.emit(sums_by_matrix, pool.op, matrix, last)
        else:
            pool = self.leading(pool)
            op = self.emit(sums_by_index, pool.op, self.table(rows), self.table(targets), len(groups))
        return Ref(op, with_members(pool.axes, len(groups)))
