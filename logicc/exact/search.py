"""Compiles a conjunction of small diagrams from the top down, and splits it wherever its parts become independent.

A state is the set of the diagrams' nodes that are begun and not yet finished: all that later variables need to know of
earlier ones. The variables lie on a tree, so the number of states follows the treewidth of the rules.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from logicc.exact.diagram import BITS_PER_UNIT, Diagram, overlaps
from logicc.exact.ground import FALSE, TRUE, Values, members
from logicc.exact.sums import Sums

State = int  # a bit for each node, counted from the first of the place at hand
Outcome = tuple[State, tuple[int, ...]]  # of a value: the nodes that follow, and the factors that are due
Branches = list[tuple[Values, Outcome]]
Weigher = Callable[[int, Values], int]  # from a level and some of its variable's values to their term


class Place:
    """A point of the tree, and the states in which it is reached. This plain kind is where a branch ends."""

    def __init__(self, first: int) -> None:
        self.first = first  # the number of the first node at it or below it
        self.states: dict[State, None] = {}
        self.explored = 0
        self.terms: dict[State, int] = {}
        self.busy: Place | None = None  # the next one that has work even in a state with no node there, if not this


Move = tuple[Values, Place, State, tuple[int, ...]]  # where some values lead, and the factors that they make due


class Choice(Place):
    below: Place

    def __init__(self, first: int, level: int, edges: list[Branches], opening: Branches) -> None:
        super().__init__(first)
        self.level, self.edges = level, edges
        self.branches = {0: opening}  # for each set of this place's own nodes
        self.moves: list[list[Move]] = []  # for each state

    def branches_of(self, own: State) -> Branches:
        last = own.bit_length() - 1
        earlier = self.branches.get(own ^ 1 << last)
        if earlier is None:
            found = _together([self.branches[0], *[self.edges[node] for node in members(own)]])
        else:
            found = _both(earlier, self.edges[last])
        self.branches[own] = found
        return found


class Fork(Place):
    left: Place
    right: Place


def _both(first: Branches, second: Branches) -> Branches:
    found = [(values, (a[0] | b[0], a[1] + b[1])) for values, a, b in overlaps(first, second)]
    if len(found) < 3:
        return found
    merged: dict[Outcome, Values] = {}
    for values, outcome in found:
        merged[outcome] = merged.get(outcome, 0) | values
    return [(values, outcome) for outcome, values in merged.items()]


def _together(parts: list[Branches]) -> Branches:
    while len(parts) > 1:
        parts = [*map(_both, parts[::2], parts[1::2]), *parts[len(parts) & ~1 :]]
    return parts[0]


class Search:
    """`children` has the levels below each level. They are numbered depth first, from 0.

    `given` are further nodes that a first state may hold.
    """

    def __init__(
        self,
        diagram: Diagram,
        constraints: Sequence[int],
        children: Sequence[Sequence[int]],
        given: Iterable[int] = (),
        domains: Mapping[int, Values] | None = None,
    ) -> None:
        self.diagram, self.children = diagram, children
        levels = diagram.levels
        followers = [child for node in constraints for _, child in diagram.edges[node]]
        self.nodes = sorted(diagram.below([*followers, *given]), key=levels.__getitem__)
        self.numbers = {node: number for number, node in enumerate(self.nodes)}
        self.firsts = [0] * (diagram.bottom + 1)
        for node in self.nodes:
            self.firsts[levels[node] + 1] += 1
        for level in range(diagram.bottom):
            self.firsts[level + 1] += self.firsts[level]
        self.starting: dict[int, list[int]] = {}
        for node in constraints:
            self.starting.setdefault(levels[node], []).append(node)
        self.domains = domains or {}
        self.choices: list[Choice] = []
        self.places: list[Place] = []
        self.exit = self.laid_out()

    def laid_out(self) -> Place:
        """Makes the places, each before those below it. The result is where the last branch ends."""
        self.choices = [self.choice(level) for level in range(len(self.children))]
        forks: dict[int, list[Place]] = {}

        end = Place(self.firsts[len(self.children)])
        for choice, below in zip(self.choices, self.children):
            choice.below = self.joined(below, forks) if below else end
        self.places = [place for choice in self.choices for place in (*forks.get(choice.level, ()), choice)]
        evidence, order = self.diagram.ground.evidence, self.diagram.order
        for choice in reversed(self.choices):  # the weights of evidence add up to 1, so a path may skip it
            if order[choice.level] in evidence and choice.level not in self.starting:
                choice.busy = choice.below.busy or choice.below
        return end

    def joined(self, levels: Sequence[int], forks: dict[int, list[Place]]) -> Place:
        if len(levels) == 1:
            return self.choices[levels[0]]
        fork, half = Fork(self.firsts[levels[0]]), len(levels) // 2
        forks.setdefault(levels[0], []).append(fork)
        fork.left, fork.right = self.joined(levels[:half], forks), self.joined(levels[half:], forks)
        return fork

    def choice(self, level: int) -> Choice:
        diagram, first, last, numbers = self.diagram, self.firsts[level], self.firsts[level + 1], self.numbers
        edges = [
            [
                (values, (1 << numbers[child] - last, ()) if child in numbers else (0, (child,) * (child != TRUE)))
                for values, child in diagram.edges[node]
            ]
            for node in (*self.nodes[first:last], *self.starting.get(level, ()))
        ]
        own, opening = edges[: last - first], edges[last - first :]
        if not opening or level in self.domains:
            opening.append([(self.domains.get(level, diagram.every[level]), (0, ()))])
        return Choice(first, level, own, _together(opening))

    def state_of(self, nodes: Iterable[int]) -> State:
        return sum([1 << self.numbers[node] for node in set(nodes)])

    def nodes_of(self, state: State, place: Place) -> list[int]:
        return [self.nodes[place.first + number] for number in members(state)]

    def explore(self, states: Iterable[State]) -> None:
        """Finds all that follows from further first states."""
        self.places[0].states.update(dict.fromkeys(states))
        budget = self.diagram.budget
        for place in self.places:
            fresh = list(place.states)[place.explored :]
            place.explored += len(fresh)
            if isinstance(place, Choice):
                self.branch(place, fresh)
            elif isinstance(place, Fork) and fresh:
                width = place.right.first - place.first
                budget.spend(len(fresh) * (1 + max(fresh).bit_length() / BITS_PER_UNIT))
                place.left.states.update(dict.fromkeys([state & (1 << width) - 1 for state in fresh]))
                place.right.states.update(dict.fromkeys([state >> width for state in fresh]))

    def branch(self, place: Choice, states: list[State]) -> None:
        count, below, known, budget = len(place.edges), place.below, place.branches, self.diagram.budget
        own_bits, reached = (1 << count) - 1, below.states
        for state in states:
            own, rest = state & own_bits, state >> count
            branches = known[own] if own in known else place.branches_of(own)
            moves = []
            for values, (nodes, factors) in branches:
                if below.busy is None:
                    reached[following := rest | nodes] = None
                    moves.append((values, below, following, factors))
                else:
                    moves.append((values, *self.entered(below, rest | nodes), factors))
            place.moves.append(moves)
            budget.spend(1 + len(moves) * (0.125 + state.bit_length() / BITS_PER_UNIT))

    def entered(self, place: Place, state: State) -> tuple[Place, State]:
        """The first place from here on that has work to do, and the state as it counts it."""
        target = place.busy or place
        if state:
            number = place.first + (state & -state).bit_length() - 1
            if number < target.first:
                target = self.choices[self.diagram.levels[self.nodes[number]]]
        state >>= target.first - place.first
        target.states[state] = None
        return target, state

    def add_up(self, sums: Sums, weigh: Weigher, at_exit: Callable[[State], int]) -> dict[State, int]:
        """The term of each first state."""
        self.exit.terms = {state: at_exit(state) for state in self.exit.states}
        for place in reversed(self.places):
            if isinstance(place, Choice):
                self.add_up_choice(place, sums, weigh)
            elif isinstance(place, Fork):
                width, left, right = place.right.first - place.first, place.left.terms, place.right.terms
                place.terms = {s: sums.total(((left[s & (1 << width) - 1], right[s >> width]),)) for s in place.states}
        return self.places[0].terms

    def add_up_choice(self, place: Choice, sums: Sums, weigh: Weigher) -> None:
        weights: dict[Values, int] = {}
        for state, moves in zip(place.states, place.moves):
            merged: dict[tuple[int, tuple[int, ...]], Values] = {}
            for values, below, following, factors in moves:
                if term := below.terms[following]:
                    merged[term, factors] = merged.get((term, factors), 0) | values
            pairs = []
            for (term, factors), values in merged.items():
                weight = weights.get(values) or weights.setdefault(values, weigh(place.level, values))
                if factors:  # the other two are shared by all the states that this value leads on from
                    pairs.append((self.scores(sums, factors), sums.total(((weight, term),))))
                else:
                    pairs.append((weight, term))
            place.terms[state] = sums.total(tuple(pairs))

    def scores(self, sums: Sums, terminals: Iterable[int]) -> int:
        return sums.product([sums.leaf(self.diagram.factors[terminal]) for terminal in terminals])


class Walk(Search):
    """For a single diagram, whose nodes serve as the states. One that is wide would make sets of them costly."""

    def __init__(self, diagram: Diagram, root: int) -> None:
        self.diagram, self.exit = diagram, Place(0)
        self.choices = [Choice(0, level, [], []) for level in range(diagram.bottom)]
        self.places = [*self.choices]
        stops, busy = [*self.places, self.exit], diagram.bottom
        following = [0] * diagram.bottom  # the next level that is no evidence
        for level in reversed(range(diagram.bottom)):
            following[level], busy = busy, busy if diagram.order[level] in diagram.ground.evidence else level
        self.places[0].states[0] = None
        for level, choice in enumerate(self.choices):
            for state in choice.states:
                moves: list[Move] = []
                for values, child in diagram.split(state or root, level):
                    if child != FALSE:
                        factors = (child,) if child in diagram.factors else ()
                        below = stops[min(diagram.levels[child], following[level])]
                        below.states[TRUE if factors else child] = None
                        moves.append((values, below, TRUE if factors else child, factors))
                choice.moves.append(moves)
            diagram.budget.spend(len(choice.states) / 2)


def constraints_of(diagram: Diagram, hard: Sequence[int], scores: Sequence[int], as_one: bool) -> list[int] | None:
    """A node for each score, and one for all the formulas that have the same variables. None if one is false."""
    groups: dict[frozenset[int], list[int]] = {}
    for formula in hard:
        groups.setdefault(frozenset(() if as_one else diagram.ground.scope(formula)), []).append(diagram.build(formula))
    nodes = [group[0] if len(group) == 1 else diagram.joined("and", group) for group in groups.values()]
    return None if FALSE in nodes else [node for node in (*nodes, *map(diagram.build, scores)) if node != TRUE]
