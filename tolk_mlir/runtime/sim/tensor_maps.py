"""Tensor maps, as the simulator packs them into their 128 opaque bytes, under the CUDA driver's rules."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from tolk_mlir.runtime.sim.hazards import Hazard, Kind

_MARK = b"tolk map"
_LAYOUT = struct.Struct("<8sQ4B5Q4Q5H26x")


@dataclass(frozen=True)
class TensorMap:
    """Dimensions go from the innermost out. `strides` are in bytes, and leave out the innermost."""

    address: int
    itemsize: int
    extents: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    swizzle: int = 0
    """The width of the swizzle in bytes, or 0."""
    rounds: bool = False
    """Whether its type is TFLOAT32, which a load rounds to."""

    def encode(self) -> bytes:
        rank, row = len(self.extents), self.box[0] * self.itemsize
        rules = {
            "have 1 to 5 dimensions": 1 <= rank == len(self.box) == len(self.strides) + 1 <= 5,
            "start at a multiple of 16 bytes": self.address % 16 == 0,
            "have extents from 1 to 2**32": all(0 < extent <= 2**32 for extent in self.extents),
            "have strides that are multiples of 16 bytes": all(
                0 <= s < 2**40 and s % 16 == 0 for s in self.strides
            ),
            "have a box of 1 to 256 each way": all(0 < extent <= 256 for extent in self.box),
            "have box rows that are multiples of 16 bytes": row % 16 == 0,
            "have box rows as wide as its swizzle": self.swizzle == 0 or row == self.swizzle in (32, 64, 128),
        }
        for rule, holds in rules.items():
            if not holds:
                raise Hazard(Kind.ILLEGAL, f"a tensor map must {rule}: {self}")
        spare = [0] * (5 - rank)
        head = (_MARK, self.address, self.itemsize, rank, self.swizzle, self.rounds)
        return _LAYOUT.pack(*head, *self.extents, *spare, *self.strides, *spare, *self.box, *spare)

    @staticmethod
    def decode(data: bytes) -> TensorMap:
        mark, address, itemsize, rank, swizzle, rounds, *rest = _LAYOUT.unpack(data)
        if mark != _MARK:
            raise Hazard(Kind.ILLEGAL, "the operand is not a tensor map")
        extents, strides, box = rest[:rank], rest[5 : 4 + rank], rest[9 : 9 + rank]
        return TensorMap(address, itemsize, extents, strides, box, swizzle, bool(rounds))
