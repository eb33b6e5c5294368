"""Adds up a group of sums, and passes its flows back. A matrix is multiplied in plain floats where that is exact."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from logicc.compiler.render.llvm.writer import BOOL, INT, Value
from logicc.compiler.runtime.logarithms import LOG_ZERO
from logicc.exact.kernel.arguments import TILE, Group
from logicc.exact.kernel.numbers import Number, Numbers, Product, Products, Totals

_UNROLLED = (1, 2)  # the widths that have code of their own
# Powers of two. No product underflows unless its factors are, together, _FAR below the greatest of their kind. Even
# then, only a sum that is as small as _TINY would miss it.
_FAR, _TINY = -72.0, -88.0


class Sums:
    def __init__(self, numbers: Numbers, group: Group[Value]) -> None:
        self.numbers, self.m, self.w, self.group = numbers, numbers.m, numbers.w, group
        self.is_matrix = self.w.compare("le", 0, group.coefficients)

    def place(self, case: Value) -> Value:
        """Of a sum in the wiring's table."""
        m = self.m
        return m.add(self.group.start, m.mul(case, m.add(m.mul(self.group.width, 2), 1)))

    def product(self, place: Value, after: int = 0) -> Product:
        a, c = self.m.listed(place, after + 1), self.m.listed(place, after + 2)
        return Product((a, c), self.numbers.times(self.numbers.get(a), self.numbers.get(c)))

    def products(self, place: Value, width: int | None) -> Products:
        few = [self.product(place, 2 * number) for number in range(width or 0)]

        def folded(state: list[Value], update: Callable[[list[Value], Product], list[Value]]) -> list[Value]:
            for product in few:
                state = update(state, product)
            if width is None:
                with self.w.loop(place, self.m.add(place, self.m.mul(self.group.width, 2)), 2, state) as own:
                    state[:] = update(state, self.product(own))
            return state

        return folded

    def by_width(self) -> Iterator[tuple[int | None, Value]]:
        """For each kind of code, a loop over the sums if they are of that kind. It gives their numbers."""
        w, width = self.w, self.group.width
        for own in (*_UNROLLED, None):
            is_own = w.compare("lt", _UNROLLED[-1], width) if own is None else w.compare("eq", width, own)
            with w.only_if(is_own), self.m.in_parts(self.group.sums) as case:
                yield own, case

    def forward(self) -> None:
        numbers, w, matrix = self.numbers, self.w, self.matrix()
        with w.only_if(self.is_matrix):
            matrix.multiply()
        for width, case in self.by_width():
            row = self.m.listed(place := self.place(case))
            with self.unless_in_matrix(width, case, lambda: numbers.set(row, matrix.result(case))):  # noqa: B023
                numbers.set(row, numbers.total(self.products(place, width), width))

    def backward(self) -> None:
        """It leaves the sums' own flows at 0, for the next step."""
        m, numbers, matrix = self.m, self.numbers, self.matrix()
        for width, case in self.by_width():
            row = m.listed(place := self.place(case))
            flow = m.flows.get(row)
            m.flows.set(row, 0.0)
            if width == 1:
                numbers.pass_on(self.product(place), flow)
            elif width:
                numbers.share_out(row, flow, self.products(place, width))
            elif isinstance(matrix, _Scaled):
                at_once = lambda: matrix.share_out(case, flow)  # noqa: B023, E731
                with numbers.if_any(m.is_set(flow)), self.unless_in_matrix(width, case, at_once):
                    numbers.share_out(row, flow, self.products(place, width))
            else:
                with numbers.if_any(m.is_set(flow)):
                    numbers.share_out(row, flow, self.products(place, width))

    @contextmanager
    def unless_in_matrix(self, width: int | None, case: Value, at_once: Callable[[], None]) -> Iterator[None]:
        """Runs `at_once` in place of the body, for a sum that a matrix product has given."""
        w = self.w
        if width:
            yield
            return
        is_known = [w.constant(False, BOOL)]
        with w.only_if(self.is_matrix, is_known):
            is_known[0] = self.matrix().is_exact(case)
        with w.only_if(is_known[0]):
            at_once()
        with w.only_if(self.m.fails(is_known[0])):
            yield

    def matrix(self) -> _Matrix:
        return _Scaled(self) if isinstance(self.numbers, Totals) else _Matrix(self)


class _Matrix:
    """Of logarithms. Its `coefficients` lie in tiles, and its `spare` rows hold the operands and then the results.

    Both begin with two entries that `_Scaled` uses.
    """

    START = -math.inf

    def __init__(self, sums: Sums) -> None:
        self.sums, self.numbers, self.m, self.w, self.group = sums, sums.numbers, sums.m, sums.w, sums.group

    def factor(self, case: Value, column: Value, side: int) -> Value:
        return self.m.listed(self.m.add(self.sums.place(case), self.m.mul(column, 2)), 1 + side)

    def tiles(self) -> Value:
        return self.w.binary("udiv", self.m.add(self.group.sums, TILE - 1), TILE)

    def coefficient(self, tile: Value, column: Value) -> Value:
        """The place of the first in a tile's column."""
        m = self.m
        return m.add(m.add(self.group.coefficients, 2), m.mul(m.add(m.mul(tile, self.group.width), column), TILE))

    def operand(self, column: Value) -> Value:
        return self.m.add(self.m.add(self.group.spare, 2), column)

    def found(self, case: Value) -> Value:
        return self.m.add(self.operand(self.group.width), case)

    def scale(self, is_operands: bool) -> Callable[[Number], Value]:
        """What makes the operands, or the coefficients, plain floats."""
        return lambda number: number[0]

    def join(self, total: Value, coefficient: Value, operand: Value) -> Value:
        return self.m.greater(total, self.m.add(operand, coefficient))

    def prepare(self) -> None:
        """The last sum stands in for those that its tile lacks."""
        m, group, plain = self.m, self.group, self.scale(False)
        with m.in_parts(self.tiles()) as tile, m.each(self.w.constant(TILE, INT)) as within:
            case = m.lesser(m.add(m.mul(tile, TILE), within), m.sub(group.sums, 1))
            with m.each(group.width) as column:
                value = plain(self.numbers.get(self.factor(case, column, 0)))
                m.coefficients.set(m.add(self.coefficient(tile, column), within), value)

    def multiply(self) -> None:
        m, group, plain = self.m, self.group, self.scale(True)
        with m.in_parts(group.width) as column:
            m.spare.set(self.operand(column), plain(self.numbers.get(self.factor(m.zero, column, 1))))
        with m.in_parts(self.tiles()) as tile:
            totals = [m.by_row(self.START)] * TILE
            with m.each(group.width, totals) as column:
                operand, first = m.spare.get(self.operand(column)), self.coefficient(tile, column)
                totals[:] = [self.join(own, m.coefficients.get(first, i), operand) for i, own in enumerate(totals)]
            for within, total in enumerate(totals):
                m.spare.set(self.found(m.mul(tile, TILE)), total, within)

    def is_exact(self, case: Value) -> Value:
        return self.w.constant(True, BOOL)

    def result(self, case: Value) -> Number:
        return [self.m.spare.get(self.found(case))]


class _Scaled(_Matrix):
    """Of weights. The two first entries are the greatest exponent, and how far below it the least is, zeros aside."""

    START = 0.0
    numbers: Totals

    def scale(self, is_operands: bool) -> Callable[[Number], Value]:
        m, w, group = self.m, self.w, self.group
        ends = [m.by_row(2 * LOG_ZERO), m.by_row(-2 * LOG_ZERO)]
        cases = w.constant(1, INT) if is_operands else group.sums
        with m.each(cases, ends) as case, m.each(group.width, ends) as column:
            exponent = self.numbers.get(self.factor(case, column, int(is_operands)))[1]
            least = m.lesser(ends[1], w.select(w.compare("lt", exponent, LOG_ZERO), math.inf, exponent))
            ends[:] = m.greater(ends[0], exponent), least
        top, least = ends
        array, start = (m.spare, group.spare) if is_operands else (m.coefficients, group.coefficients)
        with m.in_parts(w.constant(1, INT)):
            array.set(start, top)
            array.set(start, m.lesser(m.sub(least, top), 0.0), 1)
        return lambda number: self.numbers.plain(number, top)

    def together(self, field: int) -> Value:
        m = self.m
        return m.add(m.spare.get(self.group.spare, field), m.coefficients.get(self.group.coefficients, field))

    def join(self, total: Value, coefficient: Value, operand: Value) -> Value:
        return self.w.call("fmuladd", operand, coefficient, total)

    def is_exact(self, case: Value) -> Value:
        m, w = self.m, self.w
        is_tiny = w.compare("lt", m.spare.get(self.found(case)), 2**_TINY)
        return m.fails(w.any_lane(m.both(is_tiny, w.compare("lt", self.together(1), _FAR))))

    def result(self, case: Value) -> Number:
        numbers, total = self.numbers, self.m.spare.get(self.found(case))
        zero = numbers.of_test(self.w.constant(False, BOOL))
        return numbers.chosen(self.w.compare("eq", total, 0.0), zero, numbers.normalised(total, self.together(0)))

    def share_out(self, case: Value, flow: Value) -> None:
        m, w, total = self.m, self.w, self.m.spare.get(self.found(case))
        scale = w.select(w.compare("eq", total, 0.0), 0.0, w.binary("div", flow, total))
        tile, within = w.binary("udiv", case, TILE), w.binary("urem", case, TILE)
        with m.each(self.group.width) as column:
            coefficient = m.coefficients.get(m.add(self.coefficient(tile, column), within))
            share = m.mul(m.mul(m.spare.get(self.operand(column)), coefficient), scale)
            self.numbers.pass_on(Product((self.factor(case, column, 0), self.factor(case, column, 1)), ()), share)
