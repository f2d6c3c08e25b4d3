"""Products whose larger factor is decoded from narrow storage.

With few rows, memory is the limit: each task streams one panel, decodes it in registers, and holds all the
rows' sums. With many, the ordinary product applies, and its copy into scratch does the decoding.
"""

from __future__ import annotations

from tolk_mlir.algebra.actions import Action
from tolk_mlir.dialects import kernel
from tolk_mlir.passes.schedule.cpu.common import CpuDraft
from tolk_mlir.passes.schedule.draft import digits, round_up
from tolk_mlir.passes.schedule.panels import Panel, panels_of
from tolk_mlir.targets.description import CACHE_LINE

PREFETCH_BYTES = 4096
STEP_BYTES = 256
"""Of a panel, in one pass through the innermost loop."""


def plan_few_rows(draft: CpuDraft) -> bool:
    """Returns whether the kernel is such products, with nothing else but elementwise work."""
    outline = draft.outline
    panels = panels_of(outline)
    if not panels or not draft.options.matrix_vector:
        return False
    first = panels[0]
    rows = outline.in_order(first.rows)
    column, *others = first.columns
    lanes, height = draft.lanes(first.op.named.dtype), outline.size(rows)
    # A word of several codes stays in a register beside its sums.
    room = max((draft.target.vector_registers - 6) // (height + bool(first.within)), 1)
    vectors = 1 << room.bit_length() - 1
    draft.tiles |= {axis: digits(draft.size(axis)) for axis in rows}
    draft.tiles[column] = draft.vectors(column, lanes, vectors)
    for axis in others:
        vectors //= -(-draft.tile(column) // lanes)
        draft.tiles[axis] = digits(min(max(vectors, 1), draft.size(axis)))
    stored = outline.reductions[-1].named.axes
    draft.parallel = outline.in_order(stored - {*rows, *first.columns})
    # With next to nothing to decode, several streams from memory go faster than one.
    waits = height == 1 and first.load.dtype.itemsize == 2
    streams = 3 if outline.size(first.columns) * first.load.dtype.itemsize <= CACHE_LINE else 2 // len(panels)
    if waits and draft.parallel and draft.size(draft.parallel[-1]) >= 2 * streams:
        draft.tiles[draft.parallel[-1]] = digits(streams)
    for panel in panels:
        _plan_sum(draft, panel, PREFETCH_BYTES // 4 if waits else PREFETCH_BYTES)
    return True


def prefetch_short_rows(draft: CpuDraft) -> None:
    """Dot products with a few short rows at once make streams that end before the hardware has found them."""
    outline = draft.outline
    for op in outline.reductions if not outline.loops else ():
        if not isinstance(op, kernel.ContractOp) or len(op.axes.data) != 1:
            continue
        for load in (load for factor in op.operands for load in outline.loads_under(factor)):
            length, value = draft.size(op.axes.data[0]), load.op.results[0]
            rows = [axis for axis in load.axes if load.stride(axis) == length and draft.tile(axis) > 1]
            narrow = load.dtype.itemsize < op.named.dtype.itemsize and load.axes == outline.axes(op)
            row_bytes = length * load.dtype.itemsize
            if narrow and rows and load.stride(op.axes.data[0]) == 1 and row_bytes <= PREFETCH_BYTES:
                ahead = round_up(-(-PREFETCH_BYTES // row_bytes), draft.tile(min(rows)))
                draft.others.append(Action.of("prefetch", outline.name(value), min(rows), ahead))


def follow_storage(draft: CpuDraft, panel: Panel) -> None:
    """Amend an ordinary product's plan, so that it reads the panel in order and takes each word whole."""
    outer = sorted(
        panel.op.mentioned_axes() & panel.load.axes, key=lambda axis: -(panel.load.stride(axis) or 0)
    )
    summed = [*outer, *panel.within]
    draft.order = [*summed, *(axis for axis in draft.order if axis not in summed)]
    unrolled = {axis: digits(draft.size(axis)) for axis in panel.within}
    if panel.factor in draft.staged:
        draft.staged[panel.factor] = {**draft.staged[panel.factor], **unrolled}
        return
    draft.tiles |= unrolled
    if panel.op.result in draft.staged:
        draft.staged[panel.op.result] = {**draft.staged[panel.op.result], **unrolled}


def _plan_sum(draft: CpuDraft, panel: Panel, ahead: int) -> None:
    row_bytes = (panel.load.stride(panel.step) or 1) * panel.load.dtype.itemsize
    draft.tiles |= {axis: digits(draft.size(axis)) for axis in panel.within}
    steps = max(STEP_BYTES // row_bytes, 1)
    draft.tiles[panel.step] = digits(steps if draft.outline.extents[panel.step] % steps == 0 else 1)
    draft.order += [axis for axis in (panel.step, *panel.within) if axis not in draft.order]
    name = draft.outline.name(panel.load.op.results[0])
    draft.others.append(Action.of("prefetch", name, panel.step, ahead // row_bytes))
