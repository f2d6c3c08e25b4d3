"""Matrix products and convolutions: a tile of accumulators in registers, fed from cache.

One factor is read by vectors along an axis of its own, the *columns*. The other is broadcast, an element for
each of a few *rows*. The first is packed into a panel that stays in L2 while all the rows go by. Which factor
plays which part, and the tile's shape, come from counting instructions.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import SSAValue

from tolk_mlir.algebra.index import estimate
from tolk_mlir.algebra.layout import Layout
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import buffer_of, named_of
from tolk_mlir.passes.schedule.cpu.common import CpuDraft
from tolk_mlir.passes.schedule.draft import digits
from tolk_mlir.passes.schedule.outline import Access, cost

PANEL_WIDTH = 128
"""The fewest columns to pack at once: the rows are read again for each panel."""
FEW_ROWS = 24
"""Up to here a factor is read too few times to repay packing it."""
LIGHT_EPILOGUE = 8
TASKS_PER_CORE = 4


class Choice(NamedTuple):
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


def _step_cost(rows: int, vectors: int, row_tile: int, vector_tile: int) -> float:
    """FMA slots for one step of the sum. Fewer than eight accumulators cannot hide the FMA's latency."""
    return sum(
        m * n * (max(r * v, r + v, 8) + (r + 2 * v) / 4)
        for r, m in _parts(rows, row_tile)
        for v, n in _parts(vectors, vector_tile)
    )


def _choices(draft: CpuDraft, op: kernel.ContractOp) -> Iterator[Choice]:
    outline, lanes = draft.outline, draft.lanes(op.named.dtype)
    points, outputs = outline.size(outline.axes(op)), outline.size(op.named.axes)
    sides = list(zip((op.left, op.right), outline.own_axes(op), strict=True))
    for (panel, columns), (broadcast, rows) in (sides[::-1], sides):
        loads = outline.loads_under(panel)
        for column in outline.in_order(columns):
            count = -(-draft.size(column) // lanes)
            filled = draft.size(column) / count
            moving = (
                sum(outline.size(load.axes) * draft.access_cost(load, column, lanes) for load in loads) * 3
            )
            moving += (
                sum(outputs * draft.access_cost(each, column, lanes) for each in _epilogue(draft, op)) * 2
            )
            for row in outline.in_order(rows):
                for vectors in range(1, min(count, 4) + 1):
                    most = min((draft.target.vector_registers - 1) // vectors - 1, 14, draft.size(row))
                    for height in range(max(most - 3, 1), most + 1):
                        step = _step_cost(draft.size(row), count, height, vectors)
                        total = step * points / draft.size(row) / draft.size(column) + moving / filled
                        yield Choice(total, panel, broadcast, column, row, vectors, height)


def _epilogue(draft: CpuDraft, op: kernel.ContractOp) -> list[Access]:
    return [access for access in draft.outline.accesses if access.axes == op.named.axes]


def _plain_load(draft: CpuDraft, value: SSAValue) -> Access | None:
    found = [access for access in draft.outline.accesses if access.op is value.owner]
    return found[0] if found and not found[0].op.condition.data and not found[0].op.using else None


def _footprint(access: Access) -> int:
    return estimate(buffer_of(access.op.buffer).size) * access.dtype.itemsize


def plan_product(draft: CpuDraft, op: kernel.ContractOp) -> None:
    outline, lanes = draft.outline, draft.lanes(op.named.dtype)
    best = min(_choices(draft, op), key=lambda choice: choice.cost)
    if _plan_dots(draft, op, best):
        return
    column, row = best.column, best.row
    tile = {column: draft.vectors(column, lanes, best.vectors), row: digits(best.rows)}
    draft.tiles |= tile
    summed = sorted(outline.in_order(op.axes.data), key=draft.size)
    rows = outline.in_order(op.named.axes - named_of(best.panel).axes)
    loads = outline.loads_under(best.panel)
    dense = all(load.stride(column) in (0, 1) for load in loads)
    few_rows = outline.size(rows) <= FEW_ROWS
    packs = not dense or not (
        few_rows or _stays_close(draft, best, summed) or not _may_stage(draft, best.panel)
    )
    if packs:
        draft.stage_copy(best.panel, column)
    left = _plain_load(draft, best.broadcast)
    scattered = left is not None and left.stride(summed[-1]) not in (0, 1) and len(summed) == 1
    stages_rows = _may_stage(draft, best.broadcast) and (
        left is None or (scattered and _footprint(left) > draft.target.l2_bytes // 4)
    )
    if stages_rows:
        draft.stage_copy(best.broadcast)
    rows.sort(key=lambda axis: axis == row)
    draft.order = [*summed, *rows, column] if dense else [*rows, column, *summed]

    budget = draft.target.l2_bytes // 2 // op.named.dtype.itemsize
    depth, width = outline.size(summed), PANEL_WIDTH
    if not packs and few_rows and outline.size([*summed, column]) > budget:
        # The panel comes straight from memory, which is fastest read a few long rows at a time.
        depth, width = 16, budget // 8 // outline.size(rows)
        draft.blocks[summed[-1]] = depth
    else:
        others = depth // draft.size(summed[-1])
        if depth > budget // PANEL_WIDTH or not outline.extents[summed[-1]].is_constant:
            draft.blocks[summed[-1]] = draft.even_block(summed[-1], budget // PANEL_WIDTH // others)
            depth = others * draft.blocks[summed[-1]]
        width = min(budget // max(depth, 1), 4 * PANEL_WIDTH)
    cut = summed[-1] in draft.blocks
    if cut or not _is_light(draft, op, column):
        _stage_result(draft, op, tile, column)
    # Totals in scratch, or rows copied there, bound how many rows go by one panel.
    most_rows = 384 if cut else 96 if draft.staged.keys() & {op.result, best.broadcast} else None
    _share_out(draft, op, best, rows, width, most_rows)


def _may_stage(draft: CpuDraft, value: SSAValue) -> bool:
    return draft.options.stage or isinstance(value.owner, kernel.LoadOp)


def _stays_close(draft: CpuDraft, best: Choice, summed: list[str]) -> bool:
    """Whether the factor is as good where it lies as packed: narrow, small, or a sliding window."""
    load = _plain_load(draft, best.panel)
    if load is None:
        return False
    reach = sum(abs(load.stride(axis) or 0) * draft.size(axis) for axis in summed) * load.dtype.itemsize
    slides = draft.outline.size(load.axes) * load.dtype.itemsize > 2 * _footprint(load)
    return (
        slides
        or reach <= draft.target.l1_bytes
        or draft.size(best.column)
        <= draft.tile(best.column)
        >= reach // load.dtype.itemsize // draft.outline.size(summed)
    )


def _is_light(draft: CpuDraft, op: kernel.ContractOp, column: str) -> bool:
    """Whether the epilogue is short and dense enough to be repeated for each accumulator."""
    outline = draft.outline
    work = sum(cost(each) for each in outline.ops if each is not op and outline.axes(each) == op.named.axes)
    return work <= LIGHT_EPILOGUE and all(access.stride(column) in (0, 1) for access in _epilogue(draft, op))


def _stage_result(draft: CpuDraft, op: kernel.ContractOp, tile: dict[str, Layout], column: str) -> None:
    """Keep the register tile for the product alone, and give the epilogue one that suits it."""
    lanes = draft.lanes(op.named.dtype)
    across = draft.transposes(_epilogue(draft, op), column, lanes)
    vectors = draft.tile(column) // tile[column][-1].size if tile[column] else 1
    draft.staged[op.result] = dict.fromkeys(across, ()) | tile
    draft.tiles = across | {column: draft.vectors(column, lanes, 1 if across or vectors % 2 else 2)}


def _share_out(
    draft: CpuDraft, op: kernel.ContractOp, best: Choice, rows: list[str], width: int, most_rows: int | None
) -> None:
    """A task is a panel and its rows. The rows are shared out too only when there are too few panels."""
    outline, column = draft.outline, best.column
    wanted = draft.target.cores * TASKS_PER_CORE if draft.target.cores > 1 else 1
    batch = [axis for axis in outline.in_order(op.named.axes) if axis not in rows and axis != column]
    panels = -(-wanted // max(outline.size(batch), 1))
    if op.axes.data and 16 in draft.blocks.values():
        panels = -(-panels // TASKS_PER_CORE)
    draft.blocks[column] = draft.even_block(
        column, min(width, -(-draft.size(column) // panels) + draft.granule(column) - 1)
    )
    tasks = outline.size(batch) * -(-draft.size(column) // draft.blocks[column])
    draft.parallel = [*batch, column]
    height = outline.size(rows)
    splits = tasks < 4 * wanted and tasks % draft.target.cores != 0 and height > 2 * FEW_ROWS
    if splits:
        height = -(-height // (draft.target.cores if tasks >= wanted else -(-wanted // tasks)))
    elif most_rows is None and all(outline.extents[axis].is_constant for axis in rows):
        return
    height = min(height, most_rows or 1024)
    for place, axis in reversed(list(enumerate(rows))):
        if draft.size(axis) > height or not outline.extents[axis].is_constant:
            draft.blocks |= {
                **dict.fromkeys(rows[:place], 1),
                axis: draft.even_block(axis, height + draft.granule(axis) - 1),
            }
            draft.parallel += rows[: place + 1] if splits or tasks < wanted else []
            return
        height //= draft.size(axis)


def _plan_dots(draft: CpuDraft, op: kernel.ContractOp, best: Choice) -> bool:
    """With few rows, and factors dense along the sum, dot products save transposing the panel."""
    outline, lanes = draft.outline, draft.lanes(op.named.dtype)
    along = max(op.axes.data, key=draft.size)
    loads = [load for value in (op.left, op.right) for load in outline.loads_under(value)]
    few, many = sorted(outline.own_axes(op), key=outline.size)
    if outline.size(few) > FEW_ROWS or any(load.stride(along) not in (0, 1) for load in loads):
        return False
    short, long = (max(outline.in_order(axes), key=draft.size) for axes in (few, many))
    height = min(draft.size(short), 4 if draft.target.vector_registers >= 32 else 3)
    steps = outline.size(outline.axes(op)) / draft.size(short) / draft.size(long) / draft.size(along)
    steps *= -(-draft.size(along) // lanes)
    if (
        steps * _step_cost(draft.size(short), draft.size(long), height, 4) + 10 * outline.size(op.named.axes)
        >= best.cost
    ):
        return False
    draft.tiles |= {
        short: digits(height),
        long: digits(min(4, draft.size(long))),
        along: draft.vectors(along, lanes, 1),
    }
    draft.parallel = [*outline.in_order(op.named.axes - few - {long}), long]
    return True
