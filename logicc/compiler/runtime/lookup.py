"""Reads tensors at indices, which never wrap around. `n` is the number of named axes."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from logicc.compiler.runtime.checks import Checks
from logicc.compiler.runtime.selects import is_bulky, is_untrained
from logicc.compiler.runtime.site import Site

UNBOUNDED = 2**62  # the length of a class axis that no tensor or list of classes gives
CROWD = 2**15  # additions to each entry of a gradient, from which float32 would be off by 10⁻⁴


def dimension(tensor: Tensor, dim: int, site: Site) -> int:
    if dim >= tensor.dim():
        raise site.error(
            f"There are too many indices for data of shape {tuple(tensor.shape)}. A term speaks of one "
            "row, so [0] picks its first feature. To index a whole tensor, put it in `predicates` or in a Constant."
        )
    return tensor.shape[dim]


def with_rank(tensor: Tensor, least: int, site: Site) -> Tensor:
    if least:
        dimension(tensor, least - 1, site)
    return tensor


def outside(index: int, length: int | None) -> str:
    if length is None or length == UNBOUNDED:
        return f"The index {index} is outside its axis. Indices start at 0, and do not wrap around."
    return (
        f"The index {index} is outside an axis of length {length}. "
        f"Use 0 to {length - 1}, or leave such cases out with `where`."
    )


def check_index(index: int, length: int | None, site: Site) -> None:
    if index < 0 or length is not None and index >= length:
        raise site.error(outside(index, length))


def window(tensor: Tensor, dim: int, start: int, length: int, site: Site) -> Tensor:
    size = dimension(tensor, dim, site)
    if length == size and start == 0:
        return tensor
    if length:
        zero_if_inside(start, start + length - 1, size, site)
    return tensor.narrow(dim, start if length else 0, length)


def entry(tensor: Tensor, dim: int, index: int, site: Site) -> Tensor:
    check_index(index, dimension(tensor, dim, site), site)
    return tensor.select(dim, index)


def zero_if_inside(low: int, high: int, length: int, site: Site) -> int:
    check_index(low if low < 0 else high, length, site)
    return 0


def _readable(source: Tensor, dims: range) -> Tensor:
    """An index that is clamped into an empty axis needs an entry to read. Its case is left out, or false."""
    for dim in dims:
        if source.shape[dim] == 0:
            source = torch.cat([source, source.new_zeros((*source.shape[:dim], 1, *source.shape[dim + 1 :]))], dim)
    return source


def _is_crowded(source: Tensor, dim: int, reads: int) -> bool:
    """A test of sizes would tie a traced graph to them."""
    if source.dtype is not torch.float32 or is_dynamo_compiling() or is_untrained(source):
        return False
    is_known = type(reads) is int and type(source.shape[dim]) is int
    return is_known and reads >= CROWD * source.shape[dim] and (source.is_cpu or source.is_cuda)


def picked(source: Tensor, dim: int, numbers: Tensor) -> Tensor:
    """`index_select`. A CPU gathers whole rows several times as fast, which pays for a copy if it reads each often."""
    if _is_crowded(source, dim, numbers.shape[0]):
        return picked(source.double(), dim, numbers).float()
    if not is_bulky(source):
        return source.index_select(dim, numbers)
    if source.dim() == 2 and source.stride(dim) == 1 and len(numbers) <= 2 * source.shape[dim]:
        return source.index_select(1, numbers) if dim else source.t().index_select(1, numbers).t()
    if len(numbers) < source.shape[dim] // 4:
        return source.index_select(dim, numbers)
    rows = (source.movedim(dim, 0) if dim else source).contiguous().index_select(0, numbers)
    return rows.movedim(0, dim) if dim else rows


def gather(source: Tensor, extra: int, views: int, shared: bool, *indices: Tensor) -> Tensor:
    """Index the first dimensions. Each index has `extra` axes of its own, then the `views` that follow."""
    source = _readable(source, range(len(indices)))
    indices = tuple(
        [index.to(source.device, torch.long).clamp(0, size - 1) for index, size in zip(indices, source.shape)]
    )
    flat = indices[0]
    for dim in range(1, len(indices)):
        flat = flat * source.shape[dim] + indices[dim]
    if len(indices) > 1:
        # Flattening would copy the whole source.
        if not (source.is_contiguous() or shared or _is_crowded(source, 0, flat.numel())):
            return source[indices]
        source = source.flatten(0, len(indices) - 1)
    shape = flat.shape[:extra]
    if not shared:
        found = picked(source, 0, flat if extra == 1 else flat.reshape(-1))
    else:
        own = (1,) * (source.dim() - 1 - views)
        if extra != 1 or own:
            flat = flat.reshape((math.prod(shape), *flat.shape[extra:], *own))
        wide = source.double() if _is_crowded(source, 0, flat.shape[0]) else source
        found = wide.gather(0, flat.expand(-1, *source.shape[1:])).to(source.dtype)
    return found if extra == 1 else found.reshape((*shape, *found.shape[1:]))


def scalar(n: int, term: Tensor, site: Site) -> Tensor:
    if term.dim() == n:
        return term
    if math.prod(term.shape[n:]) != 1:
        raise site.error(
            f"An index is one whole number for each row, but each row here has shape {tuple(term.shape[n:])}. "
            "For one-hot labels pass labels.argmax(-1); to pass this to the model, set inputs= on the Predicate."
        )
    return term.reshape(term.shape[:n])


def not_whole(index: float) -> str:
    return f"The index {index:g} is not a whole number."


def checked_index(n: int, term: Tensor, length: int | None, checks: Checks, site: Site) -> Tensor:
    index = scalar(n, term, site)
    if index.is_floating_point():
        checks.require(index == index.round(), index, not_whole, (), site)
    index = index.long()
    if length is not None and checks.immediate and index.numel():  # one pass, where the answer costs no wait
        index = index.contiguous()
        low, high = index.aminmax()
        if low.item() >= 0 and high.item() < length:
            return index
    if length is not None:
        checks.require((index >= 0) & (index < length), index, outside, (length,), site)
    return index


def truth_value(n: int, term: Tensor, site: Site) -> Tensor:
    if math.prod(term.shape[n:]) != 1:
        raise site.error(f"A truth value is one number, not a tensor of shape {tuple(term.shape[n:])}.")
    return term.reshape(term.shape[:n])


def lenient_index(n: int, term: Tensor, site: Site) -> Tensor:
    return scalar(n, term, site).long()


def clamped_index(n: int, index: Tensor, length: int) -> Tensor:
    return index.clamp(0, max(length - 1, 0))
