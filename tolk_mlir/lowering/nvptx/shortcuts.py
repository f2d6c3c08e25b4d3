"""Cheaper forms of two operators, for the tiles around a dot, where few warps are left to hide their latency."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.dialects import tile
from tolk_mlir.dialects.named import named_of
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.expansion import Expansion
from tolk_mlir.lowering.nvptx.instructions import emit
from tolk_mlir.lowering.tiles import Register, Tile


def applies(op: tile.ApplyOp) -> bool:
    if op.named.dtype is not DType.F32:
        return False
    return (
        _is_weight(op)
        if op.operator.data == "exp"
        else op.operator.data == "div" and _is_summed(op.operands[1])
    )


def expand(expansion: Expansion, op: tile.ApplyOp) -> Tile:
    """A weight takes two instructions in place of ten. Its error, under 2**-16, is lost in the rounding that follows.

    A quotient is within 2 ulp, as one by a sum may be. The exact one branches, which serialises the elements.
    """
    b, lanes = expansion.b, expansion.dimensions.lanes(op.named.axes)

    def value_at(register: Register) -> Value:
        name, operands = "divide", [expansion.tiles[operand][register] for operand in op.operands]
        if op.operator.data == "exp":
            name, operands = "ex2", [operands[0] * math.log2(math.e)]
        return b.pack(
            [emit(b, name, "", *(b.extract(x, lane) for x in operands))[0] for lane in range(lanes)]
        )

    return expansion.dimensions.tile(op.named.axes, value_at)


def _is_weight(op: tile.ApplyOp) -> bool:
    """Whether the op is an online softmax's `exp(score - greatest)`, which a tensor core takes in 16 bits."""
    shifted, users = op.operands[0].owner, [use.operation for use in op.result.uses]
    if not isinstance(shifted, tile.ApplyOp) or shifted.operator.data != "sub":
        return False
    casts = [user for user in users if isinstance(user, tile.ApplyOp) and user.named.dtype.is_narrow_float]
    dots = [use.operation for cast in casts for use in cast.result.uses]
    on_core = any(isinstance(dot, tile.DotOp) and dot.core.data for dot in dots)
    return on_core and _is_greatest(shifted.operands[1])


def _is_greatest(value: SSAValue) -> bool:
    op = value.owner
    if isinstance(op, tile.ApplyOp) and op.operator.data in ("select", "max"):
        return any(map(_is_greatest, op.operands[-2:]))
    return isinstance(op, tile.ReduceOp) and op.kind.data == "max"


def _is_summed(value: SSAValue) -> bool:
    """Whether each element is computed, by float arithmetic, from one of a dot's."""
    dims, pending, seen = named_of(value).axes, [value], {value}
    while pending:
        top = pending.pop()
        op, sources = top.owner, []
        if isinstance(op, tile.DotOp):
            return len(dims) > 1
        if isinstance(op, tile.ApplyOp):
            sources = list(op.operands)
        elif isinstance(op, tile.ForOp):
            sources = [op.yielded[op.results.index(top)]]
        fresh = {
            each for each in sources if named_of(each).dtype.is_float and named_of(each).axes == dims
        } - seen
        pending += fresh
        seen |= fresh
    return False
