"""Making and converting arrays. NumPy sends `np.ones` and its like here only when they are given `like=`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index, ceil_div, maximum
from tolk_mlir.dialects.tolk import coordinates
from tolk_mlir.frontends.numpy.dispatch import implements, unsupported
from tolk_mlir.frontends.numpy.numbers import Number, example_of
from tolk_mlir.frontends.numpy.trace import active
from tolk_mlir.frontends.numpy.tracer import METHODS, Tracer, operand, traced
from tolk_mlir.ops import movement, values
from tolk_mlir.ops.values import Value, apply, dtype_of, iota, lift, where


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Tracer:
    fill = traced(fill_value) if dtype is None or fill_value.__class__ is float else operand(fill_value)
    if type(fill_value) is float:
        fill = np.asarray(fill_value).astype(dtype or float)[()]
    return Tracer(values.full(shape, fill, dtype), ordered=order != "F")


def _filled(fill: int, shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Tracer:
    return full(shape, fill, np.dtype(dtype), order)


@implements(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    device: Any = None,
) -> Tracer:
    model = traced(a)
    order = "C" if order == "C" or (order != "F" and model.ordered) else "F"
    return full(model.value.shape if shape is None else shape, fill_value, dtype or model.dtype, order)


def _filled_like(fill: int, a: Any, *args: Any, **options: Any) -> Tracer:
    return full_like(a, fill, *args, **options)


implements(np.zeros, np.empty)(partial(_filled, 0))
implements(np.ones)(partial(_filled, 1))
implements(np.zeros_like, np.empty_like)(partial(_filled_like, 0))
implements(np.ones_like)(partial(_filled_like, 1))


@implements(np.arange)
def arange(
    start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Value:
    start, stop = (0, start) if stop is None else (start, stop)
    step, trace = 1 if step is None else step, active()
    bounds = (start, stop, step)
    if any(type(bound) is Tracer for bound in bounds):
        unsupported("np.arange of traced bounds", bounds, "write start + np.arange(length, like=x)")
    if not step:
        raise ZeroDivisionError("division by zero")
    kind = dtype_of(dtype or np.result_type(np.intp, *(np.asarray(example_of(bound)) for bound in bounds)))
    if all(isinstance(bound, int | np.integer) for bound in bounds) and not kind.is_float:
        stride, span = int(step), trace.extent(stop - start if step > 0 else start - stop)
        origin = start.as_size() if type(start) is Number else Index.of(start)
        return lift(iota(ceil_div(maximum(span, 0), abs(stride)), origin + coordinates(1)[0] * stride), kind)
    if start.__class__ is step.__class__ is int and isinstance(stop, int):
        return lift(arange(start, stop, step), kind)
    # As NumPy does it: from the first two elements, rounded to the type.
    first, second = (lift(traced(bound), kind) for bound in (start, start + step))
    wide, length = kind.computed_as, maximum(trace.extent(math.ceil((stop - start) / step)), 0)
    return lift(lift(first, wide) + lift(iota(length), wide) * (lift(second, wide) - lift(first, wide)), kind)


@implements(np.linspace)
def linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    low, high = operand(start), operand(stop)
    kind = np.result_type(
        *(example_of(end) if values.is_weak(end) else end.dtype for end in (low, high)), 1.0
    )
    low, high = (Tracer(lift(end, dtype_of(kind))) for end in (low, high))
    span = high - low
    place = Tracer(iota(num))[(..., *[None] * span.ndim)]
    intervals = num - 1 if endpoint else num
    result = place.astype(kind) * (span / (intervals if intervals > 0 else 1)) + low
    if endpoint and intervals > 0:
        result = np.where(place == intervals, high, result)
    return (np.floor(result) if np.issubdtype(dtype, np.integer) else result).astype(dtype or kind)


@implements(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Value:
    return lift(movement.triangle(N, N if M is None else M, k), dtype_of(dtype))


@implements(np.eye)
def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: str = "C", *, device: Any = None
) -> Tracer:
    shape = (N, N if M is None else M)
    on_diagonal = apply("eq", iota(shape, 1), iota(shape, coordinates(2)[0] + active().diagonal(k)))
    return Tracer(lift(on_diagonal, dtype_of(dtype)), ordered=order != "F")


@implements(np.identity)
def identity(n: Any, dtype: Any = None) -> Tracer:
    return eye(n, dtype=np.dtype(dtype))


def _triangular(lower: bool, m: Any, k: Any = 0) -> Value:
    value = traced(m).value
    rows, columns = value.shape[-2:] if value.ndim > 1 else value.shape * 2
    below, zero = movement.triangle(rows, columns, k if lower else k - 1), lift(0, value.dtype)
    return where(below, value, zero) if lower else where(below, zero, value)


implements(np.tril)(partial(_triangular, True))
implements(np.triu)(partial(_triangular, False))


@implements(np.array)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Tracer:
    source = traced(object, dtype)
    kind = dtype_of(dtype or source.dtype)
    if order in ("C", "F") and not copy and source.ndim:
        # These keep the array only if it is dense, which is the question that ravel asks.
        source = (source.T if order == "F" else source).view_by(lambda value: value, kind="ravel")
        source = source.T if order == "F" else source
        source.ordered = order == "C"
    if copy or source.is_scalar or kind is not source.value.dtype:
        source = Tracer(lift(source, kind), ordered=order == "C" or (order != "F" and source.ordered))
    return source[(*[None] * (ndmin - source.ndim), ...)] if ndmin > source.ndim else source


@implements(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None) -> Tracer:
    return array(a, dtype, copy=copy, order=order)


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Tracer:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.copy)
def copy(a: Any, order: str = "K", subok: bool = False) -> Tracer:
    return array(a, order=order)


@implements(np.astype)
def astype(
    x: Any, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> Any:
    if not np.can_cast(x.dtype, dtype_of(dtype).numpy, casting):
        raise TypeError(f"Cannot cast array data from {x.dtype} to {np.dtype(dtype)} by the rule {casting!r}")
    if x.is_scalar:
        return x.graph.present(lift(x, dtype_of(dtype)))
    return array(x, np.dtype(dtype), copy=copy or None, order=order)


def view(x: Tracer, dtype: Any = None) -> Tracer:
    """With another dtype the view follows its array, but cannot be written through."""
    if dtype is not None and (x.graph.has_swapped or not np.dtype(dtype).isnative):
        unsupported("ndarray.view with the other byte order", x, "convert with astype first")
    if dtype is None or dtype_of(dtype) is x.value.dtype:
        return x.view_by(lambda value: value)
    kind = dtype_of(dtype)
    if kind.bits != x.value.dtype.bits:
        unsupported("ndarray.view as a dtype of another width", x, "combine or split the bits with shifts")

    def reinterpret(value: Value) -> Value:
        value = lift(value, DType.U8) if value.dtype is DType.BOOL else value
        return lift(value, kind) if kind is DType.BOOL else values.bitcast(value, kind)

    return x.view_by(reinterpret, kind="readonly")


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if type(dst) is not Tracer:
        unsupported("np.copyto into an ordinary array", src, "make that array with like=")
    source = operand(src)
    kind = np.result_type(dst.dtype, example_of(source)) if values.is_weak(source) else source.dtype
    if not np.can_cast(kind, dst.dtype, casting):
        raise TypeError(f"Cannot cast array data from {kind} to {dst.dtype} by the rule {casting!r}")
    new = lift(source, dst.value.dtype)
    dst.write(None, new if where is True else apply("select", traced(where), new, dst))


METHODS.update(
    astype=astype,
    view=view,
    copy=lambda x, order="C": Tracer(x.value, True) if x.is_scalar else array(x, order=order),
    fill=lambda x, value: x.write(None, operand(value)),
)
