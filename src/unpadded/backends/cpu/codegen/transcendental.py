"""Vector forms of the common transcendental functions, to within a few units in the last place.

LLVM's own intrinsics become one call of the C library for each lane.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from unpadded.backends.cpu.codegen.values import Type, Value


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    exp_degree: int
    pade_degree: int
    log_terms: int


_FORMATS = {32: _Format(23, 127, 6, 3, 5), 64: _Format(52, 1023, 12, 6, 11)}
_LN2 = math.log(2)
# ln 2 in two parts. The first is short, so its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4


def polynomial(x: Value, coefficients: Sequence[Value | float]) -> Value:
    """Lowest power first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def resized(x: Value, bits: int) -> Value:
    """`x` as floats of so many bits."""
    if bits == x.type.bits:
        return x
    instruction, element = ("fpext", "double") if bits == 64 else ("fptrunc", "float")
    return x.convert(instruction, Type(element, x.type.lanes))


def _bits(x: Value) -> Value:
    return x.convert("bitcast", Type(f"i{x.type.bits}", x.type.lanes))


def _signed_like(result: Value, x: Value) -> Value:
    """Also keeps the sign of -0, which any addition would lose."""
    return result.intrinsic("copysign", x)


def _whole_part(x: Value, factor: float) -> tuple[Value, Value]:
    """`x * factor` rounded, and an integer whose low bits hold that as a biased exponent."""
    form = _FORMATS[x.type.bits]
    # Adding this number leaves no room for a fraction, and so rounds to a whole number.
    shifter = 1.5 * 2**form.fraction_bits + form.bias
    shifted = x.fma(factor, shifter)
    return shifted - shifter, _bits(shifted)


def _reduce(x: Value, degree: int = 0) -> tuple[Value, Value]:
    """`n` and `p` with `exp(x) = 2**n * (1 + p)`. The low bits of `n` hold its biased exponent."""
    n, biased = _whole_part(x, 1 / _LN2)
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    series = _exp_series(degree or _FORMATS[x.type.bits].exp_degree)
    return biased, (r * r).fma(_in_pairs(r, series), r)


def _pade(r: Value, rate: float) -> tuple[Value, Value]:
    """`even` and `odd` with `exp(rate * r) = (even + r * odd) / (even - r * odd)`.

    It is much shorter than a series, for a function that has to divide in any case.
    """
    n, square = _FORMATS[r.type.bits].pade_degree, r * r
    terms = [rate**k * math.comb(n, k) / math.perm(2 * n, k) for k in range(n + 1)]
    return polynomial(square, terms[::2]), polynomial(square, terms[1::2])


def _in_pairs(x: Value, coefficients: Sequence[float]) -> Value:
    """A polynomial in powers of the square, which halves the chain that a step has to wait for."""
    pairs = [polynomial(x, coefficients[at : at + 2]) for at in range(0, len(coefficients), 2)]
    return polynomial(x * x, pairs)


@functools.cache
def _exp_series(degree: int) -> list[float]:
    """`(exp(r) - 1 - r) / r**2` in the reduced range: a longer Taylor series, economised."""
    taylor = np.polynomial.Polynomial([1 / math.factorial(n) for n in range(2, degree + 3)])
    chebyshev = taylor.convert([-_LN2 / 2, _LN2 / 2], np.polynomial.Chebyshev)
    return [float(c) for c in chebyshev.cutdeg(degree - 2).convert(kind=type(taylor)).coef]


def _power_of_two(biased: Value, type: Type) -> Value:
    return (biased << _FORMATS[type.bits].fraction_bits).convert("bitcast", type)


def _clamped(x: Value, beyond: int) -> Value:
    """`x`, kept where the exponent of `exp(x)` is at most `beyond` past the normal range."""
    bias = _FORMATS[x.type.bits].bias
    return x.at_least((1 - bias - beyond) * _LN2).at_most((bias + beyond) * _LN2)


def exp(x: Value) -> Value:
    # The power of two is applied in halves, since by itself it may overflow when the result won't.
    form = _FORMATS[x.type.bits]
    shifted, p = _reduce(_clamped(x, form.fraction_bits + 2))
    twice_biased = shifted + form.bias
    half = twice_biased >> 1
    scale = _power_of_two(half, x.type)
    return p.fma(scale, scale) * _power_of_two(twice_biased - half, x.type)


def sigmoid(x: Value) -> Value:
    # One past the normal range, the power of two is exactly 0 or infinity.
    bias = _FORMATS[x.type.bits].bias
    x = x.at_least(-(bias + 1) * _LN2).at_most(bias * _LN2)
    n, biased = _whole_part(x, -1 / _LN2)
    r = n.fma(_LN2_LOW, n.fma(_LN2_HIGH, x))
    even, odd = _pade(r, 1)
    above, below = r.fma(odd, even), (-r).fma(odd, even)
    return above / below.fma(_power_of_two(biased, x.type), above)


def _expm1_in_range(x: Value) -> Value:
    shifted, p = _reduce(x)
    scale = _power_of_two(shifted, x.type)
    return p.fma(scale, scale - 1)


def expm1(x: Value) -> Value:
    # e^x - 1 = (e^(x/2) - 1) (e^(x/2) + 1), whose factors cannot overflow too early.
    half = _expm1_in_range(_clamped(x * 0.5, 0))
    return _signed_like(half * (half + 2), x)


def tanh(x: Value) -> Value:
    size = x.intrinsic("fabs").at_most(20)
    n, biased = _whole_part(size, 2 / _LN2)
    r = n.fma(-_LN2 / 2, size)  # its error grows with `n`, but counts for less and less
    even, odd = _pade(r, 2)
    odd, half = r * odd, _power_of_two(biased, x.type).fma(0.5, -0.5)
    # Half of `expm1(2 * size)` is `grown / (even - odd)`, with no cancellation near zero.
    grown = half.fma(even, half.fma(odd, odd))
    return _signed_like(grown / (grown + (even - odd)), x)


def _mantissa_and_exponent(x: Value) -> tuple[Value, Value]:
    """`x = m * 2**e`, with `m` between the square roots of 1/2 and of 2."""
    form, type = _FORMATS[x.type.bits], x.type
    is_denormal = x < 2.0 ** (1 - form.bias)
    bits = _bits(is_denormal.select(x * 2.0**form.fraction_bits, x))
    e = (bits - _bits(x.like(math.sqrt(0.5)))) >> form.fraction_bits
    m = (bits - (e << form.fraction_bits)).convert("bitcast", type)
    return m, e.convert("sitofp", type) - is_denormal.select(x.like(form.fraction_bits), 0)


def _log_series(terms: int) -> list[float]:
    """`log((1 + s) / (1 - s)) / s`, in powers of the square of `s`."""
    return [2 / (2 * term + 1) for term in range(terms)]


def log(x: Value) -> Value:
    m, exponent = _mantissa_and_exponent(x)
    s = (m - 1) / (m + 1)
    series = polynomial(s * s, _log_series(_FORMATS[x.type.bits].log_terms))
    result = exponent.fma(_LN2_HIGH, s.fma(series, exponent * _LN2_LOW))
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return _signed_like(log(rounded) + lost.eq(lost).select(lost, 0), x)


def power(base: Value, exponent: Value) -> Value:
    """For finite float32 with a positive base. The logarithm's error grows, so it is in float64,
    but the series are only as long as the result needs."""
    m, e, y = (resized(x, 64) for x in (*_mantissa_and_exponent(base), exponent))
    s = (m - 1) / (m + 1)
    logarithm = s.fma(_in_pairs(s * s, _log_series(6)), e * _LN2)
    shifted, p = _reduce(_clamped(logarithm * y, 0), _FORMATS[32].exp_degree)
    scale = _power_of_two(shifted, p.type)
    return resized(p.fma(scale, scale), 32)


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """A near-best polynomial for `function`, in the distance from the middle of the range."""
    middle, radius = (low + high) / 2, (high - low) / 2
    fitted = np.polynomial.Chebyshev.interpolate(
        lambda points: np.array([function(middle + p) for p in points]), degree, [-radius, radius]
    )
    return [float(c) for c in fitted.convert(kind=np.polynomial.Polynomial).coef]


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_erfc(x: float) -> float:
    return math.log(math.erfc(x))


def erf(x: Value) -> Value:
    """For float32 only."""
    near = x * polynomial(x * x - 0.5, _fit(_erf_over_x, 0, 1, 6))
    size = x.intrinsic("fabs").at_most(4)
    far = -_expm1_in_range(polynomial(size.at_least(1) - 2.5, _fit(_log_erfc, 1, 4, 9)))
    return (size < 1).select(near, _signed_like(far, x))
