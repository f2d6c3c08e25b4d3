"""Things that a compilation has to tell, gathered by whoever is listening."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")


class Channel(Generic[T]):
    """An item goes to every enclosing `collect` of the same thread or task, and nowhere if there is none."""

    def __init__(self, name: str) -> None:
        self._collectors: ContextVar[tuple[list[T], ...]] = ContextVar(name, default=())

    def deliver(self, item: T) -> None:
        for collector in self._collectors.get():
            collector.append(item)

    @contextmanager
    def collect(self, *, alone: bool = False) -> Iterator[list[T]]:
        """With `alone`, the enclosing collectors hear nothing."""
        found: list[T] = []
        token = self._collectors.set((found,) if alone else (*self._collectors.get(), found))
        try:
            yield found
        finally:
            self._collectors.reset(token)
