"""Masked accesses of consecutive elements on a CPU.

Where there is no instruction, LLVM would expand each into a branch for every lane, which is slow to run and
slower still to compile. Where there is one, we keep clear of two faults of LLVM 22:

- It aborts if it splits an access that is wider than a register, and finds one part's mask all set.
- An AVX2 mask counts by its sign bits, so LLVM may leave a lane that is off as 1. If it then finds the mask
  constant, it takes that lane for set, and reads it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tolk_mlir.lowering import shuffles
from tolk_mlir.lowering.builder import Builder, Value
from tolk_mlir.lowering.constants import spread
from tolk_mlir.lowering.types import F64, I1, I64, Type, integer

_MOST_BITS = 64


def _by_register(
    b: Builder, type_: Type, address: Value, mask: Value
) -> Iterator[tuple[range, Value, Value]]:
    """The lanes, address and mask of each register's worth."""
    width = min(type_.lanes, 8 * b.target.vector_bytes // type_.bits)
    for first in range(0, type_.lanes, width):
        lanes = range(first, first + width)
        yield lanes, b.offset(address, first, type_.element), b.shuffle(mask, None, lanes)


def load_by_instruction(b: Builder, type_: Type, address: Value, mask: Value) -> Value:
    parts = []
    for lanes, start, flags in _by_register(b, type_, address, mask):
        part = type_.vector(len(lanes))
        if flags.constant is None and "avx512vl" not in b.target.features:
            flags = _hidden(b, b.convert("sext", flags, integer(part.bits))) < 0
        parts += b.intrinsic_effect("llvm.masked.load", [part], start, flags, b.const(part, 0))
    return shuffles.concatenate(b, parts)


def _hidden(b: Builder, vector: Value) -> Value:
    """The same value, of which LLVM knows nothing."""
    size = vector.type.lanes * vector.type.bits
    held = b.bitcast(vector, F64.vector(size // 64))
    return b.bitcast(b.pure_asm("", "=x,0", held.type, held), vector.type)


def store_by_instruction(b: Builder, value: Value, address: Value, mask: Value) -> None:
    for lanes, start, flags in _by_register(b, value.type, address, mask):
        b.intrinsic_effect("llvm.masked.store", [], b.shuffle(value, None, lanes), start, flags)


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
            store_by_instruction(b, value, address, mask)
        else:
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
