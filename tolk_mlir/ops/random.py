"""Random numbers as a pure function of a seed and each element's position, so that they fuse.

The generator is SplitMix64 (Steele, Lea and Flood, 2014): element `i` has the `i + 1`th number that follows
the seed. A seed is a scalar of 64 bits, and serves one draw.
"""

from __future__ import annotations

import math

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Shape, row_major
from tolk_mlir.dialects import tolk
from tolk_mlir.ops.values import Operand, Value, apply, bitcast, iota, lift

_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_DIGITS = {DType.E5M2: 3, DType.E4M3: 4, DType.BF16: 8, DType.F16: 11, DType.F32: 24, DType.F64: 53}


def random_bits(seed: Value, shape: Shape) -> Value:
    counter = iota(shape, row_major(shape, tolk.coordinates(len(shape))) + 1)
    state = bitcast(seed, DType.U64) + bitcast(counter, DType.U64) * _STEP
    for shift, factor in _ROUNDS:
        state = (state ^ apply("shr", state, shift)) * factor
    return state ^ apply("shr", state, 31)


def uniform(seed: Value, shape: Shape, dtype: DType) -> Value:
    """In [0, 1), with as many bits as `dtype` holds exactly."""
    digits = _DIGITS[dtype]
    whole = lift(apply("shr", random_bits(seed, shape), 64 - digits), DType.I32 if digits < 32 else DType.I64)
    return lift(lift(whole, dtype.computed_as) * 2.0**-digits, dtype)


def normal(seed: Value, shape: Shape, dtype: DType) -> Value:
    """By the Box-Muller transform. The angle is drawn from a second stream, which the first one seeds."""
    radius = apply("sqrt", -2 * apply("log", 1 - uniform(seed, shape, dtype.computed_as)))
    angle = uniform(random_bits(~seed, ()), shape, dtype.computed_as) * (2 * math.pi)
    return lift(radius * apply("cos", angle), dtype)


def integers(seed: Value, shape: Shape, low: Operand, high: Operand) -> Value:
    """i64, from `low` up to but without `high`."""
    start = lift(low, DType.I64)
    count = bitcast(lift(high, DType.I64) - start, DType.U64)
    return start + bitcast(random_bits(seed, shape) % count, DType.I64)
