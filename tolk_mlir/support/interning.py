"""A cache for results that are told apart by identity.

`functools.cache` lets two threads that miss at once each keep the result that it made.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache, wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def interned(function: Function) -> Function:
    """Equal arguments give one object, in every thread. Another may be made, and is then dropped."""
    made: dict[tuple[Hashable, ...], Any] = {}

    @wraps(function, updated=())
    def first(*arguments: Hashable) -> Any:
        return made.setdefault(arguments, function(*arguments))

    return cast(Function, cache(first))
