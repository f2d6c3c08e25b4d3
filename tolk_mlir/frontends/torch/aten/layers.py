"""Matrix products, convolutions, pooling and normalisation, and some of their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tolk_mlir.algebra.index import Shape, product
from tolk_mlir.dialects import tolk
from tolk_mlir.frontends.torch.aten.registry import Lowering, Result, lowers
from tolk_mlir.frontends.torch.aten.views import border_pad
from tolk_mlir.ops import nn, spatial
from tolk_mlir.ops.elementwise import rsqrt
from tolk_mlir.ops.indexing import along_axis, updated
from tolk_mlir.ops.movement import expand_dims, reshape
from tolk_mlir.ops.nn import per_axis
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
        return nn.convolution(rank, x, weight, bias, stride, padding, dilation, groups)
    strides, pads, steps = (per_axis(item, rank) for item in (stride, padding, dilation))
    return spatial.transposed_convolution(x, weight, bias, out.shape[-rank:], strides, pads, steps, groups)


@lowers("convolution_backward")
def _convolution_backward(
    out: Result, gradient: Value, x: Value, weight: Value, bias_sizes: Any, *options: Any
) -> list[Value]:
    rank, (transposed, _, groups, _) = weight.ndim - 2, options[3:]
    strides, pads, steps = (per_axis(item, rank) for item in options[:3])
    if transposed:
        axes = zip(x.shape[2:], strides, weight.shape[2:], steps, strict=True)
        needed = tuple((n - 1) * stride + (size - 1) * step + 1 for n, stride, size, step in axes)
        padded = spatial.placed(gradient, pads, needed)
        of_input = nn.convolution(rank, padded, weight, None, strides, 0, steps, groups)
    else:
        of_input = spatial.transposed_convolution(
            gradient, weight, None, x.shape[2:], strides, pads, steps, groups
        )
    source, result = (gradient, x) if transposed else (x, gradient)
    return [
        of_input,
        spatial.convolution_weight_gradient(source, result, weight.shape[2:], strides, pads, steps, groups),
        reduce("add", lift(gradient, gradient.dtype.computed_as), (0, *range(2, gradient.ndim))),
    ]


def _geometry(rank: int, size: Any, stride: Any, padding: Any) -> tuple[list[int], list[int], list[int]]:
    return per_axis(size, rank), per_axis(stride or size, rank), per_axis(padding, rank)


def _max_pool(
    rank: int,
    out: Result,
    x: Value,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil: Any = 0,
) -> tuple[Value, Value]:
    windows, positions = (
        nn.pool_windows(value, *_geometry(rank, size, stride, padding), dilation, ceil, fill)
        for value, fill in ((x, x.dtype.lowest), (spatial.flat_positions(x, rank), -1))
    )
    return spatial.greatest_in_windows(windows, positions, rank)


def _adaptive_max_pool(rank: int, out: Result, x: Value, size: Any) -> tuple[Value, Value]:
    windows, positions = (spatial.bins(v, out.shape[-rank:])[0] for v in (x, spatial.flat_positions(x, rank)))
    return spatial.greatest_in_windows(windows, positions, rank)


def _max_pool_backward(rank: int, out: Result, gradient: Value, x: Value, *options: Any) -> Value:
    gradient, positions, zeros = (
        reshape(value, (*value.shape[:-rank], product(value.shape[-rank:])))
        for value in (lift(gradient, out.wide), options[-1], fit(0, out.wide, x.shape))
    )
    return reshape(updated(zeros, along_axis(positions.shape, positions, -1), gradient, "add"), x.shape)


@lowers("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _edge_pad_backward(out: Result, gradient: Value, x: Value, widths: Sequence[Any]) -> Value:
    """As for a maximum, each element of the result came from one position of `x`."""
    rank = len(widths) // 2
    positions = border_pad("edge", spatial.flat_positions(x, rank), widths, gradient.shape)
    return _max_pool_backward(rank, out, gradient, x, positions)


def _average_pool(
    rank: int,
    out: Result,
    x: Value,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    with_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    return nn.average_pool(x, *_geometry(rank, size, stride, padding), ceil, with_padding, divisor)


def _average_pool_backward(rank: int, out: Result, gradient: Value, x: Value, *options: Any) -> Value:
    geometry, (ceil, with_padding, divisor) = _geometry(rank, *options[:3]), options[3:]
    gradient = lift(gradient, out.wide)
    shares = gradient / (divisor or nn.window_counts(x, gradient, *geometry, ceil, with_padding))
    return spatial.overlap_sum(shares, x.shape[-rank:], *geometry)


def _adaptive_average_pool(rank: int, out: Result, x: Value, size: Any) -> Value:
    return spatial.adaptive_average_pool(x, out.shape[-rank:])


def _adaptive_average_pool_backward(rank: int, out: Result, gradient: Value, x: Value) -> Value:
    return spatial.adaptive_average_pool_gradient(lift(gradient, out.wide), x.shape[-rank:])


_POOLS: dict[str, Lowering] = {
    "max_pool{0}d_with_indices": _max_pool,
    "adaptive_max_pool{0}d": _adaptive_max_pool,
    "max_pool{0}d_with_indices_backward adaptive_max_pool{0}d_backward": _max_pool_backward,
    "avg_pool{0}d": _average_pool,
    "avg_pool{0}d_backward": _average_pool_backward,
    "_adaptive_avg_pool{0}d": _adaptive_average_pool,
    "_adaptive_avg_pool{0}d_backward": _adaptive_average_pool_backward,
}
for _rank in (2, 3):
    for _names, _function in _POOLS.items():
        lowers(_names.format(_rank))(partial(_function, _rank))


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
