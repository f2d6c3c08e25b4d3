"""From a module at the llvm stage to CPU code."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.artifact.program import Program
from tolk_mlir.lowering.codegen import emit_assembly, emit_object
from tolk_mlir.lowering.cpu_legality import check_legal
from tolk_mlir.lowering.program import assemble, compile_kernels, llvm_ir
from tolk_mlir.lowering.support import support_object
from tolk_mlir.targets.description import Target

__all__ = ["assembly", "build_program", "emit_kernel", "llvm_ir"]


emit_kernel = emit_object


def build_program(module: ModuleOp, target: Target) -> Program:
    check_legal(module, target)
    # First, while LLVM may still be at work on the kernels.
    support = support_object(target.triple)
    program = assemble(module, target, partial(emit_kernel, target=target))
    return replace(program, support=support, features=tuple(sorted(target.features)))


def assembly(module: ModuleOp, target: Target) -> str:
    check_legal(module, target)
    return "\n".join(compile_kernels(module, target, partial(emit_assembly, target=target)).values())
