"""Weights of under 8 bits: `MatMulNBits` of com.microsoft, and 4-bit initializers of `DequantizeLinear`.

Their codes stay packed in the program. Constants are laid out again as `ops.encoding` lays out its own, and
the ops that decode them fuse into the product.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np
from onnx.defs import OpSchema

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.formats import FORMATS
from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects import tolk
from tolk_mlir.onnx.model import Array
from tolk_mlir.onnx.operators.registry import choice, converts
from tolk_mlir.ops.encoding import PER_WORD, Stored, decode, leading, panel_width
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.indexing import gather
from tolk_mlir.ops.movement import permute, repeat, reshape
from tolk_mlir.ops.products import matmul, require_aligned
from tolk_mlir.ops.values import Value, apply, constant, iota, lift

FOUR_BITS = tuple(map(np.dtype, (ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float4_e2m1fn)))


def _matrix(codes: Array, element: str) -> Value:
    """4-bit codes, one to a byte, as the f32 values of packed ones. An `int4` code is its value plus 8."""
    depth, columns = codes.shape
    width = panel_width(columns)
    codes = np.pad(codes, ((0, -depth % PER_WORD), (0, -columns % width)))
    fields = codes.reshape(-1, PER_WORD // 2, 2, codes.shape[1] // width, width).transpose(3, 0, 4, 1, 2)
    words = np.ascontiguousarray(fields[..., 0] | fields[..., 1] << 4).view("<u4")[..., 0]
    unscaled = FORMATS["int4/g32"]._replace(element=element, extent="none")
    return decode(Stored(unscaled, constant(words, copy=False), (), depth, columns))


def four_bit_values(array: Array) -> Value:
    """An array of one of `FOUR_BITS`, as f32."""
    if array.ndim < 2 or not array.size:
        return constant(array.astype(np.float32))
    codes = array.view(np.uint8).reshape(-1, array.shape[-1]) & 15
    if array.dtype == ml_dtypes.uint4:
        return reshape(_matrix(codes, "int4") + 8.0, array.shape)
    return reshape(
        _matrix(codes ^ 8, "int4") if array.dtype == ml_dtypes.int4 else _matrix(codes, "e2m1"), array.shape
    )


def _by_rows(x: Value, columns: int) -> Value:
    """`x`, which has a run for each column, as a matrix with that many. A constant is turned now."""
    if isinstance(x.ssa.owner, tolk.DenseOp):
        return constant(x.ssa.owner.array.reshape(columns, -1).T)
    return permute(reshape(x, (columns, -1)), (1, 0))


def _fields(packed: Value, bits: int, rows: int) -> Value:
    """Each byte holds several rows, the first in its lowest bits."""
    count = 8 // bits
    if packed.dtype is not DType.U8 or packed.shape[0] != -(-rows // count):
        raise ValueError(f"a column needs {rows} codes of {bits} bits, in bytes")
    spread = lift(repeat(packed, count, 0), DType.I32)
    places = lift(iota(spread.shape, tolk.coordinates(1)[0] % count * bits), DType.I32)
    return leading(lift(apply("shr", spread, places) & 2**bits - 1, DType.F32), (rows, packed.shape[1]))


def _centered_codes(b: Value, bits: int, rows: int, columns: int) -> Value:
    """Less the zero point that applies when none is given."""
    if (
        bits == 4
        and isinstance(b.ssa.owner, tolk.DenseOp)
        and b.dtype is DType.U8
        and b.size == rows * columns // 2
    ):
        pairs = b.ssa.owner.array.reshape(columns, -1)
        return _matrix(np.stack([pairs & 15, pairs >> 4], -1).reshape(columns, rows).T, "int4")
    return _fields(_by_rows(b, columns), bits, rows) - float(2 ** (bits - 1))


@converts("MatMulNBits")
def _matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    """`accuracy_level` allows rounding `a` more coarsely, which is never done."""
    choice("bits", bits, (2, 4, 8))
    if min(K, N) < 1 or block_size < 16 or block_size & block_size - 1:
        raise ValueError("K and N must be positive, and block_size a power of two from 16 on")
    if not all(each.size.is_constant for each in (b, scales)):
        refuse("shape", "the weights and their scales need fixed sizes")
    blocks = -(-K // block_size)
    if scales.size != N * blocks or not a.ndim:
        raise ValueError(f"it needs {N * blocks} scales, and an input with an axis of {K}")
    require_aligned(a.shape[-1], Index.of(K))

    def for_each_row(parameter: Value) -> Value:
        rows = (
            repeat(parameter, block_size, 0) if g_idx is None else gather(parameter, [lift(g_idx, DType.I64)])
        )
        if int(rows.shape[0]) < K or parameter.shape[0] != blocks:
            raise ValueError("it needs a zero point for each block, and g_idx a block for each row")
        return leading(rows, (K, N))

    codes = leading(_centered_codes(b, bits, blocks * block_size, N), (K, N))
    if zero_points is not None:
        zeros = _by_rows(zero_points, N)
        zeros = lift(zeros, DType.F32) if zeros.dtype.is_float else _fields(zeros, bits, blocks)
        codes -= for_each_row(zeros - float(2 ** (bits - 1)))
    weights = lift(codes * for_each_row(lift(_by_rows(scales, N), DType.F32)), a.dtype)
    total = matmul(a, weights, a.dtype.computed_as)
    return lift(total if bias is None else total + lift(bias, total.dtype), a.dtype)


def _schema() -> OpSchema:
    optional = OpSchema.FormalParameterOption.Optional
    floats = ["tensor(float)", "tensor(float16)", "tensor(bfloat16)"]
    inputs = [
        OpSchema.FormalParameter(*each) for each in (("A", "T"), ("B", "tensor(uint8)"), ("scales", "T"))
    ]
    for name, kind in (("zero_points", "Z"), ("g_idx", "tensor(int32)"), ("bias", "T")):
        inputs.append(OpSchema.FormalParameter(name, kind, param_option=optional))
    required = {"K": True, "N": True, "block_size": True, "bits": False, "accuracy_level": False}
    return OpSchema(
        "MatMulNBits",
        "com.microsoft",
        1,
        inputs=inputs,
        outputs=[OpSchema.FormalParameter("Y", "T")],
        type_constraints=[("T", floats, ""), ("Z", [*floats, "tensor(uint8)"], "")],
        attributes=[
            OpSchema.Attribute(n, OpSchema.AttrType.INT, required=must) for n, must in required.items()
        ],
    )


CONTRIBUTED = {(schema.domain, schema.name): schema for schema in [_schema()]}
"""The operators that onnx itself has no schema for."""
