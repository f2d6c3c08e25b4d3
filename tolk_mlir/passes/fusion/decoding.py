"""Finds the values that take much less memory as what they are made from, as a quantised weight does.

Writing such a value out would cost more than it saves, so it is computed inside whatever reads it, even a
matrix product.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from tolk_mlir.algebra.formats import FEW_ROWS
from tolk_mlir.algebra.index import product
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.tolk import tensor_of
from tolk_mlir.dialects.tolk.reductions import label_extents
from tolk_mlir.passes.fusion.groups import count

_MOST_OPS = 96
_MOST_COST = 48
_LONGEST_GROUP = 128


def _bytes(value: SSAValue) -> int:
    return count(tensor_of(value).size) * tensor_of(value).dtype.itemsize


def decoding_ops(factor: SSAValue) -> list[Operation]:
    """The ops that make `factor` from less than two thirds of its bytes; or none, if it is not so made."""
    ops: dict[Operation, None] = {}
    pending, read, cost = [(factor, _bytes(factor))], dict[SSAValue, int](), 0
    while pending and len(ops) < _MOST_OPS:
        value, most = pending.pop()
        op, most = value.owner, min(most, count(tensor_of(value).size))
        if op in ops or isinstance(op, tolk.ConstantOp | tolk.IotaOp):
            continue
        if isinstance(op, tolk.ElementwiseOp | tolk.ViewOp | tolk.GatherOp):
            ops[op] = None
            cost += op.OPERATOR.cost if isinstance(op, tolk.ElementwiseOp) else 0
            sources = op.operands[:1] if isinstance(op, tolk.GatherOp) else op.operands
            pending += ((source, most) for source in sources)
        else:
            read[value] = most * tensor_of(value).dtype.itemsize
    # What a broadcast adds is not decoded, and would not be written out either.
    sizes = (_bytes(op.results[0]) for op in ops if isinstance(op, tolk.ElementwiseOp))
    largest = min(max(sizes, default=0), _bytes(factor))
    dense = max(read.values(), default=0) * 16 >= largest
    return (
        list(ops)
        if not pending and cost <= _MOST_COST and dense and 3 * sum(read.values()) < 2 * largest
        else []
    )


def decoded_values(ops: Sequence[Operation]) -> set[Operation]:
    """The ops that decode a factor of any contraction among `ops`."""
    factors = (factor for op in ops if isinstance(op, tolk.ContractOp) for factor in op.operands)
    return {op for factor in dict.fromkeys(factors) for op in decoding_ops(factor)}


def sums_one_group(op: tolk.ContractOp) -> bool:
    """Whether `op` makes short partial sums for a few rows, which only a further sum reads."""
    user = op.result.get_user_of_unique_use()
    if not isinstance(user, tolk.ContractOp) or user.left is not op.result:
        return False
    labels, outer = op.labels.data, user.labels.data
    extents = label_extents(labels, op.left, op.right)
    rows = count(product(extents[label] for label in labels.left if label not in labels.right))
    depth = count(product(extents[label] for label in labels.summed))
    return rows <= FEW_ROWS and depth <= _LONGEST_GROUP and set(outer.right) <= set(outer.left)
