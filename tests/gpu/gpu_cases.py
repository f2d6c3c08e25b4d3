"""Small programs that between them reach every branch of the GPU heuristics."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from helpers import normal

import tolk_mlir as tk

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


class Case(NamedTuple):
    function: object
    shapes: list
    dtype: object = np.float32
    dynamic: dict | None = None

    def arrays(self):
        if np.dtype(self.dtype).kind in "iu":
            return [
                (40 * normal(*shape, seed=n)).astype(np.int64).astype(self.dtype)
                for n, shape in enumerate(self.shapes)
            ]
        return [normal(*shape, dtype=self.dtype, seed=n) for n, shape in enumerate(self.shapes)]


def softmax(x):
    return tk.nn.softmax(x, -1)


def matmul(x, w):
    return (x @ w).astype(x.dtype)


def widening(x, w):
    return np.matmul(x, w, dtype=np.int32)


def attention(q, k, v):
    return tk.nn.scaled_dot_product_attention(q, k, v)


def causal(q, k, v):
    return tk.nn.scaled_dot_product_attention(q, k, v, is_causal=True)


def update(x, y):
    x += 1
    return x[:, None] * y


def scatter(x, y):
    np.add.at(x, np.arange(len(y), like=y) * 7 % 5, y)


ROWS = {"x": {0: "n"}}
BOTH = {"x": {0: "n", 1: "m"}}
LENGTHS = {"q": {2: "n"}, "k": {2: "m"}, "v": {2: "m"}}

GENERAL = {
    "pointwise": Case(lambda x, y: np.tanh(x) * np.exp(y / 2) + x * y, [(5000,), (5000,)]),
    "ragged": Case(lambda x: x + 1, [(1001,)], BF16),
    "shifted": Case(lambda x: x[1:] - x[:-1], [(1000,)]),
    "short rows": Case(lambda x, y: x * y, [(500, 3), (3,)]),
    "bytes": Case(lambda x: x > 3, [(70, 48)], np.int8),
    "transpose": Case(lambda x: x.T.copy(), [(96, 200)]),
    "narrow transpose": Case(lambda x: x.T.copy(), [(72, 136)], np.float16),
    "odd transpose": Case(lambda x: x.T + 1, [(67, 45)]),
    "softmax": Case(softmax, [(12, 768)]),
    "short softmax": Case(softmax, [(300, 10)]),
    "long softmax": Case(softmax, [(2, 20000)]),
    "symbolic softmax": Case(softmax, [(5, 333)], dynamic=BOTH),
    "long symbolic softmax": Case(softmax, [(3, 1300)], dynamic=BOTH),
    "layer norm": Case(lambda x, w: tk.nn.layer_norm(x, (520,), w), [(9, 520), (520,)], BF16),
    "sum": Case(lambda x: x.sum(), [(100000,)]),
    "doubles": Case(lambda x: x.sum(1), [(3, 5000)], np.float64),
    "any": Case(lambda x: (x > 3).any(1), [(3, 5000)]),
    "column sum": Case(lambda x: x.sum(0), [(300, 200)]),
    "middle max": Case(lambda x: x.max(1), [(7, 50, 12)], np.int16),
    "argmax": Case(lambda x: x.argmax(1), [(20, 300)]),
    "two lengths": Case(lambda x, y: x.sum(1, keepdims=True) * y, [(40, 100), (40, 30)]),
    "matrix vector": Case(matmul, [(100, 512), (512,)]),
    "vector matrix": Case(matmul, [(512,), (512, 100)]),
    "few rows": Case(matmul, [(4, 300), (300, 200)]),
    "pool": Case(lambda x: tk.nn.max_pool2d(x, 3, 2, 1), [(1, 4, 20, 20)]),
    "scan": Case(lambda x: np.cumsum(x, 0), [(40, 70)]),
    "row scan": Case(lambda x: np.cumsum(x, 1), [(3, 3000)]),
    "long scan": Case(lambda x: np.maximum.accumulate(x), [(20001,)], np.int16),
    "symbolic scan": Case(lambda x: np.cumsum(x, 1), [(5, 333)], np.float64, BOTH),
    "running product": Case(lambda x: np.cumprod(x, 1), [(40, 20)]),
    "long scatter": Case(scatter, [(5, 6), (1001, 6)]),
    "sort": Case(lambda x: np.sort(x), [(3, 50)]),
    "update": Case(update, [(20,), (20, 200)]),
    "scatter": Case(scatter, [(5, 6), (30, 6)]),
    "decoding": Case(attention, [(1, 2, 1, 64), (1, 2, 150, 64), (1, 2, 150, 64)]),
}

PLAIN_PRODUCTS = {
    "f32": Case(matmul, [(130, 72), (72, 140)]),
    "f32 turned": Case(lambda x, w: x.T @ w.T, [(40, 64), (96, 40)]),
    "f32 odd": Case(matmul, [(33, 37), (37, 41)]),
    "i16": Case(matmul, [(40, 50), (50, 60)], np.int16),
    "f32 convolution": Case(lambda x, w: tk.nn.conv2d(x, w, None, 1, 1), [(2, 5, 9, 9), (20, 5, 3, 3)]),
    "f32 attention": Case(causal, [(1, 2, 70, 32)] * 3),
}

CORE_PRODUCTS = {
    "bf16": Case(matmul, [(128, 256), (256, 128)], BF16),
    "f16 ragged": Case(matmul, [(150, 200), (200, 136)], np.float16),
    "linear": Case(
        lambda x, w, b: tk.nn.gelu(x @ w.T + b, approximate="tanh").astype(BF16),
        [(100, 192), (128, 192), (128,)],
        BF16,
    ),
    "both turned": Case(lambda x, w: x.T @ w.T, [(136, 80), (72, 136)], BF16),
    "result turned": Case(lambda x, w: (x @ w).T.copy(), [(80, 64), (64, 96)], BF16),
    "odd": Case(matmul, [(67, 77), (77, 45)], BF16),
    "even": Case(matmul, [(66, 78), (78, 44)], BF16),
    "short sum": Case(matmul, [(64, 16), (16, 64)], BF16),
    "long sum": Case(matmul, [(64, 2048), (2048, 48)], BF16),
    "few rows": Case(matmul, [(8, 512), (512, 96)], BF16),
    "batched": Case(matmul, [(3, 40, 72), (3, 72, 48)], np.float16),
    "symbolic rows": Case(matmul, [(70, 128), (128, 64)], BF16, ROWS),
    "symbolic": Case(matmul, [(70, 50), (50, 64)], BF16, {**BOTH, "w": {0: "m"}}),
    "f64": Case(matmul, [(40, 50), (50, 60)], np.float64),
    "f64 turned": Case(lambda x, w: x.T @ w.T, [(71, 33), (66, 71)], np.float64),
    "i8": Case(widening, [(80, 160), (160, 64)], np.int8),
    "fp8": Case(lambda x, w: np.matmul(x, w, dtype=np.float32), [(80, 160), (160, 64)], E4M3),
    "u8 turned": Case(lambda x, w: widening(x, w.T), [(80, 160), (64, 160)], np.uint8),
    "convolution": Case(
        lambda x, w: tk.nn.conv2d(x, w, None, 1, 1), [(2, 8, 9, 9), (40, 8, 3, 3)], np.float16
    ),
    "attention": Case(attention, [(1, 2, 128, 64)] * 3, BF16),
    "causal": Case(causal, [(1, 2, 300, 128)] * 3, np.float16),
    "ragged attention": Case(attention, [(1, 1, 70, 80), (1, 1, 300, 80), (1, 1, 300, 40)], BF16),
    "symbolic attention": Case(causal, [(1, 2, 150, 64)] * 3, BF16, LENGTHS),
    "biased attention": Case(
        lambda q, k, v, bias: tk.nn.scaled_dot_product_attention(q, k, v, bias),
        [*[(2, 1, 80, 32)] * 3, (80, 80)],
        BF16,
    ),
    "wide attention": Case(attention, [(1, 1, 64, 256)] * 3, BF16),
    "few queries": Case(attention, [(1, 2, 4, 64), (1, 2, 150, 64), (1, 2, 150, 64)], BF16),
}
