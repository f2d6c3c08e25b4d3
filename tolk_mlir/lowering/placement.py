"""What the names in one op's index expressions mean at each register of its tile."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from tolk_mlir.algebra.index import Condition, Index
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.indices import Indices
from tolk_mlir.lowering.tiles import Dimensions, Register, Tile

Point = Mapping[str, Index]
"""For the op's dimensions and run-time indices, an expression that `Indices` can emit."""


@dataclass(frozen=True)
class Placement:
    indices: Indices
    dimensions: Dimensions
    dims: frozenset[str]
    variables: Mapping[str, Index]
    """Those of the grid and of the loops around the op."""
    positions: Mapping[str, tuple[Tile, Index]]
    """The run-time indices, each with its inclusive limit."""
    _strides: dict[Index, dict[str, int]] = field(default_factory=dict)
    _placed: dict[Hashable, Index] = field(default_factory=dict)

    @property
    def positions_vary(self) -> frozenset[str]:
        """The dimensions along which a run-time index varies."""
        return frozenset(dim for tile, _ in self.positions.values() for dim in tile.dims)

    def point(self, register: Register) -> Point:
        starts, vector = self.dimensions.starts, self.dimensions.vector
        point = {dim: starts[dim][register[dim]] + self.indices.element(vector[dim]) for dim in self.dims}
        for name, (tile, limit) in self.positions.items():
            point[name] = self.indices.variable(tile[register], limit + 1)
        return point

    def lane(self, point: Point, lanes: int, lane: int) -> Point:
        """One of the `lanes` lanes of `point`."""
        return {name: self.indices.in_lane(index, lanes, lane) for name, index in point.items()}

    def index(self, index: Index, point: Point) -> Index:
        # Most expressions are linear, so that from one register to the next only their constant changes.
        strides = self._strides.get(index)
        if strides is None:
            found = {name: index.stride(name) for name in point}
            strides = self._strides[index] = {
                n: s.offset for n, s in found.items() if s is not None and s.is_constant
            }
        key = (index, *[at.terms if name in strides else at for name, at in point.items()])
        placed = self._placed.get(key)
        if placed is None:
            origin = {name: Index(at.terms, 0) if name in strides else at for name, at in point.items()}
            placed = self._placed[key] = self.indices.ranges.simplify(
                index.substitute({**self.variables, **origin})
            )
        return Index(
            placed.terms, placed.offset + sum([point[name].offset * s for name, s in strides.items()])
        )

    def test(self, condition: Condition, point: Point) -> tuple[Value, Value]:
        return self.indices.test(condition and tuple([self.index(part, point) for part in condition]))

    def holds(self, condition: Condition, point: Point) -> Value:
        guard, mask = self.test(condition, point)
        return guard & mask
