"""The scalar operators and reduction kinds that all three dialects share.

An operator means what its NumPy ufunc does, on operands that already have one dtype. So integers wrap,
`floordiv`, `mod` and `fmod` by an integer zero give 0, a shift by the width or more shifts everything out,
and `max` and `min` propagate NaN. `pow` of integers with a negative exponent truncates the exact value.
`popcount` counts the bits as they are stored, where NumPy counts those of the absolute value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tolk_mlir.algebra.dtypes import DType, Scalar

_FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
_INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
_NUMBERS = _FLOATS | _INTEGERS
_BITS = _INTEGERS | {DType.BOOL}
_ALL = frozenset(DType)


@dataclass(frozen=True)
class Operator:
    name: str
    arity: int
    accepts: frozenset[DType]
    cost: int
    """Roughly, the vector instructions that one application takes."""
    compares: bool = False

    def misuse(self, operands: Sequence[DType], result: DType) -> str | None:
        """Why these types are wrong for this operator, if they are."""
        if len(operands) != self.arity:
            return f"{self.name} takes {self.arity} operands, not {len(operands)}"
        if self.name == "select":
            if operands[0] is not DType.BOOL:
                return f"the condition of select must be bool, not {operands[0]}"
            operands = operands[1:]
        dtype = operands[0]
        if any(other is not dtype for other in operands):
            return f"the operands of {self.name} differ in dtype: {', '.join(map(str, operands))}"
        if dtype not in self.accepts:
            return f"{self.name} does not take {dtype}"
        if self.name == "bitcast":
            fits = result in _NUMBERS and result.bits == dtype.bits
        else:
            fits = self.name == "cast" or result is (DType.BOOL if self.compares else dtype)
        return None if fits else f"{self.name} of {dtype} cannot give {result}"


def _family(
    names: str, arity: int, accepts: frozenset[DType], cost: int, compares: bool = False
) -> dict[str, Operator]:
    return {name: Operator(name, arity, accepts, cost, compares) for name in names.split()}


OPERATORS: dict[str, Operator] = {
    **_family("cast", 1, _ALL, 1),
    **_family("bitcast", 1, _NUMBERS, 0),
    **_family("select", 3, _ALL, 1),
    **_family("eq ne lt le gt ge", 2, _ALL, 1, compares=True),
    **_family("max min", 2, _ALL, 2),
    **_family("add sub mul", 2, _NUMBERS, 1),
    **_family("neg abs", 1, _NUMBERS, 1),
    **_family("floordiv mod fmod pow", 2, _NUMBERS, 40),
    **_family("and or xor", 2, _BITS, 1),
    **_family("not", 1, _BITS, 1),
    **_family("shl shr", 2, _INTEGERS, 2),
    **_family("popcount", 1, _INTEGERS, 2),
    **_family("gcd", 2, _INTEGERS, 100),
    **_family("div", 2, _FLOATS, 6),
    **_family("copysign nextafter", 2, _FLOATS, 3),
    **_family("atan2 hypot", 2, _FLOATS, 40),
    **_family("floor ceil trunc rint", 1, _FLOATS, 1),
    **_family("sqrt", 1, _FLOATS, 8),
    **_family("exp exp2", 1, _FLOATS, 14),
    **_family("expm1 log log2 log10 log1p tanh erf", 1, _FLOATS, 24),
    **_family("sin cos tan asin acos atan sinh cosh asinh acosh atanh cbrt erfc", 1, _FLOATS, 40),
}

REDUCTIONS = ("add", "mul", "max", "min", "and", "or", "xor")
"""The operators that a reduction, scan or scatter may combine with."""


def identity(kind: str, dtype: DType) -> Scalar:
    """The value that a reduction starts from, and that its masked elements take."""
    values = {"mul": 1, "max": dtype.lowest, "min": dtype.highest, "and": -1}
    return dtype.scalar(values.get(kind, 0))
