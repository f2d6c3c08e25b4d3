"""Reductions and contractions on intervals, in any order of evaluation.

A reduction is given as a `Fold`, so that one rule serves `reduce`, `scan` and `scatter`. Float results are
left in the accumulator's type.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.interpreter.bounds.interval import Interval, roundoff, tiniest
from tolk_mlir.interpreter.scalars import Array, widened

Fold = Callable[[str, Array], Array]
"""Combines each group of elements with an operator, in their own type."""
Bilinear = Callable[[Array, Array], Array]


def growth(roundings: Any, dtype: DType) -> Any:
    """The relative error of so many roundings in a row."""
    return np.expm1(roundings * roundoff(dtype))


def combine(kind: str, x: Interval, fold: Fold, blocked: bool = False) -> Interval:
    """A sum that is `blocked` must put no term through many more additions than the root of their count."""
    dtype = x.dtype
    if not dtype.is_float:
        found = Interval(dtype, fold(kind, x.low), fold(kind, x.high), fold("or", x.nan))
        if x.is_exact or kind in ("max", "min") or (dtype is DType.BOOL and kind != "xor"):
            return found
        unknown = fold("or", x.uncertain)
        if kind == "add":
            size = fold("add", x.rounded(DType.F64).magnitude)
            unknown = unknown & (size >= min(dtype.highest, 2**53))
        return found.or_anything(unknown)
    if kind in ("max", "min"):
        found = Interval(dtype, fold(kind, x.low), fold(kind, x.high), fold("or", x.nan))
        negative = (found.low == 0) & fold("or", x.spans(0) & np.signbit(x.low))
        positive = (found.high == 0) & fold("or", x.spans(0) & ~np.signbit(x.high))
        return found.including(negative, -0.0, -0.0).including(positive, 0.0, 0.0)
    count = fold("add", np.broadcast_to(1.0, x.low.shape))
    if kind == "mul":
        return _product(x, fold, count)
    depth = np.minimum(count, 256 + 2 * np.sqrt(count)) if blocked else count
    one = Interval.exactly(np.ones((), dtype.numpy))
    return sum_products(lambda a, b: fold("add", a * b), x, one, count, depth, dtype.computed_as)


@dataclass(frozen=True)
class _Factor:
    """An operand as a middle and a radius, which are zero where it is not finite."""

    low: Array
    high: Array
    middle: Array
    radius: Array | None

    @staticmethod
    def of(x: Interval) -> _Factor:
        low = x.low.astype(np.float64)
        if x.is_exact and x.drift is None:
            return _Factor(low, low, np.where(np.isfinite(low), low, 0), None)
        drift = 0 if x.drift is None else np.where(np.isfinite(x.magnitude), x.drift, 0)
        low, high = low - drift, x.high.astype(np.float64) + drift
        finite = np.isfinite(low) & np.isfinite(high)
        middle = np.where(finite, low / 2 + high / 2, 0)
        return _Factor(low, high, middle, np.where(finite, np.maximum(high - middle, middle - low), 0))


def sum_products(
    form: Bilinear, left: Interval, right: Interval, count: Any, depth: Any, total: DType
) -> Interval:
    """Sums of `count` products in the float type `total`, no term passing through over `depth` additions."""
    a, b = _Factor.of(left), _Factor.of(right)
    middle, size = form(a.middle, b.middle), form(np.abs(a.middle), np.abs(b.middle))
    spread: Any = 0
    if a.radius is not None:
        spread += form(a.radius, np.abs(b.middle) + (0 if b.radius is None else b.radius))
    if b.radius is not None:
        spread += form(np.abs(a.middle), b.radius)
    size = size + spread
    # The second term is for our own sum.
    error = size * (growth(depth + 1, total) + growth(count + 3, DType.F64))
    error = error + spread + np.where(size > 0, count * tiniest(total), 0)
    if all(x.radius is None and np.array_equal(x.middle, np.rint(x.middle)) for x in (a, b)):
        error = np.where(size < 1 / roundoff(total), 0, error)
    found = Interval(total, middle - error, middle + error, np.zeros(middle.shape, bool), from_sum=True)
    found = found.rounded(total).or_either_zero()

    # Some order overflows upwards if the positive terms alone do.
    largest = float(np.finfo(total.numpy).max)
    up, down = (~(size / 2 + sign * middle / 2 + error <= largest) for sign in (1, -1))
    found = found.including(up, largest, np.inf, down).including(down, -np.inf, -largest, up)
    return _with_specials(form, (left, right), (a, b), found, up | down)


def _with_specials(
    form: Bilinear,
    operands: tuple[Interval, ...],
    factors: tuple[_Factor, ...],
    found: Interval,
    overflow: Array,
) -> Interval:
    """Account for the operands' infinities and NaNs."""
    may_be_nan, is_nan, positive, negative, unknown = (np.zeros_like(found.nan) for _ in range(5))
    for side, (x, own, other) in enumerate(zip(operands, factors, factors[::-1], strict=True)):

        def meets(mine: Array, theirs: Array, side: int = side) -> Any:
            if not (mine.any() and theirs.any()):
                return False
            pair = mine.astype(np.float64), theirs.astype(np.float64)
            return form(pair[side], pair[1 - side]) > 0

        above, below = own.low == np.inf, own.high == -np.inf
        unbounded = np.isinf(own.low) | np.isinf(own.high)
        if not (unbounded.any() or x.nan.any()):
            continue
        every, plus, minus = np.ones(other.low.shape, bool), other.low > 0, other.high < 0
        zero = (other.low == 0) & (other.high == 0)
        # An online sum may skip a position whose weight is zero.
        counted = every if operands[1 - side].drift is None else ~((other.low <= 0) & (other.high >= 0))
        may_be_nan |= meets(x.nan, every) | meets(above | below, zero)
        is_nan |= meets(x.only_nan, counted) | meets(above | below, zero & counted)
        positive |= meets(above, plus) | meets(below, minus)
        negative |= meets(above, minus) | meets(below, plus)
        unknown |= meets(unbounded & ~above & ~below, every) | meets(above | below, ~(plus | minus | zero))
    infinite = positive | negative
    low, high = (
        np.where(positive, np.inf, np.where(negative, -np.inf, end)) for end in (found.low, found.high)
    )
    found = replace(found, low=low, high=high, nan=np.asarray(found.nan | may_be_nan | (infinite & overflow)))
    return found.or_anything(unknown).nan_at(is_nan | (positive & negative))


def _product(x: Interval, fold: Fold, count: Array) -> Interval:
    total, factor = x.dtype.computed_as, _Factor.of(x)
    center = factor.middle.astype(widened(x.low).dtype)
    sizes = np.abs(center) + (0 if factor.radius is None else factor.radius)
    middle, size, ceiling = fold("mul", center), fold("mul", sizes), fold("mul", np.maximum(sizes, 1))
    # A partial product that underflows is off by the tiniest number, times whatever multiplies it later.
    error = size - np.abs(middle) + size * growth(count + 1, total) + ceiling * count * tiniest(total)
    found = Interval(total, middle - error, middle + error, fold("or", x.nan)).rounded(total)
    overflows = ~(2 * ceiling < np.finfo(total.numpy).max) | fold("or", np.isinf(x.magnitude))
    return found.or_either_zero().or_anything(overflows).nan_at(fold("or", x.only_nan))


def sum_integer_products(form: Bilinear, left: Interval, right: Interval, total: DType) -> Interval:
    found = Interval.exactly(form(left.low.astype(total.numpy), right.low.astype(total.numpy)))
    if not left.is_exact:
        found = found.or_anything(form(left.uncertain * 1.0, np.ones(right.low.shape)) > 0)
    if not right.is_exact:
        found = found.or_anything(form(np.ones(left.low.shape), right.uncertain * 1.0) > 0)
    return found
