"""A tensor of intervals.

The ends are values of the tensor's own type. Rounding is monotonic, so a correctly rounded operator takes
ends to ends, and a chain of such operators keeps an exact input exact: there the comparator wants the very
bits. Here -0.0 comes before 0.0, so the sign of a zero is tracked like anything else.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.interpreter.scalars import Array, narrowed

_finfo: Any = ml_dtypes.finfo


@dataclass(frozen=True, eq=False)
class Interval:
    dtype: DType
    low: Array
    """Narrow floats are held as f32. Both ends are NaN where the element can be nothing but NaN."""
    high: Array
    nan: Array
    """Where the element may be NaN."""
    from_sum: bool = False
    """Whether it was computed from a sum, so that a division by it may multiply by its reciprocal."""
    drift: Array | None = None
    """For softmax weights: how much further each may be off inside a sum that is made online."""

    @staticmethod
    def exactly(array: Array) -> Interval:
        dtype = DType.of(array.dtype)
        held = np.asarray(array, dtype.computed_as.numpy)
        return Interval(dtype, held, held, np.asarray(held != held))

    @cached_property
    def uncertain(self) -> Array:
        """Where more than one value is possible."""
        if self.low is self.high and not self.nan.any():
            return self.nan
        differ = self.low != self.high
        if self.dtype.is_float:
            differ = (differ | self.nan | (np.signbit(self.low) != np.signbit(self.high))) & ~self.only_nan
        return np.asarray(differ)

    @cached_property
    def is_exact(self) -> bool:
        return not self.uncertain.any()

    @cached_property
    def only_nan(self) -> Array:
        return np.asarray(self.low != self.low)

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.maximum(np.abs(self.low), np.abs(self.high)))

    def spans(self, value: Any) -> Array:
        return np.asarray((self.low <= value) & (value <= self.high))

    def contains(self, array: Array) -> Array:
        held = array.astype(self.low.dtype)
        if not self.dtype.is_float:
            return self.spans(held)
        inside = self.spans(held) & ~_before(held, self.low) & ~_before(self.high, held)
        return np.asarray(inside | (self.nan & np.isnan(held)))

    def including(self, where: Any, low: Any, high: Any, nan: Any = False) -> Interval:
        """This, and at the places `where` also `[low, high]`."""
        if not np.any(where):
            return self
        low, high = (np.asarray(end, self.low.dtype) for end in (low, high))
        return replace(
            self,
            low=np.where(where, lesser(self.low, low), self.low),
            high=np.where(where, greater(self.high, high), self.high),
            nan=np.asarray(self.nan | (where & nan)),
        )

    def or_anything(self, where: Any) -> Interval:
        return self.including(where, self.dtype.lowest, self.dtype.highest, self.dtype.is_float)

    def or_either_zero(self, where: Any = True) -> Interval:
        return self.including(where & self.spans(0), -0.0, 0.0) if self.dtype.is_float else self

    def nan_at(self, where: Array) -> Interval:
        """This, but nothing other than NaN at the places `where`."""
        if not where.any():
            return self
        low, high = (np.where(where, np.nan, end) for end in (self.low, self.high))
        return replace(self, low=low, high=high, nan=np.asarray(self.nan | where))

    def rounded(self, dtype: DType) -> Interval:
        """The ends, which may be of a wider type, as values of `dtype`."""
        low = np.asarray(narrowed(self.low, dtype), dtype.computed_as.numpy)
        high = low if self.high is self.low else np.asarray(narrowed(self.high, dtype), low.dtype)
        if dtype is not DType.E4M3:
            return replace(self, dtype=dtype, low=low, high=high)
        # What overflows is NaN, and the numbers up to the greatest remain unless both ends overflow.
        nan, gone = np.isnan(low) | np.isnan(high), np.isnan(low) & np.isnan(high)
        gone &= ~((self.low < 0) & (self.high > 0))
        low = np.where(np.isnan(low) & ~gone, np.float32(dtype.lowest), low)
        high = np.where(np.isnan(high) & ~gone, np.float32(dtype.highest), high)
        return replace(self, dtype=dtype, low=low, high=high, nan=self.nan | nan)


def _before(a: Array, b: Array) -> Any:
    return (a < b) | ((a == b) & np.signbit(a) & ~np.signbit(b))


def lesser(a: Array, b: Array) -> Array:
    """The minimum, which ignores NaN and takes -0.0 to be less than 0.0."""
    return -greater(-a, -b) if a.dtype.kind == "f" else np.asarray(np.minimum(a, b))


def greater(a: Array, b: Array) -> Array:
    result = np.asarray(np.fmax(a, b))
    if result.dtype.kind == "f" and (zero := result == 0).any():
        positive = ((a == 0) & ~np.signbit(a)) | ((b == 0) & ~np.signbit(b))
        result = np.where(zero, np.where(positive, 0.0, -0.0).astype(result.dtype), result)
    return result


def hull(dtype: DType, points: Iterable[Array]) -> Interval:
    """The least interval that holds all of `points`. Its ends have their type, which may be wider."""
    first, *rest = map(np.asarray, points)
    low, high, nan = first, first, first != first
    for point in rest:
        low, high, nan = lesser(low, point), greater(high, point), nan | (point != point)
    return Interval(dtype, np.asarray(low), high, np.asarray(nan))


def roundoff(dtype: DType) -> float:
    """The most that rounding a normal number changes it, relative to itself."""
    return float(_finfo(dtype.numpy).eps) / 2


def tiniest(dtype: DType) -> float:
    return float(_finfo(dtype.numpy).smallest_subnormal)


def with_error(wide: Interval, dtype: DType, ulps: float) -> Interval:
    """`wide`, whose ends are of a wider type, give or take `ulps` of `dtype`, and rounded to it.

    No end changes its sign, and a zero or an infinity that the wider type gives is exact.
    """
    digits = np.finfo(dtype.numpy).nmant + 1

    def moved(end: Array, direction: int) -> Array:
        size = np.abs(end)
        ulp = np.maximum(np.ldexp(end.dtype.type(1), np.frexp(size)[1] - digits), tiniest(dtype))
        # Half an ulp is left for rounding the end itself.
        step = np.copysign(ulp, end) * (direction * (ulps - 0.5))
        return np.where(size == 0, end, np.copysign(np.maximum(size + step, 0), end))

    return replace(wide, low=moved(wide.low, -1), high=moved(wide.high, 1)).rounded(dtype)
