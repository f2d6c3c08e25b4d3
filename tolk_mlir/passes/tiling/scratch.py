"""Scratch buffers, each holding the current block of a value, laid out for the tiles that will read it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from xdsl.ir import SSAValue

from tolk_mlir.algebra.index import ZERO, Index, ceil_div, product, row_major
from tolk_mlir.algebra.layout import Level, layout_size
from tolk_mlir.dialects import tile
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.schedule.record import Layouts
from tolk_mlir.passes.tiling.loops import Loops, Place
from tolk_mlir.passes.tiling.scopes import Scope, innermost


@dataclass(eq=False)
class Scratch:
    """A dense array over `axes`. With a `panel`, the last axis is cut into strips that wide, stored one by
    one.
    """

    buffer: SSAValue
    axes: list[str]
    shape: list[Index]
    panel: int | None
    scope: Scope
    """Where it is filled."""
    loops: Loops
    padded: bool = False
    """Whether its spare tiles are written too."""

    def offset(self, place: Place) -> Index:
        position = [place.tiles[axis].local + place.tiles[axis].within for axis in self.axes]
        if self.panel is not None:
            strip, position[-1] = self.loops.writer.ranges.divmod(position[-1], self.panel)
            position.insert(0, strip)
        return row_major(self.shape, position) if position else ZERO

    def read(self, place: Place, floor: Scope | None = None) -> SSAValue:
        scope = innermost([floor or self.scope, self.scope, *(place.tiles[axis].scope for axis in self.axes)])
        unwritten = [axis for axis in self.axes if place.tiles[axis].spare and not self.padded]
        return self.loops.writer.load(scope, self.buffer, self.offset(place), place.mask(unwritten))

    def write(self, place: Place, value: SSAValue) -> None:
        self.loops.writer.effect(place.scope, tile.StoreOp, [value, self.buffer], offset=self.offset(place))


class ScratchPool:
    def __init__(self, loops: Loops) -> None:
        self.loops = loops
        self._last: dict[SSAValue, Scratch] = {}

    def take(self, value: SSAValue, scope: Scope, writing: Layouts, reading: Layouts) -> Scratch:
        loops = self.loops
        axes = loops.ordered(named_of(value).axes)
        read_along, written_along = (_vector_axis(axes, layouts) for layouts in (reading, writing))
        # One thread reads a strip from top to bottom. Many read side by side, and the copy must be dense.
        alone = loops.schedule.threads == 1
        last = read_along if alone and read_along else written_along or _lane_axis(axes, writing)
        axes.sort(key=lambda axis: axis == last)
        shape, panel = [loops.capacity(axis) for axis in axes], None
        if alone and read_along and len(axes) > 1:
            sizes = (
                layout_size(layouts[read_along])
                for layouts in (reading, writing)
                if _vector_axis([read_along], layouts)
            )
            panel = math.lcm(*sizes)
            shape = [ceil_div(shape[-1], panel), *shape[:-1], Index.of(panel)]

        # The copies of a body that peeling makes never run at once, and can share a buffer.
        old = self._last.get(value)
        ended = old.scope.closed if old and old.shape == shape else None
        if (
            old
            and ended is not None
            and (ended < scope.opened or old.scope.block.parent_block() is scope.block)
        ):
            buffer = old.buffer
        else:
            buffer = loops.writer.allocate(
                named_of(value).dtype, product(shape), f"{value.name_hint or 'value'}_scratch"
            )
        self._last[value] = Scratch(buffer, axes, shape, panel, scope, loops)
        return self._last[value]


def _lane_axis(axes: list[str], layouts: Layouts) -> str | None:
    """The axis along which neighbouring lanes lie."""
    neighbours = (
        axis for axis in axes for d in layouts.get(axis, ()) if d.level is Level.LANE and d.stride == 1
    )
    return next(neighbours, None)


def _vector_axis(axes: list[str], layouts: Layouts) -> str | None:
    return next((axis for axis in axes if layout_size(layouts.get(axis, ()), Level.VECTOR) > 1), None)
