"""A stable merge sort in which every element finds its own place, so that all of them can move at once.

Round `r` merges neighbouring runs of `2**r` elements. An element's place in the merged run is its place in
its own, plus the number in the other run that come before it, which a binary search finds. Rounds go back and
forth between the two halves of a work buffer. That is O(n log^2 n) work in one kernel, for any length,
symbolic ones too.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from xdsl.ir import SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import NEVER, ZERO, Index, Shape, bit_length, minimum, product
from tolk_mlir.artifact.program import ROUND
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.fusion.builder import KernelBuilder


def rounds(shape: Shape) -> Index:
    return bit_length(shape[-1] - 1)


def _row_and_place(build: KernelBuilder, shape: Shape) -> tuple[Index, Index]:
    """The offset of a row, and a place in it."""
    rows = product(shape[:-1])
    return (ZERO if rows == 1 else build.axis(rows)) * shape[-1], build.axis(shape[-1])


def begin(shape: Shape, build: KernelBuilder, source: SSAValue, keys: SSAValue, *origins: SSAValue) -> None:
    row, place = _row_and_place(build, shape)
    build.store(build.load(source, row + place), keys, row + place)
    for buffer in origins:
        build.store(build.index(place), buffer, row + place)


def end(shape: Shape, build: KernelBuilder, *buffers: SSAValue) -> None:
    """`buffers` are work buffers, and then a result for each."""
    offset = build.axis(product(shape))
    for work, result in zip(buffers, buffers[len(buffers) // 2 :], strict=False):
        build.store(build.load(work, rounds(shape) % 2 * product(shape) + offset), result, offset)


def merge(shape: Shape, build: KernelBuilder, *work: SSAValue) -> None:
    """One round. The first work buffer holds the keys."""
    row, place = _row_and_place(build, shape)
    length, number = shape[-1], Index.var(ROUND)
    source, destination = (row + half % 2 * product(shape) for half in (number, number + 1))
    integer, apply = partial(build.constant, dtype=DType.I64), build.apply
    moved = [build.load(buffer, source + place) for buffer in work]

    build.hint = "run"
    width = apply("shl", integer(1), build.index(number))
    own = apply("and", build.index(place), apply("neg", width))
    other = apply("xor", own, width)
    is_second = apply("lt", other, own)
    halving = build.axis(number + 1)

    def search(before: SSAValue) -> Sequence[SSAValue]:
        build.hint = "probe"
        more = apply("add", before, apply("shr", width, build.index(halving)))
        probe = apply("add", other, apply("sub", more, integer(1)))
        last = build.index(length - 1)
        exists = apply("and", apply("le", more, width), apply("le", probe, last))
        found = build.load(work[0], source + _inside(build, apply("min", probe, last), length))
        # Of equal keys, those of the first run go first.
        precedes = apply(
            "select", is_second, apply("not", _less(build, moved[0], found)), _less(build, found, moved[0])
        )
        return [apply("select", apply("and", exists, precedes), more, before)]

    assert halving.atom is not None
    start = build.broadcast(integer(0), named_of(moved[0]).axes)
    (before,) = build.loop(kernel.SerialOp, halving.atom, {"before": start}, search)
    build.hint = "place"
    merged = apply("add", apply("sub", build.index(place), apply("and", own, width)), before)
    offset = destination + _inside(build, merged, length)
    for value, buffer in zip(moved, work, strict=True):
        build.store(value, buffer, offset)


def _inside(build: KernelBuilder, value: SSAValue, length: Index) -> Index:
    """`value`, which is below `length`, as an index that the bounds proof can see to be so."""
    return minimum(build.position(value, length, NEVER), length - 1)


def _less(build: KernelBuilder, left: SSAValue, right: SSAValue) -> SSAValue:
    less = build.apply("lt", left, right)
    if not named_of(left).dtype.is_float:
        return less
    only_right_is_nan = build.apply("and", build.apply("ne", right, right), build.apply("eq", left, left))
    return build.apply("or", less, only_right_is_nan)
