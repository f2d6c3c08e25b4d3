"""Products of a few rows with a factor that is stored in narrow panels, and decoded in registers.

A thread keeps every row's sums for a few columns, and takes whole words and whole groups, so that each shift
is a constant and each scale is read once. The other threads of the workgroup take other stretches of the sum.
"""

from __future__ import annotations

from tolk_mlir.passes.schedule.draft import Draft
from tolk_mlir.passes.schedule.gpu.layouts import layout, power_above, registers, threads, vector
from tolk_mlir.passes.schedule.panels import WIDEST_PANEL, panels_of
from tolk_mlir.targets.gpu import GpuTarget

_COLUMNS = 32
"""Of one workgroup: whole sectors in any format, and enough workgroups for a few thousand columns."""
_MANY_COLUMNS = 256 * WIDEST_PANEL
"""From here on, a single row leaves enough workgroups even if each takes a whole panel."""
_THREADS = 256
_MOST_SUMS = 32
_LOADS_IN_FLIGHT = 4
_MOST_CODES = 32
"""Along the sum, in one pass through the innermost loop."""


def schedule_few_rows(draft: Draft, target: GpuTarget) -> bool:
    """Returns whether the kernel is such products, with nothing else but elementwise work."""
    outline = draft.outline
    if not (panels := panels_of(outline)):
        return False
    first = panels[0]
    column, size = first.columns[0], outline.size(first.columns[:1])
    most = min(
        target.vector_bytes // first.load.dtype.itemsize,
        _MOST_SUMS // power_above(outline.size(first.rows)),
        8,
    )
    width = min(most, size & -size)
    # One row needs few registers, so more threads keep the loads in flight, and each unrolls less.
    single, stored = outline.size(first.rows) == 1, outline.reductions[-1].named.axes
    total, most_steps = (2 * _THREADS, 8) if single else (_THREADS, 16)
    columns = WIDEST_PANEL if single and outline.size(stored) >= _MANY_COLUMNS else _COLUMNS
    # The activations of many rows would not fit in registers beside several words of narrow codes.
    crowded = outline.size(first.rows) > 4 and outline.size(first.within) >= 8
    codes = _MOST_CODES // 4 if crowded else _MOST_CODES
    across = min(columns, power_above(size)) // width
    draft.tiles |= {axis: layout(registers(outline.size([axis]))) for axis in first.rows}
    draft.tiles[column] = layout(*threads(across), vector(width))
    for panel in panels:
        summed = {axis for op in outline.reductions for axis in op.axes.data} & panel.load.axes
        shared = max(outline.in_order(summed), key=lambda axis: panel.load.stride(axis) or 0)
        count = min(total // across, power_above(outline.size([shared])))
        steps = max(codes // outline.size(panel.within), 1) if shared != panel.step else _LOADS_IN_FLIGHT
        draft.tiles |= {axis: layout(registers(outline.size([axis]))) for axis in panel.within}
        unrolled = layout(registers(min(steps, most_steps, outline.size([panel.step]))))
        draft.tiles[panel.step] = unrolled
        draft.tiles[shared] = (*(unrolled if shared == panel.step else ()), *threads(count, across))
    draft.parallel = [*outline.in_order(stored - {column}), column]
    return True
