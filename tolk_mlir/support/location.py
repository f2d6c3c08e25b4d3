"""A place in a user's file, as plain data, and the way a message about one is shown."""

from __future__ import annotations

import linecache
import traceback
from typing import NamedTuple


class Location(NamedTuple):
    """Lines and columns count from 1."""

    file: str
    line: int
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


def raised_at(error: BaseException, file: str) -> Location | None:
    """The innermost place in the Python source `file` that `error` came through."""
    if isinstance(error, SyntaxError) and error.filename == file:
        return Location(file, error.lineno or 1, error.offset or 1)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return Location(file, frames[-1].lineno or 1, (frames[-1].colno or 0) + 1) if frames else None


def printable(path: str) -> str:
    """A file's name need not be UTF-8, and IR text must be."""
    return path.encode(errors="backslashreplace").decode()


def diagnostic(kind: str, message: str, location: Location | None, source: str | None = None) -> str:
    """`file:line:col: kind: message`, then the line with a caret under the column.

    The line comes from `source`, the text of the location's file, or else from the file itself.
    """
    if location is None:
        return f"{kind}: {message}"
    linecache.checkcache(location.file)
    lines = linecache.getlines(location.file) if source is None else source.split("\n")
    head = f"{location}: {kind}: {message}"
    if not 0 < location.line <= len(lines):
        return head
    line, column = lines[location.line - 1].rstrip("\r\n"), max(location.column - 1, 0)
    # A constant written in hex makes one line of megabytes.
    start = max(column - 160, 0)
    indent = "".join(letter if letter == "\t" else " " for letter in line[start:column])
    return f"{head}\n{line[start : start + 240]}\n{indent}^"
