"""Random formulas in every back end, against the reference evaluator, in value and gradient."""

import os

import pytest
import random_formulas as rf
import reference
import torch

import logicc as lc

SEEDS = range(int(os.environ.get("LOGICC_SEEDS", 40)))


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
    logic = reference.Logic(name)
    return torch.stack([reference.truth(formula, logic, world, scope) for world, scope in rf.worlds(values)])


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


def at_a_kink(formula, name, values):
    """Where a min, max or clamp ties, both sides have a subgradient, but they need not be the same one."""
    base = expected_truths(formula, name, values)
    noise = {k: torch.randn_like(v) * 1e-6 if v.requires_grad else 0 for k, v in values.items()}
    up, down = (
        expected_truths(formula, name, {k: v + sign * noise[k] if v.requires_grad else v for k, v in values.items()})
        for sign in (1, -1)
    )
    return bool(((up + down - 2 * base).abs() > 1e-9).any())


def check_truths(seed, name, as_text=False):
    formula = rf.Generator(seed, counting=name != "plug-in").formula()
    values = rf.bindings(seed)
    compiled = lc.compile_logic(str(formula) if as_text else formula, rf.predicates(), **BACK_ENDS[name])
    if not at_a_kink(formula, name, values):
        assert_same(compiled(**values), expected_truths(formula, name, values), values, formula)


@pytest.mark.parametrize("name", BACK_ENDS)
def test_truth_and_gradient(name):
    for seed in SEEDS:
        check_truths(seed + 1000 * list(BACK_ENDS).index(name), name, as_text=seed % 2)


@pytest.mark.parametrize("name", ["product", "lukasiewicz", "godel", "ltn", "plug-in", "mixed"])
def test_tiles_change_nothing(name, limits, monkeypatch):
    limits.memory = 4
    monkeypatch.setattr("logicc.compiler.planner._SURELY_FITS", 0)
    for seed in SEEDS[::2]:
        check_truths(seed + 20_000, name)


@pytest.mark.parametrize("name", ["product", "r-product", "s-product", "mixed", "ltu"])
@pytest.mark.parametrize("traced", [False, True])
def test_log_loss(name, traced):
    """Under `torch.func`, as on an accelerator, no value is read, so the careful forms run."""
    for seed in SEEDS:
        formula, values = rf.Generator(seed + 30_000).formula(), rf.bindings(seed)
        expected = expected_truths(formula, name, values)
        if expected.min() < 1e-9 or at_a_kink(formula, name, values):
            continue
        loss = lc.logic_to_loss(formula, rf.predicates(), **BACK_ENDS[name])

        def rows(one, loss=loss, values=values):
            return loss(**values, reduction="none") * one

        one = torch.ones((), dtype=torch.float64)
        got = torch.func.vmap(rows)(one[None])[0] if traced else rows(one)
        assert_same(got, -expected.log(), values, formula)
        assert_same(loss(**values), -expected.log()[: got.numel()].sum(), values, formula)


def test_classical_evaluation():
    for seed in range(3 * len(SEEDS)):
        formula, values = rf.Generator(seed + 40_000).formula(), rf.bindings(seed)
        got = lc.compile_logic(formula, rf.predicates())(**values, return_boolean=True)
        expected = [reference.holds(formula, world, scope) for world, scope in rf.worlds(values)]
        assert got.expand(rf.BATCH).tolist() == expected, formula


@pytest.mark.parametrize("name", BACK_ENDS)
def test_rule_sets_run_as_one_and_agree(name):
    """Many rules at once, so that like operations are batched."""
    for seed in SEEDS[::10]:
        generator, values = rf.Generator(seed + 50_000, counting=name != "plug-in"), rf.bindings(seed)
        formulas = [generator.formula(depth=1 + i % 2) for i in range(40)]
        losses = lc.logic_to_loss(formulas, rf.predicates(), **BACK_ENDS[name])
        for formula, got in zip(
            formulas, losses.per_rule(**values, reduction="none", post_processing=lambda s: s).values()
        ):
            if not at_a_kink(formula, name, values):
                assert_same(got, expected_truths(formula, name, values), values, formula)
