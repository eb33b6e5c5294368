"""A join gives what the same guard gives when every pair is looked at, and what scatter code gives on a large graph."""

import pytest
import torch
from scenarios import IN_ONE_GRAPH
from torch import nn
from torch.nn.functional import logsigmoid

import logicc as lc
from logicc import Predicate, logic_to_loss

close = torch.testing.assert_close
SYMBOLS = {"P": Predicate(activation="sigmoid"), "Kind": Predicate(activation="softmax")}
RULES = [
    "forall u: P(u) | exists (a, v) in E where a == u: P(v)",
    "forall u: P(u) -> forall (a, v) in E where v == u & a != 3: P(a)",
    "forall u: P(u) <-> exists (a, v) in E where v > 1 & u == a: Kind(v, 0) & ~P(a)",
    "forall u: P(u) -> at_least 2 (a, v) in E where a == u: P(v)",
    "forall u: y[u] <= mean(y[v] for (a, v) in E where a == u)",
    "forall u: max(y[v] for (a, v) in E where a == u + 1) <= y[u]",
    "forall g: exactly 1 v where graph[v] == g: P(v)",
    "forall g in 0..29: exactly k[g] v where graph[v] == g: P(v)",
    "forall u, v where graph[u] == graph[v]: Kind(u) == Kind(v)",
    "forall (a, b) in E, (c, d) in F where b == c: P(a) & P(b) -> P(d)",
    "forall (a, b) in E: exists (c, d) in F where c == b: exists (e, f) in E where e == d: P(f) & ~P(a)",
    "forall (a, b) in E, (c, d) in F where graph[b] == graph[c] & a == d: P(b) -> P(c)",
    "forall (a, b) in E, (c, d) in F where b == c: Near(X[a], X[d])",
    "forall u: P(u) | exists (a, v) in E where a == u: Near(X[u], X[v])",
    "exists (a, v) in E where a == node: P(v)",
    "forall u: exists v where price[v] == price[u] & v != u: P(v)",
    "forall (a, b) in E, (c, d) in F, (e, f) in E where b == c & d == e: P(a) -> P(f)",
    "forall u: exists (a, v) in E where a == u: Kind(u, 1) | P(v + 1) & P(u - 1)",
    "forall u: P(u) | exists (a, b) in E, (c, d) in F where a == u & b == c: P(d)",
    "forall u: P(u) <-> exactly 1 (a, v) in E where a == u & v != 2: ~P(v)",
    "forall g: mean(P(v) for v where graph[v] == g) >= 0.6 & min(y[v] for v where graph[v] == g) <= -2",
    "forall g in 0..29: sum(y[v] for v where graph[v] == g) <= sum(P(v) for v where k[v] == g)",
    "forall u in 3..25: exists (a, v) in E, c in 0..2 where a == u & c != v: Kind(v, c) & Kind(u, c)",
]


def graph(seed, nodes=30):
    torch.manual_seed(seed)
    edges = torch.randint(nodes, (2, 90, 2))
    edges[0, :20, 0] = 7  # a hub
    floats = {"P": (nodes,), "y": (nodes,), "Kind": (nodes, 3)}
    values = {name: torch.randn(shape, dtype=torch.float64, requires_grad=True) for name, shape in floats.items()}
    price = torch.randint(5, (nodes,)) / 4
    price[0] = float("nan")
    keys = {"graph": torch.randint(6, (nodes,)) * (1 + 10**9 * (seed % 2)), "price": price, "k": torch.arange(30) % 3}
    return {
        **values,
        **keys,
        "Graphs": keys["graph"].unique(),
        "E": edges[0],
        "F": edges[1],
        "node": torch.tensor([7, 2, 99, 7]),
    }


def pair_by_pair(text):
    """`~(a != b)` is no equation, so it is never a join."""
    for equation in lc.parse(text).walk():
        if equation.kind == "compare" and equation.label == "==" and "Kind" not in str(equation):
            text = text.replace(str(equation), f"~({str(equation).replace('==', '!=')})")
    return text.replace("forall g:", "forall g in Graphs:")


OTHERS = [{"tnorm": "s-product"}, {"mode": "ltn"}, {"tnorm": "godel"}]


def with_gradients(loss, trained):
    return loss, torch.autograd.grad(loss, trained, materialize_grads=True)


@pytest.mark.parametrize(
    ("text", "options"), [(text, own) for i, text in enumerate(RULES) for own in ({}, OTHERS[i % 3])], ids=str
)
def test_against_every_pair(text, options, monkeypatch):
    """In kernels, and in torch."""
    torch.manual_seed(0)
    points, net = torch.randn(30, 2).double(), nn.Bilinear(2, 2, 1).double()
    symbols = {**SYMBOLS, "X": points, "Near": Predicate(lambda a, b: net(a, b), activation="sigmoid")}
    joined, dense = (logic_to_loss(form, symbols, **options) for form in (text, pair_by_pair(text)))
    for seed in (0, 1):
        values = graph(seed)
        trained = [values["P"], values["y"], values["Kind"], net.weight]
        monkeypatch.setattr(lc.limits, "kernels", False)
        expected = with_gradients(dense(**values), trained)
        close(with_gradients(joined(**values), trained), expected)
        monkeypatch.setattr(lc.limits, "kernels", True)
        close(with_gradients(joined(**values), trained), expected)
    close(with_gradients(joined(**values), trained), expected)  # with the last call's lists
    assert "a join walks" in joined.explain(**values) and "a join walks" not in dense.explain(**values)


@pytest.mark.parametrize("text", [RULES[0], RULES[9]])
def test_reports_and_violations(text):
    values = graph(0)
    joined, dense = (logic_to_loss(form, SYMBOLS) for form in (text, pair_by_pair(text)))
    ours, theirs = (rule.report(**values)["rule_1"] for rule in (joined, dense))
    assert (ours.cases, ours.violations) == (theirs.cases, theirs.violations)
    assert ours.worst[0].variables == theirs.worst[0].variables
    ours, theirs = (rule.violations(**values) for rule in (joined, dense))
    assert ours.pop("truth") == pytest.approx(theirs.pop("truth")) and ours == theirs


@pytest.mark.parametrize("text", [RULES[0], RULES[3], RULES[9]])
def test_under_torch_func(text):
    values, rule = graph(0), logic_to_loss(text, SYMBOLS)
    logits, edges = values["P"], torch.stack([values["E"], values["F"]])

    def loss(logits, edges):
        return rule(P=logits, E=edges, F=values["F"])

    close(torch.func.grad(loss)(logits, edges[0]), torch.autograd.grad(loss(logits, edges[0]), logits)[0])
    both = torch.stack([logits, -logits])
    close(torch.vmap(loss, (0, None))(both, edges[0]), torch.stack([loss(own, edges[0]) for own in both]))
    close(torch.vmap(loss)(both, edges), torch.stack(list(map(loss, both, edges))))  # each sample has its own graph


def test_exact_probability():
    torch.manual_seed(0)
    sizes = torch.randint(1, 9, (500,))
    logits, batch = torch.randn(int(sizes.sum()), dtype=torch.float64), torch.repeat_interleave(sizes)
    rule, parts = logic_to_loss(RULES[6], SYMBOLS, mode="semantic"), logits.split(sizes.tolist())
    close(rule(P=logits, graph=batch), -sum(logsigmoid(-part).sum() + part.logsumexp(0) for part in parts))
    assert rule.decode(P=logits, graph=batch)["P"].equal(torch.cat([part == part.max() for part in parts]))


def test_a_hub_does_not_pad_an_exact_join(limits):
    """Node 0 points to all 300, and each other node to itself. So the others are true, and then 0 need not be."""
    limits.diagram_nodes, nodes, logits = 10_000, torch.arange(300), torch.randn(2, 300)
    edges = torch.cat([torch.stack([0 * nodes, nodes], 1), torch.stack([nodes, nodes], 1)])
    close(logic_to_loss(RULES[0], SYMBOLS, mode="semantic")(P=logits, E=edges), -logsigmoid(logits[:, 1:]).sum())


@pytest.mark.parametrize(("aggregate", "chance"), [("max", 1 - 0.8**2), ("mean", 1 - 0.8**2), ("min", 0.2**2)])
def test_an_exact_aggregate_over_a_join(aggregate, chance):
    """Node 0 has two edges, node 1 has one, and nothing is asked of those that have none."""
    rule = logic_to_loss(f"forall u: A(u) -> {aggregate}(C(w) for (a, w) in E where a == u) >= 0.4", mode="semantic")
    values = {"A": torch.full((4,), 0.9), "C": torch.full((4,), 0.2), "E": torch.tensor([[0, 1], [1, 3], [0, 2]])}
    close(rule(**values), -torch.tensor([0.1 + 0.9 * chance, 0.1 + 0.9 * 0.2]).log().sum())
    assert rule.decode(**values)["A"].tolist() == [aggregate != "min", True, True, True]  # 0.9 · 0.2² < 0.1 · 0.8²


def test_an_atom_that_a_join_reads_twice_is_one_variable():
    values = {"P": graph(0)["P"], "E": torch.tensor([[0, 1], [1, 0], [1, 2], [2, 2]]), "node": torch.tensor([1, 2])}
    for text in (RULES[0].replace("P(u) |", "~P(u) |"), RULES[14]):
        close(*[logic_to_loss(form, SYMBOLS, mode="semantic")(**values) for form in (text, pair_by_pair(text))])


@pytest.mark.parametrize("kernels", [True, False])
def test_an_index_outside_is_an_error(kernels, monkeypatch):
    monkeypatch.setattr(lc.limits, "kernels", kernels)
    rule, edges = logic_to_loss(RULES[0], SYMBOLS), torch.tensor([[0, 1], [2, 3]])
    rule(P=torch.zeros(4), E=edges)
    with pytest.raises(lc.LogicError, match="index 3 is outside"):
        rule(P=torch.zeros(3), E=edges)
    rule = logic_to_loss("forall u in 0..19: exists (a, v) in E where a == u: T(u, v)")
    with pytest.raises(lc.LogicError, match="outside an axis of length 2"):
        rule(T=torch.rand(2, 4), E=edges)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_exactly_one_of_extreme_logits(is_sorted):
    inf, order = torch.inf, torch.arange(9) if is_sorted else torch.arange(9).flip(0)
    logits = torch.tensor([1e4, -3.0, 1e4, 1e4, -1e4, -1e4, inf, 1.0, -inf])[order].requires_grad_()
    loss = logic_to_loss(RULES[6], SYMBOLS)(P=logits, graph=torch.tensor([0, 0, 1, 1, 2, 2, 3, 3, 3])[order])
    small = torch.tensor([-3.0, 1.0])
    close(loss, 2 * (1e4 - torch.tensor(2.0).log()) - logsigmoid(-small).sum())
    expected = torch.tensor([0, small[0].sigmoid(), 0.5, 0.5, -0.5, -0.5, 0, small[1].sigmoid(), 0])
    close(torch.autograd.grad(loss, logits)[0], expected[order])


@pytest.mark.parametrize("nodes", [40, 700, 6000])
def test_sorted_keys_with_short_and_long_runs(nodes):
    torch.manual_seed(0)
    graph = torch.cat([torch.arange(nodes), torch.randint(nodes, (6007 - nodes,))]).sort().values
    logits = torch.randn(len(graph), requires_grad=True)
    loss = logic_to_loss(RULES[6], SYMBOLS)(P=logits, graph=graph)
    expected = -logsigmoid(-logits).sum() - torch.zeros(nodes).index_add(0, graph, logits.exp()).log().sum()
    close(loss, expected)
    close(*[torch.autograd.grad(own, logits)[0] for own in (loss, expected)])


def test_a_chain_over_some_thousand_unsorted_edges():
    torch.manual_seed(0)
    logits, firsts, edges = torch.randn(900), torch.randint(900, (50, 2)), torch.randint(900, (5000, 2))
    rule = logic_to_loss("forall (a, b) in F, (c, d) in E where b == c: P(a) -> P(d)", SYMBOLS)
    gaps = logsigmoid(logits[firsts[:, :1]]) - logsigmoid(logits[edges[:, 1]])
    close(rule(P=logits, F=firsts, E=edges), gaps[firsts[:, 1:] == edges[:, 0]].relu().sum())


def test_edges_that_change_in_place_or_vanish():
    rule, y = logic_to_loss("forall u: y[u] >= sum(y[v] for (a, v) in E where a == u)"), torch.tensor([1.0, 2.0, 5.0])
    edges = torch.tensor([[0, 1]])
    with torch.inference_mode():
        assert rule(y=y, E=edges) == 1
    rule(y=y.requires_grad_(), E=edges).backward()
    edges.numpy()[0, 1] = 2
    assert rule(y=y, E=edges) == 4
    assert rule(y=y, E=edges[:0]) == 0


@pytest.mark.parametrize("kernels", [True, False])
def test_probabilities_of_0_and_1_in_a_batch_and_in_threads(kernels, monkeypatch):
    monkeypatch.setattr(lc.limits, "kernels", kernels)
    monkeypatch.setattr("logicc.compiler.render.cpu.kernel.STEPS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    edges, rule = graph(0)["E"], logic_to_loss(RULES[0], tnorm="s-product")
    for shape in ((30,), (5, 30)):
        chances = torch.rand(shape, dtype=torch.float64).mul(1.2).sub(0.1).clamp(0, 1).requires_grad_()
        fails = [1 - chances[..., [u, *edges[edges[:, 0] == u, 1]]] for u in range(30)]
        expected = torch.stack([1 - own.prod(-1) for own in fails], -1).clamp(min=0)
        found = rule.satisfaction(P=chances, E=edges)
        close(with_gradients(found, [chances]), with_gradients(expected.prod(), [chances]))


def test_threads_share_the_rankings_of_a_join(monkeypatch):
    values, dense = graph(0), logic_to_loss(pair_by_pair(RULES[0]), SYMBOLS)
    expected = dense(**values)
    monkeypatch.setattr("logicc.compiler.render.cpu.kernel.STEPS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    close(logic_to_loss(RULES[0], SYMBOLS)(**values), expected)


@pytest.mark.parametrize("values", [[5, 3, 3], [-7, 2, 2], [2020, 2024, 2024], [1, 2**40, 2**40], [0.5, 0.25, 0.25]])
def test_only_the_values_that_a_column_holds_are_groups(values):
    rule = logic_to_loss("forall g: sum(y[v] for v where key[v] == g) >= 10")
    assert rule(y=torch.tensor([1.0, 2.0, 4.0]), key=torch.tensor(values), reduction="mean") == (9 + 4) / 2


def test_a_join_is_compiled_beside_a_model():
    nodes = 100_000  # too many to look at every pair
    symbols = {**SYMBOLS, "Q": nn.Linear(2, 1), "X": torch.randn(nodes, 2)}
    rule = logic_to_loss("forall u: P(u) | exists (a, v) in E where a == u: Q(X[v])", symbols)
    values = {"P": torch.randn(nodes), "E": torch.randint(nodes, (nodes, 2))}
    close(torch.compile(rule, backend="eager", fullgraph=IN_ONE_GRAPH)(**values), rule(**values))


def test_a_stream_of_batches():
    """Sorted or not, new or seen before."""
    torch.manual_seed(0)
    rule, y = (
        logic_to_loss("forall g: sum(y[v] for v where graph[v] == g) <= 0"),
        torch.randn(5000, dtype=torch.float64),
    )
    batches = [torch.randint(40, (size,)) * step for size in (30, 5000, 70) for step in (1, 1000)]
    for batch in [*batches, *[batch.sort().values for batch in batches]] * 2:
        own = y[: len(batch)]
        close(rule(y=own, graph=batch), own.new_zeros(40_000).index_add(0, batch, own).relu().sum())


def test_extreme_logits():
    logits = torch.tensor([-300.0, -200.0, -201.0, 100.0], requires_grad=True)
    rule = logic_to_loss("forall u in 0..0: exists (a, v) in E where a == node: P(v)", SYMBOLS, tnorm="s-product")
    loss = rule(P=logits, E=torch.tensor([[0, 1], [0, 2], [1, 3], [1, 0]]), node=torch.tensor([0, 1]))
    close(*[(value, torch.autograd.grad(value, logits)) for value in (loss, -logits[1:3].logsumexp(0))])


def test_a_large_graph_with_a_hub():
    torch.manual_seed(0)
    logits, edges = torch.randn(100_000).sub(3).requires_grad_(), torch.randint(100_000, (300_000, 2))
    edges[:50_000, 0] = 0
    falsity = logsigmoid(-logits.double())
    expected = -(-falsity.index_add(0, edges[:, 0], falsity[edges[:, 1]]).expm1()).log().sum().float()
    loss = logic_to_loss(RULES[0], SYMBOLS, tnorm="s-product")(P=logits, E=edges)
    close(*[(value, torch.autograd.grad(value, logits)) for value in (loss, expected)], rtol=1e-4, atol=1e-5)


def test_a_hub_pads_no_other_list():
    """Padded, each of these would walk 2.5 billion cases."""
    nodes = 50_000
    logits, others = torch.full((nodes,), -12.0, dtype=torch.float64), torch.arange(1, nodes)
    edges = torch.cat([torch.stack([0 * others, others], 1), torch.stack([others, others], 1)])
    rule, chance = (
        logic_to_loss("forall u in 0..49999: at_most 1 (a, v) in E where a == u: P(v)", SYMBOLS),
        logits[0].sigmoid(),
    )
    expected = -((1 - chance) ** (nodes - 1) + (nodes - 1) * chance * (1 - chance) ** (nodes - 2)).log()
    close(rule(P=logits, E=edges), expected)
    close(torch.func.grad_and_value(lambda logits: rule(P=logits, E=edges))(logits)[1], expected)
    logits[7] = 1
    chain = logic_to_loss("forall (a, b) in E, (c, d) in F where b == c: P(a) -> P(d) | d > 1", SYMBOLS)
    found = chain.violations(P=logits, E=torch.cat([edges[nodes:], torch.tensor([[7, 0]])]), F=edges)
    assert (found["a"], found["d"]) == ([7], [1])


def test_a_model_runs_on_the_matches_alone():
    values, rows = graph(0), []
    near = Predicate(lambda a, b: rows.append(len(a)) or (a * b).sum(1), activation="sigmoid")
    for text in RULES[12:14]:
        rows.clear()
        logic_to_loss(text, {**SYMBOLS, "X": torch.randn(30, 2), "Near": near})(**values)
        assert rows[-1] == (90 if "exists" in text else (values["E"][:, 1, None] == values["F"][:, 0]).sum())


def test_a_model_over_the_rows_of_groups_skips_those_with_no_group():
    model, x = nn.Linear(1, 1), torch.tensor([[0.5], [float("nan")], [-1.0], [2.0]])
    groups = torch.tensor([3, float("nan"), 3, 8])
    symbols = {"P": Predicate(model, activation="sigmoid"), "X": x}
    loss = logic_to_loss("forall g: exists v where G[v] == g: P(X[v])", symbols, tnorm="s-product")(G=groups)
    p = model(x[[0, 2, 3]])[:, 0].sigmoid()
    expected = -(p[0] + p[1] - p[0] * p[1]).log() - p[2].log()
    close(with_gradients(loss, model.weight), with_gradients(expected, model.weight))
