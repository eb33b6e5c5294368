"""Times the sides of a workload in turns, after checking that they agree."""

import importlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

HAND = "by hand"
MODELS = "models alone"


@dataclass
class Workload:
    """Each side returns a scalar loss. Names that start with "logicc" are ours; other than `HAND` and
    `MODELS`, the rest are peers. `unlike` has the sides that cannot compute the same value, with the reason."""

    name: str
    sides: dict[str, Callable[[], torch.Tensor] | None]
    trained: list[torch.Tensor] = field(default_factory=list)
    peer_target: float = 2
    hand_target: float | None = 1.25
    unlike: dict[str, str] = field(default_factory=dict)
    tolerance: float = 1e-3
    in_means: bool = True  # false unless it sets a training step beside a library
    back_end: str | None = None  # where the same rules run through several
    hand_is_expert: bool = True  # false for a plain loop, which is kept out of the means


def peer(name):
    """A peer's module, or None if it is not installed."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def settle_allocator():
    """Once glibc has freed a large block, as in any training run, it stops giving smaller ones back to the system."""
    torch.empty(30 * 2**20, dtype=torch.uint8)


def mlp(*widths, hidden=nn.ReLU):
    layers = [layer for a, b in zip(widths, widths[1:]) for layer in (nn.Linear(a, b), hidden())]
    return nn.Sequential(*layers[:-1])


def parameters(*modules):
    return [parameter for module in modules for parameter in module.parameters()]


def step(side, trained):
    for tensor in trained:
        tensor.grad = None
    loss = side()
    if isinstance(loss, torch.Tensor) and loss.requires_grad:
        loss.backward()
    return loss


def seconds(run, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def measure(workload, budget):
    """The median milliseconds of a step, by side."""
    sides = {name: side for name, side in workload.sides.items() if side}
    steps = {name: lambda side=side: step(side, workload.trained) for name, side in sides.items()}
    values = {name: float(torch.as_tensor(run()).detach()) for name, run in steps.items()}
    ours = next(iter(values.values()))
    for name, value in values.items():
        comparable = name != MODELS and name not in workload.unlike
        if comparable and not abs(value - ours) <= workload.tolerance * max(abs(ours), 1e-3):
            raise AssertionError(f"{workload.name}, {workload.back_end}: the sides disagree: {values}")
    first = {name: seconds(run) for name, run in steps.items()}
    times = {name: [] for name in steps}
    turns = 15
    for turn in range(turns):
        for name, run in steps.items():
            if turn < 3 or first[name] * turn < budget:
                times[name].append(seconds(run, max(1, int(budget / turns / first[name]))))
    return {name: 1000 * statistics.median(samples) for name, samples in times.items()}


@dataclass
class Row:
    workload: str
    interface: str
    ours: float
    peer: str | None
    peer_time: float | None
    hand: float | None
    models: float | None
    missed: list[str]
    others: dict[str, float]
    in_means: bool
    back_end: str | None
    hand_is_expert: bool

    @property
    def title(self):
        return f"{self.workload}, {self.back_end}" if self.back_end else self.workload

    def net(self, time):
        """Less the models' time. What is left is mostly noise under a twentieth of our own, so that is its floor."""
        return max(time - (self.models or 0), self.ours / 20)

    @property
    def net_speed_up(self):
        return self.net(self.peer_time) / self.net(self.ours)

    def misses(self, kind):
        return any(target.startswith(kind) for target in self.missed)

    @property
    def speed_up(self):
        return self.peer_time and self.peer_time / self.ours

    @property
    def overhead(self):
        return self.hand and self.ours / self.hand

    def __str__(self):
        name = self.title + (f" ({self.interface})" if self.interface else "")
        against_peer = f"{self.speed_up:.1f}× {self.peer}" if self.peer else ""
        against_peer += "".join(f" ({time / self.ours:.1f}× {peer})" for peer, time in self.others.items())
        against_hand = f"{self.overhead:.2f}×" if self.hand else ""
        models = _figure(self.models) if self.models else ""
        return (
            f"| {name} | {_figure(self.ours)} | {models} | {against_peer} | {against_hand} | {', '.join(self.missed)} |"
        )


def _figure(milliseconds):
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"


HEADER = (
    "| workload | logicc, ms | models alone, ms | faster than the best peer (and others) "
    "| time against hand-written | target missed |\n"
    "|---|--:|--:|--:|--:|---|"
)


def rows(workload, times):
    peers = {n: time for n, time in times.items() if not n.startswith("logicc") and n not in (HAND, MODELS)}
    best = min(peers, key=peers.get, default=None)
    others = {name: time for name, time in peers.items() if name != best}
    for name, ours in times.items():
        if name.startswith("logicc"):
            row = Row(
                workload.name,
                name[8:],
                ours,
                best,
                peers.get(best),
                times.get(HAND),
                times.get(MODELS),
                [],
                others,
                workload.in_means,
                workload.back_end,
                workload.hand_is_expert,
            )
            if best and (row.net_speed_up if workload.back_end else row.speed_up) < workload.peer_target:
                row.missed.append(f"peer {workload.peer_target:g}×")
            if row.hand and workload.hand_target and row.overhead > workload.hand_target:
                row.missed.append(f"hand {workload.hand_target:g}×")
            yield row
