"""Make a product over many axes into one of two matrices, by giving each group of axes one flat index.

        y[o, h, w] = sum x[c, h + r, w + s] * f[o, c, r, s]
    ->  y[o, p] = sum x[k / 9, p / 56 + k / 3 % 3, p % 56 + k % 3] * f[o, k]

A tensor core wants long axes, and the quotients cost little beside the loads that they address. A group is
left alone where an inner extent is symbolic, or where its innermost axis is long, and TMA might take it.

A few rows times narrow panels want the opposite. Their sum is cut into short runs, `k -> 16*k + run`, so that
threads can share one axis while each adds up the other in place, with no partial sum for each step of it.
For a tensor core a run is 32 long, or one group of a quantised weight.
"""

from __future__ import annotations

import math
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
from tolk_mlir.passes.schedule.gpu.fragments import few_row_products
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.passes.schedule.panels import panels_of

_WHOLE_BLOCKS = 64
_RUN = 16
_FRAGMENT_RUN = 32


@dataclass(frozen=True)
class FlattenProductsPass(ModulePass):
    """Merge the row, column and summed axes of a product, such as a convolution."""

    name = "kernel-flatten-products"

    few_rows_on_cores: bool = True
    """Whether the schedule will put a few 16-bit rows times a stored weight on tensor cores."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, kernel.FuncOp) and function.schedule.data is None:
                outline = Outline(function)
                if self.few_rows_on_cores and _cut_for_fragments(outline):
                    continue
                match outline.reductions:
                    case [kernel.ContractOp() as product] if (
                        outline.is_product(product) and not outline.loops
                    ):
                        if all(axes == product.named.axes for axes in outline.effects.values()):
                            for group in outline.own_axes(product):
                                _flatten(Outline(function), group)
                            shared = named_of(product.left).axes & named_of(product.right).axes
                            outline = Outline(function)
                            # One long sum keeps a pipeline full. Only the copy engine minds quotients.
                            gathered = any(each.op.offset.data.calls() for each in outline.accesses)
                            _flatten(outline, product.mentioned_axes() & shared, always=gathered)
                _cut_into_runs(Outline(function))


def _cut_for_fragments(outline: Outline) -> bool:
    """Give each such product an axis for a warp's steps, and one that warps share. False if there is none."""
    products = few_row_products(outline)
    for group in {frozenset(each.summed): each for each in products}.values():
        function, axes = outline.function, frozenset(group.summed)
        _flatten(Outline(function), axes, always=True)
        (axis,) = axes.intersection(Outline(function).extents)
        if not group.is_weighed:
            _cut(Outline(function), axis, math.gcd(_FRAGMENT_RUN, outline.size(axes)))
    return bool(products)


def _flatten(outline: Outline, group: frozenset[str], always: bool = False) -> None:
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
    if not all(extent.is_constant and int(extent) for extent in shape[1:]):
        return
    if shape[-1] % _WHOLE_BLOCKS == 0 and not always:
        return
    flat = axes[-1]
    extents = {axis: extent for axis, extent in outline.extents.items() if axis not in axes[:-1]}
    extents[flat] = outline.extent(axes)
    values = dict(zip(axes, Ranges(extents).unravel(Index.var(flat), shape), strict=True))
    _substitute(outline, extents, values, (flat,))


def _cut_into_runs(outline: Outline) -> None:
    panels = panels_of(outline)
    if not panels or len({op.axes.data for op in outline.reductions}) > 1:
        return
    axis, extent = panels[0].step, outline.extents[panels[0].step]
    if panels[0].op.axes.data == (axis,) and extent.is_constant and extent % _RUN == 0 and int(extent) > _RUN:
        _cut(outline, axis, _RUN)


def _cut(outline: Outline, axis: str, length: int) -> None:
    taken = {*outline.extents, *outline.function.symbols()}
    taken |= {op.variable.data for op in outline.ops if isinstance(op, kernel.PositionOp)}
    run = next(name for n in range(len(taken) + 1) if (name := f"run{n or ''}") not in taken)
    extents = {**outline.extents, axis: outline.extents[axis] // length, run: Index.of(length)}
    _substitute(outline, extents, {axis: Index.var(axis) * length + Index.var(run)}, (axis, run))


def _substitute(
    outline: Outline, extents: dict[str, Index], values: dict[str, Index], new: tuple[str, ...]
) -> None:
    """The axes that have `values` give way to the `new` ones, the first of which keeps an old name."""
    ranges, group = Ranges(extents), frozenset(values)
    outline.function.axes = ExtentsAttr.new(tuple(extents.items()))
    for op in outline.ops:
        for name, attribute in op.properties.items():
            if isinstance(attribute, IndexAttr):
                op.properties[name] = IndexAttr.new(ranges.simplify(attribute.data.substitute(values)))
            elif isinstance(attribute, ConditionAttr):
                op.properties[name] = ConditionAttr.new(
                    tuple(part.substitute(values) for part in attribute.data)
                )
            elif isinstance(attribute, NamesAttr):
                kept = tuple(axis for axis in attribute.data if axis in extents)
                op.properties[name] = NamesAttr.new(kept + new[1:] if new[0] in kept else kept)
        for value in op.results:
            dtype, own = named_of(value)
            if not own.isdisjoint(group):
                fixed = isinstance(op, kernel.ContractOp | kernel.ReduceOp | kernel.BroadcastOp)
                axes = own - group | {*new} if fixed else op.varies_along()
                Rewriter.replace_value_with_new_type(value, NamedType.new(Named(dtype, axes)))
