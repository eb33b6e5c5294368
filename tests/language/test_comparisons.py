"""Conditions on data are crisp, and a distance keeps its gradient."""

import math

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from logicc import Constant, Function, Implies, LogicError, Predicate, Variable, compile_logic, logic_to_loss

LOGITS = {"P": Predicate(activation="sigmoid")}
PREDICTED = {**LOGITS, "y": Function()}


def trained(*values):
    return tensor(values, requires_grad=True)


@pytest.mark.parametrize("text", ["age >= 18 -> P", "age < 18 | P", "~(age >= 18 & ~P)", "age >= 18 & age < 99 -> P"])
@pytest.mark.parametrize("options", [{}, {"tnorm": "s-product"}, {"mode": "semantic"}])
def test_a_condition_is_the_same_for_floats_and_integers(text, options):
    rule = logic_to_loss(text, **options)
    for age in (tensor([17.9, 18, 19, 40]), tensor([17, 18, 19, 40])):
        assert_close(rule(age=age, P=trained(*[0.01] * 4), reduction="none"), tensor([0, 1, 1, 1]) * math.log(100))


def test_float_labels_and_plain_functions_are_data():
    P, x = trained(0.2, 0.2), tensor([[1.0], [0.0]])
    expected = -tensor([0.2, 0.8]).log()
    assert_close(logic_to_loss("x == 1 <-> P")(x=x[:, 0], P=P, reduction="none"), expected)
    rule = logic_to_loss("first(x) > 0.5 <-> P", {"first": lambda x: x[:, 0]})
    assert_close(rule(x=x, P=P, reduction="none"), expected)


def test_a_premise_scales_a_distance():
    P, y = trained(3.0), trained(1500.0)
    rule, share = logic_to_loss("P -> y <= 1000", LOGITS), torch.sigmoid(tensor([3.0]))
    loss = rule(P=P, y=y)
    loss.backward()
    assert_close((loss, y.grad, P.grad), (500 * share[0], share, 500 * share * (1 - share)))
    with torch.no_grad():
        assert_close(rule(P=P, y=y.detach()), loss)


def test_predictions_are_graded_in_a_premise():
    line = nn.Linear(1, 1)
    line.load_state_dict({"weight": tensor([[1.0]]), "bias": tensor([0.0])})
    P, values = trained(0.0, 0.0), tensor([2.0, 203.0])
    expected = tensor([0.0, 100.0])
    y = values.clone().requires_grad_()
    assert_close(logic_to_loss("y > 3 -> P", PREDICTED)(y=y, P=P, reduction="none"), expected)
    assert_close(logic_to_loss("y > 3 -> P", PREDICTED)(y=values, P=P.detach(), reduction="none"), expected)
    rule = logic_to_loss("f(x) > 3 -> P", {**LOGITS, "f": line})
    assert_close(rule(x=values[:, None], P=P, reduction="none"), expected)
    rule = logic_to_loss("c > 3 -> P", {**LOGITS, "c": Constant(203.0, trainable=True)})
    assert_close(rule(P=P), tensor(200.0))


def test_grounded_constants_are_graded_only_if_trainable():
    x, P = Variable("x", tensor([0.25])), Predicate(func=lambda x: x)
    values = [Implies(Constant(4.0, trainable=trainable) > 3, P(x)).value for trainable in (False, True)]
    assert_close(torch.cat(values), tensor([0.25, 1 - (1 - math.exp(-1)) * 0.75]))


@pytest.mark.parametrize(
    ("text", "y", "expected", "slope"),
    [
        ("exists t: y[t] >= 3", [0] * 200, 3, -1),
        ("~forall t: y[t] < 3", [0, -500], 3, -1),
        ("at_most 2 t: y[t] > 3", [2.5] * 20, 0, 0),
        ("at_most 2 t: y[t] > 3", [900, 1, 800, 700, 600], 1294, 2),
        ("at_least 2 t: y[t] >= 3", [-900, -200, -300], 506, -2),
        ("~at_least 2 t: y[t] >= 3", [900, 200, 1], 197, 1),
        ("at_least 2 t where t > 0: y[t] >= 3", [9, -200, -300], 506, -2),
        ("at_least 3 t where t > 0: y[t] >= 3", [9, 9, 9], 100, 0),
        ("exactly 1 t: y[t] >= 3", [900, 200, 1], 197, 1),
        ("~exactly 1 t: y[t] >= 3", [900, -200, -300], 203, -1),
        ("at_least(2, y[0] >= 3, y[1] <= 3, y[2] == 3)", [-200, 900, 403], 603, 0),
        ("y[0] <= -300 | y[0] >= 200", [0], 200, -1),
        ("y[0] >= 100 -> y[1] >= 100", [400, -500], 300, 1),
    ],
)
@pytest.mark.parametrize("tnorm", ["product", "s-product", "r-product"])
def test_alternatives_cost_their_least_distance(text, y, expected, slope, tnorm):
    y = tensor([y], dtype=torch.float32, requires_grad=True)
    rule = logic_to_loss(text, PREDICTED, tnorm=tnorm)
    for loss in (rule(y=y), torch.func.vmap(lambda y: rule(y=y))(y[None])[0]):
        assert_close(loss, tensor(float(expected)))
        assert_close(torch.autograd.grad(loss, y)[0].sum(), tensor(float(slope)))


@pytest.mark.parametrize("text", ["y <= -1 | y >= 1", "~(-1 < y < 1)", "y > -1 -> y >= 1"])
def test_midway_between_two_ways_the_first_is_taken(text):
    y = trained(0.0)
    logic_to_loss(text, PREDICTED)(y=y).backward()
    assert y.grad == 1


def test_a_distance_with_no_cases_leaves_the_other_alternatives():
    rule = logic_to_loss("P | exists t where M(t): y[t] >= 3", PREDICTED)
    y = trained([1.0, math.nan], [math.nan, math.nan])
    loss = rule(P=trained(0.0, 0.0), y=y, M=~y.isnan(), reduction="none")
    assert_close(loss, tensor([1, math.log(2)]))
    assert_close(torch.autograd.grad(loss.sum(), y)[0], tensor([[-0.5, 0], [0, 0]]))


@pytest.mark.parametrize("text", ["P -> count(x) < 2", "count(x) >= 2 -> ~P"])
def test_a_function_that_returns_integers_is_crisp(text):
    rule = logic_to_loss(text, {"count": lambda x: (x > 0).sum(1)})
    got = rule(x=trained([1.0, -1.0], [1.0, 1.0]), P=trained(0.75, 0.75), reduction="none")
    assert_close(got, tensor([0, math.log(4)]))


@pytest.mark.parametrize("text", ["y > 3 -> P", "P | y <= 3", "y > 3 <-> P", "double(y) > 3 -> P"])
def test_a_condition_with_a_gradient_is_refused(text):
    rule = logic_to_loss(text, {"double": lambda y: 2 * y})
    with pytest.raises(LogicError, match=r"Function\(\).*detach"):
        rule(y=trained(4.0), P=tensor([0.5]))
    assert_close(rule(y=tensor([4.0]), P=trained(0.5)), tensor(math.log(2)))


@pytest.mark.parametrize(
    "text", ["P -> income >= 30000", "y <= 1 | income >= 30000", "exists i in 0..1: P & income >= 30000 + i"]
)
def test_a_distance_with_no_gradient_is_refused_beside_one(text):
    with pytest.raises(LogicError, match="income < 30000 -> ~Approve"):
        logic_to_loss(text)(P=trained(0.5), y=trained(2.0), income=tensor([100.0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_reports_allow_for_rounding(dtype):
    y = torch.randn(2000, 3, generator=torch.Generator().manual_seed(0)).to(dtype).softmax(1)
    total = "y[0] + y[1] + y[2]"
    for text in (
        f"{total} == 1",
        f"{total} <= 1",
        f"~({total} < 1)",
        f"abs({total} - 1) <= 0",
        f"({total} - 1) / 3 >= 0",
    ):
        assert logic_to_loss(text).report(y=y)["rule_1"].violations == 0
        assert compile_logic(text)(y=y, return_boolean=True).all()
    off = 1 + {torch.bfloat16: 4, torch.float64: 20_000}.get(dtype, 100) * torch.finfo(dtype).eps
    assert logic_to_loss(f"{total} == 1").report(y=y * off)["rule_1"].violation_rate == 1


def test_conditions_guards_and_strict_comparisons_are_exact():
    y = tensor([1 - 2**-24, 1, 1 + 2**-23, math.inf])

    def holds(text):
        return compile_logic(text)(y=y, P=torch.zeros(4), return_boolean=True).tolist()

    assert holds("y <= 1") == [True, True, True, False]
    assert holds("y < 1") == holds("y >= 1 -> P") == holds("forall i in [0] where y >= 1: P") == [True] + [False] * 3


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("text", "loss", "slopes"),
    [
        ("abs(y[0]) >= 1", 1, [-1, 0]),
        ("abs(y) == 1", 2, [-1, -1]),
        ("~(2 * abs(y[0] - y[1]) < 1)", 1, [-2, 2]),
        ("1 - sum(abs(y[t]) for t) <= 0", 1, [-1, -1]),
        ("sum(abs(y)) / 2 <= -1", 1, [0, 0]),  # 0 is where this one is least
        ("exists c in [1, -1]: y[0] == c", 1, [-1, 0]),
        ("exists i, j where i != j: y[i] - y[j] >= 1", 1, [-1, 1]),
        ("exists i: exists j where i != j: y[i] - y[j] >= 1 & P", 1 + math.log(2), [-1, 1]),
        ("~(signs * y[0] <= 1)", 1, [-1, 0]),
    ],
)
def test_a_distance_that_can_fall_both_ways_takes_the_first(text, loss, slopes, kernels, limits):
    limits.kernels, y = kernels, trained([0.0, 0.0])
    got = logic_to_loss(text, PREDICTED)(y=y, P=torch.zeros(1), signs=tensor([[1.0, -1.0]]))
    got.backward()
    assert got.item() == pytest.approx(loss) and y.grad.tolist() == [slopes]


def test_the_nearest_case_learns_from_a_probability_of_0():
    p = trained([0.0, 0.0])
    logic_to_loss("exists t: Q(t) & y[t] >= 1", PREDICTED)(y=trained([0.0, 0.0]), Q=p).backward()
    assert p.grad[0, 0] < 0


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_at_most_excuses_the_costliest_case_however_costly_the_others_are(kernels, order, limits):
    limits.kernels = kernels
    rule = logic_to_loss("at_most 1 t: y[t] >= 1 & P(t) | P(t) & P(t)", PREDICTED)
    assert_close(rule(P=tensor([[80.0, 140.0][::order]]), y=torch.zeros(1, 2)), tensor(80 - math.log(2)))
