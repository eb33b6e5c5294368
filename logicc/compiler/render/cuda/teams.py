"""The teams that a thread is in, from the grid inwards, and how their members wait for each other and join results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from logicc.compiler.render.cuda.writer import CudaWriter
from logicc.compiler.render.llvm.writer import INT, SHORT, Value
from logicc.compiler.schedule.blocks import Nest
from logicc.compiler.schedule.teams import BLOCK, GRID, WARP

# A kernel's control bytes: whether a check failed, the gradients' factor, and a harmless place.
FAILED, FACTOR, SPARE, CONTROL_BYTES = 0, 8, 16, 32
_TOP_BIT = -(2**31)

Join = Callable[[Sequence[Value], Sequence[Value]], list[Value]]


@dataclass
class Team:
    size: int
    nest: Nest | None = None  # of which it takes cases
    is_split: bool = False  # other teams take the other cases
    has_written: bool = False  # since its last barrier


class Teams:
    """All members of a team compute the same values, and so take the same branches."""

    def __init__(self, w: CudaWriter, control: str, first_counter: str = "null") -> None:
        self.w, self.control, self.first_counter = w, control, first_counter
        self.stack = [Team(GRID)]
        self.in_block, self.block, self.blocks = [w.register(name) for name in ("tid", "ctaid", "nctaid")]
        self.thread = w.binary("add", w.binary("mul", self.block, BLOCK), self.in_block)
        self.counters: dict[int, int] = {}  # by the size of a team of several blocks: its row, which has one per block

    @property
    def size(self) -> int:
        return self.stack[-1].size

    def member(self, size: int) -> Value:
        """This thread's number in its team of that size."""
        w = self.w
        return w.cast("zext", self.thread if size == GRID else w.binary("and", self.thread, size - 1), INT)

    def part(self, size: int, part: int) -> Value:
        """The number of this thread's smaller team within the larger."""
        w = self.w
        return w.constant(0, INT) if size == part else w.binary("lshr", self.member(size), part.bit_length() - 1)

    def parts(self, size: int, part: int) -> Value:
        w = self.w
        if size != GRID or part == GRID:
            return w.constant(size // part, INT)
        return w.binary("lshr", w.cast("zext", w.binary("mul", self.blocks, BLOCK), INT), part.bit_length() - 1)

    def at(self, pointer: str, type: str, position: Value | int) -> str:
        place = f"{position.type} {position.text}" if isinstance(position, Value) else f"i64 {position}"
        return self.w.pure(f"getelementptr {type}, ptr {pointer}, {place}")

    def lanes(self, size: int) -> Value:
        """A bit for each of the team's threads in this warp."""
        w = self.w
        if size >= WARP:
            return w.constant(-1, SHORT)
        return w.binary("shl", 2**size - 1, w.binary("and", self.in_block, WARP - size))

    def first_block(self, size: int) -> Value:
        return self.w.constant(0, SHORT) if size == GRID else self.w.binary("and", self.block, -(size // BLOCK))

    def barrier(self, size: int) -> None:
        """After it, each member sees what the others have written."""
        if size >= BLOCK:
            self.w.assembly("barrier.sync 0", "void", "")
        elif size > 1:
            self.w.assembly("bar.warp.sync $0", "void", "r", self.lanes(size))
        if size > BLOCK:
            self.wait_for_blocks(size)
            self.barrier(BLOCK)

    def wait_for_blocks(self, size: int) -> None:
        """The blocks' shares add up to the counter's top bit, which flips when the last one arrives.

        Its other bits are then 0 again, so the next barrier and the next kernel can use it as it is.
        """
        w, first = self.w, self.first_block(size)
        count = self.blocks if size == GRID else w.constant(size // BLOCK, SHORT)
        row = w.binary("mul", self.blocks, self.counters.setdefault(size, len(self.counters)))
        with w.only_if(w.binary("and", w.compare("eq", self.in_block, 0), w.compare("lt", 1, count))):
            counter = Value(self.at(self.first_counter, SHORT, w.binary("add", row, first)), "ptr")
            share = w.select(w.compare("eq", self.block, first), w.binary("sub", _TOP_BIT + 1, count), 1)
            before = w.assembly("atom.release.gpu.add.u32 $0, [$1], $2", SHORT, "=r,l,r", counter, share)
            with w.repeat([]) as tests:
                now = w.assembly("ld.acquire.gpu.u32 $0, [$1]", SHORT, "=r,l", counter)
                tests.append(w.compare("le", 0, w.binary("xor", before, now)))

    def across_lanes(self, state: list[Value], join: Join, part: int, size: int) -> list[Value]:
        """Both lanes of a pair join in one order, so that they get the same bits."""
        w, mask = self.w, self.lanes(size)
        for distance in [1 << bit for bit in range(WARP.bit_length() - 1) if part <= 1 << bit < size]:
            other = [w.from_lane(value, distance, mask) for value in state]
            is_first = w.compare("eq", w.binary("and", self.in_block, distance), 0)
            first = [w.select(is_first, *pair) for pair in zip(state, other)]
            state = join(first, [w.select(is_first, *pair) for pair in zip(other, state)])
        return state

    def put(self, slots: str, row: Value, state: Sequence[Value]) -> None:
        start = self.at(slots, f"[{len(state)} x i64]", row)
        for place, value in enumerate(state):
            self.w.lines.append(f"store {value.type} {value.text}, ptr {self.at(start, INT, place)}")

    def got(self, slots: str, row: Value, like: Sequence[Value]) -> list[Value]:
        start = self.at(slots, f"[{len(like)} x i64]", row)
        return [Value(self.w.run(f"load {v.type}, ptr {self.at(start, INT, i)}"), v.type) for i, v in enumerate(like)]

    def across_block(self, state: list[Value], join: Join, part: int, slots: str) -> list[Value]:
        """`slots` is shared memory, with a row for each warp."""
        w, warps = self.w, BLOCK // WARP
        state = self.across_lanes(state, join, part, WARP)
        with w.only_if(w.compare("eq", self.member(WARP), 0)):
            self.put(slots, self.part(BLOCK, WARP), state)
        self.barrier(BLOCK)
        state = self.got(slots, self.member(warps), state)
        self.barrier(BLOCK)
        return self.across_lanes(state, join, 1, warps)

    def across_blocks(self, state: list[Value], start: list[Value], join: Join, part: int, slots: str) -> list[Value]:
        """Each thread's share of the blocks' states. `slots` has a row for each block."""
        w, size, part = self.w, self.size, max(part, BLOCK)
        with w.only_if(w.compare("eq", self.in_block, 0)):
            self.put(slots, self.block, state)
        self.barrier(size)
        first, state = w.cast("zext", self.first_block(size), INT), list(start)
        with w.loop(self.member(BLOCK), self.parts(size, part), BLOCK, state) as other:
            row = w.binary("add", first, w.binary("mul", other, part // BLOCK))
            state[:] = join(state, self.got(slots, row, state))
        if len(self.stack) > 1:  # the next case of a loop will use the slots again
            self.barrier(size)
        return state
