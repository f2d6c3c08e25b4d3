"""When a pass crashes or leaves invalid IR: where in its source, and a file that makes it do so again.

Nothing is kept while all goes well. After a crash the passes run once more, to catch the input of that one.
"""

from __future__ import annotations

import argparse
import io
import os
import shlex
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import TypeVar

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.artifact.report import REPORTS
from tolk_mlir.driver.pipeline import Step
from tolk_mlir.driver.stages import failed_pass
from tolk_mlir.driver.watching import Watcher, watching
from tolk_mlir.outcome import CauseAt, InvalidInput, Location, TolkError
from tolk_mlir.support import remarks
from tolk_mlir.support.location import raised_at
from tolk_mlir.tools.outputs import write_module
from tolk_mlir.tools.variant import variants

T = TypeVar("T")


def crashed_pass(error: Exception) -> Step | None:
    """A pass that refuses its input has not crashed."""
    if isinstance(error, CauseAt | TolkError):
        cause = error.cause
        if not (isinstance(cause, InvalidInput) and cause.check == "verify"):
            return None
    return failed_pass(error)


def place_in_pass(error: Exception, step: Step) -> Location | None:
    file = getattr(sys.modules.get(type(step.build()).__module__), "__file__", None)
    return raised_at(error, file) if file else None


class _Catcher(Watcher):
    def __init__(self, step: Step) -> None:
        self.name = step.name
        self.latest: ModuleOp | None = None
        self.input: ModuleOp | None = None

    def before(self, step: Step, module: ModuleOp) -> None:
        self.latest = module.clone() if step.name == self.name else None

    def failed(self, step: Step, module: ModuleOp) -> None:
        self.input = self.latest


def with_reproducer(compile_: Callable[[], T], options: argparse.Namespace) -> T:
    """Calls `compile_`. If a pass crashes, the error gets a note that names the reproducer."""
    try:
        return compile_()
    except Exception as error:
        if (step := crashed_pass(error)) and not getattr(options, "verify_diagnostics", False):
            catcher = _Catcher(step)
            with (
                suppress(Exception),
                watching(catcher, alone=True),
                remarks.collect(alone=True),
                REPORTS.collect(alone=True),
                redirect_stdout(io.StringIO()),
                redirect_stderr(io.StringIO()),
            ):
                compile_()
            if catcher.input is not None:
                error.add_note(_write(catcher.input, step, options))
        raise


def _write(module: ModuleOp, step: Step, options: argparse.Namespace) -> str:
    words = [word for file in options.load for word in ("--load", os.path.abspath(file))]
    for variant in filter(None, variants(options.shaping)):
        words += [word for text in variant.assignments for word in ("--set", text)]
    rest = " ".join(shlex.join([*words, "-p", str(step)]).splitlines())
    try:
        path = options.reproducer or os.path.join(tempfile.mkdtemp(prefix="tolk-crash-"), "reproducer.mlir")
        write_module(path, module, f"// RUN: tolk-opt %s {rest}\n", locations=True)
    except (CauseAt, OSError) as error:
        return f"there is no reproducer: {error}"
    return f"this reproduces it: tolk-opt {shlex.quote(path)} {rest}"
