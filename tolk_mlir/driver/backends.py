"""The back end of each family of targets: what turns a module at the `llvm` stage into code."""

from __future__ import annotations

from importlib import import_module
from typing import Protocol, cast

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.artifact.program import Program
from tolk_mlir.outcome import CauseAt, Phase, Unsupported
from tolk_mlir.targets import Target

BACKENDS = {
    "cpu": "tolk_mlir.lowering.cpu",
    "nvptx": "tolk_mlir.lowering.nvptx",
}


class Backend(Protocol):
    def build_program(self, module: ModuleOp, target: Target) -> Program: ...

    def emit_kernel(self, text: str, target: Target) -> bytes: ...

    def llvm_ir(self, module: ModuleOp, target: Target) -> str: ...

    def assembly(self, module: ModuleOp, target: Target) -> str: ...


def backend_of(target: Target) -> Backend:
    if target.family not in BACKENDS:
        raise CauseAt(
            Phase.BACKEND_CODEGEN, Unsupported("target", f"no back end serves {target.family} targets")
        )
    return cast(Backend, import_module(BACKENDS[target.family]))
