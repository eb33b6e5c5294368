"""Many values of one shape as rows of one tensor, so that rules of one shape run as one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, grouped
from logicc.compiler.graph.tensors import Axis, const
from logicc.compiler.lower.layout import Axes, Ref
from logicc.compiler.lower.transfers import Transfers
from logicc.compiler.runtime.blocks import Op
from logicc.compiler.runtime.matrices import (
    incidence,
    sums_are_dense,
    sums_by_index,
    sums_by_matrix,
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


def leading_axes(bank: Ref, count: int) -> Axes:
    return members(count), *[axis for axis in bank.axes if not is_members(axis)]


def bank_of(value: Ref | Row) -> Ref | None:
    return value.bank if isinstance(value, Row) else None


def one_bank(found: Sequence[Ref | Row]) -> Ref | None:
    """The bank that holds all of these, if there is one."""
    first = bank_of(found[0])
    return first if all(bank_of(value) == first for value in found) else None


class Banks(Transfers):
    def __init__(self, mode: Mode) -> None:
        super().__init__(mode)
        self.values: dict[Node, Ref | Row] = {}
        self.level = Op()  # made when the nodes at hand had all their operands
        self.mixtures: dict[Any, list[tuple[Op, list[Ref | Row]]]] = {}  # rows of several banks that a level reads

    def ensure(self, nodes: Sequence[Node]) -> None:
        raise NotImplementedError

    def value(self, node: Node) -> Ref:
        if node not in self.values:
            self.ensure([node])
        found = self.values[node]
        if isinstance(found, Ref):
            return found
        return Ref(self.take(*_described(found.bank), found.position), leading_axes(found.bank, 1)[1:])

    def deposit(self, nodes: Sequence[Node], bank: Ref, positions: Sequence[int] | None = None) -> None:
        has_members = any(is_members(axis) for axis in bank.axes)
        for node, position in zip(nodes, positions or range(len(nodes))):
            self.values[node] = Row(bank, position) if has_members else bank

    def found(self, nodes: Sequence[Node]) -> list[Any]:
        self.ensure(nodes)
        return [self.values[node] for node in nodes]

    def part_of(self, bank: Ref, rows: Sequence[int]) -> Ref:
        if list(rows) == list(range(member_count(bank))):
            return bank
        return Ref(self.take(*_described(bank), tuple(rows)), leading_axes(bank, len(rows)))

    def joint_axes(self, found: Sequence[Ref | Row]) -> Axes:
        """Without a member axis, and in the order of the latest bank, which saves moving that."""
        latest = min((row.bank for row in found if isinstance(row, Row)), key=lambda bank: bank.op.number, default=None)
        return leading_axes(latest, 1)[1:] if latest else self.order_for(found)  # type: ignore[arg-type]

    def pooled(self, found: Sequence[Any], axes: Axes) -> tuple[Ref, list[int]]:
        """One bank that holds values from several, with `axes` after its members; and the row of each."""
        parts, places = [], {}  # type: ignore[var-annotated]
        for bank, rows in grouped(dict.fromkeys(found), bank_of).items():
            if not bank:
                parts.append(self.emit(stacked, 0, *[self.filled(ref, axes) for ref in rows]))
            else:
                if 2 * len(rows) > member_count(bank):
                    rows = [Row(bank, position) for position in range(member_count(bank))]
                part = self.leading(self.part_of(bank, [row.position for row in rows]))
                parts.append(self.filled(part, (members(len(rows)), *axes)))
            places.update({row: place for place, row in enumerate(rows, len(places))})
        pool = parts[0] if len(parts) == 1 else self.emit(joined, 0, *parts)
        return Ref(pool, (members(len(places)), *axes)), [places[row] for row in found]

    def side_by_side(self, found: Sequence[Any]) -> tuple[Ref, list[int]] | None:
        """The same for tables that have their members last, which a matrix product can take as they are."""
        banks = list(dict.fromkeys(row[0] for row in found))
        if len(banks) < 2 or not all(isinstance(row, Row) and len(row.bank.axes) <= 2 for row in found):
            return None
        if any(bank.axes[:-1] != banks[0].axes[:-1] or not is_members(bank.axes[-1]) for bank in banks):
            return None
        *starts, total = itertools.accumulate(map(member_count, banks), initial=0)
        start_of = dict(zip(banks, starts))
        pool = Ref(
            self.emit(joined, len(banks[0].axes) - 1, *[bank.op for bank in banks]), with_members(banks[0].axes, total)
        )
        return pool, [start_of[row.bank] + row.position for row in found]

    def together(self, nodes: Sequence[Node]) -> tuple[Ref, list[int]]:
        """A bank that holds all the nodes, which have the same axes; and the row of each."""
        found = self.found(nodes)
        bank = one_bank(found)
        return (bank, [row.position for row in found]) if bank else self.pooled(found, self.joint_axes(found))

    def leading(self, bank: Ref) -> Ref:
        """The bank with its rows first in memory."""
        order = leading_axes(bank, member_count(bank))
        return Ref(self.repacked(bank, order), order)

    def rows(self, nodes: Sequence[Node], any_order: bool = False) -> Ref:
        """The nodes as a bank of their own."""
        bank, rows = self.together(nodes)
        return self.part_of(bank, sorted(rows) if any_order else rows)

    def rows_from_pool(self, nodes: Sequence[Node], kind: Any) -> Ref:
        """The same, through one pool for all that this level reads of a `kind`, which must have one dtype."""
        found = self.found(nodes)
        newest = min((bank_of(row) or row).op.number for row in found)
        if one_bank(found) or newest < self.level.number:  # what the level has made may itself come from its pool
            return self.rows(nodes)
        axes, op = self.joint_axes(found), Op()
        self.mixtures.setdefault((self.level, kind, axes), []).append((op, found))
        return Ref(op, (members(len(found)), *axes))

    def seal(self) -> None:
        filled_in = []
        for (*_, axes), wanted in self.mixtures.items():
            pool, rows = self.pooled([row for _, found in wanted for row in found], axes)
            places = iter(rows)
            filled_in += [(op, self.part_of(pool, [next(places) for _ in found]).op) for op, found in wanted]
        self.mixtures = {}
        super().seal()
        for op, made in filled_in:
            op.function, op.inputs = made.function, made.inputs

    def column(self, nodes: Sequence[Node]) -> Ref:
        """The same operand of several nodes: a bank, or one value if they all share it."""
        return self.value(nodes[0]) if all(node is nodes[0] for node in nodes) else self.rows(nodes)

    def sums(self, groups: Sequence[Sequence[Node]], weights: Sequence[float] | None = None) -> Ref:
        """A bank with the sum of each group, whatever their lengths."""
        operands = [node for group in groups for node in group]
        pool, rows = self.side_by_side(self.found(operands)) or self.together(operands)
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


def _described(bank: Ref) -> tuple[Ref, int, int]:
    return bank, bank.axes.index(member_axis(bank)), member_count(bank)
