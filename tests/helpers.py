"""What many tests share: seeded inputs, and running a function under the comparator."""

import zlib
from contextlib import contextmanager
from unittest import mock

import numpy as np

import tolk_mlir as tk
from tolk_mlir import interpreter, settings
from tolk_mlir.driver import gpu_index
from tolk_mlir.driver.text import parse_module
from tolk_mlir.runtime.cpu import CpuExecutable


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def check(source, *arrays, device="cpu", pipeline=None, dynamic=None, against=None):
    """Compile `source`, run it on copies of `arrays`, and fail unless the comparator accepts what it does.

    `source` is a NumPy function of nothing but arrays, a module, or IR text. IR past the graph stage is
    judged `against` a graph. Returns the `Lowered`, for looking at its kernels and its text.
    """
    arrays = [np.array(array, order="C") for array in arrays]
    with settings.context(BEAM_STRICT_MODE=True):
        if callable(source):
            lowered = tk.jit(source, device=device, pipeline=pipeline, dynamic=dynamic).lower(*arrays)
        else:
            lowered = tk.compile(_module(source), device=device, pipeline=pipeline)
    tf32 = device != "cpu" and settings.ALLOW_TF32.on_device(gpu_index(device))
    graph = lowered.module if against is None else _module(against)
    verdict = interpreter.check(graph, lowered.run, arrays, tf32=tf32)
    assert verdict.ok, str(verdict)
    return lowered


@contextmanager
def made_up_times():
    """A timer for searches in this process, which favours more tasks, then less code, and is never noisy."""

    def profile(executable, *arrays):
        (kernel,) = executable.program.kernels
        return ((len(kernel.code) + zlib.crc32(kernel.code) % 7) / int(kernel.tasks) ** 0.5 + 1e-3,)

    with mock.patch.object(CpuExecutable, "profile", profile):
        yield


def _module(source):
    return parse_module(source) if isinstance(source, str) else source
