"""What the scalar operators and the reductions mean, on NumPy arrays of one dtype.

Arithmetic on f16 and bf16 is done in f32 and rounded. Math functions, sums and products of floats are done
in a wider type and rounded, so they are as good as any order and any polynomial. Callers silence NumPy's
warnings.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.operators import identity

Array = npt.NDArray[Any]


def _each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _integer_power(base: Array, exponent: Array) -> Array:
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), np.zeros_like(power), power)


def _popcount(x: Array) -> Array:
    return np.asarray(np.bitwise_count(x.view(f"u{x.itemsize}")))


APPROXIMATE: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "cbrt")},
    # np.power takes a scalar exponent of 0.5 for a square root, which differs at -0.0 and -inf.
    "pow": np.float_power,
    "erf": _each(math.erf),
    "erfc": _each(math.erfc),
}
"""The operators on floats that need not be correctly rounded."""

EXACT: dict[str, Any] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(np, name) for name in ("abs", "mod", "fmod", "gcd", "copysign", "nextafter")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint", "sqrt")},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "floordiv": np.floor_divide, "pow": _integer_power},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shl": np.left_shift, "shr": np.right_shift, "popcount": _popcount, "select": np.where},
}


def widened(x: Array) -> Array:
    """Floats in a type with more digits and more range. Anything else stays as it is."""
    dtype = DType.of(x.dtype)
    return x.astype(np.longdouble if dtype is DType.F64 else np.float64) if dtype.is_float else x


def narrowed(x: Any, dtype: DType) -> Array:
    """The result of a computation in `dtype`, which passes through f32 on its way to a narrow float."""
    return np.asarray(x).astype(dtype.computed_as.numpy, copy=False).astype(dtype.numpy, copy=False)


def apply(name: str, operands: Sequence[Array], result: DType) -> Array:
    dtype = DType.of(operands[-1].dtype)
    if name == "bitcast":
        return operands[0].view(result.numpy)
    if name not in ("select", "nextafter"):
        operands = [x.astype(dtype.computed_as.numpy, copy=False) for x in operands]
    if name == "cast":
        return operands[0].astype(result.numpy)
    if dtype.is_float and name in APPROXIMATE:
        return narrowed(APPROXIMATE[name](*map(widened, operands)), result)
    return np.asarray(EXACT[name](*operands)).astype(result.numpy, copy=False)


def reduce(kind: str, x: Array, axes: Sequence[int]) -> Array:
    """In the type of `x`, which callers widen."""
    initial = identity(kind, DType.F64 if x.dtype.kind == "f" else DType.of(x.dtype))
    return np.asarray(EXACT[kind].reduce(x, tuple(axes), x.dtype, initial=initial))


def contract(left: Array, right: Array, labels: Sequence[Sequence[Hashable]]) -> Array:
    """An einsum in the operands' type. `labels` are those of the left, the right and the result."""
    left_labels, right_labels, result_labels = map(list, labels)
    extents = dict(zip(left_labels + right_labels, left.shape + right.shape, strict=True))
    summed = [label for label in left_labels if label not in result_labels]
    batch = [label for label in result_labels if label in left_labels and label in right_labels]
    rows = [label for label in result_labels if label not in right_labels]
    columns = [label for label in result_labels if label not in left_labels]

    def stacked(x: Array, own: list[Hashable], *groups: list[Hashable]) -> Array:
        ordered = x.transpose([own.index(label) for group in groups for label in group])
        return ordered.reshape([math.prod(extents[label] for label in group) for group in groups])

    product = stacked(left, left_labels, batch, rows, summed) @ stacked(
        right, right_labels, batch, summed, columns
    )
    order = batch + rows + columns
    product = product.reshape([extents[label] for label in order])
    return np.asarray(product.transpose([order.index(label) for label in result_labels]))


def factor(x: Array, total: DType) -> Array:
    """`x` in the type that we form its products in. f64 stays: NumPy has no fast wider product."""
    return x.astype(np.float64 if total.is_float else total.numpy)
