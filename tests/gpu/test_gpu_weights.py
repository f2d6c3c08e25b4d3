"""The schedules that only large or several stored weights get."""

import numpy as np
import pytest
from gpu_cases import BF16, matmul
from helpers import check, normal

import tolk_mlir as tk

TALL_BLOCK = "warp 2 by 4, register 2, warp 4, register 2"


def integers(*shape, seed=0):
    """Small enough that every format holds them, and that their sums are exact."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def stored(w, name):
    q = tk.quantize(w, name)
    return q, q.dequantize().astype(np.float64)


@pytest.mark.parametrize("device", ["sim:sm_90a", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["bf16", "int4/g32", None])
def test_narrow_columns_take_tall_blocks(name, device, request):
    if device == "cuda":
        request.getfixturevalue("cuda")
    if name is None:
        lowered = check(matmul, normal(17000, 72, dtype=BF16), normal(72, 56, dtype=BF16), device=device)
    else:
        x, (q, exact) = integers(500, 96).astype(BF16), stored(integers(96, 2170, seed=1), name)
        function = tk.jit(matmul, device=device)
        np.testing.assert_array_equal(function(x, q), (x.astype(np.float64) @ exact).astype(BF16))
        lowered = function.lower(x, q)
    assert TALL_BLOCK in lowered.text("kernel")


@pytest.mark.parametrize("rows, columns", [(1, 16384), (1, 100), (5, 128)])
@pytest.mark.parametrize("name", ["bf16", "e4m3"])
def test_sums_cut_into_runs(name, rows, columns, gpu):
    x = integers(rows, 48)
    (p, first), (q, second) = (stored(integers(48, columns, seed=seed), name) for seed in (1, 2))
    function = tk.jit(lambda x, p, q: (x @ p) * (x @ q), device=gpu)
    np.testing.assert_array_equal(function(x, p, q), (x @ first) * (x @ second))
    assert columns % 64 or "run < 16" in function.lower(x, p, q).text("kernel")


def test_runs_of_a_chosen_matrix(gpu):
    x, (q, exact), chosen = (
        integers(3, 2, 64),
        stored(integers(5, 64, 64, seed=1), "e4m3"),
        np.array([4, 0, -2]),
    )
    function = tk.jit(lambda x, w, chosen: x @ w[chosen], device=gpu)
    np.testing.assert_array_equal(function(x, q, chosen), x @ exact[chosen])
