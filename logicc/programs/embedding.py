"""Interpretations as real numbers, and a network that approximates the consequence operator on them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction

import torch
from torch import Tensor, nn

from logicc.errors import LimitError, LogicError
from logicc.programs.herbrand import Grounding, consequences

_MOST_LEVELS = 16
_SATURATED = 80  # a sigmoid's slope times its gap: at the gap's ends it is within 1e-17 of 0 and 1


class Embedding:
    """`levels` numbers m atoms from 1 to m. Any other atom counts as false."""

    def __init__(
        self, grounding: Grounding, levels: Mapping[str, int], read: Callable[[Iterable[str]], set[str]]
    ) -> None:
        self.levels, self._read = dict(sorted(levels.items(), key=lambda item: item[1])), read
        self._clauses = [clause for atom in self.levels for clause in grounding.by_head[atom]]

    def rep(self, interpretation: Iterable[str]) -> Fraction:
        """Σ 4^−level over the true atoms."""
        return self._rep(self._read(interpretation))

    def _rep(self, atoms: Iterable[str]) -> Fraction:
        m = len(self.levels)
        return Fraction(sum(4 ** (m - self.levels[atom]) for atom in atoms if atom in self.levels), 4**m)

    def atoms(self, x: float | Fraction | torch.Tensor) -> set[str]:
        """The interpretation nearest to any real x. Its thresholds lie in the gaps, so rounding cannot flip a level."""
        x = x if isinstance(x, Fraction | int) else float(x.detach() if isinstance(x, Tensor) else x)
        if isinstance(x, float) and not math.isfinite(x):
            raise LogicError(f"atoms takes a real number, not {x}.")
        left, true = Fraction(x), set()
        for atom, level in self.levels.items():
            if left >= Fraction(2, 3 * 4**level):
                true.add(atom)
                left -= Fraction(1, 4**level)
        return true

    def f(self, x: float | Fraction | torch.Tensor) -> Fraction:
        """rep(T_P(atoms(x)))."""
        return self._image(self.atoms(x))

    def _image(self, true: set[str]) -> Fraction:
        return self._rep(consequences(self._clauses, true))

    def approximate(self) -> nn.Sequential:
        """A float64 network from shape (..., 1) to the same. m steps from any start reach the supported model."""
        m = len(self.levels)
        if m > _MOST_LEVELS:
            raise LimitError(f"m = {m} is past the limit of {_MOST_LEVELS} levels: each one doubles the hidden units.")
        for head, positive, negative in self._clauses:
            for atom in sorted(positive | negative):
                if self.levels.get(atom, m + 1) >= self.levels[head]:
                    raise LogicError(
                        f"The program is not acyclic under this numbering: "
                        f"{head} depends on {atom}, which is not before it."
                    )
        # No atom depends on the last level, so f is constant on each cell of the first m - 1.
        earlier = list(self.levels)[:-1]
        cells = [set(itertools.compress(earlier, bits)) for bits in itertools.product((0, 1), repeat=m - 1)]
        points = [(self._rep(cell), self._image(cell)) for cell in cells]
        units: list[tuple[Fraction | int, ...]] = []  # each with its slope, centre and jump
        for (start, before), (end, after) in itertools.pairwise(points):
            start += Fraction(1, 3 * 4 ** (m - 1))
            if after != before:
                units.append((_SATURATED / (end - start), (start + end) / 2, after - before))
        slopes, centres, jumps = torch.tensor(
            [list(map(float, unit)) for unit in units or [(1, 0, 0)]], dtype=torch.float64
        ).T
        hidden, output = nn.Linear(1, len(slopes), dtype=torch.float64), nn.Linear(len(slopes), 1, dtype=torch.float64)
        hidden.load_state_dict({"weight": slopes[:, None], "bias": -slopes * centres})
        output.load_state_dict({"weight": jumps[None], "bias": jumps.new_tensor([float(points[0][1])])})
        return nn.Sequential(hidden, nn.Sigmoid(), output)
