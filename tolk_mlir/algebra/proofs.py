"""Proofs that an index expression is not negative, given that some others are not.

`ranges.Ranges` bounds each variable alone, which cannot use a mask such as `6*g + i < n`. Here the goal loses
one atom at a time, the innermost first, by subtracting a multiple of a fact:

    goal   64*n - 1 - (384*g + 64*i + j)
    less   1 * (63 - j)                    leaves   64*n - 64 - 384*g - 64*i
    less   64 * (n - 1 - 6*g - i)          leaves   0

Each step is sound by itself, so the choice of facts decides only whether a proof is found. To find one
quickly, a sample of points that satisfy the facts rules out each step that leaves something false.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tolk_mlir.algebra.index import ZERO, Call, Index, variables_of
from tolk_mlir.algebra.ranges import Ranges

STEPS = 500
"""One search gives up after this many."""
DEPTH = 48
POINTS = 1024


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
            if atom.kind in ("min", "max"):
                # One of the two cases holds, and the other may be plainly false.
                cases = [rest + argument * scale for argument in atom.args]
                possible = [case for case in cases if Ranges().interval(case)[1] >= 0]
                if len(possible) == 1:
                    yield from _consequences(possible[0])
                    return
            if atom.kind == "mod" and scale > 0 and all(map(Ranges().nonnegative, atom.args)):
                yield from _consequences(rest + atom.args[0] * scale)
                return
            if atom.kind == "floordiv" and atom.args[1].is_constant:
                divisor = atom.args[1].offset
                yield from _consequences(
                    rest * divisor + (atom.args[0] - (divisor - 1) * (scale < 0)) * scale
                )
                return


class _Known(NamedTuple):
    facts: tuple[Index, ...]
    points: dict[str, npt.NDArray[np.int64]]
    inside: npt.NDArray[np.bool_]
    """Which of the points satisfy every assumption."""

    def assuming(self, facts: Iterable[Index]) -> _Known:
        new, inside = [each for fact in facts for each in _consequences(fact)], self.inside
        for fact in new:
            inside = inside & (fact.evaluate(self.points) >= 0)
        return _Known(tuple(dict.fromkeys((*self.facts, *new))), self.points, inside)

    def without(self, fact: Index) -> _Known:
        return self._replace(facts=tuple(other for other in self.facts if other != fact))

    def refutes(self, goal: Index) -> bool:
        return bool((self.inside & (goal.evaluate(self.points) < 0)).any())


def _sample(extents: Sequence[tuple[str, Index]], symbols: Iterable[str]) -> dict[str, Any]:
    """Sizes of every magnitude, and variables that are often at an end of their range."""
    random = np.random.default_rng(0)
    points = {name: np.exp2(random.uniform(0, 13, POINTS)).astype(np.int64) for name in sorted(symbols)}
    for name, extent in extents:
        share = random.uniform(-0.4, 1.9, POINTS).clip(0, 1)
        points[name] = (share * np.maximum(extent.evaluate(points) - 1, 0)).astype(np.int64)
    return points


class Prover:
    """Each variable lies in `[0, extent)`, and an extent names only earlier variables and symbols."""

    def __init__(self, extents: Sequence[tuple[str, Index]], facts: Iterable[Index]) -> None:
        self._extents, self._ranges = extents, Ranges(extents)
        self._ranks = {name: rank for rank, (name, _) in enumerate(extents, 1)}
        bounds = [fact for name, extent in extents for fact in (extent - 1 - Index.var(name), extent - 1)]
        self._facts = (*facts, *bounds)
        self._steps = 0
        self._open: list[Index] = []
        self._failed: set[Index] = set()

    def proves(self, goal: Index) -> bool:
        """Whether `goal >= 0` follows. False means only that no proof was found."""
        if self._ranges.nonnegative(goal):
            return True
        names = goal.variables.union(*(fact.variables for fact in self._facts))
        points = _sample(self._extents, names - self._ranks.keys())
        known = _Known((), points, np.ones(POINTS, bool)).assuming(self._facts)
        # Deepening by degrees keeps one hopeless branch from using up every step.
        for detours in range(4):
            self._steps, self._failed = STEPS, set()
            if self._prove(goal, known, detours):
                return True
        return False

    def _rank(self, atom: str) -> tuple[int, int, str]:
        return max((self._ranks.get(name, 0) for name in variables_of(atom)), default=0), len(atom), atom

    def _prove(self, goal: Index, known: _Known, detours: int) -> bool:
        goal = _tightened(goal)
        if not goal.terms:
            return goal.offset >= 0
        if goal in known.facts:
            return True
        if self._steps <= 0 or len(self._open) > DEPTH or goal in self._open or goal in self._failed:
            return False
        if known.refutes(goal):
            return False
        self._steps -= 1
        self._open.append(goal)
        proved = self._ranges.nonnegative(goal) or self._search(goal, known, detours)
        self._open.pop()
        if not proved:
            self._failed.add(goal)
        return proved

    def _search(self, goal: Index, known: _Known, detours: int) -> bool:
        atom = max((atom for monomial, _ in goal.terms for atom in monomial), key=self._rank)
        steps = sorted(self._eliminations(goal, atom, known, detours), key=lambda step: len(step[0].terms))
        for rest, multiple, fact, cost in steps:
            left = known.without(fact)
            if (
                not known.refutes(rest)
                and self._prove(multiple, left, detours)
                and self._prove(rest, left, detours - cost)
            ):
                return True
        return isinstance(atom, Call) and self._by_definition(goal, atom, known, detours)

    def _eliminations(
        self, goal: Index, atom: str, known: _Known, detours: int
    ) -> Iterator[tuple[Index, Index, Index, int]]:
        """Each is what is left of the goal, the multiple taken of a fact, that fact, and its cost."""
        factor, rank = _coefficient(goal, atom), self._rank(atom)
        for fact in (*known.facts, *self._facts_about(atom, known, detours)):
            if not any(atom in monomial for monomial, _ in fact.terms):
                continue
            # A fact that brings in a later atom may lead round in a circle.
            cost = any(self._rank(other) > rank for monomial, _ in fact.terms for other in monomial)
            own = _coefficient(fact, atom)
            if own.is_constant:
                scale = abs(own.offset)
                scaled, multiple, rest = goal * scale + scale - 1, factor * (own.offset // scale), ZERO
            else:
                scaled, (multiple, rest) = goal, factor.divide_terms(own)
            if rest == 0 and cost <= detours:
                yield scaled - multiple * fact, multiple, fact, cost

    def _facts_about(self, atom: str, known: _Known, detours: int) -> Iterator[Index]:
        """What holds of an atom by its nature."""
        value = Index.var(atom)
        low, high = self._ranges.interval(value)
        yield from (sign * (value - int(end)) for sign, end in ((1, low), (-1, high)) if math.isfinite(end))
        if not isinstance(atom, Call) or atom.kind == "bits":
            return
        left, right = atom.args
        if atom.kind in ("min", "max"):
            yield from (side - value if atom.kind == "min" else value - side for side in atom.args)
        elif self._prove(right - 1, known, detours):
            remainder = value if atom.kind == "mod" else left - right * value
            yield from (remainder, right - 1 - remainder)
            if atom.kind == "floordiv":
                yield from (remainder - left % right, left % right - remainder)
                # A whole bound on the quotient beats the dividend's, divided. The sample guesses one.
                most = int(np.max(value.evaluate(known.points), where=known.inside, initial=0))
                if most < high and self._prove(right * (most + 1) - 1 - left, known, 0):
                    yield most - value
            if self._prove(left, known, 0):
                yield left - value if atom.kind == "mod" else value
        elif atom.kind == "floordiv" and self._prove(left, known, 0):
            # These two hold of a divisor of zero as well, whose quotient is zero.
            yield from (value, left - right * value)

    def _by_definition(self, goal: Index, atom: Call, known: _Known, detours: int) -> bool:
        def holds_if(value: Index, *assumed: Index) -> bool:
            replaced = goal.map_atoms(lambda other: value if other == atom else None)
            return self._prove(replaced, known.assuming(assumed), detours)

        if atom.kind not in ("min", "max", "mod"):
            return False
        left, right = atom.args
        if atom.kind == "mod":
            return self._prove(right - 1, known, 0) and holds_if(left - left // right * right)
        order = right - left if atom.kind == "min" else left - right
        return all(
            self._prove(-case - 1, known, detours) or holds_if(value, case)
            for value, case in ((left, order), (right, -order - 1))
        )
