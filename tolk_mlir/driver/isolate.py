"""One kernel as a program of its own, so that a schedule can be tried on it alone."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from tolk_mlir.algebra.actions import Action
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.artifact.program import ROUND
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import ScheduleAttr, Tensor, TensorType
from tolk_mlir.dialects.functions import tensor_of
from tolk_mlir.dialects.named import buffer_of


def isolate(function: kernel.FuncOp, schedule: tuple[Action, ...] | None = None) -> ModuleOp:
    """Its arguments are the kernel's buffers, and then an empty array that gives each symbol its value."""
    copy = function.clone()
    copy.schedule = ScheduleAttr.new(schedule)
    buffers = [Tensor(*buffer_of(parameter)[1:]) for parameter in function.block.args]
    block = _block(buffers, symbols_of(function))
    name = function.sym_name.data
    block.add_ops([kernel.LaunchOp.make(block.args[: len(buffers)], kernel=name), kernel.ReturnOp.make()])
    return ModuleOp([kernel.ProgramOp.make(body=block, sym_name=f"{name}_alone"), copy])


def isolate_launch(launch: kernel.LaunchOp) -> ModuleOp:
    """At any stage. It takes the launch's distinct buffers, and then an array for each symbol."""
    program = launch.parent_op()
    module = program and program.parent_op()
    assert isinstance(program, kernel.ProgramOp) and module is not None
    buffers = list(dict.fromkeys(launch.operands))
    block = _block(list(map(tensor_of, buffers)), sorted(program.symbols))
    block.add_ops([launch.clone(dict(zip(buffers, block.args, strict=False))), kernel.ReturnOp.make()])
    others = {op.kernel for op in program.block.ops if isinstance(op, kernel.LaunchOp)} - {launch.kernel}
    needed = [op for op in module.regions[0].ops if op.properties.get("sym_name") not in others]
    alone = kernel.ProgramOp.make(body=block, sym_name=program.sym_name.data)
    return ModuleOp([alone if op is program else op.clone() for op in needed], module.attributes)


def _block(buffers: Sequence[Tensor], symbols: Sequence[str]) -> Block:
    sizes = [Tensor(DType.U8, (Index.of(0), Index.var(symbol))) for symbol in symbols]
    return Block(arg_types=[TensorType.new(tensor) for tensor in (*buffers, *sizes)])


def symbols_of(function: kernel.FuncOp) -> list[str]:
    in_shapes = (
        name for each in function.block.args for size in buffer_of(each).shape for name in size.variables
    )
    return sorted(function.symbols().union(in_shapes) - {ROUND})
