"""Rules that torch does in one strong operation: a matrix product, `topk`, a gather or `index_add`."""

import torch
from torch.nn import functional as F

import logicc as lc
from benchmarks.workloads.tasks import SIGMOID, SOFTMAX, task
from benchmarks.workloads.untuned import logits_of


def dense_rules(options):
    y, matrix, bounds = logits_of(512 * options.scale, 500), torch.randn(100, 500), torch.randn(100)
    rule = lc.logic_to_loss("forall m: sum(A[m, n] * y[n] for n) <= b[m]", {"A": matrix, "b": bounds})
    yield task("100 dense constraints", lambda: rule(y=y), [y], lambda: F.linear(y, matrix, -bounds).relu().sum())


def dot_products(options):
    rows = logits_of(round(512 * options.scale**0.5), 128)
    rule = lc.logic_to_loss("forall i, j where i != j: sum(X[i] * X[j]) <= 1", {"X": rows})

    def by_hand():
        return (rows @ rows.T - 1).fill_diagonal_(0).relu().sum()

    yield task("dot products of 512 embeddings", rule, [rows], by_hand)


def allowed_classes(options):
    a, b = (logits_of(1024 * options.scale, classes) for classes in (200, 100))
    allowed = torch.rand(200, 100) < 0.3
    rule = lc.logic_to_loss("exists i, j where Ok(i, j): A(i) & B(j)", {"A": SOFTMAX, "B": SOFTMAX, "Ok": allowed})
    ones = allowed.float()

    def by_hand():
        return -((a.softmax(1) @ ones) * b.softmax(1)).sum(1).log().sum()

    changed = "exclusive alternatives add up"
    yield task("allowed pairs of 200 × 100 classes", lambda: rule(A=a, B=b), [a, b], by_hand, changed)


def many_best(options):
    y, rule = logits_of(1024 * options.scale, 1000), lc.logic_to_loss("at_most 50 t: y[t] > 0")

    def by_hand():
        excess = y.relu()
        return excess.sum() - excess.topk(50, sorted=False).values.sum()

    yield task("at most 50 of 1,000 values", lambda: rule(y=y), [y], by_hand, "a count adds up distances")


def few_triples(options):
    table, inverse, count = logits_of(20, 500, 500), torch.randperm(20), 50_000 * options.scale
    triples = torch.stack([torch.randint(size, (count,)) for size in table.shape], 1)
    rule = lc.logic_to_loss("forall (r, h, t) in T: K(r, h, t) -> K(inv[r], t, h)", {"K": SIGMOID, "inv": inverse})

    def by_hand():
        r, h, t = triples.unbind(1)
        places = torch.cat([(r * 500 + h) * 500 + t, (inverse[r] * 500 + t) * 500 + h])
        premise, conclusion = F.logsigmoid(table.view(-1).index_select(0, places)).chunk(2)
        return (premise - conclusion).relu().sum()

    yield task("50,000 triples of a table of 5,000,000", lambda: rule(K=table, T=triples), [table], by_hand)


def flows(options):
    nodes, flow = 100_000 * options.scale, logits_of(1_000_000 * options.scale)
    start, end = torch.randint(nodes, (2, len(flow)))
    text = f"forall n in range({nodes}): sum(f[e] for e where start[e] == n) == sum(f[e] for e where end[e] == n)"
    rule = lc.logic_to_loss(text, {"f": flow, "start": start, "end": end})

    def by_hand():
        return flow.new_zeros(nodes).index_add(0, start, flow).index_add(0, end, flow, alpha=-1).abs().sum()

    yield task("what flows in flows out, 1,000,000 edges", rule, [flow], by_hand)


WORKLOADS = [dense_rules, dot_products, allowed_classes, many_best, few_triples, flows]
