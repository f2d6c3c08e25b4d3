"""Calls on the CPU: arguments of every form, the thread pool, and the lifetime of results."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tile_harness import load, lower, module_text

from tolk_mlir import settings
from tolk_mlir.lowering import cpu
from tolk_mlir.outcome import CauseAt, DeviceMemoryExhausted
from tolk_mlir.runtime import get_device
from tolk_mlir.targets import get_target

# Through each thread's scratch, and declared to be so much work that every size takes all the threads.
DOUBLE = module_text(
    {"x": "in f32[n, 8]", "y": "out f32[n, 8]"},
    "grid (g < n) dims (t = [vector 8]) operations 100000000",
    """%s = tile.alloc : scratch f32[8000]
    %v = tile.load %x[8*g + t] : f32<t>
    tile.for k from 0 to 1000 {
      tile.store %v to %s[8*k + t]
      tile.yield
    }
    %w = tile.load %s[t] : f32<t>
    %sum = tile.apply add %v, %w : f32<t>
    tile.store %sum to %y[8*g + t]""",
)
ADD_TO = module_text(
    {"x": "inout i64[n]", "y": "in i64[n]"},
    "grid (g < n)",
    """%a = tile.load %x[g] : i64
    %b = tile.load %y[g] : i64
    %sum = tile.apply add %a, %b : i64
    tile.store %sum to %x[g]""",
)


@pytest.fixture(scope="module")
def double():
    return load(DOUBLE)


def rows(count):
    return np.arange(8 * count, dtype=np.float32).reshape(count, 8)


def test_any_strides_alignment_and_byte_order(double):
    x = rows(8)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(8, 8)
    subclass = x.view(type("Subclass", (np.ndarray,), {}))
    for view in (x, x.T, x[::-1], np.broadcast_to(x[3], (8, 8)), x.astype(">f4"), unaligned, subclass, x[:0]):
        np.testing.assert_array_equal(double(view)[0], np.asarray(view) * 2)


def test_attempt_declines_whatever_it_is_not_sure_of():
    run, x, y = load(ADD_TO), np.arange(4), np.ones(4, np.int64)
    run(x, y)
    frozen = np.frombuffer(x.tobytes(), np.int64)
    for arguments in ((x,), (x, 1), (x, None), (x, x), (x, y[::-1]), (x, y[:3]), (x, y * 1.0), (frozen, y)):
        assert run.attempt(*arguments) is None
    assert run.attempt(x, y) == ()
    assert x.tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((), "takes 1 arrays"),
        ((np.ones((2, 8)),), "dtype float32, not float64"),
        ((np.ones((2, 7), np.float32),), r"shape \(n, 8\), with n = 2, not \(2, 7\)"),
        ((np.ones(8, np.float32),), "shape"),
    ],
)
def test_wrong_arguments_are_named(double, arguments, message):
    with pytest.raises(CauseAt, match=message):
        double(*arguments)


def test_updates_reach_the_callers_array():
    run, x = load(ADD_TO), np.arange(8, dtype=np.longlong)
    run(x[::2], x[1::2])
    assert x.tolist() == [1, 1, 5, 3, 9, 5, 13, 7]
    with pytest.raises(CauseAt, match="shares memory"):
        run(x[1:], x[:-1])
    with pytest.raises(CauseAt, match="writeable"):
        run(np.broadcast_to(x, 8), x.copy())


def test_results_are_fresh_and_their_memory_is_recycled(double):
    x = rows(4096)
    kept = [double(x + k)[0][5:] for k in range(3)]
    for k, view in enumerate(kept):
        np.testing.assert_array_equal(view, 2 * (x + k)[5:])
    addresses = {double(x)[0].ctypes.data for _ in range(20)}
    assert len(addresses) == 1 and addresses.pop() % 64 == 0


def test_a_result_is_an_ordinary_array_that_outlives_its_program():
    (y,) = load(DOUBLE)(rows(3))
    gc.collect()
    assert y.flags.owndata and y.flags.writeable
    y.resize((9000, 8), refcheck=False)
    np.testing.assert_array_equal(y[:4], [*(2 * rows(3)), np.zeros(8)])
    assert np._core.multiarray.get_handler_name() == "default_allocator"


@pytest.mark.parametrize("rows_", ["1125899906842624", "n*n*n*n*n*n*n"])
@pytest.mark.parametrize("as_result", [True, False])
def test_exhausted_memory(rows_, as_result):
    run = load(f"""kernel.program @main(%x: u8[n]) {{
      %y = kernel.alloc : f32[{rows_}]
      kernel.return {"%y" * as_result}
    }}""")
    with pytest.raises(DeviceMemoryExhausted):
        run(np.zeros(1000, np.uint8))


def test_every_task_runs_once_for_any_thread_count():
    run = load(ADD_TO.replace("grid (g < n)", "grid (g < n) operations 100000000"))
    for threads in (1, 2, 7, 3, 64):
        with settings.context(THREADS=threads):
            for size in (1, 2, 5, 1000, 40001):
                x = np.zeros(size, np.int64)
                for _ in range(20):
                    run(x, np.ones(size, np.int64))
                assert (x == 20).all()


def test_many_calling_threads(double):
    def call(number):
        x = rows(50 + number % 7) + number
        with settings.context(THREADS=1 + number % 4):
            return np.array_equal(double(x)[0], 2 * x)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(call, range(400)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_after_the_pool_starts(double):
    x = rows(300)
    with settings.context(THREADS=3):
        double(x)
        child = os.fork()
        if not child:
            status = 1
            try:
                signal.alarm(20)
                right = np.array_equal(double(x)[0], 2 * x) and np.array_equal(load(DOUBLE)(x)[0], 2 * x)
                status = int(not right or len(os.listdir("/proc/self/task")) < 3)
            finally:
                os._exit(status)
        np.testing.assert_array_equal(double(x)[0], 2 * x)
    assert os.waitpid(child, 0)[1] == 0


PLAN = """
kernel.program @main(%x: i64[n]) requires (n >= 1 else "x is empty") {
  %c = kernel.dense "0x0700000000000000" : i64[1]
  %t = kernel.alloc : i64[n]
  %u = kernel.alloc at 0 : i64[n]
  %y = kernel.alloc : i64[n]
  kernel.launch @"llvm.first \\22"(%x, %c, %t)
  kernel.launch @second(%t, %c, %u)
  kernel.launch @second(%u, %c, %y)
  kernel.launch @count(%y) repeat bits(n)
  kernel.return %y
}
tile.func @count(%y: inout i64[n]) {
  %a = tile.load %y[0] : i64
  %b = tile.index round : i64
  %sum = tile.apply add %a, %b : i64
  tile.store %sum to %y[0]
}
""" + "".join(
    f"""tile.func @{name}(%x: in i64[n], %c: in i64[1], %y: out i64[n]) grid (g < n) {{
      %a = tile.load %x[n - 1 - g] : i64
      %b = tile.load %c[0] : i64
      %sum = tile.apply add %a, %b : i64
      tile.store %sum to %y[g]
    }}\n"""
    for name in ('"llvm.first \\22"', "second")
)


def test_a_plan_with_temporaries_constants_and_repeats():
    run, x = load(PLAN), np.arange(20)
    assert len(run.program.kernels) == 2
    assert run(x)[0].tolist() == [19 + 21 + (0 + 1 + 2 + 3 + 4), *(x[-2::-1] + 21)]
    assert len(run.profile(x)) == 4 and min(run.profile(x)) >= 0 < sum(run.profile(x))
    with pytest.raises(CauseAt, match="x is empty"):
        run(x[:0])


def test_code_for_another_machine_is_refused():
    other = "aarch64" if get_target("host").triple.startswith("x86") else "x86-64"
    module = lower(ADD_TO, other)
    with pytest.raises(CauseAt, match="lowered for"):
        cpu.build_program(module, get_target("host"))
    with pytest.raises(CauseAt, match="cannot run"):
        get_device("cpu").load(cpu.build_program(module, get_target(other)))
