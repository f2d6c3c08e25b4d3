"""Kinds of fault that tensor compilers are known for, at sizes that span many vectors, tiles and threads."""

import mmap
import os
import signal

import numpy as np
import pytest
from helpers import check, normal
from numpy.testing import assert_array_equal

import tolk_mlir as tk

INF, NAN = np.inf, np.nan


def f32(*values):
    return np.array(values, np.float32)


@pytest.fixture(params=["once", "many"])
def copies(request, device):
    """How often a small case is repeated. A simulated GPU is too slow for as many as real devices take."""
    return 1 if request.param == "once" else 331 if device.startswith("sim") else 100_003


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_max_keeps_nan(copies, device):
    compiled = tk.jit(lambda x: (x.max(), x.argmax(), x.min(), x.argmin()), device=device)
    assert_array_equal(compiled(np.tile(f32(2, NAN, 7, NAN), copies)), [NAN, 1, NAN, 1])
    for place in (0, 2 * copies, 4 * copies - 1):
        x = normal(4 * copies)
        x[place] = NAN
        assert_array_equal(compiled(x), [NAN, place, NAN, place])


def test_masked_rows_in_a_softmax(copies, device):
    rows = np.repeat(f32([-INF, -INF, 3, 3], [-INF] * 4), copies, 1)
    share = np.float32(0.5) / copies
    expected = np.repeat(f32([0, 0, share, share], [NAN] * 4), copies, 1)
    np.testing.assert_allclose(tk.jit(softmax, device=device)(rows), expected, rtol=2**-22)


@pytest.mark.parametrize("keys", [4, 1028])
def test_masked_rows_in_attention(keys, device):
    bias = np.tile(np.repeat(f32([-INF, -INF, 3, 3], [-INF] * 4), keys // 4, 1), (9, 1))
    q, k, v = np.zeros((18, 16), np.float32), normal(keys, 16), np.full((keys, 16), 2, np.float32)
    plain = tk.jit(lambda q, k, v, bias: softmax(q @ k.T + bias) @ v, device=device)(q, k, v, bias)
    fused = tk.jit(tk.nn.scaled_dot_product_attention, device=device)(q, k, v, bias)
    np.testing.assert_allclose(plain, np.tile(f32([2], [NAN]), (9, 16)), rtol=2**-22)
    np.testing.assert_allclose(fused, np.tile(f32([2], [0]), (9, 16)), rtol=2**-22)


def test_variance_takes_two_passes(device):
    variance, row = tk.jit(lambda x, axis: x.var(axis), device=device), f32(29999, 30000, 30001, 30000)
    assert variance(row, None) == 0.5
    # Up to 512 elements every partial sum is an integer that f32 holds, so any order gives the exact mean.
    many = np.tile(row, (67, 128))
    assert_array_equal(variance(many, 1), 0.5)
    assert_array_equal(variance(many.T.copy(), 0), 0.5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_accumulate_in_f32(dtype, device):
    compiled = tk.jit(lambda x: (x.mean(), x.mean(0), x.var(), (x / 40).sum(0)), device=device)
    for result, expected in zip(compiled(np.full((4096, 19), 40, dtype)), (40, 40, 0, 4096), strict=True):
        assert result.dtype == dtype
        assert (result == expected).all()


def test_integer_identities_are_not_applied_to_floats(copies, device):
    x = np.tile(f32(INF, NAN, -4), copies)
    zeroed, cancelled, negative = tk.jit(lambda x: (x * 0, x - x, x * 0 + 0), device=device)(x)
    assert_array_equal([zeroed, cancelled], [np.tile([NAN, NAN, 0], copies)] * 2)
    assert np.signbit(zeroed[2::3]).all()
    assert not np.signbit(negative[2::3]).any()


def test_no_fma_breaks_a_cancellation(copies, device):
    result = tk.jit(lambda x: softmax(x * np.float32(0.3)), device=device)(np.tile(f32(7e10, 1), (copies, 1)))
    assert_array_equal(result, np.tile([1, 0], (copies, 1)))


def test_a_cast_pair_stays(copies, device):
    compiled = tk.jit(lambda x: x.astype(np.float16).astype(np.float32), device=device)
    assert_array_equal(compiled(np.tile(f32(2049, 1e5), copies)), np.tile([2048, INF], copies))


def test_sine_of_a_large_argument(copies, device):
    result = tk.jit(np.sin, device=device)(np.full(copies, 1e22))
    np.testing.assert_array_max_ulp(result, np.full(copies, -0.8522008497671888), 4)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.float32])
def test_division_rounds_down(dtype, copies, device):
    x, y = (np.tile(np.array(values, dtype), copies) for values in ([-9, 9, -9], [4, -4, -4]))
    results = tk.jit(lambda x, y: (x // y, x % y, x // 4, x % -4), device=device)(x, y)
    assert_array_equal(results, np.tile([[-3, -3, 2], [3, -3, -1], [-3, 2, -3], [-1, -3, -1]], copies))


def test_division_does_not_trap(copies, device):
    x, y = (np.tile(np.int32(values), copies) for values in ([8, -(2**31), 9], [0, -1, 2]))
    results = tk.jit(lambda x, y: (x // y, x % y), device=device)(x, y)
    assert_array_equal(results, np.tile([[0, -(2**31), 4], [0, 0, 1]], copies))


def test_offsets_beyond_32_bits():
    def corner(x, row):
        x[49999, 8] = x[49999, 7] + 1
        return x[49999, 7], x[row, 7], x[-2:].sum(), x[49990:, 7].max()

    # Only the pages that are touched take memory.
    flat = np.frombuffer(mmap.mmap(-1, 50000 * 50000, flags=mmap.MAP_PRIVATE), np.int8)
    flat[2499950007] = 5
    assert tk.jit(corner)(flat.reshape(50000, 50000), np.array(49999)) == (5, 5, 11, 5)
    assert flat[2499950008] == 6


@pytest.mark.parametrize("shape", [(2, 3), (301, 257)])
def test_an_empty_contraction(shape, device):
    result = tk.jit(lambda x, y: x @ y + 1, device=device)(np.ones((shape[0], 0)), np.ones((0, shape[1])))
    assert_array_equal(result, np.ones(shape), strict=True)


def test_padding_keeps_its_place(copies, device):
    compiled = tk.jit(lambda x: (np.pad(np.exp(x), 1), np.exp(np.pad(x, 1))), device=device)
    after, before = compiled(np.zeros(2 * copies, np.float32))
    assert_array_equal(after, [0, *[1] * 2 * copies, 0])
    assert_array_equal(before, 1)


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
@pytest.mark.parametrize("dynamic", [None, {"out": {0: "n"}, "x": {0: "n"}}], ids=["static", "dynamic"])
def test_a_tail_writes_only_its_own_bytes(dtype, dynamic, device):
    compiled = tk.jit(lambda out, x: np.add(x, 1, out=out).shape, device=device, dynamic=dynamic)
    for size in (1, 7, 9, 15, 17, 31, 33, 65, 1009):
        around = np.full(size + 256, 77, dtype)
        compiled(around[128:-128], np.ones(size, dtype))
        assert_array_equal(around, [77] * 128 + [2] * size + [77] * 128)


def test_an_update_does_not_read_its_own_writes(copies, device):
    def update(x):
        x += x[::-1]

    def shift(x):
        x[1:] = x[:-1]

    x, y = np.tile(f32(1, 2, 4, 8), copies), np.arange(4 * copies)
    tk.jit(update, device=device)(x), tk.jit(shift, device=device)(y)
    assert_array_equal(x, np.tile([9, 6, 6, 9], copies))
    assert_array_equal(y, np.maximum(np.arange(4 * copies) - 1, 0))


@pytest.mark.parametrize("blocks", [1, 2, 3, 6])
def test_each_block_of_a_product_counts_once(blocks, device):
    x = np.repeat(np.arange(1, blocks + 1, dtype=np.float32), 256) * np.ones((70, 1), np.float32)
    exact = 256 * sum(block * block for block in range(1, blocks + 1))
    assert_array_equal(tk.jit(np.matmul, device=device)(x, x.T.copy()), exact)


def test_strides_and_alignment_are_not_assumed(device):
    size = 67
    compiled, x = tk.jit(lambda x: x * 2 + x.max(0), device=device), normal(size + 1, size)
    unaligned = np.frombuffer(b"\0" + x[:size].tobytes(), np.float32, offset=1).reshape(size, size)
    dense = x[:size]
    for view in (
        dense,
        dense,
        dense.T,
        dense[::-1],
        x[1:],
        np.broadcast_to(x[0], dense.shape),
        unaligned,
        dense,
    ):
        assert_array_equal(compiled(view), view * 2 + view.max(0))


def test_an_earlier_result_is_not_overwritten(copies, device):
    compiled = tk.jit(lambda x: x * 2, device=device)
    results = [compiled(np.full(copies, k, np.float32))[-1:] for k in (1, 2, 3)]
    assert_array_equal(results, [[2], [4], [6]])


def test_a_size_is_not_frozen(device):
    def function(x):
        return x * x.shape[0] + x.sum() + x[::-1]

    compiled, programs = tk.jit(function, device=device, dynamic={"x": {0: "n"}}), set()
    for size in (3, 5, 1, 0, 7, 4099):
        x = np.arange(size)
        assert_array_equal(compiled(x), function(x), strict=True)
        programs.add(compiled.lower(x))
    assert len(programs) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_after_the_pool_has_started():
    x = normal(512, 1024)
    compiled = check(softmax, x)
    expected = compiled(x)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            os._exit(int(not np.array_equal(compiled(x), expected)))
        finally:
            os._exit(2)
    assert_array_equal(compiled(x), expected)
    assert os.waitpid(child, 0)[1] == 0
