"""Remarks: what a front end or a pass wants a user to know, when nothing is wrong.

    with remarks.collect() as found:
        remarks.emit("tolk-fuse", "kept in memory: three kernels read it", location)

A remark goes to every enclosing `collect` of the same thread or task, and nowhere if there is none.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from tolk_mlir.support.location import Location, diagnostic


class Remark(NamedTuple):
    origin: str
    """The pass or front end that speaks."""
    message: str
    location: Location | None = None

    def __str__(self) -> str:
        return diagnostic("remark", f"{self.message} [{self.origin}]", self.location)


_COLLECTORS: ContextVar[tuple[list[Remark], ...]] = ContextVar("remarks", default=())


def emit(origin: str, message: str, location: Location | None = None) -> None:
    for collector in _COLLECTORS.get():
        collector.append(Remark(origin, message, location))


@contextmanager
def collect() -> Iterator[list[Remark]]:
    found: list[Remark] = []
    token = _COLLECTORS.set((*_COLLECTORS.get(), found))
    try:
        yield found
    finally:
        _COLLECTORS.reset(token)
