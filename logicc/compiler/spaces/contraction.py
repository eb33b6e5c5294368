"""A p-mean of a product is a sum of products, which matrix products compute without listing the cases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from logicc.budgets import limits
from logicc.compiler.graph import tensors as t
from logicc.compiler.graph.nodes import Node, axes_of, walk
from logicc.compiler.graph.normal_forms import Gate, Quant
from logicc.compiler.runtime.site import Site
from logicc.errors import LimitError
from logicc.tnorms.execution import can_peek, least
from logicc.tnorms.numerics import TINY, capped, root
from logicc.tnorms.operators import MULTIPLY, POWER_MEAN, PRODUCT, SUM

# A sum of p-th powers underflows only where the p-mean is under 1e-7, if p is at most:
_FLOAT32_POWER, _FLOAT64_POWER = 4, 40


def factors_of(node: Quant, negate: Callable[[Node], Node]) -> tuple[Node, ...] | None:
    """The factors of a quantifier that can be contracted with no tensor of higher rank than theirs."""
    if node.operator.truth is None and node.operator.dual:
        node = negate(node)  # type: ignore[assignment]
    body = node.body
    if node.operator.truth is not POWER_MEAN or node.guards or not isinstance(body, Gate):
        return None
    if body.operator is not PRODUCT or any(factor.axes == body.axes for factor in body.operands):
        return None
    widest = max(len(node.axes), *[len(factor.axes) for factor in body.operands])
    sums = filter(_is_step, walk([eliminate(body.operands, node.over)], _is_step))
    return body.operands if all(len(n.axes) <= widest for n in sums) else None


def _is_step(node: Node) -> bool:
    return isinstance(node, t.Dot | t.Reduce | t.Fold)


def eliminate(factors: Sequence[Node], over: Sequence[Any]) -> Node:
    """Sum out one axis at a time, always the one that leaves the fewest axes behind."""
    remaining, axes = list(factors), [axis for axis in over if axis in axes_of(factors)]
    while axes:
        axis = min(axes, key=lambda a: len(axes_of(f for f in remaining if a in f.axes)))
        users = sorted((f for f in remaining if axis in f.axes), key=lambda f: -len(f.axes))
        remaining = [f for f in remaining if axis not in f.axes]
        summed = tuple([a for a in axes if a in axes_of(users) - axes_of(remaining)])
        axes = [a for a in axes if a not in summed]
        left = t.fold(MULTIPLY, [f for f in users if f.axes <= users[0].axes])
        right = [f for f in users if not f.axes <= users[0].axes]
        remaining.append(
            t.Dot(summed, (left, t.fold(MULTIPLY, right))) if right else t.Reduce(SUM, summed, None, (left,), ())
        )
    return t.fold(MULTIPLY, remaining)


def is_precise(p: float, count: int, site: Site) -> bool:
    if count > limits.contraction_cases:
        raise site.error(
            f"This has {count:,} cases, past the limit of {limits.contraction_cases:,} for a matrix product "
            "(logicc.limits.contraction_cases). Estimate it with forall[sample=n] or exists[sample=n].",
            LimitError,
        )
    return p <= _FLOAT64_POWER


def powered(truth: Tensor, p: float) -> Tensor:
    return truth if p == 1 else (truth if p <= _FLOAT32_POWER else truth.double()) ** p


def rooted(total: Tensor, p: float, used: int, count: int, dtype: torch.dtype) -> Tensor:
    mean = capped(total * (1 / used if count else 0))
    if p != 1 and can_peek(mean) and least(mean) > TINY:
        mean = root(mean, p)
    elif p != 1:
        positive = mean > torch.finfo(mean.dtype).tiny
        mean = torch.where(positive, root(torch.where(positive, mean, 1), p), mean)
    return mean if p <= _FLOAT32_POWER else mean.to(dtype)


def contracted(node: Quant, truths: Sequence[Node]) -> Node:
    total = eliminate([t.each(powered, truth, node.p) for truth in truths], node.over)
    used = t.case_count(axis for axis in node.over if axis in axes_of(truths))
    return t.each(rooted, total, node.p, used, t.case_count(node.over), t.Context("dtype"))
