"""Schedules for a matrix product with its epilogue, on tensor cores or with plain FMA.

A workgroup holds one block of the result in registers, and takes the summed axis a block at a time through
shared memory. Further axes of the result join the grid, and further summed axes become loops.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from tolk_mlir.algebra.actions import Action
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ceil_div, estimate, product
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.schedule.draft import Draft
from tolk_mlir.passes.schedule.gpu.cores import column_layout, decline, pick_core, row_layout
from tolk_mlir.passes.schedule.gpu.layouts import (
    Factor,
    crossed_lanes,
    distance,
    layout,
    power_above,
    registers,
    vector,
    warps,
)
from tolk_mlir.targets.gpu import FRAGMENT_ROWS, GpuTarget, TensorCore, outbox_bytes

if TYPE_CHECKING:
    from tolk_mlir.passes.schedule.choose import SchedulePass


class Blocking(NamedTuple):
    rows: int
    columns: int
    row_warps: int
    column_warps: int

    @property
    def warps(self) -> int:
        return self.row_warps * self.column_warps


def _blockings(*shapes: tuple[int, int, int, int]) -> tuple[Blocking, ...]:
    return tuple(Blocking(*shape) for shape in shapes)


_FOR_WARPGROUPS = _blockings(
    (128, 256, 8, 1),
    (128, 192, 8, 1),
    (128, 128, 8, 1),
    (128, 64, 8, 1),
    (64, 128, 4, 1),
    (64, 64, 4, 1),
    (64, 32, 4, 1),
)
_FOR_PANELS = Blocking(256, 64, 8, 1)
"""Where columns come 64 at a time, as those of a stored weight do, more rows share each of them."""
_FOR_WARPS = _blockings(
    (128, 128, 2, 2), (64, 128, 2, 2), (128, 64, 2, 2), (64, 64, 2, 2),
    (32, 64, 1, 4), (64, 32, 4, 1), (32, 32, 2, 2), (16, 64, 1, 4), (16, 32, 1, 4),
)  # fmt: skip
_FOR_FMA = _blockings(
    (128, 128, 4, 2), (64, 128, 2, 2), (64, 64, 2, 2), (32, 64, 2, 2), (32, 32, 2, 1), (16, 32, 4, 1)
)

_SMALLEST_RESULT = 256
_FEW_ROWS = 8
_MOST_SLOTS = 6
_MOST_GROUPED = 16


def schedule_product(draft: Draft, target: GpuTarget, options: SchedulePass) -> bool:
    """Returns whether the kernel is such a product."""
    outline = draft.outline
    contractions = [op for op in outline.reductions if isinstance(op, kernel.ContractOp) and op.axes.data]
    for op in contractions:
        shared = named_of(op.left).axes & named_of(op.right).axes & op.mentioned_axes()
        if not outline.is_product(op) or not shared:
            decline(op, "it is no product of two matrices")
        elif len(outline.reductions) > 1 or op.named.axes != set(outline.independent):
            decline(op, "its kernel does more than elementwise work on the result")
        elif set(outline.extents) != outline.axes(op):
            decline(op, "its result is broadcast")
        else:
            summed = max(outline.in_order(shared), key=lambda axis: outline.size([axis]))
            return _Product(draft, op, summed, target, options).schedule()
    return False


class _Product:
    def __init__(
        self, draft: Draft, op: kernel.ContractOp, k: str, target: GpuTarget, options: SchedulePass
    ) -> None:
        outline = self.outline = draft.outline
        self.draft, self.op, self.k, self.target, self.options = draft, op, k, target, options
        stores = [access for access in outline.accesses if isinstance(access.op, kernel.StoreOp)]

        def spacing(axis: str) -> float:
            return sum(distance(store, axis) for store in stores)

        sides = [
            (
                max(
                    outline.in_order(own),
                    key=lambda axis: min(outline.size([axis]), 64) / spacing(axis) ** 0.25,
                ),
                value,
            )
            for own, value in zip(outline.own_axes(op), (op.left, op.right), strict=True)
        ]
        # Columns run along the result in memory.
        self.sides = sorted(sides, key=lambda side: -spacing(side[0]))
        self.m, self.n = (axis for axis, _ in self.sides)
        self.rows, self.columns, self.depth = (max(outline.size([axis]), 1) for axis in (self.m, self.n, k))
        self.batch = outline.in_order(op.named.axes - {self.m, self.n})
        self.itemsize = named_of(op.left).dtype.itemsize

    def schedule(self) -> bool:
        if self.rows * self.columns < _SMALLEST_RESULT or self.depth < _FEW_ROWS:
            decline(self.op, "its matrices are too small")
            return False
        self.factors = self._factors(transposes=True)
        axes = self.m, self.n, self.k
        core = pick_core(self.outline, self.op, axes, self.target, self.options, self._objection)
        if core is None and min(self.rows, self.columns) <= _FEW_ROWS:
            return False
        if core is not None and core.reads_rounded and self._suits_the_engine():
            # The left factor can pass through registers, and so may lie either way.
            if self.factors[1].along != self.k:
                self._exchange_sides()
        elif core is not None and (core.reads_rounded or self.itemsize == 1):
            # Wider elements can be read a lane at a time, however they lie.
            self.factors = self._factors(transposes=False)
        draft = self.draft
        draft.parallel = [*self.batch, self.m, self.n]
        draft.blocks = dict.fromkeys(self.op.axes.data, 1)
        # An axis that only picks among values that were loaded together goes inside the loads.
        within = [
            axis for axis in self.op.axes.data if not any(axis in a.axes for a in self.outline.accesses)
        ]
        draft.order = [self.k, *within] if len(self.op.axes.data) > 1 else []
        if core is None:
            self._with_fma()
        elif not self._with_decoding(core):
            self._with_core(core)
        return True

    def _factors(self, *, transposes: bool) -> list[Factor]:
        return [
            Factor(self.outline, value, axis, self.k, transposes=transposes) for axis, value in self.sides
        ]

    def _exchange_sides(self) -> None:
        self.sides, self.factors = self.sides[::-1], self.factors[::-1]
        self.m, self.n, self.rows, self.columns = self.n, self.m, self.columns, self.rows

    def _suits_the_engine(self) -> bool:
        return all(f.boxed for f in self.factors) and any(f.along == self.k for f in self.factors)

    def _objection(self, core: TensorCore) -> str | None:
        if core.factor is DType.F64 and min(self.rows, self.columns) <= _FEW_ROWS:
            return "gains nothing with so few rows"
        if core.reads_rounded and self.options.core_number < 0 and not self._suits_the_engine():
            return "would have threads round its factors"
        return None

    def _tasks(self, blocking: Blocking) -> int:
        blocks = math.ceil(self.rows / blocking.rows) * math.ceil(self.columns / blocking.columns)
        return blocks * max(self.outline.size(self.batch), 1)

    def _best(self, candidates: list[Blocking], balance: int) -> Blocking:
        """`balance` is how many products take as long as fetching one element of a factor."""

        def time(blocking: Blocking) -> float:
            products, fetches = blocking.rows * blocking.columns, balance * (blocking.rows + blocking.columns)
            waves = math.ceil(self._tasks(blocking) / self.target.cores)
            return waves * (max(products, fetches) + (products + fetches) / 4)

        narrowest = min(blocking.columns for blocking in candidates)
        least = self.options.least_workgroups
        return min((c for c in candidates if c.columns == narrowest or self._tasks(c) >= least), key=time)

    def _stage(
        self, blocking: Blocking, depth: int, memory: int, most_slots: int, how: tuple[str, ...] = ()
    ) -> None:
        draft, sizes = self.draft, {self.m: blocking.rows, self.n: blocking.columns, self.k: depth}
        draft.blocks[self.k] = depth
        for factor in self.factors:
            draft.staged[factor.value] = factor.copy(sizes, blocking.warps)
        slots = min(memory // ((blocking.rows + blocking.columns) * depth * self.itemsize), most_slots)
        if any(factor.asynchronous for factor in self.factors):
            steps = math.ceil(self.depth / depth)
            draft.others.append(Action.of("pipeline", max(slots if how else min(slots, steps), 1), *how))
        if (group := self._group(blocking)) > 1:
            draft.others.append(Action.of("group", group))

    def _in_pairs(self, blocking: Blocking) -> bool:
        """Whether neighbouring workgroups always have a factor in common."""
        group = self._group(blocking)
        extent = self.outline.extents[self.n]
        return (group if group > 1 else ceil_div(extent, blocking.columns)) % 2 == 0

    def _group(self, blocking: Blocking) -> int:
        """Workgroups that run together should share both factors, or one keeps coming from DRAM."""
        extent = self.outline.extents[self.m]
        count = (
            math.ceil(self.rows / blocking.rows)
            if extent.is_constant and self.columns > blocking.columns
            else 1
        )
        sizes = (size for size in range(1, _MOST_GROUPED + 1) if count % size == 0)
        return max(sizes, key=lambda size: (size % 2 == 0, size))

    def _with_core(self, core: TensorCore) -> None:
        draft, target, options = self.draft, self.target, self.options
        plain = options.tensor_cores == 2
        engine = target.copy_engine and core.warps > 1 and not plain and all(f.boxed for f in self.factors)
        candidates = list(_FOR_WARPS if core.warps == 1 else _FOR_WARPGROUPS)
        if core.warps > 1 and self.columns <= _FOR_PANELS.columns:
            candidates.append(_FOR_PANELS)
        if not engine or core.short_sums:
            # Copying threads need registers of their own, and so do partial sums.
            light = core.warps > 1 or all(factor.asynchronous for factor in self.factors)
            candidates = [c for c in candidates if c.rows * c.columns <= 128 * (128 if light else 64)]
        if core.total is DType.F64:
            candidates = [c for c in candidates if c.rows * c.columns <= 64 * 64]
        blocking = self._best(candidates, 96 if core.warps > 1 else 48)
        draft.tiles[self.m] = row_layout(core, blocking.rows, blocking.row_warps)
        draft.tiles[self.n] = column_layout(blocking.columns, blocking.column_warps, blocking.row_warps)

        sides = blocking.rows + blocking.columns
        row_bytes = 256 if sides <= 96 and not engine and all(f.boxed for f in self.factors) else 128
        if not options.stage or (core.warps == 1 and not all(factor.asynchronous for factor in self.factors)):
            row_bytes = 64
        depth = row_bytes // self.itemsize
        while depth > core.depth and depth >= 2 * self.depth:
            depth //= 2
        draft.tiles[self.k] = layout(registers(2 if plain else depth))
        loaded = all(
            isinstance(f.value.owner, kernel.LoadOp) and not f.value.owner.using for f in self.factors
        )
        if not plain:
            draft.others.append(Action.of("mma", core.name))
        if not options.stage and loaded and not plain:
            draft.blocks[self.k] = depth
            return
        if engine:
            memory = target.workgroup_memory - outbox_bytes(blocking.warps) - 1024
            self._stage(blocking, depth, memory, _MOST_SLOTS, ("tma",))
            if self._tasks(blocking) > target.cores:
                draft.others.append(Action.of("persist", target.cores))
                if self._in_pairs(blocking):
                    draft.others.append(Action.of("cluster"))
        else:
            # Two workgroups on a multiprocessor hide each other's waits.
            self._stage(blocking, depth, max(target.workgroup_memory // 2, 96 << 10), 4)
            if core.warps > 1 and not any(factor.asynchronous for factor in self.factors):
                draft.others.append(Action.of("preload"))

    def _with_decoding(self, core: TensorCore) -> bool:
        """If one factor is decoded and the copy engine takes the other, decode straight into fragments.

        It becomes the left one, of which each warpgroup has its own rows. So the warpgroups need no barrier,
        and one decodes while the other multiplies.
        """
        draft, target, outline = self.draft, self.target, self.outline
        weight, other = sorted(self.factors, key=lambda factor: factor.boxed)
        usable = target.copy_engine and core.warps > 1 and core.transposes and self.options.tensor_cores == 1
        if not (usable and weight.decoded and other.boxed and outline.size([weight.kept]) >= core.rows):
            return False
        if weight is self.factors[1]:
            self._exchange_sides()
        # In a stored weight, the next rows are in the next panel.
        panels = [axis for axis in self.batch if axis not in named_of(other.value).axes]
        outer = self.m if self.rows > core.rows or not panels else panels[-1]
        columns = min(max(power_above(self.columns), 32), 256)
        blocks = math.ceil(outline.size([*self.batch, self.m]) / core.rows)
        while columns > 128 and blocks * math.ceil(self.columns / columns) < 1.5 * target.cores:
            columns //= 2
        groups = (
            2
            if blocks * math.ceil(self.columns / columns) > target.cores and outline.size([outer]) > 1
            else 1
        )
        draft.tiles[self.m] = (warps(core.warps), *reversed(FRAGMENT_ROWS))
        draft.tiles[outer] = (*layout(warps(groups, core.warps)), *draft.tiles.get(outer, ()))
        # A weight in several parts leaves no registers to spare.
        whole = len(self.op.axes.data) == 1
        depth = draft.blocks[self.k] = 128 if whole and columns <= 128 < self.depth else 64
        draft.tiles |= {self.n: column_layout(columns), self.k: column_layout(depth)}
        draft.staged[other.value] = other.copy({self.n: columns, self.k: depth}, groups * core.warps)
        draft.parallel = [*(axis for axis in (self.n, *self.batch, self.m) if axis != outer), outer]
        slots = min(target.workgroup_memory * 5 // 8 // (columns * depth * self.itemsize), _MOST_SLOTS)
        draft.others += [Action.of("mma", core.name), Action.of("pipeline", slots, "tma")]
        if whole or columns <= 128:
            draft.others.append(Action.of("preload"))
        tasks = [ceil_div(outline.extents[axis], draft.tile(axis)) for axis in draft.parallel]
        if estimate(product(tasks)) > target.cores:
            draft.others.append(Action.of("persist", target.cores))
        if tasks[-1] % 2 == 0:
            draft.others.append(Action.of("cluster"))
        return True

    def _with_fma(self) -> None:
        wide = self.op.named.dtype.itemsize > 4
        blocking = self._best([c for c in _FOR_FMA if not wide or c.rows * c.columns <= 64 * 64], 24)
        draft, (left, right) = self.draft, self.factors
        rows, columns = (
            blocking.rows // 4 // blocking.row_warps,
            blocking.columns // 8 // blocking.column_warps,
        )
        # A thread reads 16 bytes of a staged row at once, whichever axis that row runs along.
        run = min(rows, 4) if left.last == self.m else 1
        width = min(columns, 4, 16 // self.itemsize) if right.last == self.n else 1
        row_lanes, column_lanes = crossed_lanes(8)
        draft.tiles[self.m] = layout(
            registers(rows // run), warps(blocking.row_warps), *row_lanes, registers(run)
        )
        across = warps(blocking.column_warps, blocking.row_warps)
        draft.tiles[self.n] = layout(registers(columns // width), across, column_lanes, vector(width))
        # The loop's body should fit the instruction cache, unless many warps share its misses.
        roomy = rows * columns <= 32 or blocking.warps > 4
        depth = 32 if self.itemsize == 1 or (self.depth > 48 and roomy and not wide) else 16
        draft.tiles[self.k] = layout(registers(depth))
        self._stage(blocking, depth, 96 << 10, 3)
