"""Integer expressions over named variables, in a sum-of-terms normal form.

One algebra serves shapes, offsets, masks and trip counts. Every variable is a non-negative integer. The
operators here simplify as far as they can without knowing more; `ranges.Ranges` goes on from there.

    >>> i, j = Index.var("i"), Index.var("j")
    >>> (8 * i + j + 4) // 4
    2*i + (j floordiv 4) + 1
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from tolk_mlir.outcome import CauseAt, Phase, Unsupported
from tolk_mlir.support.limits import LONGEST_INDEX, MOST_NESTING, MOST_TERMS

Monomial = tuple[str, ...]
"""A sorted product of atoms. An atom is a variable's name or a `Call`."""


class Call(str):
    """An atom that is not a variable. Being its own text, it hashes and sorts as fast as a name does."""

    kind: str
    args: tuple[Index, ...]
    depth: int
    variables: frozenset[str]

    def __new__(cls, kind: str, args: tuple[Index, ...]) -> Call:
        if kind in ("floordiv", "mod"):
            left, right = (str(arg) if arg.is_constant or arg.atom else f"({arg})" for arg in args)
            text = f"({left} {kind} {right})"
        else:
            text = f"{kind}({', '.join(map(str, args))})"
        if len(text) > LONGEST_INDEX:
            raise _too_large(f"be over {LONGEST_INDEX:,} characters long")
        self = super().__new__(cls, text)
        self.kind, self.args = kind, args
        self.variables = frozenset().union(*[arg.variables for arg in args])
        inner = (atom for arg in args for monomial, _ in arg.terms for atom in monomial)
        self.depth = 1 + max((atom.depth for atom in inner if isinstance(atom, Call)), default=0)
        if self.depth > MOST_NESTING:
            raise _too_large(f"nest more than {MOST_NESTING} deep")
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.kind, self.args


class Index:
    """An immutable expression. A constant one equals, and hashes as, its `int`."""

    __slots__ = ("_hash", "_variables", "offset", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...], offset: int) -> None:
        self.terms = terms
        self.offset = offset
        self._hash: int | None = None
        self._variables: frozenset[str] | None = None

    @staticmethod
    def of(value: IndexLike) -> Index:
        return value if isinstance(value, Index) else Index((), int(value))

    @staticmethod
    @lru_cache(4096, typed=True)
    def var(name: str) -> Index:
        return Index((((name,), 1),), 0)

    @staticmethod
    def from_terms(terms: Mapping[Monomial, int], offset: int = 0) -> Index:
        kept = sorted([term for term in terms.items() if term[1] and term[0]])
        return Index(tuple(kept), offset + terms.get((), 0))

    @property
    def is_constant(self) -> bool:
        return not self.terms

    @property
    def atom(self) -> str | None:
        """The one variable or `Call` that this is, if it is nothing more."""
        if len(self.terms) == 1 and not self.offset:
            monomial, coefficient = self.terms[0]
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @property
    def variables(self) -> frozenset[str]:
        if self._variables is None:
            self._variables = frozenset().union(
                *[variables_of(atom) for monomial, _ in self.terms for atom in monomial]
            )
        return self._variables

    @property
    def divisor(self) -> int:
        """A number that divides every value of this expression; 0 for zero itself."""
        return math.gcd(self.offset, *(coefficient for _, coefficient in self.terms))

    def calls(self) -> list[Call]:
        """Every `Call` in this expression, inner ones first."""
        found: list[Call] = []
        for monomial, _ in self.terms:
            for atom in monomial:
                if isinstance(atom, Call):
                    found += [inner for arg in atom.args for inner in arg.calls()]
                    found.append(atom)
        return found

    def stride(self, name: str) -> Index | None:
        """How much this grows when `name` grows by one, or None if it is not linear in `name`."""
        if name not in self.variables and not isinstance(name, Call):
            return ZERO
        found: dict[Monomial, int] = {}
        for monomial, coefficient in self.terms:
            if len(monomial) == 1 and type(monomial[0]) is str:
                if monomial[0] == name:
                    found[()] = coefficient
                continue
            rest = tuple(atom for atom in monomial if atom != name)
            if len(monomial) - len(rest) > 1 or any(name in variables_of(atom) for atom in rest):
                return None
            if len(rest) < len(monomial):
                found[rest] = coefficient
        return Index.from_terms(found)

    def divide_terms(self, divisor: Index) -> tuple[Index, Index]:
        """`(q, r)` with `self == q * divisor + r`, where `q` takes the terms that are plain multiples."""
        if divisor.is_constant:
            factor: Monomial = ()
            scale = divisor.offset
        elif len(divisor.terms) == 1 and not divisor.offset:
            factor, scale = divisor.terms[0]
        else:
            return self._divide_by_sum(divisor)
        quotient: dict[Monomial, int] = {}
        remainder: dict[Monomial, int] = {}
        for monomial, coefficient in self.terms:
            rest = _without(monomial, factor)
            if rest is not None and coefficient % scale == 0:
                quotient[rest] = coefficient // scale
            else:
                remainder[monomial] = coefficient
        whole, left = (0, self.offset) if factor else divmod(self.offset, scale)
        return Index.from_terms(quotient, whole), Index.from_terms(remainder, left)

    def _divide_by_sum(self, divisor: Index) -> tuple[Index, Index]:
        leading = max(divisor.terms, key=lambda term: len(term[0]))
        quotient, _ = self.divide_terms(Index((leading,), 0))
        remainder = self - quotient * divisor
        return (quotient, remainder) if len(remainder.terms) < len(self.terms) else (ZERO, self)

    def map_atoms(self, replace: Callable[[str], Index | None]) -> Index:
        """This expression with each outermost atom replaced; None keeps an atom."""
        terms: dict[Monomial, int] = {}
        offset = self.offset
        for monomial, coefficient in self.terms:
            term = replace(monomial[0]) if len(monomial) == 1 else _map_product(monomial, replace)
            if term is None:
                terms[monomial] = terms.get(monomial, 0) + coefficient
                continue
            offset += coefficient * term.offset
            for inner, scale in term.terms:
                terms[inner] = terms.get(inner, 0) + coefficient * scale
        return Index.from_terms(terms, offset)

    def substitute(self, values: Mapping[str, IndexLike]) -> Index:
        """Replace variables, all at once."""
        if self.variables.isdisjoint(values):
            return self

        def replace(atom: str) -> Index | None:
            if isinstance(atom, Call):
                return call(atom.kind, [arg.substitute(values) for arg in atom.args])
            return Index.of(values[atom]) if atom in values else None

        return self.map_atoms(replace)

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value, given an `int` or an integer array for each variable."""
        total: Any = self.offset
        for monomial, coefficient in self.terms:
            term: Any = coefficient
            for atom in monomial:
                if isinstance(atom, Call):
                    term = term * _EVALUATE[atom.kind](*(arg.evaluate(values) for arg in atom.args))
                else:
                    term = term * values[atom]
            total = total + term
        return total

    def to_json(self) -> Any:
        def atom_json(atom: str) -> Any:
            return [atom.kind, *(arg.to_json() for arg in atom.args)] if isinstance(atom, Call) else atom

        terms = [[coefficient, *map(atom_json, monomial)] for monomial, coefficient in self.terms]
        return [self.offset, *terms] if terms else self.offset

    @staticmethod
    def from_json(data: Any) -> Index:
        def atom(item: Any) -> Index:
            if isinstance(item, str):
                return Index.var(item)
            return call(item[0], [Index.from_json(arg) for arg in item[1:]])

        if isinstance(data, int):
            return Index.of(data)
        return sum((product(map(atom, atoms)) * scale for scale, *atoms in data[1:]), Index.of(data[0]))

    def __add__(self, other: IndexLike) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.offset + int(other))
        if not other.terms or not self.terms:
            return Index(self.terms or other.terms, self.offset + other.offset)
        terms = dict(self.terms)
        for monomial, coefficient in other.terms:
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return Index.from_terms(terms, self.offset + other.offset)

    def __mul__(self, other: IndexLike) -> Index:
        other = Index.of(other)
        if not other.terms:
            scale = other.offset
            if scale == 1:
                return self
            terms_scaled = tuple([(m, c * scale) for m, c in self.terms]) if self.terms and scale else ()
            return Index(terms_scaled, self.offset * scale)
        if not self.terms:
            return other * self
        if len(self.terms) * len(other.terms) > MOST_TERMS:
            raise _too_large(f"have over {MOST_TERMS:,} terms")
        terms: dict[Monomial, int] = {}
        for left, a in (*self.terms, ((), self.offset)):
            for right, b in (*other.terms, ((), other.offset)):
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Index.from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, other: IndexLike) -> Index:
        """Rounds down. A divisor is never negative; dividing by one that turns out to be zero gives zero."""
        return _quotient(self, Index.of(other))

    def __mod__(self, other: IndexLike) -> Index:
        return _remainder(self, Index.of(other))

    def __int__(self) -> int:
        if self.terms:
            raise TypeError(f"the size {self} is symbolic")
        return self.offset

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Index):
            return self.offset == other.offset and self.terms == other.terms
        return not self.terms and self.offset == other

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.terms, self.offset)) if self.terms else hash(self.offset)
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # The hash of a name differs from process to process, so it must not travel.
        return Index, (self.terms, self.offset)

    def __repr__(self) -> str:
        if not self.terms:
            return str(self.offset)
        terms = sorted(self.terms, key=lambda term: (term[1] < 0, -len(term[0]), -abs(term[1])))
        if self.offset or not terms:
            terms.append(((), self.offset))
        text = ""
        for monomial, coefficient in terms:
            scale = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
            text += sign + "*".join([*scale, *monomial])
        return text


IndexLike = Index | int
Shape = tuple[Index, ...]
Condition = tuple[Index, ...]
"""Holds where every one of its expressions is at least zero. The empty condition always holds."""

ZERO = Index((), 0)
ONE = Index((), 1)
NEVER: Condition = (Index((), -1),)


@lru_cache(4096)
def _quotient(value: Index, divisor: Index) -> Index:
    if divisor == 0:
        return ZERO
    if divisor.is_constant and divisor.offset < 0:
        return -value // -divisor
    quotient, rest = value.divide_terms(divisor)
    if rest == 0 or (rest.is_constant and divisor.is_constant):
        return quotient
    if divisor.is_constant:
        common = math.gcd(divisor.offset, *(coefficient for _, coefficient in rest.terms))
        if common > 1:
            return quotient + (rest // common) // (divisor.offset // common)
    inner = rest.atom
    if isinstance(inner, Call) and inner.kind == "floordiv":
        return quotient + inner.args[0] // (inner.args[1] * divisor)
    return quotient + Index.var(Call("floordiv", (rest, divisor)))


@lru_cache(4096)
def _remainder(value: Index, divisor: Index) -> Index:
    if divisor == 0:
        return ZERO
    if divisor.is_constant and divisor.offset < 0:
        return -(-value % -divisor)
    _, rest = value.divide_terms(divisor)
    if rest == 0 or (rest.is_constant and divisor.is_constant):
        return rest
    if divisor.is_constant:
        common = math.gcd(divisor.offset, *(coefficient for _, coefficient in rest.terms))
        if common > 1:
            return (rest // common) % (divisor.offset // common) * common + rest.offset % common
    inner = rest.atom
    if isinstance(inner, Call) and inner.kind == "mod" and inner.args[1].divide_terms(divisor)[1] == 0:
        return inner.args[0] % divisor
    return Index.var(Call("mod", (rest, divisor)))


def _too_large(how: str) -> CauseAt:
    return CauseAt(Phase.TRANSFORM, Unsupported("limit", f"an index expression would {how}"))


def is_tangled(position: Iterable[Index]) -> bool:
    """Whether to stop following views here: each reshape of a transposed array may double a position."""
    return sum(len(atom) for place in position for monomial, _ in place.terms for atom in monomial) > 500


def variables_of(atom: str) -> frozenset[str]:
    return atom.variables if isinstance(atom, Call) else frozenset((atom,))


def _map_product(monomial: Monomial, replace: Callable[[str], Index | None]) -> Index | None:
    values = list(map(replace, monomial))
    if all(value is None for value in values):
        return None
    return product(
        Index.var(atom) if new is None else new for atom, new in zip(monomial, values, strict=True)
    )


def _without(monomial: Monomial, factor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def product(factors: Iterable[IndexLike]) -> Index:
    total, scale = ONE, 1
    for factor in map(Index.of, factors):
        if factor.terms:
            total *= factor
        else:
            scale *= factor.offset
    return total * scale


def ceil_div(value: IndexLike, divisor: IndexLike) -> Index:
    return (Index.of(value) + divisor - 1) // divisor


def estimate(value: Index, symbol: int = 1024) -> int:
    """`value` with every symbol at one size, for choices that affect only speed."""
    return int(value.evaluate(dict.fromkeys(value.variables, symbol))) if value.terms else value.offset


def _plainly_nonnegative(value: Index) -> bool:
    return value.offset >= 0 and all(
        coefficient > 0 and not any(isinstance(atom, Call) for atom in monomial)
        for monomial, coefficient in value.terms
    )


def _extreme(kind: str, left: Index, right: Index) -> Index:
    for high, low in ((left, right), (right, left)):
        if _plainly_nonnegative(high - low):
            return high if kind == "max" else low
    # max(max(n - 1, 0) - 1, 0) is max(n - 2, 0), so slicing an array again and again nests nothing.
    for one, other in ((left, right), (right, left)):
        atom = (one - one.offset).atom
        if isinstance(atom, Call) and atom.kind == kind:
            for kept, dropped in (atom.args, atom.args[::-1]):
                if _plainly_nonnegative((other - dropped - one.offset) * (1 if kind == "max" else -1)):
                    return _extreme(kind, kept + one.offset, other)
    return Index.var(Call(kind, tuple(sorted((left, right), key=str))))


def minimum(left: IndexLike, right: IndexLike) -> Index:
    return _extreme("min", Index.of(left), Index.of(right))


def maximum(left: IndexLike, right: IndexLike) -> Index:
    return _extreme("max", Index.of(left), Index.of(right))


def bit_length(value: IndexLike) -> Index:
    """The bits that it takes to write `value`; 0 unless it is positive."""
    value = Index.of(value)
    if value.is_constant:
        return Index.of(_EVALUATE["bits"](value.offset))
    return Index.var(Call("bits", (value,)))


def call(kind: str, args: Sequence[Index]) -> Index:
    """The simplified form of `Call(kind, args)`."""
    return _BUILD[kind](*args)


def row_major(shape: Sequence[IndexLike], position: Sequence[IndexLike]) -> Index:
    """The offset of `position` in a dense array."""
    return _row_major(tuple(shape), tuple(position))


@lru_cache(4096)
def _row_major(shape: tuple[IndexLike, ...], position: tuple[IndexLike, ...]) -> Index:
    offset = ZERO
    for extent, coordinate in zip(shape, position, strict=True):
        offset = offset * extent + coordinate
    return offset


_BUILD: dict[str, Callable[..., Index]] = {
    "floordiv": Index.__floordiv__,
    "mod": Index.__mod__,
    "min": minimum,
    "max": maximum,
    "bits": bit_length,
}

# Arithmetic in place of branches, so that each of these works on Python integers and on arrays.
_EVALUATE: dict[str, Callable[..., Any]] = {
    "floordiv": lambda a, b: a // (b + (b == 0)) * (b != 0),
    "mod": lambda a, b: a % (b + (b == 0)),
    "min": lambda a, b: b + (a - b) * (a < b),
    "max": lambda a, b: b + (a - b) * (a > b),
    "bits": lambda a: sum(a >= 1 << bit for bit in range(63)),
}
