"""What a plan's steps do to terms and indices at run time. `n` is the number of named axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from logicc.compiler.checks import Checks
from logicc.compiler.nodes import Site
from logicc.errors import LogicError
from logicc.logic.quantifiers import types_of

SIGNS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv,
    "%": operator.mod, "**": operator.pow, "==": operator.eq, "!=": operator.ne, "<": operator.lt,
    "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


class Listed:
    """A long tuple that is hashed once."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values, self.key = values, (values, types_of(values))
        self.hash = hash(values)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Listed) and self.key == other.key


def make_table(listed: Listed, device: torch.device, dtype: torch.dtype) -> Tensor:
    tensor = torch.tensor(listed.values, dtype=torch.float64 if float in listed.key[1] else None)
    return tensor.to(device, torch.long if not listed.values else dtype if tensor.is_floating_point() else None)


def as_tensor(number: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.full((), number, device=device, dtype=dtype if isinstance(number, float) else None)


def together(*values: Any) -> tuple[Any, ...]:
    return values


def positions(length: int, start: int, device: torch.device) -> Tensor:
    return torch.arange(start, start + length, device=device)


def dimension(tensor: Tensor, dim: int, site: Site) -> int:
    if dim >= tensor.dim():
        raise site.error(
            f"There are too many indices for data of shape {tuple(tensor.shape)}. A term speaks of one "
            "row, so [0] picks its first feature. To index a whole tensor, put it in `predicates` or in a Constant."
        )
    return tensor.shape[dim]


def agreed(names: str, *rest: Any) -> int:
    *sizes, site = rest
    if any(other != sizes[0] for other in sizes):
        raise site.error(f"{names} axes of different lengths: {sizes}. Make them equal, or give a domain.")
    return sizes[0]


def with_width(tensor: Tensor, width: int, variables: int, site: Site) -> Tensor:
    if width != variables:
        raise site.error(f"{variables} variables walk rows of {width} values. Transpose the domain, or match them.")
    return tensor


def range_length(start: int, stop: int, step: int) -> int:
    return max(0, -((start - stop) // step))


def shaped(tensor: Tensor, rank: int, classes: int | None, site: Site) -> Tensor:
    """A table with a last axis of size 1 dropped, if it is one too many, and its classes counted."""
    if tensor.dim() > rank:
        tensor = tensor.squeeze(-1)
    if classes is not None:
        check_classes(tensor.shape, classes, site)
    return tensor


def check_classes(shape: tuple[int, ...], classes: int, site: Site) -> None:
    if shape[-1] != classes:
        raise site.error(
            f"The predicate has {classes} classes, but its values have shape {tuple(shape)}. "
            "The last axis needs one entry for each class."
        )


def _outside(index: Any, length: int | None) -> str:
    if length is None:
        return f"The index {index} is outside its axis. Indices start at 0, and do not wrap around."
    return (
        f"The index {index} is outside an axis of length {length}. "
        f"Use 0 to {length - 1}, or leave such cases out with `where`."
    )


def check_index(index: int, length: int | None, site: Site) -> None:
    if index < 0 or length is not None and index >= length:
        raise site.error(_outside(index, length))


def window(tensor: Tensor, dim: int, start: int, length: int, site: Site) -> Tensor:
    size = dimension(tensor, dim, site)
    if length == size and start == 0:
        return tensor
    if length:
        spanning(tensor, dim, start, start + length - 1, site)
    return tensor.narrow(dim, start if length else 0, length)


def entry(tensor: Tensor, dim: int, index: int, site: Site) -> Tensor:
    check_index(index, dimension(tensor, dim, site), site)
    return tensor.select(dim, index)


def spanning(tensor: Tensor, dim: int, low: int, high: int, site: Site) -> Tensor:
    """The tensor itself, once the indices from `low` to `high` are known to fit."""
    check_index(low if low < 0 else high, dimension(tensor, dim, site), site)
    return tensor


def gather(source: Tensor, extra: int, views: int, shared: bool, *indices: Tensor) -> Tensor:
    """Index the first dimensions. Each index has `extra` axes of its own, then the `views` that follow."""
    flat = indices[0]
    for dim in range(1, len(indices)):
        flat = flat * source.shape[dim] + indices[dim]
    if len(indices) > 1:
        if not source.is_contiguous() and not shared:  # flattening would copy the whole source
            return source[indices]
        source = source.flatten(0, len(indices) - 1)
    flat = flat.to(source.device)
    shape = flat.shape[:extra]
    if not shared:
        picked = source.index_select(0, flat if extra == 1 else flat.reshape(-1))
    else:
        own = (1,) * (source.dim() - 1 - views)
        flat = flat.reshape((math.prod(shape), *flat.shape[extra:], *own))
        picked = source.gather(0, flat.expand(-1, *source.shape[1:]))
    return picked if extra == 1 else picked.reshape((*shape, *picked.shape[1:]))


def pick(source: Tensor, dim: int, index: Tensor) -> Tensor:
    """One entry along `dim` for each position along the other named axes, as a label picks its class."""
    index = index.to(source.device).unsqueeze(dim)
    if source.dim() > index.dim():
        own = source.shape[index.dim() :]
        index = index.reshape((*index.shape, *(1,) * len(own))).expand((*index.shape, *own))
    return source.gather(dim, index).squeeze(dim)


def scalar(n: int, term: Tensor, site: Site) -> Tensor:
    if term.dim() == n:
        return term
    if math.prod(term.shape[n:]) != 1:
        raise site.error(
            f"An index is one whole number for each row, but each row here has shape {tuple(term.shape[n:])}. "
            "For one-hot labels pass labels.argmax(-1); to pass this to the model, set inputs= on the Predicate."
        )
    return term.reshape(term.shape[:n])


def checked_index(n: int, term: Tensor, length: int | None, checks: Checks, site: Site) -> Tensor:
    index = scalar(n, term, site)
    if index.is_floating_point():
        whole = index == index.round()
        checks.require(whole, index, lambda bad: f"The index {bad[0].item():g} is not a whole number.", site)
    index = index.long()
    if length is None:
        return index
    checks.within(index, length - 1, lambda bad: _outside(bad[0].item(), length), site)
    return index if checks.immediate else index.clamp(0, length - 1)


def truth_value(n: int, term: Tensor, site: Site) -> Tensor:
    if math.prod(term.shape[n:]) != 1:
        raise site.error(f"A truth value is one number, not a tensor of shape {tuple(term.shape[n:])}.")
    return term.reshape(term.shape[:n])


def value_or_position(n: int, term: Tensor, position: Tensor) -> Tensor:
    return term + 0 * position if term.dim() == n else position.expand(term.shape[:n])


def common_value(n: int, term: Tensor) -> Tensor:
    """The number that every component equals, or -1 if they differ."""
    if term.dim() == n:
        return widened(term)
    components = widened(term).flatten(n)
    return torch.where((components == components[..., :1]).all(-1), components[..., 0], -1)


def lenient_index(n: int, term: Tensor, site: Site) -> Tensor:
    return scalar(n, term, site).long()


def clamped_index(n: int, index: Tensor, length: int) -> Tensor:
    return index.clamp(0, max(length - 1, 0))


def widened(term: Any) -> Any:
    """Half precision is computed in float32, and small integers in int64, where they cannot wrap."""
    if not isinstance(term, Tensor) or term.dtype in (torch.float32, torch.float64, torch.long):
        return term
    return term.float() if term.is_floating_point() else term.long()


def _paired(n: int, a: Any, b: Any, site: Site) -> tuple[Any, Any]:
    """Two terms whose own dimensions match. Only a single number serves every component."""
    a, b = widened(a), widened(b)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.shape[n:] == b.shape[n:]:
        return a, b
    if math.prod(a.shape[n:]) != 1 and math.prod(b.shape[n:]) != 1:
        raise site.error(f"Terms of shape {tuple(a.shape[n:])} and {tuple(b.shape[n:])} do not match.")
    rank = max(a.dim(), b.dim())
    a, b = [t.reshape((*t.shape[:n], *(1,) * (rank - t.dim()), *t.shape[n:])) for t in (a, b)]
    return a, b


def _divided(a: Any, b: Any) -> Tensor:
    """A zero divisor passes no gradient, so that `z != 0 -> y / z <= 1` does not give NaN."""
    if not isinstance(b, Tensor):
        return a / b
    return torch.where(b == 0, (a / b).detach(), a / torch.where(b == 0, 1, b))


@cache
def arithmetic(sign: str) -> Callable[..., Tensor]:
    def apply(n: int, a: Any, b: Any, site: Site = Site.NOWHERE) -> Tensor:
        try:
            return (_divided if sign == "/" else SIGNS[sign])(*_paired(n, a, b, site))
        except (RuntimeError, OverflowError) as error:
            raise site.error(f"Cannot compute {sign}: {error}. Leave such cases out with `where`.") from None

    apply.__name__ = sign
    return apply


def absolute(n: int, term: Tensor) -> Tensor:
    return widened(term).abs()


def _own_dims(n: int, term: Tensor) -> tuple[int, ...]:
    return tuple(range(n, term.dim()))


@cache
def comparison(sign: str) -> Callable[..., Tensor]:
    """Crisp. Vectors compare in every component, and differ if any component does."""

    def apply(n: int, a: Any, b: Any, site: Site = Site.NOWHERE) -> Tensor:
        try:
            holds = SIGNS[sign](*_paired(n, a, b, site))
        except OverflowError:
            raise site.error("This number does not fit in 64 bits. Split it into digits.") from None
        if holds.dim() == n:
            return holds
        return holds.any(_own_dims(n, holds)) if sign == "!=" else holds.all(_own_dims(n, holds))

    apply.__name__ = sign
    return apply


@cache
def closeness(sign: str, every: bool, scale: float) -> Callable[..., Tensor]:
    """Minus the distance from holding, over `scale`: in every component, or in the nearest one."""

    def apply(n: int, a: Any, b: Any, checks: Checks, site: Site = Site.NOWHERE) -> Tensor:
        a, b = _paired(n, a, b, site)
        gap = a - b if sign in (">", ">=", "==") else b - a
        if not gap.is_floating_point():
            gap, checks.doubtful = gap.float(), True
        near = -gap.abs() if sign == "==" else torch.nn.functional.hardtanh(gap, -math.inf, 0.0)
        if near.dim() > n:
            near = near.sum(_own_dims(n, near)) if every else near.amax(_own_dims(n, near))
        return near if scale == 1 else near / scale

    apply.__name__ = f"distance from {sign}"
    return apply


def any_float(device: torch.device, *terms: Any) -> Tensor:
    return torch.full((), any(isinstance(t, Tensor) and t.is_floating_point() for t in terms), device=device)


def assumed_finite(values: Tensor, checks: Checks) -> Tensor:
    if values.is_floating_point() and not math.isfinite(widened(values.data).sum().item()):
        checks.doubtful = True
    return values


def assumed_truths(values: Tensor, checks: Checks) -> Tensor:
    if values.numel() == 0:
        return values
    low, high = values.data.aminmax()
    if low.item() >= 0 and high.item() <= 1:
        return values
    checks.doubtful = True
    return torch.full_like(values, 0.5)


def kept(n: int, mask: Tensor, term: Any, filler: int) -> Tensor:
    """The term with the cases that are left out overwritten, so that nothing there can spread."""
    if isinstance(term, Tensor):
        mask = mask.reshape((*mask.shape, *(1,) * (term.dim() - n)))
        return torch.where(mask, term, bool(filler) if term.dtype == torch.bool else filler)
    return torch.where(mask, term, filler)


def stack(*rest: Any) -> Tensor:
    *parts, site = rest
    if any(part.shape != parts[0].shape for part in parts):
        shapes = list(dict.fromkeys(tuple(part.shape) for part in parts))
        raise site.error(f"The values of a listed domain give different shapes: {shapes}. Make them equal.")
    return torch.stack(parts)


def checked_power(p: Any) -> float:
    if not p >= 1:
        raise LogicError(f"p must be at least 1, not {p}.")
    return p


def kept_cases(mask: Tensor) -> Tensor:
    """One row of positions for each axis of the mask."""
    return mask.nonzero().t().contiguous()


def sampled_cases(count: int, device: torch.device, token: Any, *sizes: int) -> Tensor:
    """`count` random cases, or all of them if there are no more than that."""
    if math.prod(sizes) <= count:
        return kept_cases(torch.ones(sizes, dtype=torch.bool)).to(device)
    return torch.stack([torch.randint(size, (count,), device=device) for size in sizes])
