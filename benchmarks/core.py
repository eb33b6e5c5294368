"""Rules over a batch, in the default product logic."""

import torch
from torch import nn
from torch.nn import functional as F

import logicc as lc
from benchmarks import clauses
from benchmarks.harness import HAND, MODELS, Workload, mlp, parameters
from benchmarks.peers import COLUMN, L, ltn, picked, signet


def implication(options):
    p, q, x = nn.Linear(784, 1), nn.Linear(784, 1), torch.randn(64, 784)

    def formula(library):
        (P, Q), X = library.Symbol("P Q"), library.Variable("X")
        return library.Implies(P(X), Q(X))

    text, operators = (lc.logic_to_loss(rule, {"P": p, "Q": q}) for rule in ("P(X) -> Q(X)", formula(lc)))
    combined = lc.CombinedLoss({"rule": text})
    truths = {"P": nn.Sequential(p, nn.Sigmoid()), "Q": nn.Sequential(q, nn.Sigmoid())}
    P, Q = (ltn and ltn.Predicate(model) for model in truths.values())

    def ltntorch():
        X = ltn.Variable("X", x)
        return -L.Goguen(P(X), Q(X)).value.log().sum()

    sides = {
        "logicc, text": lambda: text.loss(X=x),
        "logicc, operators": lambda: operators.loss(X=x),
        "logicc, CombinedLoss": lambda: combined.loss({"rule": {"X": x}}),
        "pysignet": signet(formula, truths, X=x),
        "LTNtorch": ltn and ltntorch,
        HAND: lambda: F.relu(F.logsigmoid(p(x).squeeze(-1)) - F.logsigmoid(q(x).squeeze(-1))).sum(),
        MODELS: lambda: (p(x) + q(x)).sum(),
    }
    yield Workload("one implication, batch 64", sides, parameters(p, q), 2, 1.15)


def no_two_classes(options):
    for count, target in ((10, 8), (40, 70)):
        yield _no_two(count, target)


def _no_two(count, target):
    net, x = mlp(784, 256, 128, count), torch.randn(64, 784)
    digit = {"D": lc.Predicate(net, activation="softmax")}
    first, second = torch.triu_indices(count, count, 1)

    def formula(library):
        D, X = library.Symbol("D"), library.Variable("X")
        return library.And(*[library.Not(library.And(D(X, i), D(X, j))) for i in range(count) for j in range(i)])

    text = lc.logic_to_loss("forall i, j where i < j: ~(D(X, i) & D(X, j))", digit)
    operators = lc.logic_to_loss(formula(lc), digit)
    D = ltn and ltn.Predicate(func=picked)

    def ltntorch():
        shares, i, j = ltn.Variable("p", net(x).softmax(-1)), ltn.Variable("i", first), ltn.Variable("j", second)
        ltn.diag(i, j)
        return -L.Not(L.And(D(shares, i), D(shares, j))).value.log().sum()

    def by_hand():
        shares = net(x).softmax(-1).t().contiguous()
        return -torch.log1p(-shares.index_select(0, first) * shares.index_select(0, second)).sum()

    sides = {
        "logicc, text": lambda: text.loss(X=x),
        "logicc, operators": lambda: operators.loss(X=x),
        "pysignet": signet(formula, {"D": net}, X=x),
        "LTNtorch": ltn and ltntorch,
        HAND: by_hand,
        MODELS: lambda: net(x).sum(),
    }
    return Workload(f"no two of {count} classes", sides, parameters(net), target)


def digit_addition(options):
    net, a, b, total = mlp(784, 256, 128, 10), torch.randn(64, 784), torch.randn(64, 784), torch.randint(19, (64,))
    digit = {"Digit": lc.Predicate(net, activation="softmax")}
    terms = lc.logic_to_loss("Digit(a) + Digit(b) == total", digit)
    quantifier = lc.logic_to_loss("exists i in 0..9: Digit(a, i) & Digit(b, total - i)", digit)

    def formula(library):
        (Digit, Sum), (A, B, S) = library.Symbol("Digit Sum"), library.Variable("A B S")
        ways = [[library.And(Digit(A, i), Digit(B, s - i)) for i in range(10) if 0 <= s - i < 10] for s in range(19)]
        return library.Or(*[library.And(Sum(S, s), library.Or(*pairs)) for s, pairs in enumerate(ways)])

    D = ltn and ltn.Predicate(func=picked)

    def ltntorch():
        x, y, n = ltn.diag(
            ltn.Variable("x", net(a).softmax(-1)), ltn.Variable("y", net(b).softmax(-1)), ltn.Variable("n", total)
        )
        i, j = ltn.Variable("i", torch.arange(10)), ltn.Variable("j", torch.arange(10))
        adds_up = L.Exists([i, j], L.And(D(x, i), D(y, j)), [i, j, n], lambda i, j, n: i.value + j.value == n.value)
        return 1 - L.Forall([x, y, n], adds_up).value

    def by_hand():
        other = total[:, None] - torch.arange(10)
        both = net(a).softmax(-1) * net(b).softmax(-1).gather(1, other.clamp(0, 9)) * ((other >= 0) & (other < 10))
        return -torch.log(-torch.expm1(torch.log1p(-both).sum(1))).sum()

    sides = {
        "logicc, softmax terms": lambda: terms.loss(a=a, b=b, total=total),
        "logicc, exists": lambda: quantifier.loss(a=a, b=b, total=total),
        "pysignet": signet(formula, {"Digit": net, "Sum": lambda s, k: (s == k).float()}, A=a, B=b, S=total),
        "LTNtorch": ltn and ltntorch,
        HAND: by_hand,
        MODELS: lambda: (net(a) + net(b)).sum(),
    }
    yield Workload("digit addition, 64 pairs", sides, parameters(net), 6, unlike={"LTNtorch": "it has only p-means"})


def clause_set(options):
    for batch, target in ((64, 60), (4096, 5)):
        yield clause_workload("243 clauses", clauses.road_like(options.cnf), batch, target)


def clause_workload(name, cnf, batch, peer_target=2, hand_target=1.25):
    count, matrix = clauses.width(cnf), clauses.incidence(cnf)
    logits = (torch.randn(batch, count) / 2 - 3).requires_grad_()  # or pysignet's product of the clauses underflows
    rule_set = lc.logic_to_loss(clauses.as_text(cnf), clauses.labels(count))
    operators = lc.logic_to_loss(clauses.as_formula(cnf, lc), {"Y": lc.Predicate(nn.Identity(), activation="sigmoid")})
    sides = {
        "logicc, rule set": lambda: rule_set.loss(logits),
        "logicc, operators": lambda: operators.loss(X=logits),
        "pysignet": signet(lambda library: clauses.as_formula(cnf, library), COLUMN, X=logits.sigmoid),
        HAND: lambda: clauses.by_hand(logits, matrix),
    }
    return Workload(f"{name}, batch {batch:,}", sides, [logits], peer_target, hand_target)


WORKLOADS = [implication, no_two_classes, digit_addition, clause_set]
