"""Layouts as the GPU heuristics think of them: an axis takes a run of the bits of the thread's number."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from xdsl.ir import SSAValue

from tolk_mlir.algebra.boxes import CHUNK, moves_whole
from tolk_mlir.algebra.index import Index
from tolk_mlir.algebra.layout import WARP_LANES, Digit, Layout, Level
from tolk_mlir.dialects.named import axes_of, named_of
from tolk_mlir.passes.schedule.outline import Access, Outline


def layout(*digits: Digit) -> Layout:
    return tuple(digit for digit in digits if digit.size > 1)


def registers(count: int) -> Digit:
    return Digit(Level.REGISTER, count)


def vector(count: int) -> Digit:
    return Digit(Level.VECTOR, count)


def warps(count: int, stride: int = 1) -> Digit:
    return Digit(Level.WARP, count, stride)


def lanes(count: int, stride: int = 1) -> Digit:
    return Digit(Level.LANE, count, stride)


def threads(count: int, stride: int = 1) -> Layout:
    """The digits of `(thread floordiv stride) mod count`."""
    within = min(count, max(WARP_LANES // stride, 1))
    return layout(warps(count // within, max(stride // WARP_LANES, 1)), lanes(within, stride))


def crossed_lanes(across: int) -> tuple[Layout, Digit]:
    """The lanes of the rows and of the columns of a product by FMA, with `across` for the columns.

    A warp's vectors come from shared memory faster if lanes that lie close together read the same one. So one
    factor gets the lowest bit of the lane's number, and the other the next.
    """
    return layout(lanes(WARP_LANES // 2 // across, 2 * across), lanes(2)), lanes(across, 2)


def power_above(value: float) -> int:
    """The least power of two that is `value` or more."""
    return 1 << max(math.ceil(value) - 1, 0).bit_length()


def aligned_width(accesses: Iterable[Access], axis: str, widest: int) -> int:
    """The longest vector along `axis`, up to `widest`, that is aligned in all of `accesses`."""
    rests = (access.op.offset.data - Index.var(axis) for access in accesses)
    return math.gcd(widest, *(rest.divisor for rest in rests))


def run_width(access: Access, axis: str, widest: int) -> int:
    """As `aligned_width`, where the offset may jump between runs, as it does along flattened axes."""
    if axis in axes_of(access.op.using):
        return 1
    while widest > 1 and not moves_whole(access.op.offset.data, (), axis, widest):
        widest //= 2
    return widest


def distance(access: Access, axis: str) -> float:
    """About how many elements lie between neighbours along `axis`, up to where that no longer matters."""
    stride = access.stride(axis)
    if stride is None and not access.op.using:
        # With quotients and remainders, count the runs of 8 elements that a warp would touch.
        offset = access.op.offset.data
        start = {name: 0 if name in access.axes else 1024 for name in offset.variables}
        steps = offset.evaluate({**start, axis: np.arange(WARP_LANES)})
        return min(len(np.unique(steps // 8)) * 8 / WARP_LANES + 0.5, WARP_LANES)
    return WARP_LANES if stride is None else min(abs(stride), WARP_LANES) or math.inf


class Factor:
    """A factor of a product, and how its block is best copied to shared memory."""

    def __init__(
        self, outline: Outline, value: SSAValue, kept: str, summed: str, *, transposes: bool
    ) -> None:
        """Without `transposes`, rows of the copy must run along the summed axis."""
        self.value, self.kept, self.summed = value, kept, summed
        self.itemsize = named_of(value).dtype.itemsize
        loads = [access for access in outline.loads_under(value) if {kept, summed} <= access.axes]
        self.along = min(
            (summed, kept), key=lambda axis: sum(min(distance(each, axis), 64) for each in loads)
        )
        """The axis that is contiguous in global memory."""
        widest = CHUNK // self.itemsize
        self.width = min((run_width(access, self.along, widest) for access in loads), default=widest)
        packed = [each for each in loads if each.stride(summed) is None and each.stride(kept) == 1]
        self.packed = len(packed) == len(loads) > 1 and not any(each.op.using for each in loads)
        """Whether a word holds a run of the summed axis, all of which one thread decodes."""
        if self.packed:
            self.along, self.width = summed, widest
        plain = [access.op for access in loads] == [value.owner] and not loads[0].op.using
        self.turned = self.along == kept and (not transposes or self.width * self.itemsize < 4)
        """Whether threads gather the rows of the copy from the columns of the source."""
        self.asynchronous = plain and not self.turned and self.width * self.itemsize >= 4
        self.boxed = (
            self.asynchronous
            and self.width == widest
            and None not in (loads[0].op.offset.data.stride(axis) for axis in (kept, summed))
        )
        self.decoded = not plain and bool(loads) and all(each.stride(kept) == 1 for each in loads)
        """Whether it is computed from loads that all run along the kept axis."""

    @property
    def last(self) -> str:
        """The axis that is contiguous in shared memory."""
        return self.summed if self.turned else self.along

    def copy(self, sizes: dict[str, int], warp_count: int) -> dict[str, Layout]:
        """Layouts under which `warp_count` warps copy a whole block at once."""
        along, across = self.along, self.kept if self.along == self.summed else self.summed
        width = min(self.width, 4) if self.turned else self.width
        deep = math.gcd(CHUNK // self.itemsize, sizes[across]) if self.turned else 1
        columns, rows = sizes[along] // width, sizes[across] // deep
        column_lanes = math.gcd(
            WARP_LANES // math.gcd(WARP_LANES, rows) if self.packed else WARP_LANES, columns
        )
        row_lanes = math.gcd(WARP_LANES // column_lanes, rows)
        row_warps = math.gcd(warp_count, rows // row_lanes)
        column_warps = math.gcd(warp_count // row_warps, columns // column_lanes)
        return {
            along: layout(
                registers(columns // column_lanes // column_warps),
                warps(column_warps, row_warps),
                lanes(column_lanes),
                registers(width) if self.turned else vector(width),
            ),
            across: layout(
                registers(rows // row_lanes // row_warps),
                warps(row_warps),
                lanes(row_lanes, column_lanes),
                vector(deep),
            ),
        }
