"""The meaning of kernel and tile functions.

A value is an array with a dimension for every axis of the function, of size 1 where its type lacks the
axis. So matching operands by name is NumPy's broadcasting. A loop along an axis narrows that axis to the
current block.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Block, SSAValue

from tolk_mlir.algebra.index import Condition
from tolk_mlir.dialects import kernel, named, staging, tile
from tolk_mlir.dialects.named import buffer_of, named_of
from tolk_mlir.interpreter import scalars
from tolk_mlir.interpreter.faults import Fault
from tolk_mlir.interpreter.memory import Memory, undefined
from tolk_mlir.interpreter.scalars import Array, narrowed, widened

FOLD_BLOCKS = 3
"""A fold takes this many whole blocks, and the remainder."""


def launch(function: named.KernelBase, buffers: Sequence[Memory], sizes: Mapping[str, int]) -> bool:
    """Run every task of `function`. Returns whether one of them met an index out of range."""
    grid = dict(function.grid.data) if isinstance(function, tile.FuncOp) else {}
    extents = {name: extent.evaluate(sizes) for name, extent in function.own_variables()}
    axes = {name: extent for name, extent in extents.items() if name not in grid}
    failed = False
    # Backwards, because a function that depends on the order of its tasks most likely expects them forwards.
    for number, point in enumerate(itertools.product(*(range(extents[name])[::-1] for name in grid))):
        task = _Task(number, axes, {**sizes, **dict(zip(grid, point, strict=True))})
        task.run(function.block, buffers)
        failed |= task.failed
    return failed


class _Task:
    def __init__(self, number: int, axes: dict[str, int], variables: dict[str, Any]) -> None:
        self.number = number
        self.axes = list(axes)
        self.variables = variables | dict(
            zip(axes, np.indices(list(axes.values()), sparse=True), strict=True)
        )
        self.values: dict[SSAValue, Any] = {}
        self.queued: dict[SSAValue, list[tuple[Array, Array]]] = {}
        self.failed = False

    def shape(self, axes: Iterable[str]) -> tuple[int, ...]:
        present = set(axes)
        return tuple(self.variables[name].size if name in present else 1 for name in self.axes)

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self.values.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            operands = [self.values[operand] for operand in op.operands]
            if isinstance(op, named.YieldBase):
                return operands
            assert isinstance(op, named.NamedOp)
            if isinstance(op, named.ValueBase):
                dtype, axes = op.named
                value = np.asarray(self._compute(op, operands), dtype.numpy)
                shape = self.shape(axes)
                self.values[op.result] = value if value.shape == shape else np.broadcast_to(value, shape)
            else:
                self.values.update(zip(op.results, self._perform(op, operands), strict=True))
        return []

    def _compute(self, op: named.ValueBase, operands: list[Any]) -> Any:
        dtype = op.named.dtype
        match op:
            case named.ApplyBase():
                return scalars.apply(op.operator.data, operands, dtype)
            case named.ConstantBase():
                return op.scalar
            case named.IndexBase():
                return op.value.data.evaluate(self._scope(op))
            case named.TestBase():
                return _holds(op.condition.data, self._scope(op))
            case named.BroadcastBase():
                return operands[0]
            case named.PositionBase():
                scope = self._scope(op)
                extent = op.extent.data.evaluate(scope)
                index = np.where(operands[0] < 0, operands[0] + extent, operands[0])
                outside = (index < 0) | (index >= extent)
                self.failed |= bool(np.any(outside & _holds(op.condition.data, scope)))
                return np.where(outside, extent, index)
            case named.LoadBase():
                offsets, active = self._access(op, self.shape(op.named.axes))
                loaded = np.zeros(offsets.shape, dtype.numpy)
                loaded[active] = operands[0].load(op, offsets[active], self.number)
                return loaded
            case named.ReduceBase():
                whole = np.broadcast_to(operands[0], self.shape((*op.named.axes, *op.axes.data)))
                total = scalars.reduce(op.kind.data, widened(whole), [*map(self.axes.index, op.axes.data)])
                return narrowed(total, dtype).reshape(self.shape(op.named.axes))
            case kernel.ContractOp():
                return self._contract(op, operands, op.mentioned_axes())
            case tile.DotOp():
                return self._contract(op, operands, op.summed)
        raise Fault(op, "has no meaning in the interpreter")

    def _perform(self, op: named.NamedOp, operands: list[Any]) -> list[Any]:
        match op:
            case named.StoreBase():
                shape = self.shape(op.varies_along())
                offsets, active = self._access(op, shape)
                operands[1].store(
                    op, offsets[active], np.broadcast_to(operands[0], shape)[active], self.number
                )
                return []
            case kernel.AxisLoopOp():
                return self._loop_along(op, operands)
            case tile.ScanOp():
                axis, dtype = self.axes.index(op.dim.data), op.named.dtype
                running = narrowed(
                    scalars.EXACT[op.kind.data].accumulate(operands[0], axis, dtype.numpy), dtype
                )
                return [running, running.take([-1], axis)]
            case tile.ForOp():
                steps = range(*(int(bound.evaluate(self.variables)) for bound in op.expressions()))
                if steps and steps[0] < 0:
                    raise Fault(op, f"starts at {steps[0]}")
                for self.variables[op.variable.data] in steps:
                    operands = self.run(op.block, operands)
                return operands
            case tile.EachOp():
                for self.variables[op.variable.data] in np.flatnonzero(operands[0]).tolist():
                    self.run(op.body.block, ())
                return []
            case tile.AllocOp() | staging.MatrixBase():
                buffer = buffer_of(op.result)
                return [Memory(undefined(buffer.size.evaluate(self.variables), buffer.dtype))]
            case tile.PrefetchOp() | tile.BarrierOp() | staging.CommitOp() | staging.WaitOp():
                return []
            case staging.TakeTurnOp() | staging.PassTurnOp():
                return []
            case staging.CopyOp():
                shape = self.shape(op.varies_along())
                offsets, active = self._access(op, shape)
                loaded = np.zeros(shape, operands[0].elements.dtype)
                loaded[active] = operands[0].load(op, offsets[active], self.number)
                places = np.broadcast_to(op.place.data.evaluate(self.variables), shape)
                if isinstance(op.target.owner, staging.QueueOp):
                    self.queued.setdefault(op.target, []).append((places, loaded))
                else:
                    operands[1].store(op, places, loaded, self.number)
                return []
            case staging.ProducerOp():
                return self.run(op.body.block, ())
            case staging.ReceiveOp():
                if not self.queued.get(op.queue):
                    raise Fault(op, "waits for a matrix that the producer never sends")
                operands[0].store(op, *self.queued[op.queue].pop(0), self.number)
                return []
            case staging.ReleaseOp():
                operands[0].elements[:] = undefined(operands[0].elements.size, buffer_of(op.queue).dtype)
                return []
        raise Fault(op, "has no meaning in the interpreter")

    def _scope(self, op: named.NamedOp) -> dict[str, Any]:
        positions = {source.variable.data: self.values[source.result] for source in op.positions()}
        return self.variables | positions if positions else self.variables

    def _access(
        self, op: named.LoadBase | named.StoreBase | staging.CopyOp, shape: tuple[int, ...]
    ) -> tuple[Array, Array]:
        scope = self._scope(op)
        offsets, active = op.offset.data.evaluate(scope), _holds(op.condition.data, scope)
        return np.broadcast_to(offsets, shape), np.broadcast_to(active, shape)

    def _contract(self, op: named.ValueBase, operands: list[Array], summed: frozenset[str]) -> Array:
        dtype, result_axes = op.named
        factors, labels = [], []
        for value, array in zip(op.operands[:2], operands, strict=False):
            axes = named_of(value).axes | summed
            whole = np.broadcast_to(scalars.factor(array, dtype), self.shape(axes))
            labels.append([name for name in self.axes if name in axes])
            factors.append(whole.reshape([self.variables[name].size for name in labels[-1]]))
        kept = [name for name in self.axes if name in result_axes and name in labels[0] + labels[1]]
        total = scalars.contract(factors[0], factors[1], [*labels, kept]).reshape(self.shape(kept))
        return narrowed(sum(operands[2:], total), dtype)

    def _loop_along(self, op: kernel.AxisLoopOp, state: list[Array]) -> list[Array]:
        axis = op.axis.data
        points = self.variables[axis]
        captured = {
            value: self.values[value]
            for inner in op.body.walk()
            for value in inner.operands
            if axis in named.axes_of([value]) and not op.is_ancestor(value.owner)
        }
        size = max(points.size // FOLD_BLOCKS, 1) if isinstance(op, kernel.FoldOp) else 1
        for start in range(0, points.size, size):
            window = (*[slice(None)] * self.axes.index(axis), slice(start, start + size))
            self.variables[axis] = points[window]
            self.values.update({value: whole[window] for value, whole in captured.items()})
            wanted = np.asarray(_holds(op.condition.data, self.variables))
            if not wanted.any():
                continue
            # Each point of the state skips all that it may, so a condition that says too much shows.
            for index, new in enumerate(self.run(op.block, state)):
                spare = tuple(place for place in range(wanted.ndim) if new.shape[place] == 1)
                state[index] = np.where(wanted.any(spare, keepdims=True), new, state[index])
        self.variables[axis] = points
        self.values.update(captured)
        return state


def _holds(condition: Condition, scope: Mapping[str, Any]) -> Any:
    holds = True
    for part in condition:
        holds = holds & (part.evaluate(scope) >= 0)
    return holds
