"""A kernel's tensor maps, as an attribute of its `llvm.func`: a list of numbers and sizes for each."""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.dialects import llvm
from xdsl.dialects.builtin import ArrayAttr

from tolk_mlir.algebra.index import Index, IndexLike
from tolk_mlir.artifact.program import TensorMap
from tolk_mlir.dialects.attributes import IndicesAttr
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase

_NAME = "kernel.tensor_maps"


def set_tensor_maps(function: llvm.FuncOp, maps: Iterable[TensorMap]) -> None:
    rows: list[tuple[IndexLike, ...]] = [
        (m.buffer, m.itemsize, m.swizzle, int(m.rounds), *m.box, *m.extents, *m.strides) for m in maps
    ]
    if rows:
        function.attributes[_NAME] = ArrayAttr([IndicesAttr(tuple(map(Index.of, row))) for row in rows])


def tensor_maps_of(function: llvm.FuncOp) -> tuple[TensorMap, ...]:
    rows = function.attributes.get(_NAME, ArrayAttr([]))
    maps = []
    for row in rows.data if isinstance(rows, ArrayAttr) else (None,):
        if not isinstance(row, IndicesAttr) or len(row.data) != 12 or any(n.terms for n in row.data[:7]):
            detail = f"the {_NAME} attribute of @{function.sym_name.data} is malformed"
            raise CauseAt(Phase.BACKEND_CODEGEN, InvalidInput("llvm", detail))
        buffer, itemsize, swizzle, rounds, *box = map(int, row.data[:7])
        extents, strides = row.data[7:10], row.data[10:]
        maps.append(TensorMap(buffer, itemsize, extents, strides, tuple(box), swizzle, bool(rounds)))
    return tuple(maps)
