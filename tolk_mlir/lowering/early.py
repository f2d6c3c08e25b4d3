"""LLVM compiles each kernel on a second thread, while Python lowers the next.

`tile-to-llvm` offers each function that it finishes, and `program.assemble` takes the code that is ready. So
the driver allows this only if no pass comes between the two.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Self, TypeVar

from xdsl.ir import Operation

from tolk_mlir.support.forks import hold_during_fork
from tolk_mlir.targets.description import Target

R = TypeVar("R")
Offered = tuple[str, Future[R] | None]
"""A function's text, and its code unless LLVM has yet to begin on that."""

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


class Session(ExitStack):
    """Inside it, what is offered for `target` is compiled."""

    def __init__(self, target: Target, compile_text: Callable[[str, Target], bytes]) -> None:
        super().__init__()
        self.target, self.compile_text = target, compile_text
        self.offered: dict[Operation, tuple[str, Future[bytes]]] = {}

    def __enter__(self) -> Self:
        self.callback(_SESSION.reset, _SESSION.set(self))
        return self

    @cached_property
    def thread(self) -> ThreadPoolExecutor:
        self.enter_context(_switching_often())
        thread = ThreadPoolExecutor(1, "tolk-llvm")
        self.callback(thread.shutdown, cancel_futures=True)
        return thread


_SESSION: ContextVar[Session | None] = ContextVar("early", default=None)


def offer(function: Operation, target: Target, write: Callable[[], str]) -> None:
    """`write` gives the function's LLVM text."""
    if (session := _SESSION.get()) and session.target == target:
        text = write()
        # No thread can start once the interpreter is shutting down.
        with suppress(RuntimeError):
            session.offered[function] = text, session.thread.submit(session.compile_text, text, target)


def take(function: Operation) -> Offered[bytes] | None:
    if not (session := _SESSION.get()) or function not in session.offered:
        return None
    text, code = session.offered.pop(function)
    return text, None if code.cancel() else code
