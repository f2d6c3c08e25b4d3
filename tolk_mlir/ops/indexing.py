"""Reading and writing by NumPy's indexing rules.

A key is split in two: slices and integers make a view, and index arrays then gather from that view. A write
is traced back through the views to the tensor under them, so that it is one `tolk.insert` or `tolk.scatter`
of that tensor, and costs only what is written.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add, mul
from operator import index as as_integer
from typing import Any

import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, ZERO, Call, Index, Shape, ceil_div, maximum
from tolk_mlir.dialects import tolk
from tolk_mlir.ops.graph import current, refuse
from tolk_mlir.ops.movement import (
    axis_of,
    inverse,
    moveaxis,
    permute,
    ranges_of,
    replaced,
    reshape,
    squeeze,
    strided_slice,
)
from tolk_mlir.ops.values import (
    Operand,
    Value,
    apply,
    broadcast_shapes,
    broadcast_to,
    emit,
    fit,
    iota,
    is_weak,
    lift,
    where,
)


def slice_range(extent: Index, part: slice) -> tuple[Index, Index, int]:
    """The start, length and step of a Python slice. The start of an empty one may lie anywhere."""
    graph = current()
    step = 1 if part.step is None else as_integer(part.step)
    if not step:
        raise ValueError("slice step cannot be zero")

    def at_least(value: Index, low: Index) -> Index:
        # Bounds such as `at : at + 1` are worth a requirement, which keeps the length plain.
        if moving or graph.proves(value - low) or graph.proves(low - value):
            return value if graph.decide(value - low) else low
        return maximum(value, low)

    bounds = [None if bound is None else graph.extent(bound) for bound in (part.start, part.stop)]
    moving = any(bound is not None and not bound.variables <= extent.variables for bound in bounds)
    start, stop = (b if b is None or graph.decide(b) else b + extent for b in bounds)
    if step > 0:
        start = ZERO if start is None else at_least(start, ZERO)
        stop = extent if stop is None else -at_least(-stop, -extent)
        return start, ceil_div(at_least(stop - start, ZERO), step), step
    start = extent - 1 if start is None else -at_least(-start, 1 - extent)
    stop = -ONE if stop is None else at_least(stop, -ONE)
    return start, ceil_div(at_least(start - stop, ZERO), -step), step


@dataclass
class Selection:
    """A key, read against a shape."""

    starts: list[Index] = field(default_factory=list)
    lengths: list[Index] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    kept: list[Index] = field(default_factory=list)
    """The shape of the view."""
    arrays: dict[int, Value] = field(default_factory=dict)
    """The index array for some axes of the view. They have one shape."""
    place: int = 0
    """Where the axes of the index arrays stand in the result."""

    def view(self, x: Value) -> Value:
        return reshape(strided_slice(x, self.starts, self.lengths, self.steps), self.kept)

    def read(self, x: Value) -> Value:
        view = self.view(x)
        if not self.arrays:
            return view
        rank = next(iter(self.arrays.values())).ndim
        picked = gather(moveaxis(view, list(self.arrays), range(len(self.arrays))), [*self.arrays.values()])
        return moveaxis(picked, range(rank), range(self.place, self.place + rank))

    @property
    def shape(self) -> Shape:
        others = [extent for axis, extent in enumerate(self.kept) if axis not in self.arrays]
        picked = next(iter(self.arrays.values())).shape if self.arrays else ()
        return (*others[: self.place], *picked, *others[self.place :])

    def _take(self, start: Index, length: Index, step: int = 1) -> None:
        self.starts.append(start)
        self.lengths.append(length)
        self.steps.append(step)


def _entries(key: Any) -> Iterator[Any]:
    """The parts of a key as None, `...`, slices, `Index`es, values, and NumPy arrays of integers or bools."""
    for entry in key if isinstance(key, tuple) else (key,):
        if not is_weak(entry) and (adopted := current().adopt(entry, None)) is not None:
            entry = Value(adopted)
        if entry is None or entry is ... or isinstance(entry, slice | Index):
            yield entry
        elif type(entry) is Value:
            if entry.dtype is DType.BOOL:
                refuse("mask", "indexing by a traced mask has a data-dependent shape: use np.where instead")
            if not entry.dtype.is_integer:
                raise IndexError("arrays used as indices must be of integer (or boolean) type")
            yield entry
        elif isinstance(entry, int | np.integer) and not isinstance(entry, bool):
            yield Index.of(as_integer(entry))
        else:
            array = np.asarray(entry)
            if array.dtype.kind not in "biu" and (array.size or isinstance(entry, np.ndarray)):
                raise IndexError(
                    "only integers, slices, `...`, None and integer or boolean arrays are indices"
                )
            yield array


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, np.ndarray) and entry.dtype == bool:
        return entry.ndim
    return int(entry is not None and entry is not ...)


def _require_inside(position: Index, extent: Index, axis: int) -> None:
    error = IndexError(f"index {position} is out of bounds for axis {axis} with size {extent}")
    current().require(extent - 1 - position if current().decide(position) else extent + position, error)


def select(shape: Shape, key: Any) -> Selection:
    graph, entries, found = current(), list(_entries(key)), Selection()
    taken = sum(map(_axes_taken, entries))
    ellipses = sum(entry is ... for entry in entries)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if taken > len(shape):
        raise IndexError(f"too many indices: array is {len(shape)}-dimensional, but {taken} were indexed")

    def whole(indices: Any = None) -> None:
        axis = len(found.starts)
        if isinstance(indices, np.ndarray):
            for position in (indices.min(), indices.max()) if indices.size else ():
                _require_inside(Index.of(position), shape[axis], axis)
        if indices is not None:
            found.arrays[len(found.kept)] = lift(indices, DType.I64)
        found._take(ZERO, shape[axis])
        found.kept.append(shape[axis])

    advanced = []
    for number, entry in enumerate(entries + [...] * (not ellipses)):
        axis = len(found.starts)
        if entry is None:
            found.kept.append(ONE)
        elif entry is ...:
            for _ in range(len(shape) - taken):
                whole()
        elif isinstance(entry, slice):
            found._take(*slice_range(shape[axis], entry))
            found.kept.append(found.lengths[-1])
        else:
            advanced.append((number, len(found.kept)))
            if isinstance(entry, Index):
                _require_inside(entry, shape[axis], axis)
                found._take(entry if graph.decide(entry) else entry + shape[axis], ONE)
            elif type(entry) is Value or entry.dtype != bool:
                whole(entry)
            elif not entry.ndim:
                found.arrays[len(found.kept)] = lift(np.zeros(int(entry), np.int64))
                found.kept.append(ONE)
            elif not all(map(graph.same, shape[axis:], entry.shape)):
                raise IndexError(f"boolean index of shape {entry.shape} did not match indexed array {shape}")
            else:
                for indices in entry.nonzero():
                    whole(indices)
    if found.arrays:
        try:
            picked = broadcast_shapes(*(indices.shape for indices in found.arrays.values()))
        except ValueError as error:
            raise IndexError(f"shape mismatch: indexing arrays: {error}") from None
        found.arrays = {axis: broadcast_to(indices, picked) for axis, indices in found.arrays.items()}
        adjacent = advanced[-1][0] - advanced[0][0] == len(advanced) - 1
        found.place = advanced[0][1] if adjacent else 0
    return found


def index(x: Operand, key: Any) -> Value:
    """`x[key]`."""
    value = lift(x)
    return select(value.shape, key).read(value)


def updated(x: Operand, key: Any, updates: Operand, kind: str = "set") -> Value:
    """A copy of `x` after `x[key] = updates`, or if `kind` is a reduction, after its `ufunc.at`."""
    value = lift(x)
    return write(value, value, select(value.shape, key), updates, kind)


def gather(x: Operand, indices: Sequence[Operand]) -> Value:
    """`x[i, j, ...]` on the leading axes."""
    value, arrays = lift(x), [lift(item) for item in indices]
    if not all(array.dtype.is_integer for array in arrays):
        raise IndexError("arrays used as indices must be of integer type")
    picked = broadcast_shapes(*(array.shape for array in arrays))
    operands = [value, *(fit(array, DType.I64, picked) for array in arrays)]
    return emit(tolk.GatherOp, operands, value.dtype, picked + value.shape[len(arrays) :])


def along_axis(shape: Shape, indices: Value, axis: int) -> tuple[Value, ...]:
    """The key that pairs `indices` with every position of the other axes."""
    if indices.ndim != len(shape):
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    axis, ones = axis_of(axis, len(shape)), (ONE,) * len(shape)
    return tuple(indices if a == axis else iota(replaced(ones, a, n), a) for a, n in enumerate(shape))


def take_along_axis(x: Operand, indices: Operand, axis: int) -> Value:
    value = lift(x)
    return index(value, along_axis(value.shape, lift(indices), axis))


def _views(view: Value, base: Value) -> Iterator[tolk.ViewOp]:
    ssa = view.ssa
    while ssa is not base.ssa:
        op = ssa.owner
        assert isinstance(op, tolk.ViewOp)
        yield op
        ssa = op.input


def position_in(view: Value, base: Value) -> tuple[Index, ...]:
    """Where in `base` each element of `view` lies, in terms of its coordinates. Only view ops are between."""
    ranges = ranges_of(view.shape)
    position = tuple(
        ZERO if n == 1 else d for d, n in zip(tolk.coordinates(view.ndim), view.shape, strict=True)
    )
    for op in _views(view, base):
        position = op.source(position, ranges)
    return position


def write(base: Value, view: Value, selection: Selection, updates: Operand, kind: str = "set") -> Value:
    """`base` after a write to a selection of `view`, which view ops make of it."""
    view, shape = selection.view(view), selection.shape
    if not is_weak(updates):
        updates = lift(updates)
        updates = squeeze(updates, range(updates.ndim - len(shape)))
    new = fit(updates, base.dtype, shape)
    if ZERO in shape:
        return base
    if selection.arrays:
        return _scatter(base, view, selection, new, kind)
    new = new if kind == "set" else apply(kind, view, new)
    between = list(_views(view, base))
    if all(isinstance(op, tolk.ReshapeOp | tolk.PermuteOp) for op in between):
        for op in between:
            new = permute(new, inverse(op.order.data)) if isinstance(op, tolk.PermuteOp) else new
            new = reshape(new, op.input_shape)
        return new
    inserted = _insert(base, position_in(view, base), new)
    return _scatter(base, view, selection, new, "set") if inserted is None else inserted


def _insert(base: Value, position: Sequence[Index], new: Value) -> Value | None:
    """The write as a `tolk.insert`, if each axis of `base` follows one axis of `new` with a constant step."""
    free = {tolk.coordinate(axis): axis for axis, extent in enumerate(new.shape) if extent != 1}
    names, order, starts, steps, lengths = frozenset(free), [], [], [], []
    for place in position:
        name, *others = place.variables & names or {""}
        step = place.stride(name) if name else ONE
        if others or step is None or not step.is_constant or (name and name not in free):
            return None
        order += [free.pop(name)] if name else []
        starts.append(place.substitute({name: 0}))
        steps.append(int(step))
        lengths.append(new.shape[order[-1]] if name else ONE)
    if free:
        return None
    part = reshape(permute(new, order + [axis for axis in range(new.ndim) if axis not in order]), lengths)
    return emit(tolk.InsertOp, [part, base], base.dtype, base.shape, starts=tuple(starts), steps=tuple(steps))


def _scatter(base: Value, view: Value, selection: Selection, new: Value, kind: str) -> Value:
    shape, place = new.shape, selection.place
    rank = len(shape) - view.ndim + len(selection.arrays)
    others = (d for axis, d in enumerate(tolk.coordinates(len(shape))) if not place <= axis < place + rank)
    # A name for each index array, which no symbol can have.
    renamed = {
        tolk.coordinate(axis): Index.var(f"#{axis}") if axis in selection.arrays else next(others)
        for axis in range(view.ndim)
    }
    position = [part.substitute(renamed) for part in position_in(view, base)] or [ZERO]
    target = base if base.ndim else reshape(base, [1])
    while len(position) > 1 and len(shape) > place + rank and shape[-1] == target.shape[len(position) - 1]:
        last = tolk.coordinate(len(shape) - 1)
        if position[-1] != (ZERO if shape[-1] == 1 else Index.var(last)):
            break
        if any(last in part.variables for part in position[:-1]):
            break
        position.pop()
        shape = shape[:-1]
    spread = [*shape[place : place + rank], *[ONE] * (len(shape) - place - rank)]
    arrays, inside = {}, []
    for axis, picked in selection.arrays.items():
        name, extent = f"#{axis}", view.shape[axis]
        arrays[name] = given = broadcast_to(reshape(picked, spread), shape)
        users = [(part, n) for part, n in zip(position, target.shape, strict=False) if name in part.variables]
        if users != [(Index.var(name), extent)]:
            # The scatter wraps and checks against the base, which is not what was indexed.
            arrays[name] = where(given < 0, given + extent, given)
            inside.append((arrays[name] >= 0) & (arrays[name] < extent))
    indices = [_evaluate(part, arrays, shape) for part in position]
    for condition in inside:
        indices[0] = where(condition, indices[0], target.shape[0])
    return reshape(
        emit(tolk.ScatterOp, [new, target, *indices], base.dtype, target.shape, kind=kind), base.shape
    )


def _evaluate(expression: Index, arrays: Mapping[str, Value], shape: Shape) -> Value:
    """An index expression, some of whose variables are tensors."""

    def atom(name: str) -> Value:
        if isinstance(name, Call):
            return apply(name.kind, *(_evaluate(part, arrays, shape) for part in name.args))
        return arrays[name] if name in arrays else iota(shape, Index.var(name))

    terms, plain = [], expression
    for monomial, scale in expression.terms:
        term = Index(((monomial, scale),), 0)
        if not term.variables.isdisjoint(arrays):
            value = reduce(mul, map(atom, monomial))
            terms.append(value if scale == 1 else value * scale)
            plain -= term
    total: Value = reduce(add, terms if terms and plain == 0 else [iota(shape, plain), *terms])
    return total
