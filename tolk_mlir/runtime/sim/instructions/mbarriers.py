"""Barriers in shared memory, which count arrivals and bytes in phases.

`try_wait` blocks here until it would succeed, so the loop around it never spins. A wait names only a parity:
if the barrier could complete the next phase too before a waiter looks, that waiter would hang, and this is
reported even when the order that was run let it through.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tolk_mlir.runtime.sim import memory, ordering
from tolk_mlir.runtime.sim.decoding import Decoder, Gate, Pure, Source, Step, effect, pure
from tolk_mlir.runtime.sim.hazards import Hazard, Kind, Refusal
from tolk_mlir.runtime.sim.instructions.accesses import Copies
from tolk_mlir.runtime.sim.numbers import Array
from tolk_mlir.runtime.sim.state import RANK_SHIFT, Lanes, State
from tolk_mlir.runtime.sim.syntax import Entry, Instruction, Operand

_COLUMNS = 64
_LIMIT = 1 << 20
_SPACE = r"(?:\.(shared)(?:::cta|::cluster)?)?"
_SCOPE = r"(?:\.(?:acquire|release|relaxed))?(?:\.(?:cta|cluster))?"


def columns_needed(entry: Entry) -> int:
    return _COLUMNS if any(item.opcode.startswith("mbarrier.init") for item in entry.instructions) else 0


@dataclass
class MBarrier:
    expected: int
    pending: int
    known: Array
    """What has been released to it so far."""
    completed: Array
    """The same, when the last phase completed."""
    column: int
    workgroup: int
    phase: int = 0
    bytes: int = 0
    waiters: dict[int, tuple[int, Instruction]] = field(default_factory=dict)
    """When each warp of the team last saw the previous phase complete."""

    def receive(self, state: State, threads: Array, instruction: Instruction) -> None:
        """Learn all that the warps of these arriving threads know."""
        time = state.order.tick(instruction) >> ordering.TIME_SHIFT
        visitors = threads[state.workgroup[threads] != self.workgroup] >> 5
        state.part(MBarriers).visited[self.workgroup, visitors % state.order.warps] = time
        self.known = np.maximum(self.known, state.order.release(np.unique(threads >> 5)).max(0))

    def update(self, state: State, arrivals: int = 0, expected_bytes: int = 0) -> None:
        self.bytes += expected_bytes
        self.pending -= arrivals
        if self.pending < 0:
            raise Hazard(
                Kind.BARRIER_PHASE, f"an mbarrier for {self.expected} arrivals gets more in one phase"
            )
        if abs(self.bytes) >= _LIMIT:
            raise Hazard(Kind.ILLEGAL, f"an mbarrier cannot count {self.bytes} bytes")
        if self.pending or self.bytes:
            return
        for warp, (time, instruction) in self.waiters.items():
            if self.known[warp] <= time:
                detail = f"an mbarrier may complete its next phase before warp {warp} has seen the last"
                raise Hazard(Kind.BARRIER_PHASE, f"{detail} ({instruction})")
        self.known[self.column] = len(state.order.history)
        self.completed, self.waiters = self.known.copy(), {}
        self.phase, self.pending = self.phase + 1, self.expected

    def agent(self, issuer: Array) -> Array:
        """Who a copy counts as, once it completes on this barrier."""
        column = 255 << ordering.COLUMN_SHIFT
        return issuer & ~column | self.column << ordering.COLUMN_SHIFT | ordering.ASYNCHRONOUS


class MBarriers:
    def __init__(self, state: State) -> None:
        self.at: dict[int, MBarrier] = {}
        self.columns: dict[int, int] = {}
        self.visited = np.zeros((state.workgroups, state.order.warps), np.int64)
        """When each warp of its cluster last arrived on a barrier of each workgroup."""

    def find(self, offset: int) -> MBarrier:
        if offset not in self.at:
            raise Hazard(Kind.UNWRITTEN, "the mbarrier has not been initialised")
        return self.at[offset]


def threads_ended(state: State) -> None:
    """A workgroup's shared memory goes with it, so it must have seen every arrival from its cluster."""
    if (barriers := state.parts.get(MBarriers)) and barriers.visited.any():
        known = (
            state.order.clock[:, : state.order.warps].reshape(state.workgroups, -1, state.order.warps).max(1)
        )
        ended = state.alive.reshape(state.workgroups, -1).sum(1, keepdims=True) == 0
        for time in barriers.visited[(barriers.visited >= np.maximum(known, 1)) & ended][:1]:
            detail = (
                f"a workgroup may end before another arrives on its mbarrier ({state.order.history[time]})"
            )
            raise Hazard(Kind.RACE, detail)


def shared_address(decoder: Decoder, operand: Operand, space: str | None) -> Source:
    address = decoder.address(operand)
    return address if space else lambda state: address(state) - (memory.SHARED_WINDOW << memory.WINDOW_BITS)


def used(state: State, addresses: Array, threads: Array) -> Iterator[tuple[MBarrier, Array]]:
    """Each barrier that `threads` name, with a mask of those that name it."""
    offsets = state.shared_offsets(addresses, threads, 8)
    state.shared.check_readable(state.order, offsets, 8, state.agent[threads], proxy=False)
    for offset in np.unique(offsets).tolist():
        yield state.part(MBarriers).find(offset), offsets == offset


@effect(rf"mbarrier\.(init|inval){_SPACE}\.b64")
def _initialise(decoder: Decoder, instruction: Instruction, action: str, space: str | None) -> Step:
    address = shared_address(decoder, instruction.operands[0], space)
    count = decoder.source(instruction.operands[1] if action == "init" else "1", "u32")

    def step(state: State, lanes: Lanes) -> None:
        barriers, counts = state.part(MBarriers), lanes.take(count(state))
        offsets = state.shared_offsets(lanes.take(address(state)), lanes.threads, 8)
        state.shared.write(
            state.order, offsets, counts.astype(np.uint64), state.stamps(lanes.threads, instruction)
        )
        for offset, expected in dict(zip(offsets.tolist(), counts.tolist(), strict=True)).items():
            place = offset % (state.shared.period * state.launch.cluster)
            column = barriers.columns.setdefault(place, state.order.warps + len(barriers.columns))
            if not 0 < expected < _LIMIT or column >= state.order.columns:
                raise Hazard(
                    Kind.ILLEGAL, f"a count of {expected}, or over {_COLUMNS} mbarriers in a cluster"
                )
            known = np.zeros(state.order.clock.shape[1], np.int64)
            barriers.at[offset] = MBarrier(
                expected, expected, known, known.copy(), column, offset // state.shared.period
            )
            if action == "inval":
                del barriers.at[offset]

    return step


@effect(rf"mbarrier\.(arrive){_SCOPE}{_SPACE}\.b64")
@effect(rf"mbarrier\.(arrive\.expect_tx|expect_tx){_SCOPE}{_SPACE}\.b64", since=90)
def _arrive(decoder: Decoder, instruction: Instruction, action: str, space: str | None) -> Step:
    token, operand, *rest = ["_"] * (action == "expect_tx") + instruction.operands
    address, amount = shared_address(decoder, operand, space), decoder.source(rest[0] if rest else "1", "u32")
    set_token = decoder.targets(token, "b64")

    def step(state: State, lanes: Lanes) -> None:
        amounts, phases = lanes.take(amount(state)), np.empty(lanes.count, np.uint64)
        for barrier, own in used(state, lanes.take(address(state)), lanes.threads):
            phases[own], total = barrier.phase, int(amounts[own].sum())
            if action == "expect_tx":
                barrier.update(state, 0, total)
                continue
            barrier.receive(state, lanes.threads[own], instruction)
            barrier.update(state, *((total, 0) if action == "arrive" else (int(own.sum()), total)))
        set_token(state, lanes, phases)

    return step


@effect(rf"cp\.async\.mbarrier\.arrive(\.noinc)?{_SPACE}\.b64")
def _arrive_after_copies(
    decoder: Decoder, instruction: Instruction, counts: str | None, space: str | None
) -> Step:
    address = shared_address(decoder, instruction.operands[0], space)

    def step(state: State, lanes: Lanes) -> None:
        copies = state.part(Copies)
        barriers = list(used(state, lanes.take(address(state)), lanes.threads))
        copies.agents = state.agent.copy()
        for barrier, own in barriers:
            copies.agents[lanes.threads[own]] = barrier.agent(state.agent[lanes.threads[own]])
        copies.finish(lambda work: lanes.mask[work.threads])
        copies.agents = None
        for barrier, own in barriers:
            if counts:
                # The arrival follows all that the threads did before they started the copies.
                barrier.receive(state, lanes.threads[own], instruction)
                barrier.update(state, int(own.sum()))

    return step


def _phase_has_passed(decoder: Decoder, instruction: Instruction) -> Gate:
    _, operand, phase, *_ = instruction.operands
    address = shared_address(decoder, operand, "shared" if ".shared" in instruction.opcode else None)
    parity = decoder.source(phase, "u32" if ".parity" in instruction.opcode else "u64")
    guard = decoder.source(instruction.guard or "1", "pred")

    def gate(state: State, waiting: Array) -> Array:
        lanes = Lanes(waiting & guard(state), state.living)
        if not lanes.count:
            return waiting
        offsets = state.shared_offsets(lanes.take(address(state)), lanes.threads, 8)
        distinct, which = np.unique(offsets, return_inverse=True)
        phases = np.array([state.part(MBarriers).find(offset).phase % 2 for offset in distinct.tolist()])
        ready = waiting.copy()
        ready[lanes.threads] = phases[which] != lanes.take(parity(state)) & 1
        return ready

    return gate


@effect(rf"mbarrier\.try_wait(?:\.parity)?{_SCOPE}{_SPACE}\.b64", before=_phase_has_passed, since=90)
def _wait(decoder: Decoder, instruction: Instruction, space: str | None) -> Step:
    if len(instruction.operands) not in (3, 4):
        raise Refusal("it takes three or four operands")
    set_done = decoder.targets(instruction.operands[0], "pred")
    address = shared_address(decoder, instruction.operands[1], space)

    def step(state: State, lanes: Lanes) -> None:
        time = state.order.tick(instruction) >> ordering.TIME_SHIFT
        for barrier, own in used(state, lanes.take(address(state)), lanes.threads):
            warps = np.unique(lanes.threads[own] >> 5)
            state.order.acquire(warps, barrier.completed)
            barrier.waiters |= dict.fromkeys((warps % state.order.warps).tolist(), (time, instruction))
        set_done(state, lanes, np.ones(lanes.count, bool))

    return step


@pure(r"mapa\.shared::cluster\.(u32|u64)")
def _map_to_rank(name: str) -> Pure:
    def remap(address: Array, rank: Array) -> Any:
        return address & (1 << RANK_SHIFT) - 1 | rank + 1 << RANK_SHIFT

    return Pure(remap, name, [name, "u32"])
