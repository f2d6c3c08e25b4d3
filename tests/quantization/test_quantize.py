"""`tk.quantize`: what each format stores, and products with it."""

import ml_dtypes
import numpy as np
import pytest
from helpers import normal

import tolk_mlir as tk
from tolk_mlir.algebra.formats import FORMATS
from tolk_mlir.outcome import TolkError
from tolk_mlir.runtime.binding import Binder

BF16 = ml_dtypes.bfloat16
WEIGHTS = [name for name in FORMATS if name != "fp8/token"]
SCALED = {
    # Bits for each weight, and the greatest error as a part of the largest magnitude that shares its scale.
    "fp8/tensor": (8.01, 1 / 27, (256, 256)),
    "fp8/channel": (8.13, 1 / 27, (256, 1)),
    "fp8/block128x128": (8.01, 1 / 16, (128, 128)),
    "int8/channel": (8.13, 1 / 253, (256, 1)),
    "int8/g32": (8.5, 1 / 252, (32, 1)),
    "int4/g32": (4.5, 1 / 13, (32, 1)),
    "mxfp4/g32": (4.25, 1 / 4, (32, 1)),
    "nvfp4/g16": (4.51, 1 / 5.5, (16, 1)),
}


def product(x, w):
    return x @ w


def assert_product(actual, x, w):
    """Within the bound of an f32 sum of exact products, and one rounding to the result's type."""
    x, w = (np.asarray(each.dequantize() if hasattr(each, "codes") else each, np.float64) for each in (x, w))
    exact = x @ w
    bound = (x.shape[-1] + 3) * 2.0**-24 * (abs(x) @ abs(w))
    bound += (abs(exact) + bound) * float(ml_dtypes.finfo(actual.dtype).eps) / 2
    assert actual.shape == exact.shape
    assert (abs(actual.astype(np.float64) - exact) <= bound).all()


@pytest.mark.parametrize("name", SCALED)
def test_size_and_error(name):
    bits, error, (rows, columns) = SCALED[name]
    blocks = normal(256 // rows, rows, 256 // columns, columns)
    blocks *= np.exp(normal(256 // rows, 1, 256 // columns, 1, seed=1))
    q = tk.quantize(blocks.reshape(256, 256), name)
    assert q.shape == (256, 256) and 8 * q.nbytes <= bits * 256 * 256
    off = abs(q.dequantize().reshape(blocks.shape) - blocks)
    assert (off <= error * abs(blocks).max((1, 3), keepdims=True)).all()
    assert not tk.quantize(np.zeros((256, 256), np.float32), name).dequantize().any()


def test_mxfp4_is_the_specified_format():
    w = normal(64, 16) * 100
    groups = w.reshape(2, 32, 16)
    scale = 2 ** (np.floor(np.log2(abs(groups).max(1, keepdims=True))) - 2)
    expected = np.clip(groups / scale, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scale
    np.testing.assert_array_equal(tk.quantize(w, "mxfp4/g32").dequantize(), expected.reshape(w.shape))


def test_every_4_bit_code_survives():
    integers = np.resize(np.arange(-8, 8, dtype=np.float32), (16, 32)).T
    np.testing.assert_array_equal(tk.quantize(integers, "int4/g32").dequantize(), integers)
    floats = np.resize(np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn), (16, 32)).T.astype(
        np.float32
    )
    assert tk.quantize(floats, "mxfp4/g32").dequantize().tobytes() == floats.tobytes()


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("rows, dtype", [(1, np.float32), (3, BF16), (40, BF16)])
def test_product_is_one_kernel_and_exact(name, rows, dtype, device):
    x, q = normal(rows, 256, dtype=dtype), tk.quantize(normal(256, 128, seed=1), name)
    function = tk.jit(product, device=device)
    y = function(x, q)
    assert y.dtype == dtype and len(function.lower(x, q).kernels) == 1
    assert_product(y, x, q)


@pytest.mark.parametrize("name", ["int4/g32", "int8/channel", "fp8/block128x128"])
@pytest.mark.parametrize(
    "left, right",
    [((70,), (70, 5)), ((2, 9, 70), (70, 150)), ((3, 1, 2, 70), (2, 70, 33)), ((70,), (2, 70, 33))],
)
def test_ragged_and_batched(name, left, right, device):
    x, q = normal(*left), tk.quantize(normal(*right, seed=1), name)
    assert_product(tk.jit(product, device=device)(x, q), x, q)


@pytest.mark.parametrize("rows", [1, 5, 64])
@pytest.mark.parametrize("name", ["plain", "int4/g32"])
@pytest.mark.parametrize("stage", [True, False])
def test_weights_are_never_expanded(rows, name, stage):
    w = normal(512, 1024)
    x, q = normal(rows, 512), w.astype(BF16) if name == "plain" else tk.quantize(w, name)
    with tk.settings.context(STAGE=stage):
        function = tk.jit(lambda x, w: (x + 1) @ w)
        arrays = [x, q] if name == "plain" else [x, q.codes, *q.scales]
        assert Binder(function.lower(x, q).program).bind(arrays).arena <= 2 * x.nbytes
        assert_product(function(x, q), x + 1, q)


def test_symbolic_rows_closures_and_eager_products():
    q = tk.quantize(normal(96, 64), "int4/g32")
    function = tk.jit(lambda x: x @ q, dynamic={"x": {0: "n"}})
    assert len(function.lower(normal(5, 96, dtype=np.float16)).kernels) == 1
    for rows in (0, 1, 13):
        assert_product(function(x := normal(rows, 96, dtype=np.float16)), x, q)
    q = tk.quantize(normal(96, 32, seed=1), "int8/g32")
    assert_product(function(x), x, q)
    assert_product(x @ q, x, q)
    assert (np.ones(96, np.int8) @ q).dtype == np.float32 and (np.ones(96) @ q).dtype == np.float64


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("name", ["fp8/channel", "fp8/block128x128", None])
def test_activations_quantised_by_token(rows, name, device):
    x, w = normal(rows, 128) * np.arange(1, rows + 1, dtype=np.float32)[:, None] ** 3, normal(128, 64)
    w, q = tk.quantize(w, name) if name else w, tk.quantize(x, "fp8/token")
    assert (abs(q.dequantize() - x) <= abs(x).max(-1, keepdims=True) / 27).all()
    assert_product(tk.jit(product, device=device)(q, w), q, w)
    assert_product(tk.jit(lambda x, w: tk.quantize(x, "fp8/token") @ w, device=device)(x, w), q, w)


def test_only_the_chosen_matrices_are_read(device):
    x, q, chosen = (
        normal(3, 1, 1, 64),
        tk.quantize(normal(5, 64, 64), "int4/g32"),
        np.array([[0, 4], [2, 2], [-1, 1]]),
    )
    function = tk.jit(lambda x, w, chosen: x @ w[chosen], device=device)
    temporaries = [
        line for line in function.lower(x, q, chosen).text("kernel").splitlines() if "alloc" in line
    ]
    assert temporaries and not any(" : u32" in line or " : bf16" in line for line in temporaries)
    assert sum(" : f32" in line for line in temporaries) == 1
    assert_product(function(x, q, chosen), x, q.dequantize()[chosen])
    with pytest.raises(IndexError):
        function(x, q, chosen + 1)


def test_refusals():
    w = normal(32, 16)
    q = tk.quantize(w, "int4/g32")
    with pytest.raises(TolkError, match="the formats are"):
        tk.quantize(w, "int3")
    with pytest.raises(TolkError, match="2 last axes"):
        tk.quantize(w[0], "int4/g32")
    for name in SCALED:
        for bad in (np.nan, np.inf):
            with pytest.raises(TolkError, match="cannot hold"):
                tk.quantize(np.where(np.eye(32, 16), np.float32(bad), w), name)
    with pytest.raises(ValueError, match="mismatch"):
        w @ q
    with pytest.raises(ValueError, match="on the right"):
        q @ w.T
    with pytest.raises(IndexError, match="leading axes"):
        q[0]
    with pytest.raises(TypeError, match="dequantize"):
        np.asarray(q)
