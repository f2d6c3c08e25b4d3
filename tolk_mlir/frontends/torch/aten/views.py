"""Views, copies, padding and joining. A graph value has no strides, so a copy is the value itself."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, ZERO, Index, Shape, minimum
from tolk_mlir.dialects import tolk
from tolk_mlir.frontends.torch.aten.pointwise import as_type
from tolk_mlir.frontends.torch.aten.registry import Result, axes_in, lowers, wrapped
from tolk_mlir.ops import movement
from tolk_mlir.ops.graph import current, refuse
from tolk_mlir.ops.indexing import select, write
from tolk_mlir.ops.movement import replaced, reshape, strided_slice
from tolk_mlir.ops.values import Operand, Value, bitcast, broadcast_to, fit, lift, shape_of


def _with_copies(names: str) -> str:
    parts = (name.partition(".") for name in names.split())
    return " ".join(f"{op}{dot}{overload} {op}_copy{dot}{overload}" for op, dot, overload in parts)


@lowers(
    _with_copies("alias detach lift_fresh")
    + " clone _to_copy prims.convert_element_type prims.view_of prims.clone"
    + " prims.device_put prims.copy_strided"
)
def _same(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    if x.dtype.is_float and out.dtype.is_integer and out.dtype.bits < 32:
        # PyTorch goes through a wide integer, so that a negative float wraps.
        return lift(x, DType.I64)
    return x


@lowers(
    _with_copies("view.default squeeze unsqueeze _reshape_alias")
    + " _unsafe_view prims.reshape prims.squeeze prims.collapse prims.collapse_view prims.split_dim"
)
def _reshape(out: Result, x: Value, *_: Any) -> Value:
    return reshape(x, out.shape)


@lowers(_with_copies("view.dtype") + " prims.view_of_dtype")
def _bitcast(out: Result, x: Value, *_: Any) -> Value:
    return bitcast(x, out.dtype)


@lowers(_with_copies("expand"))
def _expand(out: Result, x: Value, *_: Any, implicit: bool = False) -> Value:
    return broadcast_to(x, out.shape)


@lowers("prims.broadcast_in_dim")
def _broadcast_in_dim(out: Result, x: Value, shape: Any, axes: Sequence[int]) -> Value:
    added = [axis for axis in range(len(out.shape)) if axis not in axes]
    return broadcast_to(movement.expand_dims(x, added), out.shape)


@lowers("copy")
def _copy(out: Result, x: Value, source: Operand, non_blocking: bool = False) -> Value:
    return fit(source, out.dtype, out.shape)


@lowers(_with_copies("permute") + " prims.transpose")
def _permute(out: Result, x: Value, order: Sequence[int]) -> Value:
    return movement.permute(x, order) if x.ndim else x


@lowers(_with_copies("t transpose"))
def _transpose(out: Result, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return movement.permute(x, order)


def _part(x: Value, dim: int, start: Index, length: Index, step: int = 1) -> Value:
    axis = dim % x.ndim
    steps = [step if other == axis else 1 for other in range(x.ndim)]
    return strided_slice(x, replaced([ZERO] * x.ndim, axis, start), replaced(x.shape, axis, length), steps)


def _start(start: Index | int | None, extent: Index) -> Index:
    first = wrapped(start or 0, extent)
    return first if current().decide(first) else ZERO


@lowers(_with_copies("slice"))
def _slice(out: Result, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Value:
    if not current().decide(out.shape[dim] - 1):
        return fit(0, out.dtype, out.shape)
    return _part(x, dim, _start(start, x.shape[dim]), out.shape[dim], step)


@lowers(_with_copies("select"))
def _select(out: Result, x: Value, dim: int, index: Any) -> Value:
    return reshape(_part(x, dim, wrapped(index, x.shape[dim]), ONE), out.shape)


@lowers("narrow_copy")
def _narrow(out: Result, x: Value, dim: int, start: Any, length: Any) -> Value:
    return _slice(out, x, dim, start)


@lowers(_with_copies("split split_with_sizes") + " unsafe_split unsafe_split_with_sizes")
def _split(out: Result, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    start, parts = ZERO, []
    for shape in out.shapes:
        parts.append(_part(x, dim, start, shape[dim]))
        start += shape[dim]
    return parts


@lowers(_with_copies("unbind"))
def _unbind(out: Result, x: Value, dim: int = 0) -> list[Value]:
    return [_select(out, x, dim, place) for place in range(len(out.shapes))]


@lowers(_with_copies("diagonal"))
def _diagonal(out: Result, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return movement.diagonal(x, offset, dim1, dim2)


@lowers(_with_copies("unfold"))
def _unfold(out: Result, x: Value, dim: int, size: Any, step: int) -> Value:
    return movement.window(x, [dim], [size], [step]) if x.ndim else broadcast_to(x, out.shape)


def _strided(storage: Value, size: Any, stride: Any, start: Index) -> Value:
    shape, steps, graph = shape_of(size), shape_of(stride), current()
    last = sum(((extent - 1) * step for extent, step in zip(shape, steps, strict=True)), start)
    if ZERO not in shape and not (graph.decide(start) and graph.decide(storage.size - 1 - last)):
        refuse("op", "as_strided reaches outside the tensor that it is given")
    return movement.reindex(
        storage, shape, [sum(map(Index.__mul__, tolk.coordinates(len(shape)), steps), start)]
    )


@lowers(_with_copies("as_strided") + " prims.as_strided")
def _as_strided(out: Result, x: Value, size: Any, stride: Any, offset: Any = None) -> Value:
    storage, first, own, _ = out.storage()
    return _strided(storage, size, stride, (own if offset is None else Index.of(offset)) - first)


@lowers("as_strided_scatter prims.as_strided_scatter")
def _as_strided_scatter(
    out: Result, x: Value, new: Value, size: Any, stride: Any, offset: Any = None
) -> Value:
    storage, first, own, strides = out.storage()
    view = _strided(storage, size, stride, (own if offset is None else Index.of(offset)) - first)
    return _strided(_written(storage, view, new), x.shape, strides, own - first)


def _written(base: Value, view: Value, new: Value) -> Value:
    return write(base, view, select(view.shape, ...), new)


@lowers("slice_scatter")
def _slice_scatter(
    out: Result, x: Value, new: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    if not current().decide(new.shape[dim] - 1):
        return x
    return _written(x, _part(x, dim, _start(start, x.shape[dim]), new.shape[dim], step), new)


@lowers("select_scatter")
def _select_scatter(out: Result, x: Value, new: Value, dim: int, index: Any) -> Value:
    return _written(x, _part(x, dim, wrapped(index, x.shape[dim]), ONE), movement.expand_dims(new, dim))


@lowers("diagonal_scatter")
def _diagonal_scatter(out: Result, x: Value, new: Value, *diagonal: int) -> Value:
    return _written(x, movement.diagonal(x, *diagonal), new)


@lowers("flip prims.rev")
def _flip(out: Result, x: Value, dims: Sequence[int]) -> Value:
    return movement.flip(x, axes_in(x, dims)) if dims else x


@lowers("roll")
def _roll(out: Result, x: Value, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Value:
    rolled = x if dims and x.ndim else movement.flatten(x)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        rolled = movement.roll(rolled, shift, dim)
    return reshape(rolled, out.shape)


@lowers("repeat")
def _repeat(out: Result, x: Value, counts: Any) -> Value:
    return movement.tile(x, counts)


@lowers("cat prims.cat")
def _cat(out: Result, parts: Sequence[Value], dim: int = 0) -> Value:
    # An empty vector may be joined to a tensor of any shape.
    kept = [lift(part, out.dtype) for part in parts if part.shape != (ZERO,)]
    return movement.concatenate(kept, dim) if kept else parts[0]


@lowers("constant_pad_nd")
def _constant_pad(out: Result, x: Value, widths: Sequence[Any], value: Operand = 0) -> Value:
    before = widths[::2][::-1]
    return movement.placed(x, before, out.shape[x.ndim - len(before) :], as_type(value, out.dtype))


def border_pad(mode: str, x: Value, widths: Sequence[Any], shape: Shape) -> Value:
    """A negative width cuts that much off."""
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    cuts = [[-minimum(width, 0) for width in pair] for pair in pairs]
    grown = [(low + before, high + after) for (low, high), (before, after) in zip(cuts, pairs, strict=True)]
    return strided_slice(movement.pad(x, grown, mode), [low for low, _ in cuts], shape, [1] * x.ndim)


def _border_pad(mode: str, out: Result, x: Value, widths: Sequence[Any]) -> Value:
    return border_pad(mode, x, widths, out.shape)


lowers("reflection_pad1d reflection_pad2d reflection_pad3d")(partial(_border_pad, "reflect"))
lowers("replication_pad1d replication_pad2d replication_pad3d")(partial(_border_pad, "edge"))
