"""Runs a block for each window of an axis, and again in the backward pass instead of storing it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from logicc.compiler.runtime.blocks import CALLED, Block, Control, Frame, Op
from logicc.compiler.runtime.recomputation import recomputed


class Tiling(Control):
    name = "tiles"

    def __init__(self, start: Op, length: Op, bodies: Sequence[Op], differentiable: bool, calls: bool) -> None:
        self.start, self.length, self.bodies, self.differentiable = start, length, bodies, differentiable
        self.calls = calls  # each tile is known to call a model

    def placed(self, op: Op, live: frozenset[Op]) -> Callable[[Frame], Any]:
        block = Block(self.bodies, live)

        def run(frame: Frame) -> Sequence[Tensor]:
            loop = _Loop(self, block, frame, frame[op.inputs[0].number], frame[op.inputs[1].number])
            if not (self.differentiable and torch.is_grad_enabled()):
                with torch.no_grad():
                    return loop.values(pure=False) or []
            results = None if self.calls else loop.values(pure=True)
            if results is None:
                return loop.checkpointed()
            return _Recomputed.apply(loop, results, *loop.trained.values()) if loop.trained else results

        return run


class _Loop:
    def __init__(self, tiling: Tiling, block: Block, frame: Frame, total: int, step: int) -> None:
        self.tiling, self.block, self.total, self.step = tiling, block, total, step
        self.starts = range(0, total, step)
        self.frame = {number: value for number, value in frame.items() if number != CALLED}
        self.trained = {n: value for n, value in frame.items() if isinstance(value, Tensor) and value.requires_grad}

    def window(self, start: int, replaced: Frame) -> Frame:
        length = min(self.step, self.total - start)
        return {**self.frame, **replaced, self.tiling.start.number: start, self.tiling.length.number: length}

    def values(self, pure: bool) -> list[Tensor] | None:
        """The results, with no graph. If `pure`, None unless they are a function of the frame's tensors alone."""
        detached = {number: tensor.detach() for number, tensor in self.trained.items()}
        results: list[Tensor] = []
        for number, start in enumerate(self.starts):
            parts = self.block.run(frame := self.window(start, detached))
            if pure and (CALLED in frame or any(part.requires_grad for part in parts)):
                return None
            # Small results left between the tiles' large tensors would keep the allocator from reusing those.
            results = results or [part.new_empty((len(self.starts), *part.shape)) for part in parts]
            for result, part in zip(results, parts):
                result[number, : len(part)] = part
        return [r.flatten(0, 1)[: (len(r) - 1) * r.shape[1] + len(last)] for r, last in zip(results, parts)]

    def checkpointed(self) -> list[Tensor]:
        def tile(start: int) -> list[Tensor]:
            return self.block.run(self.window(start, {}))

        results = recomputed(tile, self.starts, self.frame.values())
        return [torch.cat(parts) for parts in zip(*results)]

    def gradients(self, arriving: Sequence[Tensor]) -> list[Tensor | None]:
        again = torch.is_grad_enabled()  # a second derivative is wanted
        totals: list[Tensor | None] = [None] * len(self.trained)
        with torch.enable_grad():
            # Views, so that each gets only the gradient that reaches it directly.
            inputs = {number: tensor.view_as(tensor) for number, tensor in self.trained.items()}
            done = 0
            for start in self.starts:
                part = self.block.run(self.window(start, inputs))[0]  # any others are counts
                flow, done = arriving[0][done : done + len(part)], done + len(part)
                if part.requires_grad:
                    found = torch.autograd.grad(part, [*inputs.values()], flow, create_graph=again, allow_unused=True)
                    totals = [a if b is None else b if a is None else a + b for a, b in zip(totals, found)]
        return totals


class _Recomputed(torch.autograd.Function):
    """One node for the whole loop. A checkpoint for each tile leaves memory growing with their number."""

    @staticmethod
    def forward(context: Any, loop: _Loop, results: list[Tensor], *trained: Tensor) -> tuple[Tensor, ...]:
        context.loop = loop
        context.save_for_backward(*trained)
        context.mark_non_differentiable(*results[1:], *[r for r in results[:1] if not r.is_floating_point()])
        return tuple(results)

    @staticmethod
    def backward(context: Any, *arriving: Tensor) -> tuple[Any, ...]:
        _ = context.saved_tensors  # raises if one was changed in place
        return None, None, *context.loop.gradients(arriving)
