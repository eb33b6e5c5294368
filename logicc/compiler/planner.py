"""Builds a plan at the first call with each signature, and keeps it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import islice
from typing import Any

from logicc.compiler import operators as compiled
from logicc.compiler import reruns
from logicc.compiler.definition import Definition
from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.formulas import Usage, is_propositional
from logicc.compiler.graph.nodes import Node, building
from logicc.compiler.ir.bins import fits_bins
from logicc.compiler.normal.conditions import Conditions
from logicc.compiler.normal.joins import Joins
from logicc.compiler.normal.keys import Keys, NeedsLists
from logicc.compiler.normal.normaliser import Normaliser
from logicc.compiler.normal.varying_counts import VaryingCounts
from logicc.compiler.plan import Plan
from logicc.compiler.render.targets import target_for
from logicc.compiler.resolve.environment import Environment
from logicc.compiler.resolve.guarded_inputs import with_guarded_inputs
from logicc.compiler.resolve.resolver import Resolved
from logicc.compiler.resolve.scope import LengthMismatch
from logicc.compiler.resolve.subsumption import share_tables
from logicc.compiler.runtime import columns
from logicc.compiler.runtime.collectives import is_distributed
from logicc.compiler.runtime.counts import greatest_count
from logicc.compiler.runtime.entries import Part
from logicc.compiler.runtime.signature import Inputs, Key, Mode
from logicc.compiler.schedule.shards import local_calls
from logicc.compiler.semantics.meanings import Meanings
from logicc.compiler.tracing import Cache, PlanOutdated
from logicc.grounding.models import Model
from logicc.tnorms.operators import Operators

_KEPT_PLANS = 64

# What to compute: a function of (goal, meanings, *options) that gives a whole value or a quantity, and those options.
Request = tuple[Any, ...]
Weight = Node | float  # a term, once any weight has been set
Member = tuple[Definition, Mapping[str, Model]]
Runners = dict[Hashable, Node]  # the plan's input for each callable
Join = Callable[[Meanings, Sequence[Any]], Node]  # makes one result of the members' results


@dataclass
class Goal:
    """One definition's rules, resolved for one signature."""

    definition: Definition
    environment: Environment
    rules: list[Resolved]
    operators: Operators
    conditions: Conditions
    weights: list[Weight]
    scores: Sequence[Resolved] = ()

    @cached_property
    def normaliser(self) -> Normaliser:
        return Normaliser(self.operators, self.definition.backend.scale)


class _Joining(Enum):
    """The ways to run a plan's joins, the best first."""

    BINS = auto()
    LISTS = auto()
    OUTSIDE_OPERATORS = auto()  # lists too, but a compiled graph looks at every pair


def build_plan(members: Sequence[Member], key: Key, lenient: bool = False) -> Plan:
    """A `lenient` plan allows for names that are not bound."""
    with suppress(NeedsLists):
        return _built(members, key, lenient, _Joining.BINS)
    return _built(members, key, lenient, _Joining.LISTS)


def _built(members: Sequence[Member], key: Key, lenient: bool, joining: _Joining) -> Plan:
    mode, join, *parts = key
    mode, usage = Mode(*mode)._replace(validates=any(own.validates for own, _ in members)), Usage()
    with building({}):
        runners: Runners = {}
        goals = [_resolved(member, part, runners, usage, lenient) for member, part in zip(members, parts)]
        wants_every_row = any(getattr(part.request[0], "wants_every_row", False) for part in parts)
        is_sharded = any(definition.sharded for definition, _ in members) and is_distributed()

        roots = share_tables(_formulas(goals), usage)
        row_guards = [len(rule.rows) for goal in goals for rule in goal.rules]
        roots = with_guarded_inputs(roots, row_guards, usage, _first_models(members, runners), wants_every_row)
        roots = local_calls(roots) if is_sharded else roots

        # Sorting reads values, which in a compiled graph only an operator can, and a model runs outside it.
        has_operators = _has_operators(goals, mode)
        is_compiled = mode.traced and not mode.is_transformed
        may_sort = not is_compiled or has_operators and joining is _Joining.LISTS and not usage.calls
        is_graded = not (wants_every_row or any(goal.operators.exact for goal in goals))
        keys = Keys(is_compiled) if joining is _Joining.BINS and is_graded and not is_sharded else None
        may_join = (joining is _Joining.BINS or may_sort) and not (mode.device.type == "meta" or lenient)
        joins, remaining, checks = Joins(usage, mode.is_transformed, keys), iter(roots), list[Node]()
        for goal in goals:
            joins.is_exact = bool(goal.operators.exact or wants_every_row)
            checks += _rewrite_rules(goal, remaining, joins if may_join else None, usage, mode)
        if joining is _Joining.BINS and joins.notes:
            if keys is None:
                raise NeedsLists
            keys.number_groups(_formulas(goals), joins.guarded)

        meanings = Meanings(_formulas(goals), usage, mode, is_sharded)
        if target_for(mode.device) and not (mode.traced or meanings.is_for_torch or is_sharded or lenient):
            meanings.walker.ceiling = goals[0].definition.ceiling
        meanings.checks += [] if lenient else checks
        meanings.notes.update(joins.notes)
        root = _answer(goals, [part.request for part in parts], join, meanings)

        # What is past a limit is refused before any model runs.
        checks = [*meanings.walker.limits, *dict.fromkeys(meanings.checks)]
        checks.sort(key=lambda check: getattr(check, "function", None) is not greatest_count)
        operators = compiled.Operators(meanings.real_regions if has_operators else (), mode, meanings.plain_term)
        if keys and joins.notes and not fits_bins([*checks, root]):
            raise NeedsLists
        if operators.take_all(checks, root):
            checks = []
        elif has_operators and joins.notes and not keys:
            return _built(members, key, lenient, _Joining.OUTSIDE_OPERATORS)
        plan = Plan([*checks, root], mode, (), meanings.plain_term, operators.of)
        plan.notes, plan.goals = meanings.notes, goals
        return plan


def _resolved(member: Member, part: Part, runners: Runners, usage: Usage, lenient: bool) -> Goal:
    definition, models = member
    entries = {name: entry for name, entry in zip(definition.names, part.entries) if entry}
    environment = definition.environment(models, part.first_slot, runners, entries, lenient)
    rules = definition.resolve(environment, usage)
    conditions = Conditions(definition.predicted(environment))
    weights = _weights(definition, part.weights_slot)
    environment.symbols = {}  # a plan must not keep models alive
    return Goal(definition, environment, rules, definition.backend.operators(), conditions, weights)


def _first_models(members: Sequence[Member], runners: Runners) -> dict[Node, Model]:
    """For each callable's input to the plan, the first of the models that share it."""
    found: dict[Node, Model] = {}
    for _, models in members:
        for model in models.values():
            found.setdefault(runners[model.identity()], model)
    return found


def _rewrite_rules(goal: Goal, roots: Iterator[Node], joins: Joins | None, usage: Usage, mode: Mode) -> list[Node]:
    """Give each rule its formulas from `roots`, with conditions, joins and counts worked out. Returns their checks."""
    counts = VaryingCounts(goal.definition.ceiling, mode)
    for position, rule in enumerate(goal.rules):
        node, *rows = islice(roots, 1 + len(rule.rows))
        if node is rule.node and not rows and is_propositional(node):
            continue
        is_score = position >= len(goal.definition.rules)
        formulas = (node if is_score else goal.conditions.decided(node), *rows)
        formulas = joins.rewritten(formulas, bool(rows)) if joins else formulas
        formulas = counts.rewritten(formulas) if usage.has_varying_count else formulas
        goal.rules[position] = replace(rule, node=formulas[0], rows=formulas[1:])
    return counts.checks


def _answer(goals: Sequence[Goal], requests: Sequence[Request], join: Join | None, meanings: Meanings) -> Node:
    """What the call returns."""
    for goal in goals:
        rules = len(goal.definition.rules)
        goal.rules, goal.scores = goal.rules[:rules], goal.rules[rules:]
    nodes = [ask(goal, meanings, *options) for goal, (ask, *options) in zip(goals, requests)]
    return join(meanings, nodes) if join else meanings.whole(nodes[0])


def _weights(definition: Definition, slot: int | None) -> list[Weight]:
    if slot is None:
        return [rule.weight for rule in definition.rules]
    table = t.Table(t.Same(columns.in_precision, (t.Input(slot), t.Context("dtype")), None), 1, None, None, None)
    return [t.select(table, [t.const(position)]) for position in range(len(definition.rules))]


def _has_operators(goals: Sequence[Goal], mode: Mode) -> bool:
    """Where there are no kernels, torch.compile does better to fuse the operations, unless they change with the length.

    A plug-in may have parameters of its own, which an operator would not know of.
    """
    if mode.objects is None or not all(goal.definition.backend.is_built_in for goal in goals):
        return False
    return target_for(mode.device) is not None or any(goal.operators.exact for goal in goals)


def _formulas(goals: Sequence[Goal]) -> tuple[Node, ...]:
    return tuple([node for goal in goals for rule in goal.rules for node in (rule.node, *rule.rows)])


def plan_cache() -> Cache:
    return Cache(_KEPT_PLANS)


def run(cache: Cache, owner: object, key: Key, inputs: Inputs) -> Any:
    """`owner._build(key)` makes the plan if it is not in the cache."""
    try:
        return cache.get(owner, key, inputs.compiling).run(inputs.values)[-1]
    except PlanOutdated:
        cache.clear()
        return run(cache, owner, key, inputs)
    except LengthMismatch as mismatch:
        raise mismatch.worded(inputs.values) from None


def _looked_at_models(inputs: Inputs) -> bool:
    return bool(inputs.followers) and any(isinstance(value, Model) and value.inputs for value in inputs.values)


def first(
    cache: Cache, owner: object, key: Key, inputs: Inputs, call: reruns.Call | None, is_loss: bool = False
) -> Any:
    """The result of a call that `reruns.again` did not know."""
    result = run(cache, owner, key, inputs)
    if call is not None and (plan := cache.values.get(key)) and not _looked_at_models(inputs):
        reruns.remember(cache, plan, call, inputs.values)
    return reruns.connected(result, inputs.values) if is_loss and not result.requires_grad else result
