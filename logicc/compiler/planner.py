"""Builds a plan at the first call with each signature, and keeps it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from logicc.compiler import kernels
from logicc.compiler import tensors as t
from logicc.compiler.cases import fits
from logicc.compiler.definition import Definition
from logicc.compiler.leaves import Facts
from logicc.compiler.lower import Plan
from logicc.compiler.nodes import Node, building
from logicc.compiler.normal import Normaliser
from logicc.compiler.resolve import Resolved
from logicc.compiler.scope import Environment, LengthMismatch
from logicc.compiler.sharding import Shards
from logicc.compiler.signature import Inputs, Mode
from logicc.compiler.spaces import Spaces
from logicc.compiler.subsumption import share_tables
from logicc.compiler.terms import Usage
from logicc.grounding.models import Model
from logicc.tnorms.operators import Operators

_KEPT_PLANS = 64
_SURELY_FITS = 2**10

# What to compute: a function of (goal, spaces, *options), and then those options.
Request = tuple[Any, ...]
Member = tuple[Definition, Mapping[str, Model]]


@dataclass
class Goal:
    """One definition's rules, resolved for one signature."""

    definition: Definition
    environment: Environment
    rules: list[Resolved]
    operators: Operators

    @cached_property
    def normaliser(self) -> Normaliser:
        return Normaliser(self.operators, self.definition.backend.scale)


def is_finite(result: Any) -> bool:
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return True
    return math.isfinite((result.detach().sum() if result.dim() else result).item())


def build_plan(members: Sequence[Member], key: Any, lenient: bool = False) -> Plan:
    mode, join, *parts = key
    mode, table = Mode(*mode), {}  # type: ignore[var-annotated]
    with building(table):
        facts = Facts(Usage(), mode.traced)
        if any(definition.sharded for definition, _ in members):
            facts.shards = Shards()
        runners: dict[Any, Any] = {}
        goals = []
        for (definition, models), (_, first_slot, signature) in zip(members, parts):
            entries = {name: entry for name, entry in zip(definition.names, signature) if entry}
            environment = definition.environment(models, first_slot, runners, entries, lenient)
            rules = definition.resolve(environment, facts.usage)
            environment.symbols = {}  # a plan must not keep models alive
            goals.append(Goal(definition, environment, rules, definition.backend.operators()))
        shared = iter(share_tables(tuple([rule.node for goal in goals for rule in goal.rules]), facts.usage))
        for goal in goals:
            goal.rules = [replace(rule, node=next(shared)) for rule in goal.rules]
        facts.count_atoms(rule.node for goal in goals for rule in goal.rules)
        # Ranks must take the same steps, so none may act on what it sees.
        peeks = mode.device.type == "cpu" and not mode.traced and not facts.shards
        first = facts.variants[peeks, False] = Spaces(facts, peeks, False)

        def results(spaces: Spaces) -> Node:
            nodes = [request[0](goal, spaces, *request[1:]) for goal, (request, _, _) in zip(goals, parts)]
            node = join(nodes) if join else nodes[0]
            return facts.shards.in_step(node) if facts.shards else node

        def checked(tiles: bool) -> Node:
            node = results(first.variant(peeks, tiles))
            if not peeks:
                return node
            # The fast forms assume finite logits.
            return t.Rescue(is_finite, (node, node), lambda: results(first.variant(False, tiles)))

        root = checked(False)
        counts = _uncertain_counts(facts.peaks)
        if counts and not mode.traced and not lenient:
            key = t.size(fits, t.Context("device"), *counts)
            root = t.Choose(key, lambda all_fit: checked(not all_fit), frozenset())
        plan = Plan([root], mode, table)
        plan.notes, plan.goals = facts.notes, goals
        return plan


def _uncertain_counts(peaks: set[frozenset[Any]]) -> list[Node]:
    """The numbers of cases that could be past a budget. One axis of existing data cannot be."""
    counts = []
    for peak in sorted(map(t.in_order, peaks), key=lambda axes: [axis.serial for axis in axes]):
        count = t.case_count(peak)
        is_data = len(peak) == 1 and getattr(peak[0].size, "function", None) is kernels.dimension
        if not is_data and not (isinstance(count, t.Const) and count.value <= _SURELY_FITS):
            counts.append(count)
    return list(dict.fromkeys(counts))


class Planner:
    """A cache of plans. Copies and pickles of it are empty, since plans can always be built again."""

    def __init__(self) -> None:
        self.plans: dict[Any, Plan] = {}
        self.traced: list[tuple[Any, Plan]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Planner, ()

    def run(self, owner: Any, key: Any, inputs: Inputs) -> Any:
        plan = self.plans.get(key)
        try:
            if plan is None:
                plan = build_plan(owner._members(), key)
                if len(self.plans) >= _KEPT_PLANS:
                    self.plans = {}
                self.plans[key] = plan
            return plan.run(inputs.values)[0]
        except LengthMismatch as mismatch:
            raise mismatch.worded(inputs.values) from None
