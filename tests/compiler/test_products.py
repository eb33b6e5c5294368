"""Large sums of products run as matrix products. Here every size counts as large."""

import math

import pytest
import torch
from torch.testing import assert_close

import logicc as lc
from logicc.compiler.render import products
from logicc.compiler.runtime import contraction

SOFTMAX, SIGMOID = lc.Predicate(activation="softmax"), lc.Predicate(activation="sigmoid")
GENERATOR = torch.Generator().manual_seed(0)
MATRIX = torch.randn(6, 6, dtype=torch.float64, generator=GENERATOR)
ALLOWED = (torch.rand(6, 6, generator=GENERATOR) < 0.4).fill_diagonal_(True)


def pairs(a, b):
    return a.softmax(-1)[..., :, None] * b.softmax(-1)[..., None, :]


# The rule, its symbols, and its loss from the tensors a and b, each of which has the shape (5, 6).
RULES = {
    "a quadratic form": (
        "sum(a[i] * S[i, j] * b[j] for i, j) <= 1",
        {"S": MATRIX},
        lambda a, b: (((a @ MATRIX) * b).sum(1) - 1).relu().sum(),
    ),
    "linear constraints": (
        "forall m: sum(2 * S[m, n] * a[n] for n) <= b[m]",
        {"S": MATRIX},
        lambda a, b: (2 * a @ MATRIX.T - b).relu().sum(),
    ),
    "a chain of three": (
        "forall m: sum(S[m, i] * S[i, j] * a[j] for i, j) <= b[m]",
        {"S": MATRIX},
        lambda a, b: (a @ (MATRIX @ MATRIX).T - b).relu().sum(),
    ),
    "a mean under a guard": (
        "forall m: mean(a[n] for n where Ok(m, n)) <= b[m]",
        {"Ok": ALLOWED},
        lambda a, b: (a @ ALLOWED.T.double() / ALLOWED.sum(1) - b).relu().sum(),
    ),
    "allowed classes": (
        "exists i, j where Ok(i, j): a(i) & b(j)",
        {"Ok": ALLOWED, "a": SOFTMAX, "b": SOFTMAX},
        lambda a, b: -(pairs(a, b) * ALLOWED).sum((1, 2)).log().sum(),
    ),
    "forbidden classes": (
        "~exists (i, j) in Bad: a(i) & b(j)",
        {"Bad": ALLOWED.nonzero(), "a": SOFTMAX, "b": SOFTMAX},
        lambda a, b: -(pairs(a, b) * ~ALLOWED).sum((1, 2)).log().sum(),
    ),
    "ordered classes": (
        "K(a) <= K(b)",
        {"K": lc.Predicate(lambda x: x, activation="softmax")},
        lambda a, b: -pairs(a, b).triu().sum((1, 2)).log().sum(),
    ),
    "a count of pairs": (
        "sum(S[i, j] * a(i) * b(j) for i, j) == 0",
        {"S": MATRIX, "a": SIGMOID, "b": SIGMOID},
        lambda a, b: ((a.sigmoid() @ MATRIX) * b.sigmoid()).sum(1).abs().sum(),
    ),
}
NEAR = "forall i, j where i != j & Real(i) & Real(j): sum(X[i] * X[j]) <= 1"


@pytest.fixture
def taken(monkeypatch):
    """The matrix products that have run."""
    found, multiply = [], contraction.precisely
    monkeypatch.setattr(products, "_WORK_PER_ENTRY", 0)
    monkeypatch.setattr(contraction, "few_cases", lambda on_host: 0)
    monkeypatch.setattr(contraction, "precisely", lambda *given: found.append(given) or multiply(*given))
    return found


def tensors(scale=1.0):
    return [(scale * torch.randn(5, 6, dtype=torch.float64)).requires_grad_() for _ in range(2)]


def with_gradients(loss, inputs, **options):
    return loss, *torch.autograd.grad(loss, inputs, materialize_grads=True, **options)


@pytest.mark.parametrize("name", RULES)
def test_values_and_two_derivatives(name, taken):
    text, symbols, by_hand = RULES[name]
    rule = lc.logic_to_loss(text, symbols)
    for _ in range(3):  # the last is a repeated call
        a, b = inputs = tensors()
        taken.clear()
        assert_close(with_gradients(rule(a=a, b=b), inputs), with_gradients(by_hand(a, b), inputs))
        assert taken
    firsts = [with_gradients(loss, inputs, create_graph=True)[1] for loss in (rule(a=a, b=b), by_hand(a, b))]
    assert_close(*[with_gradients((first * b).sum(), inputs) for first in firsts])


@pytest.mark.parametrize("name", ["a quadratic form", "allowed classes"])
@pytest.mark.parametrize("way", ["torch", "func", "compiled"])
def test_in_other_set_ups(name, way, taken, limits):
    text, symbols, by_hand = RULES[name]
    rule, (a, b), limits.kernels = lc.logic_to_loss(text, symbols), tensors(), way != "torch"
    call = torch.compile(rule, backend="aot_eager") if way == "compiled" else rule
    for _ in range(3):
        if way == "func":
            slope = torch.func.grad(lambda a: rule(a=a, b=b))(a)
        else:
            (slope,) = torch.autograd.grad(call(a=a, b=b), a)
        assert_close(slope, torch.autograd.grad(by_hand(a, b), a)[0])


def test_a_sum_that_would_underflow(taken):
    text, symbols, _ = RULES["allowed classes"]
    a, b = inputs = tensors(2000)
    logs = (a.log_softmax(1)[:, :, None] + b.log_softmax(1)[:, None]).masked_fill(~ALLOWED, -math.inf)
    expected = -logs.logsumexp((1, 2)).sum()
    assert expected > 1000
    assert_close(with_gradients(lc.logic_to_loss(text, symbols)(a=a, b=b), inputs), with_gradients(expected, inputs))
    assert taken


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_in_a_row_that_is_left_out(dtype, taken):
    rows, real = torch.randn(7, 4).to(dtype), torch.arange(7) != 2
    rows[2], rows.requires_grad = math.nan, True
    kept = rows[real].float()
    expected = (kept @ kept.T - 1).fill_diagonal_(0).relu().sum()
    got = lc.logic_to_loss(NEAR, {"Real": real})(X=lc.Constant(rows))
    assert_close(with_gradients(got, [rows]), with_gradients(expected, [rows]), rtol=2e-2, atol=1e-2)
    assert_close(got, expected)
    assert taken


@pytest.mark.parametrize("poison", [math.nan, -math.inf])
@pytest.mark.parametrize(
    "text",
    [
        "forall m: sum(a[i] * b[i] * S[i, m] for i) <= 0 where keep",
        "forall m where m < 3: sum(a[n] * b[m] for n where n <= m) <= 0",
        "forall m where m < 3 & sum(a[n] for n where n // 2 <= m // 2) > 0: b[m] <= 0",
        "sum(a[i] * S[i, j] * S[j, k] * b[k] for i, j, k where keep & i < 3) <= -1",
        "sum(b[i] * S[i, j] * a[j] for i, j where i > j + 1) <= 0",
    ],
)
def test_what_a_guard_leaves_out_reaches_nothing(text, poison, taken, limits):
    a, b = inputs = tensors()
    a.data[1, 4] = poison
    rule, found = lc.logic_to_loss(text, {"S": MATRIX}), []
    for limits.kernels in (False, True):
        found.append(with_gradients(rule(a=a, b=b, keep=torch.arange(5) != 1), inputs))
    assert taken and all(part.isfinite().all() for part in found[0])
    assert_close(*found)


def test_integers_keep_their_digits(taken):
    a, matrix = torch.tensor([[2**24 + 1, -(2**24)]] * 3), torch.ones(3, 2, dtype=torch.int64)
    rule = lc.logic_to_loss("forall m: sum(a[n] * S[m, n] * c for n) <= 0", {"S": matrix})
    assert rule(a=a, c=torch.ones(3, dtype=torch.float64)) == 9
    a, matrix = torch.full((2, 3), 2**30 + 1), torch.full((3, 3), 2**30 + 1)
    rule = lc.compile_logic("forall m: sum(S[m, n] * a[n] for n) == total", {"S": matrix})
    assert rule(a=a, total=3 * (2**30 + 1) ** 2 + torch.arange(2)).tolist() == [1, 0]


def test_what_stays_in_loops(taken, limits):
    rows = lc.Constant(torch.randn(7, 4))
    lc.logic_to_loss("forall i, j where Near(i, j): sum(X[i] * X[j]) <= 1", {"Near": torch.eye(7).bool()})(X=rows)
    limits.memory = 48  # one fewer than the pairs
    lc.logic_to_loss("forall i, j: sum(X[i] * X[j]) <= 1")(X=rows)
    assert not taken


def test_the_choice_follows_each_call():
    rule, matrix = lc.logic_to_loss("forall m: sum(S[m, n] * a[n] for n) <= 0"), torch.randn(100, 200)
    for rows, is_product in ((4, False), (200, True), (4, False)):
        a = torch.randn(rows, 200)
        assert_close(rule(a=a, S=lc.Constant(matrix)), (a @ matrix.T).relu().sum(), rtol=1e-4, atol=0)
        assert ("matrix product" in rule.explain(a=a, S=lc.Constant(matrix))) == is_product
