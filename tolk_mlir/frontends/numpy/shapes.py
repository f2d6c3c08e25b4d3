"""NumPy's functions that rearrange elements. Those that give views there give views here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from operator import index as as_integer
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, minimum, product
from tolk_mlir.dialects.tolk import coordinates
from tolk_mlir.frontends.numpy.dispatch import implements, traced_in, unsupported
from tolk_mlir.frontends.numpy.numbers import Number
from tolk_mlir.frontends.numpy.trace import active
from tolk_mlir.frontends.numpy.tracer import METHODS, Tracer, operand, traced
from tolk_mlir.ops import indexing, movement, values
from tolk_mlir.ops.movement import axes_of, axis_of
from tolk_mlir.ops.values import Value, dtype_of, lift, listed, shape_of


def along(axis: int, entry: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, entry)


@implements(np.reshape)
def reshape(a: Tracer, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    if order == "F":
        return transpose(reshape(transpose(a), listed(shape)[::-1], copy=copy))
    if order not in ("C", None):
        unsupported(f"the order {order!r}", a, "a traced array has no strides, so name 'C' or 'F'")
    trace, own = active(), a.value.size.variables
    # An integer that says how to divide the elements up is a constant, however often it changes.
    target = [trace.fix(n, [p for p in trace.parameters_in(n) if p not in own]) for n in shape_of(shape)]
    result = a.view_by(partial(movement.reshape, shape=target), kind="reshape")
    return Tracer(result.value) if copy else result


@implements(np.ravel)
def ravel(a: Tracer, order: Any = "C") -> Any:
    if order == "F":
        return ravel(transpose(a))
    return a.view_by(movement.flatten, kind="ravel") if order == "C" else reshape(a, -1, order)


@implements(np.transpose)
def transpose(a: Tracer, axes: Any = None) -> Tracer:
    order = axes_of(range(a.ndim)[::-1] if axes is None else axes, a.ndim)
    moved = [axis for axis in order if a.value.shape[axis] != 1]
    return a.view_by(partial(movement.permute, order=order), ordered=moved == sorted(moved))


@implements(np.swapaxes)
def swapaxes(a: Tracer, axis1: int, axis2: int) -> Tracer:
    first, second = axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    return transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Tracer) -> Tracer:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Tracer, source: Any, destination: Any) -> Tracer:
    before, after = axes_of(source, a.ndim), axes_of(destination, a.ndim)
    return a.view_by(partial(movement.moveaxis, source=before, destination=after), ordered=before == after)


@implements(np.rollaxis)
def rollaxis(a: Tracer, axis: int, start: int = 0) -> Tracer:
    axis, start = axis_of(axis, a.ndim), as_integer(start) + a.ndim * (as_integer(start) < 0)
    return moveaxis(a, axis, start - (axis < start))


@implements(np.expand_dims)
def expand_dims(a: Tracer, axis: Any) -> Tracer:
    return a.view_by(partial(movement.expand_dims, axes=tuple(listed(axis))))


@implements(np.squeeze)
def squeeze(a: Tracer, axis: Any = None) -> Tracer:
    return a.view_by(partial(movement.squeeze, axes=axis if axis is None else tuple(listed(axis))))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tracer:
    return traced(array).view_by(partial(values.broadcast_to, shape=shape_of(shape)), kind="readonly")


@implements(np.broadcast_arrays)
def broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Tracer, ...]:
    items = [traced(array) for array in arrays]
    shape = values.broadcast_shapes(*(item.value.shape for item in items))
    return tuple(item if item.value.shape == shape else broadcast_to(item, shape) for item in items)


def _at_least(rank: int, array: Any) -> Tracer:
    item = traced(array)
    if rank == 3 and 0 < item.ndim < 3:
        return _at_least(2, item)[..., None]
    return item if item.ndim >= rank else expand_dims(item, range(rank - item.ndim))


def _each_at_least(rank: int, *arrays: Any) -> Any:
    return _at_least(rank, arrays[0]) if len(arrays) == 1 else tuple(_at_least(rank, a) for a in arrays)


for _rank, _function in enumerate((np.atleast_1d, np.atleast_2d, np.atleast_3d), 1):
    implements(_function)(partial(_each_at_least, _rank))


@implements(np.flip)
def flip(m: Tracer, axis: Any = None) -> Tracer:
    return m.view_by(partial(movement.flip, axes=axes_of(axis, m.ndim)))


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def rot90(m: Tracer, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tracer:
    first, second = axes_of(axes, m.ndim)
    for _ in range(as_integer(k) % 4):
        m = swapaxes(flip(m, second), first, second)
    return m


@implements(np.diagonal)
def diagonal(a: Tracer, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    derive = partial(movement.diagonal, offset=offset, axis1=axis1, axis2=axis2)
    return a.view_by(derive, ordered=a.ndim == 2, kind="readonly")


implements(np.linalg.diagonal)(lambda x, offset=0: diagonal(x, offset, -2, -1))


@implements(np.diag)
def diag(v: Tracer, k: int = 0) -> Any:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    k = as_integer(k)
    column = np.pad(v, (max(-k, 0), max(k, 0)))[:, None]
    return np.where(np.eye(column.shape[0], k=k, dtype=bool, like=v), column, v.dtype.type(0))


implements(np.diagflat)(lambda v, k=0: diag(ravel(v), k))


@implements(np.fill_diagonal)
def fill_diagonal(a: Tracer, val: Any) -> None:
    if a.ndim < 2 or (a.ndim > 2 and any(size != a.shape[0] for size in a.shape)):
        raise ValueError("array must be at least 2-d, and beyond that have dimensions of equal length")
    length = minimum(*a.value.shape[:2])
    filler = operand(val)
    if not values.is_weak(filler):
        flat = movement.flatten(filler)
        if active().same(flat.size, 0):
            return
        filler = movement.reindex(flat, length, [coordinates(1)[0] % flat.size])
    a.view_by(lambda value: movement.reindex(value, length, coordinates(1) * a.ndim)).write(None, filler)


@implements(sliding_window_view)
def windows(
    x: Tracer, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    sizes, axes = shape_of(window_shape), range(x.ndim) if axis is None else listed(axis)
    if len(sizes) != len(axes):
        raise ValueError(f"got {len(sizes)} window_shape elements for {len(axes)} axes")
    derive = partial(movement.window, axes=axes, sizes=sizes)
    return x.view_by(derive, ordered=False, kind="" if writeable else "readonly")


@implements(np.concatenate)
def concatenate(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Value:
    parts = [traced(part).value for part in arrays]
    for part in parts if dtype is not None else ():
        if not np.can_cast(part.dtype.numpy, dtype, casting):
            raise TypeError(
                f"Cannot cast array data from {part.dtype.numpy} to {dtype} by the rule {casting!r}"
            )
    parts = parts if dtype is None else [lift(part, dtype_of(dtype)) for part in parts]
    return movement.concatenate(parts if axis is not None else list(map(movement.flatten, parts)), axis or 0)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, out: Any = None, **options: Any) -> Value:
    return concatenate([movement.expand_dims(traced(part), axis) for part in arrays], axis, **options)


@implements(np.hstack)
def hstack(tup: Any, **options: Any) -> Value:
    parts = [_at_least(1, part) for part in tup]
    return concatenate(parts, int(parts[0].ndim > 1), **options)


implements(np.vstack)(lambda tup, **options: concatenate([_at_least(2, a) for a in tup], 0, **options))
implements(np.dstack)(lambda tup: concatenate([_at_least(3, a) for a in tup], 2))
implements(np.column_stack)(
    lambda tup: concatenate([a if a.ndim > 1 else reshape(a, (-1, 1)) for a in map(traced, tup)], 1)
)
implements(np.append)(lambda arr, values, axis=None: concatenate([arr, values], axis))


@implements(np.block)
def block(arrays: Any) -> Value:
    def depth(item: Any) -> int:
        return 1 + depth(item[0]) if type(item) is list else 0

    def rank(item: Any) -> int:
        return max(map(rank, item)) if type(item) is list else traced(item).ndim

    def join(item: Any, ndim: int) -> Value:
        if type(item) is list:
            return movement.concatenate([join(part, ndim) for part in item], -depth(item))
        return movement.expand_dims(traced(item), range(ndim - rank(item)))

    return join(arrays, max(depth(arrays), rank(arrays)))


@implements(np.array_split)
def array_split(ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    axis = axis_of(axis, ary.ndim)
    if isinstance(indices_or_sections, int | np.integer):
        sections = as_integer(indices_or_sections)
        if sections <= 0:
            raise ValueError("number sections must be larger than 0.")
        each, extra = divmod(ary.shape[axis], sections)
        cuts = [each * part + min(extra, part) for part in range(1, sections)]
    else:
        cuts = list(indices_or_sections)
    return [ary[along(axis, slice(start, stop))] for start, stop in pairwise([None, *cuts, None])]


@implements(np.split)
def split(ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    if not isinstance(indices_or_sections, int | np.integer):
        return array_split(ary, indices_or_sections, axis)
    axis, sections, shape = axis_of(axis, ary.ndim), as_integer(indices_or_sections), ary.value.shape
    if sections <= 0 or ary.shape[axis] % sections:
        raise ValueError("array split does not result in an equal division")
    each, steps = shape[axis] // sections, [1] * ary.ndim
    part = partial(movement.strided_slice, shape=movement.replaced(shape, axis, each), steps=steps)
    starts = [movement.replaced([ZERO] * ary.ndim, axis, each * number) for number in range(sections)]
    return [ary.view_by(partial(part, starts=start)) for start in starts]


implements(np.hsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ary.ndim > 1)))
implements(np.vsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 0))
implements(np.dsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))
implements(np.unstack)(lambda x, axis=0: tuple(moveaxis(x, axis, 0)))


@implements(np.roll)
def roll(a: Tracer, shift: Any, axis: Any = None) -> Value:
    if axis is None:
        return movement.reshape(roll(ravel(a), shift, 0), a.value.shape)
    value, shifts, axes = a.value, listed(shift), listed(axis)
    count = np.broadcast_shapes(len(shifts), len(axes))[0]
    for step, named in zip(shifts * (count // len(shifts)), axes * (count // len(axes)), strict=True):
        if type(step) is Tracer:
            extent = value.shape[axis_of(named, a.ndim)]
            places = (values.iota(extent) - lift(step, DType.I64)) % extent
            value = indexing.index(value, along(axis_of(named, a.ndim), places))
        else:
            value = movement.roll(value, step, named)
    return value


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Value:
    value = traced(a).value
    value, axis = (movement.flatten(value), 0) if axis is None or not value.ndim else (value, axis)
    if type(repeats) is Number or (type(repeats) is not Tracer and np.size(repeats) == 1):
        return movement.repeat(value, listed(repeats)[0], axis)
    axis = axis_of(axis, value.ndim)
    if type(repeats) is Tracer:
        unsupported("np.repeat by traced counts", repeats, "its result has a data-dependent shape")
    return indexing.index(value, along(axis, np.repeat(np.arange(traced(value).shape[axis]), repeats)))


implements(np.tile)(lambda A, reps: movement.tile(traced(A), reps))


def _pairs(items: Any, rank: int) -> list[list[Any]]:
    """A (before, after) for each axis, from any of the forms that `np.pad` takes."""
    rows = listed(items)
    pairs = [listed(row) for row in rows] if any(listed(row)[0] is not row for row in rows) else [rows]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ValueError(f"np.pad needs a (before, after) pair for each of {rank} axes, not {items}")
    return [pair * (2 // len(pair)) for pair in pairs] * (rank // len(pairs))


@implements(np.pad)
def pad(array: Tracer, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Value:
    if isinstance(pad_width, dict):
        given = {axis_of(axis, array.ndim): listed(width) for axis, width in pad_width.items()}
        pad_width = [given.get(axis, [0]) for axis in range(array.ndim)]
    value, widths = array.value, _pairs(pad_width, array.ndim)
    if mode not in ("constant", "empty"):
        return movement.pad(value, widths, mode)
    fills = _pairs(constant_values, array.ndim)
    if all(fill is fills[0][0] for pair in fills for fill in pair) and fills:
        return movement.pad(value, widths, fill=fills[0][0])
    for axis, ((before, after), (low, high)) in enumerate(zip(widths, fills, strict=True)):
        for width, fill in (((before, 0), low), ((0, after), high)):
            value = movement.pad(
                value, [width if a == axis else (0, 0) for a in range(array.ndim)], fill=fill
            )
    return value


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Value:
    source = traced(a) if axis is not None else ravel(traced(a))
    axis = axis_of(axis or 0, source.ndim)
    if mode != "raise" or any(type(item) is Tracer for item in traced_in(indices)):
        indices = traced(indices).astype(np.intp, casting="same_kind")
    if mode != "raise":
        extent = source.shape[axis]
        indices = indices % extent if mode == "wrap" else np.clip(indices, 0, extent - 1)
    return source[
        along(axis, indices if type(indices) in (Tracer, Number) else np.asarray(indices, np.intp))
    ].value


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Value:
    return indexing.take_along_axis(
        ravel(traced(arr)) if axis is None else traced(arr), traced(indices), axis or 0
    )


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if type(arr) is not Tracer:
        unsupported(
            "np.put_along_axis into an ordinary array", (indices, values), "make that array with like="
        )
    target = arr.view_by(movement.flatten) if axis is None else arr
    target[indexing.along_axis(target.value.shape, traced(indices).value, axis or 0)] = values


@implements(np.put)
def put(a: Any, ind: Any, v: Any) -> None:
    if type(a) is not Tracer:
        unsupported("np.put into an ordinary array", (ind, v), "make that array with like=")
    places = movement.flatten(traced(ind))
    if traced(v).size:
        a.view_by(movement.flatten)[places] = resize(traced(v, a.dtype), places.shape)


@implements(np.resize)
def resize(a: Tracer, new_shape: Any) -> Value:
    flat, shape = movement.flatten(a), values.checked_shape(new_shape)
    if active().same(flat.size, 0):
        return values.full(shape, 0, flat.dtype)
    total = product(shape)
    return movement.reshape(movement.reindex(flat, total, [coordinates(1)[0] % flat.size]), shape)


@implements(np.delete)
def delete(arr: Tracer, obj: Any, axis: Any = None) -> Value:
    size = arr.size if axis is None else arr.shape[axis]
    return take(
        arr, np.delete(np.arange(size), np.asarray(obj) if type(obj) in (Tracer, Number) else obj), axis
    )


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Value:
    source = ravel(traced(arr)) if axis is None else traced(arr)
    axis, size = axis_of(axis or 0, source.ndim), source.shape[axis or 0]
    if not isinstance(obj, int | np.integer):
        unsupported("np.insert at several places", (arr, obj, values), "use np.concatenate")
    if not -size <= obj <= size:
        raise IndexError(f"index {obj} is out of bounds for axis {axis} with size {size}")
    new = lift(traced(values, source.dtype), source.value.dtype)
    new = movement.moveaxis(movement.expand_dims(new, range(source.ndim - new.ndim)), 0, axis)
    middle = broadcast_to(new, movement.replaced(source.value.shape, axis, new.shape[axis]))
    return concatenate([source[along(axis, slice(obj))], middle, source[along(axis, slice(obj, None))]], axis)


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Value, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = [1 - n if indexing == "xy" and n < 2 <= len(xi) else n for n in range(len(xi))]
    grids = [
        movement.expand_dims(movement.flatten(traced(x)), [a for a in range(len(xi)) if a != axis])
        for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(grids if sparse else (grid.value for grid in broadcast_arrays(*grids)))


implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
implements(np.real, np.real_if_close)(lambda val: val)
implements(np.imag)(lambda val: np.zeros_like(val))

METHODS.update(
    T=property(transpose),
    mT=property(matrix_transpose),
    real=property(np.real),
    imag=property(np.imag),
    flat=property(lambda x: x.view_by(movement.flatten)),
    flatten=lambda x, order="C": Tracer(ravel(x, order).value),
    reshape=lambda x, *shape, **options: reshape(x, shape[0] if len(shape) == 1 else shape, **options),
    transpose=lambda x, *axes: transpose(x, axes[0] if len(axes) == 1 else axes or None),
)
