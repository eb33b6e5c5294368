"""What a loss computes from its rules: over the batch, over the rule set, and from truth to loss."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, grouped
from logicc.compiler.graph.normal_forms import Gate
from logicc.compiler.normal.laws import gate, over_cases, quant
from logicc.compiler.planner import Goal
from logicc.compiler.resolve.resolver import Resolved
from logicc.compiler.results import all_rules, by_row, rule_truths, shared_batch
from logicc.compiler.runtime import kernels
from logicc.compiler.runtime.site import Site
from logicc.compiler.spaces.losses import Spaces
from logicc.tnorms.operators import BOUNDED_AND, PRODUCT, SUM, Aggregate

_ADDING = {"log": PRODUCT, "linear": BOUNDED_AND}  # under these, the loss of the whole is the sum of the parts'


class _Objective:
    def __init__(self, goal: Goal, spaces: Spaces, rules: Sequence[Resolved], weights: Sequence[float]) -> None:
        self.goal, self.spaces, self.operators, self.rules = goal, spaces, goal.operators, rules
        self.truths = rule_truths(goal, spaces, rules, False)
        self.weights, self.batches = weights, [rule.batch for rule in rules]
        if self.operators.exact:
            self.weights, self.batches = [1.0], [next(filter(None, self.batches), None)]

    def over_batch(self, aggregate: Aggregate) -> list[Node]:
        return [
            over_cases(aggregate, (batch,), (), truth, Site.NOWHERE) if batch else truth
            for truth, batch in zip(self.truths, self.batches)
        ]

    def truth(self, quantify: str) -> Node:
        forall = self.operators.forall
        if quantify == "forall" and forall.operator.associative and len(set(self.batches)) == 1 and self.batches[0]:
            rows = all_rules(forall, self.truths, self.weights)
            return over_cases(forall, self.batches[:1], (), rows, Site.NOWHERE)
        truths = self.truths if quantify == "none" else self.over_batch(getattr(self.operators, quantify))
        return all_rules(forall, truths, self.weights)

    def losses(self, truths: Sequence[Node], weights: Sequence[float], post: Any) -> Node:
        """The weighted sum of the losses."""
        spaces = self.spaces
        if post == "log" and not all(spaces.has_direct_log_loss(truth) for truth in truths):
            return t.each(torch.neg, _weighted([spaces.floored_log(truth, None) for truth in truths], weights))
        if post in _ADDING:
            view = spaces.log_loss if post == "log" else spaces.linear_loss
            return _weighted([view(truth, None) for truth in truths], weights)
        return _weighted([t.each(operator.call, post, self.spaces.truth(truth, None)) for truth in truths], weights)

    def summed(self, post: Any, mean: bool) -> Node:
        """The sum or mean of the rows' own losses, each rule over its own batch."""
        totals = []
        members = zip(self.truths, self.weights, self.batches)
        for (batch, _), group in grouped(members, lambda member: (member[2], member[0].axes)).items():
            truths, weights, _ = zip(*group)
            if post in _ADDING:
                adding = _ADDING[post]
                rows = gate(adding, truths) if set(weights) == {1} else Gate(adding, truths, weights, None)
                total = self.losses(
                    [quant(adding, (batch,), (), rows, None, None, Site.NOWHERE) if batch else rows], [1], post
                )
            else:
                total = self.losses(truths, weights, post)
                total = t.Reduce(SUM, (batch,), None, (total,), ()) if batch else total
            totals.append(t.each(torch.div, total, t.size(max, batch.size, 1)) if batch and mean else total)
        return t.fold(SUM, totals)

    def loss(self, quantify: str, reduction: str | None, post: Any) -> Node:
        operators = self.operators
        aggregated = operators.aggregates_rules and self.goal.definition.is_set
        forall = Aggregate(operators.rows) if operators.rows and post is None else operators.forall
        post = post or ("linear" if aggregated else operators.loss)
        if aggregated and len(self.truths) > 1:
            if reduction is None and quantify != "none":
                return self.losses([self.truth(quantify)], [1], post)
            self.truths, self.weights = [self.truth("none")], [1]
            self.batches = [*shared_batch(self.goal, self.rules), None][:1]
        elif aggregated:
            self.weights = [1]
        if reduction in ("sum", "mean") or (reduction, quantify, forall.operator.adds) == (None, "forall", post):
            return self.summed(post, reduction == "mean")
        if reduction is None and quantify != "none":
            return self.losses(
                self.over_batch(forall if quantify == "forall" else operators.exists), self.weights, post
            )
        return by_row(self.losses(self.truths, self.weights, post), shared_batch(self.goal, self.rules))


def _weighted(nodes: Sequence[Node], weights: Sequence[float]) -> Node:
    return t.fold(SUM, nodes) if set(weights) == {1} else t.Fold(SUM, tuple(nodes), 1, tuple(weights), ())


def _whole_set(goal: Goal, spaces: Spaces) -> _Objective:
    return _Objective(goal, spaces, goal.rules, [rule.weight for rule in goal.definition.rules])


def satisfaction(goal: Goal, spaces: Spaces, quantify: str, in_logs: bool) -> Node:
    node = (spaces.floored_log if in_logs else spaces.truth)(_whole_set(goal, spaces).truth(quantify), None)
    return by_row(node, shared_batch(goal)) if quantify == "none" else node


def _post(post: str | int | None) -> Any:
    """A number is the slot of a callable among the plan's inputs."""
    return t.Input(post) if isinstance(post, int) else post


def loss(goal: Goal, spaces: Spaces, quantify: str, reduction: str | None, post: str | int | None) -> Node:
    return _whole_set(goal, spaces).loss(quantify, reduction, _post(post))


def per_rule(goal: Goal, spaces: Spaces, quantify: str, reduction: str | None, post: str | int | None) -> Node:
    losses = [_Objective(goal, spaces, [rule], [1.0]).loss(quantify, reduction, _post(post)) for rule in goal.rules]
    if reduction == "none" or (reduction, quantify) == (None, "none"):
        return t.whole(kernels.together, *losses)
    return t.Stack(tuple(losses), None)
