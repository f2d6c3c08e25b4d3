"""Reduces an angle of any size to `r + quadrant * pi / 2`, with `|r|` at most a little over `pi / 4`.

A small angle has multiples of pi / 2 subtracted, in parts (Cody and Waite). A large one, on a branch that is
rarely taken, is multiplied by just those digits of 2 / pi that affect its last two whole bits and its
fraction (Payne and Hanek).
"""

from __future__ import annotations

import math

from tolk_mlir.lowering.builder import Builder, Value
from tolk_mlir.lowering.math.coefficients import PI
from tolk_mlir.lowering.math.floats import Floats, outlined, pieces
from tolk_mlir.lowering.types import F32, F64, I32, I64

_LIMB = 30
_LIMBS = 6
"""No double is within 2**-62 of a quadrant's edge, so 180 bits of 2 / pi leave 60 good ones in `r`."""
_PADDING = 64
"""Zeros in the table before the binary point."""
_WINDOWS = [int(2 / PI * (1 << 32 * word + 64 - _PADDING)) % (1 << 64) for word in range(39)]
"""The 64 bits of 2 / pi from every 32nd position, so that one load holds any limb."""


def reduce_angle(f: Floats, x: Value) -> tuple[Value, Value]:
    """`r`, and integers whose last two bits are the quadrant. `x` is not negative. Infinity gives NaN."""
    b = f.b
    n, quadrant = f.nearest(x, float(2 / PI))
    if b.has_fma:
        limit = 2.0**16 if f.single else 2.0**30
        r = f.subtract_multiple(x, n, pieces(PI / 2, *[f.digits] * 3))
    else:
        # The products must be exact, and singles are too short for that.
        limit, wide = 2.0**13, Floats(b, F64.vector(f.type.lanes), f.hardware)
        angle, count = (b.convert("fpext", value, F64) for value in (x, n))
        r = wide.subtract_multiple(angle, count, pieces(PI / 2, 40, 40, 53))
        r = b.convert("fptrunc", r, f.type.element)
    large = (x > limit) & (x < math.inf)

    def reduce_large() -> tuple[Value, Value]:
        angles, turns = _reduce_lanes(f, f.select(large, x, limit))
        return f.select(large, angles, r), b.select(large, turns, quadrant)

    reduced, quadrants = b.branch(b.any(large), reduce_large, (r, quadrant))
    return reduced, quadrants


def _reduce_lanes(f: Floats, x: Value) -> tuple[Value, Value]:
    b, lanes = f.b, f.type.lanes

    def reduce(lane: Value | int) -> tuple[Value, Value]:
        angle = b.convert("fpext", b.extract(x, lane), F64)
        pair = outlined(b, "tolk_math_reduce_angle", _reduce_double, F64.vector(2), angle)
        r, quadrant = b.extract(pair, 0), b.bitcast(b.extract(pair, 1), I64)
        return (
            (b.convert("fptrunc", r, F32), b.convert("trunc", quadrant, I32)) if f.single else (r, quadrant)
        )

    def merge(lane: Value, angles: Value, quadrants: Value) -> tuple[Value, Value]:
        r, quadrant = reduce(lane)
        here = b.eq(b.const(I32.vector(lanes), tuple(range(lanes))), lane)
        return b.select(here, r, angles), b.select(here, quadrant, quadrants)

    if lanes == 1:
        return reduce(0)
    angles, quadrants = b.loop(0, b.const(I32, lanes), merge, (x, f.bits(x)))
    return angles, quadrants


def _reduce_double(b: Builder) -> Value:
    """`r` and the bits of the quadrant, for a finite double of at least 2**13."""
    f = Floats(b, F64, hardware=False)
    bits, mask = f.bits(b.parameters[0]), (1 << _LIMB) - 1
    low_digits, high_digits = bits & mask, (bits & (1 << f.stored) - 1 | 1 << f.stored) >> _LIMB
    # Earlier digits of 2 / pi would add only whole turns.
    first = (bits >> f.stored) + (_PADDING - 2 - f.bias - f.stored)
    table = b.table("tolk_math_two_over_pi", I64, _WINDOWS, space=int(f.threaded))
    product, carry = [], b.const(I64, 0)
    for limb in reversed(range(_LIMBS)):
        position = first + limb * _LIMB
        digits = b.load(I64, b.offset(table, position >> 5, I64)) << (position & 31) >> 64 - _LIMB
        total = digits * low_digits + carry
        product.append(total & mask)
        carry = digits * high_digits + (total >> _LIMB)
    # The product's top 120 bits, as two signed numbers: in units of 2**-58 and 2**-118 of a quadrant.
    upper, lower = (product[limb] << _LIMB | product[limb - 1] for limb in (-1, -3))
    upper, lower = upper + (lower >> 59), b.binary("ashr", lower << 4, 4)
    quadrant = (upper + (1 << 57)) >> 58
    upper = upper - (quadrant << 58)
    high = b.convert("sitofp", upper, F64)
    lost = b.convert("sitofp", upper - b.convert("fptosi", high, I64), F64)
    high, low = f.exact_sum(high, f.fma(b.convert("sitofp", lower, F64), 2.0**-60, lost))
    unit, unit_low = pieces(PI / 2**59, 53, 53)
    r, error = f.exact_product(high, unit)
    return b.pack([r + f.fma(low, unit, f.fma(high, unit_low, error)), f.from_bits(quadrant)])
