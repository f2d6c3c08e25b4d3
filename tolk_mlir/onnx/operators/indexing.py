"""Gathers and scatters. An index that is out of range raises `IndexError` when the model runs."""

from __future__ import annotations

from collections.abc import Sequence

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, Shape
from tolk_mlir.onnx.known import fixed
from tolk_mlir.onnx.operators.registry import CONVERTERS, choice, converts, literal, size, version
from tolk_mlir.onnx.operators.shapes import along
from tolk_mlir.ops import indexing
from tolk_mlir.ops.graph import current
from tolk_mlir.ops.movement import axis_of, expand_dims, flatten, replaced, reshape
from tolk_mlir.ops.reductions import number
from tolk_mlir.ops.values import Value, apply, full, iota, lift, where


def _places(shape: Shape, axis: int) -> Value:
    """The coordinate along one axis, ready to broadcast along the others."""
    return iota(replaced([ONE] * len(shape), axis, shape[axis]), axis)


@converts("Gather")
def _gather(x: Value, indices: Value, axis: int) -> Value:
    place = literal(indices)
    if place is not None and not indices.ndim and indices.dtype.is_integer:
        return along(x, axis, int(place))
    return indexing.index(x, (*[slice(None)] * axis_of(axis, x.ndim), indices))


def _element_key(x: Value, indices: Value, axis: int) -> tuple[Value, ...]:
    if indices.ndim != x.ndim:
        raise ValueError("the data and the indices must have as many dimensions")
    return indexing.along_axis(indices.shape, indices, axis)


@converts("GatherElements")
def _gather_elements(x: Value, indices: Value, axis: int) -> Value:
    return indexing.index(x, _element_key(x, indices, axis))


def _tuple_key(indices: Value, batch_dims: int = 0) -> tuple[Value, ...]:
    batch = [_places(indices.shape[:-1], axis) for axis in range(batch_dims)]
    return (*batch, *(along(indices, -1, part) for part in range(fixed(indices.shape[-1]))))


@converts("GatherND")
def _gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    return indexing.index(x, _tuple_key(indices, batch_dims))


def _scatter(x: Value, key: Sequence[Value], updates: Value, reduction: str) -> Value:
    choice("reduction", reduction, ("none", "add", "mul", "max", "min", "mean"))
    if reduction != "mean":
        kinds = {"none": "set"} | ({"add": "or", "mul": "and"} if x.dtype is DType.BOOL else {})
        return indexing.updated(x, tuple(key), updates, kinds.get(reduction, reduction))
    wide = DType.F64 if x.dtype.is_float else DType.U64 if x.dtype is DType.U64 else DType.I64
    total = indexing.updated(lift(x, wide), tuple(key), lift(updates, wide), "add")
    count = indexing.updated(full(x.shape, 1, wide), tuple(key), 1, "add")
    return lift(total / count if x.dtype.is_float else total // count, x.dtype)


@converts("ScatterElements")
def _scatter_elements(x: Value, indices: Value, updates: Value, axis: int, reduction: str = "none") -> Value:
    return _scatter(x, _element_key(x, indices, axis), updates, reduction)


CONVERTERS["Scatter"] = _scatter_elements


@converts("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    return _scatter(x, _tuple_key(indices), updates, reduction)


@converts("TensorScatter")
def _tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, mode: str, axis: int
) -> Value:
    choice("mode", mode, ("linear", "circular"))
    axis = axis_of(axis, cache.ndim)
    outer = update.shape[: axis + 1]
    places = _places(outer, axis)
    if starts is not None:
        places = places + expand_dims(starts, range(1, axis + 1))
    if mode == "circular":
        places = places % number(cache.shape[axis])
    return indexing.updated(cache, (*(_places(outer, other) for other in range(axis)), places), update)


def unpool(x: Value, indices: Value, shape: Shape) -> Value:
    return reshape(indexing.updated(flatten(full(shape, 0, x.dtype)), flatten(indices), flatten(x)), shape)


@converts("OneHot")
def _one_hot(indices: Value, depth: Value, values: Value, axis: int) -> Value:
    count, axis = size(depth), axis_of(axis, indices.ndim + 1)
    current().require(count, ValueError("the depth is negative"))
    chosen = expand_dims(lift(indices, DType.I64), axis)
    if version() >= 11:
        chosen = where(chosen < 0, chosen + number(count), chosen)
    is_on = apply("eq", chosen, _places(replaced(chosen.shape, axis, count), axis))
    return where(is_on, along(values, 0, 1), along(values, 0, 0))


def reversed_within(x: Value, lengths: Value, time_axis: int) -> Value:
    """The batch is the other of the first two axes."""
    times, rows = (_places(x.shape[:2], axis) for axis in (time_axis, 1 - time_axis))
    lengths = expand_dims(lift(lengths, DType.I64), time_axis)
    source = where(times < lengths, lengths - 1 - times, times)
    return indexing.gather(x, (rows, source) if time_axis else (source, rows))


@converts("ReverseSequence")
def _reverse_sequence(x: Value, lengths: Value, batch_axis: int, time_axis: int) -> Value:
    choice("(batch_axis, time_axis)", (batch_axis, time_axis), ((0, 1), (1, 0)))
    return reversed_within(x, lengths, time_axis)
