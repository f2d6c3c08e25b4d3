"""The tools' files: reading a model or IR text, reporting on places in it, and writing results."""

from __future__ import annotations

import json
import pkgutil
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.driver.text import decode, parse_module, print_module, read_file
from tolk_mlir.driver.weights import WeightsFile
from tolk_mlir.outcome import CauseAt, InvalidInput, Location, Phase, TolkError, cause_to_json
from tolk_mlir.support.files import replace_file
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


def write_output(path: str, content: bytes) -> None:
    """A file is replaced whole or not at all, so it may also be the input."""
    if path == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
        return
    try:
        replace_file(path, content)
    except OSError as error:
        raise refuse(f"cannot write {path}: {error.strerror}") from None


def make_folder(path: str) -> str:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise refuse(f"cannot make the folder {path}: {error.strerror}") from None
    return path


def weights_beside(path: str) -> WeightsFile:
    """For text that goes to `path`. It has no name unless that is a plain file."""
    file = Path(path)
    is_file = path != "-" and (file.is_file() or not file.exists()) and not file.is_symlink()
    return WeightsFile(f"{file.name}.safetensors" if is_file else "")


def write_text(path: str, text: str, weights: WeightsFile) -> None:
    if weights.name and weights.arrays:
        write_output(str(Path(path).with_name(weights.name)), weights.content())
    write_output(path, text.encode(errors="replace"))


def write_module(path: str, module: ModuleOp, heading: str = "", **printing: bool) -> None:
    weights = weights_beside(path)
    with weights.aside(module) if weights.name else nullcontext():
        write_text(path, heading + print_module(module, **printing), weights)
