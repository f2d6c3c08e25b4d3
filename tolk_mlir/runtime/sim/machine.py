"""Launch a decoded kernel. Raises `Hazard`, naming the kernel and the instruction.

Workgroups run in batches of a few thousand threads. Without a seed, all threads that are at the same block
take each instruction together, which is fastest. With a seed, workgroups are shuffled and each warp runs
alone for a random time. Races are found either way; the seed is for results and hangs that depend on the
order.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tolk_mlir.runtime.sim import ordering
from tolk_mlir.runtime.sim.counters import Counters
from tolk_mlir.runtime.sim.decoding import literal
from tolk_mlir.runtime.sim.hazards import Hazard, Kind
from tolk_mlir.runtime.sim.instructions import barriers, bulk, mbarriers
from tolk_mlir.runtime.sim.kernel import Block, DecodedKernel
from tolk_mlir.runtime.sim.memory import Memory, Region
from tolk_mlir.runtime.sim.numbers import TYPES, UNSIGNED, Array
from tolk_mlir.runtime.sim.state import SHARED_START, Lanes, LaunchState, State
from tolk_mlir.runtime.sim.syntax import Entry, Instruction, Variable, integer
from tolk_mlir.targets.gpu import GPUS

Extent = tuple[int, int, int]

_BATCH_THREADS = 8192
_BATCH_BYTES = 1 << 26


def launch(
    kernel: DecodedKernel,
    memory: Memory,
    arguments: Sequence[int | bytes],
    grid: int | Extent,
    threads: int | Extent,
    shared: int = 0,
    *,
    seed: int | None = None,
    counters: Counters | None = None,
) -> None:
    """`shared` is the dynamic shared memory, in bytes. `counters`, if given, is added to."""
    entry = kernel.entry
    tables = {item.name: memory.map(item.name, _contents(item)) for item in _in(entry, "global", "const")}
    try:
        with np.errstate(all="ignore"):
            _Launch(kernel, _extent(grid), _extent(threads), shared, tables).run(
                memory, arguments, seed, counters
            )
    except Hazard as hazard:
        hazard.place = f"kernel {entry.name}{', ' if hazard.place else ''}{hazard.place}"
        raise
    finally:
        for address in tables.values():
            memory.unmap(address)
        for region in memory.regions.values():
            region.settle()


def _extent(value: int | Sequence[int]) -> Extent:
    x, y, z = (*([value] if isinstance(value, int) else value), 1, 1, 1)[:3]
    return x, y, z


def _in(entry: Entry, *spaces: str) -> list[Variable]:
    return [variable for variable in entry.variables if variable.space in spaces]


def _contents(variable: Variable) -> Array:
    dtype = TYPES[variable.element]
    contents = np.zeros(variable.size // dtype.itemsize, dtype)
    for position, text in enumerate(variable.initial):
        contents[position] = literal(text, dtype)[0]
    return contents


class _Launch:
    def __init__(
        self, kernel: DecodedKernel, grid: Extent, threads: Extent, dynamic: int, symbols: dict[str, int]
    ) -> None:
        self.kernel, self.grid, self.threads, self.dynamic = kernel, grid, threads, dynamic
        self.symbols = dict(symbols)
        entry = kernel.entry
        self.cluster = _extent(entry.directives.get("reqnctapercluster", 1))
        static_first = sorted(_in(entry, "shared"), key=lambda variable: not variable.size)
        self.shared_bytes = self._place(static_first, SHARED_START) - SHARED_START + dynamic
        self.local_bytes = self._place(_in(entry, "local"), 0)
        self.parameter_bytes = self._place(entry.parameters, 0)
        count = math.prod(threads)
        if not 0 < count <= math.prod(entry.directives.get("maxntid", (1024,))) or threads != _extent(
            entry.directives.get("reqntid", threads)
        ):
            raise Hazard(Kind.ILLEGAL, f"it cannot be launched with {count} threads in a workgroup")
        if self.shared_bytes > (GPUS[entry.target].workgroup_memory if entry.target in GPUS else 48 << 10):
            raise Hazard(Kind.ILLEGAL, f"{entry.target} lacks {self.shared_bytes} bytes of shared memory")
        if not 0 < math.prod(grid) <= ordering.LAST_TEAM or np.mod(grid, self.cluster).any():
            raise Hazard(
                Kind.ILLEGAL, f"it cannot be launched as a grid of {grid} in clusters of {self.cluster}"
            )

    def _place(self, variables: Iterable[Variable], end: int) -> int:
        for variable in variables:
            self.symbols[variable.name] = start = -(-end // variable.alignment) * variable.alignment
            end = start + variable.size
        return end

    def _parameters(self, arguments: Sequence[int | bytes]) -> Region:
        declared = self.kernel.entry.parameters
        if len(arguments) != len(declared):
            raise Hazard(Kind.ILLEGAL, f"it takes {len(declared)} arguments, and was given {len(arguments)}")
        data = np.zeros(self.parameter_bytes, np.uint8)
        for variable, value in zip(declared, arguments, strict=True):
            if isinstance(value, int):
                value = (value % (1 << 8 * variable.size)).to_bytes(variable.size, "little")
            data[self.symbols[variable.name] :][: variable.size] = np.frombuffer(value, np.uint8)
        return Region("the parameters", data, written=True, writable=False)

    def run(
        self, memory: Memory, arguments: Sequence[int | bytes], seed: int | None, counters: Counters | None
    ) -> None:
        threads, cluster = math.prod(self.threads), math.prod(self.cluster)
        warps = -(-threads // 32) * cluster
        order = ordering.Order(warps, mbarriers.columns_needed(self.kernel.entry))
        parameters = self._parameters(arguments)
        shared = LaunchState(
            memory, order, counters, parameters, threads, cluster, self.shared_bytes, self.local_bytes
        )
        random = None if seed is None else np.random.default_rng(seed)
        teams = np.arange(math.prod(self.grid) // cluster)
        if random:
            random.shuffle(teams)
        # Shadow state takes several times the memory that it describes.
        thread_bytes = sum(self.kernel.entry.register_bits) // 8 + 8 * self.local_bytes
        team_bytes = 32 * warps * thread_bytes + 16 * cluster * self.shared_bytes
        batch = max(1, min(_BATCH_THREADS // (32 * warps), _BATCH_BYTES // max(team_bytes, 1)))
        for first in range(0, len(teams), batch):
            chosen = teams[first : first + batch]
            order.start(first, len(chosen))
            state = State(shared, len(chosen) * cluster)
            state.registers = list(self.kernel.decoder.initial)
            for (name, bits), slot in self.kernel.decoder.named.items():
                value = np.atleast_1d(self._named(name, state, chosen)).astype(UNSIGNED[bits])
                state.registers[slot] = value[:1] if (value == value[0]).all() else value
            _Scheduler(self.kernel, state, random).run()

    def _named(self, name: str, state: State, teams: Array) -> Array | int:
        symbol, _, offset = name.partition("+")
        if symbol in self.symbols:
            return self.symbols[symbol] + integer(offset or "0")
        thread = np.arange(state.size) % state.width
        team, rank = np.divmod(state.workgroup, state.launch.cluster)
        name, _, letter = name[1:].partition(".")
        if not letter:
            plain: dict[str, Array | int] = {
                "laneid": thread & 31,
                "warpid": thread >> 5,
                "cluster_ctarank": rank,
                "cluster_nctarank": state.launch.cluster,
                "dynamic_smem_size": self.dynamic,
            }
            return plain[name]
        axis = "xyz".index(letter)
        clusters = [whole // part for whole, part in zip(self.grid, self.cluster, strict=True)]

        def digit(number: Array, extent: Sequence[int]) -> Any:
            return number // math.prod(extent[:axis]) % extent[axis]

        spatial: dict[str, Array | int] = {
            "tid": digit(thread, self.threads),
            "ntid": self.threads[axis],
            "ctaid": digit(teams[team], clusters) * self.cluster[axis] + digit(rank, self.cluster),
            "nctaid": self.grid[axis],
            "clusterid": digit(teams[team], clusters),
            "nclusterid": clusters[axis],
            "cluster_ctaid": digit(rank, self.cluster),
            "cluster_nctaid": self.cluster[axis],
        }
        return spatial[name]


class _Scheduler:
    def __init__(self, kernel: DecodedKernel, state: State, random: np.random.Generator | None) -> None:
        self.blocks, self.state, self.random = kernel.blocks, state, random
        self.waiting = {kernel.start: Lanes(state.alive, state.living)}
        self.current: Instruction = kernel.entry.instructions[0]
        self.warp = np.arange(state.size) // 32 % state.order.warps
        self.favourites = list(range(state.order.warps))

    def run(self) -> None:
        try:
            while self.waiting:
                block, lanes = self._choose()
                for step, self.current in block.steps:
                    step(self.state, lanes)
                self.current = block.last
                self._leave(block, lanes)
        except Hazard as hazard:
            hazard.place = str(self.current)
            raise

    def _ready(self, number: int) -> Array | None:
        mask = self.waiting[number].mask
        for gate, self.current in self.blocks[number].gates:  # noqa: B020
            if not (mask := gate(self.state, mask)).any():
                return None
        return mask

    def _choose(self) -> tuple[Block, Lanes]:
        ready = []
        for number in sorted(self.waiting):
            if (mask := self._ready(number)) is not None:
                if not self.random:
                    return self._claim(number, mask)
                ready.append((number, mask))
        if self.random and self.random.random() < 0.3:
            self.random.shuffle(self.favourites)
        for warp in self.favourites:
            for number, mask in ready:
                if (mask & (self.warp == warp)).any():
                    # A warpgroup's instruction cannot be taken by its warps in turn.
                    shift = 2 if self.blocks[number].together > 1 else 0
                    return self._claim(number, mask & (self.warp >> shift == warp >> shift))
        stuck = []
        for number in sorted(self.waiting, reverse=True):
            self._ready(number)
            stuck.append(f"{self.waiting[number].count} threads wait at {self.current}")
        raise Hazard(Kind.DEADLOCK, f"deadlock: {'; '.join(reversed(stuck))}")

    def _claim(self, number: int, mask: Array) -> tuple[Block, Lanes]:
        lanes = self.waiting.pop(number)
        if mask is not lanes.mask and np.count_nonzero(mask) != lanes.count:
            self._send(number, Lanes(lanes.mask & ~mask, self.state.living))
            lanes = Lanes(mask, self.state.living)
        lanes.everyone = lanes.count == self.state.living
        return self.blocks[number], lanes

    def _send(self, number: int | None, lanes: Lanes) -> None:
        state = self.state
        if not lanes.count:
            return
        if number is None:
            state.alive = state.alive & ~lanes.mask
            state.living -= lanes.count
            for family in (barriers, mbarriers, bulk):
                family.threads_ended(state)
        elif number in self.waiting:
            self.waiting[number] = Lanes(self.waiting[number].mask | lanes.mask, state.living)
        else:
            self.waiting[number] = lanes

    def _leave(self, block: Block, lanes: Lanes) -> None:
        living = self.state.living
        if block.condition:
            holds = block.condition(self.state)
            taken = Lanes(lanes.mask & holds, living) if len(holds) > 1 else lanes if holds[0] else None
            if taken is None or not taken.count:
                self._send(block.following, lanes)
                return
            if taken.count < lanes.count:
                self._send(block.following, Lanes(lanes.mask & ~holds, living))
                lanes = taken
        if block.selector:
            selector = block.selector(self.state)
            for choice in np.unique(lanes.take(selector)):
                if choice >= len(block.targets):
                    raise Hazard(Kind.ILLEGAL, f"there is no branch target {choice}")
                self._send(block.targets[choice], Lanes(lanes.mask & (selector == choice), living))
        else:
            self._send(
                block.targets[0] if block.targets else None if block.condition else block.following, lanes
            )
