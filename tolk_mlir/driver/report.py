"""What DEBUG shows of a compilation."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import settings
from tolk_mlir.dialects import kernel
from tolk_mlir.driver.stages import stage_of, stage_text
from tolk_mlir.support import debug
from tolk_mlir.targets import Target

_TEXTS = {
    "kernel": [(debug.KERNEL_IR, "kernel")],
    "tile": [(debug.TILE_IR, "tile")],
    "llvm": [(debug.LLVM_IR, "llvm-ir"), (debug.ASSEMBLY, "asm")],
}


def show_stage(module: ModuleOp, target: Target) -> None:
    """Shows a module that is at the end of its stage, as far as DEBUG asks."""
    level = settings.DEBUG.value
    if level < debug.SCHEDULES:
        return
    for op in module.ops:
        if isinstance(op, kernel.FuncOp) and op.schedule.data is not None:
            debug.show(f"{op.sym_name.data} axes {op.axes.write()} schedule {op.schedule.write()}")
    for least, stage in _TEXTS.get(stage_of(module), ()):
        if level >= least:
            debug.show(stage, stage_text(module, stage, target))
