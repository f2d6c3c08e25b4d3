"""Index expressions and conditions as instructions.

By the time an expression gets here, its variables are values in registers, or `element(lanes)`: the number of
a vector's lane. Terms are added outermost first and the constant last, so that the builder hoists the longest
possible prefix, and neighbouring registers differ only in an address's displacement.

Sums and products may wrap, since their true value fits. What is compared or divided must be exact, so it
gets more than 64 bits where it needs them, as the length of `x[::sys.maxsize]` does.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from itertools import groupby

from tolk_mlir.algebra.index import (
    NEVER,
    ZERO,
    Call,
    Condition,
    Index,
    Monomial,
    maximum,
    minimum,
    variables_of,
)
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.lowering.builder import Builder, Value
from tolk_mlir.lowering.types import I1, I32, I64, Type, integer
from tolk_mlir.outcome import CauseAt, Phase, Unsupported

Terms = tuple[tuple[Monomial, int], ...]

_SMALL = 1 << 30
"""Values below this in size are computed in 32 bits, where one more addition cannot overflow."""
_WORD = 1 << 63
_IMMODEST = 1 << 40
"""What is this large even while every symbol is 1 may be no position in an array, and so not fit a word."""
_WIDE_BITS = (128, 256, 512)
"""LLVM is very slow on far more."""


class Indices:
    def __init__(self, b: Builder, *, narrow_scalars: bool) -> None:
        self.b = b
        self.ranges = Ranges()
        self._modest, self._utmost = Ranges(), Ranges()
        """As `ranges`, but with symbols of at most 1, and with any that fit a word."""
        self._narrow_scalars = narrow_scalars
        self._values: dict[str, Value] = {}
        self._variables: dict[tuple[Value, Index], Index] = {}
        self._elements: dict[str, int] = {}
        self._varying: set[str] = set()
        self._conditions: dict[Condition, Condition] = {}
        self._splits: dict[Terms, tuple[Terms, Index]] = {}
        self._lanes: dict[Terms, tuple[int, ...] | None] = {}
        self._wide_types: dict[str, Type | None] = {}
        self._emitted: dict[Hashable, Value] = {}
        self._always = b.const(I1, True)

    def symbol(self, name: str, value: Value) -> None:
        self._values[name] = value
        self._modest.declare(name, 2)
        self._utmost.declare(name, _WORD)

    def _declare(self, name: str, extent: Index) -> Index:
        self._modest.declare(name, extent)
        self._utmost.declare(name, extent)
        return self.ranges.declare(name, extent)

    def variable(self, value: Value, extent: Index) -> Index:
        """A variable for `value`, a scalar or a vector, which lies in `[0, extent)`."""
        if (value, extent) not in self._variables:
            # No name in the IR can begin like this.
            name = f"#{len(self._variables)}"
            self._variables[value, extent] = self._declare(name, extent)
            self._values[name] = value
            if value.type.lanes > 1:
                self._varying.add(name)
        return self._variables[value, extent]

    def element(self, lanes: int) -> Index:
        if lanes == 1:
            return ZERO
        name = f"#element{lanes}"
        if name in self._elements:
            return Index.var(name)
        self._elements[name] = lanes
        self._varying.add(name)
        return self._declare(name, Index.of(lanes))

    def split(self, index: Index) -> tuple[Index, Index]:
        """The part that is the same in all lanes, with the constant, and the rest."""
        if index.terms not in self._splits:
            varying = tuple(
                t for t in index.terms if any(self._varying & variables_of(atom) for atom in t[0])
            )
            self._splits[index.terms] = tuple(t for t in index.terms if t not in varying), Index(varying, 0)
        uniform, rest = self._splits[index.terms]
        return Index(uniform, index.offset), rest

    def by_lane(self, index: Index) -> tuple[int, ...] | None:
        """The value in each lane, if that is known now and is not plainly one number."""
        if index.terms not in self._lanes:
            name, *others = index.variables or ("",)
            lanes = range(0 if others else self._elements.get(name, 0))
            self._lanes[index.terms] = tuple(index.evaluate({name: i}) - index.offset for i in lanes) or None
        known = self._lanes[index.terms]
        return tuple([value + index.offset for value in known]) if known and index.offset else known

    def in_lane(self, index: Index, lanes: int, lane: int) -> Index:
        """What `index` is in one lane of a vector of `lanes`."""
        values: dict[str, Index | int] = {}
        for name in sorted(index.variables & self._varying):
            if name not in self._elements:
                values[name] = self.variable(
                    self.b.extract(self._values[name], lane), self.ranges.extents[name]
                )
            elif self._elements[name] == lanes:
                values[name] = lane
        return index.substitute(values)

    def is_small(self, *indices: Index) -> bool:
        return all(abs(end) < _SMALL for index in indices for end in self.ranges.interval(index))

    def width(self, *indices: Index) -> Type:
        """The integer type to compute these in."""
        worthwhile = self._narrow_scalars or any(not self._varying.isdisjoint(i.variables) for i in indices)
        return I32 if worthwhile and self.is_small(*indices) else I64

    def _wide_type(self, *indices: Index) -> Type | None:
        """A type that holds these, if 64 bits may not."""
        terms = [term for index in indices for term in index.terms]
        immodest = _reach(self._modest, indices) >= _IMMODEST or any(
            abs(scale) >= _IMMODEST or any(map(self._wide_type_of, monomial)) for monomial, scale in terms
        )
        if not immodest or (most := _reach(self._utmost, indices)) < _WORD:
            return None
        for bits in _WIDE_BITS:
            if most < 1 << bits - 1:
                return integer(bits)
        detail = f"an index expression may need over {_WIDE_BITS[-1]} bits"
        raise CauseAt(Phase.BACKEND_CODEGEN, Unsupported("limit", detail))

    def _wide_type_of(self, atom: str) -> Type | None:
        """That of its arguments."""
        if atom not in self._wide_types:
            self._wide_types[atom] = self._wide_type(*atom.args) if isinstance(atom, Call) else None
        return self._wide_types[atom]

    def value(self, index: Index, element: Type) -> Value:
        """`index`, wrapped to `element`: a vector if it differs from lane to lane, and otherwise a scalar."""
        if (lanes := self.by_lane(index)) is not None:
            return self.b.const(element.vector(len(lanes)), lanes)
        uniform, varying = self.split(index)
        if not varying.terms:
            return self._sum(self._terms(uniform, element), element) + index.offset
        known = Index(tuple(t for t in varying.terms if self.by_lane(Index((t,), 0))), index.offset)
        total = self._sum(self._terms(varying - Index(known.terms, 0), element), element)
        return self.value(uniform - index.offset, element) + total + self.value(known, element)

    def address(self, base: Value, index: Index, element: Type) -> Value:
        """The address of element `index`, which is the same in all lanes."""
        key = (base, index.terms, element)
        start = self._emitted.get(key)
        if start is None or not start.scope.open:
            terms, start = Index(index.terms, 0), base
            if self.width(terms) is I32:
                start = self.b.offset(start, self.value(terms, I32), element)
            else:
                for _, group in groupby(self._terms(terms, I64), key=lambda term: term.scope.depth):
                    start = self.b.offset(start, self._sum(group, I64), element)
            self._emitted[key] = start
        return self.b.offset(start, index.offset, element)

    def simplify(self, condition: Condition) -> Condition:
        if condition not in self._conditions:
            simpler = self.ranges.condition(map(self._without_lanes, condition))
            self._conditions[condition] = tuple(map(self._in_a_word, simpler))
        return self._conditions[condition]

    def test(self, condition: Condition) -> tuple[Value, Value]:
        """A scalar and a mask that both hold where `condition` does. Either may be a scalar constant."""
        guard = mask = self._always
        condition = self.simplify(condition) if condition else ()
        if condition == NEVER:
            return ~guard, mask
        for part in condition:
            uniform, varying = self.split(Index(part.terms, 0))
            if varying.terms:
                mask &= self._mask(varying + part.offset, -uniform)
            else:
                width = self.width(uniform, Index.of(part.offset))
                guard &= self.value(uniform, width) >= -part.offset
        if mask is not self._always and isinstance(mask.constant, int):
            return guard & mask.constant, self._always
        return guard, mask

    def _in_a_word(self, part: Index) -> Index:
        """Something of the same sign, such that both sides of its comparison fit 64 bits."""
        uniform, varying = self.split(Index(part.terms, 0))
        return minimum(maximum(part, -1), 0) if self._wide_type(uniform, varying + part.offset) else part

    def _without_lanes(self, part: Index) -> Index:
        """`16*k + element < 64` holds in all of 16 lanes or in none."""
        uniform, varying = self.split(part)
        step = Index(uniform.terms, 0).divisor
        if varying.terms and step > 1:
            quotient, _ = self.ranges.divmod(part, step)
            if self._varying.isdisjoint(quotient.variables):
                return quotient
        return part

    def _mask(self, varying: Index, bound: Index) -> Value:
        b = self.b
        if not self.is_small(varying):
            return self.value(varying, I64) >= self.value(bound, I64)
        if self.is_small(bound):
            return self.value(varying, I32) >= self.value(bound, I32)
        limit = b.intrinsic("llvm.smin", I64, self.value(bound, I64), b.const(I64, _SMALL))
        limit = b.intrinsic("llvm.smax", I64, limit, b.const(I64, -_SMALL))
        return self.value(varying, I32) >= b.convert("trunc", limit, I32)

    def _sum(self, values: Iterable[Value], element: Type) -> Value:
        return sum(values, self.b.const(element, 0))

    def _terms(self, index: Index, element: Type) -> list[Value]:
        terms = []
        for monomial, coefficient in index.terms:
            factors = sorted((self._atom(atom, element) for atom in monomial), key=_outermost_first)
            terms.append(math.prod(factors, start=self.b.const(element, coefficient)))
        return sorted(terms, key=_outermost_first)

    def _atom(self, atom: str, element: Type) -> Value:
        if (lanes := self.by_lane(Index.var(atom))) is not None:
            return self.b.const(element.vector(len(lanes)), lanes)
        if not isinstance(atom, Call):
            return self.b.resize(self._values[atom], element, signed=True)
        if (varying := atom.variables & self._varying) and self._wide_type_of(atom):
            # There are no constant vectors of such integers.
            count = max(self._elements.get(name) or self._values[name].type.lanes for name in varying)
            in_lanes = (self.in_lane(Index.var(atom), count, lane) for lane in range(count))
            return self.b.pack([self.value(index, element) for index in in_lanes])
        return self.b.resize(self._call(atom), element, signed=True)

    def _call(self, atom: Call) -> Value:
        b, width = self.b, self._wide_type_of(atom) or self.width(*atom.args)
        if atom.kind == "bits":
            value = self.value(atom.args[0], width)
            zeros = b.intrinsic("llvm.ctlz", value.type, value, b.const(I1, False))
            return b.select(value > 0, width.bits - zeros, 0)
        left, right = b.match(*(self.value(argument, width) for argument in atom.args))
        if atom.kind in ("min", "max"):
            return b.intrinsic(f"llvm.s{atom.kind}", left.type, left, right)
        divisor = b.select(right > 0, right, 1)
        if isinstance(divisor.constant, int) and divisor.constant.bit_count() == 1:
            quotient = b.binary("ashr", left, divisor.constant.bit_length() - 1)
            if atom.kind == "mod":
                return left & divisor - 1
        elif self._is_short_division(atom, left):
            # Not knowing the range, LLVM would take the high half of a full product and correct it.
            shift = _SMALL.bit_length() + int(atom.args[1]).bit_length()
            quotient = left * -(-(1 << shift) // int(atom.args[1])) >> shift
        elif self.ranges.nonnegative(atom.args[0]):
            quotient = _divide(b, left, divisor)
        else:
            # For a negative a, floor(a / d) is ~(~a / d).
            sign = b.binary("ashr", left, width.bits - 1)
            quotient = _divide(b, left ^ sign, divisor) ^ sign
        return left - quotient * divisor if atom.kind == "mod" else b.select(right > 0, quotient, 0)

    def _is_short_division(self, atom: Call, left: Value) -> bool:
        """Whether a multiplication by the divisor's rounded reciprocal is exact, and fits in 64 bits."""
        numerator, divisor = atom.args
        positive = divisor.is_constant and int(divisor) > 0 and self.ranges.nonnegative(numerator)
        return positive and left.type is I64 and self.is_small(numerator, divisor)


def _divide(b: Builder, left: Value, divisor: Value) -> Value:
    """Neither is negative. Past 64 bits LLVM would call a library, so we go a bit at a time."""
    bits = left.type.bits
    if bits <= 64:
        return b.binary("udiv", left, divisor)

    def step(_: Value, digits: Value, rest: Value) -> list[Value]:
        rest = rest << 1 | digits >> bits - 1
        fits = b.compare("uge", rest, divisor)
        return [digits << 1 | b.convert("zext", fits, left.type), b.select(fits, rest - divisor, rest)]

    return b.loop(0, b.const(I32, bits), step, [left, b.const(left.type, 0)])[0]


def _reach(ranges: Ranges, indices: Iterable[Index]) -> float:
    return max(abs(end) for index in indices for end in ranges.interval(index))


def _outermost_first(value: Value) -> tuple[int, int]:
    return value.scope.depth, value.type.lanes
