"""The layouts that tensor cores fix, and stores of a tile that has one.

An accumulator's columns are `[register, lane 4, vector 2]`, so a thread holds only two neighbours: 4 bytes of
a 16-bit result. Four lanes first trade such pairs, until each holds eight neighbours.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tolk_mlir.algebra.layout import Digit, Layout, Level
from tolk_mlir.dialects import tile
from tolk_mlir.dialects.named import named_of
from tolk_mlir.lowering import shuffles
from tolk_mlir.lowering.backend import unsupported
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.expansion import Expansion
from tolk_mlir.lowering.memory import Access
from tolk_mlir.lowering.nvptx.instructions import exchange
from tolk_mlir.lowering.placement import Placement
from tolk_mlir.lowering.tiles import Dimensions, Register
from tolk_mlir.lowering.types import I32
from tolk_mlir.targets.gpu import FRAGMENT_COLUMNS

if TYPE_CHECKING:
    from tolk_mlir.lowering.nvptx.backend import NvptxBackend


def with_layouts(backend: NvptxBackend, placement: Placement, layouts: dict[str, Layout]) -> Placement:
    """The same op, with some of its dimensions spread over the threads in another way."""
    known = placement.dimensions.layouts
    changed = {dim: layouts.get(dim, known[dim]) for dim in placement.dims}
    dimensions = Dimensions(changed, backend.lane, backend.warp)
    return Placement(placement.indices, dimensions, placement.dims, placement.variables, {})


def store_regrouped(backend: NvptxBackend, expansion: Expansion, op: tile.StoreOp) -> None:
    b, placement, value = backend.b, expansion.placement(op), expansion.tiles[op.value]
    layouts = expansion.dimensions.layouts
    column = next((dim for dim in placement.dims if layouts[dim][-2:] == FRAGMENT_COLUMNS), "")
    *outer, pairs = layouts[column][:-2] or [None] if column else [None]
    if (
        not pairs
        or pairs.level is not Level.REGISTER
        or pairs.size % 4
        or named_of(op.value).dtype.bits != 16
    ):
        raise unsupported("store", "a regrouped store takes 16-bit columns [register 4*n, lane 4, vector 2]")
    if op.using:
        raise unsupported("store", "a regrouped store takes no run-time index")
    wide = (*outer, Digit(Level.REGISTER, pairs.size // 4), Digit(Level.LANE, 4), Digit(Level.VECTOR, 8))
    placement = with_layouts(backend, placement, {column: tuple(d for d in wide if d)})
    lane = backend.indices.value(backend.lane, I32)

    def regrouped(register: Register) -> Value:
        parts = [b.splat(value[{**register, column: 4 * register[column] + i}], 2) for i in range(4)]
        for bit in (1, 2):
            upper = b.ne(lane & bit, 0)
            for low in (i for i in range(4) if not i & bit):
                received = exchange(b, b.select(upper, parts[low], parts[low | bit]), bit)
                parts[low] = b.select(upper, received, parts[low])
                parts[low | bit] = b.select(upper, parts[low | bit], received)
        return shuffles.concatenate(b, parts)

    condition = (*op.condition.data, *backend.writers(placement.dimensions.digits(placement.dims)))
    pointer = expansion.pointers[op.buffer]
    access = Access(backend, placement, pointer, op.offset.data, condition, merge=expansion.merge_accesses)
    access.store(placement.dimensions.tile(placement.dims, regrouped))
