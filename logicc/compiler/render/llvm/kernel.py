"""What a target provides: compiled kernels, and their launches, of which there is one for each set of shapes."""

from __future__ import annotations

import math
import operator
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node
from logicc.compiler.graph.tensors import Axis, Const, const
from logicc.compiler.ir.nodes import AddTo, Buffer, Load, Ranking, Region
from logicc.compiler.render.llvm import arguments
from logicc.compiler.render.llvm.arguments import Allocation
from logicc.compiler.render.llvm.emitter import Emitter
from logicc.compiler.render.llvm.places import gradient_maker
from logicc.compiler.runtime.source import Source, as_tuple
from logicc.compiler.schedule.blocks import Step, nodes_in
from logicc.compiler.schedule.facts import Facts
from logicc.compiler.schedule.kernel import Job
from logicc.compiler.schedule.lanes import memory_of

_SHORT_OFFSETS = 2**31


class _Span(NamedTuple):
    """The positions that an index takes along one dimension. The kernel relies on their being inside."""

    memory: Node
    dim: int
    start: Node
    length: Node


def _spans(steps: Sequence[Step], facts: Facts) -> list[_Span]:
    spans: dict[_Span, None] = {}
    for node in nodes_in(steps):
        memory = memory_of(node) if isinstance(node, Load | AddTo) else None
        if (
            isinstance(node, Load | AddTo)
            and memory is not None
            and (isinstance(memory, Buffer) or memory in facts.forms)
        ):
            for dim, index in enumerate(node.indices):
                if isinstance(index, Const):
                    spans[_Span(memory, dim, index, const(1))] = None
                elif isinstance(index, Axis | t.Offset):
                    axis, start = (index, const(0)) if isinstance(index, Axis) else (index.base, index.start)
                    spans[_Span(memory, dim, start, axis.size)] = None
    return list(spans)


class Kernel:
    """Holds no tensor."""

    def __init__(self, region: Region, job: Job, facts: Facts, steps: Sequence[Step], emitter: Emitter) -> None:
        self.region, self.job, self.forms, self.real = region, job, facts.forms, facts.real
        self.settled, self.is_huge = facts.settled, facts.is_huge
        self.formulas, self.formats = emitter.arguments.formulas, emitter.arguments.formats
        self.dtype = torch.int64 if isinstance(region, Ranking) else emitter.types.of_result()
        self.trained = [place for place, form in enumerate(facts.forms.values()) if form.trained]
        self.pack = struct.Struct(f"{arguments.FIRST_TENSOR + len(facts.forms) + len(self.trained)}Q").pack
        self.spans, self.gradient_types = _spans(steps, facts), emitter.places.gradient_types
        narrow = [own for own in emitter.places.gatherings if own.memory not in emitter.places.crowded]
        self.narrow_gatherings = narrow if facts.real is torch.float32 else []

    def serves(self, facts: Facts) -> bool:
        """Whether a call has the forms that this kernel was made for."""
        if (facts.real, facts.settled) != (self.real, self.settled):
            return False
        largest = max(
            [arguments.entries(part, facts) for part in self.formulas if isinstance(part, Allocation)], default=0
        )
        largest = max(largest * facts.lanes, math.prod([facts.number(axis.size) for axis in self.region.dims]))
        for node, form in facts.forms.items():
            own, tensor = self.forms[node], facts.values[node]
            if form != own and (form._replace(unit=own.unit) != own or own.unit is None or tensor.shape[own.unit] > 1):
                return False
            largest = max(largest, tensor.numel(), sum(map(operator.mul, tensor.shape, tensor.stride())))
        is_precise = not any(own.is_crowded(facts) for own in self.narrow_gatherings)
        return is_precise and (self.is_huge or largest < _SHORT_OFFSETS)

    def gradient_makers(self, facts: Facts, device: torch.device) -> list[Callable[[], Tensor]]:
        """Autograd converts each gradient to its tensor's type."""
        return [gradient_maker(facts.values[node], dtype, device) for node, dtype in self.gradient_types.items()]

    def fits(self, facts: Facts) -> bool:
        """Whether every index that the kernel does not check itself is inside its tensor."""
        for memory, dim, start, length in self.spans:
            size = facts.number(memory.shape[dim]) if isinstance(memory, Buffer) else facts.values[memory].shape[dim]
            first, count = facts.number(start), facts.number(length)
            if count > 0 and not 0 <= first <= size - count:
                return False
        return True


@dataclass(slots=True)
class Outcome:
    result: Tensor
    gradients: list[Tensor]
    factor: float | Tensor  # of the gradients, in a form that the target's `scale` takes
    has_failed: Tensor | None = None  # whether a check failed, if the host would have to wait to know


class Launch(ABC):
    kernel: Kernel

    @abstractmethod
    def run(
        self, tensors: Sequence[Tensor], arriving: Tensor | None = None, flag: Tensor | None = None
    ) -> Outcome | None:
        """None leaves the call to torch, which also finds the case that fails a check, and words the error.

        `flag` is an earlier outcome's `has_failed`, which this one's takes over.
        """

    def write(self, source: Source, tensors: Sequence[str], flag: str) -> str:
        """Writes out a forward `run`, and gives the variable of its outcome."""
        return source.call(self.run, [as_tuple(tensors), "None", flag])

    @abstractmethod
    def scale(self, gradients: Sequence[Tensor], factor: Any, arriving: Tensor) -> None:
        """Makes a scalar's gradients whole, in place."""


class Target(ABC):
    """A device that has kernels."""

    @abstractmethod
    def lanes(self, real: torch.dtype) -> int:
        """In one vector."""

    @abstractmethod
    def setting(self) -> int:
        """The one setting of torch that a launch depends on."""

    @abstractmethod
    def compiled(self, region: Region, job: Job, facts: Facts) -> Kernel:
        """A kernel that suits the sizes of these facts."""

    @abstractmethod
    def launch(self, kernel: Any, facts: Facts) -> Launch | None:
        """None if the kernel, which this target compiled, does not suit these sizes."""
