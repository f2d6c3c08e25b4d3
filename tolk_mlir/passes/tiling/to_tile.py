"""Replace each kernel by the tile function that its schedule describes. A kernel without one gets the plain
one.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tolk_mlir.dialects import kernel
from tolk_mlir.passes.schedule.actions import apply_actions
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.passes.tile.requests import set_requests
from tolk_mlir.passes.tiling.tiler import Tiler


@dataclass(frozen=True)
class KernelToTilePass(ModulePass):
    """Tile each kernel as its schedule says."""

    name = "kernel-to-tile"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = op.body.block
        for function in [each for each in block.ops if isinstance(each, kernel.FuncOp)]:
            outline = Outline(function)
            schedule = apply_actions(outline, function.schedule.data or ())
            tiled = Tiler(outline, schedule).function()
            set_requests(tiled, schedule.requests)
            block.insert_op_before(tiled, function)
            block.erase_op(function)
