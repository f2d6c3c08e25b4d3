"""The heuristics for GPUs. `attention` and `products` take what suits them, and `threads` any kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tolk_mlir.algebra.actions import Action
from tolk_mlir.passes.schedule.draft import Draft
from tolk_mlir.passes.schedule.gpu.attention import schedule_attention
from tolk_mlir.passes.schedule.gpu.decoding import schedule_few_rows
from tolk_mlir.passes.schedule.gpu.fragments import schedule_fragments
from tolk_mlir.passes.schedule.gpu.products import schedule_product
from tolk_mlir.passes.schedule.gpu.scatters import schedule_scatter
from tolk_mlir.passes.schedule.gpu.threads import spread_over_threads
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.targets.description import Target
from tolk_mlir.targets.gpu import GpuTarget

if TYPE_CHECKING:
    from tolk_mlir.passes.schedule.choose import SchedulePass


def choose(outline: Outline, target: Target, options: SchedulePass) -> tuple[Action, ...]:
    assert isinstance(target, GpuTarget)
    if not options.optimize:
        return (Action.of("parallel", *outline.independent),) if outline.independent else ()
    draft = Draft(outline)
    if options.matrix_vector and (
        schedule_fragments(draft, target, options) or schedule_few_rows(draft, target)
    ):
        return draft.actions()
    if schedule_scatter(draft, target):
        return draft.actions()
    if not (schedule_attention if outline.loops else schedule_product)(draft, target, options):
        spread_over_threads(draft, target, matrix_vector=options.matrix_vector)
    return draft.actions()
