"""Gathers and scatters. Where PyTorch allows no negative index, one raises `IndexError` here too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, Index
from tolk_mlir.frontends.torch.aten.pointwise import as_type
from tolk_mlir.frontends.torch.aten.registry import Result, lowers
from tolk_mlir.ops import nn
from tolk_mlir.ops.elementwise import clip, isnan
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.indexing import along_axis, gather, index, take_along_axis, updated
from tolk_mlir.ops.movement import expand_dims, flatten, replaced, reshape, stack, strided_slice
from tolk_mlir.ops.reductions import combiner, number, reduce, scan
from tolk_mlir.ops.values import Operand, Value, apply, broadcast_to, fit, iota, lift, where

_KINDS = {"sum": "add", "mean": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}


def _vector(x: Value) -> Value:
    """PyTorch indexes a scalar as if it had one axis."""
    return x if x.ndim else flatten(x)


def _strict(indices: Value, extent: Index) -> Value:
    wide = lift(_vector(indices), DType.I64)
    return where(wide < 0, number(extent), wide)


def _on_axis(x: Value, dim: int, indices: Value) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), indices)


def _corner(x: Value, shape: Sequence[Index]) -> Value:
    return strided_slice(x, [ZERO] * x.ndim, shape, [1] * x.ndim)


def _key(indices: Sequence[Value | None]) -> tuple[Any, ...]:
    if any(item is not None and item.dtype in (DType.BOOL, DType.U8) for item in indices):
        refuse("op", "indexing by a mask has a shape that depends on the data: use torch.where")
    return tuple(slice(None) if item is None else item for item in indices)


@lowers("embedding")
def _embedding(out: Result, weight: Value, indices: Value, *_: Any) -> Value:
    return nn.embedding(indices, weight)


@lowers("index _unsafe_index")
def _index(out: Result, x: Value, indices: Sequence[Value | None]) -> Value:
    return index(x, _key(indices))


@lowers("index_select")
def _index_select(out: Result, x: Value, dim: int, indices: Value) -> Value:
    x = _vector(x)
    return reshape(index(x, _on_axis(x, dim, _strict(indices, x.shape[dim]))), out.shape)


@lowers("gather")
def _gather(out: Result, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    if ZERO in out.shape:
        return fit(0, out.dtype, out.shape)
    x = _vector(x)
    picked = _strict(indices, x.shape[dim])
    corner = _corner(x, replaced(picked.shape, dim % x.ndim, x.shape[dim]))
    return reshape(take_along_axis(corner, picked, dim), out.shape)


def _written(x: Value, key: Any, new: Operand, kind: str) -> Value:
    if kind == "set":
        return updated(x, key, new)
    return updated(x, key, new, combiner(kind, x.dtype))


@lowers("index_put _unsafe_index_put")
def _index_put(
    out: Result, x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool = False
) -> Value:
    given = [(axis, item) for axis, item in enumerate(indices) if item is not None]
    if len(given) == 1 and given[0][1].dtype in (DType.BOOL, DType.U8) and new.size == 1:
        axis, mask = given[0]
        new = lift(reshape(new, ()), x.dtype)
        mask = expand_dims(mask, range(mask.ndim, x.ndim - axis))
        return where(mask, apply(combiner("add", x.dtype), x, new) if accumulate else new, x)
    return _written(x, _key(indices), new, "add" if accumulate else "set")


def _reduced_into(x: Value, key: Any, new: Value, how: str | None, include_self: bool) -> Value:
    kind = "set" if how is None else _KINDS.get(how, how)
    if not include_self:
        first = {"add": 0, "mul": 1, "max": x.dtype.lowest, "min": x.dtype.highest}[kind]
        x = updated(x, key, lift(first, x.dtype))
    total = _written(x, key, new, kind)
    if how != "mean":
        return total
    counts = updated(fit(int(include_self), DType.I64, x.shape), key, 1, "add")
    divisor = lift(apply("max", counts, 1), x.dtype)
    return total / divisor if x.dtype.is_float else total // divisor


@lowers("scatter scatter_reduce")
def _scatter(
    out: Result,
    x: Value,
    dim: int,
    indices: Value,
    new: Operand,
    reduce: Any = None,
    include_self: bool = True,
) -> Value:
    if ZERO in indices.shape:
        return x
    x = _vector(x)
    picked, new = _strict(indices, x.shape[dim]), as_type(new, x.dtype)
    new = _corner(new, picked.shape) if new.ndim else new
    key = along_axis(picked.shape, picked, dim)
    return reshape(_reduced_into(x, key, new, reduce, include_self), out.shape)


@lowers("scatter_add")
def _scatter_add(out: Result, x: Value, dim: int, indices: Value, new: Value) -> Value:
    return _scatter(out, x, dim, indices, new, "sum")


@lowers("index_copy index_reduce")
def _index_reduce(
    out: Result, x: Value, dim: int, indices: Value, new: Value, reduce: Any = None, include_self: bool = True
) -> Value:
    x = _vector(x)
    key = _on_axis(x, dim, _strict(indices, x.shape[dim]))
    return reshape(_reduced_into(x, key, _vector(new), reduce, include_self), out.shape)


@lowers("take")
def _take(out: Result, x: Value, indices: Value) -> Value:
    return gather(flatten(x), [indices])


@lowers("put")
def _put(out: Result, x: Value, indices: Value, new: Value, accumulate: bool = False) -> Value:
    written = _written(flatten(x), flatten(indices), flatten(new), "add" if accumulate else "set")
    return reshape(written, out.shape)


@lowers("masked_scatter")
def _masked_scatter(out: Result, x: Value, mask: Value, source: Value) -> Value:
    if ZERO in source.shape:
        return broadcast_to(x, out.shape)
    chosen = flatten(broadcast_to(mask, out.shape))
    places = clip(scan("add", lift(chosen, DType.I64)) - 1, 0)
    return where(mask, reshape(gather(flatten(source), [places]), out.shape), x)


def _count_before(edges: Value, x: Value, right: bool) -> Value:
    """A binary search of the last axis of `edges` for each element of `x`."""
    extent = edges.shape[-1]
    if not extent.is_constant:
        rows = edges if edges.ndim == 1 else expand_dims(edges, -2)
        return reduce("add", lift(_precedes(rows, expand_dims(x, -1), right), DType.I64), -1)
    count, length = fit(0, DType.I64, x.shape), int(extent)
    for bit in reversed(range(length.bit_length())):
        trial = count + (1 << bit)
        place = clip(trial, None, length) - 1
        edge = gather(edges, [place]) if edges.ndim == 1 else take_along_axis(edges, place, -1)
        count = where((trial <= length) & _precedes(edge, x, right), trial, count)
    return count


def _precedes(edge: Value, x: Value, right: bool) -> Value:
    return ~(edge > x if right else edge >= x)


@lowers("searchsorted")
def _searchsorted(
    out: Result,
    edges: Value,
    x: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    edges = edges if sorter is None else take_along_axis(edges, sorter, -1)
    x = lift(x, edges.dtype if type(x) is float and edges.dtype.is_float else None)
    return _count_before(edges, x, right or side == "right")


@lowers("bucketize")
def _bucketize(out: Result, x: Operand, edges: Value, **options: bool) -> Value:
    return _searchsorted(out, edges, x, False, options.get("right", False))


@lowers("repeat_interleave.Tensor")
def _repeat_interleave(out: Result, counts: Value, output_size: Any = None) -> Value:
    if output_size is None:
        refuse("op", "repeat_interleave has a shape that depends on the data: pass output_size")
    return _count_before(scan("add", lift(counts, DType.I64)), iota(out.shape), right=True)


@lowers("nonzero_static")
def _nonzero_static(out: Result, x: Value, size: Any, fill_value: int = -1) -> Value:
    if not x.ndim or ZERO in x.shape:
        return fit(fill_value, out.dtype, out.shape)
    seen = scan("add", lift(lift(flatten(x), DType.BOOL), DType.I64))
    place = rest = _count_before(seen, iota(out.shape[:1]), right=True)
    columns = []
    for extent in reversed(x.shape):
        columns.append(where(place < number(x.size), rest % number(extent), fill_value))
        rest //= number(extent)
    return stack(columns[::-1], 1)


@lowers("histc")
def _histc(out: Result, x: Value, bins: int = 100, min: Operand = 0, max: Operand = 0) -> Value:
    values = flatten(lift(x, out.wide))
    low, high = lift(min, out.wide), lift(max, out.wide)
    if ZERO not in x.shape:
        unset = apply("eq", low, high)
        low, high = where(unset, reduce("min", values), low), where(unset, reduce("max", values), high)
    margin = lift(apply("eq", low, high), out.wide)
    low, high = low - margin, high + margin
    inside = (values >= low) & (values <= high) & ~isnan(values)
    places = where(inside, clip(lift((values - low) * bins / (high - low), DType.I64), 0, bins - 1), 0)
    return updated(fit(0, DType.I64, out.shape), places, lift(inside, DType.I64), "add")
