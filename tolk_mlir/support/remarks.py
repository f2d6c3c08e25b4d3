"""Remarks: what a front end or a pass wants a user to know, when nothing is wrong.

    with remarks.collect() as found:
        remarks.emit("tolk-fuse", "kept in memory: three kernels read it", location)

A remark goes to every enclosing `collect` of the same thread or task, and nowhere if there is none.
"""

from __future__ import annotations

from typing import NamedTuple

from tolk_mlir.support.collectors import Channel
from tolk_mlir.support.location import Location, diagnostic


class Remark(NamedTuple):
    origin: str
    """The pass or front end that speaks."""
    message: str
    location: Location | None = None

    def __str__(self) -> str:
        return diagnostic("remark", f"{self.message} [{self.origin}]", self.location)


_REMARKS: Channel[Remark] = Channel("remarks")
collect = _REMARKS.collect


def emit(origin: str, message: str, location: Location | None = None) -> None:
    _REMARKS.deliver(Remark(origin, message, location))
