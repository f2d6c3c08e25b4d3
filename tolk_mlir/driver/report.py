"""What DEBUG shows of a compilation and of a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import settings
from tolk_mlir.artifact.program import Program
from tolk_mlir.dialects import kernel
from tolk_mlir.driver.stages import stage_of, stage_text
from tolk_mlir.runtime.binding import Binder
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


class Timing(NamedTuple):
    kernel: str
    seconds: float
    operations: int
    traffic: int

    def cells(self) -> tuple[str, ...]:
        nanoseconds = max(self.seconds * 1e9, 1)
        rates = f"{self.operations / nanoseconds:.2f} GFLOP/s", f"{self.traffic / nanoseconds:.2f} GB/s"
        return self.kernel, f"{self.seconds * 1e6:.1f} us", *rates


def timings(program: Program, arrays: Sequence[Any], seconds: Sequence[float]) -> list[Timing]:
    """A row for each launch, given the time that each took on these arguments."""
    operations, traffic = [0] * len(seconds), [0] * len(seconds)
    for step in Binder(program).bind(arrays).steps:
        operations[step.launch] += step.operations
        traffic[step.launch] += step.traffic
    names = [program.kernels[launch.kernel].name for launch in program.launches]
    return list(map(Timing, names, seconds, operations, traffic))
