"""Reductions, scans and sorts along any axes. A result has its input's dtype unless it says otherwise."""

from __future__ import annotations

from typing import Any

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, Index, product
from tolk_mlir.algebra.operators import OPERATORS, REDUCTIONS
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.ops.elementwise import isfinite, isnan, widened
from tolk_mlir.ops.graph import current
from tolk_mlir.ops.indexing import index, take_along_axis
from tolk_mlir.ops.movement import Axes, axes_of, axis_of, concatenate, flip, moveaxis, reshape
from tolk_mlir.ops.values import Operand, Value, apply, bitcast, emit, iota, lift, where


def combiner(kind: str, dtype: DType) -> str:
    """The operator that `kind` means for this type: as in NumPy, bools add by `or`."""
    kind = {"add": "or", "mul": "and"}.get(kind, kind) if dtype is DType.BOOL else kind
    if kind not in REDUCTIONS or dtype not in OPERATORS[kind].accepts:
        raise TypeError(f"cannot reduce {dtype} by {kind!r}")
    return kind


def reduce(kind: str, x: Operand, axes: Axes = None, keepdims: bool = False) -> Value:
    """`kind` is add, mul, max, min, and, or or xor. No elements give its identity."""
    value = lift(x)
    chosen = tuple(sorted(axes_of(axes, value.ndim)))
    if not chosen:
        # A sum starts from 0.0, which takes the sign off a lone -0.0.
        return value + 0.0 if kind == "add" and value.dtype.is_float else value
    shape = tuple(extent for axis, extent in enumerate(value.shape) if axis not in chosen)
    result = emit(tolk.ReduceOp, [value], value.dtype, shape, kind=combiner(kind, value.dtype), axes=chosen)
    return (
        reshape(result, [ONE if a in chosen else n for a, n in enumerate(value.shape)])
        if keepdims
        else result
    )


def count(x: Value, axes: Axes) -> Index:
    """How many elements a reduction combines."""
    return product(x.shape[axis] for axis in axes_of(axes, x.ndim))


def require_elements(x: Value, axes: Axes, message: str) -> None:
    for axis in axes_of(axes, x.ndim):
        current().require(x.shape[axis] - 1, ValueError(message))


def number(size: Index) -> Index | int:
    """A size as an operand, so that a known one makes a constant."""
    return int(size) if size.is_constant else size


def mean(x: Operand, axes: Axes = None, keepdims: bool = False) -> Value:
    """Summed and divided in f32 or wider."""
    value, dtype = widened(x)
    return lift(reduce("add", value, axes, keepdims) / number(count(value, axes)), dtype)


def variance(x: Operand, axes: Axes = None, keepdims: bool = False, correction: Operand = 0) -> Value:
    """In two passes, which keeps the digits that a large mean would cancel."""
    value, dtype = widened(x)
    deviation = value - mean(value, axes, keepdims=True)
    total, elements = reduce("add", deviation * deviation, axes, keepdims), number(count(value, axes))
    if type(correction) in (int, float) and isinstance(elements, int):
        return lift(total / max(elements - correction, 0), dtype)
    return lift(total / apply("max", lift(elements, value.dtype) - lift(correction, value.dtype), 0), dtype)


def logsumexp(x: Operand, axes: Axes = None, keepdims: bool = False) -> Value:
    value, dtype = widened(x)
    top = reduce("max", value, axes, keepdims=True)
    top = where(isfinite(top), top, 0.0)
    total = apply("log", reduce("add", apply("exp", value - top), axes, keepdims))
    return lift(total + reshape(top, total.shape), dtype)


def _positions(x: Value, axis: int) -> Value:
    """Each element's place along an axis. As narrow as the elements, they fill as many vector lanes."""
    narrow = x.dtype.bits <= 32 and current().proves(2**31 - 1 - x.shape[axis])
    return lift(iota(x.shape, axis), DType.I32 if narrow else DType.I64)


def _first_extreme(kind: str, x: Operand, axis: int, keepdims: bool) -> Value:
    value = lift(x)
    axis = axis_of(axis, value.ndim)
    require_elements(value, axis, f"attempt to get arg{kind} of an empty sequence")
    found = apply("eq", value, reduce(kind, value, axis, keepdims=True))
    found = found | isnan(value) if value.dtype.is_float else found
    positions = where(found, _positions(value, axis), number(value.shape[axis]))
    return lift(reduce("min", positions, axis, keepdims), DType.I64)


def argmax(x: Operand, axis: int, keepdims: bool = False) -> Value:
    """The i64 position of the first NaN, or else of the first greatest element."""
    return _first_extreme("max", x, axis, keepdims)


def argmin(x: Operand, axis: int, keepdims: bool = False) -> Value:
    return _first_extreme("min", x, axis, keepdims)


def scan(kind: str, x: Operand, axis: int = -1) -> Value:
    """The running reduction, each element included."""
    value = moveaxis(x, axis, -1)
    scanned = emit(tolk.ScanOp, [value], value.dtype, value.shape, kind=combiner(kind, value.dtype))
    return moveaxis(scanned, -1, axis)


def sort(x: Operand, axis: int = -1, descending: bool = False, stable: bool = True) -> tuple[Value, Value]:
    """The values, and the position that each came from. NaN counts as greatest.

    The positions are always those of a stable sort. Unless `stable`, the values' zeros may trade signs.
    """
    value = moveaxis(x, axis, -1)
    # Flipping before and after keeps equal elements in their order.
    value = flip(value, -1) if descending else value
    types = [Tensor(value.dtype, value.shape), Tensor(DType.I64, value.shape)]
    ties = None if stable else "any"
    values, positions = map(Value, current().emit(tolk.SortOp, [value.ssa], types, ties=ties).results)
    if descending:
        values, positions = flip(values, -1), number(value.shape[-1] - 1) - flip(positions, -1)
    return moveaxis(values, -1, axis), moveaxis(positions, -1, axis)


FEW_ROUNDS, MOST_ROUNDS = 16, 64
"""Picking elements one at a time beats a sort, but a round is more code: only a long row repays many."""


def _ordered(x: Value) -> Value:
    """Integers that compare as a sort compares these elements: NaN is greatest, and the zeros are equal."""
    if not x.dtype.is_float:
        return x
    bits = bitcast(x, DType(f"i{x.dtype.bits}"))
    return where(isnan(x), bits.dtype.highest, where(bits < 0, bits.dtype.lowest - bits, bits))


def _greatest_positions(keys: Value, axis: int, count: int) -> Value:
    places, end = _positions(keys, axis), number(keys.shape[axis])
    top = reduce("max", keys, axis, keepdims=True)
    found = [reduce("min", where(apply("eq", keys, top), places, end), axis, keepdims=True)]
    for _ in range(count - 1):
        # What is left follows the last pick in the order, so no round needs a mask of all the earlier ones.
        left = (keys < top) | (apply("eq", keys, top) & (places > found[-1]))
        top = reduce("max", where(left, keys, keys.dtype.lowest), axis, keepdims=True)
        found.append(reduce("min", where(left & apply("eq", keys, top), places, end), axis, keepdims=True))
    return lift(concatenate(found, axis), DType.I64)


def topk(
    input: Operand, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    """The `k` greatest or least elements, in order, and their positions. Ties keep their order."""
    value, graph = lift(input), current()
    axis, wanted = axis_of(dim, value.ndim), graph.extent(k)
    for room in (wanted, value.shape[axis] - wanted):
        graph.require(room, ValueError(f"k = {wanted} is out of range for {value.shape[axis]} elements"))
    most = FEW_ROUNDS if graph.proves(wanted * MOST_ROUNDS - value.shape[axis]) else MOST_ROUNDS
    if wanted.is_constant and 0 < int(wanted) <= most:
        best = _greatest_positions(_ordered(value) if largest else ~_ordered(value), axis, int(wanted))
        return take_along_axis(value, best, axis), best
    key = (*[slice(None)] * axis, slice(wanted))
    values, positions = sort(value, axis, descending=bool(largest))
    return index(values, key), index(positions, key)
