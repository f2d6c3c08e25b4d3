"""Our own math functions, written once for every target, as instructions that need no library.

Each is within 4 ulp over the whole range of its type, and has C's and NumPy's special cases. `docs/math.md`
has the methods and the measured errors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.lowering.builder import Builder, Value
from tolk_mlir.lowering.math import (
    error_function,
    exponential,
    integers,
    logarithm,
    power,
    remainder,
    trigonometry,
)
from tolk_mlir.lowering.math.floats import Floats

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "pow": power.power,
    **{
        name: getattr(module, name)
        for module, names in (
            (exponential, "exp exp2 expm1 sinh cosh tanh"),
            (logarithm, "log log2 log10 log1p asinh acosh atanh"),
            (trigonometry, "sin cos tan asin acos atan atan2"),
            (error_function, "erf erfc"),
            (power, "cbrt hypot"),
            (remainder, "fmod mod floordiv"),
        )
        for name in names.split()
    },
}

_INLINE = frozenset(("exp", "exp2", "expm1", "tanh", "sinh", "cosh", "log", "log2", "log1p", "hypot", "pow"))
"""The rest are long, so each register calls one copy. `pow` decides for itself."""


def lower_math(
    b: Builder, name: str, dtype: DType, operands: Sequence[Value], *, hardware: bool = True
) -> Value:
    """The operator `name` of operands that have one type, with any number of lanes.

    Floats are f32 or f64, except for `nextafter`. `hardware` allows a GPU's approximate instructions, where
    their documented error keeps the result within the bound. Functions and tables may join `b.globals`.
    """
    if name == "nextafter":
        return integers.nextafter(b, dtype, *operands)
    if dtype.is_integer:
        return {"pow": integers.power, "gcd": integers.gcd}[name](b, dtype, *operands)
    f = Floats(b, operands[0].type, hardware)
    if name in _INLINE or (name == "erf" and f.single):
        return _FUNCTIONS[name](f, *operands)
    return f.call(_FUNCTIONS[name], *operands)
