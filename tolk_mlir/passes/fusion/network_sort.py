"""A bitonic sorting network over integer keys, in which no vector is ever shuffled.

The keys lie as `[group, place, lane]`, and each lane's column is sorted by itself, so an exchange is the
minimum and the maximum of two whole vectors. With many rows, a lane is a row. Otherwise a group is a row, and
three more levels merge its eight columns.

A pass takes eight keys through three of the network's stages, in place. Where a level's stages are no
multiple of three, its last pass repeats some, which does no harm. Runs that must descend are complemented.

A key that carries its position in its low half makes the sort stable.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from xdsl.ir import SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import NEVER, ONE, ZERO, Condition, Index, ceil_div, minimum, product
from tolk_mlir.artifact.program import ROUND
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.dialects.named import buffer_of, named_of
from tolk_mlir.passes.fusion.builder import KernelBuilder

_STAGES = 3
_TAKEN = 1 << _STAGES
_ROWS_IN_GROUP = 32
_LONG_ROW = 512
_HALF = 32

Pass = tuple[Callable[[KernelBuilder, SSAValue], None], Index | None]
"""What builds a kernel over the keys, and how often that runs."""


def network_for(op: tolk.SortOp, positions_wanted: bool) -> Network | None:
    """There is none for a symbolic length, nor if a key would need more than 64 bits."""
    dtype, (*outer, length) = tolk.tensor_of(op.input)
    stable = positions_wanted or (dtype.is_float and op.ties.data is None)
    if not length.is_constant or not 0 < int(length) < 1 << _HALF or (stable and dtype.bits > _HALF):
        return None
    rows, levels = product(outer), max((int(length) - 1).bit_length(), _STAGES)
    key = DType.I64 if stable else _signed(dtype)
    if int(length) >= _LONG_ROW and not (rows.is_constant and int(rows) >= _TAKEN):
        return Network(rows, int(length), key, stable, levels - _STAGES, _TAKEN, True)
    lanes = min(max(int(rows), 1), _ROWS_IN_GROUP) if rows.is_constant else _TAKEN
    return Network(rows, int(length), key, stable, levels, lanes, False)


class Network(NamedTuple):
    rows: Index
    length: int
    key: DType
    stable: bool
    levels: int
    """A column has `2 ** levels` places."""
    lanes: int
    splits_rows: bool

    @property
    def keys(self) -> Tensor:
        groups = self.rows if self.splits_rows else ceil_div(self.rows, self.lanes)
        return Tensor(self.key, (groups, Index.of(1 << self.levels), Index.of(self.lanes)))

    def passes(self) -> list[Pass]:
        """All that comes between `begin` and `end`."""
        found: list[Pass] = [(self._first, None), self._merges(range(_STAGES + 1, self.levels + 1))]
        for stages in range(1, _STAGES + 1) if self.splits_rows else ():
            found += [(partial(self._across, stages), None), self._merges([self.levels])]
        return [(emit, repeat) for emit, repeat in found if repeat != 0]

    def _axes(self, build: KernelBuilder, places: int) -> tuple[Index, Index, Index]:
        extents = (self.keys.shape[0], Index.of(places), Index.of(self.lanes))
        group, place, lane = (ZERO if extent == 1 else build.axis(extent) for extent in extents)
        return group, place, lane

    def _offset(self, group: Index, place: Index, lane: Index) -> Index:
        return (group * (1 << self.levels) + place) * self.lanes + lane

    def _inside(self, row: Index, place: Index) -> Condition:
        return self.rows - 1 - row, self.length - 1 - place

    def begin(self, build: KernelBuilder, source: SSAValue, keys: SSAValue) -> None:
        group, at, lane = self._axes(build, 1 << self.levels)
        row, place = (group, at * self.lanes + lane) if self.splits_rows else (group * self.lanes + lane, at)
        build.hint, inside = "key", self._inside(row, place)
        key = _as_key(build, build.load(source, row * self.length + place, inside), self.stable)
        if self.stable:
            wide = build.apply("cast", key, dtype=DType.I64)
            key = build.apply("or", _with(build, "shl", wide, _HALF), build.index(place))
        key = build.apply("select", build.test(inside), key, build.constant(self.key.highest, self.key))
        if self.splits_rows:
            key = build.apply("xor", key, self._mask(build, build.index(lane), build.index(ZERO)))
        build.store(key, keys, self._offset(group, at, lane))

    def end(self, is_values: Sequence[bool], build: KernelBuilder, *buffers: SSAValue) -> None:
        """`buffers` are the keys, the source if the sort is stable, and the results."""
        places = 1 << self.levels
        group, at, lane = self._axes(build, min(places, self.length))
        row, place = (group, lane * places + at) if self.splits_rows else (group * self.lanes + lane, at)
        build.hint, inside = "sorted", self._inside(row, place)
        key = build.load(buffers[0], self._offset(group, at, lane))
        for values, result in zip(is_values, buffers[-len(is_values) :], strict=True):
            if not self.stable:
                made = _from_key(build, key, buffer_of(result).dtype)
            else:
                made = _with(build, "and", key, (1 << _HALF) - 1)
                if values:
                    origin = minimum(build.position(made, Index.of(self.length), NEVER), self.length - 1)
                    made = build.load(buffers[1], minimum(row, self.rows - 1) * self.length + origin)
            build.store(made, result, row * self.length + place, inside)

    def _mask(self, build: KernelBuilder, number: SSAValue, bit: SSAValue) -> SSAValue:
        """All ones where `number` has that bit."""
        is_set = _with(build, "and", build.apply("shr", number, bit), 1)
        return build.apply("neg", build.apply("cast", is_set, dtype=self.key))

    def _first(self, build: KernelBuilder, keys: SSAValue) -> None:
        """Runs of eight, which ascend and descend in turn."""
        group, run, lane = self._axes(build, 1 << self.levels - _STAGES)
        offsets = [self._offset(group, run * _TAKEN + k, lane) for k in range(_TAKEN)]
        pairs = [
            (k, k + step)[:: -1 if k >> level & 1 else 1]
            for level in range(1, _STAGES + 1)
            for k, step in _exchanges(level)
        ]
        _exchange(build, keys, offsets, pairs, self._mask(build, build.index(run), build.index(ZERO)))

    def _merges(self, levels: Sequence[int]) -> Pass:
        """Each of these levels turns bitonic runs of `2 ** level` into ones that rise and fall in turn."""
        starts = [0, *accumulate(-(-level // _STAGES) for level in levels)]

        def emit(build: KernelBuilder, keys: SSAValue) -> None:
            group, number, lane = self._axes(build, 1 << self.levels - _STAGES)
            build.hint, apply, now = "level", build.apply, Index.var(ROUND)
            level = left = build.index(ZERO)
            for each, start in zip(levels, starts, strict=False):
                begun = build.test([now - start])
                level = apply("select", begun, build.index(Index.of(each)), level)
                left = apply("select", begun, build.index(Index.of(each) - (now - start + 1) * _STAGES), left)
            build.hint = "first"
            step = apply("shl", build.index(ONE), _with(build, "max", left, 0))
            above = apply("and", build.index(number), apply("neg", step))
            first = apply("add", build.index(number), _with(build, "mul", above, _TAKEN - 1))
            places = Index.of(1 << self.levels)
            at, apart = (build.position(value, places, NEVER) for value in (first, step))
            offsets = [self._offset(group, (at + apart * k) % places, lane) for k in range(_TAKEN)]
            pairs = [(k, k + step) for k, step in _exchanges(_STAGES)]
            mask = self._mask(build, first, level) if levels[0] < self.levels else None
            _exchange(build, keys, offsets, pairs, mask)

        return emit, Index.of(starts[-1])

    def _across(self, stages: int, build: KernelBuilder, keys: SSAValue) -> None:
        """A level's stages between columns. A column that is to descend stays complemented until the next."""
        group, place, _ = self._replace(lanes=1)._axes(build, 1 << self.levels)
        offsets = [self._offset(group, place, Index.of(lane)) for lane in range(_TAKEN)]
        held = [build.load(keys, offset) for offset in offsets]
        turned = [(lane >> stages - 1 ^ lane >> stages) & 1 for lane in range(_TAKEN)]
        held = [build.apply("not", key) if turn else key for key, turn in zip(held, turned, strict=True)]
        pairs = [(k, k + step) for k, step in _exchanges(stages)]
        for key, offset in zip(_ordered(build, held, pairs), offsets, strict=True):
            build.store(key, keys, offset)


def _exchanges(stages: int) -> list[tuple[int, int]]:
    """Of a bitonic merge among the keys taken: each exchange's lower place, and the step to the other."""
    steps = [1 << stage for stage in reversed(range(stages))]
    return [(k, step) for step in steps for k in range(_TAKEN) if not k & step]


def _ordered(build: KernelBuilder, held: list[SSAValue], pairs: Sequence[Sequence[int]]) -> list[SSAValue]:
    build.hint = "key"
    for low, high in pairs:
        both = held[low], held[high]
        held[low], held[high] = build.apply("min", *both), build.apply("max", *both)
    return held


def _exchange(
    build: KernelBuilder,
    keys: SSAValue,
    offsets: Sequence[Index],
    pairs: Sequence[Sequence[int]],
    mask: SSAValue | None,
) -> None:
    """Put the lesser key of each pair first, or where `mask` is all ones, last."""

    def turned(key: SSAValue) -> SSAValue:
        return key if mask is None else build.apply("xor", key, mask)

    held = _ordered(build, [turned(build.load(keys, offset)) for offset in offsets], pairs)
    for key, offset in zip(held, offsets, strict=True):
        build.store(turned(key), keys, offset)


def _with(build: KernelBuilder, operator: str, value: SSAValue, number: float) -> SSAValue:
    return build.apply(operator, value, build.constant(number, named_of(value).dtype))


def _signed(dtype: DType) -> DType:
    return DType.I64 if dtype.bits > _HALF else DType.I32


def _mirrored(build: KernelBuilder, bits: SSAValue) -> SSAValue:
    """Turns a float's bits into an integer that compares as the float does, and back."""
    dtype = named_of(bits).dtype
    negative = _with(build, "shr", bits, dtype.bits - 1)
    return build.apply("xor", bits, _with(build, "and", negative, dtype.highest))


def _as_key(build: KernelBuilder, value: SSAValue, zeros_are_equal: bool) -> SSAValue:
    dtype = named_of(value).dtype
    signed = _signed(dtype)
    if not dtype.is_float:
        key = build.apply("cast", value, dtype=signed)
        return _with(build, "xor", key, signed.lowest) if dtype.highest > signed.highest else key
    key = _mirrored(build, build.apply("bitcast", value, dtype=signed))
    if zeros_are_equal:
        key = build.apply("select", _with(build, "eq", value, 0.0), build.constant(0, signed), key)
    return build.apply("select", build.apply("ne", value, value), build.constant(signed.highest, signed), key)


def _from_key(build: KernelBuilder, key: SSAValue, dtype: DType) -> SSAValue:
    signed = _signed(dtype)
    if dtype.is_float:
        return build.apply("bitcast", _mirrored(build, key), dtype=dtype)
    key = _with(build, "xor", key, signed.lowest) if dtype.highest > signed.highest else key
    return build.apply("cast", key, dtype=dtype)
