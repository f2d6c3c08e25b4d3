"""The barriers of a workgroup and of a cluster. A warp arrives as one, and a warp that has ended is not
waited for."""

from __future__ import annotations

import numpy as np

from tolk_mlir.runtime.sim.decoding import Decoder, Step, effect
from tolk_mlir.runtime.sim.hazards import Hazard, Kind
from tolk_mlir.runtime.sim.numbers import Array
from tolk_mlir.runtime.sim.state import Lanes, State
from tolk_mlir.runtime.sim.syntax import Instruction

_CLUSTER = 16
"""The number given to the cluster's barrier, after a workgroup's sixteen."""


class _Barrier:
    """One barrier number, in each group of `warps` warps of the batch."""

    def __init__(self, state: State, warps: int) -> None:
        groups = state.size // 32 // warps
        self.warps = warps
        self.arrived = np.zeros((groups, warps), bool)
        self.expected = np.zeros(groups, np.int64)
        """In warps; 0 for all that have not ended."""
        self.known = np.zeros((groups, state.order.clock.shape[1]), np.int64)
        self.completed = self.known.copy()

    def arrive(self, state: State, warps: Array, expected: Array) -> None:
        group = warps // self.warps
        if self.arrived.flat[warps].any():
            raise Hazard(Kind.BARRIER_PHASE, "a warp arrives twice before the barrier completes")
        if (self.arrived[group].any(1) & (self.expected[group] != expected)).any():
            raise Hazard(Kind.BARRIER_PHASE, "warps disagree on how many threads the barrier waits for")
        self.arrived.flat[warps] = True
        self.expected[group] = expected
        np.maximum.at(self.known, group, state.order.release(warps))

    def complete(self, state: State) -> Array:
        """Reset it wherever all have arrived, and return those warps."""
        living = state.alive.reshape(-1, self.warps, 32).any(2)
        count = self.arrived.sum(1)
        if ((self.expected > 0) & (count > self.expected)).any():
            raise Hazard(Kind.BARRIER_PHASE, "more threads arrive than the barrier waits for")
        done = (count > 0) & np.where(
            self.expected > 0, count == self.expected, (self.arrived | ~living).all(1)
        )
        warps = np.flatnonzero(self.arrived & done[:, None])
        self.completed[done] = self.known[done]
        self.arrived[done], self.known[done] = False, 0
        return warps


class _Barriers:
    def __init__(self, state: State) -> None:
        self.by_number: dict[int, _Barrier] = {}
        self.parked = np.full(state.size // 32, -1)
        """The barrier that each warp waits at."""

    def get(self, state: State, number: int) -> _Barrier:
        if number not in self.by_number:
            self.by_number[number] = _Barrier(
                state, state.order.warps if number == _CLUSTER else state.width // 32
            )
        return self.by_number[number]

    def complete(self, state: State, number: int) -> None:
        barrier = self.get(state, number)
        warps = barrier.complete(state)
        warps = warps[self.parked[warps] == number]
        self.parked[warps] = -1
        state.order.acquire(warps, barrier.completed[warps // barrier.warps])


def threads_ended(state: State) -> None:
    if barriers := state.parts.get(_Barriers):
        for number in barriers.by_number:
            barriers.complete(state, number)


def _not_parked(state: State, waiting: Array) -> Array:
    barriers = state.parts.get(_Barriers)
    return waiting & (barriers.parked < 0).repeat(32) if barriers else waiting


@effect(r"(?:bar|barrier)(?:\.cta)?\.(sync|arrive)(?:\.aligned)?", together=1, after=_not_parked)
def _barrier(decoder: Decoder, instruction: Instruction, action: str) -> Step:
    name, *rest = instruction.operands
    number, count = decoder.source(name, "u32"), decoder.source(rest[0] if rest else "0", "u32")

    def step(state: State, lanes: Lanes) -> None:
        numbers, counts = number(state), count(state)
        whole = len(counts) == 1 and counts[0] in (0, state.width if lanes.whole else 0)
        if action == "sync" and whole and lanes.everyone and len(numbers) == state.launch.cluster == 1:
            state.order.join_all()
            state.shared.forget_reads()
            return
        warps, barriers = lanes.warps, state.part(_Barriers)
        if (state.alive & ~lanes.mask).reshape(-1, 32)[warps].any():
            raise Hazard(Kind.DIVERGENCE, "only some threads of a warp reach the barrier")
        leaders = warps * 32 + lanes.mask.reshape(-1, 32)[warps].argmax(1)
        numbers, counts = (np.broadcast_to(value, state.size)[leaders] for value in (numbers, counts))
        if numbers.max() >= _CLUSTER or (counts % 32).any():
            raise Hazard(Kind.ILLEGAL, "a barrier is numbered below 16, and counts whole warps")
        for chosen in np.unique(numbers).tolist():
            own = numbers == chosen
            barriers.get(state, chosen).arrive(state, warps[own], counts[own] // 32)
            if action == "sync":
                barriers.parked[warps[own]] = chosen
            barriers.complete(state, chosen)

    return step


@effect(r"bar\.warp\.sync", together=1)
def _warp_barrier(decoder: Decoder, instruction: Instruction) -> Step:
    def step(state: State, lanes: Lanes) -> None:
        state.order.release(lanes.warps)

    return step


@effect(r"barrier\.cluster\.arrive(?:\.(?:release|relaxed))?(?:\.aligned)?", together=1, since=90)
def _cluster_arrive(decoder: Decoder, instruction: Instruction) -> Step:
    def step(state: State, lanes: Lanes) -> None:
        barriers = state.part(_Barriers)
        barriers.get(state, _CLUSTER).arrive(state, lanes.warps, np.zeros_like(lanes.warps))
        barriers.complete(state, _CLUSTER)

    return step


@effect(r"barrier\.cluster\.wait(?:\.acquire)?(?:\.aligned)?", together=1, after=_not_parked, since=90)
def _cluster_wait(decoder: Decoder, instruction: Instruction) -> Step:
    def step(state: State, lanes: Lanes) -> None:
        barriers = state.part(_Barriers)
        barrier = barriers.get(state, _CLUSTER)
        early = barrier.arrived.flat[lanes.warps]
        barriers.parked[lanes.warps[early]] = _CLUSTER
        late = lanes.warps[~early]
        state.order.acquire(late, barrier.completed[late // barrier.warps])

    return step
