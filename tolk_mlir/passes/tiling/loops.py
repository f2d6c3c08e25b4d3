"""The loops over an axis's blocks and tiles, and what they bind the axis to.

There is one rule for tails. A tile that may run past the end of its axis has a mask. If the axis is peeled,
the tiles that cannot are in a loop of their own, and the remainder follows in one that runs at most once.
Where padding makes the loads end before the axis does, the first loop stops there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from xdsl.ir import Operation, SSAValue

from tolk_mlir.algebra.index import ZERO, Condition, Index, ceil_div, maximum, minimum
from tolk_mlir.algebra.layout import Layout, layout_size
from tolk_mlir.dialects import kernel
from tolk_mlir.passes.schedule.record import Layouts, Schedule
from tolk_mlir.passes.tiling.runs import Runs, Subtotal, Trip, plan_runs
from tolk_mlir.passes.tiling.scopes import Scope, State, Writer, innermost


@dataclass(eq=False)
class Span:
    """An axis's current block."""

    axis: str
    start: Index
    length: Index
    scope: Scope
    assumed: Condition = ()
    """What holds throughout it, in the kernel's terms."""
    single: dict[Layout, Tile] = field(default_factory=dict)


@dataclass(eq=False)
class Tile:
    """An axis's current tile."""

    start: Index
    local: Index
    """Where it starts within its block."""
    dim: str | None
    mask: Condition
    scope: Scope
    assumed: Condition = ()
    """What holds throughout it, in the tile function's terms."""
    spare: bool = False
    """Whether it may lie wholly past the end of its block, as the padding of a buffer does."""

    @property
    def within(self) -> Index:
        return ZERO if self.dim is None else Index.var(self.dim)


@dataclass(eq=False)
class Frame:
    """One emission of the body of a fold or a serial loop."""

    scope: Scope
    state: Mapping[SSAValue, object]


@dataclass(frozen=True)
class Place:
    """A point in the loop nest."""

    scope: Scope
    layouts: Layouts
    spans: Mapping[str, Span] = field(default_factory=dict)
    tiles: Mapping[str, Tile] = field(default_factory=dict)
    frames: Mapping[Operation, Frame] = field(default_factory=dict)

    def with_span(self, span: Span, scope: Scope) -> Place:
        tiles = {axis: tile for axis, tile in self.tiles.items() if axis != span.axis}
        return Place(scope, self.layouts, {**self.spans, span.axis: span}, tiles, self.frames)

    def with_tile(self, axis: str, tile: Tile, scope: Scope) -> Place:
        return Place(scope, self.layouts, self.spans, {**self.tiles, axis: tile}, self.frames)

    def mask(self, axes: Iterable[str]) -> Condition:
        return tuple(part for axis in sorted(axes) for part in self.tiles[axis].mask)

    def assumed(self) -> Condition:
        return tuple(part for tile in self.tiles.values() for part in tile.assumed)

    def dims(self, axes: Iterable[str]) -> frozenset[str]:
        return frozenset(dim for axis in axes if (dim := self.tiles[axis].dim))


Body = Callable[[Place, State], State]


class Loops:
    def __init__(self, writer: Writer, schedule: Schedule) -> None:
        self.writer, self.schedule = writer, schedule
        self.extents = writer.outline.extents
        self.grid: list[tuple[str, Index]] = []
        self.whole = {axis: Span(axis, ZERO, extent, writer.root) for axis, extent in self.extents.items()}
        self._rank = [*(axis for axis in self.extents if axis not in schedule.order), *schedule.order]

    def ordered(self, axes: Iterable[str]) -> list[str]:
        return sorted(axes, key=self._rank.index)

    def capacity(self, axis: str) -> Index:
        """The points that a buffer must have room for, to hold a block in whole tiles."""
        granule = self.schedule.granule(axis)
        whole, size = ceil_div(self.extents[axis], granule) * granule, self.schedule.block(axis)
        return whole if size is None or (whole.is_constant and int(whole) < size) else Index.of(size)

    def peels_tiles(self, axis: str) -> bool:
        """Where a block is one tile, if only while a value is staged, it is the blocks that are peeled."""
        schedule = self.schedule
        tile = schedule.tile(axis) if schedule.tiles.get(axis) else schedule.granule(axis)
        return axis in schedule.peeled and schedule.block(axis) != tile

    def tasks(self, place: Place, body: Body) -> None:
        numbers = {}
        for axis in self.schedule.parallel:
            count = ceil_div(self.extents[axis], self.schedule.block(axis) or 1)
            numbers[axis] = ZERO if count == 1 else self.writer.variable(f"{axis}_task", count)
            self.grid += [(str(numbers[axis]), count)] if count != 1 else []

        def enter(axis: str, place: Place, state: State, inner: Body) -> State:
            return self._blocks(axis, place, state, inner, bounds=(numbers[axis], numbers[axis] + 1))

        _nest(enter, self.schedule.parallel, place, (), body)

    def blocks(
        self, axes: Iterable[str], place: Place, state: State, body: Body, subtotal: Subtotal | None = None
    ) -> State:
        """With `subtotal`, the loops add up a sum, and take it in runs if it is long."""
        axes = self.ordered(axes)
        steps = {axis: size for axis in axes if (size := self.schedule.block(axis))}
        runs = plan_runs(subtotal, steps, self.extents, self.extents.__getitem__) if subtotal else {}
        return _nest_in_runs(self._blocks, axes, runs, place, state, body)

    def tiles(
        self,
        axes: Iterable[str],
        place: Place,
        state: State,
        body: Body,
        subtotal: Subtotal | None = None,
        padded: bool = False,
    ) -> State:
        """As `blocks`. With `padded`, an axis that is not peeled runs to the end of its capacity."""
        steps = {axis: layout_size(place.layouts.get(axis, ())) for axis in self.ordered(axes)}
        runs = plan_runs(subtotal, steps, self.extents, self.capacity) if subtotal else {}
        return _nest_in_runs(partial(self._tiles, padded=padded), list(steps), runs, place, state, body)

    def _loop(
        self,
        runs: Runs | None,
        scope: Scope,
        name: str,
        bounds: tuple[Index, Index],
        state: State,
        trip: Trip,
    ) -> State:
        loop = partial(runs.loop, self.writer) if runs else self.writer.loop
        return loop(scope, name, bounds, state, trip)

    def guarded_blocks(self, axis: str, guard: Condition, place: Place, state: State, body: Body) -> State:
        """The blocks of `axis` in which `guard` may hold, given the current blocks of the other axes."""
        size, extent = self.schedule.block(axis), self.extents[axis]
        if size is None:
            return self._blocks(axis, place, state, body)
        first, stop, sure = ZERO, ceil_div(extent, size), extent // size
        assumed: Condition = ()
        for part in guard:
            stride = part.stride(axis)
            best, worst = (self._extreme(part.substitute({axis: 0}), place, high) for high in (True, False))
            if stride is None or not stride.is_constant or stride == 0 or best is None or worst is None:
                continue
            if int(stride) > 0:
                first = maximum(first, ceil_div(-best, stride) // size)
            else:
                stop = minimum(stop, best // -stride // size + 1)
                sure = minimum(sure, (worst // -stride + 1) // size)
                assumed += (part,)
        return self._blocks(
            axis, place, state, body, bounds=(first, stop), sure=(sure, assumed) if assumed else None
        )

    def _extreme(self, value: Index, place: Place, high: bool) -> Index | None:
        corner: dict[str, Index] = {}
        for axis in value.variables.intersection(self.extents):
            stride, span = value.stride(axis), place.spans.get(axis, self.whole[axis])
            if stride is None or not stride.is_constant:
                return None
            corner[axis] = span.start + (span.length - 1) * ((int(stride) > 0) == high)
        return value.substitute(corner)

    def _blocks(
        self,
        axis: str,
        place: Place,
        state: State,
        body: Body,
        runs: Runs | None = None,
        bounds: tuple[Index, Index] | None = None,
        sure: tuple[Index, Condition] | None = None,
    ) -> State:
        """`sure` is a block number, and a condition that holds in all the blocks before it."""
        writer, extent, size = self.writer, self.extents[axis], self.schedule.block(axis)
        if size is None or (bounds is None and extent.is_constant and 0 < int(extent) <= size):
            return body(place.with_span(self.whole[axis], place.scope), state)
        first, stop = bounds or (ZERO, ceil_div(extent, size))

        def run(bounds: tuple[Index, Index], state: State, span: Callable[[Index, Scope], Span]) -> State:
            def trip(number: Index, scope: Scope, state: State) -> State:
                return body(place.with_span(span(number * size, scope), scope), state)

            return self._loop(runs, place.scope, f"{axis}_block", bounds, state, trip)

        def any_block(start: Index, scope: Scope) -> Span:
            divides = extent % size == 0
            return Span(
                axis,
                start,
                writer.ranges.simplify(Index.of(size) if divides else minimum(size, extent - start)),
                scope,
            )

        if axis not in self.schedule.peeled or self.peels_tiles(axis) or (extent % size == 0 and not sure):
            return run((first, stop), state, any_block)
        cut, assumed = sure or (extent // size, ())
        state = run(
            (first, minimum(cut, stop)),
            state,
            lambda start, scope: Span(axis, start, Index.of(size), scope, assumed),
        )
        if sure:
            return run((maximum(cut, first), stop), state, any_block)
        return run(
            (maximum(cut, first), stop), state, lambda _, scope: Span(axis, cut * size, extent % size, scope)
        )

    def single(self, span: Span, layouts: Layouts) -> Tile | None:
        """The block's only tile, if it has just one. All loops share it, and so the values computed on it."""
        layout = layouts.get(span.axis, ())
        capacity = self.capacity(span.axis)
        if not capacity.is_constant or int(capacity) > layout_size(layout) or capacity == 0:
            return None
        if layout not in span.single:
            tile = span.single[layout] = self._tile(span.axis, layout, span.start, ZERO, span.scope)
            if span.length != layout_size(layout):
                tile.mask = self._inside(span.axis, tile)
        return span.single[layout]

    def _tile(self, axis: str, layout: Layout, start: Index, local: Index, scope: Scope) -> Tile:
        return Tile(start, local, self.writer.dim(axis, layout) if layout else None, (), scope)

    def _inside(self, axis: str, tile: Tile) -> Condition:
        return self.writer.ranges.condition([self.extents[axis] - 1 - tile.start - tile.within])

    def _limit(self, axis: str, place: Place) -> Index | None:
        """Where the loads along a peeled axis end, if they all end at one place that is known here."""
        loads = [each.op for each in self.writer.outline.accesses if isinstance(each.op, kernel.LoadOp)]
        parts = {part for op in loads for part in op.condition.data if axis in part.variables}
        if len(parts) != 1 or any(op.using for op in loads):
            return None
        (part,) = parts
        others = part.variables.intersection(self.extents) - {axis}
        if part.stride(axis) != -1 or not all(
            each in place.tiles and not place.tiles[each].dim for each in others
        ):
            return None
        return part.substitute({axis: 0, **{each: place.tiles[each].start for each in others}}) + 1

    def _tiles(
        self, axis: str, place: Place, state: State, body: Body, runs: Runs | None, padded: bool
    ) -> State:
        span, layout = place.spans[axis], place.layouts.get(axis, ())
        if only := self.single(span, place.layouts):
            return body(place.with_tile(axis, only, place.scope), state)
        size, extent = layout_size(layout), self.extents[axis]
        pads = padded and not self.peels_tiles(axis) and span.length != self.capacity(axis)

        def run(first: Index, stop: Index, state: State, make: Callable[[Index, Scope], Tile]) -> State:
            def trip(number: Index, scope: Scope, state: State) -> State:
                tile = make(number * size, innermost([scope, span.scope]))
                return body(place.with_tile(axis, tile, scope), state)

            return self._loop(runs, place.scope, f"{axis}_tile", (first, stop), state, trip)

        def whole(local: Index, scope: Scope) -> Tile:
            return self._tile(axis, layout, span.start + local, local, scope)

        def masked(local: Index, scope: Scope, start: Index | None = None) -> Tile:
            tile = self._tile(axis, layout, span.start + local if start is None else start, local, scope)
            tile.mask, tile.spare = self._inside(axis, tile), pads
            return tile

        def below(limit: Index, local: Index, scope: Scope) -> Tile:
            tile = whole(local, scope)
            tile.assumed = self.writer.ranges.condition([limit - 1 - tile.start - tile.within])
            return tile

        if pads:
            return run(ZERO, self.capacity(axis) // size, state, masked)
        peels = size > 1 and self.schedule.threads == 1 and self.peels_tiles(axis)
        if peels and (limit := self._limit(axis, place)) is not None:
            sure = maximum(minimum(span.length, limit - span.start), 0) // size
            state = run(ZERO, sure, state, partial(below, limit))
            return run(sure, ceil_div(span.length, size), state, whole if extent % size == 0 else masked)
        if extent % size == 0 or span.length % size == 0:
            return run(ZERO, span.length // size, state, whole)
        if not self.peels_tiles(axis):
            return run(ZERO, ceil_div(span.length, size), state, masked)
        state = run(ZERO, span.length // size, state, whole)
        # Only the last block has a remainder, so where that starts is known.
        block = self.schedule.block(axis)
        local = (extent if block is None or span is self.whole[axis] else extent % block) // size * size
        rest = ceil_div(span.length % size, size)
        return run(ZERO, rest, state, lambda _, scope: masked(local, scope, extent // size * size))


def _nest(
    enter: Callable[[str, Place, State, Body], State],
    axes: Sequence[str],
    place: Place,
    state: State,
    body: Body,
) -> State:
    if not axes:
        return body(place, state)
    return enter(axes[0], place, state, lambda inner, state: _nest(enter, axes[1:], inner, state, body))


def _nest_in_runs(
    loop: Callable[[str, Place, State, Body, Runs | None], State],
    axes: Sequence[str],
    runs: Mapping[str, Runs],
    place: Place,
    state: State,
    body: Body,
) -> State:
    """Each loop of a long sum that lies inside another starts at zero too."""

    def enter(axis: str, place: Place, state: State, inner: Body) -> State:
        def add_to(state: State) -> State:
            return loop(axis, place, state, inner, runs.get(axis))

        return runs[axis].subtotal(place.scope, state, add_to) if axis in list(runs)[1:] else add_to(state)

    return _nest(enter, axes, place, state, body)


def moved(place: Place, scope: Scope) -> Place:
    """`place`, back in an enclosing scope, without the tiles of the loops that it leaves."""
    tiles = {axis: tile for axis, tile in place.tiles.items() if tile.scope.depth <= scope.depth}
    return replace(place, scope=scope, tiles=tiles)
