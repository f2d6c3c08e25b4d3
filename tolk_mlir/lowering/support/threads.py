"""The thread pool.

A step's tasks are cut into chunks, and each thread is dealt a run of them, so that from one step to the next
it tends to meet the data that is in its own cache. A thread that runs out claims chunks from the others'
runs. The caller is thread 0, and waits only for chunks that have been claimed: never for a thread to wake. A
caller that finds the pool in use works alone.

A thread's queue is one word, `epoch << 32 | end << 16 | next`. Its worker waits for the epoch to change. A
claim is an exchange of the whole word, so a late worker can take nothing from a step that it was not asked to
join.
"""

from __future__ import annotations

from tolk_mlir.artifact.support import FORGET_THREADS, MOST_THREADS, Step
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.support.unit import Procedure, Unit
from tolk_mlir.lowering.types import I32, I64, PTR

RUN_STEP = "run_step"

_LINE = 128
"""Words that different threads write are this far apart."""
_BUSY, _WORKERS, _EPOCH, _LAST_USED = range(4)
_KERNEL, _TASKS, _THREADS, _CHUNKS, _SCRATCH_BYTES, _SLOTS, _SCRATCH, _ERROR = range(16, 24)
_DONE = 2 * _LINE
_QUEUES = 3 * _LINE
_POOL_BYTES = _QUEUES + MOST_THREADS * _LINE
_EPOCH_HALF = 4
_ASLEEP = 8
"""From a 32-bit word that is waited on, to the one that says whether its waiter is asleep."""

_SPIN_NANOSECONDS = 50_000
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129


def _pool(b: Procedure) -> Value:
    return b.variable("pool", _POOL_BYTES, align=_LINE)


def _queue(b: Procedure, thread: Value) -> Value:
    return b.offset(_pool(b), thread * _LINE + _QUEUES)


def _futex(b: Procedure, word: Value, operation: int, value: Value | int) -> None:
    b.do("syscall", 202 if b.target.triple.startswith("x86") else 98, word, operation, value, 0)


def _wake(b: Procedure, word: Value) -> None:
    with b.when(b.ne(b.load(I32, b.offset(word, _ASLEEP), ordering="seq_cst"), 0)):
        _futex(b, word, _FUTEX_WAKE, 1)


def define_threads(unit: Unit) -> None:
    with unit.define("await_change", [PTR, I32], I32) as b:
        _await_change(b)
    with unit.define("work", [I64, I64]) as b:
        _work(b)
    with unit.define("worker", [I64], PTR) as b:
        (thread,) = b.parameters

        def serve(epoch: Value) -> tuple[Value, list[Value]]:
            epoch = b.invoke("await_change", I32, b.offset(_queue(b, thread), _EPOCH_HALF), epoch)
            b.do("work", thread, b.convert("zext", epoch, I64))
            return b.true, [epoch]

        b.repeat([b.const(I32, 0)], serve)
        b.ret(b.null())
    with unit.define(RUN_STEP, [PTR, PTR, PTR, PTR]) as b:
        _run_step(b)
    with unit.define(FORGET_THREADS, []) as b:
        b.do("memset", _pool(b), 0, _POOL_BYTES)


def _await_change(b: Procedure) -> None:
    """Spins only briefly, so as not to stall the threads of other libraries."""
    word, old = b.parameters
    deadline = b.now() + _SPIN_NANOSECONDS

    def poll() -> tuple[Value, list[Value]]:
        value = b.load(I32, word, ordering="seq_cst")
        with b.when(b.ne(value, old)):
            b.ret(value)
        if b.target.triple.startswith("x86"):
            b.intrinsic_effect("llvm.x86.sse2.pause", [])
        with b.when(b.now() > deadline):
            b.atomic("xchg", b.offset(word, _ASLEEP), b.const(I32, 1))
            _futex(b, word, _FUTEX_WAIT, b.convert("zext", old, I64))
            b.atomic("xchg", b.offset(word, _ASLEEP), b.const(I32, 0))
        return b.true, []

    b.repeat([], poll)
    b.ret(old)


def _work(b: Procedure) -> None:
    thread, epoch = b.parameters
    pool = _pool(b)
    threads = b.load(I64, b.offset(pool, _THREADS, I64), ordering="monotonic")

    def run(chunk: Value) -> None:
        tasks, chunks = b.get(pool, _TASKS), b.get(pool, _CHUNKS)
        begin, end = (b.binary("udiv", edge * tasks, chunks) for edge in (chunk, chunk + 1))
        scratch = b.offset(b.get(pool, _SCRATCH, PTR), thread * b.get(pool, _SCRATCH_BYTES))
        b.do(b.get(pool, _KERNEL, PTR), b.get(pool, _SLOTS), begin, end, scratch, b.get(pool, _ERROR))

    def claim(turn: Value, finished: Value) -> tuple[Value, list[Value]]:
        queue = _queue(b, b.binary("urem", thread + turn, threads))
        word = b.load(I64, queue, ordering="seq_cst")
        available = b.eq(word >> 32, epoch) & (word & 0xFFFF < word >> 16 & 0xFFFF)
        (claimed,) = b.branch(available, lambda: b.compare_exchange(queue, word, word + 1)[1:], [available])
        with b.when(claimed):
            run(word & 0xFFFF)
        turn = b.select(available, turn, turn + 1)
        return turn < threads, [turn, finished + b.convert("zext", claimed, I32)]

    _, finished = b.repeat([b.word(0), b.const(I32, 0)], claim)
    with b.when(b.ne(finished, 0)):
        b.atomic("add", b.offset(pool, _DONE), finished)
        _wake(b, b.offset(pool, _DONE))


def _run_step(b: Procedure) -> None:
    step, slots, scratch, error = b.parameters
    pool, threads, chunks = _pool(b), b.get(step, Step.THREADS), b.get(step, Step.CHUNKS)
    busy, done = b.offset(pool, _BUSY, I64), b.offset(pool, _DONE)
    (alone,) = b.branch(threads > 1, lambda: [b.ne(b.atomic("xchg", busy, b.word(1)), 0)], [b.true])
    with b.when(alone):
        b.do(b.get(step, Step.KERNEL, PTR), slots, 0, b.get(step, Step.TASKS), scratch, error)
        b.ret()

    # The run of a thread that could not be started is claimed by the others.
    def start(thread: Value) -> None:
        b.invoke("pthread_create", I32, b.alloca(I64), 0, b.address_of("worker"), thread)
        b.put(pool, _WORKERS, thread)

    b.loop(b.get(pool, _WORKERS) + 1, threads, start)
    epoch = (b.get(pool, _EPOCH) + 1) & 0xFFFFFFFF
    b.atomic("xchg", b.offset(pool, _THREADS, I64), threads)
    for field, value in (
        (_EPOCH, epoch),
        (_KERNEL, b.get(step, Step.KERNEL)),
        (_TASKS, b.get(step, Step.TASKS)),
        (_CHUNKS, chunks),
        (_SCRATCH_BYTES, b.get(step, Step.SCRATCH)),
        (_SLOTS, slots),
        (_SCRATCH, scratch),
        (_ERROR, error),
    ):
        b.put(pool, field, value)
    b.store(b.const(I32, 0), done)
    wakes = b.ne(b.get(step, Step.WAKES), 0) | (b.now() - b.get(pool, _LAST_USED) < _SPIN_NANOSECONDS)

    def deal(thread: Value) -> None:
        first, end = (b.binary("udiv", edge * chunks, threads) for edge in (thread, thread + 1))
        b.atomic("xchg", _queue(b, thread), epoch << 32 | end << 16 | first)
        with b.when(wakes):
            _wake(b, b.offset(_queue(b, thread), _EPOCH_HALF))

    def wait(finished: Value) -> tuple[Value, list[Value]]:
        finished = b.invoke("await_change", I32, done, finished)
        return finished < b.convert("trunc", chunks, I32), [finished]

    b.each(threads, deal)
    b.do("work", 0, epoch)
    b.repeat([b.const(I32, 0)], wait)
    b.put(pool, _LAST_USED, b.now())
    b.atomic("xchg", busy, b.word(0))
