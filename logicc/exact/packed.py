"""`decode` and `marginals` as one operator of a compiled graph, which gives all their results in one vector."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node
from logicc.compiler.ir import build as b
from logicc.compiler.planner import Goal
from logicc.compiler.runtime import kernels
from logicc.compiler.semantics.meanings import Meanings
from logicc.exact import assignments, probability, queries
from logicc.exact.joint import Purpose
from logicc.exact.problem import Problem
from logicc.exact.variables import Family

Shape = Sequence[int]


class Query(NamedTuple):
    decodes: bool  # or else it asks for the marginals
    k: int | None = None
    time_limit: float = 0


class _Form(NamedTuple):
    """What is known of the results before the call."""

    query: Query
    names: tuple[str, ...]
    families: tuple[Family, ...]
    are_masked: tuple[bool, ...]


def answer(goal: Goal, meanings: Meanings, purpose: Purpose, *fields: object) -> Node:
    """`fields` are those of a `Query`. The result is that of `assignments.best`, or of `queries.marginals`."""
    joint, query = probability.Joint(goal, meanings, goal.rules, False, purpose), Query(*fields)  # type: ignore[arg-type]
    named = dict(joint.grounding.predicates)
    are_masked = tuple([isinstance(joint.sources.places.get(family), t.Whole) for family in named.values()])
    form = t.Const(_Form(query, tuple(named), tuple(named.values()), are_masked), None)
    given = t.Size(
        kernels.together, tuple([t.Size(_shape_of, (family.tensor,), None) for family in named.values()]), None
    )
    shapes = t.Size(_shapes, (form, t.const(joint.rows), given), None)
    axis = t.Axis(t.Size(_entries, (shapes,), None), "answers", t.LONG)
    vector = t.whole(_packed, probability.problem_of(joint, meanings), t.Const(query, None))
    region = meanings.real_region((axis,), b.load(t.Table(vector, 1, axis.size, None, None), (axis,)))
    return t.whole(_unpacked, region, form, shapes)


answer.wants_every_row = True  # type: ignore[attr-defined]


def _shape_of(tensor: Tensor) -> Shape:
    return tuple(tensor.shape)


def _shapes(form: _Form, rows: int | None, given: Sequence[Shape]) -> tuple[Shape, ...]:
    """Of each predicate's result, and then of the flags and any log probability."""
    query = form.query
    first, shapes = (*([] if query.k is None else [query.k]), *([] if rows is None else [rows])), []
    for family, shape in zip(form.families, given):
        own = [*first, *[size for dim, size in enumerate(shape) if dim != family.batch_dim]]
        if query.decodes and family.is_categorical:
            own.pop()
        elif family.class_dim != -1:
            own.insert(len(own) + family.class_dim, own.pop())
        shapes.append(tuple(own))
    return (*shapes, *[first] * (query.decodes * (2 if query.k is None else 3)))


def _entries(shapes: Sequence[Shape]) -> int:
    return sum([math.prod(shape) for shape in shapes])


def _packed(problem: Problem, query: Query) -> Tensor:
    if query.decodes:
        found = assignments.best(problem, query.k, query.time_limit)
        parts = [*found.values.values(), found.feasible, found.optimal, found.log_probability]
    else:
        parts = [*queries.marginals(problem).values()]
    return torch.cat([problem.zero.new_empty(0), *[x.flatten().to(problem.zero) for x in parts if x is not None]])


def _unpacked(vector: Tensor, form: _Form, shapes: Sequence[Shape]) -> assignments.Assignments | dict[str, Tensor]:
    parts = [part.view(shape) for part, shape in zip(vector.split([math.prod(own) for own in shapes]), shapes)]
    if not form.query.decodes:
        return dict(zip(form.names, parts))
    values = {
        name: part.long() if family.is_categorical or is_masked else part.bool()
        for name, family, is_masked, part in zip(form.names, form.families, form.are_masked, parts)
    }
    feasible, optimal, *logs = parts[len(values) :]
    return assignments.Assignments(values, feasible.bool(), optimal.bool(), logs[0] if logs else None)
