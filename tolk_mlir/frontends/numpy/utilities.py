"""NumPy's elementwise functions that are not ufuncs, its searches, and its questions about types."""

from __future__ import annotations

import math
from functools import partial
from itertools import pairwise
from operator import index as as_integer
from typing import Any

import ml_dtypes
import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, ceil_div
from tolk_mlir.frontends.numpy.dispatch import implements, unsupported
from tolk_mlir.frontends.numpy.numbers import Number
from tolk_mlir.frontends.numpy.shapes import along, moveaxis, ravel, resize
from tolk_mlir.frontends.numpy.trace import active
from tolk_mlir.frontends.numpy.tracer import METHODS, Tracer, operand, traced
from tolk_mlir.ops import elementwise, indexing, movement, values
from tolk_mlir.ops.values import Value, apply, dtype_of, is_weak, lift

_ABSENT: Any = object()


def example(item: Any) -> Any:
    """An ordinary object that NumPy promotes as it would `item`."""
    if type(item) is Tracer:
        return np.zeros((), item.dtype)
    return item.example if type(item) is Number else item


def _on_examples(function: Any, *args: Any, **options: Any) -> Any:
    return function(*map(example, args), **options)


for _function in (np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj):
    implements(_function)(partial(_on_examples, _function))


def _in_common(items: list[Any], dtype: Any) -> list[Any]:
    """Each in this dtype. A number stays a scalar, which DISALLOW_BROADCAST lets through."""
    shape = values.common_shape([item.value for item in items if type(item) is Tracer])
    return [values.fit(item, dtype_of(dtype), shape) for item in items]


@implements(np.where)
def where(condition: Any, x: Any = _ABSENT, y: Any = _ABSENT) -> Tracer:
    if x is _ABSENT or y is _ABSENT:
        unsupported(
            "np.where of one argument", condition, "its result has a data-dependent shape, so give it three"
        )
    test, *choices = items = [operand(item) for item in (condition, x, y)]
    shape = values.common_shape([item.value for item in items if type(item) is Tracer])
    dtype = dtype_of(np.result_type(*map(example, choices)))
    # np.where wraps a Python integer that does not fit, until NumPy 2.5, which raises here.
    np.where(True, *(choice if type(choice) is int else np.zeros((), dtype.numpy) for choice in choices))
    choices = [dtype.scalar(c) if type(c) is int else traced(c) if c.__class__ is int else c for c in choices]
    result = values.where(test, *(values.fit(choice, dtype, shape) for choice in choices))
    return Tracer(result, ordered=all(item.ordered for item in items if type(item) is Tracer))


@implements(np.clip)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Value:
    array = traced(a)
    low, high = (
        None if b is None else operand(b)
        for b in (min if a_min is None else a_min, max if a_max is None else a_max)
    )
    own = array.value.dtype
    if own.is_integer:
        low = None if low.__class__ is int and low <= own.lowest else low
        high = None if high.__class__ is int and high >= own.highest else high
    dtype = np.clip(example(array), example(low), example(high)).dtype
    fitted = iter(_in_common([item for item in (array, low, high) if item is not None], dtype))
    return elementwise.clip(*(None if item is None else next(fitted) for item in (array, low, high)))


@implements(np.round, np.around)
def round_(a: Tracer, decimals: int = 0, out: Any = None) -> Value:
    value, decimals = a.value, as_integer(decimals)
    if not value.dtype.is_float and decimals >= 0:
        return lift(value, dtype_of(np.round(np.ones(1, a.dtype)).dtype))
    x, scale = value if value.dtype.is_float else lift(value, DType.F64), 10.0 ** abs(decimals)
    if not decimals:
        return apply("rint", x)
    return lift(
        apply("rint", x * scale) / scale if decimals > 0 else apply("rint", x / scale) * scale, value.dtype
    )


@implements(np.nan_to_num)
def nan_to_num(x: Tracer, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    value = x.value
    if value.dtype.is_float:
        largest = float(ml_dtypes.finfo(x.dtype).max)
        high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
        for special, filler in ((apply("eq", value, math.inf), high), (apply("eq", value, -math.inf), low)):
            value = values.where(special, lift(filler, value.dtype), value)
        value = values.where(elementwise.isnan(x), lift(nan, value.dtype), value)
    if copy or x.is_scalar:
        return value
    x.write(None, value)
    return x


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    x, y = operand(a), operand(b)
    y = y * 1.0 if is_weak(y) else y.astype(np.result_type(y.dtype, 1.0))
    close = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    x, y = traced(a1), traced(a2)
    return x.shape == y.shape and np.all((x == y) | (np.isnan(x) & np.isnan(y)) if equal_nan else x == y)


implements(np.allclose)(lambda *args, **options: np.all(isclose(*args, **options)))
implements(np.isposinf)(lambda x, out=None: x == math.inf)
implements(np.isneginf)(lambda x, out=None: x == -math.inf)
implements(np.fix)(lambda x, out=None: np.trunc(x))
implements(np.isreal)(lambda x: np.ones_like(x, bool))
implements(np.iscomplex)(lambda x: np.zeros_like(x, bool))


@implements(np.sinc)
def sinc(x: Tracer) -> Any:
    angle = math.pi * x
    return np.where(angle == 0, 1, np.sin(angle) / angle)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    choices = [operand(choice) for choice in (*choicelist, default)]
    if len(condlist) != len(choicelist):
        raise ValueError("list of cases must be same length as list of conditions")
    *cases, result = _in_common(choices, np.result_type(*map(example, choices)))
    for condition, case in reversed(list(zip(condlist, cases, strict=True))):
        result = values.where(traced(condition), case, result)
    return result


@implements(np.choose)
def choose(a: Any, choices: Any, out: Any = None) -> Any:
    picks, *options = np.broadcast_arrays(traced(a), *map(traced, choices))
    places = np.where(picks < 0, len(options), picks.astype(np.intp))
    return np.take_along_axis(np.stack(options), places[None], 0)[0].value


@implements(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    if traced(values).size:
        np.copyto(a, Tracer(resize(traced(values, a.dtype), a.shape)), "safe", traced(mask).reshape(a.shape))


@implements(np.isin)
def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    found = np.any(traced(element)[..., None] == ravel(traced(test_elements)), -1)
    return ~found if invert else found


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Value:
    """A binary search, written out for as many steps as the longest array that it will meet needs."""
    if side not in ("left", "right") or traced(a).ndim != 1:
        raise ValueError("searchsorted takes an array of one dimension, and the side 'left' or 'right'")
    dtype, graph = dtype_of(np.result_type(traced(a).dtype, traced(v).dtype)), active()
    table, needle = lift(traced(a), dtype), lift(traced(v), dtype)
    count, steps = table.size, 0
    while not graph.decide((1 << steps) - count):
        steps += 1 if count.is_constant else 8
    before = values.full(needle.shape, 0, DType.I64)
    if not graph.decide(count - 1):
        return before
    # The answer is at most so many places on. That does not depend on the data, so no probe passes the end.
    spans = [*(ceil_div(count, 1 << step) for step in range(steps + 1)), ZERO]
    for span, rest in pairwise(spans):
        probe = indexing.gather(table, [before + (span - rest - 1)])
        first, second = (probe, needle) if side == "left" else (needle, probe)
        less = (first < second) | (elementwise.isnan(second) & ~elementwise.isnan(first))
        before = values.where(less if side == "left" else ~less, before + (span - rest), before)
    return before


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Value:
    edges, side = traced(bins), "left" if right else "right"
    falling = edges.size - searchsorted(edges[::-1], x, side)
    return values.where(np.any(edges[:1] > edges[-1:]), falling, searchsorted(edges, x, side))


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    at, knots, heights = (traced(item).astype(np.float64) for item in (x, xp, fp))
    if not at.size and not knots.size and not heights.size:
        # Newer versions of NumPy accept this, and older ones raise.
        np.interp([], [], [])
        return at
    if knots.shape != heights.shape or not knots.size:
        raise ValueError("fp and xp must have the same length, which is not zero")
    low = np.maximum(np.searchsorted(knots, at, "right") - 1, 0)
    high = np.minimum(low + 1, knots.size - 1)
    slope = (heights[high] - heights[low]) / (knots[high] - knots[low])
    inside = np.where(at == knots[low], heights[low], slope * (at - knots[low]) + heights[low])
    inside = np.where(at > knots[-1], heights[-1] if right is None else right, inside)
    return np.where(at < knots[0], heights[0] if left is None else left, inside)[()]


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    at = traced(x)
    total = np.zeros_like(at)
    for coefficient in p if type(p) is Tracer else np.asarray(p):
        total = total * at + coefficient
    return total


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights = traced(y)
    axis = movement.axis_of(axis, heights.ndim)
    if x is not None:
        dx = (
            np.diff(traced(x), axis=axis)
            if traced(x).ndim > 1
            else np.diff(traced(x))[(..., *[None] * (heights.ndim - axis - 1))]
        )
    return np.sum(dx * (heights[along(axis, slice(1, None))] + heights[along(axis, slice(-1))]) / 2.0, axis)


@implements(np.gradient)
def gradient(f: Tracer, *spacing: Any, axis: Any = None) -> Any:
    """Central differences inside and one-sided ones at the ends, for evenly spaced samples."""
    axes, heights = movement.axes_of(axis, f.ndim), f if f.value.dtype.is_float else f.astype(np.float64)
    if any(np.ndim(step) for step in spacing if not is_weak(step)):
        unsupported("np.gradient with uneven spacing", f)
    steps = (spacing or (1.0,)) * (len(axes) if len(spacing) < 2 else 1)
    results = []
    for named, step in zip(axes, steps, strict=True):
        active().require(
            f.value.shape[named] - 2, ValueError("a gradient needs at least 2 elements along its axis")
        )
        rows = moveaxis(heights, named, 0)
        parts = [
            (rows[1:2] - rows[:1]) / step,
            (rows[2:] - rows[:-2]) / (2.0 * step),
            (rows[-1:] - rows[-2:-1]) / step,
        ]
        results.append(np.moveaxis(np.concatenate(parts), 0, named).astype(heights.dtype))
    return results[0] if len(results) == 1 else tuple(results)


@implements(np.unravel_index)
def unravel_index(indices: Tracer, shape: Any) -> tuple[Value, ...]:
    sizes = values.checked_shape(shape)
    flat = lift(indices, DType.I64)
    places = values.where(flat < 0, movement.flatten(values.iota(sizes)).size, flat)
    return tuple(
        indexing.gather(movement.flatten(values.iota(sizes, axis)), [places]) for axis in range(len(sizes))
    )


METHODS.update(clip=lambda x, min=None, max=None, out=None: np.clip(x, min, max, out))
