"""Prints the ratios: `python -m benchmarks [group ...] [--only text]`."""

import argparse
import importlib
import platform
import warnings

import torch

from benchmarks import harness, summary

GROUPS = ("core", "real_logic", "exact", "concepts", "programs", "untuned", "images", "queries")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=f"from: {', '.join(GROUPS)}")
    parser.add_argument("--only", default="", help="run the workloads whose function name holds this text")
    parser.add_argument("--seconds", type=float, default=0.3, help="to spend on each side")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the sizes of the untuned workloads")
    parser.add_argument("--back-end", help="run the untuned workloads through this one alone")
    parser.add_argument("--cnf", help="a DIMACS file to use in place of the synthetic clauses")
    parser.add_argument("--chart", help="an image file to draw the ratios in")
    parser.add_argument("--sides", action="store_true", help="print every side's time too")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore")
    harness.settle_allocator()
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {options.threads} thread(s)")
    results = []
    for group in options.groups or GROUPS:
        print(f"\n### {group}\n\n{harness.HEADER}")
        rows = list(measured(group, options))
        if any(row.back_end for row in rows):
            print(f"\n{summary.matrix(rows)}")
        print()
        summary.means(group, rows)
        results += rows
    print()
    summary.means("all", results)
    if options.chart:
        importlib.import_module("benchmarks.chart").draw(results, options.chart)


def measured(group, options):
    for make in importlib.import_module(f"benchmarks.{group}").WORKLOADS:
        torch.manual_seed(0)
        for workload in make(options) if options.only in make.__name__ else ():
            times = harness.measure(workload, options.seconds)
            for row in harness.rows(workload, times):
                print(row, flush=True)
                yield row
            if options.sides:
                print("   ", {name: round(time, 3) for name, time in times.items()})


main()
