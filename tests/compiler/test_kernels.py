"""Kernels against the torch renderer, on the sizes, strides, threads and bad inputs that the reference never sees."""

import math
import multiprocessing
import os
import random
import re

import pytest
import random_formulas as rf
import torch
from kernel_harness import Watch, fenced, in_turns
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import logicc as lc
from logicc.compiler.render.cpu import emitter, kernel, lookahead
from logicc.compiler.render.llvm import machine
from logicc.compiler.schedule import crowding

SEEDS = range(int(os.environ.get("LOGICC_SEEDS", 12)))
SYMBOLS = {**rf.predicates(), "y": lc.Function()}
BACK_ENDS = [{"tnorm": name} for name in ("product", "r-product", "s-product", "lukasiewicz", "godel", "mixed")]
BACK_ENDS += [{"mode": "ltu"}, {"mode": "ltn"}]
SIZES = [(17, 5), (0, 3), (1, 17), (16, 16), (15, 33), (33, 15), (100, 3), (2, 100), (3, 1), (3, 0)]  # rows, length
RULES = {
    "neighbours": "forall t where M(t): A(t) -> A(t + 1) | B(t)",
    "crossed": "forall i, j: R(i, j) & A(i) -> C(j)",
    "labels": "forall t: S(t, n) | ~B(t)",
    "best": "exists i, j where i != j: R(i, j) & A(j)",
    "scan": "forall t: A(t) -> exists u where u > t: C(u)",
    "count": "p -> at_most 2 t where M(t): A(t)",
    "impossible count": "at_most 1 t: A(t) | n >= 0",
    "terms": "forall t: abs(y[t] - mean(y)) <= (n + t) % 3 / 4",
    "nearest": "exists t where M(t): y[t] ** 2 >= 9",
    "sampled": "forall[sample=20] i, j: R(i, j) | A(j)",
    "gathered": "p | (exists v in [2, 0] where n + v == n: ~A(v + v))",
    "diagonal": "forall i: R(i, i) | A(i)",
    "rolled": [f"A({i % 3}) & C({i // 3 % 3}) -> B({i // 9})" for i in range(27)],
}


@pytest.fixture
def watch(monkeypatch):
    return Watch(monkeypatch)


def bindings(rules, rows, length, dtype=torch.float64, kind="plain", layout="dense"):
    names, values = set(re.findall(r"\w+", str(rules))), {"n": torch.randint(max(length, 1), (rows,))}
    for name, (rank, how, batched) in {**rf.TABLES, "y": (1, "number", True)}.items():
        noise = torch.randn((rows,) * batched + (length,) * rank, dtype=torch.float64)
        is_chosen = torch.rand(noise.shape) < 0.2 * (kind == "certain")
        if how == "probability":
            noise = torch.where(is_chosen, noise > 0, noise.sigmoid())
        elif how in ("sigmoid", "softmax"):
            scale = torch.tensor([1, 20, 45, 100, 3000])[torch.randint(5, noise.shape)] if kind == "large" else 1.5
            noise = torch.where(is_chosen, noise * math.inf if how == "sigmoid" else -math.inf, noise * scale)
        values[name] = noise > -0.3 if how == "crisp" else noise.to(dtype)
    values = {name: fenced(laid_out(value, layout), rows != 1) for name, value in values.items() if name in names}
    return {name: value.requires_grad_(value.is_floating_point()) for name, value in values.items()}


def laid_out(tensor, layout):
    if layout == "dense" or not tensor.dim():
        return tensor
    if layout == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    return torch.stack([tensor, tensor], -1)[..., 1] if layout == "sliced" else tensor[:1].expand(tensor.shape)


def outcome(call, values):
    """The result and its gradients, or None if the call is refused."""
    torch.manual_seed(0)
    try:
        result = call(**values)
    except lc.LogicError:
        return None
    trained = [value for value in values.values() if torch.is_tensor(value) and value.requires_grad]
    if not result.requires_grad:
        return [result, *map(torch.zeros_like, trained)]
    weights = (torch.arange(result.numel()) % 3 + 0.5).reshape(result.shape).to(result)
    return [result, *torch.autograd.grad(result, trained, weights, materialize_grads=True)]


def check(call, values, watch, limits, tolerance=1e-7):
    limits.kernels = False
    expected = outcome(call, values)
    limits.kernels, watch.in_torch = True, 0
    got = outcome(call, values)
    assert (got is None) == (expected is None)
    assert got is None or not watch.in_torch
    for ours, theirs in zip(got or (), expected or ()):
        assert ours.isfinite().all()
        assert_close(ours, theirs, atol=tolerance * (1 + theirs.abs().max().item() if theirs.numel() else 0), rtol=0)
    return got


def calls_of(rules, **options):
    loss = lc.logic_to_loss(rules, SYMBOLS, **options)
    return {
        "loss": loss,
        "rows": lambda **values: loss(**values, reduction="none"),
        "mean": lambda **values: loss(**values, reduction="mean"),
        "by rule": lambda **values: torch.stack(list(loss.per_rule(**values).values())),
    }


@pytest.mark.parametrize(("number", "name"), list(enumerate(RULES)))
def test_any_size_and_any_logit(number, name, watch, limits):
    call, answered = list(calls_of(RULES[name]).values())[number % 4], 0
    for size, kind in zip(SIZES, ["plain", "large", "certain"] * 4):
        answered += check(call, bindings(RULES[name], *size, kind=kind), watch, limits) is not None
    assert answered >= len(SIZES) - 2


@pytest.mark.parametrize("rules", ["B(n) & (sum(y) <= 1)", "B(0) | A(1) -> A(2)"])
@pytest.mark.parametrize("first", [3, 11, 70])
def test_a_kernel_for_one_width_of_rows_takes_any_other(rules, first, watch, limits):
    call = calls_of(rules)["loss"]
    for size in ((50, first), (50, 73 - first), (19, 4)):
        assert check(call, bindings(rules, *size, kind="large"), watch, limits)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_formulas_on_strided_tensors(seed, watch, limits):
    chance, generator = random.Random(seed), (rf.Sequences if seed % 3 == 0 else rf.Generator)(seed + 120_000)
    formula = lc.Symbol("p") | generator.formula(depth=2)
    call = chance.choice(list(calls_of(formula, **BACK_ENDS[seed % len(BACK_ENDS)]).values()))
    for size in ((17, 3), (33, 5), (2, 15)):
        values = bindings(formula, *size, layout=["transposed", "sliced"][seed % 2])
        values = {name: value if name == "p" or seed % 4 else value.detach() for name, value in values.items()}
        assert check(call, {**values, "k": torch.tensor(1)}, watch, limits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_every_float_at_every_width_of_vector(dtype, vector_bytes, watch, limits, monkeypatch):
    monkeypatch.setattr(machine, "lanes_for", lambda real: vector_bytes // 4)
    rules = RULES[{16: "neighbours", 32: "rolled", 64: "crossed"}[vector_bytes]]
    loss, tolerance = lc.logic_to_loss(rules, SYMBOLS), max(1e-3, 2 * torch.finfo(dtype).eps)
    for kind, layout in (("large", "dense"), ("plain", "expanded")):
        assert check(loss, bindings(rules, 33, 17, dtype, kind, layout), watch, limits, tolerance)


@pytest.fixture(params=["cheap masks", "slow masks"])
def either_processor(request, monkeypatch):
    """Each kind's code runs on any processor. Small inputs get the loops that large ones would."""
    monkeypatch.setattr(machine, "has_cheap_masks", lambda: request.param == "cheap masks")
    monkeypatch.setattr(machine, "lanes_for", lambda real: (64 if machine.has_cheap_masks() else 32) // real.itemsize)
    monkeypatch.setattr(emitter, "_MANY_CASES", 0)
    monkeypatch.setattr(lookahead, "_LARGE_TABLE", 0)


@pytest.mark.cpu_only
@pytest.mark.parametrize("result", ["loss", "rows"])
@pytest.mark.parametrize("name", ["neighbours", "crossed", "labels", "best", "terms"])
def test_whole_vectors_and_the_last_one(name, result, either_processor, watch, limits):
    call = calls_of(RULES[name])[result]
    for size in ((33, 19), (16, 16), (3, 5), (1, 41)):
        assert check(call, bindings(RULES[name], *size), watch, limits)


@pytest.mark.cpu_only
def test_looking_ahead_beside_what_each_row_has_of_its_own(either_processor, watch, limits):
    """An incoming gradient, and a buffer of its classes."""
    rules = "B(n) | B(0) | p"
    assert check(calls_of(rules, tnorm="godel")["rows"], bindings(rules, 70, 3), watch, limits)
    either = lc.compile_logic("C(y) | C(z)", {"C": lc.Predicate(activation="softmax")})
    labels = {name: torch.randint(4, (70,)) for name in "yz"}
    assert check(either, {"C": torch.randn(70, 4, dtype=torch.float64, requires_grad=True), **labels}, watch, limits)


@pytest.mark.cpu_only
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_looking_ahead_stays_inside_a_list_of_edges(layout, either_processor, watch, limits):
    rule = "forall u: R(u) | exists (a, v) in E where a == u: R(v)"
    loss = lc.logic_to_loss(rule, {"R": lc.Predicate(activation="sigmoid")}, tnorm="s-product")
    logits = torch.randn(30, dtype=torch.float64, requires_grad=True)
    for count in (100, 64, 17, 4, 3):
        edges = fenced(laid_out(torch.randint(30, (count, 2)), layout), True)
        assert check(loss, {"R": logits, "E": edges}, watch, limits)
    with pytest.raises(lc.LogicError, match="1099511627776"):
        loss(R=logits, E=laid_out(torch.tensor([[0, 1]] * 50 + [[0, 2**40]]), layout))


@pytest.mark.cpu_only
@pytest.mark.parametrize(("number", "name"), list(enumerate(RULES)))
def test_threads_give_one_result_in_any_order(number, name, watch, limits, monkeypatch):
    call, values = list(calls_of(RULES[name]).values())[(3, 0, 3, 1)[number % 4]], bindings(RULES[name], 37, 19)
    monkeypatch.setattr(kernel, "STEPS_PER_THREAD", 1e-3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    side_by_side = check(call, values, watch, limits)
    monkeypatch.setattr(kernel.openmp, "team", lambda: None)
    assert_close(outcome(call, values), side_by_side, atol=0, rtol=0)
    for direction in (1, -1):
        monkeypatch.setattr(kernel, "in_parallel", in_turns(direction))
        assert_close(outcome(call, values), side_by_side, atol=0, rtol=0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_starts_threads_of_its_own(monkeypatch):
    monkeypatch.setattr(kernel, "STEPS_PER_THREAD", 1e-3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    loss, values = lc.logic_to_loss(RULES["crossed"], SYMBOLS), bindings(RULES["crossed"], 17, 5)
    expected = loss(**values).item()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(loss(**values).item() != expected), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_nan_under_a_guard_counts_for_nothing(watch, limits):
    rules = "forall t where M(t): (A(t) -> S(t, 0)) & y[t] <= 0"
    loss, values = lc.logic_to_loss(rules, SYMBOLS), bindings(rules, 17, 33)
    clean = outcome(loss, values)
    for name in "ASy":
        values[name].data[~values["M"]] = math.nan
    assert_close(check(loss, values, watch, limits), clean)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    "options", [{"tnorm": "s-product"}, {"exists": lc.tnorms.PMean(5)}, {"mode": "ltn", "exists": lc.tnorms.PMean(6)}]
)
def test_a_case_that_is_left_out_may_be_far_truer_than_the_rest(options, kernels, limits):
    limits.kernels, logits = kernels, torch.tensor([[-200.0, 0, -200]], requires_grad=True)
    loss = lc.logic_to_loss("exists t where M(t): A(t)", SYMBOLS, **options)
    loss(A=logits, M=torch.tensor([[True, False, True]])).backward()
    assert logits.grad.isfinite().all() and logits.grad[0, 1] == 0


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_backward_reads_what_hooks_have_packed(reduction):
    loss, logits = lc.logic_to_loss("forall t: A(t) | A(t + 1)", SYMBOLS), torch.randn(17, 66, requires_grad=True)
    expected = torch.autograd.grad(loss(A=logits[:, ::2]), logits)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: fenced(saved.detach().contiguous()), lambda kept: kept):
        result = loss(A=logits[:, ::2], reduction=reduction).sum()
    for _ in range(2):
        assert_close(torch.autograd.grad(result, logits, retain_graph=True), expected)


@pytest.mark.parametrize("text", ["A(n)", "~B(n)", "y[n] <= 0", "forall t: R(t, n)", "forall t in n: C(t)"])
def test_bad_input_is_refused(text, limits):
    loss, good = lc.logic_to_loss(text, SYMBOLS), bindings(text, 17, 5)
    table = next(name for name in good if name != "n")
    bad = [{"n": torch.tensor([0] * 16 + [index])} for index in (5, -1, 2**32 + 1, -(2**63), 0.5, math.nan, math.inf)]
    shapes = good[table][..., :0], good[table][None, None], good[table].flatten()[0], good[table].to(torch.complex64)
    for limits.kernels in (True, False):
        for change in [*bad, *[{table: tensor.detach()} for tensor in shapes]]:
            with pytest.raises(lc.LogicError):
                loss(**{**good, **{name: fenced(value) for name, value in change.items()}})
        with pytest.raises(lc.LogicError):
            loss(**{**good, "n": 2**70})
        assert_close(loss(**{**good, "n": good["n"].to(torch.uint16)}), loss(**good))


def test_integers_that_a_processor_cannot_divide(watch, limits):
    rule, least = lc.compile_logic("a // c + a % c == a"), torch.full((17,), -(2**63))
    assert rule(a=least, c=torch.full((17,), -1), return_boolean=True).all() and not watch.in_torch
    with pytest.raises(lc.LogicError):
        rule(a=least, c=torch.arange(17))


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["neighbours", "best", "scan", "count", "terms", "rolled"])
def test_a_new_batch_size_or_length_compiles_nothing(name, watch):
    loss = lc.logic_to_loss(RULES[name], SYMBOLS)
    outcome(loss, bindings(RULES[name], 32, 20))
    assert watch.compiled
    watch.compiled = 0
    for size in ((1, 20), (7, 6), (100, 33), (33, 100)):
        assert outcome(loss, bindings(RULES[name], *size))
    assert not watch.compiled and not watch.in_torch


@pytest.mark.cpu_only
@pytest.mark.parametrize("way", ["kernels", "torch", "compiled"])
@pytest.mark.parametrize("rule", ["forall i: y[i] <= 0.7 * cap[group[i]]", "forall i: P(i) -> Q(group[i])"])
def test_an_entry_that_a_million_cases_read_gets_all_of_its_gradient(rule, way, limits):
    limits.kernels = way != "torch"
    loss = lc.logic_to_loss(rule, {name: lc.Predicate(activation="sigmoid") for name in "PQ" if name in rule})
    loss = torch.compile(loss, backend="aot_eager") if way == "compiled" else loss
    many, few = ("P", "Q") if "P" in rule else ("y", "cap")
    each = -0.5 if many == "P" else -0.7  # the slope of -log(sigmoid(q)) at 0, and of the excess
    for count in (100, 2**21, 2**21, 2**21):  # the first call's kernel will not do, and the last is a repeated call
        shared, group = torch.zeros(2, requires_grad=True), torch.arange(count) % 2
        (0.3 * loss(**{many: torch.ones(count), few: shared}, group=group)).backward()
        assert_close(shared.grad, torch.full((2,), 0.3 * each * count / 2), rtol=2e-6, atol=0)


@pytest.mark.parametrize("name", RULES)
def test_gradients_that_are_added_up_in_float64(name, watch, limits, monkeypatch):
    monkeypatch.setattr(crowding, "CROWD", 0)
    assert check(calls_of(RULES[name])["loss"], bindings(RULES[name], 17, 5, torch.float32), watch, limits, 1e-4)


@pytest.mark.parametrize("count", [5, 8, 9, 16, 21, 50])
@pytest.mark.parametrize("length", [4, 50, 130])
def test_many_best_cases_with_ties(count, length):
    values = (torch.randn(11, length, dtype=torch.float64) * 3).round() + 0.5
    values[0, 1], values.requires_grad = math.inf, True
    losses = lc.logic_to_loss(f"at_most {count} t: y[t] > 0")(y=values, reduction="none")
    rest = values.relu().sort(descending=True, stable=True).values[:, count:]  # of a tie, the first cases are the best
    assert_close(losses, rest.sum(1))
    assert_close(*[torch.autograd.grad(total.sum(), values) for total in (losses, rest)])


@pytest.mark.parametrize("options", BACK_ENDS)
@pytest.mark.parametrize("count", ["at_most 2", "at_most 6", "at_least 3", "exactly 2"])
@pytest.mark.parametrize("body", ["y[t] > 0", "A(t)"])
def test_a_count_does_not_hide_nan(body, count, options, limits):
    limits.kernels, values = count == "at_most 6" and options in BACK_ENDS[::4], torch.randn(2, 20)
    values[0, 7] = math.nan
    losses = lc.logic_to_loss(f"{count} t: {body}", SYMBOLS, **options)(y=values, A=values, reduction="none")
    assert losses.isnan().tolist() == [True, False]


@pytest.mark.parametrize("name", ["loss", "rows"])
def test_short_loops_that_are_written_out(name, watch, limits, monkeypatch):
    monkeypatch.setattr(emitter, "_MANY_CASES", 0)
    call = calls_of(text := "forall i, j: R(i, j) -> exists d, e in -1..1: R(i + d, j + e) & A(j)")[name]
    assert check(call, bindings(text, 9, 11), watch, limits)


def test_a_few_entries_of_a_large_table(watch, limits):
    call, table = lc.logic_to_loss("forall (i, j) in E: R(i, j) -> R(j, i)", SYMBOLS), bindings("R", 2, 30)
    for edges in (5, 2000):  # the first call's kernel has no table of the sigmoids, and serves the second
        assert check(call, table | {"E": torch.randint(30, (edges, 2))}, watch, limits)


def peak_bytes(run):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max().item()


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("options", BACK_ENDS, ids=str)
def test_the_memory_of_transitivity_grows_as_its_table(options, kernels, limits, monkeypatch):
    monkeypatch.setattr("logicc.compiler.render.cpu.kernel._KEPT_SCRATCH", 0)  # so that all memory is seen
    limits.kernels, limits.memory = kernels, 2**14
    loss = lc.logic_to_loss("forall i, j, k: R(i, j) & R(j, k) -> R(i, k)", SYMBOLS, **options)
    small, large = (torch.randn(size, size, requires_grad=True) for size in (32, 64))
    loss(R=small).backward()
    assert peak_bytes(lambda: loss(R=large).backward()) < 5 * peak_bytes(lambda: loss(R=small).backward())


def test_an_exists_over_a_join_with_no_free_axis(watch, limits):
    text = "exists (a, c) in Edges, (d, e) in Edges where c == d: R(a, c) & R(d, e) -> R(a, e)"
    loss = lc.logic_to_loss(text, SYMBOLS, tnorm="s-product")
    assert check(loss, {**bindings(text, 1, 5), "Edges": torch.randint(5, (17, 2))}, watch, limits)


@pytest.mark.parametrize("rows", [1, 40])
def test_the_worst_row_of_each_of_many_rules_over_wide_rows(rows):
    """Ties, in kernels that swap a table's loops, keep their inner maxima, and were laid out for other sizes."""
    parents = torch.randint(300, (300,))
    symbols, pairs = {"Y": lc.Predicate(activation="sigmoid")}, list(enumerate(parents.tolist()))
    rules = lc.logic_to_loss([f"Y({child}) -> Y({parent})" for child, parent in pairs], symbols, tnorm="godel")
    domain = lc.logic_to_loss("forall (c, p) in Tree: Y(c) -> Y(p)", {**symbols, "Tree": pairs}, tnorm="godel")
    for count in (rows, 70):
        logits = torch.randn(count, 300, dtype=torch.float64)[torch.arange(count) // 2].requires_grad_()
        falsities = torch.minimum(logits.sigmoid(), (-logits[:, parents]).sigmoid())
        for loss, wanted in ((rules, falsities.amax(0).sum()), (domain, falsities.amax())):
            assert_close(found := loss(Y=logits), wanted)
            assert_close(*[torch.autograd.grad(own, logits, retain_graph=True) for own in (found, wanted)])


EXTREMES = {
    "min(sum(y[i, j] for j) for i) >= 99": lambda y, K: 99 - y.sum(2).amin(1),
    "max(mean(y[i, j] for j where K(i, j)) for i) <= -99": lambda y, K: 99 + ((y * K).sum(2) / K.sum(2)).amax(1),
    "min(sum(y[i, j] for j) for i where K(i, 1)) >= 99": lambda y, K: 99 - y.sum(2).where(K[..., 1], 99).amin(1),
}


@pytest.mark.parametrize("first", [(1, 16, 16), (20, 6, 6)])
@pytest.mark.parametrize("text", EXTREMES)
def test_the_case_that_reaches_an_extreme_of_sums_gets_its_gradient(text, first):
    """The first call's sizes may make the two passes add up in different orders, which rounds differently."""
    rule = lc.logic_to_loss(text)
    for shape in [first, *[(2, 6, 37)] * 5]:
        y, kept = torch.randn(shape, dtype=torch.float64, requires_grad=True), torch.rand(shape) < 0.8
        kept[:, 0] = kept[..., 0] = True
        found, wanted = rule(y=y, K=kept), EXTREMES[text](y, kept).sum()
        assert_close(found, wanted)
        assert_close(*[torch.autograd.grad(loss, y) for loss in (found, wanted)])
