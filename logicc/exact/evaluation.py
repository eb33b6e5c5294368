"""The one way into a circuit: plain tensors in, and a logarithm for each row out. It runs as a kernel where one can."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logicc.budgets import limits
from logicc.compiler.graph.nodes import building
from logicc.compiler.render.autograd import through_torch
from logicc.compiler.render.llvm.kernel import Target
from logicc.compiler.render.regions import Runner
from logicc.compiler.render.targets import target_for
from logicc.compiler.runtime.execution import is_ordinary, plain
from logicc.compiler.runtime.signature import Mode
from logicc.exact import layers, recurrence
from logicc.exact.circuit import Circuit, Leaves
from logicc.exact.recurrence import FIRST_BLOCK, ROWS, SHORT_SUM, Block, Shape
from logicc.exact.semirings import BEST, TOTAL, Ranked, Total
from logicc.torch_internals import direct_apply, is_eager, untraced

_MOST_BLOCKS = 5
_NUMBERS = {TOTAL: recurrence.Totals, BEST: recurrence.Greatest}


class Outcome(NamedTuple):
    """What a kernel gives: each row's result, and its gradient by the leaves of the `trained` blocks, flat."""

    results: Tensor
    blocks: Sequence[Leaves]
    trained: list[int]
    gradients: list[Tensor]


@lru_cache(256)
def _runner(
    semiring: Total, shape: Shape, target: Target, device: torch.device, dtype: torch.dtype
) -> tuple[Runner, list[int]]:
    """With the slot of each of its inputs."""
    with untraced(), building({}):
        runner = Runner(recurrence.region(_NUMBERS[semiring], shape), Mode(device, dtype, False), None, False)  # type: ignore[arg-type]
    return runner, [node.fields[0] for node in runner.inputs]


def _few(blocks: Sequence[Leaves], like: Tensor) -> Sequence[Leaves]:
    """Each block has code of its own, so many are joined: neighbours of one kind, or else all, as log weights."""
    if len(blocks) <= _MOST_BLOCKS:
        return blocks
    kinds = groupby(blocks, lambda own: (own.reading, own.values, len(own.tensor), own.tensor.dtype))
    runs = [(reading, values, [own.tensor.flatten(1) for own in run]) for (reading, values, *_), run in kinds]
    if len(runs) <= _MOST_BLOCKS:
        joined = [Leaves(reading, torch.cat(parts, 1), values) for reading, values, parts in runs]
        return [
            own._replace(tensor=own.tensor.unflatten(1, (-1, own.values))) if own.reading == "softmax" else own
            for own in joined
        ]
    logs = [layers.as_logs(own, like.dtype).flatten(1).expand(len(like), -1) for own in blocks]
    return [Leaves("log", torch.cat(logs, 1), 1)]


def by_kernel(circuit: Circuit, blocks: Sequence[Leaves], steps: int, like: Tensor, semiring: Total) -> Outcome | None:
    if torch.compiler.is_compiling() or not (limits.kernels and is_eager() and semiring in _NUMBERS):
        return None
    device, rows, is_training = like.device, like.shape[0], torch.is_grad_enabled()
    if not (rows and (target := target_for(device)) and is_ordinary(like, device)):
        return None
    blocks, wiring = _few(blocks, like), circuit.forms.get(circuit, (recurrence.wiring, device), False)
    runs = torch.add(wiring.runs, wiring.growth, alpha=steps) if circuit.states else wiring.runs
    values: list[Any] = [torch.ones(rows, dtype=like.dtype, device=device, requires_grad=True), runs, wiring.spans]
    values += wiring.widest, len(circuit.fixed), len(circuit.step), steps
    kinds = []
    for reading, tensor, count in blocks:
        is_trained = is_training and tensor.requires_grad
        flat = plain(tensor).detach().flatten(1)
        if flat.shape[0] != rows:
            flat = flat.expand(rows, -1) if is_trained else flat[0]
        kinds.append(Block(reading, flat.dim() == 2))
        values += flat.requires_grad_() if is_trained else flat, count
    shape = Shape(tuple(kinds), circuit.states > 0, wiring.widest > SHORT_SUM)
    runner, slots = _runner(semiring, shape, target, device, like.dtype)
    with torch.enable_grad():
        found = runner.launched([values[slot] for slot in slots])
    if found is None:
        return None
    gradients = {slots[place]: gradient for place, gradient in zip(found[0].trained, found[1].gradients)}
    results = gradients.pop(ROWS)
    return Outcome(results, blocks, [(slot - FIRST_BLOCK) // 2 for slot in gradients], list(gradients.values()))


def evaluated(circuit: Circuit, blocks: Sequence[Leaves], steps: int, like: Tensor, semiring: Total) -> Tensor:
    """`like` has an entry for each row, of the dtype to compute in. `Ranked` gives k results for each."""
    outcome = by_kernel(circuit, blocks, steps, like, semiring)
    if outcome is None:
        result = layers.evaluated(circuit, blocks, steps, like, semiring)
        return result if isinstance(semiring, Ranked) else result.squeeze(-1)
    if not outcome.trained:
        return outcome.results
    kinds = [own._replace(tensor=like) for own in outcome.blocks]

    def in_torch(tensors: Sequence[Tensor]) -> Tensor:
        """From the kernel's blocks, which may be several of the circuit's in one."""
        logs = [layers.as_logs(kind._replace(tensor=tensor), like.dtype) for kind, tensor in zip(kinds, tensors)]
        shapes = [(steps, size, 1) if i >= circuit.fixed_blocks else (size, 1) for i, size in enumerate(circuit.blocks)]
        joined = torch.cat([own.flatten(1).expand(len(like), -1) for own in logs], 1)
        parts = zip(joined.split([math.prod(shape) for shape in shapes], 1), shapes)
        own = [Leaves("log", part.unflatten(1, shape), 1) for part, shape in parts]
        return layers.evaluated(circuit, own, steps, like, semiring).squeeze(-1)

    return _joined((outcome, in_torch), *[own.tensor for own in outcome.blocks])


class _Gradient(torch.autograd.Function):
    """Joins a kernel's results to the graph. Their gradients are known by then, and are only weighted by row."""

    @staticmethod
    def forward(context: Any, call: Any, *tensors: Tensor) -> Tensor:
        outcome, context.in_torch = call
        context.trained, context.gradients = outcome.trained, outcome.gradients
        context.save_for_backward(*tensors)
        return outcome.results

    @staticmethod
    def backward(context: Any, arriving: Tensor) -> tuple[Tensor | None, ...]:
        tensors, results = context.saved_tensors, list[Any]([None]) * len(context.needs_input_grad)
        if torch.is_grad_enabled():
            gradients = through_torch(context.in_torch, tensors, (), context.trained, arriving)
        else:
            weighted = zip(
                [own * arriving[:, None] for own in context.gradients], map(tensors.__getitem__, context.trained)
            )
            gradients = [
                (own if len(own) == len(tensor) else own.sum(0)).reshape(tensor.shape) for own, tensor in weighted
            ]
        for place, gradient in zip(context.trained, gradients):
            results[place + 1] = gradient
        return tuple(results)


_joined = direct_apply(_Gradient)
