"""Logarithms and inverse hyperbolic functions. All start from `x = m * 2**e`, with `m` in [0.75, 1.5)."""

from __future__ import annotations

import math
from fractions import Fraction

from tolk_mlir.lowering.builder import Operand, Value
from tolk_mlir.lowering.math.coefficients import LN2, LN10
from tolk_mlir.lowering.math.exponential import LOG2_E, ln2_parts
from tolk_mlir.lowering.math.floats import Floats, pieces

_AROUND_ONE_OR_NAN = 0b1111
"""For `getmant`: the interval [0.75, 1.5), with NaN for a negative number but not for -0."""


def decompose(f: Floats, x: Value) -> tuple[Value, Value]:
    """`m` and `e`. Where `x` is not positive and finite, `e` is its logarithm."""
    if f.avx512:
        m = f.masked_instruction("getmant", x, control=_AROUND_ONE_OR_NAN)
        return m, f.masked_instruction("getexp", x) - f.masked_instruction("getexp", m)

    def unusual() -> tuple[Value, Value]:
        tiny = x < f.least_normal
        m, e = _decompose_normal(f, f.select(tiny, x * 2.0**f.digits, x))
        e = f.select(tiny, e - f.digits, e)
        special = f.select(f.b.eq(x, 0.0), -math.inf, f.select(x < 0.0, math.nan, x))
        return m, f.select((x > 0.0) & (x < math.inf), e, special)

    # The addition makes zeros, subnormals, infinities, NaNs and negative numbers the lowest signed integers.
    field = 1 << f.stored
    m, e = f.b.branch(f.b.any(f.bits(x) + field < 2 * field), unusual, _decompose_normal(f, x))
    return m, e


def _decompose_normal(f: Floats, x: Value) -> tuple[Value, Value]:
    three_quarters = (2 * f.bias - 1) << f.stored - 1
    offset = f.bits(x) - three_quarters
    m = f.from_bits((offset & (1 << f.stored) - 1) + three_quarters)
    if f.single:
        return m, f.b.convert("sitofp", f.b.binary("ashr", offset, f.stored), f.type.element)
    # Few targets convert vectors of 64-bit integers, so the exponent becomes the last digits of 2**52.
    biased = (offset + (f.bias << f.stored)) >> f.stored
    return m, f.from_bits(biased | (f.bias + f.stored) << f.stored) - (2.0**f.stored + f.bias)


def _log_near_one(f: Floats, m: Value) -> Value:
    d = m - 1.0
    if f.single:
        return f.fma(d * d, f.polynomial("log1p", d), d)
    # log m = 2 * atanh(s), and 2 * s = d - s * d, so the rounding of s reaches only a small term.
    s = d / (m + 1.0)
    square = s * s
    return f.fma(s, f.fma(square, f.polynomial("log_ratio", square), -d), d)


def log(f: Floats, x: Value) -> Value:
    m, e = decompose(f, x)
    return f.fma(e, float(LN2), _log_near_one(f, m))


def log2(f: Floats, x: Value) -> Value:
    m, e = decompose(f, x)
    return f.fma(_log_near_one(f, m), LOG2_E, e)


def extended_log(f: Floats, x: Value) -> tuple[Value, Value]:
    """A double's logarithm as a sum of two, within about 2**-63. If the first is not finite, it is all."""
    m, e = decompose(f, x)
    d, (below, below_low) = m - 1.0, f.exact_sum(1.0, m)
    s = d / below
    s_low = f.fma(-s, below_low, f.remainder(d, s, below)) / below
    square, square_low = f.exact_product(s, s)
    cube, cube_low = f.exact_product(square, s)
    weight, weight_low = pieces(Fraction(2, 3), 53, 53)
    term, low = f.exact_product(cube, weight)
    low = f.fma(f.fma(square_low, s, cube_low), weight, f.fma(cube, weight_low, low))
    # The derivative of 2 * atanh(s) is 2 * (1 + s**2 + s**4 + ...).
    low = f.fma(s_low + s_low, f.horner(square, (1.0, 1.0, 1.0)), low)
    ln2, ln2_low = ln2_parts(f)
    high, first_error = f.exact_sum(e * ln2, s + s)
    high, second_error = f.exact_sum(high, term)
    low = f.fma(e, ln2_low, low + (first_error + second_error))
    high, low = f.exact_sum(high, f.fma(cube * square, f.polynomial("log_ratio_tail", square), low))
    return f.select(f.abs(e) < math.inf, high, e), low


def log10(f: Floats, x: Value) -> Value:
    """Worked out in more digits than it returns, so that powers of ten give whole numbers."""
    if f.single:
        return f.widened(lambda wide, x: log(wide, x) * float(1 / LN10), x)
    high, low = extended_log(f, x)
    factor, factor_low = pieces(1 / LN10, 53, 53)
    product, error = f.exact_product(high, factor)
    return f.select(
        f.abs(high) < math.inf, product + f.fma(low, factor, f.fma(high, factor_low, error)), high
    )


def _log1p(f: Floats, x: Value, doublings: Operand | None = None) -> Value:
    """`log((1 + x) * 2**doublings)`."""
    total = x + 1.0
    m, e = decompose(f, total)
    lost = f.select(f.abs(e) < f.digits, (x - (total - 1.0)) / total, 0.0)
    return f.fma(e if doublings is None else e + doublings, float(LN2), _log_near_one(f, m) + lost)


def log1p(f: Floats, x: Value) -> Value:
    return f.select(f.b.eq(x, 0.0), x, _log1p(f, x))


def _inverse_hyperbolic(f: Floats, x: Value, argument: Value) -> Value:
    """`log1p(argument)`, or `log(2 * x)` where that is the same and the argument may have overflowed."""
    huge = x > 2.0**f.digits
    return _log1p(f, f.select(huge, x, argument), f.select(huge, 1.0, 0.0))


def asinh(f: Floats, x: Value) -> Value:
    a = f.abs(x)
    return f.copysign(_inverse_hyperbolic(f, a, f.fma(a, a / (f.sqrt(f.fma(a, a, 1.0)) + 1.0), a)), x)


def acosh(f: Floats, x: Value) -> Value:
    d = f.select(x < 1.0, math.nan, x - 1.0)
    return _inverse_hyperbolic(f, x, d + f.sqrt(f.fma(d, d, d + d)))


def atanh(f: Floats, x: Value) -> Value:
    a = f.select(f.abs(x) > 1.0, math.nan, f.abs(x))
    ratio = (a + a) / (1.0 - a)
    return f.copysign(_log1p(f, f.fma(ratio, a, a + a)) * 0.5, x)
