"""The element types, and their NumPy counterparts."""

from __future__ import annotations

from enum import Enum
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Scalar = bool | int | float
_NUMPY_LACKS = {"bf16": ml_dtypes.bfloat16, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


class DType(Enum):
    """An element type. Its value is its spelling in IR text."""

    BOOL = "bool"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    U8 = "u8"
    U16 = "u16"
    U32 = "u32"
    U64 = "u64"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"
    E4M3 = "e4m3"
    """It has no infinity: what is too large for it becomes NaN."""
    E5M2 = "e5m2"

    __hash__ = object.__hash__  # Enum's own is written in Python, and every type's hash calls it.

    def __init__(self, text: str) -> None:
        self.is_float = "f" in text or text[0] == "e"
        self.is_signed = text[0] == "i"
        self.is_unsigned = text[0] == "u"
        self.is_integer = self.is_signed or self.is_unsigned
        self.bits = 8 if text == "bool" or text[0] == "e" else int(text.lstrip("biuf"))
        self.itemsize = self.bits // 8
        self.is_narrow_float = self.is_float and self.bits < 32
        self.is_foreign = text in _NUMPY_LACKS
        """Whether NumPy has it only through ml_dtypes."""
        self.numpy: np.dtype[Any] = np.dtype(
            _NUMPY_LACKS.get(text, bool if text == "bool" else f"{text[0]}{self.itemsize}")
        )

    def __str__(self) -> str:
        return self.value

    @staticmethod
    def of(dtype: DType | npt.DTypeLike) -> DType:
        """The type of a NumPy dtype in either byte order. Raises `KeyError` for one that we lack."""
        if isinstance(dtype, DType):
            return dtype
        given = np.dtype(dtype)
        return _OF_NUMPY[given if given.isnative else given.newbyteorder("=")]

    @property
    def computed_as(self) -> DType:
        """The type that arithmetic on this one is carried out in."""
        return DType.F32 if self.is_narrow_float else self

    @cached_property
    def lowest(self) -> Scalar:
        if self.is_float:
            return -self.highest
        return int(np.iinfo(self.numpy).min) if self.is_integer else False

    @cached_property
    def highest(self) -> Scalar:
        if self.is_float:
            return 448.0 if self is DType.E4M3 else np.inf
        return int(np.iinfo(self.numpy).max) if self.is_integer else True

    def scalar(self, value: Any) -> Scalar:
        """`value` rounded or wrapped to this type, as a Python number."""
        if self.is_integer:
            return (int(value) - int(self.lowest)) % (1 << self.bits) + int(self.lowest)
        with np.errstate(over="ignore"):
            return float(np.asarray(value).astype(self.numpy)) if self.is_float else bool(value)


_OF_NUMPY = {dtype.numpy: dtype for dtype in DType}
