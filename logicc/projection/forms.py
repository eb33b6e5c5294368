"""Terms that are linear in the projected values, or the maximum or minimum of such terms, over many cases at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

Shape = tuple[int, ...]
LINEAR, MAXIMUM, MINIMUM = 0, 1, -1
ALTERNATIVES = "Only abs(e) <= c, max(...) <= c and min(...) >= c are linear. This would allow separate alternatives."
_LONG_SUM = "A sum of abs, max or min is not linear. Bound each addend by a further projected value."


class NotLinear(Exception):
    """Whoever knows the rule words the error."""


def side_by_side(tensors: Sequence[Tensor]) -> Tensor:
    """Matrices joined along their columns. A single row serves for all."""
    if len(tensors) == 1:
        return tensors[0]
    rows = max([tensor.shape[0] for tensor in tensors])
    return torch.cat([tensor.expand(rows, -1) for tensor in tensors] if rows > 1 else list(tensors), 1)


def matches(keys: Tensor, wanted: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """All the pairs of positions at which `wanted` and `keys` agree. Both hold numbers below `count`."""
    sizes = torch.bincount(keys, minlength=count)
    lengths = sizes[wanted]
    asker = torch.repeat_interleave(lengths)
    shifts = (sizes.cumsum(0) - sizes)[wanted] - (lengths.cumsum(0) - lengths)
    return asker, keys.argsort(stable=True)[torch.arange(len(asker)) + shifts[asker]]


@dataclass(frozen=True)
class Form:
    """A term has a place for each case and each component, and there it is the maximum or minimum of linear pieces.

    A piece is a constant plus some entries, each a coefficient times a variable. The matrices have a row for each row
    of the batch, or one for all. A linear term has one piece in each place, in order.
    """

    cases: int
    shape: Shape  # of the components
    curvature: int
    place: Tensor  # of each piece
    kept: Tensor  # whether each piece counts
    constant: Tensor
    piece: Tensor  # of each entry
    variable: Tensor
    coefficient: Tensor
    extremes: int = 0  # the most maxima or minima that were added up in it

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def with_pieces(self, pieces: Tensor, place: Tensor, cases: int, shape: Shape) -> Form:
        piece, entries = matches(self.piece, pieces, len(self.place))
        kept, constant = self.kept[:, pieces], self.constant[:, pieces]
        variable, coefficient = self.variable[:, entries], self.coefficient[:, entries]
        return Form(cases, shape, self.curvature, place, kept, constant, piece, variable, coefficient, self.extremes)

    def at(self, places: Tensor, cases: int, shape: Shape) -> Form:
        """A term whose places are those of this one that `places` names."""
        place, pieces = matches(self.place, places, self.cases * self.width)
        return self.with_pieces(pieces, place, cases, shape)

    def widened(self, shape: Shape) -> Form:
        """A single number serves every component."""
        if math.prod(shape) == self.width:
            return self if shape == self.shape else replace(self, shape=shape)
        if self.curvature == LINEAR and not self.piece.numel():
            return of_data(self.constant[:, :, None].expand(-1, -1, math.prod(shape)), self.cases).widened(shape)
        return self.at(torch.arange(self.cases).repeat_interleave(math.prod(shape)), self.cases, shape)

    def negated(self) -> Form:
        return replace(self, curvature=-self.curvature, constant=-self.constant, coefficient=-self.coefficient)

    def times(self, factor: Tensor) -> Form:
        """`factor` has the dimensions of a data term: rows, cases and components."""
        shape = common_shape([self.shape, tuple(factor.shape[2:])])
        form, factor = self.widened(shape), _by_place(factor, self.cases, shape)
        curvature = form.curvature
        if curvature != LINEAR:
            factor = factor[:, form.place]
            is_turned = bool((factor < 0).any())
            if is_turned and (factor > 0).any():
                raise NotLinear(ALTERNATIVES)
            curvature = -curvature if is_turned else curvature
        coefficient = form.coefficient * factor[:, form.piece]
        return replace(form, curvature=curvature, constant=form.constant * factor, coefficient=coefficient)

    def only_where(self, kept: Tensor) -> Form:
        """Leaves out the pieces of the other cases."""
        return replace(self, kept=self.kept & kept[:, self.place // self.width])

    def reduced(self, kind: str, targets: Tensor, cases: int, shape: Shape) -> Form:
        """The sum, maximum or minimum of all the places that have the same target."""
        if kind != "sum":
            curvature = _curvature_of(kind, [self])
            return replace(
                self,
                cases=cases,
                shape=shape,
                curvature=curvature,
                place=targets[self.place],
                extremes=self.extremes or 1,
            )
        if self.curvature != LINEAR:
            raise NotLinear(_LONG_SUM)
        addends = self.constant.where(self.kept, 0)
        constant = addends.new_zeros(len(addends), cases * math.prod(shape)).index_add(1, targets, addends)
        coefficient = self.coefficient.where(self.kept[:, self.piece], 0)
        return linear(cases, shape, constant, targets[self.piece], self.variable, coefficient)


def linear(cases: int, shape: Shape, constant: Tensor, piece: Tensor, variable: Tensor, coefficient: Tensor) -> Form:
    count = constant.shape[1]
    kept = torch.ones(1, count, dtype=torch.bool)
    return Form(cases, shape, LINEAR, torch.arange(count), kept, constant, piece, variable, coefficient)


def of_data(values: Tensor, cases: int) -> Form:
    shape, none = tuple(values.shape[2:]), torch.zeros(0, dtype=torch.long)
    return linear(cases, shape, _by_place(values, cases, shape), none, none[None], none[None].double())


def of_variables(variables: Tensor, cases: int, shape: Shape) -> Form:
    """The variable for each place."""
    ones = torch.ones(1, variables.shape[1], dtype=torch.float64)
    return linear(cases, shape, ones * 0, torch.arange(variables.shape[1]), variables, ones)


def of_entries(variables: list[int], factors: list[float], cases: int) -> Form:
    """The same sum in each case."""
    entries = torch.tensor([variables * cases], dtype=torch.long), torch.tensor([factors * cases], dtype=torch.float64)
    piece = torch.arange(cases).repeat_interleave(len(variables))
    return linear(cases, (), torch.zeros(1, cases, dtype=torch.float64), piece, *entries)


def _by_place(values: Tensor, cases: int, shape: Shape) -> Tensor:
    return values.double()[..., None].flatten(2).expand(-1, cases, math.prod(shape)).flatten(1)


def common_shape(shapes: Sequence[Shape]) -> Shape:
    wide = list(dict.fromkeys(shape for shape in shapes if math.prod(shape) != 1))
    if len(wide) > 1:
        raise NotLinear(f"Terms of shape {wide[0]} and {wide[1]} do not match.")
    return wide[0] if wide else max(shapes, key=len)


def _alike(forms: Sequence[Form]) -> list[Form]:
    shape = common_shape([form.shape for form in forms])
    return [form.widened(shape) for form in forms]


def _curvature_of(kind: str, forms: Sequence[Form]) -> int:
    curvature = MAXIMUM if kind == "max" else MINIMUM
    if any(form.curvature == -curvature for form in forms):
        raise NotLinear(ALTERNATIVES)
    return curvature


def added(forms: Sequence[Form]) -> Form:
    """Maxima add up by trying every combination of their pieces, so only two are allowed."""
    forms = sorted(_alike(forms), key=lambda form: form.curvature == LINEAR)
    bends = [form.curvature for form in forms if form.curvature != LINEAR]
    if len(set(bends)) > 1:
        raise NotLinear(ALTERNATIVES)
    extremes = sum([form.extremes for form in forms])
    if extremes > 2:
        raise NotLinear(_LONG_SUM)
    if not bends:
        constant = sum([form.constant for form in forms[1:]], forms[0].constant)
        return _with_entries(replace(forms[0], constant=constant), forms, [form.piece for form in forms])
    total = forms[0]
    for form in forms[1:]:
        own, other = matches(form.place, total.place, total.cases * total.width)
        layout = (total.place[own], total.cases, total.shape)
        a, b = total.with_pieces(own, *layout), form.with_pieces(other, *layout)
        total = _with_entries(
            replace(a, kept=a.kept & b.kept, constant=a.constant + b.constant), [a, b], [a.piece, b.piece]
        )
    return replace(total, extremes=extremes)


def _with_entries(form: Form, parts: Sequence[Form], pieces: list[Tensor]) -> Form:
    parts = [part for part in parts if part.piece.numel()] or parts[:1]
    variable, coefficient = side_by_side([p.variable for p in parts]), side_by_side([p.coefficient for p in parts])
    return replace(form, piece=torch.cat(pieces), variable=variable, coefficient=coefficient)


def _all_pieces(forms: Sequence[Form], places: list[Tensor], curvature: int) -> Form:
    pieces, before = [], 0
    for form in forms:
        pieces.append(form.piece + before)
        before += len(form.place)
    kept, constant = side_by_side([form.kept for form in forms]), side_by_side([form.constant for form in forms])
    extremes = max(abs(curvature), *[form.extremes for form in forms])
    joined = replace(
        forms[0], curvature=curvature, place=torch.cat(places), kept=kept, constant=constant, extremes=extremes
    )
    return _with_entries(joined, forms, pieces)


def extreme(kind: str, forms: Sequence[Form]) -> Form:
    forms = _alike(forms)
    return _all_pieces(forms, [form.place for form in forms], _curvature_of(kind, forms))


def chosen(forms: Sequence[Form], choice: Tensor) -> Form:
    """In each case, the term that `choice` names."""
    forms = _alike(forms)
    bends = {form.curvature for form in forms} - {LINEAR}
    if len(bends) > 1:
        raise NotLinear(ALTERNATIVES)
    first, count = forms[0], forms[0].cases * forms[0].width
    stack = _all_pieces(
        forms, [form.place + i * count for i, form in enumerate(forms)], bends.pop() if bends else LINEAR
    )
    places = choice.repeat_interleave(first.width) * count + torch.arange(count)
    return replace(stack, cases=first.cases * len(forms)).at(places, first.cases, first.shape)
