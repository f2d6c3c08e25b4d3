"""Exponentials and hyperbolic functions. All start from `x = n * ln 2 + r`, with `n` whole and `r` small."""

from __future__ import annotations

import math
from collections.abc import Callable

from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.math.coefficients import LN2, POLYNOMIALS
from tolk_mlir.lowering.math.floats import Floats, pieces

LOG2_E = float(1 / LN2)
_STEPS = tuple(2 ** (step / 32) for step in range(32))
_LARGEST_SINGLE = (2 - 2.0**-23) * 2.0**127


def ln2_parts(f: Floats) -> tuple[float, ...]:
    """ln 2 in two parts, the first so short that its product with any exponent is exact."""
    return pieces(LN2, 15 if f.single else 41, f.digits)


def exponent_bounds(f: Floats) -> tuple[int, int]:
    """Powers of two that give 0 and infinity.

    Masked scores end up at the lower one, so it must not make a subnormal, which is slow. There, `scale`
    multiplies by an exact 0, or has `scalef` fall well below the subnormals.
    """
    return -f.bias - f.digits - 20 * f.avx512, f.bias + 2


def in_range(f: Floats, x: Value) -> Value:
    """`x` clamped to where `exp` is already 0 or infinite."""
    low, high = exponent_bounds(f)
    return f.clamp(x, low / LOG2_E, high / LOG2_E)


def scale(f: Floats, x: Value, n: Value, bits: Value) -> Value:
    """`x * 2**n`, with `n` within the bounds. `n` and `bits` are from `nearest`, biased by `2 * f.bias`."""
    if f.avx512:
        return f.masked_instruction("scalef", x, n)
    # 2**n need not be a float, so part of it is applied second.
    second = f.select(f.bits(n) < 0, 2.0**-f.digits, 4.0)
    return x * f.from_bits((bits << f.stored) - f.bits(second)) * second


def expm1_near_zero(f: Floats, r: Value) -> Value:
    """For `|r| <= ln 2 / 2`."""
    return f.fma(r * r, f.polynomial("expm1", r), r)


def _power(f: Floats, x: Value, factor: float, rest: Callable[[Value, Value], Value]) -> Value:
    """`2**(factor * x)`, as `exp(r) * 2**n` for a whole `n`. `rest(x, n)` gives that `r`.

    The polynomial is scaled down and the power of two up, so that one product rounds a subnormal result, and
    is an exact 0 at the lower bound. The few powers that this leaves too large for a float take a branch.
    """
    x = f.at_least(x, (-f.bias - f.digits) / factor)
    n, bits = f.nearest(x, factor, f.bias + f.digits)
    small = f.horner(rest(x, n), [each * 2.0**-f.digits for each in (1.0, *POLYNOMIALS["exp", f.grade])])

    def huge() -> list[Value]:
        raised = small * 2.0 ** (f.digits + 2) * f.power_of_two(bits - f.digits - 2)
        return [f.select(n > f.bias - f.digits, f.select(n > f.bias + 1, math.inf, raised), usual)]

    usual = small * f.power_of_two(bits)
    return f.b.branch(f.any_over(bits, 1.5 * 2.0**f.stored + 2 * f.bias), huge, [usual])[0]


def exp(f: Floats, x: Value) -> Value:
    if f.has_units:
        return _exp_by_unit(f, x)
    if f.avx512 and f.single:
        return _exp_by_table(f, x)
    return _power(f, x, LOG2_E, lambda x, n: f.subtract_multiple(x, n, ln2_parts(f)))


def _exp_by_table(f: Floats, x: Value) -> Value:
    """`n` has five binary places, which index a table; `scalef` takes its whole part.

    A huge `x` needs no clamp: the quadratic is positive for any `r`, and `scalef(NaN, inf)` is `inf`.
    """
    x = f.at_least(x, exponent_bounds(f)[0] / LOG2_E)
    n, bits = f.nearest(x, LOG2_E, fraction=5)
    r = f.subtract_multiple(x, n, pieces(LN2, 24, 24))
    step = f.lookup(_STEPS, bits)
    return f.masked_instruction("scalef", f.fma(step * r, f.polynomial("exp_step", r), step), n)


def _exp_by_unit(f: Floats, x: Value) -> Value:
    """`ex2.approx` of the rounded `x / ln 2`, corrected by what that rounding lost."""
    n = x * LOG2_E
    power = f.unit("ex2.approx", n)
    # These two drop a NaN, and so keep the correction finite where the power is 0 or infinite.
    lost = f.b.intrinsic("llvm.maxnum", f.type, f.subtract_multiple(x, n, pieces(LN2, 24, 24)), f.const(-0.5))
    return f.fma(f.b.intrinsic("llvm.minnum", f.type, power, f.const(_LARGEST_SINGLE)), lost, power)


def exp2(f: Floats, x: Value) -> Value:
    if f.has_units:
        return f.unit("ex2.approx", x)
    return _power(f, x, 1, lambda x, n: (x - n) * float(LN2))


def _quarter_exp(f: Floats, x: Value) -> tuple[Value, Value]:
    """`s` and `q` with `exp(x) / 4 = s + s * q`, which is finite for as long as `sinh(x)` is."""
    x = f.clamp(x, -f.digits, (f.bias + 2.2) / LOG2_E)
    n, bits = f.nearest(x, LOG2_E, f.bias - 2)
    return f.power_of_two(bits), expm1_near_zero(f, f.subtract_multiple(x, n, ln2_parts(f)))


def _unless_tiny(f: Floats, x: Value, result: Value) -> Value:
    """Near 0 the function is `x` itself, whose sign and subnormal digits the formula would lose."""
    return f.select(f.abs(x) < 2.0**-f.digits, x, result)


def expm1(f: Floats, x: Value) -> Value:
    s, q = _quarter_exp(f, x)
    return _unless_tiny(f, x, f.fma(s, q, s - 0.25) * 4.0)


def sinh(f: Floats, x: Value) -> Value:
    """`(e + e / (e + 1)) / 2`, where `e = expm1(|x|)`."""
    s, q = _quarter_exp(f, f.abs(x))
    quarter = f.fma(s, q, s - 0.25)
    return _unless_tiny(f, x, f.copysign(f.fma(quarter, 2.0, quarter / (quarter + 0.25) * 0.5), x))


def cosh(f: Floats, x: Value) -> Value:
    s, q = _quarter_exp(f, f.abs(x))
    quarter = f.fma(s, q, s)
    return f.fma(quarter, 2.0, 0.125 / quarter)


def tanh(f: Floats, x: Value) -> Value:
    """The addition formula for `n * ln 2 / 2 + r`, whose first term's tanh is `(2**n - 1) / (2**n + 1)`."""
    limit = (f.digits + 4) * math.log(2) / 2
    x = f.clamp(x, -limit, limit)
    n, bits = f.nearest(x, 2 * LOG2_E, f.bias)
    # An error in r matters less and less as n grows, so one part of ln 2 will do.
    t = f.odd_series("tanh", f.fma(n, -float(LN2 / 2), x))
    power = f.power_of_two(bits)
    # Written as a negation, `minus` is -0 where n is 0, and so keeps the sign of t.
    minus, plus = -(1.0 - power), power + 1.0
    above, below = f.fma(plus, t, minus), f.fma(minus, t, plus)
    if not f.has_units:
        return above / below
    reciprocal = f.unit("rcp.approx.ftz.f", below)
    quotient = above * reciprocal
    return f.fma(f.fma(below, quotient, -above), -reciprocal, quotient)
