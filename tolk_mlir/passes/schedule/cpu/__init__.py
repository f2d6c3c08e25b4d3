"""Heuristics for CPUs, from the target's vector width, register count, caches and cores.

The order of a sum depends on the first three alone, so results are the same on any number of cores.
"""

from __future__ import annotations

from tolk_mlir.algebra.actions import Action
from tolk_mlir.passes.schedule.choose import SchedulePass
from tolk_mlir.passes.schedule.cpu.attention import plan_attention
from tolk_mlir.passes.schedule.cpu.common import CpuDraft
from tolk_mlir.passes.schedule.cpu.decoding import plan_few_rows, prefetch_short_rows
from tolk_mlir.passes.schedule.cpu.product import plan_product
from tolk_mlir.passes.schedule.cpu.streams import plan_streams
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.targets import Target


def choose(outline: Outline, target: Target, options: SchedulePass) -> tuple[Action, ...]:
    if not options.optimize:
        return ()
    draft = CpuDraft(outline, target, options)
    product = outline.sole_product
    if plan_few_rows(draft):
        pass
    elif product and set(outline.effects.values()) == {product.named.axes}:
        plan_product(draft, product)
    elif not plan_attention(draft):
        plan_streams(draft)
        prefetch_short_rows(draft)
    draft.finish()
    return draft.actions()
