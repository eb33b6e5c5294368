"""The one way into a circuit: plain tensors in, and a logarithm for each row out. It runs as a kernel where one can."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logicc.budgets import limits
from logicc.compiler.render import targets
from logicc.compiler.render.autograd import through_torch
from logicc.compiler.render.cuda.kernel import Cuda
from logicc.compiler.runtime import execution
from logicc.compiler.runtime.execution import is_ordinary, plain, without_autocast
from logicc.compiler.runtime.logarithms import LOG_FLOOR, capped, floored, is_log_zero
from logicc.exact import layers
from logicc.exact.blocks import Leaves
from logicc.exact.circuit import Circuit
from logicc.exact.kernel import launch
from logicc.exact.kernel.arguments import READINGS, Answer
from logicc.exact.kernel.numbers import Greatest, Totals
from logicc.exact.kernel.wiring import wired
from logicc.exact.semirings import BEST, TOTAL, Ranked, Total
from logicc.exact.variables import CODES, IGNORED, certain
from logicc.torch_internals import direct_apply, is_eager

_READINGS = {reading: number for number, reading in enumerate(READINGS)}
_LONGEST = 2**24  # mask, whose positions the kernel holds as floats; and circuit, whose rows it lists in 32 bits


class Run(NamedTuple):
    """A circuit with one call's leaves. `zero` has the device, and the dtype to compute in."""

    circuit: Circuit
    blocks: Sequence[Leaves]
    steps: int
    rows: int
    zero: Tensor
    answer: Answer = Answer.WEIGHT  # a loss is summed over the rows


class Outcome(NamedTuple):
    """What the kernel gives: each row's result, and by block, each row's gradient or the best values."""

    results: Tensor
    outputs: dict[int, Tensor]
    has_nan: bool | None  # None where the host would have to wait to know

    def is_sound(self) -> bool:
        """The kernel shows bad input as NaN. A CUDA graph cannot ask, and keeps that."""
        if self.has_nan is None:
            return execution.is_capturing(self.results) or not math.isnan(self.results.sum().item())
        return not self.has_nan


def by_kernel(run: Run, semiring: Total, chosen: Sequence[int] = ()) -> Outcome | None:
    """The outputs are the values of the `chosen` blocks' variables; or with none, those of the trained blocks."""
    circuit, blocks, steps, rows, zero, answer = run
    if torch.compiler.is_compiling() or not (limits.kernels and is_eager() and (semiring is TOTAL or semiring is BEST)):
        return None
    device, dtype = zero.device, zero.dtype
    if not (rows and (target := targets.target_for(device)) and is_ordinary(zero, device)) or circuit.size >= _LONGEST:
        return None
    is_training = torch.is_grad_enabled() and not chosen
    alive, outputs, listed, are_shared, mask, has_targets = [], {}, list[int](), [], None, False
    for place, block in enumerate(blocks):
        reading, given, variables, values, has_rows, positions, lead, places, hides_nan, aims = block
        wanted = torch.long if reading == CODES else dtype
        tensor = (given if given.dtype is wanted else given.to(wanted)).contiguous()
        positions = 1 if positions is None else positions
        span = positions * variables * (values if reading == "log" or reading == "softmax" else 1)
        if not is_ordinary(tensor, device) or tensor.numel() != (span * rows if has_rows else span):
            return None
        if aims is not None:
            aims, has_targets = aims.contiguous(), True
            if not is_ordinary(aims, device) or aims.numel() != rows * positions * variables:
                return None
        if places is not None:
            mask = places.masks[0]
        gradient = choices = 0
        if place in chosen:
            outputs[place] = tensor.new_empty([*tensor.shape][: -1 if reading == "softmax" else None], dtype=torch.long)
            choices = outputs[place].data_ptr()
        elif is_training and given.requires_grad:
            outputs[place] = torch.empty_like(tensor) if has_rows else tensor.new_empty(rows, span)
            gradient = outputs[place].data_ptr()
        is_shared = place < circuit.fixed_blocks and not (has_rows or choices or aims is not None)
        are_shared.append(is_shared)
        alive.append((tensor, aims))
        listed += (
            _READINGS[reading], circuit.firsts[place], variables, values, is_shared, tensor.data_ptr(), has_rows,
            positions, lead, places is not None, hides_nan, 0 if aims is None else aims.data_ptr(), gradient, choices,
        )  # fmt: skip
    masked = 0, 0, 0
    if mask is not None:
        mask = mask.contiguous()
        if not is_ordinary(mask, device) or (length := mask.shape[-1]) > _LONGEST:
            return None
        masked = mask.data_ptr(), length * (mask.numel() > length), length
    results = zero.new_empty(rows)
    call = rows, steps, results.data_ptr(), bool(outputs), has_targets, answer, *masked
    wiring = circuit.forms.get(circuit, (wired, tuple(are_shared), device), False)
    numbers = Totals if semiring is TOTAL else Greatest
    if isinstance(target, Cuda):
        return Outcome(results, outputs, None) if launch.on_card(target, numbers, dtype, call, wiring, listed) else None
    has_nan = launch.on_cpu(numbers, dtype)(call, wiring, listed, (alive, outputs, mask, results))
    return Outcome(results, outputs, has_nan)


def evaluated(run: Run, semiring: Total) -> Tensor:
    """`Ranked` gives k results for each row."""
    outcome = by_kernel(run, semiring)
    return _in_torch(run, semiring) if outcome is None else in_graph(outcome, run, semiring)


def in_graph(outcome: Outcome, run: Run, semiring: Total) -> Tensor:
    results = outcome.results.sum() if run.answer is Answer.LOSS else outcome.results
    if not outcome.outputs:
        return results
    return _joined((results, outcome.outputs, run, semiring), *[run.blocks[place].tensor for place in outcome.outputs])


def likelihood(
    weights: Mapping[int, Tensor], targets: Mapping[int, Tensor], total: Callable[[dict[int, Tensor]], Tensor]
) -> Tensor:
    """−log P(targets | rules). `total` gives the log weight of what obeys, given log weights in place of some."""
    observed, everything = {}, total({})
    own = torch.zeros_like(everything)
    for key, target in targets.items():
        logs, is_given = weights[key], target != IGNORED
        chosen = torch.where(is_given, logs.gather(-1, target.clamp(min=0)[..., None]).squeeze(-1), 0)
        own = own + (chosen.flatten(1).sum(1) if chosen.dim() > 1 else chosen)
        observed[key] = torch.where(is_given[..., None], certain(target, logs.shape[-1], logs.dtype), logs)
    allowed = total(observed)
    # A target that breaks the rules has the loss of a truth of 0, and still pulls the model towards itself.
    return torch.where(is_log_zero(allowed), -LOG_FLOOR, everything - allowed) - floored(own)


def _in_torch(run: Run, semiring: Total) -> Tensor:
    like = run.zero.expand(run.rows)
    logs = {place: block.spread(run.steps).logs(like.dtype) for place, block in enumerate(run.blocks)}

    def total(changed: dict[int, Tensor]) -> Tensor:
        result = layers.evaluated(run.circuit, list({**logs, **changed}.values()), run.steps, like, semiring)
        return result if isinstance(semiring, Ranked) else result.squeeze(-1)

    aims = {place: own.spread_targets(run.steps) for place, own in enumerate(run.blocks) if own.targets is not None}
    if aims:
        return likelihood(logs, aims, total)
    result = total({}) if run.answer is Answer.WEIGHT else capped(total({}), 0)
    return (0 - floored(result)).sum() if run.answer is Answer.LOSS else result


def _summed(by_row: Tensor, weights: Tensor, shape: torch.Size) -> Tensor:
    total = without_autocast(torch.mv, by_row.t(), weights)
    return total if len(shape) == 1 else total.view(shape)


class _Gradient(torch.autograd.Function):
    """Joins a kernel's results to the graph. Their gradients are known by then, and are only weighted by row."""

    @staticmethod
    def forward(context: Any, call: tuple[Tensor, dict[int, Tensor], Run, Total], *tensors: Tensor) -> Tensor:
        results, context.gradients, context.run, context.semiring = call
        context.save_for_backward(*tensors)
        return results

    @staticmethod
    def backward(context: Any, arriving: Tensor) -> tuple[Tensor | None, ...]:
        run, gradients, arriving = context.run, context.gradients, plain(arriving)
        if torch.is_grad_enabled():

            def again(tensors: Sequence[Tensor]) -> Tensor:
                new = dict(zip(gradients, tensors))
                blocks = [own._replace(tensor=new.get(place, own.tensor)) for place, own in enumerate(run.blocks)]
                return _in_torch(run._replace(blocks=blocks), context.semiring)

            return None, *through_torch(again, context.saved_tensors, (), range(len(gradients)), arriving)
        results: list[Tensor | None] = [None]
        is_by_row = run.answer is not Answer.LOSS
        for place, gradient in gradients.items():
            block = run.blocks[place]
            if not block.has_rows:
                results.append(
                    _summed(gradient, arriving if is_by_row else arriving.expand(run.rows), block.tensor.shape)
                )
            else:
                results.append(gradient * (arriving.view(-1, *[1] * (gradient.dim() - 1)) if is_by_row else arriving))
        return tuple(results)


_joined = direct_apply(_Gradient)
