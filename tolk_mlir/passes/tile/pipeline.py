"""Start the copies into shared matrices some blocks before the dots that read them, as `pipeline` asks.

A *fill* is a plain load whose only use is to be stored in a matrix, between barriers. With `pipeline(3)` a
matrix gets three slots, and every thread copies its share:

    for k { barrier; fill(k); barrier; dot }   ->   copy(0); commit; copy(1); commit
                                                    for k { wait 1; barrier; dot; copy(k + 2); commit }

With `pipeline(3, tma)` the matrices become queues. A producer runs a copy of the loops that holds nothing but
the fills, as far ahead as the queues allow, and so also ahead into a persistent workgroup's next task:

    producer { for k { copy(k) } }
    for k { receive; dot; release }

That needs every fill to be a box (`algebra.boxes`). If one is not, a remark says so and the first form is
used. With `cluster()`, a queue that two neighbouring workgroups fill alike is shared between them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tolk_mlir.algebra.boxes import CHUNK, LARGEST_BOX, box_of, moves_whole
from tolk_mlir.algebra.index import ONE, ZERO, Index, minimum
from tolk_mlir.algebra.layout import Level, layout_size, layout_threads
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects import staging, tile
from tolk_mlir.dialects.attributes import Buffer, IndexAttr, WordAttr
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.named import buffer_of, named_of
from tolk_mlir.passes.tile.arrange_tasks import fresh_name, loop_around
from tolk_mlir.passes.tile.requests import count_in, take_request
from tolk_mlir.passes.tile.share_matrices import fragment_columns, holds_rounded
from tolk_mlir.support import remarks
from tolk_mlir.targets.gpu import FRAGMENT_ROWS, STORE_BOX


@dataclass(frozen=True)
class PipelinePass(ModulePass):
    """Copy factors to shared memory asynchronously, several blocks ahead."""

    name = "tile-pipeline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if (
                isinstance(function, tile.FuncOp)
                and (request := take_request(function, "pipeline")) is not None
            ):
                depth = count_in(function, "pipeline", request)
                stores = [each for each in function.body.walk() if _writes_matrix(each)]
                fills = [fill for store in stores if (fill := _fill_of(function, store))]
                if ("tma",) not in request:
                    _overlap(function, fills, depth)
                elif reason := _engine_objection(function, fills, len(stores)):
                    message = f"@{function.sym_name.data} does without the copy engine: {reason}"
                    remarks.emit(self.name, message, location_of(function))
                    _overlap(function, fills, depth)
                else:
                    _specialize(function, fills, depth)


class _Fill(NamedTuple):
    load: tile.LoadOp
    store: tile.StoreOp

    @property
    def loop(self) -> tile.ForOp | None:
        """The loop that it is directly in, unless that only names a value."""
        parent = self.store.parent_op()
        return parent if isinstance(parent, tile.ForOp) and _repeats(parent) else None

    def copy(self, values: Mapping[str, Index] = {}, slot: Index = ZERO) -> staging.CopyOp:
        load, store = self
        return staging.CopyOp.make(
            [load.buffer, store.buffer],
            (),
            load.location,
            offset=load.offset.data.substitute(values),
            condition=tuple(part.substitute(values) for part in load.condition.data),
            place=store.offset.data + slot,
        )

    def replace(self, ops: list[Operation]) -> None:
        Rewriter.replace_op(self.store, ops)
        Rewriter.erase_op(self.load)


def _repeats(loop: tile.ForOp) -> bool:
    return loop.stop.data - loop.start.data != 1


def _writes_matrix(op: Operation) -> bool:
    return isinstance(op, tile.StoreOp) and isinstance(op.buffer.owner, staging.MatrixOp)


def _writes_scratch(op: Operation) -> bool:
    if isinstance(op, staging.CopyOp):
        return not any(isinstance(loop.parent_op(), staging.ProducerOp) for loop in (op, *_loops_around(op)))
    return isinstance(op, tile.StoreOp) and buffer_of(op.buffer).access == "scratch"


def _fill_of(function: tile.FuncOp, store: Operation) -> _Fill | None:
    assert isinstance(store, tile.StoreOp)
    load, layouts = store.value.owner, function.layouts
    if (
        not isinstance(load, tile.LoadOp)
        or load.using
        or not load.result.has_one_use()
        or store.condition.data
    ):
        return None
    dims, matrix = load.named.axes, buffer_of(store.buffer)
    whole = store.offset.data.variables == dims and matrix.size == layout_size(
        sum((layouts[d] for d in dims), ())
    )
    if not whole or buffer_of(load.buffer).access != "in" or load.parent is not store.parent:
        return None
    lanes, dim = max((layout_size(layouts[dim], Level.VECTOR), dim) for dim in dims)
    together = (
        moves_whole(load.offset.data, load.condition.data, dim, lanes) and store.offset.data.stride(dim) == 1
    )
    return (
        _Fill(load, store)
        if lanes * matrix.dtype.itemsize in (4, 8, 16) and (lanes == 1 or together)
        else None
    )


def _loops_around(op: Operation) -> Iterable[tile.ForOp]:
    parent = op.parent_op()
    while isinstance(parent, tile.ForOp):
        yield parent
        parent = parent.parent_op()


def _following(op: Operation) -> Iterable[Operation]:
    following = op.next_op
    while following is not None:
        yield following
        following = following.next_op


def _readers(store: tile.StoreOp) -> list[tile.LoadOp]:
    """The loads that see what `store` writes."""
    found = []
    for op in (inner for outer in _following(store) for inner in outer.walk()):
        if isinstance(op, tile.StoreOp) and op.buffer is store.buffer:
            break
        if isinstance(op, tile.LoadOp) and op.buffer is store.buffer:
            found.append(op)
    return found


def _drop_idle_barriers(function: tile.FuncOp, between: type[Operation] | None = None) -> None:
    """Remove each pair of barriers that has nothing left between them, but for ops of one kind."""
    for op in [op for op in function.body.walk() if isinstance(op, tile.BarrierOp)]:
        rest = (other for other in _following(op) if type(other) is not between)
        if isinstance(partner := next(rest, None), tile.BarrierOp):
            # Neighbouring fills share a barrier, so one that stays may need either of the two.
            assert op.parent is not None
            if not any(map(_writes_scratch, op.parent.walk())):
                Rewriter.erase_op(partner)
            Rewriter.erase_op(op)


def _overlap(function: tile.FuncOp, fills: list[_Fill], depth: int) -> None:
    loops: dict[tile.ForOp, list[_Fill]] = {}
    for fill in fills:
        if holds_rounded(fill.store.buffer):
            continue
        if depth > 1 and fill.loop and fill.loop.results:
            loops.setdefault(fill.loop, []).append(fill)
        else:
            fill.replace([fill.copy()])
    for op in list(function.body.walk()):
        if isinstance(op, staging.CopyOp):
            barrier = next(other for other in _following(op) if isinstance(other, tile.BarrierOp))
            if not isinstance(barrier.prev_op, staging.WaitOp):
                done = [staging.CommitOp.make(), staging.WaitOp.make(pending=ZERO)]
                Rewriter.insert_op(done, InsertPoint.before(barrier))

    rings = {fill.store.buffer: None for group in loops.values() for fill in group}
    early, guard = fresh_name(function, "early"), fresh_name(function, "exists")
    heads = {}
    for loop, group in loops.items():
        variable = Index.var(loop.variable.data)

        def start(number: Index, loop: tile.ForOp = loop, group: list[_Fill] = group) -> list[Operation]:
            values = {loop.variable.data: number}
            copies = [fill.copy(values, number % depth * buffer_of(fill.store.buffer).size) for fill in group]
            return [
                loop_around(copies, guard, ZERO, minimum(loop.stop.data - number, ONE), loop),
                staging.CommitOp.make(),
            ]

        prologue = loop_around(
            start(Index.var(early)), early, loop.start.data, loop.start.data + depth - 1, loop
        )
        wait = staging.WaitOp.make(pending=Index.of(depth - 2))
        heads[loop] = prologue, [wait, tile.BarrierOp.make()], start(variable + depth - 1)
        for fill in group:
            for load in _readers(fill.store):
                load.offset = IndexAttr.new(load.offset.data + variable % depth * buffer_of(load.buffer).size)
            fill.replace([])
    _drop_idle_barriers(function)
    for loop, (prologue, head, ahead) in heads.items():
        # Whatever ran before may still be reading the slots.
        Rewriter.insert_op([tile.BarrierOp.make(), prologue], InsertPoint.before(loop))
        # With a block to spare, the dots go first, and the copies are issued while the last of them run.
        assert loop.block.last_op is not None
        Rewriter.insert_op(
            ahead, InsertPoint.before(loop.block.last_op) if depth > 2 else InsertPoint.at_start(loop.block)
        )
        Rewriter.insert_op(head, InsertPoint.at_start(loop.block))
    for matrix in rings:
        _, dtype, (rows, columns) = buffer_of(matrix)
        _redeclare(matrix, staging.MatrixOp, Buffer("scratch", dtype, (rows * depth, columns)))


def _redeclare(matrix: SSAValue, kind: type[staging.MatrixBase], buffer: Buffer, **fields: Any) -> None:
    assert isinstance(matrix.owner, Operation)
    Rewriter.replace_op(matrix.owner, kind.make((), [buffer], matrix.owner.location, **fields))


def _is_box(function: tile.FuncOp, op: tile.LoadOp | tile.StoreOp, order: Iterable[str]) -> bool:
    buffer, dims = buffer_of(op.buffer), {dim: layout_size(function.layouts[dim]) for dim in order}
    box = box_of(
        op.offset.data, op.condition.data, dims, buffer.size, buffer.dtype.itemsize, function.symbols()
    )
    return box is not None


def _engine_objection(function: tile.FuncOp, fills: list[_Fill], stores: int) -> str | None:
    if function.threads % staging.PRODUCER_THREADS:
        return "its threads are no whole warpgroups"
    if not fills or len(fills) < stores:
        return "a staged value is computed, or is not aligned"
    for load, store in fills:
        order = sorted(load.named.axes, key=lambda dim: store.offset.data.stride(dim) != 1)
        if (
            len(order) != 2
            or int(buffer_of(store.buffer).shape[0]) > LARGEST_BOX
            or not _is_box(function, load, order)
        ):
            return f"{load.offset.data} is no box of {CHUNK}-byte pieces"
    return None


def _same_in_pairs(function: tile.FuncOp, fill: _Fill) -> bool:
    """Whether tasks `2*n` and `2*n + 1` provably make the same copies, the same number of times."""
    if not function.grid.data or int(buffer_of(fill.store.buffer).shape[0]) % 16:
        return False
    name, extent = function.grid.data[-1]
    ranges = Ranges({"#member": Index.of(staging.CLUSTER)})
    values = {name: Index.var("#pair") * staging.CLUSTER + Index.var("#member")}
    used = list(fill.load.expressions())
    for loop in reversed(list(_loops_around(fill.store))):
        if _repeats(loop):
            used += loop.expressions()
        else:
            values[loop.variable.data] = ranges.simplify(loop.start.data.substitute(values))
    steady = all("#member" not in ranges.simplify(value.substitute(values)).variables for value in used)
    return steady and extent % staging.CLUSTER == 0


def _specialize(function: tile.FuncOp, fills: list[_Fill], depth: int) -> None:
    copies: dict[Operation, _Fill] = {fill.store: fill for fill in fills}

    def sliced(block: Block) -> list[Operation]:
        ops: list[Operation] = []
        for op in block.ops:
            if op in copies:
                ops.append(copies[op].copy())
            elif isinstance(op, tile.ForOp) and (inner := sliced(op.block)):
                ops.append(loop_around(inner, op.variable.data, op.start.data, op.stop.data, op))
        return ops

    producer = staging.ProducerOp.make((), (), function.location, Block(sliced(function.block)))
    first = next(op for op in function.block.ops if not isinstance(op, tile.AllocOp | staging.MatrixBase))
    function.block.insert_op_before(producer, first)

    streams: dict[SSAValue, bool] = {}
    common: dict[SSAValue, bool] = {}
    paired = take_request(function, "cluster") is not None
    for fill in fills:
        matrix, loads = fill.store.buffer, _readers(fill.store)
        streams[matrix] = streams.get(matrix, False) or any(
            loop.results for loop in _loops_around(fill.store)
        )
        common[matrix] = common.get(matrix, paired) and _same_in_pairs(function, fill)
        users = [*loads, *(use.operation for load in loads for use in load.result.uses)]
        last = [fill.store, *(op for op in _following(fill.store) if any(map(op.is_ancestor, users)))][-1]
        Rewriter.insert_op(staging.ReleaseOp.make([matrix], (), last.location), InsertPoint.after(last))
        fill.replace([staging.ReceiveOp.make([matrix], (), fill.load.location)])
    _drop_idle_barriers(function, staging.ReceiveOp)
    if paired and not any(common.values()):
        message = f"@{function.sym_name.data} gets no cluster: neighbouring workgroups share no factor"
        remarks.emit(PipelinePass.name, message, location_of(function))
    for matrix, is_common in common.items():
        sharers = Index.of(staging.CLUSTER) if is_common else None
        slots = Index.of(depth if streams[matrix] else 1)
        _redeclare(matrix, staging.QueueOp, buffer_of(matrix), depth=slots, sharers=sharers)

    for op in function.body.walk():
        if isinstance(op, tile.StoreOp) and (columns := fragment_columns(function, op, STORE_BOX[0])):
            dims = named_of(op.value).axes
            rows = [dim for dim in dims if function.layouts[dim][-2:] == FRAGMENT_ROWS]
            unshared = layout_threads(function.layouts[dim] for dim in dims) == function.threads
            if (
                unshared
                and op.varies_along() == dims == {columns, *rows}
                and _is_box(function, op, (columns, *rows))
            ):
                op.hint = WordAttr.new("boxed")
