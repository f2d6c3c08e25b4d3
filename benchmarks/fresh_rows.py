"""A second draw of rows, made after the heuristics had been mended on those of `benchmarks.rows`."""

import math
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks import rows
from benchmarks.rows import FRESH, Input, Row

ROWS: dict[str, Row] = {}
_row = partial(rows.row, into=ROWS)


def row(name, *inputs, **options):
    return _row(name, FRESH, *inputs, **options)


row("matmul 16 cubed", (16, 16), (16, 16), dense=True)(rows.matmul)
row("matmul 50x2304x768", (50, 2304), (2304, 768), dense=True)(rows.matmul)
row("matmul 3000x300x10", (3000, 300), (300, 10), dense=True)(rows.matmul)
row("96 matrix-vectors of 200x300", (96, 200, 300), (96, 300, 1), dense=True)(rows.matmul)
row("conv 5x5, 8x16x30x30 to 32", (8, 16, 30, 30), (32, 16, 5, 5), dense=True)(rows.conv)
row("conv 3x3 stride 2, 2x128x28x28 to 256", (2, 128, 28, 28), (256, 128, 3, 3), dense=True)(
    rows.strided_conv
)
row("softmax 12x37", (12, 37))(rows.softmax)
row("layer norm 50000x48", (50000, 48), (48,), (48,))(rows.layer_norm)
row("sum of i32 2**25", Input((2**25,), np.int32, 1000))(rows.total)
row("cumsum i32 300x7001", Input((300, 7001), np.int32, 1000))(rows.cumsum)
row("transposed copy u8 3001x2003", Input((3001, 2003), np.uint8, 256))(rows.transpose)
row("causal attention 2x4x300x32", *[(2, 4, 300, 32)] * 3)(rows.causal_attention)
row("sort i32 20000x24", Input((20000, 24), np.int32, 10**6))(rows.sort)


@row("linear backward 640x384x1536", (640, 384), (384, 1536), (640, 1536), dense=True)
def linear_backward(x, weight, gradient):
    return gradient @ weight.T, x.T @ gradient, gradient.sum(0)


@row("layer norm backward 3000x512", (3000, 512), (512,), (3000, 512))
def layer_norm_backward(x, weight, gradient):
    centered = x - x.mean(-1)[:, None]
    scale = ((centered * centered).mean(-1)[:, None] + 1e-5) ** -0.5
    normal, scaled = centered * scale, gradient * weight
    inner = scaled - scaled.mean(-1)[:, None] - normal * (scaled * normal).mean(-1)[:, None]
    return scale * inner, (gradient * normal).sum(0), gradient.sum(0)


@row("softmax backward 9600x200", (9600, 200), (9600, 200))
def softmax_backward(y, gradient):
    return y * (gradient - (y * gradient).sum(-1)[:, None])


@row("group norm + SiLU 4x32x10x64x64", (4, 32, 10, 64, 64))
def group_norm(x):
    centered = x - x.mean((2, 3, 4), keepdims=True)
    normal = centered / np.sqrt((centered * centered).mean((2, 3, 4), keepdims=True) + 1e-5)
    return normal / (1 + np.exp(-normal))


@row("log-sum-exp over axis 0 of 700x5000", (700, 5000))
def log_sum_exp(x):
    top = x.max(0)
    return np.log(np.exp(x - top).sum(0)) + top


@row("cosine similarity 20000x130", (20000, 130), (20000, 130))
def cosine(a, b):
    return (a * b).sum(-1) / ((a * a).sum(-1) * (b * b).sum(-1)) ** 0.5


@row("average pool 2x2, 16x32x62x62", (16, 32, 62, 62))
def average_pool(x):
    return x.reshape(*x.shape[:2], x.shape[2] // 2, 2, x.shape[3] // 2, 2).mean((3, 5))


@row("upsample twice, 4x48x60x80", (4, 48, 60, 80))
def upsample(x):
    return x.repeat(2, 2).repeat(2, 3)


@row("filter of 31 taps over 2**20", (2**20,), (31,))
def fir(x, taps):
    return sliding_window_view(x, len(taps)) @ taps


@row("seven-point stencil f64 130 cubed", Input((130, 130, 130), np.float64))
def laplacian(x):
    along = x[:-2, 1:-1, 1:-1] + x[2:, 1:-1, 1:-1] + x[1:-1, :-2, 1:-1] + x[1:-1, 2:, 1:-1]
    return along + x[1:-1, 1:-1, :-2] + x[1:-1, 1:-1, 2:] - 6 * x[1:-1, 1:-1, 1:-1]


@row("gravity among 1500 bodies", (1500, 3), Input((1500,), np.float32, 1))
def gravity(position, mass):
    apart = position[None] - position[:, None]
    square = (apart * apart).sum(-1) + 0.01
    return (apart * (mass / (square * square**0.5))[..., None]).sum(1)


@row("nearest of 20 centres, 50000x16", (50000, 16), (20, 16))
def nearest(points, centres):
    return ((points[:, None] - centres[None]) ** 2).sum(-1).min(-1)


@row("mean of 40 embeddings, 2048 bags x 96", (30000, 96), Input((2048, 40), np.int64, 30000))
def embedding_bag(table, indices):
    return table[indices].mean(1)


@row("argsort 64x3000", (64, 3000))
def argsort(x):
    return np.argsort(x, kind="stable")


@row("image to f32 planes, u8 1080x1920x3", (3,), Input((1080, 1920, 3), np.uint8, 256))
def normalize_image(mean, image):
    return (image.transpose(2, 0, 1).astype(mean.dtype) / 255 - mean[:, None, None]).copy()


@row("LSTM gates 512x4x700", (512, 2800), (512, 700))
def lstm_gates(gates, cell):
    keep, forget, new, show = np.split(gates, 4, -1)
    cell = cell / (1 + np.exp(-forget)) + np.tanh(new) / (1 + np.exp(-keep))
    return np.tanh(cell) / (1 + np.exp(-show)), cell


@row("normal log density f64 2**20", *[Input((2**20,), np.float64)] * 2, Input((2**20,), np.float64, 1))
def log_density(x, mean, spread):
    return (-0.5 * ((x - mean) / (spread + 1)) ** 2 - np.log(spread + 1) - math.log(2 * math.pi) / 2).sum()


@row("a * x + y, 2**25", (2**25,), (2**25,))
def axpy(x, y):
    return 2.5 * x + y
