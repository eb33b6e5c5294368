"""Compiles kernels for the host, and runs them."""

from __future__ import annotations

import ctypes
import math
import operator
import threading
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from logicc.compiler.graph.nodes import Node
from logicc.compiler.ir.nodes import Ranking, Region
from logicc.compiler.render.cpu import openmp
from logicc.compiler.render.cpu.emitter import FAILED, CpuEmitter
from logicc.compiler.render.cpu.threads import in_parallel
from logicc.compiler.render.llvm import arguments, machine
from logicc.compiler.render.llvm.kernel import Kernel, Launch, Outcome, Target
from logicc.compiler.render.llvm.writer import Writer
from logicc.compiler.runtime.source import Source
from logicc.compiler.schedule.additions import with_additions_merged, with_single_entries_last
from logicc.compiler.schedule.blocks import Nest, Step
from logicc.compiler.schedule.facts import Facts
from logicc.compiler.schedule.kernel import Job, scheduled
from logicc.compiler.schedule.lanes import choose_lanes
from logicc.compiler.schedule.reuse import with_values_reused
from logicc.torch_internals import empty_on_the_cpu

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
_CPU = torch.device("cpu")
_KEPT_SCRATCH = 2**16  # bytes
_address = Tensor.data_ptr
STEPS_PER_THREAD = 100_000  # of vector operations, under which waking a thread costs more than it saves


class _Scratch(threading.local):
    """Memory for a thread's small kernels, each of which is done with it when it returns."""

    def __init__(self) -> None:
        self.memory = empty_on_the_cpu((_KEPT_SCRATCH,), (1,), torch.uint8)
        self.address = _address(self.memory)


_scratch = _Scratch()


class _Work(NamedTuple):
    sizes: tuple[Node, ...]  # of the loops around some steps
    steps: float


def _work(steps: Sequence[Step], sizes: tuple[Node, ...], share: float, lanes: int) -> list[_Work]:
    found = [_Work(sizes, len(steps) * share)]
    for step in steps:
        if isinstance(step, Nest):
            own = share * lanes ** (step.for_each_lane - step.in_lanes)
            found += _work(step.steps, (*sizes, step.axis.size), own, lanes)
    return found


class CpuKernel(Kernel):
    def __init__(self, region: Region, job: Job, facts: Facts) -> None:
        steps = scheduled(region, job, facts)
        with_additions_merged(steps, facts)
        with_single_entries_last(steps, facts)
        choose_lanes(steps, facts)
        with_values_reused(steps, facts)
        emitter = CpuEmitter(Writer(facts.lanes, machine.has_splat()), region, steps, facts)
        self.code = machine.Code(emitter.text())
        self.address = self.code.address("kernel")
        self.function = _SIGNATURE(self.address)
        super().__init__(region, job, facts, steps, emitter)
        self.contended = [node in emitter.places.contended for node, form in facts.forms.items() if form.trained]
        self.has_buffers, self.work = bool(emitter.places.copies), _work(steps, (), 1, facts.lanes)

    def threads_for(self, facts: Facts, most: int) -> int:
        total = 0.0
        for sizes, steps in self.work if most > 1 else ():
            for size in sizes:
                steps *= facts.number(size)
            total += steps
        return max(1, min(most, int(total / STEPS_PER_THREAD)))


class CpuLaunch(Launch):
    kernel: CpuKernel

    def __init__(self, kernel: CpuKernel, facts: Facts, most_threads: int) -> None:
        self.kernel, self.threads = kernel, kernel.threads_for(facts, most_threads)
        self.numbers, scratch = arguments.packed(kernel.formulas, kernel.formats, facts, self.threads)
        self.shape = tuple([facts.number(axis.size) for axis in kernel.region.dims])
        self.count = kernel.region.count if isinstance(kernel.region, Ranking) else 0
        self.scratch = scratch if self.threads > 1 or kernel.has_buffers else 0
        self.gradients = kernel.gradient_makers(facts, _CPU)
        strides = tuple([math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))])
        self.result = partial(empty_on_the_cpu, self.shape, strides, kernel.dtype)
        self.is_small = self.threads == 1 and self.scratch <= _KEPT_SCRATCH

    def run(
        self, tensors: Sequence[Tensor], arriving: Tensor | None = None, flag: Tensor | None = None
    ) -> Outcome | None:
        kernel, second = self.kernel, None
        if self.count:
            result = torch.full((*self.shape, self.count), -1, device=_CPU)
            second = torch.full(result.shape, -torch.inf, dtype=kernel.real, device=_CPU)
        else:
            result = self.result() if arriving is None else arriving.to(kernel.real).contiguous()
        scratch = None if self.is_small else empty_on_the_cpu((self.scratch,), (1,), torch.uint8)
        first = (
            _scratch.address if scratch is None else _address(scratch),
            _address(result),
            0 if second is None else _address(second),
        )
        gradients = [*map(operator.call, self.gradients)]
        if self.threads == 1:
            pointers = kernel.pack(*first, 0, *map(_address, tensors), *map(_address, gradients))
            factor = kernel.function(self.numbers, pointers, 0, 1)
            return None if factor == FAILED else Outcome(result, gradients, factor)
        return self.in_threads(tensors, gradients, first, (result, second, scratch))

    def write(self, source: Source, tensors: Sequence[str], flag: str) -> str:
        if self.count or not self.is_small:
            return super().write(source, tensors, flag)
        result, gradients = source.call(self.result), [source.call(make) for make in self.gradients]
        first, *others = [f"{tensor}.data_ptr()" for tensor in (result, *tensors, *gradients)]
        pointers = source.call(self.kernel.pack, [f"{source.name(_scratch)}.address", first, "0", "0", *others])
        factor = source.call(self.kernel.function, [source.name(self.numbers), pointers, "0", "1"])
        outcome = f"{source.name(Outcome)}({result}, [{', '.join(gradients)}], {factor})"
        source.line(f"{factor} = None if {factor} == {source.name(FAILED)} else {outcome}")
        source.line(f"del {', '.join([result, *gradients])}")
        return factor

    def in_threads(
        self,
        tensors: Sequence[Tensor],
        gradients: list[Tensor],
        first: Sequence[int],
        held: tuple[Tensor, object, object],
    ) -> Outcome | None:
        """`first` are the addresses of what is `held`, which starts with the result."""
        kernel = self.kernel
        copies = [gradients] + [
            [
                make() if is_contended else own
                for own, make, is_contended in zip(gradients, self.gradients, kernel.contended)
            ]
            for _ in range(1, self.threads)
        ]

        def pointers_of(thread: int, barrier: int, alive: object = held) -> bytes:
            return kernel.pack(*first, barrier, *map(_address, (*tensors, *copies[thread])))

        team, count = openmp.team(), self.threads
        factors = team and team.run(kernel.address, self.numbers, [pointers_of(i, team.barrier) for i in range(count)])
        if not factors:
            factors = in_parallel(
                lambda i, barrier: kernel.function(self.numbers, pointers_of(i, barrier), i, count), count
            )
        for others in copies[1:]:
            for own, other in zip(gradients, others):
                if other is not own:
                    own += other
        return None if FAILED in factors else Outcome(held[0], gradients, factors[0])

    def scale(self, gradients: Sequence[Tensor], factor: float, arriving: Tensor) -> None:
        whole = factor * arriving.item()
        if whole != 1:
            for gradient in gradients:
                gradient.mul_(arriving if factor == 1 else whole)  # torch would first make a tensor of a number


class Cpu(Target):
    def lanes(self, real: torch.dtype) -> int:
        return machine.lanes_for(real)

    def setting(self) -> int:
        return torch.get_num_threads()

    def compiled(self, region: Region, job: Job, facts: Facts) -> Kernel:
        return CpuKernel(region, job, facts)

    def launch(self, kernel: CpuKernel, facts: Facts) -> Launch:
        return CpuLaunch(kernel, facts, facts.setting)
