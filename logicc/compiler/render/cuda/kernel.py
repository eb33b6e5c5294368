"""Compiles kernels for one card, and launches them on torch's current stream."""

from __future__ import annotations

import math
import struct
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from logicc.compiler.graph.nodes import Node
from logicc.compiler.ir.nodes import Filled, Ranking, Region, nodes_under
from logicc.compiler.render.cuda.driver import Card, Refused
from logicc.compiler.render.cuda.emitter import CudaEmitter
from logicc.compiler.render.cuda.places import SLOT_BYTES
from logicc.compiler.render.cuda.scaling import scaling_ptx
from logicc.compiler.render.cuda.teams import CONTROL_BYTES, FAILED
from logicc.compiler.render.llvm import arguments
from logicc.compiler.render.llvm.kernel import Kernel, Launch, Outcome, Target
from logicc.compiler.runtime import execution
from logicc.compiler.schedule.additions import with_single_entries_last
from logicc.compiler.schedule.blocks import Nest, Step
from logicc.compiler.schedule.facts import Facts
from logicc.compiler.schedule.kernel import Job
from logicc.compiler.schedule.rounds import in_rounds
from logicc.compiler.schedule.teams import BLOCK, GRID, HOST_TIME, SHARED_BYTES, USUAL_BLOCKS, Planner, scratch_budget
from logicc.compiler.semantics.chunks import in_chunks
from logicc.torch_internals import current_stream

_WORTH_COMPILING = 1.5  # times the best schedule's cost, from which other sizes get a kernel of their own
_WORSE_THAN_TORCH = 50  # the same, from which keeping the order of additions is left to torch
_ENTRIES_PER_THREAD = 8  # of a gradient, to clear or scale
_SMALL_SCRATCH = 2**14  # bytes, up to which it follows the control bytes, and is kept with them until the backward pass
_USUAL_COUNTERS = 2**12
_OF_EACH_THREAD = 2  # CU_STREAM_PER_THREAD: one handle for many streams


def warn_of(device: torch.device, refusal: Refused) -> None:
    warnings.warn(f"logicc runs slower on {device}, through plain torch operations, since {refusal}.", stacklevel=2)


def _reads_no_input(test: Node) -> bool:
    """As with the indices of a listed domain. A table may read its own rows, of which `fixed` knows nothing."""
    return test.fixed and not any(isinstance(node, Filled) for node in nodes_under([test]))


class CudaKernel(Kernel):
    def __init__(self, target: Cuda, region: Region, job: Job, facts: Facts) -> None:
        region = in_rounds(region, facts) if isinstance(region, Ranking) else region
        region = in_chunks(region, facts)
        self.target, self.is_deterministic = target, bool(facts.setting)
        self.steps, self.sizes = Planner(facts, target.card.multiprocessors, self.is_deterministic).best_for(
            region, job
        )
        with_single_entries_last(self.steps, facts)
        emitter = CudaEmitter(region, self.steps, facts, self.sizes, self.is_deterministic, job is not Job.GRADIENT)
        super().__init__(region, job, facts, self.steps, emitter)
        places, self.counters = emitter.places, len(emitter.teams.counters)
        self.threads, self.shared_bytes, self.scratch_bytes = (
            places.threads,
            places.most_shared_bytes,
            places.scratch_bytes,
        )
        self.writer = emitter.w if emitter.w.is_complete else None  # until its text is loaded
        self.function = self.scaling = 0
        self.tests, self.pointers = emitter.tests, emitter.pointers
        self.pack = struct.Struct(f"{self.pointers}Q").pack
        # A grid that leaves the card half empty loses nothing by more registers.
        is_small = max([0, *self.wanted_threads(self.steps, facts)]) <= target.card.multiprocessors * BLOCK * 2
        self.blocks_each = 2 if is_small else USUAL_BLOCKS
        self.verdicts: dict[tuple[int, ...], tuple[bool, bool]] = {}

    def verdict(self, facts: Facts) -> tuple[bool, bool]:
        """Whether this schedule is near the best for these sizes, and whether torch would be faster all the same."""

        def cost(is_deterministic: bool, is_own: bool) -> float:
            planner = Planner(facts, self.target.card.multiprocessors, is_deterministic, self.sizes if is_own else None)
            return max(planner.planned(self.steps).cost, HOST_TIME)

        magnitudes = tuple([facts.length(nest.axis).bit_length() for nest in self.sizes])
        if magnitudes not in self.verdicts:
            own = cost(self.is_deterministic, True)
            suits = (
                not self.verdicts or own == HOST_TIME or own <= _WORTH_COMPILING * cost(self.is_deterministic, False)
            )
            self.verdicts[magnitudes] = suits, self.is_deterministic and own > _WORSE_THAN_TORCH * cost(False, False)
        return self.verdicts[magnitudes]

    def load(self) -> None:
        """Leaves `function` at 0 if the card cannot run it."""
        writer, self.writer, card = self.writer, None, self.target.card
        if writer is not None:
            if self.job is Job.BOTH and self.dtype.is_floating_point:
                self.scaling = card.function(scaling_ptx(self.dtype, *self.gradient_types.values()))
            self.function = card.function(writer.ptx(len(self.formats) + 1, self.pointers, self.blocks_each))

    def wanted_threads(self, steps: Sequence[Step], facts: Facts) -> Iterator[int]:
        for nest in [step for step in steps if isinstance(step, Nest)]:
            if self.sizes[nest] == GRID:
                yield from self.wanted_threads(nest.steps, facts)
            else:
                yield self.sizes[nest] * (1 if nest.order else facts.number(nest.axis.size))


class CudaLaunch(Launch):
    kernel: CudaKernel

    def __init__(self, kernel: CudaKernel, facts: Facts, is_for_torch: bool) -> None:
        self.kernel, self.card, self.device = kernel, kernel.target.card, kernel.target.device
        self.function = 0  # leaves the calls to torch
        if not is_for_torch:
            try:
                kernel.load()
                if kernel.function:
                    self.prepare(facts)
            except Refused as refusal:
                warn_of(self.device, refusal)

    def prepare(self, facts: Facts) -> None:
        kernel, shared_bytes = self.kernel, facts.number(self.kernel.shared_bytes)
        entries = [facts.values[node].numel() for node in kernel.gradient_types]
        self.gradient_makers = kernel.gradient_makers(facts, self.device)
        for_gradients = math.ceil(max([1, *entries]) / _ENTRIES_PER_THREAD / BLOCK)
        wanted = max(for_gradients, math.ceil(max([0, *kernel.wanted_threads(kernel.steps, facts)]) / BLOCK))
        most = self.card.most_blocks(kernel.function, BLOCK, shared_bytes)
        team = max([BLOCK, *[size for size in kernel.sizes.values() if size != GRID]]) // BLOCK  # in blocks

        def with_teams(count: int) -> Facts:
            return replace(facts, values={**facts.values, kernel.threads: count * team * BLOCK})

        teams = min(math.ceil(wanted / team), most // team)
        budget = scratch_budget(facts) + with_teams(1).number(kernel.scratch_bytes)
        while with_teams(teams).number(kernel.scratch_bytes) > budget:
            teams = teams * 3 // 4
        facts, blocks = with_teams(teams), teams * team
        self.numbers = arguments.packed(kernel.formulas, kernel.formats, facts, 1)[0]
        self.shape = tuple([facts.number(axis.size) for axis in kernel.region.dims])
        self.grid, self.scratch = (blocks, BLOCK, shared_bytes), facts.number(kernel.scratch_bytes)
        self.control_bytes = CONTROL_BYTES + self.scratch * (self.scratch <= _SMALL_SCRATCH)
        self.waits = blocks > 1 and kernel.counters > 0
        self.may_fail, self.is_checked_once = bool(kernel.tests), all(map(_reads_no_input, kernel.tests))
        self.counters = max(_USUAL_COUNTERS, 1 << (kernel.counters * blocks).bit_length())
        self.entries = struct.pack(f"{len(entries)}q", *entries)
        self.scaling_grid = min(for_gradients, 8 * self.card.multiprocessors), BLOCK, 0
        self.function = kernel.function

    def run(
        self, tensors: Sequence[Tensor], arriving: Tensor | None = None, flag: Tensor | None = None
    ) -> Outcome | None:
        """Torch gives memory that is freed here only to later work on the same stream, so it need not be held."""
        kernel, device, card = self.kernel, self.device, self.card
        if not self.function:
            return None
        if arriving is None:
            result = torch.empty(self.shape, dtype=kernel.dtype, device=device)
        else:
            result = arriving.to(kernel.real).contiguous()
        control = torch.empty(self.control_bytes, dtype=torch.bool, device=device)
        large = torch.empty(self.scratch, dtype=torch.uint8, device=device) if self.scratch > _SMALL_SCRATCH else None
        gradients = [make() for make in self.gradient_makers]
        start, stream = control.data_ptr(), current_stream(device)
        try:
            counters = kernel.target.counters(stream, control, self.counters) if self.waits else 0
            scratch = start + CONTROL_BYTES if large is None else large.data_ptr()
            earlier = (
                0 if flag is None or self.is_checked_once and not execution.is_capturing(flag) else flag.data_ptr()
            )
            given = map(Tensor.data_ptr, (*tensors, *gradients))
            pointers = kernel.pack(scratch, result.data_ptr(), counters, start, *given, earlier)
            card.launch(self.function, self.grid, self.waits, stream, self.numbers, pointers)
        except Refused as refusal:
            self.function = 0
            warn_of(device, refusal)
            return None
        if self.may_fail and self.is_checked_once and not execution.is_capturing(control):
            if control[FAILED]:
                return None
            self.may_fail = False
        return Outcome(result, gradients, control, control[FAILED] if self.may_fail else None)

    def scale(self, gradients: Sequence[Tensor], factor: Tensor, arriving: Tensor) -> None:
        pointers = struct.pack(f"{2 + len(gradients)}Q", *map(Tensor.data_ptr, (factor, arriving, *gradients)))
        stream = current_stream(self.device)
        self.card.launch(self.kernel.scaling, self.scaling_grid, False, stream, self.entries, pointers)


class Cuda(Target):
    def __init__(self, device: torch.device, card: Card) -> None:
        self.device, self.card = device, card

    def counters(self, stream: int, like: Tensor, words: int = _USUAL_COUNTERS) -> int:
        """Where blocks wait for each other. The launch must come before any other tensor is made."""
        if stream != _OF_EACH_THREAD and not execution.is_capturing(like):
            return self.card.zeros(words, stream)
        start = torch.empty(
            words, dtype=torch.int32, device=self.device
        ).data_ptr()  # a graph is replayed on any stream
        self.card.clear(start, words, stream)
        return start

    def lanes(self, real: torch.dtype) -> int:
        return 1

    def setting(self) -> int:
        return torch.are_deterministic_algorithms_enabled()

    def compiled(self, region: Region, job: Job, facts: Facts) -> Kernel:
        return CudaKernel(self, region, job, facts)

    def launch(self, kernel: CudaKernel, facts: Facts) -> Launch | None:
        if kernel.is_deterministic != facts.setting or facts.number(kernel.shared_bytes) > SLOT_BYTES + SHARED_BYTES:
            return None
        suits, is_for_torch = kernel.verdict(facts)
        return CudaLaunch(kernel, facts, is_for_torch) if suits else None
