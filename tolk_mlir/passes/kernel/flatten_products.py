"""Make a product over many axes into one of two matrices, by giving each group of axes one flat index.

        y[o, h, w] = sum x[c, h + r, w + s] * f[o, c, r, s]
    ->  y[o, p] = sum x[k / 9, p / 56 + k / 3 % 3, p % 56 + k % 3] * f[o, k]

A tensor core wants long axes, and the quotients cost little beside the loads that they address. A group is
left alone where an inner extent is symbolic, or where its innermost axis is long already.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tolk_mlir.algebra.index import Index
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import ConditionAttr, ExtentsAttr, IndexAttr, Named, NamedType, NamesAttr
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.schedule.outline import Outline

_WHOLE_BLOCKS = 64


@dataclass(frozen=True)
class FlattenProductsPass(ModulePass):
    """Merge the row, column and summed axes of a product, such as a convolution."""

    name = "kernel-flatten-products"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, kernel.FuncOp) and function.schedule.data is None:
                outline = Outline(function)
                match outline.reductions:
                    case [kernel.ContractOp() as product] if (
                        outline.is_product(product) and not outline.loops
                    ):
                        if all(axes == product.named.axes for axes in outline.effects.values()):
                            for group in (*outline.own_axes(product), product.mentioned_axes()):
                                _flatten(Outline(function), group)


def _flatten(outline: Outline, group: frozenset[str]) -> None:
    if len(group) < 2:
        return
    # In the order that they have in memory, wherever some access has them all apart.
    ranked = (
        [access.stride(axis) or 0 for axis in outline.in_order(group)]
        for access in reversed(outline.accesses)
        if group <= access.axes
    )
    strides = next((found for found in ranked if len(set(found)) == len(found)), None) or [0] * len(group)
    axes = [
        axis
        for _, axis in sorted(zip(strides, outline.in_order(group), strict=True), key=lambda p: -abs(p[0]))
    ]
    shape = [outline.extents[axis] for axis in axes]
    if not all(extent.is_constant and int(extent) for extent in shape[1:]) or shape[-1] % _WHOLE_BLOCKS == 0:
        return
    flat, function = axes[-1], outline.function
    extents = {axis: extent for axis, extent in outline.extents.items() if axis not in axes[:-1]}
    extents[flat] = outline.extent(axes)
    ranges = Ranges(extents)
    values = dict(zip(axes, ranges.unravel(Index.var(flat), shape), strict=True))
    function.axes = ExtentsAttr.new(tuple(extents.items()))
    for op in outline.ops:
        for name, attribute in op.properties.items():
            if isinstance(attribute, IndexAttr):
                op.properties[name] = IndexAttr.new(ranges.simplify(attribute.data.substitute(values)))
            elif isinstance(attribute, ConditionAttr):
                op.properties[name] = ConditionAttr.new(
                    tuple(part.substitute(values) for part in attribute.data)
                )
            elif isinstance(attribute, NamesAttr):
                op.properties[name] = NamesAttr.new(tuple(axis for axis in attribute.data if axis in extents))
        for value in op.results:
            dtype, own = named_of(value)
            if not own.isdisjoint(group):
                Rewriter.replace_value_with_new_type(value, NamedType.new(Named(dtype, own - group | {flat})))
