"""The module that owns a formula's models and tensors, under the names that the user gave them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from logicc.grounding.models import Model
from logicc.logic.symbols import Individuals
from logicc.logic.tree import Held


class _Kept(NamedTuple):
    key: str


def state_key(name: str) -> str:
    """A name as a part of a `state_dict` key, which cannot hold a dot."""
    return name.replace("%", "%25").replace(".", "%2E")


class Storage(nn.Module):
    """Parameters are saved. Other tensors follow `.to()`, but are data, and are not saved."""

    def __init__(self, models: Mapping[str, Model], data: Mapping[str, Any]) -> None:
        super().__init__()
        self.names = tuple(models)
        # Set directly, since a predicate may have the name of a method of nn.Module.
        self._modules.update({state_key(name): model for name, model in models.items()})
        keys: dict[int, str] = {}
        self.templates = {name: self._keep(state_key(name), value, keys) for name, value in data.items()}

    def models(self) -> dict[str, Any]:
        return dict(zip(self.names, self._modules.values()))

    def data(self) -> dict[str, Any]:
        return {name: self._current(template) for name, template in self.templates.items()}

    def _keep(self, key: str, value: Any, keys: dict[int, str]) -> Any:
        if not isinstance(value, Tensor):
            return _mapped(value, lambda label, part: self._keep(f"{key}_{state_key(str(label))}", part, keys))
        if id(value) not in keys:
            keys[id(value)] = key = f"{key}_values" if key in self._modules or hasattr(self, key) else key
            if isinstance(value, nn.Parameter):
                self.register_parameter(key, value)
            else:
                self.register_buffer(key, value, persistent=False)
        return _Kept(keys[id(value)])

    def _current(self, template: Any) -> Any:
        if isinstance(template, _Kept):
            return self._buffers[template.key] if template.key in self._buffers else self._parameters[template.key]
        return _mapped(template, lambda _, part: self._current(part))


def _mapped(value: Any, function: Any) -> Any:
    if isinstance(value, Held):
        return Held(function("value", value.meaning))
    if isinstance(value, Individuals):
        same = copy.copy(value)
        same.data = function("rows", value.data)
        return same
    if isinstance(value, Mapping):
        return {key: function(key, part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))([function(i, part) for i, part in enumerate(value)])
    return value
