"""Check the indices of a gather or scatter whose result may be computed only in part, or not at all.

    x[i][:1]   ->   x[i][:1],  and  materialize(arange(len(x))[i]),  which nothing uses

An index is checked where an element is read through it, and later passes compute only the elements that a
result needs. NumPy raises `IndexError` for any of them. A materialised gather is never dead code.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects import tolk
from tolk_mlir.passes.graph.editor import Editor, functions_of, shape_of


@dataclass(frozen=True)
class GuardIndicesPass(ModulePass):
    """Keep the check of every index, even where its element is not needed."""

    name = "tolk-guard-indices"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions_of(op):
            _guard(function, set(function.block.ops))


def guard_dropped(function: tolk.FuncOp, dropped: Sequence[SSAValue]) -> None:
    """Keep the checks behind values that a rewrite has stopped reading, before dead ops are removed."""
    behind = {value.owner for value in dropped}
    for op in reversed(function.block.ops):
        if op in behind:
            behind.update(operand.owner for operand in op.operands)
    _guard(function, behind)


def _guard(function: tolk.FuncOp, among: Container[object]) -> None:
    editor, whole = Editor(function), set[SSAValue]()
    editor.location = UNKNOWN_LOC
    for op in list(function.block.ops)[::-1]:
        is_effect = not op.results or tolk.is_index_check(op)
        if is_effect or (not whole.isdisjoint(op.results) and 0 not in shape_of(op.results[0])):
            whole.update(_read_whole(op))
        elif isinstance(op, tolk.GatherOp | tolk.ScatterOp) and op in among:
            editor.cursor = op
            array = op.input if isinstance(op, tolk.GatherOp) else op.base
            for index, extent in zip(op.indices, shape_of(array), strict=False):
                if not _is_whole_axis(index, extent):
                    places = editor.iota(tolk.coordinates(1)[0], (extent,))
                    editor.materialize(editor.make(tolk.GatherOp, [places, index], tolk.tensor_of(index)))
                    whole.add(index)


def _read_whole(op: Operation) -> list[SSAValue]:
    """The operands of which `op` needs every element, when all of its own are needed."""
    if isinstance(op, tolk.SliceOp | tolk.ReindexOp):
        return []
    return list(op.indices if isinstance(op, tolk.GatherOp) else op.operands)


def _is_whole_axis(index: SSAValue, extent: Index) -> bool:
    """Whether the index only counts along an axis that long, as front ends have it beside a real one."""
    while isinstance(view := index.owner, tolk.ViewOp):
        index = view.input
    places = zip(tolk.coordinates(len(shape_of(index))), shape_of(index), strict=True)
    return isinstance(index.owner, tolk.IotaOp) and (index.owner.value.data, extent) in places
