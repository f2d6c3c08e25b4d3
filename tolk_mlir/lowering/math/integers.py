"""Functions that are worked out on integers: powers, greatest common divisors, and a float's neighbour."""

from __future__ import annotations

import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.lowering.builder import Builder, Value


def power(b: Builder, dtype: DType, base: Value, exponent: Value) -> Value:
    """By repeated squaring, wrapping. A negative exponent gives 0, unless the base is 1 or -1."""
    one = b.const(base.type, 1)
    if isinstance(exponent.constant, int) and exponent.constant >= 0:
        result = one
        for digit in f"{exponent.constant:b}":
            result = result * result * (base if digit == "1" else one)
        return result

    def step(result: Value, square: Value, rest: Value) -> tuple[Value, list[Value]]:
        result = b.select(b.ne(rest & 1, 0), result * square, result)
        return b.any(b.ne(rest >> 1, 0)), [result, square * square, rest >> 1]

    if dtype.is_unsigned:
        return b.repeat([one, base, exponent], step)[0]
    negative = exponent < 0
    start = b.select(negative & b.ne(base, 1) & b.ne(base, -1), 0, one)
    return b.repeat([start, base, b.select(negative, exponent & 1, exponent)], step)[0]


def gcd(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    """Euclid's algorithm on the magnitudes."""

    def step(x: Value, y: Value) -> tuple[Value, list[Value]]:
        done = b.eq(y, 0)
        rest = b.binary("urem", x, b.select(done, 1, y))
        return b.any(b.ne(rest, 0)), [b.select(done, x, y), rest]

    return b.repeat([b.select(v < 0, -v, v) if dtype.is_signed else v for v in (x, y)], step)[0]


def nextafter(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    """For every float type, whether it is held as a float or as its bits."""
    start, goal = (b.bitcast(v, x.type.as_integer) for v in (x, y))
    sign = 1 << dtype.bits - 1
    infinity = int(np.array(np.inf, dtype.numpy).view(f"u{dtype.itemsize}"))
    size, goal_size = start & sign - 1, goal & sign - 1
    inward = (size > goal_size) | (start ^ goal < 0)
    moved = b.select(b.eq(size, 0), goal & sign | 1, b.select(inward, start - 1, start + 1))
    stays = b.eq(start, goal) | b.eq(size | goal_size, 0) | (goal_size > infinity)
    return b.bitcast(b.select(size > infinity, start, b.select(stays, goal, moved)), x.type)
