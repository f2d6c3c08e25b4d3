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


@lru_cache(1024)
def names_in(code: CodeType) -> Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    words = [
        step.argrepr
        if step.opname == "BINARY_OP"
        else step.argval
        if step.argval == "append"
        else step.opname
        for step in steps
    ]
    strings = {item for item in code.co_consts if isinstance(item, str)}
    found = Names(
        frozenset(
            step.argval for step in steps if step.opname.endswith("_GLOBAL") or step.opname == "LOAD_NAME"
        ),
        frozenset(step.argval for step in steps if step.opname == "STORE_GLOBAL"),
        frozenset(code.co_names) | strings,
        frozenset(
            step.argval
            for n, step in enumerate(steps, 1)
            if step.opname.startswith("LOAD_")
            and step.opname != "LOAD_CLOSURE"
            and isinstance(step.argval, str)
            if not any(words[n : n + len(tally)] == tally for tally in _TALLIES)
        ),
    )
    inner = [names_in(item) for item in code.co_consts if isinstance(item, CodeType)]
    return Names(*(frozenset().union(*parts) for parts in zip(found, *inner, strict=True)))
