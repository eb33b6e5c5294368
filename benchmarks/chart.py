"""Draws each workload's two ratios, for its slowest interface."""

from matplotlib.figure import Figure


def draw(results, path):
    rows = {row.workload: row for row in sorted(results, key=lambda row: row.ours)}
    rows = [rows[name] for name in dict.fromkeys(row.workload for row in results) if rows[name].peer or rows[name].hand]
    figure = Figure(figsize=(10, 1 + 0.19 * len(rows)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for place, row in enumerate(rows):
        for axes, ratio, kind in ((left, row.speed_up, "peer"), (right, row.overhead, "hand")):
            missed = any(target.startswith(kind) for target in row.missed)
            if ratio:
                axes.barh(place, ratio - 1, left=1, color="#c0392b" if missed else "#2c7fb8")
    left.set_yticks(range(len(rows)), [row.workload for row in rows], fontsize=8)
    left.set(xscale="log", ylim=(len(rows) - 0.4, -0.6), title="times faster than the best peer")
    right.set(xscale="log", title="time against hand-written torch")
    for axes, ticks in ((left, [0.3, 1, 2, 10, 100]), (right, [0.05, 0.2, 0.5, 1, 1.5, 3])):
        axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
        axes.minorticks_off()
        axes.grid(axis="x", alpha=0.3)
    figure.supxlabel("Red misses its target.", fontsize=9)
    figure.savefig(path, dpi=90)
