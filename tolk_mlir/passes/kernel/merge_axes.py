"""Merge axes that a kernel always walks as one, so that short rows make one long one.

    y[64*i + j] = x[64*i + j] + 1,  i < 100, j < 64   ->   y[j] = x[j] + 1,  j < 6400

A kernel that has a schedule is left alone, as that names its axes.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import permutations

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import ConditionAttr, ExtentsAttr, IndexAttr, Named, NamedType, NamesAttr
from tolk_mlir.dialects.named import NamedOp, named_of


@dataclass(frozen=True)
class MergeAxesPass(ModulePass):
    """Merge axes that a kernel always walks as one."""

    name = "kernel-merge-axes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, kernel.FuncOp) and function.schedule.data is None:
                _merge(function)


def _merge(function: kernel.FuncOp) -> None:
    ops = [op for op in function.body.walk() if isinstance(op, NamedOp)]
    expressions = {value for op in ops for value in op.expressions()}
    sets = {named_of(result).axes for op in ops for result in op.results} | {
        op.mentioned_axes() for op in ops
    }
    extents = dict(function.axes.data)
    strides = {axis: [value.stride(axis) for value in expressions] for axis in extents}

    def follows(outer: str, inner: str) -> bool:
        together = all((outer in axes) == (inner in axes) for axes in sets)
        pairs = zip(strides[outer], strides[inner], strict=True)
        return together and all(b is not None and a == b * extents[inner] for a, b in pairs)

    gone: dict[str, Index] = {}
    while pair := next((pair for pair in permutations(extents, 2) if follows(*pair)), None):
        extents[pair[1]] *= extents.pop(pair[0])
        gone[pair[0]] = Index.of(0)
    if not gone:
        return
    function.axes = ExtentsAttr.new(tuple(extents.items()))
    for op in ops:
        for name, attribute in op.properties.items():
            if isinstance(attribute, IndexAttr):
                op.properties[name] = IndexAttr.new(attribute.data.substitute(gone))
            elif isinstance(attribute, ConditionAttr):
                op.properties[name] = ConditionAttr.new(
                    tuple(part.substitute(gone) for part in attribute.data)
                )
            elif isinstance(attribute, NamesAttr):
                op.properties[name] = NamesAttr.new(
                    tuple(axis for axis in attribute.data if axis not in gone)
                )
        for value in (*op.results, *(argument for region in op.regions for argument in region.block.args)):
            dtype, axes = named_of(value)
            if not axes.isdisjoint(gone):
                Rewriter.replace_value_with_new_type(
                    value, NamedType.new(Named(dtype, axes.difference(gone)))
                )
