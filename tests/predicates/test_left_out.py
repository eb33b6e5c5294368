"""NaN in the cases that a guard leaves out reaches no value and no gradient, at any size and under any transform."""

import math
import os

import pytest
import random_formulas as rf
import torch
from scenarios import IN_ONE_GRAPH
from torch import nn
from torch.nn import functional as F

import logicc as lc
from logicc import Predicate, logic_to_loss

close = torch.testing.assert_close
WAYS = ["eager", "tiled", "func", "compiled"]


def value_and_gradients(way, loss, tensors, limits):
    """`loss` is a function of a dict of tensors."""
    if way == "func":
        gradients, value = torch.func.grad_and_value(loss)(tensors)
        return value, gradients
    if way == "tiled":
        limits.memory = limits.model_inputs = 16
    if way == "compiled":
        torch.compiler.reset()
        loss = torch.compile(loss, fullgraph=IN_ONE_GRAPH, backend="aot_eager")
    tensors = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    value = loss(tensors)
    return value, dict(zip(tensors, torch.autograd.grad(value, list(tensors.values()))))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("share", [0.05, 0.7])
@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_padded_logits(activation, share, way, limits):
    logits, mask = torch.randn(3, 9, 9, 4), torch.rand(3, 9, 9) < share
    rule = logic_to_loss("forall i, j where M(i, j): P(i, j, 1)", {"P": Predicate(activation=activation, dim=-1)})

    def by_hand(tensors):
        kept = tensors["P"][mask]
        return -(F.logsigmoid(kept) if activation == "sigmoid" else kept.log_softmax(-1))[:, 1].sum()

    padded = {"P": logits.masked_fill(~mask[..., None], math.nan)}
    expected = value_and_gradients("eager", by_hand, {"P": logits}, limits)
    close(value_and_gradients(way, lambda tensors: rule(M=mask, **tensors), padded, limits), expected)


@pytest.mark.parametrize("rows", [16, 17])
def test_padded_logits_on_both_sides_of_the_default_budget(rows):
    mask = torch.rand(rows, 512, 512) < 0.7
    logits = torch.randn(rows, 512, 512).masked_fill(~mask, math.nan).requires_grad_()
    loss = logic_to_loss("forall i, j where M(i, j): P(i, j)", {"P": Predicate(activation="sigmoid")})(P=logits, M=mask)
    close(loss, F.softplus(-logits[mask].double()).sum().float(), rtol=1e-4, atol=0)
    close(torch.autograd.grad(loss, logits)[0], torch.where(mask, -torch.sigmoid(-logits), 0))


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.rows = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)), []

    def forward(self, x, y=0):
        self.rows.append(len(x))
        return self.net(x - 2 * y)[..., 0]


# The rule, the model's number of inputs, and the logits of the kept cases from the real steps of one row.
MODEL_RULES = {
    "sequence": ("forall t where M(t): P(x, t)", 1, lambda model, steps: model(steps)),
    "step": ("forall t where M(t): P(x[t])", 1, lambda model, steps: model(steps)),
    "pair": ("forall s, t where M(s) & M(t): P(x[s], x[t])", 2, lambda model, steps: model(steps[:, None], steps)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", MODEL_RULES)
def test_padded_model_inputs(name, way, limits):
    text, inputs, kept_logits = MODEL_RULES[name]
    model, x, mask = Scorer(), torch.randn(4, 6, 3), torch.arange(6) < torch.tensor([[6], [2], [4], [3]])
    rule = logic_to_loss(text, {"P": Predicate(model, activation="sigmoid", inputs=inputs)})
    parameters = dict(rule.named_parameters())
    x.requires_grad_()
    expected = -sum(F.logsigmoid(kept_logits(model, row[real])).sum() for row, real in zip(x, mask))
    gradients = dict(zip(["x", *parameters], torch.autograd.grad(expected, [x, *parameters.values()])))
    model.rows.clear()

    def loss(tensors):
        weights = {key: tensors[key] for key in parameters}
        value = torch.func.functional_call(rule, weights, (), {"x": tensors["x"], "M": mask})
        rows_run.append(list(model.rows))  # before a backward pass that may compute tiles again
        return value

    rows_run, padded = [], x.detach().masked_fill(~mask[..., None], math.nan)
    close(value_and_gradients(way, loss, {"x": padded, **parameters}, limits), (expected, gradients))
    every_case = {"sequence": 4, "step": 4 * 6, "pair": 4 * 6 * 6}[name]
    assert sum(rows_run[0]) <= every_case and (way == "tiled" or len(rows_run[0]) == 1)


def gradients_of(loss, model):
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("mode", ["tnorm", "semantic"])
@pytest.mark.parametrize(
    ("text", "skipped"),
    [
        ("forall t in M: P(x, t)", 0),
        ("forall t in M: P(x[t])", 0),
        ("forall t where t < n: P(x, t)", 0),
        ("forall t where t < n: P(x[t])", 0),
        ("forall t where M(t + 1): P(x, t + 1)", 1),
        ("forall t where M(t + 1): P(x[t + 1])", 1),
        ("forall t in M: P(x, t + 1)", 1),
        ("forall t where M(t): P(f(x), t)", 0),
        ("forall t where M(t): P(f(x[t]))", 0),
        ("forall t where M(t): P(x[t] * w)", 0),
        ("forall t where M(t) & t > 0: P(x[t])\nforall t where M(t) & t == 0: P(x[t])", 0),
    ],
)
def test_ways_to_say_which_steps_are_real(text, skipped, mode):
    model, x, n = Scorer(), torch.randn(4, 6, 3), torch.tensor([6, 2, 0, 3])
    mask, f, w = torch.arange(6) < n[:, None], nn.Linear(3, 3), nn.Parameter(torch.randn(3))
    symbols = {"P": Predicate(model, activation="sigmoid"), "f": f, "w": w}
    rule = logic_to_loss(text, {name: value for name, value in symbols.items() if name in text[6:]}, mode=mode)
    loss = rule(x=x.masked_fill(~mask[..., None], math.nan), M=mask, n=n)
    assert len(model.rows) == 1
    real = x[:, skipped:][mask[:, skipped:]]
    expected = -F.logsigmoid(model(f(real) if "f(" in text else real * w if "* w" in text else real)).sum()
    trained = nn.ModuleList([model, *[f] * ("f(" in text), *[nn.ParameterList([w])] * ("* w" in text)])
    close(gradients_of(loss, trained), gradients_of(expected, trained))


@pytest.mark.parametrize("text", ["forall t where M(t): P(x, t)", "forall t where M(t): P(x[t])"])
def test_nan_in_a_kept_case_is_not_hidden(text):
    x, mask = torch.randn(2, 5, 3), torch.arange(5) < torch.tensor([[5], [2]])
    x[~mask], x[1, 1, 2] = math.nan, math.nan
    assert logic_to_loss(text, {"P": Predicate(Scorer(), activation="sigmoid")})(x=x, M=mask).isnan()


@pytest.mark.parametrize("channels", [2, 5])
def test_a_convolution_reads_padding_as_zeros_and_other_steps_as_context(channels):
    net = nn.Sequential(nn.Conv1d(channels, 1, 3, padding=1), nn.Flatten())
    x, real = torch.randn(2, channels, 5), torch.arange(5) < torch.tensor([[5], [3]])
    labelled = real & (torch.arange(5) != 1)
    rule = logic_to_loss("forall t where M(t): P(x, t)", {"P": Predicate(net, activation="sigmoid")})
    loss = rule(x=x.masked_fill(~real[:, None], math.nan), M=labelled)
    close(gradients_of(loss, net), gradients_of(-F.logsigmoid(net(x * real[:, None]))[labelled].sum(), net))


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("padding", [math.nan, math.inf])
def test_batch_norm_sees_no_padding(padding, compiled):
    net, plain, x, kept = normed(), normed(), torch.randn(12, 3), torch.arange(12) % 3 == 1
    rule = logic_to_loss("P(x) where M", {"P": net})
    torch.compiler.reset()
    run = torch.compile(rule, fullgraph=IN_ONE_GRAPH, backend="aot_eager") if compiled else rule
    loss = run(x=x.masked_fill(~kept[:, None], padding), M=kept)
    close(gradients_of(loss, net), gradients_of(-F.logsigmoid(plain(x[kept])).sum(), plain))
    close(net[1].running_mean, plain[1].running_mean)
    learnt = {name: value.clone() for name, value in net.state_dict().items()}
    loss, *flows = gradients_of(run(x=x * math.nan, M=kept & False), net)
    assert loss == 0 and not any(flow.any() for flow in flows)
    close(net.state_dict(), learnt)


def test_a_row_that_another_rule_reads_is_not_overwritten():
    net, x, a, b = nn.Linear(3, 1), torch.randn(4, 3), *torch.tensor([[1, 1, 0, 0], [0, 1, 1, 0]]).bool()
    logits = net(x)[:, 0]
    loss = logic_to_loss("P(x) where A\n~P(x) where B", {"P": net})(x=x, A=a, B=b)
    close(loss, F.softplus(-logits[a]).sum() + F.softplus(logits[b]).sum())
    loss = logic_to_loss("P(x) where A\n~P(x)", {"P": net})(x=x, A=a)
    close(loss, F.softplus(-logits[a]).sum() + F.softplus(logits).sum())


def test_models_that_guard_each_other():
    p, q, x, kept = nn.Linear(3, 1), nn.Linear(3, 1), torch.randn(40, 3), torch.rand(40) < 0.7
    rule = logic_to_loss("P(x) where M & ~Q(x)\nQ(x) where M & ~P(x)", {"P": p, "Q": q})
    a, b = p(x[kept]), q(x[kept])
    expected = F.softplus(-a[b <= 0]).sum() + F.softplus(-b[a <= 0]).sum()
    loss = rule(x=x.masked_fill(~kept[:, None], math.nan), M=kept)
    close(gradients_of(loss, rule), gradients_of(expected, rule))


def test_ignored_tokens_never_reach_an_embedding():
    net, ids = nn.Sequential(nn.Embedding(5, 1), nn.Sigmoid()), torch.tensor([[3, -100, 4], [-100, -100, 0]])
    loss = logic_to_loss("forall t where ids[t] != -100: P(ids[t])", {"P": net})(ids=ids)
    close(loss, -net(ids[ids >= 0]).log().sum())


def test_marginals_answer_for_the_rows_that_are_left_out():
    net, x, y = nn.Linear(3, 4), torch.randn(3, 3), torch.tensor([1, -100, 2])
    rule = logic_to_loss("~C(x, y) where y != -100", {"C": Predicate(net, activation="softmax")}, mode="semantic")
    close(rule.marginals(x=x, y=y)["C"][1], net(x)[1].softmax(0))


class ThroughModels:
    """Random formulas again, with the tables that have a batch read through models that return their input."""

    def atom(self, scope, first=None):
        atom = super().atom(scope, first)
        name, *indices = atom.children or (atom,)
        if name.label not in ("A", "B", "S") or not self.through:
            return atom
        table, model = lc.Variable(name.label), lc.Symbol(f"of_{name.label}")
        if name.label == "B" or self.through == "whole rows":
            return model(table, *indices)
        return model(table[indices[0]], *indices[1:])


@pytest.mark.parametrize("through", ["whole rows", "steps"])
@pytest.mark.parametrize("base", [rf.Generator, rf.Sequences])
def test_no_row_that_is_read_is_overwritten(base, through):
    models = {f"of_{name}": Predicate(lambda x: x, activation=rf.TABLES[name][1]) for name in "ABS"}
    for seed in range(int(os.environ.get("LOGICC_SEEDS", 12))):
        values, results = rf.bindings(seed), []
        for way in (None, through):
            formula = type("Drawing", (ThroughModels, base), {"through": way})(seed).formula()
            used = {name: model for name, model in models.items() if name in str(formula)}
            plain = {name: table for name, table in rf.predicates().items() if not way or name not in "ABS"}
            truths = lc.compile_logic(formula, {**plain, **used}, tnorm="s-product")(**values).sum()
            trained = [values[name] for name in "ABS"]
            total = truths + sum(0 * table.sum() for table in trained)
            results.append((truths, torch.autograd.grad(total, trained)))
        close(*results, msg=lambda message, formula=formula: f"{formula}\n{message}")
