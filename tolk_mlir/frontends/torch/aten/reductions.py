"""Reductions, scans and sorts. Each is computed without `keepdim`, and reshaped to what PyTorch inferred."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO
from tolk_mlir.frontends.torch.aten.registry import Lowering, Result, axes_in, lowers
from tolk_mlir.ops import nn, reductions
from tolk_mlir.ops.elementwise import isnan
from tolk_mlir.ops.indexing import take_along_axis
from tolk_mlir.ops.movement import flatten, reshape
from tolk_mlir.ops.reductions import number, reduce, scan, sort
from tolk_mlir.ops.values import Operand, Value, apply, fit, iota, lift, where

Pair = tuple[Value, Value]


def _reduces(names: str) -> Callable[[Lowering], Lowering]:
    """For a lowering that gets a tensor of one axis or more, and need not mind the shape of its results."""

    def register(function: Lowering) -> Lowering:
        @wraps(function)
        def lowering(out: Result, x: Value, *arguments: Any, **options: Any) -> Any:
            found = function(out, x if x.ndim else flatten(x), *arguments, **options)
            if isinstance(found, Value):
                return reshape(found, out.shape)
            return [reshape(value, shape) for value, shape in zip(found, out.shapes, strict=True)]

        lowers(names)(lowering)
        return function

    return register


def _accumulated(out: Result, x: Value) -> Value:
    return lift(lift(x, out.dtype), out.wide)


def _reduce(kind: str, out: Result, x: Value, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    return reduce(kind, _accumulated(out, x), axes_in(x, dim))


def _truth(kind: str, out: Result, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return reduce(kind, lift(x, DType.BOOL), () if dim in ([], ()) else axes_in(x, dim))


def _primitive(kind: str, out: Result, x: Value, dims: Any, **_: Any) -> Value:
    return _reduce(kind, out, x, dims) if dims else x


for _names, _kind in {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}.items():
    _reduces(_names)(partial(_reduce, _kind))
    _reduces(f"prims.{_names}")(partial(_primitive, _kind))
_reduces("max.default")(partial(_reduce, "max"))
_reduces("min.default")(partial(_reduce, "min"))
_reduces("any")(partial(_truth, "or"))
_reduces("all")(partial(_truth, "and"))


@_reduces("mean")
def _mean(out: Result, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return reductions.mean(lift(x, out.wide), axes_in(x, dim))


@_reduces("var.correction prims.var")
def _var(out: Result, x: Value, dim: Any = None, correction: Operand = None, **_: Any) -> Value:
    return reductions.variance(
        lift(x, out.wide), axes_in(x, dim), False, 1 if correction is None else correction
    )


@_reduces("var_mean.correction")
def _var_mean(out: Result, x: Value, dim: Any = None, **options: Any) -> Pair:
    return _var(out, x, dim, **options), _mean(out, x, dim)


@_reduces("logsumexp")
def _logsumexp(out: Result, x: Value, dim: Any, keepdim: bool = False) -> Value:
    return reductions.logsumexp(lift(x, out.dtype), axes_in(x, dim))


@_reduces("_softmax")
def _softmax(out: Result, x: Value, dim: int, half_to_float: bool) -> Value:
    return nn.softmax(lift(x, out.dtype), dim)


@_reduces("_safe_softmax")
def _safe_softmax(out: Result, x: Value, dim: int, dtype: Any = None) -> Value:
    """A row of -inf gives zeros."""
    scores = _accumulated(out, x)
    empty = apply("eq", reduce("max", scores, dim, keepdims=True), -math.inf)
    return where(empty, 0.0, nn.softmax(scores, dim))


@_reduces("_log_softmax")
def _log_softmax(out: Result, x: Value, dim: int, half_to_float: bool) -> Value:
    return nn.log_softmax(lift(x, out.dtype), dim)


def _position(find: Lowering, out: Result, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    found: Value = find(flatten(x), 0) if dim is None else find(x, dim)
    return found


def _extreme(kind: str, find: Lowering, out: Result, x: Value, dim: int, keepdim: bool = False) -> Pair:
    return reduce(kind, x, dim), find(x, dim)


def _running_extreme(kind: str, out: Result, x: Value, dim: int) -> Pair:
    """The position is that of the latest occurrence."""
    values = scan(kind, x, dim)
    found = apply("eq", x, values) | isnan(x)
    return values, scan("max", where(found, iota(x.shape, dim % x.ndim), 0), dim)


for _kind, _find in {"max": reductions.argmax, "min": reductions.argmin}.items():
    _reduces(f"arg{_kind}")(partial(_position, _find))
    _reduces(f"{_kind}.dim")(partial(_extreme, _kind, _find))
    _reduces(f"cum{_kind}")(partial(_running_extreme, _kind))


def _scan(kind: str, out: Result, x: Value, dim: int) -> Value:
    return scan(kind, _accumulated(out, x), dim)


_reduces("cumsum")(partial(_scan, "add"))
_reduces("cumprod")(partial(_scan, "mul"))


@_reduces("sort")
def _sort(out: Result, x: Value, dim: int = -1, descending: bool = False, stable: Any = None) -> Pair:
    return sort(x, dim, descending, bool(stable))


@_reduces("topk")
def _topk(out: Result, x: Value, k: Any, *options: Any) -> Pair:
    return reductions.topk(x, k, *options)


def _ranked(x: Value, dim: int, rank: Operand) -> Sequence[Value]:
    place = fit(rank, DType.I64, reduce("max", x, dim, keepdims=True).shape)
    return [take_along_axis(part, place, dim) for part in sort(x, dim)]


@_reduces("kthvalue")
def _kthvalue(out: Result, x: Value, k: Any, dim: int = -1, keepdim: bool = False) -> Sequence[Value]:
    return _ranked(x, dim, k - 1)


def _median(skips_nan: bool, out: Result, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two in the middle. NaN sorts last, right after the numbers."""
    if dim is None and ZERO in x.shape:
        return fit(math.nan if out.dtype.is_float else out.dtype.lowest, out.dtype, ())
    x, axis = (flatten(x), 0) if dim is None else (x, dim)
    numbers, extent = reduce("add", lift(~isnan(x), DType.I64), axis, keepdims=True), number(x.shape[axis])
    middle = apply("max", numbers - 1, 0) // 2
    found = _ranked(x, axis, middle if skips_nan else where(numbers < extent, numbers, middle))
    return found[0] if dim is None else found


_reduces("median")(partial(_median, False))
_reduces("nanmedian")(partial(_median, True))
