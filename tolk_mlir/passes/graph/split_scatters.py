"""Give each run of a scatter's updates its own copy of the result, so that the runs can go in parallel.

    scatter add(u[16384], base[1000], i[16384])
        ->  base + sum(scatter add(u[256, 64], zeros[256, 1000], run, i))

Atomic additions would give other bits on every run. The copies must fit a budget, so a large result gets
none, and on a GPU is left to `tile-share-scatters`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.dtypes import Scalar
from tolk_mlir.algebra.index import Index, ceil_div, product
from tolk_mlir.algebra.layout import WARP_LANES
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.passes.graph.editor import Editor, functions_of, shape_of
from tolk_mlir.passes.graph.identities import neutral
from tolk_mlir.targets import get_target


class _Copying(NamedTuple):
    shortest_run: int
    most_elements: int
    """That are updated side by side: a row of each copy."""
    updates_each: int
    """The fewest updates for each element of the copies, which must be filled and then summed."""


_COPYINGS = {
    "cpu": _Copying(shortest_run=1 << 14, most_elements=32, updates_each=8),
    "nvptx": _Copying(shortest_run=64, most_elements=1 << 15, updates_each=0),
}
_FEWEST_COPIES = 4
_FEWER_FOR_ROWS = 3


@dataclass(frozen=True)
class SplitScattersPass(ModulePass):
    """Scatter into several copies at once, and then combine them."""

    name = "tolk-split-scatters"

    target: str = "host"
    size: int = 24
    """The copies have at most `2**size` elements, or an eighth of that if whole rows are scattered."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions_of(op):
            editor = Editor(function)
            for each in editor.sweep():
                if isinstance(each, tolk.ScatterOp) and not each.keeps_rows:
                    self._split(editor, each)

    def _split(self, editor: Editor, op: tolk.ScatterOp) -> None:
        kind, (dtype, shape) = op.kind.data, op.tensor
        count, row = product(shape_of(op.indices[0])), shape[len(op.indices) :]
        # Partial products can reach both 0 and infinity where the whole product does neither.
        if kind == "set" or (kind == "mul" and dtype.is_float):
            return
        if not (count.is_constant and op.tensor.size.is_constant and int(op.tensor.size)):
            return
        # Tasks can also share a run by where its rows go, which needs no copy.
        size = self.size - _FEWER_FOR_ROWS * (int(product(row)) >= WARP_LANES)
        budget = (1 << max(size, 0)) // int(op.tensor.size)
        copying, width = _COPYINGS[get_target(self.target).family], int(product(row))
        if copying.updates_each:
            budget = min(budget, int(count) * width // copying.updates_each // int(op.tensor.size))
        copies = min(int(count) // copying.shortest_run, budget, copying.most_elements // width)
        if copies < _FEWEST_COPIES:
            return
        wide, length = dtype.computed_as, ceil_div(count, copies)
        runs = ceil_div(count, length)

        def in_runs(value: SSAValue, rest: tuple[Index, ...], fill: Scalar) -> SSAValue:
            return editor.split_axis(editor.reshape(value, (count, *rest)), 0, runs, length, fill)

        updates = in_runs(editor.cast(op.updates, wide), row, neutral(kind, wide))
        indices = [in_runs(index, (), 0) for index in op.indices]
        run, blank = editor.iota(Index.var(tolk.coordinate(0)), (runs, length)), Tensor(wide, (runs, *shape))
        operands = [updates, editor.constant(neutral(kind, wide), blank), run, *indices]
        total = editor.reduce(kind, editor.make(tolk.ScatterOp, operands, blank, kind=kind), [0])
        editor.replace(op, editor.cast(editor.apply(kind, editor.cast(op.base, wide), total), dtype))
