"""Schedules for a scatter whose independent rows are too few to fill a GPU.

Threads take the elements of an update, and tasks share the steps by where they write.
"""

from __future__ import annotations

import math

from tolk_mlir.algebra.actions import Action
from tolk_mlir.algebra.index import estimate
from tolk_mlir.algebra.layout import WARP_LANES
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import axes_of, buffer_of
from tolk_mlir.passes.schedule.draft import Draft
from tolk_mlir.passes.schedule.gpu.layouts import (
    aligned_width,
    layout,
    power_above,
    registers,
    threads,
    vector,
)
from tolk_mlir.targets.gpu import GpuTarget

_WARPS = 4096
"""To aim for."""
_FEWEST_OWNERS, _MOST_OWNERS = 4, 1024
_FEWEST_STEPS = 2
"""For each owner, on average."""


def schedule_scatter(draft: Draft, target: GpuTarget) -> bool:
    """Returns whether the kernel is such a scatter."""
    outline = draft.outline
    stores = [access for access in outline.accesses if isinstance(access.op, kernel.StoreOp)]
    if len(outline.loops) != 1 or outline.loops[0].results or len(stores) != 1 or outline.reductions:
        return False
    (store,), serial = stores, outline.loops[0].axis.data
    indexed = axes_of(store.op.using)
    row = outline.in_order(store.axes - indexed)
    updated = {each.op.offset for each in outline.accesses if buffer_of(each.op.buffer).access != "in"}
    if serial not in indexed or len(updated) > 1:
        return False
    along = next((axis for axis in row if store.stride(axis) == 1), None)
    length = max(outline.size([along] if along else []), 1)
    runs = [access for access in outline.accesses if along and access.stride(along) == 1]
    widest = min(target.vector_bytes // store.dtype.itemsize, power_above(length / WARP_LANES))
    width = aligned_width(runs, along, widest) if along else 1
    # Each warp sifts all the indices, so it takes several vectors if there are such.
    pieces = min(math.ceil(length / width / WARP_LANES), 4 if length > 512 else 2)
    warps = outline.size(store.axes - {serial, along or serial}) * math.ceil(
        length / (pieces * width * WARP_LANES)
    )
    owners = power_above(min(_WARPS / max(warps, 1), outline.size([serial]) / _FEWEST_STEPS) / 1.5)
    places = math.prod(estimate(position.extent.data) for position in store.op.positions())
    if (owners := min(owners, power_above(places), _MOST_OWNERS)) < _FEWEST_OWNERS:
        return False
    if along:
        draft.tiles[along] = layout(registers(pieces), *threads(WARP_LANES), vector(width))
    draft.parallel = outline.in_order(store.axes - {serial})
    draft.others.append(Action.of("share", owners))
    return True
