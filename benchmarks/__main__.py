"""Prints the ratios: `python -m benchmarks [group ...] [--only text]`."""

import argparse
import importlib
import platform
import statistics
import warnings

import torch

from benchmarks import harness

GROUPS = ("core", "real_logic", "exact", "concepts", "programs", "untuned")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=f"from: {', '.join(GROUPS)}")
    parser.add_argument("--only", default="", help="run the workloads whose function name holds this text")
    parser.add_argument("--seconds", type=float, default=0.6, help="to spend on each side")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the sizes of the untuned workloads")
    parser.add_argument("--cnf", help="a DIMACS file to use in place of the synthetic clauses")
    parser.add_argument("--chart", help="an image file to draw the ratios in")
    parser.add_argument("--sides", action="store_true", help="print every side's time too")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore")
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {options.threads} thread(s)")
    results = []
    for group in options.groups or GROUPS:
        print(f"\n### {group}\n\n{harness.HEADER}")
        for make in importlib.import_module(f"benchmarks.{group}").WORKLOADS:
            torch.manual_seed(0)
            for workload in make(options) if options.only in make.__name__ else ():
                times = harness.measure(workload, options.seconds)
                for row in harness.rows(workload, times):
                    results.append(row)
                    print(row, flush=True)
                if options.sides:
                    print("   ", {name: round(time, 3) for name, time in times.items()})
    summarise(results)
    if options.chart:
        importlib.import_module("benchmarks.chart").draw(results, options.chart)


def summarise(results):
    """Each workload counts once, by its slowest interface."""
    slowest = {row.workload: row for row in sorted(results, key=lambda row: row.ours)}.values()
    speed_ups = [row.speed_up for row in slowest if row.peer and row.in_means]
    net = [
        (r.peer_time - (r.models or 0)) / max(r.ours - (r.models or 0), 0.05 * r.ours)
        for r in slowest
        if r.peer and r.in_means
    ]
    overheads = [row.overhead for row in slowest if row.hand]
    print()
    for title, ratios in (
        ("Faster than the best peer", speed_ups),
        ("The same, less the models' time", net),
        ("Time against hand-written", overheads),
    ):
        if ratios:
            mean = statistics.geometric_mean(max(ratio, 0.01) for ratio in ratios)
            print(
                f"{title}: {mean:.2f}× in geometric mean, "
                f"{min(ratios):.2f}× to {max(ratios):.2f}×, {len(ratios)} workloads."
            )


main()
