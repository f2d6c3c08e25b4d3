"""Turn each graph function into a launch plan and its kernels.

    exp(x - max(x)) / sum(...)  ->  one kernel over (i, j), with two reductions along j

Views dissolve into index expressions. Elementwise work and reductions join the kernels that use them unless
that would cost more than a trip through memory; each value that stays in memory gets a remark that says why.
Equal kernels are written once. f16 and bf16 arithmetic must have been legalised.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, BlockArgument, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.index import ZERO, Index
from tolk_mlir.artifact.program import Storage
from tolk_mlir.dialects import kernel, tolk
from tolk_mlir.dialects.attributes import Buffer, Tensor
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.provenance import fused
from tolk_mlir.dialects.tolk import tensor_of
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase
from tolk_mlir.passes.fusion import merge_sort
from tolk_mlir.passes.fusion.builder import KernelBuilder, distinct_name, symbol_names
from tolk_mlir.passes.fusion.emit import GroupEmitter
from tolk_mlir.passes.fusion.groups import Group
from tolk_mlir.passes.fusion.network_sort import Network, network_for
from tolk_mlir.passes.fusion.planner import Planner, stored_as
from tolk_mlir.passes.fusion.storage import Slot, Step, coalesce
from tolk_mlir.passes.graph.legalize_dtypes import computes
from tolk_mlir.support import remarks


@dataclass(frozen=True)
class FusePass(ModulePass):
    """Fuse graph ops into kernels."""

    name = "tolk-fuse"

    max_buffers: int = 0
    """The most buffers in one kernel, where its root alone needs no more; 0 is no limit."""
    list_nodes: bool = False
    """Whether a launch's location names every node that it computes; its kernel's name only the first
    launch's.
    """
    sort_networks: bool = False
    """Whether a sort of known length may be a sorting network, which suits vectors, and not a merge sort."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = op.body.block
        names = symbol_names(op)
        for function in [each for each in block.ops if isinstance(each, tolk.FuncOp)]:
            _require_legal(function)
            planner = Planner(function.block, self.max_buffers)
            for kept, objection in reversed(planner.objections):
                message = f"{_name(kept.results[-1])} is kept in memory: {objection}"
                remarks.emit(self.name, message, location_of(kept))
            block.insert_ops_before(_Program(function, planner, names, self).build(), function)
            block.erase_op(function)


def _require_legal(function: tolk.FuncOp) -> None:
    for op in function.block.ops:
        if op.dialect_name() != "tolk":
            problem = f"{op.name} is not a graph op"
        elif computes(op) and tensor_of(op.operands[0]).dtype.is_narrow_float:
            problem = f"{op.name} works on {tensor_of(op.operands[0]).dtype}: run tolk-legalize-dtypes first"
        else:
            continue
        raise CauseAt(Phase.TRANSFORM, InvalidInput("fusion", problem), location_of(op))


def _name(value: SSAValue) -> str:
    return value.name_hint or (
        value.owner.name.partition(".")[2] if isinstance(value.owner, Operation) else "input"
    )


class _Program:
    def __init__(self, function: tolk.FuncOp, planner: Planner, names: set[str], options: FusePass) -> None:
        self.function, self.planner, self.names, self.options = function, planner, names, options
        self.symbols = function.symbols
        self.block = Block(arg_types=function.block.arg_types)
        self.slots: dict[SSAValue, Slot] = {}
        self.buffers: dict[Slot, SSAValue] = {}
        self.kernels: dict[object, kernel.FuncOp] = {}

    def slot(self, value: SSAValue) -> Slot:
        value = stored_as(value)
        if value not in self.slots:
            storage = Storage.CONSTANT if isinstance(value.owner, tolk.DenseOp) else Storage.TEMPORARY
            storage = Storage.INPUT if isinstance(value, BlockArgument) else storage
            dtype, shape = tensor_of(value)
            shape = tuple(shape[each] for each in self.planner.arrangements.get(value, range(len(shape))))
            self.slots[value] = Slot(_name(value), Tensor(dtype, shape), storage, value)
        return self.slots[value]

    def build(self) -> list[Operation]:
        function, order = self.function, self.planner.survey.order
        placed = [(group.order, self._step(group)) for group in self.planner.groups]
        placed += [(order[op], step) for op in self.planner.sorts for step in self._sort(op)]
        for op, place in order.items():
            if isinstance(op, tolk.InsertOp | tolk.ScatterOp) and op.result in self.planner.wanted:
                placed.insert(0, (place, Step(op, [self.slot(op.base)], [self.slot(op.result)])))
        steps = [step for _, step in sorted(placed, key=lambda pair: pair[0])]
        results = [Slot(_name(value), tensor_of(value), Storage.OUTPUT) for value in function.returned]
        for value, result in zip(function.returned, results, strict=True):
            steps.append(Step(function, [self.slot(value)], [result]))

        for old, new in zip(function.block.args, self.block.args, strict=True):
            new.name_hint, new.location = old.name_hint, old.location
            self.buffers[self.slot(old)] = new
        for step in coalesce([*steps, *self._updates()]):
            if step.writes[0].tensor.size != 0:
                self._launch(step)
        assert function.block.last_op is not None
        returned = [self._buffer(result) for result in results]
        self.block.add_op(kernel.ReturnOp.make(returned, (), function.block.last_op.location))
        fields = {"sym_name": function.sym_name.data, "requirements": function.requirements.data}
        return [
            kernel.ProgramOp.make((), (), function.location, self.block, **fields),
            *self.kernels.values(),
        ]

    def _updates(self) -> list[Step]:
        """Arguments change all at once, so one that takes another's old contents needs a copy of them."""
        asides, updates = [], []
        for op in self.function.block.ops:
            if isinstance(op, tolk.UpdateOp) and self.slot(op.value) is not self.slot(op.argument):
                source = self.slot(op.value)
                if source.storage is Storage.INPUT:
                    asides.append(Step(op, [source], [Slot(source.name, source.tensor, Storage.TEMPORARY)]))
                    source = asides[-1].writes[0]
                updates.append(Step(op, [source], [self.slot(op.argument)]))
        return asides + updates

    def _step(self, group: Group) -> Step:
        loaded = list(dict.fromkeys(use.value for use in group.loads))
        stored = [store.into for store in group.stores]

        def emit(build: KernelBuilder, *parameters: SSAValue) -> None:
            GroupEmitter(group, build, dict(zip((*loaded, *stored), parameters, strict=True))).emit()

        step = Step(group.root, list(map(self.slot, loaded)), list(map(self.slot, stored)), emit)
        step.reads_output = isinstance(group.root, tolk.InsertOp | tolk.ScatterOp)
        outer = group.current(group.outer)
        whole = all(group.axes_in(store.position) == outer for store in group.stores)
        if whole and not group.serial and outer.isdisjoint(group.current(group.summed)):
            offsets: dict[Slot, set[Index]] = {}
            for use in group.loads:
                offsets.setdefault(self.slot(use.value), set()).add(group.offset(use.value, use.position))
            for store in group.stores:
                written = {group.offset(store.into, store.position)}
                step.pointwise |= {
                    (slot, self.slot(store.into)) for slot in offsets if offsets[slot] == written
                }
        return step

    def _sort(self, op: tolk.SortOp) -> list[Step]:
        wanted = [value for value in op.results if value in self.planner.wanted]
        network = network_for(op, op.positions in wanted) if self.options.sort_networks else None
        return self._network_sort(op, wanted, network) if network else self._merge_sort(op, wanted)

    def _network_sort(self, op: tolk.SortOp, wanted: Sequence[OpResult], network: Network) -> list[Step]:
        source, keys = self.slot(op.input), Slot("keys", network.keys, Storage.TEMPORARY)
        end = partial(network.end, [value is op.values for value in wanted])
        return [
            Step(op, [source], [keys], network.begin),
            *(
                Step(op, [], [keys], emit, reads_output=True, repeat=times)
                for emit, times in network.passes()
            ),
            Step(op, [keys, source][: 1 + network.stable], list(map(self.slot, wanted)), end),
        ]

    def _merge_sort(self, op: tolk.SortOp, wanted: Sequence[OpResult]) -> list[Step]:
        shape = tensor_of(op.input).shape
        carried = op.results if op.positions in self.planner.wanted else [op.values]
        work = {
            value: Slot(name, Tensor(tensor_of(value).dtype, (Index.of(2), *shape)), Storage.TEMPORARY)
            for value, name in zip(carried, ("keys", "origins"), strict=False)
        }
        slots, rounds = list(work.values()), merge_sort.rounds(shape)
        return [
            Step(op, [self.slot(op.input)], slots, partial(merge_sort.begin, shape)),
            Step(op, [], slots, partial(merge_sort.merge, shape), reads_output=True, repeat=rounds),
            Step(
                op,
                [work[value] for value in wanted],
                list(map(self.slot, wanted)),
                partial(merge_sort.end, shape),
            ),
        ]

    def _buffer(self, slot: Slot) -> SSAValue:
        if slot not in self.buffers:
            source = slot.source.owner if slot.source else None
            op: Operation
            if isinstance(source, tolk.DenseOp):
                op = kernel.DenseOp.make((), [slot.tensor], source.location, contents=source.contents.data)
            else:
                op = kernel.AllocOp.make((), [slot.tensor])
            self.block.add_op(op)
            op.results[0].name_hint = slot.name
            self.buffers[slot] = op.results[0]
        return self.buffers[slot]

    def _launch(self, step: Step) -> None:
        build = KernelBuilder(self.symbols)
        build.location = step.op.location
        reads, writes = [slot.home for slot in step.reads], [slot.home for slot in step.writes]
        parameters: dict[Slot, SSAValue] = {}
        for slot in dict.fromkeys((*reads, *writes)):
            access = "in"
            if slot in writes:
                fresh = slot not in reads and not step.reads_output and slot.storage is not Storage.INPUT
                access = "out" if fresh else "inout"
            parameters[slot] = build.parameter(slot.name, Buffer(access, *slot.tensor))
        (step.emit or partial(_copy, writes[0].tensor.size))(
            build, *(parameters[slot] for slot in (*reads, *writes))
        )
        build.location = step.op.location
        function = build.finish("")
        if (signature := tuple(build.signature)) not in self.kernels:
            name = step.writes[0].name if step.emit else "copy"
            function.sym_name = StringAttr(distinct_name(f"{self.function.sym_name.data}_{name}", self.names))
            self.kernels[signature] = function
        buffers = [self._buffer(slot) for slot in parameters]
        fields: dict[str, Any] = {"kernel": self.kernels[signature].sym_name.data, "repeat": step.repeat}
        location = step.op.location
        if self.options.list_nodes:
            location = fused(location, *build.sources.values())
        self.block.add_op(kernel.LaunchOp.make(buffers, (), location, **fields))


def _copy(size: Index, build: KernelBuilder, source: SSAValue, target: SSAValue) -> None:
    offset = ZERO if size == 1 else build.axis(size)
    build.store(build.load(source, offset), target, offset)
