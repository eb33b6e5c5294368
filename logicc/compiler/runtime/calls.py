"""Runs a model on flat rows, and reads its result back as a table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logicc.budgets import limits
from logicc.compiler.runtime.execution import is_traced
from logicc.compiler.runtime.kernels import check_classes
from logicc.compiler.runtime.overwriting import Guarded, run_overwritten
from logicc.compiler.runtime.recomputation import recomputed
from logicc.compiler.runtime.site import Site
from logicc.compiler.runtime.truths import without_rounding
from logicc.compiler.runtime.watching import run_watched
from logicc.grounding import layers, pairwise
from logicc.grounding.few_rows import Padded, run_padded
from logicc.grounding.models import Model
from logicc.torch_internals import has_duals

# A layout is one of these, or (container type, keys, layouts) for a dict or tuple of inputs.
ROWS, VALUE = "rows", "value"
_PIECES_PER_BUDGET = 8
_IMAGE_AXES = 4


class Pieces(list[Any]):
    """The results of a call whose rows were split."""


def guarded_layout(guarded: Guarded, layout: Any) -> Any:
    """For a call whose leaves begin with masks."""
    return guarded, None, (*[ROWS] * (guarded.has_rows + guarded.has_steps), layout)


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
    leaf = leaf if leaf.shape[: len(sizes)] == sizes else leaf.expand(sizes + own)
    return leaf.contiguous() if len(sizes) == 1 else leaf.reshape((rows, *own))


def call(model: Model, layout: Any, sizes: tuple[int, ...], *leaves: Any) -> Any:
    """Each tensor among `leaves` has one dimension for each of `sizes`, or 1 in its place."""
    if len(sizes) > 1:
        rows, width = math.prod(sizes), 0
        for leaf in leaves:
            width += math.prod(leaf.shape[len(sizes) :]) if isinstance(leaf, Tensor) else 0
        budget = min(limits.model_inputs // max(width, 1), limits.memory)  # in rows
        if rows > budget and not (is_traced() or has_duals()) and model.may_split():
            step = max(1, sizes[0] * budget // (_PIECES_PER_BUDGET * rows))
            piece = partial(_piece, model, layout, sizes, leaves, step)
            return Pieces(recomputed(piece, range(0, sizes[0], step), (model, *leaves)))
    return _run(model, layout, sizes, leaves)


def _run(model: Model, layout: Any, sizes: tuple[int, ...], leaves: Any) -> Any:
    rows = math.prod(sizes)
    flat = [_flat(leaf, sizes, rows) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    if layout is None:
        return model.run(*flat)
    guarded = layout[0]
    if not isinstance(guarded, Guarded):
        return _run_assembled(model, layout, flat)
    inner, ruled_out = layout[2][-1], guarded.ruled_out()
    run = _run_on_two_rows if guarded.is_crossed and rows == 1 else _run_assembled
    if ruled_out.mixes_rows or ruled_out.reads_nan:
        return run_overwritten(guarded, model, lambda own: run_watched(run, model, inner, own, ruled_out), flat)
    return run_overwritten(guarded, model, partial(run, model, inner), flat)


def _run_assembled(model: Model, layout: Any, leaves: Any) -> Any:
    return model.run(*_assemble(layout, iter(leaves)))


def _run_on_two_rows(model: Model, layout: Any, leaves: Any) -> Any:
    return run_padded(model, model.run, _assemble(layout, iter(leaves)))


def _piece(model: Model, layout: Any, sizes: tuple[int, ...], leaves: Any, step: int, start: int) -> Any:
    length = min(step, sizes[0] - start)
    cut = [leaf[start : start + length] if isinstance(leaf, Tensor) and len(leaf) > 1 else leaf for leaf in leaves]
    return _run(model, layout, (length, *sizes[1:]), cut)


def _tensor(reader: Model, result: Any, site: Site) -> Tensor:
    picked = result if reader.output is None else reader.head(result)
    if isinstance(picked, Tensor):
        return picked
    found = f"{type(result).__name__}" + (f" with the keys {list(result)}" if hasattr(result, "keys") else "")
    if reader.output is None:
        raise site.error(f"The model returns a {found}, not a tensor. Pick one with Predicate(model, output=...).")
    raise site.error(f"output={reader.output!r} does not give a tensor from the model's {found}.")


def _values(result: Any, reader: Model, as_term: bool, site: Site) -> Tensor:
    """The tensor that the reader takes from what `Model.run` gave."""
    if type(result) is Padded:
        return result.real_rows(_values(result.result, reader, as_term, site))
    if type(result) is pairwise.Square:
        pick = partial(_values, reader=reader, as_term=as_term, site=site)
        values = pick(result.result)
        if as_term and not reader.is_row_by_row and pairwise.is_square(values):
            if pairwise.is_pairwise(reader, result, pick):
                raise site.error(f"The function {pairwise.REFUSAL}")
            if not torch.compiler.is_compiling():
                reader.is_row_by_row = True
        return values
    if (as_term or reader.output is not None) and reader.own_activation:
        result = layers.activate(reader.model, result)
    return _tensor(reader, result, site)


def _class_axis(reader: Model, shape: torch.Size, site: Site) -> int | None:
    """The axis that `dim` or a final softmax layer names, counted from 0."""
    rank, axis = len(shape), None
    if reader.dim is not None:
        if not -rank < reader.dim < rank:
            raise site.error(
                f"dim={reader.dim} is not an axis after the rows of the model's output, of shape {tuple(shape)}."
            )
        axis = reader.dim % rank
    if reader.output is None and reader.own_activation == "softmax":
        last = layers.last_layer(reader.model)
        own = layers.softmax_axis(last, rank)
        if axis is not None and axis != own:
            raise site.error(f"The predicate has dim={reader.dim}, but its model ends in {last}. Remove dim=.")
        return own
    if axis is None and rank >= _IMAGE_AXES and not reader.classes and _is_categorical(reader):
        raise site.error(
            f"The softmax has shape {tuple(shape)}, and any of its axes could hold the classes. "
            "Say which: Predicate(..., dim=1) for (B, C, H, W), or dim=-1 for the last."
        )
    return axis


def _is_categorical(reader: Model) -> bool:
    return reader.reading() in ("softmax", "exclusive")


def _for_selectors(values: Tensor, reader: Model, selectors: int, site: Site) -> Tensor:
    """One axis for each selector, with the class axis last."""
    shape = values.shape
    axis = _class_axis(reader, shape, site)
    if len(shape) == selectors + 2:  # one axis too many, which may go if it has size 1
        if shape[-1] == 1 and axis != len(shape) - 1:
            values = values.squeeze(-1)
        elif axis is not None and shape[axis] == 1 and not _is_categorical(reader):
            values, axis = values.squeeze(axis), None
    if values.dim() != selectors + 1:
        raise site.error(
            f"The model takes {reader.inputs} input(s), which leaves {selectors} argument(s) to index its "
            f"output of shape {tuple(shape)}. Give one for each axis after the first, or set inputs=."
        )
    return values if axis is None or axis == selectors else values.movedim(axis, -1)


def _is_as_wanted(result: Tensor, reader: Model, selectors: int, classes: int | None, sizes: tuple[int, ...]) -> bool:
    """Whether it is a float32 vector or matrix that `output` would give as it is."""
    shape = result.shape
    fits = len(shape) == selectors + 1 <= 2 and shape[:1] == sizes and classes in (None, shape[-1])
    return fits and result.dtype is torch.float32 and reader.output is None and reader.dim is None


def column(result: Any, reader: Model, selectors: int, classes: int | None, sizes: tuple[int], site: Site) -> Tensor:
    """`output` with no selectors, which may keep a last axis of size 1."""
    is_plain = type(result) is Tensor and result.dtype is torch.float32 and reader.output is None and reader.dim is None
    if is_plain and result.shape in ((sizes[0], 1), sizes):
        return result
    return output(result, reader, selectors, classes, sizes, site)


def output(result: Any, reader: Model, selectors: int | None, classes: int | None, sizes: Any, site: Site) -> Tensor:
    """The result with the call's dimensions in front, checked against the selectors that index it."""
    if type(result) is Tensor and selectors is not None and _is_as_wanted(result, reader, selectors, classes, sizes):
        return result  # common, and then time counts most
    if type(result) is Pieces:
        return torch.cat([output(piece, reader, selectors, classes, (-1, *sizes[1:]), site) for piece in result])
    if type(result) in (int, float, bool) and selectors is None and not sizes:  # a function of plain values
        return torch.tensor(result)
    values, rows = _values(result, reader, selectors is None, site), math.prod(sizes)
    if not values.shape or values.shape[0] != rows >= 0:
        raise site.error(f"The model got {rows} rows, but returns shape {tuple(values.shape)}. Return one for each.")
    if selectors is not None:
        values = _for_selectors(values, reader, selectors, site)
        if classes is not None:
            check_classes(values.shape, classes, site)
        if values.dtype != torch.float32 and values.dtype != torch.float64:
            if values.is_floating_point() and reader.reading() in ("probability", "exclusive"):
                values = without_rounding(values)  # while the type still says how coarse the rounding was
            values = values.float()
    return values if len(sizes) == 1 else values.reshape((*sizes, *values.shape[1:]))
