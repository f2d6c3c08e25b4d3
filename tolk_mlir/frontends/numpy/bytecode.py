"""The names that a function's code mentions, and what it does with them."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_TALLIES = (
    ["LOAD_CONST", "+="],
    ["LOAD_CONST", "COPY", "COPY", "BINARY_SUBSCR", "LOAD_CONST", "+="],
    ["append"],
)
"""What follows the load of a name in `calls += 1`, `calls[0] += 1` and `calls.append(...)`."""


class Names(NamedTuple):
    globals: frozenset[str]
    stored: frozenset[str]
    """The globals that it assigns to."""
    attributes: frozenset[str]
    read: frozenset[str]
    """Those of either kind, and of the closure, that are used for more than keeping a tally."""
    imports: frozenset[str]


def _word(step: dis.Instruction) -> str:
    if step.opname == "BINARY_OP":
        return step.argrepr
    return "append" if step.argval == "append" else step.opname.replace("SMALL_INT", "CONST")


@lru_cache(1024)
def names_in(code: CodeType) -> Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    words = list(map(_word, steps))

    def named_by(*opnames: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in opnames)

    # Text may be a name too, given to getattr or looked up in globals().
    strings = frozenset(item for item in code.co_consts if isinstance(item, str))
    used = named_by("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
    read = frozenset(
        step.argval
        for n, step in enumerate(steps, 1)
        if step.opname.startswith(("LOAD_", "IMPORT_")) and step.opname != "LOAD_CLOSURE"
        if isinstance(step.argval, str) and not any(words[n : n + len(t)] == t for t in _TALLIES)
    )
    found = Names(
        used | strings if "globals" in used else used,
        named_by("STORE_GLOBAL"),
        strings.union(code.co_names),
        read,
        named_by("IMPORT_NAME"),
    )
    inner = [names_in(item) for item in code.co_consts if isinstance(item, CodeType)]
    return Names(*(frozenset().union(*parts) for parts in zip(found, *inner, strict=True)))
