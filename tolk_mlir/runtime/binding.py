"""The part of a call that is the same on every device: check the arguments, and turn the plan into numbers.

    binder = Binder(program)
    plan = binder.bind(arrays)      # anything with a NumPy `dtype` and a `shape`

Refusals are `CauseAt(PREFLIGHT, InvalidInput)`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import numpy.typing as npt

from tolk_mlir.artifact.arguments import bind_symbols, check_dtypes
from tolk_mlir.artifact.arguments import refuse as refuse
from tolk_mlir.artifact.program import ROUND, Buffer, Program, Storage
from tolk_mlir.outcome import DeviceMemoryExhausted
from tolk_mlir.support.limits import MOST_ELEMENTS, MOST_ROUNDS

CACHED_PLANS = 256


@dataclass(frozen=True)
class Step:
    """One round of one launch."""

    launch: int
    kernel: int
    buffers: tuple[int, ...]
    sizes: tuple[int, ...]
    tasks: int
    scratch: int
    operations: int
    traffic: int


@dataclass(frozen=True, eq=False)
class Plan:
    """A program at one set of sizes. It hashes by identity, so a device can cache what it derives from
    one."""

    symbols: dict[str, int]
    shapes: tuple[tuple[int, ...], ...]
    """This and the next two have an entry for each of the program's buffers."""
    nbytes: tuple[int, ...]
    offsets: tuple[int, ...]
    """Where a temporary starts in the arena; 0 for any other buffer."""
    arena: int
    steps: tuple[Step, ...]
    """In order, with repeats written out and without those that have no task."""


class Binder:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.inputs = tuple(b for b in program.buffers if b.storage in (Storage.INPUT, Storage.UPDATED))
        self.updated = tuple(i for i, b in enumerate(self.inputs) if b.storage is Storage.UPDATED)
        self._plan = lru_cache(CACHED_PLANS)(partial(_plan, program, self.inputs))

    def bind(self, arrays: Sequence[Any]) -> Plan:
        check_dtypes(self.program.name, self.inputs, arrays)
        return self._plan(tuple(tuple(array.shape) for array in arrays))

    def check_updates(self, arrays: Sequence[Any]) -> None:
        """Refuse NumPy arrays that the program would write but cannot, or that overlap another argument."""
        for position in self.updated:
            array, name = arrays[position], self.inputs[position].name
            if not isinstance(array, np.ndarray) or not array.flags.writeable:
                raise refuse("writeable", f"{name} is written to, so it must be a writeable array")
            if _overlaps_itself(array):
                raise refuse("overlap", f"{name} is written to, and some of its elements share memory")
            for number, other in enumerate(arrays):
                if number != position and isinstance(other, np.ndarray) and np.shares_memory(array, other):
                    detail = f"{name} is written to, and shares memory with {self.inputs[number].name}"
                    raise refuse("overlap", detail)


def _overlaps_itself(array: npt.NDArray[Any]) -> bool:
    """Two elements first differ along some axis. Move them until one of them is at its start."""
    parts = (array[(0,) * axis] for axis in range(array.ndim if array.size else 0))
    return not array.flags.c_contiguous and any(np.shares_memory(part[:1], part[1:]) for part in parts)


def dense(array: npt.NDArray[Any], buffer: Buffer) -> npt.NDArray[Any]:
    """`array` itself if it is dense and in native byte order; otherwise such a copy."""
    if array.flags.c_contiguous and array.dtype.isnative:
        return array
    try:
        return np.array(array, buffer.dtype.numpy, order="C")
    except MemoryError:
        raise DeviceMemoryExhausted("cpu", array.nbytes, None, f"a dense copy of {buffer.name}") from None


def _plan(program: Program, inputs: Sequence[Buffer], input_shapes: Sequence[tuple[int, ...]]) -> Plan:
    symbols = bind_symbols(inputs, input_shapes, program.requirements)
    shapes = tuple(tuple(extent.evaluate(symbols) for extent in buffer.shape) for buffer in program.buffers)
    for buffer, shape in zip(program.buffers, shapes, strict=True):
        if any(size < 0 for size in shape):
            raise refuse("shape", f"{buffer.name} would have the negative shape {shape}")
    steps = []
    for position, launch in enumerate(program.launches):
        kernel = program.kernels[launch.kernel]
        if (rounds := launch.repeat.evaluate(symbols)) > MOST_ROUNDS:
            raise refuse("limit", f"a launch may repeat at most {MOST_ROUNDS:,} times, not {rounds:,}")
        for round_ in range(rounds):
            values = {**symbols, ROUND: round_}
            figures = (kernel.tasks, kernel.scratch, kernel.operations, kernel.traffic)
            sizes = tuple(values[name] for name in kernel.sizes)
            step = Step(
                position, launch.kernel, launch.buffers, sizes, *(f.evaluate(values) for f in figures)
            )
            if step.tasks > 64 * MOST_ELEMENTS:
                raise refuse("limit", f"{kernel.name} would have {step.tasks:,} tasks, which is too many")
            if step.tasks > 0:
                steps.append(step)
    return Plan(
        symbols,
        shapes,
        tuple(math.prod(s) * b.dtype.itemsize for b, s in zip(program.buffers, shapes, strict=True)),
        tuple(0 if buffer.offset is None else buffer.offset.evaluate(symbols) for buffer in program.buffers),
        program.arena.evaluate(symbols),
        tuple(steps),
    )
