"""Watching passes as they run, for printing, timing and checking the IR between them.

    with watching(MyWatcher()):
        tk.compile("model.mlir")

While anything watches, the passes run even for a program that is in the cache. Passes that a pass itself
runs, as the search does, are not seen.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from tolk_mlir import settings
from tolk_mlir.support import debug

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tolk_mlir.driver.pipeline import Step


class Watcher:
    """Its methods must not change the module."""

    def before(self, step: Step, module: ModuleOp) -> None:
        """The pass is about to run."""

    def after(self, step: Step, module: ModuleOp, seconds: float) -> None:
        """The pass has run, and what it made has passed any verification that was due."""

    def failed(self, step: Step, module: ModuleOp) -> None:
        """The pass has raised, or left invalid IR."""


_WATCHERS: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())


def watchers() -> tuple[Watcher, ...]:
    return _WATCHERS.get()


@contextmanager
def watching(*added: Watcher, alone: bool = False) -> Iterator[None]:
    """With `alone`, those that were already watching see nothing."""
    token = _WATCHERS.set(added if alone else (*watchers(), *added))
    try:
        yield
    finally:
        _WATCHERS.reset(token)


def is_watched() -> bool:
    """Whether the user asks to see or check what the passes make, so that they must run even on a hit."""
    checked = settings.SPEC.value >= 2 or settings.CHECK_OOB.value
    return checked or settings.DEBUG.value >= debug.SCHEDULES or bool(watchers())
