"""Branches, loops and sequences. The graph has no control flow, so all of it is decided at import.

A loop is written out, and a sequence is a Python list.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, Index
from tolk_mlir.onnx.known import fixed
from tolk_mlir.onnx.operators.registry import (
    CONVERTERS,
    Body,
    Item,
    converts,
    importing,
    integer,
    sizes,
    version,
)
from tolk_mlir.onnx.operators.shapes import along, parts_of
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.movement import axis_of, concatenate, flip, moveaxis, reshape, squeeze, stack
from tolk_mlir.ops.values import Value, full, lift, where

MOST_STEPS = 1024


def steps(number: int) -> range:
    if number > MOST_STEPS:
        refuse("loop", f"loops are written out, and this one has more than {MOST_STEPS} steps")
    return range(number)


@converts("If")
def _if(condition: Value, then_branch: Body, else_branch: Body) -> tuple[Item, ...]:
    if importing().knowledge.is_flag(condition.ssa):
        return tuple((then_branch if integer(condition) else else_branch).call([]))
    pairs = list(zip(then_branch.call([]), else_branch.call([]), strict=True))
    for a, b in pairs:
        if not (isinstance(a, Value) and isinstance(b, Value) and (a.dtype, a.shape) == (b.dtype, b.shape)):
            refuse(
                "data-dependent shape", "the branches give different shapes, and data chooses between them"
            )
    return tuple(where(reshape(condition, ()), a, b) for a, b in pairs)


def _stacked(rows: Sequence[Sequence[Value]], samples: Sequence[Value]) -> list[Value]:
    """What the steps gave. With no steps, `samples` have the types that one would have given."""
    if not rows:
        return [full((0, *sample.shape), 0, sample.dtype) for sample in samples]
    return [stack(column) for column in zip(*rows, strict=True)]


@converts("Loop")
def _loop(
    limit: Value | None = None, condition: Value | None = None, *initial: Item, body: Body
) -> tuple[Item, ...]:
    state, rows = list(initial), list[list[Value]]()
    most = None if limit is None else integer(limit)
    going = full((), True) if condition is None else condition
    for step in count():
        if (most is not None and step >= most) or (condition is not None and not integer(going)):
            break
        steps(step + 1)
        going, *results = body.call([lift(step, DType.I64), going, *state])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    has_rows = len(importing().node.outputs) > len(state)
    samples = (
        body.call([lift(0, DType.I64), going, *state])[1 + len(state) :] if has_rows and not rows else []
    )
    return (*state, *_stacked(rows, samples))


@converts("Scan")
def _scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    if version() < 9:
        refuse("Scan", "the batched Scan of opset 8 is not supported")
    state, sources, rows = list(inputs[:-num_scan_inputs]), list(inputs[-num_scan_inputs:]), []
    for position, axis in enumerate(scan_input_axes):
        sources[position] = moveaxis(sources[position], axis, 0)
    for position, backward in enumerate(scan_input_directions):
        sources[position] = flip(sources[position], 0) if backward else sources[position]
    lengths = {fixed(source.shape[0]) for source in sources}
    if len(lengths) != 1:
        raise ValueError("its scanned inputs differ in length")
    for step in steps(lengths.pop()):
        results = body.call([*state, *(along(source, 0, step) for source in sources)])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    samples = (
        [] if rows else body.call([*state, *(full(s.shape[1:], 0, s.dtype) for s in sources)])[len(state) :]
    )
    outputs = _stacked(rows, samples)
    for position, backward in enumerate(scan_output_directions):
        outputs[position] = flip(outputs[position], 0) if backward else outputs[position]
    for position, axis in enumerate(scan_output_axes):
        outputs[position] = moveaxis(outputs[position], 0, axis)
    return (*state, *outputs)


@converts("SequenceInsert")
def _insert(items: list[Value], item: Value, position: Value | None = None) -> list[Value]:
    place = len(items) if position is None else integer(position)
    if abs(place) > len(items):
        raise IndexError(f"the position {place} is outside a sequence of {len(items)}")
    return [*items[:place], item, *items[place:]]


@converts("SequenceErase")
def _erase(items: list[Value], position: Value | None = None) -> list[Value]:
    rest = list(items)
    del rest[-1 if position is None else integer(position)]
    return rest


@converts("SplitToSequence")
def _split_to_sequence(x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> list[Value]:
    if split is not None and split.ndim:
        return list(parts_of(x, axis, sizes(split)))
    length = 1 if split is None else integer(split)
    whole, rest = divmod(fixed(x.shape[axis_of(axis, x.ndim)]), length)
    parts = parts_of(x, axis, [ONE * length for _ in steps(whole)] + [Index.of(rest)] * bool(rest))
    return [part if keepdims or split is not None else squeeze(part, axis) for part in parts]


CONVERTERS.update(
    SequenceEmpty=lambda dtype=None: [],
    SequenceConstruct=lambda *items: list(items),
    SequenceAt=lambda items, position: items[integer(position)],
    SequenceLength=lambda items: lift(len(items), DType.I64),
    ConcatFromSequence=lambda items, axis, new_axis: (stack if new_axis else concatenate)(items, axis),
    OptionalHasElement=lambda item=None: full((), item is not None),
    OptionalGetElement=lambda item: item,
)
