"""Kernels that stream through memory: elementwise work, reductions, scans, gathers and scatters."""

from __future__ import annotations

from collections import Counter

from xdsl.ir import SSAValue

from tolk_mlir.algebra.actions import Action
from tolk_mlir.algebra.index import estimate
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import NamedOp, buffer_of, named_of
from tolk_mlir.passes.schedule.cpu.common import CpuDraft
from tolk_mlir.passes.schedule.draft import digits, round_up
from tolk_mlir.passes.schedule.outline import Reduction, cost

TASK_POINTS = 4096
"""Enough that finding a task's place costs nothing."""
SUM_BLOCK = 128
"""Tiles that are added in a row before their sum joins the total, which keeps rounding errors from piling up.
"""
WORTH_STAGING = 10
"""The cost from which a value that two loops need is kept in scratch rather than computed twice."""
FOLD_BLOCK = 256


def plan_streams(draft: CpuDraft) -> None:
    outline = draft.outline
    lanes = _lanes(draft)
    vector_axes = _vector_axes(draft, lanes)
    for axis in vector_axes:
        across = draft.transposes(outline.accesses, axis, lanes)
        draft.tiles |= {
            **{k: v for k, v in across.items() if k not in vector_axes},
            axis: draft.vectors(axis, lanes, 1 if across else _unroll(draft, axis)),
        }
    _interleave_rows(draft, vector_axes)
    _stage_shared(draft)
    for loop in outline.loops:
        if isinstance(loop, kernel.FoldOp):
            draft.blocks[loop.axis.data] = FOLD_BLOCK
            _stage_fold(draft, loop, vector_axes)
    for op in outline.reductions:
        if op.parent_op() is outline.function:
            _block_reduction(draft, op, vector_axes)
    _share_out(draft, vector_axes)
    for access in outline.accesses:
        buffer = buffer_of(access.op.buffer)
        if (
            buffer.access == "out"
            and estimate(buffer.size) * buffer.dtype.itemsize >= draft.target.last_cache_bytes // 4
        ):
            draft.others.append(Action.of("stream", outline.name(access.op.buffer)))


def _lanes(draft: CpuDraft) -> int:
    """Fill a vector with the widest type of the busiest ops. Indices do not count: most never reach a
    register.
    """
    outline = draft.outline
    busiest = max((outline.size(access.axes) for access in outline.accesses), default=0)
    widths = [access.dtype.itemsize for access in outline.accesses if 4 * outline.size(access.axes) > busiest]
    computed = [op for op in outline.ops if isinstance(op, kernel.ApplyOp | Reduction)]
    widths += (min(op.named.dtype.itemsize, 4) for op in computed)
    return draft.target.vector_bytes // max(widths, default=4)


def _vector_axes(draft: CpuDraft, lanes: int) -> list[str]:
    """The axes that save the most by being vectors, no two of which meet in one op."""
    outline = draft.outline
    accesses = {access.op: access for access in outline.accesses}
    spans = {
        op: outline.axes(op) for op in outline.ops if not isinstance(op, kernel.AxisLoopOp | kernel.YieldOp)
    }

    def saving(op: NamedOp, axis: str) -> float:
        filled = draft.size(axis) / -(-draft.size(axis) // lanes)
        scalar = vector = float(cost(op))
        if isinstance(op, kernel.LoadOp | kernel.StoreOp):
            weight = 1.25 if isinstance(op, kernel.StoreOp) else 1
            scalar, vector = weight, weight * draft.access_cost(accesses[op], axis, lanes)
        ending = 8 * outline.size(op.named.axes) if isinstance(op, Reduction) and axis in op.axes.data else 0
        return outline.size(spans[op]) * (scalar - vector / filled) - ending

    savings = {
        axis: sum(saving(op, axis) for op, axes in spans.items() if axis in axes)
        for axis in reversed(outline.extents)
        if axis not in draft.serial and draft.size(axis) > 1
    }
    chosen: list[str] = []
    for axis in sorted(savings, key=lambda axis: -savings[axis]):
        if savings[axis] > 0 and not any(
            axis in axes and not axes.isdisjoint(chosen) for axes in spans.values()
        ):
            chosen.append(axis)
    return chosen


def _unroll(draft: CpuDraft, axis: str) -> int:
    """Independent vectors hide latency, but each copy of a long body costs compile time."""
    outline = draft.outline
    body = sum(cost(op) for op in outline.ops if axis in outline.axes(op))
    body += sum(8 for access in outline.accesses if access.stride(axis) not in (0, 1, -1))
    return 4 if body <= 32 else 2 if body <= 128 else 1


def _interleave_rows(draft: CpuDraft, vector_axes: list[str]) -> None:
    """Take several rows at once where they share a load, or where one row alone would wait on itself."""
    outline = draft.outline
    rows = [axis for axis in outline.independent if not draft.tiles.get(axis)]
    if not rows or any(isinstance(loop, kernel.FoldOp) for loop in outline.loops):
        return
    row = rows[-1]
    summed = {axis for op in outline.reductions for axis in op.axes.data}
    shares = len(outline.reductions) == 1 and any(
        row not in access.axes and access.axes & summed & set(vector_axes) for access in outline.accesses
    )
    scans = any(loop.results for loop in outline.loops) and not vector_axes
    if (shares and draft.options.matrix_vector) or scans:
        draft.tiles[row] = digits(min(4, draft.size(row)))
        for axis in vector_axes:
            draft.tiles[axis] = draft.vectors(axis, draft.tiles[axis][-1].size, 2)


def _stage_shared(draft: CpuDraft) -> None:
    """Keep a costly value in scratch if several loops along one row need it, as a softmax's do its
    exponentials.
    """
    outline = draft.outline
    if outline.loops:
        return
    nests = [op.operands for op in outline.reductions]
    nests += ([op.value for op in outline.effects if isinstance(op, kernel.StoreOp)],)
    cones = [outline.cone(values) for values in nests]
    counts = Counter(op for cone in cones for op in cone)
    summed = {
        axis for op in outline.reductions for axis in op.axes.data if draft.size(axis) > draft.tile(axis)
    }
    covered: set[NamedOp] = set()
    for op in reversed(outline.ops):
        if counts[op] < 2 or op in covered or not isinstance(op, kernel.ApplyOp | Reduction):
            continue
        cone = [each for each in outline.cone(op.results) if each.named.axes == op.named.axes]
        work = sum(cost(each) * outline.size(each.mentioned_axes()) for each in cone)
        row = outline.size(op.named.axes - set(outline.independent)) * op.named.dtype.itemsize
        wide = max((draft.tile(axis) for axis in outline.independent), default=1)
        if op.named.axes & summed and work >= WORTH_STAGING and row * wide <= draft.target.l2_bytes:
            draft.staged[op.result] = {}
            covered.update(cone)


def _stage_fold(draft: CpuDraft, fold: kernel.FoldOp, vector_axes: list[str]) -> None:
    """Keep the operands of a block's reductions, and work out by whole vectors those that can be."""
    outline, axis = draft.outline, fold.axis.data
    scalar_rows = not any(draft.tiles.get(other) for other in outline.independent)
    for op in fold.block.ops:
        value: SSAValue | None = op.operands[0] if isinstance(op, Reduction) else None
        if value is not None and axis in named_of(value).axes and not isinstance(value.owner, kernel.LoadOp):
            inside = value.owner.parent_op() is fold
            lanes = draft.lanes(named_of(value).dtype)
            flat = inside and scalar_rows and named_of(value).axes.isdisjoint(vector_axes)
            draft.staged[value] = {axis: digits(vector=lanes)} if flat else {}


def _block_reduction(draft: CpuDraft, op: Reduction, vector_axes: list[str]) -> None:
    outline = draft.outline
    axes = outline.in_order(op.axes.data)
    if not axes or outline.loops:
        return
    along = axes[-1]
    columns = [axis for axis in vector_axes if axis in op.named.axes and axis in outline.independent]
    strides = [abs(load.stride(along) or 0) for value in op.operands for load in outline.loads_under(value)]
    shared = any(
        not named_of(value).axes.isdisjoint(axes)
        for value in draft.staged
        if value.owner not in outline.reductions
    )
    if shared:
        return
    if (
        columns
        and draft.size(columns[0]) > 2 * draft.tile(columns[0])
        and draft.size(along) >= 16
        and max(strides, default=0) >= draft.size(columns[0])
    ):
        # Down a strip of columns, each cache line would come from another page. Go along a few rows instead.
        draft.staged[op.result] = {}
        draft.blocks[along] = 8
        width = draft.target.l1_bytes // 2 // op.named.dtype.itemsize
        share = -(-outline.size(outline.independent) // draft.target.cores)
        draft.blocks[columns[0]] = draft.even_block(columns[0], min(width, max(share, 256)))
    elif op.named.dtype.is_float and (not isinstance(op, kernel.ReduceOp) or op.kind.data == "add"):
        # The block goes on the outermost axis that has to be cut for the rest to be short enough.
        steps = 1
        for axis in reversed(axes):
            tiles = -(-draft.size(axis) // draft.tile(axis))
            if steps * tiles > 2 * SUM_BLOCK or not outline.extents[axis].is_constant:
                draft.blocks.setdefault(axis, max(SUM_BLOCK // steps, 1) * draft.tile(axis))
                break
            steps *= tiles


def _share_out(draft: CpuDraft, vector_axes: list[str]) -> None:
    """Leave the innermost axes whole until they make a task, and share out the others."""
    outline = draft.outline
    axes = outline.independent
    points = max((outline.size(outline.axes(op)) for op in outline.ops), default=1) // max(
        outline.size(axes), 1
    )
    transposed = [axis for axis in axes if draft.tile(axis) >= 8]
    if len(transposed) == 2 and all(draft.size(axis) > 64 for axis in transposed):
        draft.blocks |= dict.fromkeys(transposed, 64)
    for place, axis in reversed(list(enumerate(axes))):
        fixed = outline.extents[axis].is_constant
        if axis in draft.blocks or not fixed or points * draft.size(axis) > TASK_POINTS:
            draft.blocks.setdefault(axis, round_up(max(TASK_POINTS // max(points, 1), 1), draft.tile(axis)))
            if (
                fixed
                and draft.size(axis) <= 2 * draft.blocks[axis]
                and axis not in transposed
                and points < TASK_POINTS
                and place
            ):
                del draft.blocks[axis]
                place -= 1
            draft.parallel = axes[: place + 1]
            return
        points *= draft.size(axis)
