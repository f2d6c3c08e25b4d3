"""A compiled program: separately compiled kernels, and a plan for launching them.

Sizes are `Index` expressions over the program's symbols. Each symbol is a whole dimension of some input,
which binds it at a call. Every buffer is dense and row-major, and a bool takes one byte.

A CPU kernel has the C signature

    void name(const int64_t *slots, int64_t begin, int64_t end, void *scratch, int32_t *error)

`slots` holds the address of each of its buffers and then the value of each of its `sizes`. The call runs
tasks `[begin, end)`, with `scratch` its own. Scratch, outputs and temporaries are aligned to `ALIGNMENT`;
inputs and constants need no alignment.

A GPU kernel takes a pointer for each buffer, an int64 for each size, the error pointer, and then each of its
`tensor_maps` by value. It is launched as a one-dimensional grid of `tasks` workgroups of `threads` threads,
with `scratch` bytes of dynamic shared memory. Every buffer is aligned to 16 bytes. One whose code has
`griddepcontrol.wait` may be launched before the work ahead of it on the stream is over.

A kernel that meets an index out of range skips that access and sets the error word to `INDEX_ERROR`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy.typing as npt

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index, Shape

ALIGNMENT = 64
INDEX_ERROR = 1
ROUND = "round"
"""The size that counts the repeats of a launch, from 0. It is no symbol of the program."""


class Storage(Enum):
    INPUT = "input"
    UPDATED = "updated"
    """An input that the program writes. It must not overlap another input."""
    OUTPUT = "output"
    TEMPORARY = "temporary"
    CONSTANT = "constant"


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: DType
    shape: Shape
    storage: Storage
    offset: Index | None = None
    """For a temporary, where it starts in the arena, in bytes."""


@dataclass(frozen=True)
class TensorMap:
    """How the copy engine sees a buffer, as for `cuTensorMapEncodeTiled`. What lies outside reads as zero."""

    buffer: int
    """Its position among the kernel's buffers."""
    itemsize: int
    extents: tuple[Index, ...]
    """In elements, innermost first. One that is below 1 counts as 1."""
    strides: tuple[Index, ...]
    """In bytes, of all but the innermost dimension, and in no particular order of size."""
    box: tuple[int, ...]
    swizzle: int
    """The bytes in a swizzled row of shared memory: 32, 64 or 128."""
    rounds: bool = False
    """Whether f32 elements are rounded to the nearest tf32 as they are loaded."""

    def evaluate(self, symbols: Mapping[str, int]) -> tuple[list[int], list[int]]:
        """The extents and the strides."""
        extents = [max(extent.evaluate(symbols), 1) for extent in self.extents]
        return extents, [stride.evaluate(symbols) for stride in self.strides]


@dataclass(frozen=True)
class Kernel:
    name: str
    code: bytes
    """An object file, or PTX text."""
    sizes: tuple[str, ...]
    tasks: Index
    threads: int
    scratch: Index
    operations: Index
    """Arithmetic operations in one launch, for reports and for judging how many threads are worth waking."""
    traffic: Index
    """Bytes that one launch must read and write."""
    tensor_maps: tuple[TensorMap, ...] = ()


@dataclass(frozen=True)
class Launch:
    kernel: int
    buffers: tuple[int, ...]
    repeat: Index


@dataclass(frozen=True)
class Requirement:
    """A call is refused, with `message`, unless `value >= 0`."""

    value: Index
    message: str


@dataclass(frozen=True)
class Program:
    name: str
    target: str
    buffers: tuple[Buffer, ...]
    """The inputs come first, in the order of the arguments."""
    results: tuple[int, ...]
    """Distinct `OUTPUT` buffers."""
    kernels: tuple[Kernel, ...]
    launches: tuple[Launch, ...]
    arena: Index
    requirements: tuple[Requirement, ...]
    constants: Mapping[str, npt.NDArray[Any]]
    """The contents of each `CONSTANT` buffer, by its name."""
    support: bytes = b""
    """For a CPU, the object file with the thread pool and the entry point that runs a plan."""
    features: tuple[str, ...] = ()
    """For a CPU, what its code may use, by LLVM's names. The target's name does not tell, if that is `host`.
    """
