"""A plan as the records that the support object runs (`artifact.support`), with each step's threads."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from tolk_mlir.artifact import support as abi
from tolk_mlir.artifact.program import ALIGNMENT, Program, Storage
from tolk_mlir.artifact.support import Call
from tolk_mlir.outcome import DeviceMemoryExhausted
from tolk_mlir.runtime.binding import Plan, Step, dense
from tolk_mlir.runtime.cpu.loader import load_object
from tolk_mlir.runtime.cpu.positions import allowed_values, positions_of
from tolk_mlir.runtime.cpu.support import load_support
from tolk_mlir.runtime.device import INDEX_MESSAGE

NativeCall = Callable[..., tuple[Any, ...] | None]

_LEAST_SECONDS_WITHOUT_GIL = 200e-6
"""Taking the GIL back from a busy thread costs 5 ms."""
_ADDRESSABLE = 1 << 56


class _Record(np.ndarray[Any, Any]):
    kept: list[object]
    """Whatever its words point to."""


def _seconds(step: Step) -> float:
    return step.operations / abi.OPERATIONS_PER_SECOND + step.traffic / abi.BYTES_PER_SECOND


def useful_threads(step: Step) -> int:
    return max(min(int(_seconds(step) / abi.LEAST_SECONDS_PER_THREAD), step.tasks, abi.MOST_THREADS), 1)


def _chunks(step: Step, threads: int) -> int:
    each = min(int(_seconds(step) / threads / abi.LEAST_SECONDS_PER_CHUNK), abi.MOST_CHUNKS_PER_THREAD)
    return min(step.tasks, max(each, 1) * threads, abi.MOST_CHUNKS)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _raise_index() -> NoReturn:
    raise IndexError(INDEX_MESSAGE)


class LoadedProgram:
    """A program's code and constants, in this process."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.positions = positions_of(program)
        self._support = load_support(program.support)
        self._libraries = [load_object(kernel.code, [kernel.name]) for kernel in program.kernels]
        self._constants = {
            number: dense(program.constants[buffer.name], buffer)
            for number, buffer in enumerate(program.buffers)
            if buffer.storage is Storage.CONSTANT
        }
        self._inputs = [
            i for i, b in enumerate(program.buffers) if b.storage in (Storage.INPUT, Storage.UPDATED)
        ]

    def call(self, plan: Plan, threads: int, times: npt.NDArray[np.int64] | None = None) -> NativeCall:
        """The function that runs `plan`. It puts each step's nanoseconds in `times`, if that is given."""
        program = self.program
        arrays = [*self._inputs, *program.results]
        shares = [min(useful_threads(step), threads) for step in plan.steps]
        ahead = list(accumulate(map(_seconds, reversed(plan.steps))))[::-1]
        slots = _aligned(8 * (abi.FIRST_ARRAY_BASE + len(arrays)))
        scratch = slots + _aligned(8 * max((len(s.buffers) + len(s.sizes) for s in plan.steps), default=0))
        arena = scratch + max(
            (_aligned(s.scratch) * n for s, n in zip(plan.steps, shares, strict=True)), default=0
        )
        requested = arena + plan.arena + sum(plan.nbytes[number] for number in program.results)

        def raise_memory() -> NoReturn:
            free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            raise DeviceMemoryExhausted(
                "cpu", requested, free, f"the results and temporaries of {program.name}"
            )

        if requested > _ADDRESSABLE:
            raise_memory()
        kept: list[object] = [self, raise_memory, times]

        def words(rows: Sequence[Any]) -> int:
            array = np.array(rows, np.int64)
            kept.append(array)
            return array.ctypes.data

        places = {number: (abi.WORKSPACE_BASE, arena + offset) for number, offset in enumerate(plan.offsets)}
        places |= {number: (abi.NO_BASE, array.ctypes.data) for number, array in self._constants.items()}
        places |= {number: (base, 0) for base, number in enumerate(arrays, abi.FIRST_ARRAY_BASE)}
        allowed = {name: allowed_values(program, name, plan.symbols) for name in self.positions.values()}
        bases = {name: places[number] for number, name in self.positions.items() if len(allowed[name]) > 1}

        def array_row(number: int) -> tuple[int, ...]:
            buffer, shape = program.buffers[number], plan.shapes[number]
            flags = abi.DENSE | abi.WRITEABLE * (buffer.storage is Storage.UPDATED)
            span = 0
            if number in self.positions:
                values = allowed[self.positions[number]]
                shape, span = (values.start, 0), len(values) - 1
            return id(buffer.dtype.numpy), len(shape), words(shape), plan.nbytes[number], flags, span

        def step_row(step: Step, share: int, ahead: float) -> tuple[int, ...]:
            kernel = self._libraries[step.kernel][program.kernels[step.kernel].name]
            sizes = zip(program.kernels[step.kernel].sizes, step.sizes, strict=True)
            recipe = [
                *(places[number] for number in step.buffers),
                *(bases.get(name, (abi.NO_BASE, size)) for name, size in sizes),
            ]
            return (
                kernel,
                step.tasks,
                share,
                _chunks(step, share),
                _aligned(step.scratch),
                len(recipe),
                words(recipe),
                ahead > abi.LEAST_SECONDS_TO_WAKE,
            )

        fields = {
            **self._support.fields,
            Call.RAISE_MEMORY: id(raise_memory),
            Call.RAISE_INDEX: id(_raise_index),
            Call.INPUT_COUNT: len(self._inputs),
            Call.OUTPUT_COUNT: len(program.results),
            Call.ARRAYS: words([array_row(number) for number in arrays]),
            Call.STEP_COUNT: len(plan.steps),
            Call.STEPS: words(list(map(step_row, plan.steps, shares, ahead))),
            Call.WORKSPACE: arena + plan.arena,
            Call.SLOTS: slots,
            Call.SCRATCH: scratch,
            Call.RELEASES_GIL: sum(map(_seconds, plan.steps)) > _LEAST_SECONDS_WITHOUT_GIL,
            Call.TIMES: 0 if times is None else times.ctypes.data,
        }
        record = np.array([fields[field] for field in Call], np.int64).view(_Record)
        record.kept = kept
        return self._support.function(record)
