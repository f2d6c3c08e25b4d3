"""A schedule as a frozen record: what a list of actions comes to."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from tolk_mlir.algebra.actions import Action
from tolk_mlir.algebra.layout import Layout, layout_size, thread_count

Layouts = Mapping[str, Layout]
LONGEST_RUN = 256
"""The most tiles that are added in a row before their sum joins a total, so that errors do not pile up."""


@dataclass(frozen=True)
class Schedule:
    tiles: Layouts = field(default_factory=dict)
    blocks: Mapping[str, int] = field(default_factory=dict)
    parallel: tuple[str, ...] = ()
    order: tuple[str, ...] = ()
    peeled: frozenset[str] = frozenset()
    staged: Mapping[SSAValue, Layouts] = field(default_factory=dict)
    """For each staged value, the tiles that differ while it is computed."""
    streamed: frozenset[SSAValue] = frozenset()
    prefetched: Mapping[SSAValue, tuple[str, int]] = field(default_factory=dict)
    overlapped: Mapping[SSAValue, str] = field(default_factory=dict)
    core: str | None = None
    requests: tuple[Action, ...] = ()
    """What is left for the passes that follow the tiler."""

    def tile(self, axis: str) -> int:
        return layout_size(self.tiles.get(axis, ()))

    def block(self, axis: str) -> int | None:
        """None if the axis is taken whole."""
        return self.blocks.get(axis, self.tile(axis) if axis in self.parallel else None)

    def layouts(self, axis: str) -> list[Layout]:
        """Every layout that the axis has somewhere."""
        return [self.tiles.get(axis, ()), *(tiles[axis] for tiles in self.staged.values() if axis in tiles)]

    def granule(self, axis: str) -> int:
        """What each of the axis's tile sizes divides."""
        return math.lcm(*map(layout_size, self.layouts(axis)))

    @property
    def threads(self) -> int:
        every: Iterable[Layouts] = (self.tiles, *self.staged.values())
        return thread_count(layout for tiles in every for layout in tiles.values())
