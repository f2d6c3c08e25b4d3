"""The schedules that differ from a given one in a single decision.

A move may leave blocks that are no longer whole tiles; those are rounded up. Whether the result is legal is
for the schedule's own checks to say.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest

from xdsl.ir import SSAValue

from tolk_mlir.algebra.actions import Action
from tolk_mlir.algebra.layout import Digit, Layout, Level
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import buffer_of, named_of
from tolk_mlir.passes.schedule.actions import apply_actions
from tolk_mlir.passes.schedule.draft import Draft, round_up
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.search.trial import Actions
from tolk_mlir.targets import Target

_STRUCTURAL = ("tile", "block", "parallel", "order", "peel", "stage")


def neighbours(outline: Outline, actions: Actions, target: Target, pad: bool) -> list[Actions]:
    """The kinds of move take turns, so that any first few hold some of each."""
    moves = _Moves(outline, actions, target)
    kinds = [moves.tiles(), moves.blocks(), moves.switches(), moves.loops(), moves.staging()]
    kinds += [moves.padding()] if pad else []
    return [mended(draft) for turn in zip_longest(*kinds) for draft in turn if draft is not None]


def mended(draft: Draft) -> Actions:
    for axis in {*draft.blocks, *draft.parallel}:
        granule = math.lcm(*(size for tiled, size in draft.tiled_anywhere() if tiled == axis))
        draft.blocks[axis] = round_up(draft.blocks.get(axis, 1), granule)
    return draft.actions()


class _Moves:
    def __init__(self, outline: Outline, actions: Actions, target: Target) -> None:
        self.outline, self.target, self.is_cpu = outline, target, target.lanes == 1
        schedule, start = apply_actions(outline, actions), Draft(outline)
        start.tiles, start.blocks, start.staged = (
            dict(schedule.tiles),
            dict(schedule.blocks),
            dict(schedule.staged),
        )
        start.parallel, start.order, start.peeled = (
            [*schedule.parallel],
            [*schedule.order],
            {*schedule.peeled},
        )
        start.others = [action for action in actions if action.verb not in _STRUCTURAL]
        self.start, self.schedule = start, schedule
        self.axes = sorted(outline.extents, key=lambda axis: -outline.size([axis]))

    def _with(self, **changes: object) -> Draft:
        draft = copy.copy(self.start)
        vars(draft).update(changes)
        draft.blocks = dict(draft.blocks)
        return draft

    def tiles(self) -> Iterator[Draft]:
        groups = [self._retile(None, self.start.tiles, self.axes)]
        groups += (self._retile(value, tiles, list(tiles)) for value, tiles in self.start.staged.items())
        yield from (draft for turn in zip_longest(*groups) for draft in turn if draft is not None)

    def _retile(
        self, value: SSAValue | None, tiles: Mapping[str, Layout], axes: list[str]
    ) -> Iterator[Draft]:
        choices = [[(axis, layout) for layout in self._layouts(tiles.get(axis, ()))] for axis in axes]
        for axis, layout in (choice for turn in zip_longest(*choices) for choice in turn if choice):
            if math.prod(digit.size for digit in layout) < 2 * self.outline.size([axis]):
                changed = {**tiles, axis: tuple(digit for digit in layout if digit.size > 1)}
                where = (
                    {"tiles": changed} if value is None else {"staged": {**self.start.staged, value: changed}}
                )
                yield self._with(**where, peeled=self.start.peeled | ({axis} if self.is_cpu else set()))

    def _layouts(self, layout: Layout) -> Iterator[Layout]:
        levels = {digit.level for digit in layout}
        if not self.is_cpu and Level.WARP not in levels:
            yield (
                (Digit(Level.WARP, 4), *layout) if Level.LANE in levels else (Digit(Level.LANE, 32), *layout)
            )
        for place, digit in enumerate(layout):
            sizes = [digit.size * 2, digit.size // 2]
            if digit.level is Level.REGISTER and self.is_cpu:
                sizes += [digit.size + 1, digit.size - 1, digit.size + 2]
            if digit.level is not Level.VECTOR or not self.is_cpu:
                yield from (
                    (*layout[:place], digit._replace(size=size), *layout[place + 1 :])
                    for size in sizes
                    if size
                )
        if Level.REGISTER not in levels:
            yield from ((Digit(Level.REGISTER, size), *layout) for size in (4, 2))
        if Level.VECTOR not in levels:
            yield (*layout, Digit(Level.VECTOR, self.target.vector_bytes // 4))

    def blocks(self) -> Iterator[Draft]:
        for factor in (2, 0.5, 4, 0.25):
            for axis in self.axes:
                extent = self.outline.size([axis])
                size = min(int((self.schedule.block(axis) or extent) * factor), extent)
                if size == extent and axis not in self.start.parallel:
                    yield self._with(blocks={k: v for k, v in self.start.blocks.items() if k != axis})
                elif size:
                    yield self._with(blocks={**self.start.blocks, axis: size})

    def loops(self) -> Iterator[Draft]:
        parallel = self.start.parallel
        for axis in self.outline.independent:
            if axis in parallel:
                yield self._with(parallel=[each for each in parallel if each != axis])
            else:
                yield self._with(parallel=[*parallel, axis])
        if len(parallel) > 1:
            yield self._with(parallel=[*parallel[:-2], parallel[-1], parallel[-2]])
        for axis in self.axes if len(self.axes) > 1 else ():
            yield self._with(order=[*(each for each in self.start.order if each != axis), axis])

    def staging(self) -> Iterator[Draft]:
        staged = self.start.staged
        for value in dict.fromkeys(
            [*staged, *(each for op in self.outline.reductions for each in (*op.operands, op.result))]
        ):
            if value in staged:
                yield self._with(staged={key: tiles for key, tiles in staged.items() if key is not value})
            elif named_of(value).axes and value.owner.parent_op() is self.outline.function:
                yield self._with(staged={**staged, value: {}})

    def switches(self) -> Iterator[Draft]:
        """The actions that stand alone: one is left out, or has its number changed, or is added."""
        others = self.start.others
        for place, action in enumerate(others):
            before, after = others[:place], others[place + 1 :]
            if action.verb != "mma":
                yield self._with(others=before + after)
            for at, phrase in enumerate(action.arguments):
                for number in _near(phrase[0]) if isinstance(phrase[0], int) else ():
                    arguments = (*action.arguments[:at], (number,), *action.arguments[at + 1 :])
                    yield self._with(others=[*before, Action(action.verb, arguments), *after])
        present = {action.verb for action in others}
        yield from (
            self._with(others=[*others, action]) for action in self._additions() if action.verb not in present
        )

    def _additions(self) -> Iterable[Action]:
        outline, name = self.outline, self.outline.name
        if not self.is_cpu:
            yield from (
                Action.of("pipeline", 3),
                Action.of("persist", self.target.cores),
                Action.of("group", 8),
            )
            yield from map(Action.of, ("reverse", "balance", "cluster", "alternate", "preload"))
            return
        for buffer in outline.function.block.args:
            if buffer_of(buffer).access == "out":
                yield Action.of("stream", name(buffer))
        factors = {
            value for op in outline.reductions if isinstance(op, kernel.ContractOp) for value in op.operands
        }
        for value in self.start.staged:
            for axis in (axis for axis in self.start.parallel[-1:] if axis in named_of(value).axes):
                ahead = (
                    ("overlap", name(value), axis) if value in factors else ("prefetch", name(value), axis, 2)
                )
                yield Action.of(*ahead)

    def padding(self) -> Iterator[Draft]:
        """An axis that is not peeled is padded to whole tiles, by masks."""
        for axis in self.axes:
            if self.outline.extents[axis] % self.schedule.granule(axis) != 0:
                yield self._with(peeled=self.start.peeled ^ {axis})


def _near(number: int) -> list[int]:
    return (
        [each for each in dict.fromkeys((number + 1, number - 1, number * 2, number // 2)) if each > 0]
        if number <= 8
        else [number * 2, number // 2]
    )
