"""The nearest point as a differentiable function: which method runs where, second tries, and the gradient."""

from __future__ import annotations

import inspect
import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from logicc.budgets import limits
from logicc.compiler.runtime.execution import is_traced
from logicc.projection.solver.arrays import Array, Machine
from logicc.projection.solver.batched import Batched
from logicc.projection.solver.dense import dense
from logicc.projection.solver.kernel import kernel
from logicc.projection.solver.pattern import MethodName, Pattern
from logicc.projection.solver.search import (
    REFUTED,
    SOLVED,
    UNSETTLED,
    Answer,
    Problem,
    Tolerances,
    correct_sums,
    solved,
)

_EPS = torch.finfo(torch.float64).eps
_WORTH_A_DEVICE = 2**14  # problems; fewer cost less on the CPU than the thousand launches of the method in torch
_CELLS_AT_ONCE = 2**24
_LOOSENING, _MOST_MISSED = 0.35, 0.9  # as shares of the slack, on further tries
_GENEROUS, _TRIES = 4, 3
_CLOSE = 1e-10  # as a share of the largest value


class Task(NamedTuple):
    pattern: Pattern
    slack: float  # the least that its variables' types allow
    is_gradient: bool = False  # so all its constraints are equalities, and none needs to hold exactly

    def tolerances(self) -> Tolerances[float]:
        steps = 100.0 + 20 * self.pattern.sizes["constraints"]
        if self.is_gradient:
            return Tolerances(1e-12, 1e-10, 1e-14, steps, False, 0)
        aim, coarsening = min(self.slack / 4, 1e-13), 2.0**17 if self.slack > 1e-10 else 0
        needs_exact_sums = self.pattern.longest * _EPS > 4 * aim
        return Tolerances(aim, max(self.slack / 16, 4 * _EPS), 0, steps, needs_exact_sums, coarsening)


def _rows(problem: Problem[Tensor], numbers: Tensor) -> Problem[Tensor]:
    return Problem(problem.point[numbers], *[t if len(t) == 1 else t[numbers % len(t)] for t in problem[1:]])


def _in_torch(task: Task, problem: Problem[Tensor]) -> Answer[Tensor]:
    device, sizes, answers = problem.point.device, task.pattern.sizes, []
    tolerances = Tolerances(*torch.tensor(task.tolerances(), dtype=torch.float64, device=device).view(-1, 1, 1))
    step = max(1, _CELLS_AT_ONCE // max(sizes["cells"], sizes["entries"]))
    for numbers in torch.arange(len(problem.point), device=device).split(step):
        machine = cast(Machine, Batched(task.pattern, len(numbers), device))
        part = cast(Problem[Array], _rows(problem, numbers))
        answers.append(solved(machine, dense, part, cast(Tolerances[Array], tolerances)))
    return Answer(*[torch.cat(parts) for parts in zip(*answers)])


def _attempt(task: Task, method: MethodName, problem: Problem[Tensor]) -> Answer[Tensor]:
    """A sparse factorisation is a long chain of small steps, so that method always runs as a kernel on the CPU."""
    point = problem.point
    if method == "dense" and (not limits.kernels or not point.is_cpu and len(point) >= _WORTH_A_DEVICE):
        return _in_torch(task, problem)
    if point.is_cpu:
        return kernel(method)(task.pattern, problem, task.tolerances())
    answer = kernel(method)(task.pattern, Problem(*[t.cpu() for t in problem]), task.tolerances())
    return Answer(*[t.to(point.device) for t in answer])


def _sums(pattern: Pattern, coefficients: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """Each constraint's value, and the summed sizes of its addends."""
    machine = Batched(pattern, len(point), point.device)
    addends = (coefficients * machine.spread(point, "variables")).nan_to_num(0, 0, 0)
    values, sizes = machine.sums(addends)
    correct_sums(cast(Machine, machine), *cast(list[Array], [addends, values, sizes]))
    return values, sizes


def _loosened(task: Task, method: MethodName, problem: Problem[Tensor], loosening: Tensor) -> Answer[Tensor]:
    loose = problem._replace(lower=problem.lower - loosening, upper=problem.upper + loosening, slack=problem.slack * 0)
    return _attempt(task, method, loose)


def _misses(task: Task, problem: Problem[Tensor], point: Tensor) -> Tensor:
    """The constraints that a point misses by more than their slack. Those without any are never loosened."""
    values, sizes = _sums(task.pattern, problem.coefficients, point)
    miss = torch.maximum(problem.lower - values, values - problem.upper)
    return (miss > _MOST_MISSED * problem.slack * sizes) & (problem.slack > 0)


def _solved(task: Task, problem: Problem[Tensor]) -> Answer[Tensor]:
    methods = task.pattern.methods(task.is_gradient)
    if not limits.kernels and "dense" in methods:
        methods = sorted(methods)
    answer = _attempt(task, methods[0], problem)
    if answer.status.any():
        _try_again(task, methods, problem, answer)
    return answer


def _loosening(task: Task, problem: Problem[Tensor], point: Tensor) -> Tensor:
    """How far rounding at this point may move each constraint."""
    _, sizes = _sums(task.pattern, problem.coefficients, point)
    return sizes * problem.slack * _LOOSENING


def _largest(points: Tensor) -> Tensor:
    return points.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)


def _try_again(task: Task, methods: list[MethodName], problem: Problem[Tensor], answer: Answer[Tensor]) -> None:
    """Numbers that were rounded can contradict each other by a hair, as totals that should agree do.

    So the problems that failed are loosened within their slack. That is a share of the sizes at the solution, which a
    generous try finds first. What even that refutes has no solution.
    """
    numbers = answer.status[:, 0].nonzero()[:, 0]
    own = _rows(problem, numbers)
    largest = _largest(torch.cat([answer.point[numbers], own.point], 1)).expand_as(own.point)
    estimate = _loosened(task, methods[0], own, _loosening(task, own, _GENEROUS * largest))
    is_open, loosening = estimate.status[:, 0] != REFUTED, _loosening(task, own, estimate.point)
    for tried, method in enumerate([*methods * _TRIES, methods[0]]):
        numbers, loosening, estimate = (
            numbers[is_open],
            loosening[is_open],
            Answer(*[part[is_open] for part in estimate]),
        )
        if not len(numbers):
            return
        own = _rows(problem, numbers)
        is_last = tried == len(methods) * _TRIES
        again = _from_nearby(task, method, own, estimate) if is_last else _loosened(task, method, own, loosening)
        is_too_loose = _misses(task, own, again.point) & (again.status == SOLVED)
        again.status[is_too_loose.any(1)] = UNSETTLED
        for whole, part in zip(answer, again):
            whole[numbers] = part
        is_open, loosening = again.status[:, 0] != SOLVED, loosening.masked_fill(is_too_loose, 0)


def _from_nearby(task: Task, method: MethodName, problem: Problem[Tensor], estimate: Answer[Tensor]) -> Answer[Tensor]:
    """A search from the generous answer meets far less rounding. Its result counts if it stays that close."""
    close = _CLOSE * _largest(torch.cat([estimate.point, problem.point], 1))
    start = estimate.point.masked_fill(estimate.point.abs() < close / 10, 0)
    point, _, status = _loosened(task, method, problem._replace(point=start), _loosening(task, problem, start))
    is_near = (_largest(point - estimate.point) <= close) & (estimate.status == SOLVED)
    return Answer(point, estimate.multipliers, status.masked_fill(~is_near, UNSETTLED))


def _repeated(tensor: Tensor, rows: int) -> Tensor:
    return tensor if len(tensor) in (1, rows) else tensor.repeat(rows // len(tensor), 1)


def _summed(gradient: Tensor, like: Tensor) -> Tensor:
    return gradient if len(gradient) == len(like) else gradient.unflatten(0, (-1, len(like))).sum(0)


class Nearest(torch.autograd.Function):
    """Takes a task and the tensors of a `Problem`, and gives those of an `Answer`.

    Near a solution the active constraints are equalities, and the others do not matter. So the gradient is the
    solution of one more such problem, and since this function solves that too, it can be differentiated again.
    """

    @staticmethod
    def forward(task: Task, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(_solved(task, Problem(*tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Task, *tuple[Tensor, ...]], output: tuple[Tensor, ...]) -> None:
        ctx.task = inputs[0]
        ctx.save_for_backward(*inputs[1:], *output[:2])
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    def backward(ctx: Any, of_point: Tensor, of_multipliers: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, point, multipliers = ctx.saved_tensors
        problem, wanted, pattern = Problem(*inputs), Problem(*ctx.needs_input_grad[1:]), ctx.task.pattern
        rows, weights = len(point), _repeated(problem.weights, len(point))
        is_active = (multipliers != 0) | (_repeated(problem.lower, rows) == _repeated(problem.upper, rows))
        lower, upper = of_multipliers.where(is_active, -math.inf), of_multipliers.where(is_active, math.inf)
        adjoint = (of_point / weights, problem.weights, problem.coefficients, lower, upper, problem.slack * 0)
        solve = Nearest.apply if torch.is_grad_enabled() or is_traced() else Nearest.forward
        change, forces, _ = solve(Task(pattern, ctx.task.slack, True), *adjoint)
        gradients: Problem[Tensor | None] = Problem(change * weights, None, None, None, None, None)
        if wanted.weights:
            gradients = gradients._replace(weights=change * (problem.point - point).nan_to_num(0, 0, 0))
        if wanted.coefficients:
            constraint, variable = pattern.constraint.to(point.device), pattern.variable.to(point.device)
            both = multipliers[:, constraint] * change[:, variable]
            gradients = gradients._replace(
                coefficients=-both - forces[:, constraint] * point.nan_to_num(0, 0, 0)[:, variable]
            )
        if wanted.lower or wanted.upper:
            gradients = gradients._replace(lower=forces * (multipliers <= 0), upper=forces * (multipliers > 0))
        return None, *[None if own is None else _summed(own, like) for own, like in zip(gradients, problem)]

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], task: Task, *tensors: Tensor) -> tuple[tuple[Tensor, ...], int]:
        """The mapped dimension joins the rows."""
        moved = [t[None] if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, dims[1:])]
        size, rows = info.batch_size, moved[0].shape[1]
        flat = [
            t[0] if len(t) == 1 and position else t.repeat(size // len(t), rows // t.shape[1], 1).flatten(0, 1)
            for position, t in enumerate(moved)
        ]
        return tuple([t.unflatten(0, (size, rows)) for t in Nearest.apply(task, *flat)]), 0


# torch asks for this signature at every call, which would cost as much as solving a small batch.
Nearest.forward.__signature__ = inspect.signature(Nearest.forward)  # type: ignore[attr-defined]
