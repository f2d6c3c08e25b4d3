"""Conversions agree with ml_dtypes for every 8- and 16-bit pattern, and fp8 works as a dtype."""

import ml_dtypes
import numpy as np
import pytest
from helpers import check, normal

import tolk_mlir as tk

FP8 = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
NARROW = [*FP8, np.float16, ml_dtypes.bfloat16]
FLOATS = [*NARROW, np.float32, np.float64]


def every(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


@np.errstate(all="ignore")
def assert_converts(x, targets, device):
    results = tk.jit(lambda x: [x.astype(each) for each in targets], device=device)(x)
    for actual, target in zip(results, targets, strict=True):
        # Every source here is exact in f32, and ml_dtypes lacks some direct casts.
        expected, bits = x.astype(np.float32).astype(target), f"u{actual.itemsize}"
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), ~numbers, str(actual.dtype))
        np.testing.assert_array_equal(
            actual.view(bits)[numbers], expected.view(bits)[numbers], str(actual.dtype)
        )


@pytest.mark.parametrize("dtype", [*NARROW, np.int8, np.uint8, np.int16, np.uint16])
def test_every_pattern_converts(dtype, device):
    assert_converts(every(dtype), FLOATS, device)


@pytest.mark.parametrize("dtype", NARROW)
@np.errstate(all="ignore")
def test_f32_rounds_at_every_tie(dtype, device):
    values = np.unique(every(dtype).astype(np.float64))
    values = values[np.isfinite(values)]
    beyond = 2 * values[-1] - values[-2]
    values = np.concatenate([[-beyond], values, [beyond]])
    ties = ((values[1:] + values[:-1]) / 2).astype(np.float32)
    assert_converts(
        np.concatenate([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)]), [dtype], device
    )


@pytest.mark.parametrize("dtype", FP8)
def test_arithmetic_is_rounded_at_each_edge(dtype, device):
    x = every(dtype)
    check(
        lambda a, b: (a * b + a, np.maximum(a, b), a < b, np.isfinite(a)), x[:, None], x[::5], device=device
    )


@pytest.mark.parametrize("dtype", FP8)
def test_reductions_products_and_sorts(dtype, device):
    def function(a, b):
        return a @ b, a.sum(0), a.max(1), a.argmin(1), np.sort(a[0]), np.pad(a, 1, constant_values=3)

    check(function, normal(20, 48, dtype=dtype), normal(48, 40, dtype=dtype, seed=1), device=device)
