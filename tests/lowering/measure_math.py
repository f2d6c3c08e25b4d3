"""Prints the rows of the tables in `docs/math.md`, with a column for each CPU target that runs here.

python tests/lowering/measure_math.py sampled|sweep|exhaustive|speed [FUNCTION ...]
"""

import ctypes
import sys
import timeit
from functools import partial

import numpy as np
from math_support import FLOATS, INEXACT, RUNNABLE, compiled, reference, samples, ulp_errors

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.operators import OPERATORS
from tolk_mlir.lowering.builder import Builder
from tolk_mlir.lowering.codegen import emit_object
from tolk_mlir.lowering.math import lower_math
from tolk_mlir.lowering.math.floats import Floats
from tolk_mlir.lowering.printer import print_llvm
from tolk_mlir.lowering.types import F32, F64, I32, I64
from tolk_mlir.runtime.cpu.loader import load_object
from tolk_mlir.targets import get_target

LANES, STEP = 16, 61


def sampled(name):
    """The worst error in ulp on the tests' operands, only more of them."""
    for dtype in FLOATS:
        operands = samples(name, dtype, 5000 if name.startswith("erf") and dtype is DType.F64 else 200000)
        exact = reference(name, *operands)
        for target in RUNNABLE:
            yield ulp_errors(compiled(name, dtype, target)(*operands), exact).max()


def _with_second_operand(b, name, x, bits):
    """One that is scattered by `bits`, and keeps a power in range or the two within 2**30 of each other."""
    share = b.convert("sitofp", bits * 0x2545F491, F32) * 2.0**-31
    if name == "pow":
        x = b.intrinsic("llvm.fabs", x.type, x)
        return [x, share * 150.0 / lower_math(b, "log2", DType.F32, [x])]
    sign = b.select(b.eq(bits & 1, 0), x, -x)
    return [x, sign * lower_math(b, "exp2", DType.F32, [share * 30.0])]


def sweep(name, step=STEP):
    """The worst error in ulp on every `step`-th f32, against our f64 function."""
    for target in map(get_target, RUNNABLE):
        b = Builder("worst", [], F64, target=target)
        f = Floats(b, F64.vector(LANES), hardware=False)

        def body(index, worst, b=b, f=f):
            bits = b.convert("trunc", index, I32) + b.const(
                I32.vector(LANES), tuple(range(0, LANES * step, step))
            )
            x = b.bitcast(bits, F32.vector(LANES))
            operands = [x] if OPERATORS[name].arity == 1 else _with_second_operand(b, name, x, bits)
            result = lower_math(b, name, DType.F32, operands)
            exact = lower_math(b, name, DType.F64, [b.convert("fpext", each, F64) for each in operands])
            binade = f.at_least(f.from_bits(f.bits(exact) & 0x7FF << 52), 2.0**-126)
            error = f.abs(b.convert("fpext", result, F64) - exact) / binade * 2.0**23
            infinite = b.eq(result, b.convert("fptrunc", exact, F32)) & (f.abs(exact) > 2.0**128 - 2.0**104)
            agree = infinite | (b.ne(result, result) & b.ne(exact, exact))
            error = f.select(agree, 0.0, f.select(b.ne(error, error), np.inf, error))
            return [f.select(error > worst, error, worst)]

        (worst,) = b.loop(0, b.const(I64, 1 << 32), body, [f.const(0.0)], step=LANES * step)
        b.ret(b.intrinsic("llvm.vector.reduce.fmax", F64, worst))
        library = load_object(emit_object(print_llvm([b.finish()], b.globals), target), ["worst"])
        yield ctypes.CFUNCTYPE(ctypes.c_double)(library["worst"])()


def speed(name):
    """Nanoseconds for an f32 element in the cache, on one core. The last column is NumPy's, if it has one."""
    x = np.random.default_rng(0).uniform(0.1, 1, 1 << 15).astype(np.float32) + (name == "acosh")
    arrays = [x] * (2 if name in ("pow", "atan2", "hypot") else 1)
    out = np.empty_like(x)
    calls = [compiled(name, DType.F32, target).bind(out, *arrays) for target in RUNNABLE]
    calls += [lambda: getattr(np, name)(*arrays, out=out)] if hasattr(np, name) else []
    for call in calls:
        yield min(timeit.repeat(call, number=10, repeat=20)) / 10 / len(x) * 1e9


if __name__ == "__main__":
    measure = {"sampled": sampled, "sweep": sweep, "exhaustive": partial(sweep, step=1), "speed": speed}[
        sys.argv[1]
    ]
    for function in sys.argv[2:] or INEXACT:
        print(f"| `{function}` |", *(f"{figure:.2f} |" for figure in measure(function)), flush=True)
