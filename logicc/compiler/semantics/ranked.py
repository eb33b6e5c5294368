"""Operators that look at some cases only. A ranking finds those, with no gradient, and they are read again."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, axes_of, substitute
from logicc.compiler.ir import build as b
from logicc.compiler.ir.build import Guard
from logicc.compiler.ir.nodes import Fold, Foreign, Part, Ranking, Stepwise, nodes_under
from logicc.compiler.runtime.rankings import best_apart
from logicc.compiler.semantics import scans
from logicc.compiler.semantics.cases import Walk, unravelled

_FEW_CASES = 12
_FEW_PLACES = 4  # up to which each case is compared with all of them
_MOST_IN_A_RUN = 16  # each is a field of a table


def sortable(key: Node) -> Node:
    """NaN comes first, so that it shows."""
    key = b.real(b.detach(key))
    return b.select(b.is_nan(key), float("inf"), b.not_below(key, -1e38))


@cache
def _best_apart(count: int) -> Callable[..., object]:
    return partial(best_apart, count)


def places(cases: Walk, keys: tuple[Node, Node | None], count: int) -> tuple[t.Axis, Node]:
    """An axis, and the number of the case that is at each place along it, or -1. The second key is for a run."""
    case_key, run_key = keys
    place, key = t.Axis(t.const(count), ("place", case_key.serial), t.SHORT), sortable(case_key)
    if run_key is None or count > _MOST_IN_A_RUN:
        free = t.in_order(axes_of([key, cases.mask or key]) - frozenset(cases.over))
        return place, b.load(Ranking(free, key, cases.over, cases.mask, count), (*free, place))
    at_once = Foreign(_best_apart(count), (key,), cases.over, cases.guard, False)
    by_steps = scans.best_of_runs(cases, sortable(run_key), count)
    found = [Stepwise(case, Part(at_once, i)) for i, case in enumerate(by_steps)]
    return place, b.at_place(place, found)


def are_few(cases: Walk) -> bool:
    count = t.case_count(cases.over)
    return isinstance(count, t.Const) and count.value <= _FEW_CASES


def among_few(cases: Walk, key: Node, count: int) -> Node:
    """Whether a case is one of the `count` best. Comparing all pairs needs no ranking, and no second reading."""
    keys = b.table(cases.over, [b.select(cases.guard, sortable(key), -float("inf"))], 0)
    others = tuple([b.new_axis(axis.size, "other") for axis in cases.over])
    own, other = (b.detach(b.load(keys, axes)) for axes in (cases.over, others))
    is_earlier = b.less(b.case_number(others), b.case_number(cases.over))
    beats = b.select(is_earlier, b.at_most(own, other), b.less(own, other))
    ahead = b.table(cases.over, [b.reduce(Fold.SUM, others, None, b.select(beats, 1.0, 0.0))], 0)
    return b.less(b.load(ahead, cases.over), float(count))


def chosen(cases: Walk, place: t.Axis, case: Node) -> Walk:
    """The cases at those places."""
    is_there = b.at_most(0, case)
    body = substitute(cases.body, unravelled(case, cases.over))
    return Walk((place,), is_there, b.narrowed(cases.run and cases.run.outer, is_there), body)


def without(cases: Walk, key: Callable[[Node, Guard], Node], place: t.Axis, case: Node) -> Walk:
    """All the other cases. Where the best are many, a kernel only compares each case with the last of them."""
    number, count, own = b.case_number(cases.over), t.value_of(place.size), sortable(key(cases.body, cases.mask))
    is_other = b.invert(b.reduce(Fold.ANY, (place,), None, b.equal(case, number)))
    # Loops and torch's functions may round a key in another way when it is read again.
    may_differ = b.has_inner_loops(own, cases.over) or any(isinstance(part, Foreign) for part in nodes_under([own]))
    if count > _FEW_PLACES and not may_differ:
        last = chosen(cases, place, last_case := substitute(case, {place: t.const(count - 1)}))
        bound = sortable(key(last.body, last.mask))
        is_later = b.either(b.less(own, bound), b.both(b.equal(own, bound), b.less(last_case, number)))
        is_other = Stepwise(b.both(b.at_most(0, last_case), is_later), is_other)
    return cases._replace(guard=b.narrowed(cases.guard, is_other), run=None)
