"""PTX's types as NumPy dtypes, and arithmetic that rounds exactly once.

Whatever is narrower than f64 is computed in f64 and *rounded to odd*: an inexact result takes the neighbour
whose last bit is set. Rounding that again, to a format at least two bits shorter, equals rounding the exact
value.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Type = np.dtype[Any]

UNSIGNED: dict[int, Type] = {1: np.dtype(bool)} | {
    bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)
}
TYPES: dict[str, Type] = {
    **{
        f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
        for letter, kind in ("bu", "uu", "si")
        for bits in (8, 16, 32, 64)
    },
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    "pred": np.dtype(bool),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "tf32": np.dtype("f4"),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    **dict.fromkeys(("f16x2", "bf16x2", "s16x2", "u16x2"), np.dtype("u4")),
    **dict.fromkeys(("e4m3x2", "e5m2x2"), np.dtype("u2")),
}

# Significant bits, the exponent of the least subnormal, and the greatest finite value.
_FORMATS = {
    "f16": (11, -24, 65504.0),
    "bf16": (8, -133, 255 * 2.0**120),
    "tf32": (11, -136, 2047 * 2.0**117),
    "f32": (24, -149, (2**24 - 1) * 2.0**104),
    "e4m3": (4, -9, 448.0),
    "e5m2": (3, -16, 57344.0),
}
TO_INTEGER: dict[str, Any] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda value: np.trunc(value + np.copysign(0.5, value)),
}


def bits_of(dtype: Type) -> int:
    return 1 if dtype.kind == "b" else dtype.itemsize * 8


def unsigned(value: Array) -> Array:
    return value.view(UNSIGNED[value.itemsize * 8])


def wide(value: Array) -> Array:
    return value.astype(np.float64)


def rounded(value: Array, name: str, mode: str = "rn", *, finite: bool = False) -> Array:
    """`value`, which is exact or rounded to odd, in the format `name`. `finite` clamps instead of
    overflowing."""
    direct = name in ("f16", "f32") or (name == "bf16" and value.itemsize <= 4)
    if name == "f64" or (direct and mode == "rn" and not finite):
        return value.astype(TYPES[name])
    precision, least, greatest = _FORMATS[name]
    value = wide(value)
    quantum = np.ldexp(1.0, np.maximum(np.frexp(value)[1] - precision, least))
    result = TO_INTEGER[mode](value / quantum) * quantum
    low = -greatest if finite or mode in ("rz", "rp") else -np.inf
    high = greatest if finite or mode in ("rz", "rm") else np.inf
    result = np.where(result > greatest, high, np.where(result < -greatest, low, result))
    return (result if finite else np.where(np.isinf(value), value, result)).astype(TYPES[name])


def canonical(value: Array) -> Array:
    """`value` with each NaN as a GPU makes it, every bit set but the sign. f64 keeps payloads."""
    if value.itemsize == 8 or (value.itemsize == 4 and not math.isnan(value.dot(value))):
        return value
    pattern = (1 << value.itemsize * 8 - 1) - 1
    return np.where(np.isnan(value), pattern, unsigned(value)).view(value.dtype)


def smallest_normal(dtype: Type) -> Any:
    return np.array(2.0**-126, dtype) if dtype == TYPES["bf16"] else np.finfo(dtype).smallest_normal


def flushed(value: Array) -> Array:
    tiny = np.abs(value) < smallest_normal(value.dtype)
    return np.where(tiny, np.copysign(np.zeros_like(value), value), value)


def _two_sum(left: Array, right: Array) -> tuple[Array, Array]:
    total = left + right
    part = total - left
    return total, (left - (total - part)) + (right - part)


def to_odd(nearest: Array, error: Array) -> Array:
    """Round `nearest + error` to odd."""
    move = (error != 0) & np.isfinite(error) & (nearest.view(np.int64) & 1 == 0)
    return np.where(move, np.nextafter(nearest, np.copysign(np.inf, error)), nearest)


def odd_sum(left: Array, right: Array, mode: str = "rn") -> Array:
    if mode == "rm":  # An exact zero is negative in this mode alone.
        return -odd_sum(-left, -right)
    total = left + right
    # Only a sum that lands on a short value can mislead the second rounding.
    if (total.view(np.int64) & 0x0FFFFFFF).all():
        return total
    return to_odd(*_two_sum(left, right))


def odd_integer(value: Array) -> Array:
    if value.itemsize < 8:
        return wide(value)
    return odd_sum(wide(value >> 32) * 2.0**32, wide(value & 0xFFFFFFFF))


def _halves(value: Array) -> tuple[Array, Array]:
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def fused_f64(left: Array, right: Array, addend: Array) -> Array:
    """`left * right + addend` rounded once, by Dekker's product and Boldo and Melquiond's sum of three."""
    left, right, addend = np.broadcast_arrays(left, right, addend)
    product = left * right
    (a, b), (c, d) = _halves(left), _halves(right)
    total, error = _two_sum(addend, product)
    tail = to_odd(*_two_sum(error, ((a * c - product) + a * d + b * c) + b * d))
    result = np.where(tail == 0, total, total + tail)
    # Those identities fail where a step overflows or underflows.
    doubtful = ~np.isfinite(result) | (np.abs(product) < 2.0**-900)
    if doubtful.any():
        ordinary = np.isfinite(left) & np.isfinite(right) & (left != 0) & (right != 0)
        result = np.where(doubtful, np.where(ordinary, addend, product + addend), result)
        for at in np.flatnonzero(doubtful & ordinary & np.isfinite(addend)):
            exact = Fraction(left[at]) * Fraction(right[at]) + Fraction(addend[at])
            overflows = abs(exact) >= 2**1024 - 2**970
            result[at] = (math.inf if exact > 0 else -math.inf) if overflows else float(exact)
    return result
