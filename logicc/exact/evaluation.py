"""The one way into a circuit: plain tensors in, and a logarithm for each row out. It runs as a kernel where one can."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from logicc.exact.kernel.arguments import READINGS, Answer, Block
from logicc.exact.kernel.numbers import Greatest, Totals
from logicc.exact.kernel.wiring import wired
from logicc.exact.semirings import BEST, TOTAL, Ranked, Total
from logicc.exact.variables import CODES, IGNORED, certain
from logicc.torch_internals import direct_apply, is_eager

_READINGS = {reading: number for number, reading in enumerate(READINGS)}
_GRADIENT = Block._fields.index("gradient")
_LONGEST = 2**24  # mask, whose positions the kernel holds as floats; and circuit, whose rows it lists in 32 bits


class Run(NamedTuple):
    """A circuit with one call's leaves. `zero` has the device, and the dtype to compute in."""

    circuit: Circuit
    blocks: Sequence[Leaves]
    steps: int
    rows: int
    zero: Tensor
    answer: Answer = Answer.WEIGHT


class Outcome(NamedTuple):
    """What the kernel gives. `outputs` has, by block, each row's gradient or best values.

    The blocks that have no rows of their own are columns of one tensor, which is then weighted in one step.
    """

    results: Tensor  # by row, or summed as the run's answer asks
    divisor: Tensor | None  # of a mean
    outputs: dict[int, Tensor | slice]
    columns: Tensor | None
    has_nan: bool | None  # None where the host would have to wait to know

    def output(self, place: int) -> Tensor:
        found = self.outputs[place]
        return found if isinstance(found, Tensor) else self.columns[:, found]  # type: ignore[index]

    def is_sound(self) -> bool:
        """The kernel shows bad input as NaN. A CUDA graph cannot ask, and keeps that."""
        if self.has_nan is not None:
            return not self.has_nan
        total = self.results.sum() if self.results.dim() else self.results
        return execution.is_capturing(total) or not math.isnan(total.item())


class _Listing:
    """The blocks as the kernel is told of them, and the tensors that it fills."""

    def __init__(self, run: Run, chosen: Sequence[int]) -> None:
        self.run, self.chosen, self.is_training = run, chosen, torch.is_grad_enabled() and not chosen
        self.numbers: list[int] = []
        self.are_shared: list[bool] = []
        self.outputs: dict[int, Tensor | slice] = {}
        self.alive: list[Tensor | None] = []
        self.mask: Tensor | None = None
        self.has_targets, self.columns = False, 0

    def add(self, place: int, block: Leaves) -> bool:
        """False if the kernel cannot read it."""
        reading, given, variables, values, has_rows, positions, lead, places, hides_nan, table, aims = block
        circuit, _, _, rows, zero, _ = self.run
        dtype, device = torch.long if reading == CODES or table else zero.dtype, zero.device
        tensor = (given if given.dtype is dtype else given.to(dtype)).contiguous()
        positions = 1 if positions is None else positions
        span = 1 if table else positions * variables * (values if reading == "log" or reading == "softmax" else 1)
        if not is_ordinary(tensor, device) or tensor.numel() != (span * rows if has_rows else span):
            return False
        if aims is not None:
            aims, self.has_targets = aims.contiguous(), True
            if not is_ordinary(aims, device) or aims.numel() != rows * positions * variables:
                return False
        if places is not None:
            self.mask = places.masks[0].contiguous()
        gradient = choices = 0
        if place in self.chosen:
            shape = [*tensor.shape][: -1 if reading == "softmax" else None]
            self.outputs[place] = found = tensor.new_empty(shape, dtype=torch.long)
            choices = found.data_ptr()
        elif self.is_training and given.requires_grad and has_rows:
            self.outputs[place] = found = torch.empty_like(tensor)
            gradient = found.data_ptr()
        elif self.is_training and given.requires_grad:
            self.outputs[place], self.columns = slice(self.columns, self.columns + span), self.columns + span
        is_shared = place < circuit.fixed_blocks and not (has_rows or choices or aims is not None)
        self.are_shared.append(is_shared)
        self.alive += tensor, aims
        self.numbers += (
            _READINGS[reading], circuit.firsts[place], variables, values, is_shared, tensor.data_ptr(), has_rows,
            positions, lead, places is not None, hides_nan, table.packed.data_ptr() if table else 0,
            0 if aims is None else aims.data_ptr(), gradient, span, choices,
        )  # fmt: skip
        return True

    def with_columns(self) -> Tensor | None:
        """Once all blocks are added."""
        if not self.columns:
            return None
        columns = self.run.zero.new_empty(self.run.rows, self.columns)
        start, size = columns.data_ptr(), columns.element_size()
        for place, own in self.outputs.items():
            if isinstance(own, slice):
                at = place * len(Block._fields) + _GRADIENT
                self.numbers[at : at + 2] = start + own.start * size, self.columns
        return columns


def by_kernel(run: Run, semiring: Total, chosen: Sequence[int] = ()) -> Outcome | None:
    """The outputs are the values of the `chosen` blocks' variables; or with none, the trained blocks' gradients."""
    circuit, blocks, steps, rows, zero, answer = run
    if torch.compiler.is_compiling() or not (limits.kernels and is_eager() and (semiring is TOTAL or semiring is BEST)):
        return None
    device, dtype, listing = zero.device, zero.dtype, _Listing(run, chosen)
    if not (rows and (target := targets.target_for(device)) and is_ordinary(zero, device)) or circuit.size >= _LONGEST:
        return None
    if not all(map(listing.add, range(len(blocks)), blocks)):
        return None
    mask, masked, columns = listing.mask, (0, 0, 0), listing.with_columns()
    if mask is not None:
        if not is_ordinary(mask, device) or (length := mask.shape[-1]) > _LONGEST:
            return None
        masked = mask.data_ptr(), length * (mask.numel() > length), length
    results = zero.new_empty(2, rows) if listing.has_targets else zero.new_empty(rows)
    call = rows, steps, results.data_ptr(), bool(listing.outputs), listing.has_targets, answer, *masked
    wiring = circuit.forms.get(circuit, (wired, tuple(listing.are_shared), device), False)
    numbers, has_nan, divisor = Totals if semiring is TOTAL else Greatest, None, None
    if not isinstance(target, Cuda):
        has_nan = launch.on_cpu(numbers, dtype)(call, wiring, listing.numbers, (listing, columns, results))
    elif not launch.on_card(target, numbers, dtype, call, wiring, listing.numbers):
        return None
    if answer is Answer.MEAN:
        total, count = results.sum(1).unbind()
        results = total / (divisor := count.clamp(min=1))
    else:
        results = results[0].detach() if listing.has_targets else results
        results = results.sum() if answer is Answer.LOSS else results
    return Outcome(results, divisor, listing.outputs, columns, has_nan)


def evaluated(run: Run, semiring: Total) -> Tensor:
    """`Ranked` gives k results for each row."""
    outcome = by_kernel(run, semiring)
    return _in_torch(run, semiring) if outcome is None else in_graph(outcome, run, semiring)


def in_graph(outcome: Outcome, run: Run, semiring: Total) -> Tensor:
    if not outcome.outputs:
        return outcome.results
    return _joined((outcome, run, semiring), *[run.blocks[place].tensor for place in outcome.outputs])


def reduced(losses: Tensor, targets: Iterable[Tensor], answer: Answer) -> Tensor:
    """The rows' likelihoods as the answer asks."""
    if answer is Answer.MEAN:
        return losses.sum() / torch.stack([(own != IGNORED).sum() for own in targets]).sum().clamp(min=1)
    return losses.sum() if answer is Answer.LOSS else losses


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
        return reduced(likelihood(logs, aims, total), aims.values(), run.answer)
    result = total({}) if run.answer is Answer.WEIGHT else capped(total({}), 0)
    return (0 - floored(result)).sum() if run.answer is Answer.LOSS else result


class _Gradient(torch.autograd.Function):
    """Joins a kernel's results to the graph. Their gradients are known by then, and are only weighted by row."""

    @staticmethod
    def forward(context: Any, call: tuple[Outcome, Run, Total], *tensors: Tensor) -> Tensor:
        (results, *context.found, _), context.run, context.semiring = call
        context.save_for_backward(*tensors)
        return results

    @staticmethod
    def backward(context: Any, arriving: Tensor) -> tuple[Tensor | None, ...]:
        run, (divisor, gradients, columns), arriving = context.run, context.found, plain(arriving)
        if torch.is_grad_enabled():

            def again(tensors: Sequence[Tensor]) -> Tensor:
                new = dict(zip(gradients, tensors))
                blocks = [own._replace(tensor=new.get(place, own.tensor)) for place, own in enumerate(run.blocks)]
                return _in_torch(run._replace(blocks=blocks), context.semiring)

            return None, *through_torch(again, context.saved_tensors, (), range(len(gradients)), arriving)
        results: list[Tensor | None] = [None]
        arriving, is_by_row = arriving if divisor is None else arriving / divisor, arriving.dim() > 0
        if columns is not None:
            columns = without_autocast(torch.mv, columns.t(), arriving.expand(run.rows))
        for place, gradient in gradients.items():
            if isinstance(gradient, slice):
                results.append(columns[gradient].view_as(run.blocks[place].tensor))
            else:
                results.append(gradient * (arriving.view(-1, *[1] * (gradient.dim() - 1)) if is_by_row else arriving))
        return tuple(results)


_joined = direct_apply(_Gradient)
