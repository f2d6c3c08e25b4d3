"""Elementwise ops around a dot, where registers are short and few warps are left to hide latency.

Two operators have cheaper forms there:

- A weight of an online softmax takes two instructions in place of ten. Its error, under 2**-16, is lost in
the
  rounding to 16 bits that follows.
- A quotient by a sum is within 2 ulp, as it may be. The exact one branches, which serialises the elements.

And an op that only feeds a boxed store is put off until the store asks for each register, so that the first
accumulators are on their way out before the last have been touched.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.dialects import tile
from tolk_mlir.dialects.named import named_of
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.expansion import Expansion
from tolk_mlir.lowering.nvptx.instructions import emit
from tolk_mlir.lowering.tiles import Register, Tile

_MOST_DEFERRED = 128
"""Each takes a few frames of the stack."""


@dataclass(frozen=True)
class _Deferred(Tile):
    compute: Callable[[Register], Value]

    def __getitem__(self, register: Register) -> Value:
        key = tuple(register[dim] for dim in self.dims)
        if key not in self.registers:
            self.registers[key] = self.compute(register)
        return self.registers[key]


class Epilogues:
    def __init__(self, function: tile.FuncOp) -> None:
        self._deferred: set[Operation] = set()
        for op in reversed(list(function.body.walk())):
            if isinstance(op, tile.StoreOp) and op.hint.data == "boxed":
                self._deferred.add(op)
            elif self._deferred and isinstance(op, tile.ApplyOp):
                users = [use.operation for use in op.results[0].uses]
                if all(user in self._deferred and user.parent is op.parent for user in users):
                    self._deferred.add(op)
        if len(self._deferred) > _MOST_DEFERRED:
            self._deferred.clear()

    def takes(self, expansion: Expansion, op: tile.ApplyOp) -> bool:
        return op in self._deferred or _shortcut(expansion, op) is not None

    def expand(self, expansion: Expansion, op: tile.ApplyOp) -> Tile:
        b, (dtype, dims), shortcut = expansion.b, op.named, _shortcut(expansion, op)
        tiles, lanes = [expansion.tiles[operand] for operand in op.operands], expansion.dimensions.lanes(dims)

        def value_at(register: Register) -> Value:
            operands = [each[register] for each in tiles]
            if shortcut is None:
                return expansion.apply(op.operator.data, named_of(op.operands[-1]).dtype, dtype, *operands)
            if shortcut == "ex2":
                operands = [operands[0] * math.log2(math.e)]
            return b.pack(
                [emit(b, shortcut, "", *(b.extract(x, i) for x in operands))[0] for i in range(lanes)]
            )

        if op in self._deferred:
            return _Deferred(tuple(dims), {}, value_at)
        return expansion.dimensions.tile(dims, value_at)


def _shortcut(expansion: Expansion, op: tile.ApplyOp) -> str | None:
    if op.named.dtype is not DType.F32 or not expansion.hardware_math:
        return None
    if op.operator.data == "exp":
        return "ex2" if _is_weight(op) else None
    return "divide" if op.operator.data == "div" and _is_summed(op.operands[1]) else None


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
