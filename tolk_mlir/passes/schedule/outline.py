"""What schedules and heuristics need to know of a kernel: its axes, accesses, reductions and effects."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import NEVER, ZERO, Index, estimate, product
from tolk_mlir.algebra.operators import OPERATORS, REDUCTIONS
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import NamedOp, axes_of, buffer_of, named_of
from tolk_mlir.passes.fusion.builder import distinct_name

Axes = frozenset[str]
Reduction = kernel.ReduceOp | kernel.ContractOp
_LASTING_NAME = re.compile(r"(?!.*_\d+$)[A-Za-z_][\w.]*", re.ASCII)
"""One word of a schedule, without the `_1` that xDSL takes off a name whenever it is copied or parsed."""


class Access(NamedTuple):
    op: kernel.LoadOp | kernel.StoreOp
    dtype: DType
    axes: Axes

    def stride(self, axis: str) -> int | None:
        """Elements from one point of `axis` to the next; None if that varies, or is read at run time."""
        stride = None if axis in axes_of(self.op.using) else self.op.offset.data.stride(axis)
        return None if stride is None else estimate(stride)


def _sources(ops: Iterable[Operation]) -> set[Operation]:
    """These ops, and all that they read from. A loop reads what it yields and stores."""
    found, pending = set[Operation](), list(ops)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += (value.owner for value in op.operands if isinstance(value.owner, Operation))
            pending += (inner for region in op.regions for inner in region.ops if not inner.results)
    return found


def _reads_state(op: Operation) -> bool:
    """Whether it can be computed only inside its loop."""
    loop = op.parent_op()
    read = (value for each in _sources([op]) for value in each.operands)
    return isinstance(loop, kernel.AxisLoopOp) and any(value.owner is loop.block for value in read)


class Outline:
    def __init__(self, function: kernel.FuncOp) -> None:
        self.function = function
        self.extents = dict(function.axes.data)
        self._typical = {axis: _typical(extent) for axis, extent in self.extents.items()}
        self.ops = [op for op in function.body.walk() if isinstance(op, NamedOp)]
        self.reductions = [op for op in self.ops if isinstance(op, Reduction)]
        self.loops = [op for op in self.ops if isinstance(op, kernel.AxisLoopOp)]
        self.accesses = [
            Access(op, buffer_of(op.buffer).dtype, self.axes(op))
            for op in self.ops
            if isinstance(op, kernel.LoadOp | kernel.StoreOp)
        ]
        self.effects: dict[Operation, Axes] = {}
        """The stores, and the serial loops that store, each with the axes that it ranges over."""
        for access in self.accesses:
            if isinstance(access.op, kernel.StoreOp):
                loop = access.op.parent_op()
                if isinstance(loop, kernel.SerialOp):
                    axes = self.effects.get(loop, axes_of(loop.results)) | access.axes
                    self.effects[loop] = axes - {loop.axis.data}
                else:
                    self.effects[access.op] = access.axes

    def idle_positions(self) -> list[kernel.PositionOp]:
        """Those on which no store depends, as in a gather of padding. Each must still check its index."""
        positions = [
            op for op in self.ops if isinstance(op, kernel.PositionOp) and op.condition.data != NEVER
        ]
        needed = _sources(self.effects) if positions else set()
        return [op for op in positions if op not in needed and not _reads_state(op)]

    def axes(self, op: NamedOp) -> Axes:
        """The axes along which `op` does its work, those that it reduces included."""
        named = frozenset().union(*(value.variables for value in op.expressions()))
        return axes_of((*op.operands, *op.results)) | op.mentioned_axes() | named.intersection(self.extents)

    def extent(self, axes: Iterable[str]) -> Index:
        return product(self.extents[axis] for axis in axes)

    def size(self, axes: Iterable[str]) -> int:
        """The points in `axes`, guessing at symbolic extents."""
        return math.prod(self._typical[axis] for axis in axes)

    def in_order(self, axes: Iterable[str]) -> list[str]:
        """`axes` as the function declares them."""
        chosen = set(axes)
        return [axis for axis in self.extents if axis in chosen]

    @cached_property
    def values(self) -> dict[str, SSAValue]:
        """Each parameter and value by the name that schedules use. One without such a name is given one."""
        found: dict[str, SSAValue] = {}
        everything = [*self.function.block.args, *(result for op in self.ops for result in op.results)]
        taken = {value.name_hint for value in everything if value.name_hint}
        for value in everything:
            name = value.name_hint or ""
            if name in found or not _LASTING_NAME.fullmatch(name):
                value.name_hint = distinct_name(re.sub(r"(_\d+)+$", "", name) or "value", taken)
            found[str(value.name_hint)] = value
        return found

    def name(self, value: SSAValue) -> str:
        return next(name for name, named in self.values.items() if named is value)

    @cached_property
    def independent(self) -> list[str]:
        """The axes that can be shared out among tasks without any reduction being done twice."""
        axes = set(self.extents).intersection(*self.effects.values())
        for op in (*self.reductions, *self.loops):
            axes -= op.mentioned_axes()
            if not isinstance(op, kernel.ContractOp) or not self.is_product(op):
                axes.intersection_update(*(named_of(result).axes for result in op.results))
        return self.in_order(axes)

    def scan_step(self, loop: kernel.AxisLoopOp) -> kernel.ApplyOp | None:
        """The op that takes in each element, if the loop is a scan that may be regrouped into tiles."""
        if not isinstance(loop, kernel.SerialOp) or len(loop.results) != 1:
            return None
        (state,), step, *others = loop.block.args, *loop.block.ops
        if not isinstance(step, kernel.ApplyOp) or step.operator.data not in REDUCTIONS:
            return None
        # Partial products can reach both 0 and infinity where the running product does neither.
        if (step.operator.data == "mul" and step.named.dtype.is_float) or loop.yielded != (step.result,):
            return None
        only_stores = all(isinstance(op, kernel.StoreOp | kernel.YieldOp) for op in others)
        written = {op.buffer for op in others if isinstance(op, kernel.StoreOp)}
        unread = all(buffer_of(buffer).access == "out" for buffer in written)
        return step if step.operands[0] is state and state.has_one_use() and only_stores and unread else None

    def own_axes(self, op: kernel.ContractOp) -> tuple[Axes, Axes]:
        """The result's axes that only the left factor has, and those that only the right one has."""
        left, right = named_of(op.left).axes & op.named.axes, named_of(op.right).axes & op.named.axes
        return left - right, right - left

    def is_product(self, op: kernel.ContractOp) -> bool:
        """Whether each element of both factors is used many times."""
        return all(self.own_axes(op)) and bool(op.axes.data)

    @property
    def sole_product(self) -> kernel.ContractOp | None:
        """The matrix product, if that is the kernel's only reduction or loop."""
        op = self.reductions[0] if len(self.reductions) == 1 and not self.loops else None
        return op if isinstance(op, kernel.ContractOp) and self.is_product(op) else None

    def cone(self, values: Iterable[SSAValue]) -> list[NamedOp]:
        """The ops that compute `values`, in order, down to and including loads, reductions and loops."""
        pending, found = list(values), set()
        while pending:
            op = pending.pop().owner
            if isinstance(op, NamedOp) and op not in found:
                found.add(op)
                if not isinstance(op, Reduction | kernel.AxisLoopOp):
                    pending += op.operands
        return [op for op in self.ops if op in found]

    def loads_under(self, value: SSAValue) -> list[Access]:
        cone = set(self.cone([value]))
        return [access for access in self.accesses if access.op in cone]

    @cached_property
    def operations(self) -> Index:
        return sum((self.extent(self.axes(op)) * cost(op) for op in self.ops if cost(op)), ZERO)


def _typical(extent: Index) -> int:
    """A symbolic extent counts as middling or larger, unless it cannot be that large."""
    middling = max(estimate(extent), estimate(Index.var("size")))
    return int(extent) if extent.is_constant else int(min(middling, Ranges().interval(extent)[1]))


def cost(op: Operation) -> int:
    """Roughly, the arithmetic instructions at each of the op's points."""
    if isinstance(op, kernel.ApplyOp):
        return OPERATORS[op.operator.data].cost
    if isinstance(op, kernel.PositionOp):
        return 5
    return 2 if isinstance(op, kernel.ContractOp) else int(isinstance(op, kernel.ReduceOp))
