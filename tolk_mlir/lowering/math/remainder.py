"""Remainders and floor division of floats, with the same bits as NumPy's."""

from __future__ import annotations

import math

from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.math.floats import Floats


def fmod(f: Floats, x: Value, y: Value) -> Value:
    """Long division, in steps so short that each subtraction is exact. Ordinary operands take one step."""
    b, divisor, fraction = f.b, f.abs(y), (1 << f.stored) - 1
    step = f.digits - 3 if b.has_fma else f.digits // 2 - 3
    normal = f.select(divisor < f.least_normal, divisor * 2.0**f.digits, divisor)
    digits = f.from_bits(f.bits(normal) & fraction | (f.bias - step) << f.stored)

    def divide(rest: Value) -> tuple[Value, list[Value]]:
        shifted = f.from_bits(f.bits(rest) & ~fraction) * digits
        part = f.select(shifted > divisor, shifted, divisor)
        quotient = f.apply("trunc", rest / part)
        left = rest
        for piece in (part,) if b.has_fma else f.halves(part):
            left = f.fma(-quotient, piece, left)
        # The quotient may have been rounded up to a whole number.
        rest = f.select(rest >= divisor, f.select(left < 0.0, left + part, left), rest)
        return b.any(rest >= divisor), [rest]

    defined = (f.abs(x) < math.inf) & (divisor > 0.0)
    return f.copysign(b.repeat([f.select(defined, f.abs(x), math.nan)], divide)[0], x)


def _wraps(f: Floats, rest: Value, y: Value) -> Value:
    """Whether the remainder of truncating division is not that of floor division."""
    return f.b.ne(rest, 0.0) & ((rest < 0.0) ^ (y < 0.0))


def mod(f: Floats, x: Value, y: Value) -> Value:
    rest = fmod(f, x, y)
    return f.copysign(f.select(_wraps(f, rest, y), rest + y, rest), y)


def floordiv(f: Floats, x: Value, y: Value) -> Value:
    rest = fmod(f, x, y)
    quotient = (x - rest) / y - f.select(_wraps(f, rest, y), 1.0, 0.0)
    whole = f.apply("floor", quotient)
    whole = f.select(quotient - whole > 0.5, whole + 1.0, whole)
    return f.select(f.b.eq(y, 0.0), x / y, f.copysign(whole, x / y))
