"""Long floating-point sums are taken in runs, each of which starts at zero.

    for k < 32768: total += x[k]    ->    for run < 182: total += (for k < 181: part += x[181*run + k])

No term then passes through many more additions than twice the root of their count, which is the bound that
docs/numerics.md gives. Where the count is symbolic, runs have a fixed length, and nest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tolk_mlir.algebra.index import ZERO, Index, ceil_div, minimum, product
from tolk_mlir.passes.schedule.record import LONGEST_RUN
from tolk_mlir.passes.tiling.scopes import Scope, State, Writer

Trip = Callable[[Index, Scope, State], State]
Subtotal = Callable[[Scope, State, Callable[[State], State]], State]
"""Starts a sum at zero in a scope, has the function add to it, and adds what that gives to the state."""
_ENOUGH_TERMS = 1 << 13
"""Runs this long, added in a row, keep the bound for up to 2**28 terms. Longer ones would nest in every
vector sum, which costs short rows a tenth of their time.
"""


@dataclass(frozen=True)
class Runs:
    """How the loop along one axis of a sum is cut."""

    subtotal: Subtotal
    lengths: Sequence[int]
    """The trips in a run, from the outermost runs inwards."""

    def loop(
        self, writer: Writer, outer: Scope, name: str, bounds: tuple[Index, Index], state: State, trip: Trip
    ) -> State:
        """As `Writer.loop`."""
        first, count = bounds[0], writer.ranges.simplify(bounds[1] - bounds[0])
        lengths = [length for length in self.lengths if not writer.ranges.nonnegative(length - count)]
        if not lengths:
            return writer.loop(outer, name, bounds, state, trip)

        def level(depth: int, done: Index, scope: Scope, state: State) -> State:
            """The loop within a run that starts after `done` trips."""
            left = minimum(count - done, lengths[depth - 1]) if depth else count
            if depth == len(lengths):
                return writer.loop(
                    scope, name, (ZERO, left), state, lambda n, *at: trip(first + done + n, *at)
                )

            def run(number: Index, scope: Scope, state: State) -> State:
                inner = partial(level, depth + 1, done + number * lengths[depth], scope)
                return self.subtotal(scope, state, inner)

            return writer.loop(scope, f"{name}_run", (ZERO, ceil_div(left, lengths[depth])), state, run)

        return level(0, ZERO, outer, state)


def plan_runs(
    subtotal: Subtotal, steps: Mapping[str, int], extents: Mapping[str, Index], most: Callable[[str], Index]
) -> dict[str, Runs]:
    """For nested loops, each of which takes the `most` points of its axis or fewer, a step at a time.

    Empty if they have few trips between them.
    """
    trips = {axis: ceil_div(most(axis), step) for axis, step in steps.items()}
    if not _is_long(product(trips.values())):
        return {}
    return {
        axis: Runs(subtotal, _lengths(trips[axis], step, extents[axis].is_constant))
        for axis, step in steps.items()
        if trips[axis] != 1
    }


def _is_long(trips: Index) -> bool:
    return not trips.is_constant or int(trips) > LONGEST_RUN


def _lengths(trips: Index, terms: int, known: bool) -> list[int]:
    if not _is_long(trips):
        return []
    if known:
        return [max(LONGEST_RUN // 2, math.isqrt(int(trips)))]
    lengths = [1]
    while lengths[0] * terms < _ENOUGH_TERMS:
        lengths.insert(0, lengths[0] * LONGEST_RUN)
    return lengths[:-1]
