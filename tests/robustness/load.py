"""Puts one process under load. Each scenario exits with status 0 if it held.

python tests/robustness/load.py threads 20      # the second argument scales the work
"""

import ctypes
import gc
import os
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tolk_mlir as tk


def center(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    # NumPy runs this too, and its BLAS may hang if a fork comes during a matmul. einsum does not call it.
    return e / e.sum(-1, keepdims=True) + np.einsum("ik,jk->ij", x, x).sum(-1, keepdims=True)


def agrees(function, rows, columns):
    x = np.random.default_rng(rows).random((rows, columns), np.float32)
    return np.allclose(function(x), center(x), 1e-4)


def threads(count):
    """Eight threads, from a cold start, call one function and compile it for shapes that overlap."""
    shared, dynamic = tk.jit(center), tk.jit(center, dynamic={"x": {0: "n"}})

    def work(number):
        for turn in range(count):
            assert agrees(shared, 3 + (number + turn) % (count + 1), 17)
            assert all(agrees(dynamic, 1 + (37 * number + 13 * call) % 300, 64) for call in range(20))

    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert gc.isenabled()


def forks(count):
    """A thread imports, compiles and calls, from a cold start, while children are forked and do the same."""
    warnings.simplefilter("ignore", DeprecationWarning)

    def churn():
        for rows in range(200, 10**6):
            assert agrees(tk.jit(center), rows, 64)

    threading.Thread(target=churn, daemon=True).start()
    for turn in range(count):
        time.sleep(random.Random(turn).uniform(0.05, 0.3))
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(0 if agrees(tk.jit(center), 190, 64 + turn) and gc.isenabled() else 1)
        assert os.waitpid(child, 0)[1] == 0, turn


def interrupts(count):
    """After Ctrl-C at any point of a compile, the same function works, from another thread too."""
    assert agrees(tk.jit(center), 2, 9)
    start = time.process_time()
    assert agrees(tk.jit(center), 3, 9)
    seconds, interrupted = time.process_time() - start, 0
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    for turn in range(count):
        function = tk.jit(center)
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds * (turn + 0.5) / count)
            agrees(function, 4 + turn, 9)
            signal.setitimer(signal.ITIMER_PROF, 0)
        except KeyboardInterrupt:
            interrupted += 1
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(agrees, function, 4 + turn, 9).result(60)
        assert agrees(function, 4 + turn, 9) and gc.isenabled()
    assert interrupted


def _bytes_in_use():
    """Of the C heap, which is where LLVM and NumPy allocate, and of Python's small objects."""

    class Heap(ctypes.Structure):
        _fields_ = (("words", ctypes.c_size_t * 10),)

    gc.collect()
    mallinfo = ctypes.CFUNCTYPE(Heap)(("mallinfo2", ctypes.CDLL(None)))
    words = mallinfo().words
    return words[4] + words[7] + 64 * sys.getallocatedblocks()


def calls(count):
    @tk.jit
    def step(cache, at, row):
        cache[at] = row
        return row * 2

    cache, row = np.zeros((5000, 8), np.float32), np.ones(8, np.float32)

    def run(times):
        for at in range(times):
            step(cache, at % 5000, row)
        return _bytes_in_use()

    before = run(100)
    grown = run(count) - before
    print(f"{grown} bytes in {count} calls")
    assert grown < 50_000


def compiles(count):
    """What a compile leaves behind, once its function is dropped and the cache's tables are emptied."""
    from tolk_mlir.cache.table import GRAPHS, PROGRAMS

    def run(sizes):
        for size in sizes:
            assert tk.jit(lambda x: x * x + x)(np.ones(size, np.float32))[-1] == 2
        GRAPHS.forget()
        PROGRAMS.forget()
        return _bytes_in_use()

    with tk.settings.context(CACHELEVEL=0):
        before = run(range(1, 257))
        each = (run(range(257, 257 + count)) - before) / count
    print(f"{each:.0f} bytes a compile")
    assert each < 3000


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
