"""Code that arrives at the llvm stage is compiled in another process.

LLVM ends its process for much that its verifier accepts: an intrinsic or an atomic that the target lacks, a
bad constraint, an enormous type. `tile-to-llvm` emits none of that, but text may hold anything.
"""

from __future__ import annotations

import pickle
import resource
import signal
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar
from weakref import WeakSet

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import settings
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase, located
from tolk_mlir.support.limits import MOST_LLVM_SECONDS
from tolk_mlir.support.workers import exchange, start_worker

R = TypeVar("R")

OUR_OWN: WeakSet[ModuleOp] = WeakSet()
"""The modules whose every function `tile-to-llvm` made, in this process."""


def _attempt(compile_text: Callable[[str], R], seconds: int, text: str) -> R | CauseAt:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return compile_text(text)
    except CauseAt as error:
        return error


def compile_apart(
    module: ModuleOp, texts: Mapping[str, str], compile_text: Callable[[str], R]
) -> dict[str, R]:
    """The code for each function's text. If LLVM gives up on one, its words become a refusal there."""
    places = {getattr(op.properties.get("sym_name"), "data", None): location_of(op) for op in module.ops}
    codes = {}
    with tempfile.TemporaryFile() as log, start_worker(stderr=log) as worker:
        try:
            exchange(worker, (partial(_attempt, compile_text, MOST_LLVM_SECONDS), settings.snapshot()))
            for name, text in texts.items():
                with located(places[name]):
                    try:
                        codes[name] = code = exchange(worker, text)
                    except (EOFError, pickle.UnpicklingError):
                        status = worker.wait()
                        log.seek(0)
                        words = log.readline(300).decode(errors="replace").strip() or f"status {status}"
                        why = f"it takes over {MOST_LLVM_SECONDS} s" if status == -signal.SIGPROF else words
                        detail = f"LLVM cannot compile @{name}: {why}"
                        raise CauseAt(Phase.BACKEND_COMPILE, InvalidInput("llvm", detail)) from None
                    if isinstance(code, CauseAt):
                        raise code
        finally:
            worker.kill()
    return codes
