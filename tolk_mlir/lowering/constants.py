"""Constants of the `llvm` dialect: their normal form, their attributes, and arithmetic on integer ones."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, FloatAttr, IntegerAttr, TensorType, VectorType
from xdsl.ir import Attribute

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.lowering.types import BF16, F16, F32, F64, Type, integer

Literal = Any
"""A number, or a tuple with a number for each lane."""

_DOUBLE = struct.Struct("d")
_FLOATS = {F16: DType.F16, BF16: DType.BF16, F32: DType.F32, F64: DType.F64}


def normalize(type_: Type, literal: Literal) -> tuple[Literal, Hashable]:
    """`literal` wrapped or rounded to the type, and a key that is equal only for equal bits."""
    if isinstance(literal, tuple):
        assert len(literal) == type_.lanes
        half = 1 << type_.bits - 1
        if type_.kind == "int" and -half <= min(literal) < max(literal) < half:
            return literal, (type_, literal)
        lanes, keys = zip(*(normalize(type_.element, lane) for lane in literal), strict=True)
        if len(set(keys)) > 1:
            return lanes, (type_, keys if type_.is_float else lanes)
        literal = lanes[0]
    if type_.kind == "float":
        return _round(type_, _DOUBLE.pack(literal))
    half = 1 << type_.bits - 1
    literal = (operator.index(literal) + half) % (half << 1) - half
    return literal, (type_, literal)


@lru_cache(4096)
def _round(type_: Type, bits: bytes) -> tuple[float, Hashable]:
    number = float(_FLOATS[type_.element].scalar(*_DOUBLE.unpack(bits)))
    return number, (type_, _DOUBLE.pack(number))


def constant_attribute(type_: Type, literal: Literal) -> tuple[Type, Attribute]:
    """The attribute of a constant, and its type: `type_`, or else integers that hold the same bits."""
    # The key keeps 0.0 and -0.0 apart, which Python holds equal.
    return _attribute(type_, *normalize(type_, literal))


@lru_cache(4096)
def _attribute(type_: Type, literal: Literal, _key: Hashable) -> tuple[Type, Attribute]:
    element: Any = type_.element.attribute
    if type_.lanes == 1:
        return type_, FloatAttr(literal, element) if type_.is_float else IntegerAttr(literal, element)
    lanes = literal if isinstance(literal, tuple) else (literal,)
    # xDSL prints a vector's infinities and large whole numbers in a form that it reads back as other numbers,
    # and zeros of both signs as one zero.
    if type_.is_float and (len(lanes) > 1 or not abs(literal) < 1e5):
        type_, element, lanes = type_.as_integer, integer(type_.bits).attribute, _bits(type_.element, lanes)
    return type_, DenseIntOrFPElementsAttr.from_list(VectorType(element, [type_.lanes]), lanes)


def table_attribute(type_: Type, literals: Sequence[Literal]) -> Attribute:
    """Floats are held as their bits."""
    element: Any = type_.as_integer.attribute
    entries = _bits(type_, literals) if type_.is_float else [normalize(type_, entry)[0] for entry in literals]
    return DenseIntOrFPElementsAttr.from_list(TensorType(element, [len(entries)]), entries)


def _bits(type_: Type, floats: Sequence[float]) -> Any:
    return np.array(floats, _FLOATS[type_].numpy).view(f"i{type_.bits // 8}").tolist()


_SIGNED: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "eq": operator.eq,
    "ne": operator.ne,
    "slt": operator.lt,
    "sle": operator.le,
    "sgt": operator.gt,
    "sge": operator.ge,
}


def fold(name: str, left: Literal, right: Literal, lanes: int) -> Literal | None:
    """An integer instruction or predicate applied to two constants, or None if we leave it to LLVM."""
    apply = _SIGNED.get(name)
    if apply is None:
        return None
    if not isinstance(left, tuple) and not isinstance(right, tuple):
        return apply(left, right)
    return tuple(map(apply, spread(left, lanes), spread(right, lanes)))


def spread(literal: Literal, lanes: int) -> tuple[Any, ...]:
    return literal if isinstance(literal, tuple) else (literal,) * lanes
