"""The kernels for NVIDIA cards. Their PTX runs thread by thread on the CPU, behind a stand-in for the driver."""

import math
import random
import re
import shutil
import subprocess
import threading
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p, sizeof
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import test_against_reference as against_reference
import torch
import torch.distributed as dist
from emulation.driver import ERRORS, Driver
from gpu_rules import RULES, SIGMOID, SOFTMAX, logits, loss_of, step
from scenarios import IN_ONE_GRAPH
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily

import logicc as lc
from logicc.compiler.render import targets
from logicc.compiler.render.cuda import driver as real_driver
from logicc.compiler.render.cuda import emitter
from logicc.compiler.render.cuda import teams as cuda_teams
from logicc.compiler.runtime import contraction
from logicc.compiler.schedule import teams
from logicc.programs import Program

PATHS = "path(X,Y) :- edge(X,Y). path(X,Z) :- path(X,Y), edge(Y,Z)."
PTXAS = shutil.which("ptxas")


def assert_as_in_torch(driver, loss, values, **options):
    driver.work.clear()
    got = step(loss, values, **options)
    assert any(work.name == "kernel" for work in driver.work)
    lc.limits.kernels = False
    try:
        torch.testing.assert_close(got, step(loss, values, **options), rtol=2e-4, atol=2e-5, equal_nan=True)
    finally:
        lc.limits.kernels = True


def counts_of(driver, loss, values):
    from benchmarks.harness import Workload
    from benchmarks.launches import counted

    trained = [value for value in values.values() if value.requires_grad]
    return counted(Workload("", {"logicc": lambda: loss(**values)}, trained), "logicc", driver)


@pytest.fixture
def any_teams(monkeypatch):
    """Every size of team must be right, and not only those that are fastest for the tests' small inputs."""
    chance, of_split = random.Random(0), teams.Planner.of_split
    monkeypatch.setattr(teams, "HOST_TIME", 0)  # which tries both orders of the loops
    monkeypatch.setattr(teams.Planner, "of_split", lambda *given: of_split(*given)._replace(cost=chance.random()))


@pytest.mark.parametrize("name", RULES)
def test_values_and_gradients(driver, name):
    assert_as_in_torch(driver, loss_of(name), RULES[name][1]())
    assert_as_in_torch(driver, loss_of(name, tnorm="godel"), RULES[name][1](), reduction="none")


def test_circuits_and_chains(driver, any_teams, limits):
    loss, values = loss_of("tags", mode="semantic"), RULES["tags"][1]()
    assert_as_in_torch(driver, loss, values)
    decoded, limits.kernels = loss.decode(**values), False
    torch.testing.assert_close(decoded, loss.decode(**values))


@pytest.mark.parametrize(("rows", "blocks"), [(3, 3), (20, 3), (900, 4)])
def test_a_circuit_takes_a_block_a_warp_or_a_thread_for_each_row(driver, rows, blocks):
    symbols = {"Y": SIGMOID, "Parent": [(child, (child - 1) // 70) for child in range(1, 141)]}
    loss = lc.logic_to_loss("forall (c, p) in Parent: Y(c) -> Y(p)", symbols, mode="semantic")
    if rows == 900:
        loss = loss_of("listed", mode="semantic")
    assert_as_in_torch(driver, loss, {"Y": logits(rows, 8 if rows == 900 else 141)})
    assert driver.work[0].blocks == blocks


@pytest.mark.parametrize("name", ["labels", "pairs", "best cases", "triples"])
def test_a_thread_takes_several_cases_at_a_time(driver, monkeypatch, name):
    monkeypatch.setattr(emitter, "_NARROW_SUM", 2)
    monkeypatch.setattr(teams.Planner, "of_split", _alone(teams.Planner.of_split))
    assert_as_in_torch(driver, loss_of(name, tnorm="godel" if name == "pairs" else None), RULES[name][1]())


def _alone(of_split):
    """Makes the planner give each case to a team of four threads, which then has many cases of the loops inside."""

    def choice(planner, nest, team, part, *rest):
        found = of_split(planner, nest, team, part, *rest)
        return found._replace(cost=found.cost + 1e9 * (part != (4 if team > 4 else 1)))

    return choice


@pytest.mark.parametrize("text", ["at_most 3 i where M(i): Y(i)", "~(exactly 19 i: Y(i) | Y(i + 1))"])
def test_a_long_count_goes_in_chunks(driver, text):
    truths = torch.rand(2, 75) ** 6
    truths[:, ::7], truths[0, 3] = 0, 1
    assert_as_in_torch(driver, lc.logic_to_loss(text), {"Y": truths.requires_grad_(), "M": torch.rand(2, 75) < 0.8})
    with pytest.raises(lc.LogicError, match="79 is outside"):
        lc.logic_to_loss("at_most 3 i in range(80): Y(i)")(Y=truths)


@pytest.mark.parametrize("name", ["product", "godel", "lukasiewicz", "ltn"])
def test_random_formulas_in_random_teams(driver, any_teams, name):
    seeds = against_reference.shifted(against_reference.SEEDS[::8], 1000 * len(name))
    against_reference.check_truths(name, seeds)
    if name == "product":
        against_reference.check_rules_about("long_exists", name, seeds[:2])
    assert len(driver.work) >= len(seeds[::3])  # the formulas that kernels run


@pytest.mark.parametrize("name", ["tags", "triples", "best cases", "count", "pixels"])
def test_random_teams_on_a_larger_card(driver, any_teams, name):
    driver.attributes[16], driver.blocks_each = 5, 1
    for _ in range(2):
        assert_as_in_torch(driver, loss_of(name), RULES[name][1]())


@pytest.mark.parametrize("name", ["clauses", "triples", "pairs"])
def test_deterministic_results_repeat(driver, deterministic, name):
    loss, values = loss_of(name), RULES[name][1]()
    assert_as_in_torch(driver, loss, values)
    torch.testing.assert_close(step(loss, values), step(loss, values), rtol=0, atol=0)
    assert driver.unordered_additions == 0
    torch.use_deterministic_algorithms(False)
    step(loss, values)
    assert driver.unordered_additions > 0


def test_torch_keeps_the_order_where_one_thread_would_have_to(driver, deterministic):
    driver.attributes[16] = 132
    values = {"Y": logits(50), "a": torch.randint(50, (100_000,)), "b": torch.randint(50, (100_000,))}
    logs = torch.nn.functional.logsigmoid(values["Y"])
    edges = {name: values[name] for name in "ab"}
    got = lc.logic_to_loss("forall e: Y(a[e]) -> Y(b[e])", {"Y": SIGMOID, **edges})(Y=values["Y"][None])
    torch.testing.assert_close(got, (logs[values["a"]] - logs[values["b"]]).relu().sum())
    assert not driver.work


def test_the_emulation_finds_a_missing_barrier(monkeypatch):
    barrier = cuda_teams.Teams.barrier
    monkeypatch.setattr(cuda_teams.Teams, "barrier", lambda self, size: barrier(self, min(size, teams.BLOCK)))
    with pytest.raises(AssertionError, match="race"), Driver().installed(), pytest.warns(match="LAUNCH_FAILED"):
        loss_of("pairs")(**RULES["pairs"][1]())


def test_other_sizes_reuse_a_kernel_until_it_suits_them_badly(driver):
    loss = lc.logic_to_loss("forall i: Y(i) -> ~Y(i + 1)", {"Y": SIGMOID})
    for shape in ((300, 3), (0, 3), (1, 2), (7, 12), (1100, 2)):
        assert_as_in_torch(driver, loss, {"Y": logits(*shape)})
    modules, driver.runs = len(driver.modules), False
    loss(Y=logits(2, 10**6))
    assert (modules, len(driver.modules)) == (2, 3)
    assert driver.work[-1].blocks == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_precisions_and_strides(driver, dtype):
    table = torch.randn(9, 21, 6).to(dtype).requires_grad_()
    values = {"T": table.permute(2, 1, 0)[::2], "M": (torch.rand(21) < 0.8).expand(3, 21)}
    loss = loss_of("tags")
    with torch.autocast("cpu"):
        got = step(loss, values)
    expected = step(loss, {**values, "T": values["T"].double()})
    assert got[0].dtype == torch.promote_types(dtype, torch.float32) and got[1][0].dtype == dtype
    torch.testing.assert_close(got[0], expected[0].to(got[0]))
    torch.testing.assert_close(got[1][0], expected[1][0].to(dtype))


@pytest.mark.parametrize("term", ["x ** y", "x % y", "x // y"])
def test_arithmetic_that_the_card_has_no_instruction_for(driver, term):
    numbers = torch.tensor([0, 1, -1, 2, -2, 3, 0.1, -0.5, 7.25, 1e-3, 40, math.inf, -math.inf, math.nan])
    x, y = torch.cartesian_prod(numbers, numbers).unbind(1)
    expected = {"x ** y": torch.pow, "x % y": torch.remainder, "x // y": torch.floor_divide}[term](x, y)
    kept = expected.isfinite() & (y != 0) | (term == "x ** y")
    x, y, expected = x[kept], y[kept], expected[kept]
    rule = lc.compile_logic(f"{term} < z")
    for z in (expected * 1.00001 + 1e-30, expected * 0.99999 - 1e-30, torch.zeros_like(x)):
        assert torch.equal(rule(x=x, y=y, z=z, return_boolean=True), expected < z)
    assert len(driver.work) == 3
    assert torch.equal(rule(x=x.double(), y=y.double(), z=z.double(), return_boolean=True)[:5], (expected < z)[:5])
    assert len(driver.work) == 3  # float64 is left to torch


def test_a_bad_index_raises_and_leaves_the_card_usable(driver):
    loss, values = loss_of("labels"), RULES["labels"][1]()
    for bad in (700, -5, 2**40):
        with pytest.raises(lc.LogicError, match=str(bad)):
            loss(T=values["T"], y=values["y"].index_fill(0, torch.tensor(3), bad))
    assert_as_in_torch(driver, loss, values)
    listed = loss_of("listed")
    for _ in range(2):
        with pytest.raises(lc.LogicError, match="7"):
            listed(Y=logits(3, 7))


@pytest.mark.parametrize("bad", ["P", "Q"])
def test_a_bad_value_in_any_kernel_of_a_call_raises(driver, bad):
    loss = lc.logic_to_loss(["exists i: P(i)", "forall i: Q(i)"])  # a ranking reads P first
    values = {name: torch.rand(2, 50) for name in "PQ"}
    loss(**values)
    values[bad][1, 7] = -0.25
    with pytest.raises(lc.LogicError, match=f"{bad}.*-0.25"):
        loss(**values)


@pytest.mark.parametrize("where", ["cpu", "card", "torch", "compiled"])
def test_without_validation_a_bad_value_gives_nan(request, limits, where):
    if where == "card":
        request.getfixturevalue("driver")
    limits.kernels = where != "torch"
    rules = lc.logic_to_loss(["T(y)", "P"], {"T": SOFTMAX}, validate=False)
    loss = torch.compile(rules, backend="eager", fullgraph=IN_ONE_GRAPH) if where == "compiled" else rules
    values = {"T": logits(2, 4), "y": torch.tensor([1, 3]), "P": torch.tensor([0.5, 1.0])}
    expected = torch.nn.functional.cross_entropy(values["T"], values["y"], reduction="sum") + math.log(2)
    torch.testing.assert_close(loss(**values), expected)
    for bad in ({"y": torch.tensor([1, 4])}, {"P": torch.tensor([0.5, 1.5])}):
        result, (gradient,) = step(loss, values | bad)
        assert result.isnan() and gradient.isnan().any()
        assert all(part.isnan() for part in rules.per_rule(**values | bad).values())
        with pytest.raises(lc.LogicError):  # a count cannot be NaN
            rules.report(**values | bad)


def test_without_validation_a_multiplier_outlives_a_bad_batch():
    multiplier = lc.Multiplier(0.1)
    loss = lc.CombinedLoss({"rule": loss_of("labels", validate=False)}, {"rule": multiplier})
    loss({"rule": {"T": logits(1, 4), "y": torch.tensor([1])}}).backward()
    before = {name: value.clone() for name, value in multiplier.state_dict().items()}
    bad = loss({"rule": {"T": logits(1, 4), "y": torch.tensor([4])}})
    bad.backward()
    assert bad.isnan()
    torch.testing.assert_close(multiplier.state_dict(), before)


@pytest.mark.parametrize("tolerance", [0.0, 2.0])
def test_a_multiplier_moves_in_one_kernel_as_it_does_on_a_cpu(tolerance):
    multipliers, losses = [lc.Multiplier(0.5, tolerance) for _ in range(2)], torch.rand(40) * torch.linspace(8, 1, 40)
    losses[7] = math.nan
    for loss in losses:
        multipliers[0].update(loss)
    with Driver().installed() as driver:
        for loss in losses:
            multipliers[1].update(loss)
        assert len(driver.work) == len(losses)
        torch.testing.assert_close(*[own.state_dict() for own in multipliers], rtol=1e-4, atol=1e-5)
        combined = lc.CombinedLoss({"rule": loss_of("count")}, {"rule": multipliers[1]})
        counts = counts_of(driver, lambda **values: combined({"rule": values}), RULES["count"][1]())
    assert counts.launches <= 10 and counts.waits == 0


def test_validate_takes_a_boolean():
    with pytest.raises(lc.LogicError, match="True or False"):
        lc.logic_to_loss("P", validate="no")


@pytest.mark.parametrize(
    ("name", "options", "launches", "waits"),
    [
        *[(name, {}, 3, 0) for name in ("clauses", "tags", "triples", "pairs", "count", "listed")],
        ("best cases", {}, 4, 0),
        ("listed", {"mode": "semantic"}, 5, 0),
        ("tags", {"mode": "semantic"}, 6, 0),
        ("triples", {"mode": "ltn"}, 3, 0),
        ("labels", {}, 3, 1),
        ("labels", {"validate": False}, 7, 0),
    ],
)
def test_launches_and_waits(driver, name, options, launches, waits):
    values = RULES[name][1]()
    counts = counts_of(driver, loss_of(name, **options), values)
    assert counts.peak >= sum(value.nbytes for value in values.values() if value.requires_grad)
    assert 2 <= counts.launches <= launches and counts.waits == waits


def test_no_memory_goes_to_what_is_not_needed(driver):
    """To a wide copy of a float32 column, or to the pairs' indices while a model runs."""
    driver.runs, y = False, logits(5000)
    policy = lc.logic_to_loss("debt > 45 -> Y", {"Y": SIGMOID}).partial({"debt": np.ones(5000, np.float32)})
    assert counts_of(driver, policy, {"Y": y}).peak < 1.2 * y.nbytes
    driver.runs, scale = True, logits(1)
    near = lc.Predicate(lambda a, b: (scale * (a - b).expand(-1, 20)).sum(-1), activation="sigmoid")
    pairs = lc.logic_to_loss("forall i, j where M(i, j): Near(X[i], X[j])", {"Near": near, "X": torch.randn(30, 1)})
    counts = counts_of(driver, lambda scale: pairs(M=torch.ones(30, 30, dtype=torch.bool)), {"scale": scale})
    assert counts.peak < 900 * (96 + 8)  # each pair takes 96 bytes in the model, and its indices would take 16


def test_a_p_mean_is_a_matrix_product_once_it_has_many_cases(driver, monkeypatch):
    monkeypatch.setattr(contraction, "few_cases", lambda on_host: 11**3)
    loss = loss_of("triples", mode="ltn")
    for size, launches in ((11, 3), (12, 10)):
        values = {"Y": logits(size, size)}
        p = values["Y"].sigmoid()
        expected = (p[:, :, None] * p * (1 - p[:, None])).square().mean().sqrt()
        slopes = torch.autograd.grad(2 * expected, values["Y"])
        torch.testing.assert_close(step(loss, values), (expected, slopes))
        assert counts_of(driver, loss, values).launches == launches


def test_a_count_that_varies_shares_the_one_wait(driver):
    loss, values = lc.logic_to_loss("exactly k i: Y(i)", {"Y": SIGMOID}), {"Y": logits(2, 20)}
    for k in ([1, 3], [9, 0]):  # the second is past what the first plan allows for
        assert_as_in_torch(driver, loss, values | {"k": torch.tensor(k)})
        fixed = [
            lc.logic_to_loss(f"exactly {own} i: Y(i)", {"Y": SIGMOID})(Y=y[None]) for own, y in zip(k, values["Y"])
        ]
        torch.testing.assert_close(loss(**values, k=torch.tensor(k)), sum(fixed))
    assert counts_of(driver, loss, values | {"k": torch.tensor(k)}).waits == 1


@pytest.mark.parametrize("with_model", [False, True])
def test_a_join_waits_once_whether_or_not_its_edges_change(driver, with_model):
    body = "P(Y, v)" if with_model else "Y(v)"
    symbols = {"P": lc.Predicate(lambda y: y, activation="sigmoid")} if with_model else {"Y": SIGMOID}
    loss = lc.logic_to_loss(f"forall u in range(20): forall (a, v) in E where a == u: {body} | u > 99", symbols)
    values = {"Y": logits(1, 30), "E": torch.randint(30, (90, 2))}
    for is_new in (False, False, True, True):
        if is_new:
            values["E"].data.random_(30)
        kept = values["E"][values["E"][:, 0] < 20, 1]
        torch.testing.assert_close(loss(**values), -torch.nn.functional.logsigmoid(values["Y"][0, kept]).sum())
        assert counts_of(driver, loss, values).waits == 1
    values["E"][3] = torch.tensor([0, 30])
    with pytest.raises(lc.LogicError, match="30 is outside"):
        loss(**values)


def test_a_ranking_over_a_join_sums_each_key_once(driver, any_teams):
    """Teams of other sizes would round it otherwise, and the best case would then equal none."""
    loss = lc.logic_to_loss("forall u: exists (a, v) in E where a == u: sum(Y[u, c] * Y[v, c] for c) > 9")
    edges = torch.stack([torch.arange(60) % 20, torch.randint(20, (60,))], 1)
    assert_as_in_torch(driver, loss, {"Y": logits(1, 20, 24).double(), "E": edges})


class Counted(torch.nn.Linear):
    """Its probabilities have to be checked."""

    calls = 0

    def forward(self, *inputs):
        self.calls += 1
        return super().forward(torch.cat(inputs, 1))[:, 0].tanh().square()


@pytest.mark.parametrize(
    ("text", "launches"),
    [
        ("forall u in range(20): at_most 1 (a, v) in E where a == u: P(X[v])", 13),
        ("forall u in range(20): exists (a, v) in E where a == u: P(X[u], X[v])", 12),
        ("forall g: exists v where G[v] == g: P(X[v])", 6),
    ],
)
def test_a_join_shares_the_one_wait_with_a_model_that_runs_once(driver, text, launches):
    """Each graph is new, and the fourth is past what the earlier ones let a call assume."""
    model, points = Counted(2 * text.count("X["), 1), torch.randn(30, 2)
    rule, every_pair = [
        lc.logic_to_loss(own, {"P": model}, tnorm="s-product")
        for own in (text, re.sub(r"(\S+) == (.)", r"~(\1 != \2)", text).replace("g:", "g in Groups:"))
    ]
    points[29] = math.nan if "E" in text else 0  # only edges from outside the range lead there

    def graph(is_large=False):
        edges, groups = torch.randint(20, (60, 2)), torch.randint(8, (30,)) * (1 + 3 * is_large)
        edges[:20, 0], edges[20 : 20 + 25 * is_large, 0], edges[-1] = torch.arange(20), 7, torch.tensor([25, 29])
        return {"X": points.clone().requires_grad_(), "E": edges, "G": groups}

    def loss(X, rules=rule, **values):
        return rules(X=lc.Constant(X), **values)

    for values in [graph(), graph(), graph(), graph(True), graph()]:
        lc.limits.kernels = False
        try:
            expected = step(loss, values, rules=every_pair, Groups=values["G"].unique())
        finally:
            lc.limits.kernels, model.calls = True, 0
        torch.testing.assert_close(step(loss, values), expected)
        assert model.calls == 1 and expected[1][0].isfinite().all()
    counts = counts_of(driver, loss, values)
    assert counts[:2] == (launches, 1)
    if "E" in text:
        values["E"][0, 1] = 30
        with pytest.raises(lc.LogicError, match="30 is outside"):
            loss(**values)


def test_a_call_that_repeats_keeps_its_models_results_too(driver):
    model, points = Counted(2, 1), torch.randn(30, 2)
    loss = lc.logic_to_loss("forall g: exactly 1 v where G[v] == g: P(X[v])", {"P": model, "X": points})
    groups = torch.arange(30) % 6
    results = [loss(G=own) for own in (groups, groups, groups, groups * 5)]
    assert model.calls == 4
    torch.testing.assert_close(results[-1], results[0])


def test_keys_that_are_nan_match_nothing(driver):
    keys = torch.tensor([1, math.inf, math.nan, -math.nan, math.inf, -math.inf, 1, 1, 0] * 2)
    counted = lc.compile_logic("forall u: exactly n[u] v where x[v] == x[u]: y[v] > 0")
    for _ in range(2):
        keys = keys.flip(0)
        assert counted(x=keys[None], y=torch.ones(1, 18), n=(keys == keys[:, None]).sum(1)[None], return_boolean=True)


def test_logits_need_no_wait_beside_that_for_a_size(driver):
    near = lc.Predicate(lambda a, b: (a * b).sum(-1), activation="sigmoid")
    pairs = lc.logic_to_loss("forall i, j where M(i, j): Near(X[i], X[j])", {"Near": near})
    values = {"X": logits(9, 2), "M": torch.rand(9, 9) < 0.3}
    assert counts_of(driver, lambda X, M: pairs(X=lc.Constant(X), M=M), values)[:2] == (10, 1)
    count = lc.logic_to_loss("exactly k i: P(X, i)", {"P": lc.Predicate(lambda x: x, activation="sigmoid")})
    assert counts_of(driver, count, {"X": logits(2, 20), "k": torch.tensor([1, 3])}).waits == 1
    with pytest.raises(lc.LogicError, match="1.5 is not a whole"):
        count(X=logits(2, 20), k=torch.tensor([1.5, 3]))


def test_an_error_that_only_a_false_assumption_causes_is_not_raised(driver, limits):
    """With the groups of the calls before, some would have no rows, and the rule could not hold."""
    limits.kernels, y = False, torch.rand(4)
    for last in (y, y.clone().requires_grad_()):  # the first repeats the call before, and runs as that was written out
        loss = lc.logic_to_loss("forall g: exists v where G[v] == g: Y(v)", mode="semantic")
        loss(Y=y[:3], G=torch.tensor([0, 0, 1000]))
        loss(Y=y, G=torch.tensor([0, 0, 1000, 1000]))
        expected = -(1 - (1 - y.view(2, 2)).prod(1)).log().sum()
        torch.testing.assert_close(loss(Y=last, G=torch.tensor([5, 5, 900, 900])), expected)


def test_lengths_and_class_names_share_the_one_wait(driver):
    lists = lc.logic_to_loss("forall i: A(i) -> B(i)")
    rows = [torch.rand(3, requires_grad=True), torch.rand(2, requires_grad=True)]
    assert counts_of(driver, lambda a, b: lists(A=[a, b], B=[a, b]), dict(zip("ab", rows))).waits == 1
    with pytest.raises(lc.LogicError, match="lengths differ: in row 0 they are 3 and 2"):
        lists(A=rows, B=rows[::-1])

    symbols = {"T": lc.Predicate(activation="softmax", classes=["cat", "dog"])}
    text, values = 'T(kind) & P | home == "zoo"', {"T": logits(2, 2), "P": torch.rand(2)}
    good, bad = [{"kind": np.array(["dog", last]), "home": np.array(["zoo", "farm"])} for last in ("cat", "cow")]
    for mode in ("tnorm", "semantic"):
        loss = lc.logic_to_loss(text, symbols, mode=mode)
        assert counts_of(driver, loss.partial(good), values).waits == 1
        with pytest.raises(lc.LogicError, match="Row 1 of kind is 'cow', which is not a class"):
            loss(bad, **values)
    assert lc.logic_to_loss(text, symbols, validate=False)(bad, **values).isnan()


def test_a_sparse_guard_runs_in_kernels_with_one_wait(driver):
    loss, y = lc.logic_to_loss("forall u: Y(u) -> forall v where E(u, v): Y(v)"), torch.rand(1, 6, requires_grad=True)
    dense = (torch.rand(6, 6) < 0.4).float()
    counts = counts_of(driver, partial(loss, E=dense.to_sparse()), {"Y": y})
    assert counts.launches <= 10 and counts.waits == 1
    for weights in (dense, dense * torch.rand(6, 6), dense):  # those up to ½ are stored, but do not count
        expected = step(loss, {"Y": y, "E": (weights > 0.5)[None]})
        torch.testing.assert_close(step(loss, {"Y": y, "E": weights.to_sparse()}), expected)


def test_a_sharded_call_never_runs_again(driver, limits, monkeypatch):
    """The other ranks would not, so each call must exchange as often as the last, whatever its edges."""
    text, limits.kernels, gather = "forall u: Y(u) -> at_most 1 (a, v) in E where a == u: Y(v)", False, dist.all_gather
    loss, y, exchanges = lc.logic_to_loss(text, {"Y": SIGMOID}, sharded=["Y"]), logits(2, 9), []
    monkeypatch.setattr(dist, "all_gather", lambda *given: exchanges[-1].append(gather(*given)))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for edges in torch.randint(9, (3, 20, 2)):
            exchanges.append([])
            loss(Y=y, E=edges)
    finally:
        dist.destroy_process_group()
    assert list(map(len, exchanges)) == [2, 2, 2]


def test_columns_and_weights_are_sent_without_a_wait(monkeypatch, limits):
    """On tensors that only claim to be on a card."""
    faking, copies, limits.kernels = FakeTensorMode(allow_non_fake_inputs=True), [], False

    class Copying(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function is torch.Tensor.to and arguments[0].is_cpu and arguments[1] == card:
                copies.append((len(arguments[0]), (options or {}).get("non_blocking")))
                return on_card(arguments[0])
            return function(*arguments, **options or {})

    def on_card(tensor):
        with unset_fake_temporarily():
            return FakeTensor(faking, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), card)

    card, loss = torch.device("cuda", 0), lc.logic_to_loss("a [2]: age > 3 -> P\nb [3]: ~P")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    loss.weights["a"] = 5
    with Copying(), faking:
        assert loss({"age": np.arange(7.0)}, P=on_card(torch.empty(7))).device == card
    assert sorted(copies) == [(2, True), (7, True)]


def projecting(text):
    rule = lc.logic_to_loss(text)
    return lambda **values: rule.project("y", **values)["y"]


@pytest.mark.parametrize(("shared_bytes", "rows"), [(227 * 1024, 3), (2**13, 40)], ids=["shared", "global"])
def test_a_projection_is_one_launch_each_way(driver, limits, shared_bytes, rows):
    """Its groups take the sparse method, the dense one and bounds alone. The first row has no solution."""
    text = "(forall i in 0..8: y[i] <= y[i + 1]) & y[10] + y[11] == total & y[10] <= 2 * y[11] & -1 <= y <= 1"
    values = {"y": logits(rows, 14), "total": torch.rand(rows).index_fill(0, torch.tensor(0), 3).requires_grad_()}
    driver.attributes[97] = shared_bytes
    assert_as_in_torch(driver, projecting(text), values)
    assert len(driver.work) == 2 and not driver.faults


def test_a_row_that_overflows_float16_stays_as_it_was(driver):
    project, y = projecting("y[0] + y[1] <= -9 & y[2] + y[3] >= total"), logits(2, 4).half()
    values = {"y": y, "total": torch.tensor([9, 2e5])}
    result, (gradient,) = step(project, values)
    assert (result != y).tolist() == [[True] * 4, [False] * 4]
    assert gradient.tolist() == [[-0.5, 0.5, -0.5, 0.5], [6, 7, 8, 9]]
    assert counts_of(driver, lambda **values: project(**values).sum(), values).launches == 11


def test_a_projection_waits_only_for_its_data(driver):
    project, y = projecting("forall i, j where i < j: y[i] <= y[j]"), logits(2, 3)
    capped = partial(projecting("sum(y) <= cap"), cap=torch.ones(2))
    for call, waits in ((project, 0), (capped, 1)):
        counts = counts_of(driver, lambda y: call(y=y).sum(), {"y": y})  # noqa: B023
        assert counts.launches <= 6 and counts.waits == waits
    with driver.capturing() as graph:
        result = project(y=y)
        with pytest.raises(lc.LogicError, match="CUDA graph"):
            capped(y=y)
    assert project(y=torch.tensor([[1.0, 0]])).tolist() == [[0.5, 0.5]]  # another size has tables of its own
    y.data.copy_(torch.tensor([3.0, 1, 4]))
    graph.replay()
    assert result.tolist() == [[2, 2, 4]] * 2


def test_a_graph_takes_a_join_with_any_edges(driver):
    loss, values = loss_of("join"), RULES["join"][1]()
    others = values | {"E": values["E"].flip(1)}
    expected = loss(**others)
    loss(**values)
    with driver.capturing():
        torch.testing.assert_close(loss(**others), expected)


def test_a_graph_takes_a_join_that_sorts_for_the_edges_of_its_warm_up(driver):
    loss = lc.logic_to_loss("forall u: Y(u) -> at_most 2 (a, v) in E where a == u: Y(v)", {"Y": SIGMOID})
    values = RULES["join"][1]()
    with driver.capturing(), pytest.raises(lc.LogicError, match="warmed up"):
        loss(**values)
    expected = loss(**values)
    with driver.capturing():
        torch.testing.assert_close(loss(**values), expected)
        assert loss(**values | {"E": values["E"].flip(0)}).isnan()
    loss(**values | {"E": values["E"].flip(0)})  # after a change it takes any, unless a list is much longer
    with driver.capturing():
        torch.testing.assert_close(loss(**values | {"E": values["E"].roll(5, 0)}), expected)
        assert loss(**values | {"E": values["E"] * torch.tensor([0, 1])}).isnan()


@pytest.mark.parametrize(("quantifier", "symbols"), [("exactly 1", {"Y": SIGMOID}), ("exists", {})])
def test_groups_in_bins(driver, quantifier, symbols):
    """At first their values are taken for row numbers, which saves a wait."""
    loss = lc.logic_to_loss(f"forall g: {quantifier} v where graph[v] == g: Y(v)", symbols, tnorm="s-product")
    values = {"Y": torch.rand(60, requires_grad=True), "graph": torch.randint(9, (60,)) * 2}
    assert_as_in_torch(driver, loss, values)
    counts = counts_of(driver, loss, values)
    assert counts.launches <= 10 and counts.waits == 1
    assert_as_in_torch(driver, loss, values | {"graph": values["graph"] + 2000})


def test_a_graph_refuses_what_must_wait(driver):
    near = lc.Predicate(lambda a, b: (a * b).sum(-1), activation="sigmoid")
    known = torch.rand(40, 40) < 0.1
    pairs = lc.logic_to_loss("forall i, j where M(i, j): Near(X[i], X[j])", {"Near": near})
    with driver.capturing(), pytest.raises(lc.LogicError, match="CUDA graph"):
        pairs(X=logits(1, 40, 2), M=known[None])


def derived(text, semiring="max-product"):
    layer = Program(text).layer(semiring)
    return lambda **facts: torch.cat([table.flatten() for table in layer(**facts).values()])


def test_a_program_is_one_launch_each_way(driver, limits):
    """With two predicates in one recursion, further facts for one of them, and a table that the rows share."""
    text = """
        odd(X,Y) :- e(X,Y), X != Y.  odd(X,Z) :- even(X,Y), e(Y,Z).  even(X,Z) :- odd(X,Y), e(Y,Z), not u(Y).
        loop(X,X) :- odd(X,Y), even(Y,1), not e(_,X).
    """
    facts = {"e": torch.rand(2, 7, 7).mT ** 3, "u": torch.rand(7) / 9, "even": torch.rand(7, 7) ** 30}
    assert_as_in_torch(driver, derived(text, "max-min"), {k: v.double().requires_grad_() for k, v in facts.items()})
    assert len(driver.work) - len(driver.allocated) == 2


def test_a_program_waits_only_to_check_its_truths(driver, limits):
    paths, edge = derived(PATHS), (torch.rand(9, 9) < 0.2).float().requires_grad_()
    assert_as_in_torch(driver, paths, {"edge": edge})  # in which most proofs tie
    assert counts_of(driver, lambda edge: paths(edge=edge).sum(), {"edge": edge})[:2] == (6, 1)
    with pytest.raises(lc.LogicError, match="outside"):
        paths(edge=edge * 2)
    with driver.capturing():
        assert paths(edge=edge * 2).isnan().all() and torch.equal(paths(edge=edge > 0), paths(edge=edge))


def test_the_indices_of_a_models_inputs_are_checked_by_a_kernel(driver):
    model, values = torch.nn.Linear(3, 1), {"X": logits(6, 3), "a": torch.tensor([5, 0, 2])}
    loss = lc.logic_to_loss("forall e: P(X[a[e]])", {"P": lc.Predicate(model, activation="sigmoid"), "a": values["a"]})
    expected = -torch.nn.functional.logsigmoid(model(values["X"][values["a"]])).sum()
    torch.testing.assert_close(loss(X=values["X"][None]), expected)
    counts = counts_of(driver, loss, {"X": values["X"][None]})
    assert counts.launches <= 10 and counts.waits == 1
    with pytest.raises(lc.LogicError, match="5 is outside"):
        loss(X=values["X"][None, :5])


def test_a_model_over_listed_edges(driver, limits):
    near = lc.Predicate(lambda a, b: (a * b.flip(-1)).sum(-1), activation="sigmoid")
    rule = lc.logic_to_loss("forall (a, b) in E: Near(X[a], X[b])", {"Near": near})
    loss, values = lambda X, E: rule(X=lc.Constant(X), E=E), {"X": logits(6, 3), "E": torch.randint(6, (9, 2))}
    assert_as_in_torch(driver, loss, values)
    assert counts_of(driver, loss, values)[:2] == (8, 1)
    with pytest.raises(lc.LogicError, match="6 is outside"):
        loss(values["X"], torch.tensor([[0, 6]]))


def test_work_goes_to_the_current_stream_from_any_thread(driver):
    loss, values = loss_of("clauses"), RULES["clauses"][1]()
    driver.stream = 2**40 + 8
    results = loss(**values), loss(**values, reduction="none").sum()
    thread = threading.Thread(target=sum(results).backward)  # which has no context, as autograd's own have none
    thread.start()
    thread.join()
    assert {work.stream for work in driver.work} == {2**40 + 8}
    assert {work.thread for work in driver.work} == {threading.get_ident(), thread.ident}
    driver.stream += 8  # its kernels may run beside the first stream's, so they count their blocks elsewhere
    loss(**values)
    assert len(driver.allocated) == 2
    torch.testing.assert_close(values["Y"].grad, step(loss, values)[1][0])


def test_a_graph_replays_with_new_values(driver):
    loss, values, arriving = loss_of("triples"), RULES["triples"][1](), torch.tensor(2.0)
    with driver.capturing() as graph:
        result = loss(**values)
        (gradient,) = torch.autograd.grad(result, values["Y"], arriving)
    assert not driver.allocated  # a graph may be replayed on any stream
    for _ in range(2):
        values["Y"].data.normal_()
        graph.replay()
        torch.testing.assert_close((result, (gradient,)), step(loss, values))


def test_a_graph_does_not_wait_for_checks(driver):
    values = {"T": logits(2, 4), "y": torch.tensor([1, 4])}
    with driver.capturing():
        assert loss_of("labels")(**values).isnan()
        with pytest.raises(lc.LogicError, match="CUDA graph"):
            lc.compile_logic("T(y)", {"T": SOFTMAX})(**values, return_boolean=True)
        assert len(lc.compile_logic("T(y)", {"T": SOFTMAX}, validate=False)(**values, return_boolean=True)) == 2


@pytest.mark.parametrize(
    ("function", "error"),
    [
        ("cuInit", "NOT_INITIALIZED"),
        ("cuModuleLoadData", "UNSUPPORTED_PTX_VERSION"),
        ("cuLaunchCooperativeKernel", "COOPERATIVE_LAUNCH_TOO_LARGE"),
    ],
)
def test_torch_takes_over_what_the_driver_refuses(driver, function, error):
    values, loss = RULES["clauses"][1](), loss_of("clauses")
    driver.refusing[function] = error
    with pytest.warns(match=f"plain torch operations, since {function} gave CUDA_ERROR_{error}") as warned:
        got = [step(loss, values, reduction=reduction) for reduction in ("sum", "sum", "none")]
    assert len(warned) <= 2
    driver.refusing.clear()
    torch.testing.assert_close(got[1:], [step(loss_of("clauses"), values, reduction=r) for r in ("sum", "none")])


def test_other_devices_get_torch(monkeypatch):
    driver, cuda = Driver(), torch.device("cuda", 0)
    monkeypatch.setattr(targets, "on_card", targets.on_card.__wrapped__)
    monkeypatch.setattr(real_driver, "library", lambda: driver)
    target_for = targets.target_for
    assert target_for(cuda) is not None and target_for(torch.device("mps")) is None
    driver.attributes[75] = 6
    with pytest.warns(match="compute capability"):
        assert target_for(cuda) is None
    driver.attributes[75] = 9
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert target_for(cuda) is None


@pytest.mark.skipif(not PTXAS, reason="needs the CUDA toolkit")
@pytest.mark.parametrize("card", ["sm_75", "sm_90"])
def test_ptxas_accepts_the_kernels(driver, tmp_path, card):
    driver.runs, driver.attributes[16] = False, 132
    for name in list(RULES)[card == "sm_90" :: 2]:
        step(loss_of(name), RULES[name][1]())
    if card == "sm_90":
        projecting("y >= 0")(y=logits(1, 2))
    else:
        step(derived(PATHS), {"edge": torch.rand(3, 3, requires_grad=True)})
    for text in driver.modules:
        (tmp_path / "kernel.ptx").write_text(text)
        found = subprocess.run([PTXAS, f"-arch={card}", "kernel.ptx"], cwd=tmp_path, capture_output=True, text=True)
        assert (found.returncode, found.stderr) == (0, "")


def cuda_header():
    """From the toolkit, or from the package that torch's builds for CUDA depend on."""
    beside = [Path("/usr/local/cuda/include/cuda.h"), *Path(torch.__file__).parents[1].glob("nvidia/*/include/cuda.h")]
    return next((path.read_text(encoding="utf-8") for path in beside if path.exists()), None)


@pytest.mark.skipif(not cuda_header(), reason="needs cuda.h")
def test_the_calls_are_as_the_header_declares_them():
    header, handles = cuda_header(), dict.fromkeys(["CUcontext", "CUmodule", "CUfunction", "CUstream"], c_void_p)
    enums = dict.fromkeys(["int", "CUresult", "CUdevice", "CUdevice_attribute", "CUstreamCaptureMode"], c_int)
    enums["CUfunction_attribute"] = c_int
    plain = {"unsigned int": c_uint, "size_t": c_size_t, "CUdeviceptr": c_uint64, **enums, **handles}
    for name, types in real_driver.PROTOTYPES.items():
        short = name.removesuffix("_v2")
        assert bool(re.search(rf"#define {short} +\S*{short}_v\d", header)) == (short != name), name
        parameters = re.search(rf"CUresult CUDAAPI {short}\((.*?)\);", header, re.DOTALL)[1].split(",")
        for parameter, ours in zip(parameters, types, strict=True):
            kind, stars = re.fullmatch(r"\s*(.*?) *(\**) *\w+", parameter).groups()
            if not stars or kind not in plain:
                assert ours is plain[kind] if not stars else sizeof(ours) == sizeof(c_char_p), (name, parameter)
            else:
                assert ours._type_ is plain[kind], (name, parameter)
    for name, number in (real_driver.CONSTANTS | ERRORS).items():
        assert re.search(rf"\b{name} += {number}\b", header), name
