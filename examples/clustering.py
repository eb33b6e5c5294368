"""Clustering from axioms alone: `python examples/clustering.py`."""

import torch
from matplotlib.figure import Figure
from sklearn.metrics import adjusted_rand_score
from torch import nn

from logicc import PMean, PMeanError, Predicate, logic_to_loss

AXIOMS = """
    every_point_is_in_one: forall x in Points: exists c: In(x, c)
    none_is_empty:         forall c: exists x in Points: In(x, c)
    near_go_together:      forall x, y in Points, c where distance(x, y) < 0.2: In(x, c) <-> In(y, c)
    far_stay_apart:        forall x, y in Points, c where distance(x, y) > 1.0: ~(In(x, c) & In(y, c))
"""


def main(steps=600, picture="clustering.png"):
    torch.manual_seed(0)
    truth = torch.arange(200) % 4
    points = torch.tensor([[-0.5, -0.5], [-0.5, 0.5], [0.5, -0.5], [0.5, 0.5]])[truth] + 0.12 * torch.randn(200, 2)
    net = nn.Sequential(nn.Linear(2, 16), nn.ELU(), nn.Linear(16, 16), nn.ELU(), nn.Linear(16, 4))
    symbols = {
        "In": Predicate(net, activation="softmax"),
        "distance": lambda x, y: (x - y).norm(dim=-1),
        "Points": points,
    }
    exists = PMean(1)
    axioms = logic_to_loss(AXIOMS, symbols, mode="ltn", forall=PMeanError(4), exists=exists)
    optimiser = torch.optim.Adam(net.parameters(), lr=0.003)
    for step in range(steps):
        exists.p = 1 + 5 * step / steps  # first spread the gradient, then sharpen
        optimiser.zero_grad()
        axioms().backward()
        optimiser.step()

    found = net(points).argmax(-1)
    score = adjusted_rand_score(truth, found)
    print(f"satisfaction {axioms.satisfaction():.3f}, adjusted Rand index against the true clusters {score:.3f}")
    figure = Figure(figsize=(4, 4), layout="constrained")
    figure.subplots().scatter(*points.T, c=found, cmap="tab10", vmax=9)
    figure.savefig(picture)
    print(f"Drew {picture}")
    return score


if __name__ == "__main__":
    main()
