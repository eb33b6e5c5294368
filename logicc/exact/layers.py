"""Runs sums of paths in log space, all those of one height as one tensor step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logicc.compiler import banks
from logicc.compiler.nodes import grouped
from logicc.exact.fusion import Path
from logicc.tnorms.numerics import LOG_ZERO

_NEGLIGIBLE = -80.0  # exp is slow where it underflows


def log_sum(scores: Tensor) -> Tensor:
    top = scores.detach().amax(0)
    return torch.threshold(scores - top, _NEGLIGIBLE, _NEGLIGIBLE).exp().sum(0).log() + top


def best(scores: Tensor) -> Tensor:
    """Its gradient marks exactly one best path, even among ties."""
    return scores.max(0).values


class Layer(NamedTuple):
    inputs: tuple[tuple[int, int], ...]  # each a producer, and which share of its rows
    tensors: tuple[Tensor, ...]  # a matrix from inputs to paths, or the rows and paths of its entries
    padding: Tensor | None
    shape: tuple[int, int]  # paths for each sum, and sums


class Layers:
    """Producer 0 is the weights, whose rows `row_of` gives. Producer i is the result of layer i - 1."""

    def __init__(self, sums: list[list[Path]], row_of: Callable[[Any], int], overhead: float, device: Any, dtype: Any) -> None:
        self.device, self.dtype = device, dtype
        groups = _scheduled(sums, overhead)
        places = {number: (i, row) for i, group in enumerate(groups, 1) for row, number in enumerate(group)}
        wanted: list[list[list[int]]] = [[] for _ in range(len(groups) + 1)]  # by producer, each reader's rows
        self.layers = []
        for group in groups:
            width = max(len(sums[number]) for number in group)
            entries = [
                (places[factor] if type(factor) is int else (0, row_of(factor)), i * len(group) + j)
                for j, number in enumerate(group)
                for i, path in enumerate(sums[number])
                for factor in path
            ]
            needed = sorted({place for place, _ in entries})
            shares = []
            for producer, rows in grouped(needed, lambda place: place[0]).items():
                shares.append((producer, len(wanted[producer])))
                wanted[producer].append([row for _, row in rows])
            column = {place: i for i, place in enumerate(needed)}
            rows, paths = [column[place] for place, _ in entries], [path for _, path in entries]
            if banks.sums_are_dense(width * len(group), len(needed), len(entries)):
                ones = (paths, rows, [1.0] * len(rows))
                tensors: Any = (banks.incidence(ones, (width * len(group), len(needed)), self.device, self.dtype),)
            else:
                tensors = (self.tensor(rows), self.tensor(paths))
            unused = [[LOG_ZERO * (i >= len(sums[number]))] for i in range(width) for number in group]
            padding = self.tensor(unused, self.dtype) if any(value for (value,) in unused) else None
            self.layers.append(Layer(tuple(shares), tensors, padding, (width, len(group))))
        # One gather and one split for each producer: a gather for each reader would make backward quadratic.
        counts = [None, *[len(group) for group in groups]]
        self.gathers = [
            None if not shares or (rows := sum_lists(shares)) == list(range(count or 0)) else self.tensor(rows)
            for shares, count in zip(wanted, counts)
        ]
        self.splits = [[len(share) for share in shares] for shares in wanted]

    def tensor(self, values: Any, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(self.device, non_blocking=True)

    def shares(self, producer: int, values: Tensor) -> Sequence[Tensor]:
        rows, split = self.gathers[producer], self.splits[producer]
        values = values if rows is None else values.index_select(0, rows)
        return values.split(split) if len(split) > 1 else (values,)

    def run(self, weights: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
        """From a row of log weights for each value of each variable, with the batch along the columns."""
        made = [self.shares(0, weights)]
        for inputs, tensors, padding, (width, count) in self.layers:
            parts = [made[producer][share] for producer, share in inputs]
            factors = parts[0] if len(parts) == 1 else torch.cat(parts) if parts else weights[:0]
            if len(tensors) == 1:
                scores = banks.sums_by_matrix(factors, tensors[0], False)
            else:
                scores = banks.sums_by_index(factors, tensors[0], tensors[1], width * count)
            scores = scores if padding is None else scores + padding
            values = scores if width == 1 else add(scores.view(width, count, weights.shape[1]))
            made.append(self.shares(len(made), values))
        return values.squeeze(0)


def sum_lists(lists: Sequence[list[int]]) -> list[int]:
    return [value for part in lists for value in part]


def _scheduled(sums: list[list[Path]], overhead: float) -> list[list[int]]:
    """Groups of sums that can run together, split where padding them to one width would cost more."""
    heights: list[int] = []
    for paths in sums:
        heights.append(1 + max([heights[f] for path in paths for f in path if type(f) is int], default=0))
    groups: list[list[int]] = []
    for _, numbers in sorted(grouped(range(len(sums)), heights.__getitem__).items()):
        numbers.sort(key=lambda number: -len(sums[number]))
        groups.append([])
        for position, number in enumerate(numbers):
            width = len(sums[groups[-1][0]]) if groups[-1] else 0
            if (width - len(sums[number])) * (len(numbers) - position) > overhead and 2 * len(sums[number]) <= width:
                groups.append([])
            groups[-1].append(number)
    return groups
