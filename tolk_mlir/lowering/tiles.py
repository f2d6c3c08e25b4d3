"""A tile as one thread holds it: a Python table of registers.

With `i = [register 6]` and `j = [register 2, vector 8]`, a tile over `i` and `j` is 12 vectors of 8 lanes.
The register at `{"i": 3, "j": 1}` holds the elements with `i = 3` and `j = 8 + element`. A register may be a
scalar where the layout says vector: it then stands for itself in every lane, so broadcasting emits nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import product

from tolk_mlir.algebra.index import ZERO, Index
from tolk_mlir.algebra.layout import Digit, Layout, Level, layout_fault, layout_size
from tolk_mlir.lowering.builder import Value
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase, Unsupported

_MOST = {Level.REGISTER: 4096, Level.VECTOR: 256}
"""Larger tiles would take minutes to compile."""

Register = Mapping[str, int]
"""For each dimension, a number that counts through its register digits."""


@dataclass(frozen=True)
class Tile:
    dims: tuple[str, ...]
    registers: dict[tuple[int, ...], Value]

    def __getitem__(self, register: Register) -> Value:
        """`register` may name more dimensions than the tile has."""
        return self.registers[tuple([register[dim] for dim in self.dims])]


class OnDemand(dict[tuple[int, ...], Value]):
    """The registers of a tile, each of which is made when it is first read."""

    def __init__(self, make: Callable[[tuple[int, ...]], Value]) -> None:
        self._make = make

    def __missing__(self, key: tuple[int, ...]) -> Value:
        return self.setdefault(key, self._make(key))


class Dimensions:
    """The layouts of one function, worked out for the thread whose `lane` and `warp` numbers are given."""

    def __init__(self, layouts: Mapping[str, Layout], lane: Index = ZERO, warp: Index = ZERO) -> None:
        self.layouts = layouts
        for dim in layouts:
            _check_size({dim: layouts[dim]})
        self.vector = {dim: layout_size(layout, Level.VECTOR) for dim, layout in layouts.items()}
        self.starts = {dim: _starts(layout, lane, warp) for dim, layout in layouts.items()}
        """For each dimension, the coordinate of the first lane of each of its registers."""
        self._registers: dict[frozenset[str], tuple[tuple[str, ...], list[dict[str, int]]]] = {}

    def lanes(self, dims: Iterable[str]) -> int:
        return max((self.vector[dim] for dim in dims), default=1)

    def digits(self, dims: Iterable[str]) -> list[Digit]:
        """The lane and warp digits of these dimensions."""
        return [d for dim in sorted(dims) for d in self.layouts[dim] if d.level.is_thread and d.size > 1]

    def registers(self, dims: frozenset[str]) -> list[dict[str, int]]:
        """Every register of a tile, with the dimension that has the vector digit running fastest."""
        return self._table(dims)[1]

    def tile(self, dims: frozenset[str], value_at: Callable[[Register], Value]) -> Tile:
        order, registers = self._table(dims)
        return Tile(order, {tuple(register.values()): value_at(register) for register in registers})

    def tile_on_demand(self, dims: frozenset[str], value_at: Callable[[Register], Value]) -> Tile:
        order, _ = self._table(dims)
        return Tile(order, OnDemand(lambda key: value_at(dict(zip(order, key, strict=True)))))

    def tile_of(self, dims: frozenset[str], values: Iterable[Value]) -> Tile:
        """The tile with the first few of `values`, in the order of `registers`."""
        remaining = iter(values)
        return self.tile(dims, lambda _: next(remaining))

    def _table(self, dims: frozenset[str]) -> tuple[tuple[str, ...], list[dict[str, int]]]:
        if dims not in self._registers:
            order = tuple(sorted(dims, key=lambda dim: (self.vector[dim], dim)))
            if fault := layout_fault(self.layouts[dim] for dim in order):
                detail = f"{', '.join(order)} cannot be the dimensions of one tile: {fault}"
                raise CauseAt(Phase.BACKEND_CODEGEN, InvalidInput("layout", detail))
            _check_size({dim: self.layouts[dim] for dim in order})
            counts = product(*(range(len(self.starts[dim])) for dim in order))
            self._registers[dims] = order, [dict(zip(order, count, strict=True)) for count in counts]
        return self._registers[dims]


def _check_size(layouts: Mapping[str, Layout]) -> None:
    for level, what in ((Level.REGISTER, "registers"), (Level.VECTOR, "lanes")):
        count = math.prod(layout_size(layout, level) for layout in layouts.values())
        if count > _MOST[level]:
            detail = f"a tile over {', '.join(layouts)} has {count} {what}, and the most is {_MOST[level]}"
            raise CauseAt(Phase.BACKEND_CODEGEN, Unsupported("tile_size", detail))


def _starts(layout: Layout, lane: Index, warp: Index) -> list[Index]:
    starts = [ZERO]
    for level, size, stride in layout:
        if level.is_thread:
            values = [(lane if level is Level.LANE else warp) // stride % size]
        else:
            values = [Index.of(value) for value in range(size if level is Level.REGISTER else 1)]
        starts = [start * size + value for start in starts for value in values]
    return starts
