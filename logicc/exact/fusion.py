"""Turns a circuit into sums of paths, with neighbouring levels of each diagram fused into one table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from logicc.exact.circuit import Branches, Decisions
from logicc.exact.ground import FALSE, TRUE

# A factor is (variable, value), or the number of an earlier sum. A path is a product of factors.
Path = tuple[Any, ...]
_LONGEST = 128  # levels in one table
_FACTORS_PER_PATH = 48  # the width of a matrix product that costs as much as a path's share of a log-sum-exp


class Sums:
    """`sums[-1]` is the probability. `overhead` is the cost of one more layer, counted in paths."""

    def __init__(self, parts: Sequence[Any], overhead: float) -> None:
        self.overhead = overhead
        self.sums: list[list[Path]] = []
        self.numbers: dict[Any, int] = {}
        root = tuple([self.part(part) for part in parts])
        if root != (len(self.sums) - 1,):
            self.sums.append([root])

    def add(self, key: Any, paths: list[Path]) -> int:
        self.numbers[key] = len(self.sums)
        self.sums.append(paths)
        return self.numbers[key]

    def part(self, part: Decisions | Branches) -> int:
        if part in self.numbers:
            return self.numbers[part]
        if isinstance(part, Branches):
            cases = part.parts.items()
            return self.add(part, [((part.variable, value), *[self.part(p) for p in parts]) for value, parts in cases])
        edges = {node: _edges(children) for node, (_, children) in part.nodes.items()}
        for sources, end in reversed(list(self.segments(part, edges))):
            for source in sources:
                self.add((part, source), self.paths(part, edges, source, end))
        self.numbers[part] = self.numbers[part, part.root]
        return self.numbers[part]

    def segments(self, diagram: Decisions, edges: dict[int, Any]) -> Iterator[tuple[list[int], int]]:
        """The nodes at which each table starts, and the level before which it ends: the cheapest per level."""
        at_level: list[list[int]] = [[] for _ in diagram.order]
        for node, (level, _) in diagram.nodes.items():
            at_level[level].append(node)
        frontier, start = {diagram.root}, 0
        while frontier:
            counts: dict[int, int] = {}  # of the paths that end at each node
            paths = factors = 0
            best: tuple[float, int, set[int]] | None = None
            for level in range(start, min(start + _LONGEST, len(at_level))):
                for node in at_level[level]:
                    arriving = counts.pop(node, 0)
                    leaving = arriving + (node in frontier)
                    paths += leaving * len(edges[node]) - arriving
                    for child, _ in edges[node]:
                        counts[child] = counts.get(child, 0) + leaving
                factors += max([len(edges[node]) for node in at_level[level]], default=0)
                cost = self.overhead + paths * (1 + factors / _FACTORS_PER_PATH) + 4 * len(counts)
                # After the last level no further layer has to be paid for.
                rate = (cost - self.overhead / 2 * (level + 1 == len(at_level))) / (level + 1 - start)
                if best is None or rate <= best[0]:
                    best = rate, level + 1, set(counts)
                elif rate > 3 * best[0]:
                    break
            assert best is not None
            _, start, reached = best
            sources = sorted(node for node in frontier if diagram.nodes[node][0] < start)
            yield sources, start
            frontier = (frontier - set(sources) | reached) - {TRUE}

    def paths(self, diagram: Decisions, edges: dict[int, Any], source: int, end: int) -> list[Path]:
        paths: list[Path] = []
        stack: list[tuple[int, Path]] = [(source, ())]
        while stack:
            node, path = stack.pop()
            if node == TRUE or diagram.nodes[node][0] >= end:
                paths.append(path if node == TRUE else (*path, self.numbers[diagram, node]))
                continue
            variable = diagram.order[diagram.nodes[node][0]]
            stack += [(child, (*path, self.any_of(variable, values))) for child, values in edges[node]]
        return paths

    def any_of(self, variable: int, values: tuple[int, ...]) -> Any:
        """One factor for all the values that lead to one child."""
        if len(values) == 1:
            return variable, values[0]
        if (variable, values) not in self.numbers:
            self.add((variable, values), [((variable, value),) for value in values])
        return self.numbers[variable, values]


def _edges(children: tuple[int, ...]) -> list[tuple[int, tuple[int, ...]]]:
    values: dict[int, list[int]] = {}
    for value, child in enumerate(children):
        if child != FALSE:
            values.setdefault(child, []).append(value)
    return [(child, tuple(group)) for child, group in values.items()]
