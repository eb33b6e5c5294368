"""A plan: the steps on whole tensors, such as model calls, with a runner for each region between them."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from logicc.compiler.assumptions import made_repeatable
from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, walk
from logicc.compiler.graph.tensors import Const, Unbound
from logicc.compiler.ir.nodes import (
    Axes,
    Plain,
    Region,
    with_parts,
)
from logicc.compiler.ir.verifier import verify
from logicc.compiler.model_steps import ModelSteps, PlainTerm
from logicc.compiler.render.cpu.kept_cases import kept_cases, kept_positions
from logicc.compiler.render.regions import Runner
from logicc.compiler.render.torch.layout import Layout
from logicc.compiler.render.torch.renderer import Renderer, real_of
from logicc.compiler.render.torch.shortcuts import at_once, for_torch
from logicc.compiler.render.torch.stages import Stages
from logicc.compiler.runtime import kernels
from logicc.compiler.runtime.blocks import Block, Observer, Step
from logicc.compiler.runtime.checks import Checks, RunAgain
from logicc.compiler.runtime.operators import as_operator, for_its_shape
from logicc.compiler.runtime.signature import Mode
from logicc.errors import LogicError

_MOST_KERNELS = 48  # past this many regions, as in a report on irregular rules, compiling costs more than it saves


class NeedsBindings(LogicError):
    """A plan that was built without bindings has come to a step that needs them."""


def _missing(name: str) -> None:
    raise NeedsBindings(f"This depends on {name}, which is not bound. Pass the bindings.")


class Operator(NamedTuple):
    """A region as a compiled graph calls it."""

    run: int  # its number in `runtime/operators.py`
    given: Sequence[Node]
    read: Container[Node]  # those whose values it reads, and not only their shapes


class Plan:
    """Computes `outputs` from a call's inputs. Nodes in `given` are taken from those inputs as they are."""

    def __init__(
        self,
        outputs: Sequence[Node],
        mode: Mode,
        given: Sequence[Node] = (),
        plain_term: PlainTerm | None = None,
        operator_for: Callable[[Region], Operator | None] | None = None,
    ) -> None:
        nodes = list(walk(outputs))
        regions = sum(type(node) is not Plain for node in nodes if isinstance(node, Region))
        steps = _Steps(mode, given, regions > _MOST_KERNELS, plain_term, outputs)
        steps.operator_for = operator_for
        self.outputs = [steps.whole(node) for node in outputs]
        self.may_repeat = not (mode.reads_freely or mode.traced) and made_repeatable(self.outputs)
        self.block = Block(self.outputs, traced=mode.traced)
        self.immediate, self.validates = mode.reads_freely, mode.validates
        self.notes: dict[str, None] = {}  # for `explain`, as are the goals
        self.goals: list[Any] = []

    def run(self, inputs: Sequence[Any], observer: Observer | None = None, again: RunAgain | None = None) -> list[Any]:
        """`again` is from a run of the same call that assumed something false."""
        checks = Checks(self.immediate, self.validates, self.may_repeat)
        if again:
            checks.results = again.results
        try:
            try:
                results = self.block.run([checks, *inputs], observer)
            except LogicError:
                checks.look_back()
                raise
            if checks.pending:
                results[-1] = checks.finish(results[-1])
        except RunAgain as raised:
            return self.run(inputs, observer, raised)
        return results


class _Steps:
    """The first slot has the `Checks`."""

    operator_for: Callable[[Region], Operator | None] | None = None

    def __init__(
        self,
        mode: Mode,
        given: Sequence[Node],
        is_plain: bool,
        plain_term: PlainTerm | None,
        roots: Sequence[Node] = (),
    ) -> None:
        self.mode, self.is_plain, self.plain_term = mode, is_plain, plain_term or (lambda term: term)
        self.steps = {node: Step(slot=slot) for slot, node in enumerate([t.Context("checks"), *given])}
        self.layout = Layout(self.whole)
        self.emit = self.layout.emit
        self.models = ModelSteps(self.whole, self.layout, self.plain_term, None if mode.traced else self.runner, roots)
        self.models.on_accelerator = not (mode.reads_freely or mode.traced)

    def runner(self, region: Region) -> Runner:
        return Runner(region, self.mode, self.in_torch, self.is_plain)

    def whole(self, node: Node) -> Step:
        if node not in self.steps:
            step = self.steps[node] = self.made(node)
            step.node = step.node or node
        return self.steps[node]

    def in_torch(self, region: Region | Stages, inputs: Sequence[Node]) -> Block:
        if isinstance(region, Stages):
            return Block([_Steps(self.mode, inputs, False, None).in_stages(region)])
        region = with_parts(region, for_torch)
        steps = _Steps(self.mode, inputs, True, None)
        return Block([Renderer(steps.whole, region.children).region(region)], traced=self.mode.traced)

    def in_stages(self, stages: Stages) -> Step:
        for group in stages.groups:
            parts = for_torch(at_once(tuple([tensor.body for tensor in group])))
            renderer = Renderer(self.whole, parts)
            self.steps |= {tensor: renderer.closed(tensor.dims, part) for tensor, part in zip(group, parts)}
        return self.whole(stages.rest)

    def made(self, node: Node) -> Step:
        match node:
            case Const(value):
                return Step(value=value)
            case t.Input(slot):
                return Step(slot=slot + 1)
            case Unbound(name):
                return self.emit(_missing, name)
            case t.Context(name):
                return Step(value=getattr(self.mode, name))
            case t.Whole(kernels.make_table | kernels.as_tensor, (Const(value), *_)) if not self.mode.traced:
                return Step(value=node.function(value, self.mode.device, self.mode.dtype))
            case t.Whole(kernels.kept_cases, (mask,)) if self.mode.reads_freely:
                return Step(kept_cases, [self.whole(mask)])
            case t.Whole(kernels.kept_cases, (mask,)) if self.models.on_accelerator:
                return self.models.kept_cases(node, mask)
            case t.Whole(kernels.kept_positions, (mask,)) if self.mode.reads_freely:
                return Step(kept_positions, [self.whole(mask)])
            case t.Whole(function, operands, site):
                return Step(function, [*map(self.whole, operands), *([Step(value=site)] if site else [])])
            case t.Table(tensor, rank, _, classes, site):
                return (
                    self.emit(kernels.shaped, self.whole(tensor), rank, classes, site) if site else self.whole(tensor)
                )
            case Region() if self.operator_for and (found := self.operator_for(node)):
                return self.as_operator(node, *found)
            case Region():
                verify(node)
                runner = self.runner(node)
                return Step(
                    runner, [self.models.for_runner(part, runner) for part in (t.Context("checks"), *runner.inputs)]
                )
            case t.Closed(dims, body):
                return self.closed(dims, body)
            case t.Stack(parts, site):
                return self.models.over_listed_values(parts) or self.emit(kernels.stack, *map(self.whole, parts), site)
            case t.Call():
                return self.models.call(node)
            case t.Output():
                return self.models.output(node)
        return self.closed((), node)  # a term with no axes

    def as_operator(self, region: Region, run: int, given: Sequence[Node], read: Container[Node]) -> Step:
        device, dtype = self.mode.device, self.mode.dtype
        values = [self.whole(node) if node in read else self.emit(for_its_shape, self.whole(node)) for node in given]
        shape = self.emit(kernels.together, *[self.whole(axis.size) for axis in region.dims])
        # The call's own dtype already accounts for its inputs.
        real = self.emit(
            real_of, dtype, *[value for node, value in zip(given, values) if not isinstance(node, t.Input)]
        )
        return self.emit(as_operator, run, shape, device, real, *values)

    def closed(self, dims: Axes, term: Node) -> Step:
        term = self.plain_term(term)
        return Renderer(self.whole, [term], self.layout).closed(dims, term)
