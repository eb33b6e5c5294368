"""Rules that take each path of the kernels for GPUs, with inputs for them."""

import torch

import logicc as lc

SIGMOID, SOFTMAX = lc.Predicate(activation="sigmoid"), lc.Predicate(activation="softmax", dim=-1)


def logits(*shape):
    return torch.randn(shape, requires_grad=True)


def tagged():
    return {"T": logits(3, 21, 9), "M": torch.rand(3, 21) < 0.8}


CLAUSES = [f"~Y({i}) | Y({(7 * i + 3) % 40}) | Y({(i * i) % 40})" for i in range(40)]
RULES = {
    "clauses": (CLAUSES, lambda: {"Y": logits(70, 40)}),
    "listed": ("forall (c, p) in {(1, 0), (2, 0), (5, 1), (7, 5)}: Y(c) -> Y(p)", lambda: {"Y": logits(3, 8)}),
    "labels": ("T(y)", lambda: {"T": logits(5, 700), "y": torch.randint(700, (5,))}),
    "tags": ("forall t where M(t + 1): T(t + 1, 2) -> T(t, 1) | T(t, 2)", tagged),
    "triples": ("forall i, j, k: Y(i, j) & Y(j, k) -> Y(i, k)", lambda: {"Y": logits(11, 11)}),
    "pairs": ("forall i, j where x[i] < x[j]: y[i] <= y[j]", lambda: {"x": torch.randn(70), "y": logits(70)}),
    "best cases": (
        "exists i, j where M(i, j): Y(i, j)",
        lambda: {"Y": logits(2, 9, 40), "M": torch.rand(2, 9, 40) < 0.5},
    ),
    "pixels": ("forall h, w: ~(T(h, w, 0) & T(h + 1, w, 1))", lambda: {"T": logits(1, 3, 9, 40).movedim(1, -1)}),
    "count": ("at_most 3 i: Y(i)", lambda: {"Y": logits(9, 20)}),
    "long count": ("exactly 2 i: Y(i)", lambda: {"Y": logits(2, 70)}),
    "join": (
        "forall u: Y(u) -> exists (a, v) in E where a == u: ~Y(v)",
        lambda: {"Y": logits(1, 30), "E": torch.arange(180).view(90, 2) ** 2 // 7 % 30},
    ),
    "later steps": ("forall t: Y(t) -> exists u where u > t: ~Y(u)", lambda: {"Y": logits(12)}),
}


def loss_of(name, **options):
    return lc.logic_to_loss(RULES[name][0], {"Y": SIGMOID, "T": SOFTMAX}, **options)


def step(loss, values, **options):
    result = loss(**values, **options)
    weights = torch.arange(2.0, 2 + result.numel(), device=result.device).view(result.shape)
    return result, torch.autograd.grad(result, [value for value in values.values() if value.requires_grad], weights)
