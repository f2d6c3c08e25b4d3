"""Turn the scratch that holds a dot's factor into a swizzled matrix, and widen the stores of accumulators.

%a = tile.alloc : scratch bf16[8192]            ->   %a = tile.matrix : scratch bf16[128, 64]
tile.store %sum to %y[...]                      ->   tile.store %sum to %y[...] hint regrouped
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tolk_mlir.algebra.boxes import CHUNK, moves_whole
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.algebra.layout import Level, layout_size
from tolk_mlir.dialects import staging, tile
from tolk_mlir.dialects.attributes import Buffer, WordAttr
from tolk_mlir.dialects.named import buffer_of
from tolk_mlir.targets.gpu import FRAGMENT_COLUMNS, TENSOR_CORES


@dataclass(frozen=True)
class ShareMatricesPass(ModulePass):
    """Swizzle the shared memory that dots read, and widen the stores of their results."""

    name = "tile-share-matrices"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if not isinstance(function, tile.FuncOp):
                continue
            for each in list(function.body.walk()):
                if isinstance(each, tile.AllocOp):
                    _swizzle(function, each)
                elif (
                    isinstance(each, tile.StoreOp)
                    and not each.hint.data
                    and fragment_columns(function, each, 32)
                ):
                    each.hint = WordAttr.new("regrouped")


def fragment_columns(function: tile.FuncOp, store: tile.StoreOp, multiple: int) -> str | None:
    """The dimension, if any, along which it stores 16-bit accumulators in aligned runs of `multiple`."""
    buffer = buffer_of(store.buffer)
    if buffer.access == "scratch" or buffer.dtype.bits != 16 or store.using:
        return None
    for dim in sorted(store.varies_along()):
        match function.layouts[dim]:
            case [*_, (Level.REGISTER, pairs, _), lanes, vector] if (lanes, vector) == FRAGMENT_COLUMNS:
                whole = moves_whole(store.offset.data, store.condition.data, dim, CHUNK // 2)
                return dim if whole and 8 * pairs % multiple == 0 else None
    return None


def holds_rounded(matrix: SSAValue) -> bool:
    """Whether nothing reads it but dots on a core that needs its factors rounded beforehand."""
    loads = [use.operation for use in matrix.uses if isinstance(use.operation, tile.LoadOp)]
    users = [use.operation for load in loads for use in load.result.uses]
    cores = [TENSOR_CORES.get(user.core.data) if isinstance(user, tile.DotOp) else None for user in users]
    return bool(cores) and all(core and core.reads_rounded for core in cores)


def _swizzle(function: tile.FuncOp, alloc: tile.AllocOp) -> None:
    buffer, layouts = buffer_of(alloc.result), function.layouts
    users = [use.operation for use in alloc.result.uses]
    accesses = [op for op in users if isinstance(op, tile.LoadOp | tile.StoreOp)]
    feeds = any(
        isinstance(use.operation, tile.DotOp) for op in users for value in op.results for use in value.uses
    )
    if not feeds or accesses != users or not buffer.size.is_constant or buffer.dtype is DType.BOOL:
        return
    pitches = {op.offset.data.stride(dim) for op in accesses for dim in op.varies_along()} - {Index.of(1)}
    widest = max(
        (layout_size(layouts[dim], Level.VECTOR) for op in accesses for dim in op.varies_along()), default=1
    )
    pitch, *others = pitches or (None,)
    if (
        pitch is None
        or others
        or not pitch.is_constant
        or int(pitch) < 1
        or widest * buffer.dtype.itemsize > CHUNK
    ):
        return
    if buffer.size != 0 and int(pitch) * buffer.dtype.itemsize % 32 == 0 and buffer.size % (8 * pitch) == 0:
        shape = (buffer.size // pitch, pitch)
        Rewriter.replace_op(
            alloc, staging.MatrixOp.make((), [Buffer("scratch", buffer.dtype, shape)], alloc.location)
        )
