"""Masked accesses for CPUs that have no instruction for them, or only a slow one.

LLVM would expand each into a branch for every lane, which is slow to run and slower still to compile.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tolk_mlir.lowering.builder import Builder, Value
from tolk_mlir.lowering.constants import spread
from tolk_mlir.lowering.types import I1, I64, Type, integer

_MOST_BITS = 64


def load(b: Builder, type_: Type, address: Value, mask: Value) -> Value:
    lanes, zero = type_.lanes, b.const(type_, 0)
    if mask.constant is not None:
        value = zero
        for piece in _pieces(spread(mask.constant, lanes)):
            part = b.load(type_.vector(len(piece)), b.offset(address, piece.start, type_.element))
            wide = b.shuffle(part, None, [lane % len(piece) for lane in range(lanes)])
            value = b.shuffle(value, wide, [lanes + lane if lane in piece else lane for lane in range(lanes)])
        return value

    def some() -> list[Value]:
        staging = b.alloca(type_)
        b.store(zero, staging)
        _copy_lanes(b, mask, type_.element, address, staging)
        return [b.load(type_, staging)]

    return b.branch(b.any(~mask), some, lambda: [b.load(type_, address)])[0]


def store(b: Builder, value: Value, address: Value, mask: Value, *, slow_instruction: bool) -> None:
    """AVX2's instruction is slow on AMD's cores, so it gets only the vectors that need it."""
    element = value.type.element
    if mask.constant is not None:
        for piece in _pieces(spread(mask.constant, value.type.lanes)):
            b.store(b.shuffle(value, None, piece), b.offset(address, piece.start, element))
        return

    def some() -> list[Value]:
        if slow_instruction:
            return b.intrinsic_effect("llvm.masked.store", [], value, address, mask)
        staging = b.alloca(value.type)
        b.store(value, staging)
        _copy_lanes(b, mask, element, staging, address)
        return []

    def every() -> list[Value]:
        b.store(value, address)
        return []

    b.branch(b.any(~mask), some, every)


def _pieces(flags: Sequence[int]) -> Iterator[range]:
    """The lanes that are set, as aligned runs whose lengths are powers of two."""
    start = 0
    while start < len(flags):
        size = start & -start or len(flags)
        while size > 1 and not all(flags[start : start + size]):
            size //= 2
        if flags[start]:
            yield range(start, start + size)
        start += size


def _copy_lanes(b: Builder, mask: Value, element: Type, source: Value, destination: Value) -> None:
    width = min(mask.type.lanes, _MOST_BITS)

    def copy_lowest(bits: Value, first: Value) -> tuple[Value, list[Value]]:
        lane = first + b.intrinsic("llvm.cttz", I64, bits, b.const(I1, False))
        b.store(b.load(element, b.offset(source, lane, element)), b.offset(destination, lane, element))
        rest = bits & bits - 1
        return b.ne(rest, 0), [rest, first]

    for first in range(0, mask.type.lanes, width):
        part = b.bitcast(b.shuffle(mask, None, range(first, first + width)), integer(width))
        bits = b.convert("zext", part, I64)
        b.repeat([bits, b.const(I64, first)], copy_lowest, b.ne(bits, 0))
