"""Expands one tile function into an `llvm.func`: each op becomes a Python loop over its tile's registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, Index, ceil_div
from tolk_mlir.artifact.program import INDEX_ERROR
from tolk_mlir.dialects import tile
from tolk_mlir.dialects.named import NamedOp, axes_of, buffer_of, named_of
from tolk_mlir.lowering import arithmetic, shuffles
from tolk_mlir.lowering.backend import Backend, unsupported
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.conversions import cast
from tolk_mlir.lowering.math import interleaved, lower_math
from tolk_mlir.lowering.memory import Access, Pointer
from tolk_mlir.lowering.placement import Placement
from tolk_mlir.lowering.scans import expand_scan
from tolk_mlir.lowering.tiles import Dimensions, OnDemand, Register, Tile
from tolk_mlir.lowering.types import I8, I32, I64, memory_type, register_type

_CACHE_LINE = 64


class Expansion:
    def __init__(
        self, function: tile.FuncOp, backend: Backend, *, merge_accesses: bool, hardware_math: bool
    ) -> None:
        self.function, self.backend = function, backend
        self.merge_accesses, self.hardware_math = merge_accesses, hardware_math
        backend.keeps_accesses_apart = not merge_accesses
        self.b, self.indices = backend.b, backend.indices
        self.dimensions = Dimensions(function.layouts, backend.lane, backend.warp)
        self.tiles: dict[SSAValue, Tile] = {}
        self.pointers: dict[SSAValue, Pointer] = {}
        self.variables: dict[str, Index] = {}
        self.scratch = ZERO
        """The bytes allocated so far."""
        self._limits: dict[Operation, Index] = {}
        self._expanders: dict[type, Callable[[Any], Tile | None]] = {
            tile.AllocOp: self._alloc,
            tile.ApplyOp: self._apply,
            tile.BroadcastOp: lambda op: self.dimensions.tile(
                op.named.axes, self.tiles[op.input].__getitem__
            ),
            tile.ConstantOp: self._constant,
            tile.DotOp: self._dot,
            tile.ForOp: self._for,
            tile.IndexOp: self._index,
            tile.LoadOp: self._load,
            tile.PositionOp: self._position,
            tile.PrefetchOp: self._prefetch,
            tile.ReduceOp: self._reduce,
            tile.ScanOp: partial(expand_scan, self),
            tile.StoreOp: self._store,
            tile.TestOp: self._test,
            tile.YieldOp: lambda op: None,
        }

    def run(self, aligned: Sequence[bool]) -> None:
        """Emit the body. `aligned` says which buffers have the alignment of outputs."""
        backend, grid = self.backend, dict(self.function.grid.data)
        for argument, base, is_aligned in zip(
            self.function.block.args, backend.buffers, aligned, strict=True
        ):
            dtype = buffer_of(argument).dtype
            alignment = backend.OUTPUT_ALIGNMENT if is_aligned else backend.INPUT_ALIGNMENT
            self.pointers[argument] = Pointer(base, memory_type(dtype), alignment)
        self.variables = {name: ZERO for name, extent in grid.items() if extent == 1}
        names = [name for name in grid if name not in self.variables]

        def body(position: Sequence[Index]) -> None:
            self.variables.update(zip(names, position, strict=True))
            self.block(self.function.block)

        backend.for_each_task([grid[name] for name in names], body)

    def block(self, block: Block) -> None:
        for op in block.ops:
            expander = self._expanders.get(type(op))
            if expander is None or self.backend.takes(self, op):
                self.backend.expand(self, op)
            elif (result := expander(op)) is not None:
                self.tiles[op.results[0]] = result

    def allocate(self, dtype: DType, size: Index) -> Pointer:
        """Scratch for `size` elements."""
        alignment = self.backend.SCRATCH_ALIGNMENT
        base = self.indices.address(self.backend.scratch, self.scratch, I8)
        self.scratch += ceil_div(size * dtype.itemsize, alignment) * alignment
        return Pointer(base, memory_type(dtype), alignment)

    def placement(self, op: NamedOp) -> Placement:
        positions = {p.variable.data: (self.tiles[p.result], self._limits[p]) for p in op.positions()}
        dims = op.named.axes if op.results else op.varies_along()
        return Placement(self.indices, self.dimensions, dims, self.variables, positions)

    def apply(self, name: str, dtype: DType, result: DType, *operands: Value) -> Value:
        """Any operator. `dtype` is that of its last operand."""
        b = self.b
        if name == "cast":
            return cast(b, operands[0], dtype, result)
        if name == "bitcast":
            return b.convert("bitcast", operands[0], register_type(result))
        if arithmetic.is_plain(name, dtype):
            return arithmetic.apply(b, name, dtype, operands)
        lanes = max(operand.type.lanes for operand in operands)
        return lower_math(
            b, name, dtype, [b.splat(operand, lanes) for operand in operands], hardware=self.hardware_math
        )

    def registers_of(self, value: SSAValue) -> list[Value]:
        """The registers of a tile, each with all the lanes that its layout has."""
        lanes = self.dimensions.lanes(named_of(value).axes)
        return [self.b.splat(register, lanes) for register in self.tiles[value].registers.values()]

    def _alloc(self, op: tile.AllocOp) -> None:
        self.pointers[op.result] = self.allocate(buffer_of(op.result).dtype, buffer_of(op.result).size)

    def _constant(self, op: tile.ConstantOp) -> Tile:
        dtype, scalar = op.named.dtype, op.scalar
        if dtype.is_narrow_float:
            scalar = int(np.array(scalar, dtype.numpy).view(f"i{dtype.itemsize}"))
        return Tile((), {(): self.b.const(register_type(dtype), scalar)})

    def _index(self, op: tile.IndexOp) -> Tile:
        placement = self.placement(op)

        def value_at(register: Register) -> Value:
            index = placement.index(op.value.data, placement.point(register))
            return self.b.convert("sext", self.indices.value(index, self.indices.width(index)), I64)

        return self.dimensions.tile(op.named.axes, value_at)

    def _test(self, op: tile.TestOp) -> Tile:
        placement = self.placement(op)
        return self.dimensions.tile(
            op.named.axes, lambda at: placement.holds(op.condition.data, placement.point(at))
        )

    def _apply(self, op: tile.ApplyOp) -> Tile:
        name, dtype = op.operator.data, named_of(op.operands[-1]).dtype
        operands = [self.tiles[operand] for operand in op.operands]
        # Math functions may branch, which hides repeats of a broadcast operand from the builder.
        once = cache(partial(self.apply, name, dtype, op.named.dtype))
        if (most := interleaved(self.b.target, name, dtype)) > 1:
            values = [operands[0][register] for register in self.dimensions.registers(op.named.axes)]
            results = shuffles.side_by_side(self.b, once, values, most)
            return self.dimensions.tile_of(op.named.axes, results)
        return self.dimensions.tile(
            op.named.axes, lambda register: once(*[tile[register] for tile in operands])
        )

    def _position(self, op: tile.PositionOp) -> Tile:
        b, placement, faults = self.b, self.placement(op), []

        def value_at(register: Register) -> Value:
            point, given = placement.point(register), self.tiles[op.input][register]
            extent = self.indices.value(placement.index(op.extent.data, point), I64)
            position = b.select(given < 0, given + extent, given)
            outside = b.compare("uge", position, extent)
            faults.append(outside & placement.holds(op.condition.data, point))
            return b.select(outside, extent, position)

        result = self.dimensions.tile(op.named.axes, value_at)
        with b.when(b.any(shuffles.tree(faults, Value.__or__))):
            b.store(b.const(I32, INDEX_ERROR), self.backend.error)
        extent = op.extent.data
        steady = extent.variables.isdisjoint({*placement.dims, *placement.positions})
        self._limits[op] = extent.substitute(self.variables) if steady else Index.of(np.iinfo(np.int64).max)
        return result

    def _load(self, op: tile.LoadOp) -> Tile:
        pointer, condition = self.pointers[op.buffer], op.condition.data
        options = {"merge": self.merge_accesses, "streaming": op.hint.data == "streaming"}
        access = Access(self.backend, self.placement(op), pointer, op.offset.data, condition, **options)
        if self._is_read_by_steps(op) and (lazy := access.load_on_demand()):
            return lazy
        loaded = access.load()
        if op.named.dtype is DType.BOOL:
            return self.dimensions.tile(op.named.axes, lambda register: self.b.ne(loaded[register], 0))
        return loaded

    def _is_read_by_steps(self, op: tile.LoadOp) -> bool:
        """Whether the load is a factor of an unrolled dot, with nothing but reads between them."""
        user, following = op.result.get_user_of_unique_use(), op.next_op
        while isinstance(following, tile.LoadOp | tile.PrefetchOp):
            following = following.next_op
        if not isinstance(user, tile.DotOp) or user is not following or self.backend.threads > 1:
            return False
        factor = op.result in (user.left, user.right) and op.named.dtype is not DType.BOOL
        return factor and len(self.dimensions.registers(user.summed)) > 1

    def _store(self, op: tile.StoreOp) -> None:
        dtype, dims = named_of(op.value)
        value, placement = self.tiles[op.value], self.placement(op)
        stored = self.dimensions.tile(dims, lambda at: self.b.convert("zext", value[at], memory_type(dtype)))
        condition = (*op.condition.data, *self.backend.writers(self.dimensions.digits(placement.dims)))
        options = {"merge": self.merge_accesses, "streaming": op.hint.data == "streaming"}
        Access(self.backend, placement, self.pointers[op.buffer], op.offset.data, condition, **options).store(
            stored
        )

    def _prefetch(self, op: tile.PrefetchOp) -> None:
        placement, (base, element, _) = self.placement(op), self.pointers[op.buffer]
        lanes = self.dimensions.lanes(placement.dims)
        lines: dict[object, Index] = {}
        for register in self.dimensions.registers(placement.dims):
            index = placement.index(op.offset.data, placement.point(register))
            for lane in range(lanes):
                at = self.indices.in_lane(index, lanes, lane)
                lines.setdefault((at.terms, at.offset * element.bits // 8 // _CACHE_LINE), at)
        for at in lines.values():
            self.backend.prefetch(self.indices.address(base, at, element))

    def _reduce(self, op: tile.ReduceOp) -> Tile:
        b, dimensions, source = self.b, self.dimensions, self.tiles[op.input]
        dtype, kept = op.named
        reduced = frozenset(op.axes.data)
        dimensions.registers(kept | reduced)

        def combine(left: Value, right: Value) -> Value:
            return arithmetic.apply(b, op.kind.data, dtype, (left, right))

        values = []
        for register in dimensions.registers(kept):
            value = shuffles.tree(
                [source[{**register, **rest}] for rest in dimensions.registers(reduced)], combine
            )
            if dimensions.lanes(reduced) > 1:
                value = shuffles.across_lanes(b, b.splat(value, dimensions.lanes(reduced)), combine)
            values.append(value)
        if digits := dimensions.digits(reduced):
            values = self.backend.across_threads(self, values, digits, combine)
        return dimensions.tile_of(kept, values)

    def _dot(self, op: tile.DotOp) -> Tile:
        if op.core.data is not None:
            return self.backend.tensor_core(self, op)
        b, dimensions = self.b, self.dimensions
        if dimensions.lanes(op.summed) > 1 or dimensions.digits(op.summed):
            raise unsupported("dot", "without a tensor core, a dot can sum only along register digits")
        (dtype, dims), factor = op.named, named_of(op.left).dtype
        left, right, addend = (self.tiles[operand] for operand in op.operands)
        registers = dimensions.registers(dims)
        totals = [addend[register] for register in registers]
        in_steps = all(isinstance(factor.registers, OnDemand) for factor in (left, right))
        for step in dimensions.registers(op.summed):
            if in_steps:
                # LLVM would move later steps' loads up here, and spill accumulators to make room.
                b.asm("", "~{memory}", [])
            for i, register in enumerate(registers):
                at = {**register, **step}
                totals[i] = b.fma(
                    cast(b, left[at], factor, dtype), cast(b, right[at], factor, dtype), totals[i]
                )
        return dimensions.tile_of(dims, totals)

    def _for(self, op: tile.ForOp) -> None:
        b, indices, ranges = self.b, self.indices, self.indices.ranges
        start, stop = (
            ranges.simplify(bound.data.substitute(self.variables)) for bound in (op.start, op.stop)
        )
        trips = ranges.simplify(stop - start)
        # Counting from zero tells the index algebra the variable's lower bound, which it has no other way to
        # hold.
        base = start if start.is_constant or trips.is_constant else ZERO
        initial = [register for value in op.operands for register in self.registers_of(value)]

        def body(position: Index, values: Sequence[Value]) -> list[Value]:
            self.variables[op.variable.data] = position
            self._bind(op.block.args, values)
            self.block(op.block)
            return [register for value in op.yielded for register in self.registers_of(value)]

        if ranges.nonnegative(1 - trips):
            final = b.branch(indices.test((trips - 1,))[0], lambda: body(start, initial), initial)
        else:
            first, last = start - base, stop - base
            width = indices.width(first, last)
            final = b.loop(
                indices.value(first, width),
                indices.value(last, width),
                lambda count, *values: body(base + indices.variable(count, last), values),
                initial,
                nonempty=ranges.nonnegative(trips - 1),
            )
        self._bind(op.results, final)

    def _bind(self, values: Sequence[SSAValue], registers: Sequence[Value]) -> None:
        remaining = iter(registers)
        for value in values:
            self.tiles[value] = self.dimensions.tile_of(axes_of((value,)), remaining)
