"""Takes rows out of banks. Each taking costs a zeroed bank in the backward pass, so all from one bank become one."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from logicc.compiler.lower.layout import Layout, Ref
from logicc.compiler.runtime.blocks import Op
from logicc.compiler.runtime.matrices import taken
from logicc.compiler.runtime.signature import Mode
from logicc.tnorms.fused import is_large

Rows = int | tuple[int, ...]  # one row without its member axis, or a bank of several
_FEW_VIEWS = 3
_WIDE = 16  # members, from which a loop along them is fast, and one across them slow
_WASTED_ROWS = 2  # a bank is unbound whole while it has at most this many rows for each one that is wanted


def _as_range(rows: tuple[int, ...]) -> tuple[int, int, int] | None:
    span = rows[0], rows[-1] + 1, rows[1] - rows[0] if len(rows) > 1 else 1
    return span if span[2] > 0 and rows == tuple(range(*span)) else None


def _are_views(wanted: Sequence[Rows]) -> bool:
    if any(isinstance(rows, int) for rows in wanted):
        return all(isinstance(rows, int) for rows in wanted) and len(wanted) <= _WIDE // 2
    return len(wanted) <= _FEW_VIEWS and all(map(_as_range, wanted))  # type: ignore[arg-type]


def sliced(bank: Tensor, start: int, stop: int, step: int) -> Tensor:
    return bank[start:stop:step]


def unbound(bank: Tensor, dim: int) -> tuple[Tensor, ...]:
    """The backward pass stacks the rows, which is slow along any dimension but the first."""
    return bank.movedim(dim, 0).unbind() if dim and is_large(bank, bank) else bank.unbind(dim)


class Transfers(Layout):
    def __init__(self, mode: Mode) -> None:
        super().__init__(mode)
        self.wanted: dict[tuple[Ref, int, int], dict[Rows, Op]] = {}

    def take(self, bank: Ref, dim: int, count: int, rows: Rows) -> Op:
        """A step that `seal` fills in. `dim` has the bank's `count` members, and comes first in the result."""
        return self.wanted.setdefault((bank, dim, count), {}).setdefault(rows, Op())

    def seal(self) -> None:
        # Views come last, to see whether their table has been moved for others.
        for (bank, dim, count), wanted in sorted(self.wanted.items(), key=lambda item: _are_views(list(item[1]))):
            for op, made in zip(wanted.values(), self.cut(bank, dim, count, list(wanted))):
                op.function, op.inputs = made.function, made.inputs
        self.wanted = {}

    def cut(self, bank: Ref, dim: int, count: int, wanted: Sequence[Rows]) -> list[Op]:
        order = (bank.axes[dim], *bank.axes[:dim], *bank.axes[dim + 1 :])
        singles = tuple([rows for rows in wanted if isinstance(rows, int)])
        several = [rows for rows in wanted if not isinstance(rows, int)]
        if not several and (len(singles) == 1 or count <= min(_WASTED_ROWS * len(singles), _WIDE // 2)):
            source, dim = (self.repacked(bank, order), 0) if self.is_moved(bank.op) else (bank.op, dim)
            if len(singles) == 1:
                return [self.emit(torch.select, source, dim, singles[0])]
            return [self.emit(operator.getitem, self.emit(unbound, source, dim), row) for row in singles]
        are_slices = not singles and _are_views(wanted)
        in_place = are_slices and all(len(rows) >= _WIDE for rows in several) and not self.is_moved(bank.op)
        source = self.aligned(bank, order) if in_place else self.repacked(bank, order)
        if are_slices and (len(several) == 1 or sum(sorted(several), ()) != tuple(range(count))):
            return [self.emit(sliced, source, *_as_range(rows) or ()) for rows in several]
        pieces = sorted([*several, singles] if singles else several)
        in_order = [row for rows in pieces for row in rows]
        if in_order != list(range(count)):
            source = self.emit(taken, source, self.table(in_order))
        parts = {pieces[0]: source}
        if len(pieces) > 1:
            split = self.emit(torch.split_with_sizes, source, tuple(map(len, pieces)))
            parts = {rows: self.emit(operator.getitem, split, i) for i, rows in enumerate(pieces)}
        places = {row: place for place, row in enumerate(singles)}
        return [
            self.emit(operator.getitem, self.emit(torch.unbind, parts[singles]), places[rows])
            if isinstance(rows, int)
            else parts[rows]
            for rows in wanted
        ]
