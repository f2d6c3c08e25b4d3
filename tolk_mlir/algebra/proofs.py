"""Proofs that an index expression is not negative, given that some others are not.

`ranges.Ranges` bounds each variable alone, which cannot use a mask such as `6*g + i < n`. Here the goal loses
one atom at a time, the innermost first, by subtracting a multiple of a fact:

    goal   64*n - 1 - (384*g + 64*i + j)
    less   1 * (63 - j)                    leaves   64*n - 64 - 384*g - 64*i
    less   64 * (n - 1 - 6*g - i)          leaves   0

Each step is sound by itself, so the choice of facts decides only whether a proof is found.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tolk_mlir.algebra.index import ZERO, Call, Index, variables_of
from tolk_mlir.algebra.ranges import Ranges

STEPS = 4000
"""The search for one proof gives up after this many."""

Facts = tuple[Index, ...]


def _coefficient(value: Index, atom: str) -> Index:
    """What multiplies `atom` in `value`."""
    return value.divide_terms(Index.var(atom))[0]


def _tightened(value: Index) -> Index:
    """Integers leave no room between multiples: `4*i - 1 >= 0` just where `i - 1 >= 0`."""
    return value // Index(value.terms, 0).divisor if value.terms else value


def _consequences(fact: Index) -> Iterator[Index]:
    """The fact, and what it says of the insides of its atoms: `(n + 5) floordiv 6 >= 1` gives `n >= 1`."""
    if fact.terms:
        yield _tightened(fact)
    for (atom, *others), scale in fact.terms:
        if not others and isinstance(atom, Call):
            rest = fact - Index.var(atom) * scale
            if atom.kind == ("min" if scale > 0 else "max"):
                for argument in atom.args:
                    yield from _consequences(rest + argument * scale)
                return
            if atom.kind == "floordiv" and atom.args[1].is_constant:
                divisor = atom.args[1].offset
                yield from _consequences(
                    rest * divisor + (atom.args[0] - (divisor - 1) * (scale < 0)) * scale
                )
                return


class Prover:
    """Each variable lies in `[0, extent)`, and an extent names only earlier variables and symbols."""

    def __init__(self, extents: Sequence[tuple[str, Index]], facts: Iterable[Index]) -> None:
        self._ranges = Ranges(extents)
        self._ranks = {name: rank for rank, (name, _) in enumerate(extents, 1)}
        bounds = [fact for name, extent in extents for fact in (extent - 1 - Index.var(name), extent - 1)]
        self._facts = tuple(dict.fromkeys(new for fact in (*facts, *bounds) for new in _consequences(fact)))
        self._steps = 0

    def proves(self, goal: Index) -> bool:
        """Whether `goal >= 0` follows. False means only that no proof was found."""
        # Deepening by degrees keeps one hopeless branch from using up every step.
        for detours in range(4):
            self._steps = STEPS // 4
            if self._prove(goal, self._facts, detours):
                return True
        return False

    def _rank(self, atom: str) -> tuple[int, int, str]:
        return max((self._ranks.get(name, 0) for name in variables_of(atom)), default=0), len(atom), atom

    def _prove(self, goal: Index, facts: Facts, detours: int) -> bool:
        self._steps -= 1
        goal = _tightened(goal)
        if not goal.terms or self._steps < 0:
            return not goal.terms and goal.offset >= 0
        if goal in facts or self._ranges.nonnegative(goal):
            return True
        atom = max((atom for monomial, _ in goal.terms for atom in monomial), key=self._rank)
        factor = _coefficient(goal, atom)
        for fact, known in self._facts_about(atom, facts, detours):
            # A fact that brings in a later atom may lead round in a circle.
            cost = any(
                self._rank(other) > self._rank(atom) for monomial, _ in fact.terms for other in monomial
            )
            own = _coefficient(fact, atom)
            if own == 0 or cost > detours:
                continue
            if own.is_constant:
                scale = abs(own.offset)
                scaled, multiple, rest = goal * scale + scale - 1, factor * (own.offset // scale), ZERO
            else:
                scaled, (multiple, rest) = goal, factor.divide_terms(own)
            left = tuple(other for other in facts if other != fact) if known else facts
            if (
                rest == 0
                and self._prove(multiple, left, detours)
                and self._prove(scaled - multiple * fact, left, detours - cost)
            ):
                return True
        return isinstance(atom, Call) and self._by_definition(goal, atom, facts, detours)

    def _facts_about(self, atom: str, facts: Facts, detours: int) -> Iterator[tuple[Index, bool]]:
        """Each with whether it is one of `facts`, which a proof uses at most once."""
        yield from ((fact, True) for fact in facts)
        value = Index.var(atom)
        if not isinstance(atom, Call) or atom.kind in ("mod", "bits"):
            yield value, False
        if not isinstance(atom, Call) or atom.kind == "bits":
            return
        left, right = atom.args
        if atom.kind in ("min", "max"):
            yield from (
                (argument - value if atom.kind == "min" else value - argument, False)
                for argument in atom.args
            )
        elif self._prove(right - 1, facts, max(detours - 1, 0)):
            remainder = value if atom.kind == "mod" else left - right * value
            yield from ((remainder, False), (right - 1 - remainder, False))
            if self._prove(left, facts, 0):
                yield (left - value if atom.kind == "mod" else value), False

    def _by_definition(self, goal: Index, atom: Call, facts: Facts, detours: int) -> bool:
        def holds_if(value: Index, *assumed: Index) -> bool:
            replaced = goal.map_atoms(lambda other: value if other == atom else None)
            return self._prove(replaced, (*facts, *assumed), detours)

        if atom.kind not in ("min", "max", "mod"):
            return False
        left, right = atom.args
        if atom.kind == "mod":
            return self._prove(right - 1, facts, 0) and holds_if(left - left // right * right)
        order = right - left if atom.kind == "min" else left - right
        return holds_if(left, order) and holds_if(right, -order)
