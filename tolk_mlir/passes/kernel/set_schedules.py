"""Write given schedules into kernels by name, as when a search's results are applied again."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.parser import Parser
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import ParseError

from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import ScheduleAttr
from tolk_mlir.outcome import CauseAt, IllegalSchedule, Phase


@dataclass(frozen=True)
class SetSchedulesPass(ModulePass):
    """Give the named kernels these schedules."""

    name = "kernel-set-schedules"

    schedules: tuple[str, ...] = ()
    """Each is a kernel's name, a space and a schedule: `f_y [tile(i, vector 8)]`."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        functions = {each.sym_name.data: each for each in op.ops if isinstance(each, kernel.FuncOp)}
        for entry in self.schedules:
            name, bracket, actions = entry.rpartition("[")
            if name.strip() not in functions:
                raise CauseAt(Phase.TRANSFORM, IllegalSchedule("kernel", f"{entry!r} names no kernel"))
            try:
                functions[name.strip()].schedule = ScheduleAttr.new(
                    ScheduleAttr.read(Parser(ctx, bracket + actions))
                )
            except ParseError as error:
                raise CauseAt(
                    Phase.TRANSFORM, IllegalSchedule("arguments", f"in {entry!r}, {error.msg}")
                ) from None
