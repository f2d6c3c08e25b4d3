"""Casts between dtypes, each rounded once and none needing a run-time library.

A float that is NaN or out of an integer type's range converts as it does in NumPy on x86, on every target.
"""

from __future__ import annotations

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.lowering.builder import Builder, Value
from tolk_mlir.lowering.types import BF16, F16, F32, F64, I16, I32, I64, Type, register_type

_ENCODINGS = {
    DType.F16: (10, 15, 0x7C00, 0x7E00),
    DType.E5M2: (2, 15, 0x7C, 0x7E),
    DType.E4M3: (3, 7, 0x7F, 0x7F),
}
"""The bits of the fraction, the exponent's bias, the code of what is too large, and that of NaN."""


def cast(b: Builder, value: Value, source: DType, result: DType) -> Value:
    if source is result:
        return value
    if source.is_narrow_float:
        return cast(b, _widen(b, value, source), DType.F32, result)
    if result.is_narrow_float:
        return _narrow(b, _to_odd_f32(b, value, source, result), result)
    element = register_type(result)
    if result is DType.BOOL:
        return b.ne(value, 0)
    if source.is_float and result.is_float:
        return b.convert("fpext" if result.bits > source.bits else "fptrunc", value, element)
    if source.is_float:
        return _to_integer(b, value, result)
    if result is DType.F32 and source.is_integer and source.bits == 8 and b.target.family != "cpu":
        # A GPU converts an integer at an eighth of the rate that it adds floats.
        wide = [b.resize(b.extract(value, i), I32, signed=source.is_signed) for i in range(value.type.lanes)]
        return b.pack([b.convert("bitcast", each + 0x4B400000, F32) - 1.5 * 2**23 for each in wide])
    if result.is_float:
        return b.convert("sitofp" if source.is_signed else "uitofp", value, element)
    return b.resize(value, element, signed=source.is_signed)


def absolute(b: Builder, value: Value) -> Value:
    return b.intrinsic("llvm.fabs", value.type, value)


def _to_integer(b: Builder, value: Value, result: DType) -> Value:
    element = I64 if result.bits == 64 else I32
    if result.is_signed or result.bits < 32:
        return b.convert("trunc", _to_signed(b, value, element), register_type(result))
    half = 1 << result.bits - 1
    high = value >= half
    low_bits = _to_signed(b, b.select(high, value - half, value), element)
    return b.select(high, low_bits ^ half, low_bits)


def _to_signed(b: Builder, value: Value, element: Type) -> Value:
    limit = 1 << element.bits - 1
    return b.select(absolute(b, value) < limit, b.convert("fptosi", value, element), -limit)


def _to_odd_f32(b: Builder, value: Value, source: DType, result: DType) -> Value:
    """An f32 that rounds to `result` as `value` would: if it is inexact, its last bit is set to say so."""
    # An integer that f32 cannot hold is far beyond f16's range.
    if source is DType.F32 or source.bits <= 16 or (source.is_integer and result is DType.F16):
        return cast(b, value, source, DType.F32)
    if source.is_integer and source.bits == 64:
        shifted = value + (1 << 53) if source.is_signed else value
        exact = b.compare("ult", shifted, 1 << (54 if source.is_signed else 53))
        value = b.select(exact, value, (value | ((value & 0x7FF) + 0x7FF)) & ~0x7FF)
    wide = cast(b, value, source, DType.F64)
    nearest = b.convert("fptrunc", wide, F32)
    back = b.convert("fpext", nearest, F64)
    toward_zero = b.convert("bitcast", nearest, I32) - b.convert(
        "zext", absolute(b, back) > absolute(b, wide), I32
    )
    return b.convert("bitcast", toward_zero | b.convert("zext", b.compare("one", back, wide), I32), F32)


def _has_f16(b: Builder) -> bool:
    return not b.target.triple.startswith("x86") or "f16c" in b.target.features


def _widen(b: Builder, value: Value, source: DType) -> Value:
    if source is DType.E4M3 and getattr(b.target, "capability", 0) >= 89:
        # The instruction takes two at a time.
        lanes = value.type.lanes
        words = b.bitcast(b.splat(value, max(lanes, 2)), I16.vector(max(lanes // 2, 1)))
        pairs = [
            b.intrinsic("llvm.nvvm.e4m3x2.to.f16x2.rn", F16.vector(2), b.extract(words, i))
            for i in range(words.type.lanes)
        ]
        return b.convert("fpext", b.pack([b.extract(pairs[i // 2], i % 2) for i in range(lanes)]), F32)
    if source is DType.E5M2:
        return _widen(b, b.convert("zext", value, I16) << 8, DType.F16)
    if source is DType.E4M3:
        # As an f16 it is 256 times too small. Only NaN carries into the exponent's spare bit, where the
        # extension left a copy of the sign.
        half = b.convert("sext", value, I16) << 7
        return _widen(b, half ^ (half + 0x80) & 0x4000, DType.F16) * 256.0
    if source is DType.F16 and _has_f16(b):
        return b.convert("fpext", b.convert("bitcast", value, F16), F32)
    bits = b.convert("zext", value, I32)
    if source is DType.BF16:
        return b.convert("bitcast", bits << 16, F32)
    magnitude = (bits & 0x7FFF) << 13
    normal = magnitude + b.select(magnitude >= 0x7C00 << 13, b.const(I32, 224 << 23), 112 << 23)
    subnormal = b.convert("bitcast", b.convert("sitofp", bits & 0x3FF, F32) * 2.0**-24, I32)
    return b.convert("bitcast", b.select(magnitude < 1 << 23, subnormal, normal) | (bits & 0x8000) << 16, F32)


def _narrow(b: Builder, value: Value, result: DType) -> Value:
    # The bf16 instructions of CPUs flush subnormals.
    if _has_f16(b) if result is DType.F16 else result is DType.BF16 and b.target.family != "cpu":
        return b.convert("bitcast", b.convert("fptrunc", value, F16 if result is DType.F16 else BF16), I16)
    bits = b.convert("bitcast", value, I32)
    is_nan = b.compare("uno", value, value)
    if result is DType.BF16:
        return b.convert(
            "trunc", b.select(is_nan, bits | 1 << 22, bits + 0x7FFF + (bits >> 16 & 1)) >> 16, I16
        )
    fraction, bias, overflow, nan = _ENCODINGS[result]
    magnitude, dropped = bits & 0x7FFFFFFF, 23 - fraction
    normal = (magnitude - (127 - bias << 23) + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped
    # Adding this power of two leaves the subnormal's bits, rounded by the hardware, at the mantissa's bottom.
    power = dropped + 1 - bias
    subnormal = b.convert("bitcast", absolute(b, value) + 2.0**power, I32) - (127 + power << 23)
    finite = b.select(magnitude < 128 - bias << 23, subnormal, b.select(normal < overflow, normal, overflow))
    sign = bits >> 32 - result.bits & 1 << result.bits - 1
    return b.convert("trunc", b.select(is_nan, nan, finite) | sign, register_type(result))
