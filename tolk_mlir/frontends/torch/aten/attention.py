"""PyTorch's fused attention ops, which all mean the same, and their gradients.

The forward op stays whole until it gets here, so that it has the form that becomes one kernel. The gradient
computes the weights again from the queries and keys, and so nothing else that the forward op returns is read.
"""

from __future__ import annotations

from typing import Any

from tolk_mlir.frontends.torch.aten.registry import Result, lowers
from tolk_mlir.ops import nn
from tolk_mlir.ops.elementwise import isfinite
from tolk_mlir.ops.graph import current, refuse
from tolk_mlir.ops.movement import moveaxis, placed, repeat, reshape
from tolk_mlir.ops.products import matmul
from tolk_mlir.ops.reductions import reduce
from tolk_mlir.ops.values import Value, apply, fit, lift, where

_FORWARD = [
    f"_scaled_dot_product_{name}"
    for name in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
]


def _by_name(out: Result, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    names = [argument.name.rstrip("_") for argument in out.node.target._schema.arguments]  # type: ignore[union-attr]
    given = {"is_causal": False, "scale": None} | dict(zip(names, arguments, strict=False)) | options
    if given.get("dropout_p"):
        refuse("op", "fused attention has no dropout: trace it under sdpa_kernel(SDPBackend.MATH)")
    return given | {"mask": given.get("attn_mask", given.get("attn_bias"))}


def _for_each_head(x: Value, query: Value) -> Value:
    return x if current().same(x.shape[1], query.shape[1]) else repeat(x, query.shape[1] // x.shape[1], 1)


def _exponentials(given: dict[str, Any]) -> tuple[Value, Value, Value]:
    """The weights before they are divided, and each row's maximum and sum. A row with no key has 0 and 1."""
    query, key = given["query"], _for_each_head(given["key"], given["query"])
    scores = nn.attention_scores(query, key, given["mask"], given["is_causal"], given["scale"])
    top = reduce("max", scores, -1, keepdims=True)
    top = where(isfinite(top), top, 0.0)
    weights = apply("exp", scores - top)
    total = reduce("add", weights, -1, keepdims=True)
    return weights, top, where(apply("eq", total, 0), 1.0, total)


@lowers(" ".join(_FORWARD))
def _attention(out: Result, *arguments: Any, **options: Any) -> list[Any]:
    given = _by_name(out, arguments, options)
    query, key, value = arguments[:3]
    result = nn.scaled_dot_product_attention(
        query, key, value, given["mask"], 0.0, given["is_causal"], given["scale"], enable_gqa=True
    )
    _, top, total = _exponentials(given)
    sums = reshape(top + apply("log", total), query.shape[:3])
    # The kernels that these ops name pad the logarithms, and return their own state after them.
    sums = reshape(placed(sums, [0], out.shapes[1][2:3]), out.shapes[1])
    return [result, sums, *(fit(0, *each) for each in zip(out.dtypes[2:], out.shapes[2:], strict=True))]


@lowers(" ".join(f"{name}_backward" for name in _FORWARD))
def _attention_backward(out: Result, *arguments: Any, **options: Any) -> list[Value]:
    given = _by_name(out, arguments, options)
    gradient, query, key, value, result = (*arguments[:4], given["out"])
    exponentials, _, total = _exponentials(given)
    weights, wide = exponentials / total, out.wide
    of_weights = matmul(gradient, moveaxis(_for_each_head(value, query), -1, -2), wide)
    of_scores = weights * (of_weights - reduce("add", lift(gradient, wide) * lift(result, wide), -1, True))
    scaled = lift(of_scores * nn.attention_scale(query, given["scale"]), query.dtype)

    def for_shared_heads(rows: Value, factor: Value, like: Value) -> Value:
        each = matmul(moveaxis(rows, -1, -2), factor, wide)
        batch, heads, *rest = like.shape
        return reduce("add", reshape(each, (batch, heads, query.shape[1] // heads, *rest)), 2)

    return [
        matmul(scaled, _for_each_head(key, query), wide),
        for_shared_heads(scaled, query, key),
        for_shared_heads(lift(weights, query.dtype), gradient, value),
        of_scores,
    ]
