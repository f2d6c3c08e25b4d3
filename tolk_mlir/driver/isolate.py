"""One kernel as a program of its own, so that a schedule can be tried on it alone."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from tolk_mlir.algebra.actions import Action
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.artifact.program import ROUND
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import ScheduleAttr, Tensor, TensorType
from tolk_mlir.dialects.named import buffer_of


def isolate(function: kernel.FuncOp, schedule: tuple[Action, ...] | None = None) -> ModuleOp:
    """Its arguments are the kernel's buffers, and then an empty array that gives each symbol its value."""
    copy = function.clone()
    copy.schedule = ScheduleAttr.new(schedule)
    buffers = [Tensor(*buffer_of(parameter)[1:]) for parameter in function.block.args]
    sizes = [Tensor(DType.U8, (Index.of(0), Index.var(symbol))) for symbol in symbols_of(function)]
    block = Block(arg_types=[TensorType.new(tensor) for tensor in (*buffers, *sizes)])
    name = function.sym_name.data
    block.add_ops([kernel.LaunchOp.make(block.args[: len(buffers)], kernel=name), kernel.ReturnOp.make()])
    return ModuleOp([kernel.ProgramOp.make(body=block, sym_name=f"{name}_alone"), copy])


def symbols_of(function: kernel.FuncOp) -> list[str]:
    in_shapes = (
        name for each in function.block.args for size in buffer_of(each).shape for name in size.variables
    )
    return sorted(function.symbols().union(in_shapes) - {ROUND})
