"""Joins a kernel's result to autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from logicc.compiler.render.llvm.kernel import Launch, Outcome
from logicc.compiler.runtime.execution import Layout, is_ordinary, layout_of
from logicc.compiler.runtime.layouts import Test, never
from logicc.torch_internals import AutogradContext, direct_apply, is_eager

InTorch = Callable[[Sequence[Any]], Tensor]


def layouts_of(tensors: Sequence[Tensor]) -> list[Layout]:
    return list(map(layout_of, tensors))


class Launches:
    """Both passes of a region, for tensors of certain layouts. `trained` has places among those."""

    def __init__(
        self,
        forward: Launch,
        device: torch.device,
        trained: tuple[int, ...] = (),
        backward: Callable[[], Launch | None] = lambda: None,
        layouts: Sequence[Layout] = (),
        others: Sequence[Any] = (),
    ) -> None:
        self.forward, self.backward = forward, backward
        self.device, self.trained, self.layouts = device, trained, layouts
        self.others = others  # the inputs that only give sizes, without their memory, which a graph would hold
        self.fit: Test = never  # whether they serve a call's values. A runner sets it once those layouts recur
        # From the gradients and a last None, to what autograd wants: an entry for each input of the function.
        self.for_inputs = itemgetter(-1, *[trained.index(i) if i in trained else -1 for i in range(len(layouts))])


class _Gradient(torch.autograd.Function):
    """A scalar's gradient is known after the forward pass, and is only handed over."""

    @staticmethod
    def forward(context: AutogradContext, call: tuple[Launches, Outcome, InTorch], *tensors: Tensor) -> Tensor:
        launches, outcome, in_torch = call
        context.call = launches, in_torch, [(outcome.gradients, outcome.factor)] if outcome.gradients else []
        context.save_for_backward(*tensors)
        return outcome.result

    @staticmethod
    def backward(context: AutogradContext, arriving: Tensor) -> tuple[Tensor | None, ...]:
        launches, in_torch, unused = context.call
        gradients: Sequence[Tensor | None] | None = None
        if not torch.is_grad_enabled() and is_eager() and is_ordinary(arriving, launches.device):
            if unused:  # so the result is a scalar
                # Autograd may keep these tensors as they are, so a second backward pass computes its own.
                found, factor = unused.pop()
                launches.forward.scale(found, factor, arriving)
                return launches.for_inputs((*found, None))
            gradients = _by_kernel(context.saved_tensors, launches, arriving)
        if gradients is None:
            gradients = through_torch(in_torch, context.saved_tensors, launches.others, launches.trained, arriving)
        return launches.for_inputs((*gradients, None))


joined = direct_apply(_Gradient)


def launches_in(node: Any) -> Launches | None:
    """Those that gave the result of a node of an `autograd.Function`, if any did."""
    return node.call[0] if type(node).apply is _Gradient.backward else None


def _by_kernel(tensors: Sequence[Tensor], launches: Launches, arriving: Tensor) -> list[Tensor] | None:
    if layouts_of(tensors) != launches.layouts:
        return None  # a hook on saved tensors has packed them, and a launch would read past their ends
    if arriving.dim():
        launch = launches.backward()
        outcome = launch and launch.run(tensors, arriving)
    elif outcome := launches.forward.run(tensors):
        launches.forward.scale(outcome.gradients, outcome.factor, arriving)
    return outcome.gradients if outcome else None


def through_torch(
    in_torch: InTorch, tensors: Sequence[Tensor], others: Sequence[Any], trained: Sequence[int], arriving: Tensor
) -> Sequence[Tensor | None]:
    """A gradient that can be differentiated again."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that each gets only the gradient that reaches it directly.
        tensors = [tensor.view_as(tensor) for tensor in tensors]
        result = in_torch([*tensors, *others])
        if not result.requires_grad:
            return [None] * len(trained)
        inputs = [tensors[place] for place in trained]
        return torch.autograd.grad(result, inputs, arriving, create_graph=again, allow_unused=True)
