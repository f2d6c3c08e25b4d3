"""Matrix products, softmax and normalisation."""

from __future__ import annotations

from collections.abc import Callable

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.dialects import tolk
from tolk_mlir.onnx.known import fixed
from tolk_mlir.onnx.operators.reductions import real
from tolk_mlir.onnx.operators.registry import CONVERTERS, choice, converts, element_type, is_wanted, version
from tolk_mlir.onnx.operators.shapes import along, flatten
from tolk_mlir.ops import indexing, nn, products
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.movement import Axes, axis_of, expand_dims, moveaxis, pad, reshape, window
from tolk_mlir.ops.reductions import argmax, mean, reduce, variance
from tolk_mlir.ops.values import Value, apply, broadcast_to, full, iota, lift, where

LARGEST_DETERMINANT = 32
"""Elimination is written out a column at a time."""


@converts("MatMul")
def _matmul(a: Value, b: Value) -> Value:
    return products.matmul(a, b)


@converts("Gemm")
def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int = 0,
) -> Value:
    left = moveaxis(a, -1, -2) if transA and a.ndim > 1 else a
    total = products.matmul(left, moveaxis(b, -1, -2) if transB else b, a.dtype.computed_as)
    total = total if alpha == 1 else real(total) * alpha
    if c is not None and beta != 0:
        term = broadcast_to(lift(c, total.dtype), total.shape)
        total = total + (term if beta == 1 else real(term) * beta)
    return lift(total, a.dtype)


@converts("Einsum")
def _einsum(*operands: Value, equation: str) -> Value:
    return products.einsum(equation, *operands)


@converts("Det")
def _determinant(x: Value) -> Value:
    """By elimination with partial pivoting."""
    matrix, result = real(x), full(x.shape[:-2], 1, x.dtype.computed_as)
    count = fixed(x.shape[-1])
    products.require_aligned(x.shape[-2], x.shape[-1])
    if count > LARGEST_DETERMINANT:
        refuse("Det", f"a determinant may have {LARGEST_DETERMINANT} rows at most")
    for rows in range(count, 0, -1):
        best = expand_dims(argmax(abs(along(matrix, -1, 0)), -1, keepdims=True), -1)
        chosen = indexing.take_along_axis(matrix, best, -2)
        pivot = along(chosen, -1, slice(1))
        result = result * reshape(where(best > 0, -pivot, pivot), result.shape)
        swapped = where(apply("eq", iota((rows, 1)), best), along(matrix, -2, slice(1)), matrix)
        below = along(swapped, -2, slice(1, None))
        factors = where(apply("eq", pivot, 0), 0.0, along(below, -1, slice(1)) / pivot)
        matrix = along(below - factors * chosen, -1, slice(1, None))
    return lift(result, x.dtype)


def _log_of_total(terms: Value, axes: Axes) -> Value:
    """The terms that are 1 are counted apart, so that the digits of a total near 1 survive.

    ONNX asks that of a softmax's logarithm, where the greatest term is always 1.
    """
    wide = real(terms)
    is_one = apply("eq", wide, 1)
    ones, rest = (
        reduce("add", item, axes, True) for item in (lift(is_one, wide.dtype), where(is_one, 0.0, wide))
    )
    return where(ones > 0, apply("log1p", rest + (ones - 1)), apply("log", rest))


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = real(x) - reduce("max", real(x), axis, keepdims=True)
    return lift(shifted - _log_of_total(apply("exp", shifted), axis), x.dtype)


@converts("Log")
def _log(x: Value) -> Value:
    """A LogSoftmax whose function has been inlined is as accurate as the operator."""
    total = x.ssa.owner.input.owner if isinstance(x.ssa.owner, tolk.ReshapeOp) else x.ssa.owner
    is_sum = isinstance(total, tolk.ReduceOp) and total.kind.data == "add"
    if isinstance(total, tolk.ReduceOp) and is_sum and isinstance(total.input.owner, tolk.ELEMENTWISE["exp"]):
        return lift(reshape(_log_of_total(Value(total.input), total.axes.data), x.shape), x.dtype)
    return apply("log", x)


def _hardmax(x: Value, axis: int) -> Value:
    return lift(apply("eq", iota(x.shape, axis), argmax(x, axis, keepdims=True)), x.dtype)


def _over_axis(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def convert(x: Value, axis: int) -> Value:
        axis = axis_of(axis, x.ndim)
        if version() >= 13 or axis == x.ndim - 1:
            return function(x, axis)
        # Earlier opsets take all the axes from this one on.
        return reshape(function(flatten(x, axis), 1), x.shape)

    return convert


CONVERTERS.update(
    Softmax=_over_axis(nn.softmax), LogSoftmax=_over_axis(_log_softmax), Hardmax=_over_axis(_hardmax)
)


def _stashed(x: Value, stash_type: int) -> Value:
    """In the type that statistics are asked for in, unless its own is wider."""
    return lift(x, DType.F64) if element_type(stash_type) is DType.F64 else real(x)


@converts("LayerNormalization")
def _layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Value, ...]:
    axes, wide = range(axis_of(axis, x.ndim), x.ndim), _stashed(x, stash_type)
    result = lift(nn.layer_norm(wide, x.shape[axes.start :], scale, bias, epsilon), x.dtype)
    if not is_wanted(1) and not is_wanted(2):
        return (result,)
    statistics = mean(wide, axes, True), 1 / apply("sqrt", variance(wide, axes, True) + epsilon)
    return (result, *(lift(item, element_type(stash_type)) for item in statistics))


@converts("RMSNormalization")
def _rms_norm(x: Value, scale: Value, axis: int, epsilon: float, stash_type: int) -> Value:
    shape = x.shape[axis_of(axis, x.ndim) :]
    return lift(nn.rms_norm(_stashed(x, stash_type), shape, scale, epsilon), scale.dtype)


def per_channel(value: Value, like: Value) -> Value:
    return expand_dims(lift(value, like.dtype), range(value.ndim, like.ndim - 1))


@converts("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, epsilon: float) -> Value:
    wide = real(x)
    return lift(
        nn.layer_norm(wide, x.shape[2:], per_channel(scale, wide), per_channel(bias, wide), epsilon), x.dtype
    )


@converts("GroupNormalization")
def _group_norm(
    x: Value, scale: Value, bias: Value, epsilon: float, num_groups: int, stash_type: int = 1
) -> Value:
    batch, channels, *rest = x.shape
    groups = reshape(_stashed(x, stash_type), (batch, num_groups, channels // num_groups, *rest))
    # Opset 18 has a scale for each group, and later ones for each channel.
    factor, shift = (per_channel(reshape(item, (num_groups, -1)), groups) for item in (scale, bias))
    return lift(reshape(nn.layer_norm(groups, groups.shape[2:], factor, shift, epsilon), x.shape), x.dtype)


@converts("BatchNormalization")
def _batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    old_mean: Value,
    old_variance: Value,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    is_test: int = 1,
    spatial: int = 1,
) -> tuple[Value, ...]:
    wide, axes = real(x), [0, *range(2, x.ndim)]
    center, spread = (mean(wide, axes), variance(wide, axes)) if training_mode else (old_mean, old_variance)
    factor = lift(scale, wide.dtype) / apply("sqrt", lift(spread, wide.dtype) + epsilon)
    result = (wide - per_channel(center, wide)) * per_channel(factor, wide) + per_channel(bias, wide)
    running = [
        lift(real(old) * momentum + new * (1 - momentum), old.dtype)
        for old, new in ((old_mean, center), (old_variance, spread))
        if training_mode
    ]
    return (lift(result, x.dtype), *running)


@converts("LpNormalization")
def _lp_norm(x: Value, axis: int, p: int) -> Value:
    choice("p", p, (1, 2))
    wide = real(x)
    total = reduce("add", abs(wide) if p == 1 else wide * wide, axis, keepdims=True)
    return lift(
        where(apply("eq", total, 0), 0.0, wide / (total if p == 1 else apply("sqrt", total))), x.dtype
    )


@converts("LRN")
def _local_response_norm(x: Value, alpha: float, beta: float, bias: float, size: int) -> Value:
    wide, widths = real(x), [(0, 0)] * x.ndim
    widths[1] = (size - 1) // 2, size // 2
    total = reduce("add", window(pad(wide * wide, widths), [1], [size]), -1)
    return lift(wide / apply("pow", bias + alpha / size * total, beta), x.dtype)
