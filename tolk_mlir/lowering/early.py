"""LLVM compiles each kernel on a second thread, while Python lowers the next.

`tile-to-llvm` offers each function that it finishes, and `program.assemble` takes the code that is ready. So
the driver allows this for a module only if no pass comes between the two.

Only the locks and queues that are written in C are used. Ctrl-C can leave a `Condition` locked, and with it
a `Thread`, a `Future` or an executor.
"""

from __future__ import annotations

import _thread
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from llvmlite.binding import ffi
from xdsl.ir import Operation

from tolk_mlir.support.forks import hold_during_fork
from tolk_mlir.targets.description import Target

R = TypeVar("R")
Offered = str | Callable[[], R]
"""A function's text, or if LLVM has begun on that, what waits for its code."""

_SWITCH_SECONDS = 5e-5
"""A kernel takes some 20 calls of LLVM, and after each the thread waits this long for Python's lock."""

_LOCK = threading.Lock()
hold_during_fork(_LOCK)
_intervals: list[float] = []
"""The switch interval that each running thread found. The first is the user's."""


@contextmanager
def _switching_often() -> Iterator[None]:
    with _LOCK:
        _intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        with _LOCK:
            sys.setswitchinterval(_intervals.pop())


def _let_go_of_llvm() -> None:
    """Ctrl-C can also leave this thread holding llvmlite's lock, for which the other would wait for ever."""
    with suppress(RuntimeError):
        while True:
            ffi.lib._lock._lock.release()


class _Session:
    def __init__(self, target: Target, compile_text: Callable[[str, Target], bytes]) -> None:
        self.target, self.compile_text = target, compile_text
        self.offered: dict[Operation, tuple[str, SimpleQueue[bytes | Exception]]] = {}
        self.waiting: dict[Operation, bool] = {}
        """The function goes to whichever thread takes it out of here."""
        self.running = threading.Lock()

    def drain(self, started: SimpleQueue[None]) -> None:
        with self.running, _switching_often():
            started.put(None)
            while functions := list(self.waiting):
                for function in functions:
                    if self.waiting.pop(function, False):
                        text, outcome = self.offered[function]
                        try:
                            outcome.put(self.compile_text(text, self.target))
                        except Exception as error:
                            outcome.put(error)


_SESSIONS: dict[Operation | None, _Session] = {}


@contextmanager
def compiling(
    module: Operation, target: Target, compile_text: Callable[[str, Target], bytes]
) -> Iterator[None]:
    """Inside, the functions of `module` that are offered for `target` are compiled."""
    session = _Session(target, compile_text)
    try:
        _SESSIONS[module] = session
        yield
    finally:
        _SESSIONS.pop(module, None)
        session.waiting.clear()
        _let_go_of_llvm()
        with session.running:
            pass


def offer(function: Operation, target: Target, write: Callable[[], str]) -> None:
    """`write` gives the function's LLVM text."""
    if not (session := _SESSIONS.get(function.parent_op())) or session.target != target:
        return
    session.offered[function] = write(), SimpleQueue()
    session.waiting[function] = True
    if not session.running.locked():
        _let_go_of_llvm()
        # If no thread can be had, the function is taken back.
        with suppress(RuntimeError):
            _thread.start_new_thread(session.drain, (started := SimpleQueue[None](),))
            started.get()


def take(function: Operation) -> Offered[bytes] | None:
    if not (session := _SESSIONS.get(function.parent_op())) or function not in session.offered:
        return None
    text, outcome = session.offered[function]
    return text if session.waiting.pop(function, False) else partial(_code, outcome)


def _code(outcome: SimpleQueue[bytes | Exception]) -> bytes:
    _let_go_of_llvm()
    if isinstance(code := outcome.get(), Exception):
        raise code
    return code
