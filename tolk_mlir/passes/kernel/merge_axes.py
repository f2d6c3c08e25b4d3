"""Merge axes that a kernel always walks as one, so that short rows make one long one.

    y[64*i + j] = x[64*i + j] + 1,  i < 100, j < 64   ->   y[j] = x[j] + 1,  j < 6400

With `windows`, short axes of a matrix product merge even if one factor does not walk them as one, and that
factor's offset takes a division. So a convolution becomes a plain product of its filters with a matrix that
is never written down. A kernel that has a schedule is left alone, as that names its axes.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import permutations

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tolk_mlir.algebra.index import Index
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import ConditionAttr, ExtentsAttr, IndexAttr, Named, NamedType, NamesAttr
from tolk_mlir.dialects.named import NamedOp, named_of
from tolk_mlir.passes.schedule.outline import Outline

SHORT_SUM = 16
"""A summed axis shorter than this cannot fill the vectors that pack the other factor."""
SHORT_ROWS = 128
ENOUGH_COLUMNS = 16
"""A factor with a division in its offset is read an element at a time, so the other must have the vectors."""


@dataclass(frozen=True)
class MergeAxesPass(ModulePass):
    """Merge axes that a kernel always walks as one."""

    name = "kernel-merge-axes"

    windows: bool = False
    """Whether the axes of a convolution's window merge too, which makes it a matrix product."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, kernel.FuncOp) and function.schedule.data is None:
                while len(function.axes.data) > 1 and _merge_two(Outline(function), self.windows):
                    pass


def _merge_two(outline: Outline, windows: bool) -> bool:
    sets = {named_of(result).axes for op in outline.ops for result in op.results}
    sets |= {op.mentioned_axes() for op in outline.ops}
    for outer, inner in permutations(outline.extents, 2):
        if any((outer in axes) != (inner in axes) for axes in sets):
            continue
        extent = outline.extents[inner]
        apart = {
            op
            for op in outline.ops
            for value in op.expressions()
            if not _follows(value, outer, inner, extent)
        }
        if not apart or (windows and _is_window(outline, apart, outer, inner)):
            _merge(outline, outer, inner)
            return True
    return False


def _follows(value: Index, outer: str, inner: str, extent: Index) -> bool:
    stride = value.stride(inner)
    return stride is not None and value.stride(outer) == stride * extent


def _is_window(outline: Outline, apart: set[NamedOp], outer: str, inner: str) -> bool:
    op, extent = outline.reductions[0] if len(outline.reductions) == 1 else None, outline.extents[inner]
    if not isinstance(op, kernel.ContractOp) or not outline.is_product(op) or not extent.is_constant:
        return False
    left, right = outline.own_axes(op)
    for factor, own, others in ((op.left, left, right), (op.right, right, left)):
        if apart <= set(outline.cone([factor])):
            if inner in op.axes.data:
                return int(extent) < SHORT_SUM
            if _is_in_panels(outline, apart, outer, inner):
                return False
            # Merged rows are turned as they are stored, which only a long sum or a very short row repays.
            longest = min(max(outline.size(op.axes.data) // 4, 24), SHORT_ROWS)
            return inner in own and int(extent) <= longest and outline.size(others) >= ENOUGH_COLUMNS
    return False


def _is_in_panels(outline: Outline, apart: set[NamedOp], outer: str, inner: str) -> bool:
    """Whether the factor was packed beforehand, so that each step of `outer` has a dense block of its own."""
    loads = [access for access in outline.accesses if access.op in apart]
    return all(
        load.stride(inner) == 1 and load.stride(outer) == outline.size(load.axes - {outer}) for load in loads
    )


def _merge(outline: Outline, outer: str, inner: str) -> None:
    """`inner` takes on both."""
    extents = dict(outline.extents)
    width, both = extents[inner], Index.var(inner)
    extents[inner] *= extents.pop(outer)
    outline.function.axes = ExtentsAttr.new(tuple(extents.items()))
    ranges = Ranges(extents)

    def rewrite(value: Index) -> Index:
        if _follows(value, outer, inner, width):
            return value.substitute({outer: 0})
        return ranges.simplify(value.substitute({outer: both // width, inner: both % width}))

    for op in outline.ops:
        for name, attribute in op.properties.items():
            if isinstance(attribute, IndexAttr):
                op.properties[name] = IndexAttr.new(rewrite(attribute.data))
            elif isinstance(attribute, ConditionAttr):
                op.properties[name] = ConditionAttr.new(tuple(map(rewrite, attribute.data)))
            elif isinstance(attribute, NamesAttr):
                op.properties[name] = NamesAttr.new(tuple(axis for axis in attribute.data if axis != outer))
        for value in (*op.results, *(argument for region in op.regions for argument in region.block.args)):
            dtype, axes = named_of(value)
            if outer in axes:
                Rewriter.replace_value_with_new_type(value, NamedType.new(Named(dtype, axes - {outer})))
