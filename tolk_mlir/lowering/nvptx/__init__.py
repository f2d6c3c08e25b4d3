"""From a module at the llvm stage to PTX. The folder also holds the GPU's part of tile expansion."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from xdsl.dialects import llvm
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.artifact.program import Program
from tolk_mlir.dialects.nvvm import NvvmOp
from tolk_mlir.lowering import program
from tolk_mlir.lowering.backend import unsupported
from tolk_mlir.lowering.codegen import emit_assembly
from tolk_mlir.lowering.nvptx.tensor_maps import tensor_maps_of
from tolk_mlir.lowering.program import llvm_ir
from tolk_mlir.targets.description import Target
from tolk_mlir.targets.gpu import GpuTarget

__all__ = ["assembly", "build_program", "emit_kernel", "llvm_ir"]


def build_program(module: ModuleOp, target: Target) -> Program:
    _require_instructions(module, target)
    built = program.assemble(module, target, partial(emit_kernel, target=target))
    functions = {
        program.symbol_name(op.sym_name.data): op for op in module.ops if isinstance(op, llvm.FuncOp)
    }
    kernels = (
        replace(kernel, tensor_maps=tensor_maps_of(functions[kernel.name])) for kernel in built.kernels
    )
    return replace(built, kernels=tuple(kernels))


def emit_kernel(text: str, target: Target) -> bytes:
    return emit_assembly(text, target).encode()


def assembly(module: ModuleOp, target: Target) -> str:
    _require_instructions(module, target)
    return "\n".join(program.compile_kernels(module, target, partial(emit_assembly, target=target)).values())


def _require_instructions(module: ModuleOp, target: Target) -> None:
    assert isinstance(target, GpuTarget)
    for op in module.walk():
        if isinstance(op, NvvmOp) and op.row.capability > target.capability:
            raise unsupported(op.name, f"{target.name} has no {op.name}")
