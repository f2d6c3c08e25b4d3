"""Buffers that notice what hardware would not: an access out of bounds, and tasks that race."""

from __future__ import annotations

import numpy as np
from xdsl.ir import Operation

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.interpreter.faults import Fault
from tolk_mlir.interpreter.scalars import Array

NOBODY = -1


def poison(count: int) -> Array:
    """Bytes that are a NaN of every float type, and no plausible integer."""
    return np.full((count + 1) // 2, 0x7FFF, np.uint16).view(np.uint8)[:count]


def undefined(count: int, dtype: DType) -> Array:
    return poison(count * dtype.itemsize).view(dtype.numpy)


class Memory:
    """A flat array, for the length of one launch."""

    def __init__(self, elements: Array, writable: bool = True) -> None:
        self.elements = elements
        self.writers = np.full(elements.size if writable else 0, NOBODY, np.int32)
        """The task that last wrote each element."""
        self._bits = elements.view(f"u{elements.itemsize}")

    def load(self, op: Operation, offsets: Array, task: int) -> Array:
        self._require_inside(op, offsets)
        if self.writers.size and self._foreign(offsets, task).any():
            raise Fault(op, "reads what another task has written")
        bits = self._bits[offsets]
        return np.asarray(bits != 0) if self.elements.dtype == bool else bits.view(self.elements.dtype)

    def store(self, op: Operation, offsets: Array, values: Array, task: int) -> None:
        self._require_inside(op, offsets)
        bits = values.view(self._bits.dtype)
        if (self._foreign(offsets, task) & (self._bits[offsets] != bits)).any():
            raise Fault(op, "overwrites what another task has written")
        self._bits[offsets] = bits
        self.writers[offsets] = task
        if (self._bits[offsets] != bits).any():
            raise Fault(op, "writes different values to one element at once")

    def _foreign(self, offsets: Array, task: int) -> Array:
        writers = self.writers[offsets]
        return np.asarray((writers != NOBODY) & (writers != task))

    def _require_inside(self, op: Operation, offsets: Array) -> None:
        outside = offsets[(offsets < 0) | (offsets >= self.elements.size)]
        if outside.size:
            raise Fault(op, f"touches element {outside[0]} of a buffer of {self.elements.size}")
