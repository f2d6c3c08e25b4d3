"""Powers and roots of floats. A result that the type can hold exactly comes out exact."""

from __future__ import annotations

import math

from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.math.exponential import LOG2_E, expm1_near_zero, in_range, ln2_parts, scale
from tolk_mlir.lowering.math.floats import Floats
from tolk_mlir.lowering.math.logarithm import decompose, extended_log, log


def power(f: Floats, x: Value, y: Value) -> Value:
    """Common constant exponents take a few instructions."""
    match y.constant:
        case 0.0:
            return f.const(1.0)
        case 1.0:
            return x
        case 2.0:
            return x * x
        case 3.0:
            return x * x * x
        case 4.0:
            return (x * x) * (x * x)
        case -1.0:
            return 1.0 / x
        case 0.5 | -0.5:
            root = f.select(f.b.eq(x, -math.inf), math.inf, f.sqrt(x + 0.0))
            return root if y.constant > 0 else 1.0 / root
    return f.call(any_power, x, y)


def any_power(f: Floats, x: Value, y: Value) -> Value:
    a = f.abs(x)
    magnitude = f.widened(_single_power, a, y) if f.single else _double_power(f, a, y)
    magnitude = f.select(f.b.eq(y, 0.0) | f.b.eq(a, 1.0), 1.0, magnitude)
    whole = f.b.eq(f.apply("rint", y), y)
    odd = whole & f.b.ne(f.apply("rint", y * 0.5), y * 0.5)
    undefined = (x < 0.0) & (x > -math.inf) & ~whole
    return f.select(undefined, math.nan, f.select(odd, f.copysign(magnitude, x), magnitude))


def _single_power(wide: Floats, x: Value, y: Value) -> Value:
    exponent = wide.clamp(log(wide, x) * y, -120.0, 120.0)
    n, bits = wide.nearest(exponent, LOG2_E, wide.bias)
    return (expm1_near_zero(wide, wide.fma(n, -1 / LOG2_E, exponent)) + 1.0) * wide.power_of_two(bits)


def _double_power(f: Floats, x: Value, y: Value) -> Value:
    """`exp(y * log x)`, with the exponent held as a sum of two doubles."""
    logarithm, logarithm_low = extended_log(f, x)
    unbounded, low = f.exact_product(logarithm, y)
    exponent = in_range(f, unbounded)
    low = f.select(f.b.eq(exponent, unbounded), f.fma(logarithm_low, y, low), 0.0)
    n, bits = f.nearest(exponent, LOG2_E, 2 * f.bias)
    ln2, ln2_low = ln2_parts(f)
    r, r_low = f.exact_sum(f.fma(n, -ln2, exponent), f.fma(n, -ln2_low, low))
    head, error = f.exact_sum(1.0, r)
    return scale(f, head + f.fma(r * r, f.polynomial("expm1", r), f.fma(r_low, head, error)), n, bits)


def cbrt(f: Floats, x: Value) -> Value:
    """Newton's method on `m` in [0.375, 3), where `|x| = m * 8**n`."""
    m, e = decompose(f, f.abs(x))
    n, bits = f.nearest(e, 1 / 3, f.bias)
    m = m * f.power_of_two(f.nearest(f.fma(n, -3.0, e), bias=f.bias)[1])
    root = f.polynomial("cbrt", m)
    for _ in range(1 if f.single else 2):
        root = f.fma(m / (root * root) - root, 1 / 3, root)
    square, square_low = f.exact_product(root, root)
    root = f.fma(f.fma(-square_low, root, f.remainder(m, square, root)) / square, 1 / 3, root)
    return f.select(f.abs(e) < math.inf, f.copysign(root * f.power_of_two(bits), x), x)


def hypot(f: Floats, x: Value, y: Value) -> Value:
    """Scaled by a power of two where the squares would overflow or underflow."""
    x, y = f.abs(x), f.abs(y)
    limit, step = (2.0**50, 2.0**90) if f.single else (2.0**400, 2.0**720)
    huge, tiny = x + y > limit, x + y < 1 / limit
    factor = f.select(huge, 1 / step, f.select(tiny, step, 1.0))
    inverse = f.select(huge, step, f.select(tiny, 1 / step, 1.0))
    u, v = x * factor, y * factor
    infinite = f.b.eq(x, math.inf) | f.b.eq(y, math.inf)
    return f.select(infinite, math.inf, f.sqrt(f.fma(u, u, v * v)) * inverse)
