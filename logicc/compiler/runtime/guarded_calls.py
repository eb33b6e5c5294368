"""Runs a model of which a guard reads only some cases. The gradient of the others is 0, but 0 times NaN is not."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logicc.compiler.runtime.checks import Checks
from logicc.grounding.models import Model
from logicc.tnorms.execution import can_peek

_HUGE = 1e4  # in place of infinity: it still masks a logit, and its cube does not overflow

# The operations whose slope is infinite at some finite point.
_STEEP = frozenset(
    f"{name}Backward{variant}"
    for name in ("Sqrt", "Rsqrt", "Pow", "Log", "Log2", "Log10", "Log1P", "Logit", "Xlogy", "Div", "Reciprocal")
    + ("Acos", "Asin", "Acosh", "Atanh", "Atan2", "Hypot")
    for variant in range(3)
)


class Guarding(NamedTuple):
    by_data: bool = False  # some guard depends on tensors, so it may mark padding
    as_term: bool = False  # infinity is a fault, which among logits it is not


def run_guarded(guarding: Guarding, checks: Checks, model: Model, *inputs: Any) -> Any:
    """One forward pass, unless the model makes NaN from finite inputs, or the inputs cannot be looked at."""
    if not torch.is_grad_enabled():
        return model.run(*inputs)
    given = list(_floats(inputs))
    is_padded = checks.immediate and guarding.by_data and not all(math.isfinite(x.data.sum().item()) for x in given)
    cleans = checks.cleans or is_padded
    result = _run_cleaned(model, inputs) if cleans else model.run(*inputs)
    trained = [part for part in _floats(result) if part.requires_grad]
    if not cleans and (checks.immediate or guarding.by_data and given):
        totals = [part.data.sum(dtype=torch.float32) for part in trained]
        if not checks.immediate:
            checks.suspect += [~total.isfinite() if guarding.as_term else total.isnan() for total in totals]
        elif any(not math.isfinite(n) if guarding.as_term else math.isnan(n) for n in map(Tensor.item, totals)):
            result = _run_cleaned(model, inputs)
            trained = list(_floats(result))
    _keep_zeros(trained, given)
    return result


def _floats(value: Any, deeper: bool = True) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield value
    elif isinstance(value, tuple | list | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _floats(part, deeper)
    elif deeper:
        yield from _floats(getattr(value, "__dict__", None), False)


def _run_cleaned(model: Model, inputs: tuple[Any, ...]) -> Any:
    """The same result, but the backward pass sees harmless numbers where the forward pass had NaN or infinity."""

    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)  # a checkpoint's, which must still drop them
    pack, unpack = outer or (Tensor.detach, Tensor.detach)

    def cleaned(packed: Any) -> Tensor:
        saved = unpack(packed)
        return saved.nan_to_num(0.5, _HUGE, -_HUGE) if saved.is_floating_point() and not saved.is_sparse else saved

    with torch.autograd.graph.saved_tensors_hooks(pack, cleaned):
        return model.run(*inputs)


def _keep_zeros(results: list[Tensor], inputs: list[Tensor]) -> None:
    """Let a gradient of 0 stay 0 through the model's steep operations, as through a distance from x to itself."""
    seen: set[Any] = {None, *[part.grad_fn for part in inputs]}
    nodes: list[Any] = [part.grad_fn for part in results]
    for node in nodes:
        if node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if node.name() in _STEEP:
                node.register_hook(_zero_where_unused)


def _zero_where_unused(leaving: tuple[Any, ...], arriving: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([
        flow
        if flow is None or can_peek(flow) and math.isfinite(flow.detach().abs().sum().item())
        else torch.where(arriving[0].abs().sum_to_size(flow.shape) == 0, 0, flow)
        for flow in leaving
    ])  # fmt: skip
