"""What a back end hands to the compiler: operators, as plain data, and the laws that they obey.

The compiler never asks which back end it has. Each rewrite asks an operator for the law that it needs, and
`compiler/semantics/connectives.py` has the arithmetic of each meaning.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any

from torch import Tensor


class Basic(Enum):
    PRODUCT = auto()
    EITHER = auto()  # 1 - Π(1 - v)
    MIN = auto()
    MAX = auto()
    BOUNDED_SUM = auto()  # min(1, Σ v)
    BOUNDED_DIFFERENCE = auto()  # max(0, 1 - Σ(1 - v))
    SUM = auto()  # of truths that exclude each other
    POWER_MEAN = auto()  # 0 over no cases
    MEAN_OR_TRUE = auto()  # the plain mean, which is 1 over no cases
    OPPOSITE = auto()  # 1 minus the dual of the negated operands


@dataclass(frozen=True)
class Unit:
    """Fires where the sum of the truths, or of the falsities, is above `level`, or below it."""

    level: float
    above: bool
    of_falsities: bool
    alpha: float | None  # None makes it a step
    at_level: bool  # whether a step fires at the level itself


@dataclass(frozen=True)
class Chance:
    """That k independent operands hold, or k or more. The negated chance reads its operands as negated too."""

    k: int
    exactly: bool
    negated: bool


@dataclass(frozen=True)
class BoundedCount:
    """Σ v - k + 1, kept between 0 and 1."""

    k: int


@dataclass(frozen=True)
class KthLargest:
    k: int


@dataclass(frozen=True)
class LeastLosses:
    """The product of the k truest operands, which is 0 if there are fewer."""

    k: int


@dataclass(frozen=True)
class AllLossesBut:
    """The product of all operands but the k falsest."""

    k: int


@dataclass(frozen=True)
class OnBest:
    """An operator over its `count` truest cases, or falsest. Ties go to the earliest."""

    operator: Operator
    count: int
    truest: bool


@dataclass(frozen=True, eq=False)
class PluggedIn:
    """A user's function of truths along axis 0."""

    function: Callable[[Tensor], Tensor]
    identity: int  # its value over no cases
    is_lawful: bool  # it is associative, and not changed by further operands of that value


@dataclass(frozen=True)
class ByCount:
    """One operator up to `threshold` operands, and another for more."""

    threshold: int
    few: Operator
    many: Operator


Meaning = Basic | Unit | Chance | BoundedCount | KthLargest | LeastLosses | AllLossesBut | OnBest | PluggedIn | ByCount


@dataclass(eq=False)
class Operator:
    """An n-ary connective, which is a quantifier too."""

    name: str
    meaning: Meaning
    dual: Operator | None = None  # not op(a, b) = dual(not a, not b)
    conjunctive: bool = False
    associative: bool = False
    adds: str | None = None  # the loss, "log" or "linear", that is the sum of its operands' losses
    empty: bool | None = None  # its value over no cases, where its meaning would give another
    needs: int = 1  # with fewer cases than this, it is `empty`

    @property
    def is_mean(self) -> bool:
        return self.meaning in (Basic.POWER_MEAN, Basic.MEAN_OR_TRUE)

    def for_operands(self, count: int) -> Operator:
        if not isinstance(self.meaning, ByCount):
            return self
        return self.meaning.few if count <= self.meaning.threshold else self.meaning.many


def duals(conjunction: Operator, disjunction: Operator) -> tuple[Operator, Operator]:
    conjunction.dual, disjunction.dual, conjunction.conjunctive = disjunction, conjunction, True
    return conjunction, disjunction


PRODUCT, PROBABILISTIC_OR = duals(
    Operator("product", Basic.PRODUCT, associative=True, adds="log"),
    Operator("probabilistic or", Basic.EITHER, associative=True),
)
MIN, MAX = duals(Operator("min", Basic.MIN, associative=True), Operator("max", Basic.MAX, associative=True))
BOUNDED_AND, BOUNDED_OR = duals(
    Operator("Łukasiewicz and", Basic.BOUNDED_DIFFERENCE, associative=True, adds="linear"),
    Operator("Łukasiewicz or", Basic.BOUNDED_SUM, associative=True),
)
EXCLUSIVE_CASES = Operator("sum of exclusive cases", Basic.SUM)
AS_A_WHOLE = Operator("as a whole", Basic.PRODUCT)  # its one operand, whose loss is floored once
AS_A_WHOLE.dual = AS_A_WHOLE
MEAN_ERROR, MEAN_POWER = duals(Operator("p-mean error", Basic.OPPOSITE), Operator("p-mean", Basic.POWER_MEAN))
MEAN = replace(MEAN_POWER, name="mean")
MEAN.dual = replace(MEAN, meaning=Basic.MEAN_OR_TRUE, dual=MEAN)


@cache
def chance(k: int, exactly: bool) -> Operator:
    holds, fails = (Operator("chance of a count", Chance(k, exactly, negated)) for negated in (False, True))
    return duals(holds, fails)[0]


@cache
def kth_largest(k: int, exactly: bool) -> Operator | None:
    return None if exactly else Operator("k-th largest", KthLargest(k))


@cache
def bounded_count(k: int, exactly: bool) -> Operator | None:
    return None if exactly else Operator("bounded count", BoundedCount(k))


@cache
def on_best(operator: Operator, count: int) -> Operator:
    """An `exists` or `at_least` over its `count` truest cases. Its dual takes the falsest of the complements."""
    assert operator.dual is not None
    best = Operator(f"{operator.name} of the {count} truest", OnBest(operator, count, True))
    worst = Operator(f"{operator.dual.name} of the {count} falsest", OnBest(operator.dual, count, False))
    best.dual, worst.dual = worst, best
    return best


NEAREST = on_best(MAX, 1)  # one case has all the gradient, since the slopes of tied distances may cancel


@cache
def least_losses(k: int) -> Operator:
    return Operator(f"{k} least losses", LeastLosses(k))


@cache
def all_losses_but(k: int) -> Operator:
    return Operator(f"all losses but {k}", AllLossesBut(k))


@dataclass(frozen=True)
class Residuum:
    """The implication min(1, b / a). A lenient one is 1 - a + ab wherever b / a could not learn."""

    lenient: bool


Implication = Operator | Residuum | Callable[[Tensor, Tensor], Tensor]  # an Operator means `~a | b`


@dataclass(frozen=True)
class Aggregate:
    """A quantifier's operator and, for a mean, the object whose `p` it follows."""

    operator: Operator
    power: object = None


@dataclass(frozen=True)
class Operators:
    """A whole back end."""

    name: str
    conjunction: Operator
    disjunction: Operator
    implication: Implication
    count: Callable[[int, bool], Operator | None]  # (k, exactly); None: as the conjunction of both bounds
    loss: str | Callable[[Tensor], Tensor]
    forall: Aggregate  # over data, indexed axes, the batch and a rule set
    exists: Aggregate
    listed_forall: Aggregate
    listed_exists: Aggregate
    negation: Callable[[Tensor], Tensor] | None = None  # None: 1 - a
    equivalence: Callable[[Tensor, Tensor], Tensor] | None = None  # None: both implications
    rows: Operator | None = None  # joins the rows in the default loss, in place of `forall`
    aggregates_rules: bool = False  # a rule set's loss comes from one aggregate, and is not a sum
    exact: Callable[..., Any] | None = None  # gives the rules' joint probability, in place of connectives
    keeps_distances: bool = False  # alternatives with a graded comparison cost their least loss
    weighs_alternatives: bool = False  # exclusive ones add up, and another `exists` is scored on its best cases


def operators_of(
    name: str, pair: tuple[Operator, Operator], over_data: tuple[Operator, Operator] | None = None, **rest: Any
) -> Operators:
    """A back end whose quantifiers are its connectives, or the pair `over_data` outside listed domains."""
    forall, exists = map(Aggregate, over_data or pair)
    listed_forall, listed_exists = map(Aggregate, pair)
    rest.setdefault("implication", pair[1])
    return Operators(
        name, *pair, forall=forall, exists=exists, listed_forall=listed_forall, listed_exists=listed_exists, **rest
    )
