"""Matrix products, convolutions and normalisation, and some of their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tolk_mlir.algebra.index import Shape
from tolk_mlir.dialects import tolk
from tolk_mlir.frontends.torch.aten.registry import Result, lowers
from tolk_mlir.ops import convolutions, nn
from tolk_mlir.ops.convolutions import per_axis
from tolk_mlir.ops.elementwise import rsqrt
from tolk_mlir.ops.movement import expand_dims, placed, reshape
from tolk_mlir.ops.products import contract, matmul
from tolk_mlir.ops.reductions import mean, reduce
from tolk_mlir.ops.values import Operand, Value, fit, lift


def _batch_before_merging(x: Value) -> Shape:
    """PyTorch multiplies batches along one axis. These are the axes that it reshaped into that one."""
    op = x.ssa.owner
    merged = isinstance(op, tolk.ReshapeOp) and op.input_shape[-2:] == x.shape[-2:]
    return op.input_shape[:-2] if merged and isinstance(op, tolk.ReshapeOp) else x.shape[:1]


@lowers("mm bmm mv dot vdot _int_mm")
def _product(out: Result, x: Value, y: Value, *_: Any) -> Value:
    if x.ndim == 3:
        batch = max(map(_batch_before_merging, (x, y)), key=len)
        x, y = (reshape(factor, (*batch, *factor.shape[-2:])) for factor in (x, y))
    if not out.dtype.is_float:
        x, y = lift(x, out.dtype), lift(y, out.dtype)
    return reshape(matmul(x, y, out.wide), out.shape)


def _plus(out: Result, total: Value, bias: Value, beta: Operand = 1, alpha: Operand = 1) -> Value:
    total = total if alpha == 1 else total * lift(alpha, out.wide)
    if beta == 0:
        return total
    return total + (lift(bias, out.wide) if beta == 1 else lift(bias, out.wide) * lift(beta, out.wide))


@lowers("addmm baddbmm addmv")
def _add_product(out: Result, bias: Value, x: Value, y: Value, **scales: Operand) -> Value:
    return _plus(out, _product(out, x, y), bias, **scales)


@lowers("addbmm")
def _addbmm(out: Result, bias: Value, x: Value, y: Value, **scales: Operand) -> Value:
    return _plus(out, contract([x, y], ["bmk", "bkn"], "mn", out.wide), bias, **scales)


@lowers("_trilinear")
def _trilinear(out: Result, x: Value, y: Value, z: Value, *axes: Any) -> Value:
    factors = [expand_dims(factor, added) for factor, added in zip((x, y, z), axes, strict=False)]
    labels = [f"a{axis}" for axis in range(factors[0].ndim)]
    return contract(
        factors, [labels] * 3, [label for axis, label in enumerate(labels) if axis not in axes[3]]
    )


@lowers("convolution")
def _convolution(
    out: Result,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Value:
    rank = weight.ndim - 2
    if not transposed:
        return convolutions.convolution(rank, x, weight, bias, stride, padding, dilation, groups)
    strides, pads, steps = (per_axis(item, rank) for item in (stride, padding, dilation))
    return convolutions.transposed_convolution(
        x, weight, bias, out.shape[-rank:], strides, pads, steps, groups
    )


@lowers("convolution_backward")
def _convolution_backward(
    out: Result, gradient: Value, x: Value, weight: Value, bias_sizes: Any, *options: Any
) -> list[Value]:
    rank, (transposed, _, groups, _) = weight.ndim - 2, options[3:]
    strides, pads, steps = (per_axis(item, rank) for item in options[:3])
    if transposed:
        axes = zip(x.shape[2:], strides, weight.shape[2:], steps, strict=True)
        needed = tuple((n - 1) * stride + (size - 1) * step + 1 for n, stride, size, step in axes)
        padded = placed(gradient, pads, needed)
        of_input = convolutions.convolution(rank, padded, weight, None, strides, 0, steps, groups)
    else:
        of_input = convolutions.transposed_convolution(
            gradient, weight, None, x.shape[2:], strides, pads, steps, groups
        )
    source, result = (gradient, x) if transposed else (x, gradient)
    return [
        of_input,
        convolutions.convolution_weight_gradient(
            source, result, weight.shape[2:], strides, pads, steps, groups
        ),
        reduce("add", lift(gradient, gradient.dtype.computed_as), (0, *range(2, gradient.ndim))),
    ]


@lowers("native_layer_norm")
def _layer_norm(
    out: Result, x: Value, shape: Sequence[Any], weight: Value | None, bias: Value | None, eps: Operand
) -> list[Value]:
    """The statistics repeat what `nn.layer_norm` builds, and so are computed once."""
    wide, axes = lift(x, out.wide), range(-len(shape), 0)
    center = mean(wide, axes, keepdims=True)
    deviation = wide - center
    scale = rsqrt(mean(deviation * deviation, axes, keepdims=True) + lift(eps, out.wide))
    return [nn.layer_norm(x, shape, weight, bias, eps), center, scale]


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm(
    out: Result,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    center: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> list[Value]:
    """A scale and a shift for each channel, as PyTorch computes it."""
    inverse = rsqrt(lift(variance, out.wide) + eps)
    scale = inverse if weight is None else inverse * lift(weight, out.wide)
    shift = (0 if bias is None else lift(bias, out.wide)) - lift(center, out.wide) * scale
    scale, shift = (expand_dims(value, range(1, x.ndim - 1)) for value in (scale, shift))
    saved = [center, inverse] if out.shapes[1] == center.shape else [fit(0, out.wide, out.shapes[1])] * 2
    return [lift(x, out.wide) * scale + shift, *saved]
