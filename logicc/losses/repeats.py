"""Lets a call of many losses skip describing each one's bindings, when it is like an earlier call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import chain
from typing import NamedTuple

import torch

from logicc.compiler.runtime.execution import ORDINARY
from logicc.compiler.runtime.signature import Inputs, Key
from logicc.losses.logic_loss import LogicLoss

_KEPT_CALLS = 64


class _HashedOnce(tuple[object, ...]):
    def __init__(self, parts: Key) -> None:
        self.hash = hash(parts)

    def __hash__(self) -> int:
        return self.hash


class _Repeat(NamedTuple):
    key: Key
    places: list[int]  # of the plan's inputs, among the call's tensors and the members' models


class Repeats:
    """Holds no tensor and no model."""

    def __init__(self) -> None:
        self.known: dict[Hashable, _Repeat] = {}

    def key(
        self,
        inputs: Inputs,
        members: Iterable[LogicLoss],
        bindings: Mapping[str, object],
        options: tuple[object, ...],
        described: Callable[[], Key],
    ) -> Key:
        """The same as `described()`, which fills `inputs` and depends on nothing but the other arguments."""
        if type(bindings) is not dict or set(map(type, bindings.values())) != {dict}:
            return described()
        tensors = list(chain.from_iterable(map(dict.values, bindings.values())))
        if not set(map(type, tensors)).issubset(ORDINARY):
            return described()
        models = [model for loss in members for model in loss._modules["symbols"]._modules.values()]  # type: ignore[union-attr]
        ids = list(map(id, tensors))
        distinct, probe = dict(zip(ids, tensors)), Inputs()
        if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in distinct.values()):
            return described()
        stamp = (
            options, *bindings, *map(tuple, bindings.values()), *map(ids.index, ids),
            *map(probe.tensor, distinct.values()), *[tensor.device for tensor in distinct.values()],
            *[m.weights.tensor is None and (callable(m.post_processing) or m.post_processing) for m in members],
            *[model.ending() for model in dict.fromkeys(models)],  # type: ignore[union-attr,operator]
        )  # fmt: skip
        given, first = (*tensors, *models), len(inputs.values)
        if repeat := self.known.get(stamp):
            inputs.values += map(given.__getitem__, repeat.places)
            inputs.device, inputs.dtype = repeat.key[0][:2]
            return repeat.key
        key, places = _HashedOnce(described()), {id(value): place for place, value in enumerate(given)}
        # Anything else, such as a stored table or a weight that was set, may differ in the next call.
        if all(id(value) in places for value in inputs.values[first:]) and not any(map(_stores_data, members)):
            self.known = {} if len(self.known) >= _KEPT_CALLS else self.known
            self.known[stamp] = _Repeat(key, [places[id(value)] for value in inputs.values[first:]])
        return key


def _stores_data(loss: LogicLoss) -> bool:
    return bool(loss.symbols.templates or loss._definition.sharded)
