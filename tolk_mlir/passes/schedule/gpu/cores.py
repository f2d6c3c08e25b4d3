"""Which tensor core a contraction gets, or why it gets none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tolk_mlir.algebra.layout import Layout
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.schedule.gpu.layouts import layout, registers, warps
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.support import remarks
from tolk_mlir.targets.gpu import FRAGMENT_COLUMNS, FRAGMENT_ROWS, GpuTarget, TensorCore

if TYPE_CHECKING:
    from tolk_mlir.passes.schedule.choose import SchedulePass


def decline(op: kernel.ContractOp, reason: str) -> None:
    remarks.emit("kernel-schedule", f"this contraction gets no tensor core: {reason}", location_of(op))


def pick_core(
    outline: Outline,
    op: kernel.ContractOp,
    axes: Sequence[str],
    target: GpuTarget,
    options: SchedulePass,
    objection: Callable[[TensorCore], str | None] = lambda core: None,
) -> TensorCore | None:
    """The first core that fits the row, column and summed axes. If there is none, a remark says why."""
    factor, total = named_of(op.left).dtype, op.named.dtype
    table = target.tensor_cores
    if options.core_number >= 0:
        table = table[options.core_number :][:1]
    reason = f"none that may be used on {target.name} multiplies {factor} into {total}"
    for core in table if options.tensor_cores else ():
        shape = (core.rows, core.columns, core.depth)
        if (core.factor, core.total) != (factor, total):
            continue
        if core.rounds_factors and not options.allow_tf32:
            reason = "it would round the f32 factors, and ALLOW_TF32 is off"
        elif core.short_sums and options.core_number < 0:
            reason = f"{core.name} exceeds the usual error bound, so only TC_SELECT chooses it"
        elif not options.pad_for_cores and any(
            outline.extents[a] % n != 0 for a, n in zip(axes, shape, strict=True)
        ):
            reason = f"{'x'.join(map(str, shape))} does not divide its sizes, and TC_OPT forbids padding"
        elif core.warps > 1 and not options.stage:
            reason = f"{core.name} reads only shared memory, and STAGE is off"
        elif said := objection(core):
            reason = f"{core.name} {said}"
        elif core.warps == 1 or options.core_number >= 0 or 2 * outline.size(axes[:1]) > core.rows:
            return core
    decline(op, reason if options.tensor_cores else "TC is 0")
    return None


def row_layout(core: TensorCore, size: int, warp_count: int) -> Layout:
    """Of accumulators whose rows the first `warp_count` warps share."""
    blocks, groups = registers(size // 16 // warp_count), warps(warp_count // core.warps, core.warps)
    return (*layout(groups, blocks, warps(core.warps)), *FRAGMENT_ROWS)


def column_layout(size: int, warp_count: int = 1, stride: int = 1) -> Layout:
    return (*layout(warps(warp_count, stride), registers(size // 8 // warp_count)), *FRAGMENT_COLUMNS)
