"""Two labelled points, and the rule that close points share a label: `python examples/label_spreading.py`."""

import torch
from matplotlib.figure import Figure
from torch import nn

from logicc import Constant, logic_to_loss

RULES = """
    a_is_A: C(a, A)
    b_is_B: C(b, B)
    spread: forall x, y in Points, l in Labels: Close(x, y) -> (C(x, l) <-> C(y, l))
"""
SEEDS = torch.tensor([[3.3, 2.5], [1.3, 1.1]])


class HasLabel(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 16), nn.ELU(), nn.Linear(16, 16), nn.ELU(), nn.Linear(16, 2))

    def forward(self, points, one_hot):
        return (self.net(points - 2).softmax(-1) * one_hot).sum(-1)


def close(x, y):
    return torch.exp(-torch.linalg.vector_norm(x - y, dim=-1))


def train(points, batch_size, steps):
    model, labels = HasLabel(), torch.eye(2)
    named = {"a": SEEDS[0], "b": SEEDS[1], "A": labels[0], "B": labels[1]}
    constants = {name: Constant(value) for name, value in named.items()}
    knowledge = logic_to_loss(RULES, {"C": model, "Close": close, "Labels": labels, **constants}, mode="ltn")
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        batch = points[torch.randperm(len(points))[:batch_size]]
        optimiser.zero_grad()
        knowledge(Points=batch).backward()
        optimiser.step()
    with torch.no_grad():
        return knowledge.satisfaction(Points=points).item(), model(points, labels[0])


def two_clusters(count):
    return (SEEDS[torch.arange(count) % 2] + 0.4 * torch.randn(count, 2)).clamp(0, 4)


def main(steps=800, many=10_000, picture="label_spreading.png"):
    torch.manual_seed(0)
    figure, results = Figure(figsize=(9, 4), layout="constrained"), []
    for axes, points in zip(figure.subplots(1, 2), (two_clusters(19), two_clusters(many))):
        satisfaction, is_a = train(points, 512, steps)
        agreement = ((is_a > 0.5) == (torch.arange(len(points)) % 2 == 0)).float().mean().item()
        print(f"{len(points):,} points: satisfaction {satisfaction:.3f}, {agreement:.1%} labelled as their cluster")
        results.append((satisfaction, agreement))
        dots = axes.scatter(*points.T, c=is_a, cmap="coolwarm", vmin=0, vmax=1, s=40 if len(points) < 100 else 4)
        axes.scatter(*SEEDS.T, c="black", marker="*", s=200)
        axes.set(xlim=(0, 4), ylim=(0, 4), title=f"{len(points):,} points, two labelled (★)")
    figure.colorbar(dots, label="truth of C(x, A)")
    figure.savefig(picture)
    print(f"Drew {picture}")
    return results


if __name__ == "__main__":
    main()
