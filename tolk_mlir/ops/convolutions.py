"""Convolutions, and the adjoints of sliding windows: transposed convolutions and gradients.

No adjoint scatters: each gathers from its input with zeros put between the elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import index as as_integer
from typing import Any

from tolk_mlir.algebra.index import Index, Shape
from tolk_mlir.ops.movement import (
    expand_dims,
    flip,
    moveaxis,
    pad,
    placed,
    reshape,
    window,
)
from tolk_mlir.ops.products import contract, require_aligned
from tolk_mlir.ops.reductions import reduce
from tolk_mlir.ops.values import Operand, Sizes, Value, lift, promoted


def per_axis(setting: Any, rank: int) -> list[int]:
    values = [as_integer(item) for item in (setting if isinstance(setting, tuple | list) else [setting])]
    if len(values) not in (1, rank):
        raise ValueError(f"expected one integer or {rank}, not {setting}")
    return values * (rank // len(values))


def convolution(
    rank: int,
    input: Operand,
    weight: Operand,
    bias: Operand,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Value:
    """A cross-correlation over the last `rank` axes, as one contraction over channels and window."""
    x, w, groups = lift(input), lift(weight), as_integer(groups)
    if w.ndim != rank + 2 or x.ndim not in (rank + 1, rank + 2) or groups < 1:
        raise ValueError(f"conv{rank}d cannot take an input of shape {x.shape} and a weight of {w.shape}")
    strides, dilations = per_axis(stride, rank), per_axis(dilation, rank)
    features, channels, *kernel = w.shape
    widths: Sequence[Sizes]
    if padding == "same":
        if set(strides) != {1}:
            raise ValueError("padding='same' is not supported for strided convolutions")
        totals = [(size - 1) * step for size, step in zip(kernel, dilations, strict=True)]
        widths = [(total // 2, total - total // 2) for total in totals]
    else:
        widths = [(width, width) for width in per_axis(0 if padding == "valid" else padding, rank)]
    batch, dtype = x.shape[: -rank - 1], promoted([x, w])
    require_aligned(x.shape[-rank - 1], channels * groups)
    x = pad(x, [(0, 0)] * (x.ndim - rank) + list(widths))
    x = reshape(x, (*batch, groups, channels, *x.shape[-rank:]))
    windows = window(x, range(-rank, 0), kernel, strides, dilations)
    outer, places, taps = ["n"] * len(batch), [f"p{a}" for a in range(rank)], [f"w{a}" for a in range(rank)]
    total = contract(
        [reshape(w, (groups, features // groups, channels, *kernel)), windows],
        [["g", "f", "c", *taps], [*outer, "g", "c", *places, *taps]],
        [*outer, "g", "f", *places],
        dtype.computed_as,
    )
    total = reshape(total, (*batch, features, *total.shape[-rank:]))
    if bias is not None:
        total = total + reshape(lift(bias, total.dtype), (features, *[1] * rank))
    return lift(total, dtype)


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
