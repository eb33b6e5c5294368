"""Looks into an `nn.Sequential` or `nn.Linear`, wrapped or not, to take its logits before they saturate."""

from __future__ import annotations

from threading import RLock, get_ident
from typing import Any

import torch
from torch import Tensor, nn

from logicc import torch_internals as internals
from logicc.errors import LogicError

_PRECISE_WITHIN = 0.49  # of ½, a probability still gives its logit to five digits
ACTIVATIONS: dict[type, str] = {
    nn.Sigmoid: "sigmoid",
    nn.Softmax: "softmax",
    nn.LogSoftmax: "softmax",
    nn.Softmax2d: "softmax",
}
# A module is of the kind whose `forward` it has, since FSDP and parametrizations put it in a subclass of their own.
_KINDS: dict[object, type] = {kind.forward: kind for kind in (nn.Sequential, nn.Linear, *ACTIVATIONS)}  # type: ignore[attr-defined]
_NOTHING, _swapping = nn.Identity(), RLock()


class Scored(nn.Module):
    """A module that also gives its truth values on a scale that does not saturate."""

    activation: str  # "sigmoid" if `score` gives logits, "exp" if it gives logarithms

    def score(self, points: Tensor) -> Tensor:
        raise NotImplementedError

    def activate(self, score: Tensor) -> Tensor:
        return score.sigmoid() if self.activation == "sigmoid" else score.exp()

    def forward(self, points: Tensor) -> Tensor:
        """The truth of each point, from 0 to 1."""
        return self.activate(self.score(points))


def kind_of(module: Any) -> type | None:
    return _KINDS.get(getattr(type(module), "forward", None))


def unwrapped(model: Any) -> Any:
    """The module inside any wrappers such as DistributedDataParallel and `torch.compile`."""
    while (inner := _wrapped(model)) is not None:
        model = inner
    return model


def _wrapped(model: Any) -> nn.Module | None:
    key = internals.WRAPPERS.get(type(model).__name__)
    return model._modules.get(key) if key and isinstance(model, nn.Module) else None


def _way_in(model: Any) -> list[Any]:
    """From a model through its wrappers and `nn.Sequential`s to its last layer."""
    way = [model]
    while True:
        if kind_of(model) is nn.Sequential and model._modules:
            *_, model = model._modules.values()
        elif (model := _wrapped(model)) is None:
            return way
        way.append(model)


def last_layer(model: Any) -> Any:
    return _way_in(model)[-1]


def linear_width(model: Any) -> int | None:
    """The number of outputs, if the model ends in a `Linear`."""
    width = ending(model)
    return width if isinstance(width, int) else None


def own_activation(model: Any) -> str | None:
    """The activation that the model is known to end in."""
    activation = ending(model)
    return activation if isinstance(activation, str) else None


def ending(model: Any) -> str | int | None:
    """All that the last layer says about the output: its activation, or the width of a `Linear`."""
    last = model
    while type(last) is nn.Sequential and last._modules:  # every call asks, and most models are this plain
        *_, last = last._modules.values()
    if type(last) is nn.Linear:
        return last.out_features
    if kind_of(last) is None and type(last).__name__ not in internals.WRAPPERS and not isinstance(last, Scored):
        return None
    last = last_layer(last)
    kind = kind_of(last)
    if kind is None:
        return last.activation if isinstance(last, Scored) and last is unwrapped(model) else None
    return last.out_features if kind is nn.Linear else ACTIVATIONS.get(kind)


def softmax_axis(layer: Any, rank: int) -> int:
    """The axis, counted from 0, along which a softmax layer works on a tensor with `rank` axes."""
    dim = -3 if kind_of(layer) is nn.Softmax2d else layer.dim
    if dim is None:  # torch's own choice
        dim = 0 if rank in (0, 1, 3) else 1
    if not -rank < dim < rank or dim == 0:
        raise LogicError(
            f"The model ends in {layer}, which does not work within each row of its output with {rank} axes. "
            "Set that layer's dim to the class axis."
        )
    return dim % rank


def activate(model: Any, scores: Tensor) -> Tensor:
    last = last_layer(model)
    return last.activate(scores) if isinstance(last, Scored) else last.forward(scores)


def scores(model: Any, value: Tensor) -> Tensor:
    """The output of a model that has `own_activation`, before that activation."""
    inner = _wrapped(model)
    if inner is not None and type(model).__name__ == internals.COMPILED and torch.compiler.is_compiling():
        return scores(inner, value)
    if inner is not None or internals.is_hooked(model):
        return _scores_of_a_whole_call(model, value)
    if kind_of(model) is nn.Sequential:
        *layers, last = model._modules.values()
        for layer in layers:
            value = layer(value)
        return scores(last, value)
    return _own_scores(model, value)


def _own_scores(layer: Any, value: Tensor) -> Tensor:
    if isinstance(layer, Scored):
        return layer.score(value)
    if kind_of(layer) is not nn.Sigmoid:
        softmax_axis(layer, value.dim())  # refuses a softmax across the rows
    return value


def _scores_of_a_whole_call(model: nn.Module, value: Tensor) -> Tensor:
    """Hooks see an ordinary call, and the scores follow from its output, except where that has too few digits."""
    way, seen = _way_in(model), dict[int, Tensor]()
    last = way[-1]
    if torch.compiler.is_compiling():
        result = model(value)
    elif not any(hides_operations(part) for part in way):
        with last.register_forward_hook(lambda _, inputs, output: seen.update({get_ident(): inputs[0]})):
            result = model(value)
    elif any(internals.has_output_hooks(part) or type(part).__name__ == internals.CHECKPOINTED for part in way):
        result = model(value)
    else:
        return _own_scores(last, _without_last_layer(way, value))
    if kind_of(last) is nn.LogSoftmax:
        return result
    tiny, activation = torch.finfo(result.dtype).tiny, own_activation(model)
    inverted = result.clamp(min=tiny).log()
    if activation == "sigmoid":
        inverted = inverted - (1 - result).clamp(min=tiny).log()
    own = _own_scores(last, seen[get_ident()]) if not torch.compiler.is_compiling() and get_ident() in seen else None
    if own is None or own.shape != result.shape:
        return inverted
    is_extreme = (result == activate(model, own)) & ((result - 0.5).abs() > _PRECISE_WITHIN)
    return torch.where(
        is_extreme, own.log_softmax(softmax_axis(last, own.dim())) if activation == "softmax" else own, inverted
    )


def hides_operations(module: nn.Module) -> bool:
    """A compiled graph ignores a hook that comes and goes, and replicas run in threads of their own."""
    return type(module).__name__ in (internals.COMPILED, internals.REPLICATED) or internals.is_compiled_in_place(module)


def _without_last_layer(way: list[Any], value: Tensor) -> Tensor:
    """A call of the whole model, during which its last layer does nothing."""
    holder = next((part for part in way[::-1] if kind_of(part) is nn.Sequential), None)
    if holder is None:
        return value
    with _swapping:
        *_, (key, last) = holder._modules.items()
        holder._modules[key] = _NOTHING
        try:
            return way[0](value)
        finally:
            holder._modules[key] = last
