"""Dependency graphs, over ground atoms or over predicates."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

_Vertex = TypeVar("_Vertex", bound=Hashable)


def components(graph: Mapping[_Vertex, Iterable[_Vertex]]) -> Iterator[list[_Vertex]]:
    """The strongly connected components, each after all that it depends on (Tarjan's algorithm)."""
    low: dict[_Vertex, float] = {}
    open_nodes: list[_Vertex] = []
    for root in graph:
        if root in low:
            continue
        low[root] = 0
        open_nodes.append(root)
        stack = [(root, 0, iter(graph[root]))]
        while stack:
            node, position, neighbours = stack[-1]
            for other in neighbours:
                if other not in low:
                    low[other] = len(open_nodes)
                    stack.append((other, len(open_nodes), iter(graph[other])))
                    open_nodes.append(other)
                    break
                low[node] = min(low[node], low[other])
            else:
                stack.pop()
                if low[node] == position:
                    component, open_nodes[position:] = open_nodes[position:], []
                    low.update(dict.fromkeys(component, float("inf")))
                    yield component
                else:
                    low[stack[-1][0]] = min(low[stack[-1][0]], low[node])


def cycle_through(graph: Mapping[_Vertex, Iterable[_Vertex]], start: _Vertex, second: _Vertex) -> list[_Vertex]:
    """A shortest cycle that begins with the edge from `start` to `second`, which are in one component."""
    came_from, queue = {second: start}, [second]
    for node in queue:
        for other in graph[node]:
            if other not in came_from:
                came_from[other] = node
                queue.append(other)
    cycle = [came_from[start]]
    while cycle[-1] != start:
        cycle.append(came_from[cycle[-1]])
    return cycle[::-1]
