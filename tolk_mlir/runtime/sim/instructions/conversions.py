"""The forms of `cvt`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tolk_mlir.runtime.sim import numbers
from tolk_mlir.runtime.sim.decoding import Pure, pure
from tolk_mlir.runtime.sim.instructions.floats import MODE, clamped
from tolk_mlir.runtime.sim.numbers import TYPES, Array, canonical, flushed, rounded, unsigned, wide

INTEGER = r"([su](?:8|16|32|64))"
FLOAT = r"(b?f16|f32|f64)"


@pure(rf"cvt(\.sat)?\.{INTEGER}\.{INTEGER}")
def _between_integers(saturates: str | None, result: str, source: str) -> Pure:
    dtype = TYPES[result]
    if not saturates:
        return Pure(lambda value: value.astype(dtype), result, [source], resizes=True)
    ranges = np.iinfo(dtype), np.iinfo(TYPES[source])
    low, high = max(item.min for item in ranges), min(item.max for item in ranges)
    return Pure(lambda value: np.clip(value, low, high).astype(dtype), result, [source], resizes=True)


@pure(rf"cvt\.{MODE}i(\.ftz)?(?:\.sat)?\.{INTEGER}\.{FLOAT}")
def _float_to_integer(mode: str, flush: str | None, result: str, source: str) -> Pure:
    dtype = TYPES[result]
    limits = np.iinfo(dtype)
    # A NaN gives 0, unless either side has 64 bits: then it gives the top bit alone.
    top = 1 << limits.bits - 1 if "64" in result + source else 0
    for_nan = np.array([top], np.uint64).astype(dtype)

    def convert(value: Array) -> Array:
        whole = numbers.TO_INTEGER[mode](wide(flushed(value) if flush else value))
        inside = np.maximum(whole, float(limits.min)).astype(dtype)
        return np.where(np.isnan(whole), for_nan, np.where(whole >= float(limits.max), limits.max, inside))

    return Pure(convert, result, [source], resizes=True)


@pure(rf"cvt\.{MODE}\.(b?f16|f32)\.{INTEGER}")
@pure(rf"cvt\.(rn)\.(f64)\.{INTEGER}")
def _integer_to_float(mode: str, result: str, source: str) -> Pure:
    widen = wide if result == "f64" else numbers.odd_integer
    return Pure(lambda value: rounded(widen(value), result, mode), result, [source], resizes=True)


@pure(rf"cvt\.{MODE}i(\.ftz)?\.{FLOAT}\.\3")
def _to_whole(mode: str, flush: str | None, name: str) -> Pure:
    def convert(value: Array) -> Array:
        return canonical(numbers.TO_INTEGER[mode](flushed(value) if flush else value))

    return Pure(convert, name, [name])


@pure(r"cvt()(\.ftz)?(?:\.(sat))?()\.(f32|f64)\.(b?f16|f32)")
@pure(rf"cvt\.{MODE}(\.ftz)?(?:\.(sat))?()\.(b?f16|f32)\.(f64)")
@pure(rf"cvt\.{MODE}(\.ftz)?(?:\.(sat|relu))?(\.satfinite)?\.(b?f16)\.(f32)")
@pure(rf"cvt(?:\.{MODE})?()()()\.(f16)\.(bf16)")
@pure(rf"cvt(?:\.{MODE})?()()()\.(bf16)\.(f16)")
@pure(r"cvt\.(rna|rn|rz)()(?:\.(relu))?(\.satfinite)?\.(tf32)\.(f32)")
def _between_floats(
    mode: str | None, flush: str | None, clamp: str | None, finite: str | None, result: str, source: str
) -> Pure:
    def convert(value: Array) -> Array:
        if flush and source == "f32":
            value = flushed(value)
        if source == "bf16" and result == "f32" and not clamp:  # This is a shift, which keeps a NaN's bits.
            return flushed(value.astype(np.float32)) if flush else value.astype(np.float32)
        value = value.astype(np.float32) if value.itemsize == 2 else value
        value = rounded(value, result, mode or "rn", finite=bool(finite))
        if flush and result == "f32":
            value = flushed(value)
        value = clamped(value, clamp) if clamp else value
        return value if source == "f64" else canonical(value)

    return Pure(convert, result, [source], resizes=True)


@pure(r"cvt\.(rn|rz)(?:\.(relu))?(\.satfinite)?\.(b?f16)x2\.f32")
def _pack(mode: str, clamp: str | None, finite: str | None, element: str) -> Pure:
    convert = _between_floats(mode, None, clamp, finite, element, "f32").function
    result = f"{element}x2"

    def pack(high: Array, low: Array) -> Any:
        return unsigned(convert(high)).astype(TYPES[result]) << 4 * TYPES[result].itemsize | unsigned(
            convert(low)
        )

    return Pure(pack, result, ["f32"] * 2)


@pure(r"cvt\.rn\.satfinite(?:\.(relu))?\.(e4m3|e5m2)x2\.(f32|f16x2)")
def _pack_bytes(clamp: str | None, element: str, source: str) -> Pure:
    if source == "f32":
        return _pack("rn", clamp, ".satfinite", element)
    convert = _between_floats("rn", None, clamp, ".satfinite", element, "f16").function
    return Pure(lambda pair: convert(pair.view(np.float16)).view(np.uint16), "b16", ["b32"])


@pure(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2")
def _unpack_bytes(element: str) -> Pure:
    return Pure(
        lambda pair: canonical(pair.view(TYPES[element]).astype(np.float16)).view(np.uint32), "b32", ["b16"]
    )
