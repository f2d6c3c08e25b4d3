"""Aligned memory that is recycled, because faulting in fresh pages costs more than most kernels do.

Large blocks that are freed wait in a list, the latest first, and the oldest are given back once it is too
long. A block's header lies just before it. Every caller holds Python's GIL, which is the list's lock.
"""

from __future__ import annotations

from tolk_mlir.artifact.program import ALIGNMENT
from tolk_mlir.artifact.support import ALLOCATOR
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.support.unit import Procedure, Unit
from tolk_mlir.lowering.types import I32, I64, PTR

MALLOC, _CALLOC, _REALLOC, FREE = ALLOCATOR

_NEXT, _CAPACITY, _ORIGINAL = -1, -2, -3
_HEADER_BYTES = 24
_LARGE = 32 << 10
_MOST_BLOCKS = 256
_HUGE = 4 << 20
_PAGE = 4096
_MADV_HUGEPAGE = 14


def _head(b: Procedure) -> Value:
    """A block of no size, whose successor is the first in the list."""
    return b.offset(b.variable("free_blocks", 8), 8)


def define_allocator(unit: Unit) -> None:
    with unit.define("trim", [I64]) as b:
        _trim(b)
    with unit.define(MALLOC, [I64, I64], PTR) as b:
        _malloc(b)
    with unit.define(FREE, [I64, PTR]) as b:
        limit, block = b.parameters
        with b.when(b.is_null(block)):
            b.ret()
        capacity = b.get(block, _CAPACITY)
        with b.when((capacity < _LARGE) | (capacity > limit)):
            b.do("free", b.get(block, _ORIGINAL))
            b.ret()
        b.put(block, _NEXT, b.get(_head(b), _NEXT))
        b.put(_head(b), _NEXT, block)
        b.do("trim", limit)
    with unit.define(_CALLOC, [I64, I64, I64], PTR) as b:
        limit, count, size = b.parameters
        block = b.invoke(MALLOC, PTR, limit, count * size)
        with b.when(~b.is_null(block)):
            b.do("memset", block, 0, count * size)
        b.ret(block)
    with unit.define(_REALLOC, [I64, PTR, I64], PTR) as b:
        limit, old, size = b.parameters
        block = b.invoke(MALLOC, PTR, limit, size)
        with b.when(~b.is_null(block) & ~b.is_null(old)):
            capacity = b.get(old, _CAPACITY)
            b.do("memcpy", block, old, b.select(size < capacity, size, capacity))
            b.do(FREE, limit, old)
        b.ret(block)


def _trim(b: Procedure) -> None:
    def visit(previous: Value, room: Value, count: Value) -> tuple[Value, list[Value]]:
        block = b.get(previous, _NEXT, PTR)
        with b.when(b.is_null(block)):
            b.ret()
        left = room - b.get(block, _CAPACITY)
        dropped = (left < 0) | (count >= _MOST_BLOCKS)
        with b.when(dropped):
            b.put(previous, _NEXT, b.get(block, _NEXT))
            b.do("free", b.get(block, _ORIGINAL))
        return b.true, [b.select(dropped, previous, block), left, count + 1]

    b.repeat([_head(b), b.parameters[0], b.word(0)], visit)


def _malloc(b: Procedure) -> None:
    _, size = b.parameters

    def visit(previous: Value) -> tuple[Value, list[Value]]:
        block = b.get(previous, _NEXT, PTR)
        with b.when(~b.is_null(block)), b.when(b.compare("ule", b.get(block, _CAPACITY) - size, size >> 1)):
            b.put(previous, _NEXT, b.get(block, _NEXT))
            b.ret(block)
        return ~b.is_null(block), [block]

    def retry() -> list[Value]:
        b.do("trim", 0)
        return [b.invoke("malloc", PTR, padded)]

    b.repeat([_head(b)], visit, size >= _LARGE)
    # Eight capacities to each doubling, so that a size that grows from call to call still finds a block.
    spare = (b.word(-1) >> b.intrinsic("llvm.ctlz", I64, size | 1, ~b.true)) >> 4
    capacity = size | spare
    padded = capacity + ALIGNMENT + _HEADER_BYTES
    original = b.invoke("malloc", PTR, padded)
    (original,) = b.branch(b.is_null(original), retry, [original])
    with b.when(b.is_null(original)):
        b.ret(original)
    start = (b.address(original) + _HEADER_BYTES + ALIGNMENT - 1) & -ALIGNMENT
    with b.when(size >= _HUGE):
        b.invoke("madvise", I32, (start + _PAGE) & -_PAGE, size - _PAGE, _MADV_HUGEPAGE)
    block = b.convert("inttoptr", start, PTR)
    b.put(block, _CAPACITY, capacity)
    b.put(block, _ORIGINAL, original)
    b.ret(block)
