"""Sharing work among processes, as llvmlite holds one lock for the whole of a process.

The workers are fresh interpreters. `multiprocessing` would either fork, which hangs if another thread is
compiling, or run the user's script again. The caller starts on the work at once and a worker joins in when it
is ready, so a slow start delays nothing. Whatever a worker fails to deliver, the caller does itself.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any, TypeVar

from tolk_mlir import settings
from tolk_mlir.support.progress import progress

T = TypeVar("T")
R = TypeVar("R")


def _serve() -> None:
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    function, values = pickle.load(requests)
    settings.adopt(values)
    reply = None
    while True:
        pickle.dump(reply, replies)
        replies.flush()
        reply = function(pickle.load(requests))


def start_worker(new_session: bool = False, stderr: IO[bytes] | None = None) -> subprocess.Popen[bytes]:
    """Its first request is a function and a snapshot of the settings. It applies that to each later one."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr or subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=new_session,
    )


def exchange(worker: subprocess.Popen[bytes], request: object) -> Any:
    assert worker.stdin and worker.stdout
    pickle.dump(request, worker.stdin)
    worker.stdin.flush()
    return pickle.load(worker.stdout)


def map_in_processes(function: Callable[[T], R], items: Sequence[T], processes: int) -> list[R]:
    """`map`, in at most `processes` processes with the caller. Workers start with the caller's settings."""
    if processes < 2:
        return [function(item) for item in items]
    bar = progress("compiling", " kernels", len(items))
    waiting, greeting = deque(range(len(items))), (function, settings.snapshot())
    results: dict[int, R] = {}

    def drain(run: Callable[[T], R]) -> None:
        while True:
            try:
                position = waiting.popleft()
            except IndexError:
                return
            results[position] = run(items[position])
            bar.update()

    def feed(worker: subprocess.Popen[bytes], busy: threading.Lock) -> None:
        with suppress(OSError, EOFError, ValueError, pickle.PickleError):
            exchange(worker, greeting)
            with busy:
                drain(lambda item: exchange(worker, item))

    locks = [threading.Lock() for _ in range(min(processes, len(items)) - 1)]
    with bar, ExitStack() as stack:
        for busy in locks:
            worker = start_worker()
            feeder = threading.Thread(target=feed, args=(worker, busy))
            stack.enter_context(suppress(BrokenPipeError))
            stack.enter_context(worker)
            feeder.start()
            stack.callback(feeder.join)
            stack.callback(worker.kill)
        drain(function)
        for busy in locks:
            with busy:
                pass
    return [results[n] if n in results else function(item) for n, item in enumerate(items)]


if __name__ == "__main__":
    _serve()
