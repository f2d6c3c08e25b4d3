"""The threads of a batch of workgroups, which run together: each register is one array with a value per
thread.

Registers are never changed in place, so they may share storage. One that is the same in every thread has
length one, and broadcasts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from tolk_mlir.runtime.sim import memory, ordering
from tolk_mlir.runtime.sim.counters import Counters
from tolk_mlir.runtime.sim.hazards import Hazard, Kind
from tolk_mlir.runtime.sim.memory import WINDOW_BITS, Memory, Region
from tolk_mlir.runtime.sim.numbers import Array
from tolk_mlir.runtime.sim.syntax import Instruction

SHARED_START = 1024
"""As on the hardware, a workgroup's own shared memory begins after a reserved kilobyte."""
RANK_SHIFT = 24
"""Above this bit, a shared address holds 0 for the workgroup's own memory, or one more than a rank in its
cluster."""

_Part = TypeVar("_Part")


class Lanes:
    """The threads that run an instruction."""

    def __init__(self, mask: Array, living: int) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self.whole = self.count == len(mask)
        self.everyone = self.count == living
        """No other thread will need a register's old value."""

    @cached_property
    def threads(self) -> Array:
        return np.flatnonzero(self.mask)

    @cached_property
    def warps(self) -> Array:
        return np.flatnonzero(self.mask.reshape(-1, 32).any(1))

    def take(self, register: Array) -> Array:
        if len(register) == 1:
            return register.repeat(self.count)
        return register if self.whole else register.take(self.threads)

    def require_whole(self, warps: int = 1) -> None:
        if not self.whole and (self.mask.reshape(-1, 32 * warps).sum(1) % (32 * warps)).any():
            group = "warp" if warps == 1 else "warpgroup"
            raise Hazard(Kind.DIVERGENCE, f"only some threads of a {group} run an instruction that needs all")


@dataclass
class LaunchState:
    """What the batches of one launch share."""

    memory: Memory
    order: ordering.Order
    counters: Counters | None
    parameters: Region
    threads: int
    cluster: int
    shared_bytes: int
    local_bytes: int


class State:
    def __init__(self, launch: LaunchState, workgroups: int) -> None:
        self.launch = launch
        self.order = launch.order
        self.workgroups = workgroups
        self.width = -(-launch.threads // 32) * 32
        """Threads in a workgroup, with those that only fill its last warp."""
        self.size = workgroups * self.width
        thread = np.arange(self.size)
        self.workgroup = thread // self.width
        self.alive: Array = thread % self.width < launch.threads
        self.living = workgroups * launch.threads
        team, column = np.divmod(thread >> 5, self.order.warps)
        team += self.order.first_team
        self.agent: Array = team << ordering.TEAM_SHIFT | column << ordering.COLUMN_SHIFT | thread & 31
        self.registers: list[Array] = []
        self.shared = _private(Region, "shared memory", workgroups, -(-launch.shared_bytes // 128) * 128)
        self.local = _private(
            memory.LocalRegion, "local memory", self.size, -(-launch.local_bytes // 16) * 16
        )
        self.parts: dict[Any, Any] = {}

    def part(self, kind: Callable[[State], _Part]) -> _Part:
        """The state that one family of instructions keeps, made at its first use."""
        if kind not in self.parts:
            self.parts[kind] = kind(self)
        part: _Part = self.parts[kind]
        return part

    def put(self, slot: int, lanes: Lanes, values: Array) -> None:
        """Set a register from one value for each of `lanes`."""
        if lanes.whole:
            self.registers[slot] = values
        else:
            old = self.registers[slot].view(values.dtype)
            self.registers[slot] = merged = old.repeat(self.size) if len(old) == 1 else old.copy()
            merged[lanes.threads] = values

    def stamps(self, threads: Array, instruction: Instruction, lane: int | None = None) -> Array:
        agents = self.agent if len(threads) == self.size else self.agent.take(threads)
        return (agents if lane is None else ordering.with_lane(agents, lane)) | self.order.tick(instruction)

    def shared_offsets(self, addresses: Array, threads: Array, size: int) -> Array:
        """Where shared addresses lie in `self.shared`."""
        workgroup = self.workgroup.take(threads)
        cluster = self.launch.cluster
        if (rank := addresses >> RANK_SHIFT).any() and rank.min() >= 0 and rank.max() <= cluster:
            workgroup = np.where(rank > 0, workgroup // cluster * cluster + rank - 1, workgroup)
            addresses = addresses & (1 << RANK_SHIFT) - 1
            if not self.alive.reshape(self.workgroups, -1)[np.unique(workgroup)].any(1).all():
                raise Hazard(
                    Kind.OUT_OF_BOUNDS, "an access to the shared memory of a workgroup that has ended"
                )
        end = SHARED_START + self.launch.shared_bytes
        memory.check_range(self.shared.name, addresses, size, SHARED_START, end)
        offsets: Array = addresses + (workgroup * self.shared.period - SHARED_START)
        return offsets

    def locate(
        self, space: str | None, addresses: Array, threads: Array, size: int
    ) -> Iterator[tuple[Region, Array, Array | slice]]:
        """For each region that int64 `addresses` name: the checked offsets, and which addresses those are."""
        counters = self.launch.counters
        if space == "shared":
            offsets = self.shared_offsets(addresses, threads, size)
            if counters:
                counters.count_shared(threads, offsets, size)
            yield self.shared, offsets, slice(None)
        elif space == "local":
            memory.check_range(self.local.name, addresses, size, 0, self.launch.local_bytes)
            yield self.local, addresses + threads * self.local.period, slice(None)
        elif space == "param":
            memory.check_range("the parameters", addresses, size, 0, len(self.launch.parameters.data))
            yield self.launch.parameters, addresses, slice(None)
        else:
            for window, chosen in _windows(addresses):
                offsets = addresses[chosen] - (window << WINDOW_BITS)
                if space is None and window in _SPACES:
                    for region, inner, _ in self.locate(_SPACES[window], offsets, threads[chosen], size):
                        yield region, inner, chosen
                    continue
                region, _ = self.launch.memory.find(int(addresses[chosen][0]))
                memory.check_range(region.name, offsets, size, 0, len(region.data))
                if counters:
                    counters.count_global(threads[chosen], offsets)
                yield region, offsets, chosen

    def load(self, space: str | None, addresses: Array, threads: Array, size: int, stamps: Array) -> Array:
        values = np.empty(len(addresses), memory.UNITS[size])
        for region, offsets, chosen in self.locate(space, addresses, threads, size):
            values[chosen] = region.read(self.order, offsets, size, stamps[chosen])
        return values

    def store(
        self, space: str | None, addresses: Array, threads: Array, values: Array, stamps: Array
    ) -> None:
        for region, offsets, chosen in self.locate(space, addresses, threads, values.itemsize):
            region.write(self.order, offsets, values[chosen], stamps[chosen])


_SPACES = {memory.SHARED_WINDOW: "shared", memory.LOCAL_WINDOW: "local", memory.PARAMETER_WINDOW: "param"}


def _windows(addresses: Array) -> list[tuple[int, Array | slice]]:
    half = 1 << WINDOW_BITS - 1
    first = int(addresses.min()) + half >> WINDOW_BITS
    if first == int(addresses.max()) + half >> WINDOW_BITS:
        return [(first, slice(None))]
    windows = addresses + half >> WINDOW_BITS
    return [(int(window), np.flatnonzero(windows == window)) for window in np.unique(windows)]


def _private(kind: type[Region], name: str, owners: int, each: int) -> Region:
    return kind(name, np.zeros(owners * each, np.uint8), written=False, period=max(each, 1))
