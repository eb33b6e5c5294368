"""Looks into a plain `nn.Sequential` or `nn.Linear`, to take its logits before they saturate."""

from __future__ import annotations

from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from logicc.errors import LogicError

_PRECISE_WITHIN = 0.49  # of ½, a probability still gives its logit to five digits
ACTIVATIONS: dict[type, str] = {nn.Sigmoid: "sigmoid", nn.Softmax: "softmax", nn.LogSoftmax: "softmax"}


class Scored(nn.Module):
    """A module that also gives its truth values on a scale that does not saturate."""

    activation: str  # "sigmoid" if `score` gives logits, "exp" if it gives logarithms

    def score(self, points: Tensor) -> Tensor:
        raise NotImplementedError

    def activate(self, score: Tensor) -> Tensor:
        return score.sigmoid() if self.activation == "sigmoid" else score.exp()

    def forward(self, points: Tensor) -> Tensor:
        return self.activate(self.score(points))


def last_layer(model: Any) -> Any:
    while type(model) is nn.Sequential and len(model):
        model = model[-1]
    return model


def own_activation(model: Any) -> str | None:
    """The activation that the model is known to end in."""
    if isinstance(model, Scored):
        return model.activation
    return ACTIVATIONS.get(type(last_layer(model)))


def activate(model: Any, scores: Tensor) -> Tensor:
    return model.activate(scores) if isinstance(model, Scored) else last_layer(model).forward(scores)


def scores(model: Any, value: Tensor) -> Tensor:
    """The output of a model that has `own_activation`, before that activation."""
    hooks = model._forward_hooks or model._forward_pre_hooks or model._backward_hooks or model._backward_pre_hooks
    if hooks or "forward" in vars(model):
        return _scores_of_a_whole_call(model, value)
    if type(model) is nn.Sequential:
        *layers, last = model._modules.values()
        for layer in layers:
            value = layer(value)
        return scores(last, value)
    return _own_scores(model, value)


def _own_scores(layer: Any, value: Tensor) -> Tensor:
    if isinstance(layer, Scored):
        return layer.score(value)
    if type(layer) is not nn.Sigmoid and layer.dim not in (-1, value.dim() - 1, None if value.dim() < 3 else -1):
        raise LogicError(
            f"The model ends in {layer}, but its classes must be the last of its {value.dim()} axes. "
            "Use dim=-1, or wrap the model in a lambda to take its output as plain truth values."
        )
    return value


def _scores_of_a_whole_call(model: nn.Module, value: Tensor) -> Tensor:
    """Hooks see an ordinary call, and the scores follow from its output, except where that has too few digits."""
    last, seen = last_layer(model), dict[int, Tensor]()
    if torch.compiler.is_compiling():
        result = model(value)
    else:
        with last.register_forward_hook(lambda _, inputs, output: seen.update({get_ident(): inputs[0]})):
            result = model(value)
    if not isinstance(last, Scored):
        _own_scores(last, result)  # checks the axis
    if type(last) is nn.LogSoftmax:
        return result
    tiny, activation = torch.finfo(result.dtype).tiny, own_activation(model)
    inverted = result.clamp(min=tiny).log()
    if activation == "sigmoid":
        inverted = inverted - (1 - result).clamp(min=tiny).log()
    own = _own_scores(last, seen[get_ident()]) if not torch.compiler.is_compiling() and get_ident() in seen else None
    if own is None or own.shape != result.shape:
        return inverted
    is_extreme = (result == activate(model, own)) & ((result - 0.5).abs() > _PRECISE_WITHIN)
    return torch.where(is_extreme, own.log_softmax(-1) if activation == "softmax" else own, inverted)
