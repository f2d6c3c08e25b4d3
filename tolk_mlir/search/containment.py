"""Running a job in a process that may die of it.

An LLVM abort, a segfault, a hang or a runaway allocation in a candidate ends only its worker, and comes back
as a `Classified` failure. Workers are kept between jobs, and end when their parent does. They are in a
session of their own, so that Ctrl-C reaches only the parent, which then stops them.
"""

from __future__ import annotations

import os
import pickle
import resource
import signal
import subprocess
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tolk_mlir import settings
from tolk_mlir.outcome import (
    BackendRejected,
    Classified,
    ExecutionEffect,
    Failure,
    Fatal,
    Ok,
    Phase,
    Provenance,
    Severity,
    protect,
)
from tolk_mlir.support.workers import exchange, start_worker


@dataclass(frozen=True)
class Job:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    phase: Phase
    seconds: float
    """After which it has hung."""
    values: Any
    """The settings of whoever asked."""

    def attempt(self) -> Ok[Any] | Failure:
        return protect(
            lambda: self.function(*self.arguments), phase=self.phase, provenance=Provenance.CANDIDATE
        )


_is_worker = False


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """End a worker if the block takes longer. No handler is run, so native code is ended too."""
    outer = signal.setitimer(signal.ITIMER_REAL, seconds)[0] if _is_worker else None
    try:
        yield
    finally:
        if outer is not None:
            signal.setitimer(signal.ITIMER_REAL, outer)


def work(job: Job) -> Ok[Any] | Failure:
    """What a worker does with each job."""
    global _is_worker
    if not _is_worker:
        _is_worker = True
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        for kind, most in ((resource.RLIMIT_DATA, memory), (resource.RLIMIT_CORE, 0)):
            soft, hard = resource.getrlimit(kind)
            resource.setrlimit(kind, (most if soft == resource.RLIM_INFINITY else min(soft, most), hard))
    settings.adopt(job.values)
    with deadline(job.seconds):
        result = job.attempt()
    if isinstance(result, Fatal):
        if isinstance(result.exception, MemoryError):
            return _death(job, "crash", "it ran out of memory")
        result.exception.add_note(
            "In a worker:\n" + "".join(traceback.format_tb(result.exception.__traceback__))
        )
    return result


def _death(job: Job, stage: str, how: str) -> Classified:
    severity = Severity.EXPECTED if stage == "timeout" else Severity.COMPILER_BUG
    backend, doing = ("llvm", "compiling") if job.phase.is_compile_side else ("device", "running")
    cause = BackendRejected(backend, stage, severity, f"a candidate's worker was lost while {doing}: {how}")
    return Classified(job.phase, cause, ExecutionEffect.WRITES_MAY_HAVE_OCCURRED)


class _Workers:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.idle: dict[bool, list[subprocess.Popen[bytes]]] = {True: [], False: []}
        """Those that compile are apart from the one that times, which holds the buffers and the device."""
        self.alive: set[subprocess.Popen[bytes]] = set()

    def take(self, compiles: bool) -> subprocess.Popen[bytes]:
        with self.lock:
            if self.idle[compiles]:
                return self.idle[compiles].pop()
            worker = start_worker(new_session=True)
            self.alive.add(worker)
        exchange(worker, (work, settings.snapshot()))
        return worker

    def end(self, worker: subprocess.Popen[bytes]) -> int:
        self.alive.discard(worker)
        worker.kill()
        with suppress(BrokenPipeError), worker:
            pass
        return worker.returncode


_WORKERS = _Workers()
os.register_at_fork(after_in_child=_WORKERS.__init__)  # type: ignore[misc]


def run_contained(job: Job) -> Ok[Any] | Failure:
    """What an executor is given to run, in any thread or process of any machine."""
    worker = _WORKERS.take(job.phase.is_compile_side)
    try:
        result: Ok[Any] | Failure = exchange(worker, job)
    except (OSError, EOFError, ValueError, pickle.UnpicklingError):
        with suppress(subprocess.TimeoutExpired):
            worker.wait(1)
        status = _WORKERS.end(worker)
        if status == -signal.SIGALRM:
            return _death(job, "timeout", "it took too long")
        return _death(
            job, "crash", signal.strsignal(-status) or "" if status < 0 else f"exit status {status}"
        )
    # After a fault in a kernel, a GPU is of no use to that process.
    if isinstance(result, Classified) and result.execution_effect is ExecutionEffect.WRITES_MAY_HAVE_OCCURRED:
        _WORKERS.end(worker)
    else:
        _WORKERS.idle[job.phase.is_compile_side].append(worker)
    return result


def stop_workers() -> None:
    """End this process's workers, busy or not."""
    with _WORKERS.lock:
        idle = [worker for workers in _WORKERS.idle.values() for worker in workers]
        _WORKERS.idle = {True: [], False: []}
        for worker in list(_WORKERS.alive):
            # The thread that waits for a busy one ends it, on finding its pipe closed.
            _WORKERS.end(worker) if worker in idle else worker.kill()
