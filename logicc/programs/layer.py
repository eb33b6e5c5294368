"""A program as a differentiable layer: its fixed point, with the gradient of each atom's best proof."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from logicc.compiler.runtime.checks import refuse_in_graph
from logicc.compiler.runtime.truths import without_rounding
from logicc.errors import CycleError, LogicError, one_of, suggestion
from logicc.programs import graphs
from logicc.programs.herbrand import symbols_in
from logicc.programs.syntax import Clause, Variable, terms_of
from logicc.programs.translation import Derivation, can_hold, table_name

_SEMIRINGS = {"max-product": "product", "max-min": "godel"}
Tables = dict[str, Tensor]


class _ThroughProofs(torch.autograd.Function):
    """Gives the fixed point. Backward, autograd follows the proofs down, one level for each pass over one graph."""

    @staticmethod
    def forward(context: Any, values: Tables, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.save_for_backward(*tensors)
        return tuple([value.clone() for value in values.values()])

    @staticmethod
    @once_differentiable
    def backward(context: Any, *arriving: Tensor) -> tuple[Tensor | None, ...]:
        tensors = context.saved_tensors
        results, premises, totals = tensors[: len(arriving)], tensors[len(arriving) :], arriving
        while any(flow.nan_to_num().any() for flow in arriving):
            arriving = torch.autograd.grad(results, premises, arriving, retain_graph=True, materialize_grads=True)
            totals = tuple(map(torch.add, totals, arriving))
        return None, *totals, *[None] * len(premises)


def _ranks(values: Tables, rounds: Tables) -> Tables:
    """The atoms of each row in order: the truer first, and among equals those that were settled earlier."""
    truths, settled = (
        torch.cat([table[..., None].flatten(1) for table in side.values()], 1) for side in (values, rounds)
    )
    order = settled.argsort(dim=1, stable=True)
    order = order.gather(1, truths.gather(1, order).argsort(dim=1, descending=True, stable=True))
    ranks = order.argsort(dim=1).split([table.shape[1:].numel() for table in values.values()], 1)
    return {name: rank.reshape(values[name].shape) for name, rank in zip(values, ranks)}


class _Stratum:
    """Predicates that depend on each other."""

    def __init__(self, names: Sequence[str], clauses: Sequence[Clause], positions: Mapping[str, int], tnorm: str):
        self.names = names
        clauses = [clause for clause in clauses if can_hold(clause, positions)]
        self.recursive = any(atom[0] in names for clause in clauses for atom in clause.positive)
        self.plain = [Derivation(clause, positions, tnorm) for clause in clauses]
        self.proving = [Derivation(clause, positions, tnorm, names) for clause in clauses] if self.recursive else []

    def step(self, derivations: Sequence[Derivation], given: Tables, tables: Tables) -> Tables:
        results: dict[str, list[Tensor]] = {name: [] for name in self.names}
        for derive in derivations:
            results[derive.head].append(derive(tables, given[derive.head]))
        # The first clause wins a tie, and what was given comes last, so that a derived 0 still has a gradient.
        return {n: reduce(lambda a, b: torch.where(a >= b, a, b), [*parts, given[n]]) for n, parts in results.items()}

    def run(self, tables: Tables, given: Tables) -> Tables:
        def with_roles(**roles: Tables) -> Tables:
            return {**tables, **{table_name(n, role): values[n] for role, values in roles.items() for n in self.names}}

        if not self.recursive:
            return self.step(self.plain, given, tables)
        with torch.no_grad():
            values = {name: given[name].detach() for name in self.names}
            rounds = {name: torch.zeros_like(value, dtype=torch.long) for name, value in values.items()}
            for number in range(1, 2 + sum(value.shape[1:].numel() for value in values.values())):
                before, values = values, self.step(self.plain, values, with_roles(table=values))
                changed = {name: values[name] > before[name] for name in self.names}
                if not any(mask.any() for mask in changed.values()):
                    break
                rounds = {name: rounds[name].masked_fill(changed[name], number) for name in self.names}
        if not torch.is_grad_enabled() or not any(table.requires_grad for table in (*tables.values(), *given.values())):
            return values
        premises = {name: value.clone().requires_grad_() for name, value in values.items()}
        results = self.step(self.proving, given, with_roles(table=premises, rank=_ranks(values, rounds)))
        return dict(zip(self.names, _ThroughProofs.apply(values, *results.values(), *premises.values())))


def _truths(name: str, table: Tensor) -> Tensor:
    refuse_in_graph(table, "A program")
    table = without_rounding(table) if table.is_floating_point() else table
    if not ((table >= 0) & (table <= 1)).all():
        raise LogicError(f"{name} holds values outside [0, 1]. For logits, pass {name}.sigmoid().")
    return table


class Layer(nn.Module):
    """From tables of facts, by keyword, to a dict of the derived tables. One extra leading axis is the batch."""

    def __init__(self, clauses: Sequence[Clause], semiring: str, constants: Sequence[str] | None) -> None:
        super().__init__()
        one_of("semiring", semiring, _SEMIRINGS)
        self._clauses, atoms = clauses, [atom for clause in clauses for atom in clause.atoms]
        self._arities = {atom[0]: len(atom) - 1 for atom in atoms}
        self._least = len(constants or ())
        self._positions = {str(name): position for position, name in enumerate(constants or ())}
        for name, arity in symbols_in(terms_of(clauses)):
            if arity:
                raise LogicError(f"layer() takes no function symbols, such as {name}. Use network() with a depth.")
            if name not in self._positions and (constants or not name.isdigit()):
                raise LogicError(
                    f"The constant {name} has no place in the tables. Use numbers, or list it in constants=[...]."
                )
            self._positions.setdefault(name, int(name) if name.isdigit() else 0)
        graph: dict[str, list[str]] = {name: [] for name in self._arities}
        for clause in clauses:
            graph[clause.head[0]] += [atom[0] for atom in clause.atoms[1:]]
        self._strata = []
        for names in graphs.components(graph):
            own = [clause for clause in clauses if clause.head[0] in names]
            for head, negated in ((c.head[0], atom[0]) for c in own for atom in c.negative if atom[0] in names):
                cycle = graphs.cycle_through(graph, head, negated)
                raise CycleError(
                    f"Negation must be stratified, but {' depends on '.join([*cycle, head])} through a `not`.",
                    tuple(cycle),
                )
            self._strata += [_Stratum(names, own, self._positions, _SEMIRINGS[semiring])] if own else []
        self._derived = list(dict.fromkeys(clause.head[0] for clause in clauses))
        self._sorts = self._linked_axes()

    def _linked_axes(self) -> list[list[tuple[str, int]]]:
        """Groups of (predicate, argument) that share a variable somewhere, and so have one length."""
        links: dict[tuple[str, int], list[tuple[str, int]]] = {
            (name, i): [] for name, arity in self._arities.items() for i in range(arity)
        }
        for clause in self._clauses:
            first: dict[Variable, tuple[str, int]] = {}
            for name, *arguments in clause.atoms:
                for i, argument in enumerate(arguments):
                    if isinstance(argument, Variable):
                        links[name, i].append(first.setdefault(argument, (name, i)))
                        links[first[argument]].append((name, i))
        return list(graphs.components(links))

    def _shapes(self, facts: Tables) -> dict[str, list[int]]:
        """Each table's shape without the batch. An axis that no table fixes is as long as the longest that is."""
        shapes = {name: [0] * arity for name, arity in self._arities.items()}
        longest = max([size for table in facts.values() for size in table.shape[1:]], default=0)
        default = max(longest, self._least, *[position + 1 for position in self._positions.values()])
        for sort in self._sorts:
            sizes = {f"axis {i} of {name}": facts[name].shape[1 + i] for name, i in sorted(sort) if name in facts}
            if len(set(sizes.values())) > 1:
                raise LogicError(f"These axes share a variable, but differ in length: {sizes}.")
            for name, i in sort:
                shapes[name][i] = next(iter(sizes.values()), default)
        for name, *arguments in (clause.head for clause in self._clauses):
            for size, argument in zip(shapes[name], arguments):
                if not isinstance(argument, Variable) and self._positions[argument[0]] >= size:
                    raise LogicError(f"The constant {argument[0]} is outside an axis of {name}, of length {size}.")
        return shapes

    def _batched(self, facts: Mapping[str, Tensor]) -> tuple[Tables, int | None]:
        for name in self._arities.keys() - facts.keys() - set(self._derived):
            raise LogicError(f"No clause derives {name}, so its table is needed: pass {name}=...")
        batches, facts = {}, dict(facts)
        for name, table in facts.items():
            if name not in self._arities:
                raise LogicError(f"{name} is not a predicate of the program. {suggestion(name, self._arities)}")
            if not isinstance(table, Tensor) or table.dim() - self._arities[name] not in (0, 1):
                raise LogicError(
                    f"{name} must be a tensor with {self._arities[name]} axes, and may have the batch in front."
                )
            facts[name] = _truths(name, table)
            if table.dim() > self._arities[name]:
                batches[name] = len(table)
        if len(set(batches.values())) > 1:
            raise LogicError(f"The tables' batches differ in length: {batches}.")
        rows = next(iter(batches.values()), None)
        dtype = reduce(torch.promote_types, [table.dtype for table in facts.values()], torch.float32)
        size = 1 if rows is None else rows
        return {n: t.to(dtype) if n in batches else t.to(dtype).expand(size, *t.shape) for n, t in facts.items()}, rows

    def forward(self, /, *positional: object, **facts: Tensor) -> Tables:
        """A table given for a derived predicate holds further facts."""
        if positional:
            raise LogicError("Pass each table by the name of its predicate, as in layer(edge=table).")
        given, rows = self._batched(facts)
        shapes, like = self._shapes(given), next(iter(given.values()), torch.zeros(1))
        tables = {table_name(name): table for name, table in given.items()}
        for stratum in self._strata:
            start = {name: given.get(name, like.new_zeros((len(like), *shapes[name]))) for name in stratum.names}
            tables.update({table_name(name): table for name, table in stratum.run(tables, start).items()})
        return {name: tables[table_name(name)][0 if rows is None else slice(None)] for name in self._derived}
