"""Matrix products and convolutions: a tile of accumulators in registers, fed from cache.

A task packs a panel of one factor, which then stays in L2 while the rows of the other go by. The sum is cut
into blocks only when a panel of its whole length would not fit, or be too narrow.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tolk_mlir.algebra.actions import Action
from tolk_mlir.algebra.index import estimate
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.schedule.cpu.common import CpuDraft
from tolk_mlir.passes.schedule.cpu.decoding import follow_storage
from tolk_mlir.passes.schedule.cpu.product_tasks import ProductTasks
from tolk_mlir.passes.schedule.cpu.register_tile import (
    MOST_ROWS_IN_TASK,
    NARROWEST_PANEL,
    RegisterTile,
    best_register_tile,
    epilogue_accesses,
    footprint,
    is_as_good_as_packed,
    plain_load,
    rows_need_copying,
    step_cost,
)
from tolk_mlir.passes.schedule.draft import digits
from tolk_mlir.passes.schedule.outline import cost
from tolk_mlir.passes.schedule.panels import panel_of

WIDEST_PANEL = 4096
FEW_ROWS = 24
"""Up to here a factor is read too few times to repay packing it."""
STREAMED_ROWS, STREAMED_DEPTH = 12, 8
STRIP_ROWS, STRIP_DEPTH = 48, 32
WIDE_PANEL, SQUARE_DEPTH = 192, 128
MOST_STEPS = 9
LIGHT_EPILOGUE = 8
LONG_SUM = 256
"""From here, turning a ragged tile in registers as it is stored costs less than a trip through scratch."""
ROWS_IN_SCRATCH = 48
"""Rows whose results, or copies, wait in scratch at once, when taking fewer does not mean packing again."""
ROWS_THAT_WAIT = 384


class _Cut(NamedTuple):
    width: int
    """The most columns in a panel."""
    is_widest: bool = False
    """Whether panels come from memory, and so should be no narrower than they must."""
    rows: int | None = None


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
        self.height = self.outline.size(self.rows)
        self.budget = draft.target.l2_bytes // 2 // op.named.dtype.itemsize
        """The elements of a panel."""
        self._steps = 1

    def plan(self) -> None:
        draft, outline, tile = self.draft, self.outline, self.tile
        column, inner = tile.column, self.summed[-1]
        draft.tiles |= {column: draft.vectors(column, self.lanes, tile.vectors), tile.row: digits(tile.rows)}
        dense = all(load.stride(column) in (0, 1) for load in outline.loads_under(tile.panel))
        draft.order = [*self.summed, *self.rows, column] if dense else [*self.rows, column, *self.summed]
        stored = panel_of(outline, self.op)
        stored = stored if stored and stored.columns[0] == column else None
        packed = is_as_good_as_packed(draft, self.op, tile.panel, column, draft.tile(column))
        wide = dense and not (stored or packed) and outline.size([*self.summed, column]) > self.budget
        streams = wide and self.height <= STREAMED_ROWS
        strips = wide and not streams and self.height <= STRIP_ROWS and draft.may_stage(tile.panel)
        if strips or not dense or not (self.height <= FEW_ROWS or packed or not draft.may_stage(tile.panel)):
            draft.stage_copy(tile.panel, column)
        if rows_need_copying(draft, self.op, tile.broadcast):
            draft.stage_copy(tile.broadcast, whole_lines=True)

        if streams or strips:
            cut = self._stream_panel() if streams else self._cut_strips()
        else:
            cut = self._cut_squares() if not stored and self._suits_squares() else self._cut_sum()
        if inner in draft.blocks or not self._has_light_epilogue():
            self._stage_result()
        if streams:
            # Where the rows take turns, a block that is one tile would wait in registers that the sums need.
            self._unroll(STREAMED_DEPTH if draft.vectors_in_line == 1 else 2)
        elif self._window() > 1:
            self._unroll(self._window())
        tasks = ProductTasks(draft, self.op, tile, self.rows)
        tasks.share_out(self._widths(cut, outline.size(tasks.batch)), cut.rows or self._most_rows())
        if stored:
            follow_storage(draft, stored)
        elif strips or not (streams or tile.broadcast in draft.staged):
            self._overlap()

    def _overlap(self) -> None:
        """Fetch the next panel during this one, if it is far away and few rows share the wait for it."""
        draft, tile, inner = self.draft, self.tile, self.summed[-1]
        cut = (axis for axis in (inner, *reversed(draft.parallel)) if axis in named_of(tile.panel).axes)
        blocks = dict.fromkeys(draft.parallel, 1) | draft.blocks
        along = next((axis for axis in cut if blocks.get(axis, math.inf) < draft.size(axis)), None)
        far = any(footprint(load) > draft.target.l2_bytes for load in self.outline.loads_under(tile.panel))
        if far and self.height <= ROWS_THAT_WAIT and along:
            draft.others.append(Action.of("overlap", self.outline.name(tile.panel), along))
            # Working out the address must be little beside the multiplications, yet each line needs a step.
            steps = 4 if self.height >= 16 * tile.rows else 2
            if tile.rows * tile.vectors < 16 and self._steps == 1 and draft.size(inner) % steps == 0:
                self._unroll(steps)

    def _unroll(self, steps: int) -> None:
        """Take several steps of the sum at once, in the product but not in the copies that feed it."""
        draft, inner, self._steps = self.draft, self.summed[-1], steps
        if self.op.result in draft.staged:
            draft.staged[self.op.result] = {**draft.staged[self.op.result], inner: digits(steps)}
        else:
            draft.tiles[inner] = digits(steps)

    def _window(self) -> int:
        """The steps that a window's offsets take to repeat, so that so many need only one division."""
        inner, factors = self.summed[-1], (self.tile.broadcast, self.tile.panel)
        loads = [plain_load(self.draft, factor) for factor in factors if factor not in self.draft.staged]
        calls = [call for load in loads if load for call in load.op.offset.data.calls()]
        periods = [estimate(call.args[1]) for call in calls if call.args[0].atom == inner]
        return max((period for period in periods if 0 < period <= MOST_STEPS), default=1)

    def _stream_panel(self) -> _Cut:
        """A panel that comes straight from memory is read fastest a few long rows at a time."""
        draft, tile, target = self.draft, self.tile, self.draft.target
        draft.blocks[self.summed[-1]] = STREAMED_DEPTH
        if draft.vectors_in_line == 1:
            name = self.outline.name(tile.panel)
            draft.others.append(Action.of("prefetch", name, self.summed[-1], STREAMED_DEPTH))
        else:
            # The rows may all compete for one set of the cache, so each line is used up at once.
            vectors, rows = draft.vectors_in_line, draft.size(tile.row)
            turns = -(-rows // ((target.vector_registers - 1) // vectors - 1))
            draft.tiles[tile.column] = draft.vectors(tile.column, self.lanes, vectors)
            draft.tiles[tile.row] = digits(-(-rows // turns))
            draft.order = [*self.summed, tile.column, *self.rows]
        return _Cut(self.budget // 4 // max(self.height, 1), is_widest=True)

    def _cut_strips(self) -> _Cut:
        """With more rows than a stream serves, each of a few long rows of the panel is copied first."""
        draft = self.draft
        draft.blocks[self.summed[-1]] = draft.even_block(self.summed[-1], STRIP_DEPTH)
        draft.order = [*self.summed, self.tile.column, *self.rows]
        return _Cut(self.budget // 4 // STRIP_DEPTH, is_widest=True)

    def _suits_squares(self) -> bool:
        """Whether the rows are copied for each panel, and a whole sum leaves that too narrow to repay it."""
        width = min(self.draft.size(self.tile.column), WIDE_PANEL)
        too_long = 2 * width * self.outline.size(self.summed) > 3 * self.budget
        copied = self.tile.broadcast in self.draft.staged and self.height > FEW_ROWS
        return copied and too_long and len(self.summed) == 1

    def _cut_squares(self) -> _Cut:
        """A task keeps a square of the result, and copies both factors a short block at a time."""
        self.draft.blocks[self.summed[-1]] = self.draft.even_block(self.summed[-1], SQUARE_DEPTH)
        # A strip of so short a panel stays in L1 while the rows go by.
        self.draft.order = [*self.summed, self.tile.column, *self.rows]
        return _Cut(math.isqrt(self.budget), rows=math.isqrt(self.budget // 2))

    def _cut_sum(self) -> _Cut:
        """Block the sum if it is too long for one panel."""
        inner, outer = self.summed[-1], max(self.outline.size(self.summed[:-1]), 1)
        narrowest = min(NARROWEST_PANEL, self.draft.size(self.tile.column))
        deepest, length = self.budget // narrowest // outer, self.draft.size(inner)
        if length > 1.25 * deepest or not self.outline.extents[inner].is_constant:
            length = self.draft.blocks[inner] = self.draft.even_block(inner, deepest // 2)
        room = self.budget * 3 // 2 if self.tile.broadcast in self.draft.staged else self.budget // 2
        return _Cut(min(max(room // (outer * length), NARROWEST_PANEL), WIDEST_PANEL))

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
        vectors = 1 if across or draft.tile(column) // self.lanes % 2 else 2
        draft.tiles = across | {column: draft.vectors(column, self.lanes, vectors)}

    def _most_rows(self) -> int:
        """In a task, or in the part of one that waits in scratch."""
        draft = self.draft
        if self.summed[-1] in draft.blocks or draft.staged.keys().isdisjoint(
            (self.op.result, self.tile.broadcast)
        ):
            return MOST_ROWS_IN_TASK
        depth = self.outline.size(self.summed) if self.tile.broadcast in draft.staged else 0
        return max(min(ROWS_IN_SCRATCH, self.budget // max(depth, 1)), 1)

    def _widths(self, cut: _Cut, batches: int) -> list[int]:
        """Those that a panel may have."""
        draft, column = self.draft, self.tile.column
        if cut.is_widest:
            panels = -(-draft.target.cores // max(batches, 1))
            return [draft.even_block(column, min(cut.width, -(-draft.size(column) // panels)))]
        step = draft.granule(column)
        return sorted(
            {draft.even_block(column, width) for width in range(step, max(cut.width, step) + 1, step)}
        )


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
