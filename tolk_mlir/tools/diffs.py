"""What a pass did to the text of a module. Lines that differ only in the numbers of values count as equal."""

from __future__ import annotations

import re
from collections.abc import Iterator
from difflib import SequenceMatcher

CONTEXT_LINES = 2
MOST_LINES = 20_000
"""Matching takes up to quadratic time, so a longer change is shown as all removed and all added."""

_NUMBER = re.compile(r"(?<=%)\d+\b|(?<=\^bb)\d+|(?<=\w)_\d+\b(?= =|,| :|$)")


def diff(before: str, after: str) -> Iterator[str]:
    """The lines of a unified diff. There are none if the texts are equal."""
    old, new = before.splitlines(), after.splitlines()
    keys = [[_NUMBER.sub("", line) for line in lines] for lines in (old, new)]
    if len(old) + len(new) > 2 * MOST_LINES and keys[0] != keys[1]:
        yield from (*(f"-{line}" for line in old), *(f"+{line}" for line in new))
        return
    # A change of operands alone is hidden among the numbers, so it is shown only if there is no other.
    matcher = SequenceMatcher(None, *(keys if keys[0] != keys[1] else (old, new)))
    for group in matcher.get_grouped_opcodes(CONTEXT_LINES) if old != new else ():
        yield f"@@ -{group[0][1] + 1} +{group[0][3] + 1} @@"
        for kind, start, end, new_start, new_end in group:
            if kind != "equal":
                yield from (f"-{line}" for line in old[start:end])
            yield from (f"{' ' if kind == 'equal' else '+'}{line}" for line in new[new_start:new_end])
