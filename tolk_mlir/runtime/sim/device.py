"""The `sim` device: run a program's PTX in the interpreter, on NumPy arrays.

A hazard is raised as `CauseAt(LAUNCH, BackendRejected("sim", kind, COMPILER_BUG))`, and PTX that the
simulator does not know as `CauseAt(BACKEND_LINK, Unsupported)`.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tolk_mlir.artifact.program import Program, Storage
from tolk_mlir.outcome import (
    BackendRejected,
    CauseAt,
    DeviceMemoryExhausted,
    InvalidInput,
    Phase,
    Severity,
    Unsupported,
)
from tolk_mlir.runtime.binding import Binder, Plan
from tolk_mlir.runtime.device import INDEX_MESSAGE, Device, Executable
from tolk_mlir.runtime.sim import kernel, machine
from tolk_mlir.runtime.sim.counters import Counters
from tolk_mlir.runtime.sim.hazards import Hazard, Kind, Refusal
from tolk_mlir.runtime.sim.memory import Memory
from tolk_mlir.runtime.sim.numbers import Array
from tolk_mlir.runtime.sim.tensor_maps import TensorMap
from tolk_mlir.targets import get_target
from tolk_mlir.targets.gpu import GPUS


def _decoded(code: bytes, name: str) -> kernel.DecodedKernel:
    entries = kernel.load(code.decode(errors="replace"))
    if name not in entries:
        raise CauseAt(Phase.BACKEND_LINK, Unsupported("ptx", f"the PTX has no entry named {name}"))
    return entries[name]


class SimExecutable(Executable):
    def __init__(self, program: Program, seed: int | None = None) -> None:
        """With a `seed`, warps run one at a time in a random order."""
        self.program = program
        self.seed = seed
        self._binder = Binder(program)
        try:
            self._kernels = [_decoded(item.code, item.name) for item in program.kernels]
        except Refusal as refusal:
            raise CauseAt(Phase.BACKEND_LINK, Unsupported("ptx", str(refusal))) from None

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        return self._run(arrays, None)[0]

    def profile(self, *arrays: Any) -> tuple[float, ...]:
        """The time that simulating took, which says nothing of a GPU."""
        return self._run(arrays, None)[1]

    def count(self, *arrays: Any) -> tuple[Counters, ...]:
        """Run once, and return how each of `program.launches` used memory."""
        counters = tuple(Counters() for _ in self.program.launches)
        self._run(arrays, counters)
        return counters

    def _buffers(self, plan: Plan, arrays: Sequence[Any]) -> list[Array]:
        arena = np.zeros(plan.arena, np.uint8)
        buffers = []
        for position, (buffer, shape) in enumerate(zip(self.program.buffers, plan.shapes, strict=True)):
            dtype = buffer.dtype.numpy
            if buffer.storage is Storage.TEMPORARY:
                buffers.append(arena[plan.offsets[position] :][: plan.nbytes[position]])
            elif buffer.storage is Storage.OUTPUT:
                buffers.append(np.zeros(shape, dtype))
            elif buffer.storage is Storage.CONSTANT:
                buffers.append(np.asarray(self.program.constants[buffer.name], dtype, order="C"))
            else:
                copy = buffer.storage is Storage.UPDATED or None
                buffers.append(np.array(arrays[position], dtype, order="C", copy=copy))
        return buffers

    def _run(
        self, arrays: Sequence[Any], counters: Sequence[Counters] | None
    ) -> tuple[tuple[Any, ...], tuple[float, ...]]:
        program, plan = self.program, self._binder.bind(arrays)
        self._binder.check_updates(arrays)
        try:
            buffers, memory, error = self._buffers(plan, arrays), Memory(), np.zeros(1, np.int32)
        except MemoryError as refusal:
            raise DeviceMemoryExhausted("sim", sum(plan.nbytes), None, str(refusal)) from None
        addresses = [
            memory.map(
                buffer.name,
                array,
                written=buffer.storage not in (Storage.OUTPUT, Storage.TEMPORARY),
                writable=buffer.storage not in (Storage.INPUT, Storage.CONSTANT),
            )
            for buffer, array in zip(program.buffers, buffers, strict=True)
        ]
        error_address = memory.map("the error word", error)
        seconds = [0.0] * len(program.launches)
        try:
            for step in plan.steps:
                started = time.perf_counter()
                pointers = [addresses[position] for position in step.buffers]
                maps = [
                    TensorMap(
                        pointers[item.buffer],
                        item.itemsize,
                        *item.evaluate(plan.symbols),
                        item.box,
                        item.swizzle,
                        item.rounds,
                    ).encode()
                    for item in program.kernels[step.kernel].tensor_maps
                ]
                machine.launch(
                    self._kernels[step.kernel],
                    memory,
                    [*pointers, *step.sizes, error_address, *maps],
                    step.tasks,
                    program.kernels[step.kernel].threads,
                    step.scratch,
                    seed=self.seed,
                    counters=counters[step.launch] if counters else None,
                )
                seconds[step.launch] += time.perf_counter() - started
                if error[0]:
                    raise IndexError(INDEX_MESSAGE)
            for position in program.results:
                region = memory.find(addresses[position])[0]
                if (offset := region.first_unwritten()) is not None:
                    raise Hazard(
                        Kind.UNWRITTEN, f"no kernel writes offset {offset} of the result {region.name}"
                    )
        except Hazard as hazard:
            cause = BackendRejected("sim", hazard.kind.value, Severity.COMPILER_BUG, str(hazard))
            raise CauseAt(Phase.LAUNCH, cause) from None
        for position in self._binder.updated:
            arrays[position][...] = buffers[position]
        return tuple(buffers[position] for position in program.results), tuple(seconds)


class SimDevice(Device):
    def __init__(self, target: str, seed: int | None = None) -> None:
        self.name = f"sim:{target}" if seed is None else f"sim:{target}:{seed}"
        self.target = get_target(target)
        self.seed = seed

    def load(self, program: Program) -> SimExecutable:
        if program.target != self.target.name:
            detail = f"{program.name} was compiled for {program.target}, and cannot run on {self.name}"
            raise CauseAt(Phase.BACKEND_LINK, InvalidInput("target", detail))
        return SimExecutable(program, self.seed)


def open_device(argument: str) -> SimDevice:
    """`argument` is a target, and may go on with a seed: `sm_80` or `sm_80:7`."""
    target, separator, seed = (argument or "sm_80").partition(":")
    if target not in GPUS or (separator and not seed.isdecimal()):
        detail = f"sim:{argument} is no device: name one of {', '.join(GPUS)}, as in sim:sm_80"
        raise CauseAt(Phase.IMPORT, InvalidInput("device", detail))
    return SimDevice(target, int(seed) if seed else None)
