"""What shares a kernel, what happens in place, and that the results are right either way."""

import numpy as np
import pytest
from helpers import check, normal

import tolk_mlir as tk
from tolk_mlir import settings
from tolk_mlir.artifact.program import Storage


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def layer_norm(x, w, b):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b


def residual_rms_norm(x, r, w):
    h = x + r
    return h, h / np.sqrt((h * h).mean(-1, keepdims=True) + 1e-6) * w


def linear_gelu(x, w, b):
    h = x @ w + b
    return 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h**3)))


def causal_attention(q, k, v):
    n = q.shape[-2]
    return softmax(np.where(np.tri(n, dtype=bool, like=q), q @ k.swapaxes(-1, -2) * 0.25, -np.inf)) @ v


def masked_attention(q, k, v, mask):
    return softmax(np.where(mask, (q * 0.25) @ k.swapaxes(-1, -2), -np.inf)) @ v


def multi_head(x):
    q, k, v = x.reshape(2, 70, 3, 4, 8).transpose(2, 0, 3, 1, 4)
    return causal_attention(q, k, v).transpose(0, 2, 1, 3).reshape(2, 70, 32)


def adam(p, g, m, v):
    m[...] = 0.9 * m + 0.1 * g
    v[...] = 0.99 * v + 0.01 * g * g
    p -= 0.01 * m / (np.sqrt(np.abs(v)) + 1e-8)


def stencil(x):
    down = x[:-2] + 2 * x[1:-1] + x[2:]
    return down[:, 2:] - down[:, :-2]


def arrays(*shapes):
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def temporaries(lowered):
    return [buffer for buffer in lowered.program.buffers if buffer.storage is Storage.TEMPORARY]


ONE_KERNEL = {
    "softmax": (softmax, arrays((70, 333))),
    "column softmax": (lambda x: softmax(x, 0), arrays((70, 333))),
    "layer norm": (layer_norm, arrays((3, 50, 200), (200,), (200,))),
    "residual and RMS norm": (residual_rms_norm, arrays((70, 333), (70, 333), (333,))),
    "linear and GELU": (linear_gelu, arrays((70, 50), (50, 133), (133,))),
    "causal attention": (causal_attention, arrays(*[(2, 150, 24)] * 3)),
    "masked attention": (
        masked_attention,
        [*arrays((2, 90, 24), (2, 150, 24), (2, 150, 9)), normal(90, 150) > -1],
    ),
    "heads split and merged": (multi_head, arrays((2, 70, 96))),
    "argmax": (lambda x: x.argmax(1), arrays((70, 333))),
    "views": (lambda x: np.pad(x.T[::-2], 2).reshape(-1) * 2, arrays((70, 33))),
    "separable stencil": (stencil, arrays((70, 133))),
    "optimiser step": (adam, arrays(*[(50, 70)] * 4)),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_and_no_temporary(name, device):
    function, inputs = ONE_KERNEL[name]
    lowered = check(function, *inputs, device=device)
    assert len(lowered.program.launches) == 1
    assert not temporaries(lowered)


@pytest.mark.parametrize("length", [1, 63, 130])
def test_symbolic_attention_is_one_kernel(length, device):
    dynamic = {name: {1: "n"} for name in "qkv"}
    inputs = arrays(*[(2, length, 16)] * 3)
    assert len(check(causal_attention, *inputs, device=device, dynamic=dynamic).kernels) == 1


def test_a_very_long_sum_is_two_kernels():
    assert len(check(lambda x: x.sum(), normal(1 << 20)).kernels) == 2


def test_a_norm_is_not_recomputed_inside_a_product_and_a_remark_says_so():
    lowered = check(lambda x, w: softmax(x) @ w, *arrays((300, 400), (400, 300)))
    assert len(lowered.kernels) == 2
    assert any("a matrix product reads it many times" in remark.message for remark in lowered.remarks)


def test_joined_heads_are_stored_as_the_next_product_reads_them(device):
    lowered = check(lambda x, w: multi_head(x) @ w, *arrays((2, 70, 96), (32, 40)), device=device)
    assert [buffer.shape for buffer in temporaries(lowered)] == [(2, 70, 4, 8)]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_a_depthwise_convolution_after_a_channel_shuffle_has_no_division(order, device):
    def layer(x, w):
        planes = x.transpose(np.argsort(order))
        shuffled = planes.reshape(1, 2, 20, 9, 9).swapaxes(1, 2).reshape(1, 40, 9, 9)
        return tk.nn.conv2d(shuffled, w, None, 1, 1, 1, 40).transpose(order)

    lowered = check(layer, normal(1, 40, 9, 9).transpose(order).copy(), normal(40, 1, 3, 3), device=device)
    assert "floordiv" not in lowered.text("kernel")


def test_equal_kernels_are_written_once():
    lowered = check(lambda x, w: np.tanh(np.tanh(np.tanh(x @ w) @ w) @ w), *arrays((64, 64), (64, 64)))
    assert (len(lowered.program.launches), len(lowered.kernels)) == (3, 1)


def test_updating_a_slice_touches_only_that_slice(device):
    def step(cache, row):
        cache[5] += row
        return cache[:6].sum(0)

    lowered = check(step, *arrays((1000, 16), (16,)), device=device)
    assert all(buffer.shape != (1000, 16) for buffer in temporaries(lowered))


def test_swapping_two_arguments(device):
    def swap(x, y):
        old = x.copy()
        x[...] = y
        y[...] = old

    check(swap, *arrays((100,), (100,)), device=device)


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def chain(x):
        for step in range(700):
            x = x * 0.5 + step
        return x

    assert 1 < len(check(chain, normal(40)).program.launches) < 30


def test_the_number_of_buffers_can_be_bounded():
    with settings.context(MAX_KERNEL_BUFFERS=3):
        lowered = check(lambda *xs: sum(xs[1:], xs[0]), *arrays(*[(40,)] * 7))
    assert max(len(launch.buffers) for launch in lowered.program.launches) == 3


def test_dividing_by_a_sum_keeps_the_whole_range():
    rows = np.float32([[1e-44, 2e-44], [1e38, 2e38], [0, 0], [1, -1], [np.inf, 1]])
    with np.errstate(all="ignore"):
        expected = rows / rows.sum(1, keepdims=True)
    np.testing.assert_allclose(tk.jit(lambda x: x / x.sum(1, keepdims=True))(rows), expected, rtol=3e-7)


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_narrow_factors(dtype):
    check(lambda a, b: a @ b, *((8 * array).astype(dtype) for array in arrays((37, 50), (50, 70))))
