"""A matrix to and from its stored form, as ordinary graph ops.

A `[depth, columns]` matrix is cut into *panels* of up to 64 columns, each of which lies in memory row by row:

    codes   [panel, row, column]       eight rows of 4-bit codes share one u32, the first in its lowest bits
    scales  [panel, group, column]     with an extent of 1 wherever a scale is shared

So a vector of columns is one load, a panel is one stream, and neither a code nor a scale ever changes lanes.
The ends are padded with zeros. Leading axes are a batch of matrices.

A scale has so few significant bits that its product with any code is exact in f32, and for all formats but
`int8/g32` a group's scale times a code is exact in bf16 too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.formats import Format
from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects.tolk import coordinates
from tolk_mlir.ops.elementwise import clip, isfinite, signbit
from tolk_mlir.ops.movement import moveaxis, pad, repeat, reshape, strided_slice
from tolk_mlir.ops.reductions import reduce
from tolk_mlir.ops.values import Value, apply, bitcast, broadcast_to, iota, lift, materialize, where

PANEL_WIDTHS = (64, 32, 16)
PER_WORD = 8
_BLOCK_COLUMNS = 128
_LEAST_SCALE = 2.0**-100
_GREATEST = {"e4m3": 448.0, "i8": 127.0, "e2m1": 6.0}


class Stored(NamedTuple):
    format: Format
    codes: Value
    scales: tuple[Value, ...]
    """Those of the groups, if the format has groups, and then those that apply after the whole sum."""
    depth: int
    columns: int
    """For `fp8/token`, which is stored as it is shaped, `depth` is the last axis and `columns` is 1."""


def panel_width(columns: int, widest: int = PANEL_WIDTHS[0]) -> int:
    """The widest that leaves no panel ragged, or that wastes little."""
    widths = (width for width in PANEL_WIDTHS if width <= widest)
    return next((w for w in widths if -columns % w == 0 or columns >= 16 * w), PANEL_WIDTHS[-1])


def padded(x: Value, axis: int, multiple: int) -> Value:
    extra = -int(x.shape[axis]) % multiple
    return pad(x, [(0, extra * (each == axis % x.ndim)) for each in range(x.ndim)]) if extra else x


def leading(x: Value, extents: Sequence[Index | int]) -> Value:
    """`x` with its last axes cut down to `extents`."""
    shape = (*x.shape[: x.ndim - len(extents)], *extents)
    return strided_slice(x, [0] * x.ndim, shape, [1] * x.ndim)


def _rounded_up(scale: Value, digits: int) -> Value:
    """The nearest number that is no smaller in size, and has `digits` significant bits."""
    dropped = (1 << 24 - digits) - 1
    bits = bitcast(scale, DType.I32) + dropped & ~dropped
    return where(isfinite(scale), bitcast(bits, DType.F32), scale)


def _scale_for(x: Value, axes: Sequence[int], greatest: float, digits: int) -> Value:
    """Enough to bring `x` within `greatest` along `axes`."""
    return _rounded_up(apply("max", reduce("max", abs(x), axes, True) / greatest, _LEAST_SCALE), digits)


def _int4_scale(x: Value) -> Value:
    """Codes run from -8 to 7, so the scale takes the sign that gives the larger side the longer run."""
    above, below = reduce("max", x, -2, True), -reduce("min", x, -2, True)
    size = apply("max", apply("max", above, below) / 8, apply("min", above, below) / 7)
    size = _rounded_up(apply("max", size, _LEAST_SCALE), 5)
    return where(above > below, -size, size)


def _block_scale(x: Value) -> Value:
    """A power of two, which costs a float nothing. Each panel of a block has its own copy."""
    *batch, panels, groups, _, width = x.shape
    sharing = _BLOCK_COLUMNS // int(width)
    largest = padded(reduce("max", abs(x), (-2, -1)), -2, sharing)
    scale = _scale_for(
        reshape(largest, (*batch, largest.shape[-2] // sharing, sharing, groups)), [-2], 448.0, 1
    )
    spread = reshape(repeat(scale, sharing, len(batch) + 1), largest.shape)
    return reshape(leading(spread, (panels, groups)), (*batch, panels, groups, 1, 1))


def _scales(x: Value, form: Format) -> list[Value]:
    """For `x[panel, group, row, column]`, in the types that they are stored in."""
    everything = (-4, -3, -2, -1)
    if form.extent == "none":
        return []
    if not form.is_grouped:
        return [
            _scale_for(x, everything if form.extent == "tensor" else (-3, -2), _GREATEST[form.element], 16)
        ]
    if form.extent == "block":
        return [lift(_block_scale(x), form.scale)]
    if form.element != "e2m1":
        return [lift(_int4_scale(x) if form.element == "int4" else _scale_for(x, [-2], 127.0, 8), form.scale)]
    largest = materialize(reduce("max", abs(x), -2, True))
    if form.has_tensor_scale:
        outer = _scale_for(largest, everything, 6.0 * 448.0, 16)
        return [lift(apply("min", largest / (6.0 * outer), 448.0), form.scale), outer]
    # As the OCP Microscaling specification has it: the greatest element keeps e2m1's greatest exponent.
    exponent = apply("shr", bitcast(largest, DType.I32), 23) & 0xFF
    return [lift(where(exponent < 0xFF, apply("max", exponent - 2, 1), 0xFF), form.scale)]


def scale_value(scale: Value) -> Value:
    if scale.dtype is DType.U8:
        return bitcast(apply("shl", lift(scale, DType.U32), 23), DType.F32)
    return lift(scale, DType.F32)


def _e2m1_codes(x: Value) -> Value:
    """Of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, the nearest; a tie goes to the even code."""
    size = apply("min", abs(x), 6.0)
    code = where(size < 4, apply("rint", size) + 2, apply("rint", size / 2) + 4)
    code = where(size < 2, apply("rint", 2 * size), code)
    return lift(lift(code, DType.I32), DType.U32) | where(signbit(x), lift(8, DType.U32), 0)


def _codes(x: Value, element: str) -> Value:
    if element == "e2m1":
        return _e2m1_codes(x)
    if element == "int4":
        return lift(lift(clip(apply("rint", x), -8.0, 7.0) + 8.0, DType.I32), DType.U32) & 15
    return lift(apply("rint", x) if element == "i8" else x, DType(element))


def pack(codes: Value) -> Value:
    """4-bit codes `[..., row, column]` as words."""
    *outer, rows, width = codes.shape
    nibbles = reshape(lift(codes, DType.U32), (*outer, rows // PER_WORD, PER_WORD, width))
    places = lift(iota(nibbles.shape, 4 * coordinates(nibbles.ndim)[-2]), DType.U32)
    return reduce("or", apply("shl", nibbles, places), -2)


def encode(matrix: Value, form: Format, widest: int = PANEL_WIDTHS[0]) -> Stored:
    """Each element becomes the nearest that its scale allows. NaN or infinity spoils all that share one."""
    if form.extent == "token":
        x = lift(matrix, DType.F32)
        scale = _scale_for(x, [-1], 448.0, 16)
        return Stored(form, materialize(lift(x / scale, DType.E4M3)), (scale,), int(x.shape[-1]), 1)
    *batch, depth, columns = matrix.shape
    width = panel_width(int(columns), widest)
    x = padded(padded(matrix, -1, width), -2, form.group if form.is_grouped else 1)
    rows, panels = x.shape[-2], x.shape[-1] // width
    x = moveaxis(reshape(x, (*batch, rows, panels, width)), -2, -3)
    if form.extent == "none":
        return Stored(form, lift(x, DType(form.element)), (), int(depth), int(columns))
    group = form.group if form.is_grouped else rows
    groups = rows // form.group if form.is_grouped else 1
    x = reshape(lift(x, DType.F32), (*batch, panels, groups, group, width))
    scales = [materialize(scale) for scale in _scales(x, form)]
    divisor = scale_value(scales[0])
    if form.has_tensor_scale:
        divisor = where(apply("eq", divisor, 0.0), 1.0, divisor) * scales[1]
    codes = reshape(_codes(x / divisor, form.element), (*batch, panels, rows, width))
    kept = tuple(reshape(scale, (*scale.shape[:-2], scale.shape[-1])) for scale in scales)
    return Stored(form, pack(codes) if form.is_packed else codes, kept, int(depth), int(columns))


def _int4_values(words: Value, nibble: Index) -> Value:
    """A code stays where it is in its half of the word, under the exponent that makes its last bit worth 1.

    That is one logical instruction and one subtraction, and a shift for every fourth code.
    """

    def constant(value: Index) -> Value:
        return lift(iota(words.shape, value), DType.U32)

    place = nibble % 4 * 4
    half, shift = apply("shr", words, constant(nibble // 4 * 16)), constant(place)
    exponent = constant((150 - place) * (1 << 23))
    offset = bitcast(exponent | apply("shl", 8, shift), DType.F32)
    return bitcast(half & apply("shl", 15, shift) | exponent, DType.F32) - offset


def _e2m1_values(words: Value, nibble: Index) -> Value:
    top = apply("shl", words, lift(iota(words.shape, 28 - 4 * nibble), DType.U32))
    # Under this exponent a code is worth 4 times its value, but for the two subnormals: 2 and 3 for 0 and 2.
    normal = apply("shr", top, 6) & 7 << 22 | 128 << 23
    twice = bitcast(normal + (1 << 23), DType.F32)
    size = apply("min", normal, bitcast(twice - 4.0, DType.U32))
    return bitcast(size | top & 1 << 31, DType.F32) * 0.25


def code_values(stored: Stored) -> Value:
    """`[..., panel, row, column]`, before any scale, in a type that holds them."""
    if not stored.format.is_packed:
        return stored.codes
    words = repeat(stored.codes, PER_WORD, stored.codes.ndim - 2)
    nibble = coordinates(words.ndim)[-2] % PER_WORD
    return (_int4_values if stored.format.element == "int4" else _e2m1_values)(words, nibble)


def group_values(stored: Stored) -> Value:
    """The codes, times their groups' scales if there are such."""
    codes = code_values(stored)
    if not stored.format.is_grouped:
        return codes
    scales = repeat(scale_value(stored.scales[0]), stored.format.group, codes.ndim - 2)
    return lift(codes, DType.F32) * broadcast_to(scales, codes.shape)


def outer_scales(stored: Stored) -> tuple[Value, ...]:
    return stored.scales[stored.format.is_grouped :]


def decode(stored: Stored) -> Value:
    """The exact values, in f32."""
    values = lift(group_values(stored), DType.F32)
    for scale in outer_scales(stored):
        values *= scale
    if stored.format.extent == "token":
        return values
    *batch, panels, rows, width = values.shape
    matrix = reshape(moveaxis(values, -3, -2), (*batch, rows, panels * width))
    return leading(matrix, (stored.depth, stored.columns))
