"""The sorting network and the merge sort, at the lengths and row counts where their layouts change."""

import numpy as np
import pytest

import tolk_mlir as tk


def data(shape, dtype):
    random = np.random.default_rng(sum(shape))
    if np.dtype(dtype).kind != "f":
        ends = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return random.choice(np.append(random.integers(*ends, 50, dtype, True), np.array(ends, dtype)), shape)
    special = random.choice([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1.0], shape)
    return np.where(random.random(shape) < 0.3, special, random.standard_normal(shape)).astype(dtype)


SHAPES = [(1,), (5,), (3, 9), (70, 24), (9, 300), (512,), (2, 3000), (0, 7)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_values_and_stable_positions(shape):
    x = data(shape, np.float32)
    values, stable, order = tk.jit(lambda x: (np.sort(x), np.sort(x, stable=True), np.argsort(x)))(x)
    np.testing.assert_array_equal(values, np.sort(x))
    assert (np.signbit(values) & (values == 0)).sum() == (np.signbit(x) & (x == 0)).sum()
    assert stable.tobytes() == np.sort(x, stable=True).tobytes()
    np.testing.assert_array_equal(order, np.argsort(x, stable=True))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, np.int64, np.uint64, np.float16, np.float64])
def test_every_kind_of_key(dtype):
    x = data((3, 21), dtype)
    values, order = tk.jit(lambda x, y: (np.sort(x), np.argsort(y)))(x, x)
    np.testing.assert_array_equal(values, np.sort(x))
    np.testing.assert_array_equal(order, np.argsort(x, stable=True))


@pytest.mark.parametrize(("length", "axis"), [(20, 0), (600, 0), (20, 1)])
def test_symbolic_sizes(length, axis):
    function = tk.jit(lambda x: np.sort(x), dynamic={"x": {axis: "n"}})
    for count in (2, 19):
        x = data((length, count) if axis else (count, length), np.int32)
        np.testing.assert_array_equal(function(x), np.sort(x))


def test_the_bounds_of_a_network_are_proved():
    x = data((2, 700), np.float32)
    with tk.settings.context(CHECK_OOB=True):
        np.testing.assert_array_equal(tk.jit(lambda x: np.sort(x, stable=True))(x), np.sort(x))
