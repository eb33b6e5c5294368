"""Tables and means of the measured rows. Each workload counts once, by its slowest interface."""

import statistics

from logicc.compiler.graph.nodes import grouped


def slowest(rows):
    return [max(group, key=lambda row: row.ours) for group in grouped(rows, lambda row: row.title).values()]


def matrix(rows):
    """A line for each set of rules, and a column for each back end."""
    names = list(dict.fromkeys(row.back_end for row in rows))
    lines = [f"| workload | ms | {' | '.join(names)} |", "|---|--:|" + ":-:|" * len(names)]
    for name, group in grouped(slowest(rows), lambda row: row.workload).items():
        cells = {row.back_end: _cell(row) for row in group}
        lines.append(f"| {name} | {group[0].ours:.2f} | {' | '.join(cells.get(name, '') for name in names)} |")
    return "\n".join(lines)


def _cell(row):
    parts = {"peer": f"{row.net_speed_up:.3g}" if row.peer else "–", "hand": f"{row.overhead:.2f}"}
    return " / ".join(f"**{text}**" if row.misses(kind) else text for kind, text in parts.items())


def means(title, rows):
    rows = slowest(rows)
    beside = [row for row in rows if row.peer and row.in_means]
    both = [row for row in beside if row.hand and row.hand_is_expert]
    by_hand = [row for row in rows if row.hand and row.hand_is_expert]
    for what, ratios in (
        ("faster than the best peer", [row.speed_up for row in beside]),
        ("the same, less the models' time", [row.net_speed_up for row in beside]),
        ("the same, where there is an expert's form", [row.net_speed_up for row in both]),
        ("that form itself, faster than the best peer", [row.net(row.peer_time) / row.net(row.hand) for row in both]),
        ("time against hand-written", [row.overhead for row in by_hand]),
    ):
        if ratios:
            mean, count = statistics.geometric_mean(ratios), len(ratios)
            print(f"{title}, {what}: {mean:.2f}×, from {min(ratios):.2f}× to {max(ratios):.2f}× over {count}.")
    slow = [row for row in beside if row.net_speed_up < 2]
    bound = [row for row in slow if row.hand and row.net(row.peer_time) < 2 * row.net(row.hand)]
    print(f"{title}: {len(slow)} are under 2× the peer, and in {len(bound)} of them hand-written torch is too.")
    print(f"{title}: {sum(row.overhead > 1.5 for row in by_hand)} are over 1.5× hand-written.")
