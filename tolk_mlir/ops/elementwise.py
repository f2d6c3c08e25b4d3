"""Elementwise functions that are compositions of the scalar operators."""

from __future__ import annotations

import math

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.ops.values import (
    Operand,
    Value,
    apply,
    bitcast,
    default_dtype,
    fit,
    is_weak,
    lift,
    promoted,
    where,
)

LONGEST_PRODUCT = 4
"""Up to this power, repeated squaring of a float stays within the error allowed to `pow`."""


def widened(x: Operand) -> tuple[Value, DType]:
    """`x` as a float of 32 bits or more, and the type that a composite rounds its result to."""
    value = lift(x)
    dtype = value.dtype if value.dtype.is_float else default_dtype(float)
    return lift(value, dtype.computed_as), dtype


def power(x: Operand, exponent: Operand) -> Value:
    """`x ** exponent`. Small constant exponents become products, and 0.5 a square root."""
    if type(exponent) not in (bool, int, float):
        return apply("pow", x, exponent)
    x = x if is_weak(x) else lift(x)
    dtype = promoted([x, exponent])
    base = lift(x, dtype)
    if exponent == 0:
        return fit(1, dtype, base.shape)
    if exponent == 0.5:
        return apply("sqrt", base)
    if dtype.is_integer and exponent > 0:
        return _multiplied(base, int(exponent))
    if not dtype.is_float or exponent not in (-2, -1, -0.5, *range(LONGEST_PRODUCT + 1)):
        return apply("pow", base, exponent)
    wide = lift(base, dtype.computed_as)
    if exponent == -0.5:
        return lift(where(apply("eq", wide, -math.inf), 0.0, 1 / abs(apply("sqrt", wide))), dtype)
    return lift(_multiplied(wide if exponent > 0 else 1 / wide, abs(int(exponent))), dtype)


def _multiplied(base: Value, count: int) -> Value:
    if count == 1:
        return base
    half = _multiplied(base, count // 2)
    return half * half * base if count % 2 else half * half


def isnan(x: Operand) -> Value:
    value = lift(x)
    return apply("ne", value, value) if value.dtype.is_float else fit(False, DType.BOOL, value.shape)


def isinf(x: Operand) -> Value:
    value = lift(x)
    return apply("eq", abs(value), math.inf) if value.dtype.is_float else isnan(value)


def isfinite(x: Operand) -> Value:
    value = lift(x)
    if value.dtype is DType.E4M3:
        return ~isnan(value)
    return abs(value) < math.inf if value.dtype.is_float else fit(True, DType.BOOL, value.shape)


def signbit(x: Operand) -> Value:
    value = lift(x)
    return (bitcast(value, DType(f"i{value.dtype.bits}")) if value.dtype.is_float else value) < 0


def sign(x: Operand) -> Value:
    """-1, 0, 1 or NaN."""
    value = lift(x)
    positive = where(value > 0, 1, abs(value))
    return positive if value.dtype.is_unsigned else where(value < 0, -1, positive)


def clip(x: Operand, low: Operand = None, high: Operand = None) -> Value:
    value = lift(x) if low is None else apply("max", x, low)
    return value if high is None else apply("min", value, high)


def logaddexp(x: Operand, y: Operand, base: float = math.e) -> Value:
    """`log(base**x + base**y)` to that base, without overflow."""
    (left, dtype), (right, _) = (widened(lift(item, promoted([x, y]))) for item in (x, y))
    # Equal infinities have no difference.
    gap = where(apply("eq", left, right), 0.0, -abs(left - right))
    if base == math.e:
        excess = apply("log1p", apply("exp", gap))
    else:
        excess = apply("log1p", apply("exp2", gap * math.log2(base))) * (1 / math.log(base))
    return lift(apply("max", left, right) + excess, dtype)


def rsqrt(x: Operand) -> Value:
    value, dtype = widened(x)
    return lift(1 / apply("sqrt", value), dtype)
