"""The operators of `algebra.operators` on registers, with NumPy's meaning: nothing traps or gives poison.

Those that take more than a few instructions are in `lowering.math`, and casts are in `lowering.conversions`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.lowering.builder import Builder, Value
from tolk_mlir.lowering.conversions import absolute
from tolk_mlir.lowering.types import F32, F64

_ROUNDINGS = {"floor": "llvm.floor", "ceil": "llvm.ceil", "trunc": "llvm.trunc", "rint": "llvm.roundeven"}
_DIVISIONS = ("floordiv", "mod", "fmod")
_PLAIN = frozenset(
    (
        *(
            "select",
            "eq",
            "ne",
            "lt",
            "le",
            "gt",
            "ge",
            "max",
            "min",
            "add",
            "sub",
            "mul",
            "div",
            "neg",
            "abs",
        ),
        *("and", "or", "xor", "not", "shl", "shr", "popcount", "copysign", "sqrt", *_ROUNDINGS),
    )
)


def is_plain(name: str, dtype: DType) -> bool:
    """Whether `apply` takes this operator."""
    return name in _PLAIN or (name in _DIVISIONS and dtype.is_integer)


def apply(b: Builder, name: str, dtype: DType, operands: Sequence[Value]) -> Value:
    """`dtype` is that of the operands. A scalar beside vectors stands for itself in every lane."""
    if name == "select":
        condition, *arms = operands
        if arms[0].type.is_float and b.target.triple.startswith("aarch64"):
            # LLVM would make `x > 1 ? x : 1` into `fmaxnm`, which gives NaN for a signalling NaN.
            arms = [
                b.intrinsic("llvm.arithmetic.fence", x.type, x) if x.constant is None else x for x in arms
            ]
        return b.select(condition, *arms)
    if len(operands) == 1:
        return _unary(b, name, dtype, operands[0])
    left, right = b.match(*operands)
    match name:
        case "eq":
            return b.eq(left, right)
        case "ne":
            return b.ne(left, right)
        case "lt" | "le" | "gt" | "ge":
            return b.compare(("o" if dtype.is_float else "s" if dtype.is_signed else "u") + name, left, right)
        case "max" | "min":
            return _extreme(b, name, dtype, left, right)
        case "shl" | "shr":
            return _shift(b, name, dtype, left, right)
        case "floordiv" | "mod" | "fmod":
            return _divide(b, name, dtype, left, right)
        case "copysign":
            return b.intrinsic("llvm.copysign", left.type, left, right)
    return b.binary("f" * dtype.is_float + name, left, right)


def _unary(b: Builder, name: str, dtype: DType, value: Value) -> Value:
    match name:
        case "neg":
            return -value
        case "not":
            return ~value
        case "abs" if dtype.is_float:
            return absolute(b, value)
        case "abs":
            return b.select(value < 0, -value, value) if dtype.is_signed else value
        case "popcount":
            return b.intrinsic("llvm.ctpop", value.type, value)
        case "sqrt":
            return b.intrinsic("llvm.sqrt", value.type, value)
    if b.target.triple.startswith("x86") and "sse4.1" not in b.target.features:
        return _round_by_adding(b, name, value)
    return b.intrinsic(_ROUNDINGS[name], value.type, value)


def _round_by_adding(b: Builder, name: str, value: Value) -> Value:
    whole = 2.0 ** (23 if value.type.bits == 32 else 52)
    size = absolute(b, value)
    rounded = size + whole - whole
    if name != "rint":
        down, up = (
            b.select(rounded > size, rounded - 1, rounded),
            b.select(rounded < size, rounded + 1, rounded),
        )
        rounded = down if name == "trunc" else b.select(value < 0 if name == "floor" else value > 0, up, down)
    return b.select(size < whole, b.intrinsic("llvm.copysign", value.type, rounded, value), value)


def _extreme(b: Builder, name: str, dtype: DType, left: Value, right: Value) -> Value:
    if dtype is DType.BOOL:
        return left | right if name == "max" else left & right
    if dtype.is_integer:
        return b.intrinsic(f"llvm.{'s' if dtype.is_signed else 'u'}{name}", left.type, left, right)
    if not b.target.triple.startswith("x86"):
        return b.intrinsic(f"llvm.{name}imum", left.type, left, right)
    # This select is x86's own instruction, which gives its second operand for a NaN or for two zeros, as
    # NumPy does. `llvm.maximum` would also order the zeros, at twice the cost.
    beats = "gt" if name == "max" else "lt"
    if isinstance(right.constant, float) and not math.isnan(right.constant):
        return b.select(b.compare("u" + beats, left, right), left, right)
    plain = b.select(b.compare("o" + beats, left, right), left, right)
    if left.type.lanes > 1:
        # A comparison's ones are a NaN, and any unit can `or` them in.
        nan = b.convert("sext", b.compare("uno", left, left), left.type.as_integer.element)
        return b.bitcast(b.bitcast(plain, nan.type) | nan, left.type)
    # With `left` in place of the constant, LLVM would merge the selects and lose that instruction.
    return b.select(b.compare("uno", left, left), math.nan, plain)


def _shift(b: Builder, name: str, dtype: DType, value: Value, count: Value) -> Value:
    in_range = b.compare("ult", count, dtype.bits)
    if name == "shr" and dtype.is_signed:
        return b.binary("ashr", value, b.select(in_range, count, dtype.bits - 1))
    if dtype.bits == 64 and b.target.family != "cpu" and count.constant is None:
        # LLVM 22 would leave the range check to PTX's shift, which sees only the count's low 32 bits.
        value, count = b.select(in_range, value, 0), count & 63
        return value << count if name == "shl" else value >> count
    return b.select(in_range, value << count if name == "shl" else value >> count, 0)


def _divide(b: Builder, name: str, dtype: DType, left: Value, right: Value) -> Value:
    by_zero = b.eq(right, 0)
    by_minus_one = b.eq(right, -1) & int(dtype.is_signed)
    divisor = b.select(by_zero | by_minus_one, 1, right)
    quotient = _truncated_quotient(b, dtype, left, divisor)
    remainder = left - quotient * divisor
    if dtype.is_signed and name != "fmod":
        overshot = b.ne(remainder, 0) & (remainder ^ divisor < 0)
        quotient = b.select(overshot, quotient - 1, quotient)
        remainder = b.select(overshot, remainder + divisor, remainder)
    return b.select(by_zero, 0, b.select(by_minus_one, -left, quotient)) if name == "floordiv" else remainder


def _truncated_quotient(b: Builder, dtype: DType, left: Value, divisor: Value) -> Value:
    sign = "s" if dtype.is_signed else "u"
    if b.target.family != "cpu" or left.type.lanes == 1 or dtype.bits == 64 or divisor.constant is not None:
        return b.binary(f"{sign}div", left, divisor)
    # There is no vector integer division. In a float with enough bits, the quotient truncates to the exact
    # one.
    left_float, right_float = (
        b.convert(f"{sign}itofp", x, F64 if dtype.bits == 32 else F32) for x in (left, divisor)
    )
    return b.convert(f"fpto{sign}i", left_float / right_float, left.type.element)
