"""How a flat list of leaves makes up the inputs of a model."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from logicc.compiler.runtime.overwriting import Guarded

ROWS, VALUE = "rows", "value"  # a leaf is a tensor with rows, or a Python value


class Packing(NamedTuple):
    """The tuple of all inputs, or a dict or tuple among them."""

    container: type
    keys: tuple[Hashable, ...] | None
    parts: tuple[str | Packing, ...]
    guarded: Guarded | None = None  # the leaves then begin with the masks that this lists

    @property
    def is_flat(self) -> bool:
        """Whether the leaves are the inputs themselves."""
        return self.guarded is None and all(isinstance(part, str) for part in self.parts)


def leaf_kinds(packing: Packing) -> Iterator[str]:
    if packing.guarded:
        yield from [ROWS] * (packing.guarded.has_rows + packing.guarded.has_steps)
    for part in packing.parts:
        yield from [part] if isinstance(part, str) else leaf_kinds(part)


def packed(packing: Packing, leaves: Iterator[object]) -> Any:
    """From the leaves after any masks."""
    container = packing.container
    parts = [next(leaves) if isinstance(own, str) else packed(own, leaves) for own in packing.parts]
    return dict(zip(packing.keys or (), parts)) if container is dict else getattr(container, "_make", container)(parts)
