"""Decoding with keys and values kept in e4m3, a quarter of the size of the f32 queries' type.

A step writes one position of the cache in place, and attention widens each block as it reads it.
"""

import ml_dtypes
import numpy as np

import tolk_mlir as tk

HEADS, LENGTH, WIDTH = 8, 256, 64
NARROW = ml_dtypes.float8_e4m3fn


def step(query, key, value, keys, values, position):
    # e4m3 has no infinity, so what is beyond its range would become NaN.
    keys[:, position] = np.clip(key, -448, 448).astype(NARROW)
    values[:, position] = np.clip(value, -448, 448).astype(NARROW)
    scores = query[:, None] @ keys.astype(np.float32).mT / WIDTH**0.5
    scores = np.where(np.arange(LENGTH, like=query) <= position, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ values.astype(np.float32))[:, 0]


def decode(step, count=20):
    """The result of each step, and the cache after the last."""
    tokens = np.random.default_rng(0).standard_normal((count, 3, HEADS, WIDTH), np.float32)
    keys, values = (np.zeros((HEADS, LENGTH, WIDTH), NARROW) for _ in range(2))
    return (
        np.stack([step(*token, keys, values, position) for position, token in enumerate(tokens)]),
        keys,
        values,
    )


if __name__ == "__main__":
    results, keys, values = decode(tk.jit(step))
    print(f"the cache takes {keys.nbytes + values.nbytes} bytes")
    print(f"greatest difference from NumPy {abs(results - decode(step)[0]).max():.1e}")
