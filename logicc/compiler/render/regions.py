"""Runs a region: as a kernel where one can, and otherwise through torch."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logicc.budgets import limits
from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, building, current_table, walk
from logicc.compiler.graph.tensors import Axis, Const
from logicc.compiler.ir import build as b
from logicc.compiler.ir.nodes import OWN_NODES, Foreign, Load, Op, Plain, Ranking, Region, Stepwise, Table
from logicc.compiler.render import targets
from logicc.compiler.render.autograd import Launches, joined, layouts_of
from logicc.compiler.render.llvm.kernel import Kernel, Launch, Outcome
from logicc.compiler.render.llvm.memory import STORED
from logicc.compiler.render.llvm.places import gradient_strides
from logicc.compiler.render.product_steps import ProductSteps
from logicc.compiler.render.torch.joins import pads_too_much
from logicc.compiler.render.torch.renderer import real_of
from logicc.compiler.render.torch.runs import InTorch, is_column
from logicc.compiler.render.torch.stages import Render
from logicc.compiler.runtime.checks import Checks
from logicc.compiler.runtime.execution import is_ordinary, plain
from logicc.compiler.runtime.layouts import add_layouts, lying_as, never
from logicc.compiler.runtime.signature import Mode
from logicc.compiler.runtime.source import Source, as_tuple
from logicc.compiler.schedule.facts import Facts, Form, size_in
from logicc.compiler.schedule.kernel import Job
from logicc.compiler.semantics.terms import COMPONENT
from logicc.torch_internals import is_eager, untraced

_KEPT_SHAPES = 256


def _is_worked_out(node: Node) -> bool:
    """A size follows from tensors' shapes. One of constants alone reads something that may change, as `p` does."""
    return isinstance(node, t.Size) and not all(isinstance(operand, Const) for operand in node.operands)


def _is_inside(node: Node) -> bool:
    return isinstance(node, (*OWN_NODES, Axis, t.Offset)) or _is_worked_out(node)


def _kernel_nodes(region: Region) -> list[Node]:
    found, waiting = dict.fromkeys(region.children), list(region.children)
    for node in waiting:
        children = [node.recurrence] if isinstance(node, Stepwise) else node.children if _is_inside(node) else ()
        fresh = [child for child in children if child not in found]
        found.update(dict.fromkeys(fresh))
        waiting += fresh
    return list(found)


def _not_detached(region: Region) -> set[Node]:
    """The sources that a gradient may reach. Any other would get a tensor of zeros."""
    nodes = walk(region.children, lambda node: _is_inside(node) and not b.is_op(node, Op.DETACH))
    return {node.source for node in nodes if isinstance(node, Load)}


def _unit(tensor: Tensor, rank: int, is_trained: bool) -> int | None:
    """The dimension that lies next to itself in memory."""
    strides = zip(tensor.stride(), gradient_strides(tensor) if is_trained else tensor.stride())
    dims = [dim for dim, pair in enumerate(strides) if pair == (1, 1) and dim < rank]
    return max(dims, key=lambda dim: (tensor.shape[dim] > 1, dim), default=None)


class Runner:
    """Called with the `Checks`, and then with the values of `inputs`: first the tensors that are loaded from."""

    __name__ = "region"

    def __init__(self, region: Region, mode: Mode, render: Render, is_plain: bool) -> None:
        self.region, self.mode, self.table = region, mode, current_table()
        nodes = list(walk(region.children, _is_inside))
        loads = [node for node in nodes if isinstance(node, Load) and not isinstance(node.source, Table | Axis)]
        self.ranks = list(dict.fromkeys((load.source, len(load.indices)) for load in loads))
        self.tensors = list(dict.fromkeys(load.source for load in loads))
        self.loaded = len(self.tensors)
        sites = list({load.source: load.site for load in loads}.values())
        others = [node for node in nodes if not (_is_inside(node) or isinstance(node, Const | t.Context))]
        self.inputs = list(dict.fromkeys([*self.tensors, *others]))
        self.questions = [node for node in nodes if isinstance(node, t.Flag) or getattr(node, "tag", "") == COMPONENT]
        self.kernel_nodes = _kernel_nodes(region)
        is_foreign = any(isinstance(node, Foreign) for node in self.kernel_nodes)
        may_compile = not (mode.traced or is_plain or isinstance(region, Plain))
        self.target = targets.target_for(mode.device) if may_compile and not is_foreign else None
        self.with_gradient = set() if isinstance(region, Ranking) else _not_detached(region)
        self.kernels: list[Kernel] = []
        self.launches: dict[Hashable, Launches | None] = {}
        self.latest: Launches | None = None
        self.products = ProductSteps(region, mode.reads_freely, render, self.inputs) if self.target else None
        self.in_torch = InTorch(region, mode, render, self.inputs, sites, may_compile and is_foreign, self.products)
        self.ran = ""  # for `explain`

    def __call__(self, checks: Checks, *values: Any) -> Tensor:
        launches = self.latest
        if not (launches and launches.fit(values)):
            launches = self.launches_of(*values)
        return self.run(launches, checks, *values)

    def run(self, launches: Launches | None, checks: Checks, *values: Any) -> Tensor:
        """`launches` are those of these values, or of others with the same layouts."""
        tensors = values[: self.loaded]
        outcome = launches.forward.run(tensors, None, checks.last_flag) if launches and limits.kernels else None
        return self.result(launches, outcome, checks, values)

    def result(
        self, launches: Launches | None, outcome: Outcome | None, checks: Checks, values: Sequence[Any]
    ) -> Tensor:
        if launches is None or outcome is None:  # if a check has failed, torch finds the case and words the error
            own = [plain(value) for value in values] if self.target and is_eager() else values
            return self(checks, *own) if any(map(operator.is_not, own, values)) else self.through_torch(checks, values)
        self.ran = "kernel"
        if outcome.has_failed is not None:
            checks.flag(outcome.has_failed, partial(self.through_torch, values=values))
        if not launches.trained:
            return outcome.result
        return joined((launches, outcome, self.again), *values[: self.loaded])

    def write(self, source: Source, known: Launches | None, checks: str, *values: str) -> str:
        """Writes out a call, and gives its variable. Unless its launches are `known`, it tries the latest ones."""
        launches, result, given = known or self.latest, source.variable(), as_tuple(values)
        if not (self.target and limits.kernels):
            return source.call(self.through_torch, [checks, given])
        if not launches:
            return source.call(self, [checks, *values])
        with nullcontext() if known else source.under(f"if {source.name(launches.fit)}({given})"):
            outcome = launches.forward.write(source, values[: self.loaded], f"{checks}.last_flag")
            with source.under(f"if {outcome} and {outcome}.has_failed is None"):
                if launches.trained:
                    call = [source.name(launches), outcome, source.name(self.again)]
                    source.call(joined, [as_tuple(call), *values[: self.loaded]], result)
                else:
                    source.line(f"{result} = {outcome}.result")
            with source.under("else"):
                source.call(self.result, [source.name(launches), outcome, checks, given], result)
            source.line(f"del {outcome}")
        if not known:
            with source.under("else"):
                source.call(self, [checks, *values], result)
        return result

    def again(self, values: Sequence[Any]) -> Tensor:
        return self.through_torch(Checks(False), values)

    def launches_of(self, *values: Any) -> Launches | None:
        """None if no kernel takes these values."""
        if not (self.target and limits.kernels and is_eager()):
            return None
        key: list[Any] = [torch.is_grad_enabled(), self.target.setting()]
        if not add_layouts(key, values):
            return None
        if (known := tuple(key)) not in self.launches:
            return self.prepared(known, values)
        launches = self.latest = self.launches.get(known)
        if launches and launches.fit is never:
            launches.fit = lying_as(values)
        return launches

    def launched(self, values: Sequence[Any]) -> tuple[Launches, Outcome] | None:
        """For a caller that needs no autograd. None if no kernel takes these values, or if a check fails."""
        launches = self.launches_of(*values)
        outcome = launches and launches.forward.run(values[: self.loaded])
        return (launches, outcome) if launches and outcome and not outcome.has_failed else None

    def through_torch(self, checks: Checks, values: Sequence[Any]) -> Tensor:
        result = self.in_torch(checks, values)
        if not torch.compiler.is_compiling():
            way = self.in_torch
            self.ran = "matrix product" if way.has_products else "torch, in tiles" if way.has_tiles else "torch"
        return result

    def prepared(self, key: tuple[Any, ...], values: Sequence[Any]) -> Launches | None:
        """None if an index is outside its tensor, or a tensor is of a kind that kernels do not read."""
        are_ordinary = all(is_ordinary(value, self.mode.device) for value in values if isinstance(value, Tensor))
        with untraced(), building(self.table):
            launches = self.launches_for(self.in_torch.known(values), *key[:2]) if are_ordinary else None
        if len(self.launches) >= _KEPT_SHAPES:
            self.launches = {}
        self.launches[key] = launches
        return launches

    def launches_for(self, known: dict[Node, Any], with_gradients: bool, setting: int) -> Launches | None:
        assert self.target
        tensors = [known[node] for node in self.tensors]
        ranks = {node: 1 if is_column(node) else known[node].dim() for node in self.tensors}
        if any(ranks[node] != rank or known[node].dtype not in STORED for node, rank in self.ranks):
            return None
        if pads_too_much(self.kernel_nodes, lambda size: size_in(dict(known), size)):
            return None
        if self.products and self.products.chosen(dict(known)):
            return None
        forms = {}
        for node, tensor in zip(self.tensors, tensors):
            is_trained = with_gradients and tensor.requires_grad and node in self.with_gradient
            forms[node] = Form(tensor.dtype, ranks[node], _unit(tensor, ranks[node], is_trained), is_trained)
        # What is kept for later calls has the tensors' shapes, but none of their memory.
        known = {node: _shape_of(value) if isinstance(value, Tensor) else value for node, value in known.items()}
        real = real_of(self.mode.dtype, *[known[node] for node in self.tensors if t.sets_precision(node)])
        settled = frozenset([node for node in self.questions if size_in(known, getattr(node, "size", node)) == 1])
        facts = Facts(known, forms, settled, real, self.target.lanes(real), False, setting)
        trained = tuple([place for place, form in enumerate(forms.values()) if form.trained])
        if trained and not self.region.dims:
            forward = self.launch(Job.BOTH, facts)
        else:
            untrained = {node: form._replace(trained=False) for node, form in forms.items()}
            forward = self.launch(Job.VALUE, replace(facts, forms=untrained))
        if forward is None or not (trained and forward.kernel.dtype.is_floating_point):
            return None if forward is None else Launches(forward, self.mode.device)
        found: list[Launch | None] = [forward] if forward.kernel.job is Job.BOTH else []

        def backward() -> Launch | None:
            if not found:
                with untraced(), building(self.table):
                    found.append(self.launch(Job.GRADIENT, facts))
            return found[0]

        others = [known[node] for node in self.inputs[self.loaded :]]
        return Launches(forward, self.mode.device, trained, backward, layouts_of(tensors), others)

    def launch(self, job: Job, facts: Facts) -> Launch | None:
        assert self.target
        for known in self.kernels:
            if known.job is job and known.serves(facts) and (launch := self.target.launch(known, facts)):
                return launch if known.fits(facts) else None
        kernel = self.target.compiled(self.region, job, facts)
        if not kernel.serves(facts):
            kernel = self.target.compiled(self.region, job, replace(facts, is_huge=True))
        self.kernels.append(kernel)
        return self.target.launch(kernel, facts) if kernel.fits(facts) else None


def _shape_of(tensor: Tensor) -> Tensor:
    shape = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return shape.requires_grad_(tensor.requires_grad)
