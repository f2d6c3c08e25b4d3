"""Calling a module's entry function, at whichever stage it stands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.artifact.arguments import bind_symbols, check_dtypes, refuse
from tolk_mlir.artifact.program import Buffer, Storage
from tolk_mlir.dialects import kernel, tolk
from tolk_mlir.dialects.functions import EntryOp, tensor_of
from tolk_mlir.dialects.named import KernelBase
from tolk_mlir.interpreter import graph
from tolk_mlir.interpreter.program import run_program
from tolk_mlir.interpreter.scalars import Array


def entry_of(module: ModuleOp) -> EntryOp:
    entries = [op for op in module.ops if isinstance(op, EntryOp)]
    if len(entries) != 1:
        raise refuse("entry", f"expected one tolk.func or kernel.program, not {len(entries)}")
    return entries[0]


def bind(entry: EntryOp, arrays: Sequence[Any]) -> tuple[list[Array], graph.Symbols]:
    """A private, native copy of each argument, and the value of each symbol."""
    inputs = [
        Buffer(name, *tensor_of(argument), Storage.INPUT)
        for name, argument in zip(entry.argument_names, entry.block.args, strict=True)
    ]
    arrays = [np.asarray(array) for array in arrays]
    check_dtypes(entry.sym_name.data, inputs, arrays)
    symbols = bind_symbols(inputs, [array.shape for array in arrays], entry.requirements.data)
    return [
        np.array(x, buffer.dtype.numpy, order="C") for x, buffer in zip(arrays, inputs, strict=True)
    ], symbols


def run(module: ModuleOp, *arrays: Any) -> tuple[Array, ...]:
    """Interpret a verified module at the graph, kernel or tile stage, and return its results as fresh arrays.

    Arguments that it updates are written in place. Raises `IndexError` for a gather or scatter index out of
    range, `CauseAt` for arguments that do not fit, and `Fault` for IR whose meaning is undefined.
    """
    entry = entry_of(module)
    arguments, symbols = bind(entry, arrays)
    with np.errstate(all="ignore"):
        if isinstance(entry, tolk.FuncOp):
            results, updates = graph.walk(entry, arguments, lambda op, xs: graph.evaluate(op, xs, symbols))
        else:
            assert isinstance(entry, kernel.ProgramOp)
            functions = {op.sym_name.data: op for op in module.ops if isinstance(op, KernelBase)}
            results, updates = run_program(entry, functions, arguments, symbols)
    for position, value in updates.items():
        if not isinstance(array := arrays[position], np.ndarray) or not array.flags.writeable:
            raise refuse("writeable", f"{entry.argument_names[position]} is written to, but is read-only")
        array[...] = value
    return tuple(np.array(result, order="C") for result in results)
