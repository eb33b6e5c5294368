"""Rules over a batch, in the default product logic."""

import functools

import torch
from torch import nn
from torch.nn import functional as F

import logicc as lc
from benchmarks.harness import mlp, parameters
from benchmarks.sides import clauses, trees
from benchmarks.sides.back_ends import PRODUCT
from benchmarks.sides.interfaces import by_peers, workload


def implication(options):
    p, q, x = nn.Linear(784, 1), nn.Linear(784, 1), torch.randn(64, 784)
    (P, Q), X = lc.Symbol("P Q"), lc.Variable("X")
    text, operators = (lc.logic_to_loss(rule, {"P": p, "Q": q}) for rule in ("P(X) -> Q(X)", P(X) >> Q(X)))
    combined = lc.CombinedLoss({"rule": text})
    ours = {
        "logicc, text": lambda: text.loss(X=x),
        "logicc, operators": lambda: operators.loss(X=x),
        "logicc, CombinedLoss": lambda: combined.loss({"rule": {"X": x}}),
    }

    def by_hand():
        return F.relu(F.logsigmoid(p(x)) - F.logsigmoid(q(x))).sum()

    peers = by_peers(PRODUCT, lambda peer: -peer.truth(trees.IMPLIES, [p(x).sigmoid(), q(x).sigmoid()]).log().sum())
    name = "one implication, batch 64"
    yield workload(name, PRODUCT, ours, parameters(p, q), by_hand, peers, lambda: (p(x) + q(x)).sum())


def no_two_classes(options):
    for count in (10, 40):
        yield _no_two(count)


def _no_two(count):
    net, x = mlp(784, 256, 128, count), torch.randn(64, 784)
    digit, D, X = {"D": lc.Predicate(net, activation="softmax")}, lc.Symbol("D"), lc.Variable("X")
    first, second = torch.triu_indices(count, count, 1)
    text = lc.logic_to_loss("forall i, j where i < j: ~(D(X, i) & D(X, j))", digit)
    operators = lc.logic_to_loss(lc.And(*[~(D(X, i) & D(X, j)) for i in range(count) for j in range(i)]), digit)

    def pairs():
        shares = net(x).softmax(-1).t().contiguous()
        return shares.index_select(0, first), shares.index_select(0, second)

    def by_hand():
        one, other = pairs()
        return -torch.log1p(-one * other).sum()

    ours = {"logicc, text": lambda: text.loss(X=x), "logicc, operators": lambda: operators.loss(X=x)}
    peers = by_peers(PRODUCT, lambda peer: -peer.truth(trees.NOT_BOTH, pairs()).log().sum())
    return workload(f"no two of {count} classes", PRODUCT, ours, parameters(net), by_hand, peers, lambda: net(x).sum())


def digit_addition(options):
    net, a, b, total = mlp(784, 256, 128, 10), torch.randn(64, 784), torch.randn(64, 784), torch.randint(19, (64,))
    digit = {"Digit": lc.Predicate(net, activation="softmax")}
    terms = lc.logic_to_loss("Digit(a) + Digit(b) == total", digit)
    quantifier = lc.logic_to_loss("exists i in 0..9: Digit(a, i) & Digit(b, total - i)", digit)

    def loss(logic):
        other = total[:, None] - torch.arange(10, device=total.device)
        fitting = net(b).softmax(-1).gather(1, other.clamp(0, 9)) * ((other >= 0) & (other < 10))
        return -logic.truth(trees.BOTH, [net(a).softmax(-1), fitting]).sum(1).log().sum()

    ours = {
        "logicc, softmax terms": lambda: terms.loss(a=a, b=b, total=total),
        "logicc, exists": lambda: quantifier.loss(a=a, b=b, total=total),
    }
    yield workload(
        "digit addition, 64 pairs",
        PRODUCT,
        ours,
        parameters(net),
        functools.partial(loss, PRODUCT.hand),
        by_peers(PRODUCT, loss),
        models=lambda: (net(a) + net(b)).sum(),
        changed="exclusive alternatives add up",
    )


def clause_set(options):
    for batch in (64, 4096):
        yield _clause_set(clauses.road_like(options.cnf), batch * options.scale)


def _clause_set(cnf, batch):
    count, matrix = clauses.width(cnf), clauses.incidence(cnf)
    logits = (torch.randn(batch, count) / 2 - 3).requires_grad_()  # most labels are false, as in real data
    rule_set = lc.logic_to_loss(clauses.as_text(cnf), clauses.labels(count))
    operators = lc.logic_to_loss(clauses.as_formula(cnf), {"Y": lc.Predicate(nn.Identity(), activation="sigmoid")})
    ours = {"logicc, rule set": lambda: rule_set.loss(logits), "logicc, operators": lambda: operators.loss(X=logits)}
    peers = by_peers(PRODUCT, functools.partial(clauses.by_peer, logits, clauses.padded(cnf)))
    name = f"{len(cnf)} clauses, batch {batch:,}"
    return workload(name, PRODUCT, ours, [logits], lambda: clauses.by_hand(logits, matrix), peers)


WORKLOADS = [implication, no_two_classes, digit_addition, clause_set]
