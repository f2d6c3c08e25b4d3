"""Reductions, scans and `tile.each`: shuffles among lanes, and shared memory among warps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, Index
from tolk_mlir.algebra.layout import WARP_LANES, Digit, Level
from tolk_mlir.dialects import tile
from tolk_mlir.dialects.named import named_of
from tolk_mlir.lowering import shuffles
from tolk_mlir.lowering.backend import ScanStep, unsupported
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.expansion import Expansion
from tolk_mlir.lowering.nvptx.instructions import emit, exchange
from tolk_mlir.lowering.scans import Combine
from tolk_mlir.lowering.types import I8, I32

if TYPE_CHECKING:
    from tolk_mlir.lowering.nvptx.backend import NvptxBackend

_MOST_READ_SINGLY = 8
"""Up to this many warps' partial results are read by every thread. More are shared out among the lanes."""


def reduce(
    backend: NvptxBackend,
    expansion: Expansion,
    values: list[Value],
    digits: Sequence[Digit],
    combine: Combine,
) -> list[Value]:
    def across_lanes(value: Value, size: int, stride: int) -> Value:
        for bit in range(size.bit_length() - 1):
            value = combine(value, exchange(backend.b, value, stride << bit))
        return value

    lanes, warps = ([digit for digit in digits if digit.level is level] for level in (Level.LANE, Level.WARP))
    for _, size, stride in lanes:
        values = [across_lanes(value, size, stride) for value in values]
    if not warps:
        return values
    read, numbers = _publish(backend, expansion, values, lanes), range(len(values))
    peers = [backend.warp - sum(backend.warp // stride % size * stride for _, size, stride in warps)]
    (_, count, step), *others = warps
    alike = math.prod(digit.size for digit in lanes) == WARP_LANES
    if alike and count > _MOST_READ_SINGLY and count.bit_count() == 1 and not others:
        return [across_lanes(read(n, peers[0] + backend.lane % count * step), count, 1) for n in numbers]
    for _, count, step in warps:
        peers = [peer + place * step for peer in peers for place in range(count)]
    return [shuffles.tree([read(number, peer) for peer in peers], combine) for number in numbers]


def scan(
    backend: NvptxBackend,
    expansion: Expansion,
    totals: list[Value],
    digit: Digit,
    below: Sequence[Digit],
    combine: Combine,
) -> tuple[list[ScanStep], list[Value]]:
    b, (level, size, stride) = backend.b, digit
    if level is Level.LANE:
        steps = []
        for bit in range(size.bit_length() - 1):
            others = [exchange(b, total, stride << bit) for total in totals]
            steps.append((b.ne(backend.thread & stride << bit, 0), others))
            totals = list(map(combine, totals, others))
        return steps, totals
    read = _publish(backend, expansion, totals, [each for each in below if each.level is Level.LANE])
    own = backend.warp // stride % size
    first, *rest = (
        [read(n, backend.warp + (place - own) * stride) for n in range(len(totals))] for place in range(size)
    )
    earlier = totals = first
    for place, part in enumerate(rest, 1):
        reached = backend.indices.test((own - place,))[0]
        earlier = [b.select(reached, *pair) for pair in zip(totals, earlier, strict=True)]
        totals = list(map(combine, totals, part))
    return [(backend.indices.test((own - 1,))[0], earlier)], totals


def each(backend: NvptxBackend, expansion: Expansion, op: tile.EachOp) -> None:
    """A lane keeps a bit for each of its points. The warp takes the least of all, until none is left."""
    b, (dim,) = backend.b, named_of(op.mask).axes
    *outer, lanes = expansion.dimensions.layouts[dim] or [None]
    flags = expansion.registers_of(op.mask)
    in_registers = all(digit and digit.level is Level.REGISTER for digit in outer)
    if lanes != Digit(Level.LANE, WARP_LANES) or not in_registers or len(flags) > 31:
        raise unsupported("each", "tile.each needs a dimension [register n, lane 32], with n under 32")
    size, lane = len(flags) * WARP_LANES, backend.thread & WARP_LANES - 1

    def least(bits: Value) -> Value:
        own = b.intrinsic("llvm.ctpop", I32, (bits - 1) & ~bits) * WARP_LANES + lane
        return emit(b, "least", "", own)[0]

    def step(bits: Value, point: Value) -> tuple[Value, list[Value]]:
        expansion.variables[op.variable.data] = backend.indices.variable(point, Index.of(size))
        expansion.block(op.body.block)
        bits = b.select(b.eq(point & WARP_LANES - 1, lane), bits & bits - 1, bits)
        following = least(bits)
        return following < size, [bits, following]

    bits = shuffles.tree([b.convert("zext", flag, I32) << n for n, flag in enumerate(flags)], Value.__or__)
    first = least(bits)
    b.repeat([bits, first], step, first < size)


def _publish(
    backend: NvptxBackend, expansion: Expansion, values: list[Value], lanes: Sequence[Digit]
) -> Callable[[int, Index], Value]:
    """Leave `values`, which are alike along `lanes`, in a table. Returns how to read a warp's."""
    b, indices, column = backend.b, backend.indices, backend.lane
    for _, size, stride in sorted(lanes, key=lambda digit: -digit.stride):
        column = column // (size * stride) * stride + column % stride
    column, held = indices.ranges.simplify(column), values[0].type
    cell = held if held.bits > 1 else I8.vector(held.lanes)
    rows, columns = backend.workers // WARP_LANES, WARP_LANES // math.prod(digit.size for digit in lanes)
    width = cell.lanes * cell.bits // 8
    table, align = (
        expansion.allocate(DType.U8, Index.of(len(values) * rows * columns * width)).base,
        min(width, 16),
    )

    def address(number: int, warp: Index) -> Value:
        return indices.address(table, ((number * rows + warp) * columns + column) * width, I8)

    if backend.combines_in_loops:
        backend.barrier()
    copy = sum((backend.lane // stride % size for _, size, stride in lanes), ZERO)
    with b.when(indices.test((-copy,))[0]):
        for number, value in enumerate(values):
            b.store(b.convert("zext", value, cell.element), address(number, backend.warp), align)
    backend.barrier()
    return lambda number, warp: b.convert("trunc", b.load(cell, address(number, warp), align), held.element)
