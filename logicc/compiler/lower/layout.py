"""Emits operations on tensors with named axes. All broadcasting is decided here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node
from logicc.compiler.graph.tensors import Axis
from logicc.compiler.runtime import activations, kernels, lookup
from logicc.compiler.runtime.blocks import Op
from logicc.compiler.runtime.signature import Mode

Axes = tuple[Axis, ...]
_PLAIN = (int, bool, str, tuple, type(None))


class Ref(NamedTuple):
    """A value, and the axes of its first dimensions."""

    op: Op
    axes: Axes


def permuted(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    return tensor.permute((*order, *range(len(order), tensor.dim())))


def spread(tensor: Tensor, *sizes: int) -> Tensor:
    return tensor.expand((*sizes, *tensor.shape[len(sizes) :]))


def packed(tensor: Tensor) -> Tensor:
    return tensor.contiguous()


def _commutes_with_moving(op: Op) -> bool:
    if op.function in (lookup.window, lookup.spanning):  # moving a whole input for a part of it may not pay
        return _commutes_with_moving(op.inputs[0])
    return op.function in activations.ENTRYWISE or op.function in activations.ALONG_CLASSES and len(op.inputs) == 1


class Layout:
    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.ops: dict[Any, Op] = {}
        self.transposed: set[Op] = set()

    def value(self, node: Node) -> Ref:
        raise NotImplementedError

    def constant(self, value: Any) -> Op:
        key = (type(value), value) if type(value) in _PLAIN and not isinstance(value, tuple) else id(value)
        if isinstance(value, tuple) and all(type(part) is int for part in value):
            key = (tuple, value)
        if key not in self.ops:
            self.ops[key] = Op(value=value)
        return self.ops[key]

    def emit(self, function: Callable[..., Any] | Any, *inputs: Any, once: bool = False) -> Op:
        ops = [value if isinstance(value, Op) else self.constant(value) for value in inputs]
        key = (function, *ops)
        if key not in self.ops:
            self.ops[key] = Op(function, ops, once=once)
        return self.ops[key]

    def made(self, function: Callable[..., Any], *arguments: Any) -> Op:
        """A tensor that depends on nothing: made now, unless a tracer needs to see it made."""
        arguments = (*arguments, self.mode.device, self.mode.dtype)
        return self.emit(function, *arguments) if self.mode.traced else self.constant(function(*arguments))

    def table(self, values: Sequence[Any]) -> Op:
        key = ("table", kernels.Listed(tuple(values)))
        if key not in self.ops:
            self.ops[key] = self.made(kernels.make_table, key[1])
        return self.ops[key]

    def order_for(self, refs: Sequence[Ref], extra: Iterable[Axis] = ()) -> Axes:
        """The axes of a result: in an operand's own order if that has them all, which saves moving it."""
        axes = {axis for ref in refs for axis in ref.axes}.union(extra)
        latest_first = sorted(refs, key=lambda ref: ref.op.number)  # moving an input is cheaper than moving a gradient
        return next((ref.axes for ref in latest_first if len(ref.axes) == len(axes)), None) or t.in_order(axes)

    def aligned(self, ref: Ref, order: Axes, explicit: bool = False, repack: bool = False) -> Op:
        """The tensor with its axes in `order`. Missing ones have size 1, and unless `explicit` none leads."""
        op, own = ref.op, tuple([axis for axis in order if axis in ref.axes])
        if own != ref.axes:
            op = self.emit(permuted, op, tuple([ref.axes.index(axis) for axis in own]))
            if repack:  # so that the result, and its gradient, are laid out in `order` too
                op = self.emit(packed, op)
        first = 0 if explicit else order.index(own[0]) if own else len(order)
        for position in range(first, len(order)):
            if order[position] not in own:
                op = self.emit(torch.unsqueeze, op, position - first)
        return op

    def repacked(self, ref: Ref, order: Axes) -> Op:
        """The tensor laid out in memory in `order`, which has just its axes."""
        return ref.op if order == ref.axes else self.moved(ref.op, tuple([ref.axes.index(axis) for axis in order]))

    def moved(self, op: Op, dims: tuple[int, ...]) -> Op:
        """Moved before any activation: truth and falsity then share the copy, and a softmax is faster across rows."""
        if not _commutes_with_moving(op):
            self.transposed.add(op)
            return self.emit(packed, self.emit(permuted, op, dims))
        source, *rest = op.inputs
        if op.function in activations.ENTRYWISE:
            return self.emit(op.function, self.moved(source, dims))
        dim = rest[0].value if rest else len(dims) - 1
        return self.emit(op.function, self.moved(source, dims), dims.index(dim), *rest[1:])

    def is_moved(self, op: Op) -> bool:
        """Whether `moved` has made the copy that it would need."""
        return self.is_moved(op.inputs[0]) if _commutes_with_moving(op) else op in self.transposed

    def filled(self, ref: Ref, order: Axes) -> Op:
        """The tensor with every axis of `order` at its full size, as a view."""
        op = self.aligned(ref, order, explicit=True)
        if len(ref.axes) == len(order):
            return op
        return self.emit(spread, op, *[-1 if axis in ref.axes else self.value(axis.size).op for axis in order])

    def elementwise(self, function: Callable[..., Any], refs: Sequence[Ref]) -> Ref:
        if function is torch.neg and refs[0].op.function is torch.neg:
            return Ref(refs[0].op.inputs[0], refs[0].axes)
        order = self.order_for(refs)
        return Ref(self.emit(function, *[self.aligned(ref, order, repack=True) for ref in refs]), order)
