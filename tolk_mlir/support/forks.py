"""Making `fork` safe at any moment. A child has only the forking thread, so no other may be holding a lock.

Compiling imports modules and fills caches, under locks that are Python's own. So a fork first waits for other
threads to leave their `compiling()` blocks, and then takes each lock that was given to `hold_during_fork`.

Hooks run in the reverse order of their registering. Those of `logging` and `concurrent.futures` take locks
that a compile may need in order to finish, so both are imported here, and take theirs only after the wait.
"""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401
import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

LONGEST_WAIT = 30.0
"""Seconds. By then a compile has made its imports, and a traced function may be waiting for this fork."""

_gate = threading.Condition()
_inside: dict[int, bool] = {}
"""The threads that are compiling, and whether each turned the collector off."""
_forking: set[int] = set()
_locks: list[Any] = []
_held: list[Any] = []


def hold_during_fork(lock: Any) -> None:
    _locks.append(lock)


@contextmanager
def compiling() -> Iterator[None]:
    """Holds forks back, and pauses the collector: IR is all cycles, so sweeping it frees nothing."""
    me = threading.get_ident()
    if me in _inside:
        yield
        return
    try:
        with _gate:
            _gate.wait_for(lambda: not _forking - {me}, LONGEST_WAIT)
            _inside[me] = gc.isenabled()
            gc.disable()
        yield
    finally:
        with _gate:
            if _inside.pop(me, False):
                gc.enable()
            _gate.notify_all()


def _before() -> None:
    _gate.acquire()
    _forking.add(threading.get_ident())
    _gate.wait_for(lambda: _inside.keys() <= _forking, LONGEST_WAIT)
    for lock in _locks:
        lock.acquire()
        _held.append(lock)


def _in_parent() -> None:
    while _held:
        _held.pop().release()
    _forking.discard(threading.get_ident())
    _gate.notify_all()
    _gate.release()


def _in_child() -> None:
    for thread in _inside.keys() - {threading.get_ident()}:
        if _inside.pop(thread):
            gc.enable()
    _forking.clear()
    _in_parent()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
