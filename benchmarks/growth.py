"""Time and peak tensor memory of workloads at ten times their size: `python -m benchmarks.growth [name ...]`."""

import argparse
import sys
import warnings
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import harness, images, queries, untuned
from logicc.compiler.graph.nodes import grouped


class Memory(TorchDispatchMode):
    """Counts the bytes of the tensors that operations make, for as long as those live."""

    def __init__(self):
        super().__init__()
        self.live, self.total, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        given = {id(t.untyped_storage()) for t in tree_leaves((arguments, keywords)) if isinstance(t, torch.Tensor)}
        result = function(*arguments, **keywords or {})
        for storage in (t.untyped_storage() for t in tree_leaves(result) if isinstance(t, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self.freed, id(storage))
        self.peak = max(self.peak, self.total)
        return result

    def freed(self, key):
        self.total -= self.live.pop(key)


def peak_bytes(workload, side):
    with Memory() as memory:
        harness.step(workload.sides[side], workload.trained)
    return memory.peak


def measured(make, scale):
    torch.manual_seed(0)
    for workload in make(argparse.Namespace(scale=scale, back_end=None)):
        ours = next(iter(workload.sides))
        workload.sides = {name: workload.sides[name] for name in (ours, harness.HAND)}
        times = harness.measure(workload, 0.15)
        yield workload.name, times[ours], times[harness.HAND], peak_bytes(workload, ours)


def span(values, digits=1):
    low, high = (f"{value:.{digits}f}" for value in (min(values), max(values)))
    return low if low == high else f"{low}–{high}"


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    harness.settle_allocator()
    print("| workload | time grows | memory grows | peak MB | time against hand-written |\n|---|--:|--:|--:|--:|")
    for make in [*untuned.WORKLOADS, *images.WORKLOADS, queries.sequences, queries.report]:
        if sys.argv[1:] and make.__name__ not in sys.argv[1:]:
            continue
        pairs = zip(list(measured(make, 1)), measured(make, 10))
        for name, group in grouped(pairs, lambda pair: pair[0][0]).items():
            time, memory = ([large[i] / small[i] for small, large in group] for i in (1, 3))
            peaks, by_hand = [large[3] / 1e6 for _, large in group], [large[1] / large[2] for _, large in group]
            print(f"| {name} | {span(time)}× | {span(memory)}× | {span(peaks)} | {span(by_hand, 2)}× |", flush=True)


if __name__ == "__main__":
    main()
