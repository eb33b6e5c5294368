"""Decides for each shape of call whether a region's sums run as matrix products, and keeps the steps that do that."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from logicc.budgets import limits
from logicc.compiler.graph.nodes import Node, building, current_table
from logicc.compiler.ir.nodes import Region
from logicc.compiler.render.products import Product, Values, possible_products, with_products, worth_taking
from logicc.compiler.render.torch.stages import Render, Stages
from logicc.compiler.runtime import contraction
from logicc.compiler.runtime.blocks import Block
from logicc.torch_internals import is_eager, is_jit_traced, untraced


class ProductSteps:
    """For a region that has kernels."""

    def __init__(self, region: Region, on_host: bool, render: Render, inputs: Sequence[Node]) -> None:
        self.region, self.on_host, self.render, self.table = region, on_host, render, current_table()
        self.inputs = inputs
        self.blocks: dict[Region, Block] = {}

    @cached_property
    def possible(self) -> list[Product]:
        with untraced(), building(self.table):
            return possible_products(self.region)

    def chosen(self, values: Values) -> list[Product]:
        if not (limits.kernels and is_eager() and not is_jit_traced() and self.possible):
            return []
        budget = limits.memory if self.on_host else limits.accelerator_memory
        return worth_taking(self.possible, values, contraction.few_cases(self.on_host), budget)

    def block_for(self, values: Values) -> Block | None:
        if not (ways := self.chosen(values)):
            return None
        with untraced(), building(self.table):
            rest = with_products(self.region, ways, values)
            if rest not in self.blocks:
                self.blocks[rest] = self.render(Stages([], rest), self.inputs)
        return self.blocks[rest]
