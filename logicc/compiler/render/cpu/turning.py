"""Transposes a block of a tensor's rows into a buffer that has one row in each lane, and adds such a buffer back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from logicc.compiler.render.llvm import machine
from logicc.compiler.render.llvm.memory import Index, Memory
from logicc.compiler.render.llvm.writer import BOOL, INT, Spread, Value, Writer

PARAMETERS = "ptr %rows, i64 %stride, i64 %mask, i64 %columns, ptr %buffer"


def transposed(w: Writer, vectors: list[Value]) -> list[Value]:
    """Interleaving the two halves of the list log2(lanes) times transposes it."""
    half = w.lanes // 2
    orders = [[start + lane // 2 + lane % 2 * w.lanes for lane in range(w.lanes)] for start in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [w.shuffled(a, c, order) for a, c in zip(vectors[:half], vectors[half:]) for order in orders]
    return vectors


class _Block:
    """One square of the rows, and its place in the buffer, which is padded to whole squares."""

    def __init__(self, w: Writer, dtype: torch.dtype, start: Value) -> None:
        columns = Value("%columns", INT)
        self.tensor = Memory(w, "%rows", dtype, [columns] * 2, [Value("%stride", INT), None], INT)
        self.buffer = Memory(w, "%buffer", dtype, [columns], [None], INT, True, True)
        run = Index(start._replace(spread=Spread.RAMP), False)
        self.rows = [[Index(w.constant(row, INT), True), run] for row in range(w.lanes)]
        self.wanted = [w.converted(w.binary("and", Value("%mask", INT), 1 << row), BOOL) for row in range(w.lanes)]
        self.columns = [[Index(w.binary("add", start, column), True)] for column in range(w.lanes)]

    def read(self) -> list[Value]:
        return [self.tensor.load(row, wanted, 0.5) for row, wanted in zip(self.rows, self.wanted)]


@contextmanager
def _squares(w: Writer, dtype: torch.dtype) -> Iterator[_Block]:
    with w.loop(w.constant(0, INT), Value("%columns", INT), w.lanes) as start:
        yield _Block(w, dtype, start)
    w.lines.append("ret void")


@cache
def routine(dtype: torch.dtype, lanes: int, adds: bool) -> tuple[int, machine.Code]:
    """The address of a function that takes `PARAMETERS`. `mask` has a bit for each row that is there."""
    w = Writer(lanes, machine.has_splat())
    with _squares(w, dtype) as block:
        if adds:
            # All rows are read before any is written, since narrow rows would make each read wait for the last write.
            amounts = transposed(w, [block.buffer.load(column, None, 0.0) for column in block.columns])
            for row, wanted, before, amount in zip(block.rows, block.wanted, block.read(), amounts):
                block.tensor.store(row, wanted, w.binary("add", before, amount))
        else:
            for column, values in zip(block.columns, transposed(w, block.read())):
                block.buffer.store(column, None, values)
    code = machine.Code("\n".join([*sorted(w.declarations), w.function("turn", PARAMETERS)]))
    return code.address("turn"), code
