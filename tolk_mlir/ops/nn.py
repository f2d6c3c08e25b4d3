"""What NumPy lacks, with the names and argument order of `torch.nn.functional`.

Each is a plain composition of graph ops. Narrow floats are computed in f32, and rounded once.
"""

from __future__ import annotations

import math
from typing import Any

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.ops.convolutions import convolution, per_axis
from tolk_mlir.ops.elementwise import widened
from tolk_mlir.ops.graph import current, refuse
from tolk_mlir.ops.indexing import gather
from tolk_mlir.ops.movement import moveaxis, reshape, triangle
from tolk_mlir.ops.pooling import average_pool, pool_windows
from tolk_mlir.ops.products import matmul
from tolk_mlir.ops.reductions import mean, number, reduce, topk
from tolk_mlir.ops.values import Operand, Sizes, Value, apply, lift, promoted, shape_of, where

__all__ = [
    "avg_pool2d",
    "conv1d",
    "conv2d",
    "embedding",
    "erf",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool2d",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "topk",
]


def erf(input: Operand) -> Value:
    return apply("erf", input)


def relu(input: Operand) -> Value:
    return apply("max", input, 0)


def sigmoid(input: Operand) -> Value:
    x, dtype = widened(input)
    return lift(1 / (1 + apply("exp", -x)), dtype)


def silu(input: Operand) -> Value:
    x, dtype = widened(input)
    return lift(x / (1 + apply("exp", -x)), dtype)


def gelu(input: Operand, approximate: str = "none") -> Value:
    x, dtype = widened(input)
    if approximate == "none":
        return lift(x * 0.5 * (1 + erf(x * math.sqrt(0.5))), dtype)
    if approximate != "tanh":
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    # (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), which is cheaper and does not cancel.
    scale = -2 * math.sqrt(2 / math.pi)
    return lift(x / (1 + apply("exp", x * (scale + scale * 0.044715 * (x * x)))), dtype)


def softmax(input: Operand, dim: int = -1) -> Value:
    x, dtype = widened(input)
    weights = apply("exp", x - reduce("max", x, dim, keepdims=True))
    return lift(weights / reduce("add", weights, dim, keepdims=True), dtype)


def log_softmax(input: Operand, dim: int = -1) -> Value:
    x, dtype = widened(input)
    shifted = x - reduce("max", x, dim, keepdims=True)
    return lift(shifted - apply("log", reduce("add", apply("exp", shifted), dim, keepdims=True)), dtype)


def _trailing_axes(x: Value, normalized_shape: Sizes) -> range:
    shape = shape_of(normalized_shape)
    if len(shape) > x.ndim or not all(map(current().same, shape[::-1], x.shape[::-1])):
        raise ValueError(f"an input of shape {x.shape} does not end in the normalized_shape {shape}")
    return range(x.ndim - len(shape), x.ndim)


def _normalized(x: Value, axes: range, eps: Operand, weight: Operand) -> Value:
    scaled = x * (1 / apply("sqrt", mean(x * x, axes, keepdims=True) + lift(eps, x.dtype)))
    return scaled if weight is None else scaled * lift(weight, x.dtype)


def layer_norm(
    input: Operand, normalized_shape: Sizes, weight: Operand = None, bias: Operand = None, eps: Operand = 1e-5
) -> Value:
    x, dtype = widened(input)
    axes = _trailing_axes(x, normalized_shape)
    result = _normalized(x - mean(x, axes, keepdims=True), axes, eps, weight)
    return lift(result if bias is None else result + lift(bias, x.dtype), dtype)


def rms_norm(input: Operand, normalized_shape: Sizes, weight: Operand = None, eps: Operand = None) -> Value:
    """`eps` defaults to the machine epsilon of the type that is computed in."""
    x, dtype = widened(input)
    eps = (2.0**-52 if dtype is DType.F64 else 2.0**-23) if eps is None else eps
    return lift(_normalized(x, _trailing_axes(x, normalized_shape), eps, weight), dtype)


def embedding(input: Operand, weight: Operand) -> Value:
    """Rows of `weight`. As in PyTorch, a negative index is out of range."""
    indices, table = lift(input), lift(weight)
    if not indices.dtype.is_integer or table.ndim != 2:
        raise ValueError("embedding takes integer indices and a weight of two dimensions")
    indices = lift(indices, DType.I64)
    return gather(table, [where(indices < 0, number(table.shape[0]), indices)])


def linear(input: Operand, weight: Operand, bias: Operand = None) -> Value:
    x, w = lift(input), lift(weight)
    dtype = promoted([x, w])
    total = matmul(x, moveaxis(w, 0, -1), dtype.computed_as)
    return lift(total if bias is None else total + lift(bias, total.dtype), dtype)


def conv1d(
    input: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    return convolution(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    return convolution(2, input, weight, bias, stride, padding, dilation, groups)


def max_pool2d(
    input: Operand,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Value:
    x = lift(input)
    sizes, strides, pads = (per_axis(item, 2) for item in (kernel_size, stride or kernel_size, padding))
    return reduce("max", pool_windows(x, sizes, strides, pads, dilation, ceil_mode, x.dtype.lowest), (-2, -1))


def avg_pool2d(
    input: Operand,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Operand = None,
) -> Value:
    sizes, strides, pads = (per_axis(item, 2) for item in (kernel_size, stride or kernel_size, padding))
    return average_pool(input, sizes, strides, pads, ceil_mode, count_include_pad, divisor_override)


def _split_heads(x: Value, groups: Index) -> Value:
    """With the heads as (group, member), or as two axes of size 1 if one head serves all."""
    if x.ndim < 3:
        return x
    heads = (1, 1) if x.shape[-3] == 1 else (groups, x.shape[-3] // groups)
    return reshape(x, (*x.shape[:-3], *heads, *x.shape[-2:]))


def attention_scale(query: Value, scale: Operand) -> Value:
    wide, depth = widened(query)[0].dtype, query.shape[-1]
    if scale is None:
        scale = max(int(depth), 1) ** -0.5 if depth.is_constant else 1 / apply("sqrt", lift(depth, wide))
    return lift(scale, wide)


def attention_scores(query: Value, key: Value, mask: Value | None, is_causal: bool, scale: Operand) -> Value:
    """What attention takes the softmax of, in f32 or wider."""
    factor = attention_scale(query, scale)
    scores = matmul(query, moveaxis(key, -1, -2), factor.dtype) * factor
    if is_causal:
        scores = where(triangle(*scores.shape[-2:]), scores, -math.inf)
    if mask is None:
        return scores
    return where(mask, scores, -math.inf) if mask.dtype is DType.BOOL else scores + lift(mask, scores.dtype)


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand = None,
    dropout_p: Operand = 0.0,
    is_causal: bool = False,
    scale: Operand = None,
    enable_gqa: bool = False,
) -> Value:
    """A mask is bool, true where a key takes part, or is added to the scores. A row with none gives 0."""
    q, k, v = lift(query), lift(key), lift(value)
    if dropout_p != 0:
        refuse("dropout", "scaled_dot_product_attention has no dropout: pass dropout_p=0")
    dtype = promoted([q, k, v])
    if min(q.ndim, k.ndim, v.ndim) < 2 + bool(enable_gqa) or not dtype.is_float:
        raise ValueError(f"attention cannot take a query {q}, a key {k} and a value {v}")
    mask = None if attn_mask is None else lift(attn_mask)
    grouped = enable_gqa and not current().same(q.shape[-3], k.shape[-3])
    if grouped:
        heads, groups = q.shape[-3], k.shape[-3]
        q, k, v = (_split_heads(item, groups) for item in (q, k, v))
        mask = None if mask is None else _split_heads(mask, groups)
    wide, scores = dtype.computed_as, attention_scores(lift(q, dtype), k, mask, is_causal, scale)
    top = reduce("max", scores, -1, keepdims=True)
    weights = apply("exp", scores - top)
    result = matmul(lift(weights, dtype), v, wide) / reduce("add", weights, -1, keepdims=True)
    result = lift(where(apply("eq", top, -math.inf), 0.0, result), dtype)
    return reshape(result, (*result.shape[:-4], heads, *result.shape[-2:])) if grouped else result
