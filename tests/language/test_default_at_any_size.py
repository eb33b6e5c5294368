"""The exceptions that let the default product learn, each against a value worked out without logicc."""

import itertools
import math

import pytest
import torch
from scenarios import IN_ONE_GRAPH
from torch.nn.functional import logsigmoid
from torch.testing import assert_close

from logicc import Predicate, compile_logic, logic_to_loss

SIGMOID, SOFTMAX = Predicate(activation="sigmoid"), Predicate(activation="softmax")
TABLES = {**dict.fromkeys("ABPQ", SIGMOID), **dict.fromkeys("CD", SOFTMAX)}


def noise(*shape, seed=0, spread=1.0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return (values * spread).requires_grad_()


def same(got, expected, *inputs, tolerance=1e-7):
    assert_close(got, expected.to(got.dtype), atol=tolerance, rtol=tolerance)
    slopes = [torch.autograd.grad(v.sum(), inputs, retain_graph=True, materialize_grads=True) for v in (got, expected)]
    assert_close(*slopes, atol=tolerance, rtol=tolerance)


def any_of(truths):
    return 1 - (1 - truths).prod(-1)


@pytest.mark.parametrize(
    "conclusion",
    ["forall i: B(i)", "~exists i: ~B(i)", "~~forall i: B(i)", "forall i: B(i) & B(0)", "B(0) -> forall i: B(i)"],
)
def test_a_false_premise_asks_nothing_of_a_long_conclusion(conclusion):
    assert logic_to_loss(f"A -> ({conclusion})", TABLES)(A=torch.tensor([-8.0]), B=torch.zeros(1, 100)) == 0


def test_an_implication_is_spread_over_its_conclusion():
    a, b, p = noise(4), noise(4, 6, seed=1), noise(4, 6, seed=2)
    expected = (logsigmoid(a)[:, None] - logsigmoid(b)).relu().sum()
    same(logic_to_loss("A -> forall i: B(i)", TABLES)(A=a, B=b), expected, a, b)
    textbook = (logsigmoid(a) - logsigmoid(b).sum(1)).relu().sum()
    same(logic_to_loss("A -> forall i: B(i)", TABLES, tnorm="r-product")(A=a, B=b), textbook, a, b)
    # Both quantifiers walk an axis of one size, and each keeps its own cases.
    mask = noise(4, 6, seed=3).detach() > 0
    padded = torch.where(mask, b, math.nan)
    rule = logic_to_loss("(exists i in 0..5 where ~M(i): P(i)) -> forall j in 0..5 where M(j): B(j)", TABLES)
    premise = any_of(p.sigmoid() * ~mask)
    expected = ((premise.clamp(min=1e-300).log()[:, None] - logsigmoid(b)).relu() * mask).sum()
    same(rule(P=torch.where(mask, math.nan, p), B=padded, M=mask), expected, p, b)


@pytest.mark.parametrize("count", ["at_most 2 i: B(i)", "exactly 1 i: B(i)", "~at_least(1, B(0), B(1))"])
def test_a_count_costs_its_premise_times_its_loss(count):
    a, p, b = noise(4), noise(4, seed=2), noise(4, 30, seed=1)
    own = logic_to_loss(count, TABLES, tnorm="s-product")(B=b, reduction="none")
    same(logic_to_loss(f"A -> {count}", TABLES)(A=a, B=b, reduction="none"), a.sigmoid() * own, a, b)
    nested = logic_to_loss(f"A -> P -> {count}", TABLES)(A=a, P=p, B=b, reduction="none")
    same(nested, a.sigmoid() * p.sigmoid() * own, a, p, b)


def test_a_count_that_cannot_hold_leaves_the_premise_to_be_made_false():
    a = noise(3)
    same(logic_to_loss("A -> at_least 3 i: B(i)", TABLES)(A=a, B=noise(3, 2)), -logsigmoid(-a).sum(), a)


EXCLUSIVE = {
    "C(0) | C(2)": lambda c, d: c in (0, 2),
    "C < 2": lambda c, d: c < 2,
    "C == 0 | C > 2": lambda c, d: c == 0 or c > 2,
    "C != D": lambda c, d: c != d,
    "C == D": lambda c, d: c == d,
    "C != D + 1": lambda c, d: c != d + 1,
    "C < D": lambda c, d: c < d,
    "C + D == 4": lambda c, d: c + d == 4,
    "exists c: C(c) & D(c)": lambda c, d: c == d,
    "exists c in {0, 3}: C(c)": lambda c, d: c in (0, 3),
    "exists c: exists d where c + d < 3: C(c) & D(d)": lambda c, d: c + d < 3,
    "exists (c, d) in [(0, 1), (0, 2), (1, 2)]: C(c) & D(d)": lambda c, d: (c, d) in [(0, 1), (0, 2), (1, 2)],
    "C(0) & D(0) | C(0) & D(1) | C(1) & D(0)": lambda c, d: (c, d) in [(0, 0), (0, 1), (1, 0)],
    "(C(0) | C(1)) & D(0) | C(2) & ~D(0)": lambda c, d: c < 2 and d == 0 or c == 2 and d != 0,
    "C(0) | C(1) | D(0) | D(3)": lambda c, d: c < 2 or d in (0, 3),
}


@pytest.mark.parametrize("text", EXCLUSIVE)
@pytest.mark.parametrize("spread", [1, 100])
@pytest.mark.parametrize("negated", [False, True])
def test_exclusive_alternatives_are_exact_from_logits_of_any_size(text, spread, negated):
    c, d = noise(12, 4, spread=spread), noise(12, 4, seed=1, spread=spread)
    pairs = [pair for pair in itertools.product(range(4), repeat=2) if EXCLUSIVE[text](*pair) != negated]
    expected = -torch.stack([c.log_softmax(1)[:, i] + d.log_softmax(1)[:, j] for i, j in pairs]).logsumexp(0)
    rule = logic_to_loss(f"~({text})" if negated else text, TABLES)
    same(rule(C=c.float(), D=d.float(), reduction="none"), expected, c, d, tolerance=3e-4)


def test_classes_that_differ_cost_no_more_than_the_classes(limits):
    even = torch.zeros(1, 100)
    assert_close(compile_logic("C != D", TABLES)(C=even, D=even), torch.tensor([0.99]))
    limits.cases, even = 10**6, torch.zeros(2, 100_000)
    for text in ("C != D", "~(C == D)"):
        assert_close(compile_logic(text, TABLES)(C=even, D=even), torch.full((2,), 1 - 1e-5))


@pytest.mark.parametrize("text", ["C(y[0][0]) | C(y[0][1])", "exists c in y[0]: C(c)"])
@pytest.mark.parametrize("negated", [False, True])
def test_classes_from_data_add_up_where_they_differ(text, negated):
    logits, y = noise(2, 4), torch.tensor([[0, 3], [2, 2]])
    shares = logits.softmax(1)
    expected = torch.stack([shares[0, 0] + shares[0, 3], 1 - (1 - shares[1, 2]) ** 2])
    got = compile_logic(f"~({text})" if negated else text, TABLES)(C=logits, y=y[:, None])
    same(got, 1 - expected if negated else expected, logits)


def test_a_softmax_that_no_kept_case_reads_may_hold_nan():
    logits, allowed = noise(2, 3), torch.tensor([[True, False, True], [False] * 3])
    padded = torch.where(allowed.any(1, keepdim=True), logits, math.nan)
    got = compile_logic("~exists c where M(c): C(c)", TABLES)(C=padded, M=allowed)
    same(got, 1 - (logits.softmax(1) * allowed).sum(1), logits)


def test_a_long_exists_learns():
    logits = torch.full((1, 200), -0.5, requires_grad=True)
    rule = logic_to_loss("exists t: P(t)", TABLES)
    same(rule(P=logits), -any_of(logits[0, :4].sigmoid()).log(), logits, tolerance=1e-6)
    optimiser = torch.optim.Adam([logits], lr=0.1)
    for _ in range(20):
        optimiser.zero_grad()
        rule(P=logits).backward()
        optimiser.step()
    assert compile_logic("exists t: P(t)", TABLES)(P=logits, return_boolean=True)


def test_which_quantifiers_are_scored_on_their_best_cases():
    a, p = noise(3), noise(3, 5, 6, seed=1) - 2
    truths = p.sigmoid().flatten(1)
    best, every = any_of(truths.topk(4).values), any_of(truths)

    def truth(text):
        return compile_logic(text, TABLES)(A=a, P=p)

    for text in ("exists i, j: P(i, j)", "exists i: exists j: P(i, j)", "~forall i: ~exists j: P(i, j)"):
        same(truth(text), best, p)
    same(truth("~exists i, j: P(i, j)"), 1 - every, p)
    same(truth("(forall i, j: ~P(i, j)) -> false"), best, p)
    both_ways = (best / a.sigmoid()).clamp(max=1) * (a.sigmoid() / best).clamp(max=1)
    same(truth("A <-> exists i, j: P(i, j)"), both_ways, a, p)
    same(compile_logic("exists i, j: P(i, j)", TABLES, tnorm="s-product")(P=p), every, p)


@pytest.mark.parametrize("premise", ["(exists t: P(t))", "~(forall t: ~P(t))", "(at_least 1 t: P(t)) & true"])
def test_a_long_premise_is_no_truer_than_its_best_cases(premise):
    """Under the plain product, 200 unlikely cases would make it certain, and would have no gradient."""
    p, q, y = noise(3, 200, spread=0.3) - 3, noise(3, seed=1) - 2, noise(3, seed=2)
    best = any_of(p.sigmoid().topk(4).values)
    rule = logic_to_loss(f"{premise} -> Q", TABLES)
    same(rule(P=p, Q=q), (best.log() - logsigmoid(q)).relu().sum(), p, q)
    assert rule(P=p, Q=torch.zeros(3)) == 0
    same(logic_to_loss(f"{premise} -> y >= 5", TABLES)(P=p, y=y), (best * (5 - y)).sum(), p, y)
    for labels in (torch.tensor([False, True, False]), torch.tensor([0.0, 1, 0])):  # here every case has its loss
        same(logic_to_loss(f"{premise} -> L", TABLES)(P=p, L=labels), -logsigmoid(-p[::2]).sum(), p)


@pytest.mark.parametrize("text", ["at_least 2 t where M(t): P(t)", "~at_most 1 t where M(t): P(t)"])
@pytest.mark.parametrize("spread", [1, 60])
def test_at_least_is_scored_on_three_more_cases_than_it_needs(text, spread):
    logits, mask = noise(3, 40, spread=spread) - 3 * spread, noise(3, 40, seed=1).detach() > 0
    best = logits.masked_fill(~mask, -math.inf).topk(5).values
    outcomes = torch.tensor([signs for signs in itertools.product((-1, 1), repeat=5) if signs.count(1) >= 2])
    expected = -logsigmoid(best[:, None] * outcomes).sum(2).logsumexp(1)
    same(logic_to_loss(text, TABLES)(P=logits.masked_fill(~mask, math.nan), M=mask, reduction="none"), expected, logits)


def test_the_best_cases_are_found_tile_by_tile(limits):
    limits.memory, limits.kernels = 2**10, False
    a, b = noise(300) - 3, noise(200, seed=1) - 3
    rule = logic_to_loss("exists i, j: A(i) & B(j)", TABLES)
    same(rule(A=a, B=b), -any_of((a.sigmoid()[:, None] * b.sigmoid()).flatten().topk(4).values).log(), a, b)
    assert "in tiles" in rule.explain(A=a, B=b)


@pytest.mark.parametrize(
    "text",
    [
        "(A -> at_least 2 t: P(t)) & (exists t: P(t)) & ~(C(0) | C(n))",
        "(age > 0 -> A) & (A -> exists t: y[t] >= 3) & at_most 1 t: y[t] < 0",
    ],
)
def test_the_exceptions_compile_as_one_graph(text):
    torch.compiler.reset()  # after other shapes, the backward pass is compiled ahead and cannot keep its graph
    values = {"A": noise(3), "P": noise(3, 9, seed=1), "C": noise(3, 4, seed=2), "y": noise(3, 9, seed=3)}
    data, rule = {"n": torch.arange(3), "age": noise(3, seed=4).detach()}, logic_to_loss(text, TABLES)
    got = torch.compile(rule, backend="aot_eager", fullgraph=IN_ONE_GRAPH)(**values, **data, reduction="mean")
    same(got, rule(**values, **data, reduction="mean"), *values.values())


def test_a_guarded_model_runs_once_for_the_falsity_of_a_sum():
    points, outputs = noise(20, 3), []

    def relation(a, b):
        outputs.append(a * b)
        return outputs[-1]

    text = "forall x, y in Points where x == y: ~(R(x, y, 0) | R(x, y, 1))"
    loss = logic_to_loss(text, {"R": Predicate(relation, activation="softmax")})(Points=points)
    same(loss, -points.square().log_softmax(1)[:, 2].sum(), points)
    assert len([output for output in outputs if len(output) >= 20]) == 1


def test_a_count_of_probabilities_learns_at_zero():
    b = torch.zeros(1, 2, requires_grad=True)
    logic_to_loss("A -> at_least 1 i: B(i)")(A=torch.tensor([0.5]), B=b).backward()
    assert_close(b.grad, -torch.ones(1, 2))
