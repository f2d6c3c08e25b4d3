"""A program on a device: loading it, running it and timing it. Nothing here imports the compiler."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from tolk_mlir import settings
from tolk_mlir.artifact.program import Program, Storage
from tolk_mlir.outcome import CauseAt, public_error, public_errors
from tolk_mlir.runtime import Executable, get_device
from tolk_mlir.runtime.binding import Binder
from tolk_mlir.support import debug
from tolk_mlir.support.forks import compiling


class Timing(NamedTuple):
    kernel: str
    seconds: float
    operations: int
    traffic: int

    def cells(self) -> tuple[str, ...]:
        nanoseconds = max(self.seconds * 1e9, 1)
        rates = f"{self.operations / nanoseconds:.2f} GFLOP/s", f"{self.traffic / nanoseconds:.2f} GB/s"
        return self.kernel, f"{self.seconds * 1e6:.1f} us", *rates


def timings(program: Program, arrays: Sequence[Any], seconds: Sequence[float]) -> list[Timing]:
    """A row for each launch, given the time that each took on these arguments."""
    operations, traffic = [0] * len(seconds), [0] * len(seconds)
    for step in Binder(program).bind(arrays).steps:
        operations[step.launch] += step.operations
        traffic[step.launch] += step.traffic
    names = [program.kernels[launch.kernel].name for launch in program.launches]
    return list(map(Timing, names, seconds, operations, traffic))


class Runnable:
    def __init__(self, program: Program, device: str) -> None:
        self.program, self.device = program, device
        self._executable: Executable | None = None

    def load(self) -> Executable:
        if self._executable is None:
            with compiling(), public_errors():
                self._executable = get_device(self.device).load(self.program)
        return self._executable

    def run(self, *arrays: Any) -> tuple[Any, ...]:
        """The results, given an array for each input."""
        try:
            if settings.DEBUG.value >= debug.RUNS:
                for row in self.profile(*arrays):
                    debug.show("{:<32} {:>12} {:>16} {:>12}".format(*row.cells()))
            return self.load()(*arrays)
        except CauseAt as error:
            raise public_error(error) from None

    def with_updates_copied(self, arrays: Sequence[Any]) -> list[Any]:
        """Arguments for a trial run, which leaves `arrays` as they are."""
        updated = {n for n, buffer in enumerate(self.program.buffers) if buffer.storage is Storage.UPDATED}
        return [copy.deepcopy(array) if n in updated else array for n, array in enumerate(arrays)]

    @public_errors()
    def profile(self, *arrays: Any) -> list[Timing]:
        """Times each launch once, and updates no argument."""
        copies = self.with_updates_copied(arrays)
        return timings(self.program, copies, self.load().profile(*copies))
