"""A slow, plainly right evaluator: one scalar at a time, straight from the definitions, in float64."""

import contextlib
import itertools
from dataclasses import dataclass

import mpmath
import numpy
import torch
from reference_cases import cases, forced, holds, lookup, term
from reference_meanings import (
    COUNTS,
    FALSE,
    PRODUCTS,
    TRUE,
    as_conjunction,
    flat,
    goal_of,
    has_distance,
    join,
    meaning,
    sign_of,
)

IN_A_PREMISE = 2  # a factor on the goal, under which every quantifier is scored on its four deciding cases
ONE, ZERO = torch.ones((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)


def product(values):
    result = ONE
    for value in values:
        result = result * value
    return result


def probabilistic_or(values):
    result = ZERO
    for value in values:
        result = result + value - result * value
    return result


def power_mean(values, p):
    mean = sum(v**p for v in values) / len(values)
    return mean ** (1 / p) if mean > 0 else mean


@dataclass
class Logic:
    """The connectives of one back end, on lists of scalars."""

    name: str
    alpha: float = 5.0
    p: float = 2
    softmaxes: tuple = ("B", "S")
    predictions: tuple = ()

    def unit(self, margin):
        return torch.sigmoid(self.alpha * margin) if self.name == "ltu" else (margin >= 0).double()

    def conjunction(self, values, over_data=False):
        name = "product" if over_data and self.name in ("mixed", "ltu", "hard") else self.name
        if not values:
            return ONE
        if name == "godel" or name == "mixed" and len(values) > 4:
            return torch.stack(values).amin()
        if name == "lukasiewicz":
            return (sum(values) - len(values) + 1).clamp(min=0)
        return self.unit(sum(values) - len(values) + 0.5) if name in ("ltu", "hard") else product(values)

    def disjunction(self, values, over_data=False):
        name = "product" if over_data and self.name in ("mixed", "ltu", "hard") else self.name
        if not values:
            return ZERO
        if name == "godel" or name == "mixed" and len(values) > 4:
            return torch.stack(values).amax()
        if name == "lukasiewicz":
            return sum(values).clamp(max=1)
        return self.unit(sum(values) - 0.5) if name in ("ltu", "hard") else probabilistic_or(values)

    def implies(self, a, b):
        if self.name in ("r-product", "mixed") or self.name == "product" and b > 0:
            return ONE if a <= b else b / a
        return self.disjunction([1 - a, b])

    def forall(self, values, over_data):
        if self.name == "ltn" and values:
            return 1 - power_mean([1 - v for v in values], self.p)
        return self.conjunction(values, over_data)

    def exists(self, values, over_data):
        return power_mean(values, self.p) if self.name == "ltn" and values else self.disjunction(values, over_data)

    def chances(self, values):
        counts = [ZERO] * (len(values) + 1)
        for outcome in itertools.product((0, 1), repeat=len(values)):
            counts[sum(outcome)] = counts[sum(outcome)] + product(v if o else 1 - v for v, o in zip(values, outcome))
        return counts

    def at_least(self, k, values):
        if k <= 0 or k > len(values):
            return ONE if k <= 0 else ZERO
        if self.name == "godel":
            return torch.stack(values).sort(descending=True).values[k - 1]
        if self.name == "lukasiewicz":
            return (sum(values) - k + 1).clamp(0, 1)
        return self.unit(sum(values) - k + 0.5) if self.name in ("ltu", "hard") else sum(self.chances(values)[k:])

    def count(self, kind, k, values):
        if kind == "at_most" and self.name in PRODUCTS:  # 1 - at_least would lose a tiny chance
            return sum(self.chances(values)[: k + 1], ZERO)
        if kind != "exactly":
            return self.at_least(k, values) if kind == "at_least" else 1 - self.at_least(k + 1, values)
        if self.name in ("godel", "lukasiewicz", "ltu", "hard"):
            return self.conjunction([self.at_least(k, values), 1 - self.at_least(k + 1, values)])
        return self.chances(values)[k] if 0 <= k <= len(values) else ZERO


def truth(formula, logic, world, scope):
    return value(meaning(formula, logic, scope), logic, world, scope, TRUE)


def value(formula, logic, world, scope, goal):
    """`goal` says whether the formula is to be made true, false or both."""
    kind = formula.kind
    if not formula.parts:
        return leaf_value(formula, world, scope)
    if logic.name == "product" and (special := by_default(formula, logic, world, scope, goal)) is not None:
        return special
    values = [
        value(part, logic, world, inner, goal_of(formula, position, goal))
        for position, (part, inner) in enumerate(members(formula, world, scope))
    ]
    if logic.name in PRODUCTS and (distance := by_distance(formula, values, logic, world, scope, goal)) is not None:
        return distance
    if kind in ("forall", "exists"):
        return getattr(logic, kind)(values, any(binder.domain is None for binder in formula.written.binders))
    if kind in COUNTS:
        return logic.count(kind, formula.k, values)
    if kind in ("and", "or", "not"):
        return 1 - values[0] if kind == "not" else (logic.conjunction if kind == "and" else logic.disjunction)(values)
    a, b = values
    if logic.name == "product" and kind in ("implies", "times"):
        weighing = value(formula.parts[0], logic, world, scope, FALSE * IN_A_PREMISE)
        if kind == "times":
            return power(b, weighing if b > 0 else a)
        return logic.implies(weighing, b) if b > 0 else 1 - a + weighing * b
    return power(b, a) if kind == "times" else logic.implies(a, b)


def members(formula, world, scope):
    """The operands of a connective, or the cases of a quantifier, each with its scope."""
    if formula.written is None:
        return [(part, scope) for part in formula.parts]
    return [(formula.parts[0], inner) for inner in cases(formula.written, world, scope)]


def leaf_value(formula, world, scope):
    expr = formula.written
    if (known := forced(expr, world, scope)) is not None:
        return ONE if known != formula.negated else ZERO
    if expr.kind in ("name", "apply"):
        return lookup(world.truths, expr, scope)
    if not has_distance(formula):
        return ONE if bool(holds(expr, world, scope)) != formula.negated else ZERO
    a, b = (term(side, scope) for side in expr.children)
    excess = {"==": abs(a - b), "<": a - b, "<=": a - b, ">": b - a, ">=": b - a}[sign_of(formula)]
    return torch.exp(-excess.clamp(min=0))


def power(truth, share):
    """A share of a loss. With an endless loss, only making that share 0 can help."""
    return truth**share if truth > 0 else 1 - share + share * truth


def by_distance(formula, values, logic, world, scope, goal):
    if not has_distance(formula) and formula.kind not in ("least", "all_but"):
        return None
    if formula.kind in ("exists", "least", "all_but"):
        k = 1 if formula.kind == "exists" else formula.k if formula.kind == "least" else len(values) - formula.k
        if formula.kind == "exists" and values:
            return torch.stack(values).amax()
        return product(sorted(values, reverse=True)[: max(k, 0)]) if k <= len(values) else ZERO
    if formula.kind != "or":
        return None
    nearest = torch.stack([v for v, part in zip(values, formula.parts) if has_distance(part)]).amax()
    others = [part for part in formula.parts if not has_distance(part)]
    goal = goal * IN_A_PREMISE if nearest > 0 else goal
    return power(nearest, 1 - value(join("or", *others), logic, world, scope, goal)) if others else nearest


def by_default(formula, logic, world, scope, goal):
    """Exclusive alternatives add up, and any other `exists` that is to be made true has its best cases only."""
    kind = formula.kind

    def values(alternatives, goal=goal):
        return [value(part, logic, world, inner, goal) for part, inner in alternatives]

    if kind in ("or", "exists") and has_distance(formula):
        return None
    if kind == "or":
        groups = linked([(part, scope) for part in flat(formula, "or")], logic, world)
        return probabilistic_or(
            [(sum if exclusive(group, logic, world) else probabilistic_or)(values(group)) for group in groups]
        )
    if kind == "exists" and exclusive(found := nested_cases(formula, world, scope), logic, world, scope):
        return sum(values(found))
    if goal != {"exists": TRUE, "at_least": TRUE}.get(kind, FALSE) and abs(goal) != IN_A_PREMISE:
        return None
    if kind == "exists":
        return probabilistic_or(best(all_cases(formula, True, logic, world, scope, goal), 4))
    if kind == "forall":
        return 1 - probabilistic_or(best(all_cases(formula, False, logic, world, scope, goal), 4))
    if formula.written is not None and kind in ("at_least", "at_most"):
        k = formula.k + (kind == "at_most")
        enough = logic.at_least(k, best(values(members(formula, world, scope), abs(goal)), k + 3))
        return enough if kind == "at_least" else 1 - enough
    return None


def best(values, count):
    return sorted(values, reverse=True)[:count]


def nested_cases(formula, world, scope):
    if formula.kind != "exists":
        return [(formula, scope)]
    return [case for part, inner in members(formula, world, scope) for case in nested_cases(part, world, inner)]


def all_cases(formula, positive, logic, world, scope, goal):
    """The truths of the cases of an `exists`, or of a negated `forall`, with directly nested ones as one."""
    found = []
    for part, inner in members(formula, world, scope):
        sign = positive
        while part.kind == "not":
            part, sign = part.parts[0], not sign
        is_sum = part.kind == "exists" and exclusive(nested_cases(part, world, inner), logic, world, inner)
        if part.kind == ("exists" if sign else "forall") and not is_sum:
            found += all_cases(part, sign, logic, world, inner, goal)
        else:
            truth = value(part, logic, world, inner, abs(goal) * (TRUE if sign else FALSE))
            found.append(truth if sign else 1 - truth)
    return found


def required(formula, logic, world, scope, outer):
    """For each softmax that a formula needs a class of, those classes. `outer` has the variables of its row."""
    if formula.kind == "and":
        found = [required(part, logic, world, scope, outer) for part in formula.parts]
        return {softmax: classes for each in reversed(found) for softmax, classes in each.items()}
    expr = formula.written
    if formula.kind == "apply" and expr.children[0].label in logic.softmaxes:
        *row, last = expr.children
        is_one_row = all(node.label in outer for index in row[1:] for node in index.walk() if node.kind == "name")
        known = forced(expr, world, scope)
        if is_one_row and not known:
            return {tuple(map(str, row)): {term(last, scope)} if known is None else set()}
    if formula.kind in ("or", "exists") and all(part.kind == "apply" for part in formula.parts):
        inner = members(formula, world, scope)
        found = [required(part, logic, world, own, outer) for part, own in inner]
        if exclusive(inner, logic, world, outer) and len({softmax for each in found for softmax in each}) == 1:
            return {next(iter(found[0])): set().union(*[classes for each in found for classes in each.values()])}
    return {}


def exclusive(alternatives, logic, world, outer=None):
    needs = [required(part, logic, world, scope, outer or scope) for part, scope in alternatives]
    pairs = itertools.combinations(needs, 2)
    return any(needs) and all(any(a[key].isdisjoint(b[key]) for key in a if key in b) for a, b in pairs)


def linked(alternatives, logic, world):
    """The alternatives in groups, with those that share a softmax together."""
    groups = []
    for part, scope in alternatives:
        softmaxes, group = set(required(part, logic, world, scope, scope)), [(part, scope)]
        for other in [other for other in groups if other[0] & softmaxes]:
            groups = [each for each in groups if each is not other]
            softmaxes, group = softmaxes | other[0], other[1] + group
        groups.append((softmaxes, group))
    return [group for _, group in groups]


def mean_loss(formula, logic, rows):
    """Each conjunct's log loss over the number of its own cases, in all rows. None of them may read a softmax."""

    def total(formula, cases):
        formula = as_conjunction(formula, logic.name != "r-product")
        if formula.kind == "and":
            return sum(total(part, cases) for part in formula.parts)
        if formula.kind == "forall":
            inner = [(world, own) for world, scope in cases for _, own in members(formula, world, scope)]
            return total(formula.parts[0], inner)
        losses = [-value(formula, logic, world, scope, TRUE).log() for world, scope in cases]
        return sum(losses, ZERO) / max(len(losses), 1)

    return total(meaning(formula, logic, rows[0][1]), rows)


@contextlib.contextmanager
def with_plain_numbers():
    """Let the product family run on mpmath's numbers, which have no gradients and never underflow."""
    global ONE, ZERO
    tensors, (ONE, ZERO) = (ONE, ZERO), (1, 0)
    try:
        yield
    finally:
        ONE, ZERO = tensors


def precise_truths(table, how):
    if how == "crisp":
        return table
    powers = numpy.array(numpy.frompyfunc(mpmath.exp, 1, 1)(table))
    return numpy.array(powers / (1 + powers if how == "sigmoid" else powers.sum(-1, keepdims=True)))
