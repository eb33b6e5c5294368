"""Learn to read digits from the sums of pairs alone: `python examples/digit_addition.py [seed]`."""

import sys

import mnist
import torch
from torch import nn

from logicc import Predicate, logic_to_loss


def main(seed=0, epochs=20):
    images, digits, test_images, test_digits = mnist.load()
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
    adds_up = logic_to_loss("Digit(a) + Digit(b) == total", {"Digit": Predicate(net, activation="softmax")})
    optimiser = torch.optim.Adam(net.parameters(), lr=0.001)
    for epoch in range(1, epochs + 1):
        for a, b in (pairs.T for pairs in torch.randperm(len(images)).view(-1, 2).split(32)):
            loss = adds_up(a=images[a], b=images[b], total=digits[a] + digits[b], reduction="mean")
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        accuracy = mnist.accuracy(net, test_images, test_digits)
        print(f"epoch {epoch:2}  loss {loss.item():.3f}  held-out digits read correctly: {accuracy:.1%}", flush=True)
    return accuracy


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
