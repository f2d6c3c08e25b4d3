"""A schedule for any kernel: spread its axes so that neighbouring threads touch neighbouring bytes.

Axes are taken in order of how much contiguous traffic runs along them. Each gets a vector if it can, and the
next free bits of the thread's number; two axes that never meet in one op may use the same bits. *Row* axes
also form the grid. *Inner* axes, which some reduction runs along or lacks, stay within a workgroup, and get
threads only as far as coalescing or a shortage of rows asks. What is left over goes to registers, so that
several loads are in flight.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tolk_mlir.algebra.actions import Action
from tolk_mlir.algebra.layout import WARP_LANES, Layout, Level, layout_size
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import axes_of, buffer_of
from tolk_mlir.passes.schedule.draft import Draft
from tolk_mlir.passes.schedule.gpu.layouts import (
    aligned_width,
    distance,
    lanes,
    layout,
    power_above,
    registers,
    threads,
    vector,
    warps,
)
from tolk_mlir.passes.schedule.outline import Access, cost
from tolk_mlir.passes.schedule.record import LONGEST_RUN
from tolk_mlir.targets.gpu import GpuTarget

ENOUGH_THREADS = 1 << 17
"""To keep a large GPU busy. It is no figure of the target, as it decides the order of sums."""
ENOUGH_WORKGROUPS = 128
_WORKGROUP = 128
_LARGEST_WORKGROUP = 512
_MOST_HELD = 32
"""The elements of a tile that one thread may hold."""
_SHORT = 8
"""A reduction up to this long stays in one thread."""
_SQUARE = 16
"""Threads along each side of a transposition."""
_LINE = 128
_COSTLY = 400
"""Instructions for each element, beyond which unrolling gains nothing and takes long to compile."""


@dataclass
class _Share:
    vector: int = 1
    threads: int = 1
    stride: int = 1
    registers: int = 1
    run: int = 1
    """Registers that hold neighbours, which an access then transposes with another axis's vector."""
    digits: Layout = ()
    """Those of its threads, if they are no single run of bits."""

    @property
    def held(self) -> int:
        return self.vector * self.registers * self.run


def spread_over_threads(draft: Draft, target: GpuTarget, *, matrix_vector: bool) -> None:
    _Spreader(draft, target, matrix_vector).run()


class _Spreader:
    def __init__(self, draft: Draft, target: GpuTarget, matrix_vector: bool) -> None:
        outline = self.outline = draft.outline
        self.draft, self.target = draft, target
        self.folded = {loop.axis.data for loop in outline.loops if isinstance(loop, kernel.FoldOp)}
        self.serial = {loop.axis.data for loop in outline.loops if not outline.scan_step(loop)} - self.folded
        self.rows = self._row_axes()
        self.meetings = {outline.axes(op) for op in outline.ops}
        self.sizes = {
            axis: max(outline.size([axis]), 1) for axis in outline.extents if axis not in self.serial
        }
        self.shares = {axis: _Share() for axis in self.sizes}
        self.ranked = sorted(self.sizes, key=lambda axis: -self._contiguity(axis))
        self.inner = [axis for axis in self.ranked if axis not in self.rows]
        contracted = {
            a for op in outline.reductions if isinstance(op, kernel.ContractOp) for a in op.axes.data
        }
        self.spreadable = [
            axis
            for axis in self.inner
            if self.sizes[axis] > _SHORT and (matrix_vector or axis not in contracted)
        ]
        work = sum(map(cost, outline.ops))
        self.unroll = 4 if work > _COSTLY else 8 if work > _COSTLY // 8 else 16
        """The elements that a thread takes at a time."""

    def _row_axes(self) -> list[str]:
        outline, rows = self.outline, self.outline.independent
        if outline.size(rows) >= ENOUGH_WORKGROUPS:
            return rows
        # With too few rows, it is better for each workgroup to repeat the reductions.
        reduced = {axis for op in (*outline.reductions, *outline.loops) for axis in op.mentioned_axes()}
        carried = axes_of(result for loop in outline.loops for result in loop.results)
        shared = set(outline.extents).intersection(*outline.effects.values()) - reduced - carried
        return outline.in_order({*rows, *shared})

    def _weight(self, access: Access) -> float:
        # A partial store costs more than a partial load.
        bias = 1.01 if isinstance(access.op, kernel.StoreOp) else 1
        return self.outline.size(access.axes) * access.dtype.itemsize * bias

    def _contiguity(self, axis: str) -> float:
        return sum(self._weight(access) / distance(access, axis) for access in self.outline.accesses)

    def _neighbours(self, axis: str) -> list[_Share]:
        met = {other for axes in self.meetings if axis in axes for other in axes}
        return [share for other, share in self.shares.items() if other in met and other != axis]

    def _width(self, axis: str) -> int:
        """The elements in the widest access along `axis` that is aligned wherever it matters."""
        along = [access for access in self.outline.accesses if access.stride(axis) == 1]
        heaviest = max(map(self._weight, along), default=0)
        along = [access for access in along if 8 * self._weight(access) >= heaviest]
        if not along:
            return 1
        widest = self.target.vector_bytes // max(access.dtype.itemsize for access in along)
        return aligned_width(along, axis, min(widest, power_above(self.sizes[axis])))

    def _take(self, axis: str, total: int) -> None:
        """Give `axis` as many threads as it can use, of a workgroup of `total`."""
        share, others = self.shares[axis], self._neighbours(axis)
        share.stride = max((other.stride * other.threads for other in others if other.threads > 1), default=1)
        pieces = math.ceil(self.sizes[axis] / share.held)
        share.threads = min(power_above(pieces), max(total // share.stride, 1))
        # Threads that would mostly be masked are better spent on further rows.
        while share.threads > WARP_LANES and -pieces % share.threads > pieces // 6 and pieces > WARP_LANES:
            share.threads //= 2

    def _vectorize(self, axis: str) -> None:
        if all(other.vector == 1 for other in self._neighbours(axis)):
            self.shares[axis].vector = self._width(axis)

    def _room(self, axis: str, most: int) -> int:
        """By how much what a thread holds of `axis` may still grow."""
        tiles = (axes & self.shares.keys() for axes in self.meetings if axis in axes)
        return max(
            most // max((math.prod(self.shares[a].held for a in axes) for axes in tiles), default=1), 1
        )

    def _left(self, axis: str) -> int:
        """The tiles along `axis`."""
        return math.ceil(self.sizes[axis] / (self.shares[axis].held * self.shares[axis].threads))

    def _workgroups(self) -> int:
        return math.prod(map(self._left, self.rows))

    def run(self) -> None:
        first = next((axis for axis in self.ranked if axis in self.rows or axis in self.spreadable), None)
        self._hold_reused_rows()
        if first in self.spreadable:
            total = self._inner_first()
        else:
            total = _WORKGROUP if first is None else self._row_first(first)
        for axis in self.ranked:
            if axis in self.rows and self.shares[axis].threads == 1 and self._left(axis) > 1:
                self._take(axis, total)
        self._fill_registers()
        self._write()
        self._stream()

    def _hold_reused_rows(self) -> None:
        """In a product with a few rows, each thread takes them all, so that the other factor is read once."""
        for op in self.outline.reductions:
            if isinstance(op, kernel.ContractOp) and self.outline.is_product(op) and not self.folded:
                few = min(self.outline.own_axes(op), key=self.outline.size)
                for axis in self.outline.in_order(few.intersection(self.rows)):
                    self.shares[axis].registers = min(self.sizes[axis], self._room(axis, _SHORT))

    def _passes_again(self) -> bool:
        stored = (axis for axes in self.outline.effects.values() for axis in axes)
        return len(self.outline.reductions) > 1 or not set(self.inner).isdisjoint(stored)

    def _inner_first(self) -> int:
        for axis in self.spreadable:
            self._vectorize(axis)
        length = max(self.outline.size(axes.intersection(self.spreadable)) for axes in self.meetings)
        width, rows = self.shares[self.spreadable[0]].vector, self._workgroups()
        each = max(16, 4 * width) if self._passes_again() else 16 * width
        count = max(power_above(length / (1.5 * each)), min(power_above(length / width), _SHORT))
        fewer = 2 if self._is_peeled(self.spreadable[0]) else 1
        while count * rows < ENOUGH_THREADS // fewer and 2 * count * width <= length:
            count *= 2
        # A fold combines its threads' results at every step, which only other workgroups can hide.
        if self.folded:
            count = min(count, _WORKGROUP if rows * _WORKGROUP >= ENOUGH_THREADS else 2 * _WORKGROUP)
        count = min(count, _LARGEST_WORKGROUP)
        for axis in self.spreadable:
            self._take(axis, count)
        return max(count, _WORKGROUP // fewer)

    def _row_first(self, first: str) -> int:
        share, outputs = self.shares[first], self._workgroups()
        self._vectorize(first)
        if not self.spreadable:
            while share.vector > 1 and self.serial and outputs < ENOUGH_THREADS * share.vector:
                share.vector //= 2
            if not self._transpose(first):
                self._take(first, _WORKGROUP)
            return _WORKGROUP
        if outputs >= ENOUGH_THREADS * share.vector:
            self._take(first, _WORKGROUP)
            return _WORKGROUP
        count = WARP_LANES
        while count * share.vector > _SHORT and outputs < ENOUGH_WORKGROUPS * count * share.vector:
            count //= 2
        self._take(first, count)
        length = max(self.outline.size(axes.intersection(self.spreadable)) for axes in self.meetings)
        wanted = min(power_above(ENOUGH_THREADS * share.vector / outputs), power_above(length / 4))
        total = min(share.threads * wanted, _LARGEST_WORKGROUP)
        for axis in self.spreadable:
            self._take(axis, total)
        return max(total, _WORKGROUP)

    def _transpose(self, first: str) -> bool:
        """Where other accesses are contiguous along a second axis, give each thread a square of the two."""
        crossing = [
            access for access in self.outline.accesses if first in access.axes and distance(access, first) > 2
        ]
        for second in self.ranked:
            along = [access for access in crossing if access.stride(second) == 1]
            if second in self.rows and 4 * sum(map(self._weight, along)) >= self._contiguity(first) > 0:
                share, other = self.shares[first], self.shares[second]
                share.vector = min(share.vector, _SHORT)
                other.run = min(self._width(second), share.vector)
                # Where only one side has vectors, the other needs the lanes.
                count = _SHORT if share.vector == 1 else 4 if other.run == 1 else _SQUARE
                self._take(first, count)
                self._take(second, max(16 * share.threads, _WORKGROUP * (other.run < share.vector)))
                if share.threads == other.threads == _SQUARE and other.run == share.vector > 1:
                    # A warp then loads whole lines, which matters more than storing them.
                    share.digits, other.digits = (warps(4, 2), lanes(4, 8)), (warps(2), lanes(8))
                return True
        return False

    def _fill_registers(self) -> None:
        carried = axes_of(result for loop in self.outline.loops for result in loop.results)
        for axis in sorted(self.inner, key=lambda axis: axis not in carried):
            share, left = self.shares[axis], self._left(axis)
            fits = left <= self._room(axis, _MOST_HELD * (2 if axis in carried or self._is_narrow() else 1))
            if (
                fits
                and self.outline.extents[axis].is_constant
                and (self.unroll > 4 or axis in self.spreadable)
            ):
                share.registers = left
            elif axis not in carried:
                most = max(self.unroll, 4 * max(other.held for other in (share, *self._neighbours(axis))))
                share.registers = min(
                    left, self._room(axis, min(most, _MOST_HELD * (1 + self._is_product()))), _SHORT
                )
                if axis in self.spreadable and self._is_peeled(axis):
                    self.draft.peeled.add(axis)
        for axis in self.ranked:
            share = self.shares[axis]
            while (
                axis in self.rows
                and self._room(axis, min(self.unroll, 8)) > 1
                and self._workgroups() >= 16 * ENOUGH_WORKGROUPS
            ):
                if self._left(axis) % 2 and self._left(axis) < _SHORT:
                    break
                share.registers *= 2

    def _is_peeled(self, axis: str) -> bool:
        """A row of unknown length is read in every pass, and short tiles leave most of it without masks."""
        known = self.outline.extents[axis].is_constant
        return not known and len(self.inner) == 1 and self._passes_again() and not self.outline.loops

    def _stream(self) -> None:
        """Where the results fit the L2 cache, but not beside the inputs, let what is read once go first."""
        outline, draft, room = self.outline, self.draft, self.target.l2_bytes
        written = sum(self._weight(each) for each in outline.accesses if isinstance(each.op, kernel.StoreOp))
        if (
            2 * written > room
            or 4 * sum(map(self._weight, outline.accesses)) < 3 * room
            or self._passes_again()
        ):
            return
        shared = {axis for axis in self.rows if self._left(axis) > 1}
        for access in outline.accesses:
            buffer = access.op.buffer
            along = next((draft.tiles.get(a, ()) for a in sorted(access.axes) if access.stride(a) == 1), ())
            run = layout_size(along, Level.LANE) * layout_size(along, Level.VECTOR) * access.dtype.itemsize
            once = buffer.has_one_use() and shared <= access.axes and not access.op.using
            whole = outline.extent(access.axes) == buffer_of(buffer).size
            if once and whole and run >= _LINE and buffer_of(buffer).access == "in":
                draft.others.append(Action.of("stream", outline.name(buffer)))

    def _is_product(self) -> bool:
        return any(isinstance(op, kernel.ContractOp) for op in self.outline.reductions)

    def _is_narrow(self) -> bool:
        return max(self.outline.accesses, key=self._weight).dtype.itemsize < 4

    def _write(self) -> None:
        draft = self.draft
        for axis, share in self.shares.items():
            spread = share.digits or threads(share.threads, share.stride)
            draft.tiles[axis] = layout(
                registers(share.registers), *spread, registers(share.run), vector(share.vector)
            )
        draft.parallel = sorted(self.rows, key=lambda axis: -self.ranked.index(axis))
        reduced = {axis for op in self.outline.reductions for axis in op.axes.data}
        stored = {axis for axes in self.outline.effects.values() for axis in axes}
        for axis in self.inner:
            long = self._left(axis) > LONGEST_RUN or not self.outline.extents[axis].is_constant
            if axis in self.folded:
                draft.blocks[axis] = draft.tile(axis)
            elif long and axis in reduced and not (self.folded and axis in stored):
                draft.blocks[axis] = LONGEST_RUN * draft.tile(axis)
