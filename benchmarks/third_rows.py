"""A third draw of rows. Where no library has an op for one, a single form serves NumPy, PyTorch and JAX."""

import importlib
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks import rows
from benchmarks.rows import THIRD, Input, Row

ROWS: dict[str, Row] = {}
_row = partial(rows.row, into=ROWS)


def row(name, *inputs, **options):
    return _row(name, THIRD, *inputs, **options)


def _library(x):
    package = type(x).__module__.split(".")[0]
    return importlib.import_module({"torch": "torch", "jax": "jax.numpy"}.get(package, "numpy"))


row("matmul 1537 cubed", (1537, 1537), (1537, 1537), dense=True)(rows.matmul)
row("3000 matmuls of 12x20x12", (3000, 12, 20), (3000, 20, 12), dense=True)(rows.matmul)
row("a @ b.T 2x768x20011", (2, 768), (20011, 768), dense=True)(rows.matmul_transposed)
row("conv 3x3, 1x32x128x128 to 3", (1, 32, 128, 128), (3, 32, 3, 3), dense=True)(rows.conv)
row("conv 3x3, 16x256x7x7 to 256", (16, 256, 7, 7), (256, 256, 3, 3), dense=True)(rows.conv)
row("depthwise conv 7x7, 2x192x28x28", (2, 192, 28, 28), (192, 1, 7, 7))(rows.grouped_conv)
row("layer norm f64 1500x600", *(Input(shape, np.float64) for shape in ((1500, 600), (600,), (600,))))(
    rows.layer_norm
)
row("argmax 100000x17", (100000, 17))(rows.argmax)
row("attention 1x2x2000x128", *[(1, 2, 2000, 128)] * 3)(rows.attention)


@row("Gram matrix of 5000x300", (5000, 300), dense=True)
def gram(x):
    return x.T @ x


@row("conv of length 5, 4x192x500 to 192", (4, 192, 500), (192, 192, 5), dense=True)
def sequence_conv(x, weight):
    return np.einsum("bctk,ock->bot", sliding_window_view(x, weight.shape[-1], -1), weight, optimize=True)


@row("median of 4096x101", (4096, 101))
def median(x):
    return _library(x).median(x, -1)


@row("histogram of 2**20 in 256", Input((256,), np.int32, 1), Input((2**20,), np.int64, 256))
def histogram(counts, indices):
    counts = counts.copy()
    np.add.at(counts, indices, 1)
    return counts


@row("sines and cosines 4096x2x256", Input((4096,), np.float32, 50), Input((256,), np.float32, 1))
def positions(places, rates):
    xp, angles = _library(places), places[:, None] * rates
    return xp.stack([xp.sin(angles), xp.cos(angles)], -1)


@row("binary cross entropy 2**21", (2**21,), Input((2**21,), np.float32, 1))
def binary_cross_entropy(logits, labels):
    return (np.maximum(logits, 0) - logits * labels + np.log1p(np.exp(-abs(logits)))).mean()


@row("cumsum down 2000x1500", (2000, 1500))
def cumsum_down(x):
    return x.cumsum(0)


@row("argmin down 3000x1000", (3000, 1000))
def argmin_down(x):
    return x.argmin(0)


@row("join 20000 x (3, 61, 16)", (20000, 3), (20000, 61), (20000, 16))
def join(a, b, c):
    return _library(a).concatenate([a, 2 * b, c], -1)


@row("pixel shuffle by 3, 2x8x3x3x90x120", (2, 8, 3, 3, 90, 120))
def pixel_shuffle(x):
    return _library(x).einsum("bcijhw->bchiwj", x).reshape(*x.shape[:2], -1, 3 * x.shape[-1])


@row("rank-one update 1800x1800", (1800, 1800), (1800,), (1800,))
def rank_one(a, u, v):
    return a - u[:, None] * v


@row("min-plus product 300 cubed", (300, 300), (300, 300))
def min_plus(a, b):
    return _library(a).amin(a[:, :, None] + b[None], 1)


@row("game of life u8 2000x2000", Input((2000, 2000), np.uint8, 2))
def life(cells):
    xp = _library(cells)
    columns = cells + xp.roll(cells, 1, 0) + xp.roll(cells, -1, 0)
    around = columns + xp.roll(columns, 1, 1) + xp.roll(columns, -1, 1) - cells
    return ((around == 3) | ((around == 2) & (cells == 1))) * cells + (around == 3) * (1 - cells)


@row("search 2**18 among 1000", Input((1000,), np.int32, 100), Input((2**18,), np.int32, 50000))
def search(steps, x):
    return _library(x).searchsorted(steps.cumsum(0), x)


@row("Sobel edges 1080x1920", (1080, 1920))
def sobel(x):
    down, along = x[:-2] + 2 * x[1:-1] + x[2:], x[:, :-2] + 2 * x[:, 1:-1] + x[:, 2:]
    return _library(x).sqrt((down[:, 2:] - down[:, :-2]) ** 2 + (along[2:] - along[:-2]) ** 2)


@row("20 steps of a pendulum, 2**18", (2**18,), (2**18,))
def pendulum(angle, speed):
    for _ in range(20):
        speed = speed - 0.01 * _library(angle).sin(angle)
        angle = angle + 0.01 * speed
    return angle, speed


@row("take 200 along rows of 4096x512", (4096, 512), Input((4096, 200), np.int64, 512))
def take_along(x, indices):
    return _library(x).take_along_axis(x, indices, -1)


@row("scale groups of 32 by their largest, 2**22", (2**17, 32))
def scale_groups(x):
    largest = _library(x).amax(abs(x), -1)
    return x * (127 / largest)[:, None], largest


@row("squeeze and excite 8x240x28x28", (8, 240, 28, 28), (240, 10), (10, 240))
def squeeze_excite(x, down, up):
    xp = _library(x)
    return x / (1 + xp.exp(-xp.tanh(x.mean((2, 3)) @ down) @ up))[..., None, None]


@row("clip 3 gradients by their norm", (1000, 700), (700,), (300, 3000))
def clip_by_norm(a, b, c):
    scale = 1 / (sum((each * each).sum() for each in (a, b, c)) ** 0.5 + 1e-6)
    return a * scale, b * scale, c * scale


@row("every third of every second, 3000x3000", (3000, 3000))
def strided(x):
    return x[::2, ::3] - x[1::2, 2::3]


@row("modular product i64 2**20", *[Input((2**20,), np.int64, 10**9)] * 2)
def modular(a, b):
    return (a * b + 12345) % 1_000_000_007


@row("variance over 2 of 4 axes, 40x30x50x60", (40, 30, 50, 60))
def variance(x):
    centered = x - x.mean((0, 2))[:, None]
    return (centered * centered).mean((0, 2))


@row("rotate 300000 points", (300000, 3, 3), (300000, 3))
def rotate(matrices, points):
    return (matrices * points[:, None]).sum(-1)
