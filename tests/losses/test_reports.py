"""`report()` and `explain()`."""

import math

import matplotlib
import pytest
import random_formulas as rf
import reference
import reference_cases
import torch
from torch import nn

import logicc as lc

matplotlib.use("agg")
PETS = lc.Predicate(classes=["cat", "dog", "animal", "unicorn"])
TABLE = torch.tensor([[0.9, 0.1, 0.2, 0], [0.8, 0.1, 0.9, 0], [0.1, 0.2, 0.1, 0], [0.6, 0.7, 0.4, 0]])


def pets():
    return lc.logic_to_loss("`<b>`: cat -> animal\n`$x$`: unicorn -> cat\napart: ~(cat & dog)", PETS)


def test_rates_and_worst_cases():
    report = pets().report(TABLE)
    rule = report["<b>"]
    assert (rule.violation_rate, rule.coverage, rule.conditional_violation_rate) == (0.5, 0.75, 2 / 3)
    assert rule.mean_truth == pytest.approx((2 / 9 + 1 + 1 + 2 / 3) / 4)
    assert [(case.row, case.violated) for case in rule.worst] == [(0, True), (3, True), (1, False), (2, False)]
    assert rule.worst[0].atoms == pytest.approx({"cat": 0.9, "animal": 0.2})
    assert report["$x$"].vacuous and "VACUOUS" in str(report).splitlines()[2] and not rule.vacuous
    assert report.to_dict("val/")["val/apart/violation_rate"] == 0.25


def test_reports_add_up_in_bounded_memory():
    rules, table = pets(), torch.rand(50, 4)
    whole, summed = rules.report(table), sum(rules.report(part) for part in table.split(7))
    assert summed.to_dict() == pytest.approx(whole.to_dict())
    assert summed["apart"].worst == whole["apart"].worst and len(summed["apart"].worst) == 5
    with pytest.raises(lc.LogicError, match="same rules"):
        whole + lc.logic_to_loss("P").report(P=1.0)


@pytest.mark.parametrize("mode", ["tnorm", "semantic"])
def test_variables_and_classes_are_named(mode):
    tag = {"Tag": lc.Predicate(activation="softmax", classes=["O", "B", "I"])}
    logits = 5 * nn.functional.one_hot(torch.tensor([[1, 2, 0], [0, 0, 2], [0, 2, 2]])).float()
    logits[2, 1:] = math.nan
    rules = 'forall c in {"I"}, t where Real(t + 1): Tag(t + 1, c) -> ~Tag(t, "O")\nTag(0) == "B"'
    report = lc.compile_logic(rules, tag, mode=mode).report(Tag=logits, Real=~logits[..., 0].isnan())
    case = report["rule_1"].worst[0]
    assert (report["rule_1"].cases, case.row, case.variables) == (4, 1, {"t": 1, "c": "I"})
    assert report["rule_2"].worst[0].atoms == {"Tag(0)": "O"}


@pytest.mark.parametrize("memory", [2**22, 4])
def test_random_reports(memory, limits):
    limits.memory, limits.kernels = memory, memory > 4
    i = lc.Variable("i")
    for seed in range(8 if limits.kernels else 14):
        generator, values = rf.Generator(seed), rf.bindings(seed)
        premise, conclusion = generator.formula([i], 1), lc.Symbol("A")(i) | generator.formula([i], 2)
        formula = lc.ForAll(i, lc.Implies(premise, conclusion), where=lc.Symbol("M")(i))
        noted = reference_cases.prepared(formula)
        body, premise = noted.body, noted.body.children[0]
        cases = [
            (world, case) for world, scope in rf.worlds(values) for case in reference_cases.cases(noted, world, scope)
        ]
        truths = [reference.truth(body, reference.Logic("product"), *case).item() for case in cases]
        rule = lc.logic_to_loss(formula, rf.predicates()).report(**values)["rule_1"]
        assert (rule.cases, rule.covered) == (len(cases), sum(reference_cases.holds(premise, *case) for case in cases))
        expected = sorted((reference_cases.holds(body, *case), truth) for case, truth in zip(cases, truths))
        assert rule.violations == sum(not holds for holds, _ in expected)
        assert [case.truth for case in rule.worst] == pytest.approx([truth for _, truth in expected[:5]], abs=1e-6)


def test_names_stay_text():
    report = pets().report(TABLE)
    assert "<b>" not in report._repr_html_() and "&lt;b&gt;" in report._repr_html_()
    figure = report.plot()
    figure.canvas.draw()
    labels = figure.axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == ["$x$", "<b>", "apart"]
    assert not any(label.get_parse_math() for label in labels)


def test_explain(capsys):
    net = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 10))
    rule = lc.logic_to_loss("Digit(a) + Digit(b) == total", {"Digit": lc.Predicate(net, activation="softmax")})
    for text in (
        rule.explain(),
        rule.explain(a=torch.randn(64, 4), b=torch.randn(64, 4), total=torch.randint(19, (64,))),
    ):
        assert all(part in text for part in ("Model calls: 2", "Digit(a)", "Axes: batch", "exclude each other", "sum("))
    assert "= kernel" in text and "(64, 10)" in text and text in capsys.readouterr().out
    assert net[0].num_batches_tracked == 0 and net.training
