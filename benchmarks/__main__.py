"""Times a training step of each workload beside the release, hand-written torch and the peers.

The run fails at its end if any sides disagree in value. A missed target does not fail it.
"""

import argparse
import contextlib
import os
import platform
import time
from importlib import import_module
from pathlib import Path

import torch

import logicc
from benchmarks import harness, measuring, release, summary

GROUPS = (
    "core",
    "real_logic",
    "untuned",
    "images",
    "large_domains",
    "queries",
    "exact",
    "data",
    "tasks",
    "algebra",
    "concepts",
    "programs",
)


def parser() -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = found.add_argument
    add("--against", metavar="REV", help="a git revision to time in the same run, as the release")
    add("--only", nargs="+", metavar="NAME", help=f"part of a name that --quick prints, or one of {', '.join(GROUPS)}")
    add("--back-end", choices=harness.BACK_END_NAMES, help="run the workloads of this back end alone")
    add("--quick", action="store_true", help="one line for each workload: no peers, one back end and one interface")
    add("--torch-renderer", action="store_true", help="turn the kernels off, and time the release's careful form")
    add("--seconds", type=float, help="to spend on each side (0.08, or 0.05 with --quick)")
    add("--device", default="cpu", help='such as "cuda", which also adds the group accelerator')
    add("--compile-by-hand", action="store_true", help="time the hand-written side under torch.compile")
    add("--threads", type=int, default=1)
    add("--scale", type=int, default=1, help="multiplies the sizes of the untuned workloads")
    add("--cnf", type=os.path.abspath, help="a DIMACS file to use in place of the synthetic clauses")
    add("--sides", action="store_true", help="print the time of every interface and peer too")
    add("--markdown", metavar="FILE", help="write the summary there, with a link to the chart")
    add("--chart", metavar="FILE", help="an image file to draw the ratios in")
    return found


def makers(names: list[str] | None, back_end: str | None, device: str = "cpu") -> list[harness.Maker]:
    has_accelerator = device != "cpu" or "accelerator" in (names or ())
    groups = ("accelerator",) * has_accelerator + GROUPS
    every = {group: import_module(f"benchmarks.workloads.{group}").WORKLOADS for group in groups}
    if back_end not in (None, "semantic"):  # the peers would compile their circuits for nothing
        del every["exact"]
    chosen = [
        make
        for group, found in every.items()
        for make in found
        if not names or any(name == group or name in make.__name__ for name in names)
    ]
    if not chosen:
        known = "\n".join(f"  {group}: {', '.join(make.__name__ for make in found)}" for group, found in every.items())
        raise SystemExit(f"--only {' '.join(names)} matches nothing. These are the names:\n{known}")
    return chosen


def conditions(arguments: argparse.Namespace) -> str:
    text = f"Python {platform.python_version()}, torch {torch.__version__}, {arguments.threads} thread(s)."
    if arguments.device.startswith("cuda"):
        text += f" The card is {torch.cuda.get_device_name(arguments.device)}."
    if arguments.compile_by_hand:
        text += " The hand-written side runs under torch.compile."
    if arguments.torch_renderer:
        text += " The kernels are off, and the release takes its careful form."
    if arguments.against:
        text += f" The release is {arguments.against}."
    if not (arguments.quick or arguments.torch_renderer):
        missing = [name for name in harness.PEER_MODULES if not harness.peer(name)]
        text += f" These peers are not installed: {', '.join(missing)}." if missing else ""
    return text


def measured(arguments: argparse.Namespace, targets: list[summary.Target]) -> list[measuring.Row]:
    options = harness.Options(
        arguments.scale, arguments.back_end, arguments.quick, arguments.cnf, arguments.device, arguments.compile_by_hand
    )
    budget, rows = arguments.seconds or (0.05 if arguments.quick else 0.08), []
    against = arguments.against and release.running(arguments.against, arguments.threads, arguments.torch_renderer)
    with against or contextlib.nullcontext() as earlier:
        chosen = makers(arguments.only, arguments.back_end, arguments.device)
        print(summary.QUICK_HEADER if arguments.quick else summary.header(targets))
        for make in chosen:
            for row in measuring.rows(make, options, earlier, budget):
                print(summary.quick_line(row) if arguments.quick else summary.line(row, targets), flush=True)
                if arguments.sides:
                    print("   ", {side: summary.figure(time) for side, time in (row.ours | row.peers).items()})
                rows.append(row)
    return rows


def write_markdown(arguments: argparse.Namespace, table: str, faults: list[str]) -> None:
    path, parts = Path(arguments.markdown), [conditions(arguments), table, *faults]
    if arguments.chart:
        link = Path(os.path.relpath(arguments.chart, path.parent)).as_posix()
        parts.append(f"![Each workload's ratios, with a dot for each back end]({link})")
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def main() -> None:
    arguments, start = parser().parse_args(), time.perf_counter()
    for path in filter(None, (arguments.markdown, arguments.chart)):
        if not Path(path).parent.is_dir():
            raise SystemExit(f"Cannot write {path}, since its folder does not exist.")
    if arguments.torch_renderer:
        if not hasattr(logicc.limits, "kernels"):
            raise SystemExit("--torch-renderer needs the setting logicc.limits.kernels, which this logicc lacks.")
        logicc.limits.kernels = False
    if arguments.device.startswith("cuda"):
        if not torch.cuda.is_available():
            raise SystemExit(f"--device {arguments.device} needs a GPU, and torch finds none.")
        torch.cuda.set_device(torch.device(arguments.device).index or 0)  # the one that the timers wait for
    if arguments.quick or arguments.torch_renderer:
        harness.hide_peers()
    harness.prepare(arguments.threads)
    print(f"{conditions(arguments)} logicc is from {Path(logicc.__file__).parent}.\n")
    targets = summary.KERNELS if arguments.device == "cpu" else summary.GPU
    targets = summary.COMPILED if arguments.compile_by_hand else targets
    targets = summary.TORCH_RENDERER if arguments.torch_renderer else targets
    rows = measured(arguments, targets)
    table, faults = summary.table(rows, targets), [f"{row.title}: {fault}" for row in rows for fault in row.faults]
    table = f"{table}\n\n{summary.floors(rows, targets)}".rstrip()
    print(f"\n{table}\n\nThe run took {time.perf_counter() - start:.0f} s.", flush=True)
    if arguments.markdown:
        write_markdown(arguments, table, faults)
    if arguments.chart:
        import_module("benchmarks.chart").draw(rows, targets, arguments.chart)
    if faults:
        raise SystemExit("\n".join(["\nThese failed or disagreed:", *faults]))


if __name__ == "__main__":
    main()
