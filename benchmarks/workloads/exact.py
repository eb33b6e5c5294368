"""Exact probability. pysignet has none, so it is not among these peers."""

import random

import torch
from torch.nn import functional as F

import logicc as lc
from benchmarks.harness import Workload
from benchmarks.sides import circuits, clauses
from benchmarks.sides.circuits import deeplog, klay

SOFTMAX = lc.Predicate(activation="softmax")


def coins(name, text, predicates, cnf, scale):
    count = clauses.width(cnf)
    rule = lc.logic_to_loss(text, predicates, mode="semantic")
    by_deeplog = deeplog and circuits.deeplog_module(cnf, count)
    call = (
        (lambda rule, logits: rule(Y=logits)) if isinstance(predicates, dict) else (lambda rule, logits: rule(logits))
    )
    for batch in (64, 1024):
        logits = (torch.randn(batch * scale, count) - 3).requires_grad_()
        module = klay and circuits.best_klay(cnf, [F.logsigmoid(logits), F.logsigmoid(-logits)])
        sides = {
            "logicc": lambda z=logits: call(rule, z),
            "KLay": klay and (lambda z=logits, module=module: -module(F.logsigmoid(z), F.logsigmoid(-z)).sum()),
            "pydeeplog": by_deeplog and (lambda z=logits: -by_deeplog(z.sigmoid()).log().sum()),
        }
        yield Workload(f"{name}, batch {batch:,}", sides, [logits], "semantic")


def exactly_one(options):
    symbols = {"Y": lc.Predicate(activation="sigmoid")}
    yield from coins(
        "exactly one of 100", "exactly 1 i: Y(i)", symbols, circuits.exactly_one(range(1, 101)), options.scale
    )


def exact_clauses(options):
    cnf = clauses.road_like(options.cnf)
    text, symbols = clauses.as_text(cnf), clauses.labels(clauses.width(cnf))
    yield from coins("243 clauses, exact", text, symbols, cnf, options.scale)
    rule, logits = (
        lc.logic_to_loss(text, symbols, mode="semantic"),
        torch.randn(1024, clauses.width(cnf), requires_grad=True),
    )
    yield Workload("243 clauses, decoding 1,024", {"logicc": lambda: rule.decode(logits).sum()}, [], "semantic")


def hierarchy():
    """Its rule, the rule's symbols, and its clauses."""
    chance, pairs = random.Random(0), []

    def grow(parent, size):  # numbered depth first, which is the peers' best order
        while size:
            child, share = len(pairs) + 1, min(size, chance.randint(1, max(1, size // 2)))
            pairs.append((child, parent))
            grow(child, share - 1)
            size -= share

    grow(0, 499)
    symbols = {"Y": lc.Predicate(activation="sigmoid"), "Parent": pairs}
    cnf = [[-child - 1, parent + 1] for child, parent in pairs]
    return "forall (c, p) in Parent: Y(c) -> Y(p)", symbols, cnf


def exact_hierarchy(options):
    yield from coins("hierarchy of 500", *hierarchy(), options.scale)


def sum_rule(digits):
    left = " + ".join(f"{10**k} * (A({k}) + B({k}))" for k in range(digits))
    right = " + ".join(f"{10**k} * s[{k}]" for k in range(digits + 1))
    return lc.logic_to_loss(f"{left} == {right}", {"A": SOFTMAX, "B": SOFTMAX}, mode="semantic")


def sum_inputs(batch, digits):
    total = torch.cat([torch.randint(9, (batch, digits)), torch.randint(2, (batch, 1))], 1)
    return {
        "A": torch.randn(batch, digits, 10, requires_grad=True),
        "B": torch.randn(batch, digits, 10, requires_grad=True),
        "s": total,
    }


def literal_weights(A, B, s):
    """Log weights of the positive and the negative literals. Only the last carry has a negative one that counts."""
    last = torch.zeros_like(A[..., :1])
    carry, no_carry = last.clone(), last.expand(-1, -1, 31).clone()
    carry[:, -1, 0], no_carry[:, -1, 30] = -1e4 * (1 - s[:, -1]), -1e4 * s[:, -1]
    label = -1e4 * (1 - F.one_hot(s[:, :-1], 10))
    return torch.cat([A.log_softmax(-1), B.log_softmax(-1), label, carry], -1).flatten(1), no_carry.flatten(1)


def by_odds(module, positive, negative):
    """A weighted count from an expectation: each variable's weights are scaled to sum to 1."""
    return module((positive - negative).sigmoid().double()).log().float() + torch.logaddexp(positive, negative).sum(1)


def exact_addition(options):
    for digits in (1, 2, 4):
        yield from _addition(digits)


def _addition(digits):
    rule, cnf, name = sum_rule(digits), circuits.addition(digits), f"{digits}-digit addition"
    dropped = [-v for v in range(1, 31 * digits + 1) if v % 31]
    by_deeplog = deeplog and circuits.deeplog_module(cnf, 31 * digits)
    for batch in (64, 1024):
        inputs = sum_inputs(batch, digits)
        module = klay and circuits.best_klay(cnf, literal_weights(**inputs), dropped)
        sides = {
            "logicc": lambda inputs=inputs: rule(**inputs),
            "KLay": klay and (lambda inputs=inputs, module=module: -module(*literal_weights(**inputs)).sum()),
            "pydeeplog": deeplog and (lambda inputs=inputs: -by_odds(by_deeplog, *literal_weights(**inputs)).sum()),
        }
        yield Workload(f"{name}, batch {batch:,}", sides, [inputs["A"], inputs["B"]], "semantic")


def long_sums(options):
    for digits in (10, 100):
        rule, inputs = sum_rule(digits), sum_inputs(64, digits)
        sides = {"logicc": lambda rule=rule, inputs=inputs: rule(**inputs)}
        yield Workload(f"{digits}-digit addition, batch 64", sides, [inputs["A"], inputs["B"]], "semantic")


WORKLOADS = [exactly_one, exact_clauses, exact_hierarchy, exact_addition, long_sums]
