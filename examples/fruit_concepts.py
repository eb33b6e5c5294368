"""Named concepts with a rule between them, and why convexity matters: `python examples/fruit_concepts.py`."""

import torch
from matplotlib.figure import Figure

from logicc import logic_to_loss
from logicc.concepts import Convex, NeuralTensor, plot_regions

RULES = """
    apples:      forall x in Apples: Apple(x)
    bananas:     forall x in Bananas: Fruit(x) & ~Apple(x)
    others:      forall x in Others: ~Fruit(x)
    is_a [2]:    forall x in Anything: Apple(x) -> Fruit(x)
    rare [0.1]:  forall x in Anywhere: ~Apple(x) & ~Fruit(x)
"""


def cloud(*centres):
    return torch.cat([torch.tensor(centre) + 0.15 * torch.randn(20, 2) for centre in centres])


def learn(kind, data, steps):
    """No apple is ever labelled as a fruit: only the rule says so."""
    concepts = {"Apple": kind(2, 4), "Fruit": kind(2, 4)}
    rules = logic_to_loss(RULES, {**concepts, **data})
    optimiser = torch.optim.Adam(rules.trainable_parameters, lr=0.03)
    for _ in range(steps):
        optimiser.zero_grad()
        anywhere = 6 * torch.rand(200, 2) - 3
        rules(Anywhere=anywhere, Anything=torch.cat([data["Apples"], anywhere])).backward()
        optimiser.step()
    return concepts


def main(steps=600, picture="fruit_concepts.png"):
    torch.manual_seed(1)
    data = {
        "Apples": cloud([-1.5, 0.5], [1.5, 0.5]),  # green ones and red ones
        "Bananas": cloud([0.0, -0.7]),
        "Others": cloud([0.0, 1.6], [-2.0, -1.3], [2.0, -1.3], [0.0, -2.0]),
    }
    figure, results = Figure(figsize=(10, 4.2), layout="constrained"), {}
    for axes, kind in zip(figure.subplots(1, 2), (NeuralTensor, Convex)):
        concepts = learn(kind, data, steps)
        between, fruit = (
            concepts["Apple"](torch.tensor([0.0, 0.5])).item(),
            concepts["Fruit"](data["Apples"]).min().item(),
        )
        print(
            f"{kind.__name__:13} Apple, midway between apples: {between:.2f}   Fruit, least of any apple: {fruit:.2f}"
        )
        results[kind.__name__] = between, fruit
        plot_regions(concepts, points=torch.cat([*data.values()]), bounds=[(-3, 3), (-3, 3)], axes=axes)
        axes.set(title=kind.__name__, xlabel="hue", ylabel="roundness")
    figure.savefig(picture)
    print(f"Drew {picture}")
    return results


if __name__ == "__main__":
    main()
