"""`--trace`: a timeline in the Trace Event format, which ui.perfetto.dev opens."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.driver.pipeline import Step
from tolk_mlir.driver.runnable import Timing
from tolk_mlir.driver.watching import Watcher

_TRACKS = {"compiler": 1, "kernels": 2}


class Trace(Watcher):
    def __init__(self) -> None:
        self._origin = self._started = time.perf_counter()
        self._events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": name}}
            for name, number in _TRACKS.items()
        ]

    def _add(self, track: str, name: str, start: float, seconds: float, **facts: Any) -> None:
        when = {"ts": (start - self._origin) * 1e6, "dur": seconds * 1e6}
        self._events.append({"ph": "X", "name": name, "pid": 1, "tid": _TRACKS[track], **when, "args": facts})

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._add("compiler", name, start, time.perf_counter() - start)

    def before(self, step: Step, module: ModuleOp) -> None:
        self._started = time.perf_counter()

    def after(self, step: Step, module: ModuleOp, seconds: float) -> None:
        self._add("compiler", step.name, self._started, seconds, options=str(step))

    def add_launches(self, timings: Sequence[Timing]) -> None:
        """A device tells only how long each launch took, so they are laid end to end."""
        start = time.perf_counter()
        for kernel, seconds, operations, traffic in timings:
            self._add("kernels", kernel, start, seconds, operations=operations, bytes=traffic)
            start += seconds

    def content(self) -> bytes:
        return json.dumps({"traceEvents": self._events, "displayTimeUnit": "ms"}).encode()
