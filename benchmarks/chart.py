"""Draws each workload's two ratios for its slowest interface, with a dot for each back end."""

from matplotlib.figure import Figure

from benchmarks.summary import slowest


def draw(results, path):
    rows = [row for row in slowest(results) if row.hand or row.peer and row.in_means]
    places = {name: place for place, name in enumerate(dict.fromkeys(row.workload for row in rows))}
    figure = Figure(figsize=(10, 1 + 0.19 * len(places)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for row in rows:
        speed_up = row.peer and row.in_means and row.net_speed_up
        for axes, ratio, missed in (
            (left, speed_up, (speed_up or 2) < 2),
            (right, row.overhead, (row.overhead or 0) > 1.5),
        ):
            if ratio:
                axes.plot(ratio, places[row.workload], "o", ms=5, alpha=0.7, color="#c0392b" if missed else "#2c7fb8")
    left.set_yticks(list(places.values()), list(places), fontsize=8)
    left.set(xscale="log", ylim=(len(places) - 0.4, -0.6), title="times faster than the best peer")
    right.set(xscale="log", title="time against hand-written torch")
    for axes, ticks, target in ((left, [0.5, 1, 2, 10, 100], 2), (right, [0.02, 0.1, 0.5, 1.5, 3], 1.5)):
        axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
        axes.minorticks_off()
        axes.axvline(target, color="#555", lw=1)
        axes.grid(alpha=0.25)
    figure.supxlabel(
        "Model time is left out on the left. Red is under 2× the peer, or over 1.5× hand-written.", fontsize=9
    )
    figure.savefig(path, dpi=90)
