"""Choose the axes along which a kernel's vectors run, by counting the instructions that each choice saves."""

from __future__ import annotations

from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import NamedOp
from tolk_mlir.passes.schedule.cpu.common import CpuDraft
from tolk_mlir.passes.schedule.outline import Reduction, cost

HORIZONTAL_REDUCTION = 8


def vector_lanes(draft: CpuDraft) -> int:
    """Fill a vector with the widest type of the busiest ops. Most indices never reach a register."""
    outline = draft.outline
    busiest = max((outline.size(access.axes) for access in outline.accesses), default=0)
    widths = [access.dtype.itemsize for access in outline.accesses if 4 * outline.size(access.axes) > busiest]
    computed = [op for op in outline.ops if isinstance(op, kernel.ApplyOp | Reduction)]
    widths += (min(op.named.dtype.itemsize, 4) for op in computed)
    return draft.target.vector_bytes // max(widths, default=4)


def vector_axes(draft: CpuDraft, lanes: int) -> list[str]:
    """The axes that between them save the most, no two of which meet in one op."""
    outline = draft.outline
    accesses = {access.op: access for access in outline.accesses}
    spans = {
        op: outline.axes(op) for op in outline.ops if not isinstance(op, kernel.AxisLoopOp | kernel.YieldOp)
    }

    def saving(op: NamedOp, axis: str) -> float:
        filled = draft.size(axis) / -(-draft.size(axis) // lanes)
        scalar = vector = float(cost(op))
        if isinstance(op, kernel.LoadOp | kernel.StoreOp):
            scalar = 1.25 if isinstance(op, kernel.StoreOp) else 1
            vector = scalar * draft.access_cost(accesses[op], axis, lanes)
        endings = outline.size(op.named.axes) if isinstance(op, Reduction) and axis in op.axes.data else 0
        return outline.size(spans[op]) * (scalar - vector / filled) - HORIZONTAL_REDUCTION * endings

    savings = {
        axis: sum(saving(op, axis) for op, axes in spans.items() if axis in axes)
        for axis in reversed(outline.extents)
        if axis not in draft.serial and draft.size(axis) > 1
    }
    useful = sorted((axis for axis in savings if savings[axis] > 0), key=lambda axis: -savings[axis])
    meetings = set(spans.values())

    def starting_with(first: str) -> list[str]:
        chosen = [first]
        for axis in useful:
            if not any(axis in axes and not axes.isdisjoint(chosen) for axes in meetings):
                chosen.append(axis)
        return chosen

    return max(map(starting_with, useful), key=lambda axes: sum(savings[axis] for axis in axes), default=[])
