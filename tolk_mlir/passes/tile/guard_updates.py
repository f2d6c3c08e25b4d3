"""Put barriers around a store to memory that other threads have just read, or will read again.

A tile that lacks some of the workgroup's digits is loaded by all the threads that hold a copy, and stored by
one. So in `x[i] += 1` the one may write before the others have read.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tolk_mlir.algebra.layout import layout_threads
from tolk_mlir.dialects import tile


@dataclass(frozen=True)
class GuardUpdatesPass(ModulePass):
    """Keep a thread from overwriting what others have yet to read."""

    name = "tile-guard-updates"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, tile.FuncOp):
                _guard(function)


def _guard(function: tile.FuncOp) -> None:
    layouts, threads = function.layouts, function.threads
    read: set[SSAValue] = set()
    for op in list(function.body.walk()):
        if isinstance(op, tile.BarrierOp):
            read.clear()
        elif isinstance(op, tile.LoadOp) and layout_threads(layouts[dim] for dim in op.named.axes) < threads:
            read.add(op.buffer)
        elif isinstance(op, tile.StoreOp) and op.buffer in read:
            Rewriter.insert_op(tile.BarrierOp.make((), (), op.location), InsertPoint.before(op))
            if op.parent_op() is not function and not isinstance(op.next_op, tile.BarrierOp):
                Rewriter.insert_op(tile.BarrierOp.make((), (), op.location), InsertPoint.after(op))
            read.clear()
