"""Tells whether a call's values lie in memory as those of an earlier call did."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from logicc.compiler.runtime.execution import ORDINARY
from logicc.compiler.runtime.source import Source, as_tuple
from logicc.torch_internals import is_eager, layout_guard, settings_guard

Test = Callable[[Sequence[Any]], bool]


def add_layouts(key: list[Any], values: Iterable[Any]) -> bool:
    """Adds all that `is_ordinary` and a launch depend on, and other values whole. False if no kernel takes a tensor."""
    try:
        for x in values:
            if type(x) in ORDINARY:
                key += x.shape, x.stride(), x.dtype, x.requires_grad, x.device, x.is_neg(), not x.data_ptr()
            elif isinstance(x, Tensor):
                return False
            else:
                key += type(x), x
    except RuntimeError:  # it has no strides or no memory of its own
        return False
    return True


def first_places(values: Sequence[object]) -> list[int]:
    """For each value, where that very object first stands."""
    places: dict[int, int] = {}
    return [places.setdefault(id(value), place) for place, value in enumerate(values)]


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Gives the values at these places. An `itemgetter` of one place would give no sequence."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def never(values: Sequence[object]) -> bool:
    return False


def lying_as(values: Sequence[Any]) -> Test:
    """A test of as many other values, which is far quicker than comparing their `add_layouts`. It holds no tensor.

    It passes only in eager torch, under today's settings, and where the same values are one object. It may fail
    where the layouts are equal, so it only serves to try the latest call's before looking one up.
    """
    source, tensors, tests = Source("values"), dict[str, Tensor](), list[str]()
    names = [source.variable() for _ in values]
    for name, value, first in zip(names, values, first_places(values)):
        if not isinstance(value, Tensor):
            tests.append(f"type({name}) is {source.name(type(value))} and {name} == {source.name(value)}")
        elif name != names[first]:
            tests.append(f"{name} is {names[first]}")
        else:  # the guard would end the process on a tensor that has no strides
            tensors[name] = value
            tests.append(f"{source.name(Tensor.data_ptr)}({name}) and not {name}.is_nested")
    lie_alike = layout_guard([*tensors.values()])
    tests += f"{source.name(lie_alike)}({', '.join(tensors)})", f"{source.name(settings_guard())}()"
    source.line(f"{as_tuple(names)} = values")
    with source.under("try"):
        source.line(f"return {source.name(is_eager)}() and {' and '.join(tests)}")
    with source.under("except (RuntimeError, TypeError)"):  # it has no memory of its own, or is no tensor
        source.line("return False")
    return source.function()
