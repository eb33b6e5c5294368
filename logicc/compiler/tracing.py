"""Lets plans and circuits be built while torch.compile, torch.func or fake tensors are at work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

_Function = TypeVar("_Function", bound=Callable[..., None])


def ahead_of_tracing(function: _Function) -> _Function:
    """Have torch.compile run a function instead of tracing it.

    This is `torch.compiler.assume_constant_result`, without the second that importing the compiler takes.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextmanager
def untraced() -> Iterator[None]:
    """Tensors made here are ordinary ones, fit to be kept between calls."""
    with _disable_current_modes(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
        yield
