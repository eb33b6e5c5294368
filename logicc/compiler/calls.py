"""Runs a model on flat rows, and reads its result back as a table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from logicc.budgets import limits
from logicc.compiler.kernels import shaped, widened
from logicc.compiler.nodes import Site
from logicc.grounding import layers
from logicc.grounding.models import Model
from logicc.tnorms.numerics import is_traced

# A layout is one of these, or (container type, keys, layouts) for a dict or tuple of inputs.
ROWS, VALUE = "rows", "value"


class Pieces(list[Any]):
    """The results of a call whose rows were split."""


def _assemble(layout: Any, leaves: Any) -> Any:
    if isinstance(layout, str):
        return next(leaves)
    container, keys, layouts = layout
    parts = [_assemble(part, leaves) for part in layouts]
    return dict(zip(keys, parts)) if container is dict else getattr(container, "_make", container)(parts)


def leaf_kinds(layout: Any) -> Iterator[str]:
    for part in layout[2]:
        yield from [part] if isinstance(part, str) else leaf_kinds(part)


def call_plain(model: Model, *leaves: Any) -> Any:
    return model.run(*leaves)


def call(model: Model, layout: Any, sizes: tuple[int, ...], *leaves: Any) -> Any:
    """Each tensor among `leaves` has one dimension for each of `sizes`, or 1 in its place."""
    n, rows = len(sizes), math.prod(sizes)

    def run(start: int, length: int) -> Any:
        shape = (length, *sizes[1:]) if n else ()
        flat = []
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                own = leaf.shape[n:]
                if n and length != sizes[0] and leaf.shape[0] != 1:
                    leaf = leaf.narrow(0, start, length)
                if leaf.shape[:n] != shape:
                    leaf = leaf.expand((*shape, *own)).contiguous()
                leaf = leaf if n == 1 else leaf.reshape((math.prod(shape), *own))
            flat.append(leaf)
        return model.run(*_assemble(layout, iter(flat)))

    if n > 1 and not is_traced():
        numbers = rows * sum(math.prod(leaf.shape[n:]) for leaf in leaves if isinstance(leaf, Tensor))
        if numbers > limits.model_inputs and model.may_split():
            step = max(1, sizes[0] * limits.model_inputs // (8 * numbers))
            starts = range(0, sizes[0], step)
            return Pieces(checkpoint(run, i, min(step, sizes[0] - i), use_reentrant=False) for i in starts)
    return run(0, sizes[0] if n else 1)


def _tensor(reader: Model, result: Any, site: Site) -> Tensor:
    picked = result if reader.output is None else reader.head(result)
    if isinstance(picked, Tensor):
        return picked
    found = f"{type(result).__name__}" + (f" with the keys {list(result)}" if hasattr(result, "keys") else "")
    if reader.output is None:
        raise site.error(f"The model returns a {found}, not a tensor. Pick one with Predicate(model, output=...).")
    raise site.error(f"output={reader.output!r} does not give a tensor from the model's {found}.")


def output(result: Any, reader: Model, selectors: int | None, classes: int | None, *rest: Any) -> Tensor:
    """The result with the call's dimensions in front, checked against the selectors that index it."""
    *sizes, site = rest
    if type(result) is Pieces:
        return torch.cat([
            output(piece, reader, selectors, classes, None, *sizes[1:], site) for piece in result
        ])  # fmt: skip
    if reader.own_activation and (selectors is None or reader.output is not None):
        result = layers.activate(reader.model, result)
    values = _tensor(reader, result, site)
    shape = values.shape
    if sizes and sizes[0] is None:
        sizes[0] = len(values) // math.prod(sizes[1:]) if shape else 0
    rows = math.prod(sizes)
    if not shape or shape[0] != rows:
        raise site.error(f"The model got {rows} rows, but returns shape {tuple(shape)}. Return one for each.")
    if selectors is not None:
        if len(shape) != selectors + 1 and (len(shape) != selectors + 2 or shape[-1] != 1):
            raise site.error(
                f"The model takes {reader.inputs} input(s), which leaves {selectors} argument(s) to index its "
                f"output of shape {tuple(shape)}. Give one for each axis after the first, or set inputs=."
            )
        values = widened(shaped(values, selectors + 1, classes, site))
        if values.dtype == torch.long:
            values = values.float()
    return values if len(sizes) == 1 else values.reshape((*sizes, *values.shape[1:]))
