"""Matrix products and convolutions: a tile of accumulators in registers, fed from cache.

A task packs a panel of one factor, which then stays in L2 while the rows of the other go by. The sum is cut
into blocks only when a panel of its whole length would not fit.
"""

from __future__ import annotations

from tolk_mlir.algebra.actions import Action
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.schedule.cpu.common import CpuDraft
from tolk_mlir.passes.schedule.cpu.decoding import follow_storage
from tolk_mlir.passes.schedule.cpu.register_tile import (
    NARROWEST_PANEL,
    RegisterTile,
    best_register_tile,
    epilogue_accesses,
    footprint,
    plain_load,
    rows_need_copying,
    step_cost,
)
from tolk_mlir.passes.schedule.draft import digits
from tolk_mlir.passes.schedule.outline import cost
from tolk_mlir.passes.schedule.panels import panel_of

WIDEST_PANEL = 512
FEW_ROWS = 24
"""Up to here a factor is read too few times to repay packing it."""
STREAMED_DEPTH = 8
LIGHT_EPILOGUE = 8
LONG_SUM = 256
"""From here, turning a ragged tile in registers as it is stored costs less than a trip through scratch."""
TASKS_PER_CORE = 6
ROWS_IN_SCRATCH = 96
"""Rows whose results, or copies, wait in scratch at once, when taking fewer does not mean packing again."""
MOST_ROWS_IN_TASK = 1024
ROWS_THAT_WAIT = 384


def plan_product(draft: CpuDraft, op: kernel.ContractOp) -> None:
    tile = best_register_tile(draft, op)
    if not _plan_dots(draft, op, tile.cost):
        _Product(draft, op, tile).plan()


class _Product:
    def __init__(self, draft: CpuDraft, op: kernel.ContractOp, tile: RegisterTile) -> None:
        self.draft, self.outline, self.op, self.tile = draft, draft.outline, op, tile
        self.lanes = draft.lanes(op.named.dtype)
        self.summed = sorted(self.outline.in_order(op.axes.data), key=draft.size)
        """The longest is the innermost."""
        rows = self.outline.in_order(op.named.axes - named_of(tile.panel).axes)
        self.rows = sorted(rows, key=lambda axis: axis == tile.row)
        self.budget = draft.target.l2_bytes // 2 // op.named.dtype.itemsize
        """The elements of a panel."""

    def plan(self) -> None:
        draft, outline, tile = self.draft, self.outline, self.tile
        column, inner = tile.column, self.summed[-1]
        draft.tiles |= {column: draft.vectors(column, self.lanes, tile.vectors), tile.row: digits(tile.rows)}
        dense = all(load.stride(column) in (0, 1) for load in outline.loads_under(tile.panel))
        few_rows = outline.size(self.rows) <= FEW_ROWS
        draft.order = [*self.summed, *self.rows, column] if dense else [*self.rows, column, *self.summed]
        if not dense or not (few_rows or self._is_as_good_as_packed() or not draft.may_stage(tile.panel)):
            draft.stage_copy(tile.panel, column)
        if rows_need_copying(draft, self.op, tile.broadcast):
            draft.stage_copy(tile.broadcast)

        stored = panel_of(outline, self.op)
        stored = stored if stored and stored.columns[0] == column else None
        streams = dense and few_rows and not stored and outline.size([*self.summed, column]) > self.budget
        width = self._stream_panel() if streams else self._cut_sum()
        if inner in draft.blocks or not self._has_light_epilogue():
            self._stage_result()
        in_scratch = not draft.staged.keys().isdisjoint((self.op.result, tile.broadcast))
        most_rows = ROWS_IN_SCRATCH if in_scratch and inner not in draft.blocks else MOST_ROWS_IN_TASK
        self._share_out(width, most_rows, 1 if streams else TASKS_PER_CORE)
        if stored:
            follow_storage(draft, stored)
        elif not streams:
            self._overlap()

    def _overlap(self) -> None:
        """Fetch the next panel during this one, if it is far away and few rows share the wait for it."""
        draft, tile, inner = self.draft, self.tile, self.summed[-1]
        along = inner if inner in draft.blocks else tile.column
        far = any(footprint(load) > draft.target.l2_bytes for load in self.outline.loads_under(tile.panel))
        if far and self.outline.size(self.rows) <= ROWS_THAT_WAIT and draft.blocks[along] < draft.size(along):
            draft.others.append(Action.of("overlap", self.outline.name(tile.panel), along))
            # Working out the address must be little beside the step's multiplications.
            if tile.rows * tile.vectors < 16:
                draft.tiles[inner] = digits(2)

    def _is_as_good_as_packed(self) -> bool:
        """Whether the panel, where it lies, is small, or one tile wide, or a sliding window."""
        load, draft = plain_load(self.draft, self.tile.panel), self.draft
        if load is None:
            return False
        reach = sum(abs(load.stride(axis) or 0) * draft.size(axis) for axis in self.summed)
        slides = self.outline.size(load.axes) * load.dtype.itemsize > 2 * footprint(load)
        narrow = reach <= draft.tile(self.tile.column) * self.outline.size(self.summed)
        return slides or narrow or reach * load.dtype.itemsize <= draft.target.l1_bytes

    def _stream_panel(self) -> int:
        """A panel that comes straight from memory is read fastest a few long rows at a time."""
        self.draft.blocks[self.summed[-1]] = STREAMED_DEPTH
        name = self.outline.name(self.tile.panel)
        self.draft.others.append(Action.of("prefetch", name, self.summed[-1], STREAMED_DEPTH))
        return self.budget // 4 // self.outline.size(self.rows)

    def _cut_sum(self) -> int:
        """Block the sum if it is too long for one panel. Returns the panel's width."""
        inner, outer = self.summed[-1], max(self.outline.size(self.summed[:-1]), 1)
        deepest, length = self.budget // NARROWEST_PANEL // outer, self.draft.size(inner)
        if length > 1.25 * deepest or not self.outline.extents[inner].is_constant:
            length = self.draft.blocks[inner] = self.draft.even_block(inner, deepest // 2)
        return min(max(self.budget // 2 // (outer * length), NARROWEST_PANEL), WIDEST_PANEL)

    def _has_light_epilogue(self) -> bool:
        """Whether it is short and dense enough to be repeated for each accumulator."""
        outline, op = self.outline, self.op
        work = sum(
            cost(each) for each in outline.ops if each is not op and outline.axes(each) == op.named.axes
        )
        accesses = epilogue_accesses(self.draft, op)
        dense = all(access.stride(self.tile.column) in (0, 1) for access in accesses)
        return work <= LIGHT_EPILOGUE and (dense or outline.size(self.summed) >= LONG_SUM * len(accesses))

    def _stage_result(self) -> None:
        """Keep the register tile for the product alone, and give the epilogue one that suits it."""
        draft, column = self.draft, self.tile.column
        across = draft.transposes(epilogue_accesses(draft, self.op), column, self.lanes)
        draft.staged[self.op.result] = dict.fromkeys(across, ()) | draft.tiles
        vectors = 1 if across or self.tile.vectors % 2 else 2
        draft.tiles = across | {column: draft.vectors(column, self.lanes, vectors)}

    def _share_out(self, width: int, most_rows: int, tasks_per_core: int) -> None:
        """A task is a panel and its rows. The rows are shared out too when there are too few panels."""
        draft, outline, column, cores = self.draft, self.outline, self.tile.column, self.draft.target.cores
        wanted = cores * tasks_per_core if cores > 1 else 1
        batch = [axis for axis in outline.in_order(self.op.named.axes) if axis not in (*self.rows, column)]
        batches = max(outline.size(batch), 1)
        share = max(-(-draft.size(column) // -(-wanted // batches)), NARROWEST_PANEL)
        draft.blocks[column] = draft.even_block(column, min(width, share))
        draft.parallel = [*batch, column]
        # The last panel may be narrow, so even tasks are rare among a few. Each band of rows packs its own.
        panels = batches * -(-draft.size(column) // draft.blocks[column])
        even = panels % cores == 0 and draft.size(column) % draft.blocks[column] == 0
        height = outline.size(self.rows)
        bands = (
            1 if even or height <= 2 * FEW_ROWS else min(-(-wanted // panels), -(-height // ROWS_IN_SCRATCH))
        )
        if bands > 1 or panels < cores:
            bands = max(bands // cores, 1) * cores if panels % cores else bands
        height = min(-(-height // bands), most_rows if bands == 1 else MOST_ROWS_IN_TASK)
        for place, axis in reversed(list(enumerate(self.rows))):
            if draft.size(axis) > height or not outline.extents[axis].is_constant:
                draft.blocks |= {**dict.fromkeys(self.rows[:place], 1), axis: draft.even_block(axis, height)}
                draft.parallel += self.rows[: place + 1] if bands > 1 else []
                return
            height //= draft.size(axis)


def _plan_dots(draft: CpuDraft, op: kernel.ContractOp, cost_to_beat: float) -> bool:
    """With few rows, and factors dense along the sum, dot products save transposing the panel."""
    outline, lanes = draft.outline, draft.lanes(op.named.dtype)
    along = max(op.axes.data, key=draft.size)
    loads = [load for value in (op.left, op.right) for load in outline.loads_under(value)]
    few, many = sorted(outline.own_axes(op), key=outline.size)
    if outline.size(few) > FEW_ROWS or any(load.stride(along) not in (0, 1) for load in loads):
        return False
    short, long = (max(reversed(outline.in_order(axes)), key=draft.size) for axes in (few, many))
    height = min(draft.size(short), 4 if draft.target.vector_registers >= 32 else 3)
    steps = outline.size(outline.axes(op) - {short, long, along}) * -(-draft.size(along) // lanes)
    endings = 10 * outline.size(op.named.axes)
    if steps * step_cost(draft.size(short), draft.size(long), height, 4) + endings >= cost_to_beat:
        return False
    draft.tiles |= {short: digits(height), long: digits(min(4, draft.size(long)))}
    draft.tiles[along] = draft.vectors(along, lanes, 1)
    draft.parallel = [*outline.in_order(many - {long}), long]
    draft.parallel[:0] = outline.in_order(op.named.axes - few - many)
    return True
