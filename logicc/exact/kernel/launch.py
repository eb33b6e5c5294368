"""Compiles the kernel for a CPU or a GPU, and starts it."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from functools import cache

import torch

from logicc.compiler.render.cpu import openmp
from logicc.compiler.render.cpu.threads import in_parallel
from logicc.compiler.render.cuda import kernel as cuda
from logicc.compiler.render.cuda.driver import Refused
from logicc.compiler.render.llvm import machine
from logicc.compiler.render.llvm.memory import STORED
from logicc.compiler.render.llvm.writer import DOUBLE
from logicc.compiler.schedule.teams import BLOCK, USUAL_BLOCKS, WARP
from logicc.exact.kernel.arguments import HEADER, Block
from logicc.exact.kernel.machines import Lanes, Teams, memory_bytes
from logicc.exact.kernel.numbers import Numbers
from logicc.exact.kernel.program import Program
from logicc.exact.kernel.wiring import Wired

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
_CPU = torch.device("cpu")
_ENTRIES_PER_THREAD = 20_000  # of the wiring, times the steps and the vectors, under which a thread is not worth waking
_FEW_BLOCKS, _MOST_BLOCKS = 8, 256  # in a GPU's parameters
_GPU_MEMORY = 2**26  # bytes, past which fewer rows run at once


def _packed(call: list[int], wired: Wired, blocks: list[int]) -> bytes:
    return struct.pack(f"{HEADER + len(blocks)}q", *call, wired.table.data_ptr(), *wired.numbers[1:], *blocks)


class OnCpu:
    def __init__(self, numbers: type[Numbers], dtype: torch.dtype) -> None:
        self.fields, self.itemsize, self.lanes = numbers.FIELDS, dtype.itemsize, machine.lanes_for(dtype)
        m = Lanes(self.lanes, STORED[dtype], numbers.FIELDS)
        m.w.lines.append(f"ret double {m.w.converted(Program(numbers(m)).written(), DOUBLE).text}")
        self.code = machine.Code("\n".join([*sorted(m.w.declarations), m.w.function("run", m.PARAMETERS, DOUBLE)]))
        self.address = self.code.address("run")
        self.function = _SIGNATURE(self.address)

    def __call__(self, call: Sequence[int], wired: Wired, blocks: list[int], alive: object) -> bool:
        """Gives whether some result is NaN. `alive` has the tensors, which an interrupted caller would let go of."""
        rows, steps, *_, mask_length = call
        each, shared = memory_bytes(wired.numbers, steps, mask_length, self.fields, self.itemsize)
        size, vectors = each * self.lanes + shared + 63 & -64, -(-rows // self.lanes)
        threads = min(torch.get_num_threads(), vectors)
        if threads > 1:
            threads = max(1, min(threads, vectors * (steps + 1) * wired.table.shape[0] // _ENTRIES_PER_THREAD))
        memory = torch.empty(size * threads, dtype=torch.uint8, device=_CPU)
        numbers = _packed([*call, memory.data_ptr(), size, 1], wired, blocks)
        if threads == 1:
            return self.function(numbers, None, 0, 1) != 0

        def part(thread: int, barrier: int, alive: object = (alive, memory, wired)) -> float:
            return self.function(numbers, None, thread, threads)

        team = openmp.team()
        return any(team and team.run(self.address, numbers, [numbers] * threads) or in_parallel(part, threads))


on_cpu = cache(OnCpu)


@cache
def _ptx(numbers: type[Numbers], dtype: torch.dtype, capacity: int) -> str:
    m = Teams(STORED[dtype], numbers.FIELDS)
    Program(numbers(m)).written()
    m.w.lines.append("ret void")
    return m.w.ptx(HEADER + capacity * len(Block._fields), 1)


def _team(rows: int, widest: int, threads: int) -> int:
    """The threads that share a row's sums: more, the fewer rows run at once and the more sums a group has."""
    if widest > 2 * WARP and rows * BLOCK <= threads * min(widest, BLOCK) // (4 * WARP):
        return BLOCK
    return WARP if widest > 2 and rows * WARP <= threads * min(widest, WARP) // 4 else 1


def on_card(
    target: cuda.Cuda, numbers: type[Numbers], dtype: torch.dtype, call: Sequence[int], wired: Wired, blocks: list[int]
) -> bool:
    """Gives whether it was launched. Threads that share a row add in no fixed order."""
    capacity, card = max(_FEW_BLOCKS, 1 << (wired.numbers.blocks - 1).bit_length()), target.card
    if capacity > _MOST_BLOCKS:
        return False
    rows, steps, *_, mask_length = call
    most = card.multiprocessors * USUAL_BLOCKS * BLOCK
    size = sum(memory_bytes(wired.numbers, steps, mask_length, numbers.FIELDS, dtype.itemsize))
    at_once = min(rows, max(_GPU_MEMORY // size, 1))
    team = 1 if target.setting() else _team(at_once, wired.widest, most)
    grid = -(-min(at_once * team, most) // BLOCK)
    memory = torch.empty(size * min(grid * BLOCK // team, rows), dtype=torch.uint8, device=target.device)
    blocks = [*blocks, *[0] * (capacity * len(Block._fields) - len(blocks))]
    packed = _packed([*call, memory.data_ptr(), size, team], wired, blocks)
    try:
        function = card.function(_ptx(numbers, dtype, capacity))
        card.launch(function, (grid, BLOCK, 0), False, cuda.current_stream(target.device), packed, bytes(8))
    except Refused as refusal:
        cuda.warn_of(target.device, refusal)
        return False
    return True
