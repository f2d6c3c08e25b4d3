"""Linear quantisation to and from types of 8 bits or more, and codes packed into words."""

from __future__ import annotations

from typing import Any

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ceil_div
from tolk_mlir.onnx.operators.elementwise import converted
from tolk_mlir.onnx.operators.layers import per_channel
from tolk_mlir.onnx.operators.registry import converts, element_type, size
from tolk_mlir.onnx.operators.shapes import along
from tolk_mlir.onnx.operators.windows import convolve
from tolk_mlir.ops.elementwise import clip
from tolk_mlir.ops.graph import current
from tolk_mlir.ops.movement import axis_of, expand_dims, moveaxis, repeat, reshape
from tolk_mlir.ops.products import matmul
from tolk_mlir.ops.reductions import reduce
from tolk_mlir.ops.values import Value, apply, constant, iota, lift, where


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for a tensor, for each position of an axis, or for each block along it."""
    if parameter.ndim <= 1 and current().same(parameter.size, 1):
        return reshape(parameter, ())
    axis = axis_of(axis, x.ndim)
    if block_size:
        return along(repeat(parameter, block_size, axis), axis, slice(x.shape[axis]))
    return expand_dims(parameter, range(1, x.ndim - axis)) if parameter.ndim == 1 else parameter


def _saturated(scaled: Value, zero_point: Value | None, dtype: DType, saturate: int = 1) -> Value:
    wide = lift(scaled, scaled.dtype.computed_as)
    rounded = wide if dtype.is_float else apply("rint", wide)
    shifted = rounded if zero_point is None else rounded + lift(zero_point, rounded.dtype)
    if dtype.is_float:
        return converted(shifted, dtype, saturate)
    return lift(clip(shifted, dtype.lowest, dtype.highest), dtype)


def _centered(x: Value, zero_point: Value | None, axis: int, block_size: int = 0) -> Value:
    wide = lift(x, DType.F32 if x.dtype.is_float else DType.I32)
    return wide if zero_point is None else wide - lift(_spread(zero_point, x, axis, block_size), wide.dtype)


@converts("QuantizeLinear")
def _quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = (
        element_type(output_dtype) if output_dtype else DType.U8 if zero_point is None else zero_point.dtype
    )
    division = element_type(precision) if precision else scale.dtype if scale.dtype.is_float else DType.F64
    scaled = lift(x, division) / lift(_spread(scale, x, axis, block_size), division)
    return _saturated(
        scaled, None if zero_point is None else _spread(zero_point, x, axis, block_size), dtype, saturate
    )


@converts("DequantizeLinear")
def _dequantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    factor = lift(_spread(scale, x, axis, block_size), dtype.computed_as)
    return lift(lift(_centered(x, zero_point, axis, block_size), factor.dtype) * factor, dtype)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    low, high = apply("min", reduce("min", x), 0.0), apply("max", reduce("max", x), 0.0)
    scale = where(apply("eq", low, high), 1.0, (high - low) / 255)
    zero_point = _saturated(-low / scale, None, DType.U8)
    return _saturated(x / scale, zero_point, DType.U8), scale, zero_point


@converts("MatMulInteger")
def _integer_matmul(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return matmul(_centered(a, a_zero, -2), _centered(b, b_zero, -1))


@converts("ConvInteger")
def _integer_convolution(
    x: Value, weight: Value, x_zero: Value | None = None, weight_zero: Value | None = None, **attributes: Any
) -> Value:
    return convolve(_centered(x, x_zero, 1), _centered(weight, weight_zero, 0), **attributes)


@converts("QLinearMatMul")
def _quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    total = lift(_integer_matmul(a, b, a_zero, b_zero), DType.F32)
    left, right = lift(_spread(a_scale, a, -2), DType.F32), lift(_spread(b_scale, b, -1), DType.F32)
    factor = left * right / lift(_spread(scale, total, -2), DType.F32)
    return _saturated(total * factor, _spread(zero, total, -2), zero.dtype)


@converts("QLinearConv")
def _quantized_convolution(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    total = _integer_convolution(x, weight, x_zero, weight_zero, **attributes)
    total = total if bias is None else total + per_channel(bias, total)
    factor = reshape(x_scale, ()) * _spread(weight_scale, total, 1) / reshape(scale, ())
    return _saturated(lift(total, DType.F32) * factor, reshape(zero, ()), zero.dtype)


@converts("Unpack")
def _unpack(x: Value, count: Value, axis: int, bits: int = 0, radix: int = 0, group_size: int = 1) -> Value:
    """Groups of `group_size` digits lie end to end, lowest bit first. A code of `bits` is a group of one."""
    radix, length, words = 2**bits if 0 < bits <= 8 else radix, size(count), moveaxis(x, axis, -1)
    if not 2 <= radix <= 256 or not 0 < group_size < 63 or radix**group_size >= 2**63:
        raise ValueError("give bits from 1 to 8, or a radix from 2 to 256 whose groups fit 63 bits")
    width, groups, outer = (
        (radix**group_size - 1).bit_length(),
        ceil_div(length, group_size),
        words.shape[:-1],
    )
    stream = apply("shr", expand_dims(lift(words, DType.I64), -1), iota([x.dtype.bits])) & 1
    stream = along(reshape(stream, (*outer, words.shape[-1] * x.dtype.bits)), -1, slice(groups * width))
    numbers = reduce(
        "add", apply("shl", reshape(stream, (*outer, groups, width)), iota([width])), -1, keepdims=True
    )
    digits = numbers // constant([radix**place for place in range(group_size)]) % radix
    codes = along(reshape(digits, (*outer, groups * group_size)), -1, slice(length))
    return moveaxis(lift(codes, DType.U8), -1, axis)
