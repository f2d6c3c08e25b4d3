"""Check the indices of a gather or scatter whose result may be computed only in part, or not at all.

    x[i][:1]   ->   x[i][:1],  and  materialize(arange(len(x))[i]),  which nothing uses

An index is checked where an element is read through it, and later passes compute only the elements that a
result needs. NumPy raises `IndexError` for any of them. A materialised gather is never dead code.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.passes.graph.editor import Editor, functions_of, shape_of


@dataclass(frozen=True)
class GuardIndicesPass(ModulePass):
    """Keep the check of every index, even where its element is not needed."""

    name = "tolk-guard-indices"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions_of(op):
            editor, whole = Editor(function), set[SSAValue]()
            editor.location = UNKNOWN_LOC
            for each in list(function.block.ops)[::-1]:
                is_effect = not each.results or tolk.is_index_check(each)
                if is_effect or (not whole.isdisjoint(each.results) and 0 not in shape_of(each.results[0])):
                    whole.update(_read_whole(each))
                elif isinstance(each, tolk.GatherOp | tolk.ScatterOp):
                    editor.cursor = each
                    array = each.input if isinstance(each, tolk.GatherOp) else each.base
                    for index, extent in zip(each.indices, shape_of(array), strict=False):
                        if not _is_whole_axis(index, extent):
                            places = editor.make(
                                tolk.IotaOp, (), Tensor(DType.I64, (extent,)), value=tolk.coordinates(1)[0]
                            )
                            editor.materialize(
                                editor.make(tolk.GatherOp, [places, index], tolk.tensor_of(index))
                            )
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
