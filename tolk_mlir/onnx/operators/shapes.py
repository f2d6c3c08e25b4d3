"""Operators that read or make shapes, and those that only move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, ZERO, Index, ceil_div, product
from tolk_mlir.dialects import tolk
from tolk_mlir.onnx.model import Array
from tolk_mlir.onnx.operators.registry import (
    Known,
    choice,
    converts,
    element_type,
    floats,
    importing,
    integer,
    integers,
    size,
    sizes,
)
from tolk_mlir.ops import indexing, movement
from tolk_mlir.ops.graph import current
from tolk_mlir.ops.movement import axes_of, axis_of, permute, placed, reshape
from tolk_mlir.ops.reductions import number
from tolk_mlir.ops.values import (
    Operand,
    Value,
    apply,
    broadcast_shapes,
    broadcast_to,
    checked_shape,
    constant,
    full,
    iota,
    lift,
    where,
)

_ENDLESS = 2**31 - 1
"""Exporters write this, or more, for a slice that runs to the end."""


def along(x: Value, axis: int, key: slice | int | Index) -> Value:
    return indexing.index(x, (*[slice(None)] * axis_of(axis, x.ndim), key))


@converts("Shape")
def _shape(x: Value, start: int = 0, end: int | None = None) -> Value:
    shape = x.shape[start:end]
    if all(extent.is_constant for extent in shape):
        return constant(np.array([int(extent) for extent in shape], np.int64))
    return movement.stack([lift(number(extent), DType.I64) for extent in shape])


@converts("Size")
def _size(x: Value) -> Value:
    return lift(number(x.size), DType.I64)


@converts("Reshape")
def _reshape(x: Value, shape: Known, allowzero: int = 0) -> Value:
    graph, target = current(), list(sizes(shape))
    for axis, extent in enumerate(target):
        is_kept = axis < x.ndim and extent == x.shape[axis]
        if not allowzero and not is_kept and graph.same(extent, 0):
            target[axis] = x.shape[axis]
        if not graph.decide(extent + 1):
            raise ValueError(f"the shape has the size {extent}")
    return reshape(x, target)


@converts("Flatten")
def flatten(x: Value, axis: int) -> Value:
    if not -x.ndim <= axis <= x.ndim:
        raise ValueError(f"the axis {axis} is out of range for {x.ndim} dimensions")
    return reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Squeeze")
def _squeeze(x: Value, axes: Known | None = None) -> Value:
    return movement.squeeze(x, None if axes is None else integers(axes))


@converts("Unsqueeze")
def _unsqueeze(x: Value, axes: Known) -> Value:
    return movement.expand_dims(x, integers(axes))


@converts("Transpose")
def _transpose(x: Value, perm: list[int] | None = None) -> Value:
    return permute(x, range(x.ndim)[::-1] if perm is None else perm)


@converts("Expand")
def _expand(x: Value, shape: Value) -> Value:
    return broadcast_to(x, broadcast_shapes(x.shape, sizes(shape)))


@converts("Tile")
def _tile(x: Value, repeats: Value, axis: Value | None = None) -> Value:
    counts = sizes(repeats)
    if axis is not None:
        counts = movement.replaced([ONE] * x.ndim, axis_of(integer(axis), x.ndim), size(repeats))
    if len(counts) != x.ndim:
        raise ValueError(f"{len(counts)} repeats do not fit {x.ndim} dimensions")
    return movement.tile(x, counts)


@converts("Concat")
def _concatenate(*parts: Value, axis: int = 1) -> Value:
    return movement.concatenate(parts, axis)


def parts_of(x: Value, axis: int, lengths: Sequence[Index]) -> tuple[Value, ...]:
    graph, axis = current(), axis_of(axis, x.ndim)
    if not all(map(graph.decide, lengths)) or not graph.same(sum(lengths, ZERO), x.shape[axis]):
        raise ValueError(f"cannot split {x.shape[axis]} elements into {list(lengths)}")
    return tuple(
        movement.strided_slice(
            x,
            movement.replaced([ZERO] * x.ndim, axis, start),
            movement.replaced(x.shape, axis, length),
            [1] * x.ndim,
        )
        for start, length in zip(accumulate(lengths, initial=ZERO), lengths, strict=False)
    )


@converts("Split")
def _split(x: Value, split: Known | None = None, axis: int = 0, num_outputs: int = 0) -> tuple[Value, ...]:
    if split is not None:
        return parts_of(x, axis, sizes(split))
    extent, count = x.shape[axis_of(axis, x.ndim)], len(importing().node.outputs)
    if num_outputs not in (0, count):
        raise ValueError(f"num_outputs is {num_outputs}, but there are {count} outputs")
    length = extent // count if current().same(extent % count, 0) else ceil_div(extent, count)
    return parts_of(x, axis, [length] * (count - 1) + [extent - length * (count - 1)])


@converts("Slice")
def _slice(
    x: Value, starts: Known, ends: Known, axes: Known | None = None, steps: Known | None = None
) -> Value:
    graph, first, last = current(), sizes(starts), sizes(ends)
    chosen = axes_of(range(len(first)) if axes is None else integers(axes), x.ndim)
    strides = [1] * len(first) if steps is None else integers(steps)
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(chosen, first, last, strides, strict=True):
        extent, bounds = x.shape[axis], []
        for bound in (start, end):
            is_far = bound.is_constant and abs(int(bound)) >= _ENDLESS
            if is_far and (abs(int(bound)) >= 2**62 or graph.decide(_ENDLESS - 2 - extent)):
                bound = extent if int(bound) > 0 else -extent - 1
            bounds.append(bound)
        # Unlike Python's, a backward slice that starts before the first element still has that one.
        if step < 0 and not graph.decide(bounds[0] + extent):
            bounds[0] = ZERO
        key[axis] = slice(bounds[0], bounds[1], max(-_ENDLESS, min(step, _ENDLESS)))
    return indexing.index(x, tuple(key))


@converts("Pad")
def _pad(
    x: Value,
    pads: Known | None = None,
    value: Operand = None,
    axes: Value | None = None,
    mode: str = "constant",
    paddings: Known = (),
) -> Value:
    choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    graph, amounts = current(), sizes(paddings if pads is None else pads)
    chosen = axes_of(None if axes is None else integers(axes), x.ndim)
    widths = [(ZERO, ZERO)] * x.ndim
    for axis, low, high in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        widths[axis] = low, high
    fill = 0 if value is None else reshape(value, ()) if isinstance(value, Value) and value.ndim else value
    shape = tuple(low + extent + high for extent, (low, high) in zip(x.shape, widths, strict=True))
    if mode == "constant":
        return placed(x, [low for low, _ in widths], checked_shape(shape), fill)
    # A negative width cuts elements off, before the rest is extended.
    cuts = [[ZERO if graph.decide(width) else width for width in pair] for pair in widths]
    kept = checked_shape([low + extent + high for extent, (low, high) in zip(x.shape, cuts, strict=True)])
    rest = [(a - c, b - d) for (a, b), (c, d) in zip(widths, cuts, strict=True)]
    return movement.pad(placed(x, [low for low, _ in cuts], kept), rest, mode)


@converts("ConstantOfShape")
def _constant_of_shape(shape: Value, value: Array | None = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return full(sizes(shape), fill.item(), fill.dtype)


@converts("Range")
def _range(start: Value, limit: Value, delta: Value, stash_type: int = 1) -> Value:
    if start.dtype.is_integer:
        step = integer(delta)
        if not step:
            raise ValueError("delta is zero")
        first, span = size(start), (size(limit) - size(start)) * (1 if step > 0 else -1)
        count = ceil_div(span, abs(step)) if current().decide(span) else ZERO
        return lift(iota([count], tolk.coordinates(1)[0] * step + first), start.dtype)
    (low,), (high,), (gap,) = floats(start), floats(limit), floats(delta)
    wide = element_type(stash_type) if start.dtype.is_narrow_float else start.dtype
    places = lift(iota([max(math.ceil((high - low) / gap), 0)]), wide)
    return lift(places * gap + low, start.dtype)


@converts("EyeLike")
def _eye_like(x: Value, k: int, dtype: int | None = None) -> Value:
    rows, columns = x.shape
    ones = apply("eq", iota((rows, columns), 1), iota((rows, columns), tolk.coordinates(2)[0] + k))
    return lift(ones, x.dtype if dtype is None else element_type(dtype))


@converts("Trilu")
def _triangle(x: Value, k: Value | None = None, *, upper: int) -> Value:
    rows, columns = (iota(x.shape[-2:], axis) for axis in (0, 1))
    above, diagonal = columns - rows, 0 if k is None else reshape(k, ())
    return where(above >= diagonal if upper else above <= diagonal, x, full((), 0, x.dtype))


@converts("DepthToSpace")
def _depth_to_space(x: Value, blocksize: int, mode: str = "DCR") -> Value:
    choice("mode", mode, ("DCR", "CRD"))
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    inner, order = (
        ((*block, depth), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, *block), (0, 1, 4, 2, 5, 3))
    )
    spread = permute(reshape(x, (batch, *inner, height, width)), order)
    return reshape(spread, (batch, depth, height * blocksize, width * blocksize))


@converts("SpaceToDepth")
def _space_to_depth(x: Value, blocksize: int, mode: str = "DCR") -> Value:
    choice("mode", mode, ("DCR", "CRD"))
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(permute(blocks, order), (batch, channels * blocksize**2, rows, columns))
