"""exp, log and their relatives as polynomials. A call to the C library would handle one lane at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from logicc.compiler.render.llvm.writer import DOUBLE, FLOAT, INT, SHORT, Spread, Value, Writer
from logicc.compiler.runtime.logarithms import LOG_ZERO

LOG2_E = 1 / math.log(2)


class _Format(NamedTuple):
    integer: str  # the type with as many bits
    digits: int  # in the mantissa
    bias: int
    exp_terms: int  # of each series, for a truncation error under the rounding error
    log_terms: int
    log1p_terms: int


_FORMATS = {FLOAT: _Format(SHORT, 23, 127, 7, 4, 7), DOUBLE: _Format(INT, 52, 1023, 13, 11, 17)}


def _polynomial(w: Writer, x: Value, coefficients: Sequence[float]) -> Value:
    """Neighbouring terms are joined in pairs (Estrin's scheme), so that fewer steps wait for each other."""
    terms = [w.constant(coefficient, x.type) for coefficient in coefficients]
    while True:
        odd_one = terms[-1:] * (len(terms) % 2)
        terms = [w.call("fmuladd", x, high, low) for low, high in zip(terms[::2], terms[1::2])] + odd_one
        if len(terms) == 1:
            return terms[0]
        x = w.binary("mul", x, x)


def rounded(w: Writer, x: Value) -> Value:
    return w.call("rint", x)


def _at_least(w: Writer, x: Value, bottom: float) -> Value:
    return w.select(w.compare("lt", x, bottom), bottom, x)


def two_to(w: Writer, n: Value, is_bounded: bool = False) -> Value:
    """Adding 2^digits leaves a whole number in the last bits, from where it is shifted into the exponent."""
    form = _FORMATS[n.type]
    n = _at_least(w, n, -form.bias)
    if not is_bounded:
        n = w.select(w.compare("lt", form.bias, n), form.bias, n)
    bits = w.cast("bitcast", w.binary("add", n, 2.0**form.digits + form.bias), form.integer)
    return w.cast("bitcast", w.binary("shl", bits, form.digits), n.type)


def exponent(w: Writer, x: Value) -> Value:
    form = _FORMATS[x.type]
    biased = w.binary("lshr", w.cast("bitcast", w.call("fabs", x), form.integer), form.digits)
    return _at_least(w, w.cast("sitofp", w.binary("sub", biased, form.bias), x.type), 1 - form.bias)


@cache
def _exp2_series(terms: int) -> list[float]:
    """2^x on [-½, ½], as 1 + x q(x). The Taylor series of q is shortened by Chebyshev polynomials, which err evenly."""
    series = [math.log(2) ** k / math.factorial(k) for k in range(1, terms + 3)]
    chebyshev = [[1.0], [0.0, 2.0]]  # in 2x
    while len(chebyshev) < len(series):
        chebyshev.append([4 * a - c for a, c in zip([0.0, *chebyshev[-1]], [*chebyshev[-2], 0.0, 0.0])])
    while len(series) >= terms:
        last = chebyshev[len(series) - 1]
        series = [a - series[-1] * c / last[-1] for a, c in zip(series[:-1], last)]
    return [1.0, *series]


def exp2_mantissa(w: Writer, x: Value) -> Value:
    return _polynomial(w, w.binary("sub", x, rounded(w, x)), _exp2_series(_FORMATS[x.type].exp_terms))


def _exp_parts(w: Writer, x: Value, factor: float) -> tuple[Value, Value, Value]:
    """exp(factor x), for a product of 0 or less, as a mantissa, an exponent and in full."""
    power = _at_least(w, w.binary("mul", x, factor * LOG2_E), 2 * LOG_ZERO)
    mantissa, exponent = exp2_mantissa(w, power), rounded(w, power)
    return mantissa, exponent, w.binary("mul", mantissa, two_to(w, exponent, True))


def exp(w: Writer, x: Value) -> Value:
    return _exp_parts(w, x, 1)[2]


def _twice_atanh(w: Writer, s: Value, terms: int) -> Value:
    return w.binary("mul", s, _polynomial(w, w.binary("mul", s, s), [2 / (2 * k + 1) for k in range(terms)]))


def log(w: Writer, x: Value) -> Value:
    """With x = m 2^e and m near 1, log m = 2 atanh((m - 1) / (m + 1))."""
    form = _FORMATS[x.type]
    bits = w.cast("bitcast", x, form.integer)
    root_of_half = (form.bias - 1 << form.digits) + int((math.sqrt(2) - 1) * 2**form.digits)
    power = w.binary("ashr", w.binary("sub", bits, root_of_half), form.digits)
    mantissa = w.cast("bitcast", w.binary("sub", bits, w.binary("shl", power, form.digits)), x.type)
    s = w.binary("div", w.binary("sub", mantissa, 1.0), w.binary("add", mantissa, 1.0))
    result = w.call("fmuladd", w.cast("sitofp", power, x.type), math.log(2), _twice_atanh(w, s, form.log_terms))
    return w.call("fmuladd", x, 0.0, result)  # the bits of NaN would read as a number


def log_of_truth(w: Writer, x: Value) -> Value:
    """The least floats have no exponent to read, until they are scaled up."""
    is_tiny = w.compare("lt", x, 2.0**-64)
    found = log(w, w.select(is_tiny, w.binary("mul", x, 2.0**64), x))
    return w.select(is_tiny, w.binary("sub", found, 64 * math.log(2)), found)


def power(w: Writer, x: Value, p: Value) -> Value:
    """x^p for a positive x. The usual exponents take a branch of their own, which is the same in every case."""
    state, is_vector = [w.vector(x) if x.spread is not Spread.SAME else x], x.spread is not Spread.SAME
    with w.only_if(w.compare("ne", p, 1.0), state):
        state[0] = w.binary("mul", x, x)
        with w.only_if(w.compare("ne", p, 2.0), state):
            scaled = w.binary("mul", w.binary("mul", log(w, x), p), LOG2_E)
            state[0] = w.binary("mul", exp2_mantissa(w, scaled), two_to(w, rounded(w, scaled)))
    assert (state[0].spread is Spread.VECTOR) == is_vector
    return state[0]


class Logistic:
    """The functions of one logit, which share exp(-|x|). `is_negative` tells on which side of 0 it is."""

    def __init__(self, w: Writer, size: Value, is_negative: Value) -> None:
        self.w, self.size, self.is_negative = w, size, is_negative
        self.mantissa, self.exponent, self.odds = _exp_parts(w, size, -1)

    def _share(self, odds: Value) -> Value:
        w = self.w
        larger = w.binary("div", 1.0, w.binary("add", self.odds, 1.0))
        return w.select(self.is_negative, w.binary("mul", odds, larger), larger)

    def sigmoid(self) -> Value:
        return self._share(self.odds)

    def sigmoid_exponent(self) -> Value:
        return self.w.select(self.is_negative, self.exponent, 0.0)

    def sigmoid_mantissa(self) -> Value:
        return self._share(self.mantissa)

    def log_sigmoid(self) -> Value:
        w = self.w
        s = w.binary("div", self.odds, w.binary("add", self.odds, 2.0))
        rest = _twice_atanh(w, s, _FORMATS[s.type].log1p_terms)
        return w.binary("sub", w.select(self.is_negative, w.binary("sub", -0.0, self.size), 0.0), rest)
