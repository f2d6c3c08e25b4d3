"""The interface that every device offers: load a program, run it, time its kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from tolk_mlir.artifact.program import Program
from tolk_mlir.targets.description import Target

INDEX_MESSAGE = "an index of a gather or scatter is out of bounds"
"""The text of the `IndexError` that a call raises when a kernel has set the error word."""


class Executable(ABC):
    """A loaded program. It may be called from many threads at once."""

    program: Program

    @abstractmethod
    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        """Run on one array for each input, and return fresh results.

        Raises `CauseAt` (PREFLIGHT) for arrays that do not suit the program, `IndexError` for an index out of
        range, and `DeviceMemoryExhausted`.
        """

    @abstractmethod
    def profile(self, *arrays: Any) -> tuple[float, ...]:
        """Run once, and return the seconds that each of `program.launches` took, all its repeats together."""

    def attempt(self, *arrays: Any) -> tuple[Any, ...] | None:
        """A shortcut that takes any objects at all: the results, or None if nothing was run.

        It runs only on plain `ndarray`s that a call would accept, and may decline even those.
        """
        return None


class Device(ABC):
    name: str
    target: Target
    """What to compile for."""

    @abstractmethod
    def load(self, program: Program) -> Executable:
        """Raises `CauseAt` (BACKEND_LINK) for a program that this device cannot run."""
