"""Spread the fetching of a factor's next block over the steps that multiply by the current one.

Packing a panel waits on memory, and multiplying by it leaves memory idle. Asking for the next panel all at
once would only move the wait, so each step of the sum asks for one cache line, in the order that they lie in
memory.
"""

from __future__ import annotations

from tolk_mlir.algebra.index import ZERO, Index, ceil_div, estimate, minimum, product
from tolk_mlir.algebra.layout import layout_size
from tolk_mlir.passes.schedule.outline import Access, Axes
from tolk_mlir.passes.tiling.loops import Loops, Place
from tolk_mlir.targets.description import CACHE_LINE


def line_to_fetch(loops: Loops, place: Place, load: Access, along: str, stepped: Axes) -> Index | None:
    """The offset that the step at `place` should ask for, of the block after this one `along` an axis.

    `stepped` is the product's axes. None if the load has no dense axis, or its blocks have no fixed size.
    """
    axes = sorted(loops.ordered(load.axes), key=lambda axis: -abs(load.stride(axis) or 0))
    sizes = [loops.capacity(axis) for axis in axes]
    if load.op.using or load.stride(axes[-1]) != 1 or not all(size.is_constant for size in sizes):
        return None
    per_line = CACHE_LINE // load.dtype.itemsize
    # A run that starts in the middle of a line ends in one more.
    shape = [*sizes[:-1], ceil_div(sizes[-1], per_line) + 1]
    step, steps = _progress(loops, place, stepped, max(place.spans[axis].scope.depth for axis in axes))
    lines = product(shape)
    line = minimum(step // max(estimate(steps) // int(lines), 1), lines - 1)
    position = list(loops.writer.ranges.unravel(line, shape))
    position[-1] *= per_line
    coordinates = {axis: place.spans[axis].start + at for axis, at in zip(axes, position, strict=True)}
    coordinates[along] += loops.capacity(along)
    return loops.writer.ranges.simplify(load.op.offset.data.substitute(coordinates))


def _progress(loops: Loops, place: Place, axes: Axes, depth: int) -> tuple[Index, Index]:
    """The number of the current step, and of all steps, in the loops over `axes` deeper than `depth`."""
    step, steps = ZERO, Index.of(1)
    levels = [(place.spans[axis].scope.depth, axis, True) for axis in axes]
    levels += ((place.tiles[axis].scope.depth, axis, False) for axis in axes)
    for level, axis, is_block in sorted(levels):
        if level <= depth:
            continue
        if is_block:
            whole, part, start = loops.extents[axis], loops.capacity(axis), place.spans[axis].start
        else:
            whole, start = loops.capacity(axis), place.tiles[axis].local
            part = Index.of(layout_size(place.layouts.get(axis, ())))
        count = ceil_div(whole, part)
        step, steps = step * count + start // part, steps * count
    return step, steps
