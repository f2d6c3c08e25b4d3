"""Bounds, proofs and simplification of index expressions, given the extent of each variable.

A variable with an extent `n` lies in `[0, n)`. Any other is a symbol: a non-negative size.

    >>> i, j = Index.var("i"), Index.var("j")
    >>> Ranges({"j": Index.of(64)}).simplify((64 * i + j) // 64)
    i
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from tolk_mlir.algebra.index import (
    NEVER,
    ZERO,
    Call,
    Condition,
    Index,
    IndexLike,
    Monomial,
    call,
    product,
    variables_of,
)

Interval = tuple[float, float]
"""Inclusive ends: integers, or infinities."""


def _times(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _floor_divide(value: float, divisor: float) -> float:
    if math.isinf(value):
        return value
    return -(value < 0) if math.isinf(divisor) else value // divisor


class Ranges:
    """The extents of variables. More may be declared at any time, but none may change."""

    def __init__(self, extents: Mapping[str, Index] | Iterable[tuple[str, Index]] = ()) -> None:
        self.extents = dict(extents)
        self._intervals: dict[str, Interval] = {}
        self._simplified: dict[str, Index] = {}

    def declare(self, name: str, extent: IndexLike) -> Index:
        """Give the new variable `name` its extent, and return the variable."""
        self.extents[name] = Index.of(extent)
        return Index.var(name)

    def interval(self, value: Index) -> Interval:
        low: float = value.offset
        high: float = value.offset
        for monomial, coefficient in value.terms:
            term: Interval = (coefficient, coefficient)
            for atom in monomial:
                term = _times(term, self._atom_interval(atom))
            low, high = low + term[0], high + term[1]
        return low, high

    def _atom_interval(self, atom: str) -> Interval:
        if atom not in self._intervals:
            if isinstance(atom, Call):
                self._intervals[atom] = self._call_interval(atom)
            elif atom in self.extents:
                self._intervals[atom] = 0, max(self.interval(self.extents[atom])[1] - 1, 0)
            else:
                return 0, math.inf
        return self._intervals[atom]

    def _call_interval(self, atom: Call) -> Interval:
        low, high = self.interval(atom.args[0])
        if atom.kind == "bits":
            return 0, 63 if math.isinf(high) else int(max(high, 0)).bit_length()
        other_low, other_high = self.interval(atom.args[1])
        if atom.kind == "min":
            return min(low, other_low), min(high, other_high)
        if atom.kind == "max":
            return max(low, other_low), max(high, other_high)
        if atom.kind == "mod":
            return 0, max(min(other_high - 1, high if low >= 0 else math.inf), 0)
        corners = [_floor_divide(x, max(y, 1)) for x in (low, high) for y in (other_low, other_high)]
        corners += [0] * (other_low <= 0)
        return min(corners), max(corners)

    def bound(self, value: Index, *, upper: bool) -> Index | None:
        """An inclusive bound on `value` in terms of symbols alone, or None if we find none."""
        total = Index.of(value.offset)
        for monomial, coefficient in value.terms:
            if len(monomial) > 1 and any(self._atom_interval(atom)[0] < 0 for atom in monomial):
                return None
            factors = [self._atom_bound(atom, upper == (coefficient > 0)) for atom in monomial]
            known = [factor for factor in factors if factor is not None]
            if len(known) < len(factors):
                return None
            total += product(known) * coefficient
        return total

    def _atom_bound(self, atom: str, upper: bool) -> Index | None:
        if variables_of(atom).isdisjoint(self.extents):
            return Index.var(atom)
        if not isinstance(atom, Call):
            return self.bound(self.extents[atom] - 1, upper=True) if upper else ZERO
        if atom.kind == "mod":
            return self.bound(atom.args[1] - 1, upper=True) if upper else ZERO
        if atom.kind == "floordiv" and not atom.args[1].variables.isdisjoint(self.extents):
            return None
        bounds = [self.bound(arg, upper=upper) for arg in atom.args]
        known = [bound for bound in bounds if bound is not None]
        return call(atom.kind, known) if len(known) == len(bounds) else None

    def nonnegative(self, value: IndexLike) -> bool:
        """Whether `value >= 0` is proved. False means only that we found no proof."""
        value = Index.of(value)
        # The search is cubic in the number of terms.
        return self._prove(value, depth=3 if len(value.terms) <= 16 else 1)

    def inside(self, place: Index, extent: Index) -> bool:
        """Whether `0 <= place < extent` is proved, without taking a symbolic divisor to be positive."""
        divisors = (atom.args[1] - 1 for atom in place.calls() if atom.kind in ("floordiv", "mod"))
        return all(map(self.nonnegative, (place, extent - 1 - place, *divisors)))

    def _prove(self, value: Index, depth: int) -> bool:
        low, high = self.interval(value)
        if low >= 0 or high < 0 or not depth:
            return low >= 0
        if not value.variables.isdisjoint(self.extents):
            bound = self.bound(value, upper=False)
            if bound is not None and self._prove(bound, depth):
                return True
        return any(self._prove(weaker, depth - 1) for weaker in self._weakenings(value))

    def _weakenings(self, value: Index) -> Iterable[Index]:
        """Expressions with one `Call` opened up, whose being non-negative implies that `value` is."""
        for monomial, coefficient in value.terms:
            atom = monomial[0]
            if len(monomial) > 1 or not isinstance(atom, Call):
                continue
            rest = value - Index.var(atom) * coefficient
            if atom.kind == ("max" if coefficient > 0 else "min"):
                yield from (rest + arg * coefficient for arg in atom.args)
            elif atom.kind == "floordiv" and atom.args[1].is_constant:
                divisor = atom.args[1].offset
                numerator = atom.args[0] - (divisor - 1) * (coefficient > 0)
                yield rest * divisor + numerator * coefficient + divisor - 1

    def simplify(self, value: Index) -> Index:
        for monomial, _ in value.terms:
            if Call in map(type, monomial):
                return _recombine(value.map_atoms(self._simplify_atom))
        return value

    def _simplify_atom(self, atom: str) -> Index | None:
        if not isinstance(atom, Call):
            return None
        if atom not in self._simplified:
            args = [self.simplify(arg) for arg in atom.args]
            if atom.kind in ("floordiv", "mod"):
                result = self.divmod(*args)[atom.kind == "mod"]
            elif atom.kind != "bits" and self.nonnegative(args[0] - args[1]):
                result = args[atom.kind == "min"]
            elif atom.kind != "bits" and self.nonnegative(args[1] - args[0]):
                result = args[atom.kind == "max"]
            else:
                result = call(atom.kind, args)
            self._simplified[atom] = result
        return self._simplified[atom]

    def divmod(self, value: Index, divisor: IndexLike) -> tuple[Index, Index]:
        """The simplified quotient and remainder."""
        divisor = Index.of(divisor)
        if divisor == 0:
            return ZERO, ZERO
        quotient, rest = value.divide_terms(divisor)
        if not divisor.is_constant:
            if self.nonnegative(rest) and self.nonnegative(divisor - 1 - rest):
                return quotient, rest
            return value // divisor, value % divisor
        size = divisor.offset
        low, high = self.interval(rest)
        if math.isfinite(high - low) and low // size == high // size:
            return quotient + int(low // size), rest - int(low // size) * size
        # (f*a + b) floordiv (f*c) is a floordiv c, when 0 <= b < f.
        for factor in sorted({math.gcd(size, coefficient) for _, coefficient in rest.terms}, reverse=True):
            coarse, fine = rest.divide_terms(Index.of(factor))
            low, high = self.interval(fine)
            if factor > 1 and math.isfinite(high - low) and low // factor == high // factor:
                carry = int(low // factor)
                inner_quotient, inner_rest = self.divmod(coarse + carry, size // factor)
                return quotient + inner_quotient, (inner_rest - carry) * factor + fine
        return value // divisor, value % divisor

    def unravel(self, offset: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
        """The position in a dense array of `offset`, which must lie inside it."""
        position: list[Index] = []
        for extent in reversed(shape[1:]):
            offset, coordinate = self.divmod(offset, extent)
            position.append(coordinate)
        return (offset, *reversed(position)) if shape else ()

    def condition(self, condition: Iterable[Index]) -> Condition:
        """`condition` without the parts that always hold; `NEVER` if one of them never does."""
        tightest: dict[tuple[tuple[Monomial, int], ...], int] = {}
        for part in map(self.simplify, condition):
            if self.nonnegative(part):
                continue
            if self.nonnegative(-part - 1):
                return NEVER
            part //= Index(part.terms, 0).divisor
            tightest[part.terms] = min(part.offset, tightest.get(part.terms, part.offset))
        return tuple(Index(terms, offset) for terms, offset in sorted(tightest.items()))


@lru_cache(4096)
def _recombine(value: Index) -> Index:
    """Turn `c*d*(a floordiv d) + c*(a mod d)` back into `c*a`, as a reshape and its inverse leave it."""
    for monomial, coefficient in value.terms:
        for position, atom in enumerate(monomial):
            if isinstance(atom, Call) and atom.kind == "mod":
                scale = Index.from_terms({monomial[:position] + monomial[position + 1 :]: coefficient})
                numerator, divisor = atom.args
                partner = numerator // divisor * divisor * scale
                if partner.terms and set(partner.terms) <= set(value.terms):
                    return _recombine(value - partner + (numerator - Index.var(atom)) * scale)
    return value
