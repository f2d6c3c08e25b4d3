"""Products with a matrix in its stored form. Decoding is ordinary ops, which fusion puts inside the product.

    few rows     sum over groups of  scale * (sum of x * code)     one multiplication for each code
    many rows    sum of  x * (scale * code)                        a panel is decoded once for them all

Scales that do not vary along the sum are applied to its result. No weight is rounded on the way: the factors
are widened to f32 where the activation's type is too narrow. Only f16's range may fall short.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.formats import DIGITS, FEW_ROWS
from tolk_mlir.algebra.index import Index, product
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Labels
from tolk_mlir.ops.encoding import (
    Stored,
    code_values,
    group_values,
    leading,
    outer_scales,
    padded,
    scale_value,
)
from tolk_mlir.ops.movement import moveaxis, reshape
from tolk_mlir.ops.products import batch_labels, matmul, require_aligned
from tolk_mlir.ops.values import (
    Value,
    broadcast_shapes,
    broadcast_to,
    conform,
    emit,
    lift,
    materialize,
    promoted,
)


def _contract(left: Value, right: Value, subscripts: str, batch: int, **formats: str | None) -> Value:
    """`subscripts` are those of the two factors and the result, after `batch` axes that all have."""
    labels = Labels(*((*batch_labels(batch), *letters) for letters in subscripts.split()))
    extents = dict(zip(labels.left + labels.right, left.shape + right.shape, strict=True))
    shape = tuple(extents[name] for name in labels.result)
    return emit(tolk.ContractOp, [left, right], left.dtype.computed_as, shape, labels=labels, **formats)


def _spread(x: Value, batch: Sequence[Index], rank: int) -> Value:
    return broadcast_to(x, (*batch, *x.shape[x.ndim - rank :]))


def _is_given(x: Value) -> bool:
    source = x.ssa.owner
    while isinstance(source, tolk.ViewOp):
        source = source.input.owner
    return isinstance(source, Block | tolk.MaterializeOp)


def _panels(x: Value, weight: Stored, x_format: str | None) -> Value:
    """`x[..., row, depth]` times the weight, as `[..., row, panel, column]`."""
    form, (*batch, rows, depth) = weight.format, x.shape
    formats = {"left_format": x_format, "right_format": form.name}
    few, wide = rows.is_constant and int(rows) <= FEW_ROWS, x.dtype.computed_as
    if few:
        # Each panel reads all of it, an element at a time, so it is not worth computing more than once.
        x = lift(x, wide) if _is_given(x) else materialize(lift(x, wide))
    if few and form.is_grouped:
        codes = _spread(lift(code_values(weight), wide), batch, 3)
        panels, groups, width = codes.shape[-3], depth // form.group, codes.shape[-1]
        codes = reshape(codes, (*batch, panels, groups, form.group, width))
        sums = _contract(
            reshape(x, (*batch, rows, groups, form.group)), codes, "mgk pgkc mpgc", len(batch), **formats
        )
        scales = broadcast_to(lift(scale_value(weight.scales[0]), wide), (*batch, panels, groups, width))
        return _contract(sums, scales, "mpgc pgc mpc", len(batch))
    dtype = DType.BF16 if x.dtype.bits == 8 else x.dtype
    dtype = dtype if form.digits <= DIGITS.get(dtype, 0) else wide
    values = _spread(lift(group_values(weight), dtype), batch, 3)
    return _contract(lift(x, dtype), values, "mk pkc mpc", len(batch), **formats)


def _weight_product(x: Value, weight: Stored, x_format: str | None) -> Value:
    if not x.ndim:
        raise ValueError("matmul: an input operand does not have enough dimensions")
    require_aligned(x.shape[-1], Index.of(weight.depth))
    x = conform(x, (*x.shape[:-1], Index.of(weight.depth)))
    outer, batch = x.shape[:-1], weight.codes.shape[:-3]
    if batch:
        batch = broadcast_shapes(x.shape[:-2], batch)
        outer = (*batch, *x.shape[-2:-1])
    x = _spread(x, batch, 2) if batch and x.ndim > 1 else reshape(x, (product(x.shape[:-1]), weight.depth))
    x = padded(_spread(x, batch, 2), -1, weight.format.group if weight.format.is_grouped else 1)
    total = _panels(x, weight, x_format)
    for scale in outer_scales(weight):
        total *= lift(moveaxis(scale, -2, -3), total.dtype)
    return leading(reshape(total, (*outer, total.shape[-2] * total.shape[-1])), [weight.columns])


def stored_matmul(x: Value | Stored, weight: Value | Stored, dtype: DType | None = None) -> Value:
    """`x @ weight`. By default the result has the type of `x`, or f32 if that has 8 bits."""
    if isinstance(weight, Stored) and weight.format.extent == "token":
        raise ValueError("fp8/token is for activations: it goes on the left of a product")
    if isinstance(x, Stored) and x.format.extent != "token":
        raise ValueError(f"{x.format.name} is for weights: it goes on the right of a product")
    left = x.codes if isinstance(x, Stored) else x
    if not left.dtype.is_float:
        left = lift(left, promoted([left, lift(0.0, DType.F32)]))
    if isinstance(weight, Stored):
        total = _weight_product(left, weight, x.format.name if isinstance(x, Stored) else None)
    else:
        common = weight.dtype if weight.dtype.is_float else DType.F32
        total = matmul(lift(left, common), lift(weight, common), common.computed_as)
    if isinstance(x, Stored):
        columns = isinstance(weight, Stored) or weight.ndim > 1
        total *= x.scales[0] if columns and left.ndim > 1 else reshape(x.scales[0], left.shape[:-1])
    return lift(total, dtype or (left.dtype if left.dtype.bits > 8 else total.dtype))
