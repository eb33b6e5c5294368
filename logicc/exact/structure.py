"""What the graph of variables and constraints says: independent parts, cut variables and good orders."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence

Scopes = Sequence[tuple[int, ...]]  # the variables of each constraint
_WIDE = 32  # a constraint over more variables says little about which of them belong together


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


def cut_variables(scopes: Scopes) -> dict[int, int]:
    """Each variable whose removal splits the graph, with the number of variables in the largest piece left."""
    users = _users(scopes)
    depth, low, below = {~0: 0}, {~0: 0}, {~0: 0}  # constraint c is the node ~c
    pieces: dict[int, list[int]] = {}
    stack = [(~0, iter(scopes[0]))]
    while stack:
        node, neighbours = stack[-1]
        for other in neighbours:
            if other not in depth:
                depth[other] = low[other] = len(stack)
                below[other] = int(other >= 0)
                stack.append((other, iter([~c for c in users[other]] if other >= 0 else scopes[~other])))
                break
            low[node] = min(low[node], depth[other])
        else:
            stack.pop()
            if stack:
                parent = stack[-1][0]
                low[parent], below[parent] = min(low[parent], low[node]), below[parent] + below[node]
                if parent >= 0 and low[node] >= depth[parent]:
                    pieces.setdefault(parent, []).append(below[node])
    return {variable: max(*sizes, len(users) - 1 - sum(sizes)) for variable, sizes in pieces.items()}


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


def orders(scopes: Scopes, natural: Sequence[object]) -> Iterator[list[int]]:
    """Candidates, likeliest first. `natural` sorts the variables by their places in their tables."""
    mentioned = list(dict.fromkeys(variable for scope in scopes for variable in scope))
    if len(scopes) > 1:
        yield sorted(mentioned, key=natural.__getitem__)  # type: ignore[arg-type]
    yield mentioned
    if len(scopes) > 1:
        yield _by_attachment(scopes)
        yield _depth_first(scopes)
    else:
        yield sorted(mentioned, key=natural.__getitem__)  # type: ignore[arg-type]
