"""Compiles one math function into a loop over arrays, and measures its error in ulp."""

import ctypes
import math
from functools import cache, partial

import ml_dtypes
import mpmath
import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.operators import OPERATORS
from tolk_mlir.lowering.builder import Builder
from tolk_mlir.lowering.codegen import emit_object
from tolk_mlir.lowering.math import lower_math
from tolk_mlir.lowering.printer import print_llvm
from tolk_mlir.lowering.types import I32, I64, PTR, register_type
from tolk_mlir.runtime.cpu.loader import load_object
from tolk_mlir.targets import get_target

FLOATS = (DType.F32, DType.F64)
INEXACT = (
    *("exp", "exp2", "expm1", "sinh", "cosh", "tanh", "log", "log2", "log10", "log1p"),
    *("asinh", "acosh", "atanh", "sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("erf", "erfc", "cbrt", "hypot", "pow"),
)
EXACT = ("fmod", "mod", "floordiv", "nextafter")
RUNNABLE = [
    name
    for name in ("x86-64", "x86-64-v3", "x86-64-v4", "aarch64")
    if get_target(name).features <= get_target("host").features
]


def llvm_text(name, dtype, target, lanes, constant=None, hardware=True):
    """A function `apply(count, result, *operands)`, or a kernel with a thread for each register.

    With `constant`, that is the second operand.
    """
    arity = OPERATORS[name].arity - (constant is not None)
    b = Builder("apply", [I64, *[PTR] * (arity + 1)], target=target)
    count, result, *arrays = b.parameters
    type_ = register_type(dtype).vector(lanes)

    def body(index):
        operands = [b.load(type_, b.offset(array, index, type_.element)) for array in arrays]
        operands += [] if constant is None else [b.const(type_, constant)]
        value = lower_math(b, name, dtype, operands, hardware=hardware)
        b.store(value, b.offset(result, index, type_.element))

    on_gpu = target.family == "nvptx"
    if on_gpu:
        body(b.convert("zext", b.intrinsic("llvm.nvvm.read.ptx.sreg.tid.x", I32), I64) * lanes)
    else:
        b.loop(0, count, body, step=lanes)
    text = print_llvm([b.finish()], b.globals)
    return text.replace("define void", "define ptx_kernel void") if on_gpu else text


class Loop:
    """The function, to be called on arrays of any one length."""

    def __init__(self, name, dtype, target="host", lanes=None, constant=None):
        target = get_target(target)
        self.dtype, self.lanes = dtype, lanes or target.vector_bytes // dtype.itemsize
        text = llvm_text(name, dtype, target, self.lanes, constant)
        self.library = load_object(emit_object(text, target), ["apply"])

    def bind(self, *arrays):
        """A call on the result and the operands, which are whole registers long."""
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(arrays))
        return partial(signature(self.library["apply"]), len(arrays[0]), *(x.ctypes.data for x in arrays))

    def __call__(self, *operands):
        count = len(operands[0])
        arrays = [np.pad(np.asarray(x, self.dtype.numpy), (0, -count % self.lanes)) for x in operands]
        result = np.empty_like(arrays[0])
        self.bind(result, *arrays)()
        return result[:count]


compiled = cache(Loop)


def specials(dtype):
    info = np.finfo(dtype.numpy)
    ends = [
        info.smallest_subnormal,
        info.smallest_normal,
        info.max,
        2.0**info.nmant + 1,
        2.0 ** (info.nmant + 1),
    ]
    values = np.array([0, 0.5, 0.75, 1, 1.5, 2, 3, np.inf, np.nan, *ends], dtype.numpy)
    return np.concatenate([values, -values])


def any_bits(rng, dtype, count):
    """Every exponent is as likely as any other."""
    return rng.integers(0, 1 << dtype.bits, count, f"u{dtype.itemsize}").view(dtype.numpy)


@np.errstate(all="ignore")
def samples(name, dtype, count, seed=0):
    """Operands that cover all exponents, the special values, and where functions turn, vanish or overflow."""
    rng, info, kind = np.random.default_rng(seed), np.finfo(dtype.numpy), dtype.numpy.type

    def signed(x):
        return (x * rng.choice([-1, 1], len(x))).astype(kind)

    def spread(low, high):
        return signed(2 ** rng.uniform(low, high, count))

    def around(centers):
        return signed(rng.choice(centers, count)) * (1 + spread(-info.nmant - 1, -3))

    special = specials(dtype)
    if OPERATORS[name].arity == 1:
        limits = np.array([info.maxexp, info.maxexp + 1, info.minexp, info.minexp - info.nmant - 1])
        logs = limits * math.log(2)
        edges = around([*limits, *logs, *np.sqrt(-logs[2:]), float(info.max), float(info.smallest_normal)])
        turns = signed(np.rint(abs(spread(0, 32))).astype(np.longdouble) * np.arccos(np.longdouble(0)))
        ordinary = signed(rng.uniform(0, 1, count)), spread(-3, 5), spread(-30, 11), around([0.5, 1.0])
        subnormal = spread(info.minexp - info.nmant, info.minexp)
        return [np.concatenate([special, any_bits(rng, dtype, count), *ordinary, subnormal, edges, turns])]
    x = any_bits(rng, dtype, count)
    pairs = [
        (np.repeat(special, len(special)), np.tile(special, len(special))),
        (x, any_bits(rng, dtype, count)),
        (x, x * spread(-2, 2)),
        (spread(-4, 8), spread(-4, 4)),
        (spread(-4, 4), np.rint(spread(0, 6))),
        (spread(info.minexp - info.nmant, info.minexp + 40), spread(info.minexp - info.nmant, info.minexp)),
    ]
    if name == "pow":
        for base in (abs(x), abs(around([1.0])), abs(spread(-1, 1))):
            pairs.append(
                (base, (signed(rng.uniform(0, 1.2, count)) * info.maxexp / np.log2(base)).astype(kind))
            )
    else:
        y = spread(-20, 20)
        pairs.append((y * np.rint(spread(0, 30)), y))
    return [np.concatenate(column) for column in zip(*pairs, strict=True)]


def _long_double(function, rounded):
    """mpmath's `function`, except where Python's `rounded` one is exact or mpmath has no signed zero."""

    def apply(x):
        if not 0 < abs(x) < 28:
            return np.longdouble(rounded(x))
        with mpmath.workprec(80):
            return np.longdouble(str(function(x)))

    return np.vectorize(apply, [np.longdouble])


@np.errstate(all="ignore")
def reference(name, *operands):
    """The function in at least 11 more bits than the operands have."""
    single = operands[0].dtype == np.float32
    if name in ("erf", "erfc"):
        rounded = getattr(math, name)
        return (np.vectorize(rounded) if single else _long_double(getattr(mpmath, name), rounded))(*operands)
    return getattr(np, name)(*(x.astype(np.float64 if single else np.longdouble) for x in operands))


@np.errstate(all="ignore")
def ulp_errors(result, exact):
    """Infinite where a NaN, an overflow or a sign is wrong."""
    info, rounded = ml_dtypes.finfo(result.dtype), exact.astype(result.dtype)
    exponent = np.frexp(np.maximum(abs(exact), float(info.smallest_normal)))[1]
    errors = (abs(result - exact) / np.ldexp(exact.dtype.type(1), exponent - info.nmant - 1)).astype(float)
    errors = np.where(np.isinf(rounded), np.where(result == rounded, 0, np.inf), errors)
    errors[(np.signbit(result) != np.signbit(exact)) | np.isnan(result) | ((exact == 0) & (result != 0))] = (
        np.inf
    )
    return np.where(np.isnan(exact), np.where(np.isnan(result), 0, np.inf), errors)


@np.errstate(all="ignore")
def numpy_result(name, *operands):
    return getattr(np, "floor_divide" if name == "floordiv" else name)(*operands)


def same_bits(result, expected):
    """For each element, with all NaNs alike."""
    kind = f"u{result.itemsize}"
    return (result.view(kind) == expected.view(kind)) | ((result != result) & (expected != expected))
