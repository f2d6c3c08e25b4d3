"""A schedule that a heuristic is drawing up: decisions in any order, written out as actions at the end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from xdsl.ir import SSAValue

from tolk_mlir.algebra.actions import Action
from tolk_mlir.algebra.layout import Digit, Layout, Level, layout_size
from tolk_mlir.passes.schedule.outline import Outline


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def digits(registers: int = 1, vector: int = 1) -> Layout:
    both = (Digit(Level.REGISTER, registers), Digit(Level.VECTOR, vector))
    return tuple(digit for digit in both if digit.size > 1)


class Draft:
    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.tiles: dict[str, Layout] = {}
        self.blocks: dict[str, int] = {}
        self.parallel: list[str] = []
        self.order: list[str] = []
        self.peeled: set[str] = set()
        self.staged: dict[SSAValue, Mapping[str, Layout]] = {}
        self.others: list[Action] = []

    def tile(self, axis: str) -> int:
        return layout_size(self.tiles.get(axis, ()))

    def tiled_anywhere(self) -> Iterable[tuple[str, int]]:
        for tiles in (self.tiles, *self.staged.values()):
            yield from ((axis, layout_size(layout)) for axis, layout in tiles.items() if layout)

    def actions(self) -> tuple[Action, ...]:
        ordered = self.outline.in_order
        found = [
            Action.of("tile", axis, *self.tiles[axis]) for axis in ordered(self.tiles) if self.tiles[axis]
        ]
        for axis in ordered(self.blocks):
            if axis not in self.parallel or self.blocks[axis] != self.tile(axis):
                found.append(Action.of("block", axis, self.blocks[axis]))
        lists = (("parallel", self.parallel), ("order", self.order), ("peel", ordered(self.peeled)))
        found += (Action.of(verb, *axes) for verb, axes in lists if axes)
        for value, tiles in self.staged.items():
            changed = (axis for axis in ordered(tiles) if tiles[axis] != self.tiles.get(axis, ()))
            phrases = (" ".join(map(str, (axis, *tiles[axis]))) for axis in changed)
            found.append(Action.of("stage", self.outline.name(value), *phrases))
        return (*found, *self.others)
