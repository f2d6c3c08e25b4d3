"""LLVM types as interned values that are cheap to compare, hash and take apart."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects import builtin, llvm
from xdsl.ir import Attribute

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.support.interning import interned


@dataclass(frozen=True, eq=False, slots=True)
class Type:
    """A scalar or a vector of scalars. One lane means a scalar: there are no vectors of length one."""

    attribute: Attribute
    kind: str
    """`int`, `float`, `pointer` or `struct`."""
    bits: int
    """Of one lane."""
    lanes: int = 1
    parts: tuple[Type, ...] = ()
    """A vector's element, or a struct's fields."""

    @property
    def element(self) -> Type:
        return self.parts[0] if self.lanes > 1 else self

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    def vector(self, lanes: int) -> Type:
        """This type's element in `lanes` lanes."""
        return _vector(self.element, lanes)

    @property
    def as_integer(self) -> Type:
        """The integers of the same width and lanes."""
        return _vector(integer(self.bits), self.lanes)

    def __repr__(self) -> str:
        return str(self.attribute)


@interned
def _vector(element: Type, lanes: int) -> Type:
    if lanes == 1:
        return element
    return Type(builtin.VectorType(element.attribute, [lanes]), element.kind, element.bits, lanes, (element,))


@interned
def integer(bits: int) -> Type:
    return Type(builtin.IntegerType(bits), "int", bits)


@interned
def pointer(space: int) -> Type:
    """A pointer into an address space; 0 is the generic one."""
    return Type(
        llvm.LLVMPointerType(builtin.IntAttr(space)) if space else llvm.LLVMPointerType(), "pointer", 64
    )


@interned
def struct(*fields: Type) -> Type:
    attribute = llvm.LLVMStructType.from_type_list([field.attribute for field in fields])
    return Type(attribute, "struct", 0, 1, fields)


I1, I8, I16, I32, I64 = (integer(bits) for bits in (1, 8, 16, 32, 64))
F16 = Type(builtin.f16, "float", 16)
BF16 = Type(builtin.bf16, "float", 16)
F32 = Type(builtin.f32, "float", 32)
F64 = Type(builtin.f64, "float", 64)
PTR = pointer(0)

_IN_REGISTERS = {dtype: integer(dtype.bits) for dtype in DType} | {
    DType.BOOL: I1,
    DType.F32: F32,
    DType.F64: F64,
}


def register_type(dtype: DType) -> Type:
    """How an element is held. f16 and bf16 are held as their bits, so that LLVM cannot widen them."""
    return _IN_REGISTERS[dtype]


def memory_type(dtype: DType) -> Type:
    return I8 if dtype is DType.BOOL else _IN_REGISTERS[dtype]
