"""Running a saved program, which needs NumPy and llvmlite but neither xDSL nor the compiler."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from tolk_mlir.artifact.saved import read_program
from tolk_mlir.outcome import CauseAt, public_error, public_errors
from tolk_mlir.runtime import Executable, get_device
from tolk_mlir.targets import get_target


class Saved:
    """Takes an array for each input. Returns the one result, or else a tuple of them all."""

    def __init__(self, executable: Executable) -> None:
        self.executable, self.program = executable, executable.program

    def __repr__(self) -> str:
        return f"<Saved {self.program.name} for {self.program.target}: {len(self.program.kernels)} kernels>"

    def __call__(self, *arrays: Any) -> Any:
        try:
            results = self.executable(*arrays)
        except CauseAt as error:
            raise public_error(error) from None
        return results[0] if len(results) == 1 else results


@public_errors()
def load(path: str | os.PathLike[str], device: str | None = None) -> Saved:
    """The program that `tk.export` saved, on `device`: by default `cpu` or `cuda`, as its target needs."""
    program = read_program(Path(path))
    usual = "cpu" if get_target(program.target).family == "cpu" else "cuda"
    return Saved(get_device(device or usual).load(program))
