"""Remove each barrier that orders nothing.

    barrier; load %a; barrier; store %b; barrier   ->   barrier; load %a; store %b; barrier

The tiler puts one on either side of every fill. One that has a barrier before it and another after it in its
block can go, unless something is written on one side of it and touched on the other.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.dialects import staging, tile


@dataclass(frozen=True)
class DropBarriersPass(ModulePass):
    """Remove the barriers that no pair of accesses needs."""

    name = "tile-drop-barriers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, tile.FuncOp):
                ops = list(function.walk())
                copied = {each.target for each in ops if isinstance(each, staging.CopyOp)}
                if not any(isinstance(each, staging.ProducerOp) for each in ops):
                    for block in [region.block for each in ops for region in each.regions]:
                        _drop(block, copied)


def _accesses(ops: Iterable[Operation], landing: set[SSAValue] | None) -> tuple[set[SSAValue], set[SSAValue]]:
    """What is read, and what is written. With `landing`, copies into those count when they are waited for."""
    read, written = set[SSAValue](), set[SSAValue]()
    for op in (inner for outer in ops for inner in outer.walk()):
        # A tensor core reads its factors itself, however long after their loads.
        sources = [op, *(value.owner for value in op.operands if isinstance(op, tile.DotOp))]
        read.update(each.buffer for each in sources if isinstance(each, tile.LoadOp))
        if isinstance(op, tile.StoreOp):
            written.add(op.buffer)
        elif isinstance(op, staging.CopyOp) and landing is None:
            written.add(op.target)
        elif isinstance(op, staging.WaitOp):
            written |= landing or set()
    return read, written


def _drop(block: Block, copied: set[SSAValue]) -> None:
    barriers, stretches = list[Operation](), [list[Operation]()]
    for op in block.ops:
        if isinstance(op, tile.BarrierOp):
            barriers.append(op)
            stretches.append([])
        else:
            stretches[-1].append(op)
    before = stretches[1] if barriers else []
    for barrier, after in zip(barriers[1:-1], stretches[2:], strict=False):
        (read, written), (reads, writes) = _accesses(before, copied), _accesses(after, None)
        if written & (reads | writes) or read & writes:
            before = after
        else:
            block.erase_op(barrier)
            before = before + after
