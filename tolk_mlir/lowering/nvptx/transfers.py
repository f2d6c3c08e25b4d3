"""The ops of `dialects.staging`: shared matrices, `cp.async`, and the copy engine with its queues."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from xdsl.ir import BlockArgument, Operation, SSAValue

from tolk_mlir.algebra.boxes import CHUNK, LARGEST_BOX, Box, box_of, moves_whole
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, Index, ceil_div
from tolk_mlir.algebra.layout import WARP_LANES, Level, layout_size
from tolk_mlir.artifact.program import TensorMap
from tolk_mlir.dialects import staging, tile
from tolk_mlir.dialects.named import buffer_of, named_of
from tolk_mlir.lowering.backend import unsupported
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.expansion import Expansion
from tolk_mlir.lowering.nvptx.instructions import emit
from tolk_mlir.lowering.nvptx.matrices import MATRIX_ALIGNMENT, MatrixAccess, SharedMatrix
from tolk_mlir.lowering.nvptx.queues import BARRIER_BYTES, Queue, split_roles
from tolk_mlir.lowering.tiles import Dimensions, Register
from tolk_mlir.lowering.types import I32
from tolk_mlir.passes.tile.share_matrices import holds_rounded
from tolk_mlir.targets.gpu import FRAGMENT_COLUMNS, FRAGMENT_ROWS, STORE_BOX, STORE_SLOTS, outbox_bytes

if TYPE_CHECKING:
    from tolk_mlir.lowering.nvptx.backend import NvptxBackend


def uses_tensor_map(op: Operation) -> bool:
    if isinstance(op, staging.CopyOp):
        return isinstance(op.target.owner, staging.QueueOp)
    return isinstance(op, tile.StoreOp) and op.hint.data == "boxed"


class Transfers:
    def __init__(self, backend: NvptxBackend, parameters: Sequence[Value]) -> None:
        self.backend, self.b, self.indices = backend, backend.b, backend.indices
        self.maps: list[TensorMap] = []
        self._parameters = parameters
        self._matrices: dict[SSAValue, SharedMatrix] = {}
        self._queues: dict[SSAValue, Queue] = {}
        self._outbox: Value | None = None

    def expand(self, expansion: Expansion, op: Operation) -> bool:
        """Whether the op is one of ours."""
        match op:
            case staging.MatrixBase():
                self._declare(expansion, op)
            case staging.CopyOp():
                (self._send if uses_tensor_map(op) else self._copy)(expansion, op)
            case staging.CommitOp():
                emit(self.b, "cp.async.commit")
            case staging.WaitOp():
                emit(self.b, "cp.async.wait", str(op.pending.data))
            case staging.ProducerOp():
                self._produce(expansion, op)
            case staging.ReceiveOp():
                self._queue(op.queue).receive()
            case staging.ReleaseOp():
                self._queue(op.queue).release()
            case tile.StoreOp() if uses_tensor_map(op):
                self._store_boxed(expansion, op)
            case tile.LoadOp() | tile.StoreOp():
                self._access(expansion, op)
            case _:
                return False
        return True

    def finish(self) -> None:
        if self._outbox is not None:
            emit(self.b, "bulk.wait", "0.read")

    def matrix(self, buffer: SSAValue) -> SharedMatrix:
        matrix = self._matrices[buffer]
        if not isinstance(buffer.owner, staging.QueueOp):
            return matrix
        return replace(matrix, base=matrix.base + self._queue(buffer).received * _slot_bytes(matrix))

    def _queue(self, buffer: SSAValue) -> Queue:
        if buffer not in self._queues:
            raise unsupported("queue", "a queue must be declared before the producer, and used after it")
        return self._queues[buffer]

    def _is_first_lane(self) -> Value:
        return self.indices.test((-self.backend.lane,))[0]

    def _allocate(self, expansion: Expansion, size: int, alignment: int) -> Value:
        expansion.scratch = ceil_div(expansion.scratch, alignment) * alignment
        return self.b.convert("ptrtoint", expansion.allocate(DType.U8, Index.of(size)).base, I32)

    def _declare(self, expansion: Expansion, op: staging.MatrixBase) -> None:
        _, dtype, (rows, columns) = buffer_of(op.result)
        matrix = SharedMatrix(self.indices, self.b.const(I32, 0), int(rows), int(columns), dtype.itemsize)
        base = self._allocate(expansion, _slot_bytes(matrix) * op.slots, MATRIX_ALIGNMENT)
        self._matrices[op.result] = replace(matrix, base=base)

    def _access(self, expansion: Expansion, op: tile.LoadOp | tile.StoreOp) -> None:
        placement, condition = expansion.placement(op), op.condition.data
        if buffer_of(op.buffer).dtype is DType.BOOL:
            raise unsupported("matrix", "a tile.matrix cannot hold bool")
        if isinstance(op, tile.StoreOp):
            condition += self.backend.writers(placement.dimensions.digits(placement.dims))
        access = MatrixAccess(
            self.backend, placement, self.matrix(op.buffer), op.buffer, op.offset.data, condition
        )
        if isinstance(op, tile.LoadOp):
            expansion.tiles[op.result] = access.load()
            return
        b, value = self.b, expansion.tiles[op.value]

        def rounded(register: Register) -> Value:
            held = value[register]
            words = [emit(b, "cvt.tf32", "", b.extract(held, lane))[0] for lane in range(held.type.lanes)]
            return b.bitcast(b.pack(words), held.type)

        rounds = holds_rounded(op.buffer)
        access.store(expansion.dimensions.tile(named_of(op.value).axes, rounded) if rounds else value)

    def _copy(self, expansion: Expansion, op: staging.CopyOp) -> None:
        b, indices, placement, matrix = (
            self.b,
            self.indices,
            expansion.placement(op),
            self._matrices[op.target],
        )
        dimensions, (base, element, _) = placement.dimensions, expansion.pointers[op.source]
        dim = max(sorted(placement.dims), key=dimensions.vector.__getitem__, default="")
        lanes = dimensions.lanes(placement.dims)
        size = lanes * matrix.itemsize
        whole = moves_whole(op.offset.data, op.condition.data, dim, lanes) and moves_whole(
            op.place.data, (), dim, lanes
        )
        if size not in (4, 8, 16) or not (whole or lanes == 1):
            raise unsupported(
                "copy", "a copy moves aligned vectors of 4, 8 or 16 bytes, each masked as a whole"
            )
        if holds_rounded(op.target):
            raise unsupported("copy", "only the copy engine or a store can round what wgmma_tf32 reads")
        with b.when(indices.test(self.backend.writers(dimensions.digits(placement.dims)))[0]):
            for register in dimensions.registers(placement.dims):
                point = placement.lane(placement.point(register), lanes, 0)
                source = indices.address(base, placement.index(op.offset.data, point), element)
                # What is not read is filled with zeros.
                read = b.select(placement.holds(op.condition.data, point), b.const(I32, size), 0)
                target = matrix.address(placement.index(op.place.data, point))
                emit(b, "cp.async", f"{'cg' if size == CHUNK else 'ca'}.{size}", target, source, read)

    def _produce(self, expansion: Expansion, op: staging.ProducerOp) -> None:
        for buffer in self._matrices:
            if isinstance(queue := buffer.owner, staging.QueueOp):
                barriers = self._allocate(expansion, 2 * queue.slots * BARRIER_BYTES, BARRIER_BYTES)
                self._queues[buffer] = Queue(
                    self.backend, queue.slots, queue.sharers.data is not None, barriers
                )
        split_roles(self.backend, list(self._queues.values()), lambda: expansion.block(op.body.block))

    def _describe(
        self,
        op: staging.CopyOp | tile.StoreOp,
        buffer: SSAValue,
        dims: dict[str, int],
        shape: tuple[int, int],
    ) -> tuple[Box, Value]:
        """The box of an access, and the parameter that holds its tensor map."""
        described, symbols = buffer_of(buffer), self.backend.function.symbols()
        itemsize = described.dtype.itemsize
        box = box_of(op.offset.data, op.condition.data, dims, described.size, itemsize, symbols)
        if box is None or not isinstance(buffer, BlockArgument) or not op.varies_along() <= dims.keys():
            raise unsupported("box", f"the copy engine cannot take {op.offset.data} as a box")
        strides = tuple(stride * itemsize for stride in box.strides)
        rounds = isinstance(op, staging.CopyOp) and holds_rounded(op.target)
        self.maps.append(
            TensorMap(buffer.index, itemsize, box.extents, strides, (*shape, 1), shape[0] * itemsize, rounds)
        )
        return box, self._parameters[len(self.maps) - 1]

    def _corner(self, expansion: Expansion, box: Box, column: Index | int, row: Index | int) -> list[Value]:
        moved = (box.corner[0] + column, box.corner[1] + row, box.corner[2])
        simplify = self.indices.ranges.simplify
        return [self.indices.value(simplify(place.substitute(expansion.variables)), I32) for place in moved]

    def _send(self, expansion: Expansion, op: staging.CopyOp) -> None:
        b, queue, matrix = self.b, self._queue(op.target), self._matrices[op.target]
        dims = {dim: layout_size(expansion.dimensions.layouts[dim]) for dim in op.varies_along()}
        order = sorted(dims, key=lambda dim: op.place.data.stride(dim) != 1)
        if [dims[dim] for dim in order] != [matrix.columns, matrix.rows] or matrix.rows > LARGEST_BOX:
            raise unsupported(
                "box", f"a copy into a queue fills a whole matrix, of at most {LARGEST_BOX} rows"
            )
        if op.place.data != Index.var(order[1]) * matrix.columns + Index.var(order[0]):
            raise unsupported("box", "a copy into a queue fills its matrix in row-major order")
        # Of a shared matrix, each workgroup fetches half of the rows, for both.
        parts = staging.CLUSTER if queue.shared else 1
        width, height = matrix.width // matrix.itemsize, matrix.rows // parts
        if height % 8:
            raise unsupported("box", "a shared queue needs a multiple of 16 rows")
        box, tensor_map = self._describe(op, op.source, {dim: dims[dim] for dim in order}, (width, height))
        (task,) = emit(b, "sreg", "ctaid.x")
        row = self.indices.variable(task & parts - 1, Index.of(parts)) * height if queue.shared else ZERO
        slot, full = queue.reserve(matrix.size)
        target = matrix.base + slot * _slot_bytes(matrix) + self.indices.value(row * matrix.width, I32)
        form, receivers = ("multicast", [(1 << parts) - 1]) if queue.shared else ("", [])
        for panel in range(matrix.columns // width):
            corner = self._corner(expansion, box, panel * width, row)
            emit(b, "tensor.load", form, target + panel * matrix.panel, tensor_map, *corner, full, *receivers)

    def _store_boxed(self, expansion: Expansion, op: tile.StoreOp) -> None:
        """Each warp passes its fragments through small matrices of its own, which the copy engine empties."""
        b, backend, layouts, (width, height) = self.b, self.backend, expansion.dimensions.layouts, STORE_BOX
        dtype, dims = named_of(op.value)
        n = next((dim for dim in dims if layouts[dim][-2:] == FRAGMENT_COLUMNS), None)
        m = next((dim for dim in dims if layouts[dim][-2:] == FRAGMENT_ROWS), None)
        pairs = layouts[n][-3:-2] if n else ()
        fits = pairs and pairs[0].level is Level.REGISTER and pairs[0].size * 8 % width == 0
        if not (m and n and fits and dtype.bits == 16) or backend.writers(expansion.dimensions.digits(dims)):
            raise unsupported("box", f"a boxed store takes 16-bit fragments, {width} columns at a time")
        sizes = {dim: layout_size(layouts[dim]) for dim in (n, m)}
        box, tensor_map = self._describe(op, op.buffer, sizes, STORE_BOX)
        size = width * height * dtype.itemsize
        if self._outbox is None:
            self._outbox = self._allocate(
                expansion, outbox_bytes(backend.workers // WARP_LANES), MATRIX_ALIGNMENT
            )
        own = self._outbox + self.indices.value(backend.warp * (STORE_SLOTS * size), I32)
        corners = Dimensions({dim: layouts[dim] for dim in (m, n)}, ZERO, backend.warp).starts
        value, lane, first = expansion.tiles[op.value], backend.lane, dict.fromkeys(dims, 0)
        pieces = [
            (row, column) for row in range(0, len(corners[m]), 2) for column in range(0, len(corners[n]), 8)
        ]
        for number, (row, column) in enumerate(pieces):
            matrix = SharedMatrix(
                self.indices, own + number % STORE_SLOTS * size, height, width, dtype.itemsize
            )
            if number == 0 or number >= STORE_SLOTS:
                emit(b, "bulk.wait", f"{STORE_SLOTS - 1 if number else 0}.read")
                emit(b, "bar.warp")
            for pair in range(0, width // 8, 2):
                held = [value[{**first, m: row + i % 2, n: column + pair + i // 2}] for i in range(4)]
                address = matrix.address(lane % 16 * width + 8 * (pair + lane // 16))
                emit(b, "stmatrix", "", address, *(b.bitcast(b.splat(part, 2), I32) for part in held))
            emit(b, "fence.proxy")
            emit(b, "bar.warp")
            corner = self._corner(expansion, box, corners[n][column], corners[m][row])
            emit(b, "tensor.store", "", self._is_first_lane(), tensor_map, *corner, matrix.base)
            emit(b, "bulk.commit")


def _slot_bytes(matrix: SharedMatrix) -> int:
    return -(-matrix.size // MATRIX_ALIGNMENT) * MATRIX_ALIGNMENT
