"""Convolutions and pooling, with ONNX's ways of stating their padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tolk_mlir.algebra.index import ZERO, Index, Shape, ceil_div, maximum, minimum, row_major
from tolk_mlir.dialects import tolk
from tolk_mlir.onnx.known import fixed
from tolk_mlir.onnx.operators.indexing import unpool
from tolk_mlir.onnx.operators.reductions import real
from tolk_mlir.onnx.operators.registry import choice, converts, integers, is_wanted, sizes
from tolk_mlir.ops import convolutions, indexing, pooling
from tolk_mlir.ops.elementwise import power
from tolk_mlir.ops.movement import pad, placed, reshape, window
from tolk_mlir.ops.reductions import mean, reduce
from tolk_mlir.ops.values import Operand, Value, checked_shape, full, iota, lift


@dataclass
class Window:
    """The attributes that every sliding window has."""

    kernel_shape: Sequence[int]
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0
    spans: list[int] = field(init=False)

    def __post_init__(self) -> None:
        choice("auto_pad", self.auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
        rank = self.rank
        self.strides, self.dilations = self.strides or [1] * rank, self.dilations or [1] * rank
        self.pads = self.pads if self.pads and self.auto_pad == "NOTSET" else [0] * 2 * rank
        if (len(self.strides), len(self.dilations), len(self.pads)) != (rank, rank, 2 * rank):
            raise ValueError(f"the strides, dilations and pads do not fit a window of {rank} dimensions")
        if min([*self.kernel_shape, *self.strides, *self.dilations], default=0) < 1:
            raise ValueError("a window's sizes, strides and dilations must be positive")
        self.spans = [
            (size - 1) * step + 1 for size, step in zip(self.kernel_shape, self.dilations, strict=True)
        ]

    @staticmethod
    def of(weight: Value, kernel_shape: Sequence[int] = (), **attributes: Any) -> Window:
        kernel = [fixed(extent) for extent in weight.shape[2:]]
        if kernel_shape and list(kernel_shape) != kernel:
            raise ValueError(f"kernel_shape is {kernel_shape}, but the weight has {kernel}")
        return Window(kernel, **attributes)

    @property
    def rank(self) -> int:
        return len(self.kernel_shape)

    @property
    def axes(self) -> range:
        return range(-self.rank, 0)

    @property
    def is_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def halves(self, total: Index) -> tuple[Index, Index]:
        small = total // 2
        return (small, total - small) if self.auto_pad == "SAME_UPPER" else (total - small, small)

    def widths(self, extents: Shape) -> list[tuple[Index, Index]]:
        if len(extents) != self.rank:
            raise ValueError(f"a window of {self.rank} dimensions does not fit the sizes {extents}")
        if not self.is_same:
            return [
                (Index.of(self.pads[axis]), Index.of(self.pads[axis + self.rank]))
                for axis in range(self.rank)
            ]
        return [
            self.halves(maximum((ceil_div(extent, stride) - 1) * stride + span - extent, 0))
            for extent, stride, span in zip(extents, self.strides, self.spans, strict=True)
        ]

    def padded(self, x: Value, fill: Operand = 0) -> Value:
        return pad(x, [(0, 0), (0, 0), *self.widths(x.shape[2:])], fill=fill)

    def over(self, x: Value, fill: Operand, overhang: Operand = None) -> Value:
        """The windows. With `ceil_mode` the last may hang over the padding, where it sees `overhang`."""
        padded, extra = self.padded(x, fill), [ZERO] * self.rank
        for axis, (low, _) in enumerate(self.widths(x.shape[2:]) if self.ceil_mode else ()):
            room, stride = padded.shape[2 + axis] - self.spans[axis], self.strides[axis]
            last = minimum(ceil_div(room, stride), (x.shape[2 + axis] + low - 1) // stride)
            extra[axis] = maximum(last * stride - room, 0)
        padded = pad(padded, [(0, n) for n in (0, 0, *extra)], fill=fill if overhang is None else overhang)
        return window(padded, self.axes, self.kernel_shape, self.strides, self.dilations)

    def covered(self, extents: Shape) -> list[Index]:
        """How far as many windows as `extents` reach."""
        return [
            (n - 1) * stride + span for n, stride, span in zip(extents, self.strides, self.spans, strict=True)
        ]

    def trimmed(self, extents: Sequence[Index]) -> Shape:
        return tuple(n - self.pads[axis] - self.pads[axis + self.rank] for axis, n in enumerate(extents))


@converts("Conv")
def convolve(x: Value, weight: Value, bias: Value | None = None, group: int = 1, **attributes: Any) -> Value:
    shape = Window.of(weight, **attributes)
    return convolutions.convolution(
        shape.rank, shape.padded(x), weight, bias, shape.strides, 0, shape.dilations, group
    )


@converts("ConvTranspose")
def _transposed_convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Value:
    shape, extents = Window.of(weight, **attributes), x.shape[2:]
    whole = [
        n + more for n, more in zip(shape.covered(extents), output_padding or [0] * shape.rank, strict=True)
    ]
    result, before = shape.trimmed(whole), list(shape.pads[: shape.rank])
    if output_shape or shape.is_same:
        scaled = [extent * stride for extent, stride in zip(extents, shape.strides, strict=True)]
        result = checked_shape(output_shape[-shape.rank :] or scaled)
        # A result that is longer than the windows reach is filled at its end.
        before = [fixed(shape.halves(maximum(n - m, 0))[0]) for n, m in zip(whole, result, strict=True)]
    return convolutions.transposed_convolution(
        x, weight, bias, checked_shape(result), shape.strides, before, shape.dilations, group
    )


@converts("MaxPool")
def _max_pool(x: Value, storage_order: int = 0, **attributes: Any) -> tuple[Value, ...]:
    shape = Window(**attributes)
    windows = shape.over(x, x.dtype.lowest)
    if not is_wanted(1):
        return (reduce("max", windows, shape.axes),)
    top, places = pooling.greatest_in_windows(
        windows, shape.over(pooling.flat_positions(x, x.ndim), -1), shape.rank
    )
    if storage_order:
        order = [0, 1, *reversed(range(2, x.ndim))]
        position = row_major([x.shape[axis] for axis in order], [tolk.coordinates(x.ndim)[a] for a in order])
        places = indexing.gather(reshape(iota(x.shape, position), -1), [places])
    return top, places


@converts("AveragePool")
def _average_pool(x: Value, count_include_pad: int = 0, **attributes: Any) -> Value:
    shape, wide = Window(**attributes), real(x)
    count: Operand = math.prod(shape.kernel_shape)
    if shape.ceil_mode or (not count_include_pad and (shape.is_same or any(shape.pads))):
        ones = full((1, 1, *x.shape[2:]), 1, wide.dtype)
        # The standard leaves open whether what hangs over is padding. For onnxruntime, and for PyTorch, whose
        # pools are never dilated, it is not. In ONNX's only test of this, which is dilated, it is.
        included = int(bool(count_include_pad))
        count = reduce("add", shape.over(ones, included, included * (max(shape.dilations) > 1)), shape.axes)
    return lift(reduce("add", shape.over(wide, 0), shape.axes) / count, x.dtype)


@converts("LpPool")
def _lp_pool(x: Value, p: float, **attributes: Any) -> Value:
    shape = Window(**attributes)
    return lift(power(reduce("add", shape.over(power(abs(real(x)), p), 0), shape.axes), 1 / p), x.dtype)


@converts("GlobalAveragePool")
def _global_average_pool(x: Value) -> Value:
    return mean(x, range(2, x.ndim), keepdims=True)


@converts("GlobalMaxPool")
def _global_max_pool(x: Value) -> Value:
    return reduce("max", x, range(2, x.ndim), keepdims=True)


@converts("GlobalLpPool")
def _global_lp_pool(x: Value, p: float) -> Value:
    return lift(power(reduce("add", power(abs(real(x)), p), range(2, x.ndim), keepdims=True), 1 / p), x.dtype)


@converts("MaxUnpool")
def _max_unpool(x: Value, indices: Value, output_shape: Value | None = None, **attributes: Any) -> Value:
    shape = Window(**attributes)
    inferred = (*x.shape[:2], *shape.trimmed(shape.covered(x.shape[2:])))
    return unpool(x, indices, inferred if output_shape is None else sizes(output_shape))


@converts("Col2Im")
def _columns_to_image(x: Value, image_shape: Value, block_shape: Value, **attributes: Any) -> Value:
    shape, image = Window(integers(block_shape), **attributes), sizes(image_shape)
    batch, depth, _ = x.shape
    channels = depth // math.prod(shape.kernel_shape)
    padded = shape.padded(full((batch, channels, *image), 0, x.dtype))
    counts = window(padded, shape.axes, shape.kernel_shape, shape.strides, shape.dilations).shape[
        2 : 2 + shape.rank
    ]
    inner = (*shape.kernel_shape, *counts)
    place = tolk.coordinates(len(inner))
    key = [
        iota(inner, place[axis] * shape.dilations[axis] + place[shape.rank + axis] * shape.strides[axis])
        for axis in range(shape.rank)
    ]
    total = indexing.updated(padded, (..., *key), reshape(x, (batch, channels, *inner)), "add")
    return placed(total, [-width for width in shape.pads[: shape.rank]], image)
