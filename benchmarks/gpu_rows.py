"""The rows of the GPU benchmark: the CPU's, the same far beyond the L2 cache, and tensor-core work."""

from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

import tolk_mlir as tk
from benchmarks import rows
from benchmarks.rows import Input, Row
from tolk_mlir.ops.encoding import PANEL_WIDTHS
from tolk_mlir.targets.gpu import GPUS

MEMORY, MATMUL, ATTENTION, WEIGHTS = "memory", "matmul", "attention", "weights"
GROUPS = (MEMORY, MATMUL, ATTENTION, WEIGHTS, rows.FUSED, rows.DENSE, rows.UNTUNED)
BF16 = ml_dtypes.bfloat16


class GpuRow(NamedTuple):
    row: Row
    operations: int = 0
    """Of a row that is bound by its products."""
    core: str | None = None
    """The tensor core to use in place of the best."""
    format: str | None = None
    """What our second argument is quantised to. The peers take it as it is."""
    tf32: bool = False
    """Whether we and the peers may round f32 factors."""

    def blank_arguments(self):
        """Enough to compile for. Nothing reads them, so their pages are never touched."""
        arrays = [np.empty(each.shape, each.dtype) for each in self.row.inputs]
        if self.format:
            (depth, columns), width = arrays[1].shape, PANEL_WIDTHS[0]
            panel = tk.quantize(np.zeros((depth, width), arrays[1].dtype), self.format)
            panels = panel.map(lambda array: np.empty((columns // width, *array.shape[1:]), array.dtype))
            arrays[1] = replace(panels, columns=columns)
        return arrays

    def settings(self, target):
        names = [core.name for core in GPUS[target].tensor_cores]
        return {"ALLOW_TF32": self.tf32} | ({"TC_SELECT": names.index(self.core)} if self.core else {})


GPU_ROWS = {name: GpuRow(row) for name, row in rows.ROWS.items() if row.group != rows.CALL}


def _add(name, group, function, dtype, *shapes, **extras):
    GPU_ROWS[name] = GpuRow(
        Row(name, group, function, tuple(Input(s, dtype) for s in shapes), None), **extras
    )


# These have the names, and so the PyTorch forms, of functions in `rows`, but round as PyTorch does.
def softmax(x):
    return tk.nn.softmax(x, -1)


def layer_norm(x, weight, bias):
    return tk.nn.layer_norm(x, weight.shape, weight, bias)


def matmul(a, b):
    # NumPy's product of two bf16 arrays is f32.
    return (a @ b).astype(a.dtype)


def matmul_transposed(a, b):
    return matmul(a, b.T)


def matmul_fp8(a, b):
    return np.matmul(a, b.T, dtype=np.float32).astype(BF16)


def linear_gelu(x, weight, bias):
    return tk.nn.gelu(x @ weight + bias, approximate="tanh").astype(x.dtype)


def attention(q, k, v):
    return tk.nn.scaled_dot_product_attention(q, k, v)


def causal_attention(q, k, v):
    return tk.nn.scaled_dot_product_attention(q, k, v, is_causal=True)


def conv(x, weight):
    return tk.nn.conv2d(x, weight, padding=weight.shape[-1] // 2)


_add("softmax 65536x1024", MEMORY, rows.softmax, np.float32, (65536, 1024))
_add("softmax bf16 16384x8192", MEMORY, softmax, BF16, (16384, 8192))
_add("layer norm 98304x768", MEMORY, rows.layer_norm, np.float32, (98304, 768), (768,), (768,))
_add("layer norm bf16 32768x4096", MEMORY, layer_norm, BF16, (32768, 4096), (4096,), (4096,))
_add("residual + RMS norm 98304x768", MEMORY, rows.residual_rms_norm, np.float32, *[(98304, 768)] * 2, (768,))
_add("sum of 2**28", MEMORY, rows.total, np.float32, (2**28,))
_add("column sum 16384x16384", MEMORY, rows.column_sum, np.float32, (16384, 16384))
_add("transposed copy 8192x8192", MEMORY, rows.transpose, np.float32, (8192, 8192))
_add("tanh(x) * exp(y / 2) + x * y, 2**26", MEMORY, rows.elementwise, np.float32, (2**26,), (2**26,))
_add("matrix-vector 16384x16384", MEMORY, matmul, np.float32, (16384, 16384), (16384,))
_add("matmul bf16 8x8192x16384", MEMORY, matmul, BF16, (8, 8192), (8192, 16384))
embedding = Input((50257, 768)), Input((8192,), np.int64, 50257), Input((8192, 768))
name = "scatter-add 8192 rows to 50257x768"
GPU_ROWS[name] = GpuRow(Row(name, MEMORY, rows.scatter_add, embedding, None))


def _product(name, function, dtype, m, k, n, *more, **extras):
    _add(
        f"{name} {m}x{k}x{n}",
        MATMUL,
        function,
        dtype,
        (m, k),
        (k, n),
        *more,
        operations=2 * m * k * n,
        **extras,
    )


for size in (1024, 2048, 4096, 8192):
    _product("matmul bf16", matmul, BF16, size, size, size)
for size in (4096, 8192):
    _product("matmul bf16 by mma.sync", matmul, BF16, size, size, size, core="mma_bf16")
_product("matmul f16", matmul, np.float16, 5000, 3000, 7000)
_product("matmul f32", matmul, np.float32, 4096, 4096, 4096)
_product("matmul tf32", matmul, np.float32, 4096, 4096, 4096, tf32=True)
_product("matmul tf32 by mma.sync", matmul, np.float32, 4096, 4096, 4096, tf32=True, core="mma_tf32")
_product("matmul f64", matmul, np.float64, 2048, 2048, 2048)
_product("linear + bias + GELU bf16", linear_gelu, BF16, 4096, 4096, 4096, (4096,))
_product("linear + bias + GELU bf16", linear_gelu, BF16, 16384, 768, 3072, (3072,))
_add("a @ b.T bf16 4096 cubed", MATMUL, matmul_transposed, BF16, *[(4096, 4096)] * 2, operations=2 * 4096**3)
tf32 = (np.float32, (4096, 4096), (4096, 4096))
_add("a @ b.T tf32 4096 cubed", MATMUL, matmul_transposed, *tf32, operations=2 * 4096**3, tf32=True)
for title, core in (("by fp8 cores", "wgmma_e4m3"), ("by f16 cores", None)):
    fp8 = (ml_dtypes.float8_e4m3fn, (4096, 4096), (4096, 4096))
    _add(f"a @ b.T e4m3 4096 cubed {title}", MATMUL, matmul_fp8, *fp8, operations=2 * 4096**3, core=core)
_add(
    "conv 3x3 f16, 32x128x56x56 to 128",
    MATMUL,
    conv,
    np.float16,
    (32, 128, 56, 56),
    (128, 128, 3, 3),
    operations=2 * 32 * 56 * 56 * 128 * 128 * 9,
)

for format in ("bf16", "int8/g32", "int4/g32", "fp8/channel"):
    for count in (1, 8, 512):
        shapes = (count, 8192), (8192, 16384)
        _add(f"{count}x8192x16384 by {format}", WEIGHTS, matmul, BF16, *shapes, format=format)

for function, shape in (
    (causal_attention, (4, 16, 4096, 128)),
    (causal_attention, (4, 32, 4096, 64)),
    (causal_attention, (16, 16, 1024, 128)),
    (causal_attention, (1, 16, 16384, 128)),
    (causal_attention, (4, 8, 4096, 256)),
    (attention, (4, 16, 4096, 128)),
):
    products = 4 * int(np.prod(shape)) * shape[2] // (2 if function is causal_attention else 1)
    title = f"{function.__name__.replace('_', ' ')} bf16 {'x'.join(map(str, shape))}"
    _add(title, ATTENTION, function, BF16, shape, shape, shape, operations=products)
_add(
    "one query over bf16 32x32x4096x128 keys",
    ATTENTION,
    attention,
    BF16,
    (32, 32, 1, 128),
    *[(32, 32, 4096, 128)] * 2,
)
