"""Ops that move elements without computing on them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from xdsl.ir import Operation, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, var_operand_def

from tolk_mlir.algebra.dtypes import DType, Scalar
from tolk_mlir.algebra.index import ZERO, Condition, Index, Shape, row_major
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects.attributes import (
    IndexAttr,
    IndicesAttr,
    IntegersAttr,
    ScalarAttr,
    TensorType,
    WordAttr,
)
from tolk_mlir.dialects.functions import require_reduction, require_scalar, tensor_of
from tolk_mlir.dialects.syntax import require
from tolk_mlir.dialects.tolk.base import GraphOp, coordinate, coordinates
from tolk_mlir.dialects.tolk.elementwise import IotaOp

Position = tuple[Index, ...]


class ViewOp(GraphOp):
    """Each element of the result is one element of the input."""

    SYNTAX = "% : types"
    input = operand_def(TensorType)

    @property
    def input_shape(self) -> Shape:
        return tensor_of(self.operands[0]).shape

    def source(self, position: Position, ranges: Ranges) -> Position:
        """Where in the input the result's element at `position` comes from."""
        raise NotImplementedError

    def verify_(self) -> None:
        self.require_result(tensor_of(self.input).dtype, self.tensor.shape)


def _require_inside(shape: Shape, position: Position, within: Shape) -> None:
    """Refuse an access that leaves `within` at a corner of `shape`.

    Symbolic sizes, and positions that are not linear, are left to the pass `tolk-guard-views`.
    """
    require(len(position) == len(within), f"expected {len(within)} coordinates, not {len(position)}")
    if ZERO in shape:
        return
    ranges = Ranges((coordinate(axis), extent) for axis, extent in enumerate(shape) if extent.is_constant)
    for axis, (place, extent) in enumerate(zip(position, within, strict=True)):
        if place.calls() or not extent.is_constant or not place.variables <= ranges.extents.keys():
            continue
        low, high = ranges.interval(place)
        require(low >= 0 and high < int(extent), f"axis {axis} has {extent} elements, not {low} to {high}")


@irdl_op_definition
class ReshapeOp(ViewOp):
    """The same elements, in row-major order, with another shape."""

    name = "tolk.reshape"

    def source(self, position: Position, ranges: Ranges) -> Position:
        before, after = self.input_shape, self.tensor.shape
        if [extent for extent in before if extent != 1] == [extent for extent in after if extent != 1]:
            places = (place for place, extent in zip(position, after, strict=True) if extent != 1)
            return tuple(ZERO if extent == 1 else next(places) for extent in before)
        # Runs of axes that hold the same elements are taken apart from one another. A coordinate that a pad
        # lets stray out of range then carries into no other.
        ends = {size: end for end, size in enumerate(accumulate(after, operator.mul), 1)}
        cuts = [(0, 0)]
        for end, size in enumerate(accumulate(before[:-1], operator.mul), 1):
            if size != 0 and cuts[-1][1] < ends.get(size, 0) < len(after):
                cuts.append((end, ends[size]))
        source: Position = ()
        for (first, start), (last, stop) in pairwise([*cuts, (len(before), len(after))]):
            offset = ranges.simplify(row_major(after[start:stop], position[start:stop]))
            source += ranges.unravel(offset, before[first:last])
        return source

    def verify_(self) -> None:
        super().verify_()
        before, after = tensor_of(self.input), self.tensor
        # Sizes with a division in them can be equal under the function's requirements alone.
        undecided = (before.size - after.size).calls()
        require(before.size == after.size or undecided, f"{before} and {after} differ in size")


@irdl_op_definition
class PermuteOp(ViewOp):
    """Axis `i` of the result is axis `order[i]` of the input."""

    name = "tolk.permute"
    SYNTAX = "% to $order : types"
    order = prop_def(IntegersAttr)

    def source(self, position: Position, ranges: Ranges) -> Position:
        return tuple(position[self.order.data.index(axis)] for axis in range(len(position)))

    def verify_(self) -> None:
        dtype, shape = tensor_of(self.input)
        require(sorted(self.order.data) == list(range(len(shape))), "the order must name each axis once")
        self.require_result(dtype, tuple(shape[axis] for axis in self.order.data))


@irdl_op_definition
class BroadcastOp(ViewOp):
    """NumPy's `broadcast_to`: it adds leading axes, and stretches those of size 1."""

    name = "tolk.broadcast"

    def source(self, position: Position, ranges: Ranges) -> Position:
        shape = self.input_shape
        kept = position[len(position) - len(shape) :]
        return tuple(ZERO if extent == 1 else place for extent, place in zip(shape, kept, strict=True))

    def verify_(self) -> None:
        super().verify_()
        before, after = self.input_shape, self.tensor.shape
        fits = len(before) <= len(after) and all(
            a in (1, b) for a, b in zip(before[::-1], after[::-1], strict=False)
        )
        require(fits, f"{tensor_of(self.input)} does not broadcast to {self.tensor}")


def strided(starts: Sequence[Index], steps: Sequence[int], position: Position) -> Position:
    return tuple(start + place * step for start, step, place in zip(starts, steps, position, strict=True))


def _require_slice(part: Shape, starts: Position, steps: Sequence[int], whole: Shape) -> None:
    require(len(part) == len(starts) == len(steps), "expected a start and a step for each axis")
    require(all(steps), "a step cannot be zero")
    _require_inside(part, strided(starts, steps, coordinates(len(part))), whole)


@irdl_op_definition
class SliceOp(ViewOp):
    """`tolk.slice %x from [0, n - 1] by [2, -1]`: the result's shape says how many. A negative step flips."""

    name = "tolk.slice"
    SYNTAX = "% from $starts by $steps : types"
    starts = prop_def(IndicesAttr)
    steps = prop_def(IntegersAttr)

    def sizes(self) -> Iterable[Index]:
        return self.starts.data

    def source(self, position: Position, ranges: Ranges) -> Position:
        return strided(self.starts.data, self.steps.data, position)

    def verify_(self) -> None:
        super().verify_()
        _require_slice(self.tensor.shape, self.starts.data, self.steps.data, self.input_shape)


@irdl_op_definition
class ReindexOp(ViewOp):
    """Any view: `at [2*d0 + d1]` is a window, `at [d0, d0]` a diagonal, `at [(d0 + 3) mod n]` a roll."""

    name = "tolk.reindex"
    SYNTAX = "% at $position : types"
    position = prop_def(IndicesAttr)

    def sizes(self) -> Iterable[Index]:
        return self.symbols_in(self.position.data)

    def source(self, position: Position, ranges: Ranges) -> Position:
        return tuple(ranges.simplify(self.at(place, position)) for place in self.position.data)

    def verify_(self) -> None:
        super().verify_()
        _require_inside(self.tensor.shape, self.position.data, self.input_shape)


@irdl_op_definition
class PadOp(GraphOp):
    """`tolk.pad %x before [1, 0] with 0.0`: the input starts at `before`, and the rest of the result is
    filled.
    """

    name = "tolk.pad"
    SYNTAX = "% before $before with $value : types"
    input = operand_def(TensorType)
    before = prop_def(IndicesAttr)
    value = prop_def(ScalarAttr)

    @property
    def scalar(self) -> Scalar:
        return self.tensor.dtype.scalar(self.value.number)

    def sizes(self) -> Iterable[Index]:
        return self.before.data

    def source(self, position: Position) -> tuple[Position, Condition]:
        """The place in the input, and the condition that it lies inside."""
        places = tuple(place - low for place, low in zip(position, self.before.data, strict=True))
        inside: list[Index] = []
        for place, low, inner, outer in zip(
            places, self.before.data, tensor_of(self.input).shape, self.tensor.shape, strict=True
        ):
            inside += [place] * (low != 0) + [inner - 1 - place] * (low + inner != outer)
        return places, tuple(inside)

    def verify_(self) -> None:
        dtype, shape = tensor_of(self.input)
        self.require_result(dtype, self.tensor.shape)
        require_scalar(self.value, dtype)
        _require_slice(shape, self.before.data, [1] * len(shape), self.tensor.shape)


@irdl_op_definition
class ConcatenateOp(GraphOp):
    """The operands, one after another along an axis."""

    name = "tolk.concatenate"
    SYNTAX = "%* along $along : types"
    inputs = var_operand_def(TensorType)
    along = prop_def(IndexAttr)

    @property
    def axis(self) -> int:
        return int(self.along.data)

    def verify_(self) -> None:
        dtype, shape = self.tensor
        require(self.operands, "expected at least one operand")
        require(self.along.data in range(len(shape)), f"{self.tensor} has no axis {self.along.data}")
        head, tail = shape[: self.axis], shape[self.axis + 1 :]
        total = ZERO
        for part in map(tensor_of, self.operands):
            fits = len(part.shape) == len(shape) and part == (dtype, (*head, part.shape[self.axis], *tail))
            require(fits, f"{part} is no part of {self.tensor}")
            total += part.shape[self.axis]
        self.require_result(dtype, (*head, total, *tail))


@irdl_op_definition
class MaterializeOp(GraphOp):
    """The identity, as a boundary that fusion does not cross."""

    name = "tolk.materialize"
    SYNTAX = "% : types"
    input = operand_def(TensorType)

    def verify_(self) -> None:
        self.require_result(*tensor_of(self.input))


def is_index_check(op: Operation) -> bool:
    """A materialised gather is computed even if nothing uses it, so that its indices are checked."""
    return isinstance(op, MaterializeOp) and isinstance(op.input.owner, GatherOp)


def _indexed_shape(array: SSAValue, indices: Sequence[SSAValue]) -> Shape:
    shape = tensor_of(array).shape
    require(0 < len(indices) <= len(shape), f"expected 1 to {len(shape)} indices")
    picked = tensor_of(indices[0]).shape
    require(
        all(tensor_of(index) == (DType.I64, picked) for index in indices), "indices are i64, of one shape"
    )
    return picked + shape[len(indices) :]


@irdl_op_definition
class GatherOp(GraphOp):
    """NumPy's `x[i, j]` on leading axes. A negative index counts from the end; one out of range raises."""

    name = "tolk.gather"
    SYNTAX = "% [ %* ] : types"
    input = operand_def(TensorType)
    indices = var_operand_def(TensorType)

    def verify_(self) -> None:
        self.require_result(tensor_of(self.input).dtype, _indexed_shape(self.input, self.indices))


@irdl_op_definition
class ScatterOp(GraphOp):
    """A copy of `base` after `base[i, j] = updates`, or `np.add.at` and its like, in row-major order."""

    name = "tolk.scatter"
    SYNTAX = "$kind % into % [ %* ] : types"
    kind = prop_def(WordAttr)
    """`set`, or a reduction."""
    updates = operand_def(TensorType)
    base = operand_def(TensorType)
    indices = var_operand_def(TensorType)

    def verify_(self) -> None:
        dtype, shape = tensor_of(self.base)
        self.require_result(dtype, shape)
        if self.kind.data != "set":
            require_reduction(self.kind.data, dtype)
        updates = tensor_of(self.updates)
        require(
            updates == (dtype, _indexed_shape(self.base, self.indices)), f"{updates} does not fit the indices"
        )

    @property
    def keeps_rows(self) -> bool:
        """Whether the first index is the place along the indices' first axis, so that rows never meet."""
        first = self.indices[0].owner
        return isinstance(first, IotaOp) and first.value.data == Index.var(coordinate(0))


@irdl_op_definition
class InsertOp(GraphOp):
    """A copy of `base` with the slice that `starts` and `steps` describe replaced by `updates`."""

    name = "tolk.insert"
    SYNTAX = "% into % from $starts by $steps : types"
    updates = operand_def(TensorType)
    base = operand_def(TensorType)
    starts = prop_def(IndicesAttr)
    steps = prop_def(IntegersAttr)

    def sizes(self) -> Iterable[Index]:
        return self.starts.data

    def verify_(self) -> None:
        (dtype, part), whole = tensor_of(self.updates), tensor_of(self.base)
        self.require_result(*whole)
        self.require_result(dtype, whole.shape)
        _require_slice(part, self.starts.data, self.steps.data, whole.shape)
