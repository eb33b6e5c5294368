"""Seeded random formulas that lean on float comparisons, long `exists`, exclusive classes and long conclusions."""

import operator

import random_formulas as rf
import torch

import logicc as lc

PREDICTIONS, DATA = ("y", "z"), ("x",)
NO_SOFTMAX = {name: table for name, table in rf.TABLES.items() if table[1] != "softmax"}
SIGNS = [operator.lt, operator.le, operator.gt, operator.ge, operator.le, operator.ge, lc.Eq, lc.Ne]


def predicates():
    return {**rf.predicates(), **{name: lc.Function() for name in PREDICTIONS}}


def bindings(seed):
    generator = torch.Generator().manual_seed(seed + 1)
    floats = {name: torch.randn(rf.BATCH, generator=generator, dtype=torch.float64) for name in (*PREDICTIONS, *DATA)}
    return {**rf.bindings(seed), **{name: v.requires_grad_(name in PREDICTIONS) for name, v in floats.items()}}


def worlds(values):
    for row, (world, scope) in enumerate(rf.worlds(values)):
        yield world, {**scope, **{name: values[name][row] for name in (*PREDICTIONS, *DATA) if name in values}}


class Generator(rf.Generator):
    """`subject` is the method that builds about a third of the subformulas."""

    def __init__(self, seed, subject, **options):
        super().__init__(seed, **options)
        self.subject = getattr(self, subject)

    def formula(self, scope=(), depth=3):
        if self.random.random() < 0.35 and len(scope) < 3:
            return self.subject(scope, max(depth - 1, 0))
        return super().formula(scope, depth)

    def variable(self):
        return lc.Variable(f"v{next(self.fresh)}")

    def inner(self, scope, depth):
        return self.formula(scope, depth - 1) if depth else self.atom(scope)

    def floats(self, scope, depth):
        left = lc.Variable(self.random.choice([*PREDICTIONS, *PREDICTIONS, *DATA]))
        for variable in scope:
            left = left + variable * round(self.random.uniform(-1, 1), 2)
        comparison = self.random.choice(SIGNS)(left, round(self.random.uniform(-1, 1), 2))
        if depth == 0 or self.random.random() < 0.5:
            return comparison
        variable = self.variable()
        body = self.random.choice([lc.And, lc.Or])(self.floats([*scope, variable], 0), self.inner(scope, depth))
        make = self.random.choice([lc.Exists, lc.ForAll, *[lc.AtLeast, lc.AtMost, lc.Exactly] * self.counting])
        count = [] if make in (lc.Exists, lc.ForAll) else [self.random.randint(1, 2)]
        return make(*count, variable, range(rf.SIZE), body)

    def universal(self, scope, depth):
        return self.random.choice([lc.And, lc.Implies])(self.atom(scope), self.quantified(scope, depth + 1))

    def long_exists(self, scope, depth):
        i, j = self.variable(), self.variable()
        body = self.random.choice([lc.And, lc.Or])(lc.Symbol("R")(i, j), self.inner([*scope, i, j], 0))
        where = self.random.choice([None, None, lc.Ne(i, j), lc.Symbol("M")(j)])
        outer, inner = (self.random.choice([lc.Exists, lc.Exists, lc.ForAll]) for _ in range(2))
        if self.random.random() < 0.3:
            return self.random.choice([lc.AtLeast, lc.AtMost])(self.random.randint(1, 2), [i, j], body, where=where)
        if self.random.random() < 0.5:
            return outer([i, j], body, where=where)
        nested = inner(j, body, where=where)
        return outer(i, ~nested if self.random.random() < 0.3 else nested)

    def long_premise(self, scope, depth):
        i, long = self.variable(), self.long_exists(scope, 0)
        premise = self.random.choice([long, ~long, lc.And(long, self.atom(scope)), lc.Or(long, self.atom(scope))])
        conclusions = [self.inner(scope, depth), lc.Variable("y") <= 0, lc.AtMost(1, i, self.atom([*scope, i], i))]
        return lc.Implies(premise, self.random.choice([self.atom(scope), *conclusions]))

    def exclusive(self, scope, depth):
        row = self.index(scope)
        softmaxes = [lc.Symbol("B"), lambda index: lc.Symbol("S")(row, index)]
        self.random.shuffle(softmaxes)

        def alternative(index, scope):
            second = softmaxes[1](self.index(scope))
            rest = self.random.choice([[], [self.inner(scope, depth)], [second], [second, self.atom(scope)]])
            return lc.And(softmaxes[0](index), *rest) if rest else softmaxes[0](index)

        if self.random.random() < 0.5:
            classes = [self.random.choice([c, c, c, self.index(scope)]) for c in self.random.sample(range(rf.SIZE), 2)]
            return lc.Or(*[alternative(c, scope) for c in classes], *self.random.choice([[], [], [self.atom(scope)]]))
        c = self.variable()
        domain = self.random.choice([[], [[2, 0]], [range(1, rf.SIZE)], [[0, 1, 0]]])
        where = self.random.choice([None, None, lc.Symbol("M")(c), lc.Ne(c, lc.Variable("n"))])
        return lc.Exists(c, *domain, alternative(c, [*scope, c]), where=where)

    def long_conclusion(self, scope, depth):
        a, b, i = self.inner(scope, depth), self.inner(scope, depth), self.variable()
        each = lc.And(self.atom([*scope, i], i), self.inner([*scope, i], depth))
        where = self.random.choice([None, lc.Symbol("M")(i)])
        conclusions = [
            lc.And(a, b), ~lc.Or(a, b), ~lc.Implies(a, b), lc.Equivalent(a, b), ~lc.Xor(a, b),
            lc.ForAll(i, each, where=where), ~lc.Exists(i, each, where=where), lc.Implies(a, lc.ForAll(i, each)),
            lc.AtMost(1, i, each), ~lc.Exactly(1, i, each), lc.Implies(a, lc.AtLeast(2, i, each)),
        ]  # fmt: skip
        return lc.Implies(self.inner(scope, depth), self.random.choice(conclusions))
