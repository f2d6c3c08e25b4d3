"""Pooling, and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tolk_mlir.algebra.index import product
from tolk_mlir.frontends.torch.aten.registry import Lowering, Result, lowers
from tolk_mlir.frontends.torch.aten.views import border_pad
from tolk_mlir.ops import convolutions, pooling
from tolk_mlir.ops.convolutions import per_axis
from tolk_mlir.ops.indexing import along_axis, updated
from tolk_mlir.ops.movement import reshape
from tolk_mlir.ops.values import Value, fit, lift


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
        pooling.pool_windows(value, *_geometry(rank, size, stride, padding), dilation, ceil, fill)
        for value, fill in ((x, x.dtype.lowest), (pooling.flat_positions(x, rank), -1))
    )
    return pooling.greatest_in_windows(windows, positions, rank)


def _adaptive_max_pool(rank: int, out: Result, x: Value, size: Any) -> tuple[Value, Value]:
    windows, positions = (pooling.bins(v, out.shape[-rank:])[0] for v in (x, pooling.flat_positions(x, rank)))
    return pooling.greatest_in_windows(windows, positions, rank)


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
    positions = border_pad("edge", pooling.flat_positions(x, rank), widths, gradient.shape)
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
    return pooling.average_pool(x, *_geometry(rank, size, stride, padding), ceil, with_padding, divisor)


def _average_pool_backward(rank: int, out: Result, gradient: Value, x: Value, *options: Any) -> Value:
    geometry, (ceil, with_padding, divisor) = _geometry(rank, *options[:3]), options[3:]
    gradient = lift(gradient, out.wide)
    shares = gradient / (divisor or pooling.window_counts(x, gradient, *geometry, ceil, with_padding))
    return convolutions.overlap_sum(shares, x.shape[-rank:], *geometry)


def _adaptive_average_pool(rank: int, out: Result, x: Value, size: Any) -> Value:
    return pooling.adaptive_average_pool(x, out.shape[-rank:])


def _adaptive_average_pool_backward(rank: int, out: Result, gradient: Value, x: Value) -> Value:
    return pooling.adaptive_average_pool_gradient(lift(gradient, out.wide), x.shape[-rank:])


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
