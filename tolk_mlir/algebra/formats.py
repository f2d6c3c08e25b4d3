"""The formats that a weight can be stored in: what each code is, and how many codes share a scale."""

from __future__ import annotations

from typing import NamedTuple

from tolk_mlir.algebra.dtypes import DType

FEW_ROWS = 8
"""Up to here, a product keeps the sums of all its rows in registers, and decodes each weight there."""
DIGITS = {DType.BF16: 8, DType.F16: 11}
"""The significant bits of the types that a weight may be decoded to, besides f32."""


class Format(NamedTuple):
    name: str
    element: str
    """`int4`, `e2m1`, or a dtype's name."""
    extent: str = "none"
    """What one scale covers: `group`, `block`, `channel`, `token` or `tensor`."""
    scale: DType = DType.F32
    """How a scale is stored. `u8` holds an exponent, as E8M0 does."""
    group: int = 32
    digits: int = 0
    """The most significant bits in a code, times its scale if that varies along the contracted axis."""

    @property
    def is_packed(self) -> bool:
        """Whether eight codes share a 32-bit word."""
        return self.element in ("int4", "e2m1")

    @property
    def is_grouped(self) -> bool:
        """Whether the scale varies along the contracted axis."""
        return self.extent in ("group", "block")

    @property
    def has_tensor_scale(self) -> bool:
        """Whether the scales have too little range, and are themselves scaled."""
        return self.scale is DType.E4M3


FORMATS = {
    each.name: each
    for each in (
        Format("bf16", "bf16", digits=8),
        Format("f16", "f16", digits=11),
        Format("e4m3", "e4m3", digits=4),
        Format("e5m2", "e5m2", digits=3),
        Format("fp8/tensor", "e4m3", "tensor", digits=4),
        Format("fp8/token", "e4m3", "token", digits=4),
        Format("fp8/channel", "e4m3", "channel", digits=4),
        Format("fp8/block128x128", "e4m3", "block", DType.BF16, group=128, digits=4),
        Format("int8/channel", "i8", "channel", digits=7),
        Format("int8/g32", "i8", "group", DType.BF16, digits=15),
        Format("int4/g32", "int4", "group", DType.BF16, digits=8),
        Format("mxfp4/g32", "e2m1", "group", DType.U8, digits=2),
        Format("nvfp4/g16", "e2m1", "group", DType.E4M3, group=16, digits=6),
    )
}
