"""The kernel on a CPU, where each row of the batch has a lane of the vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch

from logicc.compiler.render.cpu.turning import transposed
from logicc.compiler.render.llvm import machine
from logicc.compiler.render.llvm.memory import STORED, Index, Memory
from logicc.compiler.render.llvm.writer import BITS, BOOL, DOUBLE, INT, SHORT, Spread, Value, Writer
from logicc.exact.kernel.arguments import Group
from logicc.exact.kernel.machines import Array, Machine, Row

_DTYPES = {type: dtype for dtype, type in STORED.items() if type in (INT, SHORT, "float", DOUBLE)} | {"i8": torch.bool}


class Lanes(Machine):
    PARAMETERS = "ptr %numbers, ptr %pointers, i64 %thread, i64 %threads"

    def __init__(self, lanes: int, real: str, fields: int) -> None:
        super().__init__(Writer(lanes, machine.has_splat()), real, fields)
        self.live = self.allocate(SHORT, self.wiring.live, True)

    def list_live(self, group: Group[Value], is_live: Callable[[Value], Value]) -> None:
        """A list is its length and then its columns. It has one at least, from which a sum can start."""
        w, count = self.w, [self.zero]
        with self.each(group.width, count) as column:
            self.live.set(self.add(group.live, count[0]), w.converted(column, SHORT), 1)
            count[0] = self.add(count[0], w.converted(w.any_lane(is_live(column)), INT))
        self.live.set(group.live, w.converted(self.greater(count[0], 1), SHORT))

    def live_count(self, group: Group[Value]) -> Value:
        return self.w.converted(self.live.get(group.live), INT)

    def live_column(self, group: Group[Value], number: Value) -> Value:
        return self.w.converted(self.live.get(self.add(group.live, number), 1), INT)

    def begin(self) -> Value:
        return self.add(self.call.memory, self.mul(Value("%thread", INT), self.call.memory_bytes))

    def allocate(self, type: str, length: Value, is_shared: bool = False) -> Array:
        array = Array(self, type, self.pointer(self.free), 1, is_shared)
        self.free = self.add(self.free, self.mul(length, BITS[type] // 8 * (1 if is_shared else self.w.lanes)))
        return array

    def has_rows(self) -> Value:
        return self.w.constant(True, BOOL)

    @contextmanager
    def rows(self, state: list[Value]) -> Iterator[Value]:
        first, stride = (self.mul(Value(name, INT), self.w.lanes) for name in ("%thread", "%threads"))
        with self.w.loop(first, self.call.rows, stride, state) as row:
            yield self.w.vector(row._replace(spread=Spread.RAMP))

    def in_parts(self, count: Value, state: list[Value] | None = None) -> AbstractContextManager[Value]:
        return self.each(count, state)

    def add_to(self, array: Array, index: Value, amount: Value) -> None:
        array.set(index, self.add(array.get(index), amount))

    def memory(self, tensor: Value, type: str) -> Memory:
        return Memory(self.w, self.pointer(tensor), _DTYPES[type], [self.zero], [None], INT)

    def fetch(self, tensor: Value, type: str, offsets: Value, present: Value) -> Value:
        return self.memory(tensor, type).load([Index(offsets, True)], present, 0.0)

    def put(self, tensor: Value, offsets: Value, present: Value, value: Value) -> None:
        self.memory(tensor, value.type).store([Index(offsets, True)], present, value)

    @contextmanager
    def each_row(self, row: Value) -> Iterator[Row]:
        w, first = self.w, self.w.lane(row, "0")
        with self.each(self.lesser(self.sub(self.call.rows, first), w.lanes)) as lane:

            def set_order(index: Value, value: Value) -> None:
                address = w.pure(f"getelementptr {self.real}, ptr {self.order.address(index)}, i64 {lane.text}")
                w.lines.append(f"store {self.real} {value.text}, ptr {address}")

            yield self.add(first, lane), set_order

    def wait(self) -> None:
        pass

    def fill(self, tensor: Value, row: Value, stride: Value, count: Value, value: Value) -> None:
        """Rows that follow each other with no gap are one span, which takes fewer masked stores."""
        w, first = self.w, self.w.lane(row, "0")
        rows, is_dense = self.lesser(self.sub(self.call.rows, first), w.lanes), w.compare("eq", stride, count)
        count = w.select(is_dense, self.mul(rows, count), count)
        with self.each(w.select(is_dense, 1, rows)) as lane:
            start, memory = self.mul(self.add(first, lane), stride), self.memory(tensor, value.type)
            with w.loop(self.zero, count, w.lanes) as done:
                live = w.compare("lt", w.positions(), w.converted(self.lesser(self.sub(count, done), w.lanes), SHORT))
                memory.store([Index(self.add(start, done)._replace(spread=Spread.RAMP), True)], live, value)

    @contextmanager
    def squares(self, offsets: Value, present: Value, count: Value) -> Iterator[tuple[Value, Sequence[_Run]]]:
        """A vector's worth of entries from each row, and the place of the first of them."""
        w, lanes = self.w, list(map(str, range(self.w.lanes)))
        ends = w.select(present, self.by_row(w.converted(count, SHORT)), 0)
        spans = [(w.lane(offsets, lane), w.lane(ends, lane)) for lane in lanes]
        with w.loop(self.zero, count, w.lanes) as done:
            places = self.add(w.positions(), w.converted(done, SHORT))
            yield done, [
                _Run([Index(self.add(start, done)._replace(spread=Spread.RAMP), True)], w.compare("lt", places, end))
                for start, end in spans
            ]  # fmt: skip

    def stage(self, tensor: Value, offsets: Value, present: Value, count: Value) -> None:
        memory = self.memory(tensor, self.real)
        with self.squares(offsets, present, count) as (done, runs):
            for place, column in enumerate(transposed(self.w, [memory.load(*run, 0.0) for run in runs])):
                self.staged.set(done, column, place)

    def add_staged(self, tensor: Value, offsets: Value, present: Value, count: Value) -> None:
        memory = self.memory(tensor, self.real)
        with self.squares(offsets, present, count) as (done, runs):
            amounts = transposed(self.w, [self.staged.get(done, place) for place in range(self.w.lanes)])
            # All rows are read before any is written, since narrow rows would make each read wait for the last write.
            for run, before, amount in zip(runs, [memory.load(*run, 0.0) for run in runs], amounts):
                memory.store(*run, self.add(before, amount))

    def put_staged(self, tensor: Value, offsets: Value, present: Value, count: Value) -> None:
        memory = self.memory(tensor, "i8")
        with self.squares(offsets, present, count) as (done, runs):
            for run, row in zip(runs, transposed(self.w, [self.staged.get(done, i) for i in range(self.w.lanes)])):
                memory.store(*run, self.is_set(row))


class _Run(NamedTuple):
    indices: list[Index]
    live: Value
