"""What the CPU heuristics share: vector widths, the cost of an access, copies into scratch, and tails."""

from __future__ import annotations

import math
from collections.abc import Iterable

from xdsl.ir import SSAValue

from tolk_mlir.algebra.actions import Action
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, estimate
from tolk_mlir.algebra.layout import Layout
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import buffer_of, named_of
from tolk_mlir.passes.schedule.choose import SchedulePass
from tolk_mlir.passes.schedule.draft import Draft, digits, round_up
from tolk_mlir.passes.schedule.outline import Access, Outline
from tolk_mlir.targets.description import CACHE_LINE, Target

SHORT_STRIDE = 4
"""Up to here, the lowering reads a strided vector as dense ones and a shuffle."""
LONG_RUN = 16
"""Tiles that repay a loop of their own."""


class CpuDraft(Draft):
    def __init__(self, outline: Outline, target: Target, options: SchedulePass) -> None:
        super().__init__(outline)
        self.target, self.options = target, options
        self.vectors_in_line = max(CACHE_LINE // target.vector_bytes, 1)
        self.serial = {loop.axis.data for loop in outline.loops if isinstance(loop, kernel.SerialOp)}
        buffers = map(buffer_of, outline.function.block.args)
        traffic = sum((buffer.size * buffer.dtype.itemsize for buffer in buffers), ZERO)
        self._known_traffic = int(traffic) if traffic.is_constant else 0
        self.leaves_cache = not traffic.is_constant or 3 * int(traffic) >= 2 * target.last_cache_bytes
        """Whether the kernel's data may be too much to stay in the last cache from one launch to the next."""

    def size(self, axis: str) -> int:
        return max(self.outline.size([axis]), 1)

    def may_stage(self, value: SSAValue) -> bool:
        """Packing is always allowed. Staging a value that must be decoded is an option."""
        return self.options.stage or isinstance(value.owner, kernel.LoadOp)

    def lanes(self, dtype: DType) -> int:
        return self.target.vector_bytes // dtype.itemsize

    def vectors(self, axis: str, lanes: int, most: int) -> Layout:
        """Up to `most` vectors, and no more or wider ones than the axis can fill."""
        lanes = min(lanes, 1 << (self.size(axis) - 1).bit_length())
        return digits(min(most, -(-self.size(axis) // lanes)), lanes)

    def across(self, access: Access, axis: str) -> str | None:
        """If the access is strided along `axis`, an axis along which a register transpose would make it
        dense.
        """
        if access.stride(axis) in (0, 1, -1, None) or axis not in access.axes:
            return None
        dense = (
            other for other in self.outline.in_order(access.axes - self.serial) if access.stride(other) == 1
        )
        other, stride = max(dense, key=self.size, default=None), access.stride(axis) or 0
        # Windows that overlap are cheaper read as they are, with a short stride.
        return None if other and 0 < stride <= SHORT_STRIDE and self.size(other) > stride else other

    def access_cost(self, access: Access, axis: str, lanes: int) -> float:
        """Roughly, the instructions that one vector along `axis` takes."""
        stride = access.stride(axis)
        if stride in (0, 1, -1):
            return 1
        if other := self.across(access, axis):
            if stride == self.size(other) <= SHORT_STRIDE:
                return stride + 1
            return math.log2(lanes) + 2 + lanes / min(lanes, self.size(other)) / 2
        if isinstance(access.op, kernel.StoreOp):
            return 4 * lanes
        return 2 * stride if stride is not None and 0 < stride <= SHORT_STRIDE else 3 * lanes

    def transposes(self, accesses: Iterable[Access], axis: str, lanes: int) -> dict[str, Layout]:
        """The register tiles that turn the strided ones among `accesses` into dense ones."""
        accesses = [access for access in accesses if axis in access.axes]
        largest = max((self.outline.size(access.axes) for access in accesses), default=0)
        others = [
            self.across(access, axis) for access in accesses if self.outline.size(access.axes) == largest
        ]
        return {
            other: digits(min(lanes, self.size(other))) for other in [other for other in others if other][:1]
        }

    def stage_copy(self, value: SSAValue, along: str | None = None, whole_lines: bool = False) -> None:
        """Stage `value` by vectors along an axis: the one given, or the one that is cheapest to read."""
        dtype, axes = named_of(value)
        loads, lanes = self.outline.loads_under(value), self.lanes(dtype)
        tiles: dict[str, Layout] = dict.fromkeys(axes, ())

        def per_element(axis: str) -> float:
            return sum(self.access_cost(load, axis, lanes) for load in loads) / min(lanes, self.size(axis))

        along = along or min(self.outline.in_order(axes), key=per_element, default=None)
        if along is not None:
            across = self.transposes(loads, along, lanes)
            own = self.tiles.get(along, ())
            is_vector = bool(own) and own[-1:] == self.vectors(along, lanes, 1)
            count = self.vectors_in_line if whole_lines and not across else 1
            tiles |= {**across, along: own if is_vector and not across else self.vectors(along, lanes, count)}
        self.staged[value] = tiles

    def granule(self, axis: str) -> int:
        return math.lcm(*(size for tiled, size in self.tiled_anywhere() if tiled == axis))

    def even_block(self, axis: str, most: int) -> int:
        """A block of whole tiles, `most` or a little over at the largest, that cuts the axis evenly."""
        granule, size = self.granule(axis), self.size(axis)
        most = round_up(max(most, 1), granule)
        if not self.outline.extents[axis].is_constant:
            return most
        return round_up(-(-size // -(-size // most)), granule)

    def finish(self) -> None:
        for axis in (*self.blocks, *self.parallel):
            self.blocks[axis] = round_up(self.blocks.get(axis, 1), self.granule(axis))
        for axis, size in self.tiled_anywhere():
            extent = self.outline.extents[axis]
            if extent % size != 0 and not (extent.is_constant and int(extent) < size):
                self.peeled.add(axis)
            # A long reduction that was split has padding at its end.
            padded = any(
                part.stride(axis) == -1 for each in self.outline.accesses for part in each.op.condition.data
            )
            if padded and self.size(axis) >= LONG_RUN * size:
                self.peeled.add(axis)
        streamed = [access.op.buffer for access in self.outline.accesses if self._should_stream(access)]
        self.others += (Action.of("stream", self.outline.name(buffer)) for buffer in streamed)

    def _should_stream(self, access: Access) -> bool:
        """Going around the caches saves reading a large result before writing it, but only in whole lines."""
        buffer, width, cache = (
            buffer_of(access.op.buffer),
            access.dtype.itemsize,
            self.target.last_cache_bytes,
        )
        # A line that is written in pieces goes slowly enough that even partly cached data does better.
        least = 2 * cache / (3 if self.vectors_in_line == 1 else 1)
        large = self._known_traffic >= least and 8 * estimate(buffer.size) * width >= cache
        runs = (self.tile(axis) * width for axis in access.axes if access.stride(axis) == 1)
        return buffer.access == "out" and large and any(run % CACHE_LINE == 0 for run in runs)
