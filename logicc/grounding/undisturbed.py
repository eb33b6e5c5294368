"""Runs models for a look at their results, and leaves their statistics and the random state as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import torch
from torch import nn

Result = TypeVar("Result")


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Puts these modules, but not their children, in evaluation mode for a while."""
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _same_random_state() -> AbstractContextManager[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return torch.random.fork_rng(devices, device_type="cuda")


@contextmanager
def leaving_no_mark(owner: nn.Module) -> Iterator[None]:
    """Modules stay in their mode, but lose what they store meanwhile: in attributes, and in buffers while training."""
    states = [(module, dict(vars(module))) for module in owner.modules()]
    try:
        for module, state in states:
            vars(module).update({name: own.copy() for name, own in state.items() if type(own) in (list, dict)})
            if module.training:
                module._buffers.update({name: x.clone() for name, x in module._buffers.items() if x is not None})
        with _same_random_state():
            yield
    finally:
        for module, state in states:
            for name in vars(module).keys() - state.keys():
                del vars(module)[name]
            vars(module).update(state)


def undisturbed(owner: nn.Module, run: Callable[[], Result]) -> Result:
    """`run()` in evaluation mode. To save memory, it records gradients only if a function takes a derivative."""
    with evaluating(owner.modules()), _same_random_state():
        try:
            with torch.no_grad():
                return run()
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
        with torch.inference_mode(False), torch.enable_grad():
            return run()
