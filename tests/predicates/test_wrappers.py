"""A model is read the same way inside any wrapper, and gets its inputs in the form that it expects."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scenarios import IN_ONE_GRAPH
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import logicc
from logicc import Function, LogicError, Predicate, logic_to_loss

close = torch.testing.assert_close


def parametrized(net):
    for layer in [module for module in net.modules() if isinstance(module, nn.Linear | nn.Bilinear)]:
        parametrizations.weight_norm(layer)
    return net


def compiled_in_place(net):
    net.compile(backend="eager")
    return net


WRAPPERS = {
    "compile": lambda net: torch.compile(net, backend="eager"),
    "compile in place": compiled_in_place,
    "DataParallel": nn.DataParallel,
    "checkpoint": checkpoint_wrapper,
    "compiled checkpoint": lambda net: torch.compile(checkpoint_wrapper(net), backend="aot_eager"),
    "weight_norm": parametrized,
    "two at once": lambda net: nn.DataParallel(torch.compile(net, backend="eager")),
    "inside a Sequential": lambda net: (
        nn.Sequential(nn.DataParallel(net)) if not isinstance(net, nn.Bilinear) else nn.DataParallel(net)
    ),
}
if hasattr(torch.jit, "script"):  # which torch 2.16 no longer has
    WRAPPERS["script"] = torch.jit.script
    WRAPPERS["trace"] = lambda net: torch.jit.trace(net, (torch.ones(2, 4),) * (1 + isinstance(net, nn.Bilinear)))


def check_readings(wrap):
    """Logits of ±40 have no probability in float32, so the right losses show that they were taken as logits."""
    torch.manual_seed(0)
    x = 40 * torch.randn(6, 4)

    def check(text, net, by_hand, mode="tnorm", **options):
        linear = next(module for module in net.modules() if isinstance(module, nn.Linear | nn.Bilinear))
        plain = {name: value.detach().clone().requires_grad_() for name, value in linear.named_parameters()}
        logits = F.linear(x, **plain) if isinstance(linear, nn.Linear) else F.bilinear(x, x, **plain)
        expected = by_hand(logits)
        expected.backward()
        rule = logic_to_loss(text, {"P": Predicate(wrap(net), **options)}, mode=mode)
        loss = rule(x=x)
        loss.backward()
        found = linear.bias.grad
        found = found.full_tensor() if hasattr(found, "full_tensor") else found
        close((loss, found), (expected, plain["bias"].grad), rtol=1e-4, atol=1e-3)

    check("exactly 1 c: P(x, c)", nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), lambda z: 0 * z.sum(), "semantic")
    check("P(x, 1)", nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), lambda z: -z.log_softmax(1)[:, 1].sum())
    check("~P(x)", nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), lambda z: F.softplus(z).sum(), activation="sigmoid")
    check("P(x)", nn.Linear(4, 1), lambda z: F.softplus(-z).sum())
    check("P(x, x)", nn.Bilinear(4, 4, 1), lambda z: F.softplus(-z).sum(), activation="sigmoid")


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_changes_no_reading(name):
    torch.compiler.reset()
    check_readings(WRAPPERS[name])


@pytest.mark.parametrize("name", ["DataParallel", "checkpoint", "hook"])
def test_a_compiled_loss_takes_the_logits_from_a_wrapped_model(name):
    torch.compiler.reset()
    net, x = nn.Sequential(nn.Identity(), nn.Sigmoid()), torch.tensor([40.0, -3.0], requires_grad=True)
    if name == "hook":
        net.register_forward_hook(lambda *_: None)
    rule = logic_to_loss("~P(x)", {"P": WRAPPERS.get(name, lambda net: net)(net)})
    loss = torch.compile(rule, fullgraph=IN_ONE_GRAPH, backend="aot_eager")(x=x)
    close((loss, *torch.autograd.grad(loss, x)), (F.softplus(x).sum(), x.sigmoid()))


def test_a_backward_hook_has_the_whole_gradient():
    net, x = nn.Sequential(nn.Identity(), nn.Sigmoid()), torch.tensor([-30.0, -8, 0, 12], requires_grad=True)
    net.register_full_backward_pre_hook(lambda _, arriving: (-arriving[0],))
    close(torch.autograd.grad(logic_to_loss("~P(x)", {"P": net})(x=x), x)[0], -x.sigmoid(), rtol=1e-5, atol=0)


def test_a_compiled_model_runs_compiled_and_stays_itself():
    torch.compiler.reset()
    graphs, runs, x = [], [], torch.randn(5, 4)

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    net = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))
    compiled = torch.compile(net, backend=backend, fullgraph=True)
    rule = logic_to_loss("P(x, 1)", {"P": compiled})
    for _ in range(3):
        close(compiled(x), net(x))
        close(rule(x=x), -net(x)[:, 1].log().sum())
    assert (len(graphs), len(runs)) == (2, 6)
    close(torch.compile(rule, fullgraph=IN_ONE_GRAPH, backend="eager")(x=x), rule(x=x))


@pytest.mark.parametrize("name", ["compile", "DataParallel", "two at once"])
def test_other_threads_see_the_whole_model_meanwhile(name):
    torch.compiler.reset()
    x, seen = torch.randn(5, 4), []

    class Pausing(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            if threading.current_thread() is threading.main_thread():
                with ThreadPoolExecutor(1) as pool:
                    seen.append(pool.submit(lambda: (wrapped(x), rule(x=x))).result())
            return x

    linear = nn.Linear(4, 1)
    wrapped = WRAPPERS[name](nn.Sequential(Pausing(), linear, nn.Sigmoid()))
    rule, expected = logic_to_loss("P(x)", {"P": wrapped}), F.softplus(-linear(x)).sum()
    close((rule(x=x), *seen), (expected, (linear(x).sigmoid(), expected)))


class Joining(nn.Module):
    def forward(self, *x):
        return sum(part * weight for weight, part in enumerate(x, 1))


def test_a_model_with_star_args_takes_all_its_arguments():
    a, b = torch.randn(2, 5, 3)
    one, soft = (Predicate(Joining(), activation=activation) for activation in ("sigmoid", "softmax"))
    close(logic_to_loss("P(a[0], b[0])", {"P": one})(a=a, b=b), F.softplus(-a - 2 * b)[:, 0].sum())
    for text in ("P(a, b, 1)", "P(a, b) == 1"):
        close(logic_to_loss(text, {"P": soft})(a=a, b=b), -(a + 2 * b).log_softmax(1)[:, 1].sum())
    close(logic_to_loss("f(a, b)[0] <= 0", {"f": Function(Joining())})(a=a, b=b), (a + 2 * b)[:, 0].relu().sum())
    decorated = Predicate(lambda *args, **kwargs: Joining()(*args, **kwargs), activation="sigmoid")
    for first in (Predicate(Joining(), activation="sigmoid", inputs=1), decorated):
        close(logic_to_loss("P(a, 2)", {"P": first})(a=a), F.softplus(-a[:, 2]).sum())


def test_a_dict_with_a_column_too_many_still_arrives_as_keywords():
    def model(ids=None, mask=None):
        return (ids * mask).sigmoid()

    batch = {"ids": torch.randn(4), "mask": torch.randn(4), "types": torch.randn(4)}
    close(logic_to_loss("P(x)", {"P": model})(x=batch), F.softplus(-batch["ids"] * batch["mask"]).sum())


@pytest.mark.parametrize("classes", [{1: "dog", 0: "cat"}, {"1": "dog", "0": "cat"}, {"dog": 1, "cat": 0}])
def test_classes_from_a_dict(classes):
    logits = torch.randn(3, 2)
    rule = logic_to_loss("dog", Predicate(activation="softmax", classes=classes))
    close(rule(logits), -logits.log_softmax(1)[:, 1].sum())
    with pytest.raises(LogicError, match="no gap"):
        Predicate(classes={0: "cat", 2: "dog"})


def test_a_call_takes_all_that_a_model_returns():
    outputs = {"loss": torch.zeros(()), "logits": torch.randn(3, 2), "cache": object()}
    expected = -outputs["logits"].log_softmax(1)[:, 1].sum()
    pets = Predicate(activation="softmax", classes=["cat", "dog"])
    close(
        [logic_to_loss("dog", pets)(**outputs), logic_to_loss("logits(dog)", {"logits": pets})(**outputs)],
        [expected] * 2,
    )


def test_partial_refuses_a_name_that_no_rule_uses():
    with pytest.raises(LogicError, match="(?s)Lable is not a name.*Label"):
        logic_to_loss("P -> Label").partial(Lable=torch.rand(3))


def test_what_a_program_for_pysignet_meets():
    compiled, truths = logicc.compile_logic("P"), torch.tensor([0.9, 0.4])
    joined = [compiled(P=truths, quantify=how) for how in ("none", "forall", "exists")]
    close(joined, [truths, truths.prod(), 1 - (1 - truths).prod()])
    assert [compiled(P=truths, quantify=how, return_boolean=True) for how in ("forall", "exists")] == [False, True]
    with pytest.raises(AttributeError, match=r"\.report\("):
        logicc.consistency_report("P", {})
