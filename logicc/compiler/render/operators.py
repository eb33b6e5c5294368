"""A plan inside an operator of a compiled graph, which wants its gradients as plain results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logicc.budgets import limits
from logicc.compiler.render.llvm.kernel import Launch
from logicc.compiler.render.regions import Runner
from logicc.compiler.runtime.blocks import Block
from logicc.compiler.runtime.checks import Checks
from logicc.compiler.runtime.operators import inner_graph, is_as_promised
from logicc.compiler.runtime.signature import Mode
from logicc.torch_internals import with_autograd

_KEPT_SHAPES = 256
Places = tuple[int, ...]


class _Direct(NamedTuple):
    launch: Launch
    order: Sequence[int]  # of its gradients
    one: Tensor


class InOperator:
    """Where all gradients come straight from the plan's last kernel, that is launched with no autograd."""

    def __init__(self, run: Callable[[Sequence[Any]], list[Any]], block: Block, mode: Mode) -> None:
        *others, last = block.steps
        self.run, self.mode, self.direct = run, mode, dict[tuple[Any, ...], _Direct]()
        self.runner = last.function if isinstance(last.function, Runner) else None
        self.before, self.first = Block([*others, *last.inputs[1:]]), len(others)  # the `Checks` are its first input
        self.indirect: set[Places] = set()  # the choices of trained values that need autograd, or checks that wait

    def __call__(self, values: Sequence[Any]) -> Tensor:
        return self.run(values)[-1]

    def inputs(self, values: Sequence[Any]) -> tuple[Checks, list[Any]]:
        checks = Checks(self.mode.reads_freely, self.mode.validates)
        return checks, self.before.run([checks, *values])[self.first :]

    def with_gradients(self, values: Sequence[Any], trained: Places) -> list[Tensor] | None:
        runner = self.runner
        if not (runner and runner.target and limits.kernels) or trained in self.indirect:
            return None
        checks, inputs = self.inputs(values)
        key: list[Any] = [trained, runner.target.setting()]
        for x in inputs:
            key += (x.shape, x.stride(), x.dtype, x.device, x.is_neg()) if isinstance(x, Tensor) else (x,)
        if (direct := self.direct.get(known := tuple(key))) is None:
            if checks.pending or (direct := self.prepared(runner, values, trained)) is None:
                self.indirect.add(trained)
                return None
            self.direct = {**(self.direct if len(self.direct) < _KEPT_SHAPES else {}), known: direct}
        if (outcome := direct.launch.run(inputs[: runner.loaded])) is None:
            return None
        direct.launch.scale(outcome.gradients, outcome.factor, direct.one)
        return [outcome.result, *[outcome.gradients[place] for place in direct.order]]

    def prepared(self, runner: Runner, values: Sequence[Any], trained: Places) -> _Direct | None:
        """A run with autograd shows which way the gradients take."""
        values = [x.detach().requires_grad_(i in trained) if isinstance(x, Tensor) else x for i, x in enumerate(values)]
        with with_autograd(), inner_graph():
            _, inputs = self.inputs(values)
            found = runner.launched(inputs)
        if found is None or found[1].has_failed is not None:
            return None
        launches, outcome = found
        places = {id(value): place for place, value in enumerate(values)}
        computed = [places.get(id(inputs[place]), -1) for place in launches.trained]
        if tuple(sorted(computed)) != trained:
            return None
        if not all(is_as_promised(gradient, values[place]) for gradient, place in zip(outcome.gradients, computed)):
            return None
        return _Direct(launches.forward, [*map(computed.index, trained)], torch.ones_like(outcome.result))
