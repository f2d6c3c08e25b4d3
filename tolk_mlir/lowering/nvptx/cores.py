"""`tile.dot` on a tensor core.

The addend has the layout that the core fixes: rows end in `[register 2, lane 8 by 4]`, and columns in
`[lane 4, vector 2]`. A factor does not go through its own dimensions' layouts. One that is loaded from a
`tile.matrix` is read where it lies, by `ldmatrix` or by `wgmma` itself; one that is loaded from other memory
is loaded again as the core wants it. Only the left one may be computed: its summed dimension then has the
layout of columns, which is why the result of one dot can feed the next.

Where factors come from registers, only their agreement matters. So the rows of such a left factor may have
their digits in any order, and so may the summed dimension if the right one is not in a matrix either. Then a
thread can hold what lies together in memory. Warps may also differ along further dimensions.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from xdsl.ir import Operation, SSAValue

from tolk_mlir.algebra.boxes import CHUNK, moves_whole
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, Index
from tolk_mlir.algebra.layout import Digit, Layout, Level, layout_size
from tolk_mlir.dialects import staging, tile
from tolk_mlir.dialects.named import named_of
from tolk_mlir.dialects.nvvm import ROWS
from tolk_mlir.lowering.backend import unsupported
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.expansion import Expansion
from tolk_mlir.lowering.memory import Access
from tolk_mlir.lowering.nvptx.fragments import with_layouts
from tolk_mlir.lowering.nvptx.instructions import emit
from tolk_mlir.lowering.nvptx.matrices import MatrixAccess, SharedMatrix
from tolk_mlir.lowering.tiles import Dimensions, Tile
from tolk_mlir.lowering.types import F32, I32
from tolk_mlir.passes.tile.share_matrices import holds_rounded
from tolk_mlir.targets.gpu import FRAGMENT_COLUMNS, FRAGMENT_ROWS, GpuTarget, TensorCore

if TYPE_CHECKING:
    from tolk_mlir.lowering.nvptx.backend import NvptxBackend

Fragments = Callable[[int, int], list[Value]]
"""The words that one instruction takes of a factor, given its block along the kept dimension and its step."""


def core_of(op: tile.DotOp, target: GpuTarget) -> TensorCore:
    for core in target.tensor_cores:
        if core.name == op.core.data:
            return core
    raise unsupported("tensor_core", f"{target.name} has no tensor core {op.core.data}")


def is_deferred(op: tile.LoadOp) -> bool:
    """Whether the load is left to the dots that use it, as nothing can change the memory before them."""
    if op.using or not op.result.uses:
        return False
    for use in op.result.uses:
        dot = use.operation
        if not isinstance(dot, tile.DotOp) or dot.core.data is None or use.index == 2:
            return False
        between: Operation | None = op
        while between is not None and not between.is_ancestor(dot):
            between = between.next_op
            for inner in between.walk() if between is not None else ():
                if op.buffer in inner.operands and not isinstance(inner, tile.LoadOp):
                    return False
    return True


def takes_turn(op: Operation | None, target: GpuTarget) -> bool:
    """Whether the op is a dot that takes the turn after it itself, before it waits for its result.

    ptxas moves arithmetic across a barrier, but cannot move it above the wait for its operands.
    """
    on_core = isinstance(op, tile.DotOp) and op.core.data is not None and core_of(op, target).warps > 1
    return on_core and op is not None and isinstance(op.next_op, staging.TakeTurnOp)


def multiply(backend: NvptxBackend, expansion: Expansion, op: tile.DotOp) -> Tile:
    product = _Product(backend, expansion, op)
    return product.by_warpgroups() if product.core.warps > 1 else product.by_warps()


def _is_reordered(layout: Layout, usual: Layout) -> bool:
    """Whether it has the digits of `usual` in some order, and perhaps more registers and warps."""
    lanes, wanted = ([d for d in each if d.level is Level.LANE] for each in (layout, usual))
    return (
        lanes == wanted
        and all(digit in layout for digit in usual if digit.level is Level.WARP)
        and layout_size(layout, Level.VECTOR) == layout_size(usual, Level.VECTOR)
        and layout_size(layout, Level.REGISTER) % layout_size(usual, Level.REGISTER) == 0
    )


class _Product:
    def __init__(self, backend: NvptxBackend, expansion: Expansion, op: tile.DotOp) -> None:
        self.backend, self.expansion, self.op, self.b = backend, expansion, op, backend.b
        self.core = core = core_of(op, backend.target)
        layouts = self.layouts = expansion.dimensions.layouts
        self._require((named_of(op.left).dtype, op.named.dtype) == (core.factor, core.total), "other types")

        def only(what: str, ending: Layout, fits: Callable[[Layout], bool]) -> str:
            found = [dim for dim in op.named.axes if fits(layouts[dim])]
            self._require(
                len(found) == 1, f"one dimension of {what} that ends in [{', '.join(map(str, ending))}]"
            )
            return found[0]

        self.rows = (*[Digit(Level.WARP, 4)] * (core.warps > 1), *FRAGMENT_ROWS)
        self.m = only("rows", self.rows, lambda layout: _is_reordered(layout, self.rows))
        self.n = only("columns", FRAGMENT_COLUMNS, lambda layout: layout[-2:] == FRAGMENT_COLUMNS)
        self.left, self.right = (
            (op.left, op.right) if self.m in named_of(op.left).axes else (op.right, op.left)
        )
        among_warps = {
            dim
            for dim in op.named.axes
            if all(level is Level.WARP and stride % core.warps == 0 for level, _, stride in layouts[dim])
        }
        large = [
            {d for d in named_of(v).axes - among_warps if layout_size(layouts[d]) > 1}
            for v in (self.left, self.right, op.addend)
        ]
        self.k = min(large[0] - {self.m}, default="")
        self._require(large == [{self.m, self.k}, {self.k, self.n}, {self.m, self.n}], "three matrices")
        self.steps, rest = divmod(layout_size(layouts[self.k]), core.depth)
        self._require(not rest, f"a multiple of {core.depth} to sum over")
        computed = not (isinstance(self.left.owner, tile.LoadOp) and is_deferred(self.left.owner))
        self.paired = core.rounds_factors and computed
        """Whether a lane takes two neighbours along the sum, as an accumulator holds them, and not two
        that lie 4 apart."""
        lanes = 2 if self.paired else max(4 // core.factor.itemsize, 1)
        count = self.steps * core.depth // (4 * lanes)
        usual = (
            *[Digit(Level.REGISTER, count)] * (count > 1),
            Digit(Level.LANE, 4),
            Digit(Level.VECTOR, lanes),
        )
        own = layouts[self.k]
        reordered = own != usual and _is_reordered(own, usual) and not layout_size(own, Level.WARP) > 1
        self.summed = own if reordered else usual
        """The layout of the summed dimension, in a factor that is in registers."""
        self.in_order = not (self.paired or reordered)
        self._require(self.in_order or core.warps == 1, "a left factor that is summed in order")
        self.first = dict.fromkeys(layouts, 0)
        """A register's number along the dimensions of size 1."""
        leader = backend.warp // core.warps * core.warps
        self.corners = Dimensions({dim: layouts[dim] for dim in (self.m, self.n)}, ZERO, leader).starts
        """Where each register starts in the first thread of those that issue an instruction together."""
        self.blocks = len(self.corners[self.m]) // 2
        addend, b = expansion.tiles[op.addend], self.b
        self.totals = [
            [
                b.extract(addend[{**self.first, self.m: 2 * block + half, self.n: column}], element)
                for column in range(len(self.corners[self.n]))
                for half in (0, 1)
                for element in (0, 1)
            ]
            for block in range(self.blocks)
        ]
        """For each block of rows, the accumulators in the order of the instructions."""

    def _require(self, holds: bool, what: str) -> None:
        if not holds:
            raise unsupported("tensor_core", f"a dot on {self.core.name} needs {what}")

    def _result(self) -> Tile:
        def pair(row: int, column: int) -> Value:
            start = 4 * column + 2 * (row % 2)
            return self.b.pack(self.totals[row // 2][start : start + 2])

        return self.expansion.dimensions.tile(self.op.named.axes, lambda at: pair(at[self.m], at[self.n]))

    def by_warps(self) -> Tile:
        left, right = self._fragments(self.left, self.m), self._fragments(self.right, self.n)
        columns = range(len(self.corners[self.n]))
        for step in range(self.steps):
            # The loads of a step come first, so that ptxas can start them during the step before.
            lefts, rights = [left(i, step) for i in range(self.blocks)], [right(j, step) for j in columns]
            for words, totals in zip(lefts, self.totals, strict=True):
                for j in columns:
                    totals[4 * j : 4 * j + 4] = self._mma(words, rights[j], totals[4 * j : 4 * j + 4])
        return self._result()

    def _mma(self, left: list[Value], right: list[Value], totals: list[Value]) -> list[Value]:
        if self.core.factor is not DType.F64:
            return emit(self.b, "mma", self.core.spelling, *left, *right, *totals)
        if self.backend.target.capability >= ROWS["nvvm.dmma.tall"].capability:
            return emit(self.b, "dmma.tall", "", *left, *right, *totals)
        upper, lower = (emit(self.b, "dmma", "", left[i], *right, *totals[2 * i :][:2]) for i in (0, 1))
        return upper + lower

    def by_warpgroups(self) -> Tile:
        b, core, last = self.b, self.core, self.layouts[self.n][-3:-2]
        width = last[0].size if last and last[0].level is Level.REGISTER else 1
        self._require(width <= 32 and (core.total.is_float or width < 4 or width % 2 == 0), "other columns")
        self._require(self._shared(self.right) is not None, "its right factor in a tile.matrix")
        right_major, right = self._descriptors(self.right, self.n)
        if self._as_it_lies(self.left, self.m):
            left_major, left = self._descriptors(self.left, self.m)
        else:
            left_major, words = "r", self._fragments(self.left, self.m)
            held = {(i, s): self._pinned(words(i, s)) for i in range(self.blocks) for s in range(self.steps)}

            def left(block: int, step: int) -> list[Value]:
                return held[block, step]

        def add_products(steps: range, sums: list[list[Value]]) -> list[list[Value]]:
            fresh = all(total.constant == 0 for totals in sums for total in totals)
            sums = [list(totals) if fresh else self._pinned(totals) for totals in sums]
            emit(b, "wgmma.fence")
            for step in steps:
                anew = fresh and step == steps[0]
                form = f"n{8 * width}.{core.spelling}.{left_major}{right_major}{'.fresh' * anew}"
                for block, totals in enumerate(sums):
                    for column in range(0, len(self.corners[self.n]), width):
                        part = slice(4 * column, 4 * (column + width))
                        operands = (*(() if anew else totals[part]), *left(block, step), *right(column, step))
                        totals[part] = emit(b, "wgmma", form, *operands)
            emit(b, "wgmma.commit")
            if steps.stop == self.steps and self.backend.turns and takes_turn(self.op, self.backend.target):
                self.backend.turns.take()
            emit(b, "wgmma.wait", "0")
            return list(map(self._pinned, sums))

        if core.short_sums is None:
            self.totals = add_products(range(self.steps), self.totals)
            return self._result()
        run, zeros = core.short_sums // core.depth, [[b.const(F32, 0)] * len(each) for each in self.totals]
        for start in range(0, self.steps, run):
            parts = add_products(range(start, min(start + run, self.steps)), zeros)
            self.totals = [list(map(Value.__add__, *pair)) for pair in zip(self.totals, parts, strict=True)]
        return self._result()

    def _pinned(self, values: list[Value]) -> list[Value]:
        return emit(self.b, "pin", f"{len(values)}{'f' if values[0].type is F32 else 'r'}", *values)

    def _shared(self, factor: SSAValue) -> tuple[SharedMatrix, Index] | None:
        """The matrix that a factor lies in, and its offset there."""
        load = factor.owner
        if not isinstance(load, tile.LoadOp) or not isinstance(load.buffer.owner, staging.MatrixBase):
            return None
        self._require(is_deferred(load) and not load.condition.data, "unmasked loads that only dots use")
        unit = {dim: ZERO for dim in load.named.axes if dim not in (self.m, self.n, self.k)}
        self._require(not any(self.layouts[dim] for dim in unit), "the same matrices in all warps")
        self._require(holds_rounded(load.buffer) or not self.core.reads_rounded, "matrices of its own")
        offset = load.offset.data.substitute({**self.expansion.variables, **unit})
        return self.backend.transfers.matrix(load.buffer), offset

    def _as_it_lies(self, factor: SSAValue, kept: str) -> tuple[SharedMatrix, Index] | None:
        """As `_shared`, if `ldmatrix` or a descriptor can read the factor. Otherwise plain loads must."""
        shared, ending = self._shared(factor), self.layouts[self.m][-len(self.rows) :]
        if shared is None or not self.in_order or self.core.factor is DType.F64:
            return None
        turned = shared[1].stride(kept) == 1 and not self.core.transposes
        return None if turned or (kept == self.m and ending != self.rows) else shared

    def _is_transposed(self, matrix: SharedMatrix, offset: Index, kept: str) -> bool:
        along, across = (kept, self.k) if offset.stride(kept) == 1 else (self.k, kept)
        aligned = moves_whole(offset, (), along, CHUNK // matrix.itemsize)
        self._require(
            aligned and offset.stride(across) == matrix.columns, "whole, aligned rows of its matrices"
        )
        self._require(
            along == self.k or self.core.transposes, "the summed dimension to be the contiguous one"
        )
        return along == kept

    def _descriptors(self, factor: SSAValue, kept: str) -> tuple[str, Fragments]:
        shared = self._shared(factor)
        assert shared is not None
        matrix, offset = shared
        transposed, scale = self._is_transposed(matrix, offset, kept), 2 if kept == self.m else 1
        corner = offset.substitute({kept: 0, self.k: 0})
        self._require(
            corner.divisor % (8 * matrix.columns) == 0, "factors that start at a multiple of 8 rows"
        )

        def descriptor(block: int, step: int) -> list[Value]:
            place = {kept: self.corners[kept][scale * block], self.k: Index.of(step * self.core.depth)}
            return [matrix.descriptor(offset.substitute(place))]

        return ("m" if kept == self.m else "n") if transposed else "k", descriptor

    def _fragments(self, factor: SSAValue, kept: str) -> Fragments:
        b, shared = self.b, self._as_it_lies(factor, kept)
        words = self._from_matrix(*shared, kept) if shared else self._from_registers(factor, kept)
        if not self.core.rounds_factors or (self.core.reads_rounded and self._shared(factor)):
            return words
        return lambda block, step: [emit(b, "cvt.tf32", "", b.bitcast(w, F32))[0] for w in words(block, step)]

    def _from_matrix(self, matrix: SharedMatrix, offset: Index, kept: str) -> Fragments:
        """Each `ldmatrix` takes four squares of 8 rows of 16 bytes, and each lane names one of the rows."""
        lane, corners, depth = self.backend.lane, self.corners[kept], self.core.depth
        transposed = self._is_transposed(matrix, offset, kept)
        row, low, high = lane % 8, lane // 8 % 2, lane // 16
        further, deeper = (low, high) if kept == self.m else (high, low)

        @cache
        def squares(first: int, step: int) -> list[Value]:
            count = min(2, len(corners) - first)
            along = corners[first] + further * (corners[first + count - 1] - corners[first])
            summed = step * depth + deeper * (depth // 2)
            place = {kept: along, self.k: summed + row} if transposed else {kept: along + row, self.k: summed}
            form = f"x{2 * count}{'.trans' * transposed}"
            return emit(self.b, "ldmatrix", form, matrix.address(offset.substitute(place)))

        if kept == self.m:
            return lambda block, step: squares(2 * block, step)
        return lambda block, step: squares(block - block % 2, step)[2 * (block % 2) :][:2]

    def _from_registers(self, factor: SSAValue, kept: str) -> Fragments:
        load, summed, lanes = factor.owner, self.summed, layout_size(self.summed, Level.VECTOR)
        if isinstance(load, tile.LoadOp) and is_deferred(load):
            layouts = {self.k: summed, self.n: (*self.layouts[self.n][:-2], FRAGMENT_ROWS[-1])}
            placement = with_layouts(self.backend, self.expansion.placement(load), layouts)
            place = load.offset.data, load.condition.data
            if isinstance(load.buffer.owner, staging.MatrixBase):
                matrix = self.backend.transfers.matrix(load.buffer)
                held = MatrixAccess(self.backend, placement, matrix, load.buffer, *place).load()
            else:
                pointer, merge = self.expansion.pointers[load.buffer], self.expansion.merge_accesses
                held = Access(self.backend, placement, pointer, *place, merge=merge).load()
        else:
            self._require(kept == self.m, "its right factor to be a load")
            self._require(
                self.layouts[self.k] == summed, f"a computed factor summed along {list(map(str, summed))}"
            )
            held = self.expansion.tiles[factor]

        def word(row: int, column: int) -> Value:
            if self.paired:
                return self.b.extract(held[{**self.first, kept: row, self.k: column // 2}], column % 2)
            value = self.b.splat(held[{**self.first, kept: row, self.k: column}], lanes)
            return value if self.core.factor is DType.F64 else self.b.bitcast(value, I32)

        def words(block: int, step: int) -> list[Value]:
            rows = (2 * block, 2 * block + 1) if kept == self.m else (block,)
            count = 1 if self.core.factor is DType.F64 else 2
            return [word(row, count * step + half) for half in range(count) for row in rows]

        return words
