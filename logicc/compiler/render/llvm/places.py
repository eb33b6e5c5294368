"""The memory that each load and store of a kernel touches: tensors, their gradients, buffers and the result."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from logicc.compiler.graph.nodes import Node
from logicc.compiler.graph.tensors import Const
from logicc.compiler.ir.nodes import AddTo, Arriving, Buffer, Load, Region, Store, Totals
from logicc.compiler.render.llvm import arguments
from logicc.compiler.render.llvm.arguments import Arguments
from logicc.compiler.render.llvm.memory import STORED, Memory
from logicc.compiler.render.llvm.operations import identity
from logicc.compiler.render.llvm.writer import DOUBLE, INT, SHORT, Value
from logicc.compiler.schedule.blocks import Step
from logicc.compiler.schedule.crowding import gatherings
from logicc.compiler.schedule.facts import Facts
from logicc.compiler.schedule.lanes import fields_used, memory_of, slopes_loop
from logicc.compiler.schedule.types import Types, widened
from logicc.torch_internals import empty_on_the_cpu


def gradient_strides(tensor: Tensor) -> tuple[int, ...]:
    """With no gaps, and in the order of the tensor's own strides, so that autograd need not copy it."""
    own, strides, entries = tensor.stride(), [0] * tensor.dim(), 1
    for dim in sorted(range(tensor.dim()), key=lambda dim: (own[dim] or math.inf, -dim)):
        strides[dim], entries = entries, entries * max(tensor.shape[dim], 1)
    return tuple([theirs if size == 1 else mine for mine, theirs, size in zip(strides, own, tensor.shape)])


def gradient_maker(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    if device.type == "cpu":
        return partial(empty_on_the_cpu, tuple(tensor.shape), gradient_strides(tensor), dtype)
    like = torch.empty(0, dtype=dtype, device=device)  # quicker than passing these in each call
    return partial(like.new_empty_strided, tuple(tensor.shape), gradient_strides(tensor))


def _gradient_entries(tensor: Node, facts: Facts) -> int:
    return facts.values[tensor].numel()


class Places(ABC):
    """A target says where the buffers lie."""

    def __init__(self, given: Arguments, region: Region, steps: Sequence[Step], facts: Facts) -> None:
        self.w, self.arguments, self.region, self.facts = given.w, given, region, facts
        self.types = Types(facts, steps)
        self.offset_type = INT if facts.is_huge else SHORT
        self.tensors = {tensor: place for place, tensor in enumerate(facts.forms, arguments.FIRST_TENSOR)}
        trained = [tensor for tensor, form in facts.forms.items() if form.trained]
        self.gradients = {
            tensor: place for place, tensor in enumerate(trained, arguments.FIRST_TENSOR + len(self.tensors))
        }
        self.gatherings = gatherings(steps, facts)
        self.crowded = {own.memory for own in self.gatherings if own.is_crowded(facts)}
        self.gradient_types = {
            node: torch.float64 if node in self.crowded else widened(facts.forms[node].dtype) for node in trained
        }
        self.fields: dict[tuple[Node, int, int | None], Memory] = {}

    @abstractmethod
    def set_aside(
        self, shape: Sequence[Node], dtype: torch.dtype, start: float | None, by_lane: bool, is_outermost: bool
    ) -> Memory:
        """One field of a buffer. One that any thread may add to has a `start` in each entry."""

    def number(self, size: Node) -> Value:
        if isinstance(size, Const):
            return self.w.constant(size.value, INT)
        type = DOUBLE if isinstance(self.facts.number(size), float) else INT
        return self.arguments.number(size, lambda facts: facts.number(size), type)

    def _dense(self, pointer: str, dtype: torch.dtype, shape: Sequence[Node]) -> Memory:
        sizes = [self.number(size) for size in shape]
        strides: list[Value | None] = [None] * len(sizes)
        for dim in reversed(range(len(sizes) - 1)):
            later = strides[dim + 1]
            strides[dim] = sizes[dim + 1] if later is None else self.w.binary("mul", later, sizes[dim + 1])
        return Memory(self.w, pointer, dtype, sizes, strides, self.offset_type)

    def _tensor(self, node: Node, is_slope: bool) -> Memory:
        form, number = self.facts.forms[node], self.arguments.number

        def of(measure: Callable[[Tensor, int], int], dim: int) -> Callable[[Facts], int]:
            return lambda facts: measure(facts.values[node], dim)

        stride = (lambda tensor, dim: gradient_strides(tensor)[dim]) if is_slope else Tensor.stride
        return Memory(
            self.w,
            self.arguments.pointer((self.gradients if is_slope else self.tensors)[node]),
            self.gradient_types[node] if is_slope else form.dtype,
            [number((node, dim), of(Tensor.size, dim)) for dim in range(form.rank)],
            [None if dim == form.unit else number((node, dim, is_slope), of(stride, dim)) for dim in range(form.rank)],
            self.offset_type,
        )

    def of(self, node: Load | Store) -> tuple[Memory, int]:
        """The memory, and how many of the node's last indices address it."""
        memory, count, shape = memory_of(node), len(node.indices), [axis.size for axis in self.region.dims]
        if memory is None or isinstance(memory, Arriving):
            return self._dense(self.arguments.pointer(arguments.RESULT), self.types.of_result(), shape), count
        if isinstance(memory, Buffer):
            return self.fields[memory, node.field, slopes_loop(node)], count
        return self._tensor(memory, isinstance(node, AddTo)), count

    def begin(self, buffer: Buffer, steps: Sequence[Step], by_lane: bool, is_outermost: bool) -> None:
        """Sets aside the fields that `steps` use."""
        for field, loop in fields_used(buffer, steps):
            of_slopes = torch.float64 if buffer in self.crowded else self.facts.real
            dtype = self.types.of_field(buffer, field) if loop is None else of_slopes
            start = None if loop is None else 0.0
            if isinstance(buffer, Totals) and loop is None:
                dtype = torch.float64 if dtype.is_floating_point else torch.int64
                start = identity(buffer.fold, STORED[dtype])
            self.fields[buffer, field, loop] = self.set_aside(buffer.shape, dtype, start, by_lane, is_outermost)

    def gradient_entries(self, tensor: Node) -> Value:
        return self.arguments.number((tensor, "entries"), partial(_gradient_entries, tensor))
