"""Two gloo processes give the loss and the gradients of one process on the whole batch."""

import datetime
import itertools
import os
import sys

import pytest
import torch
import torch.distributed as dist
from test_wrappers import check_readings
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import logicc as lc

FSDP_RUNS_ON_A_CPU = hasattr(torch.cpu.Stream, "record_event")
CASES = [
    ("P(x) -> ~P(y)", {}, {}),
    ("P(x) | P(y)", {}, {"quantify": "exists"}),
    ("a [2]: P(x)\nb: ~P(y)", {}, {"reduction": "mean"}),
    ("P(x) xor P(y)", {"mode": "semantic"}, {}),
    ("forall x, y: R(x, y) -> P(x) & P(y)", {}, {}),
    ("forall x, y where x[0] < y[0]: R(x, y) -> R(y, x)", {"mode": "ltn"}, {}),
    ("forall x: exists y: R(x, y)\nexists x: P(x)", {"mode": "ltn"}, {}),
    ("exists y: R(x, y) & P(y)", {"tnorm": "godel"}, {}),
    ("forall a, b, c in x: R(a, b) & R(b, c) -> R(a, c)", {"mode": "ltn"}, {}),
    ("at_least 2 x: P(x)", {}, {}),
    ("P(x) & abs(mean(P(x) for rows where y[0] > 0) - mean(P(x) for rows)) == 0", {}, {}),
    ("P(x) -> max(P(x) * y[1] for rows) + sum(y[0] for rows) >= 5", {}, {}),
]


class Relation(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.rows = nn.Bilinear(2, 2, 1), 0

    def forward(self, a, b):
        self.rows += len(a)
        return self.net(a, b).sigmoid()


def make(text, options, **more):
    torch.manual_seed(0)
    symbols = {"P": nn.Linear(2, 1), "R": Relation()}
    used = {name: model for name, model in symbols.items() if f"{name}(" in text}
    return lc.logic_to_loss(text, used, **options, **more), symbols["R"]


def check(rank):
    torch.manual_seed(1)
    x, y = torch.randn(2, 7, 2)
    for split, memory in ((3, 2**22), (7, 2**22), (2, 20)):  # uneven, empty, and tiled on one rank alone
        own, lc.limits.memory = slice(0, split) if rank == 0 else slice(split, 7), memory
        for text, options, call in CASES:
            whole, _ = make(text, options)
            expected = whole(x=x, y=y, **call)
            expected.backward()
            sharded, relation = make(text, options, sharded=["x", "y"] if "y" in text else ["x"])
            model = DistributedDataParallel(sharded)
            loss = model(x=x[own], y=y[own], **call)
            rows = len(x[own]) * 7 or 2  # an empty shard gives the model two made-up rows
            assert relation.rows == (("R(" in text) + ("R(y, x)" in text)) * rows, text
            loss.backward()
            got, wanted = (
                [value, *[p.grad for p in rule.parameters()]] for value, rule in ((loss, sharded), (expected, whole))
            )
            torch.testing.assert_close(got, wanted, msg=lambda message, text=text: f"{text}\n{message}")
        whole, sharded = (make("exists y: R(x, y)", {}, sharded=names)[0] for names in ([], ["x", "y"]))
        torch.testing.assert_close(
            sharded(x=x[own], y=y[own], reduction="none"), whole(x=x, y=y, reduction="none")[own]
        )
        assert sharded.report(x=x[own], y=y[own])["rule_1"].cases == 7

    plain, whole = DistributedDataParallel(make("P(x)", {})[0]), make("P(x)", {})[0]
    plain(x=x[:6].chunk(2)[rank], reduction="mean").backward()
    whole(x=x[:6], reduction="mean").backward()
    torch.testing.assert_close([p.grad for p in plain.parameters()], [p.grad for p in whole.parameters()])


def check_own_data(rank):
    """Each rank keeps its own table and its own `partial` rows, even of another length."""
    torch.manual_seed(rank)
    net, table, x = nn.Linear(2, 1), torch.rand(3 + rank), torch.randn(3 + rank, 2)
    kept = table.clone(), x.clone()
    model = DistributedDataParallel(lc.logic_to_loss("P(x) & forall i: T(i)", {"P": net, "T": table}).partial(x=x))
    for _ in range(2):
        loss = model(reduction="sum")
        loss.backward()
        torch.testing.assert_close(loss, -(net(kept[1]).sigmoid() * kept[0].prod()).log().sum())


def check_one_multiplier(rank):
    """The ranks have other losses and other numbers of cases, and move as one process with all the rows does."""
    y = torch.tensor([3.0, 0.0, 0.0, 5.0])
    for options, measured in (({"tolerance": 0.1}, (3.0, 1.0)), ({"rate": 0.1}, (2.0, 4.0))):
        multiplier, twin = lc.Multiplier(**options), lc.Multiplier(**options)
        combined = lc.CombinedLoss({"a": lc.logic_to_loss("y <= 1")}, {"a": multiplier})
        for _ in range(3):
            combined({"a": {"y": y[1:] if rank else y[:1]}}).backward()
            twin.update(*measured)
        assert multiplier.value == twin.value > 1


def check_second_derivatives(rank):
    """A penalty on the gradient by the rows. Each rank holds its own rows' part of it."""
    torch.manual_seed(1)
    x, text = torch.randn(7, 2), "forall a, b in x: R(a, b) -> P(a) & P(b)"

    def derivative(rule, rows, ranks):
        rows = rows.clone().requires_grad_()
        (slope,) = torch.autograd.grad(rule(x=rows) / ranks, rows, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), rows)[0]

    own = slice(0, 3) if rank == 0 else slice(3, 7)
    expected = derivative(make(text, {"mode": "ltn"})[0], x, 1)
    got = derivative(make(text, {"mode": "ltn"}, sharded=["x"])[0], x[own], 2)
    torch.testing.assert_close(got, tuple(part[own] for part in expected), atol=1e-7, rtol=1e-3)


def check_samples(rank):
    torch.manual_seed(1)
    x, text = torch.randn(8, 2), "forall[sample=5] a, b in x: R(a, b)"
    whole, sharded = make(text, {})[0], make(text, {}, sharded=["x"])[0]
    torch.manual_seed(0)
    expected = whole(x=x)
    torch.manual_seed(rank)
    torch.testing.assert_close(sharded(x=x.chunk(2)[rank]), expected)


def check_wrappers(rank):
    def sharded(net):
        for module in [*(net[:1] if isinstance(net, nn.Sequential) else ()), net]:
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        return net

    for wrap in (DistributedDataParallel, *[sharded] * FSDP_RUNS_ON_A_CPU):
        check_readings(wrap)
        check_readings(lambda net, wrap=wrap: torch.compile(wrap(net), backend="eager"))
        torch.compiler.reset()
    check_readings(lambda net: DistributedDataParallel(torch.compile(net, backend="eager")))


def check_guards(rank):
    """One rank has a single row, from which it could not tell by itself how a model treats its rows."""
    torch.manual_seed(1)
    x, kept = torch.rand(4, 2)[: 1 + 3 * rank], torch.tensor([True, False, True, False])[: 1 + 3 * rank]

    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x - x.mean(0) if self.mixes else (self.weight.abs() * x).sqrt())

    for mixes in (True, False):
        net = Net(2, 1)
        net.mixes, given = mixes, x * kept[:, None]
        expected = torch.nn.functional.softplus(-net(given))[kept].sum()
        rule = lc.logic_to_loss("P(x) where M", {"P": lc.Predicate(DistributedDataParallel(net), activation="sigmoid")})
        (loss := rule(x=given, M=kept)).backward()
        torch.testing.assert_close(loss, expected)
        assert net.weight.grad.isfinite().all()


def check_large_calls(rank):
    """Past the budget, with another number of rows on each rank. The model is sharded by itself or by its holder."""
    torch.manual_seed(1)
    batches, text = [torch.randn(6, 2), torch.randn(11, 2)], "forall a, b in x: R(a, b)"
    plain = make(text, {})[0]
    (sum(plain(x=x) for x in batches) / 2).backward()
    lc.limits.model_inputs = 64
    for shards_the_model in (True, False) if FSDP_RUNS_ON_A_CPU else ():
        rule, relation = make(text, {})
        for module in [relation] * shards_the_model + [rule]:
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        rule(x=batches[rank]).backward()
        torch.testing.assert_close(
            [p.grad.full_tensor() for p in rule.parameters()], [p.grad for p in plain.parameters()]
        )


def check_frames(rank):
    """The ranks see other strings, and only one has a gap."""
    teams, y = ["red", "blue", "green", None, "red"], torch.tensor([1.0, 2.0, 3.0, 9.0, 5.0])
    own = slice(2, 5) if rank else slice(0, 2)
    rule = lc.logic_to_loss("forall g: mean(y for rows where team == g) <= 0", sharded=["team", "y"])
    assert rule({"team": teams[own]}, y=y[own]) == 8


def check_joins(rank):
    """With the nodes split, the edges, or both. There are too many pairs of a node and an edge to look at."""
    torch.manual_seed(1)
    logits, edges = torch.randn(70_000, requires_grad=True), torch.randint(70_000, (70_000, 2))
    text, whole = "forall u: R(u) | exists (a, v) in E where a == u: R(v)", {"R": logits, "E": edges}
    own = {"R": logits.tensor_split([300])[rank], "E": edges.tensor_split([40_000])[rank]}
    symbols = {"R": lc.Predicate(activation="sigmoid")}
    expected = lc.logic_to_loss(text, symbols)(**whole)
    (slopes,) = torch.autograd.grad(expected, logits)
    for names in (["R"], ["E"], ["R", "E"]):
        loss = lc.logic_to_loss(text, symbols, sharded=names)(**whole | {name: own[name] for name in names})
        (gradient,) = torch.autograd.grad(loss, logits)
        dist.all_reduce(gradient)
        torch.testing.assert_close((loss, gradient / 2), (expected, slopes), rtol=1e-4, atol=1e-4)


def check_compiled(rank):
    torch.manual_seed(1)
    x, text = torch.randn(7, 2), "forall a, b in x: R(a, b) -> P(a)"
    whole, sharded = make(text, {})[0], make(text, {}, sharded=["x"])[0]
    model = torch.compile(DistributedDataParallel(sharded), backend="aot_eager")
    for split in (3, 5):
        losses = model(x=x[split:] if rank else x[:split]), whole(x=x)
        sum(losses).backward()
        torch.testing.assert_close(
            *[[loss, *[p.grad for p in rule.parameters()]] for loss, rule in zip(losses, (sharded, whole))]
        )


def check_dtensors(rank):
    torch.manual_seed(1)
    logits, mesh = torch.randn(4, 6, requires_grad=True), init_device_mesh("cpu", (2,))
    for mode, dim in itertools.product(["tnorm", "semantic"], [0, 1]):
        rule = lc.logic_to_loss("forall t: P(t) -> P(t + 1)", {"P": lc.Predicate(activation="sigmoid")}, mode=mode)
        spread = distribute_tensor(logits.detach(), mesh, [Shard(dim)]).requires_grad_()
        loss, expected = rule(P=spread), rule(P=logits)
        found = loss, torch.autograd.grad(loss, spread)[0].full_tensor()
        torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected, logits)))


def process(rank, store, run, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), 2, rank)
    run(rank, *arguments)
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


def on_two_ranks(folder, run, *arguments):
    torch.multiprocessing.spawn(process, (folder / "store", run, *arguments), nprocs=2)


def in_turn(rank, *checks):
    for run in checks:
        run(rank)


def test_two_ranks(tmp_path):
    on_two_ranks(
        tmp_path,
        in_turn,
        check,
        check_own_data,
        check_one_multiplier,
        check_second_derivatives,
        check_samples,
        check_frames,
        check_joins,
    )


@pytest.mark.integration
def test_two_ranks_with_wrappers(tmp_path):
    on_two_ranks(tmp_path, in_turn, check_wrappers, check_guards, check_large_calls, check_compiled, check_dtensors)


def test_sharded_changes_nothing_in_one_process():
    x = torch.randn(3, 2)
    assert make("P(x)", {}, sharded=["x"])[0](x=x) == make("P(x)", {})[0](x=x)
