"""The meaning of each graph op, on NumPy arrays. Results may be read-only views of the operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from xdsl.ir import Operation, SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.artifact.arguments import refuse
from tolk_mlir.dialects import tolk
from tolk_mlir.interpreter import scalars
from tolk_mlir.interpreter.faults import Fault
from tolk_mlir.interpreter.scalars import Array, narrowed, widened

Symbols = Mapping[str, int]
T = TypeVar("T")


def numbers(values: Iterable[Index], symbols: Symbols) -> tuple[int, ...]:
    return tuple(int(value.evaluate(symbols)) for value in values)


def shape_of(value: SSAValue, symbols: Symbols) -> tuple[int, ...]:
    tensor = tolk.tensor_of(value)
    shape = numbers(tensor.shape, symbols)
    if any(extent < 0 for extent in shape):
        raise refuse("shape", f"{tensor} would have the negative shape {shape}")
    return shape


def live_ops(function: tolk.FuncOp) -> list[Operation]:
    """The ops that a result or an update depends on, in order."""
    needed: set[SSAValue] = set()
    live = []
    for op in reversed(function.block.ops):
        if not op.results or not needed.isdisjoint(op.results):
            needed.update(op.operands)
            live.append(op)
    return live[::-1]


def walk(
    function: tolk.FuncOp, arguments: Sequence[T], step: Callable[[Operation, list[T]], Sequence[T]]
) -> tuple[list[T], dict[int, T]]:
    """Carry any kind of value through a function. Gives its results, and its updates by position."""
    values: dict[SSAValue, T] = dict(zip(function.block.args, arguments, strict=True))
    *body, _ = ops = live_ops(function)
    last_use = {operand: op for op in ops for operand in op.operands}
    updates: dict[int, T] = {}
    for op in body:
        operands = [values[operand] for operand in op.operands]
        if isinstance(op, tolk.UpdateOp):
            updates[function.block.args.index(op.argument)] = operands[1]
        else:
            values.update(zip(op.results, step(op, operands), strict=True))
        for operand in op.operands:
            if last_use[operand] is op:
                values.pop(operand, None)
    return [values[value] for value in function.returned], updates


def evaluate(op: Operation, operands: Sequence[Array], symbols: Symbols) -> tuple[Array, ...]:
    """The results of one op. Raises `IndexError` for a gather or scatter index out of range."""
    with np.errstate(all="ignore"):
        match op:
            case tolk.DenseOp():
                return (op.array,)
            case tolk.SortOp():
                positions = np.argsort(widened(operands[0]), axis=-1, kind="stable")
                return np.take_along_axis(operands[0], positions, -1), positions
            case tolk.OnlineContractOp():
                return _online_contract(op, *operands)
            case tolk.GraphOp():
                shape = shape_of(op.result, symbols)
                return (np.broadcast_to(_compute(op, operands, shape, symbols), shape),)
    raise Fault(op, "is not a graph op")


def _compute(op: tolk.GraphOp, operands: Sequence[Array], shape: tuple[int, ...], symbols: Symbols) -> Array:
    dtype = op.tensor.dtype
    match op:
        case tolk.ConstantOp():
            return np.asarray(op.scalar, dtype.numpy)
        case tolk.IotaOp():
            return np.asarray(op.value.data.evaluate(_grid(shape, symbols)), np.int64)
        case tolk.ElementwiseOp():
            return scalars.apply(op.OPERATOR.name, operands, dtype)
        case tolk.ReduceOp():
            return narrowed(scalars.reduce(op.kind.data, widened(operands[0]), op.axes.data), dtype)
        case tolk.ScanOp():
            return narrowed(scan(op.kind.data, widened(operands[0])), dtype)
        case tolk.ContractOp():
            left, right = (scalars.factor(x, dtype) for x in operands)
            return narrowed(scalars.contract(left, right, op.labels.data), dtype)
        case tolk.ScatterOp() if op.kind.data != "set":
            updates, base, *indices = operands
            return narrowed(scatter(op.kind.data, widened(updates), widened(base), indices), dtype)
    return move(op, operands, symbols)


def move(op: tolk.GraphOp, operands: Sequence[Array], symbols: Symbols, fill: Any = None) -> Array:
    """The result of an op that only moves elements, of whatever type. `fill` replaces a pad's value."""
    shape, x = shape_of(op.result, symbols), operands[0]
    match op:
        case tolk.MaterializeOp() | tolk.BroadcastOp():
            return np.broadcast_to(x, shape)
        case tolk.ReshapeOp():
            if x.size != np.prod(shape):
                raise Fault(op, f"cannot make {shape} of {x.shape}")
            return x.reshape(shape)
        case tolk.PermuteOp():
            return x.transpose(op.order.data)
        case tolk.SliceOp():
            return np.asarray(x[_slices(op, numbers(op.starts.data, symbols), op.steps.data, shape, x.shape)])
        case tolk.ReindexOp():
            grid = _grid(shape, symbols)
            places = tuple(np.broadcast_to(place.evaluate(grid), shape) for place in op.position.data)
            if any(((place < 0) | (place >= n)).any() for place, n in zip(places, x.shape, strict=True)):
                raise Fault(op, f"reaches outside {x.shape}")
            return np.broadcast_to(x[places], shape)
        case tolk.PadOp():
            padded = np.full(shape, op.scalar if fill is None else fill, x.dtype)
            padded[_slices(op, numbers(op.before.data, symbols), [1] * x.ndim, x.shape, shape)] = x
            return padded
        case tolk.InsertOp():
            base = operands[1].copy()
            base[_slices(op, numbers(op.starts.data, symbols), op.steps.data, x.shape, shape)] = x
            return base
        case tolk.ConcatenateOp():
            return np.concatenate(operands, op.axis)
        case tolk.GatherOp():
            return np.asarray(x[_checked(operands[1:], x.shape)])
        case tolk.ScatterOp():
            return scatter("set", x, operands[1], operands[2:])
    raise Fault(op, "has no meaning in the interpreter")


def scan(kind: str, x: Array) -> Array:
    return np.asarray(scalars.EXACT[kind].accumulate(x, -1, x.dtype))


def scatter(kind: str, updates: Array, base: Array, indices: Sequence[Array]) -> Array:
    result = base.copy()
    # NumPy assigns in memory order, which is row-major only once the indices are flat.
    places = tuple(index.flatten() for index in _checked(indices, base.shape))
    updates = updates.reshape(indices[0].size, *base.shape[len(indices) :]).copy()
    if kind == "set":
        result[places] = updates
    else:
        scalars.EXACT[kind].at(result, places, updates)
    return result


def _checked(indices: Sequence[Array], shape: Sequence[int]) -> tuple[Array, ...]:
    for axis, (index, extent) in enumerate(zip(indices, shape, strict=False)):
        outside = index[(index < -extent) | (index >= extent)]
        if outside.size:
            raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {extent}")
    return tuple(indices)


def _grid(shape: tuple[int, ...], symbols: Symbols) -> dict[str, Any]:
    return {**symbols, **{tolk.coordinate(axis): x for axis, x in enumerate(np.indices(shape, sparse=True))}}


def _slices(
    op: Operation, starts: Sequence[int], steps: Sequence[int], part: Sequence[int], whole: Sequence[int]
) -> tuple[slice, ...]:
    slices = []
    for start, step, count, extent in zip(starts, steps, part, whole, strict=True):
        stop = start + step * count
        if all(part) and not (0 <= start < extent and 0 <= stop - step < extent):
            raise Fault(op, f"takes elements {start} to {stop - step} of an axis of {extent}")
        slices.append(slice(start, stop if stop >= 0 else None, step) if count else slice(0))
    return tuple(slices)


def summed_axis(op: tolk.OnlineContractOp) -> int:
    return op.labels.data.left.index(op.labels.data.summed[0])


def _online_contract(op: tolk.OnlineContractOp, scores: Array, values: Array) -> tuple[Array, ...]:
    dtype, axis = DType.of(scores.dtype), summed_axis(op)
    maximum = scalars.reduce("max", scores, [axis])
    weights = scalars.apply("exp", [scores - np.expand_dims(maximum, axis)], dtype)
    total = scalars.reduce("add", widened(weights), [axis])
    left, right = (scalars.factor(x, dtype) for x in (weights.astype(values.dtype), values))
    return maximum, narrowed(total, dtype), narrowed(scalars.contract(left, right, op.labels.data), dtype)
