"""The memory of a CPU's threads: copies of what they would contend for, and blocks of transposed rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node
from logicc.compiler.graph.tensors import const
from logicc.compiler.ir.nodes import AddTo, Load, Offer, Ranking, Region, Store
from logicc.compiler.render.cpu import turning
from logicc.compiler.render.cpu.turning import Way
from logicc.compiler.render.llvm import arguments
from logicc.compiler.render.llvm.arguments import Allocation, Arguments
from logicc.compiler.render.llvm.memory import Index, Memory, clear
from logicc.compiler.render.llvm.places import Places
from logicc.compiler.render.llvm.writer import BOOL, INT, Value
from logicc.compiler.schedule.additions import adds_to, contended, first_additions
from logicc.compiler.schedule.blocks import Nest, Step, nodes_in
from logicc.compiler.schedule.facts import Facts
from logicc.compiler.schedule.lanes import Rows, memory_of, rows_of, slopes_loop

_THREAD = Value("%thread", INT)
_CACHE = 2**19  # bytes


class _Turned(NamedTuple):
    values: Memory
    slopes: Memory | None
    indices: Sequence[Index]
    live: Value | None


class CpuPlaces(Places):
    def __init__(self, given: Arguments, region: Region, steps: Sequence[Step], facts: Facts) -> None:
        super().__init__(given, region, steps, facts)
        self.contended = contended(steps)
        self.firsts = {node: own for node, own in first_additions(steps, facts).items() if node not in self.contended}
        self.copies: dict[str, tuple[Value, Value]] = {}  # their offset and size, by a buffer's pointer
        self.turned: dict[Rows, _Turned] = {}

    def of(self, node: Load | Store) -> tuple[Memory, int]:
        if self.turned and (turned := self.turned.get(rows_of(node))):  # type: ignore[arg-type]
            return turned.slopes if turned.slopes and isinstance(node, AddTo) else turned.values, 1
        return super().of(node)

    def is_first(self, addition: AddTo | Rows) -> bool:
        return any(first.source == addition for first in self.firsts.values())

    def of_other_thread(self, node: Load, distance: Value) -> Memory:
        """The copy of a gradient that lies `distance` threads further on."""
        w, memory = self.w, memory_of(node)
        assert memory is not None
        own = self.fields[memory, node.field, slopes_loop(node)]
        offset, size = self.copies[own.pointer]
        thread = w.binary("urem", w.binary("add", _THREAD, distance), Value("%threads", INT))
        return replace(own, pointer=self.scratch(offset, size, thread))

    def ranking(self) -> tuple[Memory, Memory]:
        """The best keys so far, and their cases."""
        assert isinstance(self.region, Ranking)
        shape, pointer = [*[axis.size for axis in self.region.dims], const(self.region.count)], self.arguments.pointer
        keys = self._dense(pointer(arguments.SECOND), self.facts.real, shape)
        cases = self._dense(pointer(arguments.RESULT), torch.int64, shape)
        return replace(keys, stays_in_cache=True), replace(cases, stays_in_cache=True)

    def is_one_ranking(self, nest: Nest) -> bool:
        """Whether two cases of a loop may be offered to the same ranking."""
        return any(isinstance(node, Offer) and nest.axis not in node.indices for node in nodes_in([nest]))

    def ranks_groups(self, nest: Nest) -> bool:
        """Whether all that a loop does is to offer each case of a join to the ranking of its group."""
        does_more = nest.reductions or any(isinstance(node, Store) for node in nodes_in([nest]))
        return len(self.region.dims) == 1 and not does_more and self.is_one_ranking(nest)

    def scratch(self, offset: Value, size: Value, thread: Value | None) -> str:
        w = self.w
        start = offset if thread is None else w.binary("add", offset, w.binary("mul", size, thread))
        return w.pure(f"getelementptr i8, ptr {self.arguments.pointer(arguments.SCRATCH)}, i64 {start.text}")

    def _buffer(self, allocation: Allocation, dtype: torch.dtype, by_lane: bool, start: float | None) -> Memory:
        offset, size = self.arguments.allocate(allocation)
        pointer = self.scratch(offset, size, _THREAD if allocation.is_private else None)
        if start == 0:
            clear(self.w, pointer, size)
        elif start is not None:
            entries = Memory(self.w, pointer, dtype, [size], [None], INT, is_buffer=True)
            with self.w.loop(self.w.constant(0, INT), self.w.binary("udiv", size, dtype.itemsize), 1) as entry:
                entries.store([Index(entry, True)], None, self.w.constant(start, entries.stored))
        self.copies[pointer] = offset, size
        is_small = by_lane or arguments.entries(allocation, self.facts) * allocation.entry_bytes <= _CACHE
        memory = self._dense(pointer, dtype, allocation.shape)
        return replace(memory, is_buffer=True, by_lane=by_lane, stays_in_cache=is_small)

    def set_aside(
        self, shape: Sequence[Node], dtype: torch.dtype, start: float | None, by_lane: bool, is_outermost: bool
    ) -> Memory:
        entry_bytes = dtype.itemsize * (self.w.lanes if by_lane else 1)
        return self._buffer(
            Allocation(shape, entry_bytes, start is not None or not is_outermost), dtype, by_lane, start
        )

    def entries_to_clear(self, tensor: Node) -> Value:
        first = self.firsts.get(tensor)
        if first is None:
            return self.gradient_entries(tensor)
        covers = self.arguments.number((tensor, "is covered"), first.covers)
        return self.w.select(self.w.converted(covers, BOOL), 0, self.gradient_entries(tensor))

    def clear_gradients(self) -> bool:
        """True if the threads share that work, and so must wait for each other."""
        w = self.w
        for node, place in self.gradients.items():
            size = w.binary("mul", self.entries_to_clear(node), self.gradient_types[node].itemsize)
            pointer = self.arguments.pointer(place)
            if node not in self.contended:
                start, stop = [
                    w.binary("udiv", w.binary("mul", size, part), Value("%threads", INT))
                    for part in (_THREAD, w.binary("add", _THREAD, 1))
                ]
                pointer, size = (
                    w.pure(f"getelementptr i8, ptr {pointer}, i64 {start.text}"),
                    w.binary("sub", stop, start),
                )
            clear(w, pointer, size)
        return not self.contended.issuperset(self.gradients)

    def _turn(self, node: Node, indices: Sequence[Index], live: Value | None, buffer: Memory, way: Way) -> None:
        w, tensor = self.w, self._tensor(node, way is not Way.IN)
        first = tensor.place(indices)
        rows = w.bits(w.both(first.inside, live) or w.constant(True, BOOL))
        stride = tensor.strides[-2]
        assert stride is not None
        address = turning.routine_for(tensor.dtype, w.lanes, way, self.facts.values[node].shape[-1])
        values = (
            f"ptr {first.pointer}, i64 {stride.text}, i64 {w.cast('zext', rows, INT).text}, i64 {tensor.sizes[-1].text}"
        )
        w.lines.append(f"call void inttoptr (i64 {address} to ptr)({values}, ptr {buffer.pointer})")

    def turn_in(self, nest: Nest, rows: Rows, indices: Sequence[Index], live: Value | None) -> None:
        node, real = rows[0], self.facts.real
        columns = t.Size(Tensor.size, (node, const(-1)), None)
        allocation = Allocation([columns], real.itemsize * self.w.lanes, True, self.w.lanes)
        values = self._buffer(allocation, real, True, None)
        slopes = self._buffer(allocation, real, True, 0.0) if adds_to(nest, rows) else None
        self._turn(node, indices, live, values, Way.IN)
        self.turned[rows] = _Turned(values, slopes, indices, live)

    def turn_out(self, rows: Rows) -> None:
        turned = self.turned.pop(rows)
        if turned.slopes:
            way = Way.OUT if self.is_first(rows) else Way.ADDED
            self._turn(rows[0], turned.indices, turned.live, turned.slopes, way)
