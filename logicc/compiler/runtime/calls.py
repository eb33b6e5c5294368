"""Runs a model on flat rows, and reads its result back as a table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logicc.budgets import limits
from logicc.compiler.runtime.kernels import check_classes
from logicc.compiler.runtime.recomputation import recomputed
from logicc.compiler.runtime.site import Site
from logicc.grounding import layers
from logicc.grounding.models import Model
from logicc.tnorms.execution import is_traced

# A layout is one of these, or (container type, keys, layouts) for a dict or tuple of inputs.
ROWS, VALUE = "rows", "value"
_PIECES_PER_BUDGET = 8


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


def _flat(leaf: Tensor, sizes: tuple[int, ...], rows: int) -> Tensor:
    own = leaf.shape[len(sizes) :]
    leaf = leaf.expand(sizes + own)
    return leaf.contiguous() if len(sizes) == 1 else leaf.reshape((rows, *own))


def call(run: Any, model: Model, layout: Any, sizes: tuple[int, ...], *leaves: Any) -> Any:
    """Each tensor among `leaves` has one dimension for each of `sizes`, or 1 in its place."""
    if len(sizes) > 1:
        rows, width = math.prod(sizes), 0
        for leaf in leaves:
            width += math.prod(leaf.shape[len(sizes) :]) if isinstance(leaf, Tensor) else 0
        if rows * width > limits.model_inputs and not is_traced() and model.may_split():
            step = max(1, sizes[0] * limits.model_inputs // (_PIECES_PER_BUDGET * rows * width))
            piece = partial(_piece, run, model, layout, sizes, leaves, step)
            return Pieces(recomputed(piece, range(0, sizes[0], step), (model, *leaves)))
    return _run(run, model, layout, sizes, leaves)


def _run(run: Any, model: Model, layout: Any, sizes: tuple[int, ...], leaves: Any) -> Any:
    rows = math.prod(sizes)
    flat = [_flat(leaf, sizes, rows) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return run(model, *(flat if layout is None else _assemble(layout, iter(flat))))


def _piece(run: Any, model: Model, layout: Any, sizes: tuple[int, ...], leaves: Any, step: int, start: int) -> Any:
    length = min(step, sizes[0] - start)
    cut = [leaf[start : start + length] if isinstance(leaf, Tensor) and len(leaf) > 1 else leaf for leaf in leaves]
    return _run(run, model, layout, (length, *sizes[1:]), cut)


def _tensor(reader: Model, result: Any, site: Site) -> Tensor:
    picked = result if reader.output is None else reader.head(result)
    if isinstance(picked, Tensor):
        return picked
    found = f"{type(result).__name__}" + (f" with the keys {list(result)}" if hasattr(result, "keys") else "")
    if reader.output is None:
        raise site.error(f"The model returns a {found}, not a tensor. Pick one with Predicate(model, output=...).")
    raise site.error(f"output={reader.output!r} does not give a tensor from the model's {found}.")


def output(result: Any, reader: Model, selectors: int | None, classes: int | None, sizes: Any, site: Site) -> Tensor:
    """The result with the call's dimensions in front, checked against the selectors that index it."""
    if type(result) is Tensor and selectors == 0 and len(sizes) == 1 and result.dtype is torch.float32:
        if reader.output is None and result.shape in (sizes, (sizes[0], 1)):  # common, and then time counts most
            return result if result.dim() == 1 else result.squeeze(1)
    elif type(result) is Pieces:
        return torch.cat([output(piece, reader, selectors, classes, (-1, *sizes[1:]), site) for piece in result])
    if reader.own_activation and (selectors is None or reader.output is not None):
        result = layers.activate(reader.model, result)
    values = result if reader.output is None and isinstance(result, Tensor) else _tensor(reader, result, site)
    shape, rows = values.shape, math.prod(sizes)
    if not shape or shape[0] != rows >= 0:
        raise site.error(f"The model got {rows} rows, but returns shape {tuple(shape)}. Return one for each.")
    own = shape[1:]
    if selectors is not None:
        if len(own) != selectors:
            if len(own) != selectors + 1 or own[-1] != 1:
                raise site.error(
                    f"The model takes {reader.inputs} input(s), which leaves {selectors} argument(s) to index its "
                    f"output of shape {tuple(shape)}. Give one for each axis after the first, or set inputs=."
                )
            own = own[:-1]
        if classes is not None:
            check_classes(shape[:1] + own, classes, site)
        if values.dtype != torch.float32 and values.dtype != torch.float64:
            values = values.float()
    return values if len(sizes) + len(own) == len(shape) and len(sizes) == 1 else values.reshape((*sizes, *own))
