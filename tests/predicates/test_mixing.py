"""A guard changes nothing that a model makes of its rows, whether it takes them one by one or mixes them."""

import copy
import math

import pytest
import torch
from scenarios import IN_ONE_GRAPH
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from logicc import CombinedLoss, Function, Predicate, logic_to_loss

close = torch.testing.assert_close
N = 6  # also the width, so that no shape tells the rows from the features
KEPT = torch.tensor([True, False, True, False, False, True])
RING = torch.eye(N).roll(1, 0)
SOURCES = torch.arange(N).roll(1)


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last, self.runs = nn.Linear(N, N), middle, nn.Linear(N, 1), 0

    def forward(self, x):
        self.runs += not torch.compiler.is_compiling()
        return self.last(self.middle(self.first(x)))[:, 0]


class Late(nn.Module):
    def forward(self, h):
        return h if not self.training else h + h.flip(0)


MIXING = {
    "dense graph": lambda h: h + RING @ h,
    "sparse graph": lambda h: h + RING.to_sparse() @ h,
    "edge list": lambda h: h.index_add(0, torch.arange(N), h[SOURCES]),
    "attention": lambda h: F.scaled_dot_product_attention(h[None], h[None], h[None])[0],
    "similarities": lambda h: h @ h.T,
    "centring": lambda h: h - h.mean(0),
    "a scale": lambda h: h / h.abs().max().item(),
    "transposed": lambda h: h + h.T,
    "shifted": lambda h: F.pad(h, (0, 0, 1, -1)),
    "running total": lambda h: h.cumsum(-2),
    "reshaped": lambda h: h.view(2, 3, N).transpose(0, 1).reshape(N, N),
    "through NumPy": lambda h: h + torch.tensor(RING.numpy() @ h.detach().numpy()),
    "as a sequence": nn.Sequential(nn.Unflatten(1, (1, N)), nn.TransformerEncoderLayer(N, 2, 4, 0.0), nn.Flatten()),
    "BatchNorm": nn.BatchNorm1d(N),
}


def gradients_of(loss, *modules):
    return loss, *torch.autograd.grad(loss, [p for m in modules for p in m.parameters()], materialize_grads=True)


def sigmoid(model, **options):
    return Predicate(model, activation="sigmoid", **options)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=IN_ONE_GRAPH, backend="eager")


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_rows_sees_them_all(name):
    net, x = Net(MIXING[name]), torch.randn(N, N)
    plain, rule = copy.deepcopy(net), logic_to_loss("P(x) where M", {"P": sigmoid(net)})
    for _ in range(2):
        close(gradients_of(rule(x=x, M=KEPT), net), gradients_of(F.softplus(-plain(x))[KEPT].sum(), plain))
    close(net.state_dict(), plain.state_dict())
    assert net.runs <= 2 + (name != "BatchNorm")


def first_calls(rule, bindings):
    def with_func():
        return torch.func.grad_and_value(lambda x: rule(**{**bindings, "x": x}))(bindings["x"])[1]

    def mapped():
        return torch.vmap(lambda x: rule(**{**bindings, "x": x}))(torch.stack([bindings["x"]] * N))[1]

    return {
        "compiled": lambda: compiled(rule)(**bindings),
        "func": with_func,
        "vmap": mapped,
        "inference": torch.inference_mode()(lambda: rule(**bindings)),
        "explained": lambda: rule.explain(**bindings) and rule(**bindings),
        "combined": lambda: CombinedLoss({"a": rule})({"a": bindings}),
        "checkpoint": lambda: checkpoint(rule, use_reentrant=False, **bindings),
    }


@pytest.mark.parametrize("way", first_calls(None, {}))
def test_however_the_first_call_is_made(way):
    net, x = Net(MIXING["edge list"]), torch.randn(N, N)
    rule = logic_to_loss("P(x) where M", {"P": sigmoid(net)})
    close(first_calls(rule, {"x": x, "M": KEPT})[way](), F.softplus(-net(x))[KEPT].sum())
    rule = logic_to_loss("P(x) where M", {"P": sigmoid(lambda x: net.last(x.log()))})
    x = torch.where(KEPT[:, None], x.abs(), -1)
    close(first_calls(rule, {"x": x, "M": KEPT})[way](), F.softplus(-net.last(x[KEPT].log())).sum())


@pytest.mark.parametrize("wrap", [compiled, nn.DataParallel])
def test_a_wrapped_graph_network(wrap):
    net, x = Net(MIXING["dense graph"]), torch.randn(N, N)
    close(logic_to_loss("P(x) where M", {"P": sigmoid(wrap(net))})(x=x, M=KEPT), F.softplus(-net(x))[KEPT].sum())


@pytest.mark.parametrize("padding", [0.5, math.nan])
@pytest.mark.parametrize(
    "text", ["P(f(x)) where M", "P(x * w) where M", "forall u where M(u): P(x[u])", "P(f(x * w)) where M"]
)
def test_the_inputs_of_a_graph_network_are_computed_in_every_row(text, padding):
    """Node 4 is left out and has no edges. The others that are left out inform their neighbours."""
    edges = RING * (torch.arange(N) != 4) * (torch.arange(N) != 4)[:, None]
    net, f, w = Net(lambda h: h + edges @ h), nn.Linear(N, N), nn.ParameterList([torch.randn(N)])
    x, symbols = torch.randn(N, N), {"P": sigmoid(net), "f": Function(f), "w": w[0]}
    rule = logic_to_loss(text, {name: value for name, value in symbols.items() if name in text[:-7] + "P"})
    given = x.index_fill(0, torch.tensor(4), padding)
    inner = x * w[0] if "* w" in text else x
    expected = F.softplus(-net(f(inner) if "f(" in text else inner))[KEPT].sum()
    loss = rule(x=given[None] if "u" in text else given, M=KEPT)
    close(gradients_of(loss, net, f, w), gradients_of(expected, net, f, w))


def test_a_guard_with_a_batch_drops_no_node():
    net, x = Net(MIXING["attention"]), torch.randn(N, N)
    rule = logic_to_loss("forall u where M(u): P(x[u])", {"P": sigmoid(net)})
    close(rule(x=x[None], M=KEPT[None]), F.softplus(-net(x))[KEPT].sum())


@pytest.mark.parametrize("is_compiled", [False, True])
def test_batch_norm_sees_no_padded_step(is_compiled):
    net, x, real = nn.Sequential(nn.BatchNorm1d(N), nn.Linear(N, 1)), torch.randn(2, 3, N), KEPT.view(2, 3)
    rule = logic_to_loss("forall t where M(t): P(x[t])", {"P": net})
    loss = (compiled(rule) if is_compiled else rule)(x=x * real[..., None], M=real)
    close(loss, F.softplus(-net(x[real])).sum())


def test_batch_norm_sees_no_missing_value():
    pandas = pytest.importorskip("pandas")
    net, x = nn.Sequential(nn.BatchNorm1d(N), nn.Linear(N, 1)), torch.randn(N, N)
    frame = pandas.DataFrame(x.masked_fill(~KEPT[:, None] & RING.bool(), math.nan).numpy())
    close(logic_to_loss("P(x)", {"P": net})(x=frame), F.softplus(-net(x[KEPT])).sum())


def test_a_model_that_mixes_rows_only_in_training():
    net, x = Net(Late()), torch.randn(N, N)
    rule = logic_to_loss("P(x) where M", {"P": sigmoid(net)})
    for is_training in (False, True):
        close(rule.train(is_training)(x=x, M=KEPT), F.softplus(-net(x))[KEPT].sum())


@pytest.mark.parametrize("text", ["P(x) where M", "forall t where M(t): P(x, t)"])
@pytest.mark.parametrize("middle", ["dense graph", "BatchNorm"])
def test_a_model_that_looks_for_nan_finds_it(text, middle):
    net, x = Net(MIXING[middle]), torch.randn(N, N).masked_fill(~KEPT[:, None], math.nan)

    def filling(x):
        return net(torch.where(x.isnan(), 3, x).view(N, N)).view(x.shape[:-1])

    loss = logic_to_loss(text, {"P": sigmoid(filling)})(x=x[None] if "forall" in text else x, M=KEPT)
    close(gradients_of(loss, net), gradients_of(F.softplus(-filling(x))[KEPT].sum(), net))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(2, 3, 2, batch_first=True, bidirectional=True)

    def forward(self, h):
        return self.layer(h.view(-1, 3, 2))[0][:, -1]


ROW_BY_ROW = {
    "layers": nn.Sequential(nn.LayerNorm(N), nn.GELU(), nn.Linear(N, N), nn.BatchNorm1d(N).eval(), nn.Softmax(-1)),
    "images": nn.Sequential(
        *(nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, N, 1), nn.GroupNorm(2, N), nn.ReLU(True), nn.MaxPool2d(2)),
        nn.Flatten(),
    ),
    "transformer": nn.Sequential(
        nn.Unflatten(1, (3, 2)), nn.TransformerEncoderLayer(2, 2, 4, 0.0, batch_first=True), nn.Flatten()
    ),
    "LSTM": Recurrent(nn.LSTM),
    "GRU": Recurrent(nn.GRU),
    "pieces": lambda h: torch.cat([torch.stack([h[:, 0], h.amax(1)], -1), h[:, [1, 2]], h.chunk(3, 1)[2]], 1),
    "einsum": lambda h: torch.einsum("bi,ij,bk->bj", F.normalize(h), RING, h),
    "checkpoint": lambda h: checkpoint(torch.tanh, h, use_reentrant=False),
}


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_a_model_that_goes_row_by_row_may_be_undefined_in_the_other_rows(name):
    net, x = Net(ROW_BY_ROW[name]), torch.rand(N, N) * torch.tensor([1, 0, 1, -1, 0, 1])[:, None]
    scale = nn.ParameterList([torch.ones(())])
    rule = logic_to_loss("P(x) where M", {"P": sigmoid(lambda x: net((scale[0] * x).sqrt()))})
    loss = rule(x=x, M=KEPT)
    assert net.runs == 1
    expected = F.softplus(-net((scale[0] * x[KEPT]).sqrt())).sum()
    close(gradients_of(loss, net, scale), gradients_of(expected, net, scale))
