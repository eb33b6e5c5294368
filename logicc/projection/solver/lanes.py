"""The methods' array operations as LLVM, with one problem in each lane of a CPU's vectors, or each thread of a GPU.

All sizes are arguments, so the kernel is compiled once and serves every problem.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from logicc.compiler.render.llvm import machine as host
from logicc.compiler.render.llvm.writer import BOOL, DOUBLE, INT, Spread, Value, Writer

Reader = Callable[[Value], Value]  # the value at a position


class Lazy:
    """An array. A vector is computed where it is read, so a chain of operations becomes one loop."""

    def __init__(self, machine: Lanes, axis: str | None, at: Reader) -> None:
        self.machine, self.axis, self.at = machine, axis, at

    def _arithmetic(self, name: str, other: Lazy | float) -> Lazy:
        return self.machine.each(lambda a, b: self.machine.writer.binary(name, a, b), self, other)

    def _compared(self, name: str, left: Lazy | float, right: Lazy | float) -> Lazy:
        return self.machine.each(lambda a, b: self.machine.writer.compare(name, a, b), left, right)

    def __add__(self, other: Lazy | float) -> Lazy:
        return self._arithmetic(f"add{self.machine.fusing}", other)

    def __sub__(self, other: Lazy | float) -> Lazy:
        return self._arithmetic(f"sub{self.machine.fusing}", other)

    def __mul__(self, other: Lazy | float) -> Lazy:
        return self._arithmetic(f"mul{self.machine.fusing}", other)

    def __truediv__(self, other: Lazy | float) -> Lazy:
        return self._arithmetic("div", other)

    def __and__(self, other: Lazy) -> Lazy:
        return self._arithmetic("and", other)

    def __or__(self, other: Lazy) -> Lazy:
        return self._arithmetic("or", other)

    def __invert__(self) -> Lazy:
        return self._arithmetic("xor", True)

    def __neg__(self) -> Lazy:
        return self * -1.0

    def __lt__(self, other: Lazy | float) -> Lazy:
        return self._compared("lt", self, other)

    def __le__(self, other: Lazy | float) -> Lazy:
        return self._compared("le", self, other)

    def __gt__(self, other: Lazy | float) -> Lazy:
        return self._compared("lt", other, self)

    def __ge__(self, other: Lazy | float) -> Lazy:
        return self._compared("le", other, self)

    def __eq__(self, other: Lazy | float) -> Lazy:  # type: ignore[override]
        return self._compared("eq", self, other)

    def __ne__(self, other: Lazy | float) -> Lazy:  # type: ignore[override]
        return self._compared("ne", self, other)

    def __abs__(self) -> Lazy:
        return self.machine.each(lambda a: self.machine.writer.call("fabs", a), self)

    def sqrt(self) -> Lazy:
        return self.machine.each(lambda a: self.machine.writer.call("sqrt", a), self)

    def __getitem__(self, position: Value) -> Lazy:
        return self.machine.single(self.at(position))


class Kept(Lazy):
    """An array in the kernel's working memory. Truth values are held there as 0 and 1."""

    def __init__(self, machine: Lanes, axis: str | None, type: str = DOUBLE) -> None:
        super().__init__(machine, axis, self.read)
        self.start, self.type = machine.allocated(axis), type

    def address(self, position: Value) -> str:
        return self.machine.after(self.start, position) if self.axis else self.start

    def read(self, position: Value) -> Value:
        writer = self.machine.writer
        text = writer.run(f"load {self.machine.vector}, ptr {self.address(position)}, align {self.machine.alignment}")
        return writer.converted(Value(text, DOUBLE, Spread.VECTOR), self.type)

    def __setitem__(self, place: slice | Value, value: Lazy | float) -> None:
        machine, writer = self.machine, self.machine.writer
        source = machine.lazy(value)
        if self.axis and isinstance(place, slice):
            with machine.along(self.axis) as position:
                self[position] = source
            return
        position = machine.zero if isinstance(place, slice) else place
        stored = writer.vector(writer.converted(source.at(position), DOUBLE))
        address = self.address(position)
        writer.lines.append(f"{machine.store} {machine.vector} {stored.text}, ptr {address}, align {machine.alignment}")


class LanesMatrix:
    """The rows past the last one that has been written are 0, and are neither stored nor read."""

    def __init__(self, machine: Lanes) -> None:
        self.machine, self.cells, self.counter = machine, Kept(machine, "cells"), machine.allocated(None)
        machine.writer.lines.append(f"store i64 0, ptr {self.counter}")

    def rows(self) -> Value:
        return Value(self.machine.writer.run(f"load i64, ptr {self.counter}"), INT)

    def cell(self, slot: Value, variable: Value) -> Value:
        writer = self.machine.writer
        return writer.binary("add", writer.binary("mul", slot, self.machine.argument("variables")), variable)

    def row(self, slot: Value) -> Lazy:
        return Lazy(self.machine, "variables", lambda variable: self.cells.at(self.cell(slot, variable)))

    def times(self, vector: Lazy) -> Lazy:
        m = self.machine
        result = m.full("slots", 0.0)
        with m.loop(m.zero, self.rows()) as slot:
            result[slot] = m.sum(self.row(slot) * vector)
        return result

    def transposed_times(self, vector: Lazy) -> Lazy:
        m = self.machine
        result = m.full("variables", 0.0)
        with m.loop(m.zero, self.rows()) as slot:
            result[:] = result + self.row(slot) * vector[slot]
        return result

    def add_outer(self, left: Lazy, right: Lazy) -> None:
        m, writer = self.machine, self.machine.writer
        right = m.keep(right)
        with m.along("slots") as slot:
            for _ in m.if_any((factor := left[slot]) != 0.0):
                rows, stop = self.rows(), writer.binary("add", slot, 1)
                with m.loop(self.cell(rows, m.zero), self.cell(stop, m.zero)) as cell:
                    self.cells[cell] = 0.0
                writer.lines.append(f"store i64 {writer.call('smax', rows, stop).text}, ptr {self.counter}")
                with m.along("variables") as variable:
                    self.cells[self.cell(slot, variable)] = self.row(slot)[variable] + factor * right[variable]


class Lanes:
    """The function's `%numbers` are integers, with these names. It keeps its arrays from the address `free` on."""

    def __init__(self, writer: Writer, numbers: Sequence[str], fuses: bool = True) -> None:
        self.writer, self.vector, self.zero = writer, writer.kind(DOUBLE, True), writer.constant(0, INT)
        self.fusing, self.alignment = " contract" * fuses, min(8 * writer.lanes, 64)
        # LLVM would make a masked store of a choice between an entry and a new value, unless the store is volatile.
        self.store = "store" if writer.lanes == 1 or host.has_cheap_masks() else "store volatile"
        self.arguments: dict[str, Value] = {}
        for position, name in enumerate(numbers):
            address = writer.pure(f"getelementptr i64, ptr %numbers, i64 {position}")
            self.arguments[name] = Value(writer.run(f"load i64, ptr {address}"), INT)
        self.free = "null"
        self.stride: Value | None = None  # from one of an array's vectors to the next, unless they lie side by side
        self.kept: Counter[str | None] = Counter()  # how many arrays along each axis lie before `free`
        self.peaks: list[Counter[str | None]] = []  # one of these takes the most memory

    def argument(self, name: str) -> Value:
        return self.arguments[name]

    def read_header(self, names: Sequence[str], start: Value) -> None:
        """Further arguments, from the call's table."""
        for position, name in enumerate(names):
            address = self.element("table", INT, self.writer.binary("add", start, position))
            self.arguments[name] = Value(self.writer.run(f"load i64, ptr {address}"), INT)

    def after(self, start: str, vectors: Value) -> str:
        distance = vectors if self.stride is None else self.writer.binary("mul", vectors, self.stride)
        return self.writer.pure(f"getelementptr {self.vector}, ptr {start}, i64 {distance.text}")

    def allocated(self, axis: str | None) -> str:
        start, length = self.free, self.argument(axis) if axis else self.writer.constant(1, INT)
        # A frozen value hides how it was computed. LLVM would take most of its time over these long sums.
        self.free = self.writer.pure(f"freeze ptr {self.after(start, length)}")
        self.kept = self.kept + Counter([axis])
        if not any(self.kept <= peak for peak in self.peaks):
            self.peaks = [self.kept, *[peak for peak in self.peaks if not peak <= self.kept]]
        return start

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The memory of the arrays that are made inside is used again after it."""
        before = self.free, self.kept
        yield
        self.free, self.kept = before

    def element(self, tensor: str, type: str, position: Value) -> str:
        """An address in the tensor that an argument points to."""
        start = self.writer.pure(f"inttoptr i64 {self.argument(tensor).text} to ptr")
        return self.writer.pure(f"getelementptr {type}, ptr {start}, i64 {position.text}")

    def looked_up(self, table: str, position: Value) -> Value:
        start = self.element("table", INT, self.argument(table))
        address = self.writer.pure(f"getelementptr i64, ptr {start}, i64 {position.text}")
        return Value(self.writer.pure(f"load i64, ptr {address}"), INT)

    @contextmanager
    def loop(
        self, start: Value, stop: Value, step: Value | int = 1, state: list[Value] | None = None
    ) -> Iterator[Value]:
        with self.writer.loop(start, stop, step, state) as position, self.scope():
            yield position

    @contextmanager
    def along(self, axis: str | None, state: list[Value] | None = None) -> Iterator[Value]:
        with self.loop(self.zero, self.argument(axis), 1, state) if axis else nullcontext(self.zero) as position:
            yield position

    @contextmanager
    def segment(self, starts: str, number: Value, state: list[Value] | None = None) -> Iterator[Value]:
        """Each position from one entry of a table to the next."""
        stop = self.looked_up(starts, self.writer.binary("add", number, 1))
        with self.loop(self.looked_up(starts, number), stop, 1, state) as position:
            yield position

    def single(self, value: Value) -> Lazy:
        return Lazy(self, None, lambda position: value)

    def lazy(self, operand: Lazy | float) -> Lazy:
        if isinstance(operand, Lazy):
            return operand
        return self.single(self.writer.constant(operand, BOOL if type(operand) is bool else DOUBLE))

    def each(self, function: Callable[..., Value], *operands: Lazy | float) -> Lazy:
        arrays = [array if array.axis else array[self.zero] for array in map(self.lazy, operands)]
        axes = {array.axis for array in arrays} - {None}
        assert len(axes) <= 1, axes
        result = Lazy(self, max(axes, key=str, default=None), lambda at: function(*[a.at(at) for a in arrays]))
        return result if axes else result[self.zero]

    def folded(self, vector: Lazy, starts: Sequence[float], step: Callable[..., Sequence[Lazy]]) -> list[Lazy]:
        """`step` takes an element, its position and the results so far."""
        state = [self.writer.vector(self.lazy(start).at(self.zero)) for start in starts]
        with self.along(vector.axis, state) as position:
            state[:] = [new.at(position) for new in step(vector[position], position, *map(self.single, state))]
        return [self.single(value) for value in state]

    def full(self, axis: str | None, value: float) -> Kept:
        array = Kept(self, axis, BOOL if type(value) is bool else DOUBLE)
        array[:] = value
        return array

    def unset(self, axis: str | None) -> Kept:
        return Kept(self, axis)

    def keep(self, array: Lazy) -> Kept:
        kept = Kept(self, array.axis)

        def noting_type(position: Value) -> Value:
            value = array.at(position)
            kept.type = value.type
            return value

        kept[:] = Lazy(self, array.axis, noting_type)
        return kept

    def positions(self, axis: str | None) -> Lazy:
        return Lazy(self, axis, lambda position: self.writer.converted(position, DOUBLE))

    def matrix(self) -> LanesMatrix:
        return LanesMatrix(self)

    def where(self, test: Lazy, then: Lazy | float, otherwise: Lazy | float) -> Lazy:
        return self.each(self.writer.select, test, then, otherwise)

    def sum(self, vector: Lazy) -> Lazy:
        return self.folded(vector, [0.0], lambda value, _, total: [total + value])[0]

    def any(self, vector: Lazy) -> Lazy:
        return self.folded(vector, [False], lambda value, _, found: [found | value])[0]

    def largest(self, vector: Lazy) -> Lazy:
        return self.folded(vector, [0.0], lambda value, _, most: [self.where(value > most, value, most)])[0]

    def least(self, vector: Lazy) -> tuple[Lazy, Lazy]:
        def step(value: Lazy, position: Value, best: Lazy, place: Lazy) -> list[Lazy]:
            is_less = value < best
            return [self.where(is_less, value, best), self.where(is_less, self.positions(None)[position], place)]

        best, place = self.folded(vector, [math.inf, 0.0], step)
        return best, place

    def spread(self, vector: Lazy, axis: str) -> Lazy:
        return Lazy(self, "entries", lambda entry: vector.at(self.looked_up(f"owner among {axis}", entry)))

    def bounds(self, limits: Lazy, otherwise: float) -> Lazy:
        def at(variable: Value) -> Value:
            w, bound = self.writer, self.looked_up("bound of variables", variable)
            return w.select(w.compare("le", 0, bound), limits.at(w.call("smax", bound, 0)), otherwise)

        return Lazy(self, "variables", at)

    def sums(self, entries: Lazy, into: tuple[Kept, Kept] | None = None) -> tuple[Lazy, Lazy]:
        totals, sizes = into or (Kept(self, "constraints"), Kept(self, "constraints"))
        with self.along("constraints") as constraint:
            state = [self.writer.vector(self.writer.constant(0, DOUBLE))] * 2
            with self.segment("starts of constraints", constraint, state) as entry:
                addend = entries[entry]
                state[:] = [(self.single(old) + new).at(entry) for old, new in zip(state, (addend, abs(addend)))]
            totals[constraint], sizes[constraint] = map(self.single, state)
        return totals, sizes

    def combination(self, entries: Lazy, amounts: Lazy) -> Lazy:
        totals = self.full("variables", 0.0)
        with self.along("constraints") as constraint:
            for _ in self.if_any((amount := amounts[constraint]) != 0.0):
                with self.segment("starts of constraints", constraint) as entry:
                    variable = self.looked_up("owner among variables", entry)
                    totals[variable] = totals[variable] + entries[entry] * amount
        return totals

    def if_any(self, test: Lazy) -> Iterator[None]:
        with self.writer.only_if(self.writer.any_lane(test.at(self.zero))), self.scope():
            yield

    def while_any(self, test: Callable[[], Lazy]) -> Iterator[None]:
        for _ in self.if_any(test()):
            with self.writer.repeat([]) as tests:
                yield
                tests.append(self.writer.any_lane(test().at(self.zero)))
