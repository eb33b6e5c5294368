"""Lists of unequal length that lie end to end, and functions that need each of them along an axis."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from logicc.compiler.runtime.joins import entries_of_lists


def positions(lengths: Tensor) -> Tensor:
    """A column for each entry: its list's index along each dimension of `lengths`, and its position in the list."""
    owners, steps = entries_of_lists(lengths.flatten())
    return torch.stack([*(torch.unravel_index(owners, lengths.shape) if lengths.dim() > 1 else [owners]), steps])


def by_list(
    function: Callable[..., Tensor | tuple[Tensor, ...]], lengths: Tensor, guard: Tensor | None, *operands: Tensor
) -> tuple[Tensor, ...]:
    """The results of `function(guard, *operands)`, which reduces its first dimension, for each list.

    It is called for lists of like length together, so that none is padded to more than twice its own.
    """
    shape, lengths = lengths.shape, lengths.flatten()
    starts = lengths.cumsum(0) - lengths
    classes, order = (2 * lengths - 1).clamp(min=0.5).log2().floor().sort(stable=True)
    results = []
    counts = classes.unique_consecutive(return_counts=True)[1]
    for lists in order.split([*map(int, counts)] or [0]):  # torch 2.6 has no `tolist` under torch.func
        own = lengths[lists]
        steps = torch.arange(int(own.max()) if len(own) else 0, device=own.device)[:, None]
        places = starts[lists] + torch.minimum(steps, own - 1)
        cases = [operand.index_select(0, places.flatten()).unflatten(0, places.shape) for operand in operands]
        is_kept = (steps < own).view(*places.shape, *[1] * (cases[0].dim() - 2))
        found = function(is_kept.expand(cases[0].shape) if guard is None else is_kept & guard[places], *cases)
        results.append(found if isinstance(found, tuple) else (found,))
    back = order.argsort()
    return tuple([torch.cat(parts).index_select(0, back).unflatten(0, shape) for parts in zip(*results)])
