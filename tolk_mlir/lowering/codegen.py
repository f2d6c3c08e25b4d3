"""LLVM text to an object file or assembly, with llvmlite.

Our code arrives vectorised, hoisted and with its loops rotated, so it needs few of LLVM's passes.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tolk_mlir.outcome import BackendRejected, CauseAt, Phase, Severity
from tolk_mlir.targets.description import Target


@cache
def _machine(triple: str, cpu: str, features: frozenset[str], optimize: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    flags = [f"+{feature}" for feature in sorted(features)]
    if triple == llvm.get_process_triple() and cpu == llvm.get_host_cpu_name():
        # A virtual machine may hide features that its CPU's name implies.
        flags = [f"-{name}" for name in llvm.get_host_cpu_features() if name not in features] + flags
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, ",".join(flags), opt=2 if optimize else 0, reloc="pic", codemodel="small"
    )


@cache
def _passes() -> Any:
    """There is one for the process, as llvmlite never frees a pass manager."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


def _prepare(text: str, target: Target, optimize: bool) -> tuple[Any, Any]:
    machine = _machine(target.triple, target.cpu, target.features, optimize)
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    try:
        module = llvm.parse_assembly(header + text, llvm.create_context())
        module.verify()
    except RuntimeError as error:
        cause = BackendRejected("llvm", "verify", Severity.COMPILER_BUG, str(error).strip())
        raise CauseAt(Phase.BACKEND_COMPILE, cause) from None
    if optimize:
        _passes().run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine, module


def emit_object(text: str, target: Target, *, optimize: bool = True) -> bytes:
    """Raises `CauseAt(BACKEND_COMPILE, BackendRejected)` if LLVM finds the text malformed."""
    machine, module = _prepare(text, target, optimize)
    return bytes(machine.emit_object(module))


def emit_assembly(text: str, target: Target) -> str:
    """The same code as `emit_object` gives, as text. For a GPU this is PTX."""
    machine, module = _prepare(text, target, True)
    return str(machine.emit_assembly(module))
