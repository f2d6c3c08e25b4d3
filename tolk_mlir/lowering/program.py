"""From a module at the llvm stage to an `artifact.Program`, for any family of targets."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from xdsl.dialects import llvm
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr
from xdsl.ir import Attribute, Operation, SSAValue

from tolk_mlir import settings
from tolk_mlir.algebra.index import ONE, ZERO, Index, ceil_div, maximum
from tolk_mlir.artifact.program import ALIGNMENT, ROUND, Buffer, Kernel, Launch, Program, Storage
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import BufferType, IndexAttr, NamesAttr
from tolk_mlir.dialects.functions import tensor_of
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.lowering import early
from tolk_mlir.lowering.foreign import OUR_OWN, compile_apart
from tolk_mlir.lowering.printer import print_llvm
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase
from tolk_mlir.support.workers import map_in_processes
from tolk_mlir.targets.description import Target

A = TypeVar("A", bound=Attribute)
R = TypeVar("R")

TEXT_PER_PROCESS = 300_000
"""LLVM compiles about this many characters in the time that a worker process takes to start."""

TARGET = "kernel.target"
"""The module's attribute that names the target that it was lowered for."""


def _invalid(detail: str, op: Operation | None = None) -> CauseAt:
    return CauseAt(Phase.BACKEND_CODEGEN, InvalidInput("llvm", detail), location_of(op) if op else None)


def _attribute(function: llvm.FuncOp, name: str, kind: type[A]) -> A:
    attribute = function.attributes.get(f"kernel.{name}")
    if not isinstance(attribute, kind):
        raise _invalid(
            f"@{function.sym_name.data} needs a kernel.{name} attribute of kind {kind.name}", function
        )
    return attribute


def _symbols(module: ModuleOp, target: Target) -> dict[str, Operation]:
    lowered_for = module.attributes.get(TARGET)
    if lowered_for != StringAttr(target.name):
        raise _invalid(f"the module was lowered for {lowered_for or 'no target'}, not for {target.name}")
    return {op.sym_name.data: op for op in module.ops if isinstance(op, llvm.FuncOp | llvm.GlobalOp)}


def symbol_name(name: str) -> str:
    """A kernel's name as a linker, PTX and C all accept it."""
    plain = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return plain if plain[:1].isalpha() else f"kernel{plain}"


def kernel_text(function: llvm.FuncOp, symbols: Mapping[str, Operation]) -> str:
    """The LLVM module that is compiled for one kernel."""
    return print_llvm([function], symbols, symbol_name(function.sym_name.data))


def llvm_ir(module: ModuleOp, target: Target) -> str:
    """All kernels as one LLVM module."""
    symbols = _symbols(module, target)
    functions = [op for op in symbols.values() if isinstance(op, llvm.FuncOp)]
    return f'target triple = "{target.triple}"\n{print_llvm(functions, symbols)}'


def compile_kernels(
    module: ModuleOp,
    target: Target,
    compile_text: Callable[[str], R],
    take: Callable[[Operation], early.Offered[R] | None] = lambda _: None,
) -> dict[str, R]:
    """What `compile_text`, which must pickle, makes of each kernel's LLVM text. `take` may have begun it."""
    symbols = _symbols(module, target)
    kernels = {
        name: op
        for name, op in symbols.items()
        if isinstance(op, llvm.FuncOp) and "kernel.tasks" in op.attributes
    }
    if module not in OUR_OWN:
        return compile_apart(
            module, {name: kernel_text(op, symbols) for name, op in kernels.items()}, compile_text
        )
    # From the last, so that the thread which has begun on them stays busy with the first.
    work = {name: take(op) or kernel_text(op, symbols) for name, op in reversed(kernels.items())}
    texts = [each for each in work.values() if isinstance(each, str)]
    processes = min(settings.PARALLEL.value, sum(map(len, texts)) // TEXT_PER_PROCESS)
    codes = dict(zip(texts, map_in_processes(compile_text, texts, processes), strict=True))
    return {name: codes[each] if isinstance(each := work[name], str) else each() for name in kernels}


def assemble(module: ModuleOp, target: Target, compile_text: Callable[[str], bytes]) -> Program:
    """The program, with each kernel's code made from its LLVM text by `compile_text`, which must pickle."""
    plans = [op for op in module.ops if isinstance(op, kernel.ProgramOp)]
    if len(plans) != 1:
        raise _invalid(f"a module needs exactly one kernel.program, not {len(plans)}")
    (plan,) = plans
    symbols, codes = _symbols(module, target), compile_kernels(module, target, compile_text, early.take)
    buffers, constants, arena = _buffers(plan)
    numbers = {value: number for number, value in enumerate(buffers)}
    kernels: dict[str, tuple[int, Kernel]] = {}
    launches = []
    for op in plan.block.ops:
        if not isinstance(op, kernel.LaunchOp):
            continue
        name, function = op.kernel.data, symbols.get(op.kernel.data)
        if name not in codes or not isinstance(function, llvm.FuncOp):
            raise _invalid(f"@{name} has not been lowered to a kernel of the llvm dialect", op)
        for operand in _written(op, function):
            if buffers[operand].storage is Storage.INPUT:
                buffers[operand] = replace(buffers[operand], storage=Storage.UPDATED)
        if name not in kernels:
            kernels[name] = len(kernels), _kernel(function, plan, codes[name])
        repeat = ONE if op.repeat.data is None else op.repeat.data
        launches.append(Launch(kernels[name][0], tuple(numbers[operand] for operand in op.operands), repeat))
    return Program(
        plan.sym_name.data,
        target.name,
        tuple(buffers.values()),
        tuple(numbers[value] for value in plan.returned),
        tuple(compiled for _, compiled in kernels.values()),
        tuple(launches),
        arena,
        plan.requirements.data,
        constants,
    )


def _written(launch: kernel.LaunchOp, function: llvm.FuncOp) -> list[SSAValue]:
    types = _attribute(function, "buffers", ArrayAttr).data
    if len(types) != len(launch.operands) or not all(isinstance(type_, BufferType) for type_ in types):
        raise _invalid(f"@{launch.kernel.data} does not take {len(launch.operands)} buffers", launch)
    return [
        operand for operand, type_ in zip(launch.operands, types, strict=True) if type_.data.access != "in"
    ]


def _kernel(function: llvm.FuncOp, plan: kernel.ProgramOp, code: bytes) -> Kernel:
    names = ("tasks", "threads", "scratch", "operations", "traffic")
    figures = [_attribute(function, name, IndexAttr).data for name in names]
    tasks, threads, scratch, operations, traffic = figures
    sizes = _attribute(function, "sizes", NamesAttr).data
    known = plan.symbols | {ROUND}
    if not (known.issuperset(sizes) and all(f is not None and f.variables <= known for f in figures)):
        raise _invalid(f"@{function.sym_name.data} uses a size that is no symbol of the program", function)
    return Kernel(
        symbol_name(function.sym_name.data), code, sizes, tasks, threads.offset, scratch, operations, traffic
    )


def _buffers(plan: kernel.ProgramOp) -> tuple[dict[SSAValue, Buffer], Mapping[str, Any], Index]:
    """The buffers, the contents of the constant ones, and the size of the arena."""
    buffers: dict[SSAValue, Buffer] = {
        argument: Buffer(name, *tensor_of(argument), Storage.INPUT)
        for name, argument in zip(plan.argument_names, plan.block.args, strict=True)
    }
    constants: dict[str, Any] = {}
    returned = set(plan.returned)
    allocs = [op for op in plan.block.ops if isinstance(op, kernel.AllocOp) and op.result not in returned]
    arena = _largest([op.offset.data + _bytes(op.result) for op in allocs if op.offset.data is not None])
    for op in plan.block.ops:
        if isinstance(op, kernel.DenseOp):
            name = f"constant.{len(constants)}"
            constants[name] = op.array
            buffers[op.result] = Buffer(name, *tensor_of(op.result), Storage.CONSTANT)
        elif isinstance(op, kernel.AllocOp) and op.result in returned:
            buffers[op.result] = Buffer(f"result.{len(buffers)}", *tensor_of(op.result), Storage.OUTPUT)
        elif isinstance(op, kernel.AllocOp):
            offset = op.offset.data
            if offset is None:
                offset, arena = arena, arena + _bytes(op.result)
            if offset.divisor % ALIGNMENT:
                raise _invalid(f"the offset {offset} of a temporary is not a multiple of {ALIGNMENT}", op)
            buffers[op.result] = Buffer(
                f"temporary.{len(buffers)}", *tensor_of(op.result), Storage.TEMPORARY, offset
            )
    return buffers, constants, arena


def _bytes(value: SSAValue) -> Index:
    tensor = tensor_of(value)
    return ceil_div(tensor.size * tensor.dtype.itemsize, ALIGNMENT) * ALIGNMENT


def _largest(sizes: list[Index]) -> Index:
    """The maximum of multiples of the alignment, as a plain multiple of it, and as a tree of little depth."""
    units = list(dict.fromkeys(size // ALIGNMENT for size in sizes)) or [ZERO]
    while len(units) > 1:
        units = [maximum(*pair) for pair in zip(units[::2], [*units[1::2], ZERO], strict=False)]
    return units[0] * ALIGNMENT
