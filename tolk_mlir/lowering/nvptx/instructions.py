"""Emitting the ops of the nvvm dialect through the builder."""

from __future__ import annotations

from functools import cache

from xdsl.dialects.builtin import StringAttr

from tolk_mlir.dialects import nvvm
from tolk_mlir.lowering.builder import Builder, Value
from tolk_mlir.lowering.function import Properties
from tolk_mlir.lowering.types import F32, F64, I1, I16, I32, I64, integer

GLOBAL, SHARED = 1, 3
"""LLVM's address spaces."""

_TYPES = {"b": I1, "h": I16, "r": I32, "l": I64, "f": F32, "d": F64}


@cache
def _properties(form: str) -> Properties:
    return {"form": StringAttr(form)}


def emit(b: Builder, name: str, form: str = "", *operands: Value | int) -> list[Value]:
    """The results of `nvvm.name`. A number becomes a constant of the type that its slot has."""
    name = f"nvvm.{name}"
    assembly = nvvm.assembly_of(name, form)
    values = [
        operand if isinstance(operand, Value) else b.const(_TYPES[letter], operand)
        for operand, letter in zip(operands, assembly.operands, strict=True)
    ]
    results = [_TYPES[letter] for letter in assembly.results]
    if nvvm.ROWS[name].pure:
        return [b.pure(nvvm.OPS[name], results[0], values, _properties(form), form)]
    return b.several(nvvm.OPS[name], results, values, _properties(form))


def exchange(b: Builder, value: Value, distance: int) -> Value:
    """What the lane whose number differs in the bits of `distance` holds, for a value of any type."""
    type_ = value.type
    bits = type_.bits * type_.lanes
    if bits <= 32:
        word = b.convert("zext", b.bitcast(value, integer(bits)), I32)
        return b.bitcast(b.convert("trunc", emit(b, "shfl", "bfly", word, distance)[0], integer(bits)), type_)
    words = b.bitcast(value, I32.vector(bits // 32))
    return b.bitcast(b.pack([exchange(b, b.extract(words, i), distance) for i in range(bits // 32)]), type_)
