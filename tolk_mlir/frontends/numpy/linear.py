"""NumPy's products and norms, other than the `matmul` family of ufuncs."""

from __future__ import annotations

import math
from functools import reduce
from operator import index as as_integer
from string import ascii_letters
from typing import Any

import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.frontends.numpy.dispatch import implements, unsupported
from tolk_mlir.frontends.numpy.shapes import moveaxis, ravel
from tolk_mlir.frontends.numpy.trace import active
from tolk_mlir.frontends.numpy.tracer import Tracer, traced
from tolk_mlir.ops import elementwise, movement, products, reductions
from tolk_mlir.ops.movement import axes_of
from tolk_mlir.ops.values import Value, apply, dtype_of, lift, listed


@implements(np.einsum)
def einsum(*operands: Any, optimize: Any = False, dtype: Any = None, casting: Any = "safe") -> Tracer:
    subscripts, *arrays = operands
    if not isinstance(subscripts, str):
        letters = sorted(ascii_letters)
        lists = [*operands[1::2], *operands[len(operands) // 2 * 2 :]]
        words = ["".join("..." if item is ... else letters[item] for item in items) for items in lists]
        arrays = list(operands[:-1:2])
        subscripts = "->".join([",".join(words[: len(arrays)]), *words[len(arrays) :]])
    items = [traced(array) for array in arrays]
    if len(items) == 1 and dtype is None:
        view = _einsum_view(subscripts, items[0])
        if view is not None:
            return view
    for item in items if dtype is not None else ():
        if not np.can_cast(item.dtype, dtype, casting):
            raise TypeError(f"einsum cannot cast {item.dtype} to {dtype} by the rule {casting!r}")
    result = products.einsum(subscripts, *(lift(item, dtype and dtype_of(dtype)) for item in items))
    return Tracer(result, not result.ndim, ordered=result.ndim < 2)


def _einsum_view(subscripts: str, array: Tracer) -> Tracer | None:
    """With one operand and nothing summed, NumPy gives a view."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    letters = inputs.replace("...", "")
    if not array.ndim or (set(letters) - set(output) if arrow else len(set(letters)) < len(letters)):
        return None
    return array.view_by(lambda value: products.einsum(subscripts, value), ordered=False)


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tracer:
    left, right = traced(a).value, traced(b).value
    if isinstance(axes, int | np.integer):
        axes = range(-as_integer(axes), 0), range(as_integer(axes))
    summed = axes_of(listed(axes[0]), left.ndim), axes_of(listed(axes[1]), right.ndim)
    if len(summed[0]) != len(summed[1]):
        raise ValueError("shape-mismatch for sum")
    for first, second in zip(*summed, strict=True):
        products.require_aligned(left.shape[first], right.shape[second])
    labels = [
        [f"k{pairs.index(axis)}" if axis in pairs else f"{side}{axis}" for axis in range(value.ndim)]
        for side, value, pairs in zip("mn", (left, right), summed, strict=True)
    ]
    kept = [name for names in labels for name in names if name[0] != "k"]
    return Tracer(products.contract([left, right], labels, kept))


def _over(a: Any, b: Any, axis: int) -> Tracer:
    """The last axis of `a` against an axis of `b`, or a plain product if either is a scalar."""
    left, right = traced(a), traced(b)
    value = tensordot(left, right, (-1, max(axis, -right.ndim)) if left.ndim and right.ndim else 0).value
    return Tracer(value, not value.ndim)


implements(np.dot)(lambda a, b, out=None: _over(a, b, -2))
implements(np.inner)(lambda a, b: _over(a, b, -1))
implements(np.vdot)(lambda a, b: _over(ravel(traced(a)), ravel(traced(b)), -1))
implements(np.outer, np.linalg.outer)(lambda a, b, out=None: ravel(traced(a))[:, None] * ravel(traced(b)))
implements(np.linalg.matmul)(lambda x1, x2: np.matmul(x1, x2))
implements(np.linalg.vecdot)(
    lambda x1, x2, axis=-1: np.vecdot(moveaxis(traced(x1), axis, -1), moveaxis(traced(x2), axis, -1))
)
implements(np.linalg.tensordot)(lambda x1, x2, axes=2: tensordot(x1, x2, axes))
implements(np.linalg.multi_dot)(lambda arrays: reduce(lambda a, b: _over(a, b, -2), arrays))
implements(np.linalg.trace)(lambda x, offset=0, dtype=None: np.trace(x, offset, -2, -1, dtype))


@implements(np.trace)
def trace(
    a: Tracer, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.linalg.matrix_power)
def matrix_power(a: Tracer, n: int) -> Any:
    n = as_integer(n)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    if n < 0:
        unsupported("np.linalg.matrix_power with a negative exponent", a)
    if n < 2:
        return a if n else np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype, like=a), a.shape).copy()
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@implements(np.kron)
def kron(a: Any, b: Any) -> Value:
    left, right = traced(a), traced(b)
    rank = max(left.ndim, right.ndim)
    left, right = (item[(*[None] * (rank - item.ndim), ...)] for item in (left, right))
    blocks = np.expand_dims(left, tuple(range(1, 2 * rank, 2))) * np.expand_dims(
        right, tuple(range(0, 2 * rank, 2))
    )
    return movement.reshape(blocks, [m * n for m, n in zip(left.value.shape, right.value.shape, strict=True)])


@implements(np.cross, np.linalg.cross)
def cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    left, right = (moveaxis(traced(item), axis, -1) for item in (a, b))
    if left.shape[-1] != 3 or right.shape[-1] != 3:
        raise ValueError("incompatible dimensions for cross product (dimension must be 3)")
    turned = np.roll(left, -1, -1) * np.roll(right, 1, -1) - np.roll(left, 1, -1) * np.roll(right, -1, -1)
    return moveaxis(traced(turned), -1, axis)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Value:
    signal, taps, graph = traced(a).value, traced(v).value, active()
    if signal.ndim != 1 or taps.ndim != 1 or mode not in ("valid", "same", "full"):
        raise ValueError("expected two arrays of one dimension, and the mode 'valid', 'same' or 'full'")
    for value in (signal, taps):
        reductions.require_elements(value, 0, "cannot correlate an empty array")
    if not graph.decide(signal.size - taps.size):
        return movement.flip(correlate(v, a, mode))
    count = taps.size
    widths = {"valid": (0, 0), "same": (count // 2, count - count // 2 - 1), "full": (count - 1, count - 1)}
    return products.matmul(movement.window(movement.pad(signal, [widths[mode]]), [0], count), taps)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Value:
    signal, taps = np.atleast_1d(traced(a), traced(v))
    signal, taps = (taps, signal) if taps.size > signal.size else (signal, taps)
    return correlate(signal, taps[::-1], mode)


def _norm(value: Value, order: Any, axes: Any) -> Value:
    if order == 2:
        return apply("sqrt", reductions.reduce("add", value * value, axes, True))
    if order == math.inf:
        return apply("max", reductions.reduce("max", abs(value), axes, True), 0)
    if order == -math.inf:
        reductions.require_elements(value, axes, "zero-size array has no least element")
        return reductions.reduce("min", abs(value), axes, True)
    if order == 0:
        return reductions.reduce("add", lift(lift(value, DType.BOOL), value.dtype), axes, True)
    return elementwise.power(
        reductions.reduce("add", elementwise.power(abs(value), order), axes, True), 1 / order
    )


@implements(np.linalg.norm)
def norm(x: Tracer, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    kind = dtype_of(np.linalg.norm(np.ones(1, x.dtype)).dtype)
    value, axes = lift(x, kind.computed_as), axes_of(axis, x.ndim)
    if (ord is None and (axis is None or len(axes) <= 2)) or (ord in ("fro", "f") and len(axes) == 2):
        result = _norm(value, 2, axes)
    elif len(axes) == 1 and not isinstance(ord, str):
        result = _norm(value, ord, axes)
    elif len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        summed, chosen = axes if ord in (1, -1) else axes[::-1]
        result = _norm(_norm(value, 1, summed), math.inf if ord > 0 else -math.inf, chosen)
    elif len(axes) == 2 and ord in (2, -2, "nuc"):
        unsupported("a matrix norm that needs singular values", x)
    else:
        raise ValueError(f"Invalid norm order {ord!r} for {len(axes)} dimensions.")
    return lift(result if keepdims else movement.squeeze(result, axes), kind)


@implements(np.linalg.vector_norm)
def vector_norm(x: Tracer, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Value:
    kind, axes = dtype_of(np.linalg.norm(np.ones(1, x.dtype)).dtype), axes_of(axis, x.ndim)
    result = _norm(lift(x, kind.computed_as), ord, axes)
    return lift(result if keepdims else movement.squeeze(result, axes), kind)


implements(np.linalg.matrix_norm)(lambda x, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims))


@implements(np.cov)
def cov(
    m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None, *, dtype: Any = None
) -> Any:
    parts = [traced(part) for part in (m, y) if part is not None]
    rows = np.concatenate([np.atleast_2d(part if rowvar else part.T) for part in parts]).astype(
        dtype or np.float64
    )
    centered = rows - rows.mean(1, keepdims=True)
    freedom = max(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return np.squeeze(centered @ centered.T / freedom)


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    matrix = cov(x, y, rowvar, dtype=dtype)
    if not matrix.ndim:
        return matrix / matrix
    deviation = np.sqrt(np.diagonal(matrix))
    return np.clip(matrix / deviation[:, None] / deviation, -1, 1)
