"""Long floating-point sums are taken in runs, each of which starts at zero.

    for k < 32768: total += x[k]    ->    for run < 182: total += (for k < 181: part += x[181*run + k])

No term then passes through many more additions than twice the root of their count, which is the bound that
docs/numerics.md gives. Where the count is symbolic, runs have a fixed length, and nest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tolk_mlir.algebra.index import ZERO, Index, ceil_div, minimum
from tolk_mlir.passes.schedule.record import LONGEST_RUN
from tolk_mlir.passes.tiling.scopes import Scope, State, Writer

Trip = Callable[[Index, Scope, State], State]
Subtotal = Callable[[Scope, State, Callable[[State], State]], State]
"""Starts a sum at zero in a scope, has the function add to it, and adds what that gives to the state."""
_ENOUGH_TERMS = 1 << 13
"""Runs this long, added in a row, keep the bound for up to 2**28 terms. Longer ones would nest in every
vector sum, which costs short rows a tenth of their time.
"""


def is_long(trips: Index) -> bool:
    return not trips.is_constant or int(trips) > LONGEST_RUN


@dataclass(frozen=True)
class Runs:
    """How the loop along one axis of a sum is cut."""

    subtotal: Subtotal
    lengths: Sequence[int]
    """The trips in a run, from the outermost runs inwards."""

    @staticmethod
    def of(subtotal: Subtotal, trips: Index, terms: int) -> Runs:
        """For a loop of `trips`, each of which adds `terms`."""
        if trips.is_constant:
            return Runs(subtotal, [max(LONGEST_RUN // 2, math.isqrt(int(trips)))] if is_long(trips) else [])
        lengths = [1]
        while lengths[0] * terms < _ENOUGH_TERMS:
            lengths.insert(0, lengths[0] * LONGEST_RUN)
        return Runs(subtotal, lengths[:-1])

    def loop(
        self, writer: Writer, outer: Scope, name: str, bounds: tuple[Index, Index], state: State, trip: Trip
    ) -> State:
        """As `Writer.loop`."""
        if not self.lengths:
            return writer.loop(outer, name, bounds, state, trip)
        first, count = bounds[0], writer.ranges.simplify(bounds[1] - bounds[0])
        length, inner = self.lengths[0], Runs(self.subtotal, self.lengths[1:])

        def run(number: Index, scope: Scope, state: State) -> State:
            def step(within: Index, scope: Scope, state: State) -> State:
                return trip(first + number * length + within, scope, state)

            steps = ZERO, minimum(count - number * length, length)
            return self.subtotal(
                scope, state, lambda zero: inner.loop(writer, scope, name, steps, zero, step)
            )

        return writer.loop(outer, f"{name}_run", (ZERO, ceil_div(count, length)), state, run)
