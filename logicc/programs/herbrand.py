"""A program's ground clauses over its Herbrand base, and their meaning. Atoms here are strings."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from functools import cached_property
from typing import NamedTuple

from logicc.budgets import MAX_DEPTH, limits
from logicc.errors import CycleError, LimitError, LogicError
from logicc.programs import graphs
from logicc.programs.syntax import Clause, Term, Variable, nesting, subterms, terms_of, variables_in

Ranges = Mapping[Term, Sequence[str]]  # the ground terms that each variable may be


class GroundClause(NamedTuple):
    head: str
    positive: frozenset[str]
    negative: frozenset[str]


def symbols_in(atoms: Iterable[Term]) -> list[tuple[str, int]]:
    """The constants and function symbols, with their arities."""
    terms = (term for atom in atoms for term, _ in subterms(atom))
    return list(dict.fromkeys((term[0], len(term) - 1) for term in terms if not isinstance(term, Variable)))


def _within_budget(count: int, what: str) -> None:
    if count > limits.ground_clauses:
        raise LimitError(
            f"The program has {count:,} or more {what}, past the limit of {limits.ground_clauses:,} "
            "(logicc.limits.ground_clauses). Use a smaller depth, or layer() if it has no function symbols."
        )


def _applied(name: str, arguments: Sequence[str]) -> str:
    return f"{name}({','.join(arguments)})" if arguments else name


def _instance(term: Term, values: dict[Variable, str]) -> str:
    return values[term] if isinstance(term, Variable) else _applied(term[0], [_instance(t, values) for t in term[1:]])


class Grounding:
    """Atoms nested deeper than `depth` are false. `extra` atoms add their constants and predicates."""

    def __init__(self, clauses: Sequence[Clause], depth: int | None, extra: Sequence[Term] = ()) -> None:
        atoms = [*[atom for clause in clauses for atom in clause.atoms], *extra]
        symbols = symbols_in([*terms_of(clauses), *extra])
        if depth is None and any(arity for _, arity in symbols):
            raise LogicError(
                "The program has function symbols, so its atoms never end. Bound their nesting with depth=."
            )
        if depth is not None and (not isinstance(depth, int) or not 0 <= depth <= MAX_DEPTH):
            raise LimitError(f"depth must be a whole number from 0 to the nesting limit of {MAX_DEPTH}, not {depth!r}.")
        self.depth = depth or 0
        self.terms = [[name for name, arity in symbols if not arity]]  # those up to each depth
        for _ in range(self.depth):
            _within_budget(sum(len(self.terms[-1]) ** arity for _, arity in symbols), "terms")
            made = (
                _applied(name, parts)
                for name, arity in symbols
                for parts in itertools.product(self.terms[-1], repeat=arity)
            )
            self.terms.append(list(dict.fromkeys([*self.terms[-1], *made])))
        predicates = dict.fromkeys((atom[0], len(atom) - 1) for atom in atoms)
        ranges = [self.ranges(clause) for clause in clauses]
        _within_budget(sum(len(self.terms[-1]) ** arity for _, arity in predicates), "atoms")
        _within_budget(sum(math.prod(map(len, values.values())) for values in ranges), "ground clauses")
        _within_budget(sum(map(self.wildcard_atoms, clauses, ranges)), "literals that a `_` under `not` stands for")
        self.base = [
            _applied(name, parts)
            for name, arity in predicates
            for parts in itertools.product(self.terms[-1], repeat=arity)
        ]
        self.by_head: dict[str, list[GroundClause]] = {atom: [] for atom in self.base}
        self.clauses = list(
            dict.fromkeys(c for clause, values in zip(clauses, ranges) for c in self.instances(clause, values))
        )
        for ground in self.clauses:
            self.by_head[ground.head].append(ground)

    def ranges(self, clause: Clause) -> Ranges:
        """For each variable, the terms that keep the head and the positive literals within the depth."""
        needed = (clause.head, *clause.positive)
        if clause.fails or max(map(nesting, needed)) > self.depth:
            return {None: []}
        deepest = dict.fromkeys(variables_in(*needed), 0)
        for term, depth in (found for atom in needed for found in subterms(atom)):
            if isinstance(term, Variable):
                deepest[term] = max(deepest[term], depth)
        return {variable: self.terms[self.depth - depth] for variable, depth in deepest.items()}

    def wildcard_atoms(self, clause: Clause, ranges: Ranges) -> int:
        counts = [len(clause.wildcards(atom)) for atom in clause.negative]
        return math.prod(map(len, ranges.values())) * sum(len(self.terms[-1]) ** n for n in counts if n)

    def instances(self, clause: Clause, ranges: Ranges) -> Iterable[GroundClause]:
        wildcards = {atom: clause.wildcards(atom) for atom in clause.negative}
        for terms in itertools.product(*ranges.values()):
            values = dict(zip(ranges, terms))
            if any(_instance(left, values) == _instance(right, values) for _, left, right in clause.different):
                continue
            negative = [
                _instance(atom, {**values, **dict(zip(variables, choice))})
                for atom, variables in wildcards.items()
                for choice in itertools.product(self.terms[-1], repeat=len(variables))
            ]
            yield GroundClause(
                _instance(clause.head, values),
                frozenset([_instance(atom, values) for atom in clause.positive]),
                frozenset(filter(self.by_head.__contains__, negative)),
            )

    def step(self, true: AbstractSet[str]) -> set[str]:
        return consequences(self.clauses, true)

    @cached_property
    def graph(self) -> dict[str, list[str]]:
        return {
            head: sorted({a for c in clauses for a in c.positive | c.negative})
            for head, clauses in self.by_head.items()
        }

    def levels(self) -> dict[str, int]:
        levels: dict[str, int] = {}
        for first, *others in graphs.components(self.graph):
            inside = set(self.graph[first]) & {first, *others}
            if inside:
                raise self.cycle_error("No level mapping exists", first, min(inside))
            levels[first] = 1 + max([levels[atom] for atom in self.graph[first]], default=0)
        return {atom: levels[atom] for atom in sorted(self.base, key=levels.__getitem__)}

    def cycle_error(self, problem: str, start: str, second: str) -> CycleError:
        cycle = graphs.cycle_through(self.graph, start, second)
        return CycleError(f"{problem}: {' depends on '.join([*cycle, start])}. Break that cycle.", tuple(cycle))

    def model(self) -> set[str]:
        true: set[str] = set()
        for component in map(set, graphs.components(self.graph)):
            clauses = [clause for atom in component for clause in self.by_head[atom]]
            if cyclic := sorted((c.head, atom) for c in clauses for atom in c.negative & component):
                found = self.supported_models()
                if len(found) == 1:
                    return found[0]
                how_many = "several supported models" if found else "no supported model"
                raise self.cycle_error(
                    f"The program has {how_many}, and is not stratified: through a negation", *cyclic[0]
                )
            _derive([clause for clause in clauses if clause.negative.isdisjoint(true)], true)
        return true

    def supported_models(self) -> list[set[str]]:
        """Up to two, by assuming values and following what they imply."""
        users: dict[str, list[str]] = {atom: [] for atom in self.base}
        for head, atoms in self.graph.items():
            for atom in atoms:
                users[atom].append(head)
        models: list[set[str]] = []
        stack: list[tuple[dict[str, bool], list[str]]] = [({}, list(self.base))]
        work = 0
        while stack and len(models) < 2:
            values, waiting = stack.pop()
            while waiting:
                atom = waiting.pop()
                work += 1 + len(self.by_head[atom])
                implied = _implied(self.by_head[atom], values)
                if implied is not None and atom not in values:
                    values[atom] = implied
                    waiting += users[atom]
                elif implied not in (None, values.get(atom)):
                    break
            else:
                undecided = next((atom for atom in self.base if atom not in values), None)
                if undecided is None:
                    models.append({atom for atom, value in values.items() if value})
                else:
                    stack += [({**values, undecided: value}, [undecided, *users[undecided]]) for value in (False, True)]
            work += len(values) // 8
            _within_budget(work // 10, "steps in the search for a supported model")
        return models


def _implied(clauses: Sequence[GroundClause], values: dict[str, bool]) -> bool | None:
    """True if some body holds, false if none can, and otherwise None."""
    result: bool | None = False
    for _, positive, negative in clauses:
        literals = [values.get(atom) for atom in positive] + [
            None if a not in values else not values[a] for a in negative
        ]
        if all(literals):
            return True
        if False not in literals:
            result = None
    return result


def _derive(clauses: Sequence[GroundClause], true: set[str]) -> None:
    """Add the least set of heads that follows, in linear time."""
    missing = [set(clause.positive) - true for clause in clauses]
    waiting_for: dict[str, list[int]] = {}
    for position, atoms in enumerate(missing):
        for atom in atoms:
            waiting_for.setdefault(atom, []).append(position)
    derived = [clause.head for clause, atoms in zip(clauses, missing) if not atoms]
    for head in derived:
        true.add(head)
        for position in waiting_for.pop(head, ()):
            missing[position].discard(head)
            if not missing[position]:
                derived.append(clauses[position].head)


def consequences(clauses: Iterable[GroundClause], true: AbstractSet[str]) -> set[str]:
    return {head for head, positive, negative in clauses if positive <= true and negative.isdisjoint(true)}
