"""Kernels that stream through memory: elementwise work, reductions, scans, gathers and scatters."""

from __future__ import annotations

from collections import Counter

from tolk_mlir.algebra.actions import Action
from tolk_mlir.algebra.index import estimate
from tolk_mlir.algebra.layout import layout_size
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import NamedOp, named_of
from tolk_mlir.passes.schedule.cpu.attention import block_operands
from tolk_mlir.passes.schedule.cpu.common import CpuDraft
from tolk_mlir.passes.schedule.cpu.vectors import vector_axes, vector_lanes
from tolk_mlir.passes.schedule.draft import digits, round_up
from tolk_mlir.passes.schedule.outline import Outline, Reduction, cost
from tolk_mlir.passes.schedule.record import LONGEST_RUN
from tolk_mlir.targets.description import CACHE_LINE

TASK_POINTS = 4096
"""Enough that finding a task's place costs nothing."""
WORTH_STAGING = 10
"""The cost from which a value that two loops need is kept in scratch rather than computed twice."""
FOLD_BLOCK = 256
ROWS_AT_ONCE = 8
"""Of a column reduction: as many streams as the prefetcher follows well."""
PREFETCH_BYTES = 6 << 10
WIDEST_TRANSPOSE = 16
REUSES = 32
MANY_ROWS = 32
ROWS_TOGETHER = 4
MUCH_WORK = 1 << 24
TINY_BODY, SHORT_BODY, LONG_BODY, HUGE_BODY = 8, 32, 128, 1024
"""Instructions for one vector."""
WHOLE_ROW = 8
"""The most vectors in a row that is taken as one tile."""


def plan_streams(draft: CpuDraft) -> None:
    outline, lanes = draft.outline, vector_lanes(draft)
    vectors = vector_axes(draft, lanes) if draft.options.vectorize else []
    for axis in vectors:
        _tile(draft, axis, lanes, vectors)
    _interleave_rows(draft, vectors)
    _stage_shared(draft)
    for loop in outline.loops:
        if isinstance(loop, kernel.FoldOp):
            _plan_fold(draft, loop)
    for op in outline.reductions if not outline.loops else ():
        _block_reduction(draft, op, vectors)
    _share_out(draft, _pack_small_operands(draft, vectors))
    _prefetch_rows(draft, vectors)


def _tile(draft: CpuDraft, axis: str, lanes: int, vectors: list[str]) -> None:
    outline = draft.outline
    across = draft.transposes(outline.accesses, axis, min(lanes, WIDEST_TRANSPOSE))
    if not across or not across.keys().isdisjoint(vectors):
        body, chain = _work_along(outline, axis)
        # Independent vectors hide latency, but each copy of a long body costs compile time.
        affordable = body <= (HUGE_BODY if estimate(outline.operations) >= MUCH_WORK else 2 * SHORT_BODY)
        waits = affordable and 2 * chain >= body
        most = 4 if body <= SHORT_BODY or waits else 2 if body <= LONG_BODY else 1
        kept = any(axis in op.named.axes for op in outline.reductions)
        # In a row that is one tile, each vector of a concatenation computes only its own piece.
        joins = any(isinstance(op, kernel.TestOp) and op.named.axes == {axis} for op in outline.ops)
        whole = (body <= TINY_BODY if kept else joins and body <= SHORT_BODY) and draft.size(
            axis
        ) <= WHOLE_ROW * lanes
        draft.tiles[axis] = draft.vectors(axis, lanes, WHOLE_ROW if whole else most)
        return
    # A transposing tile writes whole cache lines, and moves along the axis that it reads densely.
    (other,), count = across, draft.vectors_in_line
    if count > 1 and draft.leaves_cache and min(draft.size(axis), draft.size(other)) >= 16 * lanes:
        # Memory takes two neighbouring lines much as it takes one.
        across, count = {other: digits(layout_size(across[other]) // 2)}, 2 * count
    draft.tiles |= {**across, axis: draft.vectors(axis, lanes, count)}
    reads = any(isinstance(each.op, kernel.LoadOp) and draft.across(each, axis) for each in outline.accesses)
    pair = [axis, other] if reads else [other, axis]
    if all(each in outline.independent and draft.size(each) >= 4 * lanes for each in pair):
        draft.order = pair


def _work_along(outline: Outline, axis: str) -> tuple[int, int]:
    """The instructions for one vector, and the most of them that each wait on the one before."""
    costs = {op: cost(op) for op in outline.ops if axis in outline.axes(op)}
    costs |= {access.op: 8 for access in outline.accesses if access.stride(axis) not in (0, 1, -1)}
    chains: dict[object, int] = {}
    for op in outline.ops:
        chains[op] = costs.get(op, 0) + max((chains.get(value.owner, 0) for value in op.operands), default=0)
    return sum(costs.values()), max(chains.values())


def _interleave_rows(draft: CpuDraft, vectors: list[str]) -> None:
    """Take several rows at once where they share work, or where one row alone would wait on itself."""
    outline = draft.outline
    rows = [axis for axis in outline.independent if not draft.tiles.get(axis)]
    if not rows or any(isinstance(loop, kernel.FoldOp) for loop in outline.loops):
        return
    scans = any(loop.results for loop in outline.loops) and not vectors
    if scans or _sums_gain(draft, rows[-1], vectors):
        draft.tiles[rows[-1]] = digits(min(ROWS_TOGETHER, draft.size(rows[-1])))
        draft.tiles |= {axis: draft.vectors(axis, draft.tiles[axis][-1].size, 2) for axis in vectors}
    elif not vectors and (row := _sharing_indices(draft, rows)):
        draft.tiles[row] = digits(min(ROWS_TOGETHER, draft.size(row)))


def _sums_gain(draft: CpuDraft, row: str, vectors: list[str]) -> bool:
    """Whether the rows' sums share a load, or are so plain and long that they only wait on memory."""
    outline = draft.outline
    operands = outline.reductions[0].operands if len(outline.reductions) == 1 else ()
    loads = [load for value in operands for load in outline.loads_under(value)]
    summed = {axis for op in outline.reductions for axis in op.axes.data if axis in vectors}
    if draft.options.matrix_vector and any(row not in load.axes and load.axes & summed for load in loads):
        return True
    # Several streams keep more lines on their way from memory than one does.
    long_rows = draft.leaves_cache and outline.size(summed) >= TASK_POINTS and draft.size(row) >= MANY_ROWS
    return long_rows and sum(map(cost, outline.ops)) <= 2 and len(loads) == 1


def _sharing_indices(draft: CpuDraft, rows: list[str]) -> str | None:
    """An axis of a gather along which one index, checked once, serves several rows."""
    outline = draft.outline
    picks = [op for op in outline.ops if isinstance(op, kernel.PositionOp) and op.named.axes]
    shared = (axis for axis in reversed(rows) if all(axis not in op.named.axes for op in picks))
    return next(shared, None) if picks and not outline.loops and len(rows) > 1 else None


def _stage_shared(draft: CpuDraft) -> None:
    """Keep a costly value in scratch if several loops along a row need it, as a softmax's do its weights."""
    outline = draft.outline
    if outline.loops:
        return
    stored = [op.value for op in outline.effects if isinstance(op, kernel.StoreOp)]
    counts = Counter(
        op for values in (stored, *(op.operands for op in outline.reductions)) for op in outline.cone(values)
    )
    summed = {
        axis for op in outline.reductions for axis in op.axes.data if draft.size(axis) > draft.tile(axis)
    }
    rows = max((draft.tile(axis) for axis in outline.independent), default=1)
    covered: set[NamedOp] = set()
    for op in reversed(outline.ops):
        if counts[op] < 2 or op in covered or not isinstance(op, kernel.ApplyOp | Reduction):
            continue
        cone = [each for each in outline.cone(op.results) if each.named.axes == op.named.axes]
        work = sum(cost(each) * outline.size(each.mentioned_axes()) for each in cone)
        row_bytes = outline.size(op.named.axes - set(outline.independent)) * op.named.dtype.itemsize
        if op.named.axes & summed and work >= WORTH_STAGING and rows * row_bytes <= draft.target.l2_bytes:
            draft.staged[op.result] = {}
            covered.update(cone)


def _plan_fold(draft: CpuDraft, fold: kernel.FoldOp) -> None:
    draft.blocks[fold.axis.data] = FOLD_BLOCK
    draft.staged |= {value: {} for value in block_operands(fold)}


def _block_reduction(draft: CpuDraft, op: Reduction, vectors: list[str]) -> None:
    outline = draft.outline
    axes = outline.in_order(op.axes.data)
    # Each loop over blocks would fill the scratch of a shared value again.
    shared = [value for value in draft.staged if not isinstance(value.owner, Reduction)]
    if not axes or any(not named_of(value).axes.isdisjoint(axes) for value in shared):
        return
    column = next((axis for axis in vectors if axis in op.named.axes and axis in outline.independent), None)
    strides = [
        abs(load.stride(axes[-1]) or 0) for value in op.operands for load in outline.loads_under(value)
    ]
    tall = draft.size(axes[-1]) >= 2 * ROWS_AT_ONCE
    if column and tall and 2 * draft.tile(column) < draft.size(column) <= max(strides, default=0):
        # Down a strip of columns, each cache line would come from another page. Go along a few rows instead.
        draft.staged[op.result] = {}
        draft.blocks[axes[-1]] = ROWS_AT_ONCE
        width = draft.target.l1_bytes // 2 // op.named.dtype.itemsize
        share = -(-outline.size(outline.independent) // draft.target.cores)
        draft.blocks[column] = draft.even_block(column, min(width, max(share, 256)))
    elif op.named.dtype.is_float and isinstance(op, kernel.ContractOp):
        # The tiler cuts only a plain sum into runs. A contraction gets a block, on the outermost axis that
        # has to be cut for the rest to be short enough.
        steps = 1
        for axis in reversed(axes):
            tiles = -(-draft.size(axis) // draft.tile(axis))
            if steps * tiles > LONGEST_RUN or not outline.extents[axis].is_constant:
                draft.blocks.setdefault(axis, max(LONGEST_RUN // 2 // steps, 1) * draft.tile(axis))
                break
            steps *= tiles


def _pack_small_operands(draft: CpuDraft, vectors: list[str]) -> int:
    """Pack what would be gathered over and over, as the filters of a depthwise convolution with channels
    last.

    Returns the points that a task needs to repay that.
    """
    outline, least = draft.outline, 0
    most = max((outline.size(access.axes) for access in outline.accesses), default=0)
    for load in outline.accesses if not outline.loops else ():
        axis, size = next((axis for axis in vectors if axis in load.axes), None), outline.size(load.axes)
        if not isinstance(load.op, kernel.LoadOp) or axis is None or load.stride(axis) in (0, 1, -1, None):
            continue
        fixed = outline.extent(load.axes).is_constant
        if fixed and size * load.dtype.itemsize <= draft.target.l1_bytes and size * REUSES <= most:
            draft.staged[load.op.result] = {}
            least = max(least, size * REUSES)
    return least


def _share_out(draft: CpuDraft, least: int) -> None:
    """Leave the innermost axes whole until they make a task, and share out the others."""
    outline = draft.outline
    axes = [*(axis for axis in outline.independent if axis not in draft.order), *draft.order]
    points = max((outline.size(outline.axes(op).difference(axes)) for op in outline.ops), default=1)
    # A staged row is read back at once, while it is in L1.
    staged_row = any(not isinstance(value.owner, Reduction) for value in draft.staged)
    task = max(least, TASK_POINTS // 16 if staged_row and not least else TASK_POINTS)
    for place, axis in reversed(list(enumerate(axes))):
        size = draft.size(axis)
        if axis in draft.blocks or not outline.extents[axis].is_constant or points * size > 2 * task:
            draft.blocks.setdefault(axis, round_up(max(task // max(points, 1), 1), draft.tile(axis)))
            draft.parallel = axes[: place + 1]
            return
        points *= size


def _prefetch_rows(draft: CpuDraft, vectors: list[str]) -> None:
    """Only the first of a row's loops waits on memory. Let the busiest of the others fetch a later row."""
    outline = draft.outline
    stores = [
        op for op in outline.effects if isinstance(op, kernel.StoreOp) and outline.effects[op] & set(vectors)
    ]
    if not (stores and outline.reductions and outline.independent) or outline.loops:
        return
    value = next(
        (each for each in draft.staged if not isinstance(each.owner, kernel.LoadOp)), stores[0].value
    )
    axes, row = named_of(value).axes, outline.independent[-1]
    row_bytes = outline.size(axes.difference(outline.independent)) * named_of(value).dtype.itemsize
    if row not in axes or not CACHE_LINE <= row_bytes <= draft.target.l2_bytes // 8:
        return
    if row in vectors:
        # The rows are a strip of columns, whose lines are too far apart for the hardware to foresee.
        strided = all(access.stride(row) == 1 for access in outline.accesses if access.axes == axes)
        far = outline.size(axes) * named_of(value).dtype.itemsize > draft.target.l2_bytes
        if strided and far and value in draft.staged and draft.size(row) >= 8 * draft.tile(row):
            draft.others.append(Action.of("prefetch", outline.name(value), row, 2 * draft.tile(row)))
    elif draft.leaves_cache:
        draft.others.append(Action.of("prefetch", outline.name(value), row, -(-PREFETCH_BYTES // row_bytes)))
