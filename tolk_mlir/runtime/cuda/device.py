"""Load programs on a GPU and call them.

A call returns as soon as its kernels are queued, unless it has results for the host, borrows memory whose
stream it does not know, or must read the error word.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np
from cuda.bindings import driver

from tolk_mlir.artifact.program import Program, Storage
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase
from tolk_mlir.runtime.binding import CACHED_PLANS, Binder
from tolk_mlir.runtime.cuda import unavailable
from tolk_mlir.runtime.cuda.arrays import Call, DeviceArray, download, upload
from tolk_mlir.runtime.cuda.context import Context, get_context
from tolk_mlir.runtime.cuda.launches import Function, Launches
from tolk_mlir.runtime.device import INDEX_MESSAGE, Device, Executable
from tolk_mlir.targets.gpu import GPUS, GpuTarget

_Measure = TypeVar("_Measure")
_BYTE = np.dtype(np.uint8)


class CudaExecutable(Executable):
    def __init__(self, context: Context, program: Program) -> None:
        self.program = program
        self._context = context
        self._binder = Binder(program)
        self._results = [(at, program.buffers[at].dtype.numpy) for at in program.results]
        with context:
            context.collect()
            functions = [Function(context, kernel) for kernel in program.kernels]
            constants = {
                at: upload(context, np.asarray(program.constants[buffer.name], buffer.dtype.numpy), 0)
                for at, buffer in enumerate(program.buffers)
                if buffer.storage is Storage.CONSTANT
            }
            context.synchronize(0)
        # Any stream may still be reading the constants when the program is dropped.
        weakref.finalize(self, context.garbage.append, constants.clear)
        self._sets_errors = any(function.sets_errors for function in functions)
        addresses = {at: block.address for at, block in constants.items()}
        self._launches = lru_cache(CACHED_PLANS)(partial(Launches, context, program, functions, addresses))

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        return self._run(arrays, Launches.run)[0]

    def profile(self, *arrays: Any) -> tuple[float, ...]:
        return self._run(arrays, Launches.profile)[1]

    def benchmark(self, *arrays: Any, repeats: int = 20) -> float:
        """The GPU's seconds for one run, over `repeats` runs back to back that follow one to warm up."""
        return self._run(arrays, partial(Launches.benchmark, repeats=repeats))[1]

    def _run(
        self, arrays: Sequence[Any], launch: Callable[[Launches, tuple[int, ...], int], _Measure]
    ) -> tuple[tuple[Any, ...], _Measure]:
        context = self._context
        with context:
            call = Call(context, self._binder, arrays)
            plan, stream, addresses, results = call.plan, call.stream, call.addresses, []
            for at, dtype in self._results:
                address, owner = call.allocate(plan.shapes[at], dtype, plan.nbytes[at])
                addresses.append(address)
                results.append(owner)
            arena, _arena_owner = call.allocate((plan.arena,), _BYTE, plan.arena) if plan.arena else (0, None)
            error, _error_owner = call.allocate((4,), _BYTE, 4) if self._sets_errors else (0, None)
            if error:
                context.check(driver.cuMemsetD32Async(error, 0, 1, stream), Phase.SYNC)
            measure = launch(self._launches(plan), (*addresses, arena, error), stream)
            if error and download(context, error, (), np.int32, stream):
                raise IndexError(INDEX_MESSAGE)
            return call.finish(results), measure


def _target(context: Context) -> GpuTarget:
    """The most capable target whose PTX this GPU runs. `sm_90a` is for its own generation alone."""
    capability = 10 * context.attribute("COMPUTE_CAPABILITY_MAJOR") + context.attribute(
        "COMPUTE_CAPABILITY_MINOR"
    )
    if capability < 80:
        raise unavailable(
            f"cuda:{context.index} has compute capability {capability / 10}, and 8.0 is the least"
        )
    roomy = context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") >= GPUS["sm_80"].workgroup_memory
    return GPUS["sm_90a" if capability == 90 else "sm_80" if roomy or capability < 89 else "sm_89"]


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"
        self.context = get_context(index)
        self.target: GpuTarget = _target(self.context)

    def load(self, program: Program) -> CudaExecutable:
        if program.target not in GPUS or GPUS[program.target].capability > self.target.capability:
            detail = (
                f"{program.name} was compiled for {program.target}, and {self.name} is {self.target.name}"
            )
            raise CauseAt(Phase.BACKEND_LINK, InvalidInput("target", detail))
        return CudaExecutable(self.context, program)

    def put(self, array: np.ndarray[Any, Any]) -> DeviceArray:
        """A copy of `array` on this GPU."""
        with self.context:
            block = upload(self.context, array, 0)
            self.context.synchronize(0)
        return DeviceArray(self.context, block, array.shape, array.dtype.newbyteorder("="))

    def synchronize(self) -> None:
        with self.context:
            self.context.check(driver.cuCtxSynchronize(), Phase.SYNC)

    def release_memory(self) -> None:
        """Give the pool's unused memory back to the driver."""
        with self.context:
            self.context.release_pool()
