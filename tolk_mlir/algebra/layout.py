"""How the elements along one dimension of a tile are spread over the hardware.

A layout belongs to a *dimension*, and a tile's layout is that of its dimensions together. It lists digits,
most significant first; an element's coordinate is the number that its digits spell. So the columns of a CPU's
6x64 register tile, and the rows and columns of an `mma.m16n8k16` accumulator held by each of four warps, are

    j = [register 4, vector 16]                 j = 16*register + element
    m = [warp 4, register 2, lane 8 by 4]       m = 16*warp + 8*register + (lane floordiv 4)
    n = [lane 4, vector 2]                      n = 2*(lane mod 4) + element

A `lane` or `warp` digit `size by stride` is `(id floordiv stride) mod size` of the thread's lane or warp
number. A tile that lacks a dimension is the same in all threads that differ only in that dimension's digits.
So broadcasting moves no data, and no layout is ever converted: a tile changes layout by going through a
buffer. Within one tile, at most one dimension has a `vector` digit, and no two digits use the same lane or
warp bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

WARP_LANES = 32


class Level(Enum):
    VECTOR = "vector"
    REGISTER = "register"
    LANE = "lane"
    WARP = "warp"

    @property
    def is_thread(self) -> bool:
        return self in (Level.LANE, Level.WARP)


class Digit(NamedTuple):
    level: Level
    size: int
    stride: int = 1

    def __str__(self) -> str:
        return f"{self.level.value} {self.size}" + (f" by {self.stride}" if self.stride != 1 else "")


Layout = tuple[Digit, ...]


def layout_size(layout: Layout, level: Level | None = None) -> int:
    """The elements along the dimension, or the part of that which `level` accounts for."""
    return math.prod(digit.size for digit in layout if level in (None, digit.level))


def thread_count(layouts: Iterable[Layout]) -> int:
    """The threads in a workgroup with these dimensions: whole warps, or 1 if none has a thread digit."""
    digits = [digit for layout in layouts for digit in layout if digit.level.is_thread]
    warps = [digit.size * digit.stride for digit in digits if digit.level is Level.WARP]
    return WARP_LANES * math.lcm(*warps) if digits else 1


def layout_threads(layouts: Iterable[Layout]) -> int:
    """How many threads hold different parts of a tile with these dimensions."""
    return math.prod(digit.size for layout in layouts for digit in layout if digit.level.is_thread)


def layout_fault(layouts: Iterable[Layout]) -> str | None:
    """Why dimensions with these layouts cannot form one tile, if they cannot."""
    digits: list[Digit] = []
    for layout in layouts:
        if any(digit.level is Level.VECTOR for digit in layout[:-1]):
            return "a vector digit must be the last of its dimension"
        digits += layout
    for digit in digits:
        span = digit.size * digit.stride
        if digit.size < 1 or digit.stride < 1:
            return f"'{digit}' is not positive"
        if digit.stride != 1 and not digit.level.is_thread:
            return f"'{digit}' has a stride, which only lane and warp digits take"
        if digit.level in (Level.VECTOR, Level.LANE) and span & (span - 1):
            return f"'{digit}' is not a power of two"
        if digit.level is Level.LANE and span > WARP_LANES:
            return f"'{digit}' needs more than the {WARP_LANES} lanes of a warp"
    if sum(digit.level is Level.VECTOR for digit in digits) > 1:
        return "two dimensions of one tile have a vector digit"
    for level in (Level.LANE, Level.WARP):
        used = sorted((d for d in digits if d.level is level and d.size > 1), key=lambda d: d.stride)
        for low, high in pairwise(used):
            if high.stride % (low.size * low.stride):
                return f"'{low}' and '{high}' overlap"
    return None
