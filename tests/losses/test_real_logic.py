"""Grounded symbols, aggregators, float comparisons and the rewrites for many variables."""

import gc
import itertools
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import logicc as lc
from logicc import Constant, Exists, ForAll, Function, LogicError, Predicate, Variable, compile_logic, logic_to_loss
from logicc.compiler.runtime import contraction

close = torch.testing.assert_close
Near = Predicate(func=lambda x, y: torch.exp(-torch.linalg.vector_norm(x - y, dim=-1)))
Is = Predicate(func=lambda x: x)
minus = Function(func=lambda x, y: x - y)
TRANSITIVE = "forall x, y, z: R(x, y) & R(y, z) -> R(x, z)"


def test_constants():
    centre, a, b = Constant([2.0, 3.0]), Constant([2.1, 3.0]), Constant([4.5, 0.8])
    assert [Near(c, centre).value.item() for c in (a, b)] == pytest.approx([0.9048, 0.0358], abs=1e-4)
    assert minus(a, b).value.tolist() == pytest.approx([-2.4, 2.2])
    assert (a - b)[0].value.item() == pytest.approx(-2.4)
    matrix = Constant(torch.rand(2, 3))
    close(minus(matrix, matrix).value, torch.zeros(2, 3))


def test_free_variables_are_axes_in_order_of_first_use():
    x, y, c = Variable("x", torch.rand(10, 2)), Variable("y", torch.rand(5, 2)), Constant([0.0, 1.0])
    assert (Near(x, y).shape(), Near(x, y).free_vars) == ((10, 5), ["x", "y"])
    assert (Near(y, x).shape(), minus(x, y).shape(), Near(c, y).shape()) == ((5, 10), (10, 5, 2), (5,))
    close(Near(x, y).value, torch.exp(-torch.cdist(x.value, y.value)))
    close(compile_logic(Near(x, y))(), Near(x, y).value)
    close(logic_to_loss(Near(x, y))(), torch.cdist(x.value, y.value).sum())
    assert ForAll(x, Near(x, y)).free_vars == ["y"] and "free_vars=['x', 'y']" in repr(Near(x, y))
    with pytest.raises(LogicError, match="Two different variables"):
        Near(x, Variable("x", torch.rand(3, 2))).shape()


def test_gradients_reach_trainable_constants_on_every_step():
    constants = [Constant([1.0, 1.0], trainable=True), Constant([-1.0, 2.0], trainable=True)]
    x = Variable.from_constants("x", constants)
    formula = ForAll(x, Near(x, Constant([0.0, 0.0])))
    parameters = logic_to_loss(formula).trainable_parameters
    assert parameters == [constant.value for constant in constants]
    optimiser, truths = torch.optim.SGD(parameters, lr=1.0), []
    for _ in range(4):
        optimiser.zero_grad()
        truths.append(formula.value)
        (1 - truths[-1]).backward()
        optimiser.step()
    assert all(earlier < later for earlier, later in itertools.pairwise(truths))


def test_a_snapshot_cannot_be_trained_on_twice():
    x = Variable("x", torch.stack([Constant(0.5, trainable=True).value]))
    ForAll(x, Is(x)).value.backward()
    with pytest.raises(LogicError, match="from_constants"):
        ForAll(x, Is(x)).value.backward()


def test_a_power_with_no_value_is_named():
    x = Variable("x", torch.rand(3))
    with pytest.raises(LogicError, match="power has no tensor"):
        _ = ForAll(x, Is(x), p=Variable("power")).value


def test_rebuilt_formulas_reuse_their_plan_and_keep_nothing_alive(monkeypatch):
    def step(p):
        data, model = torch.rand(4, 2), nn.Linear(2, 1)
        x = Variable("x", data)
        truths = model(data).sigmoid()
        close(Exists(x, Predicate(model)(x), p=p).value, (truths**p).mean() ** (1 / p))
        return weakref.ref(data), weakref.ref(model)

    references = step(2)
    monkeypatch.setattr("logicc.compiler.planner.build_plan", None)
    references += step(3)
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_shared_subterms_are_computed_once():
    rows = []
    double = Function(func=lambda x: rows.append(len(x)) or 2 * x)
    data = torch.rand(4, 2)
    x, y = Variable("x", data), Variable("y", data)
    truth = (Near(double(x), double(y)) & Near(double(double(x)), y)).value
    close(truth, torch.exp(-2 * torch.cdist(data, data) - torch.cdist(4 * data, data)))
    assert rows == [4, 4]


def test_one_table_for_each_model_and_domain():
    rows, data = [], torch.rand(4)
    symbols = {"R": lambda a, b: rows.append(len(a)) or a * b * b, "E": data}
    rules = f"{TRANSITIVE}\nforall x: ~R(x, x)\nforall (i, j) in [(0, 1), (3, 2)]: R(E[0], E[1]) | true\nR(E[i], E[j])"
    losses = logic_to_loss(rules, symbols).per_rule(x=data, y=data, z=data, i=torch.tensor([3]), j=torch.tensor([1]))
    close(losses["rule_2"], -(1 - data**3).log().sum())
    close(losses["rule_4"], -(data[3] * data[1] ** 2).log())
    assert rows == [16]


def test_zip_and_reuse_change_nothing():
    x, y = Variable("x", torch.rand(4, 2)), Variable("y", torch.rand(4, 2))
    near = Near(x, y)
    before = near.value
    close(ForAll(lc.Zip(x, y), near).value, 1 - (1 - before.diagonal()).square().mean().sqrt())
    close((Near(y, x) & near).value, before.T**2)
    close(near.value, before)


V = torch.tensor([0.8, 0.7])


@pytest.mark.parametrize(
    ("aggregator", "expected"),
    [
        (lc.PMeanError(100), 0.7021),
        (lc.PMeanError(2), 1 - 0.065**0.5),
        (lc.PMean(2), 0.565**0.5),
        (lc.Mean(), 0.75),
        (lc.Min(), 0.7),
        (lc.Max(), 0.8),
    ],
)
def test_aggregators(aggregator, expected):
    options = {"mode": "ltn", "forall": aggregator, "exists": aggregator}
    for text, empty in (("forall i: T(i)", 1), ("exists i: T(i)", 0)):
        assert compile_logic(text, **options)(T=V).item() == pytest.approx(expected, abs=1e-4)
        assert compile_logic(f"~({text})", **options)(T=V).item() == pytest.approx(1 - expected, abs=1e-4)
        guarded = compile_logic(text.replace(":", " where K(i):"), **options)
        truths = guarded(T=torch.tensor([0.8, math.nan, 0.7]), K=torch.tensor([[1, 0, 1], [0, 0, 0]]))
        assert truths.tolist() == pytest.approx([expected, empty], abs=1e-4)
        assert compile_logic(text, **options)(T=V[:0]) == empty


@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize("quantifier", [ForAll, Exists])
def test_p_means_have_finite_gradients_at_zero_and_one(value, quantifier):
    data = torch.full((3,), value, requires_grad=True)
    x = Variable("x", data)
    truth = quantifier(x, Is(x)).value
    assert truth == value
    close(torch.autograd.grad(truth, data)[0], torch.full((3,), 1 / 3))


def test_p_changes_without_compiling_again(monkeypatch):
    forall = lc.PMeanError(2)
    rule = compile_logic("(forall i: T(i)) & (exists[p=1] i: T(i))", mode="ltn", forall=forall)
    rule(T=V)
    monkeypatch.setattr("logicc.compiler.planner.build_plan", None)
    forall.p = 100
    assert rule(T=V).item() == pytest.approx(0.7021 * 0.75, abs=1e-4)


def test_a_rule_set_is_a_weighted_knowledge_base():
    loss = logic_to_loss("a [3]: P\nb: Q", mode="ltn")(P=V, Q=torch.tensor([0.5]))
    close(loss, torch.tensor((3 * 0.065 + 0.25) / 4).sqrt())
    x = Variable("x", V)
    close(lc.RuleSet({"a [3]": Is(x), "b": Is(Constant(0.5))}).value, 1 - loss)


def test_types_are_kept():
    seen = []
    x, n = Variable("x", V.double()), Variable("n", torch.tensor([2**40 + 1]))
    assert ForAll(x, Is(x)).value.dtype == torch.float64
    assert Function(func=lambda n: seen.append(n.dtype) or n + 1)(n).value.tolist() == [2**40 + 2]
    assert seen == [torch.long]


IMPLICATIONS = {
    "godel": lambda a, b: 1 if a <= b else b,
    "goguen": lambda a, b: 1 if a <= b else b / a,
    "kleene-dienes": lambda a, b: max(1 - a, b),
    "reichenbach": lambda a, b: 1 - a + a * b,
    "lukasiewicz": lambda a, b: min(1, 1 - a + b),
}
CONJUNCTIONS = {"product": lambda a, b: a * b, "godel": min, "lukasiewicz": lambda a, b: max(0, a + b - 1)}


@pytest.mark.parametrize("implication", IMPLICATIONS)
@pytest.mark.parametrize("tnorm", CONJUNCTIONS)
def test_any_implication_with_any_tnorm(implication, tnorm):
    cases = list(itertools.product([0.0, 0.25, 0.75, 1.0], repeat=3))
    expected = [IMPLICATIONS[implication](CONJUNCTIONS[tnorm](a, b), c) for a, b, c in cases]
    a, b, c = torch.tensor(cases).T
    rule = compile_logic("a & b -> c", mode="ltn", tnorm=tnorm, implication=implication)
    assert rule(a=a, b=b, c=c).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "distances"),
    [
        ("0 <= y <= 1", [2, 0, 3]), ("y == 1", [3, 0.5, 3]), ("~(y < 1)", [3, 0.5, 0]), ("~(y != 1)", [3, 0.5, 3]),
        ("y > 0 -> y > 5", None), ("y > 0 <-> y > 1", None), ("y > 0 xor y > 1", None), ("~(y > 0 & y < 1)", None),
    ],
)  # fmt: skip
@pytest.mark.parametrize("tnorm", ["product", "godel"])
def test_float_comparisons(text, distances, tnorm):
    y = torch.tensor([-2.0, 0.5, 4.0])
    losses = logic_to_loss(text, tnorm=tnorm, scale=0.5, post_processing="log")(y=y, reduction="none")
    assert (losses == 0).tolist() == compile_logic(text)(y=y, return_boolean=True).tolist()
    if distances:
        assert losses.tolist() == pytest.approx([2 * distance for distance in distances])


def test_comparisons_of_vectors_and_of_integer_functions():
    a, b = torch.tensor([[1.0, 5.0, 4.0]]), torch.tensor([[2.0, 3.0, 3.0]])
    assert [logic_to_loss(text)(a=a, b=b) for text in ("a <= b", "~(a <= b + 3)")] == [3, 1]
    with pytest.raises(LogicError, match="do not match"):
        logic_to_loss("a <= b")(a=a, b=b[:, :2])
    rule = compile_logic("P & parity(n) == 1 -> Q", {"parity": lambda n: n % 2})
    assert rule(n=torch.tensor([3, 4]), P=0.8, Q=0.4).tolist() == pytest.approx([0.5, 1])


def test_monotonicity_over_pairs():
    price, batch = nn.Linear(2, 1), torch.randn(30, 2)
    loss = logic_to_loss("forall x, y in Batch where x[0] <= y[0]: price(x) <= price(y)", {"price": price})
    close(loss(Batch=batch), ((price(batch) - price(batch).T).relu() * (batch[:, :1] <= batch[:, 0])).sum())


@pytest.fixture(params=["loops", "matrix products"])
def is_product(request, monkeypatch):
    if request.param != "loops":
        monkeypatch.setattr(contraction, "few_cases", lambda on_host: 0)
    return request.param != "loops"


@pytest.mark.parametrize("p", [1, 2, 7, 100])
@pytest.mark.parametrize("spread", [1, 30])
@pytest.mark.parametrize(
    ("text", "falsity"),
    [
        (TRANSITIVE, lambda r, f: r[:, :, None] * r * f[:, None]),
        (
            "forall x, y, z, w: R(x, y) & R(y, z) & R(z, w) -> R(x, w)",
            lambda r, f: torch.einsum("xy,yz,zw,xw->xyzw", r, r, r, f),
        ),
        ("forall x, y, z in range(5): R(x, x) -> R(y, 0)", lambda r, f: r.diagonal()[:, None] * f[:, 0]),
    ],
)
def test_contraction_agrees_with_broadcasting(text, falsity, spread, p, is_product):
    logits = (torch.randn(5, 5) * spread).requires_grad_()
    loss = logic_to_loss(text, {"R": Predicate(activation="sigmoid")}, mode="ltn", forall=lc.PMeanError(p))
    expected = (falsity(logits.double().sigmoid(), (-logits.double()).sigmoid()) ** p).mean() ** (1 / p)
    got = loss(R=logits)
    close(got, expected.float())
    close(torch.autograd.grad(got, logits), torch.autograd.grad(expected, logits))
    assert ("matrix product" in loss.explain(R=logits)) == is_product


@pytest.mark.parametrize("p", [2, 30])
def test_contraction_keeps_its_gradient_where_the_rule_nearly_holds(p, is_product):
    logits = (torch.randn(7, 7) - 5).requires_grad_()
    got = logic_to_loss(TRANSITIVE, {"R": Predicate(activation="sigmoid")}, mode="ltn", forall=lc.PMeanError(p))(
        R=logits
    )
    truths = logits.double().sigmoid()
    expected = ((truths[:, :, None] * truths * (1 - truths[:, None])) ** p).mean() ** (1 / p)
    close(torch.autograd.grad(got, logits), torch.autograd.grad(expected, logits))


class LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.entries = max(self.entries, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize(
    "options", [{}, {"tnorm": "godel"}, {"tnorm": "lukasiewicz"}, {"mode": "ltn", "tnorm": "godel"}]
)
def test_tiles_keep_value_and_gradient_under_the_budget(options, limits):
    table = (torch.rand(24, 24) * 0.9 + 0.05).requires_grad_()
    whole = logic_to_loss(TRANSITIVE, **options)(R=table)
    limits.memory, limits.kernels = 2000, False
    rule = logic_to_loss(TRANSITIVE, **options)
    close(rule(R=table), whole)
    close(torch.autograd.grad(rule(R=table), table), torch.autograd.grad(whole, table))
    with LargestTensor() as watch:
        rule(R=table).backward()
    assert 24 * 24 <= watch.entries <= 2000


def test_tiles_have_second_derivatives_and_find_hidden_parameters(limits):
    class Learned(lc.TNorm):
        power = nn.Parameter(torch.tensor(1.5))

        def conjunction(self, values):
            return values.prod(0)

        def disjunction(self, values):
            return 1 - ((1 - values) ** self.power).prod(0)

    table = (torch.rand(12, 12, dtype=torch.float64) * 0.3 + 0.7).requires_grad_()
    expected = torch.autograd.grad(compile_logic(TRANSITIVE, tnorm=Learned())(R=table).log(), Learned.power)
    limits.memory = 1100
    close(torch.autograd.grad(compile_logic(TRANSITIVE, tnorm=Learned())(R=table).log(), Learned.power), expected)
    rule = logic_to_loss(TRANSITIVE, tnorm="s-product")
    assert torch.autograd.gradgradcheck(lambda table: rule(R=table), table, fast_mode=True)


class Pairs(nn.Module):
    def __init__(self, normalised=False):
        super().__init__()
        self.net, self.rows = nn.Sequential(nn.BatchNorm1d(4) if normalised else nn.Identity(), nn.Linear(4, 1)), []

    def forward(self, a, b):
        self.rows.append(len(a))
        return self.net(torch.cat([a, b], 1)).sigmoid()


@pytest.mark.parametrize("text", ["forall x, y in D: R(x, y)", "forall x, y in D: R(x, y) -> R(y, x)"])
@pytest.mark.parametrize("normalised", [False, True])
def test_model_calls_are_split_only_past_the_budget(text, normalised, limits):
    model, data = Pairs(normalised), torch.randn(40, 2)
    whole = logic_to_loss(text, {"R": model})(D=data)
    assert model.rows == [1600]
    limits.memory, limits.model_inputs, model.rows = 1000, 4000, []
    split = logic_to_loss(text, {"R": model})(D=data)
    assert sum(model.rows) == 1600 and (len(model.rows) == 1) == normalised
    close(split, whole)
    close(*[torch.autograd.grad(loss, model.net[1].weight)[0] for loss in (split, whole)], rtol=1e-4, atol=1e-4)


def test_a_sparse_guard_runs_the_model_on_the_kept_pairs():
    model, data, edge = Pairs(), torch.randn(30, 2), torch.rand(30, 30) < 0.05
    got = logic_to_loss("forall i, j where Edge(i, j): R(E[i], E[j])", {"R": model, "E": data})(Edge=edge)
    assert model.rows == [edge.sum()]
    first, second = edge.nonzero().T
    close(got, -model(data[first], data[second]).log().sum())


def test_values_of_one_form_keep_their_own_outputs():
    x = Variable("x", torch.tensor([0.9]))

    def heads(rows):
        return {"a": rows, "b": 1 - rows}

    A, Same, B = (Predicate(heads, output=key) for key in "aab")
    close(torch.cat([(A(x) & Same(x)).value, (A(x) & B(x)).value]), torch.tensor([0.81, 0.09]))


@pytest.mark.parametrize("name", ["members", "operands", "batch", "part"])
def test_a_variable_may_have_any_name(name):
    rows = torch.rand(5, 4)
    close(lc.And(*[Is(Variable(name, rows), i) for i in range(4)]).value, rows.prod(1))


@pytest.mark.parametrize("budget", [{"model_inputs": 100}, {"memory": 16}])
def test_split_work_is_recomputed_with_the_weights_that_it_had(limits, budget, monkeypatch):
    net, rows = nn.Linear(6, 1), torch.randn(12, 3)
    vars(limits).update(budget)
    rule = logic_to_loss("forall x, y in E: R(x, y)", {"R": lambda a, b: net(torch.cat([a, b], 1)).sigmoid()})
    weights = {name: (3 * value).detach().requires_grad_() for name, value in rule.named_parameters()}
    got = torch.func.functional_call(rule, weights, (), {"E": rows})
    pairs = torch.cat([rows.repeat_interleave(12, 0), rows.repeat(12, 1)], 1)
    expected = nn.functional.softplus(-nn.functional.linear(pairs, *weights.values())).sum()
    close(*[torch.autograd.grad(loss, list(weights.values())) for loss in (got, expected)], atol=1e-3, rtol=1e-4)
    assert net.weight.grad is None and isinstance(net.weight, nn.Parameter)


def test_a_minimum_calls_the_model_on_the_kept_pairs_alone():
    rows, edge, seen = torch.rand(600, 1), torch.eye(600, dtype=torch.bool).roll(1, 1), []
    symbols = {"R": lambda a, b: seen.append(len(a)) or a * b, "E": rows}
    loss = logic_to_loss("forall i, j where Edge(i, j): R(E[i], E[j])", symbols, tnorm="godel")(Edge=edge)
    close(loss, 1 - (rows * rows.roll(-1)).min())
    assert seen == [600]


INNER = "(exists w in D: R(z, w) & R(w, y))"


@pytest.mark.parametrize(
    "rules",
    [
        [f"forall x, y in D: exists z in D: R(x, z) & {INNER}", f"forall x, y, z in D: {INNER}"],
        [
            "forall x, y in D: R(x, y) -> R(y, x)",
            "forall x, y in D: R(x, y) | R(y, x)",
            "forall x, y in D: (exists z in D: R(x, z) & R(z, y) & (R(x, y) | R(y, x))) -> R(x, y)",
        ],
    ],
)
def test_a_branch_may_need_what_another_rule_computes_after_it(rules):
    bindings = {"R": torch.rand(5, 5), "D": torch.arange(5)}
    alone = torch.stack([logic_to_loss(rule, mode="ltn")(**bindings) for rule in rules])
    close(logic_to_loss(rules, mode="ltn")(**bindings), alone.square().mean().sqrt())


def test_values_in_a_compiled_step():
    P, Q = lc.Predicate(lambda x: x[:, 0].sigmoid()), lc.Predicate(lambda x: x[:, 1].sigmoid())

    def step(rows):
        x = lc.Variable("x", rows)
        return lc.ForAll(x, P(x) >> Q(x)).value + lc.RuleSet([lc.Exists(x, Q(x))]).value

    compiled = torch.compile(step, backend="eager")
    try:
        for count in (4, 4, 7):
            rows = torch.randn(count, 2, requires_grad=True)
            got, expected = compiled(rows), step(rows)
            torch.testing.assert_close(*[(own, torch.autograd.grad(own, rows)) for own in (got, expected)])
    finally:
        torch.compiler.reset()
