"""Comparisons in which formulas count as numbers, against a list of all assignments."""

import itertools

import pytest
import torch

import logicc as lc
from logicc import LogicError

close = torch.testing.assert_close
SIGMOID = lc.Predicate(activation="sigmoid")
W, TENTHS = torch.tensor([3, 1, 4, 1, 5]), torch.tensor([0.1, 0.2, 0.3, -0.4, 0.7])
K = torch.tensor([2, 0, 7, -1, 2.5, 5])
KEPT = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0], [0, 0, 1, 0, 0]] * 2).bool()
SIGNS = {"<": torch.lt, "<=": torch.le, ">": torch.gt, ">=": torch.ge, "==": torch.eq, "!=": torch.ne}
# Each function gets the assignments as (32, 1, 5), and gives which of them obey in each row.
RULES = {
    **{f"sum(Y) {sign} 3": lambda y, holds=holds: holds(y.sum(-1), 3) for sign, holds in SIGNS.items()},
    **{f"sum(Y) {sign} k": lambda y, holds=holds: holds(y.sum(-1), K) for sign, holds in SIGNS.items()},
    "1.5 >= sum(Y) / 2": lambda y: y.sum(-1) <= 3,
    "sum(w[i] * Y(i) for i) <= 7": lambda y: (y * W).sum(-1) <= 7,
    "sum(tenths[i] * Y(i) for i) == 0.3": lambda y: (y * torch.tensor([1, 2, 3, -4, 7])).sum(-1) == 3,
    "sum(Y(0), Y(1)) > sum(Y(i) for i in 2..4)": lambda y: y[..., :2].sum(-1) > y[..., 2:].sum(-1),
    "sum(Y(t) & ~Y(t + 1) for t) == 1": lambda y: (y[..., :-1] * (1 - y[..., 1:])).sum(-1) == 1,
    "forall t: sum(Y(t + d) for d in 0..2) >= 2": lambda y: (y.unfold(-1, 3, 1).sum(-1) >= 2).all(-1),
    "Y(0) -> 2 * sum(Y) + k < 9": lambda y: (y[..., 0] == 0) | (2 * y.sum(-1) + K < 9),
    "mean(Y) >= 0.4": lambda y: y.sum(-1) >= 2,
    "mean(Y) < sum(Y(i) for i in 0..0)": lambda y: y.sum(-1) < 5 * y[..., 0],
    "max(Y) > min(Y)": lambda y: y.sum(-1) % 5 > 0,
    "sum(Y(i) for i where Kept(i)) <= 1": lambda y: (y * KEPT).sum(-1) <= 1,
    "mean(Y(i) for i where Kept(i)) > 0.5": lambda y: 2 * (y * KEPT).sum(-1) > KEPT.sum(-1),
}


@pytest.mark.parametrize("text", RULES)
def test_probability_and_the_best_assignment(text, limits):
    logits, every = torch.randn(6, 5), torch.tensor(list(itertools.product((0.0, 1.0), repeat=5)))[:, None]
    logs = torch.nn.functional.logsigmoid(logits * (2 * every - 1)).sum(-1).masked_fill(~RULES[text](every), -torch.inf)
    predicates, bindings = {"Y": SIGMOID, "w": W, "tenths": TENTHS}, {"Y": logits, "k": K, "Kept": KEPT}
    exact = lc.logic_to_loss(text, predicates, mode="semantic")
    close(exact.satisfaction(**bindings, quantify="none"), logs.exp().sum(0))
    best, is_feasible = every[logs.argmax(0), 0].bool(), logs.amax(0) > -torch.inf
    for is_solved in (False, True):
        limits.diagram_nodes = 2 if is_solved else limits.diagram_nodes
        if is_solved:
            pytest.importorskip("ortools")
        decoded = lc.logic_to_loss(text, predicates).decode(**bindings)
        assert torch.equal(decoded.feasible, is_feasible) and torch.equal(decoded["Y"][is_feasible], best[is_feasible])


def test_a_count_along_a_masked_sequence_of_any_length():
    tags = {"Tag": lc.Predicate(activation="softmax")}
    texts = "sum(Tag(t, 1) for t in Words) <= 2", "at_most 2 t in Words: Tag(t, 1)"
    as_sum, as_count = (lc.logic_to_loss(text, tags, mode="semantic") for text in texts)
    for length in (4, 40):
        bindings = {"Tag": torch.randn(3, length, 3), "Words": torch.rand(3, length) < 0.7}
        close(as_sum(**bindings), as_count(**bindings))
        assert torch.equal(as_sum.decode(**bindings)["Tag"], as_count.decode(**bindings)["Tag"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sum(v[i] * Y(i) for i) <= 3", "differs by row"),
        ("abs(sum(Y) - 2) <= 1", "this arithmetic"),
        ("mean(Y(0) for rows) <= 0.5", "over the rows"),
        ("sum(Y) <= v[0] * 0 / 0.0", "NaN"),
        ("sum(v) <= 3 & Y(0)", "comparison of floats"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(LogicError, match=cause):
        lc.logic_to_loss(text, {"Y": SIGMOID}).decode(Y=torch.zeros(2, 3), v=torch.ones(2, 3))
