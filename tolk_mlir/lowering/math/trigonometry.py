"""Circular functions and their inverses."""

from __future__ import annotations

import math

from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.math.coefficients import PI
from tolk_mlir.lowering.math.floats import Floats, pieces
from tolk_mlir.lowering.math.quadrants import reduce_angle


def _sine(f: Floats, r: Value, quadrant: Value) -> Value:
    """`sin(r + quadrant * pi / 2)`."""
    square = r * r
    cosine = f.fma(square, f.polynomial("cos", square), 1.0)
    value = f.select(quadrant << f.type.bits - 1 < 0, cosine, f.odd_series("sin", r, square))
    return f.flip(value, quadrant << f.type.bits - 2)


def sin(f: Floats, x: Value) -> Value:
    return f.flip(_sine(f, *reduce_angle(f, f.abs(x))), f.bits(x))


def cos(f: Floats, x: Value) -> Value:
    r, quadrant = reduce_angle(f, f.abs(x))
    return _sine(f, r, quadrant + 1)


def tan(f: Floats, x: Value) -> Value:
    r, quadrant = reduce_angle(f, f.abs(x))
    t = f.odd_series("tan", r)
    return f.flip(f.select(quadrant << f.type.bits - 1 < 0, -1.0 / t, t), f.bits(x))


def _add_eighths(f: Floats, eighths: Value, angle: Value) -> Value:
    """`angle` plus up to four eighths of a turn."""
    high, low = pieces(PI / 4, f.digits - 2, f.digits)
    return f.fma(eighths, high, f.fma(eighths, low, angle))


def _arcsine_parts(f: Floats, x: Value) -> tuple[Value, Value]:
    """Whether `|x| > 1/2`; and if so `acos |x|`, by the half-angle formula, and otherwise `asin |x|`."""
    a = f.abs(x)
    outer = a > 0.5
    square = f.select(outer, f.fma(a, -0.5, 0.5), a * a)
    angle = f.odd_series("asin", f.select(outer, f.sqrt(square), a), square)
    return outer, f.select(outer, angle + angle, angle)


def asin(f: Floats, x: Value) -> Value:
    outer, angle = _arcsine_parts(f, x)
    return f.copysign(f.select(outer, _add_eighths(f, f.const(2.0), -angle), angle), x)


def acos(f: Floats, x: Value) -> Value:
    outer, angle = _arcsine_parts(f, x)
    angle = f.copysign(angle, x)
    eighths = f.select(outer, f.select(x < 0.0, 4.0, 0.0), 2.0)
    return _add_eighths(f, eighths, f.select(outer, angle, -angle))


def atan2(f: Floats, y: Value, x: Value) -> Value:
    """The nearest axis or diagonal, plus the angle from it, whose tangent is at most 1/2."""
    steep = f.abs(y) > f.abs(x)
    short, long = f.select(steep, f.abs(x), f.abs(y)), f.select(steep, f.abs(y), f.abs(x))
    diagonal = (short + short > long) | f.b.eq(short, math.inf)
    # Halving keeps the sum finite.
    factor = f.select(long > 1.0, 0.5, 1.0)
    above = f.select(diagonal, (short - long) * factor, short)
    below = f.select(diagonal, f.fma(short, factor, long * factor), long)
    angle = f.odd_series("atan", f.select(f.b.eq(short, long), 0.0, above / below))
    eighths = f.select(diagonal, 1.0, 0.0)
    for mirrored, about in ((steep, 2.0), (f.bits(x) < 0, 4.0)):
        eighths, angle = f.select(mirrored, about - eighths, eighths), f.select(mirrored, -angle, angle)
    return f.copysign(_add_eighths(f, eighths, angle), y)


def atan(f: Floats, x: Value) -> Value:
    return atan2(f, x, f.const(1.0))
