"""What symbolic sizes cost a call, and what a longer graph costs a compile.

python -m benchmarks.scaling
"""

import inspect
import statistics
import time
import tracemalloc

import numpy as np

import tolk_mlir as tk
from benchmarks.measure import median_seconds
from benchmarks.rows import ROWS, causal_attention, layer_norm, linear_gelu

SYMBOLIC = {
    "softmax 4096x1024": ["n.", "nm"],
    "layer norm 4096x768": ["n. . .", "nm m m"],
    "residual + RMS norm 4096x768": ["n. n. .", "nm nm m"],
    "sum of 2**24": ["n"],
    "column sum 4096x4096": ["n.", "nm"],
    "transposed copy 4096x4096": ["n.", "nm"],
    "tanh(x) * exp(y / 2) + x * y, 2**22": ["n n"],
    "causal attention 1x12x512x64": ["b.n. b.n. b.n."],
    "matmul 8x4096x4096": ["n. .."],
    "matmul 1024 cubed": ["n. ..", "nk km"],
    "matmul 1000x777x333": ["n. ..", "nk km"],
    "matrix-vector 4096x4096": ["n. .", "nm m"],
    "64 matmuls of 128x64x128": ["b.. b..", "bn. b.n"],
    "linear + bias + GELU 512x768x3072": ["n. .. ."],
    "conv 3x3, 1x64x56x56 to 64": ["b... ....", "b.hw ...."],
}
"""For each argument, a letter for each symbolic axis and a dot for each fixed one."""
TURNS = 4


def symbolic_cost(row, pattern):
    """The time with symbolic sizes, over that with fixed ones. The two take turns."""
    names, arrays = inspect.signature(row.function).parameters, row.arrays()
    dynamic = {
        name: {axis: letter for axis, letter in enumerate(word) if letter != "."}
        for name, word in zip(names, pattern.split(), strict=True)
    }
    both = tk.jit(row.function, dynamic=dynamic), tk.jit(row.function)
    np.testing.assert_allclose(*(function(*arrays) for function in both), rtol=1e-3, atol=1e-2)
    turns = [[median_seconds(lambda f=f: f(*arrays), 0.03)[0] for f in both] for _ in range(TURNS)]
    return statistics.median(symbolic / fixed for symbolic, fixed in turns)


def compile_cost(layers):
    """The seconds and the peak bytes of Python's objects, to trace and compile so many transformer layers."""

    def model(x, gain, weight):
        for _ in range(layers):
            h = layer_norm(x, gain, gain)
            x = x + linear_gelu(causal_attention(h, h, h), weight, gain)
        return x

    arrays = [np.ones(shape, np.float32) for shape in ((4, 64, 64), 64, (64, 64))]
    start = time.perf_counter()
    tk.jit(model).lower(*arrays)
    seconds = time.perf_counter() - start
    tracemalloc.start()
    tk.jit(model).lower(*arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main():
    ratios = []
    for name, patterns in SYMBOLIC.items():
        for pattern in patterns:
            ratios.append(symbolic_cost(ROWS[name], pattern))
            print(f"{name:40}{pattern:16}{ratios[-1]:6.2f}", flush=True)
    print(f"symbolic over fixed, geometric mean: {statistics.geometric_mean(ratios):.2f}")
    with tk.settings.context(CACHELEVEL=0):
        for layers in (20, 200):
            seconds, peak = compile_cost(layers)
            print(f"{layers} layers compile in {seconds:.2f} s and {peak / 2**20:.2f} MiB")


if __name__ == "__main__":
    main()
