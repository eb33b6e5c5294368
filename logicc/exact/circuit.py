"""Compiles a ground formula: split what is independent, branch on cut variables, and diagram the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from logicc.budgets import limits
from logicc.errors import LimitError
from logicc.exact import structure
from logicc.exact.diagram import Diagram, OverBudget
from logicc.exact.ground import FALSE, TRUE, Ground

_SMALL = 12  # variables, up to which a part is one diagram
_BALANCE = 0.85  # a cut must leave no piece larger than this share
_GOOD_ENOUGH = 6  # nodes for each value of a variable, at which no other order is tried


@dataclass(eq=False)
class Decisions:
    """A finished diagram."""

    order: Sequence[int]
    nodes: dict[int, tuple[int, tuple[int, ...]]]
    root: int


@dataclass(eq=False)
class Branches:
    """For each value of `variable` that is possible, the independent parts that must then hold."""

    variable: int
    parts: dict[int, list[Any]]


def too_large(what: str) -> LimitError:
    return LimitError(
        f"{what} is past the limit of {limits.diagram_nodes:,} diagram nodes (logicc.limits.diagram_nodes). "
        'Use the default mode="tnorm", or split the rules into several smaller losses.'
    )


class Compilation:
    def __init__(self, ground: Ground, natural: Sequence[Any]) -> None:
        self.ground, self.natural = ground, natural
        self.memo: dict[tuple[int, ...], Any] = {}
        self.budget = limits.diagram_nodes
        self.diagrams = 0

    def all_of(self, formulas: Sequence[int]) -> list[Any] | None:
        """The parts whose product is the formulas' probability; None if they cannot all hold."""
        constraints = self.ground.conjuncts(formulas)
        if FALSE in constraints:
            return None
        parts = []
        for group in structure.independent_parts([self.ground.scope(formula) for formula in constraints]):
            key = tuple([constraints[i] for i in group])
            if key not in self.memo:
                self.memo[key] = self.connected(key)
            if self.memo[key] is FALSE:
                return None
            parts += [self.memo[key]] * (self.memo[key] is not TRUE)
        return parts

    def connected(self, constraints: tuple[int, ...]) -> Any:
        ground = self.ground
        scopes = [ground.scope(formula) for formula in constraints]
        count = len({variable for scope in scopes for variable in scope})
        cuts = structure.cut_variables(scopes) if count > _SMALL and len(scopes) > 1 else {}
        usable = [(rest, v) for v, rest in cuts.items() if ground.sizes[v] == 2 and rest <= _BALANCE * count]
        if not usable:
            return self.diagram(constraints, scopes)
        self.budget -= len(constraints)
        if self.budget < 0:
            raise too_large("The exact form of these rules")
        variable, branches = min(usable)[1], {}
        for value in range(2):
            done: dict[int, int] = {}
            parts = self.all_of([ground.given(formula, variable, value, done) for formula in constraints])
            if parts is not None:
                branches[value] = parts
        return Branches(variable, branches) if branches else FALSE

    def attempt(self, constraints: Sequence[int], order: Sequence[int], budget: int) -> tuple[int, Decisions | None]:
        """How many constraints the budget lasted for, and the diagram if it lasted for all."""
        diagram = Diagram(self.ground, order, min(budget, self.budget))
        try:
            diagram.conjoin(constraints)
        except (OverBudget, RecursionError):
            return diagram.conjoined, None
        finally:
            self.budget -= min(diagram.work, len(diagram.levels)) if diagram.finished else diagram.work // 8
        return diagram.conjoined, Decisions(order, diagram.compacted(), diagram.root)

    def diagram(self, constraints: Sequence[int], scopes: structure.Scopes) -> Any:
        """Every order gets a small budget, then a larger one; the one that got furthest gets all that is left."""
        least = 2000 + 12 * sum(self.ground.sizes[variable] for scope in scopes for variable in scope)
        best: Decisions | None = None
        progress: dict[tuple[int, ...], tuple[int, int]] = {}
        for budget in (least, max(least, limits.diagram_nodes // 10)):
            for order in list(progress) or map(tuple, structure.orders(scopes, self.natural)):
                if progress.get(order, (0, 0))[1] == budget:
                    continue
                reached, found = self.attempt(constraints, order, min(budget, limits.diagram_nodes // 5))
                progress[order] = (reached, budget)
                if found and (best is None or len(found.nodes) < len(best.nodes)):
                    best = found
                if best and len(best.nodes) <= _GOOD_ENOUGH * sum(self.ground.sizes[variable] for variable in order):
                    break
            if best:
                break
        best = best or self.attempt(constraints, max(progress, key=progress.__getitem__), self.budget)[1]
        if best is None:
            raise too_large("The exact form of these rules")
        self.diagrams += best.root > TRUE
        return best if best.root > TRUE else best.root


def minimal_conflict(ground: Ground, natural: Sequence[Any], formulas: Sequence[int]) -> list[int]:
    """The positions of formulas that cannot all hold, though any fewer of them can."""

    def conflict(positions: list[int]) -> bool:
        try:
            return Compilation(ground, natural).all_of([formulas[i] for i in positions]) is None
        except LimitError:
            return False

    def narrowed(kept: list[int], candidates: list[int], grew: bool) -> list[int]:
        if grew and conflict(kept):
            return []
        if len(candidates) == 1:
            return candidates
        first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        needed = narrowed(kept + first, second, True)
        return narrowed(kept + needed, first, bool(needed)) + needed

    return narrowed([], list(range(len(formulas))), False)
