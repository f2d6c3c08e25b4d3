"""Floating-point arithmetic and comparisons, scalar and packed.

Approximate instructions return the correctly rounded result, which is within their documented error.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tolk_mlir.runtime.sim import numbers
from tolk_mlir.runtime.sim.decoding import Decoder, Pure, Step, pure
from tolk_mlir.runtime.sim.hazards import Refusal
from tolk_mlir.runtime.sim.instructions.integers import COMPARISONS, combined, on_halves
from tolk_mlir.runtime.sim.numbers import TYPES, Array, canonical, flushed, odd_sum, rounded, unsigned, wide
from tolk_mlir.runtime.sim.state import Lanes, State
from tolk_mlir.runtime.sim.syntax import Instruction

HALF = r"(b?f16(?:x2)?)"
FLOAT = r"(b?f16(?:x2)?|f32|f64)"
MODE = r"(r[nzmp])"


def clamped(value: Array, clamp: str) -> Array:
    """`.sat` or `.relu`."""
    zero = np.zeros_like(value)
    if clamp == "sat":
        return np.where(value > zero, np.minimum(value, np.ones_like(value)), zero)
    return np.where(value <= zero, zero, value)


def _finish(
    function: Callable[..., Any], arity: int, name: str, flush: str | None, clamp: str | None
) -> Pure:
    def plain(*values: Array) -> Array:
        return canonical(function(*values))

    def modified(*values: Array) -> Array:
        result = flushed(function(*map(flushed, values))) if flush else function(*values)
        return canonical(clamped(result, clamp) if clamp else result)

    scalar = modified if flush or clamp else plain
    return Pure(on_halves(scalar, name[:-2]) if name.endswith("x2") else scalar, name, [name] * arity)


# A quotient or root of f32 values is never so near a shorter number that f64 would round onto it.
_IN_F64: dict[str, tuple[int, Callable[..., Any]]] = {
    "add": (2, lambda mode, a, b: odd_sum(a, b, mode)),
    "sub": (2, lambda mode, a, b: odd_sum(a, -b, mode)),
    "mul": (2, lambda mode, a, b: a * b),
    "fma": (3, lambda mode, a, b, c: odd_sum(a * b, c, mode)),
    "div": (2, lambda mode, a, b: a / b),
    "rcp": (1, lambda mode, a: 1 / a),
    "sqrt": (1, lambda mode, a: np.sqrt(a)),
}
_NATIVE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}


@pure(rf"(add|sub|mul)(?:\.{MODE})?(\.ftz)?(?:\.(sat))?\.(f32)")
@pure(rf"(fma)\.{MODE}(\.ftz)?(?:\.(sat))?\.(f32)")
@pure(rf"(div|rcp|sqrt)\.{MODE}(\.ftz)?()\.(f32)")
@pure(r"(add|sub|mul)(?:\.(rn))?()()\.(f64)")
@pure(r"(fma|div|rcp|sqrt)\.(rn)()()\.(f64)")
@pure(rf"(add|sub|mul)(?:\.(rn))?(\.ftz)?(?:\.(sat))?\.{HALF}")
@pure(rf"(fma)\.(rn)(\.ftz)?(?:\.(sat|relu))?\.{HALF}")
def _arithmetic(operation: str, written: str | None, flush: str | None, clamp: str | None, name: str) -> Pure:
    mode, element = written or "rn", name.removesuffix("x2")
    arity, exact = _IN_F64[operation]

    def emulated(*values: Array) -> Array:
        return rounded(exact(mode, *map(wide, values)), element, mode)

    if operation == "fma":
        function = numbers.fused_f64 if name == "f64" else emulated
    else:
        # NumPy computes 16-bit types in f32, which is wide enough for a second rounding to do no harm.
        function = _NATIVE[operation] if mode == "rn" else emulated
    return _finish(function, arity, name, flush, clamp)


_APPROXIMATE: dict[str, Callable[..., Any]] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
}


@pure(r"(ex2|lg2|sin|cos|tanh|rcp|sqrt|rsqrt)\.approx(\.ftz)?\.(f32)")
@pure(rf"(ex2|tanh)\.approx(\.ftz)?\.{HALF}")
@pure(r"(rsqrt)\.approx()\.(f64)")
def _approximate(operation: str, flush: str | None, name: str) -> Pure:
    function, element = _APPROXIMATE[operation], name.removesuffix("x2")
    return _finish(lambda value: rounded(function(wide(value)), element), 1, name, flush, None)


@pure(r"div\.(approx|full)(\.ftz)?\.f32")
def _approximate_division(kind: str, flush: str | None) -> Pure:
    def by_reciprocal(left: Array, right: Array) -> Any:
        return np.where(np.abs(right) > 2.0**126, left * np.copysign(np.float32(0), right), left / right)

    return _finish(np.divide if kind == "full" else by_reciprocal, 2, "f32", flush, None)


@pure(rf"(min|max)(\.ftz)?(\.NaN)?\.{FLOAT}")
def _extreme(operation: str, flush: str | None, keeps_nan: str | None, name: str) -> Pure:
    least = operation == "min"
    choose = (np.minimum if least else np.maximum) if keeps_nan else (np.fmin if least else np.fmax)
    merge = np.bitwise_or if least else np.bitwise_and

    def extreme(left: Array, right: Array) -> Array:
        # Equal values differ at most in the sign of zero, and -0 counts as the lesser.
        tied = merge(unsigned(left), unsigned(right)).view(left.dtype)
        chosen = choose(left, right) if keeps_nan else _ignoring_nan(choose, left, right)
        return np.where(left == right, tied, chosen)

    return _finish(extreme, 2, name, flush, None)


def _ignoring_nan(choose: Callable[..., Any], left: Array, right: Array) -> Array:
    # The C library's fmin and fmax do not ignore a signalling NaN.
    return np.where(np.isnan(left), right, np.where(np.isnan(right), left, choose(left, right)))


@pure(rf"(neg|abs)(\.ftz)?\.{FLOAT}")
def _sign(operation: str, flush: str | None, name: str) -> Pure:
    return _finish(np.negative if operation == "neg" else np.abs, 1, name, flush, None)


@pure(r"copysign\.(f32|f64)")
def _copy_sign(name: str) -> Pure:
    return Pure(lambda sign, magnitude: np.copysign(magnitude, sign), name, [name] * 2)


@pure(r"testp\.(finite|infinite|number|notanumber|normal|subnormal)\.(f32|f64)")
def _test(quality: str, name: str) -> Pure:
    def subnormal(value: Array) -> Any:
        return (value != 0) & (np.abs(value) < numbers.smallest_normal(TYPES[name]))

    tests: dict[str, Callable[..., Any]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda value: ~np.isnan(value),
        "notanumber": np.isnan,
        "normal": lambda value: np.isfinite(value) & ~subnormal(value),
        "subnormal": subnormal,
    }
    return Pure(tests[quality], "pred", [name])


@pure(rf"setp\.((?:eq|ne|lt|le|gt|ge)u?|num|nan)(?:\.(and|or|xor))?(\.ftz)?\.{FLOAT}")
def _compare(relation: str, combiner: str | None, flush: str | None, name: str) -> Pure:
    def compare(left: Array, right: Array) -> Any:
        if flush:
            left, right = flushed(left), flushed(right)
        if relation in ("eq", "lt", "le", "gt", "ge", "neu"):
            return COMPARISONS[relation[:2]](left, right)
        unordered = np.isnan(left) | np.isnan(right)
        if relation in ("num", "nan"):
            return unordered if relation == "nan" else ~unordered
        holds = COMPARISONS[relation[:2]](left, right)
        return holds | unordered if relation.endswith("u") else holds & ~unordered

    return combined(compare, combiner, name)


def set_two_predicates(decoder: Decoder, instruction: Instruction, meaning: Pure) -> Step:
    """`setp` with the destination `p|q`, on packed halves."""
    name = meaning.sources[0]
    if meaning.result != "pred" or not name.endswith("x2"):
        raise Refusal("it takes one destination")
    destination, left, right = instruction.operands
    scatter = decoder.targets(destination, "pred")
    sources = [decoder.source(operand, name) for operand in (left, right)]

    def step(state: State, lanes: Lanes) -> None:
        halves = [lanes.take(source(state)).view(TYPES[name[:-2]]) for source in sources]
        scatter(state, lanes, meaning.function(*halves))

    return step
