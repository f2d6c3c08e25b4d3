"""The GPU's part of tile expansion: a workgroup for each task, whose threads hold a tile between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.dialects import llvm
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntAttr, IntegerAttr, UnitAttr, i8, i64
from xdsl.ir import Attribute, Operation

from tolk_mlir.algebra.index import ZERO, Condition, Index, minimum, product
from tolk_mlir.algebra.layout import WARP_LANES, Digit, Level
from tolk_mlir.dialects import staging, tile
from tolk_mlir.dialects.named import buffer_of
from tolk_mlir.lowering.backend import Backend, ScanStep, unsupported
from tolk_mlir.lowering.builder import Builder, Value
from tolk_mlir.lowering.expansion import Expansion
from tolk_mlir.lowering.indices import Indices
from tolk_mlir.lowering.nvptx import collectives, cores, fragments
from tolk_mlir.lowering.nvptx.epilogues import Epilogues
from tolk_mlir.lowering.nvptx.instructions import GLOBAL, SHARED, emit
from tolk_mlir.lowering.nvptx.matrices import MATRIX_ALIGNMENT
from tolk_mlir.lowering.nvptx.queues import Turns
from tolk_mlir.lowering.nvptx.tensor_maps import set_tensor_maps
from tolk_mlir.lowering.nvptx.transfers import Transfers, uses_tensor_map
from tolk_mlir.lowering.printer import KERNEL
from tolk_mlir.lowering.scans import Combine
from tolk_mlir.lowering.tiles import Tile
from tolk_mlir.lowering.types import I32, I64, PTR, Type, pointer
from tolk_mlir.targets.description import Target
from tolk_mlir.targets.gpu import GpuTarget

_TENSOR_MAP: dict[str, Attribute] = {
    "llvm.byval": llvm.LLVMArrayType(IntAttr(128), i8),
    "llvm.align": IntegerAttr(64, i64),
    # Without it the map is copied to local memory, where the copy engine cannot read it.
    "nvvm.grid_constant": UnitAttr(),
}


class NvptxBackend(Backend):
    INPUT_ALIGNMENT = OUTPUT_ALIGNMENT = SCRATCH_ALIGNMENT = 16

    def __init__(self, function: tile.FuncOp, sizes: Sequence[str], target: Target) -> None:
        assert isinstance(target, GpuTarget)
        self.function, self.target = function, target
        ops = list(function.body.walk())
        count, maps = len(function.block.args), sum(map(uses_tensor_map, ops))
        types = [*[pointer(GLOBAL)] * count, *[I64] * len(sizes), pointer(GLOBAL), *[PTR] * maps]
        b = self.b = Builder(function.sym_name.data, types, target=target)
        self.buffers, self.error = b.parameters[:count], b.parameters[count + len(sizes)]
        self.scratch = b.variable("tolk_shared", 0, SHARED, MATRIX_ALIGNMENT)
        self.indices = Indices(b, narrow_scalars=True)
        for name, value in zip(sizes, b.parameters[count:], strict=False):
            self.indices.symbol(name, value)

        self.workers = function.threads
        """The threads that hold tiles. Those of a producer come after them."""
        self.threads = self.workers + staging.PRODUCER_THREADS * any(
            isinstance(op, staging.ProducerOp) for op in ops
        )
        if target.starts_early:
            # Letting the next kernel in before this one ends was often slower, and never much faster.
            emit(b, "grid.wait")
        (self.thread,) = emit(b, "sreg", "tid.x")
        self.has_warpgroups = any(
            cores.core_of(op, target).warps > 1 for op in ops if isinstance(op, tile.DotOp) and op.core.data
        )
        if self.workers > 1:
            self.lane = self.indices.variable(self.thread & WARP_LANES - 1, Index.of(WARP_LANES))
        self.warp_number = self.thread >> 5
        if self.has_warpgroups:
            # This tells ptxas that all lanes agree, so that matrix descriptors stay in uniform registers.
            (self.warp_number,) = emit(b, "shfl", "idx", self.warp_number, 0)
        if self.workers > WARP_LANES:
            self.warp = self.indices.variable(self.warp_number, Index.of(self.workers // WARP_LANES))
        self.combines_in_loops = any(
            isinstance(op, tile.ReduceOp | tile.ScanOp) and op.parent_op() is not function for op in ops
        )
        self.clustered = any(isinstance(op, staging.QueueOp) and op.sharers.data is not None for op in ops)
        if self.clustered and product(extent for _, extent in function.grid.data) % staging.CLUSTER != 0:
            raise unsupported("cluster", "tasks that share a queue must come in pairs")
        taking = any(isinstance(op, staging.TakeTurnOp | staging.PassTurnOp) for op in ops)
        self.turns = Turns(self) if taking else None
        self._epilogues = Epilogues(function)
        self.transfers = Transfers(self, b.parameters[len(types) - maps :])

    def for_each_task(self, extents: Sequence[Index], body: Callable[[Sequence[Index]], None]) -> None:
        indices, most = self.indices, self.target.most_tasks
        (number,) = emit(self.b, "sreg", "ctaid.x")
        position = []
        for count, extent in enumerate(reversed(extents), 1):
            coordinate = number
            if count < len(extents):
                # The grid has under 2**31 tasks, so no extent of one that is launched needs more bits.
                length = indices.value(extent, I32)
                number = self.b.binary("udiv", coordinate, self.b.select(length > 0, length, 1))
                coordinate -= number * length
            position.append(
                indices.variable(coordinate, extent if extent.is_constant else minimum(extent, most))
            )
        body(position[::-1])

    def finish(self) -> llvm.FuncOp:
        self.transfers.finish()
        bounds = [("nvvm.reqntid", str(self.threads))]
        if self.turns:
            self.turns.finish()
        if self.clustered:
            # A workgroup's barriers must outlast its partner's last release.
            emit(self.b, "bar.cluster")
            bounds.append(("nvvm.cluster_dim", str(staging.CLUSTER)))
        if any(isinstance(op, staging.MatrixBase | staging.ProducerOp) for op in self.function.block.ops):
            # Otherwise ptxas spills accumulators to fit one more workgroup in, and ignores `setmaxnreg`.
            bounds.append(("nvvm.minctasm", "1"))
        function = self.b.finish(passthrough=bounds)
        function.attributes[KERNEL] = UnitAttr()
        maps = self.transfers.maps
        described = [DictionaryAttr({}) for _ in self.b.parameters]
        for argument in self.function.block.args:
            # Both make a load `ld.global.nc`, which may pass any store, but also `griddepcontrol.wait`.
            if buffer_of(argument).access == "in":
                names = ["llvm.noalias", *["llvm.readonly"] * (not self.target.starts_early)]
                described[argument.index] = DictionaryAttr(dict.fromkeys(names, UnitAttr()))
        described[len(described) - len(maps) :] = [DictionaryAttr(_TENSOR_MAP)] * len(maps)
        function.properties["arg_attrs"] = ArrayAttr(described)
        set_tensor_maps(function, maps)
        return function

    def load(self, type_: Type, address: Value, mask: Value | None, align: int) -> Value:
        b, element = self.b, type_.element
        if mask is None:
            return b.load(type_, address, align)

        def lane(number: int) -> Value:
            at, zero = b.offset(address, number, element), b.const(element, 0)
            return b.branch(b.extract(mask, number), lambda: [b.load(element, at)], [zero])[0]

        def singly() -> list[Value]:
            return [b.pack([lane(number) for number in range(type_.lanes)])]

        if align * 8 <= type_.bits:
            return singly()[0]
        return b.branch(~b.any(~mask), lambda: [b.load(type_, address, align)], singly)[0]

    def store(self, value: Value, address: Value, mask: Value | None, align: int, streaming: bool) -> None:
        b, type_ = self.b, value.type

        def whole() -> list[Value]:
            b.store(value, address, align)
            return []

        def singly() -> list[Value]:
            assert mask is not None
            for number in range(type_.lanes):
                with b.when(b.extract(mask, number)):
                    b.store(b.extract(value, number), b.offset(address, number, type_.element))
            return []

        if mask is None or align * 8 <= type_.bits:
            whole() if mask is None else singly()
        else:
            b.branch(~b.any(~mask), whole, singly)

    def load_once(self, type_: Type, address: Value, align: int) -> Value:
        if not type_.bits * type_.lanes == 128 <= 8 * align or address.type != pointer(GLOBAL):
            return super().load_once(type_, address, align)
        return self.b.bitcast(self.b.pack(emit(self.b, "ld.once", "", address)), type_)

    def writers(self, digits: Sequence[Digit]) -> Condition:
        spare = []
        for level, number, count in (
            (Level.LANE, self.lane, WARP_LANES),
            (Level.WARP, self.warp, self.workers // WARP_LANES),
        ):
            covered = 1
            for _, size, stride in sorted((d for d in digits if d.level is level), key=lambda d: d.stride):
                spare.append(number // covered % (stride // covered))
                covered = size * stride
            spare.append(number // covered if covered < count else ZERO)
        return tuple(-part for part in spare if part != 0)

    def barrier(self) -> None:
        if self.has_warpgroups:
            # `wgmma` reads shared memory by another path than the one that threads write it by.
            emit(self.b, "fence.proxy")
        if self.workers > WARP_LANES:
            emit(self.b, "bar", "sync", 0, self.workers)
        elif self.workers > 1:
            emit(self.b, "bar.warp")

    def across_threads(
        self,
        expansion: Expansion,
        values: list[Value],
        digits: Sequence[Digit],
        combine: Combine,
    ) -> list[Value]:
        return collectives.reduce(self, expansion, values, digits, combine)

    def scan_threads(
        self,
        expansion: Expansion,
        totals: list[Value],
        digit: Digit,
        below: Sequence[Digit],
        combine: Combine,
    ) -> tuple[list[ScanStep], list[Value]]:
        return collectives.scan(self, expansion, totals, digit, below, combine)

    def tensor_core(self, expansion: Expansion, op: tile.DotOp) -> Tile:
        return cores.multiply(self, expansion, op)

    def takes(self, expansion: Expansion, op: Operation) -> bool:
        if isinstance(op, tile.LoadOp):
            return cores.is_deferred(op) or isinstance(op.buffer.owner, staging.MatrixBase)
        if isinstance(op, tile.StoreOp):
            return isinstance(op.buffer.owner, staging.MatrixBase) or op.hint.data in ("boxed", "regrouped")
        return isinstance(op, tile.ApplyOp) and self._epilogues.takes(expansion, op)

    def expand(self, expansion: Expansion, op: Operation) -> None:
        if isinstance(op, tile.BarrierOp):
            self.barrier()
        elif isinstance(op, tile.EachOp):
            collectives.each(self, expansion, op)
        elif self.turns and isinstance(op, staging.TakeTurnOp):
            if not cores.takes_turn(op.prev_op, self.target):
                self.turns.take()
        elif self.turns and isinstance(op, staging.PassTurnOp):
            self.turns.pass_on()
        elif isinstance(op, tile.ApplyOp):
            expansion.tiles[op.result] = self._epilogues.expand(expansion, op)
        elif isinstance(op, tile.LoadOp) and cores.is_deferred(op):
            return
        elif isinstance(op, tile.StoreOp) and op.hint.data == "regrouped":
            fragments.store_regrouped(self, expansion, op)
        elif not self.transfers.expand(expansion, op):
            raise unsupported(op.name, f"{op.name} cannot be lowered for {self.target.name}")
