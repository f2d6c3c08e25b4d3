"""The scalar operators on intervals.

Between its turning points an operator is monotonic in each operand, so its extremes lie among the ends of
the operands and the turning points between them. The few that are not like that are widened afterwards.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.interpreter import scalars
from tolk_mlir.interpreter.bounds.interval import Interval, hull, with_error
from tolk_mlir.interpreter.scalars import APPROXIMATE, Array, widened

MATH_ULPS = 4
RECIPROCAL_ULPS = 2
"""Two roundings, of the reciprocal and of the product, with room for the first at the foot of a binade."""

_ZEROS = (-0.0, 0.0)
_TURNING_POINTS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("mul", "div", "abs", "cast", "copysign", "sqrt", "cosh", "atan2", "hypot"), _ZEROS),
    **dict.fromkeys(("log", "log2", "log10", "max", "min"), _ZEROS),
    **dict.fromkeys(("asin", "acos", "atanh", "acosh", "log1p"), (-1.0, 1.0)),
    "pow": (-1.0, *_ZEROS, 1.0),
}
_ORDER_KEEPING = ("lt", "le", "gt", "ge", "eq", "ne", "max", "min", "not")
_ARITHMETIC = ("add", "sub", "mul", "neg", "abs", "cast")


def apply(name: str, operands: Sequence[Interval], result: DType) -> Interval:
    """A narrow float result is left in f32: rounding the edge is the caller's business."""
    if name == "select":
        return _select(*operands)
    source, computed = operands[0].dtype, result.computed_as
    candidates = [_candidates(x, _TURNING_POINTS.get(name, ())) for x in operands]
    # A square is never negative, and `x != x` is a test for NaN, however uncertain `x` is.
    twice = name in ("mul", "eq", "ne") and operands[0] is operands[1]
    points = zip(*candidates, strict=True) if twice else itertools.product(*candidates)
    if source.is_float and name in APPROXIMATE:
        wide = hull(computed, (APPROXIMATE[name](*map(widened, point)) for point in points))
        # The C library's erf and erfc, which have no wider form here, are themselves a little off.
        inexact_reference = source is DType.F64 and name in ("erf", "erfc")
        found = with_error(_between_floats(name, operands, wide), computed, MATH_ULPS + inexact_reference)
    elif name == "div" and operands[1].from_sum:
        wide = hull(computed, (widened(left) / widened(right) for left, right in points))
        found = with_error(wide, computed, RECIPROCAL_ULPS)
    else:
        found = hull(computed, (y for point in points for y in _outcomes(name, point, source, result)))
        found = (_between_floats if source.is_float else _between_integers)(name, operands, found)
    if name in ("eq", "ne") and not twice:
        left, right = operands
        overlap = (left.low <= right.high) & (right.low <= left.high)
        found = found.including(overlap, name == "eq", name == "eq")
    return found


def _candidates(x: Interval, turning_points: Sequence[float]) -> list[Array]:
    if x.is_exact:
        return [x.low]
    found = [x.low, x.high]
    for number in turning_points if x.dtype.is_float else (0,) * bool(turning_points):
        point = np.asarray(number, x.low.dtype)
        if (inside := x.spans(point) & (x.low != x.high)).any():
            found.append(np.where(inside & x.contains(point), point, x.low))
    if (x.nan & x.uncertain).any():
        found.append(np.where(x.nan, np.nan, x.low))
    return found


def _outcomes(name: str, point: Sequence[Array], source: DType, result: DType) -> Iterator[Array]:
    if name in ("bitcast", "nextafter"):
        stored = scalars.apply(name, [x.astype(source.numpy) for x in point], result)
        yield stored.astype(result.computed_as.numpy)
        return
    if name == "cast" and source is DType.F64 and result is DType.F16:
        # Going through f32 would round twice.
        yield point[0].astype(np.float16).astype(np.float32)
        return
    value = scalars.apply(name, point, result.computed_as)
    yield value
    if source.is_float and name in ("max", "min") and (zeros := (point[0] == 0) & (point[1] == 0)).any():
        yield from (np.where(zeros, x, value) for x in point)
    if name == "copysign" and (unsigned := np.isnan(point[1])).any():
        yield np.where(unsigned, -value, value)


def _between_floats(name: str, operands: Sequence[Interval], found: Interval) -> Interval:
    """Add what the candidates miss."""
    x, y = operands[0], operands[-1]
    if name == "bitcast":
        return found.or_anything(x.uncertain | x.nan)
    if name == "cast" and found.dtype.is_integer:
        low, high = np.trunc(widened(x.low)), np.trunc(widened(x.high))
        fits = (low >= found.dtype.lowest) & (high < 2.0 ** (found.dtype.bits - found.dtype.is_signed))
        return found.or_anything(x.nan | ~fits)
    if x.is_exact and y.is_exact:
        return found
    uncertain = x.uncertain | y.uncertain
    if name in ("sin", "cos", "tan"):
        low, high = widened(x.low), widened(x.high)
        slope = (lambda angle: -np.sin(angle)) if name == "cos" else np.cos
        wide, first, last = uncertain & (high - low > 3), slope(low), slope(high)
        if name == "tan":
            return found.including(wide | (first * last < 0), -np.inf, np.inf)
        return found.including(wide | ((first > 0) & (last < 0)), 1, 1).including(
            wide | ((first < 0) & (last > 0)), -1, -1
        )
    if name == "pow":
        return found.or_anything(np.signbit(x.low) & (y.low < y.high))
    if name in ("floordiv", "mod", "fmod"):
        found = found.or_anything(uncertain & (y.spans(0) | np.isinf(x.magnitude) | np.isinf(y.magnitude)))
        if name != "floordiv":
            ratios = [widened(a) / widened(b) for a in (x.low, x.high) for b in (y.low, y.high)]
            quotient = hull(DType.F64, ratios)
            wraps = uncertain & (np.floor(quotient.high) >= quotient.low)
            found = found.including(wraps, -y.magnitude, y.magnitude)
    return found


def _between_integers(name: str, operands: Sequence[Interval], found: Interval) -> Interval:
    if operands[0].dtype is DType.BOOL or name in _ORDER_KEEPING or all(x.is_exact for x in operands):
        return found
    # Two neighbours are both candidates, so only a longer run can hide a value.
    long = reduce(np.logical_or, (x.uncertain & (x.low + x.low.dtype.type(1) != x.high) for x in operands))
    if name in _ARITHMETIC and found.dtype.is_integer:
        unwrapped = [x.rounded(DType.F64) for x in operands]
        ideal, limit = apply(name, unwrapped, DType.F64), 2**53
        long &= (ideal.low < max(found.dtype.lowest, -limit)) | (ideal.high > min(found.dtype.highest, limit))
        long |= reduce(
            np.logical_or,
            (x.uncertain & (y.magnitude > limit) for x, y in zip(operands, unwrapped, strict=True)),
        )
    elif name == "cast":
        return found
    return found.or_anything(long)


def _select(condition: Interval, a: Interval, b: Interval) -> Interval:
    def taken(where: Array) -> Interval:
        low = np.where(where, a.low, b.low)
        high = low if a.is_exact and b.is_exact else np.where(where, a.high, b.high)
        return Interval(a.dtype, low, high, np.where(where, a.nan, b.nan))

    found = taken(condition.low)
    if condition.is_exact:
        return found
    other = taken(condition.high)
    return found.including(condition.uncertain, other.low, other.high, other.nan)
