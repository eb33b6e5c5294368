"""Weights that are learned."""

from __future__ import annotations

import math
import numbers

import torch
from torch import Tensor, nn

from logicc.errors import LogicError


def check_weight(what: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise LogicError(f"{what} must be a finite number of 0 or more, not {value!r}.")
    return float(value)


class Multiplier(nn.Module):
    """A weight that the optimiser raises while its loss is above `tolerance`, and lowers otherwise."""

    def __init__(self, initial: float = 1.0, tolerance: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(check_weight("initial", initial)))
        self.tolerance = check_weight("tolerance", tolerance)

    @property
    def value(self) -> Tensor:
        """The weight as it acts: never below 0."""
        return self.weight.detach().clamp(min=0)

    def forward(self, loss: Tensor) -> Tensor:
        """0, with the gradient that makes descent an ascent on the weight."""
        excess = loss.detach() - self.tolerance
        # At 0 it stops falling, so that it can rise again as soon as the rule is broken.
        excess = torch.where(self.weight.detach() > 0, excess, excess.clamp(min=0))
        return (self.weight.detach() - self.weight) * excess

    def extra_repr(self) -> str:
        return f"tolerance={self.tolerance}"
