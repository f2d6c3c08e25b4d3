"""What `tolk-opt` and `tolk-run` share: input, output, `--set`, and errors as diagnostics."""

from __future__ import annotations

import argparse
import json
import pkgutil
import shutil
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import settings
from tolk_mlir.artifact.report import REPORTS
from tolk_mlir.driver.compilation import NotCached
from tolk_mlir.driver.text import decode, read_file
from tolk_mlir.outcome import (
    CauseAt,
    DeviceMemoryExhausted,
    InvalidInput,
    Location,
    Phase,
    TolkError,
    cause_to_json,
)
from tolk_mlir.support.location import diagnostic

STDIN = "<stdin>"

# Each line is  ".ending": ("module.under.tolk_mlir:function", "its extra").  The function takes the path, the
# arrays given by `--input` and the sizes given by `--size`, and returns a module. It may rename the arrays to
# the module's arguments, and remove those that it made constants. Any other file is IR text.
IMPORTERS: dict[str, tuple[str, str]] = {
    ".onnx": ("onnx:import_file", "onnx"),
}


def refuse(detail: str) -> CauseAt:
    return CauseAt(Phase.IMPORT, InvalidInput("arguments", detail))


class Source:
    """The input, which is read once, as it may be a pipe."""

    def __init__(self, path: str) -> None:
        self.name = STDIN if path == "-" else path
        self._path = path
        self._ending = Path(path).suffix.lower()
        self.is_model = self._ending in IMPORTERS
        self._text: str | None = "" if self.is_model else None
        self.as_json = False

    @property
    def text(self) -> str:
        if self._text is None:
            self._text = (
                decode(sys.stdin.buffer.read(), STDIN) if self._path == "-" else read_file(Path(self._path))
            )
        return self._text

    def imported(self, given: dict[str, Any], sizes: Mapping[str, int]) -> ModuleOp:
        place, extra = IMPORTERS[self._ending]
        try:
            importer = pkgutil.resolve_name(f"tolk_mlir.{place}")
        except ModuleNotFoundError as error:
            raise refuse(
                f"a {self._ending} file needs {error.name}: pip install 'tolk-mlir[{extra}]'"
            ) from None
        module: ModuleOp = importer(Path(self._path), given, sizes)
        return module

    def report(self, kind: str, message: str, location: Location | None, tool: str, **more: Any) -> None:
        if self.as_json:
            print(
                json.dumps(
                    {"kind": kind, "message": message, "location": location and location._asdict(), **more}
                ),
                file=sys.stderr,
            )
            return
        text = self._text if location and location.file == self.name else None
        prefix = "" if location else f"{tool}: "
        print(prefix + diagnostic(kind, message, location, text), file=sys.stderr)

    def report_failure(self, error: CauseAt | TolkError, tool: str) -> None:
        cause = json.loads(cause_to_json(error.cause))
        self.report("error", str(error.cause), error.location, tool, phase=error.phase.name, cause=cause)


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
    add("--search-report", choices=("table", "json"), help="print what BEAM's search did, on stderr")
    add(
        "--json-errors",
        action="store_true",
        help="print an error as a line of JSON, with its phase and cause",
    )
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
    source.as_json = options.json_errors
    try:
        with settings.context(_bindings(options.set)), REPORTS.collect() as reports:
            try:
                return work()
            finally:
                for report in reports if options.search_report else ():
                    print(report.to_json() if options.search_report == "json" else report, file=sys.stderr)
    except BrokenPipeError:
        raise
    except Exception as error:
        if isinstance(error, CauseAt | TolkError):
            source.report_failure(error, tool)
        elif isinstance(error, settings.SettingError | DeviceMemoryExhausted | MemoryError | NotCached):
            source.report("error", str(error) or "out of memory", None, tool)
        else:
            source.report("error", f"internal {error!r}; --traceback shows where", None, tool)
        if options.traceback:
            traceback.print_exc()
        return 1
