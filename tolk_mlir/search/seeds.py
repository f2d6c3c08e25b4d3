"""Complete schedules to start from, besides the default: one move at a time would seldom get from one to
another.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.schedule.choose import SchedulePass
from tolk_mlir.passes.schedule.cpu.common import CpuDraft
from tolk_mlir.passes.schedule.cpu.product_tasks import TASKS_PER_CORE
from tolk_mlir.passes.schedule.cpu.vectors import vector_lanes
from tolk_mlir.passes.schedule.draft import digits
from tolk_mlir.passes.schedule.outline import Outline, cost
from tolk_mlir.search.trial import Actions
from tolk_mlir.targets import Target

Seed = tuple[str, Actions]
"""A family's name, and one of its schedules."""


def seeds(outline: Outline, target: Target, heuristics: SchedulePass) -> Iterator[Seed]:
    """The likeliest first. None does what the heuristics' own options forbid."""
    if heuristics.optimize:
        variants: list[tuple[str, dict[str, Any]]] = [
            ("unstaged", {"stage": False}),
            ("no matrix-vector layout", {"matrix_vector": False}),
        ]
        if heuristics.tensor_cores == 1 and hasattr(target, "tensor_cores"):
            variants += [("narrow blocks", {"least_workgroups": count * target.cores}) for count in (1, 4)]
            numbers = range(len(target.tensor_cores) if heuristics.core_number < 0 else 0)
            variants += [("another tensor core", {"core_number": number}) for number in numbers]
            variants.append(("no tensor core", {"tensor_cores": 0}))
        for family, options in variants:
            yield family, dataclasses.replace(heuristics, **options).choose(outline)
    if target.lanes == 1:
        yield from _register_tiles(outline, target, heuristics)
        yield from _vectors(outline, target, heuristics)


def _finished(draft: CpuDraft, parallel: list[str]) -> Actions:
    draft.parallel = parallel
    draft.finish()
    return draft.actions()


def _vectors(outline: Outline, target: Target, heuristics: SchedulePass) -> Iterator[Seed]:
    """Vectors along each axis in turn, with and without keeping the costliest value."""
    costliest = max((op for op in outline.ops if isinstance(op, kernel.ApplyOp)), key=cost, default=None)
    for axis in reversed(outline.extents):
        for keeps in (False, True) if costliest and outline.reductions else (False,):
            draft = CpuDraft(outline, target, heuristics)
            if axis not in draft.serial:
                draft.tiles[axis] = draft.vectors(axis, vector_lanes(draft), 4)
                draft.staged = {costliest.result: {}} if costliest and keeps else {}
                draft.blocks = (
                    {axis: min(4096, draft.size(axis))} if outline.independent[-1:] == [axis] else {}
                )
                yield "vectors", _finished(draft, outline.independent)


def _register_tiles(outline: Outline, target: Target, heuristics: SchedulePass) -> Iterator[Seed]:
    """For a product, either factor as the panel, packed or not, under tiles of a few shapes."""
    for op in outline.reductions if not outline.loops else ():
        if not isinstance(op, kernel.ContractOp) or not outline.is_product(op):
            continue
        sides = list(zip((op.left, op.right), outline.own_axes(op), strict=True))
        for vectors, packs in ((target.vector_registers // 8, True), (3, True), (2, False)):
            for (panel, columns), (_, rows) in (sides[::-1], sides):
                draft = CpuDraft(outline, target, heuristics)
                column, row = (
                    max(reversed(outline.in_order(axes)), key=draft.size) for axes in (columns, rows)
                )
                height = min((target.vector_registers - 2) // vectors - 1, 8, draft.size(row))
                draft.tiles = {
                    column: draft.vectors(column, draft.lanes(op.named.dtype), vectors),
                    row: digits(height),
                }
                if packs:
                    draft.stage_copy(panel, column)
                parallel = [axis for axis in outline.independent if axis in named_of(panel).axes]
                panels = outline.size(parallel) // draft.tile(column)
                if panels < TASKS_PER_CORE * target.cores and row in outline.independent:
                    draft.blocks[row] = draft.even_block(
                        row, draft.size(row) // (TASKS_PER_CORE * target.cores)
                    )
                    parallel.append(row)
                yield "packed panel" if packs else "register tile", _finished(draft, parallel)
