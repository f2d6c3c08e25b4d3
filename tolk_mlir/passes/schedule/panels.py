"""Tells from its strides that a factor is stored in narrow panels: short rows, one after another."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import SSAValue

from tolk_mlir.algebra.formats import FEW_ROWS
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.schedule.outline import Access, Axes, Outline

WIDEST_PANEL = 64
MOST_IN_WORD = 8


class Panel(NamedTuple):
    op: kernel.ContractOp
    factor: SSAValue
    load: Access
    """Of the codes."""
    columns: tuple[str, ...]
    """The axes of one stored row, from the contiguous one on."""
    step: str
    """The summed axis that goes from row to row."""
    within: tuple[str, ...]
    """The summed axes that pick a code out of the word that was loaded."""
    rows: Axes
    """The other factor's own axes."""


def _panel(outline: Outline, op: kernel.ContractOp, side: int) -> Panel | None:
    axes = named_of(op.operands[side]).axes
    loads = outline.loads_under(op.operands[side])
    load = max(loads, key=lambda each: outline.size(each.axes) * each.dtype.itemsize, default=None)
    if load is None:
        return None
    within = outline.in_order(axes - load.axes)
    narrow = load.dtype.itemsize < op.named.dtype.itemsize * outline.size(within)
    if not narrow or outline.size(within) > MOST_IN_WORD or not op.mentioned_axes().issuperset(within):
        return None
    by_stride, columns = {load.stride(axis): axis for axis in sorted(load.axes)}, list[str]()
    while (axis := by_stride.get(outline.size(columns))) in op.named.axes and axis not in columns:
        columns.append(str(axis))
    if not columns or axis not in op.axes.data or outline.size(columns) > WIDEST_PANEL:
        return None
    if not all(outline.extents[each].is_constant for each in (*columns, *within)):
        return None
    return Panel(op, op.operands[side], load, tuple(columns), str(axis), tuple(within), op.named.axes - axes)


def has_short_rows(outline: Outline, op: kernel.ContractOp, factor: SSAValue) -> bool:
    """Whether each step of the sum reads a short row of the factor, just after the one before."""
    strides = (load.stride(axis) for load in outline.loads_under(factor) for axis in op.axes.data)
    return any(stride is not None and 1 < stride <= WIDEST_PANEL for stride in strides)


def panel_of(outline: Outline, op: kernel.ContractOp) -> Panel | None:
    return _panel(outline, op, 1) or _panel(outline, op, 0)


def panels_of(outline: Outline) -> list[Panel]:
    """The kernel's panels, if their products, and sums of those over groups, are its only reductions.

    All have the same few rows and the same columns, and every store ranges over those.
    """
    found: list[Panel] = []
    for op in outline.reductions if not outline.loops else ():
        if not isinstance(op, kernel.ContractOp):
            return []
        if not any(panel.op in outline.cone(op.operands) for panel in found):
            if (panel := panel_of(outline, op)) is None:
                return []
            found.append(panel)
    if len({(panel.columns, panel.rows) for panel in found}) != 1:
        return []
    rows, kept = found[0].rows, outline.reductions[-1].named.axes
    few = 0 < outline.size(rows) <= (FEW_ROWS if outline.extent(rows).is_constant else 1)
    return (
        found
        if few and set(outline.effects.values()) == {kept} and kept >= {*rows, *found[0].columns}
        else []
    )
