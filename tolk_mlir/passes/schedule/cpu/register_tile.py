"""Choose a matrix product's register tile by counting instructions.

One factor, the *panel*, is read by vectors along an axis of its own, the columns. The other is broadcast, an
element for each of a few rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import SSAValue

from tolk_mlir.algebra.index import estimate
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import buffer_of, named_of
from tolk_mlir.passes.schedule.cpu.common import CpuDraft
from tolk_mlir.passes.schedule.outline import Access
from tolk_mlir.targets.description import CACHE_LINE

MOST_ROWS = 14
"""Each row wants an address register."""
MOST_VECTORS = 4
MOST_ROWS_IN_TASK = 1024
MOVE = 3
"""FMA slots for each instruction that packs or stores, as those wait on memory."""
TURN = 4
"""How much dearer an instruction is that turns a result in registers: its rows are short, and far apart."""
NARROWEST_PANEL = 64
"""In columns. The rows are read again for each panel."""
LINE_WAIT, WINDOW_WAIT, ROWS_WAIT = 1.15, 1.5, 2
"""A step's relative time if it needs a new cache line; one for each row now and then; one for each row."""


class RegisterTile(NamedTuple):
    cost: float
    panel: SSAValue
    broadcast: SSAValue
    column: str
    row: str
    vectors: int
    rows: int


def _parts(extent: int, tile: int) -> list[tuple[int, int]]:
    """The size and the count of the whole tiles, and of the remainder."""
    return [(size, count) for size, count in ((tile, extent // tile), (extent % tile, 1)) if size and count]


def step_cost(rows: int, vectors: int, row_tile: int, vector_tile: int) -> float:
    """FMA slots for one step of the sum.

    Eight accumulators only just hide the FMA's latency. A row costs more than a vector, as it is a
    stream of its own, and rows a power of two apart compete for one set of the cache.
    """
    return sum(
        m * n * (max(r * v, r + v, 9) + (r + v) / 4)
        for r, m in _parts(rows, row_tile)
        for v, n in _parts(vectors, vector_tile)
    ) * (1.04 if 7 < row_tile < rows else 1)


def epilogue_accesses(draft: CpuDraft, op: kernel.ContractOp) -> list[Access]:
    return [access for access in draft.outline.accesses if access.axes == op.named.axes]


def plain_load(draft: CpuDraft, value: SSAValue) -> Access | None:
    loads = (access for access in draft.outline.accesses if access.op is value.owner)
    return next((load for load in loads if not load.op.condition.data and not load.op.using), None)


def footprint(access: Access) -> int:
    return estimate(buffer_of(access.op.buffer).size) * access.dtype.itemsize


def rows_need_copying(draft: CpuDraft, op: kernel.ContractOp, broadcast: SSAValue) -> bool:
    """Whether the broadcast factor takes work to compute, or has each step of the sum far from the last."""
    load = plain_load(draft, broadcast)
    if load is None:
        return draft.may_stage(broadcast)
    strides = [abs(load.stride(axis) or 0) * load.dtype.itemsize for axis in op.axes.data]
    dense = any(load.stride(axis) == 1 for axis in load.axes)
    return dense and min(strides) >= 4 * CACHE_LINE and footprint(load) > draft.target.l2_bytes // 4


def is_as_good_as_packed(
    draft: CpuDraft, op: kernel.ContractOp, panel: SSAValue, column: str, width: int
) -> bool:
    """Whether the panel, where it lies, is small, or one tile of `width` wide, or a sliding window."""
    load = plain_load(draft, panel)
    if load is None or load.stride(column) not in (0, 1):
        return False
    reach = width + sum(abs(load.stride(axis) or 0) * (draft.size(axis) - 1) for axis in op.axes.data)
    slides = draft.outline.size(load.axes) * load.dtype.itemsize > 2 * footprint(load)
    narrow = reach <= width * draft.outline.size(op.axes.data)
    return slides or narrow or reach * load.dtype.itemsize <= draft.target.l1_bytes


def _waiting(draft: CpuDraft, op: kernel.ContractOp, broadcast: SSAValue, row: str) -> float:
    """How much longer a step takes for the new cache lines that it needs: none, one, or one for each row."""
    load = plain_load(draft, broadcast)
    if load is None or footprint(load) <= draft.target.l1_bytes:
        return 1
    leaps = {axis: abs(load.stride(axis) or 0) * load.dtype.itemsize >= CACHE_LINE for axis in load.axes}
    # A window leaps every few steps, which rows that lie side by side pay for only once.
    if any(load.stride(axis) is None for axis in op.axes.data):
        return WINDOW_WAIT if leaps[row] else 1
    return 1 if not all(leaps.get(axis) for axis in op.axes.data) else ROWS_WAIT if leaps[row] else LINE_WAIT


def _most_rows(draft: CpuDraft, broadcast: SSAValue, row: str) -> int:
    """Rows that are whole pages apart compete for the eight ways of one set of L1."""
    load = plain_load(draft, broadcast)
    stride = load.stride(row) if load else None
    return 7 if load and stride and stride * load.dtype.itemsize % 4096 == 0 else MOST_ROWS


def best_register_tile(draft: CpuDraft, op: kernel.ContractOp) -> RegisterTile:
    return min(_candidates(draft, op), key=lambda tile: tile.cost)


def _candidates(draft: CpuDraft, op: kernel.ContractOp) -> Iterator[RegisterTile]:
    outline, lanes = draft.outline, draft.lanes(op.named.dtype)
    points = outline.size(outline.axes(op))
    sides = list(zip((op.left, op.right), outline.own_axes(op), strict=True))
    for (panel, columns), (broadcast, rows) in (sides[::-1], sides):
        packings = -(-outline.size(rows) // MOST_ROWS_IN_TASK)
        # Of equals the innermost wins: of symbolic axes, an outer one is likelier to be a small batch.
        for column in reversed(outline.in_order(columns)):
            count = -(-draft.size(column) // lanes)
            moved = [(each, packings) for each in outline.loads_under(panel)]
            moved += (
                (each, TURN if draft.across(each, column) else 1) for each in epilogue_accesses(draft, op)
            )
            moving = sum(
                n * outline.size(each.axes) * draft.access_cost(each, column, lanes) for each, n in moved
            )
            moving *= MOVE * count / draft.size(column)
            if copied := rows_need_copying(draft, op, broadcast):
                panels = -(-outline.size(columns) // NARROWEST_PANEL)
                moving += MOVE * panels * outline.size(named_of(broadcast).axes) / lanes
            for row in reversed(outline.in_order(rows)):
                steps = points / draft.size(row) / draft.size(column)
                waiting = 1 if copied else _waiting(draft, op, broadcast, row)
                steps *= waiting
                # Nor does the prefetcher follow such leaps, the first time through.
                leaping = 3 * MOVE * outline.size(named_of(broadcast).axes) / lanes * (waiting > 1)
                tallest = min(MOST_ROWS if copied else _most_rows(draft, broadcast, row), draft.size(row))
                for vectors in range(1, min(count, MOST_VECTORS) + 1):
                    most = min((draft.target.vector_registers - 1) // vectors - 1, tallest)
                    ragged = vectors < count and vectors * draft.target.vector_bytes % CACHE_LINE != 0
                    stores = MOVE * outline.size(op.named.axes) / lanes * ragged
                    for height in range(max(most - 3, 1), most + 1):
                        cost = (
                            steps * step_cost(draft.size(row), count, height, vectors)
                            + moving
                            + stores
                            + leaping
                        )
                        yield RegisterTile(cost, panel, broadcast, column, row, vectors, height)
