"""Where the elements of a `tile.matrix` or `tile.queue` lie in shared memory.

The matrix is cut into panels of up to 128 bytes a row, which follow each other. Within a panel, the 16-byte
pieces of each 128 bytes trade places by the number of that line, modulo 8:

    line 0:  0 1 2 3 4 5 6 7
    line 1:  1 0 3 2 5 4 7 6        address ^= (address >> 7 & 7) << 4
    line 2:  2 3 0 1 6 7 4 5

So the same piece of eight successive rows lies in eight different groups of banks. Narrower panels use fewer
bits. This is the layout that the copy engine writes and that `wgmma` reads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from xdsl.ir import SSAValue

from tolk_mlir.algebra.boxes import CHUNK
from tolk_mlir.algebra.index import Condition, Index
from tolk_mlir.dialects.named import buffer_of
from tolk_mlir.lowering.backend import Backend, unsupported
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.indices import Indices
from tolk_mlir.lowering.memory import Access, Pointer
from tolk_mlir.lowering.nvptx.instructions import SHARED
from tolk_mlir.lowering.placement import Placement
from tolk_mlir.lowering.types import I32, I64, memory_type, pointer

MATRIX_ALIGNMENT = 1024
"""The period of the pattern, in bytes."""
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class SharedMatrix:
    indices: Indices
    base: Value
    """An i32."""
    rows: int
    columns: int
    itemsize: int

    @property
    def width(self) -> int:
        """The bytes in a row of a panel."""
        return math.gcd(128, self.columns * self.itemsize)

    @property
    def panel(self) -> int:
        return self.rows * self.width

    @property
    def size(self) -> int:
        return self.rows * self.columns * self.itemsize

    def _unswizzled(self, offset: Index) -> Index:
        ranges = self.indices.ranges
        row, column = ranges.divmod(ranges.simplify(offset), self.columns)
        panel, byte = ranges.divmod(column * self.itemsize, self.width)
        return panel * self.panel + row * self.width + byte

    def address(self, offset: Index) -> Value:
        """Of the element with this row-major offset."""
        # Whole periods move no piece. Leaving them out lets many accesses share one computation.
        periods, rest = self._unswizzled(offset).divide_terms(Index.of(MATRIX_ALIGNMENT))
        low = self.indices.value(rest, I32)
        swizzled = low ^ (low >> 3 & self.width - CHUNK)
        varying = self.indices.value((periods - periods.offset) * MATRIX_ALIGNMENT, I32)
        return swizzled + (self.base + varying) + periods.offset * MATRIX_ALIGNMENT

    def descriptor(self, offset: Index) -> Value:
        """What `wgmma` takes for the part that starts at `offset`, in a row that is a multiple of 8."""
        b, start = self.indices.b, self._unswizzled(offset)
        address = self.base + self.indices.value(start - start.offset, I32)
        fields = _SWIZZLE_MODES[self.width] << 62 | 8 * self.width >> 4 << 32 | self.panel >> 4 << 16
        return b.convert("zext", address >> 4 & 0x3FFF, I64) + (fields + (start.offset >> 4))


class MatrixAccess(Access):
    """An ordinary load or store of a shared matrix."""

    def __init__(
        self,
        backend: Backend,
        placement: Placement,
        matrix: SharedMatrix,
        buffer: SSAValue,
        offset: Index,
        condition: Condition,
    ) -> None:
        self.matrix = matrix
        element = memory_type(buffer_of(buffer).dtype)
        # Neighbours stay together only within a piece.
        lanes = placement.dimensions.lanes(placement.dims)
        if lanes * matrix.itemsize > CHUNK:
            raise unsupported("matrix", f"a vector of a tile.matrix has at most {CHUNK} bytes")
        strides = [offset.stride(dim) for dim in placement.dims]
        rest = offset.substitute(dict.fromkeys(placement.dims, 0))
        plain = (
            all(s is not None and (s == 1 or s.divisor % lanes == 0) for s in (*strides, rest)) and rest != 1
        )
        merge = plain and strides.count(Index.of(1)) <= 1
        super().__init__(
            backend, placement, Pointer(matrix.base, element, CHUNK), offset, condition, merge=merge
        )

    def _address(self, start: Index) -> tuple[Value, int]:
        # Accesses to one piece share its address, so that LLVM can see them to be neighbours and merge them.
        within = start.offset % math.gcd(CHUNK // self.matrix.itemsize, (start - start.offset).divisor)
        piece = self.b.convert("inttoptr", self.matrix.address(start - within), pointer(SHARED))
        return self.b.offset(piece, within, self.pointer.element), math.gcd(
            CHUNK, start.divisor * self.matrix.itemsize
        )
