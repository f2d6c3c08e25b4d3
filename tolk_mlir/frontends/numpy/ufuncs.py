"""NumPy's ufuncs and their methods. NumPy itself chooses the loop, so types and type errors are its own."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.frontends.numpy.dispatch import implements, require_traced, store, unsupported
from tolk_mlir.frontends.numpy.numbers import Number
from tolk_mlir.frontends.numpy.trace import active
from tolk_mlir.frontends.numpy.tracer import Tracer, operand, traced
from tolk_mlir.ops import elementwise, movement, products, reductions
from tolk_mlir.ops.elementwise import isinf, isnan, widened
from tolk_mlir.ops.graph import user_location
from tolk_mlir.ops.values import (
    Value,
    apply,
    bitcast,
    broadcast_to,
    common_shape,
    dtype_of,
    fit,
    is_weak,
    lift,
    where,
)
from tolk_mlir.support import remarks


def _kept_unless_float(name: str) -> Callable[[Value], Value]:
    return lambda x: apply(name, x) if x.dtype.is_float else x


def _logical(name: str) -> Callable[..., Value]:
    return lambda *values: apply(name, *(lift(value, DType.BOOL) for value in values))


def _arithmetic(name: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: apply(reductions.combiner(name, x.dtype), x, y)


def _ignoring_nan(name: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: where(isnan(x), y, where(isnan(y), x, apply(name, x, y)))


def _scaled(factor: float) -> Callable[[Value], Value]:
    return lambda x: lift(widened(x)[0] * factor, x.dtype)


def _comparison(name: str) -> Callable[[Value, Value], Value]:
    def compare(x: Value, y: Value) -> Value:
        if x.dtype is y.dtype:
            return apply(name, x, y)
        # One is i64 and the other u64, which no type holds both of.
        answer = getattr(operator, name)(*((-1, 0) if x.dtype.is_signed else (0, -1)))
        negative = (x if x.dtype.is_signed else y) < 0
        return where(negative, answer, apply(name, lift(x, DType.U64), lift(y, DType.U64)))

    return compare


def _reciprocal(x: Value) -> Value:
    return 1 / x if x.dtype.is_float else lift(1.0 / lift(x, DType.F64), x.dtype)


def _lcm(x: Value, y: Value) -> Value:
    return abs(x) // apply("gcd", x, y) * abs(y)


def _modf(x: Value) -> tuple[Value, Value]:
    whole = apply("trunc", x)
    return apply("copysign", where(isinf(x), 0.0, x - whole), x), whole


def _ldexp(x: Value, exponent: Value) -> Value:
    # Three factors span the range of f64 without one of them overflowing. Only the last can round.
    count = elementwise.clip(lift(exponent, DType.I64), -2200, 2200)
    last = elementwise.clip(count, -1000, 1000)
    middle = elementwise.clip(count - last, -1000, 1000)
    result = lift(x, DType.F64)
    for part in (count - last - middle, middle, last):
        result = result * bitcast(apply("shl", part + 1023, 52), DType.F64)
    return lift(result, x.dtype)


_COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
_RENAMED = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    **{"subtract": "sub", "divide": "div", "floor_divide": "floordiv", "remainder": "mod", "negative": "neg"},
    **{"maximum": "max", "minimum": "min", "invert": "not", "left_shift": "shl", "right_shift": "shr"},
    **{"fabs": "abs", "power": "pow", "float_power": "pow"},
}
_SAME = "fmod gcd copysign nextafter hypot rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p erf erfc"
_SAME += " sin cos tan sinh cosh tanh"
UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, name) for name in _SAME.split()},
    **{name: partial(apply, ours) for name, ours in _RENAMED.items()},
    **{name: _comparison(ours) for name, ours in _COMPARISONS.items()},
    **{name: _kept_unless_float(name) for name in ("floor", "ceil", "trunc")},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    **{
        name: getattr(elementwise, name) for name in ("isnan", "isinf", "isfinite", "signbit", "sign", "clip")
    },
    **dict.fromkeys(("radians", "deg2rad"), _scaled(math.pi / 180)),
    **dict.fromkeys(("degrees", "rad2deg"), _scaled(180 / math.pi)),
    **dict.fromkeys(("positive", "conjugate"), lift),
    "add": _arithmetic("add"),
    "multiply": _arithmetic("mul"),
    "absolute": lambda x: abs(x) if x.dtype.is_float or x.dtype.is_signed else x,
    "square": lambda x: x * x,
    "reciprocal": _reciprocal,
    "fmax": _ignoring_nan("max"),
    "fmin": _ignoring_nan("min"),
    "logaddexp": elementwise.logaddexp,
    "logaddexp2": partial(elementwise.logaddexp, base=2),
    "heaviside": lambda x, at_zero: where(x > 0, 1, where(x < 0, 0, where(isnan(x), x, at_zero))),
    "bitwise_count": lambda x: lift(apply("popcount", abs(x)), DType.U8),
    "divmod": lambda x, y: (x // y, x % y),
    "lcm": _lcm,
    "modf": _modf,
    "ldexp": _ldexp,
}
"""By name, each as a function of values that have the types of NumPy's loop."""

_PRODUCTS = {"vecdot": "...k,...k->...", "matvec": "...mk,...k->...m", "vecmat": "...k,...kn->...n"}
_REDUCTIONS = {
    **{"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"},
    **{f"{family}_{name}": name for family in ("bitwise", "logical") for name in ("and", "or", "xor")},
}


def _loop(
    ufunc: np.ufunc, items: Sequence[Any], outs: Sequence[Any], dtype: Any, casting: Any = "same_kind"
) -> list[DType]:
    given = [item.dtype if type(item) is Tracer else item.__class__ for item in items]
    given = [np.dtype(bool) if kind is bool else kind for kind in given]
    given += [None if out is None else out.dtype for out in outs]
    signature = (*[None] * ufunc.nin, *[None if dtype is None else np.dtype(dtype)] * ufunc.nout)
    options = {} if dtype is None else {"signature": signature}
    return list(map(dtype_of, ufunc.resolve_dtypes(tuple(given), casting=casting, **options)))  # type: ignore[arg-type]


def _remark_on_widening(inputs: Sequence[Any], items: Sequence[Any], loop: DType) -> None:
    scalars = [item for item in inputs if type(item) is not Tracer and isinstance(item, np.generic)]
    if not scalars:
        return
    arrays = [item for item in items if type(item) is Tracer and item.ndim]
    narrow = [item for item in arrays if item._value.dtype.is_float and item.itemsize < loop.itemsize]
    if arrays and len(narrow) == len(arrays) and loop.is_float:
        message = (
            f"a NumPy {scalars[0].dtype} scalar widens this {narrow[0].dtype} array to {loop.numpy}; "
            "a Python number would not"
        )
        remarks.emit("jit", message, user_location())


def _small_exponent(exponent: Any, given: Any, loop: DType) -> Any:
    """The exponent as a Python number of the loop's kind, if it is a constant or is worth making one."""
    if type(given) is Number and isinstance(given, int | np.integer) and not given.dynamic:
        given = given.fixed() if given < 0 or (not given.varies and given <= 4) else given
    if type(given) in (Number, Tracer) or np.ndim(given):
        return exponent
    if loop.is_integer and given < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")
    return loop.scalar(np.asarray(given, loop.numpy))


def _power(name: str, base: Value, exponent: Value, given: Any) -> Value:
    known = _small_exponent(exponent, given, base.dtype)
    # To a scalar 0.5, NumPy's own loops take a square root, which differs from pow at -0 and -inf.
    roots = name == "power" and base.dtype in (DType.F32, DType.F64) and not getattr(given, "ndim", 0)
    if type(known) is float and known == 0.5 and not roots:
        return where(apply("eq", base, -math.inf), math.inf, abs(apply("sqrt", base)))
    result = elementwise.power(base, known)
    if roots and known is exponent and given.__class__ not in (int, list, tuple):
        return where(apply("eq", exponent, 0.5), apply("sqrt", base), result)
    return result


def _product(ufunc: np.ufunc, items: Sequence[Any], loop: Sequence[DType], axis: Any) -> Value:
    left, right = (traced(item).value for item in items)
    if not (left.dtype is right.dtype and left.dtype.computed_as is loop[0]):
        left, right = lift(left, loop[0]), lift(right, loop[1])
    if ufunc.__name__ == "matmul":
        return products.matmul(left, right, loop[2])
    if ufunc.__name__ == "vecdot":
        left, right = movement.moveaxis(left, axis, -1), movement.moveaxis(right, axis, -1)
    products.require_aligned(left.shape[-1], right.shape[-2 if ufunc.__name__ == "vecmat" else -1])
    return products.einsum(_PRODUCTS[ufunc.__name__], left, right, dtype=loop[2])


def _elementwise(name: str, inputs: Sequence[Any], items: Sequence[Any], loop: Sequence[DType]) -> Any:
    shape = common_shape([item.value for item in items if type(item) is Tracer])
    for position, item in enumerate(items if name in _COMPARISONS else ()):
        dtype = loop[position]
        if item.__class__ is int and dtype.is_integer and not dtype.lowest <= item <= dtype.highest:
            # Every element compares with an integer beyond its type as zero does.
            pair = (0, item) if position else (item, 0)
            return fit(bool(getattr(operator, _COMPARISONS[name])(*pair)), DType.BOOL, shape)
    values = [fit(item, dtype, shape) for item, dtype in zip(items, loop, strict=False)]
    if name in ("power", "float_power"):
        return _power(name, values[0], values[1], inputs[1])
    return UFUNCS[name](*values)


@implements("__call__")
def call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Sequence[Any] = (),
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: Any = "K",
    subok: bool = True,
    axis: Any = -1,
) -> Any:
    name = ufunc.__name__
    if name not in UFUNCS and name != "matmul" and name not in _PRODUCTS:
        unsupported(f"np.{name}", inputs)
    outs = list(out or [None] * ufunc.nout)
    for target in outs:
        if target is not None:
            require_traced(f"np.{name}", target)
    items = [operand(item) for item in inputs]
    loop = _loop(ufunc, items, outs, dtype, casting)
    _remark_on_widening(inputs, items, loop[0])
    results: Any = (
        _product(ufunc, items, loop, axis) if ufunc.signature else _elementwise(name, inputs, items, loop)
    )
    arrays = [item for item in items if type(item) is Tracer]
    answers = []
    for result, target in zip(results if ufunc.nout > 1 else [results], outs, strict=True):
        if target is None:
            # NumPy follows its operands' layout, and row-major order wherever they disagree.
            ordered = all(a.ordered for a in arrays) or (ufunc.signature is not None and result.ndim < 3)
            ordered = ordered or any(a.ordered and a.value.shape == result.shape for a in arrays)
            target = Tracer(result, not result.ndim, ordered and order != "F")
        else:
            with active().composite():
                new = broadcast_to(lift(result, target.value.dtype), target.value.shape)
                target.write(None, new if where is True else apply("select", traced(where), new, target))
        answers.append(target)
    return tuple(answers) if ufunc.nout > 1 else answers[0]


def _reduced(ufunc: np.ufunc, method: str, array: Any, dtype: Any, out: Any) -> Value:
    """The array in the type that NumPy reduces it in."""
    source = traced(array)
    if ufunc.__name__ not in (*_REDUCTIONS, *(("fmax", "fmin", "logaddexp") if method == "reduce" else ())):
        unsupported(f"np.{ufunc.__name__}.{method}", array)
    target = None if out is None else np.empty(1, out[0].dtype)
    wanted = ufunc.reduce(np.ones(1, source.dtype), dtype=dtype, keepdims=True, out=target).dtype
    return lift(source, dtype_of(wanted if out is None or dtype else np.result_type(wanted, source.dtype)))


@implements("reduce")
def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    name, value = ufunc.__name__, _reduced(ufunc, "reduce", array, dtype, out)
    axis = None if not value.ndim and axis in (0, -1) else axis
    if ufunc.identity is None and initial is None:
        if where is not True:
            raise ValueError(f"{name} has no identity, so to use a where mask one has to specify 'initial'")
        reductions.require_elements(
            value, axis, f"zero-size array to reduction operation {name} which has no identity"
        )
    start = None if initial is None else lift(operand(initial), value.dtype)
    if where is not True:
        neutral = value.dtype.scalar(ufunc.identity) if ufunc.identity is not None else start
        value = apply("select", broadcast_to(traced(where), value.shape), value, neutral)
    if name == "logaddexp":
        result = reductions.logsumexp(value, axis, keepdims)
    elif name in ("fmax", "fmin"):
        neutral = value.dtype.lowest if name == "fmax" else value.dtype.highest
        result = reductions.reduce(name[1:], apply("select", isnan(value), neutral, value), axis, keepdims)
        if value.dtype.is_float:
            result = apply("select", reductions.reduce("and", isnan(value), axis, keepdims), math.nan, result)
    else:
        result = reductions.reduce(_REDUCTIONS[name], value, axis, keepdims)
    result = result if start is None else UFUNCS[name](start, result)
    return result if out is None else store(f"np.{name}.reduce", out[0], traced(result))


@implements("accumulate")
def accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    value = _reduced(ufunc, "accumulate", array, dtype, out)
    result = reductions.scan(_REDUCTIONS[ufunc.__name__], value, axis)
    return result if out is None else store(f"np.{ufunc.__name__}.accumulate", out[0], traced(result))


@implements("outer")
def outer(ufunc: np.ufunc, left: Any, right: Any, **options: Any) -> Any:
    first, second = traced(left), traced(right)
    return call(ufunc, first[(..., *[None] * second.ndim)], second, **options)


@implements("at")
def at(ufunc: np.ufunc, array: Any, key: Any, updates: Any = None) -> None:
    name = f"np.{ufunc.__name__}.at"
    require_traced(name, array)
    if ufunc.__name__ not in (*_REDUCTIONS, "subtract"):
        unsupported(name, (array, key, updates))
    item, dtype = operand(updates), array.value.dtype
    loop = _loop(ufunc, [array, item], [None], None)[2]
    if loop is not dtype and not (loop.is_float and dtype.is_float):
        exact = loop.is_integer and dtype.is_integer and ufunc.__name__ not in ("maximum", "minimum")
        if not exact:
            unsupported(
                f"{name} of {loop} into {dtype}", (array, key, updates), "cast the values with astype"
            )
    value = lift(item if is_weak(item) else item.value, dtype)
    kind = reductions.combiner(_REDUCTIONS.get(ufunc.__name__, "add"), dtype)
    array.write(array.select(key), -value if ufunc.__name__ == "subtract" else value, kind)
