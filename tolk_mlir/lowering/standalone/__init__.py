"""A CPU program as one object file that needs nothing but the C library, and the header that declares it.

The object holds the kernels, the constants, the thread pool of `lowering.support`, and the launch plan as
code. It exports only what the header declares, so several can be linked into one program.
"""

from __future__ import annotations

import hashlib
import re
from functools import partial

from xdsl.dialects import llvm
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation

from tolk_mlir import settings
from tolk_mlir.artifact.program import ALIGNMENT, Program, Storage
from tolk_mlir.dialects import kernel
from tolk_mlir.lowering.backend import unsupported
from tolk_mlir.lowering.codegen import emit_object
from tolk_mlir.lowering.cpu_legality import check_legal
from tolk_mlir.lowering.foreign import OUR_OWN
from tolk_mlir.lowering.printer import print_llvm
from tolk_mlir.lowering.program import assemble
from tolk_mlir.lowering.standalone.entry import CONSTANTS, define_entry, kernel_symbol
from tolk_mlir.lowering.standalone.header import Interface, write_header
from tolk_mlir.lowering.support.threads import define_threads
from tolk_mlir.lowering.support.unit import Unit
from tolk_mlir.targets.description import Target

MOST_CONSTANT_BYTES = (2 << 30) - (64 << 20)
"""Code reaches its data by 32-bit displacements."""

_MARK = hashlib.sha256(CONSTANTS.encode()).hexdigest()


def build_object(module: ModuleOp, target: Target, name: str) -> tuple[bytearray, str]:
    """The object file and its header, whose names begin with `name`. It uses up the llvm `module`."""
    if target.family != "cpu":
        raise unsupported("export", f"a program for {target.name} can be saved, but has no C interface")
    check_legal(module, target)
    with settings.context(PARALLEL=0):
        # The kernels are compiled below, with the rest. Foreign ones are first tried where LLVM may abort.
        trial = (lambda text: b"") if module in OUR_OWN else partial(emit_object, target=target)
        program = assemble(module, target, trial)
    interface = Interface.of(program, name)
    offsets, size = _place_constants(program)
    unit = Unit(target)
    define_threads(unit)
    exported = define_entry(unit, program, interface, offsets)
    symbols = {
        **unit.symbols,
        **{f.sym_name.data: f for f in unit.functions},
        **_private_symbols(module, program),
    }

    # LLVM would take minutes to read weights as text. So it leaves room for them, which begins with a mark.
    parts = f'[{len(_MARK)} x i8] c"{_MARK}", [{size} x i8] zeroinitializer'
    room = f"internal constant <{{[{len(_MARK)} x i8], [{size} x i8]}}> <{{{parts}}}>, align {ALIGNMENT}"
    text = re.sub(rf'(?m)^(@"{CONSTANTS}" = ).*', rf"\1{room}", print_llvm(exported, symbols))
    code = bytearray(emit_object(text, target))
    if (start := code.find(_MARK.encode())) >= 0:
        for number, offset in offsets.items():
            content = program.constants[program.buffers[number].name].tobytes()
            code[start + offset : start + offset + len(content)] = content
    return code, write_header(program, interface, target)


def _place_constants(program: Program) -> tuple[dict[int, int], int]:
    """Where each constant buffer starts, and the bytes of them all."""
    offsets, size = {}, 0
    for number, buffer in enumerate(program.buffers):
        if buffer.storage is Storage.CONSTANT:
            offsets[number] = size
            size += -(-program.constants[buffer.name].nbytes // ALIGNMENT) * ALIGNMENT
    if size > MOST_CONSTANT_BYTES:
        raise unsupported(
            "export", f"{size} bytes of constants do not fit an object file: make them arguments"
        )
    return offsets, size


def _private_symbols(module: ModuleOp, program: Program) -> dict[str, Operation]:
    symbols: dict[str, Operation] = {
        op.sym_name.data: op for op in module.ops if isinstance(op, llvm.FuncOp | llvm.GlobalOp)
    }
    plan = next(op for op in module.ops if isinstance(op, kernel.ProgramOp))
    launched = (op.kernel.data for op in plan.block.ops if isinstance(op, kernel.LaunchOp))
    kernels = {name: launch.kernel for name, launch in zip(launched, program.launches, strict=True)}
    functions = {kernel_symbol(program, number): symbols.pop(name) for name, number in kernels.items()}
    for name, function in functions.items():
        assert isinstance(function, llvm.FuncOp)
        function.sym_name, function.linkage = StringAttr(name), llvm.LinkageAttr("internal")
    return symbols | functions
