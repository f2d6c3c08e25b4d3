"""Fourier transforms, as products with their matrices in f64: n * n work for a length of n."""

from __future__ import annotations

import math

import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects import tolk
from tolk_mlir.onnx.known import fixed
from tolk_mlir.onnx.operators.registry import Known, converts, element_type, floats, integer, size
from tolk_mlir.onnx.operators.shapes import along
from tolk_mlir.ops.elementwise import clip
from tolk_mlir.ops.movement import axis_of, moveaxis, placed, stack, window
from tolk_mlir.ops.products import matmul
from tolk_mlir.ops.reductions import number
from tolk_mlir.ops.values import Value, apply, constant, iota, lift, where


def _transform(x: Value, length: Index, inverse: bool, onesided: bool) -> Value:
    """Along the last axis but one. The last has the real part, and perhaps the imaginary one."""
    half, is_real_result = length // 2 + 1, inverse and onesided
    shape = (half, length) if is_real_result else (length, half if onesided else length)
    parts = [placed(along(x, -1, part), [0], shape[:1]) for part in range(fixed(x.shape[-1]))]
    source, target = tolk.coordinates(2)
    turns = lift(iota(shape, source * target % length), DType.F64) / lift(number(length), DType.F64)
    angle = turns * (2 * math.pi if inverse else -2 * math.pi)
    cosine, sine = apply("cos", angle), apply("sin", angle)
    if is_real_result:
        # Each bin also stands for its mirror image, unless it is its own.
        is_paired = iota((half, 1), source * 2 % length) > 0
        parts = [part * where(along(is_paired, 1, 0), 2.0, lift(1.0, DType.F64)) for part in parts]
    real, imaginary = matmul(parts[0], cosine), matmul(parts[0], sine)
    if len(parts) == 2:
        real, imaginary = real - matmul(parts[1], sine), imaginary + matmul(parts[1], cosine)
    result = stack([real] if is_real_result else [real, imaginary], -1)
    return result / lift(number(length), DType.F64) if inverse else result


@converts("DFT")
def _dft(
    x: Value, length: Value | None = None, axis: Known | None = None, *, inverse: int, onesided: int
) -> Value:
    chosen = axis_of(-2 if axis is None else integer(axis), x.ndim)
    usual = 2 * (x.shape[chosen] - 1) if inverse and onesided else x.shape[chosen]
    signal = moveaxis(lift(x, DType.F64), chosen, -2)
    result = _transform(signal, usual if length is None else size(length), bool(inverse), bool(onesided))
    return lift(moveaxis(result, -2, chosen), x.dtype)


@converts("STFT")
def _stft(
    x: Value, step: Value, weights: Value | None = None, length: Value | None = None, *, onesided: int
) -> Value:
    count = size(length) if length is not None else x.shape[1] if weights is None else weights.shape[0]
    frames = window(lift(x, DType.F64), [1], [count], [integer(step)])
    frames = frames if weights is None else frames * lift(weights, DType.F64)
    return lift(_transform(moveaxis(frames, -1, -2), count, False, bool(onesided)), x.dtype)


@converts("MelWeightMatrix")
def _mel_weights(
    bands: Value, length: Value, rate: Value, low: Value, high: Value, output_datatype: int
) -> Value:
    """Triangles whose corners are evenly spaced in mels, and rounded down to bins."""
    first, last = (math.log1p(floats(edge)[0] / 700) for edge in (low, high))
    hertz = 700 * np.expm1(np.linspace(first, last, integer(bands) + 2, endpoint=False))
    corners = (integer(length) + 1) * hertz // integer(rate)
    left, center, right = (constant(corners[start : len(corners) - 2 + start]) for start in range(3))
    bins = lift(iota((integer(length) // 2 + 1, 1)), DType.F64)
    slopes = where(bins < center, (bins - left) / (center - left), (right - bins) / (right - center))
    return lift(where(apply("eq", bins, center), 1.0, clip(slopes, 0.0)), element_type(output_datatype))
