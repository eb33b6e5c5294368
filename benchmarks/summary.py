"""The tables: a line for each row, and a summary against the targets."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks.measuring import Row


@dataclass
class Target:
    title: str
    ratio: Callable[[Row], float | None]
    each: float
    mean: float | None
    is_time: bool = False  # the ratio is logicc's time and not its speed, so less is better

    def meets(self, ratio: float, bound: float) -> bool:
        return ratio <= bound if self.is_time else ratio >= bound

    def missed_by(self, row: Row) -> bool:
        ratio = self.ratio(row)
        return ratio is not None and row.counted and not self.meets(ratio, self.each)

    def rows(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if row.counted and self.ratio(row)]

    def by_workload(self, rows: list[Row]) -> dict[str, float]:
        """A workload counts once, by the geometric mean over its back ends."""
        ratios = defaultdict(list)
        for row in self.rows(rows):
            ratios[row.workload].append(self.ratio(row))
        return {name: statistics.geometric_mean(found) for name, found in ratios.items()}


KERNELS = [
    Target("times faster than the release", lambda row: row.against_release, each=1, mean=3),
    Target("time against hand-written torch", lambda row: row.against_hand, each=1.15, mean=0.5, is_time=True),
    Target("times faster than the best peer", lambda row: row.against_peer, each=2, mean=10),
]
GPU = [KERNELS[0], replace(KERNELS[1], mean=0.4), KERNELS[2]]
COMPILED = [replace(KERNELS[1], title="time against compiled hand-written torch", each=1, mean=None)]
TORCH_RENDERER = [Target("times faster than the release's careful form", lambda row: row.against_release, 1, None)]


def figure(number: float | None) -> str:
    if not number:
        return ""
    return f"{number:,.0f}" if number >= 99.5 else f"{number:.3g}"


def header(targets: list[Target]) -> str:
    times = ["logicc, ms", "release, ms", "by hand, ms", "best peer, ms", "models alone, ms", "floor, ms"]
    numbers = times + [target.title for target in targets]
    return f"| workload | {' | '.join(numbers)} | notes |\n|---|{'--:|' * len(numbers)}---|"


def line(row: Row, targets: list[Target]) -> str:
    """A ratio that misses its target is bold."""
    interface = row.slowest if row.ours else None
    ours = figure(row.ours.get(interface)) + (interface.removeprefix("logicc") if len(row.ours) > 1 else "")
    peer = f"{figure(row.peers[row.best_peer])}, {row.best_peer}" if row.peers else ""
    cells = [row.title, ours, figure(row.release.get(interface)), figure(row.hand), peer]
    cells += figure(row.models), figure(row.floor)
    for target in targets:
        ratio = figure(target.ratio(row))
        cells.append(f"**{ratio}**" if target.missed_by(row) else ratio)
    cells.append("; ".join(row.faults + row.notes).replace("|", r"\|"))
    return f"| {' | '.join(cells)} |"


def _columns(function: str, title: str, numbers: list[str], notes: str) -> str:
    return f"{function:<18}{title:<56}{''.join(f'{number:>9}' for number in numbers)}  {notes}".rstrip()


QUICK_HEADER = _columns("--only", "workload; milliseconds a step", ["logicc", "release", "by hand", "models"], "")


def quick_line(row: Row) -> str:
    times = [*(row.ours.values() or [None]), *(row.release.values() or [None]), row.hand, row.models]
    return _columns(row.function, row.title, [figure(time) or "-" for time in times], "; ".join(row.faults + row.notes))


def table(rows: list[Row], targets: list[Target]) -> str:
    """The worst is over every back end, and so is the target for each workload."""
    lines = [
        "| without the models' time | workloads | geometric mean | median | worst | target for the mean | for each |",
        "|---|--:|--:|--:|---|---|---|",
    ]
    for target in targets:
        if ratios := list(target.by_workload(rows).values()):
            worst = (max if target.is_time else min)(target.rows(rows), key=target.ratio)
            mean, missed = statistics.geometric_mean(ratios), {row.workload for row in rows if target.missed_by(row)}
            bound = "at most" if target.is_time else "at least"
            verdict = target.mean and ("met" if target.meets(mean, target.mean) else "missed")
            cells = [
                target.title,
                str(len(ratios)),
                f"{figure(mean)}×",
                f"{figure(statistics.median(ratios))}×",
                f"{figure(target.ratio(worst))}×: {worst.title}",
                f"{bound} {target.mean:g}×: {verdict}" if verdict else "",
                f"{bound} {target.each:g}×: " + (f"missed by {len(missed)}" if missed else "met"),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def floors(rows: list[Row], targets: list[Target]) -> str:
    """The misses that no loss with a backward pass in Python could avoid."""
    lines = []
    for target in targets:
        if ratios := list(target.by_workload([row.at_floor for row in rows]).values()):
            missed = sorted({row.workload for row in rows if target.missed_by(row.at_floor)})
            mean = figure(statistics.geometric_mean(ratios))
            misses = f"It misses {target.each:g}× on: {'; '.join(missed) or 'none'}."
            lines.append(f"- {target.title}: {mean}× over {len(ratios)} workloads. {misses}")
    title = "The floor is a loss that reads its inputs and writes their gradients, but computes nothing."
    return "\n".join([title, "", *lines]) if lines else ""
