"""`tile.scan`, a digit at a time from the least significant.

At each digit, the elements that differ only in lower digits form a run, whose total is known. Every element
takes in the totals of the runs before its own, and those runs then make one longer run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

from tolk_mlir.algebra.layout import Digit, Level
from tolk_mlir.dialects import tile
from tolk_mlir.dialects.named import named_of
from tolk_mlir.lowering import arithmetic
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.tiles import Register

if TYPE_CHECKING:
    from tolk_mlir.lowering.expansion import Expansion

Combine = Callable[[Value, Value], Value]


def expand_scan(expansion: Expansion, op: tile.ScanOp) -> None:
    b, dimensions, dim, source = expansion.b, expansion.dimensions, op.dim.data, expansion.tiles[op.input]
    dtype, kept = named_of(op.total)
    rows, count = dimensions.registers(kept), len(dimensions.starts[dim])
    width, lanes = dimensions.vector[dim], dimensions.lanes(kept | {dim})

    def combine(left: Value, right: Value) -> Value:
        return arithmetic.apply(b, op.kind.data, dtype, (left, right))

    def started(value: Value) -> list[Value]:
        parts = [b.extract(value, lane) for lane in range(width)] if width > 1 else [b.splat(value, lanes)]
        return list(accumulate(parts, combine))

    runs = [started(source[{**row, dim: number}]) for row in rows for number in range(count)]
    totals = [run[-1] for run in runs]
    below: list[Digit] = []
    for digit in reversed(dimensions.layouts[dim]):
        if digit.level is Level.REGISTER:
            runs, totals = _join(runs, totals, digit.size, combine)
        elif digit.level.is_thread and digit.size > 1:
            steps, totals = expansion.backend.scan_threads(expansion, totals, digit, below, combine)
            for later, earlier in steps:
                runs = [
                    [b.select(later, combine(t, x), x) for x in run]
                    for run, t in zip(runs, earlier, strict=True)
                ]
            below.append(digit)

    by_row = dict(zip((tuple(row.values()) for row in rows), runs, strict=True))

    def prefix(register: Register) -> Value:
        parts = by_row[tuple(register[name] for name in rows[0])][register[dim] * width :][:width]
        return b.pack(parts) if width > 1 else parts[0]

    expansion.tiles[op.running] = dimensions.tile(kept | {dim}, prefix)
    expansion.tiles[op.total] = dimensions.tile_of(kept, totals)


def _join(
    runs: Sequence[list[Value]], totals: Sequence[Value], size: int, combine: Combine
) -> tuple[list[list[Value]], list[Value]]:
    """Make one run of each `size` that one thread holds."""
    joined, sums = [], []
    for start in range(0, len(runs), size):
        whole, total = list(runs[start]), totals[start]
        for number in range(start + 1, start + size):
            whole += map(partial(combine, total), runs[number])
            total = combine(total, totals[number])
        joined.append(whole)
        sums.append(total)
    return joined, sums
