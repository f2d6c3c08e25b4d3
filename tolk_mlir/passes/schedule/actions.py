"""The schedule's verbs. Each is a checked function from schedule to schedule, and touches no IR.

An axis is cut into *blocks*, and a block into *tiles*. A tile is what one op works on, and a block is what a
task or a scratch buffer holds. With no action, an axis is one block of one-point tiles, and the kernel is one
task. Refusals are `IllegalSchedule`, at the kernel's location.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from inspect import signature
from typing import NoReturn

from xdsl.ir import SSAValue

from tolk_mlir.algebra.actions import Action, Phrase
from tolk_mlir.algebra.layout import Digit, Layout, Level, layout_size
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import BufferType, NamedType
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.named import axes_of, named_of
from tolk_mlir.outcome import CauseAt, IllegalSchedule, Phase
from tolk_mlir.passes import ADDED_VERBS
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.passes.schedule.record import Schedule

MOST_REGISTERS = 1024
"""In one tile of one thread. It is far beyond any machine's, and only keeps the lowering's work finite."""
LARGEST_BLOCK = 1 << 31
DEEPEST_PIPELINE = 8


def refuse(outline: Outline, check: str, detail: str) -> NoReturn:
    function = outline.function
    cause = IllegalSchedule(check, f"in the schedule of @{function.sym_name.data}, {detail}")
    raise CauseAt(Phase.TRANSFORM, cause, location_of(function))


def _axis(outline: Outline, phrase: Phrase) -> str:
    if len(phrase) != 1 or phrase[0] not in outline.extents:
        refuse(outline, "axis", f"'{_text(phrase)}' is not one of the axes {', '.join(outline.extents)}")
    return str(phrase[0])


def _axes(outline: Outline, phrases: Sequence[Phrase]) -> tuple[str, ...]:
    axes = tuple(_axis(outline, phrase) for phrase in phrases)
    if len(set(axes)) < len(axes):
        refuse(outline, "axis", "an action names one axis twice")
    return axes


def _value(outline: Outline, phrase: Phrase, kind: type[BufferType | NamedType]) -> SSAValue:
    value = outline.values.get(_text(phrase))
    if value is None or not isinstance(value.type, kind):
        refuse(
            outline, "value", f"there is no {'buffer' if kind is BufferType else 'value'} %{_text(phrase)}"
        )
    return value


def _number(outline: Outline, phrase: Phrase) -> int:
    if len(phrase) != 1 or not isinstance(phrase[0], int) or not 0 < phrase[0] <= LARGEST_BLOCK:
        refuse(outline, "size", f"'{_text(phrase)}' is not a number from 1 to {LARGEST_BLOCK}")
    return phrase[0]


def _layout(outline: Outline, words: Phrase) -> Layout:
    digits = []
    while words:
        strided = words[2:3] == ("by",)
        if words[0] not in [level.value for level in Level]:
            refuse(outline, "layout", f"expected vector, register, lane or warp, not '{words[0]}'")
        stride = _number(outline, words[3:4]) if strided else 1
        digits.append(Digit(Level(words[0]), _number(outline, words[1:2]), stride))
        words = words[4 if strided else 2 :]
    return tuple(digit for digit in digits if digit.size > 1)


def _text(phrase: Phrase) -> str:
    return " ".join(map(str, phrase))


def tile(schedule: Schedule, outline: Outline, axis: Phrase, *digits: Phrase) -> Schedule:
    """`tile(j, register 4, vector 16)`: the axis goes 64 points at a time, laid out by these digits."""
    layout = _layout(outline, tuple(word for digit in digits for word in digit))
    return replace(schedule, tiles={**schedule.tiles, _axis(outline, axis): layout})


def block(schedule: Schedule, outline: Outline, axis: Phrase, size: Phrase) -> Schedule:
    """`block(k, 256)`: a loop over blocks goes around that over tiles. A sum starts each block at zero."""
    return replace(schedule, blocks={**schedule.blocks, _axis(outline, axis): _number(outline, size)})


def parallel(schedule: Schedule, outline: Outline, *axes: Phrase) -> Schedule:
    """`parallel(i, j)`: each block of these axes is a task, the last axis varying fastest."""
    return replace(schedule, parallel=_axes(outline, axes))


def order(schedule: Schedule, outline: Outline, *axes: Phrase) -> Schedule:
    """`order(j, i)`: where loops over these nest, the first is outermost. Other axes go outside them."""
    return replace(schedule, order=_axes(outline, axes))


def peel(schedule: Schedule, outline: Outline, *axes: Phrase) -> Schedule:
    """`peel(j)`: whole tiles get a loop without masks, and the remainder a copy of the body with them."""
    return replace(schedule, peeled=schedule.peeled.union(_axes(outline, axes)))


def stage(schedule: Schedule, outline: Outline, name: Phrase, *tiles: Phrase) -> Schedule:
    """`stage(b, k register 16)`: the value's current block is computed into scratch, by these tiles, and read
    there.
    """
    value = _value(outline, name, NamedType)
    if isinstance(value.owner, kernel.AxisLoopOp | kernel.PositionOp):
        refuse(outline, "stage", f"%{_text(name)} comes from {value.owner.name}, which cannot be staged")
    layouts = {_axis(outline, phrase[:1]): _layout(outline, phrase[1:]) for phrase in tiles}
    return replace(schedule, staged={**schedule.staged, value: layouts})


def stream(schedule: Schedule, outline: Outline, name: Phrase) -> Schedule:
    """`stream(y)`: a CPU's stores to the buffer go around the caches, and a GPU's loads leave them first."""
    return replace(schedule, streamed=schedule.streamed | {_value(outline, name, BufferType)})


def prefetch(schedule: Schedule, outline: Outline, name: Phrase, axis: Phrase, distance: Phrase) -> Schedule:
    """`prefetch(e, i, 1)`: while computing the value, ask for what its loads will need one point of `i`
    later.
    """
    ahead = _axis(outline, axis), _number(outline, distance)
    return replace(schedule, prefetched={**schedule.prefetched, _value(outline, name, NamedType): ahead})


def overlap(schedule: Schedule, outline: Outline, name: Phrase, axis: Phrase) -> Schedule:
    """`overlap(b, j)`: while a contraction reads a block of its factor, fetch the next one along `j`."""
    value, along = _value(outline, name, NamedType), _axis(outline, axis)
    if along not in named_of(value).axes:
        refuse(outline, "axis", f"%{_text(name)} does not vary along {along}")
    return replace(schedule, overlapped={**schedule.overlapped, value: along})


def mma(schedule: Schedule, outline: Outline, core: Phrase) -> Schedule:
    """`mma(mma_bf16)`: contractions run on this tensor core."""
    return replace(schedule, core=_text(core))


def _request(schedule: Schedule, verb: str, *arguments: object) -> Schedule:
    return replace(schedule, requests=(*schedule.requests, Action.of(verb, *arguments)))


def pipeline(schedule: Schedule, outline: Outline, depth: Phrase, unit: Phrase = ()) -> Schedule:
    """`pipeline(4, tma)`: a GPU keeps 4 blocks of each staged factor, fetched by `cp.async` or `tma`."""
    if _number(outline, depth) > DEEPEST_PIPELINE or unit not in ((), ("tma",)):
        refuse(outline, "pipeline", f"a pipeline has at most {DEEPEST_PIPELINE} blocks, and may be by tma")
    return _request(schedule, "pipeline", *depth, *unit)


def preload(schedule: Schedule, outline: Outline) -> Schedule:
    """`preload()`: a GPU loads what passes through registers a block ahead of the dots."""
    return _request(schedule, "preload")


def share(schedule: Schedule, outline: Outline, owners: Phrase) -> Schedule:
    """`share(64)`: a GPU makes 64 tasks of each of a scatter's, which share its steps by where they write."""
    return _request(schedule, "share", _number(outline, owners))


def persist(schedule: Schedule, outline: Outline, workgroups: Phrase) -> Schedule:
    """`persist(132)`: a GPU launches at most this many workgroups, which take the tasks in turn."""
    return _request(schedule, "persist", _number(outline, workgroups))


def group(schedule: Schedule, outline: Outline, size: Phrase) -> Schedule:
    """`group(8)`: a GPU takes the last two parallel axes in bands of 8 rows, if 8 divides those."""
    return _request(schedule, "group", _number(outline, size))


def reverse(schedule: Schedule, outline: Outline) -> Schedule:
    """`reverse()`: a GPU starts the tasks along the last parallel axis from its end."""
    return _request(schedule, "reverse")


def balance(schedule: Schedule, outline: Outline) -> Schedule:
    """`balance()`: a GPU's workgroup takes a task from each end of the last parallel axis, which evens a
    triangle.
    """
    return _request(schedule, "balance")


def cluster(schedule: Schedule, outline: Outline) -> Schedule:
    """`cluster()`: under `pipeline(n, tma)`, two neighbouring workgroups fetch a common factor once."""
    return _request(schedule, "cluster")


def alternate(schedule: Schedule, outline: Outline, when: Phrase = ()) -> Schedule:
    """`alternate()`: under `pipeline(n, tma)`, warpgroups take turns at the arithmetic between two dots."""
    if when not in ((), ("early",)):
        refuse(outline, "alternate", f"expected early or nothing, not '{_text(when)}'")
    return _request(schedule, "alternate", *when)


VERBS: dict[str, Callable[..., Schedule]] = {
    verb.__name__: verb
    for verb in (
        tile,
        block,
        parallel,
        order,
        peel,
        stage,
        stream,
        prefetch,
        overlap,
        mma,
        pipeline,
        preload,
        share,
        persist,
        group,
        reverse,
        balance,
        cluster,
        alternate,
    )
}


def apply_actions(outline: Outline, actions: Iterable[Action]) -> Schedule:
    schedule, verbs = Schedule(), VERBS | ADDED_VERBS
    for action in actions:
        if action.verb not in verbs:
            refuse(outline, "verb", f"'{action.verb}' is not one of {', '.join(verbs)}")
        verb = verbs[action.verb]
        try:
            signature(verb).bind(schedule, outline, *action.arguments)
        except TypeError:
            refuse(outline, "arguments", f"{action} has the wrong number of arguments")
        schedule = verb(schedule, outline, *action.arguments)
    _check(schedule, outline)
    return schedule


def _check(schedule: Schedule, outline: Outline) -> None:
    """What only the whole schedule can get wrong. The tiler checks each tile as it makes it."""
    for axis in outline.extents:
        size = schedule.block(axis)
        for layout in schedule.layouts(axis):
            if size is not None and size % layout_size(layout):
                refuse(outline, "block", f"{axis} has tiles of {layout_size(layout)} in blocks of {size}")
    for axes in outline.effects.values():
        for axis in set(schedule.parallel) - axes:
            refuse(outline, "parallel", f"tasks along {axis} would write the same elements")
    for loop in outline.loops:
        axis = loop.axis.data
        if isinstance(loop, kernel.SerialOp) and schedule.granule(axis) > 1 and not outline.scan_step(loop):
            refuse(outline, "serial", f"{axis} is serial, so it cannot have a tile")
        for result in loop.results:
            for other in axes_of(loop.results) - named_of(result).axes:
                if schedule.block(other) is not None:
                    refuse(
                        outline, "fold", f"%{outline.name(result)} lacks {other}, so {other} must stay whole"
                    )
