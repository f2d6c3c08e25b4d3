"""Views, padding and joining. Refusals are the exceptions that NumPy raises for the same mistake."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import index as as_integer
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tolk_mlir.algebra.index import ONE, ZERO, Index, Shape, maximum, minimum, product, row_major
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects import tolk
from tolk_mlir.ops.graph import current, refuse
from tolk_mlir.ops.values import (
    Operand,
    Sizes,
    Value,
    checked_shape,
    conform,
    emit,
    iota,
    lift,
    listed,
    promoted,
    shape_of,
    where,
)

Axes = Any
"""An axis, a sequence of them, or None for all. A negative one counts from the end."""


def axis_of(axis: Any, rank: int) -> int:
    return normalize_axis_index(as_integer(axis), rank)


def axes_of(axes: Axes, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    return normalize_axis_tuple(tuple(map(as_integer, listed(axes))), rank)


def replaced(items: Sequence[Index], axis: int, *new: Index) -> Shape:
    return (*items[:axis], *new, *items[axis + 1 :])


def ranges_of(shape: Shape) -> Ranges:
    return Ranges((tolk.coordinate(axis), extent) for axis, extent in enumerate(shape))


def reshape(x: Operand, shape: Sizes) -> Value:
    """One size may be -1."""
    value, target, graph = lift(x), shape_of(shape), current()
    error = ValueError(f"cannot reshape array of size {value.size} into shape {target}")
    unknown = [axis for axis, extent in enumerate(target) if not graph.decide(extent)]
    if len(unknown) > 1:
        raise ValueError("can only specify one unknown dimension")
    for axis in unknown:
        rest = product(replaced(target, axis))
        graph.require(rest - 1, error)
        target = replaced(target, axis, value.size // rest)
    if target == value.shape:
        return value
    if not graph.same(value.size, product(target), str(error)):
        raise error
    if value.size == product(target) or (value.size - product(target)).calls():
        return emit(tolk.ReshapeOp, [value], value.dtype, target)
    offset = row_major(target, tolk.coordinates(len(target)))
    return reindex(value, target, ranges_of(target).unravel(offset, value.shape))


def flatten(x: Operand) -> Value:
    value = lift(x)
    return reshape(value, value.size)


def expand_dims(x: Operand, axes: Axes) -> Value:
    value = lift(x)
    rank = value.ndim + len(listed(axes))
    added, extents = axes_of(axes, rank), iter(value.shape)
    return reshape(value, [ONE if axis in added else next(extents) for axis in range(rank)])


def squeeze(x: Operand, axes: Axes = None) -> Value:
    value, graph = lift(x), current()
    chosen = axes_of(axes, value.ndim)
    dropped = [axis for axis in chosen if graph.same(value.shape[axis], 1)]
    if axes is not None and len(dropped) < len(chosen):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    value = conform(value, tuple(ONE if axis in dropped else n for axis, n in enumerate(value.shape)))
    return reshape(value, [extent for axis, extent in enumerate(value.shape) if axis not in dropped])


def permute(x: Operand, order: Axes) -> Value:
    """Axis `i` of the result is axis `order[i]` of `x`."""
    value = lift(x)
    axes = axes_of(order, value.ndim)
    if len(axes) != value.ndim:
        raise ValueError("axes don't match array")
    if axes == tuple(range(value.ndim)):
        return value
    return emit(tolk.PermuteOp, [value], value.dtype, tuple(value.shape[axis] for axis in axes), order=axes)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def moveaxis(x: Operand, source: Axes, destination: Axes) -> Value:
    value = lift(x)
    sources, destinations = axes_of(source, value.ndim), axes_of(destination, value.ndim)
    if len(sources) != len(destinations):
        raise ValueError("`source` and `destination` arguments must have the same number of elements")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(value.ndim) if axis not in sources)
    return permute(value, [moved[axis] if axis in moved else next(others) for axis in range(value.ndim)])


def strided_slice(x: Operand, starts: Sizes, shape: Sizes, steps: Sequence[int]) -> Value:
    """`shape` elements from `starts` on. The caller sees to it that they exist."""
    value, first, target = lift(x), shape_of(starts), shape_of(shape)
    if target == value.shape and set(first) <= {ZERO} and set(steps) <= {1}:
        return value
    return emit(tolk.SliceOp, [value], value.dtype, target, starts=first, steps=tuple(steps))


def flip(x: Operand, axes: Axes = None) -> Value:
    value = lift(x)
    chosen = axes_of(axes, value.ndim)
    starts = [extent - 1 if axis in chosen else ZERO for axis, extent in enumerate(value.shape)]
    return strided_slice(value, starts, value.shape, [-1 if a in chosen else 1 for a in range(value.ndim)])


def reindex(x: Operand, shape: Sizes, position: Iterable[Index]) -> Value:
    """The view whose element at `coordinates` is that of `x` at `position`, which must lie inside."""
    value = lift(x)
    return emit(tolk.ReindexOp, [value], value.dtype, shape_of(shape), position=tuple(position))


def _along(x: Value, axis: int, extent: Index, place: Index) -> Value:
    return reindex(x, replaced(x.shape, axis, extent), replaced(tolk.coordinates(x.ndim), axis, place))


def _part(x: Value, axis: int, start: Index, length: Index, step: int = 1) -> Value:
    steps = [step if other == axis else 1 for other in range(x.ndim)]
    return strided_slice(x, replaced([ZERO] * x.ndim, axis, start), replaced(x.shape, axis, length), steps)


def window(x: Operand, axes: Axes, sizes: Sizes, steps: Any = None, dilations: Any = None) -> Value:
    """Sliding windows: each of `axes` counts the windows, and a new last axis for each runs through one."""
    value, graph, lengths = lift(x), current(), checked_shape(sizes)
    ones = [1] * len(lengths)
    shape = [*value.shape, *lengths]
    places = list(tolk.coordinates(len(shape)))
    for new, (named, length, step, dilation) in enumerate(
        zip(axes, lengths, steps or ones, dilations or ones, strict=True), value.ndim
    ):
        axis = axis_of(named, value.ndim)
        if step < 1 or dilation < 1:
            raise ValueError("a window's stride and dilation must be positive")
        room = shape[axis] - (length - 1) * dilation - 1
        graph.require(room, ValueError("window shape cannot be larger than input array shape"))
        shape[axis] = room // step + 1
        places[axis] = places[axis] * step + places[new] * dilation
    return reindex(value, shape, places[: value.ndim])


def diagonal(x: Operand, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Value:
    value, shift = lift(x), current().extent(offset)
    if value.ndim < 2:
        raise ValueError("diag requires an array of at least two dimensions")
    value = moveaxis(value, (axis1, axis2), (-2, -1))
    *batch, rows, columns = value.shape
    row, column = maximum(-shift, 0), maximum(shift, 0)
    *outer, along = tolk.coordinates(value.ndim - 1)
    length = maximum(minimum(rows - row, columns - column), 0)
    return reindex(value, (*batch, length), (*outer, along + row, along + column))


def roll(x: Operand, shift: Any, axis: int) -> Value:
    value = lift(x)
    axis = axis_of(axis, value.ndim)
    extent = value.shape[axis]
    # Slices load as vectors, where an index with a remainder in it would be a gather.
    moved = current().extent(shift) % extent
    head, tail = _part(value, axis, ZERO, extent - moved), _part(value, axis, extent - moved, moved)
    return concatenate([tail, head], axis)


def repeat(x: Operand, count: Any, axis: int) -> Value:
    """Each element along `axis`, `count` times in a row."""
    value, (times,) = lift(x), checked_shape(count)
    axis = axis_of(axis, value.ndim)
    return _along(value, axis, value.shape[axis] * times, tolk.coordinates(value.ndim)[axis] // times)


def tile(x: Operand, counts: Sizes) -> Value:
    value, times = lift(x), checked_shape(counts)
    value = expand_dims(value, range(len(times) - value.ndim))
    times = (ONE,) * (value.ndim - len(times)) + times
    axes = list(zip(tolk.coordinates(value.ndim), value.shape, times, strict=True))
    position = (place if count == 1 else place % extent for place, extent, count in axes)
    return reindex(value, [extent * count for _, extent, count in axes], position)


def pad(x: Operand, widths: Sequence[Sizes], mode: str = "constant", fill: Operand = 0) -> Value:
    """`widths` is (before, after) for each axis. `mode` is constant, edge, wrap, reflect or symmetric."""
    value, pairs = lift(x), [checked_shape(pair) for pair in widths]
    before = tuple(low for low, _ in pairs)
    shape = tuple(low + extent + high for extent, (low, high) in zip(value.shape, pairs, strict=True))
    if shape == value.shape:
        return value
    if mode != "constant":
        for axis, (low, high) in reversed(list(enumerate(pairs))):
            value = value if low == high == 0 else _extended(value, axis, low, high, mode)
        return value
    filler = lift(fill, value.dtype)
    source = filler.ssa.owner
    known = isinstance(source, tolk.ConstantOp)
    number = source.scalar if isinstance(source, tolk.ConstantOp) else value.dtype.scalar(0)
    padded = emit(tolk.PadOp, [value], value.dtype, shape, before=before, value=number)
    for axis in range(0 if known else value.ndim):
        place = iota(shape, tolk.coordinates(value.ndim)[axis] - before[axis])
        padded = where((place >= 0) & (place < value.shape[axis]), padded, filler)
    return padded


def _extended(x: Value, axis: int, low: Index, high: Index, mode: str) -> Value:
    """`x` with borders on one axis that are made of its own elements."""
    graph, extent, repeated = current(), x.shape[axis], int(mode != "reflect")
    if mode not in ("edge", "wrap", "reflect", "symmetric"):
        refuse("pad", f"the padding mode {mode!r} is not supported: concatenate the border instead")
    graph.require(extent - 1, ValueError("can't extend empty axis using modes other than 'constant'"))
    if mode == "edge":
        return concatenate([_along(x, axis, low, ZERO), x, _along(x, axis, high, extent - 1)], axis)
    if all(graph.proves(extent - 1 + repeated - width) for width in (low, high)):
        if mode == "wrap":
            return concatenate([_part(x, axis, extent - low, low), x, _part(x, axis, ZERO, high)], axis)
        first, last = _part(x, axis, low - repeated, low, -1), _part(x, axis, extent - 2 + repeated, high, -1)
        return concatenate([first, x, last], axis)
    # A border may be longer than the axis, and so repeat.
    period = extent if mode == "wrap" else maximum(2 * (extent - 1 + repeated), 1)
    place = (tolk.coordinates(x.ndim)[axis] - low + low * period) % period
    return _along(
        x, axis, low + extent + high, place if mode == "wrap" else minimum(place, period - repeated - place)
    )


def concatenate(parts: Sequence[Operand], axis: int = 0) -> Value:
    values, graph = [lift(part) for part in parts], current()
    if not values or not values[0].ndim:
        raise ValueError("need at least one array, of one dimension or more, to concatenate")
    dtype, shape = promoted(values), values[0].shape
    axis = axis_of(axis, len(shape))
    message = "all the input array dimensions except for the concatenation axis must match exactly"
    fitted = []
    for value in values:
        if value.ndim != len(shape):
            raise ValueError("all the input arrays must have same number of dimensions")
        wanted = replaced(shape, axis, value.shape[axis])
        if not all(graph.same(a, b, message) for a, b in zip(value.shape, wanted, strict=True)):
            raise ValueError(message)
        fitted.append(conform(lift(value, dtype), wanted))
    fitted = [value for value in fitted if value.shape[axis] != 0] or fitted[:1]
    if len(fitted) == 1:
        return fitted[0]
    total = sum((value.shape[axis] for value in fitted), ZERO)
    return emit(tolk.ConcatenateOp, fitted, dtype, replaced(shape, axis, total), along=Index.of(axis))


def stack(parts: Sequence[Operand], axis: int = 0) -> Value:
    return concatenate([expand_dims(part, axis) for part in parts], axis)


def triangle(rows: Any, columns: Any, offset: Any = 0) -> Value:
    """The mask that is true on and below a diagonal."""
    shape = checked_shape((rows, columns))
    return iota(shape, 1) <= iota(shape, tolk.coordinates(2)[0] + current().diagonal(offset))


def placed(x: Value, before: Sequence[Index | int], shape: Shape, fill: Operand = 0) -> Value:
    """The last axes of `x` padded or cut to `shape`, with their first element at `before`, of either sign."""
    graph, kept = current(), x.ndim - len(shape)
    widths, starts = [(ZERO, ZERO)] * kept, [ZERO] * kept
    for start, extent, wanted in zip(map(Index.of, before), x.shape[kept:], shape, strict=True):
        low, high = (n if graph.decide(n) else ZERO for n in (start, wanted - start - extent))
        widths.append((low, high))
        starts.append(low - start)
    return strided_slice(pad(x, widths, fill=fill), starts, (*x.shape[:kept], *shape), [1] * x.ndim)
