"""The meaning of a `kernel.program`.

Planned temporaries are views of one arena, so a plan that lets two of them overlap too early gives wrong
values. All memory starts poisoned.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from xdsl.ir import SSAValue

from tolk_mlir.artifact.program import ALIGNMENT, ROUND
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.functions import tensor_of
from tolk_mlir.dialects.named import KernelBase, buffer_of
from tolk_mlir.interpreter import named
from tolk_mlir.interpreter.faults import Fault
from tolk_mlir.interpreter.graph import Symbols, shape_of
from tolk_mlir.interpreter.memory import NOBODY, Memory, poison, undefined
from tolk_mlir.interpreter.scalars import Array


def run_program(
    program: kernel.ProgramOp,
    functions: Mapping[str, KernelBase],
    arguments: Sequence[Array],
    symbols: Symbols,
) -> tuple[list[Array], dict[int, Array]]:
    """The results, and each updated argument by position. `arguments` are left as they are."""
    buffers = _allocate(program, symbols)
    buffers.update(
        (value, array.flatten()) for value, array in zip(program.block.args, arguments, strict=True)
    )
    unwritten = {value: np.ones(buffers[value].size, bool) for value in program.returned}
    written: set[SSAValue] = set()
    for op in program.block.ops:
        if not isinstance(op, kernel.LaunchOp):
            continue
        if (function := functions.get(op.kernel.data)) is None:
            raise Fault(op, "launches a function that is past the tile stage")
        writes = [buffer_of(parameter).access != "in" for parameter in function.block.args]
        arrays = [buffers[value] for value in op.operands]
        for index, array in enumerate(arrays):
            if writes[index] and sum(np.may_share_memory(array, other) for other in arrays) > 1:
                raise Fault(op, f"writes buffer {index} of @{op.kernel.data}, which overlaps another")
        written.update(value for value, write in zip(op.operands, writes, strict=True) if write)
        for round_ in range(1 if op.repeat.data is None else op.repeat.data.evaluate(symbols)):
            memories = list(map(Memory, arrays, writes))
            if named.launch(function, memories, {**symbols, ROUND: round_}):
                raise IndexError(f"an index is out of bounds in {op.kernel.data}")
            for value, memory in zip(op.operands, memories, strict=True):
                if value in unwritten and memory.writers.size:
                    unwritten[value] &= memory.writers == NOBODY
    for index, missed in enumerate(unwritten.values()):
        if missed.any():
            raise Fault(program, f"never writes element {missed.argmax()} of result {index}")

    def final(value: SSAValue) -> Array:
        return buffers[value].reshape(shape_of(value, symbols))

    updates = {argument.index: final(argument) for argument in program.block.args if argument in written}
    return list(map(final, program.returned)), updates


def _allocate(program: kernel.ProgramOp, symbols: Symbols) -> dict[SSAValue, Array]:
    buffers: dict[SSAValue, Array] = {}
    planned: dict[SSAValue, slice] = {}
    for op in program.block.ops:
        if isinstance(op, kernel.DenseOp):
            buffers[op.result] = op.array.reshape(-1)
        elif isinstance(op, kernel.AllocOp):
            dtype, count = tensor_of(op.result).dtype, math.prod(shape_of(op.result, symbols))
            if op.offset.data is None:
                buffers[op.result] = undefined(count, dtype)
                continue
            start = op.offset.data.evaluate(symbols)
            if start < 0 or start % ALIGNMENT:
                raise Fault(op, f"is at byte {start}, which is not a multiple of {ALIGNMENT} in the arena")
            planned[op.result] = slice(start, start + count * dtype.itemsize)
    arena = poison(max((span.stop for span in planned.values()), default=0))
    return buffers | {
        value: arena[span].view(tensor_of(value).dtype.numpy) for value, span in planned.items()
    }
