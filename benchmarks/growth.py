"""Time and peak tensor memory of workloads at ten times their size: `python -m benchmarks.growth [name ...]`."""

import functools
import itertools
import os
import sys
from collections import defaultdict
from dataclasses import dataclass

from torch.profiler import ProfilerActivity, profile

from benchmarks import harness
from benchmarks.workloads import images, large_domains, queries, tasks, untuned


@dataclass
class Cost:
    workload: str
    milliseconds: float
    by_hand: float
    peak_bytes: int


def peak_bytes(workload, side):
    """Of the tensors that a step makes. The profiler sees every allocation, and does not change what runs."""
    for tensor in workload.trained:
        tensor.grad = None
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        workload.step(side)
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def measured(make, scale):
    for workload in harness.workloads(make, harness.Options(scale=scale)):
        ours = workload.interfaces[0]
        workload.step(ours)
        timers = {side: functools.partial(workload.seconds, side) for side in (ours, harness.HAND)}
        times = harness.in_turns(timers, 0.15)
        yield Cost(workload.name, times[ours], times[harness.HAND], peak_bytes(workload, ours))


def span(values, digits=1):
    low, high = (f"{value:.{digits}f}" for value in (min(values), max(values)))
    return low if low == high else f"{low}–{high}"


def main():
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    harness.prepare(threads=1)
    print("| workload | time grows | memory grows | peak MB | time against hand-written |\n|---|--:|--:|--:|--:|")
    for make in [*untuned.WORKLOADS, *images.WORKLOADS, *large_domains.WORKLOADS, *queries.WORKLOADS, *tasks.WORKLOADS]:
        if sys.argv[1:] and make.__name__ not in sys.argv[1:]:
            continue
        groups = defaultdict(list)
        for small, large in zip(list(measured(make, 1)), measured(make, 10)):
            groups[small.workload].append((small, large))
        for name, pairs in groups.items():
            time = span([large.milliseconds / small.milliseconds for small, large in pairs])
            memory = span([large.peak_bytes / small.peak_bytes for small, large in pairs])
            peak = span([large.peak_bytes / 1e6 for _, large in pairs])
            by_hand = span([large.milliseconds / large.by_hand for _, large in pairs], 2)
            print(f"| {name} | {time}× | {memory}× | {peak} | {by_hand}× |", flush=True)


if __name__ == "__main__":
    main()
