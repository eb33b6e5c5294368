"""A reduced multi-valued decision diagram, built within a budget of work."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from logicc.exact.ground import FALSE, TRUE, Ground


class OverBudget(Exception):
    pass


class Diagram:
    """Nodes are numbers. Each has the level of its variable in `order`, and a child for each value."""

    def __init__(self, ground: Ground, order: Sequence[int], budget: int) -> None:
        self.ground, self.order, self.budget = ground, order, budget
        self.level_of = {variable: level for level, variable in enumerate(order)}
        self.sizes = [ground.sizes[variable] for variable in order]
        self.levels = [len(order), len(order)]
        self.children: list[tuple[int, ...]] = [(), ()]
        self.unique: dict[tuple[int, tuple[int, ...]], int] = {}
        self.choices: dict[tuple[int, int, int], int] = {}
        self.conjunctions: dict[tuple[int, int], int] = {}
        self.built: dict[int, int] = {FALSE: FALSE, TRUE: TRUE}
        self.work = self.conjoined = 0
        self.root, self.finished = TRUE, False

    def node(self, level: int, children: tuple[int, ...]) -> int:
        self.work += 1 + len(children) // 8
        if self.work > self.budget:
            raise OverBudget
        if children.count(children[0]) == len(children):
            return children[0]
        node = self.unique.get((level, children))
        if node is None:
            node = self.unique[level, children] = len(self.levels)
            self.levels.append(level)
            self.children.append(children)
        return node

    def choose(self, test: int, then: int, otherwise: int) -> int:
        """If, then, else: every connective is a case of this."""
        if test <= TRUE:
            return then if test else otherwise
        then, otherwise = TRUE if then == test else then, FALSE if otherwise == test else otherwise
        if then == otherwise:
            return then
        if then == TRUE and otherwise == FALSE:
            return test
        if otherwise == FALSE:
            return self.both(test, then)
        result = self.choices.get((test, then, otherwise))
        if result is None:
            levels, children = self.levels, self.children
            level = min(levels[test], levels[then], levels[otherwise])
            size = self.sizes[level]
            branches = zip(
                children[test] if levels[test] == level else (test,) * size,
                children[then] if levels[then] == level else (then,) * size,
                children[otherwise] if levels[otherwise] == level else (otherwise,) * size,
            )
            made = []
            for a, b, c in branches:
                made.append((b if a else c) if a <= TRUE else self.choose(a, b, c))
            result = self.choices[test, then, otherwise] = self.node(level, tuple(made))
        return result

    def both(self, a: int, b: int) -> int:
        """`choose(a, b, FALSE)` for two nodes that are neither true nor false. Most of the work is here."""
        if a == b:
            return a
        result = self.conjunctions.get((a, b))
        if result is None:
            levels, children = self.levels, self.children
            level = levels[a] if levels[a] < levels[b] else levels[b]
            left = children[a] if levels[a] == level else (a,) * self.sizes[level]
            right = children[b] if levels[b] == level else (b,) * self.sizes[level]
            made = []
            for x, y in zip(left, right):
                made.append(x and y and (y if x == TRUE else x if y == TRUE else self.both(x, y)))
            result = self.conjunctions[a, b] = self.node(level, tuple(made))
        return result

    def conjoin(self, formulas: Sequence[int]) -> None:
        """From the bottom up, so that each step touches only the top of what is there."""
        for _, nodes in itertools.groupby(self.bottom_up(formulas), self.levels.__getitem__):
            group = TRUE  # constraints that start at one level are small together, so the root is walked once
            for node in nodes:
                group = self.choose(node, group, FALSE)
                self.conjoined += 1
            self.root = self.choose(group, self.root, FALSE)
        self.finished = True

    def bottom_up(self, formulas: Sequence[int]) -> list[int]:
        nodes = []
        for formula in formulas:
            nodes.append(self.build(formula))
        return sorted(nodes, key=self.levels.__getitem__, reverse=True)

    def build(self, formula: int) -> int:
        if formula in self.built:
            return self.built[formula]
        kind, first, *rest = self.ground.entries[formula]
        if kind == "is":
            level = self.level_of[first]
            node = self.node(level, (FALSE,) * rest[0] + (TRUE,) + (FALSE,) * (self.sizes[level] - rest[0] - 1))
        elif kind == "not":
            node = self.choose(self.build(first), FALSE, TRUE)
        elif kind == "linear":
            node = self.linear(first, *rest)
        elif kind == "count":
            node = self.count(self.bottom_up(first), *rest)
        elif kind == "iff":
            a, b = self.build(first[0]), self.build(first[1])
            node = self.choose(a, b, self.choose(b, FALSE, TRUE))
        else:
            node = TRUE if kind == "and" else FALSE
            for part in self.bottom_up(first):
                node = self.choose(part, node, FALSE) if kind == "and" else self.choose(part, TRUE, node)
        self.built[formula] = node
        return node

    def count(self, nodes: list[int], least: int, most: int) -> int:
        cap = least if most >= len(nodes) else most + 1  # counts from here up are alike
        after = [TRUE if least <= count <= most else FALSE for count in range(cap + 1)]
        for done, node in enumerate(nodes, 1):
            reachable = range(max(0, least - done), min(cap, len(nodes) - done + 1))
            after[reachable.start : reachable.stop] = [self.choose(node, after[c + 1], after[c]) for c in reachable]
        return after[0]

    def linear(self, terms: Sequence[tuple[int, int]], is_equation: bool, bound: int) -> int:
        """Memoised on what is left of the bound. Pruning by range and divisibility finds a sum's carries."""
        steps = sorted((self.level_of[variable], coefficient) for variable, coefficient in terms)
        rests = [(0, 0, 0)]  # of the terms still to come: least, most and common divisor
        for level, coefficient in reversed(steps):
            low, high, divisor = rests[-1]
            reach = coefficient * (self.sizes[level] - 1)
            rests.append((low + min(reach, 0), high + max(reach, 0), math.gcd(divisor, coefficient)))
        rests.reverse()
        memo: dict[tuple[int, int], int] = {}

        def visit(position: int, left: int) -> int:
            low, high, divisor = rests[position]
            if left < low or is_equation and (left > high or divisor and left % divisor):
                return FALSE
            if position == len(steps) or not is_equation and left >= high:
                return TRUE
            key = (position, left - left % divisor)
            if key not in memo:
                level, coefficient = steps[position]
                children = []
                for value in range(self.sizes[level]):
                    children.append(visit(position + 1, key[1] - coefficient * value))
                memo[key] = self.node(level, tuple(children))
            return memo[key]

        return visit(0, bound)

    def compacted(self) -> dict[int, tuple[int, tuple[int, ...]]]:
        """The level and children of each node that the root reaches."""
        nodes, stack = {}, [self.root]
        while stack:
            node = stack.pop()
            if node > TRUE and node not in nodes:
                nodes[node] = (self.levels[node], self.children[node])
                stack.extend(self.children[node])
        return nodes
