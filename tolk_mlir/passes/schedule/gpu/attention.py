"""Schedules for an online softmax and its product with some values: flash attention, under any mask or bias.

A workgroup holds a block of rows, and the keys and values pass through shared memory. On tensor cores each
warp owns whole rows, so the weights stay in the registers where the scores were, and a row's maximum takes
two shuffles.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tolk_mlir.algebra.actions import Action
from tolk_mlir.algebra.layout import WARP_LANES
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.schedule.draft import Draft, round_up
from tolk_mlir.passes.schedule.gpu.cores import column_layout, decline, pick_core, row_layout
from tolk_mlir.passes.schedule.gpu.layouts import (
    Factor,
    crossed_lanes,
    layout,
    power_above,
    registers,
    vector,
    warps,
)
from tolk_mlir.targets.gpu import GpuTarget, TensorCore, outbox_bytes

if TYPE_CHECKING:
    from tolk_mlir.passes.schedule.choose import SchedulePass

_LARGEST_HEAD = 256


def schedule_attention(draft: Draft, target: GpuTarget, options: SchedulePass) -> bool:
    """Returns whether the kernel is such a fold."""
    outline = draft.outline
    contractions = [op for op in outline.reductions if isinstance(op, kernel.ContractOp)]
    weighing = [op for op in contractions if isinstance(op.parent_op(), kernel.FoldOp)]
    if len(outline.loops) != 1 or len(weighing) != 1:
        return False
    (product,), j = weighing, outline.loops[0].axis.data
    scoring = [op for op in contractions if op is not product]
    rows, heads = outline.own_axes(product)
    i = max(outline.in_order(rows), key=lambda axis: outline.size([axis]), default=None)
    inner = [*heads, *(axis for op in scoring for axis in op.axes.data)]
    outer = product.named.axes - heads

    def scores_a_block(op: kernel.ContractOp) -> bool:
        sides = [named_of(factor).axes for factor in (op.left, op.right)]
        summed = len(op.axes.data) == 1 and all(op.axes.data[0] in side for side in sides)
        return summed and sorted((i in side, j in side) for side in sides) == [(False, True), (True, False)]

    if (
        i is None
        or len(heads) != 1
        or not all(map(scores_a_block, scoring))
        or j not in named_of(product.right).axes
    ):
        reason = "it is no product of two matrices"
    elif not all(
        outline.extents[axis].is_constant and 0 < outline.size([axis]) <= _LARGEST_HEAD for axis in inner
    ):
        reason = f"a head size is symbolic or over {_LARGEST_HEAD}"
    elif len(scoring) > 1 or set(outline.extents) != {*outer, j, *inner} or outer != set(outline.independent):
        reason = "its kernel does more than attention"
    elif any(op.parent_op() is outline.function and op not in scoring for op in outline.reductions):
        reason = "its kernel has another reduction"
    else:
        return _Attention(draft, product, scoring, i, target).schedule(options)
    for op in contractions:
        decline(op, reason)
    return False


def _objection(core: TensorCore) -> str | None:
    return "cannot take its weights as an accumulator holds them" if core.reads_rounded else None


class _Attention:
    def __init__(
        self,
        draft: Draft,
        product: kernel.ContractOp,
        scoring: list[kernel.ContractOp],
        i: str,
        target: GpuTarget,
    ) -> None:
        outline = self.outline = draft.outline
        self.draft, self.product, self.scoring, self.target = draft, product, scoring, target
        self.fold, self.specialized = outline.loops[0], False
        self.i, self.j, (self.e,) = i, self.fold.axis.data, outline.own_axes(product)[1]
        self.rows, self.keys = outline.size([i]), outline.size([self.j])
        self.itemsize = named_of(product.right).dtype.itemsize
        self.factors = [Factor(outline, product.right, self.e, self.j, transposes=True)]
        for op in scoring:
            for value in (op.left, op.right):
                kept = i if i in named_of(value).axes else self.j
                self.factors.append(
                    Factor(outline, value, kept, op.axes.data[0], transposes=self.itemsize != 4)
                )

    def schedule(self, options: SchedulePass) -> bool:
        draft, core = self.draft, None
        if any(named_of(op.left).dtype is not named_of(self.product.right).dtype for op in self.scoring):
            decline(self.product, "its scores and its values differ in dtype")
        elif max(self._sizes(1).values()) * self.itemsize > 2 * _LARGEST_HEAD:
            decline(self.product, "its heads are too large for their dtype")
        elif self.itemsize in (1, 8):
            decline(
                self.product, f"{8 * self.itemsize}-bit weights cannot stay in registers between two of them"
            )
        else:
            axes = self.i, self.e, self.j
            core = pick_core(self.outline, self.product, axes, self.target, options, _objection)
        if core is not None and options.tensor_cores == 1:
            self._with_core(core)
        elif self.rows < 8 or not self._with_fma():
            return False
        draft.parallel = [*(axis for axis in self.outline.independent if axis != self.i), self.i]
        # Peeling leaves the masks to the last blocks. With only a few, it just doubles the buffers.
        causal = any(part.stride(self.i) == 1 for part in self.fold.condition.data)
        if self.keys >= 3 * draft.blocks[self.j] and (self.rows > draft.tile(self.i) or not causal):
            draft.peeled.add(self.j)
        blocks, cores = math.ceil(self.rows / draft.tile(self.i)), self.target.cores
        tasks = self.outline.size(draft.parallel[:-1]) * (math.ceil(blocks / 2) if causal else blocks)
        even = self.specialized and (not causal or -tasks % cores <= tasks // 10)
        if causal and blocks > 1:
            # The last rows have most to do: they must not start last, nor be all that a workgroup gets.
            draft.others.append(Action.of("balance" if even else "reverse"))
            heads = self.outline.extent(draft.parallel[-2:-1])
            if core is None and heads.is_constant and int(heads) > 1:
                # So that the longest rows of all heads go first.
                draft.others.append(Action.of("group", int(heads)))
        if even and tasks > cores:
            draft.others.append(Action.of("persist", cores))
        return True

    def _sizes(self, granule: int) -> dict[str, int]:
        heads = (self.e, *(op.axes.data[0] for op in self.scoring))
        return {axis: round_up(self.outline.size([axis]), granule) for axis in heads}

    def _bytes(self, sizes: dict[str, int], slots: int) -> int:
        blocks = (
            (sizes[f.kept] * sizes[f.summed] * f.itemsize, self.j in (f.kept, f.summed)) for f in self.factors
        )
        return sum(size * (slots if streams else 1) for size, streams in blocks)

    def _stage(self, sizes: dict[str, int], warp_count: int, slots: int, *how: str) -> None:
        self.draft.blocks[self.j] = sizes[self.j]
        for factor in self.factors:
            self.draft.staged[factor.value] = factor.copy(sizes, warp_count)
        if any(factor.asynchronous for factor in self.factors):
            self.draft.others.append(Action.of("pipeline", slots, *how))

    def _with_core(self, core: TensorCore) -> None:
        draft, target, sizes = self.draft, self.target, self._sizes(core.depth)
        engine = target.copy_engine and core.warps > 1 and all(factor.boxed for factor in self.factors)
        head = max(sizes.values()) * self.itemsize // 2
        if engine:
            enough = self.outline.size(self.outline.independent) >= 96 * target.cores
            warp_count = 8 if self.rows > 64 and enough else 4
            rows, keys = 16 * warp_count, 128 if head <= 128 else 64
            # With a small head the softmax sets the pace, and longer blocks spread its fixed latencies.
            keys *= 2 if head <= 64 and self.keys >= 2048 and warp_count > core.warps else 1
        else:
            warp_count = max(min(power_above(self.rows / 16), 4), core.warps)
            tall = (
                core.warps == 1
                and head <= 64
                and self.itemsize == 2
                and self.rows > 64
                and all(f.asynchronous for f in self.factors)
            )
            rows, keys = 16 * warp_count * (2 if tall else 1), 64 if head <= 128 and warp_count > 1 else 32
        sizes.update({self.i: rows, self.j: min(keys, max(power_above(self.keys), core.depth))})
        draft.tiles.update({axis: column_layout(size) for axis, size in sizes.items()})
        draft.tiles[self.i] = row_layout(core, rows, warp_count)
        draft.others.append(Action.of("mma", core.name))
        memory = target.workgroup_memory - engine * (outbox_bytes(warp_count) + 1024)
        most = 3 if engine or warp_count == 1 else 2
        slots = max((count for count in range(1, most + 1) if self._bytes(sizes, count) <= memory), default=1)
        self._stage(sizes, warp_count, slots, *["tma"] * engine)
        self.specialized = engine
        if engine and warp_count > core.warps:
            draft.others.append(Action.of("alternate", *["early"] * (head <= 64)))

    def _with_fma(self) -> bool:
        """A row's threads split the keys for the scores, and then the head for the sums."""
        draft, sizes = self.draft, self._sizes(32)
        total = self.product.named.dtype.itemsize
        head = max(sizes.values()) * total
        tall = (
            head <= 512
            and self.rows > 32
            and self.outline.size(self.outline.independent) >= 96 * self.target.cores
        )
        rows, warp_count, across = (16, 4, 16) if not tall else (64, 4, 8) if head <= 256 else (64, 8, 16)
        # With few rows to a thread, longer blocks spread the barriers and shuffles of each.
        length = 32 if head > 256 else 128 if self.keys >= 512 and not tall and total <= 4 else 64
        sizes.update({self.i: rows, self.j: length})
        spare = self.target.workgroup_memory - rows * (sizes[self.j] + 8) * total
        if self._bytes(sizes, 1) > spare:
            return False
        width, down = math.gcd(16 // total, sizes[self.e] // across), WARP_LANES // across
        draft.tiles.update(dict.fromkeys(sizes, layout(registers(16))))
        row_lanes, column_lanes = crossed_lanes(across)
        draft.tiles[self.i] = layout(registers(rows // warp_count // down), warps(warp_count), *row_lanes)
        draft.tiles[self.e] = layout(registers(sizes[self.e] // across // width), column_lanes, vector(width))
        keys = {self.j: layout(registers(sizes[self.j] // across), column_lanes)}
        weights = self.product.left
        while isinstance(weights.owner, kernel.ApplyOp) and weights.owner.operator.data == "cast":
            weights = weights.owner.operands[0]
        along_keys = [op.result for op in self.outline.reductions if isinstance(op, kernel.ReduceOp)]
        draft.staged.update(dict.fromkeys([*along_keys, weights], keys))
        self._stage(sizes, warp_count, 2 if self._bytes(sizes, 2) <= min(spare, 96 << 10) else 1)
        return True
