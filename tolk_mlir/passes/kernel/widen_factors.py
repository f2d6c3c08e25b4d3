"""Cast the factors of each contraction to its accumulator's type, for a target that multiplies only in that.

    contract(a: bf16, b: bf16): f32   ->   contract(cast(a): f32, cast(b): f32): f32

The casts are exact. As values of their own they can be staged, and so done once rather than at every use.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import Named
from tolk_mlir.dialects.named import named_of


@dataclass(frozen=True)
class WidenFactorsPass(ModulePass):
    """Cast narrow factors to the accumulator's type."""

    name = "kernel-widen-factors"

    only_fp8: bool = False
    """Casts nothing but 8-bit floats, and those to f16, which a tensor core sums within the usual bound."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for contract in [each for each in op.walk() if isinstance(each, kernel.ContractOp)]:
            for place, factor in enumerate((contract.left, contract.right)):
                dtype, axes = named_of(factor)
                wide = Named(DType.F16 if self.only_fp8 else contract.named.dtype, axes)
                if (dtype.is_float and dtype.bits == 8) if self.only_fp8 else dtype is not wide.dtype:
                    cast = kernel.ApplyOp.make([factor], [wide], contract.location, operator="cast")
                    cast.result.name_hint = f"wide_{factor.name_hint or 'factor'}"
                    Rewriter.insert_op(cast, InsertPoint.before(contract))
                    contract.operands[place] = cast.result
