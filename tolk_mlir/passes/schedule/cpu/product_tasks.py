"""Share a matrix product out among the cores. A task is a panel of one factor and a band of the other.

Narrow panels read the rows more often, and low bands pack the panel more often, but large tasks end unevenly.
The cut is the one that a model of those three costs finds quickest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product

from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.schedule.cpu.common import CpuDraft
from tolk_mlir.passes.schedule.cpu.register_tile import MOST_ROWS_IN_TASK, RegisterTile, footprint

LOWEST_BAND = 24
TASKS_PER_CORE = 6
NEW_RUN = 64
"""The multiplications of vectors that are lost where a row of the result starts in a new place."""
SYMBOLIC_RUNS = 4
"""One symbolic run of rows, such as an image's width, may well be too short to repay a panel."""


class ProductTasks:
    def __init__(
        self, draft: CpuDraft, op: kernel.ContractOp, tile: RegisterTile, rows: Sequence[str]
    ) -> None:
        """The factors and the result must have been staged, if they are to be."""
        outline, lanes = draft.outline, draft.lanes(op.named.dtype)
        self.draft, self.op, self.tile, self.rows = draft, op, tile, rows
        self.batch = outline.in_order(op.named.axes - {*rows, tile.column})
        self.height = max(outline.size(rows), 1)
        if not outline.extent(rows).is_constant:
            # Planned as one task's worth, fewer rows are shared out well too.
            self.height = min(self.height, MOST_ROWS_IN_TASK)
        copying = sum(draft.access_cost(load, tile.column, lanes) for load in outline.loads_under(tile.panel))
        self.packing = 6 + 2 * copying if tile.panel in draft.staged else 2
        """What fetching its panel costs a task, in rows."""
        far = any(
            2 * footprint(load) > draft.target.last_cache_bytes
            for load in outline.loads_under(tile.broadcast)
        )
        vectors = 2 if tile.broadcast in draft.staged else 0.5 if far else 0.1
        self.reading = lanes * (vectors + NEW_RUN / max(outline.size(op.axes.data), 1))
        """What fetching its rows does, in columns."""

    def share_out(self, widths: Sequence[int], most_rows: int) -> None:
        draft, height = self.draft, self.height
        # A band must fit its scratch, but the only one may go through in parts if they share one panel.
        in_parts = draft.blocks.keys().isdisjoint(self.op.axes.data)
        even = range(1, max(min(height // LOWEST_BAND, TASKS_PER_CORE * draft.target.cores), 1) + 1)
        counts = [
            n for n in (*even, -(-height // most_rows)) if (n == 1 and in_parts) or n * most_rows >= height
        ]
        width, bands = min(product(widths, counts), key=lambda cut: self._duration(*cut))
        draft.blocks[self.tile.column], draft.parallel = width, [*self.batch, self.tile.column]
        cut = self._cut_rows(min(-(-height // bands), most_rows))
        if bands > 1:
            # Neighbouring tasks share the larger factor.
            rows, panel = (
                draft.outline.size(named_of(f).axes) for f in (self.tile.broadcast, self.tile.panel)
            )
            draft.parallel = [*cut, *draft.parallel] if rows > panel else [*draft.parallel, *cut]

    def _duration(self, width: int, bands: int) -> float:
        """Of all the tasks, in multiplications for each step of the sum."""
        cores, columns = self.draft.target.cores, self.draft.size(self.tile.column)
        height, batches = self.height / bands + self.packing, max(self.draft.outline.size(self.batch), 1)
        task = height * (min(width, columns) + self.reading)
        share = batches * bands * height * (columns + -(-columns // width) * self.reading) / cores
        # In whole turns, if the cores are equally fast; and otherwise the last ends half a task late.
        return math.ceil(share / task - 1e-9) * task + share + task * (cores - 1) / cores

    def _cut_rows(self, height: int) -> Sequence[str]:
        """Block the rows' axes into bands of about `height`. Returns those that have blocks."""
        draft = self.draft
        for place, axis in reversed(list(enumerate(self.rows))):
            symbolic = not draft.outline.extents[axis].is_constant
            if draft.size(axis) > height or symbolic:
                draft.blocks |= {**dict.fromkeys(self.rows[:place], 1), axis: draft.even_block(axis, height)}
                if (
                    place
                    and symbolic
                    and draft.staged.keys().isdisjoint((self.op.result, self.tile.broadcast))
                ):
                    draft.blocks[self.rows[place - 1]] = SYMBOLIC_RUNS
                return self.rows[: place + 1]
            height //= draft.size(axis)
        return ()
