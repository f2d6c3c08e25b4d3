"""Elementwise ops. Narrow floats are computed in f32, where a Python number keeps its digits."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx.node import map_arg

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.frontends.torch.aten.registry import Result, dtype_of, lowers
from tolk_mlir.ops import elementwise, nn
from tolk_mlir.ops.elementwise import isnan
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.reductions import combiner
from tolk_mlir.ops.values import Operand, Value, apply, lift, where

_SAME_NAME = (
    "abs neg floor ceil trunc sqrt exp exp2 expm1 log log2 log10 log1p tanh erf erfc sin cos tan asin "
    "acos atan sinh cosh asinh acosh atanh cbrt atan2 hypot copysign fmod gcd"
)
_RENAMED = {
    "maximum": "max",
    "minimum": "min",
    "remainder": "mod",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_not": "not",
}


def as_type(item: Operand, dtype: DType) -> Value:
    """An integer that is too large for `dtype` wraps."""
    return lift(dtype.scalar(item) if type(item) is int and dtype.is_integer else item, dtype)


def _operator(name: str, out: Result, *operands: Operand) -> Value:
    # A graph op on a narrow type is rounded once too, and saves the casts.
    narrow = all(type(item) is Value and item.dtype is out.dtype for item in operands)
    dtype = out.dtype if narrow else out.wide
    if dtype is DType.BOOL and name in ("add", "mul"):
        name = combiner(name, dtype)
    elif not dtype.is_float and name in ("floor", "ceil", "trunc", "rint"):
        return lift(operands[0])
    return apply(name, *(as_type(item, dtype) for item in operands))


def _compare(name: str, out: Result, x: Operand, y: Operand) -> Value:
    examples: Any = map_arg(out.node.args, lambda node: node.meta["val"])
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    dtype = dtype_of(elementwise_dtypes(*examples, type_promotion_kind=kind)[1])
    return apply(name, as_type(x, dtype), as_type(y, dtype))


def _logical(name: str, out: Result, *operands: Value) -> Value:
    return apply(name, *(lift(item, DType.BOOL) for item in operands))


def _simple(names: str, function: Callable[..., Value]) -> None:
    lowers(names)(lambda out, *operands, **options: function(*operands, **options))


for _torch, _ours in {**{name: name for name in _SAME_NAME.split()}, **_RENAMED, "mul": "mul"}.items():
    lowers(f"{_torch} prims.{_torch}")(partial(_operator, _ours))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(f"{_name} prims.{_name}")(partial(_compare, _name))
for _name in ("and", "or", "xor", "not"):
    lowers(f"logical_{_name}")(partial(_logical, _name))
lowers("round.default prims.round")(partial(_operator, "rint"))
lowers("bitwise_left_shift __lshift__ prims.shift_left")(partial(_operator, "shl"))
lowers("bitwise_right_shift __rshift__ prims.shift_right_arithmetic")(partial(_operator, "shr"))
lowers("floor_divide")(partial(_operator, "floordiv"))

_simple("isnan", isnan)
_simple("isinf", elementwise.isinf)
_simple("prims.isfinite", elementwise.isfinite)
_simple("signbit prims.signbit", elementwise.signbit)
_simple("relu", nn.relu)
_simple("silu", nn.silu)
_simple("gelu", nn.gelu)


@lowers("sigmoid")
def _sigmoid(out: Result, x: Value) -> Value:
    return nn.sigmoid(lift(x, out.dtype))


@lowers("rsqrt prims.rsqrt")
def _rsqrt(out: Result, x: Value) -> Value:
    return elementwise.rsqrt(lift(x, out.dtype))


@lowers("reciprocal prims.reciprocal")
def _reciprocal(out: Result, x: Value) -> Value:
    return 1 / lift(x, out.wide)


def _scaled(out: Result, x: Operand, alpha: Operand) -> Operand:
    return (
        x if alpha == 1 else apply(combiner("mul", out.wide), as_type(x, out.wide), as_type(alpha, out.wide))
    )


@lowers("add prims.add")
def _add(out: Result, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return _operator("add", out, x, _scaled(out, y, alpha))


@lowers("sub prims.sub")
def _sub(out: Result, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return _operator("sub", out, x, _scaled(out, y, alpha))


@lowers("prims.fma")
def _fma(out: Result, x: Operand, y: Operand, z: Operand) -> Value:
    """It stands for `addcmul` and its like, which may round the product or not."""
    return _operator("add", out, _scaled(out, x, y), z)


@lowers("div true_divide prims.div")
def _div(out: Result, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _operator("floordiv", out, x, y)
    if out.dtype.is_float:
        quotient = _operator("div", out, x, y)
        return quotient if rounding_mode is None else apply("trunc", lift(quotient, out.dtype))
    x, y = as_type(x, out.dtype), as_type(y, out.dtype)
    return apply("floordiv", x - apply("fmod", x, y), y)


@lowers("pow prims.pow")
def _pow(out: Result, x: Operand, y: Operand) -> Value:
    if out.dtype is DType.BOOL:
        return lift(x, DType.BOOL) | ~lift(y, DType.BOOL)
    base = as_type(x, out.wide)
    if y == -0.5:
        return elementwise.rsqrt(base)
    return elementwise.power(base, y if type(y) in (int, float) else as_type(y, out.wide))


@lowers("nextafter prims.nextafter")
def _nextafter(out: Result, x: Value, y: Value) -> Value:
    return apply("nextafter", lift(x, out.dtype), lift(y, out.dtype))


@lowers("sign prims.sign")
def _sign(out: Result, x: Value) -> Value:
    """NaN gives 0."""
    return x if x.dtype is DType.BOOL else lift(x > 0, x.dtype) - lift(x < 0, x.dtype)


def _ignoring_nan(name: str, out: Result, x: Value, y: Value) -> Value:
    x, y = lift(x, out.dtype), lift(y, out.dtype)
    return where(isnan(x), y, where(isnan(y), x, apply(name, x, y)))


lowers("fmax prims.fmax")(partial(_ignoring_nan, "max"))
lowers("fmin prims.fmin")(partial(_ignoring_nan, "min"))


@lowers("clamp clamp_min")
def _clamp(out: Result, x: Value, min: Operand = None, max: Operand = None) -> Value:
    def bound(limit: Operand) -> Value | None:
        if type(limit) is int and out.dtype.is_integer:
            limit = sorted([out.dtype.lowest, limit, out.dtype.highest])[1]
        return None if limit is None else lift(limit, out.dtype)

    return elementwise.clip(lift(x, out.dtype), bound(min), bound(max))


@lowers("clamp_max")
def _clamp_max(out: Result, x: Value, max: Operand) -> Value:
    return _clamp(out, x, None, max)


@lowers("where.self prims.where")
def _where(out: Result, condition: Value, x: Operand, y: Operand) -> Value:
    return where(condition, as_type(x, out.dtype), as_type(y, out.dtype))


@lowers("masked_fill")
def _masked_fill(out: Result, x: Value, mask: Value, value: Operand) -> Value:
    return _where(out, mask, value, x)


@lowers("logaddexp")
def _logaddexp(out: Result, x: Value, y: Value, base: float = math.e) -> Value:
    return elementwise.logaddexp(lift(x, out.dtype), lift(y, out.dtype), base)


lowers("logaddexp2")(partial(_logaddexp, base=2.0))


@lowers("round.decimals")
def _round_decimals(out: Result, x: Value, decimals: int) -> Value:
    if not x.dtype.is_float:
        refuse("op", "round with decimals takes only floats")
    wide, scale = lift(x, out.wide), 10.0 ** abs(decimals)
    return apply("rint", wide * scale) / scale if decimals >= 0 else apply("rint", wide / scale) * scale


@lowers("angle")
def _angle(out: Result, x: Value) -> Value:
    return where(isnan(x), lift(x, out.dtype), lift(x < 0, out.dtype) * math.pi)
