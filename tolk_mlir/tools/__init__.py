"""The command-line programs.

Importing the compiler reads the settings' variables, which may be malformed. So these entry points import it
only once they are ready to report that as one line.
"""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType


def _import(tool: str, *, own_process: bool) -> ModuleType:
    """Imports make many objects and no garbage, so the collector is spared them, then and at exit."""
    if not own_process:
        return import_module(f"tolk_mlir.tools.{tool}")
    gc.disable()
    module = import_module(f"tolk_mlir.tools.{tool}")
    gc.freeze()
    gc.enable()
    return module


def _main(tool: str, arguments: Sequence[str] | None) -> int:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # It was closed when the process began.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    try:
        import_module("tolk_mlir.settings")
    except ValueError as error:
        print(f"tolk-{tool}: error: {error}", file=sys.stderr)
        return 1
    try:
        status: int = _import(tool, own_process=arguments is None).main(arguments)
        sys.stdout.flush()
    except OSError as error:
        # Python flushes stdout again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 141
        print(f"tolk-{tool}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status


def tolk_opt(arguments: Sequence[str] | None = None) -> int:
    return _main("opt", arguments)


def tolk_run(arguments: Sequence[str] | None = None) -> int:
    return _main("run", arguments)


def tolk_reduce(arguments: Sequence[str] | None = None) -> int:
    return _main("reduce", arguments)
