"""A region as one operator in the graph of torch.compile, which runs it as an eager call would.

So a compiled loss keeps its kernels, its tiles and its error messages, and one graph serves every length.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from logicc.torch_internals import through_one_node, with_autograd


class Run(Protocol):
    def __call__(self, values: Sequence[Any]) -> Tensor: ...

    def with_gradients(self, values: Sequence[Any], trained: tuple[int, ...]) -> list[Tensor] | None:
        """A scalar result, and then its gradients at those places, if a single launch gives them all."""


_runs: list[Run] = []  # graphs name them by position, and may outlive their losses

# A letter for each value: a tensor with a gradient, one without, or a number, which travels as a tensor.
_TRAINED, _FIXED, _NUMBER = "g", "t", "n"


def registered(run: Run) -> int:
    _library()
    _runs.append(run)
    return len(_runs) - 1


def as_operator(run: int, shape: Sequence[int], device: torch.device, dtype: torch.dtype, *values: Any) -> Tensor:
    """What the registered function gives for `values`, which has that shape."""
    kinds, tensors = "", []
    for value in values:
        if isinstance(value, Tensor):
            kinds += _TRAINED if value.requires_grad and torch.is_grad_enabled() else _FIXED
        else:  # a number among an operator's arguments would be fixed in the graph
            wide = torch.float64 if isinstance(value, float) else torch.int64
            kinds, value = kinds + _NUMBER, torch.ones((), dtype=wide, device="cpu") * value
        tensors.append(value)
    return torch.ops.logicc.region(run, kinds, tensors, list(shape), dtype, device)


def for_its_shape(value: Any) -> Any:
    """So that no gradient of zeros is made for it."""
    return value.detach() if isinstance(value, Tensor) else value


def _trained(kinds: str, values: Sequence[Tensor]) -> list[Tensor]:
    return [value for kind, value in zip(kinds, values) if kind == _TRAINED]


@cache
def _places(kinds: str) -> tuple[int, ...]:
    return tuple([place for place, kind in enumerate(kinds) if kind == _TRAINED])


def _as_given(kinds: str, values: Sequence[Tensor]) -> Sequence[Any]:
    return [x.item() if kind == _NUMBER else x for kind, x in zip(kinds, values)] if _NUMBER in kinds else values


def _result(run: int, kinds: str, values: Sequence[Tensor]) -> Tensor:
    return _runs[run](_as_given(kinds, values))


@contextmanager
def inner_graph() -> Iterator[None]:
    """The hooks of a checkpoint around the loss must not take what is saved here."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        yield


def _differentiated(
    run: int, kinds: str, values: Sequence[Tensor], arriving: Tensor | None, again: bool = False
) -> list[Tensor]:
    """The result, and then the gradients. With `again`, those can be differentiated too."""
    with inner_graph():
        values = [
            x.view_as(x) if again else x.detach().requires_grad_(kind == _TRAINED) for kind, x in zip(kinds, values)
        ]
        result, trained = _result(run, kinds, values), _trained(kinds, values)
        if not result.requires_grad:
            return [result, *map(torch.zeros_like, trained)]
        if arriving is None and (found := through_one_node(result, trained)):
            return [result, *found]
        arriving = None if arriving is None else arriving.to(result.dtype)
        return [result, *torch.autograd.grad(result, trained, arriving, create_graph=again, materialize_grads=True)]


def is_as_promised(gradient: Tensor, tensor: Tensor) -> bool:
    """A graph relies on the layout that it was told."""
    strides = tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
    return gradient.stride() == strides and not gradient.storage_offset() and gradient.dtype == tensor.dtype


def _as_promised(gradients: Sequence[Tensor], like: Sequence[Tensor], taken: Sequence[Tensor] = ()) -> list[Tensor]:
    """It also relies on no result sharing its memory."""
    results, memories = [], {tensor.untyped_storage().data_ptr() for tensor in taken}
    for gradient, tensor in zip(gradients, like):
        memory = gradient.untyped_storage().data_ptr()
        if memory in memories or not is_as_promised(gradient, tensor):
            gradient = torch.empty_like(tensor).copy_(gradient)
        memories.add(memory)
        results.append(gradient)
    return results


def _value(
    run: int, kinds: str, values: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    with torch.no_grad():
        return _value_shape(run, kinds, values, shape, dtype, device).copy_(_result(run, kinds, values))


def _value_shape(
    run: int, kinds: str, values: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _both(run: int, kinds: str, values: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """A scalar comes with its gradients, which its kernel finds in the same pass."""
    if found := _runs[run].with_gradients(_as_given(kinds, values), _places(kinds)):
        return found if found[0].dtype is dtype else [found[0].to(dtype), *found[1:]]
    with with_autograd():
        result, *gradients = _differentiated(run, kinds, values, None)
    return [result.detach().to(dtype, copy=True), *_as_promised(gradients, _trained(kinds, values))]


def _both_shapes(
    run: int, kinds: str, values: Sequence[Tensor], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    return [torch.empty((), dtype=dtype, device=device), *map(torch.empty_like, _trained(kinds, values))]


def _backward(run: int, kinds: str, values: Sequence[Tensor], arriving: Tensor) -> list[Tensor]:
    with with_autograd():
        _, *gradients = _differentiated(run, kinds, values, arriving)
    return _as_promised(gradients, _trained(kinds, values), [arriving])


def _backward_shapes(run: int, kinds: str, values: Sequence[Tensor], arriving: Tensor) -> list[Tensor]:
    return [torch.empty_like(value) for value in _trained(kinds, values)]


class _Joined(torch.autograd.Function):
    """torch.compile runs this once, to record the operators inside. So those need no autograd of their own."""

    @staticmethod
    def forward(ctx: Any, run: int, kinds: str, form: tuple[Any, ...], *values: Tensor) -> Tensor:
        ctx.run, ctx.kinds, known = run, kinds, []
        if form[0] or _TRAINED not in kinds:
            result = torch.ops.logicc.value(run, kinds, values, *form)
        else:
            result, *known = torch.ops.logicc.both(run, kinds, values, *form[1:])
        ctx.save_for_backward(*values, *known)
        return result

    @staticmethod
    def backward(ctx: Any, arriving: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        values, known = saved[: len(ctx.kinds)], saved[len(ctx.kinds) :]
        if torch.is_grad_enabled():
            gradients = iter(_differentiated(ctx.run, ctx.kinds, values, arriving, again=True)[1:])
        elif known:
            gradients = iter([gradient * arriving for gradient in known])
        else:
            gradients = iter(torch.ops.logicc.backward(ctx.run, ctx.kinds, values, arriving))
        return None, None, None, *[next(gradients) if kind == _TRAINED else None for kind in ctx.kinds]


def _region(run: int, kinds: str, values: Sequence[Tensor], *form: Any) -> Tensor:
    return _Joined.apply(run, kinds, form, *values)


@cache
def _library() -> torch.library.Library:
    library, first = torch.library.Library("logicc", "DEF"), "int run, str kinds, Tensor[] values"
    library.define(f"region({first}, SymInt[] shape, ScalarType dtype, Device device) -> Tensor")
    library.impl("region", _region, "CompositeImplicitAutograd")
    tags = [torch.Tag.cudagraph_unsafe]  # they wait for their checks, and keep tensors between calls
    for name, rest, real, shapes in (
        ("value", "SymInt[] shape, ScalarType dtype, Device device) -> Tensor", _value, _value_shape),
        ("both", "ScalarType dtype, Device device) -> Tensor[]", _both, _both_shapes),
        ("backward", "Tensor arriving) -> Tensor[]", _backward, _backward_shapes),
    ):
        library.define(f"{name}({first}, {rest}", tags=tags)
        library.impl(name, real, "CompositeExplicitAutograd")
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"logicc::{name}", shapes, lib=library)
    return library
