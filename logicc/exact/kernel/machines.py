"""What the kernel asks of the device that it runs on, and its working memory. `lanes.py` and `teams.py` answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

from logicc.compiler.render.llvm.writer import BITS, DOUBLE, INT, SHORT, Operand, Spread, Value, Writer
from logicc.exact.kernel.arguments import HEADER, ROW_SHIFT, Block, Call, Group, Wiring

MOST_LANES = 16


Row = tuple[Value, Callable[[Value, Value], None]]  # its number, and what sets an entry of its `order`


def memory_bytes(wiring: Wiring[int], steps: int, mask_length: int, fields: int, itemsize: int) -> tuple[int, int]:
    """Of the arrays that `Machine` allocates: for each row, and shared. `fields` floats make up one number."""
    numbers = wiring.end + (steps + 1) * wiring.states
    floats = numbers * fields + wiring.end + wiring.staged + MOST_LANES + wiring.spare + mask_length
    floats += steps * wiring.found
    return 16 + floats * itemsize, wiring.coefficients * itemsize + 4 * wiring.live


class Array:
    """Part of the working memory. Unless it is `shared`, each row of the batch has its own."""

    def __init__(self, m: Machine, type: str, start: str, stride: Value | int, is_shared: bool) -> None:
        self.w, self.type, self.start, self.stride = m.w, type, start, stride
        self.is_vector = m.w.lanes > 1 and not is_shared
        self.kind = m.w.kind(type, self.is_vector)

    def address(self, index: Value, after: int = 0) -> str:
        w = self.w
        if isinstance(self.stride, Value):
            index, after = w.binary("mul", w.binary("add", index, after) if after else index, self.stride), 0
        address = w.pure(f"getelementptr {self.kind}, ptr {self.start}, i64 {index.text}")
        return w.pure(f"getelementptr {self.kind}, ptr {address}, i64 {after}") if after else address

    def get(self, index: Value, after: int = 0) -> Value:
        text = self.w.run(f"load {self.kind}, ptr {self.address(index, after)}, align {BITS[self.type] // 8}")
        return Value(text, self.type, Spread.VECTOR if self.is_vector else Spread.SAME)

    def set(self, index: Value, value: Operand, after: int = 0) -> None:
        w = self.w
        value = value if isinstance(value, Value) else w.constant(value, self.type)
        text = (w.vector(value) if self.is_vector else w.lane(value, "0")).text
        w.lines.append(f"store {self.kind} {text}, ptr {self.address(index, after)}, align {BITS[self.type] // 8}")


class Machine(ABC):
    """A value that differs by row is a vector on a CPU, and a scalar on a GPU."""

    def __init__(self, w: Writer, real: str, fields: int) -> None:
        self.w, self.real, self.zero = w, real, w.constant(0, INT)
        numbers = [self.argument(w.constant(place, INT)) for place in range(HEADER)]
        self.call, self.wiring = Call(*numbers[: len(Call._fields)]), Wiring(*numbers[len(Call._fields) :])
        call, wiring = self.call, self.wiring
        self.free = self.begin()
        history = self.mul(self.mul(self.add(call.steps, 1), wiring.states), fields)
        self.notes = self.allocate(DOUBLE, w.constant(2, INT))
        self.values = self.allocate(real, self.mul(wiring.end, fields))
        self.flows = self.allocate(real, wiring.end)
        self.staged = self.allocate(real, self.add(wiring.staged, MOST_LANES))
        self.history = self.allocate(real, history)
        self.spare = self.allocate(real, wiring.spare)
        self.found = self.allocate(real, self.mul(call.steps, wiring.found))
        self.order = self.allocate(real, call.mask_length)
        self.coefficients = self.allocate(real, wiring.coefficients, True)

    def add(self, a: Operand, c: Operand) -> Value:
        return self.w.binary("add", a, c)

    def sub(self, a: Operand, c: Operand) -> Value:
        return self.w.binary("sub", a, c)

    def mul(self, a: Operand, c: Operand) -> Value:
        return self.w.binary("mul", a, c)

    def greater(self, a: Value, c: Operand) -> Value:
        """`a` if either is NaN."""
        return self.w.select(self.w.compare("lt", a, c), c, a)

    def lesser(self, a: Value, c: Operand) -> Value:
        return self.w.select(self.w.compare("lt", c, a), c, a)

    def is_set(self, number: Value) -> Value:
        return self.w.compare("ne", number, 0)

    def both(self, a: Value, c: Value) -> Value:
        return self.w.binary("and", a, c)

    def fails(self, test: Value) -> Value:
        return self.w.binary("xor", test, True)

    def by_row(self, number: Operand, type: str = "") -> Value:
        value = number if isinstance(number, Value) else self.w.constant(number, type or self.real)
        return self.w.vector(value) if self.w.lanes > 1 else value

    def pointer(self, address: Value) -> str:
        return self.w.pure(f"inttoptr i64 {address.text} to ptr")

    def element(self, tensor: Value, type: str, offset: Value) -> str:
        return self.w.pure(f"getelementptr {type}, ptr {self.pointer(tensor)}, i64 {offset.text}")

    def listed(self, place: Value, after: int = 0) -> Value:
        """An entry of the wiring's table."""
        w, address = self.w, self.element(self.wiring.table, SHORT, place)
        address = w.pure(f"getelementptr i32, ptr {address}, i64 {after}")
        return w.converted(Value(w.run(f"load i32, ptr {address}"), SHORT), INT)

    def row(self, place: Value, after: int = 0) -> Value:
        """A row of the circuit that is listed there."""
        return self.w.binary("ashr exact", self.listed(place, after), ROW_SHIFT)

    def group(self, number: Value) -> Group[Value]:
        start = self.mul(number, len(Group._fields))
        return Group(*[self.listed(start, field) for field in range(len(Group._fields))])

    def place(self, group: Group[Value], case: Value) -> Value:
        """Of one of a group's sums, in the wiring's table."""
        return self.add(group.start, self.mul(case, self.add(self.mul(group.width, 2), 1)))

    def block(self, number: Value) -> Block[Value]:
        start = self.mul(number, len(Block._fields))
        return Block(*[self.argument(self.add(start, HEADER + field)) for field in range(len(Block._fields))])

    def each(self, count: Value, state: list[Value] | None = None) -> AbstractContextManager[Value]:
        """A loop that every thread of a team runs in full."""
        return self.w.loop(self.zero, count, 1, state)

    def argument(self, place: Value) -> Value:
        address = self.w.pure(f"getelementptr i64, ptr %numbers, i64 {place.text}")
        return Value(self.w.pure(f"load i64, ptr {address}"), INT)

    @abstractmethod
    def begin(self) -> Value:
        """The address of the working memory."""

    @abstractmethod
    def allocate(self, type: str, length: Value, is_shared: bool = False) -> Array: ...

    @abstractmethod
    def has_rows(self) -> Value:
        """Whether this thread has any."""

    @abstractmethod
    def rows(self, state: list[Value]) -> AbstractContextManager[Value]:
        """A loop over this thread's rows. Some lanes may be past the last."""

    @abstractmethod
    def in_parts(self, count: Value, state: list[Value] | None = None) -> AbstractContextManager[Value]:
        """A loop whose cases a team's threads share out. After it, each sees what the others wrote."""

    @abstractmethod
    def add_to(self, array: Array, index: Value, amount: Value) -> None:
        """Where the team's other threads may add too."""

    @abstractmethod
    def fetch(self, tensor: Value, type: str, offsets: Value, present: Value) -> Value:
        """0 where it is not present."""

    @abstractmethod
    def put(self, tensor: Value, offsets: Value, present: Value, value: Value) -> None: ...

    @abstractmethod
    def each_row(self, row: Value) -> AbstractContextManager[Row]:
        """A loop over those of the rows at hand that exist, as scalars."""

    @abstractmethod
    def wait(self) -> None:
        """For the team's other threads."""

    @abstractmethod
    def stage(self, tensor: Value, offsets: Value, present: Value, count: Value) -> None:
        """Copies `count` entries of each row into `staged`, or zeros."""

    @abstractmethod
    def add_staged(self, tensor: Value, offsets: Value, present: Value, count: Value) -> None: ...

    @abstractmethod
    def put_staged(self, tensor: Value, offsets: Value, present: Value, count: Value) -> None:
        """Zeros and ones, into a Boolean tensor."""

    def list_live(self, group: Group[Value], is_live: Callable[[Value], Value]) -> None:  # noqa: B027
        """Notes which of a group's columns pass a test in some row at hand. A GPU takes them all."""

    def live_count(self, group: Group[Value]) -> Value:
        return group.width

    def live_column(self, group: Group[Value], number: Value) -> Value:
        return number

    @abstractmethod
    def fill(self, tensor: Value, row: Value, stride: Value, count: Value, value: Value) -> None:
        """The first `count` entries of each row at hand."""
