"""Float operations written as integer arithmetic on the bits, for types that a target cannot compute in."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.passes.graph.editor import Editor, dtype_of

_REBIAS = (127 - 15) << 23
"""The difference between the exponent fields of f32 and f16, in f32's bits."""
_F32_INFINITY, _F16_INFINITY = 0x7F800000, 0x7C00
_HALF = 0x3F000000
"""The bits of 0.5 in f32, whose last place is worth f16's least subnormal."""


def next_after(
    editor: Editor, start: SSAValue, end: SSAValue, wide_start: SSAValue, wide_end: SSAValue
) -> SSAValue:
    """The neighbour of `start` towards `end`. The wide operands are the same numbers, for comparing."""
    apply, dtype = editor.apply, dtype_of(start)
    unsigned, sign = DType(f"u{dtype.bits}"), 1 << dtype.bits - 1
    bits, end_bits = (apply("bitcast", value, dtype=unsigned) for value in (start, end))
    outward = apply("eq", apply("lt", wide_start, wide_end), apply("gt", wide_start, 0.0))
    moved = apply("select", outward, apply("add", bits, 1), apply("sub", bits, 1))
    moved = apply("select", apply("eq", wide_start, 0.0), apply("or", apply("and", end_bits, sign), 1), moved)
    # Between zeros of opposite sign, NumPy's float16 stays where it is, and every other type arrives.
    tie = start if dtype is DType.F16 else end
    result = apply("select", apply("eq", wide_start, wide_end), tie, apply("bitcast", moved, dtype=dtype))
    unordered = apply("or", apply("ne", wide_start, wide_start), apply("ne", wide_end, wide_end))
    return apply("select", unordered, math.nan, result)


def widen(editor: Editor, value: SSAValue) -> SSAValue:
    """An f16 or bf16 as an f32."""
    apply = editor.apply
    bits = editor.cast(apply("bitcast", value, dtype=DType.U16), DType.U32)
    if dtype_of(value) is DType.BF16:
        return apply("bitcast", apply("shl", bits, 16), dtype=DType.F32)
    magnitude = apply("and", bits, 0x7FFF)
    shifted = apply("shl", magnitude, 13)
    offset = apply("bitcast", apply("or", magnitude, _HALF), dtype=DType.F32)
    subnormal = apply("bitcast", apply("sub", offset, 0.5), dtype=DType.U32)
    result = apply("select", apply("lt", magnitude, 0x400), subnormal, apply("add", shifted, _REBIAS))
    result = apply(
        "select", apply("ge", magnitude, _F16_INFINITY), apply("or", shifted, _F32_INFINITY), result
    )
    sign = apply("shl", apply("and", bits, 0x8000), 16)
    return apply("bitcast", apply("or", result, sign), dtype=DType.F32)


def narrow(editor: Editor, value: SSAValue, dtype: DType) -> SSAValue:
    """An f32 as an f16 or bf16, rounded to nearest with ties to even."""
    apply = editor.apply

    def shift_rounding(bits: SSAValue, places: int) -> SSAValue:
        odd = apply("and", apply("shr", bits, places), 1)
        return apply("shr", apply("add", apply("add", bits, (1 << places - 1) - 1), odd), places)

    bits = apply("bitcast", value, dtype=DType.U32)
    magnitude = apply("and", bits, 0x7FFFFFFF)
    if dtype is DType.BF16:
        result, nan = shift_rounding(magnitude, 16), 0x7FC0
    else:
        normal = apply("min", shift_rounding(apply("sub", magnitude, _REBIAS), 13), _F16_INFINITY)
        offset = apply("bitcast", apply("add", apply("abs", value), 0.5), dtype=DType.U32)
        is_subnormal = apply("lt", magnitude, _REBIAS + (1 << 23))
        result, nan = apply("select", is_subnormal, apply("sub", offset, _HALF), normal), 0x7E00
    result = apply("select", apply("gt", magnitude, _F32_INFINITY), nan, result)
    sign = apply("and", apply("shr", bits, 16), 0x8000)
    return apply("bitcast", editor.cast(apply("or", result, sign), DType.U16), dtype=dtype)
