"""Time to start, memory, leaks, limits and `torch.compile`: `python -m benchmarks.resources [name ...]`.

Each line is measured in a process of its own.
"""

import gc
import importlib.util
import random
import resource
import subprocess
import sys
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import mlp, seconds

TRANSITIVE = "forall x, y, z: R(x, y) & R(y, z) -> R(x, z)"
CHECKS = {}


def check(*variants):
    def register(function):
        CHECKS.update({f"{function.__name__} {v}".strip(): (function, v) for v in variants or [""]})

    return register


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def memory_of(run):
    """After a first use of autograd and checkpoints, which load code of their own."""
    torch.utils.checkpoint.checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    before = peak_mb()
    took = seconds(run)
    return f"{peak_mb() - before:.0f} MB above the baseline of {before:.0f} MB, {took:.2f} s with compiling"


@check("logicc", "pysignet", "ltn")
def start(name):
    if not importlib.util.find_spec(name):
        return "not installed"
    result = f"import {seconds(lambda: __import__(name)) * 1e3:.0f} ms after torch"
    return result + f", first parse {seconds(lambda: lc().parse('P')) * 1e3:.0f} ms" if name == "logicc" else result


def lc():
    return __import__("logicc")


@check("10", "1000000000")
def compiling(size):
    symbols = {"Digit": lc().Predicate(mlp(4, 10), activation="softmax")}
    text = f"exists i in range({size}): Digit(a, i) & Digit(b, total - i)"
    inputs = {"a": torch.randn(8, 4), "b": torch.randn(8, 4), "total": torch.randint(19, (8,))}
    lc().logic_to_loss("Digit(a, 0)", symbols)(**inputs)
    result = f"{seconds(lambda: lc().logic_to_loss(text, symbols), 20) * 1e3:.1f} ms"
    if size == "10":
        result += (
            f", {seconds(lambda: lc().logic_to_loss(text, symbols)(**inputs), 20) * 1e3:.1f} ms with the first call"
        )
    return result


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.count += not function.is_view
        return function(*arguments, **keywords or {})


def operations(step):
    step()
    with Operations() as counter:
        step().backward()
    return counter.count


@check("100", "10000")
def clauses(count):
    chance = random.Random(0)
    lines = (
        [f"{chance.choice(['', '~'])}y{v}" for v in chance.sample(range(500), chance.randint(2, 5))]
        for _ in range(int(count))
    )
    text, labels = (
        "\n".join(map(" | ".join, lines)),
        lc().Predicate(activation="sigmoid", classes=[f"y{i}" for i in range(500)]),
    )
    logits, start = torch.randn(64, 500, requires_grad=True), time.perf_counter()
    (rules := lc().logic_to_loss(text, labels))(logits)
    return (
        f"{time.perf_counter() - start:.2f} s from text to the first loss, "
        + f"{operations(lambda: rules(logits))} operations a step"
    )


@check("cpu", "meta")
def operation_counts(device):
    """The meta device takes the path of any accelerator. Views are not counted, since they launch nothing."""
    sigmoid, softmax = (lc().Predicate(activation=name) for name in ("sigmoid", "softmax"))
    P, D = (torch.randn(shape, device=device, requires_grad=True) for shape in ((64, 2), (64, 2, 10)))
    rules = {
        "implication": ("P(0) -> P(1)", {}),
        "no two classes": ("forall i, j where i < j: ~(D(0, i) & D(0, j))", {}),
        "addition": ("D(0) + D(1) == total", {}),
        "exact addition": ("D(0) + D(1) == total", {"mode": "semantic"}),
    }
    total, counts = torch.randint(19, (64,), device=device), []
    for name, (text, options) in rules.items():
        rule = lc().logic_to_loss(text, {"P": sigmoid, "D": softmax}, **options)
        counts.append(f"{name} {operations(lambda rule=rule: rule(P=P, D=D, total=total))}")
    return ", ".join(counts)


@check("2000 ltn", "512 product", "512 lukasiewicz", "512 godel")
def transitivity(variant):
    size, name = variant.split()
    rule = lc().logic_to_loss(TRANSITIVE, **{"mode" if name == "ltn" else "tnorm": name})
    return memory_of(lambda: rule(R=torch.rand(int(size), int(size), requires_grad=True)).backward())


@check("100000", "1000000")
def edges(count):
    rows, pairs = torch.randn(20_000, 8, requires_grad=True), torch.randint(20_000, (int(count), 2))
    symbols = {"R": lambda a, b: (a * b).sum(1).sigmoid(), "E": rows}
    rule = lc().logic_to_loss("forall (a, b) in Edges: R(E[a], E[b])", symbols, mode="ltn")
    return memory_of(lambda: rule(Edges=pairs).backward())


@check("10", "100")
def addition(digits):
    from benchmarks.exact import sum_inputs, sum_rule

    return memory_of(lambda: sum_rule(int(digits))(**sum_inputs(4096, int(digits))).backward())


@check("200 ring", "200 random", "400 random")
def closure(variant):
    from benchmarks.programs import PATHS, Program

    size, shape = int(variant.split()[0]), variant.split()[1]
    linked = torch.eye(size).roll(1, 1) if shape == "ring" else torch.rand(size, size) < 4 / size
    edge = (linked * (0.9 + torch.rand(size, size) / 10)).requires_grad_()
    return memory_of(lambda: Program(PATHS).layer()(edge=edge)["path"].sum().backward())


@check("tnorm", "semantic", "value")
def leaks(kind):
    net = mlp(4, 1)
    P = lc().Predicate(net)
    rule = kind != "value" and lc().logic_to_loss("forall t: P(x[t]) -> P(x[t + 1])", {"P": P}, mode=kind)

    def train(steps):
        for step in range(steps):
            data = torch.randn(1 + step % 40, 2 + step % 7, 4)
            x = lc().Variable("x", data[:, 0])
            (rule(x=data) if rule else lc().ForAll(x, P(x), p=1 + step / 1000).value).backward()
        gc.collect()
        return peak_mb(), len(gc.get_objects())

    (memory, objects), (later_memory, later_objects) = train(1000), train(10_000)
    return f"10,000 steps add {later_memory - memory:.1f} MB and {later_objects - objects} objects"


@check("text", "nesting", "cases", "contraction", "diagram", "grounding")
def refusal(limit):
    from logicc.programs import Program

    chance = random.Random(0)
    hard = [" | ".join(f"{chance.choice(['', '~'])}y{v}" for v in chance.sample(range(200), 3)) for _ in range(600)]
    attempts = {
        "text": lambda: lc().parse("a & " * 3_000_000),
        "nesting": lambda: lc().parse("~" * 9_000_000),
        "cases": lambda: lc().logic_to_loss(TRANSITIVE)(R=torch.rand(2000, 2000)),
        "contraction": lambda: lc().logic_to_loss(TRANSITIVE, mode="ltn")(R=torch.tensor(0.5).expand(10**5, 10**5)),
        "diagram": lambda: lc().logic_to_loss(hard, mode="semantic"),
        "grounding": lambda: Program("t(0). t(f(X,Y)) :- t(X), t(Y).").model(depth=100),
    }
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
    start = time.perf_counter()
    try:
        attempts[limit]()
    except lc().LimitError:
        return f"refused in {time.perf_counter() - start:.2f} s under a cap of 2 GB"
    return "NOT REFUSED"


@check("implication", "clauses", "transitivity")
def compiled(name):
    from benchmarks import clauses

    logits, table = torch.randn(64, 41, requires_grad=True), torch.rand(128, 128, requires_grad=True)
    text = {"implication": "y1 -> y2", "clauses": clauses.as_text(clauses.road_like())}.get(name)
    rule = lc().logic_to_loss(text, clauses.labels(41)) if text else lc().logic_to_loss(TRANSITIVE)
    eager, fused = (
        (lambda module=module: (module(logits) if text else module(R=table)).backward())
        for module in (rule, torch.compile(rule, fullgraph=True))
    )
    eager()
    first = seconds(fused)
    fused()
    return (
        f"{seconds(eager, 100) * 1e3:.2f} ms eager, {seconds(fused, 100) * 1e3:.2f} ms compiled, "
        + f"after {first:.0f} s of compiling"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:2] == ["--one"]:
        function, variant = CHECKS[sys.argv[2]]
        print(f"| {sys.argv[2].replace('_', ' ')} | {function(variant)} |")
    else:
        for name in (name for name in CHECKS if name.split()[0] in sys.argv[1:] or len(sys.argv) == 1):
            subprocess.run([sys.executable, "-W", "ignore", "-m", "benchmarks.resources", "--one", name], check=False)
