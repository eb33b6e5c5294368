"""Random formulas in every back end, against the reference evaluator, in value and gradient."""

import functools
import os
import random

import pytest
import random_formulas as rf
import random_rules
import reference
import reference_cases
import torch

import logicc as lc

SEEDS = range(int(os.environ.get("LOGICC_SEEDS", 12)))
pytestmark = pytest.mark.usefixtures("limits")


class PluggedProduct(lc.TNorm):
    def conjunction(self, values):
        return values.prod(0)

    def disjunction(self, values):
        return 1 - (1 - values).prod(0)


BACK_ENDS = {
    **{name: {"tnorm": name} for name in ("product", "r-product", "s-product", "lukasiewicz", "godel", "mixed")},
    "ltu": {"mode": "ltu"},
    "hard": {"mode": lc.LinearThresholdUnitCompiler(mode="hard")},
    "ltn": {"mode": "ltn"},
    "plug-in": {"tnorm": PluggedProduct()},
}


def expected_truths(formula, name, values):
    logic = reference.Logic(name, predictions=random_rules.PREDICTIONS)
    return torch.stack([reference.truth(formula, logic, world, scope) for world, scope in random_rules.worlds(values)])


def gradients(result, values):
    trained = [value for value in values.values() if value.requires_grad]
    if not result.requires_grad:
        return [torch.zeros_like(value) for value in trained]
    return torch.autograd.grad(result.sum(), trained, retain_graph=True, materialize_grads=True)


def assert_same(got, expected, values, formula, tolerance=1e-6):
    def message(text):
        return f"{formula}\n{text}"

    got = got.expand(expected.shape).double()
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance, msg=message)
    for ours, theirs in zip(gradients(got, values), gradients(expected, values)):
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance, msg=message)


def has_gradient(result, values):
    """Far enough above the tolerance that a wrong one would show."""
    return any(gradient.abs().max() > 1e-4 for gradient in gradients(result, values))


def at_a_kink(formula, name, values):
    """Where a min, max or clamp ties, both sides have a subgradient, but they need not be the same one."""
    generator = torch.Generator().manual_seed(0)
    steps = {k: torch.randn(v.shape, generator=generator) * 1e-6 for k, v in values.items() if v.requires_grad}
    with torch.no_grad():
        down, base, up = (
            expected_truths(formula, name, {**values, **{k: values[k] + sign * step for k, step in steps.items()}})
            for sign in (-1, 0, 1)
        )
    return bool(((up + down - 2 * base).abs() > 1e-9).any())


def telling_cases(name, seeds, draw, least_truth=0.0, bindings=rf.bindings):
    """For each seed a formula, its bindings and its truths. One that would test no gradient is drawn again."""
    found = []
    for seed in seeds:
        values, formulas = bindings(seed), draw(seed)
        for _ in range(12):
            formula = formulas()
            expected = expected_truths(formula, name, values)
            is_telling = name == "hard" or has_gradient(expected, values)  # steps have no gradient
            if is_telling and expected.min() >= least_truth and not at_a_kink(formula, name, values):
                found.append((formula, values, expected))
                break
    assert len(found) >= 0.95 * len(seeds) - (len(seeds) < 20)
    return found


def in_both_renderers(cases):
    """Kernels run every third case, since each takes time to compile, and torch runs the others."""
    allowed = lc.limits.kernels
    for number, case in enumerate(cases):
        lc.limits.kernels = allowed and number % 3 == 0
        yield case
    lc.limits.kernels = allowed


def shifted(seeds, by):
    return [seed + by for seed in seeds]


def any_formula(name, **options):
    return lambda seed: functools.partial(rf.Generator(seed, counting=name != "plug-in").formula, **options)


def check_truths(name, seeds):
    for number, (formula, values, expected) in enumerate(
        in_both_renderers(telling_cases(name, seeds, any_formula(name)))
    ):
        compiled = lc.compile_logic(str(formula) if number % 2 else formula, rf.predicates(), **BACK_ENDS[name])
        assert_same(compiled(**values), expected, values, formula)


@pytest.mark.parametrize("name", BACK_ENDS)
def test_truth_and_gradient(name):
    check_truths(name, shifted(SEEDS, 1000 * list(BACK_ENDS).index(name)))


@pytest.mark.parametrize("name", BACK_ENDS)
def test_formulas_with_no_gradient(name):
    """Those that the other tests draw again: constants, empty domains, and rules that hold already."""
    for seed in in_both_renderers(SEEDS):
        formula, values = any_formula(name, depth=2)(seed + 10_000)(), rf.bindings(seed)
        expected = expected_truths(formula, name, values)
        if not has_gradient(expected, values) and not at_a_kink(formula, name, values):
            got = lc.compile_logic(formula, rf.predicates(), **BACK_ENDS[name])(**values)
            assert_same(got, expected, values, formula)


@pytest.fixture
def in_tiles(limits):
    limits.memory, limits.kernels = 4, False


@pytest.mark.parametrize("name", ["product", "lukasiewicz", "godel", "ltn", "plug-in", "mixed"])
def test_tiles_change_nothing(name, in_tiles):
    check_truths(name, shifted(SEEDS[::2], 20_000))


def check_log_loss(loss, formula, values, expected, traced):
    """Under `torch.func`, the torch renderer runs."""

    def rows(one):
        return loss(**values, reduction="none") * one

    one = torch.ones((), dtype=torch.float64)
    got = torch.func.vmap(rows)(one[None])[0] if traced else rows(one)
    assert_same(got, -expected.log(), values, formula)
    assert_same(loss(**values), -expected.log()[: got.numel()].sum(), values, formula)


@pytest.mark.parametrize("name", ["product", "r-product", "s-product", "mixed", "ltu"])
def test_log_loss(name):
    cases = telling_cases(name, shifted(SEEDS, 30_000 + 1000 * list(BACK_ENDS).index(name)), any_formula(name), 1e-9)
    for number, (formula, values, expected) in enumerate(in_both_renderers(cases)):
        loss = lc.logic_to_loss(formula, rf.predicates(), **BACK_ENDS[name])
        check_log_loss(loss, formula, values, expected, traced=number % 3 == 1)


def about(subject, name, **options):
    def draw(seed):
        generator = random_rules.Generator(seed, subject, counting=name != "plug-in", **options)
        around = [lambda f: f, lambda f: f, lambda f: ~f, lambda f: lc.Equivalent(generator.atom(()), f)]
        return lambda: generator.random.choice(around)(
            generator.formula(depth=2) if seed % 2 else generator.subject((), 2)
        )

    return draw


def check_rules_about(subject, name, seeds):
    cases = telling_cases(name, seeds, about(subject, name), 1e-7, random_rules.bindings)
    refused = 0
    for number, (formula, values, expected) in enumerate(in_both_renderers(cases)):
        loss = lc.logic_to_loss(formula, random_rules.predicates(), **BACK_ENDS[name])
        try:
            got = loss.satisfaction(**values, quantify="none")
        except lc.LogicError as error:  # data stands where a prediction belongs, but the value is still defined
            assert "has no gradient" in str(error) and "x" in str(formula), formula
            refused += 1
            with torch.no_grad():
                torch.testing.assert_close(loss.satisfaction(**values, quantify="none").expand(rf.BATCH), expected)
            continue
        assert_same(got, expected, values, formula)
        if name in reference.PRODUCTS:
            check_log_loss(loss, formula, values, expected, traced=number % 3 == 1)
    assert refused <= len(cases) * (0.4 if subject == "floats" else 0)


@pytest.mark.parametrize("name", ["product", "r-product", "s-product", "godel", "lukasiewicz", "ltn", "plug-in"])
def test_float_comparisons(name):
    check_rules_about("floats", name, shifted(SEEDS, 80_000 + 1000 * list(BACK_ENDS).index(name)))


@pytest.mark.parametrize("subject", ["long_exists", "long_premise", "exclusive", "long_conclusion"])
def test_the_exceptions_of_the_default(subject):
    check_rules_about(subject, "product", shifted(SEEDS[::3], 90_000))


@pytest.mark.parametrize("subject", ["floats", "long_exists", "exclusive", "long_conclusion"])
def test_the_exceptions_in_tiles(subject, in_tiles):
    check_rules_about(subject, "product", shifted(SEEDS[::3], 95_000))


@pytest.mark.parametrize("name", ["product", "s-product"])
@pytest.mark.parametrize("subject", ["universal", "long_conclusion"])
def test_means_over_cases(name, subject):
    logic = reference.Logic(name)
    draw = about(subject, name, tables=random_rules.NO_SOFTMAX)
    for formula, values, _ in in_both_renderers(telling_cases(name, shifted(SEEDS[::2], 100_000), draw, 1e-9)):
        got = lc.logic_to_loss(formula, rf.predicates(), **BACK_ENDS[name])(**values, reduction="mean")
        assert_same(got, reference.mean_loss(formula, logic, list(rf.worlds(values))), values, formula)


def test_classical_evaluation():
    for seed in in_both_renderers(range(4 * len(SEEDS))):
        formula, values = rf.Generator(seed + 40_000).formula(), rf.bindings(seed)
        got = lc.compile_logic(formula, rf.predicates())(**values, return_boolean=True)
        expected = [reference_cases.holds(formula, world, scope) for world, scope in rf.worlds(values)]
        assert got.expand(rf.BATCH).tolist() == expected, formula


def check_rule_set(name, cases, values):
    losses = lc.logic_to_loss([formula for formula, _, _ in cases], rf.predicates(), **BACK_ENDS[name])
    truths = losses.per_rule(**values, reduction="none", post_processing=lambda s: s)
    for (formula, _, expected), got in zip(cases, truths.values()):
        assert_same(got, expected, values, formula)


@pytest.mark.parametrize("name", BACK_ENDS)
def test_rule_sets_run_as_one_and_agree(name):
    """Many rules at once, so that like operations are batched."""
    for seed in in_both_renderers(shifted(range(len(SEEDS) // 12 or 1), list(BACK_ENDS).index(name))):
        values = rf.bindings(seed)
        seeds = shifted(range(20), 50_000 + 100 * seed)
        cases = telling_cases(name, seeds, any_formula(name, depth=1 + seed % 2), bindings=lambda _, v=values: v)
        check_rule_set(name, cases, values)


@pytest.mark.parametrize("name", ["s-product", "godel", "ltn"])
def test_ties_and_second_derivatives(name):
    rule = lc.logic_to_loss("forall i: exists j: R(i, j) | R(j, i) & C(j)", **BACK_ENDS[name])
    tables = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 3), (3,))]
    assert torch.autograd.gradgradcheck(lambda R, C: rule(R=R, C=C), tables)
    tied = [torch.full_like(table, 0.5, requires_grad=True) for table in tables]
    by_torch = torch.func.grad(lambda R, C: rule(R=R, C=C), (0, 1))(*tied)
    torch.testing.assert_close(torch.autograd.grad(rule(R=tied[0], C=tied[1]), tied), by_torch)


def deep_formula(chance, depth):
    if depth == 0 or chance.random() < 0.15:
        name = chance.choice("AARRSC")
        return lc.Symbol(name)(*[chance.randrange(rf.SIZE) for _ in range(rf.TABLES[name][0])])
    kind = chance.choice([lc.And, lc.Or, lc.Or, lc.Implies, lc.Not])
    count = {lc.Not: 1, lc.Implies: 2}.get(kind) or chance.choice([2, 2, 3, 4, 10 // depth + 1])
    return kind(*[deep_formula(chance, depth - 1) for _ in range(count)])


@pytest.mark.parametrize("name", BACK_ENDS)
def test_deep_rules_of_mixed_shapes(name):
    """So many shapes that the formulas become rows of a table."""
    for seed in {*SEEDS[::20], 20 * (name == "plug-in")}:  # that one has a long connective inside another
        chance, values = random.Random(seed), rf.bindings(seed)
        cases = telling_cases(
            name,
            [1, 2, 3, 4] * 4,
            lambda depth, chance=chance: functools.partial(deep_formula, chance, depth),
            bindings=lambda _, v=values: v,
        )
        check_rule_set(name, cases, values)


def test_a_table_of_deep_rules_in_tiles(limits):
    chance = random.Random(0)
    rules = lc.compile_logic([deep_formula(chance, depth) for depth in [1, 2, 3] * 8], rf.predicates())
    values = {name: torch.cat([v] * 3) if name in "AS" else v for name, v in rf.bindings(0).items() if name in "ARSC"}
    limits.kernels = False
    expected = rules(**values).log()
    limits.memory = 64
    assert_same(rules(**values).log(), expected, values, "in tiles")


@pytest.mark.parametrize("name", ["product", "s-product", "godel", "ltn"])
def test_linear_losses_of_rule_sets(name):
    """These take a falsity as 1 - truth, and p-means of p-means with one root."""
    for seed in in_both_renderers(SEEDS[::8]):
        generator, values = rf.Generator(seed + 70_000), rf.bindings(seed)
        formulas = [lc.Symbol("p") & generator.formula(depth=2) for _ in range(6)]
        formulas = [formula for formula in formulas if not at_a_kink(formula, name, values)]
        falsities = 1 - torch.stack([expected_truths(formula, name, values) for formula in formulas])
        rules = lc.logic_to_loss(formulas, rf.predicates(), **BACK_ENDS[name])
        if name == "ltn":
            assert_same(rules(**values), falsities.square().mean().sqrt(), values, formulas)
        else:
            assert_same(rules(**values, post_processing="linear", reduction="sum"), falsities.sum(), values, formulas)


@pytest.mark.parametrize("name", BACK_ENDS)
@pytest.mark.parametrize("labels", [[0, 1, 1], [0, 0.3, 1]])
@pytest.mark.parametrize("text", ["C(i) <-> A(i)", "~A(i) <-> C(i)", "~(C(i) <-> B(i))", "C(i) <-> (A(i) | p)"])
def test_equivalence_with_labels(name, labels, text):
    formula, values = lc.parse(f"forall i: {text}"), {**rf.bindings(0), "C": torch.tensor(labels, dtype=torch.float64)}
    got = lc.compile_logic(formula, rf.predicates(), **BACK_ENDS[name])(**values)
    assert_same(got, expected_truths(formula, name, values), values, formula)
