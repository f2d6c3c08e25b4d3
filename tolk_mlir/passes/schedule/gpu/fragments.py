"""Products of a few 16-bit rows with a stored weight, decoded straight into a tensor core's fragments.

The weight is the core's left factor, so that the rows fill only its eight columns. Nothing is staged. A lane
takes neighbouring columns of the weight and a stretch of the sum, which makes whole vectors and whole words
of both factors, and the warps of a workgroup take other runs of the sum.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from tolk_mlir.algebra.actions import Action
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.schedule.draft import Draft, round_up
from tolk_mlir.passes.schedule.gpu.cores import column_layout
from tolk_mlir.passes.schedule.gpu.layouts import lanes, layout, power_above, registers, vector, warps
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.passes.schedule.panels import WIDEST_PANEL
from tolk_mlir.targets.gpu import GpuTarget

if TYPE_CHECKING:
    from tolk_mlir.passes.schedule.choose import SchedulePass

_MOST_ROWS = 32
_STEP = 16
"""Both the columns of the weight and the summed elements that one instruction takes."""


class FewRows(NamedTuple):
    op: kernel.ContractOp
    row: str
    column: str
    summed: tuple[str, ...]
    """The summed axes that both factors have."""
    is_weighed: bool
    """Whether these are the sums of groups, which a further contraction weighs by their scales."""


def _few_rows(outline: Outline, op: kernel.ContractOp, side: int) -> FewRows | None:
    weight, act = op.operands[side], op.operands[1 - side]
    own, rows = outline.own_axes(op)[side], outline.own_axes(op)[1 - side]
    loads, dtype = outline.loads_under(weight), named_of(act).dtype
    if not (dtype.is_narrow_float and dtype.bits == 16 and loads and len(rows) == 1):
        return None
    if not isinstance(act.owner, kernel.LoadOp) or act.owner.using:
        return None
    column = next((axis for axis in own if all(load.stride(axis) == 1 for load in loads)), None)
    summed = tuple(outline.in_order(op.mentioned_axes() & named_of(act).axes & named_of(weight).axes))
    if column is None or not outline.extent((*rows, column, *summed)).is_constant:
        return None
    in_panels = outline.size([column]) <= WIDEST_PANEL and len(own) > 1
    if outline.size(rows) > _MOST_ROWS or outline.size(summed) % _STEP or not outline.size(outline.axes(op)):
        return None
    if isinstance(weight.owner, kernel.LoadOp) and (weight.owner.using or not in_panels):
        return None
    return FewRows(op, min(rows), column, summed, bool(op.named.axes - outline.reductions[-1].named.axes))


def few_row_products(outline: Outline) -> list[FewRows]:
    """Such products, if they and their weighing are the kernel's only reductions, with all the same axes."""
    found: list[FewRows] = []
    for op in outline.reductions if not outline.loops else ():
        if not isinstance(op, kernel.ContractOp):
            return []
        if not any(each.op.result is op.left and each.is_weighed for each in found):
            if (product := _few_rows(outline, op, 1) or _few_rows(outline, op, 0)) is None:
                return []
            found.append(product)
    if len({(each.row, each.column, named_of(each.op.left).dtype) for each in found}) != 1:
        return []
    kept = outline.reductions[-1].named.axes
    return (
        found if set(outline.effects.values()) == {kept} and kept >= {found[0].row, found[0].column} else []
    )


def schedule_fragments(draft: Draft, target: GpuTarget, options: SchedulePass) -> bool:
    """Returns whether the kernel is such products, as `kernel-flatten-products` leaves them."""
    outline = draft.outline
    products = few_row_products(outline)
    if not products or options.tensor_cores != 1 or options.core_number >= 0 or not options.pad_for_cores:
        return False
    kept, first = outline.reductions[-1].named.axes, products[0]
    runs = [(*outline.in_order(each.op.named.axes - kept), *each.summed) for each in products]
    if any(len(axes) != 2 or outline.size(axes[1:]) not in (16, 32, 64, 128) for axes in runs):
        return False
    width = min(WIDEST_PANEL, max(power_above(outline.size([first.column])), _STEP))
    while width > _STEP and outline.size(kept - {first.row}) < width * target.cores:
        width //= 2
    draft.tiles[first.row] = column_layout(round_up(outline.size([first.row]), 8))
    draft.tiles[first.column] = layout(lanes(8, 4), registers(width // 8))
    # One block of rows needs few registers, so more warps can keep loads in flight.
    warp_count = 16 if draft.tile(first.row) == 8 else 8
    for each, (shared, run) in zip(products, runs, strict=True):
        draft.tiles[shared] = layout(warps(min(warp_count, power_above(outline.size([shared])))))
        draft.tiles[run] = layout(lanes(4), registers(math.gcd(outline.size([run]), 64) // 8), vector(2))
        draft.order += [shared, run, *(axis for axis in each.op.axes.data if axis not in each.summed)]
    draft.order = list(dict.fromkeys(draft.order))
    draft.parallel = [*outline.in_order(kept - {first.column}), first.column]
    core = next(c for c in target.tensor_cores if c.warps == 1 and c.factor is named_of(first.op.left).dtype)
    draft.others.append(Action.of("mma", core.name))
    return True
