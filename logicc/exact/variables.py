"""Families: tensors whose entries are the variables of an exact problem, and their log weights."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from logicc.compiler.graph.formulas import CATEGORICAL
from logicc.compiler.graph.nodes import Node
from logicc.compiler.runtime.checks import Checks
from logicc.compiler.runtime.logarithms import LOG_ZERO, log_complement, safe_log
from logicc.compiler.runtime.site import Site

# How a family that is no predicate reads its tensor. The first three are evidence.
CODES = "codes"  # each entry is the value of a variable
LENGTH = "length"  # of a mask in each row; the variable at position k says whether it is more than k
LEVELS = "levels"  # numbers, each of which stands for its place among the values of a table
SCORE = "score"
LETTERS = "letters"  # of no family: where each step of a chain lies, given the length of a mask

Position = tuple[int, ...]
Key = tuple[int, Position]  # of a variable: its family's number, and where it lies in that
IGNORED = -100  # a target that is not known, as in cross_entropy
_ALMOST_ZERO = 1e-150


@dataclass(eq=False)
class Family:
    """A predicate's table; or evidence, which is data as variables whose weights are 1 for one value and else 0."""

    number: int
    tensor: Node
    reading: str  # as of an atom, or one of the above
    batch_dim: int | None
    time_slot: int | None = None  # the part of a position that runs along a chain
    label: tuple[str, ...] = ()
    classes: int | None = None  # declared ones, which all count as variables
    site: Site = Site.NOWHERE
    guarded: bool = False
    hides: str | None = None  # in logits, what is yet to be made harmless: what "masks" leave out, or any "nan"
    class_dim: int = -1  # where the classes were in the tensor that the user gave, counted from the end

    @property
    def is_categorical(self) -> bool:
        return self.reading in CATEGORICAL

    @property
    def is_evidence(self) -> bool:
        return self.reading in (CODES, LENGTH, LEVELS)

    def is_in_order(self, repeats: bool) -> bool:
        """Whether a circuit's kernel can read its tensor: logits, scores or codes, by any rows and then any steps."""
        is_readable = self.reading in ("sigmoid", "softmax", SCORE, CODES)
        return is_readable and not self.batch_dim and not (repeats and self.time_slot)

    def rows_first(self, tensor: Tensor) -> Tensor:
        return (
            tensor[None] if self.batch_dim is None else tensor.movedim(self.batch_dim, 0) if self.batch_dim else tensor
        )

    def as_given(self, tensor: Tensor) -> Tensor:
        """A tensor that has the classes last, with them where the user had them."""
        return tensor.movedim(-1, self.class_dim) if self.class_dim != -1 else tensor


def log_weights(reading: str, tensor: Tensor, soft: bool = False) -> Tensor:
    """With a last axis for the values. `soft` keeps the gradient of a probability that is exactly 0."""
    if reading in ("softmax", "sigmoid", "exp"):
        tensor = tensor.clamp(LOG_ZERO, -LOG_ZERO)  # infinite logits become certainties that arithmetic can take
        if reading == "softmax":
            return tensor.log_softmax(-1)
        if reading == "exp":
            return torch.stack([log_complement(tensor), tensor], -1)
        return torch.nn.functional.logsigmoid(torch.stack([-tensor, tensor], -1))
    shares = tensor if reading == "exclusive" else torch.stack([1 - tensor, tensor], -1)
    if not soft:
        return safe_log(shares)
    wide = shares.double() + _ALMOST_ZERO
    if wide.requires_grad and shares.dtype != torch.float64:
        wide.register_hook(_fit_for_float32)
    return wide.log()


def _fit_for_float32(gradient: Tensor) -> Tensor:
    return gradient.clamp(-1e30, 1e30)


def certain(codes: Tensor, values: int, dtype: torch.dtype) -> Tensor:
    """The log weights of variables whose values are known."""
    return (codes[..., None] != torch.arange(values, device=codes.device)).to(dtype) * LOG_ZERO


def cleaned(values: Tensor, reading: str) -> Tensor:
    """What a guard may leave out, made harmless."""
    if reading == "exclusive":
        valid = ((values >= 0) & (values <= 1)).all(-1, keepdim=True) & (values.sum(-1, keepdim=True) > 0)
        return torch.where(valid, values, 1 / values.shape[-1])
    return torch.where((values >= 0) & (values <= 1) if reading == "probability" else values == values, values, 0)


def checked_distribution(shares: Tensor, checks: Checks, site: Site) -> Tensor:
    totals = shares.sum(-1, keepdim=True)
    checks.require(
        (totals - 1).abs() < 0.02, totals, lambda bad: f"Exclusive classes must sum to 1, not {bad:g}.", (), site
    )
    return shares / totals
