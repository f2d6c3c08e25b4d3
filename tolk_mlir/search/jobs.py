"""Where candidates are compiled and timed: in the caller, in its workers, or by a user's executor."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from tolk_mlir import settings
from tolk_mlir.outcome import Failure, Ok, Phase
from tolk_mlir.search.containment import Job, run_contained, stop_workers

_EXECUTOR: ContextVar[Executor | None] = ContextVar("executor", default=None)
_ONE_SEARCH = [threading.Lock()]
"""Two searches at once would time each other."""
os.register_at_fork(after_in_child=lambda: _ONE_SEARCH.__setitem__(0, threading.Lock()))


@contextmanager
def on(executor: Executor) -> Iterator[None]:
    """Searches in the block compile and time on `executor`, whose machines have this one's hardware."""
    token = _EXECUTOR.set(executor)
    try:
        yield
    finally:
        _EXECUTOR.reset(token)


class Jobs:
    def __init__(self, executor: Executor | None, seconds: float) -> None:
        self._executor, self._seconds = executor, seconds

    def map(
        self, phase: Phase, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]
    ) -> list[Ok[Any] | Failure]:
        """All the calls are over when it returns, so that nothing runs beside a timing."""
        jobs = [Job(function, arguments, phase, self._seconds, settings.snapshot()) for arguments in calls]
        if self._executor is None:
            return [job.attempt() for job in jobs]
        futures = [self._executor.submit(run_contained, job) for job in jobs]
        try:
            return [future.result() for future in futures]
        except BaseException:
            for future in futures:
                future.cancel()
            raise


@contextmanager
def open_jobs(seconds: float) -> Iterator[Jobs]:
    """`seconds` is the most that one job may take. No worker outlives the block."""
    with ExitStack() as stack:
        stack.enter_context(_ONE_SEARCH[0])
        executor = _EXECUTOR.get()
        if executor is None and settings.PARALLEL.value:
            stack.callback(stop_workers)
            executor = stack.enter_context(ThreadPoolExecutor(settings.PARALLEL.value))
        stack.callback(stop_workers)
        yield Jobs(executor, seconds)
