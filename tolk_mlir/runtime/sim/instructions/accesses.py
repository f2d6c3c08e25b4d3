"""Loads, stores, atomics and `cp.async`.

An asynchronous copy moves its bytes at once, and leaves them marked as in flight until its thread has waited.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tolk_mlir.runtime.sim import ordering
from tolk_mlir.runtime.sim.decoding import Decoder, Step, effect, extended, immediate, listed
from tolk_mlir.runtime.sim.hazards import Hazard, Kind, Refusal
from tolk_mlir.runtime.sim.instructions.integers import PLAIN
from tolk_mlir.runtime.sim.memory import UNITS
from tolk_mlir.runtime.sim.numbers import TYPES, Array, flushed
from tolk_mlir.runtime.sim.state import Lanes, State
from tolk_mlir.runtime.sim.syntax import Instruction, Register

_SPACE = r"(?:\.(global|local|const|param|shared)(?:(?<=shared)::(?:cta|cluster))?)?"
_STRENGTH = r"(?:\.(?:volatile|weak))?"
_HINTS = (
    r"(?:\.(?:nc|ca|cg|cs|lu|cv|wb|wt|L1::(?:evict_(?:normal|first|last)|no_allocate)|L2::(?:64|128|256)B))*"
)
_VALUES = r"(?:\.v([24]))?\.([bsu](?:8|16|32|64)|f32|f64)"


def _size(vector: str | None, name: str, registers: Any) -> int:
    size = int(vector or 1) * TYPES[name].itemsize
    if size > 16 or len(listed(registers)) != int(vector or 1):
        raise Refusal("the vector has the wrong length")
    return size


@effect(rf"ldu?{_STRENGTH}{_SPACE}{_HINTS}{_VALUES}")
def _load(
    decoder: Decoder, instruction: Instruction, space: str | None, vector: str | None, name: str
) -> Step:
    destination, operand = instruction.operands
    size, address = _size(vector, name, destination), decoder.address(operand)
    scatter = decoder.targets(destination, name, resizes=True)
    if (mask := instruction.used_bytes) is not None:
        used = np.flatnonzero(mask >> np.arange(size) & 1)

        def widened(state: State, lanes: Lanes) -> None:
            addresses = lanes.take(address(state))
            if (addresses % size).any():
                raise Hazard(Kind.MISALIGNED, f"a load of {size} bytes is misaligned")
            threads, values = lanes.threads.repeat(len(used)), np.full((lanes.count, size), 0xFF, np.uint8)
            stamps = state.stamps(lanes.threads, instruction).repeat(len(used))
            loaded = state.load(space, (addresses[:, None] + used).reshape(-1), threads, 1, stamps)
            values[:, used] = loaded.reshape(lanes.count, -1)
            scatter(state, lanes, values)

        return widened

    def step(state: State, lanes: Lanes) -> None:
        addresses = address(state)
        if space == "param" and len(addresses) == 1 and lanes.everyone and isinstance(destination, Register):
            # Keep it to one value, so that all that is computed from it is computed once.
            value = state.load(space, addresses, lanes.threads[:1], size, state.agent[:1])
            state.registers[destination.slot] = extended(value.view(TYPES[name]), destination.bits)
        else:
            stamps = state.stamps(lanes.threads, instruction)
            scatter(state, lanes, state.load(space, lanes.take(addresses), lanes.threads, size, stamps))

    return step


@effect(rf"st{_STRENGTH}{_SPACE}{_HINTS}{_VALUES}")
def _store(
    decoder: Decoder, instruction: Instruction, space: str | None, vector: str | None, name: str
) -> Step:
    operand, source = instruction.operands
    unit, address = UNITS[_size(vector, name, source)], decoder.address(operand)
    gather = decoder.sources(source, name, resizes=True)

    def step(state: State, lanes: Lanes) -> None:
        values, stamps = gather(state, lanes).reshape(-1).view(unit), state.stamps(lanes.threads, instruction)
        state.store(space, lanes.take(address(state)), lanes.threads, values, stamps)

    return step


_ATOMIC = r"(?:\.(?:relaxed|acquire|release|acq_rel|cta|cluster|gpu|sys))*"
_UPDATES: dict[str, Callable[..., Any]] = PLAIN | {
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
}


@effect(rf"(atom|red){_ATOMIC}{_SPACE}{_ATOMIC}\.(add|min|max|inc)\.([su](?:32|64))")
@effect(rf"(atom|red){_ATOMIC}{_SPACE}{_ATOMIC}\.(add)(?:\.noftz(?=\.b?f16))?\.(b?f16|f32|f64)")
@effect(rf"(atom|red){_ATOMIC}{_SPACE}{_ATOMIC}\.(and|or|xor|exch|cas)\.(b32|b64)")
def _atomic(
    decoder: Decoder, instruction: Instruction, kind: str, space: str | None, operation: str, name: str
) -> Step:
    operand, *rest = instruction.operands[kind == "atom" :]
    scatter = decoder.targets(instruction.operands[0], name) if kind == "atom" else None
    address, sources = decoder.address(operand), [decoder.source(item, name) for item in rest]
    dtype, update = TYPES[name], _UPDATES[operation]

    def step(state: State, lanes: Lanes) -> None:
        addresses, values = lanes.take(address(state)), [lanes.take(source(state)) for source in sources]
        stamps = state.stamps(lanes.threads, instruction, ordering.ATOMIC)
        found, remaining = np.empty(lanes.count, dtype), np.arange(lanes.count)
        while len(remaining):  # Threads with the same address take turns.
            first = np.unique(addresses[remaining], return_index=True)[1]
            turn, remaining = remaining[first], np.delete(remaining, first)
            for region, offsets, chosen in state.locate(
                space, addresses[turn], lanes.threads[turn], dtype.itemsize
            ):
                own = turn[chosen]
                region.check_readable(state.order, offsets, dtype.itemsize, stamps[own], proxy=False)
                found[own] = old = region.units(dtype.itemsize)[offsets // dtype.itemsize].view(dtype)
                operands = [old, *(value[own] for value in values)]
                if name == "f32" and region is not state.shared:
                    new = flushed(update(*map(flushed, operands)))
                else:
                    new = update(*operands)
                region.write(state.order, offsets, new.view(UNITS[dtype.itemsize]), stamps[own])
        if scatter:
            scatter(state, lanes, found)

    return step


@effect(r"membar\.(?:cta|gl|sys)|fence(?:\.(?:sc|acq_rel))?\.(?:cta|cluster|gpu|sys)")
@effect(r"prefetch(?:\.global)?\.L[12]|nanosleep\.u32")
def no_effect(decoder: Decoder, instruction: Instruction) -> Step:
    return lambda state, lanes: None


@dataclass
class Pending:
    """Asynchronous work, as rows that each belong to one thread."""

    threads: Array
    groups: Array
    finish: Callable[[Array], None]
    """Completes the rows that a mask selects."""
    open: Array


class Groups:
    """Work that threads commit in groups, and later wait for."""

    def __init__(self, state: State) -> None:
        self.committed = np.zeros(state.size, np.int64)
        self.retired = np.zeros(state.size, np.int64)
        self.pending: list[Pending] = []

    def add(self, threads: Array, finish: Callable[[Array], None]) -> None:
        self.pending.append(Pending(threads, self.committed[threads], finish, np.ones(len(threads), bool)))

    def commit(self, lanes: Lanes) -> None:
        self.committed += lanes.mask

    def wait(self, lanes: Lanes, keep: int) -> None:
        self.retired = np.maximum(self.retired, (self.committed - keep) * lanes.mask)
        self.finish(lambda work: work.groups < self.retired[work.threads])

    def finish(self, choose: Callable[[Pending], Array]) -> None:
        for work in self.pending:
            if (done := work.open & choose(work)).any():
                work.open &= ~done
                work.finish(done)
        self.pending = [work for work in self.pending if work.open.any()]


class Copies(Groups):
    """`cp.async` not yet waited for."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.agents: Array | None = None
        """Who completes each thread's copies, when that is an mbarrier and not the thread."""


@effect(r"cp\.async\.(ca|cg)\.shared(?:::cta)?\.global(?:\.L2::(?:64|128|256)B)?")
def _copy(decoder: Decoder, instruction: Instruction, level: str) -> Step:
    target, origin, length, *rest = instruction.operands
    size = immediate(length)
    if size not in ((16,) if level == "cg" else (4, 8, 16)) or len(rest) > 1:
        raise Refusal(f".{level} cannot copy {size} bytes, or there are too many operands")
    destination, source = decoder.address(target), decoder.address(origin)
    ignores = bool(rest) and isinstance(rest[0], Register) and rest[0].bits == 1
    limit = decoder.source(rest[0] if rest else length, "pred" if ignores else "u32")

    def step(state: State, lanes: Lanes) -> None:
        threads, addresses, counts = lanes.threads, lanes.take(source(state)), lanes.take(limit(state))
        counts = np.where(counts, 0, size) if ignores else counts
        if counts.max() > size:
            raise Hazard(Kind.ILLEGAL, f"it reads {counts.max()} bytes to copy {size}")
        if (addresses[counts > 0] % size).any():
            raise Hazard(Kind.MISALIGNED, f"the source of a copy of {size} bytes is misaligned")
        stamps, values = state.stamps(threads, instruction), np.zeros(lanes.count, UNITS[size])
        if (full := counts == size).any():
            values[full] = state.load("global", addresses[full], threads[full], size, stamps[full])
        if (partial := ~full & (counts > 0)).any():
            row, byte = np.nonzero(partial[:, None] & (np.arange(size) < counts[:, None]))
            reader = stamps[row]
            values.view(np.uint8)[row * size + byte] = state.load(
                "global", addresses[row] + byte, threads[row], 1, reader
            )
        ((region, offsets, _),) = state.locate("shared", lanes.take(destination(state)), threads, size)
        region.write(state.order, offsets, values, stamps, stamps | ordering.IN_FLIGHT)
        copies = state.part(Copies)

        def finish(done: Array) -> None:
            agents = (state.agent if copies.agents is None else copies.agents)[threads[done]]
            region.restamp(offsets[done], size, agents | state.order.tick(instruction))

        copies.add(threads, finish)

    return step


@effect(r"cp\.async\.commit_group")
def _commit(decoder: Decoder, instruction: Instruction) -> Step:
    return lambda state, lanes: state.part(Copies).commit(lanes)


@effect(r"cp\.async\.wait_(group|all)")
def _wait(decoder: Decoder, instruction: Instruction, extent: str) -> Step:
    keep = immediate(instruction.operands[0]) if extent == "group" else 0

    def step(state: State, lanes: Lanes) -> None:
        if extent == "all":
            state.part(Copies).commit(lanes)
        state.part(Copies).wait(lanes, keep)

    return step


@effect(r"trap")
def _trap(decoder: Decoder, instruction: Instruction) -> Step:
    def step(state: State, lanes: Lanes) -> None:
        raise Hazard(Kind.ILLEGAL, "the kernel trapped")

    return step
