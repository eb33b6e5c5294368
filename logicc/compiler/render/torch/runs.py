"""Runs a region through torch, with one block of steps for each answer to its flags, and in tiles where it is large."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from logicc.budgets import deep_recursion, limits
from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, building, current_table
from logicc.compiler.ir.deciding import decided
from logicc.compiler.ir.nodes import Ranking, Region, nodes_under, with_parts
from logicc.compiler.render import targets
from logicc.compiler.render.llvm.memory import STORED
from logicc.compiler.render.product_steps import ProductSteps
from logicc.compiler.render.torch.joins import unpadded
from logicc.compiler.render.torch.repeats import Repeat, run_and_shorten
from logicc.compiler.render.torch.shortcuts import at_once
from logicc.compiler.render.torch.stages import Render, Stages, staged
from logicc.compiler.render.torch.tiles import Cutting, Peaks
from logicc.compiler.runtime import algebra
from logicc.compiler.runtime.blocks import Block
from logicc.compiler.runtime.checks import Checks
from logicc.compiler.runtime.execution import ORDINARY, plain
from logicc.compiler.runtime.layouts import add_layouts
from logicc.compiler.runtime.signature import Mode
from logicc.compiler.runtime.site import Site
from logicc.compiler.schedule.facts import size_in
from logicc.torch_internals import is_eager, is_jit_traced, untraced

_KEPT_SHAPES = 64
_COMPARABLE = frozenset([*ORDINARY, int, float, bool])


def is_column(node: Node) -> bool:
    """Whether a node is one number for each row of a model's call. A runner also takes that in shape (rows, 1)."""
    return isinstance(node, t.Output) and node.selectors == 0 and len(node.call.dims) == 1


class InTorch:
    """The first of the `inputs` are the tensors that are loaded from, each with its site."""

    def __init__(
        self, region: Region, mode: Mode, render: Render, inputs: list[Node], sites: Sequence[Site], has_plug_ins: bool,
        products: ProductSteps | None,
    ) -> None:  # fmt: skip
        self.given, self.render, self.inputs, self.table = region, render, inputs, current_table()
        self.tensors = tuple([(is_column(node), site) for node, site in zip(inputs, sites)])
        self.context: dict[Node, Any] = {t.Context("dtype"): mode.dtype, t.Context("device"): mode.device}
        self.is_on_cpu, self.ranks_cases = mode.device.type == "cpu", isinstance(region, Ranking)
        self.for_graphs = render(self.region, inputs) if mode.traced else None  # which can work out no flag ahead
        self.blocks: dict[Hashable, tuple[object, Block]] = {}  # each for the latest sizes that needed tiles, or none
        self.may_stage = has_plug_ins and targets.target_for(mode.device) is not None
        self.repeats: dict[Hashable, Repeat | None] = {}  # by the values' layouts. None until those come again
        self.products = products
        self.has_tiles = self.has_products = False  # in the latest call

    @cached_property
    def region(self) -> Region:
        with untraced(), building(self.table):
            return unpadded(with_parts(self.given, at_once))

    @cached_property
    def flags(self) -> list[Node]:
        return [node for node in nodes_under(self.region.children) if isinstance(node, t.Flag)]

    @cached_property
    def peaks(self) -> list[list[Node]]:
        """The lengths of the largest tensors."""
        with deep_recursion():
            return [[axis.size for axis in t.in_order(peak)] for peak in Peaks().of_region(self.region)]

    def known(self, values: Sequence[Any]) -> dict[Node, Any]:
        known = dict(zip(self.inputs, values))
        known.update(self.context)
        return known

    def __call__(self, checks: Checks, values: Sequence[Any]) -> Tensor:
        values = [value if type(value) is Tensor else plain(value) for value in values]
        for place, (may_be_column, site) in enumerate(self.tensors):
            tensor = values[place]
            if may_be_column and tensor.dim() == 2:
                values[place] = tensor = tensor.squeeze(1)
            if self.ranks_cases:
                values[place] = tensor = tensor.detach()
            if tensor.dtype not in STORED:
                values[place] = _widened(tensor, site)
        inputs = [checks, *values]
        if self.for_graphs and torch.compiler.is_compiling():
            return self.for_graphs.run(inputs)[0]
        if repeat := self.repeats.get(key := _key_of(values)):
            self.has_tiles = False
            return repeat(inputs)
        block = self.block_for(values)
        if key in self.repeats:
            result, self.repeats[key] = run_and_shorten(block, inputs)
            return result
        if key and not self.has_tiles:
            self.repeats = self.repeats if len(self.repeats) < _KEPT_SHAPES else {}
            self.repeats[key] = None
        return block.run(inputs)[0]

    def block_for(self, values: Sequence[Any]) -> Block:
        known = self.known(values)
        number, block = partial(size_in, known), self.products and self.products.block_for(known)
        self.has_products, self.has_tiles = block is not None, False
        if block:
            return block
        budget = limits.memory if self.is_on_cpu else limits.accelerator_memory
        holding, lengths = tuple(filter(number, self.flags)), [[*map(number, peak)] for peak in self.peaks]
        self.has_tiles = has_tiles = any([type(cases) is int and cases > budget for cases in map(math.prod, lengths)])  # noqa: C419
        key = holding, has_tiles, self.may_stage and limits.kernels
        sizes, found = has_tiles and (budget, lengths), self.blocks.get(key)
        if found is None or found[0] != sizes:
            with untraced(), building(self.table):
                region = with_parts(self.region, lambda parts: decided(parts, holding))
                region = Cutting(number, budget).region(region) if has_tiles else region
                stages = self.stages(holding) if self.may_stage and limits.kernels and not has_tiles else None
                found = self.blocks[key] = sizes, self.render(stages or region, self.inputs)
        return found[1]

    def stages(self, holding: Sequence[Node]) -> Stages | None:
        """From the region as it was given, since kernels cannot take the forms that are meant for torch."""
        has_joins = self.region is not with_parts(self.given, at_once)
        return None if has_joins else staged(with_parts(self.given, lambda parts: decided(parts, holding)))


def _key_of(values: Sequence[Any]) -> Hashable:
    """All that a block's sizes depend on. None under a tracer, or for a value of an unusual kind."""
    if not (is_eager() and _COMPARABLE.issuperset(map(type, values))) or is_jit_traced():
        return None
    key = [limits.changes, torch.is_grad_enabled()]
    return tuple(key) if add_layouts(key, values) else None


def _widened(tensor: Tensor, site: Site) -> Tensor:
    if tensor.is_complex() or tensor.is_quantized:
        raise site.error(f"This reads a tensor of {tensor.dtype}, but a rule needs real numbers. Convert it first.")
    return algebra.widened(tensor)
