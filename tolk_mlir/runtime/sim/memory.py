"""Memory that checks each access for bounds, alignment, races, and bytes that are unwritten or in flight.

A `Region` keeps a stamp (see `ordering`) for the last write to each *cell*, and for each warp's last read.
Cells start at 16 bytes and are split when a narrower access arrives. Reads are only logged, and entered when
a write needs them: most are dropped before that, by a barrier or the end of the launch.

Threads may write the same value to one place without ordering. That is the only race that is let through.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from tolk_mlir.runtime.sim import ordering
from tolk_mlir.runtime.sim.hazards import Hazard, Kind
from tolk_mlir.runtime.sim.numbers import Array
from tolk_mlir.runtime.sim.ordering import AGENT, IN_FLIGHT, UNWRITTEN, Order

WINDOW_BITS = 40
"""An address is a window's number above this many bits of offset."""
SHARED_WINDOW, LOCAL_WINDOW, PARAMETER_WINDOW, FIRST_GLOBAL_WINDOW = 1, 2, 3, 16

UNITS = {size: np.dtype(code) for size, code in {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}.items()}
"""A dtype of each access size, for moving bytes only."""

_LONGEST_LOG = 1 << 22


def check_range(name: str, offsets: Array, size: int, low: int, high: int) -> None:
    if offsets.min() < low or offsets.max() + size > high:
        bad = offsets[(offsets < low) | (offsets + size > high)][0] - low
        raise Hazard(Kind.OUT_OF_BOUNDS, f"{size} bytes at offset {bad} of {name}, which has {high - low}")
    if np.bitwise_or.reduce(offsets, axis=None) & (size - 1):
        bad = offsets[offsets % size != 0][0] - low
        raise Hazard(Kind.MISALIGNED, f"{size} bytes at offset {bad} of {name} are misaligned")


@dataclass(eq=False)
class Hold:
    """An asynchronous read of 16-byte chunks: a row of `offsets` for each of `stamps`."""

    offsets: Array
    stamps: Array
    open: Array


def _distinct(others: Array, stamps: Array) -> tuple[Array, Array]:
    """Pairs from a row of `others` for each stamp, without those that repeat their neighbour."""
    changes = np.ones(others.shape, bool)
    changes[1:] = (others[1:] != others[:-1]) | (stamps[1:] != stamps[:-1])[:, None]
    return others[changes], stamps[np.nonzero(changes)[0]]


class Region:
    """Bytes and their history. Methods take offsets that are in range and aligned, with an agent for each."""

    def __init__(
        self, name: str, data: Array, *, written: bool, writable: bool = True, period: int = 0
    ) -> None:
        """`period` is for memory that only one team sees: it is the share of each workgroup or thread."""
        self.name = name
        self.data = data
        self.writable = writable
        self.period = period
        self._units: dict[int, Array] = {}
        self._shift = 4
        self._writes = None if written else np.full(self._cell_count(), UNWRITTEN)
        self._holds: list[Hold] = []
        self._held: Array | None = None
        self._changed = False
        self.forget_reads()

    def _cell_count(self) -> int:
        return -(-len(self.data) >> self._shift)

    def units(self, size: int) -> Array:
        if size not in self._units:
            self._units[size] = self.data[: len(self.data) // size * size].view(UNITS[size])
        return self._units[size]

    def forget_reads(self) -> None:
        self._log: list[tuple[Array, int, Array]] = []
        self._logged = 0
        self._reads: Array | None = None

    def settle(self) -> None:
        """End a launch: all that it did happens before whatever follows."""
        self.forget_reads()
        if self._changed and self._writes is not None:
            self._changed = False
            self._writes &= UNWRITTEN
            if not self._writes.any():
                self._writes, self._shift = None, 4

    def fill(self, offset: int, data: Array) -> None:
        """A write by the host, between launches."""
        end = offset + len(data)
        self.data[offset:end] = data
        if self._writes is not None:
            self._refine(1 if (offset | end) % 16 else 16)
            self._writes[offset >> self._shift : end >> self._shift] = 0

    def first_unwritten(self) -> int | None:
        missing = np.flatnonzero(0 if self._writes is None else self._writes & UNWRITTEN)
        return int(missing[0]) << self._shift if len(missing) else None

    def _refine(self, size: int) -> None:
        shift = size.bit_length() - 1
        if shift < self._shift:
            factor, self._shift = 1 << self._shift - shift, shift
            if self._writes is not None:
                self._writes = self._writes.repeat(factor)[: self._cell_count()]
            if self._reads is not None:
                self._reads = self._reads.repeat(factor, 0)[: self._cell_count()]

    def _cells(self, offsets: Array, size: int) -> Array:
        self._refine(size)
        first = (offsets >> self._shift)[:, None]
        return first if size == 1 << self._shift else first + np.arange(size >> self._shift)

    def _floor(self, order: Order) -> int:
        return order.floor if self.period else 1

    def read(self, order: Order, offsets: Array, size: int, stamps: Array, *, proxy: bool = False) -> Array:
        self.check_readable(order, offsets, size, stamps, proxy=proxy)
        self.note_read(order, offsets, size, stamps)
        return self.units(size).take(offsets >> size.bit_length() - 1)

    def check_readable(self, order: Order, offsets: Array, size: int, stamps: Array, *, proxy: bool) -> None:
        """`proxy` is for the asynchronous proxy, which sees ordinary writes only after a fence."""
        if self._writes is None:
            return
        cells = self._cells(offsets, size)
        writes = self._writes.take(cells)
        if not proxy and writes.max() < self._floor(order):
            return
        earlier, readers = _distinct(writes, stamps) if proxy else (writes, stamps[:, None])
        # Every warp of a group must be entitled to what the group reads.
        for warp in range(4 if stamps[0] & ordering.LANE == ordering.WARPGROUP else 1):
            shift = warp << ordering.COLUMN_SHIFT
            for kind, test in ((Kind.RACE, order.before), (Kind.PROXY_FENCE, order.fenced))[: 1 + proxy]:
                if not test(earlier, readers + shift).all():
                    fine = test(writes, stamps[:, None] + shift)
                    self._report(order, "read", "write", fine, offsets, stamps + shift, writes, kind)

    def note_read(self, order: Order, offsets: Array, size: int, stamps: Array) -> None:
        if self.writable:
            self._log.append((offsets, size, stamps))
            self._logged += len(offsets)
            if self._logged > _LONGEST_LOG:
                self._enter_reads(order)

    def hold(self, offsets: Array, stamps: Array) -> Hold:
        """Begin asynchronous reads: until `let_go`, nobody may write there."""
        self._holds.append(Hold(offsets, stamps, np.ones(len(stamps), bool)))
        self._held = None
        return self._holds[-1]

    def let_go(self, order: Order, hold: Hold, rows: Array) -> None:
        """End the reads that the mask `rows` selects. They count as made now."""
        hold.open &= ~rows
        self._holds, self._held = [item for item in self._holds if item.open.any()], None
        stamps = hold.stamps[rows] & AGENT | order.tick(order.history[ordering.time_of(hold.stamps)[0]])
        self.note_read(order, hold.offsets[rows].reshape(-1), 16, stamps.repeat(hold.offsets.shape[1]))

    def _check_not_held(self, order: Order, offsets: Array, stamps: Array) -> None:
        if self._held is None:
            self._held = np.zeros(-(-len(self.data) // 16), np.int64)
            for hold in self._holds:
                self._held[hold.offsets[hold.open] >> 4] = hold.stamps[hold.open, None] | IN_FLIGHT
        if (holders := self._held.take(offsets >> 4)).any():
            self._report(order, "write", "read", holders == 0, offsets, stamps, holders)

    def _enter_reads(self, order: Order) -> None:
        if not self._log:
            return
        self._refine(min(size for _, size, _ in self._log))
        if self._reads is None:
            self._reads = np.zeros((self._cell_count(), order.warps), np.int64)
        flat = self._reads.reshape(-1)
        for offsets, size, stamps in self._log:
            new = stamps[:, None]
            places = self._cells(offsets, size) * order.warps + ordering.column_of(new)
            if self.period and stamps[0] & ordering.LANE >= 32:
                flat[places] = new
                continue
            old = flat.take(places)
            flat[places] = new
            # One stamp stands for all of a warp's readers, so it must say when there were several.
            kept = flat.take(places)
            for rival in (kept, old):
                differs = (rival != 0) & ((rival ^ new) & AGENT != 0)
                if differs.any():
                    differs &= ~order.before(rival, new) if rival is old else True
                    foreign = ordering.team_of(rival ^ new) != 0
                    foreign |= rival & ordering.LANE == ordering.SEVERAL_TEAMS
                    lanes = np.where(foreign, ordering.SEVERAL_TEAMS, ordering.SEVERAL_LANES)
                    np.maximum.at(flat, places[differs], (kept & ~ordering.LANE | lanes)[differs])
        self._log, self._logged = [], 0

    def write(
        self, order: Order, offsets: Array, values: Array, stamps: Array, left: Array | None = None
    ) -> None:
        """Store `values`, which are `UNITS`. `left` is what later accesses must follow, if not `stamps`."""
        if not self.writable:
            raise Hazard(Kind.READ_ONLY, f"a write to {self.name}, which is read-only")
        size = values.itemsize
        self._enter_reads(order)
        cells = self._cells(offsets, size)
        if self._writes is None:
            self._writes = np.zeros(self._cell_count(), np.int64)
        units, places = self.units(size), offsets >> size.bit_length() - 1
        writes = self._writes.take(cells) & ~UNWRITTEN
        if writes.max() >= self._floor(order) and not order.before(*_distinct(writes, stamps)).all():
            same = _same_bits(units.take(places), values)[:, None] & (writes < ordering.ASYNCHRONOUS)
            if not (fine := same | order.before(writes, stamps[:, None])).all():
                self._report(order, "write", "write", fine, offsets, stamps, writes)
        if self._reads is not None:
            reads = self._reads.take(cells, 0).reshape(len(offsets), -1)
            earlier, writers = _distinct(reads, stamps)
            recent = earlier >= self._floor(order)
            if recent.any() and not order.before(earlier[recent], writers[recent]).all():
                self._report(
                    order, "write", "read", order.before(reads, stamps[:, None]), offsets, stamps, reads
                )
        if self._holds:
            self._check_not_held(order, offsets, stamps)
        units[places], self._changed = values, True
        self._writes[cells] = (stamps if left is None else left)[:, None]
        if not (fine := _same_bits(units.take(places), values)).all():
            self._report(
                order, "write", "write", fine, offsets, stamps, self._writes[cells[:, 0]] & ~IN_FLIGHT
            )

    def restamp(self, offsets: Array, size: int, stamps: Array) -> None:
        """Complete writes that were in flight."""
        cells = self._cells(offsets, size)
        assert self._writes is not None
        self._writes[cells] = stamps[:, None]

    def _report(
        self,
        order: Order,
        action: str,
        other_action: str,
        fine: Array,
        offsets: Array,
        stamps: Array,
        others: Array,
        kind: Kind = Kind.RACE,
    ) -> NoReturn:
        at = tuple(np.argwhere(~fine)[0])
        offset, other = offsets[at[0]], int(others[at])
        what = (
            f"the {action} at offset {offset % self.period if self.period else offset} of {self.name} "
            f"by {order.describe(int(stamps[at[0]]) & AGENT)}"
        )
        if other & UNWRITTEN:
            raise Hazard(Kind.UNWRITTEN, f"{what} finds bytes that nothing has written")
        rival = f"the {other_action} by {order.describe(other)}"
        if kind is Kind.PROXY_FENCE:
            raise Hazard(kind, f"{what} needs a fence.proxy.async after {rival}")
        if other & (IN_FLIGHT | ordering.ASYNCHRONOUS):
            raise Hazard(Kind.IN_FLIGHT, f"{what} comes while {rival} may be in flight")
        raise Hazard(kind, f"{what} races with {rival}")


class LocalRegion(Region):
    """Memory of which each thread has its own share, so that nothing can race."""

    def _floor(self, order: Order) -> int:
        return IN_FLIGHT

    def note_read(self, order: Order, offsets: Array, size: int, stamps: Array) -> None:
        pass


def _same_bits(left: Array, right: Array) -> Array:
    if left.itemsize < 16:
        return np.equal(left, right)
    return np.equal(np.equal(left.view(np.uint64), right.view(np.uint64)).view(np.uint16), 0x0101)


class Memory:
    """Global memory. Each allocation has a window of its own, so that no stray access lands in another."""

    def __init__(self) -> None:
        self.regions: dict[int, Region] = {}
        self._next = FIRST_GLOBAL_WINDOW

    def map(self, name: str, array: Array, *, written: bool = True, writable: bool = True) -> int:
        """The address of a dense array, which kernels then use in place."""
        assert array.flags.c_contiguous
        data = array.reshape(-1).view(np.uint8)
        self._next += 1
        self.regions[self._next] = Region(name, data, written=written, writable=writable)
        return self._next << WINDOW_BITS

    def unmap(self, address: int) -> None:
        del self.regions[address >> WINDOW_BITS]

    def find(self, address: int) -> tuple[Region, int]:
        """The region nearest to `address`, and the offset from its start, which may be out of range."""
        window = address + (1 << WINDOW_BITS - 1) >> WINDOW_BITS
        if window not in self.regions:
            raise Hazard(Kind.OUT_OF_BOUNDS, f"address {address:#x} is in no allocation")
        return self.regions[window], address - (window << WINDOW_BITS)
