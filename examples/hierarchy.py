"""Multi-label prediction under a hierarchy and exclusions: `python examples/hierarchy.py`.

Each MNIST image gets three of 16 labels. Only 300 images are labelled; the rules also see the other 3,700.
"""

import mnist
import torch
from torch import nn

from logicc import Predicate, logic_to_loss

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
GROUPS = {"even": ["low_even", "high_even"], "odd": ["low_odd", "high_odd"]}
GROUPS |= {"low_even": DIGITS[0:5:2], "high_even": DIGITS[6::2], "low_odd": DIGITS[1:5:2], "high_odd": DIGITS[5::2]}
LABELS = [*DIGITS, *GROUPS]
RULES = [
    "even xor odd",
    *[f"{parent} <-> {' | '.join(children)}" for parent, children in GROUPS.items()],
    *[f"at_most(1, {', '.join(children)})" for children in GROUPS.values()],
]


def labels_of(digits):
    def under(label):
        return [d for child in GROUPS[label] for d in under(child)] if label in GROUPS else [DIGITS.index(label)]

    return torch.stack([torch.isin(digits, torch.tensor(under(label))) for label in LABELS], 1)


def main(steps=1500):
    images, digits, test_images, test_digits = mnist.load()
    rules = logic_to_loss(RULES, Predicate(activation="sigmoid", classes=LABELS), mode="semantic")
    targets, results = labels_of(digits[:300]).float(), {}
    for name, weight in (("plain", 0), ("with the loss", 0.02)):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Dropout(0.3), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, len(LABELS)))
        optimiser = torch.optim.Adam(net.parameters(), lr=0.001)
        for _ in range(steps):
            labelled, unlabelled = torch.randint(300, (32,)), torch.randint(4000, (64,))
            loss = nn.functional.binary_cross_entropy_with_logits(net(images[labelled]), targets[labelled])
            if weight:
                loss = loss + weight * rules(net(images[unlabelled]), reduction="mean")
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        logits = net.eval()(test_images).detach()
        for how, predicted in ((name, logits > 0), (f"{name}, decoded", rules.decode(logits))):
            broken = (rules.satisfaction(predicted * 100.0 - 50, quantify="none") < 0.5).float().mean().item()
            right = (predicted == labels_of(test_digits)).all(1).float().mean().item()
            print(f"{how:23} breaks a rule: {broken:5.1%}   all 16 labels right: {right:.1%}")
            results[how] = broken, right
    return results


if __name__ == "__main__":
    main()
