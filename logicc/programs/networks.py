"""Three-layer networks that compute a ground program's immediate consequences."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from logicc.compiler.runtime.execution import precisely
from logicc.errors import LimitError, LogicError, suggestion
from logicc.programs.herbrand import Grounding
from logicc.programs.syntax import parse_atom, show

if TYPE_CHECKING:
    import sympy

    from logicc.programs.program import Program

_MOST_WEIGHTS = 50_000_000


class Network(nn.Module):
    """Maps interpretations, as tensors of shape (..., atoms), to their consequences. One hidden unit a clause."""

    false_value: float

    def __init__(self, grounding: Grounding, spare: int, read: Callable[[str], Program]) -> None:
        super().__init__()
        self.atoms, self._read = tuple(grounding.base), read
        self._clauses = [clause for clause in grounding.clauses if clause.positive.isdisjoint(clause.negative)]
        units = len(self._clauses) + spare
        if units * len(self.atoms) > _MOST_WEIGHTS:
            raise LimitError(
                f"{units:,} clauses over {len(self.atoms):,} atoms are past the limit of {_MOST_WEIGHTS:,} weights."
            )
        self._position = {atom: position for position, atom in enumerate(self.atoms)}
        bodies, heads = torch.zeros(units, len(self.atoms)), torch.zeros(len(self.atoms), units)
        for unit, (head, positive, negative) in enumerate(self._clauses):
            heads[self._position[head], unit] = 1
            for sign, atoms in ((1, positive), (-1, negative)):
                bodies[unit, [self._position[atom] for atom in atoms]] = sign
        self.hidden_weight, self.hidden_threshold, self.output_weight, self.output_threshold = map(
            nn.Parameter, self._weights(bodies, heads)
        )

    def _weights(self, bodies: Tensor, heads: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def _unit(self, excess: Tensor) -> Tensor:
        raise NotImplementedError

    def _excess(self, values: Tensor) -> Tensor:
        if values.shape[-1:] != (len(self.atoms),):
            raise LogicError(f"The network takes one value for each of its {len(self.atoms)} atoms. Use encode().")
        sums = precisely(torch.matmul, values.to(self.hidden_weight.dtype), self.hidden_weight.T)
        hidden = self._unit(sums - self.hidden_threshold)
        return precisely(torch.matmul, hidden, self.output_weight.T) - self.output_threshold

    def forward(self, values: Tensor) -> Tensor:
        """One step: the consequences of each interpretation."""
        return self._unit(self._excess(values))

    def encode(self, interpretation: Iterable[str]) -> Tensor:
        """The tensor that stands for a set of true atoms."""
        values = self.output_threshold.new_full((len(self.atoms),), self.false_value)
        for text in [interpretation] if isinstance(interpretation, str) else interpretation:
            atom = text if text in self._position else show(parse_atom(text))
            if atom not in self._position:
                raise LogicError(
                    f"{atom} is not an atom of the network: add it with atoms=[...]. {suggestion(atom, self.atoms)}"
                )
            values[self._position[atom]] = 1
        return values

    def decode(self, values: Tensor) -> set[str]:
        """The set of atoms that a tensor makes true."""
        return {
            atom for atom, value in zip(self.atoms, values.tolist(), strict=True) if value > (1 + self.false_value) / 2
        }

    @torch.no_grad()
    def run(self, interpretation: Iterable[str] = (), steps: int | None = None) -> set[str]:
        """Feed the output back in until it stops changing, or for a number of `steps`."""
        values = self.encode(interpretation)
        seen: list[set[str]] = []
        while (current := self.decode(values)) not in seen[-1:] or steps is not None:
            if len(seen) == steps:
                break
            if steps is None and (current in seen or len(seen) > 4 * len(self.atoms) + 100):
                raise LogicError("The network cycles, and reaches no fixed point. See Program.model() for the cause.")
            seen.append(current)
            values = self(values)
        return current


class ThresholdNetwork(Network):
    """Binary threshold units on 0 and 1."""

    false_value = 0.0

    def _weights(self, bodies: Tensor, heads: Tensor) -> Sequence[Tensor]:
        return bodies, (bodies > 0).sum(1) - 0.5, heads, torch.full((len(heads),), 0.5)

    def _unit(self, excess: Tensor) -> Tensor:
        return (excess > 0).to(excess.dtype)


class CILPNetwork(Network):
    """Units tanh(x / 2) on −1 and 1, which can be trained. Spare hidden units start with small random weights."""

    false_value = -1.0

    def _weights(self, bodies: Tensor, heads: Tensor) -> Sequence[Tensor]:
        literals, clauses, known = bodies.abs().sum(1), heads.sum(1), len(self._clauses)
        most = max(
            [
                1,
                *Counter(c.head for c in self._clauses).values(),
                *[len(c.positive | c.negative) for c in self._clauses],
            ]
        )
        active, weight = most / (most + 1), 2 * math.log(2 * most + 1)
        hidden_threshold = (1 + active) * (literals - 1) * weight / 2
        bodies, heads = bodies * weight, heads * weight
        bodies[known:].normal_(0, 0.3)
        heads[:, known:].uniform_(-0.3, 0.3).div_(max(len(bodies) - known, 1))
        hidden_threshold[known:] = 0
        return bodies, hidden_threshold, heads, (1 + active) * (1 - clauses) * weight / 2

    def _unit(self, excess: Tensor) -> Tensor:
        return (excess / 2).tanh()

    def fit(self, examples: Iterable[tuple[Iterable[str], Iterable[str]]], steps: int = 500, lr: float = 0.05) -> float:
        """Train on pairs of an interpretation and its consequences. Returns the share that it then gets right."""
        pairs = [torch.stack([self.encode(given), self.encode(follows)]) for given, follows in examples]
        if not pairs:
            raise LogicError("fit needs one or more pairs of an interpretation and its consequences.")
        inputs, targets = torch.stack(pairs, 1)
        optimiser = torch.optim.Adam(self.parameters(), lr=lr)
        for _ in range(steps):
            optimiser.zero_grad()
            nn.functional.softplus(-targets * self._excess(inputs)).mean().backward()
            optimiser.step()
        return (self(inputs) * targets > 0).all(1).float().mean().item()

    @torch.no_grad()
    def extract(self, max_inputs: int = 10) -> Program:
        """The program that the network computes: each head is queried on all values of its inputs."""
        import sympy

        reaches = (self.output_weight != 0).float() @ (self.hidden_weight != 0).float()
        clauses = []
        for head, name in enumerate(self.atoms):
            inputs = reaches[head].nonzero()[:, 0].tolist()
            if len(inputs) > max_inputs:
                raise LimitError(
                    f"{name} has {len(inputs)} inputs, past max_inputs={max_inputs}. Each one doubles the work."
                )
            table = self._truth_table(head, inputs)
            # SymPy is slow on many variables, so those that change nothing go first.
            matters = [not torch.equal(table, table.flip(dim)) for dim in range(len(inputs))]
            table = table[tuple([slice(None) if keep else 0 for keep in matters])]
            symbols = [sympy.Symbol(self.atoms[atom]) for atom, keep in zip(inputs, matters) if keep]
            if table.any():
                cover = sympy.SOPform(symbols, table.nonzero().tolist()) if symbols else sympy.true
                clauses += sorted(_clause(name, sympy.And.make_args(body)) for body in sympy.Or.make_args(cover))
        return self._read("\n".join(clauses))

    def _truth_table(self, head: int, inputs: list[int]) -> Tensor:
        values = self.encode(()).repeat(2 ** len(inputs), 1)
        bits = torch.arange(len(values))[:, None] >> torch.arange(len(inputs)).flip(0) & 1
        values[:, inputs] = 2 * bits.to(values) - 1
        return (self(values)[:, head] > 0).view((2,) * len(inputs))


def _clause(head: str, literals: Iterable[sympy.Basic]) -> str:
    body = sorted(f"not {x.args[0].name}" if x.args else x.name for x in literals if x.free_symbols)
    return f"{head} :- {', '.join(body)}." if body else f"{head}."
