"""Constants, casts, arithmetic and activations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.onnx.model import Array
from tolk_mlir.onnx.operators.registry import (
    CONVERTERS,
    choice,
    converts,
    element_type,
    floats,
    integer,
    literal,
    version,
)
from tolk_mlir.ops import elementwise, nn
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.movement import expand_dims, reshape
from tolk_mlir.ops.values import Operand, Value, apply, bitcast, constant, full, lift, where


@converts("Constant")
def _constant(
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    **strings: Any,
) -> Value:
    if strings:
        refuse("dtype", "the element type string is not supported")
    forms = [(value, None), (sparse_value, None), (value_int, "i8"), (value_ints, "i8")]
    forms += [(value_float, "f4"), (value_floats, "f4")]  # type: ignore[list-item]
    (array,) = (np.asarray(item, dtype) for item, dtype in forms if item is not None)
    return constant(array, copy=False)


def converted(x: Value, dtype: DType, saturate: int) -> Value:
    """Only a float of 8 bits saturates."""
    if saturate and dtype.is_float and dtype.bits == 8 and x.dtype is not dtype:
        largest = float(ml_dtypes.finfo(dtype.numpy).max)
        x = elementwise.clip(
            lift(x, x.dtype.computed_as if x.dtype.is_float else DType.F32), -largest, largest
        )
    return lift(x, dtype)


@converts("Cast")
def _cast(x: Value, to: int | str, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, element_type(TensorProto.DataType.Value(to) if isinstance(to, str) else to), saturate)


@converts("CastLike")
def _cast_like(x: Value, like: Value, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, like.dtype, saturate)


@converts("BitCast")
def _bitcast(x: Value, to: int) -> Value:
    target = element_type(to)
    if target is DType.BOOL and x.dtype.bits == 8:
        return lift(x, target)
    return bitcast(lift(x, DType.U8) if x.dtype is DType.BOOL else x, target)


def _divide(a: Value, b: Value) -> Value:
    if not a.dtype.is_signed:
        return a / b if a.dtype.is_float else a // b
    # Rounds toward zero. In this form, a quotient of sizes is a plain floor division.
    return (a + where((a < 0) ^ (b < 0), b - elementwise.sign(b), 0)) // b


def _power(base: Value, exponent: Value) -> Value:
    number = literal(exponent)
    is_scalar = exponent.ndim <= base.ndim and exponent.size == 1
    if is_scalar and number is not None and number in range(elementwise.LONGEST_PRODUCT + 1):
        return elementwise.power(base, int(number))
    if base.dtype.is_integer and exponent.dtype.is_integer:
        return lift(apply("pow", lift(base, DType.I64), lift(exponent, DType.I64)), base.dtype)
    dtype = base.dtype if base.dtype is exponent.dtype else DType.F64
    if {base.dtype.computed_as, exponent.dtype.computed_as} == {DType.F32}:
        dtype = DType.F32
    return lift(apply("pow", lift(base, dtype), lift(exponent, dtype)), base.dtype)


def _binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def convert(a: Value, b: Value, axis: int | None = None, broadcast: int = 0) -> Value:
        # Before opset 7, `axis` said where the second operand's dimensions start.
        if broadcast and axis is not None:
            b = reshape(b, [*b.shape, *[1] * (a.ndim - axis % a.ndim - b.ndim)])
        return function(a, b)

    return convert


def _unary(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x)


def _variadic(name: str) -> Callable[..., Value]:
    return lambda *values: reduce(partial(apply, name), values)


_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "And", "Or", "Xor")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
    **{"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"},
}
_SAME_NAME = (
    "Abs Neg Not Floor Ceil Sqrt Exp Expm1 Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
)
_UNARY = {name: name.lower() for name in _SAME_NAME.split()} | {"Round": "rint", "BitwiseNot": "not"}

CONVERTERS.update(
    {name: _binary(partial(apply, operator)) for name, operator in _BINARY.items()},
    **{name: _unary(partial(apply, operator)) for name, operator in _UNARY.items()},
    Div=_binary(_divide),
    Pow=_binary(_power),
    Max=_variadic("max"),
    Min=_variadic("min"),
    Sum=_variadic("add"),
    Identity=lambda x: x,
    Erf=lambda x: lift(nn.erf(x), x.dtype),
    Reciprocal=lambda x: 1 / x,
    Sign=elementwise.sign,
    IsNaN=elementwise.isnan,
    Where=where,
    Relu=nn.relu,
    Sigmoid=nn.sigmoid,
    Gelu=nn.gelu,
)


@converts("Mean")
def _mean(*values: Value) -> Value:
    return lift(
        reduce(Value.__add__, (elementwise.widened(x)[0] for x in values)) / len(values), values[0].dtype
    )


@converts("Mod")
def _mod(a: Value, b: Value, fmod: int) -> Value:
    return apply("fmod" if fmod else "mod", a, b)


@converts("BitShift")
def _shift(x: Value, count: Value, direction: str) -> Value:
    choice("direction", direction, ("LEFT", "RIGHT"))
    return apply("shl" if direction == "LEFT" else "shr", x, count)


@converts("IsInf")
def _is_infinite(x: Value, detect_negative: int, detect_positive: int) -> Value:
    return elementwise.isinf(x) & where(x < 0, bool(detect_negative), bool(detect_positive))


@converts("Clip")
def _clip(x: Value, min: Operand = None, max: Operand = None) -> Value:
    return elementwise.clip(x, min, max)


@converts("PRelu")
def _prelu(x: Value, slope: Value) -> Value:
    if version() < 7 and slope.ndim == 1 and x.ndim > 2:
        slope = expand_dims(slope, range(1, x.ndim - 1))
    return where(x < 0, slope * x, x)


@converts("Dropout")
def _dropout(
    x: Value, ratio: Any = None, training_mode: Value | None = None, seed: int = 0, is_test: int = 1
) -> tuple[Value, Value]:
    if training_mode is not None and integer(training_mode) and (ratio is None or any(floats(ratio))):
        refuse("random", "dropout in training mode is random, which is not supported")
    return x, lift(full(x.shape, True), DType.BOOL if version() >= 10 else x.dtype)


def _hard_sigmoid(x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return elementwise.clip(x * alpha + beta, 0.0, 1.0)


def _softplus(x: Value) -> Value:
    return elementwise.logaddexp(x, 0.0)


def _elu(x: Value, alpha: float = 1.0) -> Value:
    return where(x < 0, alpha * apply("expm1", x), x)


ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "Celu": lambda x, alpha=1.0: where(x < 0, alpha * apply("expm1", x / alpha), x),
    "Elu": _elu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "LeakyRelu": lambda x, alpha=0.01: where(x < 0, alpha * x, x),
    "Mish": lambda x: x * apply("tanh", _softplus(x)),
    "Selu": lambda x, alpha, gamma: gamma * _elu(x, alpha),
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Swish": lambda x, alpha: x * nn.sigmoid(alpha * x),
    "ThresholdedRelu": lambda x, alpha=1.0: where(x > alpha, x, 0.0),
}


def _rounded_once(function: Callable[..., Value]) -> Callable[..., Value]:
    @wraps(function)
    def convert(x: Value, **attributes: float) -> Value:
        wide, dtype = elementwise.widened(x)
        return lift(function(wide, **attributes), dtype)

    return convert


CONVERTERS.update({name: _rounded_once(function) for name, function in ACTIVATIONS.items()})
