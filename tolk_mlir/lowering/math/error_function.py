"""The error function and its complement."""

from __future__ import annotations

from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.math.coefficients import ERF_PIECES
from tolk_mlir.lowering.math.exponential import LOG2_E, expm1_near_zero, ln2_parts, scale
from tolk_mlir.lowering.math.floats import Floats


def erf(f: Floats, x: Value) -> Value:
    if not f.single:
        a = f.abs(x)
        near_zero = f.fma(x, f.polynomial("erf", x * x), x)
        return f.select(a < 1.0, near_zero, f.copysign(1.0 - _upper_tail(f, f.at_most(a, 6.0)), x))
    if f.avx512:
        a = f.at_most(f.abs(x), 31 / 8)
        center, piece = f.nearest(a, fraction=3)
        return f.copysign(f.horner(a - center, [f.lookup(column, piece) for column in ERF_PIECES]), x)
    # erf = y / sqrt(1 + y**2), where y grows so fast that its errors fade: one polynomial serves every x.
    x = f.clamp(x, -6.0, 6.0)
    y = f.fma(x, f.polynomial("erf_odds", x * x), x)
    if not f.has_units:
        return y / f.sqrt(f.fma(y, y, 1.0))
    # The squares of these two should sum to 1, and one Newton step makes them.
    cosine = f.unit("rsqrt.approx.ftz.f", f.fma(y, y, 1.0))
    sine = y * cosine
    return f.copysign(f.fma(sine * 0.5, f.fma(-cosine, cosine, f.fma(-sine, sine, 1.0)), sine), x)


def erfc(f: Floats, x: Value) -> Value:
    if f.single:
        return f.widened(erfc, x)
    tail = _upper_tail(f, f.at_most(f.abs(x), 27.3))
    return f.select(x < 0.0, 2.0 - tail, tail)


def _upper_tail(f: Floats, x: Value) -> Value:
    """erfc of a double from 0 to 27.3, as `exp(-x**2) * (1 + p) / (1 + 2 * x)` with a small `p`."""
    t = f.fma(x / (x + 4.0), 2.0, -1.0)
    p = f.polynomial("erfc", t)
    below = f.fma(x, 2.0, 1.0)
    ratio = (p + 1.0) / below
    # 1 + p - ratio * (1 + 2 * x), with none of the three roundings above.
    above, above_low = f.exact_sum(1.0, p)
    residual = f.fma(-ratio, x + x - (below - 1.0), f.remainder(above, ratio, below) + above_low)
    square, square_low = f.exact_product(-x, x)
    n, bits = f.nearest(square, LOG2_E, 2 * f.bias)
    growth = expm1_near_zero(f, f.subtract_multiple(square, n, ln2_parts(f)))
    correction = f.fma(ratio, square_low, residual / below)
    return scale(f, ratio + f.fma(ratio, growth, f.fma(correction, growth, correction)), n, bits)
