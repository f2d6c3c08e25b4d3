"""The rows of the benchmarks: plain NumPy functions, with the shapes that they are timed at.

We run each under `tk.jit`, NumPy runs it as it is, and in float64 it is the reference. `with_torch` and
`with_jax` hold the peers' idiomatic forms, under the same names. No heuristic has a case for any row.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

FUSED, DENSE, UNTUNED, FRESH, THIRD, CALL = GROUPS = ("fused", "dense", "untuned", "fresh", "third", "call")


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: type = np.float32
    below: int | None = None
    """Values are uniform in `[0, below)`; without it they are normal."""

    def make(self, random):
        if self.below is None:
            return random.standard_normal(self.shape, np.float32).astype(self.dtype, copy=False)
        return (random.random(self.shape) * self.below).astype(self.dtype)


class Row(NamedTuple):
    name: str
    group: str
    function: Callable
    inputs: tuple[Input, ...]
    dynamic: dict | None
    dense: bool = False
    """Whether it is a product or a convolution, which the peers leave to a tuned library."""

    def arrays(self):
        random = np.random.default_rng(0)
        return [each.make(random) for each in self.inputs]

    def reference(self, arrays):
        """The results, computed in float64."""
        return as_list(self.function(*(a.astype(np.float64) if a.dtype.kind == "f" else a for a in arrays)))


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


ROWS: dict[str, Row] = {}


def row(name, group, *inputs, dynamic=None, dense=False, into=ROWS):
    """Add a row. An input given as a shape is normal float32."""

    def add(function):
        given = tuple(each if isinstance(each, Input) else Input(each) for each in inputs)
        into[name] = Row(name, group, function, given, dynamic, dense or group == DENSE)
        return function

    return add


@row("softmax n x m, at 2000x1000", UNTUNED, (2000, 1000), dynamic={"x": {0: "n", 1: "m"}})
@row("softmax 4x500009", UNTUNED, (4, 500009))
@row("softmax 200000x10", UNTUNED, (200000, 10))
@row("softmax f64 1024x1024", UNTUNED, Input((1024, 1024), np.float64))
@row("softmax 4096x1024", FUSED, (4096, 1024))
def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@row("layer norm 3001x1009", UNTUNED, (3001, 1009), (1009,), (1009,))
@row("layer norm 4096x768", FUSED, (4096, 768), (768,), (768,))
def layer_norm(x, weight, bias):
    centered = x - x.mean(-1, keepdims=True)
    return centered / np.sqrt((centered * centered).mean(-1, keepdims=True) + 1e-5) * weight + bias


@row("residual + RMS norm 4096x768", FUSED, (4096, 768), (4096, 768), (768,))
def residual_rms_norm(x, residual, weight):
    h = x + residual
    return h / np.sqrt((h * h).mean(-1, keepdims=True) + 1e-6) * weight


@row("sum of n, at 5000011", UNTUNED, (5000011,), dynamic={"x": {0: "n"}})
@row("sum of 2**24", FUSED, (2**24,))
def total(x):
    return x.sum()


@row("column sum 1000003x3", UNTUNED, (1000003, 3))
@row("column sum 4096x4096", FUSED, (4096, 4096))
def column_sum(x):
    return x.sum(0)


@row("transposed copy 4096x4096", FUSED, (4096, 4096))
def transpose(x):
    return x.T.copy()


@row("tanh(x) * exp(y / 2) + x * y, 2**22", FUSED, (2**22,), (2**22,))
def elementwise(x, y):
    return np.tanh(x) * np.exp(y / 2) + x * y


@row("causal attention 1x12x512x64", FUSED, *[(1, 12, 512, 64)] * 3)
def causal_attention(q, k, v):
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    return softmax(np.where(np.tri(q.shape[-2], dtype=bool, like=q), scores, -np.inf)) @ v


@row("matmul n x 512 x 512, at 300", UNTUNED, (300, 512), (512, 512), dynamic={"a": {0: "n"}}, dense=True)
@row("matmul f64 512 cubed", UNTUNED, *[Input((512, 512), np.float64)] * 2, dense=True)
@row("20000 matmuls of 4x4x4", UNTUNED, (20000, 4, 4), (20000, 4, 4), dense=True)
@row("matmul 2048x8x2048", UNTUNED, (2048, 8), (8, 2048), dense=True)
@row("vector-matrix 2048x3000", UNTUNED, (2048,), (2048, 3000), dense=True)
@row("64 matmuls of 128x64x128", DENSE, (64, 128, 64), (64, 64, 128))
@row("matrix-vector 4096x4096", DENSE, (4096, 4096), (4096,))
@row("matmul 1000x777x333", DENSE, (1000, 777), (777, 333))
@row("matmul 256 cubed", DENSE, (256, 256), (256, 256))
@row("matmul 1024 cubed", DENSE, (1024, 1024), (1024, 1024))
@row("matmul 8x4096x4096", FUSED, (8, 4096), (4096, 4096))
def matmul(a, b):
    return a @ b


@row("linear + bias + GELU 512x768x3072", DENSE, (512, 768), (768, 3072), (3072,))
def linear_gelu(x, weight, bias):
    h = x @ weight + bias
    return 0.5 * h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h)))


def _windows(x, size, stride, fill=0):
    """The windows of the last two axes, padded to keep their size at stride 1."""
    padded = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(size // 2, size // 2)] * 2, constant_values=fill)
    return sliding_window_view(padded, (size, size), axis=(-2, -1))[..., ::stride, ::stride, :, :]


@row("conv 1x1, 4x256x14x14 to 512", UNTUNED, (4, 256, 14, 14), (512, 256, 1, 1), dense=True)
@row("conv 3x3, 1x64x56x56 to 64", DENSE, (1, 64, 56, 56), (64, 64, 3, 3))
def conv(x, weight):
    return np.einsum("nchwij,fcij->nfhw", _windows(x, weight.shape[-1], 1), weight, optimize=True)


@row("adding 16 elements", CALL, (16,), (16,))
def add(x, y):
    return x + y


@row("conv 7x7 stride 2, 1x3x224x224 to 64", UNTUNED, (1, 3, 224, 224), (64, 3, 7, 7), dense=True)
def strided_conv(x, weight):
    return np.einsum("nchwij,fcij->nfhw", _windows(x, weight.shape[-1], 2), weight, optimize=True)


@row("conv 3x3 in 8 groups, 2x128x28x28", UNTUNED, (2, 128, 28, 28), (128, 16, 3, 3), dense=True)
@row("depthwise conv 3x3, 2x96x56x56", UNTUNED, (2, 96, 56, 56), (96, 1, 3, 3))
def grouped_conv(x, weight):
    channels, size = weight.shape[1:3]
    groups = x.shape[1] // channels
    windows = _windows(x.reshape(len(x), groups, channels, *x.shape[2:]), size, 1)
    filters = weight.reshape(groups, -1, channels, size, size)
    return np.einsum("ngchwij,gfcij->ngfhw", windows, filters, optimize=True).reshape(
        len(x), -1, *x.shape[2:]
    )


@row("max pool 3x3 stride 2, 2x64x112x112", UNTUNED, (2, 64, 112, 112))
def max_pool(x):
    return _windows(x, 3, 2, -np.inf).max((-2, -1))


@row("five-point stencil 1500x1500", UNTUNED, (1500, 1500))
def stencil(x):
    return 0.25 * (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) - x[1:-1, 1:-1]


@row("softmax over axis 1 of 32x100x784", UNTUNED, (32, 100, 784))
def channel_softmax(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


@row("batch norm 16x64x48x48", UNTUNED, (16, 64, 48, 48))
def batch_norm(x):
    return (x - x.mean((0, 2, 3), keepdims=True)) / np.sqrt(x.var((0, 2, 3), keepdims=True) + 1e-5)


@row("argmax 128x32000", UNTUNED, (128, 32000))
def argmax(x):
    return x.argmax(-1)


@row("cross entropy 256x10007", UNTUNED, (256, 10007), Input((256,), np.int64, 10007))
def cross_entropy(logits, labels):
    shifted = logits - logits.max(-1, keepdims=True)
    picked = np.take_along_axis(shifted, labels[:, None], -1)[:, 0]
    return (np.log(np.exp(shifted).sum(-1)) - picked).mean()


@row("channels last 8x64x56x56", UNTUNED, (8, 64, 56, 56))
def channels_last(x):
    return x.transpose(0, 2, 3, 1).copy()


@row("a @ b.T 509x1021x509", UNTUNED, (509, 1021), (509, 1021), dense=True)
def matmul_transposed(a, b):
    return a @ b.T


@row("a.T @ b 32x100000x32", UNTUNED, (100000, 32), (100000, 32), dense=True)
@row("a.T @ b 768x512x768", UNTUNED, (512, 768), (512, 768), dense=True)
def transposed_matmul(a, b):
    return a.T @ b


@row("one query over 32x2048x128 keys", UNTUNED, (1, 32, 1, 128), *[(1, 32, 2048, 128)] * 2)
@row("attention 4x6x197x48", UNTUNED, *[(4, 6, 197, 48)] * 3)
def attention(q, k, v):
    return softmax(q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])) @ v


@row("distances 1000x1000x3", UNTUNED, (1000, 3), (1000, 3))
def distances(a, b):
    return ((a[:, None] - b[None]) ** 2).sum(-1) ** 0.5


@row("gather 8192 rows of 10000x256", UNTUNED, (10000, 256), Input((8192,), np.int64, 10000))
@row("gather 2**20 of 2**18", UNTUNED, (2**18,), Input((2**20,), np.int64, 2**18))
def gather(table, indices):
    return table[indices]


@row(
    "scatter-add 16384 rows to 1000x128", UNTUNED, (1000, 128), Input((16384,), np.int64, 1000), (16384, 128)
)
def scatter_add(base, indices, updates):
    result = base.copy()
    np.add.at(result, indices, updates)
    return result


@row("cumsum of 2**20", UNTUNED, (2**20,))
@row("cumsum 2048x1000", UNTUNED, (2048, 1000))
def cumsum(x):
    return x.cumsum(-1)


@row("sort of 100003", UNTUNED, (100003,))
@row("sort 1024x256", UNTUNED, (1024, 256))
def sort(x):
    return np.sort(x)


@row("Adam step 2**21", UNTUNED, *[(2**21,)] * 3, Input((2**21,), np.float32, 1))
def adam(weight, gradient, mean, square):
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient * gradient
    return weight - 1e-3 * mean / (square**0.5 + 1e-8), mean, square


@row("rotary embedding 8x512x8x64", UNTUNED, (8, 512, 8, 64), (512, 1, 32), (512, 1, 32))
def rotary(x, cos, sin):
    low, high = x[..., :32], x[..., 32:]
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


@row("SwiGLU f16 1024x2048", UNTUNED, *[Input((1024, 2048), np.float16)] * 2)
def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


@row("integer hash i32 2**22", UNTUNED, Input((2**22,), np.int32, 2**31))
def integer_hash(x):
    mixed = (x ^ (x >> 15)) * 73244475
    return (mixed ^ (mixed >> 13)) % 1000003


@row("count above a level, u8 4000x4000", UNTUNED, Input((4000, 4000), np.uint8, 256))
def count_above(x):
    return (x > 100).sum(1)
