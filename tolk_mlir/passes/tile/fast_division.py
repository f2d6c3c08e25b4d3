"""Turn integer division by a positive constant into a multiply and shifts.

    x floordiv 7   ->   (((x * 613566757) >> 32) + x) >> 3        for a u32, computed in u64

For `x < 2**N` and `l = ceil(log2 d)`, `x floordiv d` is `(x * ceil(2**(N + l) / d)) >> (N + l)`. That
multiplier has `N + 1` bits, so its top bit is added apart, and nothing overflows while `N <= 32`. For a
negative `x` the quotient is `~(~x floordiv d)`. 64-bit integers have no wider type, so for them only powers
of two are rewritten.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.dialects import tile
from tolk_mlir.dialects.attributes import Named
from tolk_mlir.dialects.named import named_of


def _constant(value: SSAValue) -> int:
    """Its value, or 0 if it is not a constant."""
    while isinstance(value.owner, tile.BroadcastOp):
        value = value.owner.input
    return int(value.owner.scalar) if isinstance(value.owner, tile.ConstantOp) else 0


class _Expansion:
    def __init__(self, op: tile.ApplyOp) -> None:
        self.op = op
        self.made: list[Operation] = []

    def _add(self, op: Operation) -> SSAValue:
        self.made.append(op)
        return op.results[0]

    def cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        result = Named(dtype, named_of(value).axes)
        return self._add(tile.ApplyOp.make([value], [result], self.op.location, operator="cast"))

    def apply(self, operator: str, left: SSAValue, right: SSAValue | int) -> SSAValue:
        result = named_of(left)
        if isinstance(right, int):
            right = self._add(
                tile.ConstantOp.make([], [Named(result.dtype, frozenset())], self.op.location, value=right)
            )
        return self._add(tile.ApplyOp.make([left, right], [result], self.op.location, operator=operator))

    def quotient(self, value: SSAValue, divisor: int) -> SSAValue:
        dtype, shift = named_of(value).dtype, (divisor - 1).bit_length()
        if divisor.bit_count() == 1:
            return self.apply("shr", value, shift)
        sign = self.apply("shr", value, dtype.bits - 1) if dtype.is_signed else None
        wide = self.cast(
            value if sign is None else self.apply("xor", value, sign),
            DType.U64 if dtype.bits > 16 else DType.U32,
        )
        multiplier = -(-(1 << dtype.bits + shift) // divisor) - (1 << dtype.bits)
        high = self.apply("shr", self.apply("mul", wide, multiplier), dtype.bits)
        result = self.cast(self.apply("shr", self.apply("add", high, wide), shift), dtype)
        return result if sign is None else self.apply("xor", result, sign)

    def expand(self, divisor: int) -> list[Operation]:
        value = self.op.operands[0]
        result = self.quotient(value, divisor)
        if self.op.operator.data == "mod":
            result = self.apply("sub", value, self.apply("mul", result, divisor))
        if named_of(result) != self.op.named:
            self._add(tile.BroadcastOp.make([result], [self.op.named], self.op.location))
        return self.made


@dataclass(frozen=True)
class FastDivisionPass(ModulePass):
    name = "tile-fast-division"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for division in [inner for inner in op.walk() if isinstance(inner, tile.ApplyOp)]:
            dtype = division.named.dtype
            if division.operator.data in ("floordiv", "mod") and dtype.is_integer:
                divisor = _constant(division.operands[1])
                if divisor > 0 and (dtype.bits <= 32 or divisor.bit_count() == 1):
                    Rewriter.replace_op(division, _Expansion(division).expand(divisor))
