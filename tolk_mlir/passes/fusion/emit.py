"""Write the body of the kernel for one planned group."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from xdsl.ir import OpResult, SSAValue

from tolk_mlir.algebra.index import Index, estimate
from tolk_mlir.algebra.operators import identity
from tolk_mlir.dialects import kernel, tolk
from tolk_mlir.dialects.named import named_of
from tolk_mlir.dialects.tolk import tensor_of
from tolk_mlir.passes.fusion.builder import KernelBuilder
from tolk_mlir.passes.fusion.groups import Group, Node, Position, Store, Use
from tolk_mlir.passes.fusion.online import online_contract


class GroupEmitter:
    def __init__(self, group: Group, build: KernelBuilder, buffers: Mapping[SSAValue, SSAValue]) -> None:
        """`buffers` gives the parameter for each graph value that the group loads or stores."""
        self.group, self.build, self.buffers = group, build, buffers
        self._values: dict[Node, Sequence[SSAValue]] = {}
        first = group.stores[0]
        offset = group.offset(first.into, first.position)
        outer = group.current(group.outer)
        ordered = [axis for axis in _outermost_first(offset) if axis in outer]
        axes = dict.fromkeys([*ordered, *sorted(outer), *sorted(group.current(group.summed))])
        self._variables = {axis: build.axis(group.ranges.extents[axis]) for axis in axes}

    def emit(self) -> None:
        group, build = self.group, self.build
        root, first = group.root, group.stores[0]
        values = [self._value(store.use) for store in group.stores]
        places = [self._place(store) for store in group.stores]
        build.location, build.hint = root.location, root.results[0].name_hint or "result"
        (offset, condition), buffer, value = places[0], self.buffers[first.into], values[0]
        serial = self._axes([group.serial])[0] if group.serial else ""

        def accumulate(running: SSAValue) -> Sequence[SSAValue]:
            assert isinstance(root, tolk.ScanOp)
            running = build.apply(root.kind.data, running, value)
            build.store(running, buffer, offset)
            return [running]

        def scatter() -> Sequence[SSAValue]:
            assert isinstance(root, tolk.ScatterOp)
            new = value
            if root.kind.data != "set":
                new = build.apply(root.kind.data, build.load(buffer, offset, condition), value)
            build.store(new, buffer, offset, condition)
            return []

        if isinstance(root, tolk.ScanOp):
            dtype = named_of(value).dtype
            # Only -0.0 leaves every float as it is when added.
            start = -0.0 if dtype.is_float and root.kind.data == "add" else identity(root.kind.data, dtype)
            rows = frozenset(self._axes(group.outer)) - {serial}
            build.loop(
                kernel.SerialOp,
                serial,
                {"running": build.broadcast(build.constant(start, dtype), rows)},
                accumulate,
            )
        elif isinstance(root, tolk.ScatterOp):
            build.loop(kernel.SerialOp, serial, {}, scatter) if serial else scatter()
        else:
            for store, value, place in zip(group.stores, values, places, strict=True):
                build.store(value, self.buffers[store.into], *place)

    def _axes(self, axes: Iterable[str]) -> list[str]:
        current = self.group.current(axes)
        return [str(variable) for axis, variable in self._variables.items() if axis in current]

    def _index(self, value: Index) -> Index:
        """`value` over the kernel's own variables."""
        value = self.group.settle(value)
        for name in sorted(value.variables - self._variables.keys()):
            if pick := self.group.picks.get(name):
                index, condition = self._value(pick.use), list(map(self._index, pick.use.condition))
                self.build.location, self.build.hint = pick.op.location, "index"
                self._variables[name] = self.build.position(index, pick.extent, condition)
        return value.substitute(self._variables)

    def _offset(self, value: SSAValue, position: Position) -> Index:
        return self._index(self.group.offset(value, position))

    def _place(self, store: Store) -> tuple[Index, list[Index]]:
        return self._offset(store.into, store.position), list(map(self._index, store.condition))

    def _value(self, use: Use) -> SSAValue:
        if use.node is None:
            offset, condition = self._offset(use.value, use.position), list(map(self._index, use.condition))
            return self.build.load(self.buffers[use.value], offset, condition)
        if use.node not in self._values:
            self._values[use.node] = self._compute(use.node)
        assert isinstance(use.value, OpResult)
        return self._values[use.node][use.value.index]

    def _compute(self, node: Node) -> Sequence[SSAValue]:
        op, build = node.op, self.build
        inputs = []
        for use in node.inputs:
            build.location = op.location
            inputs.append(self._value(use))
        tests = [list(map(self._index, test)) for test in node.tests]
        iota = self._index(op.at(op.value.data, node.position)) if isinstance(op, tolk.IotaOp) else None
        build.location, build.hint = op.location, op.results[-1].name_hint or op.name.partition(".")[2]
        dtype = tensor_of(op.results[0]).dtype
        if iota is not None:
            return [build.index(iota)]
        if isinstance(op, tolk.ConstantOp):
            return [build.constant(op.scalar, dtype)]
        if isinstance(op, tolk.ElementwiseOp):
            return [build.apply(op.OPERATOR.name, *inputs, dtype=dtype)]
        if isinstance(op, tolk.ReduceOp):
            return [build.reduce(op.kind.data, inputs[0], self._axes(node.summed))]
        if isinstance(op, tolk.ContractOp):
            return [build.contract(inputs, self._axes(node.summed), dtype)]
        if isinstance(op, tolk.OnlineContractOp):
            return online_contract(build, inputs[0], inputs[1], self._axes(node.summed)[0])
        if isinstance(op, tolk.GatherOp):
            return [self._checked(inputs[0], node.inputs[0].condition)]
        chosen = build.constant(op.scalar, dtype) if isinstance(op, tolk.PadOp) else inputs.pop()
        for piece, test in zip(inputs, tests, strict=False):
            chosen = build.apply("select", build.test(test), piece, chosen)
        return [chosen]

    def _checked(self, value: SSAValue, condition: Iterable[Index]) -> SSAValue:
        """A gather from a constant needs no index, so make it depend on the indices, to have them checked."""
        unread = self.group.picks.keys() - self._variables.keys()
        inside = [self._index(part) for part in condition if not unread.isdisjoint(part.variables)]
        if not inside:
            return value
        return self.build.apply(
            "select", self.build.test(inside), value, self.build.constant(0, named_of(value).dtype)
        )


def _outermost_first(offset: Index) -> list[str]:
    strides = {axis: abs(estimate(offset.stride(axis) or offset)) for axis in sorted(offset.variables)}
    return sorted(strides, key=lambda axis: -strides[axis])
