"""Learn which things are linked from reachability labels alone: `python examples/learn_edges.py`.

Two points are linked if they are close. The network is told only which points can reach which.
"""

import torch
from torch import nn

from logicc import logic_to_loss
from logicc.programs import Program

reach = Program("path(X,Y) :- edge(X,Y). path(X,Z) :- path(X,Y), edge(Y,Z).").layer()


def graphs(count):
    points = torch.rand(count, 10, 2)
    offsets = points[:, :, None] - points[:, None]
    return offsets, offsets.norm(dim=-1) < 0.3


def main(steps=400):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1), nn.Sigmoid(), nn.Flatten(2))
    agrees, optimiser = (
        logic_to_loss("forall x, y: Reachable(x, y) <-> path(x, y)"),
        torch.optim.Adam(net.parameters(), 0.02),
    )
    for _ in range(steps):
        offsets, edges = graphs(16)
        optimiser.zero_grad()
        agrees(Reachable=reach(edge=edges)["path"] > 0, **reach(edge=net(3 * offsets))).backward()
        optimiser.step()
    offsets, edges = graphs(200)
    accuracy = ((net(3 * offsets) > 0.5) == edges).float().mean().item()
    baseline = (reach(edge=edges)["path"] == edges).float().mean().item()
    print(f"edges right in new graphs: {accuracy:.1%} (taking the labels themselves as edges: {baseline:.1%})")
    return accuracy


if __name__ == "__main__":
    main()
