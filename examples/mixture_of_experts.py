"""A mixture-of-experts layer with 4-bit experts. Each token reads only the two that it is routed to.

`gate[chosen]` copies nothing: the gather and the decoding both fuse into the product that reads them.
"""

import numpy as np

import tolk_mlir as tk

EXPERTS, CHOSEN, WIDTH, HIDDEN = 8, 2, 256, 512


def layer(x, router, gate, up, down):
    scores, chosen = tk.nn.topk(x @ router, CHOSEN)
    rows = x[:, None, None]
    hidden = tk.nn.silu(rows @ gate[chosen]) * (rows @ up[chosen])
    return (tk.nn.softmax(scores, -1)[..., None] * (hidden @ down[chosen])[:, :, 0]).sum(1)


def arguments(tokens=4):
    generator = np.random.default_rng(0)

    def weight(*shape):
        return generator.standard_normal(shape, np.float32) / shape[-2] ** 0.5

    shapes = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    experts = [tk.quantize(weight(EXPERTS, *shape), "int4/g32") for shape in shapes]
    return generator.standard_normal((tokens, WIDTH), np.float32), weight(WIDTH, EXPERTS), *experts


def reference(x, router, *experts):
    """Every expert on every token, in float64."""
    gate, up, down = (each.dequantize().astype(np.float64) for each in experts)
    scores = x.astype(np.float64) @ router
    shares = np.exp(scores) * (scores >= np.sort(scores)[:, -CHOSEN, None])
    outputs = (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down
    return np.einsum("te,etw->tw", shares / shares.sum(1, keepdims=True), outputs)


if __name__ == "__main__":
    given, compiled = arguments(), tk.jit(layer)
    print(f"{len(compiled.lower(*given).kernels)} kernels")
    print(f"greatest error {abs(compiled(*given) - reference(*given)).max():.1e}")
