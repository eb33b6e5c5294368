"""Clause sets, as lists of signed variable numbers, and the ways to write them."""

import random

import torch
from torch.nn import functional as F

import logicc as lc


def road_like(cnf=None):
    """243 clauses over 41 labels, shaped like ROAD-R's: mostly exclusions within groups, and some long ones."""
    if cnf:
        rules = [rule.formula for rule in lc.read_dimacs(cnf)]
        literals = [rule.children if rule.kind == "or" else [rule] for rule in rules]
        return [[(-1 if x.children else 1) * (int(str(x).split("_")[1]) + 1) for x in clause] for clause in literals]
    chance = random.Random(0)
    agents, actions, places = range(1, 11), range(11, 30), range(30, 42)
    pairs = [[-a, -b] for group in (actions, places) for a in group for b in group if a < b]
    clauses = [[-a, -b] for a in agents for b in agents if a < b] + chance.sample(pairs, 171)
    clauses += [[-action, *agents[: chance.randint(1, 8)]] for action in actions]
    clauses += [[-agent, *chance.sample(actions, chance.randint(10, 14))] for agent in agents[:6]]
    return [*clauses, list(agents), [*agents[8:], *places]]


def width(clauses):
    return max(abs(literal) for clause in clauses for literal in clause)


def as_text(clauses):
    return "\n".join(" | ".join(f"{'~' * (x < 0)}y{abs(x)}" for x in clause) for clause in clauses)


def labels(count, activation="sigmoid"):
    return lc.Predicate(activation=activation, classes=[f"y{i + 1}" for i in range(count)])


def as_formula(clauses, library):
    """The conjunction over `Y(X, i)`, with logicc's operators or pysignet's, which have the same names."""
    Y, X = library.Symbol("Y"), library.Variable("X")
    atoms = [Y(X, i) for i in range(width(clauses))]
    return library.And(
        *[library.Or(*[atoms[x - 1] if x > 0 else library.Not(atoms[-x - 1]) for x in c]) for c in clauses]
    )


def incidence(clauses):
    count = width(clauses)
    matrix = torch.zeros(2 * count, len(clauses))
    for column, clause in enumerate(clauses):
        for literal in clause:
            matrix[abs(literal) - 1 + count * (literal < 0), column] += 1
    return matrix


def by_hand(logits, matrix):
    log_false = F.logsigmoid(torch.cat([-logits, logits], 1)) @ matrix
    return -torch.log(-torch.expm1(log_false)).sum()
