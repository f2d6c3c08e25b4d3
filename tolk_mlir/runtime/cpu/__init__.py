"""The host CPU as a device. A call on dense arrays is one native call, however many kernels it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tolk_mlir import settings
from tolk_mlir.artifact.program import Program
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase, Unsupported
from tolk_mlir.runtime.binding import CACHED_PLANS, Binder, Plan, dense
from tolk_mlir.runtime.cpu.calls import LoadedProgram, NativeCall, useful_threads
from tolk_mlir.runtime.device import Device, Executable
from tolk_mlir.targets import get_target


def _decline(*arrays: Any) -> None:
    return None


class CpuExecutable(Executable):
    def __init__(self, program: Program) -> None:
        self.program = program
        self._binder = Binder(program)
        self._loaded = LoadedProgram(program)
        self._calls: dict[tuple[Any, ...], NativeCall] = {}
        self._serial: NativeCall = _decline
        """The latest call that THREADS has no bearing on. Being short, it gains from skipping a lookup."""

    def attempt(self, *arrays: Any) -> tuple[Any, ...] | None:
        results = self._serial(*arrays)
        if results is None:
            return self._calls.get(self._key(arrays), _decline)(*arrays)
        return results

    def _key(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        shapes = [array.shape if type(array) is np.ndarray else None for array in arrays]
        for number in self._loaded.positions:
            shapes[number : number + 1] = [None]
        return settings.THREADS.value, *shapes

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        results = self.attempt(*arrays)
        if results is not None:
            return results
        plan, given = self._bind(arrays)
        key = self._key(given)
        call = self._calls.get(key)
        if call is None:
            if len(self._calls) >= CACHED_PLANS:
                self._calls = {}
            call = self._calls[key] = self._loaded.call(plan, settings.THREADS.value)
            if all(useful_threads(step) == 1 for step in plan.steps):
                self._serial = call
        return self._run(call, given)

    def profile(self, *arrays: Any) -> tuple[float, ...]:
        plan, given = self._bind(arrays)
        times = np.zeros(len(plan.steps), np.int64)
        self._run(self._loaded.call(plan, settings.THREADS.value, times), given)
        seconds = [0.0] * len(self.program.launches)
        for step, nanoseconds in zip(plan.steps, times.tolist(), strict=True):
            seconds[step.launch] += nanoseconds * 1e-9
        return tuple(seconds)

    def _bind(self, arrays: Sequence[Any]) -> tuple[Plan, list[Any]]:
        given = [np.asarray(array) for array in arrays]
        plan = self._binder.bind(given)
        self._binder.check_updates(arrays)
        return plan, given

    def _run(self, call: NativeCall, given: Sequence[Any]) -> tuple[Any, ...]:
        copies = [dense(array, buffer) for array, buffer in zip(given, self._binder.inputs, strict=True)]
        # The native check knows a dtype by its identity.
        results = call(
            *(copy.view(b.dtype.numpy) for copy, b in zip(copies, self._binder.inputs, strict=True))
        )
        assert results is not None
        for position in self._binder.updated:
            if copies[position] is not given[position]:
                given[position][...] = copies[position]
        return results


class CpuDevice(Device):
    name = "cpu"

    def __init__(self) -> None:
        self.target = get_target("host")

    def load(self, program: Program) -> Executable:
        missing = sorted(set(program.features) - self.target.features)
        if missing or get_target(program.target).family != "cpu":
            detail = f"this CPU cannot run code compiled for {program.target}"
            detail += f", as it lacks {', '.join(missing)}" if missing else ""
            raise CauseAt(Phase.BACKEND_LINK, Unsupported("target", detail))
        return CpuExecutable(program)


def open_device(argument: str) -> Device:
    if argument:
        raise CauseAt(
            Phase.IMPORT, InvalidInput("device", f"there is no device 'cpu:{argument}', only 'cpu'")
        )
    return CpuDevice()
