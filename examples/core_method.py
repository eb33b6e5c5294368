"""A logic program as a function on the reals, and as a network: `python examples/core_method.py`."""

import itertools

import torch
from matplotlib.figure import Figure

from logicc.programs import Program


def main(m=6, picture="core_method.png"):
    embedding = Program("e(0). e(s(X)) :- o(X). o(X) :- not e(X).").embedding(m)
    network, path = embedding.approximate().requires_grad_(False), [0.0]
    for _ in range(m):
        path.append(network(torch.tensor([path[-1]], dtype=torch.float64)).item())
    model = sorted(embedding.atoms(path[-1]), key=embedding.levels.get)
    print(f"After {m} steps x = {path[-1]:.6f}, which stands for {model}")

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    points = [embedding.rep(itertools.compress(embedding.levels, bits)) for bits in itertools.product((0, 1), repeat=m)]
    for axes, (low, high) in zip(figure.subplots(1, 2), ((-0.01, 0.345), (0.247, 0.274))):
        xs = torch.linspace(low, high, 4000, dtype=torch.float64)[:, None]
        axes.plot(xs, network(xs), color="C0", linewidth=1, label="the network")
        axes.scatter(
            points, [embedding.f(x) for x in points], s=14, color="black", zorder=3, label="f on interpretations"
        )
        axes.plot([low, high], [low, high], color="lightgray")
        corners = [corner for x, y in itertools.pairwise(path) for corner in ((x, y), (y, y))]
        axes.plot(*zip(*corners), color="C3", linewidth=1, label="the path from 0")
        axes.set(xlim=(low, high), ylim=(0.245, 0.34 if low < 0 else 0.274), xlabel="x", ylabel="f(x)")
    figure.axes[0].legend()
    axes.set(title="near the fixed point, 13/51")
    figure.savefig(picture)
    print(f"Drew {picture}")
    return model


if __name__ == "__main__":
    main()
