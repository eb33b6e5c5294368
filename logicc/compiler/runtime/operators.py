"""A region as one operator in the graph of torch.compile, which runs it as an eager call would.

So a compiled loss keeps its kernels, its tiles and its error messages, and one graph serves every length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from logicc.torch_internals import with_autograd

Run = Callable[[Sequence[Any]], Tensor]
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
    return torch.ops.logicc.region(run, kinds, tensors, list(shape), torch.empty(0, dtype=dtype, device=device))[0]


def for_its_shape(value: Any) -> Any:
    """So that no gradient of zeros is made for it."""
    return value.detach() if isinstance(value, Tensor) else value


def _trained(kinds: str, values: Sequence[Tensor]) -> list[Tensor]:
    return [value for kind, value in zip(kinds, values) if kind == _TRAINED]


def _result(run: int, kinds: str, values: Sequence[Tensor]) -> Tensor:
    return _runs[run]([value.item() if kind == _NUMBER else value for kind, value in zip(kinds, values)])


def _differentiated(
    run: int, kinds: str, values: Sequence[Tensor], arriving: Tensor | None, again: bool = False
) -> list[Tensor]:
    """The result, and then the gradients. With `again`, those can be differentiated too."""
    # The hooks of a checkpoint around the loss must not take what this inner graph saves.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        values = [
            x.view_as(x) if again else x.detach().requires_grad_(kind == _TRAINED) for kind, x in zip(kinds, values)
        ]
        result, trained = _result(run, kinds, values), _trained(kinds, values)
        if not result.requires_grad:
            return [result, *map(torch.zeros_like, trained)]
        arriving = None if arriving is None else arriving.to(result.dtype)
        return [result, *torch.autograd.grad(result, trained, arriving, create_graph=again, materialize_grads=True)]


def _as_promised(gradients: Sequence[Tensor], like: Sequence[Tensor], taken: Sequence[Tensor] = ()) -> list[Tensor]:
    """A graph relies on the strides that it was told, and on no result sharing its memory."""
    results, memories = [], {tensor.untyped_storage().data_ptr() for tensor in taken}
    for gradient, tensor in zip(gradients, like):
        memory = gradient.untyped_storage().data_ptr()
        strides = tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        if memory in memories or gradient.storage_offset() or gradient.stride() != strides:
            gradient = torch.empty_like(tensor).copy_(gradient)
        memories.add(memory)
        results.append(gradient)
    return results


def _forward(run: int, kinds: str, values: Sequence[Tensor], shape: Sequence[int], like: Tensor) -> list[Tensor]:
    """A scalar comes with its gradients, which its kernel finds in the same pass."""
    if shape or _TRAINED not in kinds:
        with torch.no_grad():
            return [like.new_empty(shape).copy_(_result(run, kinds, values))]
    with with_autograd():
        result, *gradients = _differentiated(run, kinds, values, None)
    return [result.detach().to(like.dtype, copy=True), *_as_promised(gradients, _trained(kinds, values))]


def _forward_shapes(run: int, kinds: str, values: Sequence[Tensor], shape: Sequence[int], like: Tensor) -> list[Tensor]:
    return [like.new_empty(shape), *map(torch.empty_like, () if shape else _trained(kinds, values))]


def _backward(run: int, kinds: str, values: Sequence[Tensor], arriving: Tensor) -> list[Tensor]:
    with with_autograd():
        _, *gradients = _differentiated(run, kinds, values, arriving)
    return _as_promised(gradients, _trained(kinds, values), [arriving])


def _backward_shapes(run: int, kinds: str, values: Sequence[Tensor], arriving: Tensor) -> list[Tensor]:
    return [torch.empty_like(value) for value in _trained(kinds, values)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    ctx.run, ctx.kinds, values, *_ = inputs
    ctx.save_for_backward(*values, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, flows: Sequence[Tensor]) -> tuple[Any, ...]:
    saved, arriving = ctx.saved_tensors, flows[0]
    values, known = saved[: len(ctx.kinds)], saved[len(ctx.kinds) :]
    if torch.is_grad_enabled():
        gradients = iter(_differentiated(ctx.run, ctx.kinds, values, arriving, again=True)[1:])
    elif known:
        gradients = iter([gradient * arriving for gradient in known])
    else:
        gradients = iter(torch.ops.logicc.region_backward(ctx.run, ctx.kinds, values, arriving))
    # torch takes an empty shape for a list of tensors, which must get a list back.
    no_shape: Any = [] if isinstance(ctx.needs_input_grad[3], list) else None
    return None, None, [next(gradients) if kind == _TRAINED else None for kind in ctx.kinds], no_shape, None


@cache
def _library() -> torch.library.Library:
    library = torch.library.Library("logicc", "DEF")
    tags = [torch.Tag.cudagraph_unsafe]  # they wait for their checks, and keep tensors between calls
    library.define("region(int run, str kinds, Tensor[] values, SymInt[] shape, Tensor like) -> Tensor[]", tags=tags)
    library.define("region_backward(int run, str kinds, Tensor[] values, Tensor arriving) -> Tensor[]", tags=tags)
    for name, real, shapes in (("region", _forward, _forward_shapes), ("region_backward", _backward, _backward_shapes)):
        library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"logicc::{name}", shapes, lib=library)
    torch.library.register_autograd("logicc::region", _gradients, setup_context=_remember, lib=library)
    return library
