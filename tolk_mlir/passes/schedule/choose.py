"""Give each kernel that has no schedule the one that the target's heuristics choose.

A schedule that is already there is checked, and kept.
"""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tolk_mlir.algebra.actions import Action
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import ScheduleAttr
from tolk_mlir.passes.schedule.actions import apply_actions
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.targets import get_target

HEURISTICS = {"cpu": "tolk_mlir.passes.schedule.cpu:choose", "nvptx": "tolk_mlir.passes.schedule.gpu:choose"}
"""By target family: a function from an outline, the target and this pass to a tuple of actions."""


@dataclass(frozen=True)
class SchedulePass(ModulePass):
    """Choose a schedule for each kernel that has none."""

    name = "kernel-schedule"

    target: str = "host"
    optimize: bool = True
    """Off, a kernel gets only what it needs to run."""
    vectorize: bool = True
    """Off, a CPU kernel that is no product is only shared out among threads, which is quick to compile."""
    stage: bool = True
    """Whether operands that must be decoded, or that a tensor core reads, may be staged."""
    matrix_vector: bool = True
    """Whether a product with a vector gets a layout of its own."""
    tensor_cores: int = 1
    """0 uses none; 2 tiles as for them, and multiplies with plain arithmetic."""
    core_number: int = -1
    """The only row of the target's table to try, or -1 for each in turn."""
    pad_for_cores: bool = True
    """Whether a product that a core's dimensions do not divide is padded."""
    least_workgroups: int = 0
    """A product's blocks are not widened if that leaves fewer."""
    allow_tf32: bool = False
    """Whether f32 products may use TF32 cores."""

    def choose(self, outline: Outline) -> tuple[Action, ...]:
        target = get_target(self.target)
        actions: tuple[Action, ...] = pkgutil.resolve_name(HEURISTICS[target.family])(outline, target, self)
        return actions

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, kernel.FuncOp):
                outline = Outline(function)
                if function.schedule.data is None:
                    function.schedule = ScheduleAttr.new(self.choose(outline))
                apply_actions(outline, function.schedule.data or ())
