"""Divide once for a whole row, where the divisor comes from a sum and so is not exact anyway.

    x<i, j> / total<i>   ->   (x * scale) * (1 / (total * scale))

`scale` is a power of two, and is 1 unless the plain reciprocal would overflow or be subnormal. So the result
is within one more rounding of the quotient over the whole range, and infinities, zeros and NaN come out the
same.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import Named
from tolk_mlir.dialects.named import axes_of, named_of


@dataclass(frozen=True)
class ShareReciprocalsPass(ModulePass):
    """Turn the division of a row by its sum into a multiplication."""

    name = "kernel-share-reciprocals"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        summed: set[SSAValue] = set()
        for each in list(op.walk(region_first=True)):
            if _is_sum(each):
                summed.update(each.results)
            elif isinstance(each, kernel.FoldOp):
                summed.update(
                    last for last, step in zip(each.results, each.yielded, strict=True) if step in summed
                )
            elif isinstance(each, kernel.ApplyOp) and each.named.dtype.is_float:
                divisor = each.operands[-1]
                inexact = not summed.isdisjoint(each.operands)
                result: SSAValue = each.result
                if (
                    each.operator.data == "div"
                    and divisor in summed
                    and named_of(divisor).axes < each.named.axes
                ):
                    result = _multiply(each)
                if inexact:
                    summed.add(result)


def _is_sum(op: Operation) -> bool:
    adds = isinstance(op, kernel.ReduceOp) and op.kind.data == "add"
    return (adds or isinstance(op, kernel.ContractOp)) and named_of(op.results[0]).dtype.is_float


def _multiply(division: kernel.ApplyOp) -> SSAValue:
    dtype, (dividend, divisor) = division.named.dtype, division.operands
    made: list[Operation] = []

    def constant(value: float) -> SSAValue:
        made.append(kernel.ConstantOp.make((), [Named(dtype, frozenset())], division.location, value=value))
        return made[-1].results[0]

    def apply(operator: str, *operands: SSAValue) -> SSAValue:
        result = Named(DType.BOOL if operator in ("lt", "gt") else dtype, axes_of(operands))
        made.append(kernel.ApplyOp.make(operands, [result], division.location, operator=operator))
        return made[-1].results[0]

    limits = np.finfo(dtype.numpy)
    smallest, size, one = float(limits.smallest_normal), apply("abs", divisor), constant(1.0)
    scale = apply("select", apply("gt", size, constant(1 / smallest)), constant(0.25), one)
    scale = apply("select", apply("lt", size, constant(smallest)), constant(1 / float(limits.eps)), scale)
    reciprocal = apply("div", one, apply("mul", divisor, scale))
    scale.name_hint, reciprocal.name_hint = "scale", "reciprocal"
    result = apply("mul", apply("mul", dividend, scale), reciprocal)
    result.name_hint = division.result.name_hint
    division.result.name_hint = None
    Rewriter.replace_op(division, made)
    return result
