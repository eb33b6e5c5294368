"""The kernel on a GPU, where each row of the batch has a team of threads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from logicc.compiler.render.cuda.writer import CudaWriter
from logicc.compiler.render.llvm.writer import BITS, BOOL, INT, SHORT, Value
from logicc.compiler.schedule.teams import BLOCK, WARP
from logicc.exact.kernel.machines import Array, Machine, Row


class Teams(Machine):
    """A team is one thread, a warp or a block."""

    w: CudaWriter

    def __init__(self, real: str, fields: int) -> None:
        super().__init__(CudaWriter(), real, fields)

    def begin(self) -> Value:
        w, team = self.w, self.call.team
        in_block, block, blocks = [w.cast("zext", w.register(name), INT) for name in ("tid", "ctaid", "nctaid")]
        thread, self.is_alone = self.add(self.mul(block, BLOCK), in_block), w.compare("eq", team, 1)
        self.member = w.binary("and", thread, self.sub(team, 1))
        self.team, self.teams = (w.binary("udiv", own, team) for own in (thread, self.mul(blocks, BLOCK)))
        self.teams = self.lesser(self.teams, self.call.rows)  # the others have no memory, and do nothing
        return self.call.memory

    def allocate(self, type: str, length: Value, is_shared: bool = False) -> Array:
        """What neighbouring threads read at one time lies side by side."""
        w = self.w
        start = self.element(self.free, type, w.select(self.is_alone, self.team, self.mul(self.team, length)))
        self.free = self.add(self.free, self.mul(self.mul(length, self.teams), BITS[type] // 8))
        return Array(self, type, start, w.select(self.is_alone, self.teams, 1), is_shared)

    def has_rows(self) -> Value:
        return self.w.compare("lt", self.team, self.teams)

    def rows(self, state: list[Value]) -> AbstractContextManager[Value]:
        return self.w.loop(self.team, self.call.rows, self.teams, state)

    def wait(self) -> None:
        w = self.w
        with w.only_if(w.compare("eq", self.call.team, WARP)):
            w.assembly("bar.warp.sync $0", "void", "r", w.constant(-1, SHORT))
        with w.only_if(w.compare("eq", self.call.team, BLOCK)):
            w.assembly("barrier.sync 0", "void", "")

    @contextmanager
    def in_parts(self, count: Value, state: list[Value] | None = None) -> Iterator[Value]:
        self.wait()
        with self.w.loop(self.member, count, self.call.team, state) as case:
            yield case
        self.wait()

    def add_to(self, array: Array, index: Value, amount: Value) -> None:
        w = self.w
        with w.only_if(self.is_alone):
            array.set(index, self.add(array.get(index), amount))
        with w.only_if(self.both(self.fails(self.is_alone), self.is_set(amount))):
            w.run(
                f'atomicrmw fadd ptr {array.address(index)}, {amount.type} {amount.text} syncscope("device") monotonic'
            )

    def fetch(self, tensor: Value, type: str, offsets: Value, present: Value) -> Value:
        found = [self.w.constant(0, type)]
        with self.w.only_if(present, found):
            found[0] = Value(self.w.run(f"load {type}, ptr {self.element(tensor, type, offsets)}"), type)
        return found[0]

    def put(self, tensor: Value, offsets: Value, present: Value, value: Value) -> None:
        with self.w.only_if(present):
            self.w.lines.append(f"store {value.type} {value.text}, ptr {self.element(tensor, value.type, offsets)}")

    @contextmanager
    def each_row(self, row: Value) -> Iterator[Row]:
        def set_order(index: Value, value: Value) -> None:
            with self.w.only_if(self.w.compare("eq", self.member, 0)):
                self.order.set(index, value)

        self.wait()
        yield row, set_order
        self.wait()

    def fill(self, tensor: Value, row: Value, stride: Value, count: Value, value: Value) -> None:
        with self.each_row(row), self.in_parts(count) as entry:
            self.put(tensor, self.add(self.mul(row, stride), entry), self.w.constant(True, BOOL), value)

    def stage(self, tensor: Value, offsets: Value, present: Value, count: Value) -> None:
        with self.in_parts(count) as entry:
            self.staged.set(entry, self.fetch(tensor, self.real, self.add(offsets, entry), present))

    def add_staged(self, tensor: Value, offsets: Value, present: Value, count: Value) -> None:
        with self.in_parts(count) as entry:
            place = self.add(offsets, entry)
            self.put(
                tensor, place, present, self.add(self.fetch(tensor, self.real, place, present), self.staged.get(entry))
            )

    def put_staged(self, tensor: Value, offsets: Value, present: Value, count: Value) -> None:
        with self.in_parts(count) as entry:
            truth = self.w.converted(self.is_set(self.staged.get(entry)), "i8")
            self.put(tensor, self.add(offsets, entry), present, truth)
