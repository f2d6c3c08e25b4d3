"""IR to and from text. Every parsed op gets a location, and a parse error is a `CauseAt` with one."""

from __future__ import annotations

import bisect
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO, StringIO, TextIOWrapper
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import (
    Builtin,
    FileLineColLoc,
    IntAttr,
    ModuleOp,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Dialect, Operation, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.universe import XDSL_UNIVERSE
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Span
from xdsl.utils.mlir_lexer import MLIRTokenKind, StringLiteral

from tolk_mlir.dialects.locations import location_of as location_of
from tolk_mlir.driver.weights import load_weights
from tolk_mlir.outcome import CauseAt, InvalidInput, Location, Phase
from tolk_mlir.passes import multiverse
from tolk_mlir.support.files import replace_files
from tolk_mlir.support.limits import MOST_NESTING
from tolk_mlir.support.location import printable

# Each line is  "dialect": "module.under.tolk_mlir:Dialect".  Ours take the place of xDSL's of the same name.
DIALECTS = {
    "tolk": "dialects.tolk:Tolk",
    "kernel": "dialects.kernel:Kernel",
    "tile": "dialects.tile:Tile",
    "llvm": "dialects.llvm_extra:LLVM",
    "nvvm": "dialects.nvvm:Nvvm",
}


def new_context(*, plugins: bool = True, allow_unregistered: bool = False) -> Context:
    """Looking for plugins reads the metadata of every installed package, which is slow."""
    known = (multiverse() if plugins else XDSL_UNIVERSE).all_dialects
    ours = {name: partial(pkgutil.resolve_name, f"tolk_mlir.{place}") for name, place in DIALECTS.items()}
    context = Context(allow_unregistered=allow_unregistered)
    factories: dict[str, Callable[[], Dialect]] = {**known, **ours}
    for name, factory in factories.items():
        context.register_dialect(name, factory)
    return context


class _LocatingParser(Parser):
    def __init__(self, context: Context, text: str, name: str) -> None:
        super().__init__(context, text, name)
        self._file = StringAttr(name)
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self.open_ops: list[int] = []
        """Where each op that is being parsed starts."""

    def locate(self, position: int) -> Location:
        line = bisect.bisect_right(self._line_starts, position)
        return Location(self._file.data, line, position - self._line_starts[line - 1] + 1)

    def parse_optional_str_literal(self) -> str | None:
        # xDSL prints what is not ASCII with escapes, and reads that back as bytes: a file's name, for one.
        if self._current_token.kind is MLIRTokenKind.BYTES_LIT:
            with suppress(UnicodeDecodeError):
                text = StringLiteral.from_span(self._current_token.span).bytes_contents.decode()
                self._consume_token()
                return text
        return super().parse_optional_str_literal()

    def _register_ssa_definition(self, name: str, values: Sequence[SSAValue], span: Span) -> None:
        super()._register_ssa_definition(name, values, span)
        # xDSL takes `_1` for a suffix, and then fails to copy a value with the empty name that is left.
        if name.startswith("_") and re.fullmatch(r"(_\d+)+", name):
            for value in values:
                value.name_hint = None

    def _says_unknown(self) -> bool:
        return self.lexer.input.content[max(self.pos - 256, 0) : self.pos].rstrip().endswith("loc(unknown)")

    def parse_operation(self) -> Operation:
        if len(self.open_ops) > MOST_NESTING:
            self.raise_error(f"regions may nest at most {MOST_NESTING} deep")
        self.open_ops.append(self.pos)
        op = super().parse_operation()
        _, line, column = self.locate(self.open_ops.pop())
        if isinstance(op.location, UnknownLoc) and not self._says_unknown():
            op.location = FileLineColLoc(self._file, IntAttr(line), IntAttr(column))
        return op


def parse_module(text: str, name: str = "<text>", context: Context | None = None) -> ModuleOp:
    """Parses, and does not verify. Weights are looked for in the folder of `name`."""
    if re.fullmatch(r"(?:\s|//[^\n]*+)*+", text):
        return ModuleOp([])
    parser = None
    try:
        parser = _LocatingParser(context or new_context(), text, printable(name))
        module = parser.parse_module()
        load_weights(module, Path(name).parent)
        return module
    except ParseError as error:
        _, line, column = error.span.get_location()
        location, message = Location(name, line, column), error.msg
        if parser and message.startswith("values used but not defined"):
            used = re.search(re.escape(message.partition("[")[2].split(",")[0].rstrip("]")) + r"\b", text)
            location = parser.locate(used.start()) if used else location
    except Exception as error:
        # An op's own parser, or an attribute's verifier, may raise anything at text that it did not expect.
        if parser is None or (isinstance(error, CauseAt) and error.location):
            raise
        location = parser.locate(parser.open_ops[-1] if parser.open_ops else parser.pos)
        message = "the IR is nested too deeply" if isinstance(error, RecursionError) else str(error)
        message = message or type(error).__name__
    raise CauseAt(Phase.IMPORT, InvalidInput("syntax", message), location)


def decode(content: bytes, name: str) -> str:
    try:
        return TextIOWrapper(BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        detail = f"{name} is not UTF-8 text (byte {error.start})"
        raise CauseAt(Phase.IMPORT, InvalidInput("file", detail)) from None


def read_file(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as error:
        raise CauseAt(Phase.IMPORT, InvalidInput("file", f"cannot read {path}: {error.strerror}")) from None


def write_files(contents: Mapping[str, bytes | bytearray]) -> None:
    try:
        replace_files(contents)
    except OSError as error:
        detail = f"cannot write {error.filename}: {error.strerror}"
        raise CauseAt(Phase.IMPORT, InvalidInput("file", detail)) from None


class _Printer(Printer):
    def print_string_literal(self, string: str) -> None:
        # xDSL prints a character at a time, which for a module with locations is most of the work.
        if string.isascii() and string.isprintable() and '"' not in string and "\\" not in string:
            self.print_string(f'"{string}"')
        else:
            super().print_string_literal(string)


def print_module(module: Operation, *, generic: bool = False, locations: bool = False) -> str:
    stream = StringIO()
    printer = _Printer(stream, print_generic_format=generic, print_debuginfo=locations)
    printer.print_op(module)
    printer.print_metadata([Builtin])
    return stream.getvalue().rstrip("\n") + "\n"
