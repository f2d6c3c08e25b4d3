"""Reductions, scans and selections along an axis."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, ZERO
from tolk_mlir.onnx.operators.registry import CONVERTERS, Known, converts, integer, integers, size
from tolk_mlir.ops import reductions
from tolk_mlir.ops.movement import Axes, axis_of, flip, placed, replaced
from tolk_mlir.ops.reductions import number, reduce
from tolk_mlir.ops.values import Value, apply, lift

Reduction = Callable[[Value, Axes, bool], Value]


def real(x: Value) -> Value:
    """`x` in the float type that a formula on it is computed in."""
    return lift(x, x.dtype.computed_as if x.dtype.is_float else DType.F64)


def _total(x: Value, axes: Axes, keepdims: bool) -> Value:
    return reduce("add", x, axes, keepdims)


def _wide(x: Value) -> Value:
    return lift(x, x.dtype.computed_as)


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": _total,
    "Prod": partial(reduce, "mul"),
    "Max": partial(reduce, "max"),
    "Min": partial(reduce, "min"),
    "Mean": lambda x, *rest: reductions.mean(real(x), *rest),
    "L1": lambda x, *rest: _total(abs(x), *rest),
    "L2": lambda x, *rest: apply("sqrt", _total(real(x) * real(x), *rest)),
    "SumSquare": lambda x, *rest: _total(_wide(x) * _wide(x), *rest),
    "LogSum": lambda x, *rest: apply("log", _total(real(x), *rest)),
    "LogSumExp": lambda x, *rest: reductions.logsumexp(real(x), *rest),
}


def _reduction(function: Reduction) -> Callable[..., Value]:
    def convert(
        x: Value, axes: Known | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        chosen = [] if axes is None else integers(axes)
        return lift(function(x, chosen if chosen or noop_with_empty_axes else None, bool(keepdims)), x.dtype)

    return convert


def _position(function: Callable[[Value, int, bool], Value]) -> Callable[..., Value]:
    def convert(x: Value, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
        if not select_last_index:
            return function(x, axis, bool(keepdims))
        return apply("sub", number(x.shape[axis] - 1), function(flip(x, axis), axis, bool(keepdims)))

    return convert


def _running(kind: str, start: int) -> Callable[..., Value]:
    def convert(x: Value, axis: Value, exclusive: int, reverse: int) -> Value:
        chosen = axis_of(integer(axis), x.ndim)
        x = flip(x, chosen) if reverse else x
        if exclusive:
            x = placed(x, replaced([ZERO] * x.ndim, chosen, ONE), x.shape, start)
        x = reductions.scan(kind, x, chosen)
        return flip(x, chosen) if reverse else x

    return convert


CONVERTERS.update(
    {f"Reduce{name}": _reduction(function) for name, function in _REDUCTIONS.items()},
    ArgMax=_position(reductions.argmax),
    ArgMin=_position(reductions.argmin),
    CumSum=_running("add", 0),
    CumProd=_running("mul", 1),
)


@converts("TopK")
def _top(x: Value, k: Known, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    return reductions.topk(x, size(k), axis, bool(largest))
