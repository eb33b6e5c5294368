"""The built-in t-norms, and the implications that can be combined with any of them."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from logicc.errors import LogicError
from logicc.tnorms import operators as ops
from logicc.tnorms.base import TNorm
from logicc.tnorms.operators import Operator, Operators, Residuum, operators_of

PRODUCTS = (ops.PRODUCT, ops.PROBABILISTIC_OR)


def not_below_zero(values: Tensor) -> Tensor:
    """With a gradient at 0 itself, which `clamp` has only before torch 2.14."""
    return torch.threshold(values, -1e-30, 0)


class SProductTNorm(TNorm):
    """The product, with the implication 1 - a + ab."""

    def conjunction(self, values: Tensor) -> Tensor:
        return values.prod(0)

    def disjunction(self, values: Tensor) -> Tensor:
        # 1 - Π(1 - v) would lose a tiny v, so this adds each v times the chance that none before it holds.
        return values[:1].sum(0) + (values[1:] * (1 - values[:-1]).cumprod(0)).sum(0)

    def _built_in(self) -> Operators:
        return operators_of("s-product", PRODUCTS, count=ops.chance, loss="log", keeps_distances=True)


class RProductTNorm(SProductTNorm):
    """The product, with the implication min(1, b / a)."""

    def implication(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(a <= b, 1, b / torch.where(a <= b, 1, a))

    def _built_in(self) -> Operators:
        return replace(super()._built_in(), name="r-product", implication=Residuum(lenient=False))


class ProductTNorm(RProductTNorm):
    """The default: `RProductTNorm`, with four exceptions that let it learn at any size. The manual lists them."""

    def implication(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(b == 0, 1 - a + a * b, super().implication(a, b))

    def _built_in(self) -> Operators:
        lenient = Residuum(lenient=True)
        return replace(super()._built_in(), name="product", implication=lenient, weighs_alternatives=True)


class MixedTNorm(RProductTNorm):
    """The product up to `threshold` operands; min and max above."""

    def __init__(self, threshold: int = 4) -> None:
        if not isinstance(threshold, int) or threshold < 0:
            raise LogicError(f"threshold must be a whole number of 0 or more, not {threshold!r}.")
        self.threshold = threshold

    def conjunction(self, values: Tensor) -> Tensor:
        return values.amin(0) if len(values) > self.threshold else super().conjunction(values)

    def disjunction(self, values: Tensor) -> Tensor:
        return values.amax(0) if len(values) > self.threshold else super().disjunction(values)

    def _built_in(self) -> Operators:
        pair, implication = _mixed(self.threshold), Residuum(lenient=False)
        return operators_of("mixed", pair, PRODUCTS, implication=implication, count=ops.chance, loss="log")


@cache
def _mixed(threshold: int) -> tuple[Operator, Operator]:
    return (
        Operator("mixed and", ops.ByCount(threshold, ops.PRODUCT, ops.MIN)),
        Operator("mixed or", ops.ByCount(threshold, ops.PROBABILISTIC_OR, ops.MAX)),
    )


class LukasiewiczTNorm(TNorm):
    """Computes "and" as max(0, Σv - n + 1), and "or" as min(1, Σv)."""

    def conjunction(self, values: Tensor) -> Tensor:
        return not_below_zero(1 - (1 - values).sum(0))

    def disjunction(self, values: Tensor) -> Tensor:
        return torch.nn.functional.hardtanh(values.sum(0))  # with no gradient at 1

    def _built_in(self) -> Operators:
        pair = (ops.BOUNDED_AND, ops.BOUNDED_OR)
        return operators_of("lukasiewicz", pair, count=ops.bounded_count, loss="linear")


class GodelTNorm(TNorm):
    """Computes "and" as the minimum, and "or" as the maximum."""

    def conjunction(self, values: Tensor) -> Tensor:
        return values.amin(0)

    def disjunction(self, values: Tensor) -> Tensor:
        return values.amax(0)

    def _built_in(self) -> Operators:
        return operators_of("godel", (ops.MIN, ops.MAX), count=ops.kth_largest, loss="linear")


def _godel_implication(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a <= b, 1, b)


TNORMS: dict[str, type[TNorm]] = {
    "product": ProductTNorm,
    "r-product": RProductTNorm,
    "s-product": SProductTNorm,
    "lukasiewicz": LukasiewiczTNorm,
    "godel": GodelTNorm,
    "mixed": MixedTNorm,
}
IMPLICATIONS: dict[str, ops.Implication] = {
    "godel": _godel_implication,
    "goguen": Residuum(lenient=False),
    "kleene-dienes": ops.MAX,
    "reichenbach": ops.PROBABILISTIC_OR,
    "lukasiewicz": ops.BOUNDED_OR,
}
