"""Seeded products, attention and reductions, with sizes around the edges of blocks, and settings for each."""

import random

import numpy as np
from gpu_cases import BF16, Case

import tolk_mlir as tk

_SETTINGS = {
    "TC": (0, 2),
    "TC_SELECT": range(11),
    "TC_OPT": (0,),
    "TC_MIN_GLOBALS": (64,),
    "STAGE": (False,),
    "ALLOW_TF32": (True,),
    "MV": (False,),
    "DMC": (True,),
    "TRANSCENDENTAL": (2,),
}


def _size(draw, most):
    unit = draw.choice((1, 8, 8, 16, 64, 64, 128))
    return min(most, unit * draw.randint(1, max(int(most ** draw.uniform(0.5, 1)) // unit, 1)))


def _product(draw, scale):
    m, n, k = _size(draw, 300 * scale), _size(draw, 300 * scale), _size(draw, 400)
    dtype = draw.choice((BF16, BF16, np.float16, np.float16, np.float32, np.int8, np.uint8, np.float64))
    batch, shared = draw.choice(((), (), (), (3,), (2, 2))), draw.random() < 0.3
    turned, epilogue, skip = (
        [draw.random() < 0.4 for _ in range(3)],
        draw.randrange(4),
        draw.choice((0, 0, 0, 3, 8)),
    )
    total = np.int32 if np.dtype(dtype).kind in "iu" else None

    def product(x, w, bias):
        x, w = x[..., skip:, :], w[..., skip:]
        x, w = (each.swapaxes(-1, -2) if flip else each for each, flip in zip((x, w), turned, strict=False))
        y = np.matmul(x, w, dtype=total)
        y = (y, y + bias, np.maximum(y, 0), y if total else tk.nn.silu(y + bias))[epilogue]
        y = y if total else y.astype(dtype)
        return y.swapaxes(-1, -2).copy() if turned[2] else y

    left, right = (
        ((k + skip, m) if turned[0] else (m + skip, k)),
        ((n, k + skip) if turned[1] else (k, n + skip)),
    )
    dynamic = {"x": {len(batch) + turned[0]: "m"}} if draw.random() < 0.2 else None
    return Case(product, [batch + left, (() if shared else batch) + right, (n,)], dtype, dynamic)


def _attention(draw, scale):
    queries, keys = (_size(draw, 150 * scale) for _ in range(2))
    head = draw.choice((8, 32, 40, 64, 64, 72, 96, 128, 128, 192, 256, 35))
    wide, mask = (
        draw.choice((head, head, head, 64)),
        draw.choice((None, "causal", "causal", "bias", "window")),
    )
    groups, heads = draw.choice(((1, 1), (2, 2), (1, 3), (2 * scale, 2 * scale)))
    keys = queries if draw.random() < 0.5 else keys

    def attention(q, k, v, bias):
        allowed = bias if mask == "bias" else None
        if mask == "window":
            lag = np.arange(q.shape[-2], like=q)[:, None] - np.arange(k.shape[-2], like=q)
            allowed = (lag >= 0) & (lag < 100)
        return tk.nn.scaled_dot_product_attention(
            q, k, v, allowed, is_causal=mask == "causal", enable_gqa=True
        )

    shapes = [(1, heads, queries, head), (1, groups, keys, head), (1, groups, keys, wide), (queries, keys)]
    dynamic = (
        {"q": {2: "n"}, "k": {2: "m"}, "v": {2: "m"}, "bias": {0: "n", 1: "m"}}
        if draw.random() < 0.2
        else None
    )
    return Case(attention, shapes, draw.choice((BF16, BF16, np.float16, np.float32)), dynamic)


def _reduction(draw, scale):
    rank = draw.randint(1, 4)
    shape = tuple(
        draw.choice((draw.randint(2, 9), _size(draw, int((60000 * scale) ** (1 / rank)))))
        for _ in range(rank)
    )
    axes, order = tuple(draw.sample(range(rank), draw.randint(1, rank))), draw.sample(range(rank), rank)
    function = draw.choice(
        (
            lambda x: x.sum(axes),
            lambda x: x.transpose(order).max(axes),
            lambda x: x - x.min(axes, keepdims=True),
            lambda x: x.argmax(axes[0]),
            lambda x: x.cumsum(axes[0]),
            lambda x: x.transpose(order).copy(),
        )
    )
    dynamic = {"x": {draw.randrange(rank): "n"}} if draw.random() < 0.2 else None
    return Case(
        function, [shape], draw.choice((np.float32, np.float32, np.float16, np.int8, np.float64)), dynamic
    )


def random_case(seed, scale=1):
    """A case and its settings. A larger `scale` gives more blocks."""
    draw = random.Random(seed)
    case = (_product, _attention, _reduction)[seed % 3](draw, scale)
    return case, {name: draw.choice(values) for name, values in _SETTINGS.items() if draw.random() < 0.07}
