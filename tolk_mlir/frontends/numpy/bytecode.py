"""The names that a function's code mentions, and what it does with them."""

from __future__ import annotations

import dis
import re
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_TALLIES = (
    ["LOAD_CONST", "+="],
    ["LOAD_CONST", "COPY", "COPY", "BINARY_SUBSCR", "LOAD_CONST", "+="],
    ["append"],
)
"""What follows the load of a name in `calls += 1`, `calls[0] += 1` and `calls.append(...)`."""
_TYPE_TEST = re.compile(r"\btype(?: \w+)+? \)((?: \w+)+) (?:is|==)")
_SPELLINGS = {"CALL": ")", "IS_OP": "is", "COMPARE_OP": "==", "CONTAINS_OP": "=="}


class Names(NamedTuple):
    globals: frozenset[str]
    stored: frozenset[str]
    """The globals that it assigns to."""
    attributes: frozenset[str]
    read: frozenset[str]
    """Those of either kind, and of the closure, that are used for more than keeping a tally."""
    tallied: frozenset[str]
    imports: frozenset[str]
    types: frozenset[str]
    """What `type(x)` is compared with."""
    identities: frozenset[str]
    """What stands on the right of an `is`, other than a constant."""


def _word(step: dis.Instruction) -> str:
    if step.opname == "BINARY_OP":
        return step.argrepr
    return "append" if step.argval == "append" else step.opname.replace("SMALL_INT", "CONST")


def _spelling(step: dis.Instruction) -> str:
    """Enough of a step to find comparisons in the text of them all."""
    if step.opname in ("PRECALL", "PUSH_NULL") or step.opname.startswith("BUILD_"):
        return ""
    if step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST":
        return " ".join(step.argval) if isinstance(step.argval, tuple) else str(step.argval)
    return _SPELLINGS.get(step.opname, ";")


@lru_cache(1024)
def names_in(code: CodeType) -> Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    words = list(map(_word, steps))

    def named_by(*opnames: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in opnames)

    # Text may be a name too, given to getattr or looked up in globals().
    strings = frozenset(item for item in code.co_consts if isinstance(item, str))
    used = named_by("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
    loads = [
        (step.argval, any(words[n : n + len(tally)] == tally for tally in _TALLIES))
        for n, step in enumerate(steps, 1)
        if step.opname.startswith(("LOAD_", "IMPORT_")) and step.opname != "LOAD_CLOSURE"
        if isinstance(step.argval, str)
    ]
    text = " ".join(filter(None, map(_spelling, steps)))
    found = Names(
        used | strings if "globals" in used else used,
        named_by("STORE_GLOBAL"),
        strings.union(code.co_names),
        frozenset(name for name, is_tally in loads if not is_tally),
        frozenset(name for name, is_tally in loads if is_tally),
        named_by("IMPORT_NAME"),
        frozenset(" ".join(_TYPE_TEST.findall(text)).split()),
        frozenset(re.findall(r"(\w+) is\b", text)),
    )
    inner = [names_in(item) for item in code.co_consts if isinstance(item, CodeType)]
    return Names(*(frozenset().union(*parts) for parts in zip(found, *inner, strict=True)))
