"""What the graph of variables and constraints says: independent parts, good orders and their trees."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from logicc.exact.ground import Ground

Scopes = Sequence[tuple[int, ...]]  # the variables of each constraint
_WIDE = 32  # a constraint over more variables says little about which of them belong together
_NARROW = 24  # binary digits of the largest table, up to which elimination is likely to give the best order


def _users(scopes: Scopes) -> dict[int, list[int]]:
    users: dict[int, list[int]] = {}
    for constraint, scope in enumerate(scopes):
        for variable in scope:
            users.setdefault(variable, []).append(constraint)
    return users


def independent_parts(scopes: Scopes) -> Iterator[list[int]]:
    """Groups of constraints that share no variable."""
    users, seen = _users(scopes), set()
    for first in range(len(scopes)):
        if first not in seen:
            seen.add(first)
            part = [first]
            for constraint in part:
                for variable in scopes[constraint]:
                    fresh = [other for other in users.pop(variable, ()) if other not in seen]
                    seen.update(fresh)
                    part.extend(fresh)
            yield sorted(part)


def _by_least_fill(scopes: Scopes, sizes: Sequence[int]) -> tuple[list[int], float]:
    """Greedy variable elimination, reversed, and the logarithm of its largest table. It ignores wide constraints."""
    around: dict[int, set[int]] = {variable: set() for scope in scopes for variable in scope}
    for scope in scopes:
        for variable in scope if len(scope) <= _WIDE else ():
            around[variable].update(scope)
    for variable, others in around.items():
        others.discard(variable)
    bits = {variable: math.log2(max(sizes[variable], 1)) for variable in around}

    def cost(variable: int) -> tuple[float, float, int]:
        others = around[variable]
        missing = len(others) * (len(others) - 1)
        if 1 < len(others) <= _WIDE:
            missing -= sum([len(others & around[other]) for other in others])
        return missing, sum([bits[other] for other in others]), -variable

    costs = {variable: cost(variable) for variable in around}
    heap, order, widest = sorted(costs.values()), [], 0.0
    while heap:
        lowest = heapq.heappop(heap)
        variable = -lowest[2]
        if costs.get(variable) != lowest:
            continue
        del costs[variable]
        order.append(variable)
        others = around.pop(variable)
        widest = max(widest, lowest[1] + bits[variable])
        if len(others) > 2 * _WIDE:  # no order of the rest would make a difference
            return [*sorted(costs), *order[::-1]], math.inf
        if lowest[0] <= 0 and len(others) == len(costs):  # the rest are all neighbours
            return [*sorted(costs), *order[::-1]], widest
        for other in others:
            around[other] |= others
            around[other] -= {other, variable}
        for other in others:
            degree, (missing, weight, _) = len(around[other]), costs[other]
            if degree > _WIDE:  # a hub's cost is only estimated, or each of its neighbours would have it counted again
                costs[other] = degree * (degree - 1), degree, -other
            elif lowest[0] > 0 or degree == _WIDE:
                costs[other] = cost(other)
            else:  # no edge was added, so only the pairs with the variable are gone
                costs[other] = missing - 2 * (degree + 1 - len(others)), weight - bits[variable], -other
            heapq.heappush(heap, costs[other])
    return order[::-1], widest


def as_tree(order: Sequence[int], scopes: Scopes) -> tuple[list[int], list[list[int]]]:
    """The order's elimination tree, on which the variables of each constraint lie along one branch.

    The result is the variables depth first, and for each the places of its children. The scopes must be connected.
    """
    rank = {variable: place for place, variable in enumerate(order)}
    later: list[list[int]] = [[] for _ in order]
    for scope in scopes:
        for first, second in itertools.pairwise(sorted(map(rank.__getitem__, scope))):
            later[first].append(second)
    tops = list(range(len(order)))
    children: list[list[int]] = [[] for _ in order]
    for place in reversed(range(len(order))):
        for other in later[place]:
            while tops[other] not in (other, place):
                tops[other], other = place, tops[other]
            if tops[other] != place:
                tops[other] = place
                children[place].append(other)
    visited, stack = [], [0]
    while stack:
        visited.append(stack.pop())
        children[visited[-1]].sort()
        stack += children[visited[-1]][::-1]
    levels = {place: level for level, place in enumerate(visited)}
    return [order[place] for place in visited], [[levels[child] for child in children[place]] for place in visited]


def _by_attachment(scopes: Scopes) -> list[int]:
    """Next comes the variable that brings the begun constraints nearest to being complete."""
    users = _users(scopes)
    score = {variable: 1e-6 * len(constraints) for variable, constraints in users.items()}
    waiting = [len(scope) for scope in scopes]
    heap = [(-value, variable) for variable, value in score.items()]
    heapq.heapify(heap)
    order: dict[int, None] = {}
    while heap:
        variable = heapq.heappop(heap)[1]
        if variable in order:
            continue
        order[variable] = None
        for constraint in users[variable]:
            waiting[constraint] -= 1
            if len(scopes[constraint]) <= _WIDE:
                for other in scopes[constraint]:
                    if other not in order:
                        score[other] += 1 / waiting[constraint]
                        heapq.heappush(heap, (-score[other], other))
    return list(order)


def _depth_first(scopes: Scopes) -> list[int]:
    users, seen = _users(scopes), set()
    order: dict[int, None] = {}
    stack = [max(users, key=lambda variable: len(users[variable]))]
    while stack:
        variable = stack.pop()
        if variable not in order:
            order[variable] = None
            for constraint in sorted(users[variable], key=lambda c: -len(scopes[c])):
                if constraint not in seen:
                    seen.add(constraint)
                    stack.extend(scopes[constraint][::-1])
    return list(order)


def orders(scopes: Scopes, ground: Ground, natural: Callable[[int], Any]) -> Iterator[list[int]]:
    """Candidates, likeliest first. `natural` sorts the variables by their places in their tables."""
    mentioned = list(dict.fromkeys(variable for scope in scopes for variable in scope))
    eliminated, width = _by_least_fill(scopes, ground.sizes) if len(scopes) > 1 else ([], math.inf)
    is_narrow = width <= _NARROW and max(map(len, scopes)) <= _WIDE
    if is_narrow:
        yield eliminated
    if len(scopes) > 1:
        yield sorted(mentioned, key=natural)
    yield mentioned
    yield sorted(mentioned, key=ground.evidence.__contains__)
    if len(scopes) == 1:
        yield sorted(mentioned, key=natural)
        return
    if not is_narrow:
        yield eliminated
    yield _by_attachment(scopes)
    yield _depth_first(scopes)
