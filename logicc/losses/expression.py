"""`CompiledExpression`: the truth of each row."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from logicc.compiler import results
from logicc.losses.exact_queries import ExactQueries
from logicc.losses.reports import Reporting


class CompiledExpression(ExactQueries, Reporting):
    """Call it with the bindings to get a truth for each row, or a scalar if there is no batch."""

    _explained = (results.truths,)

    def forward(self, /, *positional: Any, return_boolean: bool = False, **bindings: Any) -> Tensor:
        """`return_boolean=True` evaluates classically: above ½, or the arg max of a softmax."""
        return self._run((results.booleans if return_boolean else results.truths,), positional, bindings)
