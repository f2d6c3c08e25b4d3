"""What `tolk-opt` and `tolk-run` share: input, output, `--set`, and errors as diagnostics."""

from __future__ import annotations

import argparse
import shutil
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from tolk_mlir import settings
from tolk_mlir.driver.compilation import NotCached
from tolk_mlir.driver.text import decode, read_file
from tolk_mlir.outcome import CauseAt, DeviceMemoryExhausted, InvalidInput, Location, Phase, TolkError
from tolk_mlir.support.location import diagnostic

STDIN = "<stdin>"


def refuse(detail: str) -> CauseAt:
    return CauseAt(Phase.IMPORT, InvalidInput("arguments", detail))


class Source:
    """The input, which is read once, as it may be a pipe."""

    def __init__(self, path: str) -> None:
        self.name = STDIN if path == "-" else path
        self._path = path
        self._text: str | None = None

    @property
    def text(self) -> str:
        if self._text is None:
            self._text = (
                decode(sys.stdin.buffer.read(), STDIN) if self._path == "-" else read_file(Path(self._path))
            )
        return self._text

    def report(self, kind: str, message: str, location: Location | None, tool: str) -> None:
        text = self._text if location and location.file == self.name else None
        prefix = "" if location else f"{tool}: "
        print(prefix + diagnostic(kind, message, location, text), file=sys.stderr)


def write_output(path: str, content: bytes) -> None:
    """A file is replaced whole or not at all, so it may also be the input."""
    if path == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
        return
    file = Path(path)
    try:
        if file.exists() and not file.is_file():
            file.write_bytes(content)
            return
        file = file.resolve()
        partial = file.with_name(f".tolk-{uuid4().hex}")
        try:
            partial.write_bytes(content)
            if file.exists():
                shutil.copymode(file, partial)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise refuse(f"cannot write {path}: {error.strerror}") from None


def add_common_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="bind a setting")
    add("--remarks", action="store_true", help="print the passes' remarks")
    add("--traceback", action="store_true", help="follow an error with its Python traceback")


def split_assignment(text: str, option: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise refuse(f"{option} takes NAME=VALUE, but got {text!r}")
    return name, value


def _bindings(assignments: Sequence[str]) -> dict[str, Any]:
    pairs = [split_assignment(assignment, "--set") for assignment in assignments]
    return {name: settings.lookup(name).read(text) for name, text in pairs}


def run_tool(tool: str, options: argparse.Namespace, source: Source, work: Callable[[], int]) -> int:
    """Runs `work` under the settings of `--set`, and reports whatever it raises as a diagnostic."""
    try:
        with settings.context(_bindings(options.set)):
            return work()
    except BrokenPipeError:
        raise
    except Exception as error:
        if isinstance(error, CauseAt | TolkError):
            source.report("error", str(error.cause), error.location, tool)
        elif isinstance(error, settings.SettingError | DeviceMemoryExhausted | MemoryError | NotCached):
            source.report("error", str(error) or "out of memory", None, tool)
        else:
            source.report("error", f"internal {error!r}; --traceback shows where", None, tool)
        if options.traceback:
            traceback.print_exc()
        return 1
