"""NumPy's reductions, scans and sorts. A result's dtype is what NumPy gives for one element."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from operator import index as as_integer
from typing import Any

import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, Index
from tolk_mlir.frontends.numpy import ufuncs
from tolk_mlir.frontends.numpy.dispatch import implements, unsupported
from tolk_mlir.frontends.numpy.shapes import along, ravel
from tolk_mlir.frontends.numpy.trace import active
from tolk_mlir.frontends.numpy.tracer import METHODS, Tracer, operand, traced
from tolk_mlir.ops import indexing, movement, reductions, values
from tolk_mlir.ops.elementwise import isnan
from tolk_mlir.ops.movement import axes_of, axis_of
from tolk_mlir.ops.values import Value, apply, broadcast_to, dtype_of, lift


def _total(
    ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **options: Any
) -> Any:
    if dtype is None and out is not None:
        dtype = np.result_type(out.dtype, a.dtype)
    return ufuncs.reduce(ufunc, a, axis, dtype, None, *args, **options)


def _extreme(ufunc: np.ufunc, a: Any, axis: Any = None, out: Any = None, *args: Any, **options: Any) -> Any:
    return ufuncs.reduce(ufunc, a, axis, None, None, *args, **options)


def _running(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return ufuncs.accumulate(ufunc, ravel(a) if axis is None or not a.ndim else a, axis or 0, dtype)


def _cumulative(
    ufunc: np.ufunc, x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    if axis is None and x.ndim > 1:
        raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
    result = _running(ufunc, x, axis, dtype)
    widths = [(int(include_initial and a == axis_of(axis or 0, result.ndim)), 0) for a in range(result.ndim)]
    return movement.pad(result, widths, fill=ufunc.identity)


def _without_nan(function: Callable[..., Any], fill: float, a: Tracer, *args: Any, **options: Any) -> Any:
    value = a.value
    cleaned = (
        values.where(isnan(value), min(max(fill, value.dtype.lowest), value.dtype.highest), value)
        if value.dtype.is_float
        else value
    )
    return function(Tracer(cleaned), *args, **options)


for _ufunc, _plain, _running_form, _array_api, _nan_form, _nan_running in (
    (np.add, np.sum, np.cumsum, np.cumulative_sum, np.nansum, np.nancumsum),
    (np.multiply, np.prod, np.cumprod, np.cumulative_prod, np.nanprod, np.nancumprod),
):
    implements(_plain)(partial(_total, _ufunc))
    implements(_running_form)(partial(_running, _ufunc))
    implements(_array_api)(partial(_cumulative, _ufunc))
    implements(_nan_form)(partial(_without_nan, _plain, _ufunc.identity))
    implements(_nan_running)(partial(_without_nan, _running_form, _ufunc.identity))
implements(np.max, np.amax)(partial(_extreme, np.maximum))
implements(np.min, np.amin)(partial(_extreme, np.minimum))
implements(np.nanmax)(partial(_extreme, np.fmax))
implements(np.nanmin)(partial(_extreme, np.fmin))
implements(np.all)(partial(_extreme, np.logical_and))
implements(np.any)(partial(_extreme, np.logical_or))


@implements(np.ptp)
def ptp(a: Tracer, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(a.astype(bool), axis, np.intp, keepdims=keepdims)


def _for_moments(a: Tracer, dtype: Any) -> tuple[Value, DType]:
    """The array in the type to compute a mean in, and the type of that mean."""
    kind = dtype_of(dtype or (a.dtype if a.value.dtype.is_float else np.float64))
    if not kind.is_float:
        return lift(lift(a, kind), DType.F64), kind
    return lift(a, kind.computed_as), kind


def _masked_mean(value: Value, mask: Value, axis: Any, keepdims: bool, correction: Any = 0) -> Value:
    mask = broadcast_to(mask, value.shape)
    count = lift(reductions.reduce("add", lift(mask, DType.I64), axis, keepdims), value.dtype)
    total = reductions.reduce("add", values.where(mask, value, 0.0), axis, keepdims)
    return total / (
        count if type(correction) is int and not correction else apply("max", count - correction, 0)
    )


@implements(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Value:
    value, kind = _for_moments(traced(a), dtype)
    if where is True:
        return lift(reductions.mean(value, axis, keepdims), kind)
    return lift(_masked_mean(value, traced(where).value, axis, keepdims), kind)


def _spread(
    root: bool,
    skips_nan: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Value:
    value, kind = _for_moments(traced(a), dtype)
    lost = ddof if correction is None else correction
    lost = lost if values.is_weak(lost) else lift(lost, value.dtype)
    if where is True and mean is None and not skips_nan:
        result = reductions.variance(value, axis, keepdims, lost)
    else:
        mask = traced(where).value & ~isnan(value) if skips_nan else traced(where).value
        deviation = value - (
            _masked_mean(value, mask, axis, True) if mean is None else lift(mean, value.dtype)
        )
        result = _masked_mean(deviation * deviation, mask, axis, keepdims, lost)
        if skips_nan:
            count = reductions.reduce("add", lift(mask, value.dtype), axis, keepdims)
            result = values.where(count > lost, result, math.nan)
    return lift(apply("sqrt", result) if root else result, kind)


implements(np.var)(partial(_spread, False, False))
implements(np.std)(partial(_spread, True, False))
implements(np.nanvar)(partial(_spread, False, True))
implements(np.nanstd)(partial(_spread, True, True))


@implements(np.nanmean)
def nanmean(
    a: Tracer,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Value:
    return mean(a, axis, dtype, None, keepdims, where=~np.isnan(a) & where)


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    array = traced(a)
    scale = np.ones_like(array) if weights is None else traced(weights)
    if scale.shape != array.shape:
        if axis is None:
            raise TypeError("Axis must be specified when shapes of a and weights differ.")
        axes = axes_of(axis, array.ndim)
        if scale.shape != tuple(array.shape[named] for named in axes):
            raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
        others = [named for named in range(array.ndim) if named not in axes]
        scale = traced(movement.expand_dims(movement.permute(scale, movement.inverse(axes)), others))
    kind = np.result_type(array.dtype, scale.dtype, *([] if array.value.dtype.is_float else [np.float64]))
    wide = dtype_of(kind).computed_as.numpy
    total = np.sum(scale, axis, wide, keepdims=keepdims)
    result = (np.sum(np.multiply(array, scale, dtype=wide), axis, keepdims=keepdims) / total).astype(kind)
    return (result, broadcast_to(total.astype(kind), result.value.shape)) if returned else result


def _position(
    find: Callable[..., Value], a: Tracer, axis: Any = None, out: Any = None, *, keepdims: bool = False
) -> Value:
    if axis is not None and a.ndim:
        return find(a, axis, keepdims)
    return movement.reshape(find(movement.flatten(a), 0), [ONE] * (a.ndim * bool(keepdims)))


implements(np.argmax)(partial(_position, reductions.argmax))
implements(np.argmin)(partial(_position, reductions.argmin))
implements(np.nanargmax)(partial(_without_nan, np.argmax, -math.inf))
implements(np.nanargmin)(partial(_without_nan, np.argmin, math.inf))


def _sorted(
    part: int, a: Tracer, axis: Any = -1, kind: Any = None, order: None = None, *, stable: Any = None
) -> Value:
    stable = bool(stable) or kind in ("stable", "mergesort")
    return reductions.sort(ravel(a) if axis is None else a, axis or 0, stable=stable)[part]


def _partitioned(
    part: int, a: Tracer, kth: Any, axis: Any = -1, kind: Any = None, order: None = None
) -> Value:
    """A sorted array is partitioned about every element."""
    size = a.size if axis is None else a.shape[axis]
    if not all(-size <= place < size for place in np.ravel(kth).tolist()):
        raise ValueError(f"kth(={kth}) out of bounds ({size})")
    return _sorted(part, a, axis)


implements(np.sort)(partial(_sorted, 0))
implements(np.argsort)(partial(_sorted, 1))
implements(np.partition)(partial(_partitioned, 0))
implements(np.argpartition)(partial(_partitioned, 1))


def _sorted_rows(a: Tracer, axis: Any) -> tuple[Value, Index]:
    """The array with the chosen axes as one last axis, sorted, and the length of that."""
    axes, count = axes_of(axis, a.ndim), reductions.count(a.value, axis)
    moved = movement.moveaxis(a, axes, range(-len(axes), 0))
    reductions.require_elements(a.value, axis, "cannot take a quantile of no elements")
    rows = movement.reshape(moved, (*moved.shape[: a.ndim - len(axes)], count))
    return reductions.sort(rows, stable=False)[0], count


def _with_nan(result: Value, rows: Value, a: Tracer, axis: Any, keepdims: bool) -> Value:
    result = values.where(isnan(indexing.index(rows, (..., -1))), math.nan, result)
    extra = result.ndim - rows.ndim + 1
    return movement.expand_dims(
        result, [extra + named for named in axes_of(axis, a.ndim)] if keepdims else ()
    )


@implements(np.median)
def median(
    a: Tracer, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Value:
    if not active().decide(reductions.count(a.value, axis) - 1):
        return mean(a, axis, keepdims=keepdims)
    rows, count = _sorted_rows(a, axis)
    value, kind = _for_moments(Tracer(rows), None)
    low, high = (indexing.index(value, (..., place)) for place in ((count - 1) // 2, count // 2))
    middle = values.where(apply("eq", count % 2, 1), low, (low + high) / 2)
    return _with_nan(lift(middle, kind), rows, a, axis, keepdims)


def _quantile(
    whole: int, a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Value:
    array, share = traced(a), operand(q)
    if method != "linear":
        unsupported(f"the quantile method {method!r}", a)
    if type(q) is not Tracer and not all(
        0 <= item <= whole for item in ([q] if values.is_weak(q) else np.ravel(q))
    ):
        raise ValueError(f"Quantiles must be in the range [0, {whole}]")
    example = 0.5 if values.is_weak(share) else np.zeros(1, share.dtype)
    kind = dtype_of(np.quantile(np.ones(1, array.dtype), example / 1).dtype)
    rows, count = _sorted_rows(array, axis)
    place = lift(share, DType.F64) / whole * (count - 1)
    below = lift(apply("floor", place), DType.I64)
    ordered = lift(movement.moveaxis(rows, -1, 0), kind.computed_as)
    low, high = (indexing.gather(ordered, [at]) for at in (below, apply("min", below + 1, count - 1)))
    part = movement.expand_dims(lift(place - lift(below, DType.F64), low.dtype), range(place.ndim, low.ndim))
    result = values.where(part < 0.5, low + (high - low) * part, high - (high - low) * (1 - part))
    return _with_nan(lift(result, kind), rows, array, axis, keepdims)


implements(np.quantile)(partial(_quantile, 1))
implements(np.percentile)(partial(_quantile, 100))


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    array, n = traced(a), as_integer(n)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    axis = axis_of(axis, array.ndim)
    edge = movement.replaced(array.value.shape, axis, ONE)
    parts = [traced(part) for part in (prepend, array, append) if part is not None]
    if n and len(parts) > 1:
        array = Tracer(movement.concatenate([p if p.ndim else broadcast_to(p, edge) for p in parts], axis))
    for _ in range(n):
        later, earlier = array[along(axis, slice(1, None))], array[along(axis, slice(-1))]
        array = later != earlier if array.dtype == bool else later - earlier
    return array


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    """Only for values below `minlength`: any other would change the shape, and raises `IndexError`."""
    if not minlength:
        unsupported("np.bincount without minlength", x, "give a minlength above every value")
    places = traced(x).astype(np.intp, casting="safe")
    counts = Tracer(values.full(minlength, 0, np.intp if weights is None else np.float64))
    np.add.at(counts, np.where(places < 0, minlength, places), 1 if weights is None else weights)
    return counts


def _forwarded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: function(*args, **options)


_AS_FUNCTIONS = (
    "all any argmax argmin argpartition argsort cumprod cumsum diagonal dot max mean min prod put ravel "
    "repeat round searchsorted squeeze std sum swapaxes take trace var conj conjugate choose"
)
METHODS.update({name: _forwarded(getattr(np, name)) for name in _AS_FUNCTIONS.split()})
METHODS.update(
    sort=lambda x, *args, **options: x.write(None, np.sort(x, *args, **options)),
    partition=lambda x, *args, **options: x.write(None, np.partition(x, *args, **options)),
)
