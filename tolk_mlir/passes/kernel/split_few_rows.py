"""Give a product with a symbolic number of rows two more kernels: for one row, and for a few.

    launch @y   ->   launch @y_one, if n is 1        axes (i < min(n, 1), ...)
                     launch @y_few, if n is 2 to 8   axes (i < min(n, 8), ...)
                     launch @y, if n is more

Many rows repay a copy of the other factor into scratch. A few are bound by the reading of it, so no one
schedule suits all. A factor that is small, or has been packed, needs no such copy, and is left alone.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tolk_mlir.algebra.formats import FEW_ROWS
from tolk_mlir.algebra.index import minimum
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import ExtentsAttr, IndexAttr
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.fusion.builder import distinct_name, symbol_names
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.passes.schedule.panels import has_short_rows

LARGE_FACTOR = 1 << 18
_LIMITS = {"one": 1, "few": FEW_ROWS}


def _symbolic_rows(outline: Outline) -> str | None:
    """The axis of the rows, if the kernel is a product that would gain."""
    if (op := outline.sole_product) is None:
        return None
    for rows, weight in zip(outline.own_axes(op), (op.right, op.left), strict=True):
        size = outline.extent(named_of(weight).axes)
        if (
            len(rows) == 1
            and size.is_constant
            and int(size) >= LARGE_FACTOR
            and outline.size(rows) > FEW_ROWS
        ):
            packed = isinstance(weight.owner, kernel.LoadOp) and has_short_rows(outline, op, weight)
            return None if packed or outline.extent(rows).is_constant else min(rows)
    return None


@dataclass(frozen=True)
class SplitFewRowsPass(ModulePass):
    name = "kernel-split-few-rows"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        launches = [each for plan in op.ops if isinstance(plan, kernel.ProgramOp) for each in plan.block.ops]
        names = symbol_names(op)
        for function in list(op.ops):
            if not isinstance(function, kernel.FuncOp) or function.schedule.data is not None:
                continue
            own = [
                each
                for each in launches
                if isinstance(each, kernel.LaunchOp) and each.kernel == function.sym_name
            ]
            axis = _symbolic_rows(Outline(function))
            if axis is None or any(launch.repeat.data is not None for launch in own):
                continue
            extents = dict(function.axes.data)
            beyond = [minimum(extents[axis] // (most + 1), 1) for most in (0, *_LIMITS.values())]
            for (name, most), (enough, too_many) in zip(_LIMITS.items(), pairwise(beyond), strict=True):
                copy = function.clone()
                copy.sym_name = StringAttr(distinct_name(f"{function.sym_name.data}_{name}", names))
                copy.axes = ExtentsAttr.new(tuple((extents | {axis: minimum(extents[axis], most)}).items()))
                op.body.block.insert_op_before(copy, function)
                for launch in own:
                    other = launch.clone()
                    other.kernel, other.repeat = copy.sym_name, IndexAttr.new(enough - too_many)
                    Rewriter.insert_op(other, InsertPoint.before(launch))
            for launch in own:
                launch.repeat = IndexAttr.new(beyond[-1])
