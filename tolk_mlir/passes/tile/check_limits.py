"""Refuse a tile function that the target cannot launch, saying what it asks for and what the limit is.

A launch has one dimension, so the only extents that can be too large are the first ones. The pass changes
nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tolk_mlir.algebra.index import product
from tolk_mlir.algebra.layout import WARP_LANES, Level, layout_size
from tolk_mlir.dialects import staging, tile
from tolk_mlir.dialects.attributes import NamedType
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.named import buffer_of
from tolk_mlir.outcome import CauseAt, Phase, Resource, ResourceExceeded, Unsupported
from tolk_mlir.targets import get_target
from tolk_mlir.targets.gpu import GpuTarget, outbox_bytes


@dataclass(frozen=True)
class CheckLimitsPass(ModulePass):
    """Refuse what a GPU cannot launch."""

    name = "tile-check-limits"

    target: str = "sm_80"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = get_target(self.target)
        for function in op.ops:
            if isinstance(function, tile.FuncOp) and isinstance(target, GpuTarget):
                _check(function, target)


def require_within(function: tile.FuncOp, target: GpuTarget, resource: Resource, requested: int) -> None:
    limit = target.limits[resource]
    if requested > limit:
        what = resource.value.replace("_", " ")
        detail = f"@{function.sym_name.data} needs {requested} of {what}, and {target.name} allows {limit}"
        cause = ResourceExceeded(resource, requested, limit, detail)
        raise CauseAt(Phase.HARDWARE_LIMITS, cause, location_of(function))


def _check(function: tile.FuncOp, target: GpuTarget) -> None:
    ops, layouts = list(function.body.walk()), function.layouts
    threads = function.threads + staging.PRODUCER_THREADS * any(
        isinstance(op, staging.ProducerOp) for op in ops
    )
    require_within(function, target, Resource.WORKGROUP_THREADS, threads)

    # Symbolic sizes count for nothing here, and the launch checks them.
    memory = 0
    for op in ops:
        if (
            isinstance(op, tile.AllocOp | staging.MatrixBase)
            and (buffer := buffer_of(op.result)).size.is_constant
        ):
            memory += (
                int(buffer.size)
                * buffer.dtype.itemsize
                * (op.slots if isinstance(op, staging.MatrixBase) else 1)
            )
    if any(isinstance(op, tile.StoreOp) and op.hint.data == "boxed" for op in ops):
        memory += outbox_bytes(function.threads // WARP_LANES)
    require_within(function, target, Resource.WORKGROUP_MEMORY, memory)

    types = {value.type.data for op in ops for value in op.results if isinstance(value.type, NamedType)}
    for dtype, dims in types:
        digits = tuple(digit for dim in dims for digit in layouts[dim])
        held = layout_size(digits, Level.REGISTER) * layout_size(digits, Level.VECTOR)
        require_within(function, target, Resource.THREAD_SCRATCH, held * dtype.itemsize)

    tasks = product(extent for _, extent in function.grid.data)
    if tasks.is_constant and int(tasks) > target.most_tasks:
        detail = f"@{function.sym_name.data} has {tasks} tasks, and {target.name} allows {target.most_tasks}"
        raise CauseAt(Phase.HARDWARE_LIMITS, Unsupported("grid", detail), location_of(function))
