"""Reading a tensor between its elements: resizing along an axis, and sampling at computed points.

A position is a float that counts elements, so that 1.5 lies halfway between the second and the third.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce as fold
from itertools import product
from typing import NamedTuple

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index, maximum
from tolk_mlir.ops.elementwise import clip, isnan
from tolk_mlir.ops.indexing import gather, index
from tolk_mlir.ops.movement import expand_dims
from tolk_mlir.ops.reductions import number, reduce
from tolk_mlir.ops.values import Operand, Value, apply, iota, lift, materialize, where

_FARTHEST = 2.0**40


class Filter(NamedTuple):
    weight: Callable[[Value], Value]
    """Of a distance, which is never negative."""
    radius: int


LINEAR = Filter(lambda distance: clip(1 - distance, 0.0), 1)


def cubic(a: float = -0.75) -> Filter:
    """Keys's cubic convolution, whose slope at a distance of 1 is `a`."""

    def weight(d: Value) -> Value:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2)
        return where(d <= 1, near, where(d < 2, far, 0.0))

    return Filter(weight, 2)


def whole(position: Value) -> Value:
    """A float with no fraction as an i64. One that is not finite lies far outside any tensor."""
    return lift(where(isnan(position), _FARTHEST, clip(position, -_FARTHEST, _FARTHEST)), DType.I64)


def is_inside(place: Value, extent: Index) -> Value:
    return (place >= 0) & (place < number(extent))


def take(x: Value, axis: int, places: Value) -> Value:
    """The elements at `places` along an axis, or at the nearest edge."""
    return index(x, (*[slice(None)] * axis, clip(places, 0, number(x.shape[axis] - 1))))


def resample(
    x: Value,
    axis: int,
    positions: Value,
    filter: Filter,
    narrowing: float = 1.0,
    exclude_outside: bool = False,
) -> Value:
    """A float `x` at a vector of positions along one axis. The edges go on for ever, unless excluded.

    A `narrowing` below 1 widens the filter by its inverse, against aliasing.
    """
    reach = math.ceil(filter.radius / narrowing)
    places = expand_dims(whole(apply("floor", positions)), 1) + (iota([2 * reach]) - (reach - 1))
    weights = filter.weight(abs(lift(places, positions.dtype) - expand_dims(positions, 1)) * narrowing)
    if exclude_outside:
        weights = where(is_inside(places, x.shape[axis]), weights, 0.0)
    if exclude_outside or narrowing != 1:
        weights = weights / reduce("add", weights, 1, keepdims=True)
    weights = expand_dims(materialize(lift(weights, x.dtype)), range(2, x.ndim - axis + 1))
    return reduce("add", take(x, axis, places) * weights, axis + 1)


def _bounded(place: Value, extent: Index, padding: str) -> Value:
    if padding not in ("reflect", "symmetric"):
        return clip(place, 0, number(extent - 1))
    repeated = int(padding == "symmetric")
    period = maximum(2 * (extent - 1 + repeated), 1)
    place = place % number(period)
    return apply("min", place, apply("sub", number(period - repeated), place))


def sample_terms(
    x: Value, leading: Sequence[Value], positions: Sequence[Value], filter: Filter | None, padding: str
) -> list[Value]:
    """The weighted elements around each point, whose sum is `x` there. With no filter, the nearest element.

    `leading` indexes the first axes and `positions` the next; the others are kept, last. `padding` is zeros,
    edge, reflect or symmetric.
    """
    kept = range(-(x.ndim - len(leading) - len(positions)), 0)
    axes: list[list[tuple[Value, Operand, Value]]] = []
    for position, extent in zip(positions, x.shape[len(leading) :], strict=False):
        base = apply("floor" if filter else "rint", position)
        axes.append([])
        for offset in range(1 - filter.radius, filter.radius + 1) if filter else [0]:
            place = whole(base) + offset
            weight = filter.weight(abs(position - base - offset)) if filter else None
            axes[-1].append((_bounded(place, extent, padding), weight, is_inside(place, extent)))
    terms = []
    for corner in product(*axes):
        places, weights, inside = zip(*corner, strict=True)
        term = gather(x, [*leading, *places])
        if padding == "zeros":
            term = where(expand_dims(fold(Value.__and__, inside), kept), term, lift(0, x.dtype))
        terms.append(
            term * expand_dims(lift(fold(Value.__mul__, weights), x.dtype), kept) if filter else term
        )
    return terms


def sample(
    x: Value, leading: Sequence[Value], positions: Sequence[Value], filter: Filter | None, padding: str
) -> Value:
    return fold(Value.__add__, sample_terms(x, leading, positions, filter, padding))
