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
@pytest.mark.parametrize("name", ["bf16", None])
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


def exactly(function, device, x, *weights):
    """Runs it on stored weights, and compares it with float64 on their exact values. Returns its text."""
    compiled, (quantized, exact) = tk.jit(function, device=device), zip(*weights, strict=True)
    with tk.settings.context(BEAM_STRICT_MODE=True):
        result, text = compiled(x, *quantized), compiled.lower(x, *quantized).text("kernel")
    np.testing.assert_array_equal(result, function(x.astype(np.float64), *exact).astype(x.dtype))
    return text


def sparse(rows, depth, dtype=BF16):
    """Two powers of two in each row, so that sums of any weights are exact in f32."""
    x = np.zeros((rows, depth), dtype)
    x[np.arange(rows), np.arange(rows) * 37 % depth] = 2
    x[np.arange(rows), -1 - np.arange(rows) * 11 % depth] -= 1
    return x


def varied(*shape, seed=0):
    """All of a like size, with every digit in use."""
    random = np.random.default_rng(seed)
    return (random.uniform(0.25, 1, shape) * random.choice([-1, 1], shape)).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "dtype", "rows", "depth", "columns"),
    [
        ("int4/g32", BF16, 8, 300, 128),
        ("int4/g32", np.float16, 2, 64, 40),
        ("int4/g32", BF16, 27, 320, 128),
        ("int8/g32", BF16, 5, 320, 192),
        ("int8/g32", BF16, 16, 96, 64),
        ("nvfp4/g16", BF16, 3, 48, 64),
        ("fp8/block128x128", BF16, 8, 256, 128),
        ("e4m3", np.float16, 8, 48, 8500),
        ("bf16", BF16, 8, 544, 128),
        ("f16", np.float16, 4, 64, 128),
    ],
)
def test_a_few_rows_decode_into_fragments(name, dtype, rows, depth, columns, gpu):
    w = varied(depth, columns)
    # The scale of a whole tensor would round the sums again.
    w[0, 0] = 6 * 448 / 2048 if name == "nvfp4/g16" else w[0, 0]
    text = exactly(lambda x, w: x @ w, gpu, sparse(rows, depth, dtype), stored(w, name))
    assert "mma(mma_" in text and "stage(" not in text


@pytest.mark.parametrize("name", ["int4/g32", "e5m2"])
def test_two_weights_of_computed_rows(name, gpu):
    weights = [stored(varied(96, 128, seed=seed), name) for seed in (1, 2)]
    text = exactly(lambda x, p, q: np.maximum(-x @ p, -x @ q), gpu, sparse(4, 96), *weights)
    assert text.count("kernel.contract") > 1 and "mma(mma_bf16)" in text


@pytest.mark.parametrize(
    ("name", "rows", "depth", "columns"),
    [
        ("int4/g32", 200, 96, 4480),
        ("int8/g32", 70, 448, 128),
        ("e4m3", 40, 72, 64),
        ("mxfp4/g32", 130, 64, 192),
    ],
)
def test_many_rows_take_the_decoded_weight_from_registers(name, rows, depth, columns, any_gpu):
    columns = min(columns, 192) if any_gpu == "sim:sm_80" else columns
    text = exactly(lambda x, w: x @ w, any_gpu, sparse(rows, depth), stored(varied(depth, columns), name))
    assert "mma_bf16)" in text and text.count("stage(") == (1 if "tma)" in text else 2)


def test_an_infinite_activation_meets_both_parts_of_a_weight(gpu):
    w, x = integers(32, 64), np.zeros((40, 32), BF16)
    w[0], x[:, 1] = 127, np.inf
    q, exact = stored(w, "int8/g32")
    with np.errstate(invalid="ignore"):
        expected = x.astype(np.float64) @ exact
    np.testing.assert_array_equal(tk.jit(matmul, device=gpu)(x, q).astype(np.float64), expected)
