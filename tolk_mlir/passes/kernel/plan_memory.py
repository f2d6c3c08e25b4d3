"""Give each temporary a byte offset in the arena. Those that are never live together share memory.

A temporary lives from the first launch that takes it to the last. Those of static size are packed into the
smallest gap that fits. Each of the others takes a free slot that is proved large enough, or else a new one,
and the slots follow the static part. A program whose temporaries all have offsets is left as it is.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.index import ZERO, Index, ceil_div
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.artifact.program import ALIGNMENT
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import IndexAttr
from tolk_mlir.dialects.functions import tensor_of


class _StaticArena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []
        """The start and end of each, in order."""

    def take(self, size: int) -> int:
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= size]
        if fitting:
            start, end = gap = min(fitting, key=lambda gap: gap[1] - gap[0])
            place = self._gaps.index(gap)
            self._gaps[place : place + 1] = [(start + size, end)] * (start + size < end)
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def release(self, start: int, size: int) -> None:
        end, place = start + size, bisect(self._gaps, (start, start))
        if place < len(self._gaps) and self._gaps[place][0] == end:
            end = self._gaps.pop(place)[1]
        if place and self._gaps[place - 1][1] == start:
            place -= 1
            start = self._gaps.pop(place)[0]
        self._gaps.insert(place, (start, end))


class _SymbolicArena:
    def __init__(self) -> None:
        self._size = ZERO
        self._free: dict[Index, list[Index]] = {}
        """The starts of the free slots of each size."""
        self._sizes: dict[Index, Index] = {}
        self._ranges = Ranges()

    def take(self, size: Index) -> Index:
        for room in (size, *self._free):
            if self._free.get(room) and self._ranges.nonnegative(room - size):
                return self._free[room].pop()
        start = self._size
        self._sizes[start] = size
        self._size += _aligned(size)
        return start

    def release(self, start: Index) -> None:
        self._free.setdefault(self._sizes[start], []).append(start)


def _aligned(size: Index) -> Index:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def _bytes(value: SSAValue) -> Index:
    tensor = tensor_of(value)
    return tensor.size * tensor.dtype.itemsize


def _events(program: kernel.ProgramOp, temporaries: list[SSAValue]) -> Iterator[tuple[bool, SSAValue]]:
    """Whether each life begins or ends, in order. The buffers of one launch are all live together."""
    ours = set(temporaries)
    launches = [op for op in program.block.ops if isinstance(op, kernel.LaunchOp)]
    last: dict[SSAValue, Operation] = {buffer: op for op in launches for buffer in op.operands}
    begun: set[SSAValue] = set()
    for launch in launches:
        buffers = [buffer for buffer in dict.fromkeys(launch.operands) if buffer in ours]
        yield from ((True, buffer) for buffer in buffers if buffer not in begun)
        begun.update(buffers)
        yield from ((False, buffer) for buffer in buffers if last[buffer] is launch)


def _plan(program: kernel.ProgramOp, temporaries: list[SSAValue], share: bool) -> dict[SSAValue, Index]:
    static, symbolic = _StaticArena(), _SymbolicArena()
    fixed: dict[SSAValue, int] = {}
    slots: dict[SSAValue, Index] = {}
    for begins, buffer in _events(program, temporaries):
        size = _bytes(buffer)
        if size == 0 or not (begins or share):
            continue
        if size.is_constant and begins:
            fixed[buffer] = static.take(int(_aligned(size)))
        elif size.is_constant:
            static.release(fixed[buffer], int(_aligned(size)))
        elif begins:
            slots[buffer] = symbolic.take(size)
        else:
            symbolic.release(slots[buffer])
    return {
        buffer: slots[buffer] + static.size if buffer in slots else Index.of(fixed.get(buffer, 0))
        for buffer in temporaries
    }


@dataclass(frozen=True)
class PlanMemoryPass(ModulePass):
    name = "kernel-plan-memory"

    share: bool = True
    """Whether temporaries that are not live at once may share memory."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for program in op.ops:
            if not isinstance(program, kernel.ProgramOp):
                continue
            returned = set(program.returned)
            allocs = [
                each
                for each in program.block.ops
                if isinstance(each, kernel.AllocOp) and each.result not in returned
            ]
            if any(alloc.offset.data is None for alloc in allocs):
                offsets = _plan(program, [alloc.result for alloc in allocs], self.share)
                for alloc in allocs:
                    alloc.offset = IndexAttr.new(offsets[alloc.result])
