"""Runs a CPU program's kernels with each buffer alone between pages that cannot be touched."""

import ctypes
import mmap

import numpy as np

from tolk_mlir.artifact.program import ALIGNMENT, Storage
from tolk_mlir.runtime.binding import Binder
from tolk_mlir.runtime.cpu.loader import load_object

_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
_protect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)
_UNSET = 0xFF
"""As a float of any width, it is NaN."""


def fenced(array, at_end=True):
    """A copy whose last byte, or else whose first, is next to an unmapped page."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        assert _protect(memory.ctypes.data + page * mmap.PAGESIZE, mmap.PAGESIZE, 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_fenced(program, arrays, at_end):
    """The results. A stray access ends the process, or fails an assertion if it writes within alignment."""
    plan, buffers, slack = Binder(program).bind(arrays), [], []

    def aligned(size):
        memory = fenced(np.full(-(-size // ALIGNMENT) * ALIGNMENT, _UNSET, np.uint8), at_end)
        slack.append(memory[size:])
        return memory[:size]

    for number, buffer in enumerate(program.buffers):
        if number < len(arrays):
            buffers.append(fenced(arrays[number], at_end))
        elif buffer.storage is Storage.CONSTANT:
            buffers.append(fenced(program.constants[buffer.name], at_end))
        else:
            buffers.append(aligned(plan.nbytes[number]).view(buffer.dtype.numpy).reshape(plan.shapes[number]))
    libraries = [load_object(kernel.code, [kernel.name]) for kernel in program.kernels]
    error = np.zeros(1, np.int32)
    for step in plan.steps:
        kernel = _KERNEL(libraries[step.kernel][program.kernels[step.kernel].name])
        slots = np.int64([*(buffers[number].ctypes.data for number in step.buffers), *step.sizes])
        # Two ranges, the later one first, as threads may take them.
        for tasks in ((step.tasks // 3, step.tasks), (0, step.tasks // 3)):
            scratch = aligned(step.scratch)
            kernel(slots.ctypes.data, *tasks, scratch.ctypes.data, error.ctypes.data)
        assert all((bytes_ == _UNSET).all() for bytes_ in slack), "a kernel wrote past the end of a buffer"
        if error:
            raise IndexError
    for array, copy in zip(arrays, buffers, strict=False):
        array[...] = copy
    return [buffers[number] for number in program.results]
