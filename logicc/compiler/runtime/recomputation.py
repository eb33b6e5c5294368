"""Runs work that calls models again in the backward pass, as it ran the first time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class _SameWeights:
    """Lends modules the tensors that they have now. `functional_call` takes its own back before the backward pass."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        modules = {module for model in models for module in model.modules()}
        self.tables: list[Any] = [table for m in modules for table in (m._parameters, m._buffers) if table]
        self.others = [dict(table) for table in self.tables]

    def swap(self, *_: Any) -> None:
        for position, table in enumerate(self.tables):
            self.others[position], lent = dict(table), self.others[position]
            table.update(lent)

    __enter__ = __exit__ = swap


def recomputed(part: Callable[[int], Any], starts: Iterable[int], reads: Iterable[Any]) -> list[Any]:
    """`part(start)` for each start, storing nothing. `reads` has the models and tensors that it uses."""
    reads = list(reads)
    contexts: Any = nullcontext(), _SameWeights(value for value in reads if isinstance(value, nn.Module))
    # A checkpoint repeats a device's random numbers only if one of its arguments is on that device.
    markers = {value.device: value.new_empty(0) for value in reads if isinstance(value, Tensor)}.values()
    return [
        checkpoint(lambda start, *_: part(start), start, *markers, use_reentrant=False, context_fn=lambda: contexts)
        for start in starts
    ]
