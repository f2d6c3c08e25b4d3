"""A table of bytes by key: the most recently used in this process's memory, in front of the disk."""

from __future__ import annotations

import threading
from collections import OrderedDict

from tolk_mlir import settings
from tolk_mlir.cache.disk import open_disk
from tolk_mlir.cache.identity import sources_are_current
from tolk_mlir.support.forks import hold_during_fork

MEMORY_BYTES = 64 << 20

_LOCK = threading.Lock()
hold_during_fork(_LOCK)


class Table:
    def __init__(self, name: str) -> None:
        self.name = name
        self._memory: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0

    def get(self, key: str, *, on_disk: bool) -> bytes | None:
        payload = self._memory.get(key)
        if payload is None and on_disk and settings.CACHELEVEL.value > 0:
            payload = open_disk().get(f"{self.name}-{key}")
        if payload is not None:
            self._remember(key, payload)
        return payload

    def put(self, key: str, payload: bytes, *, on_disk: bool) -> None:
        self._remember(key, payload)
        if on_disk and settings.CACHELEVEL.value > 0 and sources_are_current():
            open_disk().put(f"{self.name}-{key}", payload)

    def forget(self) -> None:
        """Empties the memory, and leaves the disk."""
        with _LOCK:
            self._memory.clear()
            self._bytes = 0

    def _remember(self, key: str, payload: bytes) -> None:
        with _LOCK:
            self._bytes += len(payload) - len(self._memory.pop(key, b""))
            self._memory[key] = payload
            while self._bytes > MEMORY_BYTES:
                self._bytes -= len(self._memory.popitem(last=False)[1])


GRAPHS = Table("graphs")
SCHEDULES = Table("schedules")
PROGRAMS = Table("programs")
TORCH = Table("torch")
