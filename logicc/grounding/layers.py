"""Looks into a plain `nn.Sequential` or `nn.Linear`, to take its logits before they saturate."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor, nn

from logicc.errors import LogicError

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
    if isinstance(model, Scored):
        return model.score(value)
    if model._forward_hooks or model._forward_pre_hooks or model._backward_hooks:
        return _scores_under_hooks(model, value)
    if type(model) is nn.Sequential:
        *layers, last = model._modules.values()
        for layer in layers:
            value = layer(value)
        return scores(last, value)
    if type(model) is not nn.Sigmoid and model.dim not in (-1, value.dim() - 1, None if value.dim() < 3 else -1):
        raise LogicError(
            f"The model ends in {model}, but its classes must be the last of its {value.dim()} axes. "
            "Use dim=-1, or wrap the model in a lambda to take its output as plain truth values."
        )
    return value


def _scores_under_hooks(model: nn.Module, value: Tensor) -> Tensor:
    """Run a stand-in that shares the hooks, so that they see an ordinary call."""
    bare = copy.copy(model)
    bare._forward_hooks = bare._forward_pre_hooks = bare._backward_hooks = {}
    results: list[Tensor] = []

    def forward(hooked_input: Tensor) -> Tensor:
        results.append(scores(bare, hooked_input))
        results.append(activate(model, results[0]))
        return results[1]

    stand_in = copy.copy(model)
    stand_in.forward = forward
    if stand_in(value) is not results[1] and model._forward_hooks:
        raise LogicError("A hook replaces the model's output. Wrap the model in a lambda to use that output.")
    return results[0]
