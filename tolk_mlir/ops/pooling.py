"""Pooling, by sliding windows and by bins."""

from __future__ import annotations

import math
from typing import Any

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, Shape, ceil_div, maximum, minimum, product, row_major
from tolk_mlir.dialects import tolk
from tolk_mlir.ops.convolutions import per_axis
from tolk_mlir.ops.elementwise import isnan, widened
from tolk_mlir.ops.graph import current
from tolk_mlir.ops.movement import (
    expand_dims,
    moveaxis,
    pad,
    reindex,
    window,
)
from tolk_mlir.ops.reductions import reduce
from tolk_mlir.ops.values import Operand, Value, apply, iota, lift, where


def pool_windows(
    x: Value,
    sizes: list[int],
    strides: list[int],
    pads: list[int],
    dilation: Any,
    ceil_mode: bool,
    fill: Operand,
) -> Value:
    rank, dilations, widths = len(sizes), per_axis(dilation, len(sizes)), []
    if x.ndim not in (rank + 1, rank + 2) or min(sizes + strides) < 1:
        raise ValueError(f"cannot pool an input of shape {x.shape} by windows {sizes} with stride {strides}")
    for extent, size, stride, width, step in zip(
        x.shape[-rank:], sizes, strides, pads, dilations, strict=True
    ):
        span, extra = (size - 1) * step + 1, ZERO
        if 2 * width > span:
            raise ValueError("padding should be at most half of the window")
        if ceil_mode:
            # The last window may hang over the end, but it must start before the padding there.
            last = minimum((extent + 2 * width - span + stride - 1) // stride, (extent + width - 1) // stride)
            extra = maximum(last * stride + span - extent - 2 * width, 0)
        widths.append((width, extra + width))
    padded = pad(x, [*[(0, 0)] * (x.ndim - rank), *widths], fill=fill)
    return window(padded, range(-rank, 0), sizes, strides, dilations)


def average_pool(
    input: Operand,
    sizes: list[int],
    strides: list[int],
    pads: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: Operand = None,
) -> Value:
    """Over as many of the last axes as there are `sizes`."""
    x, dtype = widened(input)
    total = reduce("add", pool_windows(x, sizes, strides, pads, 1, ceil_mode, 0), range(-len(sizes), 0))
    if divisor is None:
        divisor = window_counts(x, total, sizes, strides, pads, ceil_mode, count_include_pad)
    return lift(total / divisor, dtype)


def window_counts(
    x: Value,
    pooled: Value,
    sizes: list[int],
    strides: list[int],
    pads: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
) -> Value | int:
    """How many elements of `x` each element of `pooled` is the average of."""
    rank, counts = len(sizes), []
    if not (ceil_mode or (any(pads) and not count_include_pad)):
        return math.prod(sizes)
    for place, extent, size, step, width in zip(
        tolk.coordinates(rank), x.shape[-rank:], sizes, strides, pads, strict=True
    ):
        start, margin = place * step - width, width if count_include_pad else 0
        counts.append(minimum(start + size, extent + margin) - maximum(start, -margin))
    return lift(iota(pooled.shape[-rank:], product(counts)), pooled.dtype)


def flat_positions(x: Value, rank: int) -> Value:
    """The row-major position of each element within the last `rank` axes."""
    return iota(x.shape, row_major(x.shape[-rank:], tolk.coordinates(x.ndim)[-rank:]))


def greatest_in_windows(windows: Value, positions: Value, rank: int) -> tuple[Value, Value]:
    """The maximum over the last `rank` axes, and the position of its last NaN or else its first occurrence.

    A negative position marks padding.
    """
    axes = range(-rank, 0)
    top = reduce("max", windows, axes)
    found = apply("eq", windows, expand_dims(top, axes)) & (positions >= 0)
    ranks = where(isnan(windows), -1 - positions, where(found, positions, DType.I64.highest))
    best = reduce("min", ranks, axes)
    return top, where(best < 0, -1 - best, best)


def bins(x: Value, shape: Shape) -> tuple[Value, Value | None]:
    """The last axes of `x` cut into `shape` bins, which may overlap, with a new last axis inside each.

    Bins that are short repeat their last element. The mask, if there are such bins, is false at the repeats.
    """
    rank, graph = len(shape), current()
    places = tolk.coordinates(x.ndim + rank)
    position, lengths, room = list(places[: x.ndim - rank]), [], []
    for extent, count, outer, inner in zip(
        x.shape[-rank:], shape, places[-2 * rank : -rank], places[-rank:], strict=True
    ):
        if (extent % count).is_constant and graph.same(extent % count, 0):
            lengths.append(extent // count)
            position.append(outer * lengths[-1] + inner)
            continue
        start, last = outer * extent // count, ceil_div((outer + 1) * extent, count) - 1
        lengths.append(extent // maximum(count, 1) + 2)
        position.append(minimum(start + inner, last))
        room.append(last - start - inner)
    windows = reindex(x, (*x.shape[:-rank], *shape, *lengths), position)
    mask = None
    for left in room:
        inside = iota(windows.shape, left) >= 0
        mask = inside if mask is None else mask & inside
    return windows, mask


def adaptive_average_pool(input: Value, shape: Shape) -> Value:
    x, dtype = widened(input)
    (windows, mask), axes = bins(x, shape), range(-len(shape), 0)
    total = reduce("add", windows if mask is None else where(mask, windows, 0), axes)
    sides = zip(tolk.coordinates(len(shape)), x.shape[-len(shape) :], shape, strict=True)
    counts = product(ceil_div((place + 1) * n, count) - place * n // count for place, n, count in sides)
    return lift(total / lift(iota(shape, counts), x.dtype), dtype)


def adaptive_average_pool_gradient(gradient: Value, shape: Shape) -> Value:
    """Each axis in turn is multiplied by the matrix of the shares that bins take of positions."""
    place, bin_ = tolk.coordinates(2)
    for axis, extent in enumerate(shape, -len(shape)):
        count = gradient.shape[axis]
        start, end = bin_ * extent // count, ceil_div((bin_ + 1) * extent, count)
        inside = iota((extent, count), minimum(place - start, end - 1 - place)) >= 0
        shares = expand_dims(moveaxis(gradient, axis, -1), -2) / lift(
            iota(inside.shape, end - start), gradient.dtype
        )
        gradient = moveaxis(reduce("add", where(inside, shares, 0), -1), -1, axis)
    return gradient
