"""What can be held against a candidate from its schedule alone, before any IR is built."""

from __future__ import annotations

import math

from tolk_mlir.algebra.layout import Level, layout_fault, layout_size
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import named_of
from tolk_mlir.outcome import Cause, CauseAt, IllegalSchedule, NotDispatched, Resource, ResourceExceeded
from tolk_mlir.passes.schedule.actions import apply_actions
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.passes.schedule.record import Layouts
from tolk_mlir.search.trial import Actions
from tolk_mlir.targets import Target

ACCUMULATORS_OF_A_CORE = 4
"""In each thread, for one instruction."""


def objection(
    outline: Outline, actions: Actions, target: Target, most_registers: int, most_threads: int, origin: str
) -> Cause | None:
    try:
        schedule = apply_actions(outline, actions)
    except CauseAt as error:
        return error.cause
    is_gpu = target.lanes > 1
    if is_gpu and schedule.threads == 1 and not schedule.parallel:
        return NotDispatched(origin, "it would run in one thread of the GPU")
    if schedule.threads > most_threads:
        detail = f"it has {schedule.threads} threads, and BEAM_LOCAL_MAX is {most_threads}"
        return ResourceExceeded(Resource.WORKGROUP_THREADS, schedule.threads, most_threads, detail)

    # The values that are sure to be in registers: what is stored, what is staged, and accumulators.
    held: list[tuple[frozenset[str], Layouts]] = [(axes, schedule.tiles) for axes in outline.effects.values()]
    held += ((named_of(value).axes, {**schedule.tiles, **tiles}) for value, tiles in schedule.staged.items())
    contractions = [op for op in outline.reductions if isinstance(op, kernel.ContractOp)]
    held += ((op.named.axes, schedule.tiles) for op in contractions if op.result not in schedule.staged)
    for axes, tiles in held:
        layouts = [tiles.get(axis, ()) for axis in sorted(axes)]
        if fault := layout_fault(layouts):
            return IllegalSchedule("layout", fault)
        levels = (Level.REGISTER, Level.VECTOR) if is_gpu else (Level.REGISTER,)
        registers = math.prod(layout_size(layout, level) for layout in layouts for level in levels)
        beyond = registers // (ACCUMULATORS_OF_A_CORE if schedule.core else 1)
        if beyond > most_registers:
            return IllegalSchedule(
                "upcast", f"a tile has {beyond} lanes, and BEAM_UPCAST_MAX is {most_registers}"
            )
        if registers > target.vector_registers:
            return IllegalSchedule(
                "registers", f"a tile needs {registers} of {target.vector_registers} registers"
            )
    return None
