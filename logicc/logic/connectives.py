"""What each connective means, in one table.

A meaning is written in a few basic operations, and each stage supplies its own. So the Boolean meaning of a row serves
classical evaluation, the ground formulas of exact inference, and `check`. The graded one serves every t-norm.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

T = TypeVar("T")

# What becomes of a connective when one of its operands gets truer.
RISES, FALLS, EITHER_WAY = 1, -1, 0


class BooleanLogic(Protocol[T]):
    """The basic operations on things that are true or false."""

    def negation(self, a: T, /) -> T: ...
    def conjunction(self, parts: Sequence[T], /) -> T: ...
    def disjunction(self, parts: Sequence[T], /) -> T: ...
    def equivalence(self, a: T, b: T, /) -> T: ...


class GradedLogic(BooleanLogic[T], Protocol[T]):
    """Between 0 and 1, an implication is no longer `~a | b`, so a back end has its own."""

    def implication(self, a: T, b: T, /) -> T: ...


class _BooleanMeaning(Protocol):
    def __call__(self, logic: BooleanLogic[T], parts: Sequence[T], /) -> T: ...


class _GradedMeaning(Protocol):
    def __call__(self, logic: GradedLogic[T], parts: Sequence[T], /) -> T: ...


class Meanings(NamedTuple):
    directions: tuple[int, ...]  # for each operand; the last serves any further ones
    boolean: _BooleanMeaning
    graded: _GradedMeaning

    def direction(self, position: int) -> int:
        return self.directions[min(position, len(self.directions) - 1)]


def _negation(logic: BooleanLogic[T], parts: Sequence[T]) -> T:
    return logic.negation(parts[0])


def _conjunction(logic: BooleanLogic[T], parts: Sequence[T]) -> T:
    return logic.conjunction(parts)


def _disjunction(logic: BooleanLogic[T], parts: Sequence[T]) -> T:
    return logic.disjunction(parts)


def _equivalence(logic: BooleanLogic[T], parts: Sequence[T]) -> T:
    return logic.equivalence(*parts)


def _implication(logic: GradedLogic[T], parts: Sequence[T]) -> T:
    return logic.implication(*parts)


def _not_a_or_b(logic: BooleanLogic[T], parts: Sequence[T]) -> T:
    a, b = parts
    return logic.disjunction([logic.negation(a), b])


def _a_iff_not_b(logic: BooleanLogic[T], parts: Sequence[T]) -> T:
    a, b = parts
    return logic.equivalence(a, logic.negation(b))


def _one_without_the_other(logic: BooleanLogic[T], parts: Sequence[T]) -> T:
    a, b = parts
    return logic.disjunction([logic.conjunction([a, logic.negation(b)]), logic.conjunction([logic.negation(a), b])])


CONNECTIVES = {
    "not": Meanings((FALLS,), boolean=_negation, graded=_negation),
    "and": Meanings((RISES,), boolean=_conjunction, graded=_conjunction),
    "or": Meanings((RISES,), boolean=_disjunction, graded=_disjunction),
    "implies": Meanings((FALLS, RISES), boolean=_not_a_or_b, graded=_implication),
    "iff": Meanings((EITHER_WAY,), boolean=_equivalence, graded=_equivalence),
    "xor": Meanings((EITHER_WAY,), boolean=_a_iff_not_b, graded=_one_without_the_other),
}
_COUNTS = {"at_least": RISES, "at_most": FALLS, "exactly": EITHER_WAY}


def direction(kind: str, position: int) -> int:
    """For an operand of a connective or a count. Anything else, such as a quantifier, rises with its parts."""
    return CONNECTIVES[kind].direction(position) if kind in CONNECTIVES else _COUNTS.get(kind, RISES)
