"""Compute a softmax and its product with a matrix in one pass, so that the weights are never in memory.

    e = exp(s - max(s));  (e / sum(e)) @ v   ->   m, t, w = online_contract(s, v);  w / t

This is flash attention, for any scores. Other uses of the maximum and the sum take `m` and `t`. The rule
holds every edge from the subtraction to the contraction in f32 at the least. It applies where a row of the
result is short enough to be kept in registers, and no edge is narrower than both the scores and the values.
It says in a remark why it leaves a near match alone.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, ZERO, Index, Shape, product, row_major
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Labels, Tensor
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.provenance import bare, fused
from tolk_mlir.passes.graph.editor import Editor, dtype_of, functions_of, replace_uses, shape_of, widens
from tolk_mlir.passes.graph.softmax_match import Declined, Guard, Matcher, Softmax
from tolk_mlir.passes.graph.views import Element, resolve, space_of
from tolk_mlir.passes.precision.required import as_attention
from tolk_mlir.support import remarks


class _Rewriter(Editor):
    def __init__(self, function: tolk.FuncOp) -> None:
        super().__init__(function)
        self.passed: set[Operation] = set()
        """The ops before the contraction that is being visited."""

    def rewrite(
        self, op: tolk.ContractOp, labels: Labels, weights: SSAValue, values: SSAValue, longest: int
    ) -> bool:
        """Rewrite `op` if `weights`, which has the left labels, is a softmax."""
        extents = dict(zip(labels.left + labels.right, shape_of(weights) + shape_of(values), strict=True))
        key = max(labels.summed, key=lambda label: extents[label] != 1)
        matcher = Matcher(weights, labels.left.index(key))
        softmax = matcher.match(only_axis=len(labels.summed) == 1)
        if softmax is None:
            return False
        width = product(extents[label] for label in labels.right if label not in labels.left)
        if not width.is_constant or int(width) > longest:
            raise Declined(f"a row of the result has {width} elements, where at most {longest} are held")
        dtype = _working_type(op, softmax, values)

        rows = tuple(label for label in labels.left if label != key)
        row_type = Tensor(dtype, tuple(extents[label] for label in rows))
        self.location = bare(op.location)
        scores = self.cast(self.view(*softmax.scores, shape_of(weights)), dtype)
        owners = [softmax.maximum.value.owner, *(total.value.owner for total in softmax.totals)]
        places = (bare(owner.location) for owner in dict.fromkeys(owners) if isinstance(owner, Operation))
        self.location = as_attention(op, scores, values)
        location = fused(*places, self.location)
        types = [row_type, row_type, Tensor(dtype, op.tensor.shape)]
        online = tolk.OnlineContractOp.make([scores, values], types, location, labels=labels)
        self.insert(online)
        self.replace(op, self.cast(self._finish(online, softmax, extents[key]), op.tensor.dtype))
        self._erase_unused(op)

        names = [tolk.coordinate(labels.left.index(label)) for label in rows]
        for total in softmax.totals:
            self._reuse(total, online.total, names, matcher.ranges)
        self._reuse(softmax.maximum, online.maximum, names, matcher.ranges)
        return True

    def _finish(self, online: tolk.OnlineContractOp, softmax: Softmax, keys: Index) -> SSAValue:
        """Do to each row of the product what was done to that row of the weights."""
        labels, shape = online.labels.data, shape_of(online.weighted)
        result: SSAValue = online.weighted
        places = dict(zip(labels.result, tolk.coordinates(len(shape)), strict=True))
        renamed = {tolk.coordinate(axis): places.get(label, ZERO) for axis, label in enumerate(labels.left)}
        requirements = self.function.requirements.data
        may_be_empty = not keys.is_constant and all(each.value != keys - 1 for each in requirements)
        for step in softmax.steps:
            if isinstance(step, Guard):
                position = [place.substitute(renamed) for place in step.condition.position]
                arms = (0.0, result) if step.zero_if else (result, 0.0)
                result = self.apply("select", self.view(step.condition.value, position, shape), *arms)
                continue
            total: SSAValue = online.total
            if step.adjustment:
                total = self.apply(step.adjustment[0], total, step.adjustment[1])
            if may_be_empty and not (step.adjustment and step.adjustment[1]):
                # The sum is at least 1, unless there are no keys: then the result must be 0, not 0/0.
                total = self.apply("select", self.apply("eq", total, 0.0), 1.0, total)
            position = [places[label] for label in labels.left if label in places]
            result = self.apply("div", result, self.view(total, position, shape))
        return result

    def _erase_unused(self, root: Operation) -> None:
        pending = [root]
        while pending:
            op = pending.pop()
            if op.parent is not None and not any(result.first_use for result in op.results):
                pending += (each.owner for each in op.operands if isinstance(each.owner, Operation))
                self.function.block.erase_op(op)

    def _reuse(self, old: Element, new: SSAValue, names: list[str], ranges: Ranges) -> None:
        """Give the remaining uses of a reduction the online op's result, moving them after it as need be."""
        reduction, online, block = old.value.owner, new.owner, self.function.block
        assert isinstance(reduction, Operation) and isinstance(online, Operation)
        order = _storage_order(old, names, shape_of(new), ranges)
        if order is None or old.value.first_use is None:
            return
        dependent, early = {old.value}, []
        op = reduction.next_op if reduction in self.passed else None
        while op is not None and op is not online:
            if not dependent.isdisjoint(op.operands):
                dependent.update(op.results)
                early.append(op)
            op = op.next_op
        if not dependent.isdisjoint(online.operands):
            return
        assert online.next_op is not None
        self.cursor, self.location = online.next_op, reduction.location
        if order != sorted(order):
            permuted = Tensor(dtype_of(new), tuple(shape_of(new)[axis] for axis in order))
            new = self.make(tolk.PermuteOp, [new], permuted, order=tuple(order))
        replace_uses(old.value, self.cast(self.reshape(new, shape_of(old.value)), dtype_of(old.value)))
        for op in early:
            self.insert(block.detach_op(op))
        self._erase_unused(reduction)


def _working_type(op: tolk.ContractOp, softmax: Softmax, values: SSAValue) -> DType:
    """The widest type that the program asked for. Declines where it asked for a rounding for its own sake."""
    position, ranges = space_of(shape_of(values))
    given = dtype_of(softmax.scores.value), dtype_of(resolve(Element(values, position), ranges, widens).value)
    for dtype in sorted(softmax.dtypes, key=str):
        if not any(widens(each, dtype) for each in given):
            raise Declined(f"it is rounded to {dtype}, which holds neither the scores nor the values")
    return max((each.computed_as for each in (*softmax.dtypes, op.tensor.dtype)), key=lambda each: each.bits)


def _storage_order(old: Element, names: list[str], extents: Shape, ranges: Ranges) -> list[int] | None:
    """The order of the axes, called `names`, in which the rows run through all of `old`, if any."""
    offset = ranges.simplify(row_major(shape_of(old.value), old.position))
    remaining = [axis for axis, extent in enumerate(extents) if extent != 1]
    order, stride, covered = [], ONE, ZERO
    while remaining:
        axis = next((axis for axis in remaining if offset.stride(names[axis]) == stride), None)
        if axis is None:
            return None
        remaining.remove(axis)
        order.append(axis)
        covered, stride = covered + Index.var(names[axis]) * stride, stride * extents[axis]
    if covered != offset or stride != tolk.tensor_of(old.value).size:
        return None
    spanning = iter(order[::-1])
    return [axis if extent == 1 else next(spanning) for axis, extent in enumerate(extents)]


@dataclass(frozen=True)
class OnlineSoftmaxPass(ModulePass):
    name = "tolk-online-softmax"

    longest_row: int = 256
    """The most elements in a row of the result."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions_of(op):
            rewriter = _Rewriter(function)
            for each in rewriter.sweep():
                rewriter.passed.add(each)
                if (
                    isinstance(each, tolk.ContractOp)
                    and each.tensor.dtype.is_float
                    and each.labels.data.summed
                ):
                    self._try(rewriter, each)

    def _try(self, rewriter: _Rewriter, op: tolk.ContractOp) -> None:
        left, right, result = op.labels.data
        reason = None
        for labels, *operands in (
            (Labels(left, right, result), op.left, op.right),
            (Labels(right, left, result), op.right, op.left),
        ):
            try:
                if rewriter.rewrite(op, labels, operands[0], operands[1], self.longest_row):
                    return
            except Declined as declined:
                reason = declined
        if reason:
            remarks.emit(self.name, f"the softmax is kept apart from this product: {reason}", location_of(op))
