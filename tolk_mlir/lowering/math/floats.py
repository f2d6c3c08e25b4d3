"""The vocabulary of the math functions: one float type on one target, and its bits, bounds and polynomials.

The result for a lane depends on the target, but never on the other lanes or on how many there are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.lowering import arithmetic, shuffles
from tolk_mlir.lowering.builder import Builder, Operand, Value
from tolk_mlir.lowering.math.coefficients import POLYNOMIALS
from tolk_mlir.lowering.types import F32, F64, I32, Type, integer

_CURRENT_ROUNDING = 4


@cache
def pieces(constant: Fraction, *widths: int) -> tuple[float, ...]:
    """Floats with these numbers of significant bits, whose sum is as near `constant` as can be."""
    parts = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(constant)[1] - width)
        part = round(constant / unit) * unit
        parts.append(float(part))
        constant -= part
    return tuple(parts)


class Floats:
    def __init__(self, b: Builder, type_: Type, hardware: bool, grade: str = "") -> None:
        self.b, self.type, self.hardware = b, type_, hardware
        self.single = type_.bits == 32
        self.grade = grade or ("single" if self.single else "double")
        """Which polynomials to use: `widened` is single precision, worked out in doubles."""
        self.digits, self.bias = (24, 127) if self.single else (53, 1023)
        self.stored = self.digits - 1
        """The bits below the exponent field."""
        self.sign_bit = 1 << type_.bits - 1
        self.least_normal = 2.0 ** (1 - self.bias)
        self.avx512 = "avx512f" in b.target.features
        self.threaded = b.target.lanes > 1
        """Whether a vector is only a thread's list of scalars."""
        self.has_units = hardware and self.threaded and self.single
        """Whether we may use the approximations of a GPU's special function units."""

    def const(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else self.b.const(self.type, number)

    def select(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        return self.b.select(condition, self.const(then), self.const(otherwise))

    def fma(self, left: Operand, right: Operand, addend: Operand) -> Value:
        """Rounded twice on a target without FMA, and every formula allows for that."""
        return self.b.fma(self.const(left), right, addend)

    def apply(self, name: str, *operands: Value) -> Value:
        """An operator of `lowering.arithmetic`."""
        return arithmetic.apply(self.b, name, DType.F32 if self.single else DType.F64, operands)

    def abs(self, x: Value) -> Value:
        return self.b.intrinsic("llvm.fabs", self.type, x)

    def sqrt(self, x: Value) -> Value:
        return self.b.intrinsic("llvm.sqrt", self.type, x)

    def copysign(self, magnitude: Operand, sign: Value) -> Value:
        return self.b.intrinsic("llvm.copysign", self.type, self.const(magnitude), sign)

    def bits(self, x: Value) -> Value:
        return self.b.bitcast(x, self.type.as_integer)

    def from_bits(self, bits: Value) -> Value:
        return self.b.bitcast(bits, self.type)

    def any_over(self, bits: Value, bound: float) -> Value:
        """Whether the float in any lane is over a positive bound. A NaN may count either way."""
        b = self.b
        if self.single and not self.threaded:
            # Several registers are cheaper to merge before the comparison than after it.
            lanes = b.target.vector_bytes // 4
            bits = shuffles.across_lanes(
                b, bits, lambda *two: arithmetic.apply(b, "max", DType.I32, two), lanes
            )
        return b.any(bits > b.bitcast(b.const(self.type.vector(bits.type.lanes), bound), bits.type))

    def flip(self, x: Value, bits: Value) -> Value:
        """`-x` where the top bit of `bits` is set."""
        return self.from_bits(self.bits(x) ^ (bits & self.sign_bit))

    def at_least(self, x: Value, bound: float) -> Value:
        """NaN stays NaN. The select is one instruction on x86, and the intrinsic is elsewhere."""
        if self.b.target.triple.startswith("x86") or not self.single:
            return self.select(x < bound, bound, x)
        return self.b.intrinsic("llvm.maximum", self.type, x, self.const(bound))

    def at_most(self, x: Value, bound: float) -> Value:
        if self.b.target.triple.startswith("x86") or not self.single:
            return self.select(x > bound, bound, x)
        return self.b.intrinsic("llvm.minimum", self.type, x, self.const(bound))

    def clamp(self, x: Value, low: float, high: float) -> Value:
        return self.at_most(self.at_least(x, low), high)

    def nearest(self, x: Value, factor: float = 1, bias: int = 0, fraction: int = 0) -> tuple[Value, Value]:
        """`x * factor` rounded to `fraction` binary places, and bits that end in its digits plus `bias`.

        Adding a large constant does the rounding, so the product must be far below `2**(digits - fraction)`.
        """
        large = 1.5 * 2.0 ** (self.stored - fraction) + bias
        shifted = x + large if factor == 1 else self.fma(x, factor, large)
        return shifted - large, self.bits(shifted)

    def power_of_two(self, biased: Value) -> Value:
        """The float whose exponent field is the low bits of `biased`."""
        return self.from_bits(biased << self.stored)

    def subtract_multiple(self, x: Value, count: Value, parts: Sequence[float]) -> Value:
        """`x - count * sum(parts)`, a part at a time, so that the cancellation loses nothing."""
        for part in parts:
            x = self.fma(count, -part, x)
        return x

    def horner(self, x: Value, coefficients: Sequence[Operand]) -> Value:
        total = self.const(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self.fma(total, x, coefficient)
        return total

    def polynomial(self, name: str, x: Value) -> Value:
        return self.horner(x, POLYNOMIALS[name, self.grade])

    def odd_series(self, name: str, x: Value, square: Value | None = None) -> Value:
        """`x + x**3 * P(x**2)`, which keeps the sign of a zero."""
        square = x * x if square is None else square
        # Adding 0 turns a cube of -0 into 0, so that the term stays -0 when P is negative.
        cube = self.fma(x, square, 0.0) if POLYNOMIALS[name, self.grade][0] < 0 else x * square
        return self.fma(cube, self.polynomial(name, square), x)

    def exact_sum(self, larger: Operand, smaller: Value) -> tuple[Value, Value]:
        """The rounded sum and its error. `larger` may also be 0."""
        total = smaller + larger
        return total, (larger - total) + smaller

    def halves(self, x: Value) -> tuple[Value, Value]:
        """The leading half of the digits of `x`, and the rest."""
        high = self.from_bits(self.bits(x) & -(1 << (self.digits + 1) // 2))
        return high, x - high

    def exact_product(self, left: Value, right: Operand) -> tuple[Value, Value]:
        """The rounded product and its error."""
        product = left * right
        if self.b.has_fma:
            return product, self.fma(left, right, -product)
        (a, b), (c, d) = self.halves(left), self.halves(self.const(right))
        return product, a * c - product + a * d + b * c + b * d

    def remainder(self, x: Operand, left: Value, right: Value) -> Value:
        """`x - left * right`, without the product's rounding error, where the two nearly cancel."""
        if self.b.has_fma:
            return self.fma(-left, right, x)
        product, error = self.exact_product(left, right)
        return x - product - error

    def widened(self, function: Callable[..., Value], *operands: Value) -> Value:
        """A single-precision function worked out in doubles, and so very nearly correctly rounded."""
        wide = Floats(self.b, F64.vector(self.type.lanes), self.hardware, "widened")
        result = function(wide, *(self.b.convert("fpext", operand, F64) for operand in operands))
        return self.b.convert("fptrunc", result, F32)

    def unit(self, name: str, x: Value) -> Value:
        """A GPU's approximation, such as `ex2.approx`, of each lane."""
        lanes = (self.b.extract(x, lane) for lane in range(self.type.lanes))
        return self.b.pack([self.b.intrinsic(f"llvm.nvvm.{name}", F32, lane) for lane in lanes])

    def masked_instruction(self, name: str, *operands: Value, control: int | None = None) -> Value:
        """An AVX-512 instruction, such as `scalef`, with no lane masked."""
        b, suffix = self.b, "ps" if self.single else "pd"

        def emit(*registers: Value) -> Value:
            type_ = registers[0].type
            controls = [] if control is None else [b.const(I32, control)]
            rest = (registers[0], b.const(integer(type_.lanes), -1), b.const(I32, _CURRENT_ROUNDING))
            return b.intrinsic(
                f"llvm.x86.avx512.mask.{name}.{suffix}.512", type_, *registers, *controls, *rest
            )

        return self._by_registers(emit, operands)

    def lookup(self, table: Sequence[float], index: Value) -> Value:
        """With AVX-512, the entry among 32 singles that the low five bits of `index` name."""
        b, type_ = self.b, F32.vector(16)
        low, high = b.const(type_, tuple(table[:16])), b.const(type_, tuple(table[16:]))
        name = "llvm.x86.avx512.vpermi2var.ps.512"
        return self._by_registers(lambda register: b.intrinsic(name, type_, low, register, high), [index])

    def _by_registers(self, emit: Callable[..., Value], operands: Sequence[Value]) -> Value:
        """Apply `emit`, which takes whole 512-bit registers, to operands of any length."""
        b, lanes, width = self.b, self.type.lanes, 512 // self.type.bits
        result = None
        for start in range(0, lanes, width):
            chosen = [lane if lane < lanes else -1 for lane in range(start, start + width)]
            part = emit(*(b.splat(x, width) if lanes == 1 else b.shuffle(x, None, chosen) for x in operands))
            part = b.shuffle(part, None, [lane if lane < width else -1 for lane in range(lanes)])
            merged = [lane if lane < start else lanes + lane - start for lane in range(lanes)]
            result = part if result is None else b.shuffle(result, part, merged)
        assert result is not None
        return result

    def call(self, function: Callable[..., Value], *operands: Value) -> Value:
        """`function(self, *operands)`, emitted once for each type as a function of its own, and called."""
        b, lanes = self.b, self.type.lanes
        if self.threaded and lanes > 1:
            scalar = Floats(b, self.type.element, self.hardware, self.grade)
            columns = ([b.extract(operand, lane) for operand in operands] for lane in range(lanes))
            return b.pack([scalar.call(function, *column) for column in columns])
        name = f"tolk_math_{function.__name__}_{lanes}x{self.grade}{'_units' * self.has_units}"

        def body(inner: Builder) -> Value:
            return function(Floats(inner, self.type, self.hardware, self.grade), *inner.parameters)

        return outlined(b, name, body, self.type, *operands)


def outlined(
    b: Builder, name: str, body: Callable[[Builder], Value], result: Type, *operands: Value
) -> Value:
    """A call of the internal function `name`, which `body` builds unless it is there already."""
    if name not in b.globals:
        inner = Builder(name, [operand.type for operand in operands], result, target=b.target)
        inner.globals = b.globals
        inner.ret(body(inner))
        b.globals[name] = inner.finish(linkage="internal")
    return b.call(name, [result], *operands)[0]
