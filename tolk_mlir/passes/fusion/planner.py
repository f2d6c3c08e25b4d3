"""Decide which ops share a kernel.

The graph is visited from its results to its arguments, so that all the uses of an op are known when its turn
comes: which groups need it, and at what positions over their axes. A view only rewrites those positions. Any
other op is inlined into the groups that use it, or becomes the root of a new one, as `policy` says. A value
that must be in memory anyway is inlined where it can be, and stored from there as a further output.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from xdsl.ir import Block, Operation, SSAValue

from tolk_mlir.algebra.index import ZERO, Condition, Index, Shape, estimate, is_tangled, product
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Labels
from tolk_mlir.dialects.tolk import tensor_of
from tolk_mlir.dialects.tolk.movement import strided
from tolk_mlir.passes.fusion import policy
from tolk_mlir.passes.fusion.groups import Group, Node, Pick, Position, Role, Store, Use
from tolk_mlir.passes.fusion.survey import REDUCTIONS, Survey, main_result


def stored_as(value: SSAValue) -> SSAValue:
    """The value whose buffer holds `value`: a reshape of a dense buffer is that buffer."""
    while isinstance(value.owner, tolk.ReshapeOp | tolk.MaterializeOp):
        value = value.owner.operands[0]
    return value


class Planner:
    def __init__(self, block: Block, most_buffers: int) -> None:
        self.survey = Survey(block)
        self.groups: list[Group] = []
        self.sorts: list[tolk.SortOp] = []
        self.wanted: dict[SSAValue, float] = {}
        """The values that must be in memory, and by what place in the graph."""
        self.arrangements: dict[SSAValue, tuple[int, ...]] = {}
        self.objections: list[tuple[Operation, str]] = []
        self._most_buffers = most_buffers or math.inf
        self._uses: defaultdict[SSAValue, list[Use]] = defaultdict(list)
        for op in reversed(self.survey.ops):
            if isinstance(op, tolk.ReturnOp | tolk.UpdateOp):
                for value in op.operands:
                    self._want(value, math.inf)
            elif tolk.is_index_check(op) or any(r in self._uses or r in self.wanted for r in op.results):
                self._visit(op)
        for argument in block.args:
            self._load(argument)
        self.groups.sort(key=lambda group: group.order)

    def _want(self, value: SSAValue, place: float) -> None:
        value = stored_as(value)
        self.wanted[value] = min(place, self.wanted.get(value, math.inf))

    def _need(self, use: Use) -> Use:
        self._uses[use.value].append(use)
        use.group.frontier.add(use.value)
        return use

    def _input(self, of: Use, value: SSAValue, position: Position, condition: Condition = ()) -> Use:
        changed = replace(of, value=value, position=position, depth=of.depth + 1, node=None)
        changed.condition += condition
        return self._need(changed)

    def _load(self, value: SSAValue) -> None:
        """Leave every use of `value` to read it from memory."""
        uses = self._uses.pop(value, [])
        for use in uses:
            use.group.split_for([use.group.offset(value, use.position)])
            use.group.loads.append(use)
        self._distinct(uses, split=False)

    def _distinct(self, uses: Sequence[Use], split: bool = True) -> list[list[Use]]:
        """Sort `uses` into sets that one node can serve, each with its most constrained use first."""
        by_group: defaultdict[Group, list[Use]] = defaultdict(list)
        for use in uses:
            by_group[use.group].append(use)
        found: list[list[Use]] = []
        for group, own in by_group.items():
            if split:
                group.split_for(place for use in own for place in use.position)
            while True:
                alike: dict[object, list[Use]] = {}
                for use in own:
                    group.settle_use(use)
                    alike.setdefault((use.position, use.condition, use.role), []).append(use)
                firsts = [same[0] for same in alike.values()] if group.summed else []
                if not any(group.unify(a, b) for at, b in enumerate(firsts) for a in firsts[:at][:8]):
                    break
            found += (sorted(same, key=lambda use: use.held is None) for same in alike.values())
        return found

    def _visit(self, op: Operation) -> None:
        result = main_result(op)
        if isinstance(op, tolk.ViewOp) and _scan_under(op) is None:
            self._pass_through(op)
        elif isinstance(op, tolk.ConstantOp | tolk.IotaOp):
            if result in self.wanted:
                self._open(op)
            for use in self._uses.pop(result, []):
                use.group.frontier.discard(result)
                use.node = Node(op, use.position)
        elif isinstance(op, (tolk.ElementwiseOp, tolk.PadOp, tolk.ConcatenateOp, tolk.GatherOp, *REDUCTIONS)):
            self._place(op)
        else:
            used = [value for value in op.results if value in self._uses]
            for value in used:
                self.wanted.setdefault(value, math.inf)
                self._load(value)
            self._visit_boundary(op)

    def _visit_boundary(self, op: Operation) -> None:
        """An op whose results are always in memory."""
        place = self.survey.order[op]
        if isinstance(op, tolk.MaterializeOp | tolk.SortOp):
            self._want(op.input, place)
            self.sorts += [op] if isinstance(op, tolk.SortOp) else []
        elif scan := _scan_under(op):
            group = self._group(scan, scan.tensor.shape)
            group.serial = group.whole_axis(scan.tensor.shape[-1])
            position = (*group.axes(scan.tensor.shape[:-1]), Index.var(group.serial))
            order = op.order.data if isinstance(op, tolk.PermuteOp) else range(len(position))
            self._store(group, scan.input, position, op.results[0], tuple(position[axis] for axis in order))
        elif isinstance(op, tolk.InsertOp | tolk.ScatterOp):
            self._want(op.base, place)
            shape = tensor_of(op.updates).shape
            group = self._group(op, shape)
            if isinstance(op, tolk.InsertOp):
                position = group.axes(shape)
                self._store(
                    group, op.updates, position, op.result, strided(op.starts.data, op.steps.data, position)
                )
            else:
                self._scatter(op, group)
            # What is computed from the old contents is set aside first, so that the rest can happen in place.
            if self.survey.may_read(op.updates, op.base):
                self._want(op.updates, place)
                group.loads.append(self._uses[op.updates].pop())

    def _scatter(self, op: tolk.ScatterOp, group: Group) -> None:
        picked = tensor_of(op.indices[0]).shape
        step, apart = ZERO, int(op.keeps_rows)
        if product(picked[apart:]) != 1:
            group.serial = group.whole_axis(product(picked[apart:]))
            step = Index.var(group.serial)
        rest = group.axes(op.tensor.shape[len(op.indices) :])
        position = (*group.axes(picked[:apart]), *group.ranges.unravel(step, picked[apart:]), *rest)
        store = self._store(group, op.updates, position, op.result, rest)
        store.position, store.condition = self._pick(op, store.use, position[: len(picked)], rest)

    def _group(self, root: Operation, shape: Shape) -> Group:
        group = Group(root, self.survey.order[root], self.arrangements)
        if product(shape) != 0:
            self.groups.append(group)
        return group

    def _store(
        self, group: Group, value: SSAValue, position: Position, into: SSAValue, at: Position
    ) -> Store:
        """Give a new group its first store."""
        group.outer = group.axes_in(position)
        group.nests.append(group.outer)
        group.stores.append(Store(self._need(Use(group, value, position, (), group.outer)), into, at))
        return group.stores[0]

    def _open(self, op: Operation) -> Use:
        """Make `op` the root of a group."""
        result = main_result(op)
        group = self._group(op, tensor_of(result).shape)
        position = group.axes(tensor_of(result).shape)
        return self._store(group, result, position, result, position).use

    def _pass_through(self, op: tolk.ViewOp) -> None:
        if any(map(_stays_tangled, self._uses.get(op.result, ()))):
            self.objections.append((op, "the views after it make too long an index expression"))
            self._want(op.result, self.survey.order[op])
            self._load(op.result)
        if op.result in self.wanted:
            self._open(op)
        for use in self._uses.pop(op.result, []):
            group = use.group
            group.frontier.discard(op.result)
            group.settle_use(use)
            use.value, use.position = op.input, op.source(use.position, group.ranges)
            self._need(use)

    def _place(self, op: Operation) -> None:
        result = main_result(op)
        alike = self._distinct(self._uses.get(result, []))
        objection = self._objection(op, alike) if alike else ""
        if objection is None and result not in self.wanted:
            self._uses.pop(result)
            for same in alike:
                self._inline(op, same)
            return
        host = self._host(op, alike)
        if host is None and objection:
            self.objections.append((op, objection))
        if host is None and result not in self.wanted and (order := policy.arrangement(self._uses[result])):
            self.arrangements[result] = order
        self._uses[result] = [use for same in alike if same is not host for use in same]
        self._load(result)
        self.wanted.setdefault(result, math.inf)
        if host is not None:
            host[0].group.stores.append(Store(host[0], result, host[0].position))
            self._inline(op, host)
        elif isinstance(op, tolk.ConcatenateOp) and self._is_piecewise(op):
            self._concatenate(op)
        else:
            self._open(op)
            self._inline(op, self._uses.pop(result))

    def _objection(self, op: Operation, alike: Sequence[Sequence[Use]]) -> str | None:
        uses = [same[0] for same in alike]
        for use in uses:
            if len(use.group.frontier.union(op.operands)) + len(use.group.stores) > self._most_buffers + 1:
                return "the kernel that uses it would have too many buffers"
        if isinstance(op, tolk.OnlineContractOp) and len(self._row_uses(op, uses[0])) < self._count_row_uses(
            op
        ):
            return "its maximum or its total is needed elsewhere"
        reduction = op if isinstance(op, REDUCTIONS) else self.survey.anchors.get(op)
        if reduction is not None and (objection := policy.reduction_objection(reduction, uses, self.survey)):
            return objection
        return None if reduction is op else policy.recomputation_objection(op, uses, self.survey)

    def _host(self, op: Operation, alike: Sequence[list[Use]]) -> list[Use] | None:
        """The uses, in the first group that needs `op`, that visit each element once and so can store it."""
        result = main_result(op)
        first = min((same[0].group.order for same in alike), default=math.inf)
        earliest = [same for same in alike if same[0].group.order == first]
        if len(earliest) != 1 or first >= self.wanted.get(result, math.inf):
            return None
        use = earliest[0][0]
        group, axes = use.group, use.group.axes_in(use.position)
        if isinstance(group.root, tolk.InsertOp | tolk.ScatterOp | tolk.ScanOp) or not group.size(
            group.outer
        ):
            return None
        whole_rows = axes == group.current(group.outer) or (op in self.survey.anchors and not group.product)
        if (
            use.role is not Role.PLAIN
            or use.condition
            or not whole_rows
            or not axes <= group.current(group.outer)
        ):
            return None
        if len(group.frontier.union(op.operands)) + len(group.stores) > self._most_buffers:
            return None
        return earliest[0] if _covers(use) and self._objection(op, earliest) is None else None

    def _is_piecewise(self, op: tolk.ConcatenateOp) -> bool:
        return len(op.operands) > min(policy.MOST_PIECES, self._most_buffers - 1)

    def _concatenate(self, op: tolk.ConcatenateOp) -> None:
        starts = [ZERO] * len(op.tensor.shape)
        for piece in op.operands:
            shape = tensor_of(piece).shape
            group = self._group(op, shape)
            position = group.axes(shape)
            self._store(group, piece, position, op.result, strided(starts, [1] * len(shape), position))
            starts[op.axis] += shape[op.axis]

    def _inline(self, op: Operation, same: Sequence[Use]) -> None:
        use = same[0]
        group = use.group
        group.settle_use(use)
        group.frontier.difference_update(op.results)
        node = Node(op, use.position)
        for each in same:
            each.node = node
        use = replace(use, depth=max(each.depth for each in same))
        reduction = op if isinstance(op, REDUCTIONS) else self.survey.anchors.get(op)
        if reduction is not None and use.role is Role.PLAIN:
            if reduction in self.survey.products:
                group.product = reduction
            else:
                group.rows.append(group.axes_in(use.position) & group.current(group.outer))
        if isinstance(op, tolk.ElementwiseOp):
            node.inputs = [self._input(use, operand, use.position) for operand in op.operands]
        elif isinstance(op, tolk.GatherOp):
            rank = len(tensor_of(op.indices[0]).shape)
            node.inputs = [
                self._input(use, op.input, *self._pick(op, use, use.position[:rank], use.position[rank:]))
            ]
        elif isinstance(op, tolk.PadOp | tolk.ConcatenateOp):
            for operand, position, inside in _pieces(op, use.position):
                node.tests.append(inside)
                node.inputs.append(self._input(use, operand, position, inside))
        else:
            self._inline_reduction(node, use)

    def _pick(
        self, op: tolk.GatherOp | tolk.ScatterOp, use: Use, picked: Position, rest: Position
    ) -> tuple[Position, Condition]:
        """The position in the indexed array, and the condition that the indices are in range."""
        group = use.group
        places: list[Index] = []
        inside: list[Index] = []
        array = op.input if isinstance(op, tolk.GatherOp) else op.base
        for index, extent in zip(op.indices, tensor_of(array).shape, strict=False):
            place = _as_expression(index, picked, group)
            if place is None or not group.ranges.inside(group.ranges.simplify(place), extent):
                name = group.variable(extent + 1)
                group.picks[name] = Pick(self._input(use, index, picked), extent, op)
                place = Index.var(name)
                inside.append(extent - 1 - place)
            places.append(place)
        return (*places, *rest), tuple(inside)

    def _inline_reduction(self, node: Node, use: Use) -> None:
        op, group = node.op, use.group
        labels = _labels(op)
        places = dict(zip(labels.result, use.position, strict=True))
        extents = dict(zip(labels.left, tensor_of(op.operands[0]).shape, strict=True))
        for label in labels.summed:
            online = isinstance(op, tolk.OnlineContractOp)
            places[label] = (
                Index.var(group.whole_axis(extents[label])) if online else group.axis(extents[label])
            )
        node.summed = group.axes_in(places[label] for label in labels.summed)
        group.summed |= node.summed
        held = group.axes_in(use.position)
        group.nests.append(held | node.summed)
        role = Role.FACTOR if op in self.survey.products or use.role is Role.SCORE else Role.PLAIN
        inner = replace(use, loops=held | node.summed, held=held, role=role)
        for operand, names in zip(op.operands, labels[:2], strict=False):
            node.inputs.append(self._input(inner, operand, tuple(places[name] for name in names)))
        if isinstance(op, tolk.OnlineContractOp):
            scores = node.inputs[0]
            scores.role, scores.loops = Role.SCORE, group.axes_in(scores.position)
            self._serve_rows(op, node, use)

    def _count_row_uses(self, op: tolk.OnlineContractOp) -> int:
        return sum(len(self._uses.get(row, ())) + (row in self.wanted) for row in (op.maximum, op.total))

    def _row_uses(self, op: tolk.OnlineContractOp, use: Use) -> list[Use]:
        """The uses of the maximum and the total that go with this use of the weighted sum."""
        group, position = use.group, _row_position(op, use.position)
        candidates = (each for row in (op.maximum, op.total) for each in self._uses.get(row, ()))
        return [
            each
            for each in candidates
            if each.group is group and tuple(map(group.settle, each.position)) == position
        ]

    def _serve_rows(self, op: tolk.OnlineContractOp, node: Node, use: Use) -> None:
        served = self._row_uses(op, use)
        for each in served:
            each.node = node
        position = _row_position(op, use.position)
        for row in (op.maximum, op.total):
            self._uses[row] = [each for each in self._uses[row] if each not in served]
            if self._uses[row] or row in self.wanted:
                self.wanted.setdefault(row, math.inf)
                use.group.stores.append(Store(replace(use, value=row, node=node), row, position))
            self._load(row)


def _stays_tangled(use: Use) -> bool:
    if is_tangled(use.position):
        use.group.split_for(use.position)
        use.group.settle_use(use)
    return is_tangled(use.position)


def _scan_under(op: Operation) -> tolk.ScanOp | None:
    """The scan that writes the result of `op`. One along another axis than the last ends in a permutation."""
    source = op.input.owner if isinstance(op, tolk.PermuteOp) and op.input.has_one_use() else op
    return source if isinstance(source, tolk.ScanOp) else None


def _row_position(op: tolk.OnlineContractOp, position: Position) -> Position:
    labels = op.labels.data
    return tuple(position[labels.result.index(name)] for name in labels.left if name in labels.result)


def _labels(op: Operation) -> Labels:
    if isinstance(op, tolk.ReduceOp):
        names = tuple(map(str, range(len(tensor_of(op.input).shape))))
        return Labels(names, (), tuple(name for name in names if int(name) not in op.axes.data))
    assert isinstance(op, tolk.ContractOp | tolk.OnlineContractOp)
    return op.labels.data


def _pieces(
    op: tolk.PadOp | tolk.ConcatenateOp, position: Position
) -> Iterable[tuple[SSAValue, Position, Condition]]:
    if isinstance(op, tolk.PadOp):
        yield op.input, *op.source(position)
        return
    place = position[op.axis]
    for number, piece in enumerate(op.operands, 1):
        extent = tensor_of(piece).shape[op.axis]
        inside = (place, extent - 1 - place) if number < len(op.operands) else (place,)
        yield piece, (*position[: op.axis], place, *position[op.axis + 1 :]), inside
        place -= extent


def _as_expression(value: SSAValue, position: Position, group: Group) -> Index | None:
    """`value` at `position`, if it is known without reading memory."""
    while isinstance(view := value.owner, tolk.ViewOp) and not is_tangled(position):
        value, position = view.input, view.source(position, group.ranges)
    if isinstance(value.owner, tolk.IotaOp):
        return value.owner.at(value.owner.value.data, position)
    return Index.of(int(value.owner.scalar)) if isinstance(value.owner, tolk.ConstantOp) else None


def _covers(use: Use) -> bool:
    """Whether the use's axes, between them, reach each element of its value exactly once."""
    group = use.group
    offset = group.offset(use.value, use.position)
    strides = {axis: offset.stride(axis) or ZERO for axis in group.axes_in(use.position)}
    expected, reached = ZERO, Index.of(1)
    for axis in sorted(strides, key=lambda axis: (estimate(strides[axis]), axis)):
        expected += Index.var(axis) * reached
        reached *= group.ranges.extents[axis]
    return offset == expected and reached == tensor_of(use.value).size
