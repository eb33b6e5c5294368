"""Learn digits from the sums of two 15-digit numbers alone: `python examples/long_addition.py`."""

import time

import mnist
import torch
from torch import nn

from logicc import Predicate, logic_to_loss


def adds_up(length):
    """`Digit(a, k)` is the digit of `a` at place k, and `total[k]` that of the sum."""
    left = " + ".join(f"{10**k} * (Digit(a, {k}) + Digit(b, {k}))" for k in range(length))
    return f"{left} == " + " + ".join(f"{10**k} * total[{k}]" for k in range(length + 1))


def main(length=15, epochs=15):
    images, digits, test_images, test_digits = mnist.load()
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 8, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(8, 16, 5),
        nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(256, 96), nn.ReLU(), nn.Linear(96, 10),
    )  # fmt: skip
    digit = Predicate(lambda numbers: net(numbers.flatten(0, 1)).view(-1, length, 10), activation="softmax")
    rule = logic_to_loss(adds_up(length), {"Digit": digit}, mode="semantic")
    optimiser, places, start = torch.optim.Adam(net.parameters(), lr=0.002), 10 ** torch.arange(length + 1), time.time()
    for epoch in range(1, epochs + 1):
        order = torch.randperm(len(images))[: len(images) // (2 * length) * 2 * length]
        for a, b in (numbers.unbind(1) for numbers in order.view(-1, 2, length).split(2)):
            total = ((digits[a] + digits[b]) * places[:-1]).sum(1, keepdim=True) // places % 10
            optimiser.zero_grad()
            rule(a=images[a], b=images[b], total=total, reduction="mean").backward()
            optimiser.step()
        accuracy = mnist.accuracy(net, test_images, test_digits)
        print(
            f"epoch {epoch:2}  {time.time() - start:3.0f} s  held-out digits read correctly: {accuracy:.1%}", flush=True
        )
    return accuracy


if __name__ == "__main__":
    main()
