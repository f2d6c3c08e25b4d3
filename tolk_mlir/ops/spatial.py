"""The adjoints of sliding windows, which are transposed convolutions and gradients, and pooling by bins.

None of them scatters: each gathers from its input with zeros put between the elements.
"""

from __future__ import annotations

from collections.abc import Sequence

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, Index, Shape, ceil_div, maximum, minimum, product, row_major
from tolk_mlir.dialects import tolk
from tolk_mlir.ops.elementwise import isnan, widened
from tolk_mlir.ops.graph import current
from tolk_mlir.ops.movement import expand_dims, flip, moveaxis, pad, reindex, reshape, strided_slice, window
from tolk_mlir.ops.nn import convolution
from tolk_mlir.ops.products import contract
from tolk_mlir.ops.reductions import reduce
from tolk_mlir.ops.values import Operand, Value, apply, iota, lift, where


def placed(x: Value, before: Sequence[Index | int], shape: Shape, fill: Operand = 0) -> Value:
    """The last axes of `x` padded or cut to `shape`, with their first element at `before`, of either sign."""
    graph, kept = current(), x.ndim - len(shape)
    widths, starts = [(ZERO, ZERO)] * kept, [ZERO] * kept
    for start, extent, wanted in zip(map(Index.of, before), x.shape[kept:], shape, strict=True):
        low, high = (n if graph.decide(n) else ZERO for n in (start, wanted - start - extent))
        widths.append((low, high))
        starts.append(low - start)
    return strided_slice(pad(x, widths, fill=fill), starts, (*x.shape[:kept], *shape), [1] * x.ndim)


def _spread(
    x: Value, shape: Shape, spans: Sequence[Index], strides: Sequence[int], pads: Sequence[int]
) -> Value:
    """`x` laid out so that the window of `spans` at each position of `shape` holds what was made from it."""
    rank = len(shape)
    extents, batch = x.shape[-rank:], x.shape[:-rank]
    if set(strides) != {1}:
        cells = expand_dims(x, range(len(batch) + 1, x.ndim + rank, 2))
        widths = [(0, 0)] * len(batch) + [pair for step in strides for pair in ((0, 0), (0, step - 1))]
        x = reshape(pad(cells, widths), (*batch, *map(Index.__mul__, extents, strides)))
    before = [span - 1 - width for span, width in zip(spans, pads, strict=True)]
    return placed(x, before, tuple(extent + span - 1 for extent, span in zip(shape, spans, strict=True)))


def transposed_convolution(
    x: Value,
    weight: Value,
    bias: Operand,
    shape: Shape,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> Value:
    """`weight` is (inputs, outputs / groups, *window). `shape` has the spatial sizes, and `pads` says
    how much is cut from the start of each."""
    rank, (inputs, outputs, *kernel) = len(shape), weight.shape
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    swapped = moveaxis(reshape(weight, (groups, inputs // groups, outputs, *kernel)), 1, 2)
    turned = flip(reshape(swapped, (outputs * groups, inputs // groups, *kernel)), range(-rank, 0))
    spread = _spread(x, shape, spans, strides, pads)
    return convolution(rank, spread, turned, bias, 1, 0, list(dilations), groups)


def convolution_weight_gradient(
    x: Value,
    gradient: Value,
    kernel: Shape,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> Value:
    """For the convolution of the batch `x` whose result has `gradient`."""
    rank, (batch, features, *extents), channels = len(kernel), gradient.shape, x.shape[1] // groups
    axes = zip(extents, strides, kernel, dilations, strict=True)
    x = placed(x, pads, tuple((n - 1) * stride + (size - 1) * step + 1 for n, stride, size, step in axes))
    x = reshape(x, (batch, groups, channels, *x.shape[2:]))
    places, taps = [f"p{a}" for a in range(rank)], [f"w{a}" for a in range(rank)]
    total = contract(
        [
            reshape(gradient, (batch, groups, features // groups, *extents)),
            window(x, range(-rank, 0), kernel, strides, dilations),
        ],
        [["n", "g", "f", *places], ["n", "g", "c", *places, *taps]],
        ["g", "f", "c", *taps],
    )
    return reshape(total, (features, channels, *kernel))


def overlap_sum(
    x: Value, shape: Shape, sizes: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> Value:
    """For each position of `shape`, the sum of the elements of `x` whose windows cover it."""
    axes = range(-len(shape), 0)
    return reduce("add", window(_spread(x, shape, [*map(Index.of, sizes)], strides, pads), axes, sizes), axes)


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
