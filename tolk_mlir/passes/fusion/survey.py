"""What the planner needs to know of a graph before it starts: costs, matrix products and their epilogues."""

from __future__ import annotations

import heapq
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from tolk_mlir.algebra.index import estimate, product
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.tolk import tensor_of
from tolk_mlir.dialects.tolk.reductions import label_extents
from tolk_mlir.passes.fusion.decoding import decoded_values, sums_one_group

REDUCTIONS = (tolk.ReduceOp, tolk.ContractOp, tolk.OnlineContractOp)
_LONGEST_WALK = 256


class Cone(NamedTuple):
    """The work to recompute one element of a value from tensors that are in memory."""

    operations: int
    loads: int
    """Of tensors as large as the value itself: smaller ones stay in cache."""
    source: SSAValue | None = None
    """The tensor that all those loads read, whole or through slices, if there is only one."""

    @property
    def is_cheap(self) -> bool:
        # After the first, the loads of one tensor come from cache, as a stencil's do.
        again = self.loads - 1 if self.source else 0
        return self.operations + again <= (30, 6, -1)[min(self.loads - again, 2)]


def main_result(op: Operation) -> SSAValue:
    return op.weighted if isinstance(op, tolk.OnlineContractOp) else op.results[0]


def is_product(op: Operation) -> bool:
    """Whether `op` reads each element of both operands many times, as a matrix product does."""
    if not isinstance(op, tolk.ContractOp):
        return isinstance(op, tolk.OnlineContractOp)
    if sums_one_group(op):
        return False
    labels = op.labels.data
    extents = label_extents(labels, op.left, op.right)
    own = (set(labels.left) - set(labels.right), set(labels.right) - set(labels.left), labels.summed)
    return all(estimate(product(extents[label] for label in group)) > 1 for group in own)


class Survey:
    def __init__(self, block: Block) -> None:
        self.ops = list(block.ops)
        self.order = {op: place for place, op in enumerate(self.ops)}
        self.products = {op for op in self.ops if is_product(op)}
        self.decoding = decoded_values(self.ops)
        self.anchors: dict[Operation, Operation] = {}
        """For the last op of an epilogue, its reduction. If that cannot be inlined, here is the place to cut.
        """
        self._cones: dict[SSAValue, Cone] = {}
        for op in self.ops:
            if isinstance(op, REDUCTIONS):
                end = self._epilogue_end(op)
                if end not in self.anchors or (
                    op in self.products and self.anchors[end] not in self.products
                ):
                    self.anchors[end] = op
            elif op.results:
                self._cones[op.results[0]] = self._measure(op)

    def cone(self, value: SSAValue) -> Cone:
        return (
            self._cones[value]
            if value in self._cones and value.owner not in self.anchors
            else Cone(0, 1, value)
        )

    def _measure(self, op: Operation) -> Cone:
        if isinstance(op, tolk.ConstantOp | tolk.IotaOp):
            return Cone(0, 0)
        if isinstance(op, tolk.BroadcastOp) and tensor_of(op.input).size != op.tensor.size:
            return Cone(0, 0)
        if isinstance(op, tolk.ElementwiseOp):
            own = op.OPERATOR.cost
        elif isinstance(op, tolk.ViewOp | tolk.PadOp | tolk.ConcatenateOp | tolk.GatherOp):
            own = 0 if isinstance(op, tolk.ViewOp) else 2
        else:
            return Cone(0, 1, op.results[0])
        cones = [self.cone(operand) for operand in dict.fromkeys(op.operands)]
        sources = {cone.source for cone in cones if cone.loads}
        source = (
            sources.pop() if len(sources) == 1 and isinstance(op, tolk.ElementwiseOp | tolk.SliceOp) else None
        )
        operations, loads = own + sum(cone.operations for cone in cones), sum(cone.loads for cone in cones)
        return Cone(min(operations, 999), min(loads, 9), source)

    def _epilogue_end(self, reduction: Operation) -> Operation:
        """The last elementwise op through which everything that `reduction` feeds must pass."""
        end = reduction
        pending = sorted({self.order[use.operation] for use in main_result(reduction).uses})
        seen = set(pending)
        while pending and len(seen) < _LONGEST_WALK:
            op = self.ops[heapq.heappop(pending)]
            if not isinstance(op, tolk.ElementwiseOp | tolk.ReshapeOp | tolk.PermuteOp):
                break
            if not pending and isinstance(op, tolk.ElementwiseOp):
                end = op
            for place in {self.order[use.operation] for use in op.result.uses} - seen:
                seen.add(place)
                heapq.heappush(pending, place)
        return end

    def may_read(self, value: SSAValue, source: SSAValue) -> bool:
        """Whether a kernel that computes `value` might load `source`."""
        pending, seen = [value], {value}
        while pending and source not in seen and len(seen) < _LONGEST_WALK:
            op = pending.pop().owner
            if isinstance(op, Operation) and not isinstance(op, tolk.InsertOp | tolk.ScatterOp):
                pending += (operand for operand in op.operands if operand not in seen)
                seen.update(op.operands)
        return bool(pending) or source in seen
