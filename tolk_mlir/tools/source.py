"""A tool's input: reading a model or IR text, and reporting on places in it."""

from __future__ import annotations

import json
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.driver.text import decode, parse_module, read_file
from tolk_mlir.outcome import CauseAt, InvalidInput, Location, Phase, TolkError, cause_to_json
from tolk_mlir.support.location import diagnostic

STDIN = "<stdin>"

# Each line is  ".ending": ("module.under.tolk_mlir:function", "its extra").  The function takes the path, the
# arrays given by `--input` and the sizes given by `--size`, and returns a module. It may rename the arrays to
# the module's arguments, and remove those that it made constants. Any other file is IR text.
IMPORTERS: dict[str, tuple[str, str]] = {
    ".onnx": ("onnx:import_file", "onnx"),
    ".pt2": ("frontends.torch.exported:import_file", "torch"),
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
        if self._ending == ".tolk":
            raise refuse(f"{self.name} is a saved program, which has no IR: run it with tk.load")
        if self._text is None:
            self._text = (
                decode(sys.stdin.buffer.read(), STDIN) if self._path == "-" else read_file(Path(self._path))
            )
        return self._text

    def read(self, given: dict[str, Any], sizes: Mapping[str, int]) -> ModuleOp:
        return self.imported(given, sizes) if self.is_model else parse_module(self.text, self.name)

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
