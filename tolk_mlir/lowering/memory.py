"""Loads and stores of tiles. The offset's index expression decides how each register is moved:

    the same in every lane                      one scalar
    lanes a short, known distance apart         whole vectors, shuffled if reversed or strided
    contiguous along another dimension          rows of that dimension, transposed in registers
    anything else                               a gather or scatter, or an access for each lane

Conditions are simplified for each register. What is the same in all lanes becomes a branch, and only the rest
a mask. No access reaches beyond the first and last elements that its condition allows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from tolk_mlir.algebra.index import Condition, Index
from tolk_mlir.algebra.layout import Level
from tolk_mlir.lowering import shuffles
from tolk_mlir.lowering.backend import Backend
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.constants import spread
from tolk_mlir.lowering.placement import Placement, Point
from tolk_mlir.lowering.tiles import Register, Tile
from tolk_mlir.lowering.types import Type

T = TypeVar("T")

_WIDEST_SPREAD = 4
"""A register is shuffled out of, or into, at most this many vectors of memory."""
_MOST_INTERLEAVED = 7


class Pointer(NamedTuple):
    base: Value
    element: Type
    alignment: int


@dataclass(frozen=True)
class _Site:
    """One vector's worth of an access."""

    lanes: int
    guard: Value
    mask: Value | None
    start: Index
    """The part of the offset that all lanes share."""
    spread: Index
    distances: tuple[int, ...] | None
    """The value of `spread` in each lane, if that is known."""
    point: Point

    @property
    def span(self) -> float:
        return math.inf if self.distances is None else max(self.distances) - min(self.distances) + 1


class _Block(NamedTuple):
    """Registers, a power of two of them, that follow each other along the dimension that is contiguous."""

    registers: list[Register]
    rows: list[_Site]


class Access:
    """One load or store op."""

    def __init__(
        self,
        backend: Backend,
        placement: Placement,
        pointer: Pointer,
        offset: Index,
        condition: Condition,
        *,
        merge: bool,
        streaming: bool = False,
    ) -> None:
        self.backend, self.b, self.indices = backend, backend.b, backend.indices
        self.placement, self.dimensions, self.dims = placement, placement.dimensions, placement.dims
        self.pointer, self.offset, self.condition = pointer, offset, condition
        self.merge, self.streaming = merge, streaming
        self._gathers = merge and backend.gathers(pointer.element)
        self.lanes = self.dimensions.lanes(self.dims)
        self._in_order = tuple(range(self.lanes if merge else 1))
        self.registers = self.dimensions.registers(self.dims)

    def load(self) -> Tile:
        along = self._contiguous_dimension(near=_WIDEST_SPREAD)
        if along is None:
            return self.dimensions.tile_of(
                self.dims, self._load_all(list(map(self._site_of, self.registers)))
            )
        loaded: dict[tuple[int, ...], Value] = {}
        for registers, sites in self._blocks(along):
            count = len(registers)
            rows = [self.b.splat(row, count) for row in self._load_all(sites)]
            vectors = shuffles.transpose(
                self.b, [shuffles.concatenate(self.b, rows[i::count]) for i in range(count)]
            )
            loaded.update(zip((tuple(register.values()) for register in registers), vectors, strict=True))
        return self.dimensions.tile(self.dims, lambda register: loaded[tuple(register.values())])

    def load_on_demand(self) -> Tile | None:
        """A tile that loads each register where it is first read, unless they are better loaded together."""
        if self.condition or self._contiguous_dimension(near=_WIDEST_SPREAD):
            return None
        return self.dimensions.tile_on_demand(self.dims, lambda at: self._load_all([self._site_of(at)])[0])

    def store(self, tile: Tile) -> None:
        b = self.b
        along = self._contiguous_dimension(near=1)
        if along is None:
            self._store_all([(self._site_of(register), tile[register]) for register in self.registers])
        elif not self._store_interleaved(tile, along):
            for registers, sites in self._blocks(along):
                count = len(registers)
                vectors = shuffles.transpose(
                    b, [b.splat(tile[register], self.lanes) for register in registers]
                )
                pieces = [range(row - row % count, row - row % count + count) for row in range(self.lanes)]
                rows = [b.shuffle(vectors[row % count], None, piece) for row, piece in enumerate(pieces)]
                self._store_all(zip(sites, rows, strict=True))

    def _site_of(self, register: Register) -> _Site:
        return self._site(self.placement.point(register), self.lanes)

    def _site(self, point: Point, lanes: int) -> _Site:
        guard, mask = self.placement.test(self.condition, point)
        start, rest = self.indices.split(self.placement.index(self.offset, point))
        distances = self.indices.by_lane(rest) if rest.terms else (0,) * lanes
        return _Site(lanes, guard, None if mask.constant == -1 else mask, start, rest, distances, point)

    def _address(self, start: Index) -> tuple[Value, int]:
        base, element, alignment = self.pointer
        return self.indices.address(base, start, element), math.gcd(
            alignment, start.divisor * element.bits // 8
        )

    # Each kind of access computes its addresses first and returns a function that touches memory, so that
    # only the second half sits behind the branch, and registers with the same guard can share one.

    def _load_all(self, sites: Sequence[_Site]) -> list[Value]:
        b, element = self.b, self.pointer.element
        types = [element.vector(1 if site.span == 1 and site.mask is None else site.lanes) for site in sites]
        values = [b.const(type_, 0) for type_ in types]
        for guard, group in _by_guard((site, i) for i, site in enumerate(sites)).items():
            reads = [self._apart(self._reader(site)) for site, _ in group]
            results = b.branch(guard, _calling(reads), [values[i] for _, i in group])
            for (_, i), result in zip(group, results, strict=True):
                values[i] = result
        return values

    def _store_all(self, pairs: Iterable[tuple[_Site, Value]]) -> None:
        for guard, group in _by_guard(pairs).items():
            writes = [self._apart(self._writer(site, self.b.splat(v, site.lanes))) for site, v in group]
            with self.b.when(guard):
                _calling(writes)()

    def _apart(self, access: Callable[[], T]) -> Callable[[], T]:
        def fenced() -> T:
            self.b.asm("", "~{memory}", [])
            return access()

        return fenced if self.backend.keeps_accesses_apart else access

    def _reader(self, site: _Site) -> Callable[[], Value]:
        b, element, mask = self.b, self.pointer.element, site.mask
        if site.distances is not None and site.span == 1:
            address, align = self._address(site.start + site.distances[0])
            if mask is None:
                return lambda: self.backend.load(element, address, None, align)
            read = _calling([lambda: self.backend.load(element, address, None, align)])
            return lambda: b.select(mask, b.branch(b.any(mask), read, [b.const(element, 0)])[0], 0)
        if site.distances == self._in_order:
            address, align = self._address(site.start)
            if self.streaming and mask is None:
                return partial(self.backend.load_once, element.vector(site.lanes), address, align)
            return partial(self.backend.load, element.vector(site.lanes), address, mask, align)
        if site.distances is not None and self._moves_whole_vectors(site, gaps_matter=mask is not None):
            width, starts = _cover(site.distances, overlap=mask is None)
            masks = [None if mask is None else self._mask_for(site, start, width) for start in starts]
            places = [self._address(site.start + start) for start in starts]
            chunks = [max(i for i, start in enumerate(starts) if start <= at) for at in site.distances]
            picks = [(chunk, at - starts[chunk]) for chunk, at in zip(chunks, site.distances, strict=True)]
            reads = list(zip(places, masks, strict=True))
            type_ = element.vector(width)
            return lambda: shuffles.pick(b, [self.backend.load(type_, p, m, a) for (p, a), m in reads], picks)
        if self._gathers:
            type_ = element.vector(site.lanes)
            return partial(self.backend.gather, type_, self._addresses(site), _or_all(site, self.backend))
        return lambda: b.pack(self._load_all(self._lanes_of(site)))

    def _writer(self, site: _Site, value: Value) -> Callable[[], object]:
        b = self.b
        if site.distances == self._in_order:
            address, align = self._address(site.start)
            return partial(self.backend.store, value, address, site.mask, align, self.streaming)
        if site.distances is not None and self._moves_whole_vectors(site, gaps_matter=True):
            width, starts = _cover(site.distances, overlap=False)
            lane_at = {at: lane for lane, at in enumerate(site.distances)}
            writes = []
            for start in starts:
                chunk = b.shuffle(value, None, [lane_at.get(start + i, 0) for i in range(width)])
                writes.append((chunk, self._address(site.start + start), self._mask_for(site, start, width)))
            return _calling(
                [partial(self.backend.store, v, p, m, a, self.streaming) for v, (p, a), m in writes]
            )
        if self._gathers:
            return partial(self.backend.scatter, value, self._addresses(site), _or_all(site, self.backend))
        lanes = [b.extract(value, lane) for lane in range(site.lanes)]
        return lambda: self._store_all(zip(self._lanes_of(site), lanes, strict=True))

    def _moves_whole_vectors(self, site: _Site, *, gaps_matter: bool) -> bool:
        if site.lanes == 1:
            return True
        if not self.merge or site.span > _WIDEST_SPREAD * site.lanes:
            return False
        distinct = len(set(site.distances or ())) == site.lanes
        return not gaps_matter or (
            distinct and (site.span == site.lanes or self.backend.masks(self.pointer.element))
        )

    def _mask_for(self, site: _Site, start: int, width: int) -> Value | None:
        """The mask for the vector of memory at `start`, or None if all of it is wanted."""
        lane_at = {at: lane for lane, at in enumerate(site.distances or ())}
        lanes = [lane_at.get(start + i) for i in range(width)]
        mask = _or_all(site, self.backend)
        if mask.constant is not None:
            flags = spread(mask.constant, site.lanes)
            moved = self.b.const(
                mask.type.vector(width), tuple(lane is not None and flags[lane] for lane in lanes)
            )
            return None if moved.constant == -1 else moved
        off = self.b.const(mask.type, False) if None in lanes else None
        return self.b.shuffle(mask, off, [site.lanes if lane is None else lane for lane in lanes])

    def _addresses(self, site: _Site) -> Value:
        offsets = self.b.splat(self.indices.value(site.spread, self.indices.width(site.spread)), site.lanes)
        return self.b.offset(self._address(site.start)[0], offsets, self.pointer.element)

    def _lanes_of(self, site: _Site) -> list[_Site]:
        return [
            self._site(self.placement.lane(site.point, site.lanes, lane), 1) for lane in range(site.lanes)
        ]

    def _contiguous_dimension(self, near: int) -> str | None:
        """A dimension in registers to transpose with, unless neighbouring lanes are at most `near` apart."""
        if self.lanes == 1 or not self.merge:
            return None
        placed = self.placement.positions_vary
        if self._site_of(self.registers[0]).span <= near * self.lanes:
            return None
        for dim in sorted(self.dims - placed):
            if self.dimensions.vector[dim] == 1 and self._run(dim) > 1 and self.offset.stride(dim) == 1:
                return dim
        return None

    def _run(self, dim: str) -> int:
        """How many registers in a row hold consecutive coordinates."""
        run = 1
        for digit in reversed(self.dimensions.layouts[dim]):
            if digit.level is not Level.REGISTER and digit.size > 1:
                break
            run *= digit.size
        return run

    def _runs(self, along: str) -> list[list[Register]]:
        run = self._run(along)
        firsts = (register for register in self.registers if register[along] % run == 0)
        return [[{**first, along: first[along] + i} for i in range(run)] for first in firsts]

    def _blocks(self, along: str) -> Iterable[_Block]:
        for run in self._runs(along):
            widest, done = min(self.lanes, 1 << len(run).bit_length() - 1), 0
            while done < len(run):
                # A ragged end overlaps the block before it.
                count = min(widest, max(2, 1 << (len(run) - done - 1).bit_length()))
                done = min(done + count, len(run))
                registers = run[done - count : done]
                first = self.placement.point(registers[0])
                rows = [self.placement.lane(first, self.lanes, lane) for lane in range(self.lanes)]
                points = [{**row, along: row[along] + self.indices.element(count)} for row in rows]
                yield _Block(registers, [self._site(point, count) for point in points])

    def _store_interleaved(self, tile: Tile, along: str) -> bool:
        """Where a few registers fill one stretch of memory, shuffle them straight into its vectors."""
        b, lanes, count = self.b, self.lanes, self._run(along)
        if count > _MOST_INTERLEAVED:
            return False
        runs = [(run, list(map(self._site_of, run))) for run in self._runs(along)]
        filling = tuple(range(0, count * lanes, count))
        if any(
            s.distances != filling or s.mask is not None or s.guard is not g[0].guard
            for _, g in runs
            for s in g
        ):
            return False
        for run, (first, *_) in runs:
            sources = [b.splat(tile[register], lanes) for register in run]
            with b.when(first.guard):
                for start in range(0, count * lanes, lanes):
                    vector = shuffles.pick(
                        b, sources, [(i % count, i // count) for i in range(start, start + lanes)]
                    )
                    address, align = self._address(first.start + start)
                    self.backend.store(vector, address, None, align, self.streaming)
        return True


def _or_all(site: _Site, backend: Backend) -> Value:
    return backend.b.const(site.guard.type.vector(site.lanes), True) if site.mask is None else site.mask


def _calling(functions: Sequence[Callable[[], T]]) -> Callable[[], list[T]]:
    return lambda: [function() for function in functions]


def _by_guard(pairs: Iterable[tuple[_Site, T]]) -> Mapping[Value, list[tuple[_Site, T]]]:
    """Without the sites that are never reached."""
    groups: dict[Value, list[tuple[_Site, T]]] = {}
    for pair in pairs:
        if pair[0].guard.constant != 0:
            groups.setdefault(pair[0].guard, []).append(pair)
    return groups


def _cover(distances: Sequence[int], *, overlap: bool) -> tuple[int, list[int]]:
    """A vector length, and the starts of vectors that hold all `distances`. With `overlap`, none sticks
    out."""
    low, end = min(distances), max(distances) + 1
    width = min(len(distances), 1 << (end - low).bit_length() - 1)
    starts = sorted({at - (at - low) % width for at in distances})
    return width, [min(start, end - width) for start in starts] if overlap else starts
