"""Loads object files into this process with LLVM's ORC linker."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import llvmlite.binding as llvm

from tolk_mlir.outcome import BackendRejected, CauseAt, Phase, Severity
from tolk_mlir.support.forks import hold_during_fork

_LIBRARIES_PER_LINKER = 128
_serial = itertools.count()

# A child forked while another thread is inside LLVM would find its lock taken for ever.
hold_during_fork(llvm.ffi.lib._lock._lock)


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps 9 KB for each library that it ever held, so each serves only so many. They keep it
    alive.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def load_object(code: bytes, names: Iterable[str]) -> Any:
    """A library whose `library[name]` is an address, for each of `names`. The code lives as long as it
    does."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in names:
        builder.export_symbol(name)
    number = next(_serial)
    try:
        return builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"tolk{number}")
    except RuntimeError as error:
        cause = BackendRejected("orc", "dlopen", Severity.COMPILER_BUG, str(error).strip())
        raise CauseAt(Phase.BACKEND_LINK, cause) from None
