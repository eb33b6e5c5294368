"""Ground formulas over variables with finitely many values. A formula is its position in a table."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

FALSE, TRUE = 0, 1


class Ground:
    """Entries are ("is", variable, value), ("not", f), ("and", fs), ("or", fs), ("iff", fs),
    ("count", fs, least, most) and ("linear", ((variable, coefficient), ...), is_equation, bound).
    """

    def __init__(self) -> None:
        self.entries: list[tuple[Any, ...]] = [("false",), ("true",)]
        self.positions: dict[tuple[Any, ...], int] = {}
        self.variables: dict[Hashable, int] = {}
        self.sizes: list[int] = []
        self._scopes: dict[int, tuple[int, ...]] = {}

    def variable(self, key: Hashable, size: int) -> int:
        if key not in self.variables:
            self.variables[key] = len(self.sizes)
            self.sizes.append(size)
        return self.variables[key]

    def add(self, *entry: Any) -> int:
        position = self.positions.get(entry)
        if position is None:
            position = self.positions[entry] = len(self.entries)
            self.entries.append(entry)
        return position

    def negation(self, formula: int) -> int:
        if formula <= TRUE:
            return TRUE - formula
        entry = self.entries[formula]
        return entry[1] if entry[0] == "not" else self.add("not", formula)

    def junction(self, kind: str, formulas: Iterable[int]) -> int:
        neutral = TRUE if kind == "and" else FALSE
        parts = tuple([formula for formula in dict.fromkeys(formulas) if formula != neutral])
        if TRUE - neutral in parts:
            return TRUE - neutral
        return self.add(kind, parts) if len(parts) > 1 else parts[0] if parts else neutral

    def equivalence(self, a: int, b: int) -> int:
        a, b = sorted((a, b))
        return self.add("iff", (a, b)) if a > TRUE else b if a == TRUE else self.negation(b)

    def count(self, formulas: Sequence[int], least: int, most: int) -> int:
        known, open_parts = formulas.count(TRUE), tuple([formula for formula in formulas if formula > TRUE])
        least, most = max(least - known, 0), min(most - known, len(open_parts))
        if least > most:
            return FALSE
        return TRUE if (least, most) == (0, len(open_parts)) else self.add("count", open_parts, least, most)

    def scope(self, formula: int) -> tuple[int, ...]:
        """The variables in a formula, in order of first use; in a linear one, by size of coefficient."""
        if formula not in self._scopes:
            kind, *rest = self.entries[formula]
            if kind == "is":
                found = [rest[0]]
            elif kind == "linear":
                found = [variable for variable, _ in rest[0]]
            else:
                parts = () if formula <= TRUE else rest[:1] if kind == "not" else rest[0]
                found = [variable for part in parts for variable in self.scope(part)]
            self._scopes[formula] = tuple(dict.fromkeys(found))
        return self._scopes[formula]

    def conjuncts(self, formulas: Iterable[int]) -> list[int]:
        found: dict[int, None] = {}
        stack, seen = list(formulas)[::-1], {TRUE}
        while stack:
            formula = stack.pop()
            if formula not in seen:
                seen.add(formula)
                entry = self.entries[formula]
                if entry[0] == "and":
                    stack.extend(entry[1][::-1])
                elif entry[0] == "not" and self.entries[entry[1]][0] == "or":
                    stack.extend([self.negation(part) for part in self.entries[entry[1]][1][::-1]])
                else:
                    found[formula] = None
        return list(found)

    def given(self, formula: int, variable: int, value: int, done: dict[int, int]) -> int:
        """The formula with a variable fixed."""
        if formula not in done and variable in self.scope(formula):
            kind, first, *rest = self.entries[formula]
            if kind == "is":
                result = TRUE if rest[0] == value else FALSE
            elif kind == "not":
                result = self.negation(self.given(first, variable, value, done))
            elif kind == "linear":
                others = tuple([term for term in first if term[0] != variable])
                result = self.linear(others, rest[0], rest[1] - dict(first)[variable] * value)
            else:
                parts = [self.given(part, variable, value, done) for part in first]
                if kind == "count":
                    result = self.count(parts, *rest)
                else:
                    result = self.equivalence(*parts) if kind == "iff" else self.junction(kind, parts)
            done[formula] = result
        return done.get(formula, formula)

    def linear(self, terms: Iterable[tuple[int, int]], is_equation: bool, bound: int) -> int:
        """Σ coefficient · value is equal to `bound`, or at most that."""
        merged: dict[int, int] = {}
        for variable, coefficient in terms:
            merged[variable] = merged.get(variable, 0) + coefficient
        ordered = tuple(sorted((term for term in merged.items() if term[1]), key=lambda term: abs(term[1])))
        if not ordered:
            return TRUE if bound == 0 or bound > 0 and not is_equation else FALSE
        return self.add("linear", ordered, is_equation, bound)
