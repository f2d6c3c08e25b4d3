"""Resizing, and the operators that sample an image at computed points."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from functools import reduce as fold
from typing import Any

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects import tolk
from tolk_mlir.onnx.known import fixed
from tolk_mlir.onnx.operators.layers import per_channel
from tolk_mlir.onnx.operators.reductions import real
from tolk_mlir.onnx.operators.registry import Known, choice, converts, floats, sizes, version
from tolk_mlir.onnx.operators.shapes import along
from tolk_mlir.onnx.operators.windows import Window
from tolk_mlir.ops import sampling
from tolk_mlir.ops.elementwise import clip
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.movement import axes_of, expand_dims, moveaxis, repeat, reshape
from tolk_mlir.ops.products import contract
from tolk_mlir.ops.reductions import mean, number, reduce
from tolk_mlir.ops.values import Value, apply, iota, lift, where

_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda position: apply("ceil", position - 0.5),
    "round_prefer_ceil": lambda position: apply("floor", position + 0.5),
    "floor": partial(apply, "floor"),
    "ceil": partial(apply, "ceil"),
}


def _float(size: Index) -> Value:
    return lift(number(size), DType.F64)


def _like(result: Value, x: Value) -> Value:
    if x.dtype.is_integer and result.dtype.is_float:
        result = clip(apply("rint", result), x.dtype.lowest, x.dtype.highest)
    return lift(result, x.dtype)


def _positions(
    transform: str, extent: Index, length: Index, scale: Fraction | None, region: Sequence[float]
) -> Value:
    """Where in the input each position of the result lies. With no scale, it is the ratio of the lengths."""
    place, old, new = lift(iota([length]), DType.F64), _float(extent), _float(length)
    # With one division, a position that is a whole number is not rounded to just below it.
    above, below = (new, old) if scale is None else (float(scale.numerator), float(scale.denominator))
    centered = (place + 0.5) * below / above - 0.5
    match transform:
        case "half_pixel_symmetric":
            return old / 2 * (1 - new * below / (old * above)) + centered
        case "pytorch_half_pixel":
            return where(new > 1, centered, 0.0)
        case "align_corners":
            return where(new > 1, place * (old - 1) / (new - 1), 0.0)
        case "asymmetric":
            return place * below / above
        case "tf_half_pixel_for_nn":
            return (place + 0.5) * below / above
        case "tf_crop_and_resize":
            start, end = region
            covered = place * (end - start) * (old - 1) / (new - 1)
            return where(new > 1, covered, (end - start) * (old - 1) / 2) + start * (old - 1)
    return centered


def _targets(
    extents: Sequence[Index], scales: Known | None, lengths: Value | None, policy: str
) -> list[tuple[Index, Fraction | None]]:
    """The new length of each axis, and its scale unless that follows from the lengths."""
    choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    if lengths is None or lengths.size == 0:
        factors = [] if scales is None else floats(scales)
        if len(factors) != len(extents) or not all(0 < factor < math.inf for factor in factors):
            raise ValueError(f"it needs a size or a positive scale for each of {len(extents)} axes")
        ratios = map(Fraction, factors)
        return [(n * r.numerator // r.denominator, r) for n, r in zip(extents, ratios, strict=True)]
    pairs = list(zip(extents, sizes(lengths), strict=True))
    if policy == "stretch":
        return [
            (new, Fraction(int(new), int(old)) if new.is_constant and old.is_constant else None)
            for old, new in pairs
        ]
    scale = (min if policy == "not_larger" else max)(Fraction(fixed(new), fixed(old)) for old, new in pairs)
    return [(Index.of(int(scale * fixed(old) + Fraction(1, 2))), scale) for old in extents]


@converts("Resize")
def _resize(
    x: Value,
    roi: Value | None = None,
    scales: Known | None = None,
    lengths: Value | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str | None = None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    """The defaults are what the opsets that lack an attribute do."""
    transform, chosen = coordinate_transformation_mode, axes_of(axes, x.ndim)
    choice("mode", mode, ("nearest", "linear", "bilinear", "cubic"))
    choice("coordinate_transformation_mode", transform, _TRANSFORMS)
    choice("nearest_mode", nearest_mode, (None, *_ROUNDINGS))
    if version() < 11 and roi is not None:
        roi, scales = None, roi
    is_cropped = transform == "tf_crop_and_resize"
    regions = floats(roi) if is_cropped and roi is not None else [0.0] * len(chosen) + [1.0] * len(chosen)
    targets = _targets([x.shape[axis] for axis in chosen], scales, lengths, keep_aspect_ratio_policy)
    result = x if mode == "nearest" else real(x)
    for place, (axis, (length, scale)) in enumerate(zip(chosen, targets, strict=True)):
        extent, region = x.shape[axis], regions[place :: len(chosen)]
        if length == extent and scale in (1, None) and region == [0, 1]:
            continue
        positions = _positions(transform, extent, length, scale, region)
        if mode != "nearest":
            filter = sampling.cubic(cubic_coeff_a) if mode == "cubic" else sampling.LINEAR
            narrowing = min(float(scale or fixed(length) / fixed(extent)), 1.0) if antialias else 1.0
            result = sampling.resample(result, axis, positions, filter, narrowing, bool(exclude_outside))
        elif (
            scale and scale.denominator == 1 and transform == "asymmetric" and nearest_mode in (None, "floor")
        ):
            result = repeat(result, int(scale), axis)
        else:
            rounding = _ROUNDINGS[nearest_mode or ("ceil" if scale and scale < 1 else "floor")]
            result = sampling.take(result, axis, sampling.whole(rounding(positions)))
        if is_cropped:
            is_outside = expand_dims(
                (positions < 0) | (positions > _float(extent - 1)), range(1, x.ndim - axis)
            )
            result = where(is_outside, extrapolation_value, result)
    return _like(result, x)


@converts("Upsample")
def _upsample(
    x: Value,
    scales: Known | None = None,
    mode: str = "nearest",
    height_scale: float = 1,
    width_scale: float = 1,
) -> Value:
    return _resize(x, scales=[1, 1, height_scale, width_scale] if scales is None else scales, mode=mode)


def _batch_places(batch: Index, rank: int) -> Value:
    return iota([batch, *[1] * (rank - 1)])


@converts("GridSample")
def _grid_sample(x: Value, grid: Value, align_corners: int, mode: str, padding_mode: str) -> Value:
    filters = {"nearest": None, "linear": sampling.LINEAR, "cubic": sampling.cubic()}
    paddings = {"zeros": "zeros", "border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
    choice("mode", mode.removeprefix("bi"), list(filters))
    choice("padding_mode", padding_mode, list(paddings))
    filter, positions = filters[mode.removeprefix("bi")], []
    # The grid names the last axis first.
    for part, extent in zip(reversed(range(fixed(grid.shape[-1]))), x.shape[2:], strict=True):
        shifted = real(along(grid, -1, part)) + 1
        length = lift(number(extent), shifted.dtype)
        positions.append(shifted / 2 * (length - 1) if align_corners else (shifted * length - 1) / 2)
    pixels = moveaxis(real(x) if filter else x, 1, -1)
    batch = _batch_places(x.shape[0], grid.ndim - 1)
    return lift(
        moveaxis(sampling.sample(pixels, [batch], positions, filter, paddings[padding_mode]), -1, 1), x.dtype
    )


@converts("RoiAlign")
def _roi_align(
    x: Value,
    regions: Value,
    images: Value,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    choice("mode", mode, ("avg", "max"))
    choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel")
    )
    if sampling_ratio < 1:
        refuse("data-dependent shape", "with sampling_ratio=0, the number of samples depends on each region")
    is_shifted, positions, inside = coordinate_transformation_mode == "half_pixel", [], []
    corners = expand_dims(real(regions) * spatial_scale - 0.5 * is_shifted, (1, 2, 3, 4))
    shape, place = (output_height, output_width, sampling_ratio, sampling_ratio), tolk.coordinates(4)
    for axis in (0, 1):
        start, end = along(corners, -1, 1 - axis), along(corners, -1, 3 - axis)
        width = (end - start if is_shifted else clip(end - start, 1.0)) / (shape[axis] * sampling_ratio)
        count = lift(iota(shape, place[axis] * sampling_ratio + place[2 + axis]), start.dtype)
        position, extent = start + (count + 0.5) * width, lift(number(x.shape[2 + axis]), start.dtype)
        inside.append((position >= -1) & (position <= extent))
        positions.append(clip(position, 0.0, extent - 1))
    batch = expand_dims(images, (1, 2, 3, 4))
    terms = sampling.sample_terms(moveaxis(real(x), 1, -1), [batch], positions, sampling.LINEAR, "edge")
    samples = fold(partial(apply, "add" if mode == "avg" else "max"), terms)
    samples = where(expand_dims(inside[0] & inside[1], -1), samples, 0.0)
    return lift(
        moveaxis(mean(samples, (3, 4)) if mode == "avg" else reduce("max", samples, (3, 4)), -1, 1), x.dtype
    )


@converts("DeformConv")
def _deformable_convolution(
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    group: int = 1,
    offset_group: int = 1,
    **attributes: Any,
) -> Value:
    window = Window.of(weight, **attributes)
    (batch, channels, *extents), outputs, rank = x.shape, offsets.shape[2:], window.rank
    inner = (*window.kernel_shape, *outputs)
    moves = reshape(real(offsets), (batch, offset_group, *window.kernel_shape, rank, *outputs))
    place, positions = tolk.coordinates(2 * rank), []
    for axis in range(rank):
        regular = (
            place[axis] * window.dilations[axis]
            + place[rank + axis] * window.strides[axis]
            - window.pads[axis]
        )
        positions.append(lift(iota(inner, regular), moves.dtype) + along(moves, 2 + rank, axis))
    pixels = moveaxis(reshape(real(x), (batch, offset_group, channels // offset_group, *extents)), 2, -1)
    leading = [_batch_places(batch, 2 + 2 * rank), _batch_places(Index.of(offset_group), 1 + 2 * rank)]
    samples = sampling.sample(pixels, leading, positions, sampling.LINEAR, "zeros")
    if mask is not None:
        samples = samples * reshape(real(mask), (batch, offset_group, *inner, 1))
    depth = channels // group * math.prod(window.kernel_shape)
    columns = reshape(moveaxis(samples, -1, 2), (batch, group, depth, -1))
    total = contract([reshape(real(weight), (group, -1, depth)), columns], ["gfk", "ngkp"], "ngfp")
    total = reshape(total, (batch, weight.shape[0], *outputs))
    return lift(total if bias is None else total + per_channel(bias, total), x.dtype)
