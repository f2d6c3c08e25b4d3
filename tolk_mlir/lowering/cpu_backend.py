"""The CPU's part of tile expansion: one thread with no lanes or warps, which runs a range of tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.dialects import llvm
from xdsl.ir import Operation

from tolk_mlir.algebra.index import Index, product
from tolk_mlir.artifact.program import ALIGNMENT
from tolk_mlir.dialects import tile
from tolk_mlir.lowering import cpu_masks
from tolk_mlir.lowering.backend import Backend, unsupported
from tolk_mlir.lowering.builder import Builder, Value
from tolk_mlir.lowering.expansion import Expansion
from tolk_mlir.lowering.indices import Indices
from tolk_mlir.lowering.types import I32, I64, PTR, Type
from tolk_mlir.targets.description import Target


class CpuBackend(Backend):
    INPUT_ALIGNMENT = 1
    OUTPUT_ALIGNMENT = SCRATCH_ALIGNMENT = ALIGNMENT

    def __init__(self, function: tile.FuncOp, sizes: Sequence[str], target: Target) -> None:
        if function.threads > 1:
            raise unsupported(
                "threads", f"@{function.sym_name.data} has lane or warp digits, which a CPU lacks"
            )
        b = self.b = Builder(function.sym_name.data, [PTR, I64, I64, PTR, PTR], target=target)
        slots, self._begin, self._end, self.scratch, self.error = b.parameters
        self.buffers = [b.load(PTR, b.offset(slots, slot, I64)) for slot in range(len(function.block.args))]
        self.indices = Indices(b, narrow_scalars=False)
        for slot, name in enumerate(sizes, len(self.buffers)):
            self.indices.symbol(name, b.load(I64, b.offset(slots, slot, I64)))
        self._streamed = False

    def for_each_task(self, extents: Sequence[Index], body: Callable[[Sequence[Index]], None]) -> None:
        b, indices, begin, end = self.b, self.indices, self._begin, self._end
        if not extents:
            with b.when(begin < end):
                body(())
            return
        *outer, last = extents
        if not outer:
            b.loop(begin, end, lambda task: body([indices.variable(task, last)]))
            return

        # The last variable gets a loop of its own, so that the divisions are done once a row.
        def row(task: Value) -> tuple[Value, list[Value]]:
            length = indices.value(last, I64)
            number = b.binary("udiv", task, length)
            first = task - number * length
            stop = b.intrinsic("llvm.smin", I64, length, first + end - task)
            coordinates = indices.ranges.unravel(indices.variable(number, product(outer)), outer)
            position = [
                indices.variable(indices.value(c, I64), e) for c, e in zip(coordinates, outer, strict=True)
            ]
            b.loop(
                first, stop, lambda column: body([*position, indices.variable(column, last)]), nonempty=True
            )
            following = task + stop - first
            return following < end, [following]

        b.repeat([begin], row, begin < end)

    def finish(self) -> llvm.FuncOp:
        # On x86, nothing else orders non-temporal stores before the pool's report that the task is done.
        if self._streamed and self.b.target.triple.startswith("x86"):
            self.b.intrinsic_effect("llvm.x86.sse.sfence", [])
        return self.b.finish()

    def load(self, type_: Type, address: Value, mask: Value | None, align: int) -> Value:
        if mask is None:
            return self.b.load(type_, address, align)
        if not self.masks(type_.element):
            return cpu_masks.load(self.b, type_, address, mask)
        return cpu_masks.load_by_instruction(self.b, type_, address, mask)

    def store(self, value: Value, address: Value, mask: Value | None, align: int, streaming: bool) -> None:
        if mask is not None:
            if self._has_mask_registers(value.type):
                cpu_masks.store_by_instruction(self.b, value, address, mask)
            else:
                cpu_masks.store(self.b, value, address, mask, slow_instruction=self.masks(value.type))
            return
        size = value.type.lanes * value.type.bits // 8
        streaming = streaming and 16 <= min(size, self.b.target.vector_bytes) <= align
        self._streamed |= streaming
        self.b.store(value, address, align, nontemporal=streaming)

    def masks(self, element: Type) -> bool:
        return self._has_mask_registers(element) or (element.bits >= 32 and "avx2" in self.b.target.features)

    def _has_mask_registers(self, element: Type) -> bool:
        return ("avx512bw" if element.bits < 32 else "avx512vl") in self.b.target.features

    def gathers(self, element: Type) -> bool:
        # Where there is no such instruction, LLVM's own expansion compiles faster than ours would.
        return True

    def gather(self, type_: Type, addresses: Value, mask: Value) -> Value:
        return super().gather(type_, *self._unmasked(type_.element, addresses, mask))

    def scatter(self, value: Value, addresses: Value, mask: Value) -> None:
        super().scatter(value, *self._unmasked(value.type.element, addresses, mask))

    def _unmasked(self, element: Type, addresses: Value, mask: Value) -> tuple[Value, Value]:
        """Where a mask would cost a branch for each lane, masked lanes go to a zero on the stack instead."""
        if mask.constant is not None or (element.bits >= 32 and self._has_mask_registers(element)):
            return addresses, mask
        spare = self.b.alloca(element)
        self.b.store(self.b.const(element, 0), spare)
        return self.b.select(mask, addresses, spare), self.b.const(mask.type, True)

    def prefetch(self, address: Value) -> None:
        read, keep_in_all_caches, data = (self.b.const(I32, flag) for flag in (0, 3, 1))
        self.b.intrinsic_effect("llvm.prefetch", [], address, read, keep_in_all_caches, data)

    def expand(self, expansion: Expansion, op: Operation) -> None:
        if not isinstance(op, tile.BarrierOp):
            super().expand(expansion, op)
