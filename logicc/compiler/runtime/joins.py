"""Sorts the cases of a join by their keys, so that those which match a value lie next to each other."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from logicc.compiler.runtime import execution
from logicc.compiler.runtime.checks import Checks, RunAgain, any_of, refuse_in_graph
from logicc.compiler.runtime.execution import can_peek, is_ordinary, is_traced

_Result = TypeVar("_Result")


class Figures(NamedTuple):
    """All that a kernel's launch depends on. It holds no tensor, so remembering a launch keeps no graph alive."""

    widest: int
    total: int
    mean: float
    is_in_order: bool  # the keys came sorted, so `order` is 0, 1, 2, ...
    ranges: tuple[tuple[int, int], ...] = ()  # the least and greatest in each column of an edge list of integers


class Matches(NamedTuple):
    """The cases whose key is `wanted[i]` are `order[start[i] : start[i] + counts[i]]`, in their own order."""

    order: Tensor
    start: Tensor
    counts: Tensor
    figures: Figures
    columns: Tensor | None = None  # of the edge list that has the keys, each in that order


class _Copy:
    """What a tensor held. Its version counter would miss a change through NumPy or `.data`."""

    def __init__(self, tensor: Tensor, reads_freely: bool) -> None:
        self.layout = _layout(tensor)
        memory = _memory(tensor) if reads_freely else None
        self.content = tensor.detach().clone() if memory is None else bytearray(memory)

    def equals(self, tensor: Tensor) -> bool:
        if self.layout != _layout(tensor):
            return False
        return (
            torch.equal(self.content, tensor) if isinstance(self.content, Tensor) else self.content == _memory(tensor)
        )


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _memory(tensor: Tensor) -> ctypes.Array[ctypes.c_char] | None:
    """The bytes of a tensor that has no gaps. They compare several times faster than `torch.equal` does."""
    is_dense = tensor.is_contiguous() or tensor.dim() == 2 and tensor.T.is_contiguous()
    if not (is_dense and can_peek(tensor) and is_ordinary(tensor, tensor.device) and tensor.numel()):
        return None
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


class _LastResult(Generic[_Result]):
    """A graph seldom changes between steps, and comparing it with the last costs far less than sorting it."""

    def __init__(self) -> None:
        self.last: tuple[list[_Copy], _Result] | None = None
        self.is_steady = True  # on a GPU, until it has changed once. Comparing would then cost a second wait
        self.in_graphs: list[object] = []  # a CUDA graph reads these at each replay

    def of(self, function: Callable[..., _Result], checks: Checks, *tensors: Tensor) -> _Result:
        if is_traced():  # a tensor of torch.func must not outlive its transform
            return function(*tensors)
        last = self.last if self.is_steady else None
        if last is not None and checks.reads_freely:
            is_same = all(map(_Copy.equals, last[0], tensors))
        else:
            is_same = last is not None and self.seems_same(last[0], tensors, checks)
        if last is None or not is_same:
            refuse_in_graph(tensors[0], "A join that has not been warmed up with these same edges")
            with torch.inference_mode(False):  # a later call may save the result for its backward pass
                last = [_Copy(own, checks.reads_freely) for own in tensors if self.is_steady], function(*tensors)
            self.last = last
        return last[1]

    def seems_same(self, copies: list[_Copy], tensors: Sequence[Tensor], checks: Checks) -> bool:
        """On a GPU. Where it can, it leaves the answer to the call's one wait."""
        contents = [copy.content for copy in copies if isinstance(copy.content, Tensor)]
        if len(contents) < len(tensors) or [copy.layout for copy in copies] != list(map(_layout, tensors)):
            return False
        differences = list(map(torch.ne, contents, tensors))
        if not checks.may_assume(tensors[0]):
            self.is_steady = not any_of(differences)
            return self.is_steady
        if execution.is_capturing(tensors[0]):
            self.in_graphs.append(self.last)
        checks.assume(differences, self.run_again)
        return True

    def run_again(self) -> None:
        self.is_steady = False
        raise RunAgain


class Groups(_LastResult[Tensor]):
    """The distinct values of a column, in order."""

    __name__ = "distinct"

    def __call__(self, values: Tensor, present: Tensor | None, checks: Checks) -> Tensor:
        given = [values] if present is None else [values, present]
        return self.of(partial(_distinct, checks.reads_freely), checks, *given)


def _distinct(reads_freely: bool, values: Tensor, present: Tensor | None = None) -> Tensor:
    values = values.detach() if present is None else values.detach()[present]
    return values.unique_consecutive() if reads_freely and _is_sorted(values) else values.unique()


def _is_sorted(values: Tensor) -> bool:
    return not values.is_meta and bool((values[1:] >= values[:-1]).all())


class Matcher(_LastResult[Matches]):
    __name__ = "join"

    def __call__(self, keys: Tensor, wanted: Tensor, column: int | None, checks: Checks) -> Matches:
        """With a `column`, the keys are that column of an edge list."""

        def matched(keys: Tensor, wanted: Tensor) -> Matches:
            keys, wanted = keys.detach(), wanted.detach()
            if column is None:
                return _matches(keys, wanted, [], checks.reads_freely)
            matches = _matches(keys[:, column], wanted, _ends(keys), checks.reads_freely)
            ranges = matches.figures.ranges
            is_narrow = ranges and all(low >= -(2**31) and high < 2**31 for low, high in ranges)  # half as much to read
            return matches._replace(columns=_in_order(keys.int() if is_narrow else keys, matches.order))

        matches = self.of(matched, checks, keys, wanted)
        if column is not None and keys.requires_grad:
            return matches._replace(columns=_in_order(keys, matches.order))
        return matches


def _ends(rows: Tensor) -> list[Tensor]:
    """The least and then the greatest of each column."""
    if rows.dtype not in (torch.int64, torch.int32) or not rows.numel() or is_traced():
        return []
    return [end for column in rows.unbind(1) for end in column.aminmax()]


def _in_order(rows: Tensor, order: Tensor) -> Tensor:
    return torch.stack([column.index_select(0, order) for column in rows.unbind(1)])


def _is_mapped_over(keys: Tensor, wanted: Tensor) -> bool:
    """Whether vmap gives each sample its own. It then lets no value be read."""
    try:
        (keys[:1].sum() + wanted.flatten()[:1].sum()).item()
    except RuntimeError:
        return True
    return False


def _matches(keys: Tensor, wanted: Tensor, ends: list[Tensor], reads_freely: bool) -> Matches:
    """A GPU is waited for once, at the end."""
    order, size = torch.arange(len(keys), device=keys.device), len(keys)
    if not size or not wanted.numel() or is_traced() and _is_mapped_over(keys, wanted):
        # Any case may match. Under torch.func, the rule keeps its equation for this.
        start = torch.zeros(wanted.shape, dtype=torch.long, device=wanted.device)
        return Matches(order, start, start + size, Figures(size, size * wanted.numel(), float(size), True))
    dtype = torch.promote_types(keys.dtype, wanted.dtype)
    dtype = dtype if dtype.is_floating_point else torch.long
    keys, wanted = keys.to(dtype).contiguous(), wanted.to(dtype).contiguous()
    if dtype.is_floating_point:  # NaN equals nothing
        keys, order = keys[keys == keys], order[keys == keys]
    is_sorted = reads_freely and _is_sorted(keys)
    low, high = (int(end) for end in keys.aminmax()) if dtype is torch.long and reads_freely else (0, 2**31)
    if high - low < min(4 * size + wanted.numel(), 2**31 - 2):  # node numbers: counting is faster than searching
        keys = keys - low if low else keys
        order = order if is_sorted else keys.int().argsort(stable=True)
        sizes, place = torch.bincount(keys), wanted.clamp(low, high) - low
        start, counts = (sizes.cumsum(0) - sizes)[place], sizes[place] * (place + low == wanted)
    else:
        if not is_sorted:
            keys, places = keys.sort(stable=True)
            order = order[places]
        start = torch.searchsorted(keys, wanted)
        counts = (torch.searchsorted(keys, wanted, right=True) - start) * (wanted == wanted)
    numbers = [counts.max(), counts.sum(), *ends]
    widest, total, *rest = map(int, numbers) if reads_freely or is_traced() else torch.stack(numbers).tolist()
    ranges = tuple(zip(rest[::2], rest[1::2]))
    figures = Figures(widest, total, total / counts.numel(), is_sorted and len(order) == size, ranges)
    return Matches(order, start, counts, figures)


def shortcut(n: int, applies: bool, quick: Tensor, general: Tensor) -> Tensor:
    """A term in two forms. Where a flag says that they are equal, a kernel computes only the quick one."""
    return general


def is_inside(figures: Figures, column: int, limit: int) -> bool:
    """Whether a column of the edge list holds nothing but indices below `limit`."""
    return bool(figures.ranges) and figures.ranges[column][0] >= 0 and figures.ranges[column][1] < limit


def pairs(matches: Matches) -> Tensor:
    """A row with the place of each wanted value, and a row with the case that matches it."""
    owners, steps = entries_of_lists(matches.counts, matches.figures.total)
    return torch.stack([owners, matches.order[matches.start[owners] + steps]])


def entries_of_lists(lengths: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """For lists that lie end to end: the list that each entry belongs to, and its position in that."""
    owners = torch.repeat_interleave(lengths, output_size=total)
    return owners, torch.arange(len(owners), device=owners.device) - (lengths.cumsum(0) - lengths)[owners]
