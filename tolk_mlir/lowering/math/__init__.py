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
from tolk_mlir.targets.description import Target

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

_SHORT = frozenset(("exp", "exp2", "expm1", "tanh", "sinh", "cosh", "log", "log2", "log1p", "sin", "cos"))
"""These are inlined, as is `hypot`. The rest are long, so each register calls one copy; `pow` decides."""


def _is_short(name: str, dtype: DType) -> bool:
    return name in _SHORT or (name == "erf" and dtype is DType.F32)


def interleaved(target: Target, name: str, dtype: DType) -> int:
    """How many registers should go through the operator as one long vector.

    LLVM then takes each step for all of them in turn, so that a CPU need not look past one whole chain of
    dependent instructions to find the next. AVX-512's own instructions take only one register.
    """
    return 4 if target.family == "cpu" and "avx512f" not in target.features and _is_short(name, dtype) else 1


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
    if _is_short(name, dtype) or name in ("hypot", "pow"):
        return _FUNCTIONS[name](f, *operands)
    return f.call(_FUNCTIONS[name], *operands)
