"""`--verify-diagnostics`: comments that say which diagnostics an input must draw, and on which lines.

    // expected-error {{part of the message}}       this line
    // expected-error @+1 {{...}}                   also @-2, @below, @above, and @unknown for no location
    // expected-remark-re {{a regular expression}}

An error that nothing expects fails, as does an expectation that nothing meets. Remarks need not be expected.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tolk_mlir.outcome import Location

_MARK = re.compile(r"\bexpected-(error|remark)")
_EXPECTATION = re.compile(_MARK.pattern + r"(-re)?\s*(?:@([+-]\d+|below|above|unknown))?\s*\{\{(.*)\}\}\s*$")


class Diagnostic(NamedTuple):
    kind: str
    message: str
    location: Location | None


def _line_meant(lines: Sequence[str], number: int, place: str | None) -> int | None:
    if place == "unknown":
        return None
    if place not in ("above", "below"):
        return number + int(place or 0)
    step = 1 if place == "below" else -1
    number += step
    while 0 < number <= len(lines) and lines[number - 1].lstrip().startswith("//"):
        number += step
    return number


def mismatches(text: str, name: str, drawn: Sequence[Diagnostic]) -> list[Diagnostic]:
    """Errors for every difference between what `text` expects and what it drew."""
    lines, left, problems = text.split("\n"), list(drawn), []
    for number, line in enumerate(lines, 1):
        if "//" not in line or not (mark := _MARK.search(line, line.index("//"))):
            continue
        here = Location(name, number, mark.start() + 1)
        if not (expectation := _EXPECTATION.match(line, mark.start())):
            problems.append(Diagnostic("error", "expected an optional @line, and then {{text}}", here))
            continue
        kind, is_pattern, place, wanted = expectation.groups()
        try:
            pattern = re.compile(wanted if is_pattern else re.escape(wanted))
        except re.error as error:
            problems.append(Diagnostic("error", f"bad regular expression: {error}", here))
            continue
        meant = _line_meant(lines, number, place)
        for found in left:
            at = found.location.line if found.location and found.location.file == name else None
            if (found.kind, at) == (kind, meant) and pattern.search(found.message):
                left.remove(found)
                break
        else:
            problems.append(Diagnostic("error", f'expected {kind} "{wanted}" was not produced', here))
    unexpected = [found._replace(message=f"unexpected error: {found.message}") for found in left]
    return [found for found in unexpected if found.kind == "error"] + problems
