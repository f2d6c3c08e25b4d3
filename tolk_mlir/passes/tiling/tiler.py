"""Computes a kernel's values tile by tile, on demand.

A store opens loops over its axes and asks for its value's tile there. A value is computed once for each
combination of its own axes' tiles, in the innermost scope that binds one of them: a row's maximum, asked for
inside the loop along the row, lands before that loop. A reduction opens loops of its own and asks for its
operand in them. A staged value is computed for a whole block, as soon as the blocks of its axes are bound,
and from then on is loaded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from xdsl.ir import BlockArgument, Operation, SSAValue

from tolk_mlir.algebra.dtypes import Scalar
from tolk_mlir.algebra.index import Condition, Index
from tolk_mlir.algebra.layout import Level
from tolk_mlir.algebra.operators import identity
from tolk_mlir.dialects import kernel, tile
from tolk_mlir.dialects.attributes import Named
from tolk_mlir.dialects.named import NamedOp, axes_of, named_of
from tolk_mlir.passes.schedule.actions import refuse
from tolk_mlir.passes.schedule.outline import Axes, Outline, Reduction
from tolk_mlir.passes.schedule.record import Layouts, Schedule
from tolk_mlir.passes.tiling.loops import Frame, Loops, Place, Span, Tile, moved
from tolk_mlir.passes.tiling.overlap import line_to_fetch
from tolk_mlir.passes.tiling.scopes import Scope, State, Writer, innermost
from tolk_mlir.passes.tiling.scratch import Scratch, ScratchPool

Held = Scratch | tuple[SSAValue, list[Tile]]
"""Where a fold keeps a state: in memory, or in the registers of these tiles."""


def _is_float_sum(op: Reduction) -> bool:
    """Not so a contraction, whose bound allows any order, and whose totals may fill the registers."""
    return isinstance(op, kernel.ReduceOp) and op.kind.data == "add" and op.named.dtype.is_float


class Tiler:
    def __init__(self, outline: Outline, schedule: Schedule) -> None:
        self.outline, self.schedule = outline, schedule
        self.writer = Writer(outline)
        self.loops = Loops(self.writer, schedule)
        self._pool = ScratchPool(self.loops)
        self._buffers: dict[SSAValue, SSAValue] = dict(
            zip(outline.function.block.args, self.writer.root.block.args, strict=True)
        )
        self._tiles: dict[object, SSAValue] = {}
        self._filled: dict[object, Scratch] = {}
        self._folded: dict[object, list[Held]] = {}
        self._zero_outside: dict[SSAValue, Condition] = {}

    def function(self) -> tile.FuncOp:
        source, writer = self.outline.function, self.writer
        for old, new in self._buffers.items():
            new.name_hint = old.name_hint

        def task(place: Place, state: State) -> State:
            for op in self.outline.idle_positions():
                self._open(op.named.axes, place, partial(self.value, op.result))
            self._effects(list(self.outline.effects), place)
            return state

        self.loops.tasks(Place(writer.root, self.schedule.tiles), task)
        fields = {
            "grid": tuple(self.loops.grid),
            "dims": tuple(writer.dims.items()),
            "operations": self.outline.operations,
        }
        return tile.FuncOp.make(
            (), (), source.location, writer.root.block, sym_name=source.sym_name.data, **fields
        )

    # Effects.

    def _effects(self, effects: list[Operation], place: Place) -> None:
        axes = self.outline.effects
        self._stores([op for op in effects if axes[op] <= place.tiles.keys()], place)
        pending = [op for op in effects if not axes[op] <= place.tiles.keys()]
        while pending:
            # The axes that a reduction or another store keeps go outside the rest, so that it is done once.
            unbound = axes[pending[0]].difference(place.tiles)
            kept = [op.named.axes for op in self.outline.reductions if self._is_whole(op)]
            level = min(
                filter(None, (unbound & other for other in (*kept, *map(axes.get, pending)) if other)),
                key=len,
            )
            inside = [op for op in pending if level <= axes[op]]
            pending = [op for op in pending if op not in inside]
            self._open(level, place, partial(self._effects, inside))

    def _is_whole(self, op: Reduction) -> bool:
        return op.result not in self.schedule.staged and op.parent_op() is self.outline.function

    def _open(self, axes: Axes, place: Place, body: Callable[[Place], object], padded: bool = False) -> None:
        def in_tile(place: Place, state: State) -> State:
            body(place)
            return state

        def in_block(place: Place, state: State) -> State:
            return self.loops.tiles(axes, place, state, in_tile, padded=padded)

        self.loops.blocks(axes.difference(place.spans), place, (), in_block)

    def _stores(self, effects: Sequence[Operation], place: Place) -> None:
        stores = [op for op in effects if isinstance(op, kernel.StoreOp)]
        # Every load goes before every store, as a kernel that works in place needs.
        ready = [(op, self.value(op.value, place), self._address(op, place)) for op in stores]
        for op, value, (offset, condition, using) in ready:
            self.writer.location = op.location
            hint = "streaming" if op.buffer in self.schedule.streamed else None
            operands = [value, self._buffers[op.buffer], *using]
            self.writer.effect(
                place.scope, tile.StoreOp, operands, offset=offset, condition=condition, hint=hint
            )
        for loop in effects:
            if isinstance(loop, kernel.SerialOp):
                self._serial(loop, place)

    # Values.

    def _frame(self, value: SSAValue, place: Place) -> Frame | None:
        loop = value.block.parent_op() if isinstance(value, BlockArgument) else value.owner.parent_op()
        return place.frames.get(loop) if loop is not None else None

    def _key(self, value: SSAValue, place: Place) -> object:
        return value, self._frame(value, place), *(place.tiles[axis] for axis in sorted(named_of(value).axes))

    def _home(self, value: SSAValue, place: Place, bindings: Iterable[Span | Tile]) -> Place:
        frame = self._frame(value, place)
        floor = frame.scope if frame else self.writer.root
        return moved(place, innermost([floor, *(binding.scope for binding in bindings)]))

    def value(self, value: SSAValue, place: Place) -> SSAValue:
        """The tile of `value` at `place`."""
        # Operands first, by a stack of our own: a chain of elementwise ops may be longer than Python's.
        pending = [value]
        while pending:
            top = pending[-1]
            if self._key(top, place) in self._tiles:
                pending.pop()
                continue
            direct = isinstance(top.owner, kernel.ApplyOp) and top not in self.schedule.staged
            operands = top.owner.operands if direct and isinstance(top.owner, Operation) else ()
            missing = [operand for operand in operands if self._key(operand, place) not in self._tiles]
            if missing:
                pending += reversed(missing)
                continue
            home = self._home(top, place, (place.tiles[axis] for axis in named_of(top).axes))
            made = self._read_staged(top, home) if top in self.schedule.staged else self._compute(top, home)
            made.name_hint = made.name_hint or top.name_hint
            self._tiles[self._key(top, place)] = made
        return self._tiles[self._key(value, place)]

    def _translate(
        self, op: NamedOp, place: Place, values: Iterable[Index]
    ) -> tuple[list[Index], list[SSAValue]]:
        """`values` in the tile function's variables, and the positions that they use."""
        names = {axis: bound.start + bound.within for axis, bound in place.tiles.items()}
        using = []
        for position in op.positions():
            using.append(self.value(position.result, place))
            assert isinstance(using[-1].owner, tile.PositionOp)
            names[position.variable.data] = Index.var(using[-1].owner.variable.data)
        self.writer.location = op.location
        return [self.writer.ranges.simplify(value.substitute(names)) for value in values], using

    def _address(
        self, op: kernel.LoadOp | kernel.StoreOp | kernel.PositionOp, place: Place
    ) -> tuple[Index, Condition, list[SSAValue]]:
        (offset, *condition), using = self._translate(op, place, op.expressions())
        parts = self.writer.ranges.condition((*condition, *place.mask(self.outline.axes(op))))
        return offset, tuple(part for part in parts if part not in place.assumed()), using

    def _compute(self, value: SSAValue, place: Place) -> SSAValue:
        op, writer, scope = value.owner, self.writer, place.scope
        if isinstance(value, BlockArgument):
            frame = self._frame(value, place)
            assert frame is not None
            return self._read_state(value, frame.state[value], place)
        assert isinstance(op, NamedOp)
        if value in self.schedule.prefetched:
            self._prefetch(value, place)
        if isinstance(op, kernel.FoldOp):
            return self._read_state(value, self._fold(op, place)[op.results.index(value)], place)
        if isinstance(op, kernel.SerialOp):
            self._serial(op, place)
            return self._tiles[self._key(value, place)]
        if isinstance(op, Reduction):
            return self._reduce(op, place)
        if isinstance(op, kernel.LoadOp):
            offset, condition, using = self._address(op, place)
            hint = "streaming" if op.buffer in self.schedule.streamed else None
            loaded = writer.load(scope, self._buffers[op.buffer], offset, condition, using, hint)
            self._zero_outside[loaded] = condition
            return loaded
        if isinstance(op, kernel.TestOp):
            assumed = {part for axis in op.named.axes for part in place.spans[axis].assumed}
            parts, using = self._translate(
                op, place, (part for part in op.condition.data if part not in assumed)
            )
            return writer.test(scope, writer.ranges.condition(parts), using)
        if isinstance(op, kernel.IndexOp):
            (index,), using = self._translate(op, place, op.expressions())
            return writer.value(
                scope, tile.IndexOp, using, Named(op.named.dtype, writer.dims_in([index], using)), value=index
            )
        if isinstance(op, kernel.PositionOp):
            return self._position(op, place)
        operands = [self.value(operand, place) for operand in op.operands]
        writer.location = op.location
        if isinstance(op, kernel.ConstantOp):
            return writer.constant(op.scalar, op.named.dtype)
        if isinstance(op, kernel.BroadcastOp):
            return operands[0]
        assert isinstance(op, kernel.ApplyOp)
        if op.operator.data == "select" and isinstance(known := operands[0].owner, tile.ConstantOp):
            return operands[1 if known.scalar else 2]
        return writer.apply(scope, op.operator.data, operands, op.named.dtype)

    def _position(self, op: kernel.PositionOp, place: Place) -> SSAValue:
        index = self.value(op.input, place)
        extent, condition, using = self._address(op, place)
        result = Named(op.named.dtype, self.writer.dims_in(condition, [index, *using]))
        fields = {"variable": str(self.writer.variable(op.variable.data, extent + 1)), "extent": extent}
        return self.writer.value(
            place.scope, tile.PositionOp, [index, *using], result, condition=condition, **fields
        )

    def _prefetch(self, value: SSAValue, place: Place) -> None:
        axis, distance = self.schedule.prefetched[value]
        for access in self.outline.loads_under(value):
            if axis in access.axes and access.axes == named_of(value).axes and not access.op.using:
                ahead = access.op.offset.data.substitute({axis: Index.var(axis) + distance})
                (offset,), _ = self._translate(access.op, place, [ahead])
                self.writer.effect(
                    place.scope, tile.PrefetchOp, [self._buffers[access.op.buffer]], offset=offset
                )

    def _overlap(self, factor: SSAValue, op: Reduction, place: Place) -> None:
        along = self.schedule.overlapped[factor]
        for load in self.outline.loads_under(factor):
            if load.axes == named_of(factor).axes:
                offset = line_to_fetch(self.loops, place, load, along, self.outline.axes(op))
                if offset is not None:
                    self.writer.effect(
                        place.scope, tile.PrefetchOp, [self._buffers[load.op.buffer]], offset=offset
                    )

    def _masked(self, value: SSAValue, mask: Condition, fill: Scalar, scope: Scope) -> SSAValue:
        if not mask or (fill == 0 and set(mask) <= set(self._zero_outside.get(value, ()))):
            return value
        dtype, writer = named_of(value).dtype, self.writer
        return writer.apply(
            scope, "select", [writer.test(scope, mask), value, writer.constant(fill, dtype)], dtype
        )

    # Reductions.

    def _own_axes(self, op: Reduction) -> Axes:
        """The axes whose blocks `op` loops over. In a fold, it takes just the current block of the fold's
        axis.
        """
        loop = op.parent_op()
        return op.mentioned_axes() - (
            loop.mentioned_axes() if isinstance(loop, kernel.FoldOp) else frozenset()
        )

    def _core(self, op: Reduction) -> str | None:
        """Only the contractions with the narrowest factors get it. Others may weigh their results."""
        sizes: dict[Operation, int] = {
            each: named_of(each.left).dtype.itemsize
            for each in self.outline.reductions
            if isinstance(each, kernel.ContractOp)
        }
        return self.schedule.core if op in sizes and sizes[op] == min(sizes.values()) else None

    def _reduce(self, op: Reduction, place: Place, blocks: bool = True) -> SSAValue:
        """Without `blocks`, only the current ones are reduced, and an addend is left out."""
        writer, dtype = self.writer, op.named.dtype
        kind = op.kind.data if isinstance(op, kernel.ReduceOp) else "add"
        core = self._core(op)
        axes, own = op.mentioned_axes(), self._own_axes(op) if blocks else frozenset()
        # Partial results stay apart across vector elements and threads until the end; not so registers,
        # nor the lanes of a tensor core.
        layouts = {axis: place.layouts.get(axis, ()) for axis in axes}
        apart = frozenset(
            writer.dim(axis, layout)
            for axis, layout in sorted(layouts.items())
            if any(level is Level.WARP or not (core or level is Level.REGISTER) for level, _, _ in layout)
        )
        addend = (
            self.value(op.addend, place)
            if isinstance(op, kernel.ContractOp) and op.addend and blocks
            else None
        )
        writer.location = op.location
        # Adding to -0.0 is no instruction at all. The 0.0 that a sum starts from is then added once, last.
        if apart and addend is None and kind == "add" and dtype.is_float:
            addend = writer.constant(0.0, dtype)
        neutral = writer.constant(
            -0.0 if apart and kind == "add" and dtype.is_float else identity(kind, dtype), dtype
        )
        dims = place.dims(op.named.axes) | apart

        def combine(scope: Scope, total: SSAValue, part: SSAValue) -> SSAValue:
            writer.location = op.location
            return writer.apply(scope, kind, [total, part], dtype)

        def in_tile(place: Place, state: State) -> State:
            scope, mask = place.scope, place.mask(axes)
            factors = op.operands[: 2 if isinstance(op, kernel.ContractOp) else 1]
            self._fill([factor for factor in factors if factor in self.schedule.staged], place)
            inputs = [self.value(factor, place) for factor in factors]
            for factor in filter(self.schedule.overlapped.__contains__, factors):
                self._overlap(factor, op, place)
            writer.location = op.location
            inputs = [
                self._masked(each, mask, identity(kind, named_of(each).dtype), scope) for each in inputs
            ]
            folded = place.dims(axes) - apart
            if isinstance(op, kernel.ReduceOp):
                return [combine(scope, state[0], writer.reduce(scope, kind, inputs[0], folded))]
            inputs[0] = writer.broadcast(scope, inputs[0], folded - axes_of(inputs))
            return [writer.value(scope, tile.DotOp, [*inputs, state[0]], named_of(state[0]), core=core)]

        def subtotal(scope: Scope, state: State, add_to: Callable[[State], State]) -> State:
            (part,) = add_to([writer.broadcast(scope, neutral, dims)])
            return [combine(scope, state[0], part)]

        runs = subtotal if _is_float_sum(op) else None

        def in_block(place: Place, state: State) -> State:
            rounds = kind == "add" and dtype.is_float and not core
            add_to = partial(self.loops.tiles, axes, place, body=in_tile, subtotal=runs)
            blocked = any(place.spans[axis] is not self.loops.whole[axis] for axis in own)
            several = not all(self.loops.single(place.spans[axis], place.layouts) for axis in axes)
            return subtotal(place.scope, state, add_to) if rounds and blocked and several else add_to(state)

        start = writer.broadcast(place.scope, neutral if addend is None or apart else addend, dims)
        (total,) = self.loops.blocks(own, place, [start], in_block, runs)
        writer.location = op.location
        total = writer.reduce(place.scope, kind, total, apart)
        return combine(place.scope, total, addend) if addend is not None and apart else total

    # Staging.

    def _block_key(self, value: SSAValue, place: Place) -> object:
        return value, self._frame(value, place), *(place.spans[axis] for axis in sorted(named_of(value).axes))

    def _read_staged(self, value: SSAValue, place: Place) -> SSAValue:
        self._fill([value], place)
        self.writer.location = (
            value.owner.location if isinstance(value.owner, Operation) else self.writer.location
        )
        loaded = self._filled[self._block_key(value, place)].read(place)
        if self._is_padded(value):
            padded = [axis for axis in named_of(value).axes if not self.loops.peels_tiles(axis)]
            self._zero_outside[loaded] = place.mask(padded)
        return loaded

    def _is_padded(self, value: SSAValue) -> bool:
        """Whether a ragged block is filled out with zeros, as a tensor core that reads it whole needs."""
        return self.schedule.threads > 1 and not isinstance(value.owner, Reduction)

    def _barrier(self, scope: Scope) -> None:
        if self.schedule.threads > 1 and not isinstance(scope.block.last_op, tile.BarrierOp):
            self.writer.effect(scope, tile.BarrierOp)

    def _fill(self, values: Sequence[SSAValue], place: Place) -> None:
        """Stage the current blocks of `values`. Those that are filled in one scope share their barriers."""
        homes = {
            value: self._home(value, place, (place.spans[axis] for axis in named_of(value).axes))
            for value in values
            if self._block_key(value, place) not in self._filled
        }
        for scope in dict.fromkeys(home.scope for home in homes.values()):
            self._barrier(scope)
            filled = {
                self._block_key(value, place): self._fill_one(value, home)
                for value, home in homes.items()
                if home.scope is scope
            }
            self._barrier(scope)
            self._filled.update(filled)

    def _fill_one(self, value: SSAValue, place: Place) -> Scratch:
        op, axes = value.owner, named_of(value).axes
        layouts: Layouts = {**self.schedule.tiles, **self.schedule.staged[value]}
        take = partial(self._pool.take, value, writing=layouts, reading=place.layouts)
        place = replace(place, layouts=layouts)
        if isinstance(op, Reduction) and any(map(self.schedule.block, self._own_axes(op))):
            return self._fill_totals(op, place, take)

        def computed(inner: Place) -> SSAValue:
            made = self._compute(value, inner)
            return self._masked(made, inner.mask(axes), 0, inner.scope) if self._is_padded(value) else made

        scratch = take(place.scope)
        self._write(scratch, place, computed, self._is_padded(value))
        return scratch

    def _fill_totals(self, op: Reduction, place: Place, take: Callable[[Scope], Scratch]) -> Scratch:
        """The loop over the reduced blocks goes outside the tiles, and a buffer carries the totals."""
        kind, dtype = op.kind.data if isinstance(op, kernel.ReduceOp) else "add", op.named.dtype
        totals = [take(place.scope)]  # And then those of the runs that are under way.

        def first(inner: Place) -> SSAValue:
            addend = op.addend if isinstance(op, kernel.ContractOp) else None
            return self.value(addend, inner) if addend else self.writer.constant(identity(kind, dtype), dtype)

        def add(part: Callable[[Place], SSAValue], place: Place) -> None:
            def following(inner: Place) -> SSAValue:
                made = part(inner)
                return self.writer.apply(
                    inner.scope, kind, [totals[-1].read(inner, inner.scope), made], dtype
                )

            self._barrier(place.scope)
            self._write(totals[-1], place, following)

        def in_block(inner: Place, state: State) -> State:
            add(partial(self._reduce, op, blocks=False), inner)
            return state

        def subtotal(scope: Scope, state: State, add_to: Callable[[State], State]) -> State:
            inside = replace(place, scope=scope)
            totals.append(take(scope))
            self._barrier(scope)
            self._write(totals[-1], inside, first)
            add_to(state)
            add(totals.pop().read, inside)
            return state

        self._write(totals[0], place, first)
        self.loops.blocks(self._own_axes(op), place, (), in_block, subtotal if _is_float_sum(op) else None)
        return totals[0]

    def _write(
        self, scratch: Scratch, place: Place, compute: Callable[[Place], SSAValue], padded: bool = False
    ) -> None:
        scratch.padded = padded
        self._open(frozenset(scratch.axes), place, lambda inner: scratch.write(inner, compute(inner)), padded)

    # Loops with state.

    def _read_state(self, value: SSAValue, held: object, place: Place) -> SSAValue:
        if isinstance(held, Scratch):
            return held.read(place, place.scope)
        assert isinstance(held, tuple)
        if held[1] != [place.tiles[axis] for axis in sorted(named_of(value).axes)]:
            refuse(
                self.outline,
                "stage",
                f"the state %{value.name_hint} is in registers, and is read by other tiles",
            )
        made: SSAValue = held[0]
        return made

    def _hold(self, state: SSAValue, value: SSAValue, place: Place) -> tuple[SSAValue, list[Tile]]:
        """The tile of `value`, with all the dimensions of `state`."""
        axes = sorted(named_of(state).axes)
        made = self.writer.broadcast(place.scope, self.value(value, place), place.dims(axes))
        return made, [place.tiles[axis] for axis in axes]

    def _serial(self, op: kernel.SerialOp, place: Place) -> None:
        if op.results and self._key(op.results[0], place) in self._tiles:
            return
        first = [self._hold(value, value, place) for value in op.initial]

        def in_tile(inner: Place, state: State) -> State:
            held: dict[SSAValue, Held] = {
                argument: (new, old[1])
                for argument, new, old in zip(op.block.args, state, first, strict=True)
            }
            inner = replace(inner, frames={**inner.frames, op: Frame(inner.scope, held)})
            if (step := self.outline.scan_step(op)) and inner.dims(op.mentioned_axes()):
                following = [self._scan(op, step, state[0], inner)]
            else:
                following = [self._hold(value, value, inner)[0] for value in op.yielded]
            self._stores(list(op.block.ops), inner)
            return following

        def in_block(inner: Place, state: State) -> State:
            return self.loops.tiles(op.mentioned_axes(), inner, state, in_tile)

        last = self.loops.blocks(op.mentioned_axes(), place, [value for value, _ in first], in_block)
        self._tiles.update(
            (self._key(result, place), value) for result, value in zip(op.results, last, strict=True)
        )

    def _scan(self, op: kernel.SerialOp, step: kernel.ApplyOp, carried: SSAValue, place: Place) -> SSAValue:
        """Take a whole tile of steps at once. Returns the state after them."""
        writer, scope, kind, (dtype, axes) = self.writer, place.scope, step.operator.data, step.named
        (dim,), dims = place.dims(op.mentioned_axes()), place.dims(axes | op.mentioned_axes())
        taken = self.value(step.operands[1], place)
        taken = self._masked(taken, place.mask(op.mentioned_axes()), identity(kind, dtype), scope)
        writer.location, types = step.location, [Named(dtype, dims), Named(dtype, dims - {dim})]
        scan = tile.ScanOp.make(
            [writer.broadcast(scope, taken, dims)], types, step.location, kind=kind, dim=dim
        )
        scope.block.add_op(scan)
        running, total = (writer.apply(scope, kind, [carried, part], dtype) for part in scan.results)
        self._tiles[self._key(step.result, place)] = running
        return total

    def _fold(self, op: kernel.FoldOp, place: Place) -> list[Held]:
        axes = sorted(axes_of(op.results))
        spans = {
            axis: self.loops.whole[axis] if self.schedule.block(axis) is None else place.spans[axis]
            for axis in axes
        }
        key = (op, *spans.values())
        if key in self._folded:
            return self._folded[key]
        layouts = self.schedule.tiles
        single = {axis: only for axis, span in spans.items() if (only := self.loops.single(span, layouts))}
        place = Place(
            self._home(op.results[0], place, spans.values()).scope, layouts, spans, single, place.frames
        )
        states: list[SSAValue] = list(op.block.args)
        in_registers = [state for state in states if named_of(state).axes <= single.keys()]
        memory: dict[SSAValue, Scratch] = {
            state: self._pool.take(state, place.scope, layouts, layouts)
            for state in states
            if state not in in_registers
        }

        def advance(place: Place, values: Sequence[SSAValue]) -> list[tuple[SSAValue, list[Tile]]]:
            carried = [self._hold(state, values[states.index(state)], place) for state in in_registers]
            # A state reads only itself and earlier ones, so going backwards overwrites nothing too soon.
            for state, scratch in reversed(memory.items()):
                self._barrier(place.scope)
                self._write(scratch, place, partial(self.value, values[states.index(state)]))
                self._barrier(place.scope)
            return carried

        def holding(carried: State) -> dict[SSAValue, Held]:
            pairs = zip(in_registers, carried, first, strict=True)
            return {**memory, **{state: (value, tiles) for state, value, (_, tiles) in pairs}}

        def in_block(inner: Place, carried: State) -> State:
            inner = replace(inner, frames={**inner.frames, op: Frame(inner.scope, holding(carried))})
            return [value for value, _ in advance(inner, op.yielded)]

        first = advance(place, op.initial)
        self.writer.location = op.location
        last = self.loops.guarded_blocks(
            op.axis.data, op.condition.data, place, [value for value, _ in first], in_block
        )
        final = holding(last)
        self._folded[key] = [final[state] for state in states]
        return self._folded[key]
